-- These only append events, and hold no rule of their own.

CREATE FUNCTION turnlog.renew(
    task_id text, turn_id text DEFAULT NULL, attempt int DEFAULT NULL,
    lease interval DEFAULT NULL, tenant text DEFAULT NULL
) RETURNS turnlog.receipt
LANGUAGE sql
RETURN turnlog.append_event(task_id, 'delivery_renewed', json_build_object('lease', extract(epoch FROM lease)), turn_id,
    attempt => attempt, tenant => tenant);

COMMENT ON FUNCTION turnlog.renew IS 'Restarts the lease, for as long as the claim asked unless told otherwise.';

CREATE FUNCTION turnlog.dispatch(
    task_id text, turn_id text DEFAULT NULL, attempt int DEFAULT NULL, tenant text DEFAULT NULL, call text DEFAULT NULL
) RETURNS turnlog.receipt
LANGUAGE sql
RETURN CASE WHEN call IS NULL
    THEN turnlog.append_event(task_id, 'delivery_dispatched', '{}', turn_id, attempt => attempt, tenant => tenant)
    ELSE turnlog.append_event(task_id, 'call_dispatched', json_build_object('call', call), turn_id,
        'turnlog.dispatch:' || attempt::text || ':' || call, attempt, tenant => tenant) END;

COMMENT ON FUNCTION turnlog.dispatch IS
    'Commit this before a side effect. The turn is then not redelivered by itself: '
    'given a call, until that has its result; else never.';

CREATE FUNCTION turnlog.suspend(
    task_id text, turn_id text DEFAULT NULL, attempt int DEFAULT NULL, tenant text DEFAULT NULL
) RETURNS turnlog.receipt
LANGUAGE sql
RETURN turnlog.append_event(task_id, 'delivery_suspended', '{}', turn_id, attempt => attempt, tenant => tenant);

COMMENT ON FUNCTION turnlog.suspend IS 'Parks the turn, with no lease, until it is requeued.';

CREATE FUNCTION turnlog.requeue(
    task_id text, turn_id text DEFAULT NULL, attempt int DEFAULT NULL, tenant text DEFAULT NULL
) RETURNS turnlog.receipt
LANGUAGE sql
RETURN turnlog.append_event(task_id, 'delivery_requeued', '{}', turn_id, attempt => attempt, tenant => tenant);

COMMENT ON FUNCTION turnlog.requeue IS 'Makes a waiting, postponed or outcome_unknown turn claimable now.';

CREATE FUNCTION turnlog.complete(
    task_id text, turn_id text DEFAULT NULL, attempt int DEFAULT NULL, tenant text DEFAULT NULL
) RETURNS turnlog.receipt
LANGUAGE sql
RETURN turnlog.append_event(task_id, 'turn_completed', '{}', turn_id, attempt => attempt, tenant => tenant);

COMMENT ON FUNCTION turnlog.complete IS 'Ends the turn well.';

-- A text argument cannot hold a NUL or half a surrogate pair, and a JSON string can.
CREATE FUNCTION turnlog.fail_json(
    task_id text, turn_id text DEFAULT NULL, attempt int DEFAULT NULL, step json DEFAULT NULL, reason json DEFAULT NULL,
    detail json DEFAULT NULL, tenant text DEFAULT NULL
) RETURNS turnlog.receipt
LANGUAGE sql
RETURN turnlog.append_event(task_id, 'turn_failed', json_build_object('step', step, 'reason', reason, 'detail', detail),
    turn_id, attempt => attempt, tenant => tenant);

COMMENT ON FUNCTION turnlog.fail_json IS 'fail, with step and reason as JSON strings, which can hold any character.';

CREATE FUNCTION turnlog.fail(
    task_id text, turn_id text DEFAULT NULL, attempt int DEFAULT NULL, step text DEFAULT NULL, reason text DEFAULT NULL,
    detail json DEFAULT NULL, tenant text DEFAULT NULL
) RETURNS turnlog.receipt
LANGUAGE sql
RETURN turnlog.fail_json(task_id, turn_id, attempt, to_json(step), to_json(reason), detail, tenant);

COMMENT ON FUNCTION turnlog.fail IS
    'Ends the turn. The user gets a fixed notice, the model step and reason, neither the detail.';

CREATE FUNCTION turnlog.cancel(
    task_id text, turn_id text DEFAULT NULL, attempt int DEFAULT NULL, tenant text DEFAULT NULL
) RETURNS turnlog.receipt
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN coalesce(turnlog._unschedule(task_id, turn_id, turnlog.current_tenant(tenant)),
        turnlog.append_event(task_id, 'turn_cancelled', '{}', turn_id, attempt => attempt, tenant => tenant));
END
$$;

COMMENT ON FUNCTION turnlog.cancel IS
    'Ends the turn and adds no message, or withdraws one that is scheduled. Its worker learns of it at its next write.';

-- Under the task's lock, so that no worker takes the next turn meanwhile.
CREATE FUNCTION turnlog.stop(task_id text, tenant text DEFAULT NULL) RETURNS int
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    task text := task_id;
    head turnlog.task_heads := turnlog._read_head(task, tenant);
    turns text[];
    child turnlog.task_heads;
BEGIN
    IF head.task_id IS NULL THEN
        RETURN 0;
    END IF;
    head := turnlog._lock_task(task, head.tenant);
    turns := ARRAY(SELECT q.turn_id FROM turnlog._queued_turns q WHERE q.task_id = task ORDER BY q.turn_no);
    PERFORM turnlog.cancel(task, turn, tenant => tenant) FROM unnest(turns) AS turn;
    FOR child IN SELECT * FROM turnlog._children_of(task) c WHERE c.parent_waits LOOP -- also of turns that have ended
        IF (turnlog._find_call(head, child.parent_call)).result_seq IS NULL THEN
            PERFORM turnlog._cancel_unfinished(member) FROM unnest(turnlog._lock_family(child.task_id)) AS member;
        END IF;
    END LOOP;
    RETURN cardinality(turns);
END
$$;

COMMENT ON FUNCTION turnlog.stop IS
    'Cancels every submitted turn of the task that has not ended, and returns how many. '
    'Sub-agents that are awaited stop too. Scheduled turns stay.';
