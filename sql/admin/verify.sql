CREATE TYPE turnlog.difference AS (task_id text, projection text, key text, problem text, columns text[]);

CREATE FUNCTION turnlog.differing_columns(stored text, replayed text) RETURNS text[]
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN ARRAY(
        SELECT key FROM json_each(turnlog.readable(stored::json)) s
        JOIN json_each(turnlog.readable(replayed::json)) r USING (key)
        WHERE s.value::text <> r.value::text ORDER BY key);
END
$$;

-- Every row of one task's projections, as stored and as replayed.
CREATE FUNCTION turnlog.both_versions(task text) RETURNS TABLE (projection text, key text, stored text, replayed text)
LANGUAGE plpgsql STABLE AS $$
DECLARE
    head turnlog.task_heads;
    expected turnlog.task_heads := turnlog.replayed_head(task);
    line turnlog.transcript;
    entry turnlog.wire_ids;
BEGIN
    SELECT h.* INTO head FROM turnlog.task_heads h WHERE h.task_id = task;
    SELECT head.locked_by, head.locked_at, head.rebuilt_at
    INTO expected.locked_by, expected.locked_at, expected.rebuilt_at;
    RETURN QUERY SELECT 'task_heads', task, CASE WHEN head.task_id IS NOT NULL THEN to_json(head)::text END,
                        CASE WHEN expected.task_id IS NOT NULL THEN to_json(expected)::text END;
    projection := 'transcript';
    FOR line IN SELECT t.* FROM turnlog.transcript t WHERE t.task_id = task LOOP
        key := line.position;
        stored := to_json(line);
        RETURN NEXT;
    END LOOP;
    projection := 'wire_ids';
    FOR entry IN SELECT w.* FROM turnlog.wire_ids w WHERE w.task_id = task LOOP
        key := entry.key || '/' || entry.ref;
        stored := to_json(entry);
        RETURN NEXT;
    END LOOP;
    IF expected.erased IS FALSE THEN
        RETURN QUERY SELECT 'transcript', t.position::text, NULL, to_json(t)::text
        FROM turnlog.replayed_transcript(task) t;
        RETURN QUERY SELECT 'wire_ids', w.key || '/' || w.ref, NULL, to_json(w)::text
        FROM turnlog.replayed_ids(task) w;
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

-- STABLE, so it reads one snapshot, takes no lock, and sees no writer half-way.
CREATE FUNCTION turnlog.verify(task_id text DEFAULT NULL) RETURNS SETOF turnlog.difference
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    task text;
BEGIN
    FOREACH task IN ARRAY CASE WHEN task_id IS NULL THEN ARRAY(SELECT turnlog.task_ids()) ELSE ARRAY[task_id] END LOOP
        RETURN QUERY
        WITH found AS (
            SELECT v.projection, v.key,
                   CASE WHEN max(v.stored) IS NULL THEN 'missing'
                        WHEN max(v.replayed) IS NULL THEN 'unexpected'
                        ELSE 'differs' END AS problem,
                   turnlog.differing_columns(max(v.stored), max(v.replayed)) AS columns
            FROM turnlog.both_versions(task) v
            GROUP BY v.projection, v.key HAVING max(v.stored) IS DISTINCT FROM max(v.replayed))
        -- A task's place in the queue is worked out from its transcript, so it can only be judged once that is sound.
        SELECT task, d.* FROM found d
        WHERE NOT (d.projection = 'task_heads' AND d.problem = 'differs' AND d.columns <@ '{live_turn,ready_at}'
                   AND EXISTS (SELECT FROM found t WHERE t.projection = 'transcript'))
        ORDER BY d.projection, d.key;
    END LOOP;
END
$$;

COMMENT ON FUNCTION turnlog.verify IS
    'One row for each place where a projection differs from a replay of the log; none when sound. '
    'Read-only. NULL: every task.';
