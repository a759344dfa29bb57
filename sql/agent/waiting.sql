-- A turn can wait for its calls in two ways: for decisions, or for the results of calls that a lost worker dispatched.

CREATE FUNCTION turnlog._last_move(turn turnlog.turns) RETURNS text
LANGUAGE sql STABLE AS $$ -- a string, or Citus would see a cycle
    SELECT (turnlog._event_at((turn).task_id, (turn).moved_seq)).event_type
$$;

-- Whether the turn's present attempt has dispatched a call that has no result, other than these.
CREATE FUNCTION turnlog._has_call_in_flight(turn turnlog.turns, settled bigint[] DEFAULT '{}') RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (SELECT FROM turnlog._unanswered_calls(turn) c
                   WHERE c.dispatched_seq > turn.attempt AND turnlog._call_ref(c.seq, c.nth) <> ALL (settled));
END
$$;

-- Whether these calls are the last that a turn was waiting for.
CREATE FUNCTION turnlog._waits_only_for(turn turnlog.turns, settled bigint[]) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
DECLARE
    task text := turn.task_id;
BEGIN
    IF turn.delivery_status = 'waiting' THEN
        RETURN turnlog._last_move(turn) = 'approval_requested' AND NOT EXISTS (
            SELECT FROM turnlog._unanswered_calls(turn) c
            WHERE turnlog._is_undecided(c) AND turnlog._call_ref(c.seq, c.nth) <> ALL (settled));
    ELSIF turn.delivery_status = 'outcome_unknown' THEN
        RETURN NOT turnlog._has_call_in_flight(turn, settled) AND NOT EXISTS (
            SELECT FROM turnlog.trace_events e
            WHERE e.task_id = task AND e.seq BETWEEN turn.attempt AND turn.moved_seq
              AND e.event_type = 'delivery_dispatched');
    END IF;
    RETURN false;
END
$$;

-- An approval or a result requeues its turn if it settles the last such call, and requeue would be allowed.
CREATE FUNCTION turnlog._requeued_if_settled(e turnlog.trace_events, settled bigint[], hidden int8multirange)
RETURNS turnlog.trace_events
LANGUAGE plpgsql AS $$
DECLARE
    turn turnlog.turns := turnlog._turn_at(e.task_id, e.turn_no);
BEGIN
    IF turnlog._waits_only_for(turn, settled) THEN
        IF NOT turnlog._lacks_question(turn) AND NOT turnlog._is_overtaken(turn, hidden) THEN
            e.delivery := 'pending';
            e.due_at := clock_timestamp();
        END IF;
    END IF;
    RETURN e;
END
$$;

-- The earlier turns that wait for approval. The user has moved on from them, so they are cancelled before this one
-- is claimed.
CREATE FUNCTION turnlog._overtaken_by(next turnlog.turns) RETURNS SETOF text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    task text := next.task_id;
    turn turnlog.turns;
BEGIN
    FOR turn IN SELECT q.* FROM turnlog._queued_turns q
                WHERE q.task_id = task AND q.turn_no < next.turn_no AND q.delivery_status = 'waiting' LOOP
        IF turnlog._last_move(turn) = 'approval_requested' THEN
            RETURN NEXT turn.turn_id;
        END IF;
    END LOOP;
END
$$;
