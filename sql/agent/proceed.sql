-- The agent's loop. A worker calls proceed between any two pieces of outside work, and does what it says.

CREATE TYPE turnlog.next_action AS (
    action text, reason text,
    task_id text, turn_id text, attempt int, tenant text, claims int, lease_until timestamptz, meta json,
    traceparent text, alone boolean, more boolean,
    calls json, context json, replaces int, next_cursor text, seq int, tokens int
);

COMMENT ON TYPE turnlog.next_action IS
    'What to do next, the claim in force, and the calls to run or the context to reply to.';

-- The turn that an attempt holds or held. If it has gone over to a steering message, that one's: its caller may have
-- lost the answer that said so.
CREATE FUNCTION turnlog._turn_of_attempt(head turnlog.task_heads, name text, INOUT attempt int, OUT turn turnlog.turns)
LANGUAGE plpgsql STABLE AS $$
DECLARE
    steered turnlog.trace_events;
BEGIN
    turn := turnlog._turn_at(head.task_id, head.live_turn);
    IF turn.turn_id <> name OR turn.ending IS NOT NULL THEN
        turn := turnlog._turn_named(head.task_id, name);
        steered := turnlog._keyed_event(head.task_id, turnlog._steering_key(attempt), NULL);
    END IF;
    IF steered.seq IS NOT NULL THEN
        attempt := steered.attempt;
        turn := turnlog._turn_at(head.task_id, steered.turn_no);
    ELSIF turn.task_id IS NULL AND head.deleted_seq IS NULL AND head.erased IS NOT TRUE THEN
        PERFORM turnlog._required_turn(head.task_id, name);
    END IF;
END
$$;

-- Why an attempt must stop. NULL while it holds its turn.
CREATE FUNCTION turnlog._why_stop(head turnlog.task_heads, turn turnlog.turns, attempt int) RETURNS text
LANGUAGE plpgsql AS $$
BEGIN
    IF turn.task_id IS NULL OR head.erased THEN
        RETURN 'deleted';
    ELSIF turn.delivery_status IS NULL THEN
        PERFORM turnlog._require_submitted(turn);
    ELSIF turnlog._is_closed_to(attempt, turn.attempt, turn.delivery_status, turn.due_at, turn.ending) THEN
        RETURN CASE WHEN turn.ending = 'cancelled' OR attempt = turn.attempt AND turn.delivery_status IN (
                        'completed', 'failed', 'waiting') THEN turn.delivery_status ELSE 'lost' END;
    END IF;
    RETURN NULL;
END
$$;

-- Whether the turn has had max_steps replies since it opened or was retried. Items of one response are one reply.
CREATE FUNCTION turnlog._is_out_of_steps(turn turnlog.turns, last_seq int, max_steps int) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
DECLARE
    task text := turn.task_id;
    since int := coalesce(turn.retried_seq, turn.seq);
BEGIN
    IF last_seq - since < max_steps THEN
        RETURN false;
    END IF;
    RETURN (SELECT count(DISTINCT (e.step, e.seen::text)) >= max_steps FROM (
        SELECT l.step, l.seen, l.role FROM turnlog.trace_events l
        WHERE l.task_id = task AND l.step >= turnlog._position_of(turn.turn_no, since)
          AND l.step < turnlog._position_of(turn.turn_no + 1) ORDER BY l.step) e WHERE e.role = 'assistant');
END
$$;

-- Whether this attempt's last reply gave the model nothing to go on from, so that it would be asked the same again.
CREATE FUNCTION turnlog._replied_nothing(turn turnlog.turns) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
DECLARE
    last turnlog.neighbour := turnlog._last_message(turn.task_id, turn.turn_no);
    said turnlog.reading;
BEGIN
    IF (last.role = 'assistant' AND last.seq > turn.attempt) IS NOT TRUE THEN
        RETURN false;
    END IF;
    said := turnlog._reading_of(turnlog._event_at(turn.task_id, last.seq));
    RETURN said.role IS NOT NULL AND said.text IS NULL
       AND NOT EXISTS (SELECT FROM unnest(said.parts) p WHERE p.kind NOT IN ('text', 'reasoning', 'void'));
