CREATE FUNCTION turnlog._rebuild_head(task text) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    head turnlog.task_heads := turnlog._replayed_head(task);
BEGIN
    IF head.task_id IS NULL THEN
        DELETE FROM turnlog.task_heads h WHERE h.task_id = task;
    ELSE
        head.rebuilt_at := clock_timestamp();
        PERFORM turnlog._save_head(head);
    END IF;
END
$$;

-- Deletes up to so many rows of a task's projections, but for its head and its transcript. Returns how many that was.
CREATE FUNCTION turnlog._delete_bookkeeping(task text, max_rows bigint) RETURNS bigint
LANGUAGE plpgsql AS $$
DECLARE
    deleted bigint;
    total bigint;
BEGIN
    DELETE FROM turnlog.turns t WHERE t.task_id = task AND t.turn_no = ANY (ARRAY(
        SELECT r.turn_no FROM turnlog.turns r WHERE r.task_id = task LIMIT max_rows));
    GET DIAGNOSTICS total = ROW_COUNT;
    DELETE FROM turnlog.calls c WHERE c.task_id = task AND (c.seq, c.nth) <= (SELECT * FROM (
        SELECT r.seq, r.nth FROM turnlog.calls r WHERE r.task_id = task ORDER BY 1, 2 LIMIT max_rows - total
    ) AS batch ORDER BY 1 DESC, 2 DESC LIMIT 1);
    GET DIAGNOSTICS deleted = ROW_COUNT;
    total := total + deleted;
    DELETE FROM turnlog.wire_ids w WHERE w.task_id = task AND (w.key, w.seq) <= (SELECT * FROM (
        SELECT r.key, r.seq FROM turnlog.wire_ids r WHERE r.task_id = task ORDER BY 1, 2 LIMIT max_rows - total
    ) AS batch ORDER BY 1 DESC, 2 DESC LIMIT 1);
    GET DIAGNOSTICS deleted = ROW_COUNT;
    total := total + deleted;
    DELETE FROM turnlog.repairs p WHERE p.task_id = task AND (p.step, p.seq, p.reason) <= (SELECT * FROM (
        SELECT r.step, r.seq, r.reason FROM turnlog.repairs r WHERE r.task_id = task
        ORDER BY 1, 2, 3 LIMIT max_rows - total
    ) AS batch ORDER BY 1 DESC, 2 DESC, 3 DESC LIMIT 1);
    GET DIAGNOSTICS deleted = ROW_COUNT;
    total := total + deleted;
    DELETE FROM turnlog.timers t WHERE t.task_id = task AND t.seq = ANY (ARRAY(
        SELECT r.seq FROM turnlog.timers r WHERE r.task_id = task LIMIT max_rows - total));
    GET DIAGNOSTICS deleted = ROW_COUNT;
    total := total + deleted;
    DELETE FROM turnlog.usage_reports u WHERE u.task_id = task AND u.key = ANY (ARRAY(
        SELECT r.key FROM turnlog.usage_reports r WHERE r.task_id = task LIMIT max_rows - total));
    GET DIAGNOSTICS deleted = ROW_COUNT;
    RETURN total + deleted;
END
$$;

-- The same, with its transcript.
CREATE FUNCTION turnlog._delete_projections(task text, max_rows bigint) RETURNS bigint
LANGUAGE plpgsql AS $$
DECLARE
    deleted bigint;
BEGIN
    DELETE FROM turnlog.transcript t WHERE t.task_id = task AND t.position = ANY (ARRAY(
        SELECT r.position FROM turnlog.transcript r WHERE r.task_id = task LIMIT max_rows));
    GET DIAGNOSTICS deleted = ROW_COUNT;
    RETURN deleted + turnlog._delete_bookkeeping(task, max_rows - deleted);
END
$$;

-- Mends the transcript in place, so that a DBA's columns and foreign keys outlive it. Returns its rows.
CREATE FUNCTION turnlog._rebuild_lines(task text) RETURNS int
LANGUAGE plpgsql AS $$
DECLARE
    line turnlog._lines;
    stored turnlog._lines;
    positions bigint[] := '{}';
    replayed int8multirange;
