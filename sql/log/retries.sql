-- Spacing and key order are not content, so a retry may come from another serialiser.
CREATE FUNCTION turnlog.digest(event_type text, format text, data json, meta json) RETURNS bytea
LANGUAGE plpgsql STABLE AS $$
DECLARE
    content json := json_build_array(event_type, format, data, meta, strpos(concat(data, meta), '\u0000') > 0);
BEGIN
    RETURN sha256(convert_to(turnlog.readable(content)::jsonb::text, 'UTF8'));
EXCEPTION WHEN numeric_value_out_of_range THEN
    RETURN sha256(convert_to(content::text, 'UTF8'));
END
$$;

CREATE FUNCTION turnlog.digest(e turnlog.trace_events) RETURNS bytea
LANGUAGE sql STABLE
RETURN coalesce((e).digest, turnlog.digest((e).event_type, (e).format, (e).data, (e).meta));

-- The stored event that holds a retry key: the event_id if that is taken, else the opener of the turn.
CREATE FUNCTION turnlog.keyed_event(task text, retry_key text, opened_turn text) RETURNS turnlog.trace_events
LANGUAGE plpgsql STABLE AS $$
DECLARE
    first turnlog.trace_events;
BEGIN
    IF retry_key IS NOT NULL THEN
        SELECT e.* INTO first FROM turnlog.trace_events e
        WHERE e.task_id = task AND e.event_id BETWEEN retry_key AND retry_key ORDER BY e.event_id;
    END IF;
    IF first.seq IS NULL AND opened_turn IS NOT NULL THEN
        first := turnlog.event_at(task, (turnlog.turn_named(task, opened_turn)).seq);
    END IF;
    RETURN first;
END
$$;

CREATE FUNCTION turnlog.require_same(first turnlog.trace_events, digest bytea, turn_id text) RETURNS void
LANGUAGE plpgsql STABLE AS $$
BEGIN
    -- A result and an edit go to the turn that they bear on, whichever they named. A batch's digest has its turn.
    IF turnlog.digest(first) <> digest
       OR turn_id <> first.turn_id AND first.answers IS NULL AND first.batch IS NULL
          AND first.event_type NOT IN ('retracted', 'rewound') THEN
        PERFORM turnlog.refuse('key_conflict',
            format('this event_id or turn_id was already used for other content, at seq %s of task %s',
                   first.seq, first.task_id));
    END IF;
END
$$;

CREATE FUNCTION turnlog.is_retry(e turnlog.trace_events, opens_turn boolean) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
DECLARE
    first turnlog.trace_events := turnlog.keyed_event(e.task_id, e.event_id, CASE WHEN opens_turn THEN e.turn_id END);
BEGIN
    IF first.seq IS NULL THEN
        RETURN false;
    END IF;
    PERFORM turnlog.require_same(first, turnlog.digest(e), e.turn_id);
    RETURN true;
END
$$;
