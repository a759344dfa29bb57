-- Between a call and its result, four events can move it: approval_requested, call_approved, call_dispatched and
-- call_handed_off. Each is stamped with its calls, in answers, and with their step, because it changes what the model
-- is told there.

CREATE FUNCTION turnlog._with_call(e turnlog.trace_events, call turnlog.calls) RETURNS turnlog.trace_events
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF turnlog._turn_of(call.step) <> e.turn_no THEN
        PERFORM turnlog._refuse_call(call, 'invalid_input', format('was not made in turn %s', e.turn_id));
    ELSIF call.step <> e.step THEN
        PERFORM turnlog._refuse_call(call, 'invalid_input', 'is of another reply than the calls named before it');
    ELSIF call.result_seq IS NOT NULL THEN
        PERFORM turnlog._refuse_call(call, 'wrong_state', 'has been answered');
    ELSIF call.dispatched_seq IS NOT NULL AND (e.event_type <> 'call_handed_off' OR call.handed_seq IS NOT NULL) THEN
        PERFORM turnlog._refuse_call(call, 'wrong_state', 'has been dispatched, and may have run: answer it');
    END IF;
    e.step := call.step;
    e.answers := e.answers || turnlog._call_ref(call.seq, call.nth);
    RETURN e;
END
$$;

CREATE FUNCTION turnlog._is_undecided(call turnlog.calls) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN (call).asked_seq IS NOT NULL AND coalesce((call).approved_seq, (call).result_seq) IS NULL;

CREATE FUNCTION turnlog._require_undecided(call turnlog.calls, turn turnlog.turns) RETURNS void
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF NOT turnlog._is_undecided(call) THEN
        PERFORM turnlog._refuse_call(call, 'wrong_state', 'is not waiting for a decision');
    ELSIF turn.delivery_status IS NULL THEN
        PERFORM turnlog._refuse_call(call, 'wrong_state', 'was asked by a framework: resume its run with the decision');
    ELSIF turn.ending IS NOT NULL THEN
        PERFORM turnlog._refuse_call(call, 'wrong_state',
            format('is not waiting for a decision: its turn has ended, as %s', turn.ending));
    END IF;
END
$$;

CREATE FUNCTION turnlog._admit_approval_request(e turnlog.trace_events, head turnlog.task_heads)
RETURNS turnlog.trace_events
LANGUAGE plpgsql STABLE AS $$
DECLARE
    handle json;
    call turnlog.calls;
BEGIN
    FOREACH handle IN ARRAY turnlog._elements(turnlog._readable(e.data) -> 'calls') LOOP
        call := turnlog._required_call(head, handle #>> '{}');
        e := turnlog._with_call(e, call);
        IF call.approved_seq IS NOT NULL THEN
            PERFORM turnlog._refuse_call(call, 'wrong_state', 'has been approved');
        END IF;
    END LOOP;
    IF e.answers IS NULL THEN
        PERFORM turnlog._refuse('invalid_input', 'a request for approval needs a list of "calls", with at least one');
    END IF;
    e.delivery := 'waiting';
    RETURN turnlog._settle_stream(e, e.turn_no, 'streaming', 'interrupted');
END
$$;

CREATE FUNCTION turnlog._admit_call_move(e turnlog.trace_events, head turnlog.task_heads) RETURNS turnlog.trace_events
LANGUAGE plpgsql AS $$
DECLARE
    call turnlog.calls;
    turn turnlog.turns;
BEGIN
    IF e.event_type = 'call_approved' THEN
        call := turnlog._named_call(head, turnlog._readable(e.data) ->> 'call');
        turn := turnlog._turn_at(e.task_id, turnlog._turn_of(call.step));
        PERFORM turnlog._require_undecided(call, turn);
        e := turnlog._with_call(turnlog._in_turn(e, turn), call);
        RETURN turnlog._requeued_if_settled(e, e.answers, head.hidden);
    END IF;
    turn := turnlog._begun_turn(e.task_id, e.turn_id, e.attempt, head);
    IF e.event_type = 'call_handed_off' THEN
        e.timer_at := turnlog._time_after(e.data, 'timeout');
    ELSE
        PERFORM turnlog._require_submitted(turn);
    END IF;
    PERFORM turnlog._require_writer(turn, e.attempt, head.hidden);
    e := turnlog._in_turn(e, turn);
    IF e.event_type = 'approval_requested' THEN
        RETURN turnlog._admit_approval_request(e, head);
    END IF;
    call := turnlog._required_call(head, turnlog._readable(e.data) ->> 'call');
    IF turnlog._is_undecided(call) THEN
        PERFORM turnlog._refuse_call(call, 'wrong_state', 'is waiting for a decision');
    END IF;
    RETURN turnlog._with_call(e, call);
END
$$;

-- To dispatch a whole turn is also to dispatch the calls that were last approved in it.
CREATE FUNCTION turnlog._with_approved_calls(e turnlog.trace_events, turn turnlog.turns) RETURNS turnlog.trace_events
LANGUAGE plpgsql STABLE AS $$
DECLARE
    call turnlog.calls;
BEGIN
    FOR call IN
        SELECT * FROM turnlog._unanswered_calls(turn) c WHERE c.approved_seq IS NOT NULL AND c.dispatched_seq IS NULL
        ORDER BY c.step DESC FETCH FIRST ROW WITH TIES
    LOOP
        e := turnlog._with_call(e, call);
    END LOOP;
    RETURN e;
END
$$;
