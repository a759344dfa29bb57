-- In this file and elsewhere, "first" is the stored event that a retry repeats.

-- Spacing and key order are not content, so a retry may come from another serialiser. jsonb cannot hold a NUL, so the
-- last element tells one from U+FFFD; nor every number, and then the text has to do.
CREATE FUNCTION turnlog._checksum(event_type text, format text, data json, meta json) RETURNS bytea
LANGUAGE plpgsql STABLE AS $$
DECLARE
    content json := json_build_array(event_type, format, data, meta, strpos(concat(data, meta), '\u0000') > 0);
BEGIN
    RETURN sha256(convert_to(turnlog._readable(content)::jsonb::text, 'UTF8'));
EXCEPTION WHEN numeric_value_out_of_range THEN
    RETURN sha256(convert_to(content::text, 'UTF8'));
END
$$;

-- Whether a stored event has this content. Of a redacted one nothing is left to compare, so any content will do.
CREATE FUNCTION turnlog._has_content(e turnlog.trace_events, event_type text, format text, data json, meta json)
RETURNS boolean
LANGUAGE sql STABLE
RETURN (e).event_type = event_type AND CASE
    WHEN (e).scrubbed THEN coalesce((e).checksum = turnlog._checksum(event_type, format, data, meta), true)
    WHEN ((e).format, (e).data::text, (e).meta::text) IS NOT DISTINCT FROM (format, data::text, meta::text) THEN true
    WHEN (e).checksum IS NOT NULL -- a redaction has cut a provider's summary out of it
        THEN (e).checksum = turnlog._checksum(event_type, format, turnlog._without_digests(format, data), meta)
    ELSE turnlog._checksum(event_type, (e).format, (e).data, (e).meta)
        = turnlog._checksum(event_type, format, data, meta)
END;

-- The stored event that holds a retry key: the event_id if that is taken, else the opener of the turn.
CREATE FUNCTION turnlog._keyed_event(task text, retry_key text, opened_turn text) RETURNS turnlog.trace_events
LANGUAGE plpgsql STABLE AS $$
DECLARE
    first turnlog.trace_events;
BEGIN
    IF retry_key IS NOT NULL THEN
        SELECT e.* INTO first FROM turnlog.trace_events e
        WHERE e.task_id = task AND e.event_id BETWEEN retry_key AND retry_key ORDER BY e.event_id;
    END IF;
    IF first.seq IS NULL AND opened_turn IS NOT NULL THEN
        first := turnlog._event_at(task, (turnlog._turn_named(task, opened_turn)).seq);
    END IF;
    RETURN first;
END
$$;

-- A result and an edit go to the turn that they bear on, whichever they named.
CREATE FUNCTION turnlog._may_have_named(first turnlog.trace_events, turn_id text) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN turn_id IS NULL OR turn_id = (first).turn_id
    OR (first).answers IS NOT NULL OR (first).event_type IN ('retracted', 'rewound', 'switched', 'annotated');

CREATE FUNCTION turnlog._refuse_key(first turnlog.trace_events) RETURNS void
LANGUAGE sql STABLE
RETURN turnlog._refuse('key_conflict', format(
    'this event_id or turn_id was already used for other content, at seq %s of task %s', (first).seq, (first).task_id));

CREATE FUNCTION turnlog._require_same(first turnlog.trace_events, e turnlog.trace_events) RETURNS void
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF first.batch IS NOT NULL OR NOT turnlog._may_have_named(first, e.turn_id)
       OR NOT turnlog._has_content(first, e.event_type, e.format, e.data, e.meta) THEN
        PERFORM turnlog._refuse_key(first);
    END IF;
END
$$;

-- A repeated submit gets its first receipt, unless that would promise an answer that will never come.
CREATE FUNCTION turnlog._require_answerable(question turnlog.trace_events, hidden int8multirange) RETURNS void
LANGUAGE plpgsql STABLE AS $$
DECLARE
    task text := question.task_id;
BEGIN
    IF turnlog._is_rewound(question.turn_no, hidden) THEN
        PERFORM FROM turnlog.trace_events again
        WHERE again.task_id = task AND again.seq > question.seq AND again.role = 'user'
          AND NOT again.step <@ hidden AND again.data::text = question.data::text LIMIT 1;
        IF NOT FOUND THEN
            PERFORM turnlog._refuse('wrong_state', format(
                'turn %s of task %s was rewound: submit its replacement under a new turn_id and event_id',
                question.turn_id, task));
        END IF;
    ELSIF question.delivery IS NULL AND (turnlog._turn_at(task, question.turn_no)).ending IS NULL
          AND (turnlog._last_message(task, question.turn_no)).role = 'user' THEN
        PERFORM turnlog._refuse('key_conflict', format(
            'turn %s of task %s was appended and no worker will get it: submit under a new turn_id and event_id',
            question.turn_id, task));
    END IF;
END
$$;

CREATE FUNCTION turnlog._is_retry(e turnlog.trace_events, opens_turn boolean, hidden int8multirange) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
DECLARE
    first turnlog.trace_events := turnlog._keyed_event(e.task_id, e.event_id, CASE WHEN opens_turn THEN e.turn_id END);
BEGIN
    IF first.seq IS NULL THEN
        RETURN false;
    ELSIF e.delivery = 'pending' AND first.role = 'user' THEN
        PERFORM turnlog._require_answerable(first, hidden);
    END IF;
    e.format := CASE WHEN e.event_type = 'message' THEN e.format END;
    PERFORM turnlog._require_same(first, e);
    RETURN true;
END
$$;
