-- Returns NULL for a retry: the name is the snapshot's key.
CREATE FUNCTION turnlog._admit_snapshot(e turnlog.trace_events) RETURNS turnlog.trace_events
LANGUAGE plpgsql STABLE AS $$
DECLARE
    data json := turnlog._readable(e.data);
    first turnlog.trace_events;
BEGIN
    PERFORM turnlog._check_id('a snapshot''s name', data ->> 'name');
    IF NOT turnlog._is_json_object(data ->> 'context') THEN
        PERFORM turnlog._refuse('invalid_input', 'a snapshot needs a "context"');
    ELSIF turnlog._nests_too_deep(data ->> 'context', 210) THEN -- a message's 200, within a request
        PERFORM turnlog._refuse('too_large', 'a snapshot''s context nests too deeply');
    END IF;
    e.name := data ->> 'name';
    first := turnlog._snapshot_named(e.task_id, e.name);
    IF first.seq IS NULL THEN
        RETURN e;
    ELSIF first.scrubbed OR NOT turnlog._has_content(first, e.event_type, NULL, e.data, e.meta) THEN
        PERFORM turnlog._refuse('key_conflict',
            format('task %s already has, or had, another snapshot named %s', e.task_id, e.name));
    END IF;
    RETURN NULL;
END
$$;
