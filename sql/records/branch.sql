-- A framework may go back to any message, but only a whole turn can be hidden. So to go back within a turn is to open
-- a new version of it, which repeats its messages so far.

-- A repeat keeps its time and its place behind the gate. meta.origin is the seq of the message's first copy.
CREATE FUNCTION turnlog._repeat_message(message turnlog.trace_events, in_turn text) RETURNS turnlog.receipt
LANGUAGE plpgsql AS $$
DECLARE
    meta jsonb := jsonb_build_object('origin', message.seq)
        || coalesce(turnlog._readable(message.meta)::jsonb, '{}') || '{"repeated": true}';
BEGIN
    IF message.role IS NULL OR message.scrubbed THEN
        PERFORM turnlog._refuse('not_found', '"repeats" names no message of this task');
    END IF;
    RETURN turnlog.append_event(message.task_id, 'message', message.data, in_turn, NULL, NULL, meta::json,
        turnlog._last_seq(message.task_id), message.created_at, message.format, NULL, message.tenant,
        message.seen ->> 'seq');
END
$$;

-- A turn's messages from its question on, but for those that are retracted or redacted.
CREATE FUNCTION turnlog._standing_messages(turn turnlog.turns) RETURNS turnlog.trace_events[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    task text := turn.task_id;
    last int := turnlog._last_seq(task);
    e turnlog.trace_events;
    standing turnlog.trace_events[] := '{}';
BEGIN
    FOR e IN
        SELECT l.* FROM turnlog.trace_events l
        WHERE l.task_id = task AND l.role IS NOT NULL AND l.scrubbed IS NULL
          AND l.step >= turnlog._position_of(turn.turn_no, turn.seq) AND l.step < turnlog._position_of(turn.turn_no + 1)
        ORDER BY l.seq
    LOOP
        IF NOT turnlog._is_hidden(task, e.step, e.seq, last) THEN
            standing := standing || e;
        END IF;
    END LOOP;
    RETURN standing;
END
$$;

CREATE FUNCTION turnlog._rewind_after(turn turnlog.turns, for_tenant text) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    task text := turn.task_id;
    after int := turn.turn_no;
    hidden int8multirange := (turnlog._read_head(task, for_tenant)).hidden;
    next text;
BEGIN
    SELECT t.turn_id INTO next FROM turnlog.turns t
    WHERE t.task_id = task AND t.turn_no > after AND NOT turnlog._is_rewound(t.turn_no, hidden)
    ORDER BY t.turn_no LIMIT 1;
    IF FOUND THEN
        PERFORM turnlog.rewind(task, next, for_tenant);
    END IF;
END
$$;

CREATE FUNCTION turnlog.branch(
    task_id text, turn_id text, through_seq int, expected_seq int DEFAULT NULL, tenant text DEFAULT NULL
) RETURNS int
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    head turnlog.task_heads := turnlog._lock_existing(task_id, tenant);
    turn turnlog.turns;
    messages turnlog.trace_events[] := '{}';
    message turnlog.trace_events;
BEGIN
    IF through_seq IS NULL THEN
        PERFORM turnlog._refuse('invalid_input', 'through_seq must not be null');
    END IF;
    PERFORM turnlog._require_seq(task_id, expected_seq, NULL, head.tenant);
    turn := turnlog._required_turn(task_id, turn_id);
    IF turn.turn_no > 0 THEN
        PERFORM turnlog.switch(task_id, turn_id, NULL, head.tenant);
        messages := turnlog._standing_messages(turn);
    END IF;
    IF (turn.turn_no > 0 AND through_seq < greatest(turn.seq, (messages[cardinality(messages)]).seq)) IS NOT TRUE THEN
        PERFORM turnlog._rewind_after(turn, head.tenant);
        RETURN turnlog._last_seq(task_id);
    END IF;
    PERFORM turnlog.rewind(task_id, turn_id, head.tenant);
    FOREACH message IN ARRAY messages LOOP
        EXIT WHEN message.seq > through_seq;
        IF message.seq = turn.seq THEN
            PERFORM turnlog._repeat_lead_ins(turn, NULL);
        END IF;
        PERFORM turnlog._repeat_message(message, NULL);
    END LOOP;
    RETURN turnlog._last_seq(task_id);
END
$$;

COMMENT ON FUNCTION turnlog.branch IS
    'Shows the conversation as far as a seq of a turn, in a new version if the turn went on. Returns the last seq.';
