-- A record is what a framework keeps beside the messages. Its meta has the key, and whatever ids and seqs tie it to
-- other events. Its data has the values, which may repeat what someone said. No projection reads it.

CREATE FUNCTION turnlog._admit_record(e turnlog.trace_events) RETURNS turnlog.trace_events
LANGUAGE plpgsql AS $$
DECLARE
    task text := e.task_id;
    meta json := turnlog._readable(e.meta);
    key text := meta ->> 'key';
BEGIN
    IF octet_length(key) BETWEEN 1 AND 512 IS NOT TRUE THEN
        PERFORM turnlog._check_id('a record''s meta.key', key);
    END IF;
    IF meta ->> 'replace' = 'true' THEN
        UPDATE turnlog.trace_events l SET data = '{}', meta = NULL, name = NULL, scrubbed = true
        WHERE l.task_id = task AND l.name BETWEEN key AND key AND l.event_type = 'record';
    END IF;
    e.name := key;
    RETURN e;
END
$$;

-- Every string in a JSON text that is not a key.
CREATE FUNCTION turnlog._strings_in(source text) RETURNS text[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(
        SELECT token[1]::json #>> '{}' FROM regexp_matches(source, '("(?:[^"\\]|\\.)*")(\s*:)?', 'g') AS token
        WHERE token[2] IS NULL);
END
$$;

-- JSON text in which each character is escaped as to_json would do it.
CREATE FUNCTION turnlog._one_spelling(source json) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN CASE WHEN turnlog._has_escapes(source::text) THEN turnlog._readable(source)::jsonb::text
        ELSE source::text END;
EXCEPTION WHEN numeric_value_out_of_range THEN
    RETURN source::text;
END
$$;
