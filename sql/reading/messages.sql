CREATE VIEW turnlog._every_message AS
SELECT t.task_id, t.position, t.seq, t.turn_id, t.role, t.content, t.status, t.delivery_status, t.ending AS turn_ending,
       t.attachments, t.interactions, t.message_type, t.gated,
       -- A summary covers steps, and a reply that took over a stream's row may be in a later step than that row.
       (CASE WHEN h.summaries IS NOT NULL AND t.message_seq > t.seq THEN (
            SELECT e.step FROM turnlog.trace_events e WHERE e.task_id = t.task_id AND e.seq = t.message_seq)
        ELSE t.position END <@ (h.summaries[1]).covers) IS TRUE AS summarised,
       t.created_at, t.tenant,
       CASE WHEN h.annotated_seq > t.seq AND NOT t.gated THEN (
           SELECT json_agg(a.data) FROM (
               SELECT a.data FROM turnlog.trace_events a
               WHERE a.task_id = t.task_id AND a.target_seq BETWEEN t.seq AND t.seq AND a.event_type = 'annotated'
                 AND a.scrubbed IS NULL
               ORDER BY a.target_seq, a.seq) a) END AS annotations,
       t.finish
FROM turnlog._every_line t JOIN turnlog.task_heads h ON h.task_id = t.task_id AND NOT h.erased
WHERE turnlog._is_visible(t.status) AND NOT t.position <@ h.hidden;

-- A security barrier would keep ORDER BY position from using the index. Written like this, the tenant test is the
-- cheapest filter there can be and comes first, so a reader's own filter never runs on another tenant's row.
CREATE OR REPLACE VIEW turnlog.messages AS
SELECT * FROM turnlog._every_message WHERE (tenant = (SELECT turnlog.current_tenant())) IS TRUE;

COMMENT ON VIEW turnlog.messages IS 'What the user sees, gated. Order and page it by position.';
COMMENT ON COLUMN turnlog.messages.position IS
    'Turn order, then log order. Never changes, and identifies the row within its task.';
COMMENT ON COLUMN turnlog.messages.status IS
    'complete, streaming, interrupted (a partial reply) or notice (of a failure).';
COMMENT ON COLUMN turnlog.messages.turn_ending IS 'On the message that opens a turn: completed, failed or cancelled.';
COMMENT ON COLUMN turnlog.messages.summarised IS 'The model has this message only in summary.';
COMMENT ON COLUMN turnlog.messages.annotations IS 'What annotate has added, as a list, oldest first.';
COMMENT ON COLUMN turnlog.messages.finish IS 'On a reply that was cut off, length. On one that was refused, refusal.';

CREATE FUNCTION turnlog.list_messages(
    task_id text, after bigint DEFAULT NULL, before bigint DEFAULT NULL, first int DEFAULT NULL, last int DEFAULT NULL,
    tenant text DEFAULT NULL
) RETURNS SETOF turnlog._every_message
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
BEGIN
    tenant := turnlog.current_tenant(tenant);
    after := coalesce(after, 0);
    before := coalesce(before, 9223372036854775807);
    IF first < 0 OR last < 0 OR first IS NOT NULL AND last IS NOT NULL THEN
        PERFORM turnlog._refuse('invalid_input', 'give either first or last, and not below 0');
    ELSIF last IS NULL THEN
        RETURN QUERY SELECT m.* FROM turnlog._every_message m
        WHERE m.task_id = task_id AND m.tenant = tenant AND m.position > after AND m.position < before
        ORDER BY m.position LIMIT first;
    ELSE
        RETURN QUERY SELECT page.* FROM (
            SELECT m.* FROM turnlog._every_message m
            WHERE m.task_id = task_id AND m.tenant = tenant AND m.position > after AND m.position < before
            ORDER BY m.position DESC LIMIT last
        ) page ORDER BY page.position;
    END IF;
END
$$;

COMMENT ON FUNCTION turnlog.list_messages IS
    'A page of turnlog.messages, oldest first: the first or last so many between two positions.';
