CREATE TYPE turnlog.stored AS (
    seq int, turn_id text, event_type text, key text, format text, data json, meta json,
    rewound boolean, retraction json, placeholder text
);

CREATE TYPE turnlog.found_records AS (seq int, cursor text, stale boolean, records json, events json);

-- A summary may repeat any message before it, and does not outlast one. A record that "covers" them all also rests on
-- which of their turns are shown. Any other is one branch's, so going to another branch takes nothing from it.
CREATE FUNCTION turnlog._is_outdated_summary(summary turnlog.trace_events) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
DECLARE
    task text := summary.task_id;
    made_at int := summary.seq;
    meta json := turnlog._readable(summary.meta);
    covered int8multirange;
BEGIN
    IF meta ->> 'summary' IS DISTINCT FROM 'true' THEN
        RETURN false;
    ELSIF meta -> 'covers' IS NOT NULL THEN
        covered := (SELECT turnlog._whole_turns(0, t.turn_no) FROM turnlog.turns t
                    WHERE t.task_id = task AND t.seq < made_at ORDER BY t.turn_no DESC LIMIT 1);
    END IF;
    RETURN EXISTS (
        SELECT FROM turnlog.trace_events e
        WHERE e.task_id = task AND e.seq > made_at AND CASE
            WHEN e.event_type = 'retracted'
                THEN e.target_seq < made_at AND turnlog._readable(e.data) -> 'branched' IS NULL
            WHEN turnlog._changes_branch(e.event_type) THEN e.covers && covered END);
END
$$;

-- An event as a framework may load it: through the gate, and with word of what hides it.
CREATE FUNCTION turnlog._loadable(e turnlog.trace_events, hidden int8multirange) RETURNS turnlog.stored
LANGUAGE plpgsql STABLE AS $$
DECLARE
    task text := e.task_id;
    at_seq int := e.seq;
    place bigint;
    loaded turnlog.stored := ROW(e.seq, e.turn_id::text, e.event_type, e.name::text, e.format,
        CASE WHEN e.scrubbed IS NULL THEN e.data END, e.meta, turnlog._is_rewound(e.turn_no, hidden),
        NULL::json, NULL::text);
BEGIN
    IF e.role IS NOT NULL THEN
        loaded.data := CASE WHEN e.scrubbed IS NULL THEN turnlog._sound_data(e) END;
        SELECT r.data INTO loaded.retraction FROM turnlog.trace_events r
        WHERE r.task_id = task AND r.target_seq BETWEEN at_seq AND at_seq AND r.event_type = 'retracted'
        ORDER BY r.target_seq DESC, r.seq DESC LIMIT 1;
    ELSIF e.event_type = 'record' AND turnlog._mentions(e.meta, '{%summary%}') THEN
        loaded.data := CASE WHEN NOT turnlog._is_outdated_summary(e) THEN loaded.data END;
    END IF;
    IF e.message_type IS NOT NULL AND e.scrubbed IS NULL THEN
        place := (turnlog._line_of(e)).position;
        SELECT t.settled_content INTO loaded.placeholder FROM turnlog._gated_transcript t
        WHERE t.task_id = task AND t.position = place AND t.gated;
        IF FOUND THEN
            loaded.data := NULL;
            loaded.meta := NULL;
        END IF;
    END IF;
    RETURN loaded;
END
$$;

CREATE FUNCTION turnlog._records_between(task text, first_key text, last_key text, max_keys int) RETURNS json
LANGUAGE plpgsql STABLE AS $$
DECLARE
    kept turnlog.trace_events;
    loaded turnlog.stored[] := '{}';
BEGIN
    IF max_keys IS NOT NULL THEN
        first_key := (SELECT min(k.name) FROM (
            SELECT DISTINCT e.name FROM turnlog.trace_events e
            WHERE e.task_id = task AND e.name BETWEEN first_key AND last_key AND e.event_type = 'record'
            ORDER BY e.name DESC LIMIT max_keys) k);
    END IF;
    FOR kept IN
        SELECT e.* FROM turnlog.trace_events e
        WHERE e.task_id = task AND e.name BETWEEN first_key AND last_key AND e.event_type = 'record'
        ORDER BY e.name DESC, e.seq
    LOOP
        loaded := loaded || turnlog._loadable(kept, '{}');
    END LOOP;
    RETURN array_to_json(loaded);
