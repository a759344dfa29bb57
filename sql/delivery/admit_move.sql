CREATE FUNCTION turnlog._lease_end(data json) RETURNS timestamptz
LANGUAGE plpgsql AS $$
DECLARE
    given text := turnlog._readable(data) ->> 'lease';
    lease interval := substring(given FROM '^[0-9]{1,9}(?:\.[0-9]+)?(?: ?(?:ms|s|(?:second|minute|hour|day)s?))?$');
BEGIN
    IF lease IS NULL OR lease <= '0' THEN
        PERFORM turnlog._refuse('invalid_input',
            'a "lease" must be a positive number of seconds, or a text such as "5 minutes"');
    END IF;
    PERFORM turnlog._check_time('the end of a lease', clock_timestamp() + least(lease, '10000 years'));
    RETURN clock_timestamp() + lease;
END
$$;

CREATE FUNCTION turnlog._max_attempts(data json) RETURNS int
LANGUAGE sql STABLE
RETURN coalesce(turnlog._whole_number(turnlog._readable(data), 'max_attempts'), 5);

-- Checks a claim's worker, lease and max_attempts, and returns when that lease would end.
CREATE FUNCTION turnlog._checked_terms(terms json) RETURNS timestamptz
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM turnlog._check_id('worker', turnlog._readable(terms) ->> 'worker');
    IF turnlog._max_attempts(terms) < 1 THEN
        PERFORM turnlog._refuse('invalid_input', '"max_attempts" must be at least 1');
    END IF;
    RETURN turnlog._lease_end(terms);
END
$$;

-- Turns are claimed in order, so this is the live claim if there is one, and else the first pending turn. It has no
-- due_at if it is postponed. There is none while an earlier turn holds it up; see agent/waiting.sql.
CREATE FUNCTION turnlog._first_due(task text) RETURNS turnlog.turns
LANGUAGE plpgsql STABLE AS $$
DECLARE
    turn turnlog.turns;
    after int := 0;
BEGIN
    LOOP
        SELECT q.* INTO turn FROM turnlog._queued_turns q
        WHERE q.task_id = task AND q.turn_no > after AND q.delivery_status <> 'outcome_unknown'
        ORDER BY q.turn_no LIMIT 1;
        IF turn.delivery_status IS DISTINCT FROM 'waiting' THEN
            RETURN turn;
        ELSIF turnlog._holds_up_others(turn) THEN
            RETURN NULL;
        END IF;
        after := turn.turn_no;
    END LOOP;
END
$$;

-- The claim's own seq is the attempt: unique within the task, so a zombie of one turn cannot write into the next.
CREATE FUNCTION turnlog._admit_claim(e turnlog.trace_events) RETURNS turnlog.trace_events
LANGUAGE plpgsql AS $$
DECLARE
    turn turnlog.turns := turnlog._first_due(e.task_id);
BEGIN
    e.due_at := turnlog._checked_terms(e.data);
    IF turn.delivery_status IS DISTINCT FROM 'pending' OR turn.due_at IS NULL OR e.turn_id <> turn.turn_id THEN
        PERFORM turnlog._refuse('wrong_state',
            format('task %s has a live claim, or this is not its first turn that is due', e.task_id));
    ELSIF EXISTS (SELECT FROM turnlog._overtaken_by(turn)) THEN
        PERFORM turnlog._refuse('wrong_state',
            format('an earlier turn of task %s waits for its calls: end it first, as claim does', e.task_id));
    END IF;
    e.attempt := e.seq;
    e.delivery := 'claimed';
    RETURN turnlog._settle_stream(turnlog._in_turn(e, turn), turn.turn_no, 'interrupted', 'discarded');
END
$$;

CREATE FUNCTION turnlog._lacks_question(turn turnlog.turns) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (turnlog._line_at(turn.task_id, turnlog._position_of(turn.turn_no))).status = 'retracted';
END
$$;

-- Anyone may record that a lease is over. Its holder may give it up early.
CREATE FUNCTION turnlog._admit_expiry(e turnlog.trace_events, turn turnlog.turns) RETURNS turnlog.trace_events
LANGUAGE plpgsql AS $$
BEGIN
    IF e.attempt <> coalesce(turn.attempt, 0) THEN
        PERFORM turnlog._refuse_attempt(turn, e.attempt);
    ELSIF turnlog._is_live(turn.delivery_status) IS NOT TRUE
          OR e.attempt IS NULL AND turn.due_at > clock_timestamp() THEN
        PERFORM turnlog._refuse('wrong_state',
            format('turn %s of task %s has no lease that is over', turn.turn_id, e.task_id));
    ELSIF turn.delivery_status = 'dispatched' OR turnlog._has_call_in_flight(turn) THEN
        e.delivery := 'outcome_unknown';
    ELSIF turnlog._lacks_question(turn) THEN
        RETURN turnlog._end_turn(e, turn, 'cancelled');
    ELSIF turn.lapses + 1 >= turnlog._max_attempts((turnlog._event_at(e.task_id, turn.attempt)).data) THEN
        RETURN turnlog._end_turn(e, turn, 'failed');
    ELSE
        e.delivery := 'pending';
        e.due_at := least(turn.due_at, clock_timestamp());
    END IF;
    RETURN turnlog._settle_stream(e, e.turn_no, 'streaming', 'interrupted');
