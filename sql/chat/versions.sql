-- Turns that follow the same turn are versions of each other, so a task's turns are a tree. One branch is shown.
-- The rest is task_heads.hidden. A rewind cuts the branch, and a switch moves it; neither touches a row.

-- The rewind or switch that last hid a turn, or showed it again.
CREATE FUNCTION turnlog._last_flip(task text, of_turn int) RETURNS turnlog.trace_events
LANGUAGE plpgsql STABLE AS $$
DECLARE
    flip turnlog.trace_events;
BEGIN
    SELECT e.* INTO flip FROM turnlog.trace_events e
    WHERE e.task_id = task AND turnlog._changes_branch(e.event_type) AND turnlog._position_of(of_turn) <@ e.covers
    ORDER BY e.seq DESC LIMIT 1;
    RETURN flip;
END
$$;

-- The turn that ended the branch when this one was last on it.
CREATE FUNCTION turnlog._last_follower(turn turnlog.turns) RETURNS turnlog.turns
LANGUAGE plpgsql STABLE AS $$
DECLARE
    task text := turn.task_id;
    first int := turn.turn_no;
    flipped int8multirange := (turnlog._last_flip(task, first)).covers;
    later turnlog.turns;
BEGIN
    FOR later IN
        SELECT t.* FROM turnlog.turns t
        WHERE t.task_id = task AND t.turn_no > first AND turnlog._position_of(t.turn_no) <@ flipped ORDER BY t.turn_no
    LOOP
        IF (turnlog._turn_at(task, later.follows)).turn_no = turn.turn_no THEN
            turn := later;
        END IF;
    END LOOP;
    RETURN turn;
END
$$;

-- What is hidden while the branch ends in this turn.
CREATE FUNCTION turnlog._off_the_branch(turn turnlog.turns) RETURNS int8multirange
LANGUAGE plpgsql STABLE AS $$
DECLARE
    hidden int8multirange := turnlog._whole_turns(turn.turn_no + 1, (turnlog._turn_at(turn.task_id, NULL)).turn_no);
BEGIN
    WHILE turn.turn_no > 0 LOOP
        hidden := hidden + turnlog._whole_turns(turn.follows + 1, turn.turn_no - 1);
        turn := turnlog._turn_at(turn.task_id, turn.follows);
    END LOOP;
    RETURN hidden;
END
$$;

-- Returns NULL if the turn is shown already. The event's turn_no is where the two branches part, as a rewind's is.
CREATE FUNCTION turnlog._admit_switch(e turnlog.trace_events, head turnlog.task_heads) RETURNS turnlog.trace_events
LANGUAGE plpgsql STABLE AS $$
DECLARE
    turn turnlog.turns := turnlog._required_turn(e.task_id,
        coalesce(turnlog._readable(e.data) ->> 'turn_id', e.turn_id));
BEGIN
    IF NOT turnlog._is_rewound(turn.turn_no, head.hidden) THEN
        RETURN NULL;
    END IF;
    e.covers := turnlog._flipped(head.hidden, turnlog._off_the_branch(turnlog._last_follower(turn)));
    e.turn_no := turnlog._turn_of(lower(e.covers));
    e.turn_id := turn.turn_id;
    RETURN turnlog._interrupt_hidden(e, head);
END
$$;

-- A reply that was made from another branch must not join this one.
CREATE FUNCTION turnlog._require_same_branch(e turnlog.trace_events, switched_seq int) RETURNS void
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF e.turn_no >= (turnlog._event_at(e.task_id, switched_seq)).turn_no THEN
        PERFORM turnlog._refuse('turn_ended',
            format('task %s has been switched to another version since this reply''s context was read', e.task_id));
    END IF;
END
$$;

CREATE FUNCTION turnlog.switch(task_id text, turn_id text, event_id text DEFAULT NULL, tenant text DEFAULT NULL)
RETURNS turnlog.receipt
LANGUAGE sql
RETURN turnlog.append_event(task_id, 'switched', json_build_object('turn_id', turn_id),
    event_id => event_id, tenant => tenant);

COMMENT ON FUNCTION turnlog.switch IS
    'Shows that version again, with the turns that followed it. Cancels the unfinished turns that it hides.';

CREATE TYPE turnlog.turn_version AS (turn_id text, current boolean);

CREATE FUNCTION turnlog.versions(task_id text, turn_id text, tenant text DEFAULT NULL)
RETURNS SETOF turnlog.turn_version
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    head turnlog.task_heads := turnlog._read_head(task_id, tenant);
    turn turnlog.turns;
BEGIN
    IF head.erased IS NOT FALSE THEN
        PERFORM turnlog._refuse('not_found', format('there is no task %s', left(task_id, 512)));
    END IF;
    turn := turnlog._required_turn(task_id, turn_id);
    RETURN QUERY SELECT t.turn_id::text, NOT turnlog._is_rewound(t.turn_no, head.hidden) FROM turnlog.turns t
    WHERE t.task_id = task_id AND t.turn_no >= coalesce(turn.follows, 0) AND t.follows IS NOT DISTINCT FROM turn.follows
    ORDER BY t.turn_no;
END
$$;

COMMENT ON FUNCTION turnlog.versions IS 'The versions of a turn, oldest first, and which of them is shown.';
