-- For each event, the retraction or redaction that hid it, if any.
CREATE VIEW turnlog.events_and_hiders AS
SELECT e.*, (SELECT r.seq FROM turnlog.trace_events r
             WHERE r.task_id = e.task_id AND r.target_seq BETWEEN e.seq AND e.seq
               AND r.event_type IN ('retracted', 'redacted')
             ORDER BY r.target_seq LIMIT 1) AS hidden_at
FROM turnlog.trace_events e;

-- For each event, whether it stands: nothing has hidden it or its turn.
CREATE VIEW turnlog.events_and_standing AS
SELECT e.*, e.hidden_at IS NULL AND e.row_status IS DISTINCT FROM 'retracted' AND (
           SELECT t.status FROM turnlog.transcript t
           WHERE t.task_id = e.task_id AND t.position = e.turn_no::bigint << 32
       ) IS DISTINCT FROM 'rewound' AS stands
FROM turnlog.events_and_hiders e;

CREATE VIEW turnlog.standing_events AS
SELECT * FROM turnlog.events_and_standing WHERE stands;

CREATE TYPE turnlog.event AS (
    seq int, event_id text, turn_id text, event_type text, format text,
    data json, meta json, attempt int, created_at timestamptz
);

CREATE FUNCTION turnlog.history(task_id text, last int DEFAULT NULL, tenant text DEFAULT NULL)
RETURNS SETOF turnlog.event
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    head turnlog.task_heads := turnlog.read_head(task_id, tenant);
    settled varbit := head.settled; -- no event has hidden anything there
BEGIN
    IF NOT head.erased THEN
        RETURN QUERY SELECT page.* FROM (
            SELECT e.seq, e.event_id, e.turn_id, e.event_type, e.format, e.data, e.meta, e.attempt, e.created_at
            FROM turnlog.events_and_standing e
            WHERE e.task_id = task_id AND e.event_type = 'message'
              AND (turnlog.is_settled(settled, e.turn_no) OR e.stands)
            ORDER BY e.seq DESC LIMIT last
        ) page ORDER BY page.seq;
    END IF;
END
$$;

COMMENT ON FUNCTION turnlog.history IS
    'The messages that are not hidden, as appended and in log order: no gate, no repair.';

CREATE FUNCTION turnlog.list_events(
    task_id text, after_seq bigint DEFAULT 0, max_rows int DEFAULT NULL, tenant text DEFAULT NULL
) RETURNS SETOF turnlog.event
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
BEGIN
    IF NOT (turnlog.read_head(task_id, tenant)).erased THEN
        RETURN QUERY
        SELECT e.seq, e.event_id, e.turn_id, e.event_type, e.format, e.data, e.meta, e.attempt, e.created_at
        FROM turnlog.trace_events e WHERE e.task_id = task_id AND e.seq > after_seq ORDER BY e.seq LIMIT max_rows;
    END IF;
END
$$;

COMMENT ON FUNCTION turnlog.list_events IS 'A page of one task''s log.';
