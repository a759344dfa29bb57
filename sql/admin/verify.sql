CREATE TYPE turnlog.difference AS (task_id text, projection text, key text, problem text, columns text[]);

CREATE FUNCTION turnlog._differing_columns(stored text, replayed text) RETURNS text[]
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN ARRAY(
        SELECT key FROM json_each(turnlog._readable(stored::json)) s
        JOIN json_each(turnlog._readable(replayed::json)) r USING (key)
        WHERE s.value::text <> r.value::text ORDER BY key);
END
$$;

-- The columns of the log that a message's reader fills.
CREATE TYPE turnlog.kept_reading AS (
    wire text, plain boolean, signed boolean, bytes int, media int, gist text, bulk jsonb
);

-- Those columns as the log has them and as they would be now, where the two differ.
CREATE FUNCTION turnlog._outdated_readings(task text)
RETURNS TABLE (seq int, stored turnlog.kept_reading, current turnlog.kept_reading)
LANGUAGE plpgsql STABLE AS $$
DECLARE
    e turnlog.trace_events;
    said turnlog.reading;
BEGIN
    FOR e IN SELECT l.* FROM turnlog.trace_events l WHERE l.task_id = task AND l.role IS NOT NULL AND l.scrubbed IS NULL
    LOOP
        said := turnlog._reading_of(e);
        seq := e.seq;
        stored := ROW(e.wire, e.plain, e.signed, e.bytes, e.media, e.gist, e.bulk);
        current := ROW(said.wire, said.plain, said.signed, turnlog._message_bytes(e.data, said.wire, said.inline_bytes),
                       said.media, said.gist, CASE WHEN said.media IS NOT NULL THEN turnlog._kept_bulk(said.parts) END);
        IF stored IS DISTINCT FROM current THEN
            RETURN NEXT;
        END IF;
    END LOOP;
END
$$;

-- A row of a projection, as verify compares it.
CREATE TYPE turnlog.keyed_row AS (projection text, key text, fields text);

CREATE FUNCTION turnlog._keyed(line turnlog._lines) RETURNS turnlog.keyed_row
LANGUAGE sql STABLE
RETURN ROW('transcript', (line).position, to_json(line))::turnlog.keyed_row;

CREATE FUNCTION turnlog._keyed(turn turnlog.turns) RETURNS turnlog.keyed_row
LANGUAGE sql STABLE
RETURN ROW('turns', (turn).turn_no, to_json(turn))::turnlog.keyed_row;

CREATE FUNCTION turnlog._keyed(call turnlog.calls) RETURNS turnlog.keyed_row
LANGUAGE sql STABLE
RETURN ROW('calls', (call).seq || '/' || (call).nth, to_json(call))::turnlog.keyed_row;

CREATE FUNCTION turnlog._keyed(item turnlog.wire_ids) RETURNS turnlog.keyed_row
LANGUAGE sql STABLE
RETURN ROW('wire_ids', (item).seq || '/' || (item).key, to_json(item))::turnlog.keyed_row;

CREATE FUNCTION turnlog._keyed(repair turnlog.repairs) RETURNS turnlog.keyed_row
LANGUAGE sql STABLE
RETURN ROW('repairs', (repair).seq || '/' || (repair).reason || '/' || (repair).step,
           to_json(repair))::turnlog.keyed_row;

CREATE FUNCTION turnlog._keyed(report turnlog.usage_reports) RETURNS turnlog.keyed_row
LANGUAGE sql STABLE
RETURN ROW('usage_reports', (report).seq, to_json(report))::turnlog.keyed_row;

CREATE FUNCTION turnlog._keyed(timer turnlog.timers) RETURNS turnlog.keyed_row
LANGUAGE sql STABLE
RETURN ROW('timers', (timer).seq, to_json(timer))::turnlog.keyed_row;

CREATE FUNCTION turnlog._stored_rows(task text) RETURNS SETOF turnlog.keyed_row
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY
    SELECT k.* FROM turnlog._lines t, turnlog._keyed(ROW(t.*)::turnlog._lines) k WHERE t.task_id = task
    UNION ALL SELECT k.* FROM turnlog.turns t, turnlog._keyed(ROW(t.*)::turnlog.turns) k WHERE t.task_id = task
    UNION ALL SELECT k.* FROM turnlog.calls t, turnlog._keyed(ROW(t.*)::turnlog.calls) k WHERE t.task_id = task
    UNION ALL SELECT k.* FROM turnlog.wire_ids t, turnlog._keyed(ROW(t.*)::turnlog.wire_ids) k WHERE t.task_id = task
    UNION ALL SELECT k.* FROM turnlog.repairs t, turnlog._keyed(ROW(t.*)::turnlog.repairs) k WHERE t.task_id = task
    UNION ALL SELECT k.* FROM turnlog.timers t, turnlog._keyed(ROW(t.*)::turnlog.timers) k WHERE t.task_id = task
    UNION ALL SELECT k.* FROM turnlog.usage_reports t, turnlog._keyed(ROW(t.*)::turnlog.usage_reports) k
              WHERE t.task_id = task;
END
$$;

-- Every row of one task's projections, as stored and as replayed.
CREATE FUNCTION turnlog._both_versions(task text) RETURNS TABLE (projection text, key text, stored text, replayed text)
LANGUAGE plpgsql STABLE AS $$
DECLARE
    head turnlog.task_heads;
    expected turnlog.task_heads := turnlog._replayed_head(task);
