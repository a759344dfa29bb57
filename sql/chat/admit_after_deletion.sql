-- What a task that has been deleted still takes. See delete.sql.

CREATE FUNCTION turnlog._retired_key(kind text, id text) RETURNS bigint
LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN hashtextextended(kind || ' ' || id, 0);

CREATE FUNCTION turnlog._is_retired(task text, kind text, id text) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
DECLARE
    wanted bigint := turnlog._retired_key(kind, id);
BEGIN
    RETURN id IS NOT NULL AND EXISTS (SELECT FROM turnlog.retired_ids r WHERE r.task_id = task AND r.key = wanted);
END
$$;

-- Whether a deleted task that has not started again takes an event whose writer may not know of the deletion.
CREATE FUNCTION turnlog._may_follow_deletion(e turnlog.trace_events, role text) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN CASE e.event_type
        WHEN 'message' THEN role IN ('user', 'system') -- these start it again
        WHEN 'configured' THEN true -- this and an owner may come first, and next_head lists the task for neither
        WHEN 'task_described' THEN ARRAY(SELECT json_object_keys(turnlog._readable(e.data))) = '{owner}'
        -- An edit finds its target gone, and says so.
        ELSE e.event_type IN ('retracted', 'annotated', 'rewound', 'switched') OR e.trusted IS TRUE END;
END
$$;

-- Refuses a write that rests on what was read at some seq, if the task has been deleted since.
CREATE FUNCTION turnlog._require_undeleted(head turnlog.task_heads, read_seq int) RETURNS void
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF read_seq < head.deleted_seq THEN
        PERFORM turnlog._refuse('turn_ended', format('this is for a conversation that has been deleted from task %s',
                                                     head.task_id));
    END IF;
END
$$;

-- To a writer that expects seq 0, a deleted task is as a new one until it starts again.
CREATE FUNCTION turnlog._meant_seq(head turnlog.task_heads, expected int) RETURNS int
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN CASE WHEN expected = 0 AND head.active IS NULL THEN turnlog._last_seq(head.task_id) ELSE expected END;
END
$$;

-- Refuses an event that was meant for the conversation that has been deleted. role is a message's.
CREATE FUNCTION turnlog._admit_after_deletion(e turnlog.trace_events, role text, head turnlog.task_heads)
RETURNS turnlog.trace_events
LANGUAGE plpgsql STABLE AS $$
DECLARE
    old_turn boolean := turnlog._is_retired(e.task_id, 'turn', e.turn_id);
    made_at int := CASE
        WHEN e.seen IS NOT NULL THEN (turnlog._parsed_cursor(e.seen)).seq
        WHEN e.event_type = 'compacted' THEN turnlog._whole_number(turnlog._readable(e.data), 'through_seq') END;
    -- What record_usage writes has no text, and a late reply was still paid for.
    is_cost boolean := e.event_type = 'trace.usage' AND e.data::text = '{}';
BEGIN
    IF is_cost AND old_turn THEN
        e.turn_id := '~0';
        old_turn := false;
    END IF;
    PERFORM turnlog._require_undeleted(head, least(e.attempt, made_at));
    IF old_turn AND role IS DISTINCT FROM 'user' THEN
        PERFORM turnlog._refuse('turn_ended', format('that turn of task %s has been deleted', e.task_id));
    ELSIF old_turn OR turnlog._is_retired(e.task_id, 'event', e.event_id) THEN
        PERFORM turnlog._refuse('key_conflict',
            format('this event_id or turn_id was used before task %s was deleted: choose another', e.task_id));
    ELSIF head.active IS NULL AND num_nonnulls(e.expected_seq, e.seen) = 0 AND NOT is_cost
          AND NOT turnlog._may_follow_deletion(e, role) THEN
        PERFORM turnlog._refuse('turn_ended', format(
            'task %s has been deleted: start it again with a user or system message, or give expected_seq', e.task_id));
    END IF;
    e.expected_seq := turnlog._meant_seq(head, e.expected_seq);
    RETURN e;
END
$$;