END
$$;

-- The moves that need the task's lock. Returns the attempt in force, which is new after a steering message.
CREATE FUNCTION turnlog._make_moves(head turnlog.task_heads, turn turnlog.turns, done boolean) RETURNS int
LANGUAGE plpgsql AS $$
DECLARE
    task text := head.task_id;
    open record;
    steering int;
BEGIN
    IF NOT done AND turnlog._lacks_question(turn) THEN
        PERFORM turnlog.cancel(task, turn.turn_id, tenant => head.tenant);
        RETURN turn.attempt;
    ELSIF NOT done THEN
        PERFORM turnlog._answer_as_lost(head, c)
        FROM turnlog._unanswered_calls(turn) c WHERE c.dispatched_seq IS NOT NULL AND c.handed_seq IS NULL;
    END IF;
    SELECT count(*) AS calls, bool_and(c.handed_seq IS NOT NULL OR turnlog._is_undecided(c)) AS all_wait,
           array_agg(turnlog._call_handle(c.key, c.seq, c.part_no)) FILTER (WHERE turnlog._is_undecided(c)) AS asked
    INTO open FROM turnlog._unanswered_calls(turn) c;
    IF open.all_wait AND open.asked IS NOT NULL THEN
        PERFORM turnlog.request_approval(task, turn.turn_id, turn.attempt, open.asked, head.tenant);
    ELSIF open.all_wait THEN
        PERFORM turnlog.append_event(task, 'delivery_parked', '{}', turn.turn_id, NULL, turn.attempt,
                                     tenant => head.tenant);
    ELSIF done AND open.calls > 0 THEN
        PERFORM turnlog.fail(task, turn.turn_id, turn.attempt, 'handler', 'a call was left open',
            tenant => head.tenant);
    ELSIF done THEN
        PERFORM turnlog.complete(task, turn.turn_id, turn.attempt, head.tenant);
    ELSIF open.calls = 0 THEN
        steering := turnlog._steering_turn(head);
    END IF;
    RETURN CASE WHEN steering IS NULL THEN turn.attempt ELSE turnlog._hand_over(turn, steering, head.tenant) END;
END
$$;

-- Whether _make_moves may find anything to do. If not, proceed takes no lock and writes nothing.
CREATE FUNCTION turnlog._may_move_on(head turnlog.task_heads, turn turnlog.turns) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN head.steered_turn > turn.turn_no OR turnlog._lacks_question(turn) OR EXISTS (
        SELECT FROM turnlog._unanswered_calls(turn) c WHERE coalesce(c.asked_seq, c.dispatched_seq) IS NOT NULL);
END
$$;

-- All but the model's part: the claim in force, and stop or run if it is one of those.
CREATE FUNCTION turnlog._next_without_model(
    task text, name text, attempt int, done boolean, for_tenant text, OUT todo turnlog.next_action,
        OUT turn turnlog.turns
) LANGUAGE plpgsql AS $$
DECLARE
    head turnlog.task_heads := turnlog._read_head(task, for_tenant);
    held record;
    is_locked boolean := false;
