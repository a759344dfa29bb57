-- Takes the task's lock, so that the call stays as it is returned.
CREATE FUNCTION turnlog.locked_call(task text, handle text, for_tenant text) RETURNS turnlog.calls
LANGUAGE plpgsql AS $$
DECLARE
    head turnlog.task_heads;
BEGIN
    PERFORM turnlog.check_id('task_id', task);
    head := turnlog.lock_task(task, turnlog.current_tenant(for_tenant));
    RETURN turnlog.required_call(head, handle); -- a statement of its own, to see what the lock's last holder wrote
END
$$;

-- A call is the retry key of its answer and of its decision. first_seq is the one that it already has.
CREATE FUNCTION turnlog.repeated_for(
    call turnlog.calls, first_seq int, event_type text, format text, data json, problem text
) RETURNS turnlog.receipt
LANGUAGE plpgsql STABLE AS $$
DECLARE
    first turnlog.trace_events := turnlog.event_at(call.task_id, first_seq);
BEGIN
    IF NOT turnlog.holds(first, event_type, format, data, NULL) THEN
        PERFORM turnlog.refuse_call(call, 'key_conflict', format('%s, at seq %s', problem, first_seq));
    END IF;
    RETURN turnlog.receipt_of(first);
END
$$;

CREATE FUNCTION turnlog.neutral_result(handle text, output json, is_error boolean) RETURNS json
LANGUAGE sql STABLE
RETURN json_build_object('call', handle, 'output', output, 'is_error', is_error IS TRUE);

-- A text argument cannot hold a NUL or half a surrogate pair, and a JSON string can.
CREATE FUNCTION turnlog.answer_json(
    task_id text, call text, output json, is_error boolean DEFAULT false, tenant text DEFAULT NULL
) RETURNS turnlog.receipt
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    made turnlog.calls := turnlog.locked_call(task_id, call, tenant);
    result json := turnlog.neutral_result(call, output, is_error);
BEGIN
    IF made.result_seq IS NOT NULL THEN
        RETURN turnlog.repeated_for(made, made.result_seq, 'message', 'neutral', result, 'already has another result');
    END IF;
    RETURN turnlog.append_event(task_id, 'message', result,
        (turnlog.turn_at(task_id, turnlog.turn_of(made.step))).turn_id, format => 'neutral', tenant => tenant);
END
$$;

COMMENT ON FUNCTION turnlog.answer_json IS
    'answer, with the output as JSON: a string, which can hold any character, or a value to send as its JSON text.';

CREATE FUNCTION turnlog.answer(
    task_id text, call text, output text, is_error boolean DEFAULT false, tenant text DEFAULT NULL
) RETURNS turnlog.receipt
LANGUAGE sql
RETURN turnlog.answer_json(task_id, call, to_json(output), is_error, tenant);

COMMENT ON FUNCTION turnlog.answer IS
    'Stores a call''s result, which a context has in whichever format is asked for. It needs no lease.';
