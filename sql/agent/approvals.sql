-- An attempt ends with its request, so the attempt is the retry key.
CREATE FUNCTION turnlog.request_approval(
    task_id text, turn_id text, attempt int, calls text[], tenant text DEFAULT NULL
) RETURNS turnlog.receipt
LANGUAGE sql
RETURN turnlog.append_event(task_id, 'approval_requested', json_build_object('calls', calls), turn_id,
    'turnlog.request_approval:' || attempt::text, attempt, tenant => tenant);

COMMENT ON FUNCTION turnlog.request_approval IS
    'Parks the turn until each of these calls, all of one reply, has been decided. A later question withdraws them.';

-- Whether a call's stored decision is this one. A denial is the call's result.
CREATE FUNCTION turnlog._was_decided_so(call turnlog.calls, approved boolean, decision json) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
DECLARE
    first turnlog.trace_events := turnlog._event_at(call.task_id, coalesce(call.approved_seq, call.result_seq));
BEGIN
    IF approved THEN
        RETURN turnlog._has_content(first, 'call_approved', NULL, decision, NULL);
    END IF;
    RETURN turnlog._has_content(first, 'message', first.format, CASE
        WHEN first.format = 'neutral' THEN decision
        WHEN first.format IS NOT NULL THEN turnlog._in_format_of(first.format, call, decision) END, NULL) IS TRUE;
END
$$;

-- A call is the retry key of its decision.
CREATE FUNCTION turnlog.decide(
    task_id text, call text, approved boolean, reason text DEFAULT NULL, tenant text DEFAULT NULL
) RETURNS turnlog.receipt
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    made turnlog.calls := turnlog._locked_call(task_id, call, tenant);
    decided_seq int := CASE WHEN made.asked_seq IS NOT NULL THEN coalesce(made.approved_seq, made.result_seq) END;
    denial json := to_json(concat('This tool call was denied, and has not run.', ' Reason: ' || nullif(reason, '')));
    decision json := CASE WHEN approved THEN json_build_object('call', call, 'reason', reason)
                          ELSE turnlog._neutral_result(call, denial, true) END;
BEGIN
    IF approved IS NULL THEN
        PERFORM turnlog._refuse('invalid_input', 'approved must be true or false');
    ELSIF decided_seq IS NOT NULL THEN
        IF NOT turnlog._was_decided_so(made, approved, decision) THEN
            PERFORM turnlog._refuse_call(made, 'key_conflict',
                format('has already been decided otherwise, at seq %s', decided_seq));
        END IF;
        RETURN turnlog._receipt_of(turnlog._event_at(task_id, decided_seq));
    ELSIF approved THEN
        RETURN turnlog.append_event(task_id, 'call_approved', decision, tenant => tenant);
    END IF;
    PERFORM turnlog._require_undecided(made, turnlog._turn_at(task_id, turnlog._turn_of(made.step)));
    RETURN turnlog._store_result(made, decision, tenant);
END
$$;

COMMENT ON FUNCTION turnlog.decide IS
    'Approves a waiting call, or denies it and answers it with the reason. The last decision requeues the turn.';
