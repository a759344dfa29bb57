-- What a task that has been deleted still takes. See delete.sql.

CREATE FUNCTION turnlog.retired_key(kind text, id text) RETURNS bigint
LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN hashtextextended(kind || ' ' || id, 0);

CREATE FUNCTION turnlog.is_retired(task text, kind text, id text) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
DECLARE
    wanted bigint := turnlog.retired_key(kind, id);
BEGIN
    RETURN id IS NOT NULL AND EXISTS (SELECT FROM turnlog.retired_ids r WHERE r.task_id = task AND r.key = wanted);
END
$$;

-- Whether an event makes sense only after some message.
CREATE FUNCTION turnlog.is_sequel(event_type text, role text) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN role IN ('assistant', 'tool') OR event_type IN ('delta', 'snapshot', 'trace.usage')
    OR starts_with(event_type, 'turn_');

-- Refuses an event that was meant for the conversation that has been deleted. role is a message's.
CREATE FUNCTION turnlog.admit_after_deletion(e turnlog.trace_events, role text, head turnlog.task_heads)
RETURNS turnlog.trace_events
LANGUAGE plpgsql STABLE AS $$
DECLARE
    old_turn boolean := turnlog.is_retired(e.task_id, 'turn', e.turn_id);
    made_at int := CASE
        WHEN e.seen IS NOT NULL THEN (turnlog.parsed_cursor(e.seen)).seq
        WHEN e.event_type = 'compacted' THEN turnlog.whole_number(turnlog.readable(e.data), 'through_seq') END;
BEGIN
    IF least(e.attempt, made_at) < head.deleted_seq OR old_turn AND role IS DISTINCT FROM 'user' THEN
        PERFORM turnlog.refuse('turn_ended', format('that turn of task %s has been deleted', e.task_id));
    ELSIF old_turn OR turnlog.is_retired(e.task_id, 'event', e.event_id) THEN
        PERFORM turnlog.refuse('key_conflict',
            format('this event_id or turn_id was used before task %s was deleted: choose another', e.task_id));
    ELSIF head.formats = '{}' AND turnlog.is_sequel(e.event_type, role)
          AND num_nonnulls(e.turn_id, e.expected_seq, e.seen) = 0 THEN
        PERFORM turnlog.refuse('turn_ended', format(
            'task %s has been deleted: start it again with a user or system message, or give expected_seq', e.task_id));
    END IF;
    IF e.expected_seq = 0 THEN -- as for a new task
        e.expected_seq := head.deleted_seq;
    END IF;
    RETURN e;
END
$$;