END
$$;

-- Whether a later turn has been claimed.
CREATE FUNCTION turnlog._is_overtaken(turn turnlog.turns, hidden int8multirange) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
DECLARE
    task text := turn.task_id;
BEGIN
    RETURN EXISTS (
        SELECT FROM turnlog.turns t
        WHERE t.task_id = task AND t.turn_no > turn.turn_no AND t.claims > 0
          AND NOT turnlog._is_rewound(t.turn_no, hidden));
END
$$;

CREATE FUNCTION turnlog._requeued(e turnlog.trace_events, turn turnlog.turns) RETURNS turnlog.trace_events
LANGUAGE plpgsql AS $$
BEGIN
    IF turnlog._lacks_question(turn) THEN
        RETURN turnlog._end_turn(e, turn, 'cancelled');
    END IF;
    e.delivery := 'pending';
    e.due_at := clock_timestamp();
    RETURN e;
END
$$;

CREATE FUNCTION turnlog._admit_requeue(e turnlog.trace_events, turn turnlog.turns, hidden int8multirange)
RETURNS turnlog.trace_events
LANGUAGE plpgsql AS $$
BEGIN
    IF turn.ending IS NOT NULL THEN
        PERFORM turnlog._refuse_ended(turn);
    ELSIF turn.delivery_status = 'pending' AND turn.due_at IS NOT NULL THEN
        RETURN NULL;
    ELSIF e.attempt <> turn.attempt THEN
        PERFORM turnlog._refuse_attempt(turn, e.attempt);
    ELSIF turnlog._is_live(turn.delivery_status) THEN
        PERFORM turnlog._refuse('wrong_state',
            format('turn %s of task %s is %s, not waiting', turn.turn_id, e.task_id, turn.delivery_status));
    ELSIF turnlog._is_overtaken(turn, hidden) AND NOT turnlog._lacks_question(turn) THEN
        PERFORM turnlog._refuse('wrong_state',
            format('a turn of task %s after %s has been claimed', e.task_id, turn.turn_id));
    END IF;
    RETURN turnlog._requeued(e, turn);
END
$$;

-- The turn stays pending, in its place. See agent/steering.sql.
CREATE FUNCTION turnlog._admit_steering(e turnlog.trace_events, turn turnlog.turns) RETURNS turnlog.trace_events
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF turnlog._last_move(turn) = 'delivery_steered' THEN
        RETURN NULL;
    ELSIF turn.moved_seq IS NOT NULL THEN
        PERFORM turnlog._refuse('wrong_state',
            format('turn %s of task %s has begun or ended, so it cannot steer', turn.turn_id, e.task_id));
    END IF;
    e.delivery := turn.delivery_status;
    e.due_at := turn.due_at;
    RETURN e;
END
$$;

-- Returns NULL for a move that has been made already.
CREATE FUNCTION turnlog._admit_move(e turnlog.trace_events, turn turnlog.turns, hidden int8multirange)
RETURNS turnlog.trace_events
LANGUAGE plpgsql AS $$
BEGIN
    IF turn.delivery_status IS NULL THEN
        PERFORM turnlog._require_submitted(turn);
    ELSIF e.event_type = 'delivery_steered' THEN
        RETURN turnlog._admit_steering(e, turn);
    ELSIF e.event_type = 'delivery_expired' THEN
        RETURN turnlog._admit_expiry(e, turn);
    ELSIF e.event_type = 'delivery_requeued' THEN
        RETURN turnlog._admit_requeue(e, turn, hidden);
    ELSIF e.event_type = 'delivery_suspended' AND turn.delivery_status = 'waiting' AND e.attempt = turn.attempt THEN
        RETURN NULL;
    END IF;
    PERFORM turnlog._require_writer(turn, e.attempt, hidden);
    IF e.event_type = 'delivery_postponed' THEN
        RETURN turnlog._admit_postponement(e, turn);
    ELSIF e.event_type IN ('delivery_suspended', 'delivery_parked') THEN
        e.delivery := 'waiting';
        IF e.event_type = 'delivery_parked' AND NOT turnlog._awaits_results(turn) THEN -- the last has just come
            e := turnlog._requeued(e, turn);
        END IF;
        RETURN turnlog._settle_stream(e, e.turn_no, 'streaming', 'interrupted');
    ELSIF e.event_type = 'delivery_renewed' THEN
        e.delivery := turn.delivery_status;
        e.due_at := turnlog._lease_end(CASE WHEN turnlog._readable(e.data) ->> 'lease' IS NULL
            THEN (turnlog._event_at(e.task_id, turn.attempt)).data ELSE e.data END);
    ELSIF turn.delivery_status = 'dispatched' THEN
        RETURN NULL;
    ELSE
        e := turnlog._with_approved_calls(e, turn);
        e.delivery := 'dispatched';
        e.due_at := turn.due_at;
    END IF;
    RETURN e;
END
$$;
