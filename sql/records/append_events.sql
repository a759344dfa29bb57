-- A NUL or a lone surrogate would stop the parser that takes the list apart, so each \u is hidden from it meanwhile.
-- An escaped backslash becomes \u005c, which is then the only \u that there is.
CREATE FUNCTION turnlog._escapes_hidden(source json) RETURNS json
LANGUAGE sql IMMUTABLE
RETURN replace(replace(replace(source::text, '\\', chr(1)), '\u', '\\u'), chr(1), '\u005c')::json;

CREATE FUNCTION turnlog._escapes_shown(source json) RETURNS json
LANGUAGE sql IMMUTABLE
RETURN replace(replace(replace(source::text, '\\u', chr(1)), '\u005c', '\\'), chr(1), '\u')::json;

-- Admission looks at expected_seq last. A list that was made for an older log must fail for that reason and no other.
CREATE FUNCTION turnlog._require_seq(task text, expected int, read_seq int, for_tenant text) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    head turnlog.task_heads;
    last int;
BEGIN
    PERFORM turnlog._check_id('task_id', task),
        turnlog._check_id('tenant', coalesce(nullif(for_tenant, ''), 'default'));
    head := turnlog._lock_task(task, for_tenant);
    IF head.deleted_seq IS NOT NULL THEN
        PERFORM turnlog._require_undeleted(head, read_seq);
        expected := turnlog._meant_seq(head, expected);
    END IF;
    last := CASE WHEN expected IS NOT NULL THEN turnlog._last_seq(task) END;
    IF expected <> last THEN
        PERFORM turnlog._refuse('seq_mismatch', format('task %s is at seq %s, not %s', task, last, expected));
    END IF;
END
$$;

-- A framework makes a reply from the history that it loaded at some seq, and from its own messages since. That is
-- the log up to the reply, as admission assumes, unless something was taken back meanwhile. Then it is that seq.
CREATE FUNCTION turnlog._seen_by_framework(task text, loaded_at int) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT min(e.seq) - 1 FROM turnlog.trace_events e
            WHERE e.task_id = task AND e.seq > loaded_at AND e.event_type IN ('redacted', 'retracted'));
END
$$;

CREATE TYPE turnlog.listed_event AS (
    event_type text, data json, meta json, format text, turn_id text, event_id text, read_seq text,
    created_at timestamptz, seen text, repeats text
);

CREATE FUNCTION turnlog.append_events(
    task_id text, events json, expected_seq int DEFAULT NULL, tenant text DEFAULT NULL
) RETURNS int[]
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    escaped boolean;
    event json;
    e turnlog.listed_event;
    stored turnlog.receipt;
    seqs int[] := '{}';
BEGIN
    IF json_typeof(events) IS DISTINCT FROM 'array' THEN
        PERFORM turnlog._refuse('invalid_input', 'events must be a JSON list of objects');
    END IF;
    escaped := turnlog._has_escapes(events::text);
    IF escaped THEN
        events := turnlog._escapes_hidden(events);
    END IF;
    FOR event IN SELECT json_array_elements(events) LOOP
        IF json_typeof(event) <> 'object' THEN
            PERFORM turnlog._refuse('invalid_input', 'events must be a JSON list of objects');
        END IF;
        e := json_populate_record(NULL::turnlog.listed_event, event);
        IF escaped THEN
            e.data := turnlog._escapes_shown(e.data);
            e.meta := turnlog._escapes_shown(e.meta);
            e.turn_id := turnlog._readable(turnlog._escapes_shown(event -> 'turn_id')) #>> '{}';
            e.event_id := turnlog._readable(turnlog._escapes_shown(event -> 'event_id')) #>> '{}';
        END IF;
        IF e.read_seq !~ '^[0-9]{1,9}$' OR e.seen !~ '^[0-9]{1,9}$' OR e.repeats !~ '^[0-9]{1,9}$' THEN
            PERFORM turnlog._refuse('invalid_input', 'read_seq, seen and repeats must be whole numbers');
        ELSIF coalesce(e.read_seq, e.seen, e.repeats) IS NOT NULL
              OR seqs = '{}' AND expected_seq IS NOT NULL AND e.event_type <> 'record' THEN
            PERFORM turnlog._require_seq(task_id, expected_seq, e.read_seq::int, turnlog.current_tenant(tenant));
            e.seen := CASE WHEN e.seen IS NOT NULL THEN turnlog._seen_by_framework(task_id, e.seen::int) END;
        END IF;
        IF e.repeats IS NOT NULL THEN
            stored := turnlog._repeat_message(turnlog._event_at(task_id, e.repeats::int), e.turn_id);
        ELSIF e.event_type = 'message' AND json_typeof(e.data) = 'array' THEN
            stored := turnlog.append(task_id, e.data, e.format, e.turn_id, e.event_id, NULL, e.meta,
                                     expected_seq, e.created_at, tenant, e.seen);
        ELSE
            stored := turnlog.append_event(task_id, e.event_type, coalesce(e.data, '{}'), e.turn_id, e.event_id, NULL,
                                           e.meta, expected_seq, e.created_at, e.format, NULL, tenant, e.seen);
        END IF;
        IF stored.first_seq <= expected_seq OR stored.first_seq <> expected_seq + 1 AND expected_seq > 0 THEN
            PERFORM turnlog._refuse('seq_mismatch',
                format('event %s of the list repeats seq %s of task %s', cardinality(seqs) + 1, stored.seq, task_id));
        END IF;
        expected_seq := CASE WHEN expected_seq IS NOT NULL THEN stored.seq END;
        seqs := seqs || stored.seq;
    END LOOP;
    RETURN seqs;
END
$$;

COMMENT ON FUNCTION turnlog.append_events IS
    'Appends a list of events of any types, atomically, and returns the seq of each.';
