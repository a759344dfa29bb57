CREATE FUNCTION turnlog.event_at(task text, at_seq int) RETURNS turnlog.trace_events
LANGUAGE plpgsql STABLE AS $$
DECLARE
    event turnlog.trace_events;
BEGIN
    SELECT e.* INTO event FROM turnlog.trace_events e WHERE e.task_id = task AND e.seq = at_seq;
    RETURN event;
END
$$;

-- What the next event needs to know of the last one.
CREATE TYPE turnlog.tail AS (seq int, turn_no int, turn_id text, opener_seq int);

CREATE FUNCTION turnlog.tail_of(task text) RETURNS turnlog.tail
LANGUAGE plpgsql STABLE AS $$
DECLARE
    tail turnlog.tail;
BEGIN
    SELECT e.seq, e.turn_no, e.turn_id, e.opener_seq INTO tail
    FROM turnlog.trace_events e WHERE e.task_id = task ORDER BY e.seq DESC LIMIT 1;
    RETURN tail;
END
$$;

-- Not a SQL body: Citus takes one that selects a field of another function's result for a circular dependency.
CREATE FUNCTION turnlog.last_seq(task text) RETURNS int
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN coalesce((turnlog.tail_of(task)).seq, 0);
END
$$;

CREATE FUNCTION turnlog.row_at(task text, at_position bigint) RETURNS turnlog.transcript
LANGUAGE plpgsql STABLE AS $$
DECLARE
    line turnlog.transcript;
BEGIN
    SELECT t.* INTO line FROM turnlog.transcript t WHERE t.task_id = task AND t.position = at_position;
    RETURN line;
END
$$;

-- The turn's last assistant row, if no message has completed it. Only that one can be streaming.
CREATE FUNCTION turnlog.last_stream(task text, in_turn int) RETURNS turnlog.transcript
LANGUAGE plpgsql STABLE AS $$
DECLARE
    line turnlog.transcript;
BEGIN
    SELECT t.* INTO line FROM turnlog.transcript t
    WHERE t.task_id = task
      AND t.position > turnlog.position_of(in_turn) AND t.position < turnlog.position_of(in_turn + 1)
      AND t.role = 'assistant'
    ORDER BY t.position DESC LIMIT 1;
    RETURN CASE WHEN line.message_seq IS NULL THEN line END;
END
$$;

CREATE FUNCTION turnlog.last_turn_no(task text) RETURNS int
LANGUAGE plpgsql STABLE AS $$
DECLARE
    last int;
BEGIN
    SELECT t.turn_no INTO last FROM turnlog.transcript t WHERE t.task_id = task ORDER BY t.position DESC LIMIT 1;
    RETURN coalesce(last, 0);
END
$$;

-- A turn is its opener's row. Turn 0 has no opener, and no row until it ends.
CREATE FUNCTION turnlog.turn_at(task text, turn_no int) RETURNS turnlog.transcript
LANGUAGE plpgsql STABLE AS $$
DECLARE
    turn turnlog.transcript := turnlog.row_at(task, turnlog.position_of(turn_no));
BEGIN
    IF turn.task_id IS NULL AND turn_no = 0 THEN
        turn.task_id := task;
        turn.seq := 0;
        turn.turn_no := 0;
        turn.turn_id := '~0';
    END IF;
    RETURN turn;
END
$$;

CREATE FUNCTION turnlog.turn_named(task text, name text) RETURNS turnlog.transcript
LANGUAGE plpgsql STABLE AS $$
DECLARE
    turn turnlog.transcript;
BEGIN
    IF name = '~0' THEN
        RETURN turnlog.turn_at(task, 0);
    END IF;
    SELECT t.* INTO turn FROM turnlog.transcript t
    WHERE t.task_id = task AND t.role = 'user' AND t.turn_id BETWEEN name AND name AND t.kind <> 'message'
    ORDER BY t.turn_id;
    RETURN turn;
END
$$;

CREATE FUNCTION turnlog.required_turn(task text, name text) RETURNS turnlog.transcript
LANGUAGE plpgsql STABLE AS $$
DECLARE
    turn turnlog.transcript := turnlog.turn_named(task, name);
BEGIN
    IF name IS NULL THEN
        PERFORM turnlog.refuse('invalid_input', 'this event must name its turn');
    ELSIF turn.task_id IS NULL THEN
        PERFORM turnlog.refuse('not_found', format('task %s has no turn %s', task, left(name, 512)));
    END IF;
    RETURN turn;
END
$$;

-- The turn that an event joins: the one it names, else its attempt's, else the claimed one, else the latest begun.
-- While one turn simply goes on, the last event says all there is to know of it. Such a turn has the kind "current".
CREATE FUNCTION turnlog.joined_turn(task text, name text, attempt int, live_turn int, tail turnlog.tail)
RETURNS turnlog.transcript
LANGUAGE plpgsql STABLE AS $$
DECLARE
    turn turnlog.transcript;
BEGIN
    IF tail.opener_seq IS NOT NULL AND attempt IS NULL AND coalesce(name = tail.turn_id, true) THEN
        turn.task_id := task;
        turn.seq := tail.opener_seq;
        turn.turn_no := tail.turn_no;
        turn.turn_id := tail.turn_id;
        turn.kind := 'current';
        RETURN turn;
    ELSIF name IS NOT NULL THEN
        RETURN turnlog.required_turn(task, name);
    ELSIF attempt IS NOT NULL OR live_turn IS NOT NULL THEN
        turn := turnlog.turn_at(task, coalesce(live_turn, 0));
        IF attempt <> coalesce(turn.attempt, 0) THEN
            RETURN turnlog.turn_at(task, coalesce((turnlog.event_at(task, attempt)).turn_no, turn.turn_no));
        END IF;
        RETURN turn;
    END IF;
    SELECT t.* INTO turn FROM turnlog.transcript t
    WHERE t.task_id = task AND turnlog.is_opener(t.position) AND t.status <> 'rewound'
      AND t.delivery_status IS DISTINCT FROM 'pending'
    ORDER BY t.position DESC LIMIT 1;
    IF NOT FOUND THEN
        turn := turnlog.turn_at(task, 0);
    END IF;
    IF turn.ending IS NULL AND turn.delivery_status IS NULL THEN
        turn.kind := 'current';
    END IF;
    RETURN turn;
END
$$;
