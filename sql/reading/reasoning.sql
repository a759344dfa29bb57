-- The readable reasoning of a message; NULL if it has no reasoning at all.
-- A definer only so that the readers of a view need no rights on its helpers: it reads no table.
CREATE FUNCTION turnlog._reasoning_text(format text, data json, wire text) RETURNS text
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN (SELECT turnlog._sanitised(coalesce(string_agg(nullif(p.text, ''), E'\n\n'), ''))
            FROM unnest(turnlog._read_items(format, turnlog._items_of(turnlog._readable(data), wire))) p
            WHERE p.kind = 'reasoning' HAVING count(*) > 0);
END
$$;

CREATE VIEW turnlog._reasoned_messages AS
SELECT e.task_id, e.seq, e.turn_no, e.role,
       CASE WHEN e.role = 'assistant' AND coalesce(e.plain, e.scrubbed) IS NULL
            THEN turnlog._reasoning_text(e.format, e.data, e.wire) END AS content
FROM turnlog.trace_events e;

-- From each event on (always name from_seq): the replies and the streams that may hold reasoning, found in one pass.
-- Streamed reasoning stands until the next message of its turn, if that one holds the reasoning itself.
CREATE VIEW turnlog._reasoning_sources AS
SELECT f.task_id, f.seq AS from_seq, s.seq, s.turn_id, s.role IS NULL AS streamed,
       (s.turn_no::bigint << 32) + s.seq AS position, s.created_at,
       (SELECT m.seq FROM turnlog._reasoned_messages m
        WHERE m.task_id = f.task_id AND m.seq = s.next_message AND s.role IS NULL AND m.content IS NOT NULL
       ) AS superseded_by
FROM turnlog.trace_events f, LATERAL (
    SELECT e.seq, e.turn_id, e.turn_no, e.role, e.plain, e.created_at,
           min(e.seq) FILTER (WHERE e.role IS NOT NULL)
               OVER (PARTITION BY e.turn_no ORDER BY e.seq DESC) AS next_message
    FROM turnlog.trace_events e
    WHERE e.task_id = f.task_id AND e.seq >= f.seq
      AND (e.role IS NOT NULL
           OR e.event_type = 'delta' AND e.row_position IS NULL AND e.target_seq = e.seq AND e.scrubbed IS NULL)
) s
WHERE (s.role IS NULL OR s.role = 'assistant' AND s.plain IS NULL)
  AND EXISTS (SELECT FROM turnlog._standing_events e WHERE e.task_id = f.task_id AND e.seq = s.seq OFFSET 0);

-- The same, with the text of those that stand.
CREATE VIEW turnlog._reasoning_onwards AS
SELECT s.*, CASE
           WHEN NOT s.streamed THEN (
               SELECT m.content FROM turnlog._reasoned_messages m WHERE m.task_id = s.task_id AND m.seq = s.seq)
           WHEN s.superseded_by IS NULL THEN (
               SELECT j.text FROM turnlog._streams j WHERE j.task_id = s.task_id AND j.seq = s.seq)
       END AS content
FROM turnlog._reasoning_sources s;

CREATE VIEW turnlog._first_events AS
SELECT h.task_id, h.tenant,
       (SELECT e.seq FROM turnlog.trace_events e WHERE e.task_id = h.task_id ORDER BY e.seq LIMIT 1) AS seq
FROM turnlog.task_heads h;

CREATE VIEW turnlog._every_reasoning AS
SELECT f.task_id, r.seq, r.turn_id, r.content, r.streamed, r.position, r.created_at, f.tenant
FROM turnlog._first_events f, LATERAL (
    SELECT r.seq, r.turn_id, r.content, r.streamed, r.position, r.created_at FROM turnlog._reasoning_onwards r
    WHERE r.task_id = f.task_id AND r.from_seq = f.seq OFFSET 0) r
WHERE r.content <> '';

CREATE OR REPLACE VIEW turnlog.reasoning WITH (security_barrier) AS
SELECT * FROM turnlog._every_reasoning WHERE tenant = turnlog.current_tenant();

COMMENT ON VIEW turnlog.reasoning IS 'Readable reasoning, from messages and from deltas. Not granted to turnlog_ui.';

CREATE FUNCTION turnlog.list_reasoning(task_id text, tenant text DEFAULT NULL) RETURNS SETOF turnlog._every_reasoning
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
BEGIN
    tenant := turnlog.current_tenant(tenant);
    RETURN QUERY SELECT r.* FROM turnlog._every_reasoning r
    WHERE r.task_id = task_id AND r.tenant = tenant ORDER BY r.position;
END
$$;

COMMENT ON FUNCTION turnlog.list_reasoning IS 'turnlog.reasoning of one task, in order.';
