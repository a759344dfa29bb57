-- The readable reasoning of a message; NULL if it has no reasoning at all.
-- A definer only so that the readers of a view need no rights on its helpers: it reads no table.
CREATE FUNCTION turnlog.reasoning_text(format text, data json, wire text) RETURNS text
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN (SELECT turnlog.sanitised(coalesce(string_agg(nullif(p.text, ''), E'\n\n'), ''))
            FROM unnest(turnlog.read_items(format, turnlog.items_of(turnlog.readable(data), wire))) p
            WHERE p.kind = 'reasoning' HAVING count(*) > 0);
END
$$;

CREATE VIEW turnlog.reasoned_messages AS
SELECT e.task_id, e.seq, e.turn_no, e.role,
       CASE WHEN e.role = 'assistant' AND coalesce(e.plain, e.scrubbed) IS NULL
            THEN turnlog.reasoning_text(e.format, e.data, e.wire) END AS content
FROM turnlog.trace_events e;

-- Streamed reasoning stands until the next message of its turn, if that one holds the reasoning itself.
CREATE VIEW turnlog.reasoning_streams AS
SELECT d.*, (
           SELECT CASE WHEN m.content IS NOT NULL THEN m.seq END FROM turnlog.reasoned_messages m
           WHERE m.task_id = d.task_id AND m.seq > d.seq AND m.turn_no = d.turn_no AND m.role IS NOT NULL
           ORDER BY m.seq LIMIT 1
       ) AS superseded_by
FROM turnlog.standing_events d
WHERE d.event_type = 'delta' AND d.row_position IS NULL AND d.target_seq = d.seq AND d.scrubbed IS NULL;

CREATE VIEW turnlog.every_reasoning AS
SELECT r.* FROM (
    SELECT e.task_id, e.seq, e.turn_id,
           (SELECT m.content FROM turnlog.reasoned_messages m WHERE m.task_id = e.task_id AND m.seq = e.seq) AS content,
           false AS streamed, (e.turn_no::bigint << 32) + e.seq AS position, e.created_at, e.tenant
    FROM turnlog.standing_events e WHERE e.role = 'assistant' AND e.plain IS NULL
    UNION ALL
    SELECT s.task_id, s.seq, s.turn_id,
           (SELECT j.text FROM turnlog.streams j WHERE j.task_id = s.task_id AND j.seq = s.seq),
           true, (s.turn_no::bigint << 32) + s.seq, s.created_at, s.tenant
    FROM turnlog.reasoning_streams s WHERE s.superseded_by IS NULL
) r
WHERE r.content <> '';

CREATE OR REPLACE VIEW turnlog.reasoning WITH (security_barrier) AS
SELECT * FROM turnlog.every_reasoning WHERE tenant = turnlog.current_tenant();

COMMENT ON VIEW turnlog.reasoning IS 'Readable reasoning, from messages and from deltas. Not granted to turnlog_ui.';

CREATE FUNCTION turnlog.list_reasoning(task_id text, tenant text DEFAULT NULL) RETURNS SETOF turnlog.every_reasoning
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
BEGIN
    tenant := turnlog.current_tenant(tenant);
    RETURN QUERY SELECT r.* FROM turnlog.every_reasoning r
    WHERE r.task_id = task_id AND r.tenant = tenant ORDER BY r.position;
END
$$;

COMMENT ON FUNCTION turnlog.list_reasoning IS 'turnlog.reasoning of one task, in order.';
