CREATE TYPE turnlog.snapshot AS (
    name text, format text, seq int, sha256 text, created_at timestamptz,
    events_behind int, turns_behind int, context json
);

CREATE FUNCTION turnlog._snapshot_named(task text, wanted text) RETURNS turnlog.trace_events
LANGUAGE plpgsql STABLE AS $$
DECLARE
    snapshot turnlog.trace_events;
BEGIN
    SELECT e.* INTO snapshot FROM turnlog.trace_events e
    WHERE e.task_id = task AND e.name BETWEEN wanted AND wanted AND e.event_type = 'snapshot' ORDER BY e.name;
    RETURN snapshot;
END
$$;

CREATE FUNCTION turnlog.load_snapshot(task_id text, name text DEFAULT NULL, tenant text DEFAULT NULL)
RETURNS turnlog.snapshot
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    saved turnlog.trace_events;
    data json;
    events int;
    turns int;
BEGIN
    IF name IS NOT NULL THEN
        saved := turnlog._snapshot_named(task_id, name);
    ELSE
        SELECT e.* INTO saved FROM turnlog.trace_events e
        WHERE e.task_id = task_id AND e.event_type = 'snapshot' AND e.scrubbed IS NULL ORDER BY e.seq DESC LIMIT 1;
    END IF;
    IF saved.seq IS NULL OR saved.scrubbed OR (turnlog._read_head(task_id, tenant)).erased IS NOT FALSE THEN
        PERFORM turnlog._refuse('not_found',
            format('task %s has no such snapshot, or a redaction removed it', left(task_id, 512)));
    END IF;
    SELECT count(*), count(*) FILTER (WHERE e.role = 'user') INTO events, turns
    FROM turnlog.trace_events e WHERE e.task_id = task_id AND e.seq > saved.seq;
    data := turnlog._readable(saved.data);
    RETURN ROW(saved.name, data ->> 'format', saved.seq, encode(sha256(convert_to(data ->> 'context', 'UTF8')), 'hex'),
               saved.created_at, events, turns, (data ->> 'context')::json);
END
$$;

COMMENT ON FUNCTION turnlog.load_snapshot IS 'A snapshot by name, or the latest, with how far behind the log it is.';

-- The context is stored as a JSON string, so that it can be taken out again whatever escapes it holds.
CREATE FUNCTION turnlog.snapshot(
    task_id text, name text, format text DEFAULT NULL, last_turns int DEFAULT NULL, max_bytes int DEFAULT NULL,
    step int DEFAULT NULL, tenant text DEFAULT NULL, max_tokens int DEFAULT NULL, bytes_per_token real DEFAULT NULL,
    limits json DEFAULT NULL
) RETURNS turnlog.snapshot
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    tenant := turnlog.current_tenant(tenant);
    PERFORM turnlog._lock_existing(task_id, tenant);
    format := coalesce(format, turnlog._usual_format(turnlog._read_head(task_id, tenant)));
    IF (SELECT sum(octet_length(r.messages)) > turnlog._max_payload()
        FROM turnlog.context_rows(
            task_id, format, last_turns, max_bytes, step, NULL, tenant, NULL, max_tokens, bytes_per_token, NULL,
            limits) r) THEN
        PERFORM turnlog._refuse('too_large', 'a snapshot''s context is larger than 64 MiB: give it a window');
    END IF;
    PERFORM turnlog.append_event(task_id, 'snapshot',
        json_build_object('name', name, 'format', format, 'context', turnlog.context(
            task_id, format, last_turns, max_bytes, step, tenant, NULL, max_tokens, bytes_per_token, limits)::text),
        tenant => tenant);
    RETURN turnlog.load_snapshot(task_id, name, tenant);
END
$$;

COMMENT ON FUNCTION turnlog.snapshot IS 'Keeps the context as it is now, under a name that can never hold another.';