BEGIN
    IF head.task_id IS NULL THEN
        PERFORM turnlog._refuse('not_found', format('there is no task %s', left(task, 512)));
    END IF;
    LOOP
        held := turnlog._turn_of_attempt(head, name, attempt);
        todo.reason := turnlog._why_stop(head, held.turn, held.attempt);
        -- Nobody else is given a dispatched turn, so its worker may end it after its lease.
        EXIT WHEN todo.reason IS NOT NULL
              AND (done AND (held.turn).delivery_status = 'dispatched' AND (held.turn).attempt = attempt) IS NOT TRUE;
        IF is_locked THEN
            held.attempt := turnlog._make_moves(head, held.turn, done);
            held.turn := turnlog._turn_at(task, (turnlog._event_at(task, held.attempt)).turn_no);
            todo.reason := turnlog._why_stop(head, held.turn, held.attempt);
            head := turnlog._read_head(task, head.tenant);
            EXIT;
        END IF;
        EXIT WHEN NOT done AND turnlog._may_move_on(head, held.turn) IS NOT TRUE;
        head := turnlog._lock_task(task, NULL);
        is_locked := true;
    END LOOP;
    turn := held.turn;
    IF todo.reason IS NOT NULL THEN
        todo.action := 'stop';
        todo.more := (head.ready_at <= clock_timestamp() OR head.parent_waits) IS TRUE;
        SELECT task, name, attempt, head.tenant INTO todo.task_id, todo.turn_id, todo.attempt, todo.tenant;
        RETURN;
    END IF;
    SELECT c.* INTO todo.task_id, todo.turn_id, todo.attempt, todo.tenant, todo.claims, todo.lease_until, todo.meta,
                    todo.traceparent, todo.alone, todo.more
    FROM turnlog._claim_of(turn, head.tenant) c;
    SELECT json_agg(c) INTO todo.calls
    FROM turnlog._open_calls(head, turnlog._whole_turns(turn.turn_no, turn.turn_no)) c
    WHERE NOT c.dispatched AND c.approval IS DISTINCT FROM 'asked';
    todo.action := CASE WHEN todo.calls IS NOT NULL THEN 'run' END;
END
$$;

CREATE FUNCTION turnlog.proceed(
    task_id text, turn_id text, attempt int, format text DEFAULT NULL, cursor text DEFAULT NULL,
    last_turns int DEFAULT NULL, max_bytes int DEFAULT NULL, step int DEFAULT NULL, max_tokens int DEFAULT NULL,
    bytes_per_token real DEFAULT NULL, max_steps int DEFAULT NULL, done boolean DEFAULT false, tenant text DEFAULT NULL,
    limits json DEFAULT NULL
) RETURNS turnlog.next_action
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    so_far record;
    todo turnlog.next_action;
    awaits_reply boolean;
    failure text;
BEGIN
    IF turn_id IS NULL OR attempt IS NULL OR max_steps < 1 THEN
        PERFORM turnlog._refuse('invalid_input', 'give the claim''s turn_id and attempt, and max_steps of at least 1');
    END IF;
    so_far := turnlog._next_without_model(task_id, turn_id, attempt, done IS TRUE, tenant);
    todo := so_far.todo;
    IF todo.action IS NOT NULL THEN
        RETURN todo;
    END IF;
    SELECT c.context, c.replaces, c.next_cursor, c.seq, c.tokens, c.awaits_reply
    INTO todo.context, todo.replaces, todo.next_cursor, todo.seq, todo.tokens, awaits_reply
    FROM turnlog.context_since(task_id, cursor => cursor, format => format, last_turns => last_turns,
        max_bytes => max_bytes, step => step, max_tokens => max_tokens, bytes_per_token => bytes_per_token,
        limits => limits, tenant => tenant) c;
    failure := CASE WHEN NOT awaits_reply THEN NULL
                    WHEN turnlog._replied_nothing(so_far.turn) THEN 'empty'
                    WHEN turnlog._is_out_of_steps(so_far.turn, todo.seq, coalesce(max_steps, 500)) THEN 'max_steps' END;
    IF failure IS NOT NULL THEN
        PERFORM turnlog.fail(task_id, todo.turn_id, todo.attempt, 'model', failure, tenant => tenant);
        RETURN (turnlog._next_without_model(task_id, todo.turn_id, todo.attempt, false, tenant)).todo;
    END IF;
    todo.action := CASE WHEN awaits_reply THEN 'reply' ELSE 'complete' END;
    RETURN todo;
END
$$;

COMMENT ON FUNCTION turnlog.proceed IS
    'Says what a worker does next: run the calls, reply to the context, complete the turn, or stop. '
    'It takes steering, parks the turn and fails it past max_steps. With done, it ends the turn as its state demands.';
