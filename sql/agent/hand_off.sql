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

-- Answers a call of a locked task in turnlog's own words, unless it is gone or has its result.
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

-- The results stand after their calls, where a window may have cut them off, so the note repeats them. The new turn has
-- the meta of their question. An error alone wakes nobody who has since stopped the agent.
CREATE FUNCTION turnlog._wake_for_results(head turnlog.task_heads, result turnlog.trace_events) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    task text := head.task_id;
    turn turnlog.turns := turnlog._turn_at(task, result.turn_no);
    question turnlog.trace_events := turnlog._event_at(task, turn.seq);
    late turnlog.calls[] := ARRAY(
        SELECT c FROM turnlog.calls c
        WHERE c.task_id = task AND c.seq BETWEEN turn.seq AND turn.moved_seq AND c.result_seq > turn.moved_seq
          AND turnlog._turn_of(c.step) = turn.turn_no ORDER BY c.seq, c.nth LIMIT 50);
    effects text;
    sources int[];
    are_errors boolean;
BEGIN
    IF turn.delivery_status = 'outcome_unknown' THEN
        PERFORM turnlog.complete(task, turn.turn_id, tenant => head.tenant);
    END IF;
    SELECT string_agg(turnlog._effect_of(c), E'\n'), array_agg(c.seq) || array_agg(c.result_seq),
           bool_and(c.is_error IS TRUE)
    INTO effects, sources, are_errors FROM unnest(late) c;
    IF effects IS NULL OR turnlog._is_rewound(turn.turn_no, head.hidden)
       OR are_errors AND (turnlog._last_shown_turn(head)).ending = 'cancelled' THEN
        RETURN;
    END IF;
    PERFORM turnlog._open_with_note(task,
        to_json('The tool calls that were still running have now ended. Go on with that request, and tell the user '
                'what came of it.' || E'\n' || effects),
        turnlog._with_keys(coalesce(turnlog._readable(question.meta), '{}'),
            json_build_object('effects_of', sources)::text, '{attachments, interactions, usage}')::json,
        NULL, true, head.tenant, question.traceparent, 'turnlog.effects:' || result.seq);
END
$$;