BEGIN
    SELECT h.* INTO head FROM turnlog.task_heads h WHERE h.task_id = task;
    SELECT head.locked_by, head.locked_at, head.rebuilt_at
    INTO expected.locked_by, expected.locked_at, expected.rebuilt_at;
    IF head.has_media IS NULL THEN -- a read then looks for them, so it is not worth a rebuild
        expected.has_media := NULL;
    END IF;
    -- Before revision 0003, any event put a deleted task back on the list.
    IF num_nonnulls(expected.active, expected.deleted_seq) > 0
       AND turnlog._is_span_for(head.active, turnlog._updated_at(task)) THEN
        expected.active := head.active;
    END IF;
    RETURN QUERY SELECT 'task_heads', task, CASE WHEN head.task_id IS NOT NULL THEN to_json(head)::text END,
                        CASE WHEN expected.task_id IS NOT NULL THEN to_json(expected)::text END;
    RETURN QUERY SELECT k.projection, k.key, k.fields, NULL FROM turnlog._stored_rows(task) k;
    IF expected.erased IS FALSE THEN
        RETURN QUERY
        SELECT (k).projection, (k).key, NULL::text, (k).fields FROM (
            SELECT turnlog._keyed(t) FROM turnlog._replayed_lines(task) t
            UNION ALL SELECT turnlog._keyed(t) FROM turnlog._replayed_turns(task) t
            UNION ALL SELECT turnlog._keyed(t) FROM turnlog._replayed_usage(task) t
            UNION ALL SELECT turnlog._keyed(t) FROM turnlog._replayed_timers(task) t
            UNION ALL SELECT unnest(ARRAY[turnlog._keyed(r.call), turnlog._keyed(r.item), turnlog._keyed(r.repair)])
                      FROM turnlog._replayed_rows(task) r) AS replayed_rows (k)
        WHERE (k).key IS NOT NULL
        UNION ALL
        SELECT 'trace_events', o.seq::text, to_json(o.stored)::text, to_json(o.current)::text
        FROM turnlog._outdated_readings(task) o;
    ELSIF expected.erased THEN
        RETURN QUERY SELECT 'trace_events', min(e.seq)::text, '{}', NULL
        FROM turnlog.trace_events e WHERE e.task_id = task AND e.event_type <> 'erased' HAVING count(*) > 0;
    END IF;
END
$$;

CREATE FUNCTION turnlog.task_ids(after_task text DEFAULT '', max_rows int DEFAULT NULL) RETURNS SETOF text
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN QUERY
    (SELECT DISTINCT e.task_id FROM turnlog.trace_events e WHERE e.task_id > after_task ORDER BY 1 LIMIT max_rows)
    UNION (SELECT DISTINCT t.task_id FROM turnlog.transcript t WHERE t.task_id > after_task ORDER BY 1 LIMIT max_rows)
    UNION (SELECT h.task_id FROM turnlog.task_heads h WHERE h.task_id > after_task ORDER BY 1 LIMIT max_rows)
    ORDER BY 1 LIMIT max_rows;
END
$$;

COMMENT ON FUNCTION turnlog.task_ids IS
    'A page of the tasks of every tenant, to verify, rebuild or prune them one by one.';

CREATE FUNCTION turnlog._differences(task text) RETURNS SETOF turnlog.difference
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY
    WITH found AS (
        SELECT v.projection, v.key,
               CASE WHEN max(v.stored) IS NULL THEN 'missing'
                    WHEN max(v.replayed) IS NULL THEN 'unexpected'
                    ELSE 'differs' END AS problem,
               turnlog._differing_columns(max(v.stored), max(v.replayed)) AS columns
        FROM turnlog._both_versions(task) v
        GROUP BY v.projection, v.key HAVING max(v.stored) IS DISTINCT FROM max(v.replayed))
    -- A task's place in the queue is worked out from its turns, so it can only be judged once those are sound.
    SELECT task, d.* FROM found d
    WHERE NOT (d.projection = 'task_heads' AND d.problem = 'differs' AND d.columns = '{ready_at}'
               AND EXISTS (SELECT FROM found t WHERE t.projection = 'turns'))
    ORDER BY d.projection, d.key;
END
$$;

-- STABLE, so it reads one snapshot, takes no lock, and sees no writer half-way.
CREATE FUNCTION turnlog.verify(task_id text DEFAULT NULL) RETURNS SETOF turnlog.difference
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    task text;
BEGIN
    FOREACH task IN ARRAY CASE WHEN task_id IS NULL THEN ARRAY(SELECT turnlog.task_ids()) ELSE ARRAY[task_id] END LOOP
        IF EXISTS (SELECT FROM turnlog.upgrade_progress p WHERE task > p.after_task AND task <= p.through_task) THEN
            RETURN NEXT ROW(task, 'upgrade_progress'::text, task, 'unfinished'::text, '{}'::text[]);
        ELSE
            RETURN QUERY SELECT * FROM turnlog._differences(task);
        END IF;
    END LOOP;
END
$$;

COMMENT ON FUNCTION turnlog.verify IS
    'One row for each place where a projection differs from a replay of the log; none when sound. '
    'Read-only. NULL: every task.';
