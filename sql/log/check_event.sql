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

-- What can be refused without looking at the task, and so before its lock is taken.
CREATE FUNCTION turnlog.check_event(e turnlog.trace_events) RETURNS void
LANGUAGE plpgsql STABLE AS $$
BEGIN
    PERFORM turnlog.check_id('task_id', e.task_id), turnlog.check_id('tenant', coalesce(nullif(e.tenant, ''), 'default')),
            turnlog.check_id('event_type', e.event_type), turnlog.check_id('event_id', coalesce(e.event_id, 'x')),
            turnlog.check_id('turn_id', coalesce(e.turn_id, 'x')),
            turnlog.check_payload(CASE e.event_type WHEN 'message' THEN 'a message' ELSE 'data' END, e.data, e.event_type LIKE 'trace.%'),
            turnlog.check_payload('meta', coalesce(e.meta, '{}'), false);
    IF e.seq IS NOT NULL THEN
        PERFORM turnlog.refuse('invalid_input', 'seq is given by turnlog; to restore data, load it with triggers disabled');
    ELSIF e.format IS NOT NULL AND (turnlog.traits(e.format)).list_key IS NULL THEN
        PERFORM turnlog.refuse_format(e.format);
    ELSIF e.delivery <> 'pending' OR e.delivery IS NOT NULL AND e.event_type <> 'message' THEN
        PERFORM turnlog.refuse('invalid_input', 'delivery can only be given as ''pending'', on a user message');
    END IF;
END
$$;
