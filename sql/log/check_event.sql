CREATE FUNCTION turnlog.check_id(name text, id text) RETURNS void
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF coalesce(id, '') = '' THEN
        PERFORM turnlog.refuse('invalid_input', format('%s must not be empty', name));
    ELSIF octet_length(id) > 512 THEN
        PERFORM turnlog.refuse('too_large', format('%s is longer than 512 bytes', name));
    END IF;
END
$$;

CREATE FUNCTION turnlog.check_payload(name text, payload json, any_json boolean) RETURNS void
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF octet_length(payload::text) > 64 * 1024 * 1024 THEN
        PERFORM turnlog.refuse('too_large', format('%s is larger than 64 MiB', name));
    ELSIF NOT any_json AND json_typeof(payload) <> 'object' THEN
        PERFORM turnlog.refuse('invalid_input', format('%s must be a JSON object, not %s', name, json_typeof(payload)));
    ELSIF turnlog.nests_too_deep(payload::text) THEN
        PERFORM turnlog.refuse('too_large', format('%s nests more than 200 levels deep', name));
    END IF;
END
$$;

-- Fills in defaults, and refuses what can be refused before the task's lock is taken.
CREATE FUNCTION turnlog.checked(e turnlog.trace_events) RETURNS turnlog.trace_events
LANGUAGE plpgsql STABLE AS $$
BEGIN
    e.tenant := turnlog.current_tenant(e.tenant);
    e.data := coalesce(e.data, '{}');
    e.meta := CASE WHEN json_typeof(e.meta) <> 'null' THEN e.meta END;
    PERFORM turnlog.check_id(name, id) FROM (VALUES
        ('task_id', coalesce(e.task_id, '')), ('event_type', coalesce(e.event_type, '')),
        ('tenant', nullif(e.tenant, '')), ('event_id', e.event_id), ('turn_id', e.turn_id)
    ) AS ids (name, id) WHERE id IS NOT NULL;
    PERFORM turnlog.check_payload(CASE e.event_type WHEN 'message' THEN 'a message' ELSE 'data' END,
                                  e.data, e.event_type LIKE 'trace.%'),
            turnlog.check_payload('meta', e.meta, false);
    IF e.seq IS NOT NULL THEN
        PERFORM turnlog.refuse('invalid_input',
            'seq is given by turnlog; to restore data, load it with triggers disabled');
    END IF;
    RETURN e;
END
$$;

-- These two tests pass for nearly every event, and then turnlog.checked would do nothing. PL/pgSQL prepares each
-- expression that it reaches anew in every transaction, so on the write path a cheap test stands before whatever
-- is seldom needed.
CREATE FUNCTION turnlog.is_plain_object(payload text) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN ascii(payload) = ascii('{') AND octet_length(payload) < 1000000 AND turnlog.brackets(payload) < 200;

CREATE FUNCTION turnlog.are_plain_ids(task_id text, event_type text, tenant text, event_id text, turn_id text)
RETURNS boolean
LANGUAGE sql STABLE
RETURN num_nulls(task_id, event_type, tenant) = 0
   AND array_position(ARRAY[task_id, event_type, event_id, turn_id], '') IS NULL
   AND octet_length(concat(task_id, event_type, tenant, event_id, turn_id)) <= 512;
