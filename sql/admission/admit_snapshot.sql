-- Returns NULL for a retry: the name is the snapshot's key.
CREATE FUNCTION turnlog.admit_snapshot(e turnlog.trace_events) RETURNS turnlog.trace_events
LANGUAGE plpgsql STABLE AS $$
DECLARE
    data json := turnlog.readable(e.data);
    first turnlog.trace_events;
BEGIN
    PERFORM turnlog.check_id('a snapshot''s name', data ->> 'name');
    IF NOT turnlog.is_json_object(data ->> 'context') THEN
        PERFORM turnlog.refuse('invalid_input', 'a snapshot needs a "context"');
    ELSIF turnlog.nests_too_deep(data ->> 'context', 210) THEN -- a message's 200, within a request
        PERFORM turnlog.refuse('too_large', 'a snapshot''s context nests too deeply');
    END IF;
    e.name := data ->> 'name';
    first := turnlog.snapshot_named(e.task_id, e.name);
    IF first.seq IS NULL THEN
        RETURN e;
    ELSIF first.scrubbed OR NOT turnlog.has_content(first, e.event_type, NULL, e.data, e.meta) THEN
        PERFORM turnlog.refuse('key_conflict',
            format('task %s already has, or had, another snapshot named %s', e.task_id, e.name));
    END IF;
    RETURN NULL;
END
$$;
