CREATE FUNCTION turnlog.rebuild_head(task text) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    head turnlog.task_heads := turnlog.replayed_head(task);
BEGIN
    IF head.task_id IS NULL THEN
        DELETE FROM turnlog.task_heads h WHERE h.task_id = task;
    ELSE
        head.rebuilt_at := clock_timestamp();
        PERFORM turnlog.save_head(head);
    END IF;
END
$$;

CREATE FUNCTION turnlog.rebuild(task_id text) RETURNS int
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    task ALIAS FOR task_id;
    line turnlog.transcript;
    entry turnlog.wire_ids;
    written int := 0;
BEGIN
    PERFORM turnlog.check_id('task_id', task);
    INSERT INTO turnlog.task_heads (task_id, tenant) VALUES (task, '') ON CONFLICT DO NOTHING;
    PERFORM turnlog.lock_task(task, NULL);
    DELETE FROM turnlog.transcript t WHERE t.task_id = task;
    DELETE FROM turnlog.wire_ids w WHERE w.task_id = task;
    IF (turnlog.event_at(task, turnlog.last_seq(task))).event_type <> 'erased' THEN
        FOR line IN SELECT * FROM turnlog.replayed_transcript(task) LOOP
            INSERT INTO turnlog.transcript VALUES (line.*);
            written := written + 1;
        END LOOP;
        FOR entry IN SELECT * FROM turnlog.replayed_ids(task) LOOP
            INSERT INTO turnlog.wire_ids VALUES (entry.*);
        END LOOP;
    END IF;
    PERFORM turnlog.rebuild_head(task);
    RETURN written;
END
$$;

COMMENT ON FUNCTION turnlog.rebuild IS
    'Replaces a task''s projections with a replay of its log, and returns its transcript rows.';