BEGIN
    FOR line IN SELECT * FROM turnlog._replayed_lines(task) LOOP
        positions := positions || line.position;
        stored := turnlog._line_at(task, line.position);
        CONTINUE WHEN stored::text = line::text;
        IF line.kind <> 'message' THEN -- a wrong row may have its unique key
            DELETE FROM turnlog.transcript t
            WHERE t.task_id = task AND t.role = line.role AND t.turn_id BETWEEN line.turn_id AND line.turn_id
              AND t.kind <> 'message' AND t.position - line.position <> 0;
        END IF;
        IF stored.position IS NULL THEN
            PERFORM turnlog._add_line(line);
        ELSE
            UPDATE turnlog.transcript t
            SET (seq, turn_id, tenant, kind, role, status, created_at, message_seq, message_type, content, attachments,
                 interactions, delivery_status, ending, finish) =
                (line.seq, line.turn_id, line.tenant, line.kind, line.role, line.status, line.created_at,
                 line.message_seq, line.message_type, line.content, line.attachments, line.interactions,
                 line.delivery_status, line.ending, line.finish)
            WHERE t.task_id = task AND t.position = line.position;
        END IF;
    END LOOP;
    replayed := (SELECT coalesce(range_agg(turnlog._only_step(at)), '{}') FROM unnest(positions) AS at);
    DELETE FROM turnlog.transcript t WHERE t.task_id = task AND NOT t.position <@ replayed;
    RETURN cardinality(positions);
END
$$;

CREATE FUNCTION turnlog._rebuild_usage(task text) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    report turnlog.usage_reports;
BEGIN
    DELETE FROM turnlog.usage_reports u WHERE u.task_id = task;
    FOR report IN SELECT * FROM turnlog._replayed_usage(task) LOOP
        INSERT INTO turnlog.usage_reports VALUES (report.*);
    END LOOP;
END
$$;

-- Projects a task's whole log, and returns the transcript's rows.
CREATE FUNCTION turnlog._project_again(task text) RETURNS int
LANGUAGE plpgsql AS $$
DECLARE
    outdated record;
    kept turnlog.kept_reading;
    replayed record;
    timer turnlog.timers;
    written int;
BEGIN
    FOR outdated IN SELECT * FROM turnlog._outdated_readings(task) LOOP
        kept := outdated.current;
        UPDATE turnlog.trace_events e
        SET (wire, plain, signed, bytes, media, gist, bulk) =
            (kept.wire, kept.plain, kept.signed, kept.bytes, kept.media, kept.gist, kept.bulk)
        WHERE e.task_id = task AND e.seq = outdated.seq;
    END LOOP;
    PERFORM turnlog._add_turn(t) FROM turnlog._replayed_turns(task) t;
    written := turnlog._rebuild_lines(task);
    FOR replayed IN SELECT * FROM turnlog._replayed_rows(task) LOOP
        IF (replayed.call).seq IS NOT NULL THEN
            INSERT INTO turnlog.calls VALUES ((replayed.call).*);
        ELSIF (replayed.item).seq IS NOT NULL THEN
            INSERT INTO turnlog.wire_ids VALUES ((replayed.item).*);
        ELSE
            INSERT INTO turnlog.repairs VALUES ((replayed.repair).*);
        END IF;
    END LOOP;
    FOR timer IN SELECT * FROM turnlog._replayed_timers(task) LOOP
        INSERT INTO turnlog.timers VALUES (timer.*);
    END LOOP;
    PERFORM turnlog._rebuild_usage(task);
    RETURN written;
END
$$;

CREATE FUNCTION turnlog.rebuild(task_id text) RETURNS int
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    task ALIAS FOR task_id;
    written int := 0;
BEGIN
    PERFORM turnlog._check_id('task_id', task);
    -- If the head is lost, this gives a row to lock. rebuild_head then fills it in, or deletes it.
    INSERT INTO turnlog.task_heads (task_id, tenant) VALUES (task, '') ON CONFLICT DO NOTHING;
    PERFORM turnlog._lock_task(task, NULL);
    IF (turnlog._event_at(task, turnlog._last_seq(task))).event_type <> 'erased' THEN
        PERFORM turnlog._delete_bookkeeping(task, NULL);
        written := turnlog._project_again(task);
    ELSE
        PERFORM turnlog._delete_projections(task, NULL);
    END IF;
    PERFORM turnlog._rebuild_head(task);
    RETURN written;
END
$$;

COMMENT ON FUNCTION turnlog.rebuild IS
    'Replaces a task''s projections with a replay of its log, and returns its transcript rows.';
