-- A framework asks for approval, and is given it, outside turnlog. Its adapter says so with approval_requested and
-- call_approved, naming the calls by their ids. That marks the calls, and moves no turn. A call that is answered with
-- no approval was denied. An id that names no open call is passed over, since the framework may ask of any.
CREATE FUNCTION turnlog._admit_framework_approval(e turnlog.trace_events, head turnlog.task_heads)
RETURNS turnlog.trace_events
LANGUAGE plpgsql STABLE AS $$
DECLARE
    id json;
    call turnlog.calls;
BEGIN
    e := turnlog._in_turn(e, turnlog._standing_turn(e.task_id, e.turn_id, NULL, head));
    FOREACH id IN ARRAY turnlog._elements(turnlog._readable(e.data) -> 'call_ids') LOOP
        call := turnlog._call_with_id(e, id #>> '{}', head.hidden, e.answers);
        IF turnlog._turn_of(call.step) = e.turn_no AND call.step = coalesce(e.step, call.step)
           AND call.attempt IS NULL AND call.voided IS NULL AND call.approved_seq IS NULL
           AND (call.asked_seq IS NULL) = (e.event_type = 'approval_requested') THEN
            e.step := call.step;
            e.answers := e.answers || turnlog._call_ref(call.seq, call.nth);
        END IF;
    END LOOP;
    RETURN e;
END
$$;
