-- A revision changes tables and code in a moment, and leaves the stored tasks to this. Each is replayed with no lock,
-- and is written only if today's code would project it otherwise. Until then its usage is read from its log.
-- Lock order: the row of progress, then heads by id.

CREATE FUNCTION turnlog._bring_up_to_date(task text) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    outdated text[] := ARRAY(SELECT DISTINCT d.projection FROM turnlog._differences(task) d);
BEGIN
    IF outdated = '{usage_reports}' THEN
        PERFORM turnlog._lock_task(task, NULL);
        PERFORM turnlog._rebuild_usage(task);
    ELSIF outdated <> '{}' THEN
        PERFORM turnlog.rebuild(task);
    END IF;
END
$$;

-- The tasks that cannot wait their turn: until it is brought up to date, such a call could be handed out.
CREATE FUNCTION turnlog._tasks_with_calls_to_void() RETURNS text[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(
        SELECT DISTINCT c.task_id
        FROM turnlog.calls c JOIN turnlog.trace_events e ON e.task_id = c.task_id AND e.seq = c.seq
        WHERE c.result_seq IS NULL AND c.dispatched_seq IS NULL AND c.voided IS NULL
          -- The CASE names both tables, so that only the replies of those calls are parsed.
          AND CASE WHEN c.result_seq IS NULL THEN turnlog._stored_finish(e.format, e.data) <> 'paused' END
        ORDER BY c.task_id);
END
$$;

-- Nobody can decide on a void call, so a turn that waited for nothing else goes on.
CREATE FUNCTION turnlog._void_calls(task text) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    head turnlog.task_heads;
    turn turnlog.turns;
BEGIN
    PERFORM turnlog.rebuild(task);
    head := turnlog._lock_task(task, NULL);
    FOR turn IN SELECT q.* FROM turnlog._queued_turns q WHERE q.task_id = task AND q.delivery_status = 'waiting' LOOP
        IF turnlog._waits_only_for(turn, '{}') AND NOT turnlog._is_overtaken(turn, head.hidden) THEN
            PERFORM turnlog.requeue(task, turn.turn_id, tenant => head.tenant);
        END IF;
    END LOOP;
END
$$;

CREATE FUNCTION turnlog.finish_upgrade(max_rows int DEFAULT 1) RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    after text;
    through text;
    tasks text[];
BEGIN
    IF coalesce(max_rows, 0) < 1 THEN
        PERFORM turnlog._refuse('invalid_input', 'max_rows must be at least 1');
    END IF;
    SELECT p.after_task, p.through_task INTO after, through FROM turnlog.upgrade_progress p FOR UPDATE;
    IF NOT FOUND THEN
        RETURN true;
    END IF;
    IF after = '' THEN
        PERFORM turnlog._void_calls(task) FROM unnest(turnlog._tasks_with_calls_to_void()) AS task;
    END IF;
    tasks := ARRAY(SELECT h.task_id FROM turnlog.task_heads h WHERE h.task_id > after AND h.task_id <= through
                   ORDER BY h.task_id LIMIT max_rows);
    FOREACH after IN ARRAY tasks LOOP
        PERFORM turnlog._bring_up_to_date(after);
    END LOOP;
    IF cardinality(tasks) < max_rows OR after = through THEN
        DELETE FROM turnlog.upgrade_progress;
        RETURN true;
    END IF;
    UPDATE turnlog.upgrade_progress SET after_task = after;
    RETURN false;
END
$$;

COMMENT ON FUNCTION turnlog.finish_upgrade IS
    'Brings so many tasks up to date after an upgrade. Commit, and call it again until it returns true.';
