-- The call that a handle names. NULL if there is none, or it has been hidden before it was dispatched.
-- One that was dispatched has had its effect, so its result is kept for whoever switches back.
CREATE FUNCTION turnlog._find_call(head turnlog.task_heads, handle text) RETURNS turnlog.calls
LANGUAGE plpgsql STABLE AS $$
DECLARE
    task text := head.task_id;
    named record := turnlog._aliased_call(handle);
    call turnlog.calls;
BEGIN
    SELECT c.* INTO call FROM turnlog.calls c
    WHERE c.task_id = task AND c.seq = named.seq AND c.part_no = named.part_no;
    RETURN CASE WHEN call.key = named.key AND (call.dispatched_seq IS NOT NULL OR NOT call.step <@ head.hidden)
                THEN call END;
END
$$;

CREATE FUNCTION turnlog._named_call(head turnlog.task_heads, handle text) RETURNS turnlog.calls
LANGUAGE plpgsql STABLE AS $$
DECLARE
    call turnlog.calls := turnlog._find_call(head, handle);
BEGIN
    IF call.seq IS NULL THEN
        PERFORM turnlog._refuse('not_found', format('task %s has no call "%s": pass the "call" that open_calls or '
            'tool_calls gives', head.task_id, left(handle, 60)));
    END IF;
    RETURN call;
END
$$;

CREATE FUNCTION turnlog._refuse_call(call turnlog.calls, reason text, problem text) RETURNS void
LANGUAGE sql STABLE
RETURN turnlog._refuse(reason, format('call %s of task %s %s',
    turnlog._call_handle((call).key, (call).seq, (call).part_no), (call).task_id, problem));

-- The same, for what would have it run: a request for approval, a dispatch or a sub-agent.
CREATE FUNCTION turnlog._required_call(head turnlog.task_heads, handle text) RETURNS turnlog.calls
LANGUAGE plpgsql STABLE AS $$
DECLARE
    call turnlog.calls := turnlog._named_call(head, handle);
BEGIN
    IF call.step <@ head.hidden THEN
        PERFORM turnlog._refuse_call(call, 'not_found', 'is in a turn that is no longer shown');
    ELSIF call.voided IS NOT NULL THEN
        PERFORM turnlog._refuse_call(call, 'wrong_state',
            format('must not run: its reply was cut short (%s)', call.voided));
    END IF;
    RETURN call;
END
$$;

-- The calls that await a result. A void one does not.
CREATE FUNCTION turnlog._unanswered_calls(task text, steps int8range) RETURNS SETOF turnlog.calls
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY SELECT c.* FROM turnlog.calls c
    WHERE c.task_id = task AND c.result_seq IS NULL AND c.step >= lower(steps) AND c.step < upper(steps)
      AND c.voided IS NULL
    ORDER BY c.step;
END
$$;

CREATE FUNCTION turnlog._unanswered_calls(turn turnlog.turns) RETURNS SETOF turnlog.calls
LANGUAGE sql STABLE AS $$ -- a string, or Citus would see a cycle
    SELECT * FROM turnlog._unanswered_calls(
        (turn).task_id, range_merge(turnlog._whole_turns((turn).turn_no, (turn).turn_no)))
$$;
