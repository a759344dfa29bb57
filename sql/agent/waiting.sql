-- A turn can wait for its calls in three ways: for decisions, for the results of calls that were handed off, or for
-- those of calls that a lost worker dispatched.

CREATE FUNCTION turnlog._last_move(turn turnlog.turns) RETURNS text
LANGUAGE sql STABLE AS $$ -- a string, or Citus would see a cycle
    SELECT (turnlog._event_at((turn).task_id, (turn).moved_seq)).event_type
$$;

-- Whether the turn's present attempt, or with none any attempt, has dispatched a call that has no result, other than
-- these.
CREATE FUNCTION turnlog._has_call_in_flight(turn turnlog.turns, settled bigint[] DEFAULT '{}') RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (SELECT FROM turnlog._unanswered_calls(turn) c
                   WHERE c.dispatched_seq > coalesce(turn.attempt, 0) AND c.handed_seq IS NULL
                     AND turnlog._call_ref(c.seq, c.nth) <> ALL (settled));
END
$$;

-- Whether a call of the turn was handed off, and has no result yet.
CREATE FUNCTION turnlog._awaits_results(turn turnlog.turns) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (SELECT FROM turnlog._unanswered_calls(turn) c WHERE c.handed_seq IS NOT NULL);
END
$$;

-- Whether these calls are the last of a turn's that were handed off.
CREATE FUNCTION turnlog._are_last_handed(turn turnlog.turns, settled bigint[]) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT bool_and(turnlog._call_ref(c.seq, c.nth) = ANY (settled)) FROM turnlog._unanswered_calls(turn) c
            WHERE c.handed_seq IS NOT NULL) IS TRUE;
END
$$;

-- Whether these calls are the last that a turn was waiting for.
CREATE FUNCTION turnlog._waits_only_for(turn turnlog.turns, settled bigint[]) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
DECLARE
    task text := turn.task_id;
BEGIN
    IF turn.delivery_status = 'waiting' AND turnlog._last_move(turn) = 'delivery_parked' THEN
        RETURN turnlog._are_last_handed(turn, settled);
    ELSIF turn.delivery_status = 'waiting' THEN
        RETURN turnlog._last_move(turn) = 'approval_requested' AND NOT EXISTS (
            SELECT FROM turnlog._unanswered_calls(turn) c
            WHERE turnlog._is_undecided(c) AND turnlog._call_ref(c.seq, c.nth) <> ALL (settled));
    ELSIF turn.delivery_status = 'outcome_unknown' THEN
        RETURN NOT turnlog._has_call_in_flight(turn, settled) AND NOT EXISTS (
            SELECT FROM turnlog.trace_events e
            WHERE e.task_id = task AND e.seq BETWEEN turn.attempt AND turn.moved_seq
              AND e.event_type = 'delivery_dispatched');
    ELSIF turn.delivery_status = 'pending' AND turn.due_at IS NULL AND turn.moved_seq = turn.retried_seq THEN
        RETURN NOT turnlog._has_call_in_flight(turn, settled);
    END IF;
    RETURN false;
END
$$;

-- Whether all the calls that a turn is waiting for are those of one message.
CREATE FUNCTION turnlog._waits_only_for_reply(turn turnlog.turns, reply_seq int) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
DECLARE
    calls bigint[] := ARRAY(
        SELECT turnlog._call_ref(c.seq, c.nth) FROM turnlog._unanswered_calls(turn) c WHERE c.seq = reply_seq);
BEGIN
    RETURN calls <> '{}' AND turnlog._waits_only_for(turn, calls);
END
$$;

-- An approval or a result requeues its turn if it settles the last such call, and requeue would be allowed.
-- If the conversation has gone on without it, the last result that was awaited sets a timer, which opens another turn.
CREATE FUNCTION turnlog._requeued_if_settled(e turnlog.trace_events, settled bigint[], hidden int8multirange)
RETURNS turnlog.trace_events
LANGUAGE plpgsql AS $$
DECLARE
    turn turnlog.turns := turnlog._turn_at(e.task_id, e.turn_no);
BEGIN
    IF turnlog._waits_only_for(turn, settled) THEN
        IF turnlog._is_overtaken(turn, hidden) THEN
            e.timer_at := CASE WHEN turn.delivery_status = 'outcome_unknown' THEN clock_timestamp() END;
        ELSIF NOT turnlog._lacks_question(turn) THEN
            e.delivery := 'pending';
            e.due_at := clock_timestamp();
        END IF;
    ELSIF turn.delivery_status = 'completed' OR turn.delivery_status = 'failed' AND turnlog._is_overtaken(turn, hidden)
    THEN
        e.timer_at := CASE WHEN turnlog._are_last_handed(turn, settled) THEN clock_timestamp() END;
    END IF;
    RETURN e;
END
$$;

-- A turn that waits for approval holds up the later ones, until the user asks something new instead of deciding.
-- A question that was sent before the user could see the request is no answer to it, and nor is a note.
-- Only a turn that its last decision will requeue holds any up, since no other result updates the task's ready_at.
-- This reads only projections, since the trigger asks before its event is in the log.
CREATE FUNCTION turnlog._holds_up_others(turn turnlog.turns) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
DECLARE
    task text := turn.task_id;
BEGIN
    PERFORM FROM turnlog.calls c WHERE c.task_id = task AND c.seq > turn.seq AND c.asked_seq = turn.moved_seq LIMIT 1;
    IF NOT FOUND OR turnlog._lacks_question(turn) THEN
        RETURN false;
    ELSIF NOT EXISTS (SELECT FROM turnlog._unanswered_calls(turn) c WHERE turnlog._is_undecided(c)) THEN
        RETURN false; -- by itself, or Citus would run it on a worker
    END IF;
    RETURN NOT EXISTS (
        SELECT 1 FROM turnlog._queued_turns q
        WHERE q.task_id = task AND q.turn_no > turn.turn_no AND q.seq > turn.moved_seq
          AND (SELECT t.status <> 'blank' FROM turnlog.transcript t
               WHERE t.task_id = task AND t.position = turnlog._position_of(q.turn_no)));
END
$$;

-- The earlier turns that wait for their calls, and the event that ends each before this one is claimed. The user has
-- moved on from an approval. A call that was handed off runs on.
CREATE FUNCTION turnlog._overtaken_by(next turnlog.turns) RETURNS TABLE (turn_id text, ending text)
LANGUAGE plpgsql STABLE AS $$
DECLARE
    task text := next.task_id;
    turn turnlog.turns;
BEGIN
    FOR turn IN SELECT q.* FROM turnlog._queued_turns q
                WHERE q.task_id = task AND q.turn_no < next.turn_no AND q.delivery_status = 'waiting' LOOP
        CONTINUE WHEN turnlog._last_move(turn) NOT IN ('approval_requested', 'delivery_parked');
        turn_id := turn.turn_id;
        ending := CASE WHEN turnlog._awaits_results(turn) THEN 'turn_completed' ELSE 'turn_cancelled' END;
        RETURN NEXT;
    END LOOP;
END
$$;
