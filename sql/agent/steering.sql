-- A steering message is a pending turn whose last move is delivery_steered.

-- The number of the last one, or NULL.
CREATE FUNCTION turnlog._steering_turn(task text) RETURNS int
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT max(q.turn_no) FROM turnlog._queued_turns q
            JOIN turnlog.trace_events e ON e.task_id = q.task_id AND e.seq = q.moved_seq
            WHERE q.task_id = task AND q.delivery_status = 'pending' AND e.event_type = 'delivery_steered');
END
$$;

CREATE FUNCTION turnlog._is_between_steps(turn turnlog.turns) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
DECLARE
    last_step bigint := (turnlog._last_message(turn.task_id, turn.turn_no)).step;
BEGIN
    RETURN NOT EXISTS (SELECT FROM turnlog._unanswered_calls(turn.task_id, turnlog._only_step(last_step)));
END
$$;

-- Turns are claimed in order, so those before the steering message are completed too: its context has them all.
CREATE FUNCTION turnlog._hand_over(turn turnlog.turns, steering int, retry_key text, for_tenant text)
RETURNS turnlog.trace_events
LANGUAGE plpgsql AS $$
DECLARE
    task text := turn.task_id;
    terms json := (turnlog._event_at(task, turn.attempt)).data;
    receipt turnlog.receipt;
BEGIN
    WHILE turn.turn_no < steering LOOP
        PERFORM turnlog.complete(task, turn.turn_id, turn.attempt, for_tenant);
        turn := turnlog._first_due(task);
    END LOOP;
    receipt := turnlog.append_event(task, 'delivery_claimed', terms, event_id => retry_key, tenant => for_tenant);
    RETURN turnlog._event_at(task, receipt.seq);
END
$$;

-- With no steering message it takes no lock and writes nothing.
CREATE FUNCTION turnlog.advance(task_id text, turn_id text, attempt int, tenant text DEFAULT NULL)
RETURNS turnlog.claim
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    head turnlog.task_heads := turnlog._read_head(task_id, tenant);
    retry_key text := 'turnlog.advance:' || attempt;
    steering int;
    claimed turnlog.trace_events;
    turn turnlog.turns;
BEGIN
    IF head.erased IS NOT FALSE OR turnlog._steering_turn(task_id) IS NOT NULL THEN
        PERFORM turnlog._check_id('task_id', task_id);
        head := turnlog._lock_task(task_id, turnlog.current_tenant(tenant));
        steering := turnlog._steering_turn(task_id);
    END IF;
    claimed := turnlog._keyed_event(task_id, retry_key, NULL);
    IF claimed.seq IS NULL THEN
        turn := turnlog._required_turn(task_id, turn_id);
        PERFORM turnlog._require_submitted(turn), turnlog._require_writer(turn, attempt, head.hidden);
        IF steering IS NULL OR NOT turnlog._is_between_steps(turn) THEN
            RETURN ROW(task_id, turn_id, attempt, head.tenant, turn.claims, turn.due_at);
        END IF;
        claimed := turnlog._hand_over(turn, steering, retry_key, head.tenant);
    END IF;
    RETURN ROW(task_id, claimed.turn_id::text, claimed.attempt, head.tenant, 1, claimed.due_at);
END
$$;

COMMENT ON FUNCTION turnlog.advance IS
    'Between steps: if a steering message waits, completes this turn and returns a claim on that one. '
    'Else returns the same claim.';
