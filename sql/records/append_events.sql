-- A NUL or a lone surrogate would stop the parser that takes the list apart, so each \u is hidden from it meanwhile.
-- An escaped backslash becomes \u005c, which is then the only \u that there is.
CREATE FUNCTION turnlog.escapes_hidden(source json) RETURNS json
LANGUAGE sql IMMUTABLE
RETURN replace(replace(replace(source::text, '\\', chr(1)), '\u', '\\u'), chr(1), '\u005c')::json;

CREATE FUNCTION turnlog.escapes_shown(source json) RETURNS json
LANGUAGE sql IMMUTABLE
RETURN replace(replace(replace(source::text, '\\u', chr(1)), '\u005c', '\\'), chr(1), '\u')::json;

CREATE FUNCTION turnlog.append_events(task_id text, events json, expected_seq int DEFAULT NULL, tenant text DEFAULT NULL)
RETURNS int[]
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    e record;
    seq int;
    seqs int[] := '{}';
BEGIN
    IF json_typeof(events) IS DISTINCT FROM 'array' THEN
        PERFORM turnlog.refuse('invalid_input', 'events must be a JSON list of objects');
    END IF;
    FOR e IN
        SELECT json_typeof(event) AS kind, f.*
        FROM json_array_elements(turnlog.escapes_hidden(events)) AS event,
             json_to_record(CASE WHEN json_typeof(event) = 'object' THEN event ELSE '{}' END)
                 AS f (event_type text, data json, meta json, format text, turn_id json, event_id json)
    LOOP
        IF e.kind <> 'object' THEN
            PERFORM turnlog.refuse('invalid_input', 'events must be a JSON list of objects');
        END IF;
        seq := (turnlog.append_event(
            task_id, e.event_type, coalesce(turnlog.escapes_shown(e.data), '{}'),
            turnlog.readable(turnlog.escapes_shown(e.turn_id)) #>> '{}',
            turnlog.readable(turnlog.escapes_shown(e.event_id)) #>> '{}',
            NULL, turnlog.escapes_shown(e.meta), expected_seq, NULL, e.format, NULL, tenant)).seq;
        IF seq <= expected_seq OR seq <> expected_seq + 1 AND expected_seq > 0 THEN
            PERFORM turnlog.refuse('seq_mismatch',
                format('event %s of the list repeats seq %s of task %s', cardinality(seqs) + 1, seq, task_id));
        END IF;
        expected_seq := CASE WHEN expected_seq IS NOT NULL THEN seq END;
        seqs := seqs || seq;
    END LOOP;
    RETURN seqs;
END
$$;

COMMENT ON FUNCTION turnlog.append_events IS
    'Appends a list of events of any types, atomically, and returns the seq of each.';
