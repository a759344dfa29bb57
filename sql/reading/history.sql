-- The events that nothing has hidden: not they themselves, nor their turn, nor their task.
CREATE VIEW turnlog._standing_events AS
SELECT e.task_id, e.seq, e.event_id, e.turn_id, e.event_type, e.format, e.data, e.meta, e.attempt, e.created_at,
       e.tenant, e.turn_no, e.step, e.role, e.message_type, e.wire, e.plain, e.row_position, e.target_seq, e.scrubbed
FROM turnlog.trace_events e JOIN turnlog.task_heads h ON h.task_id = e.task_id AND NOT h.erased
WHERE NOT (e.turn_no::bigint << 32) <@ h.hidden AND NOT EXISTS (
    SELECT FROM turnlog.repairs r
    WHERE r.task_id = e.task_id AND r.step = e.step AND r.seq = e.seq AND turnlog._hides(r.reason) OFFSET 0);

CREATE TYPE turnlog.event AS (
    seq int, event_id text, turn_id text, event_type text, format text,
    data json, meta json, attempt int, created_at timestamptz
);

CREATE FUNCTION turnlog.history(task_id text, last int DEFAULT NULL, tenant text DEFAULT NULL)
RETURNS SETOF turnlog.event
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
BEGIN
    tenant := turnlog.current_tenant(tenant);
    RETURN QUERY SELECT page.* FROM (
        SELECT e.seq, e.event_id, e.turn_id, e.event_type, e.format, e.data, e.meta, e.attempt, e.created_at
        FROM turnlog._standing_events e WHERE e.task_id = task_id AND e.tenant = tenant AND e.role IS NOT NULL
        ORDER BY e.seq DESC LIMIT last
    ) page ORDER BY page.seq;
END
$$;

COMMENT ON FUNCTION turnlog.history IS
    'The messages that are not hidden, as appended and in log order: no gate, no repair.';

CREATE FUNCTION turnlog.configured(task_id text, tenant text DEFAULT NULL) RETURNS json
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    head turnlog.task_heads := turnlog._read_head(task_id, tenant);
    e turnlog.trace_events := turnlog._event_at(CASE WHEN NOT head.erased THEN head.task_id END, head.configured_seq);
    given turnlog.configuration := turnlog._configuration_of(e.data);
BEGIN
    RETURN CASE WHEN coalesce(given.prompt, given.tools) IS NOT NULL THEN e.data END;
END
$$;

COMMENT ON FUNCTION turnlog.configured IS
    'What configure was last given, as {"format", "system", "tools"}. NULL if nothing is in force.';

-- A reply may have its type from the deltas before it, and those are not exported.
CREATE FUNCTION turnlog.export(task_id text, tenant text DEFAULT NULL) RETURNS TABLE (format text, data json, meta json)
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    seq int;
BEGIN
    tenant := turnlog.current_tenant(tenant);
    FOR seq, format, data, meta IN
        SELECT e.seq, e.format, e.data, CASE
                   WHEN e.message_type IS NULL OR turnlog._readable(e.meta) ->> 'message_type' IS NOT NULL THEN e.meta
                   ELSE turnlog._with_keys(turnlog._readable(e.meta),
                                           json_build_object('message_type', e.message_type)::text)::json
               END
        FROM turnlog._standing_events e WHERE e.task_id = task_id AND e.tenant = tenant AND e.role IS NOT NULL
        ORDER BY e.turn_no, e.seq
    LOOP
        IF turnlog._without_digests(format, data) IS NOT NULL THEN -- the others need no second lookup
            data := turnlog._sound_data(turnlog._event_at(task_id, seq));
        END IF;
        RETURN NEXT;
    END LOOP;
END
$$;

COMMENT ON FUNCTION turnlog.export IS
    'The messages that are not hidden, as appended and in conversation order: what an import needs to make it again.';

CREATE FUNCTION turnlog.list_events(
    task_id text, after_seq bigint DEFAULT 0, max_rows int DEFAULT NULL, tenant text DEFAULT NULL
) RETURNS SETOF turnlog.event
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
BEGIN
    IF NOT (turnlog._read_head(task_id, tenant)).erased THEN
        RETURN QUERY
        SELECT e.seq, e.event_id, e.turn_id, e.event_type, e.format, e.data, e.meta, e.attempt, e.created_at
        FROM turnlog.trace_events e WHERE e.task_id = task_id AND e.seq > after_seq AND e.event_type <> 'deleted'
        ORDER BY e.seq LIMIT max_rows;
    END IF;
END
$$;

COMMENT ON FUNCTION turnlog.list_events IS 'A page of one task''s log.';
