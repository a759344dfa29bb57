-- A steering message is a pending turn whose last move is delivery_steered.

-- The number of the last one, or NULL.
CREATE FUNCTION turnlog._steering_turn(head turnlog.task_heads) RETURNS int
LANGUAGE plpgsql STABLE AS $$
DECLARE
    task text := head.task_id;
    last int := head.steered_turn;
    turn turnlog.turns;
BEGIN
    WHILE last > coalesce(head.live_turn, 0) LOOP
        SELECT q.* INTO turn FROM turnlog._queued_turns q
        WHERE q.task_id = task AND q.turn_no <= last ORDER BY q.turn_no DESC LIMIT 1;
        IF turnlog._last_move(turn) = 'delivery_steered' THEN
            RETURN turn.turn_no;
        END IF;
        last := turn.turn_no - 1;
    END LOOP;
    RETURN NULL;
END
$$;

-- The retry key of the claim to which an attempt went over.
CREATE FUNCTION turnlog._steering_key(attempt int) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN 'turnlog.advance:' || attempt::text;

CREATE FUNCTION turnlog._is_between_steps(turn turnlog.turns) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
DECLARE
    last_step bigint := (turnlog._last_message(turn.task_id, turn.turn_no)).step;
BEGIN
    RETURN NOT EXISTS (SELECT FROM turnlog._unanswered_calls(turn.task_id, turnlog._only_step(last_step)));
END
$$;

-- Turns are claimed in order, so those before the steering message are completed too: its context has them all.
-- Returns the new attempt.
CREATE FUNCTION turnlog._hand_over(turn turnlog.turns, steering int, for_tenant text) RETURNS int
LANGUAGE plpgsql AS $$
DECLARE
    task text := turn.task_id;
    terms json := (turnlog._event_at(task, turn.attempt)).data;
    retry_key text := turnlog._steering_key(turn.attempt);
BEGIN
    WHILE turn.turn_no < steering LOOP
        PERFORM turnlog.complete(task, turn.turn_id, turn.attempt, for_tenant);
        turn := turnlog._first_due(task);
    END LOOP;
    RETURN (turnlog.append_event(task, 'delivery_claimed', terms, event_id => retry_key, tenant => for_tenant)).seq;
END
$$;

-- With no steering message it takes no lock and writes nothing.
CREATE FUNCTION turnlog.advance(task_id text, turn_id text, attempt int, tenant text DEFAULT NULL)
RETURNS turnlog.claim
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    head turnlog.task_heads := turnlog._read_head(task_id, tenant);
    steering int;
    claimed turnlog.trace_events;
    turn turnlog.turns;
BEGIN
    IF head.erased IS NOT FALSE OR turnlog._steering_turn(head) IS NOT NULL THEN
        PERFORM turnlog._check_id('task_id', task_id);
        head := turnlog._lock_task(task_id, turnlog.current_tenant(tenant));
        steering := turnlog._steering_turn(head);
    END IF;
    claimed := turnlog._keyed_event(task_id, turnlog._steering_key(attempt), NULL);
    IF claimed.seq IS NULL THEN
        turn := turnlog._required_turn(task_id, turn_id);
        PERFORM turnlog._require_submitted(turn), turnlog._require_writer(turn, attempt, head.hidden);
        IF steering IS NULL OR NOT turnlog._is_between_steps(turn) THEN
            RETURN turnlog._claim_of(turn, head.tenant);
        END IF;
        attempt := turnlog._hand_over(turn, steering, head.tenant);
        claimed := turnlog._event_at(task_id, attempt);
    END IF;
    turn := turnlog._turn_at(task_id, claimed.turn_no);
    SELECT claimed.attempt, claimed.due_at, 1, 0 INTO turn.attempt, turn.due_at, turn.claims, turn.lapses; -- as then
    RETURN turnlog._claim_of(turn, head.tenant);
END
$$;

COMMENT ON FUNCTION turnlog.advance IS
    'Between steps: if a steering message waits, completes this turn and returns a claim on that one. '
    'Else returns the same claim.';
