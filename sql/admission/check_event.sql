CREATE FUNCTION turnlog._check_id(name text, id text) RETURNS void
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF coalesce(id, '') = '' THEN
        PERFORM turnlog._refuse('invalid_input', format('%s must not be empty', name));
    ELSIF octet_length(id) > 512 THEN
        PERFORM turnlog._refuse('too_large', format('%s is longer than 512 bytes', name));
    END IF;
END
$$;

CREATE FUNCTION turnlog._max_payload() RETURNS int
LANGUAGE sql IMMUTABLE
RETURN 64 * 1024 * 1024;

-- Unlike a cast to text, this makes no copy. It may miss a value that is stored compressed.
CREATE FUNCTION turnlog._is_plainly_too_large(payload json) RETURNS boolean
LANGUAGE sql STABLE
RETURN pg_column_size(payload) > turnlog._max_payload() + 4;

CREATE FUNCTION turnlog._check_payload(name text, payload json, any_json boolean) RETURNS void
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF turnlog._is_plainly_too_large(payload) OR octet_length(payload::text) > turnlog._max_payload() THEN
        PERFORM turnlog._refuse('too_large', format('%s is larger than 64 MiB', name));
    ELSIF NOT any_json AND json_typeof(payload) <> 'object' THEN
        PERFORM turnlog._refuse('invalid_input',
            format('%s must be a JSON object, not %s', name, json_typeof(payload)));
    ELSIF turnlog._nests_too_deep(payload::text) THEN
        PERFORM turnlog._refuse('too_large', format('%s nests more than 200 levels deep', name));
    END IF;
END
$$;

-- Clients' libraries have no place for any other time.
CREATE FUNCTION turnlog._check_time(name text, at timestamptz) RETURNS void
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF at < '0001-01-01 00:00Z' OR at >= '10000-01-01 00:00Z' THEN
        PERFORM turnlog._refuse('invalid_input',
            format('%s must be in the years 1 to 9999; was a time in milliseconds taken for seconds?', name));
    END IF;
END
$$;

CREATE FUNCTION turnlog._known_format(format text) RETURNS text
LANGUAGE sql STABLE
RETURN CASE WHEN format IS NULL THEN turnlog._default_format()
            ELSE coalesce(turnlog._stored_format(format), turnlog._refuse_format(format, false)::text) END;

-- Fills in defaults, and refuses what can be refused before the task's lock is taken.
CREATE FUNCTION turnlog._checked_event(e turnlog.trace_events) RETURNS turnlog.trace_events
LANGUAGE plpgsql STABLE AS $$
BEGIN
    e.tenant := turnlog.current_tenant(e.tenant);
    e.data := coalesce(e.data, '{}');
    IF turnlog._are_short_ids(e.task_id, e.event_type, e.tenant, e.event_id, e.turn_id) IS NOT TRUE THEN
        PERFORM turnlog._check_id(name, id) FROM (VALUES
            ('task_id', coalesce(e.task_id, '')), ('event_type', coalesce(e.event_type, '')),
            ('tenant', nullif(e.tenant, '')), ('event_id', e.event_id), ('turn_id', e.turn_id)
        ) AS ids (name, id) WHERE id IS NOT NULL;
    END IF;
    IF NOT turnlog._is_small_object(e.data) THEN
        PERFORM turnlog._check_payload(
            CASE e.event_type WHEN 'message' THEN 'a message' ELSE 'data' END, e.data, e.event_type LIKE 'trace.%');
    END IF;
    IF NOT turnlog._is_small_object(e.meta) THEN
        e.meta := CASE WHEN json_typeof(e.meta) <> 'null' THEN e.meta END;
        PERFORM turnlog._check_payload('meta', e.meta, false);
    END IF;
    IF e.created_at IS NOT NULL THEN
        PERFORM turnlog._check_time('created_at', e.created_at);
    END IF;
    IF e.seq IS NOT NULL THEN
        PERFORM turnlog._refuse('invalid_input',
            'seq is given by turnlog; to restore data, load it with triggers disabled');
    END IF;
    RETURN e;
END
$$;

-- Cheap tests that nearly every event passes. If it does, the checks above would find nothing.
CREATE FUNCTION turnlog._is_small_object(payload json) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN octet_length(payload::text) < 1000000 AND ascii(payload::text) = ascii('{')
    AND turnlog._brackets(payload::text) < 200;

CREATE FUNCTION turnlog._are_short_ids(task_id text, event_type text, tenant text, event_id text, turn_id text)
RETURNS boolean
LANGUAGE sql STABLE
RETURN num_nulls(task_id, event_type, tenant) = 0
   AND array_position(ARRAY[task_id, event_type, event_id, turn_id], '') IS NULL
   AND octet_length(concat(task_id, event_type, tenant, event_id, turn_id)) <= 512;
