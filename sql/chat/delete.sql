-- A deleted task keeps one event, so that its seqs, and with them its attempts and cursors, and its turns' numbers
-- go on and never repeat. Of the ids that callers chose it keeps hashes. Nothing else is left.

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

CREATE FUNCTION turnlog.retire_ids(task text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO turnlog.retired_ids (task_id, key)
    SELECT e.task_id, turnlog.retired_key('event', e.event_id) FROM turnlog.trace_events e
    WHERE e.task_id = task AND e.event_id IS NOT NULL ON CONFLICT DO NOTHING;
    INSERT INTO turnlog.retired_ids (task_id, key)
    SELECT t.task_id, turnlog.retired_key('turn', t.turn_id) FROM turnlog.turns t
    WHERE t.task_id = task AND t.turn_no > 0 ON CONFLICT DO NOTHING;
END
$$;

-- Returns whether the task held anything.
CREATE FUNCTION turnlog.delete_one(head turnlog.task_heads) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    task text := head.task_id;
    latest int := greatest((turnlog.turn_at(task, NULL)).turn_no, head.deleted_turns);
    tombstone int;
BEGIN
    IF head.erased OR turnlog.last_seq(task) = head.deleted_seq THEN
        RETURN false;
    END IF;
    PERFORM turnlog.retire_ids(task);
    INSERT INTO turnlog.trace_events AS e (task_id, event_type, turn_id, target_seq, last_turn, tenant)
    VALUES (task, 'deleted', '~0', 0, latest, head.tenant) RETURNING e.seq INTO tombstone;
    DELETE FROM turnlog.trace_events e WHERE e.task_id = task AND e.seq < tombstone;
    PERFORM turnlog.delete_projections(task, NULL);
    PERFORM turnlog.add_turn(turnlog.turn_zero(task));
    RETURN true;
END
$$;

CREATE FUNCTION turnlog.delete(task_id text, tenant text DEFAULT NULL) RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    head turnlog.task_heads;
    deleted boolean := false;
BEGIN
    IF (turnlog.read_head(task_id, tenant)).erased IS FALSE THEN
        FOREACH head IN ARRAY turnlog.lock_family(task_id) LOOP
            deleted := turnlog.delete_one(head) OR deleted;
        END LOOP;
    END IF;
    RETURN deleted;
END
$$;

COMMENT ON FUNCTION turnlog.delete IS
    'Removes a conversation and its sub-agents for good, and returns whether there was one. Its id can start again.';
