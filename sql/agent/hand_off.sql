-- A call that is handed off counts as dispatched, so it is never handed out again, but no worker has to wait for it.
-- Its result requeues its turn or, if the conversation has gone on meanwhile, opens another; see waiting.sql.

CREATE FUNCTION turnlog.hand_off(
    task_id text, call text, attempt int DEFAULT NULL, timeout interval DEFAULT NULL, tenant text DEFAULT NULL
) RETURNS turnlog.receipt
LANGUAGE sql
RETURN turnlog.append_event(task_id, 'call_handed_off',
    json_build_object('call', call, 'timeout', extract(epoch FROM timeout)),
    event_id => 'turnlog.hand_off:' || left(call, 64), attempt => attempt, tenant => tenant);

COMMENT ON FUNCTION turnlog.hand_off IS
    'Says that a call''s result will come from outside, by answer. After the timeout, if any, it is an error.';

-- Answers a call of a locked task in turnlog's own words, unless it is hidden or has its result.
CREATE FUNCTION turnlog._answer_if_open(head turnlog.task_heads, handle text, output text, is_error boolean)
RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    call turnlog.calls := turnlog._find_call(head, handle);
BEGIN
    IF call.seq IS NULL OR call.result_seq IS NOT NULL OR head.erased THEN
        RETURN false;
    END IF;
    PERFORM turnlog._store_result(call, turnlog._neutral_result(handle, to_json(output), is_error), head.tenant);
    RETURN true;
END
$$;

-- For a guarded call that must not be handed out again.
CREATE FUNCTION turnlog._answer_as_lost(head turnlog.task_heads, call turnlog.calls) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    RETURN turnlog._answer_if_open(head, turnlog._call_handle(call.key, call.seq, call.part_no),
                                   'This tool call was started, but its result was lost. It may have run.', true);
END
$$;

-- The handle of the call that an event handed off.
CREATE FUNCTION turnlog._handed_call(handed turnlog.trace_events) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    task text := handed.task_id;
    made_at int := turnlog._ref_seq(handed.answers[1]);
BEGIN
    RETURN (SELECT turnlog._call_handle(c.key, c.seq, c.part_no) FROM turnlog.calls c
            WHERE c.task_id = task AND c.seq = made_at AND c.handed_seq = handed.seq);
END
$$;

-- The sub-agent to which an event handed its call, if any.
CREATE FUNCTION turnlog._awaited_child(handed turnlog.trace_events) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    call text := turnlog._handed_call(handed);
    child turnlog.task_heads;
BEGIN
    FOR child IN SELECT * FROM turnlog._children_of(handed.task_id) LOOP
        IF child.parent_waits AND child.parent_call = call THEN
            RETURN child.task_id;
        END IF;
    END LOOP;
    RETURN NULL;
END
$$;

CREATE FUNCTION turnlog._time_out(head turnlog.task_heads, handed turnlog.trace_events, child text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF turnlog._answer_if_open(head, turnlog._handed_call(handed),
           'This tool call timed out. No result has come, and it may have run.', true) AND child IS NOT NULL THEN
        PERFORM turnlog._cancel_unfinished(member) FROM unnest(turnlog._lock_family(child)) AS member;
    END IF;
END
$$;

-- The results stand after their calls, so the note only points there. The new turn has the meta of their question.
CREATE FUNCTION turnlog._wake_for_results(head turnlog.task_heads, result turnlog.trace_events) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    task text := head.task_id;
    question turnlog.trace_events := turnlog._event_at(task, (turnlog._turn_at(task, result.turn_no)).seq);
BEGIN
    IF NOT turnlog._is_rewound(result.turn_no, head.hidden) THEN
        PERFORM turnlog._open_with_note(task,
            to_json('The tool calls that were still running have now ended. Each result stands above, after its '
                    'call. Go on with that request, and tell the user what came of it.'::text),
            turnlog._without_keys(question.meta, '{attachments, interactions, usage}'), NULL, true, head.tenant,
            question.traceparent);
    END IF;
END
$$;
