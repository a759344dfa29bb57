-- An attempt ends with its request, so the attempt is the retry key.
CREATE FUNCTION turnlog.request_approval(
    task_id text, turn_id text, attempt int, calls text[], tenant text DEFAULT NULL
) RETURNS turnlog.receipt
LANGUAGE sql
RETURN turnlog.append_event(task_id, 'approval_requested', json_build_object('calls', calls), turn_id,
    'turnlog.request_approval:' || attempt::text, attempt, tenant => tenant);

COMMENT ON FUNCTION turnlog.request_approval IS
    'Parks the turn until each of these calls, all of one reply, has been decided. A later turn''s claim cancels it.';

-- An approval is an event of its own. A denial is the call's result.
CREATE FUNCTION turnlog.decide(
    task_id text, call text, approved boolean, reason text DEFAULT NULL, tenant text DEFAULT NULL
) RETURNS turnlog.receipt
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    made turnlog.calls := turnlog._locked_call(task_id, call, tenant);
    decided_seq int := CASE WHEN made.asked_seq IS NOT NULL THEN coalesce(made.approved_seq, made.result_seq) END;
    denial json := to_json(concat('This tool call was denied, and has not run.', ' Reason: ' || nullif(reason, '')));
    approval json := json_build_object('call', call, 'reason', reason);
    problem text := 'has already been decided otherwise';
BEGIN
    IF approved IS NULL THEN
        PERFORM turnlog._refuse('invalid_input', 'approved must be true or false');
    ELSIF decided_seq IS NOT NULL AND approved THEN
        RETURN turnlog._repeated_for(made, decided_seq, 'call_approved', NULL, approval, problem);
    ELSIF made.approved_seq IS NOT NULL THEN
        PERFORM turnlog._refuse_call(made, 'key_conflict', format('%s, at seq %s', problem, decided_seq));
    ELSIF approved THEN
        RETURN turnlog.append_event(task_id, 'call_approved', approval, tenant => tenant);
    ELSIF decided_seq IS NULL THEN
        PERFORM turnlog._require_undecided(made, turnlog._turn_at(task_id, turnlog._turn_of(made.step)));
    END IF;
    RETURN turnlog._store_result(made, turnlog._neutral_result(call, denial, true), problem, tenant);
END
$$;

COMMENT ON FUNCTION turnlog.decide IS
    'Approves a waiting call, or denies it and answers it with the reason. The last decision requeues the turn.';
