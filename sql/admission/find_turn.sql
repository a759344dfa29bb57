-- The turn with this number. With NULL, the task's latest, even if that has been rewound.
CREATE FUNCTION turnlog._turn_at(task text, number int) RETURNS turnlog.turns
LANGUAGE plpgsql STABLE AS $$
DECLARE
    turn turnlog.turns;
BEGIN
    SELECT t.* INTO turn FROM turnlog.turns t
    WHERE t.task_id = task AND t.turn_no <= coalesce(number, 2147483647) ORDER BY t.turn_no DESC LIMIT 1;
    RETURN turn;
END
$$;

-- NULL if there is none. A turn is found through its opener's row, and turn 0, which has none, is always "~0".
CREATE FUNCTION turnlog._turn_named(task text, name text) RETURNS turnlog.turns
LANGUAGE plpgsql STABLE AS $$
DECLARE
    opener bigint := 0;
BEGIN
    IF name <> '~0' THEN
        SELECT t.position INTO opener FROM turnlog.transcript t
        WHERE t.task_id = task AND t.role = 'user' AND t.turn_id BETWEEN name AND name AND t.kind <> 'message'
        ORDER BY t.turn_id;
    END IF;
    RETURN CASE WHEN name IS NOT NULL AND opener IS NOT NULL THEN turnlog._turn_at(task, turnlog._turn_of(opener)) END;
END
$$;

CREATE FUNCTION turnlog._required_turn(task text, name text) RETURNS turnlog.turns
LANGUAGE plpgsql STABLE AS $$
DECLARE
    turn turnlog.turns := turnlog._turn_named(task, name);
BEGIN
    IF name IS NULL THEN
        PERFORM turnlog._refuse('invalid_input', 'this event must name its turn');
    ELSIF turn.task_id IS NULL THEN
        PERFORM turnlog._refuse('not_found', format('task %s has no turn %s', task, left(name, 512)));
    END IF;
    RETURN turn;
END
$$;

CREATE FUNCTION turnlog._is_rewound(turn_no int, hidden int8multirange) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN turnlog._position_of(turn_no) <@ hidden;

-- Whether an event changes which branch of turns is shown; see chat/versions.sql.
CREATE FUNCTION turnlog._changes_branch(event_type text) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN event_type IN ('rewound', 'switched');

-- What is hidden after such an event: of the positions that it covers, the shown are hidden and the hidden are shown.
CREATE FUNCTION turnlog._flipped(hidden int8multirange, covers int8multirange) RETURNS int8multirange
LANGUAGE sql IMMUTABLE
RETURN (hidden - covers) + (covers - hidden);

-- The number of the last turn, up to this one, that has not been rewound.
CREATE FUNCTION turnlog._last_standing(turn_no int, hidden int8multirange) RETURNS int
LANGUAGE sql IMMUTABLE
RETURN turnlog._turn_of(upper(turnlog._whole_turns(0, turn_no) - hidden) - 1);

-- The turn that an event is meant for: the one it names, else its attempt's, else the claimed one, else the latest.
CREATE FUNCTION turnlog._meant_turn(task text, name text, attempt int, live_turn int) RETURNS turnlog.turns
LANGUAGE plpgsql STABLE AS $$
DECLARE
    turn turnlog.turns := turnlog._turn_at(task, live_turn);
BEGIN
    IF name <> turn.turn_id THEN
        RETURN turnlog._required_turn(task, name);
    ELSIF name IS NULL AND attempt <> coalesce(turn.attempt, 0) THEN
        RETURN turnlog._turn_at(task, coalesce((turnlog._event_at(task, attempt)).turn_no, turn.turn_no));
    END IF;
    RETURN turn;
END
$$;

-- The same for an event that is no reply. If it names no turn, it passes over those that have been rewound.
CREATE FUNCTION turnlog._standing_turn(task text, name text, attempt int, head turnlog.task_heads) RETURNS turnlog.turns
LANGUAGE plpgsql STABLE AS $$
DECLARE
    turn turnlog.turns := turnlog._meant_turn(task, name, attempt, head.live_turn);
BEGIN
    IF name IS NULL AND attempt IS NULL AND turnlog._is_rewound(turn.turn_no, head.hidden) THEN
        RETURN turnlog._turn_at(task, turnlog._last_standing(turn.turn_no, head.hidden));
    END IF;
    RETURN turn;
END
$$;

-- The same for a reply or a delta. After a rewind, one that names no turn is late, and stays with the rewound turn,
-- which refuses it. After a switch, the branch that is shown goes on.
CREATE FUNCTION turnlog._replied_turn(task text, name text, attempt int, head turnlog.task_heads) RETURNS turnlog.turns
LANGUAGE sql STABLE AS $$ -- a string, or Citus would see a cycle
    SELECT CASE WHEN (head).switched_seq IS NULL THEN turnlog._meant_turn(task, name, attempt, (head).live_turn)
                ELSE turnlog._standing_turn(task, name, attempt, head) END
$$;

-- The same for an ending or a move. If it names no turn, it also passes over those that no worker has begun.
CREATE FUNCTION turnlog._begun_turn(task text, name text, attempt int, head turnlog.task_heads) RETURNS turnlog.turns
LANGUAGE plpgsql STABLE AS $$
DECLARE
    turn turnlog.turns := turnlog._standing_turn(task, name, attempt, head);
BEGIN
    WHILE name IS NULL AND attempt IS NULL AND turn.delivery_status = 'pending' LOOP
        turn := turnlog._turn_at(task, turn.follows);
        IF turn.turn_no = 0 THEN
            PERFORM turnlog._refuse('wrong_state',
                format('no turn of task %s has begun: name the pending one by its turn_id', task));
        END IF;
    END LOOP;
    RETURN turn;
END
$$;

-- The same for an ending. A cancel that names no turn is for the one that a worker has, or would get next.
CREATE FUNCTION turnlog._ended_turn(task text, event_type text, name text, attempt int, head turnlog.task_heads)
RETURNS turnlog.turns
LANGUAGE plpgsql STABLE AS $$
DECLARE
    turn turnlog.turns;
BEGIN
    IF event_type = 'turn_cancelled' AND name IS NULL AND attempt IS NULL THEN
        turn := turnlog._first_due(task);
    END IF;
    RETURN CASE WHEN turn.task_id IS NULL THEN turnlog._begun_turn(task, name, attempt, head) ELSE turn END;
END
$$;

CREATE FUNCTION turnlog._last_shown_turn(head turnlog.task_heads) RETURNS turnlog.turns
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN turnlog._turn_at(
        head.task_id, turnlog._last_standing((turnlog._turn_at(head.task_id, NULL)).turn_no, head.hidden));
END
$$;