END
$$;

CREATE FUNCTION turnlog._events_in(task text, seqs json, hidden int8multirange) RETURNS json
LANGUAGE plpgsql STABLE AS $$
DECLARE
    span json;
    first int;
    last int;
    event turnlog.trace_events;
    loaded turnlog.stored[] := '{}';
BEGIN
    IF seqs::text !~ '^\s*\[(\s*,?\s*\[\s*[0-9]{1,9}\s*,\s*[0-9]{1,9}\s*\])*\s*\]\s*$' THEN
        PERFORM turnlog._refuse('invalid_input', 'seqs must be a JSON list of [first, last]');
    END IF;
    FOR span IN SELECT json_array_elements(seqs) LOOP
        first := (span ->> 0)::int;
        last := (span ->> 1)::int;
        FOR event IN
            SELECT e.* FROM turnlog.trace_events e
            WHERE e.task_id = task AND e.seq BETWEEN first AND last AND (e.role IS NOT NULL OR first = last)
        LOOP
            loaded := loaded || turnlog._loadable(event, hidden);
        END LOOP;
    END LOOP;
    RETURN array_to_json(ARRAY(SELECT l FROM unnest(loaded) l ORDER BY l.seq));
END
$$;

-- Names the log as far as one event, which a rollback or a delete takes away, and the gate as it is now.
CREATE FUNCTION turnlog._records_cursor(seq int, nonce int, message_types text[]) RETURNS text
LANGUAGE sql STABLE
RETURN concat_ws('.', seq, nonce, CASE WHEN message_types <> '{}' THEN turnlog._gate_version() END);

CREATE FUNCTION turnlog._is_stale(head turnlog.task_heads, cursor text) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
DECLARE
    task text := head.task_id;
    since int := substring(cursor FROM '^[0-9]{1,9}')::int;
    its_nonce int;
    has_hidden boolean;
BEGIN
    SELECT min(e.nonce) FILTER (WHERE e.seq = since),
           bool_or(e.seq > since AND (e.event_type IN ('retracted', 'redacted')
               OR turnlog._changes_branch(e.event_type)))
    INTO its_nonce, has_hidden FROM turnlog.trace_events e WHERE e.task_id = task AND e.seq >= since;
    RETURN its_nonce IS NULL OR has_hidden OR turnlog._records_cursor(since, its_nonce, head.message_types) <> cursor;
END
$$;

CREATE FUNCTION turnlog.records(
    task_id text, first_key text DEFAULT NULL, last_key text DEFAULT NULL, max_keys int DEFAULT NULL,
    seqs json DEFAULT NULL, cursor text DEFAULT NULL, tenant text DEFAULT NULL
) RETURNS turnlog.found_records
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    head turnlog.task_heads := turnlog._read_head(task_id, tenant);
    result turnlog.found_records := ROW(0, NULL::text, true, '[]'::json, '[]'::json);
    last record;
BEGIN
    IF max_keys < 0 THEN
        PERFORM turnlog._refuse('invalid_input', 'max_keys must not be negative');
    ELSIF head.erased IS NOT FALSE THEN
        RETURN result;
    END IF;
    SELECT e.seq, e.nonce INTO last FROM turnlog.trace_events e WHERE e.task_id = task_id ORDER BY e.seq DESC LIMIT 1;
    result.cursor := CASE WHEN FOUND THEN turnlog._records_cursor(last.seq, last.nonce, head.message_types) END;
    result.seq := coalesce(last.seq, 0);
    result.stale := cursor IS NULL OR turnlog._is_stale(head, cursor);
    IF first_key IS NOT NULL THEN
        result.records := turnlog._records_between(task_id, first_key, coalesce(last_key, first_key), max_keys);
    END IF;
    IF seqs IS NOT NULL THEN
        result.events := turnlog._events_in(task_id, seqs, head.hidden);
    END IF;
    RETURN result;
END
$$;

COMMENT ON FUNCTION turnlog.records IS
    'Records by key and events by seq, through the gate, and whether what was read up to the cursor still holds.';
