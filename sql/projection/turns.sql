-- How events make and move turns. The trigger, rebuild and verify all fold these over the log.

CREATE FUNCTION turnlog._turn_zero(task text) RETURNS turnlog.turns
LANGUAGE sql IMMUTABLE
RETURN ROW(0, 0, NULL, task, '~0', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL)::turnlog.turns;

CREATE FUNCTION turnlog._opened_turn(e turnlog.trace_events, hidden int8multirange) RETURNS turnlog.turns
LANGUAGE sql IMMUTABLE
RETURN ROW((e).turn_no, (e).seq, turnlog._last_standing((e).turn_no - 1, hidden), (e).task_id, (e).turn_id, NULL, NULL,
           (e).delivery, (e).due_at, NULL, NULL, NULL, NULL, NULL)::turnlog.turns;

CREATE FUNCTION turnlog._moves_turn(event_type text, delivery text, ending text) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN coalesce(delivery, ending) IS NOT NULL OR event_type = 'turn_retried';

-- A turn after an event that moves its delivery or ends it. A rewind cancels a turn that a worker is still to finish.
CREATE FUNCTION turnlog._moved_turn(turn turnlog.turns, e turnlog.trace_events) RETURNS turnlog.turns
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    IF turnlog._changes_branch(e.event_type) THEN
        e.delivery := 'cancelled';
        e.ending := 'cancelled';
    ELSIF e.event_type = 'delivery_claimed' THEN
        turn.attempt := e.seq;
        turn.worker := turnlog._sanitised(turnlog._readable(e.data) ->> 'worker');
        turn.claims := coalesce(turn.claims, 0) + 1;
        turn.lapses := coalesce(turn.lapses, 0);
    ELSIF e.event_type = 'delivery_expired' THEN
        turn.lapses := turn.lapses + 1;
    ELSIF e.event_type = 'turn_retried' THEN
        turn.retried_seq := e.seq;
        turn.lapses := NULL;
    END IF;
    IF e.delivery = 'pending' OR e.event_type = 'delivery_expired' AND e.ending IS NOT NULL THEN
        turn.attempt := NULL;
        turn.worker := NULL;
    END IF;
    turn.moved_seq := CASE WHEN e.event_type = 'delivery_renewed' THEN turn.moved_seq ELSE e.seq END;
    turn.delivery_status := e.delivery;
    turn.due_at := e.due_at;
    turn.ending := e.ending;
    RETURN turn;
END
$$;

CREATE FUNCTION turnlog._add_turn(turn turnlog.turns) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO turnlog.turns VALUES (turn.*);
    RETURN true;
END
$$;

-- Moves a turn, and shows that on the message that opened it.
CREATE FUNCTION turnlog._move_turn(before turnlog.turns, e turnlog.trace_events) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    turn turnlog.turns := turnlog._moved_turn(before, e);
BEGIN
    UPDATE turnlog.turns t
    SET (ending, moved_seq, delivery_status, due_at, attempt, worker, claims, lapses, retried_seq) =
        (turn.ending, turn.moved_seq, turn.delivery_status, turn.due_at, turn.attempt, turn.worker, turn.claims,
         turn.lapses, turn.retried_seq)
    WHERE t.task_id = turn.task_id AND t.turn_no = turn.turn_no;
    IF turn.moved_seq = e.seq THEN
        UPDATE turnlog.transcript t SET delivery_status = turn.delivery_status, ending = turn.ending
        WHERE t.task_id = turn.task_id AND t.position = turnlog._position_of(turn.turn_no);
    END IF;
    RETURN true;
END
$$;
