-- Stores the message that opens a turn. A retry returns the first receipt.
CREATE FUNCTION turnlog._append_opener(
    task text, message json, format text, meta json, turn_id text, event_id text, expected_seq int, queued boolean,
    tenant text, traceparent text, placement text DEFAULT NULL
) RETURNS turnlog.receipt
LANGUAGE plpgsql AS $$
#variable_conflict use_variable
DECLARE
    receipt turnlog.receipt;
    delivery text := CASE WHEN queued THEN 'pending' END;
BEGIN
    tenant := turnlog.current_tenant(tenant);
    INSERT INTO turnlog.trace_events AS e
           (task_id, event_type, data, format, meta, turn_id, event_id, expected_seq, delivery, tenant, traceparent,
            placement)
    VALUES (coalesce(task, ''), 'message', message, format, meta, turn_id, event_id, expected_seq, delivery, tenant,
            left(traceparent, 128), placement)
    RETURNING e.task_id, e.turn_id, e.seq, e.seq INTO receipt;
    RETURN CASE WHEN FOUND THEN receipt ELSE turnlog._receipt_of(turnlog._keyed_event(task, event_id, turn_id)) END;
END
$$;

-- What a new message does about the turn that was claimed or pending when it came.
CREATE FUNCTION turnlog._meet_busy_turn(busy turnlog.turns, if_busy text, new_turn text, for_tenant text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF if_busy = 'reject' THEN
        PERFORM turnlog._refuse('wrong_state',
            format('task %s is busy: turn %s is %s', busy.task_id, busy.turn_id, busy.delivery_status));
    ELSIF if_busy = 'steer' THEN
        PERFORM turnlog.append_event(busy.task_id, 'delivery_steered', '{}', new_turn, tenant => for_tenant);
    ELSIF busy.claims > 0 THEN
        PERFORM turnlog.cancel(busy.task_id, busy.turn_id, tenant => for_tenant);
    END IF;
END
$$;

-- The message goes first, because only its admission can tell a retry, which must reject or interrupt nothing.
CREATE FUNCTION turnlog.submit(
    task_id text, message json, turn_id text DEFAULT NULL, format text DEFAULT NULL,
    event_id text DEFAULT NULL, meta json DEFAULT NULL, expected_seq int DEFAULT NULL, tenant text DEFAULT NULL,
    if_busy text DEFAULT 'queue', traceparent text DEFAULT NULL
) RETURNS turnlog.receipt
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    receipt turnlog.receipt;
    busy turnlog.turns;
    last_seq int;
BEGIN
    IF if_busy <> 'queue' THEN
        IF if_busy NOT IN ('reject', 'interrupt', 'steer') THEN
            PERFORM turnlog._refuse('invalid_input', 'if_busy must be queue, reject, interrupt or steer');
        END IF;
        PERFORM turnlog._check_id('task_id', task_id), turnlog._lock_task(task_id, turnlog.current_tenant(tenant));
        busy := turnlog._first_due(task_id);
        last_seq := CASE WHEN busy.task_id IS NOT NULL THEN turnlog._last_seq(task_id) END;
    END IF;
    receipt := turnlog._append_opener(
        task_id, message, format, meta, turn_id, event_id, expected_seq, true, tenant, traceparent);
    IF receipt.seq > last_seq THEN
        PERFORM turnlog._meet_busy_turn(busy, if_busy, receipt.turn_id, tenant);
    END IF;
    RETURN receipt;
END
$$;

COMMENT ON FUNCTION turnlog.submit IS
    'Appends a user message and queues its turn for a worker. if_busy: queue, reject, interrupt or steer.';
