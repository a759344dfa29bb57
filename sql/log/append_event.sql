CREATE TYPE turnlog.receipt AS (task_id text, turn_id text, first_seq int, seq int);

COMMENT ON TYPE turnlog.receipt IS 'The seq of the first and of the last event stored, and the turn of the last.';

CREATE FUNCTION turnlog._receipt_of(e turnlog.trace_events) RETURNS turnlog.receipt
LANGUAGE plpgsql STABLE AS $$
DECLARE
    last int := e.seq + coalesce(e.batch[2], 0);
BEGIN
    RETURN ROW(e.task_id::text, (turnlog._event_at(e.task_id, last)).turn_id::text,
               e.seq - coalesce(e.batch[1], 0), last);
END
$$;

-- The event that a retry repeated: the one with its key, else the one that put its turn in the state it asked for.
CREATE FUNCTION turnlog._repeated_event(task text, event_type text, data json, turn_id text, event_id text, attempt int)
RETURNS turnlog.trace_events
LANGUAGE plpgsql STABLE AS $$
DECLARE
    first turnlog.trace_events :=
        turnlog._keyed_event(task, event_id, CASE WHEN event_type = 'message' THEN turn_id END);
    turn turnlog.turns;
    head turnlog.task_heads;
BEGIN
    IF first.seq IS NOT NULL THEN
        RETURN first;
    ELSIF event_type = 'snapshot' THEN
        RETURN turnlog._snapshot_named(task, turnlog._readable(data) ->> 'name');
    END IF;
    IF turnlog._changes_branch(event_type) THEN
        turn := turnlog._turn_named(task, coalesce(turnlog._readable(data) ->> 'turn_id', turn_id));
        first := turnlog._last_flip(task, turn.turn_no);
        IF first.seq IS NULL OR event_type = 'switched' AND first.turn_id <> turn.turn_id THEN
            RETURN turnlog._event_at(task, greatest(turn.seq, 1)); -- no event opens turn 0
        END IF;
        RETURN first;
    END IF;
    SELECT h.* INTO head FROM turnlog.task_heads h WHERE h.task_id = task;
    IF event_type = 'configured' THEN
        RETURN turnlog._event_at(task, head.configured_seq);
    END IF;
    turn := turnlog._ended_turn(task, event_type, turn_id, attempt, head);
    RETURN turnlog._event_at(task, coalesce(turn.moved_seq, turn.seq));
END
$$;

CREATE FUNCTION turnlog.append_event(
    task_id text, event_type text, data json DEFAULT '{}', turn_id text DEFAULT NULL, event_id text DEFAULT NULL,
    attempt int DEFAULT NULL, meta json DEFAULT NULL, expected_seq int DEFAULT NULL,
    created_at timestamptz DEFAULT NULL, format text DEFAULT NULL, delivery text DEFAULT NULL, tenant text DEFAULT NULL,
    seen text DEFAULT NULL
) RETURNS turnlog.receipt
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    receipt turnlog.receipt;
    timer timestamptz;
    ended text;
BEGIN
    tenant := turnlog.current_tenant(tenant);
    -- Citus would refuse a NULL task_id before the trigger could.
    INSERT INTO turnlog.trace_events AS e
           (task_id, event_type, data, turn_id, event_id, attempt, meta,
            expected_seq, created_at, format, delivery, tenant, seen)
    VALUES (coalesce(task_id, ''), event_type, data, turn_id, event_id, attempt, meta,
            expected_seq, created_at, format, delivery, tenant, seen::json)
    RETURNING e.task_id, e.turn_id, e.seq, e.seq, e.timer_at, e.ending
    INTO receipt.task_id, receipt.turn_id, receipt.first_seq, receipt.seq, timer, ended;
    IF NOT FOUND THEN
        RETURN turnlog._receipt_of(turnlog._repeated_event(task_id, event_type, data, turn_id, event_id, attempt));
    ELSIF ended = 'cancelled' OR turnlog._changes_branch(event_type) THEN
        PERFORM turnlog._cancel_subtasks(task_id, receipt.seq);
    END IF;
    -- Not after a rewind, which a new version of the turn may be about to follow.
    IF timer IS NOT NULL THEN
        PERFORM turnlog._fire_timer(task_id, receipt.seq)
        WHERE timer <= clock_timestamp() AND NOT turnlog._changes_branch(event_type);
    END IF;
    RETURN receipt;
END
$$;

COMMENT ON FUNCTION turnlog.append_event IS
    'Appends one event of any type and returns its receipt. A retry returns the first receipt.';
