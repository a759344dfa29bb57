-- Everything but a message. Returns NULL if the event repeats what the log already says.
CREATE FUNCTION turnlog.admit_other(e turnlog.trace_events, live_turn int, tail turnlog.tail)
RETURNS turnlog.trace_events
LANGUAGE plpgsql AS $$
DECLARE
    turn turnlog.transcript;
    is_trace boolean := e.event_type LIKE 'trace._%';
BEGIN
    IF e.delivery IS NOT NULL THEN
        PERFORM turnlog.refuse_delivery();
    END IF;
    e.format := NULL;
    -- These need no attempt, but one that is given must be current.
    IF e.attempt IS NOT NULL
       AND e.event_type IN ('retracted', 'rewound', 'compacted', 'snapshot', 'task_described') THEN
        turn := turnlog.joined_turn(e.task_id, NULL, e.attempt, live_turn, tail);
        IF e.attempt <> coalesce(turn.attempt, 0) THEN
            PERFORM turnlog.refuse_attempt(turn, e.attempt);
        END IF;
    END IF;
    -- redacted and erased arrive with a stamp that only the schema's owner can set.
    IF e.event_type = 'retracted' OR e.event_type = 'redacted' AND e.target_seq IS NOT NULL THEN
        RETURN turnlog.admit_hiding(e);
    ELSIF e.event_type = 'rewound' THEN
        RETURN turnlog.admit_rewind(e);
    ELSIF e.event_type = 'delivery_claimed' THEN
        RETURN turnlog.admit_claim(e);
    END IF;
    -- A trace may name a turn that does not exist yet.
    turn := turnlog.joined_turn(e.task_id, CASE WHEN NOT is_trace THEN e.turn_id END, e.attempt, live_turn, tail);
    e.turn_no := turn.turn_no;
    IF turn.kind = 'current' AND (e.event_type = 'delta' OR is_trace AND e.turn_id IS NULL) THEN
        e.opener_seq := turn.seq;
    END IF;
    IF e.turn_id IS NULL AND e.attempt IS NULL AND live_turn IS NULL AND tail.opener_seq IS NULL AND NOT is_trace THEN
        PERFORM turnlog.require_obvious_turn(e);
    END IF;
    e.turn_id := coalesce(e.turn_id, turn.turn_id);
    CASE
        WHEN e.event_type = 'delta' THEN
            RETURN turnlog.admit_delta(e, turn);
        WHEN e.event_type IN ('turn_completed', 'turn_failed', 'turn_cancelled') THEN
            RETURN turnlog.admit_ending(e, turn);
        WHEN e.event_type IN ('delivery_renewed', 'delivery_dispatched', 'delivery_suspended',
                              'delivery_expired', 'delivery_requeued') THEN
            RETURN turnlog.admit_move(e, turn);
        WHEN e.event_type = 'compacted' THEN
            RETURN turnlog.admit_summary(e);
        WHEN e.event_type = 'snapshot' THEN
            RETURN turnlog.admit_snapshot(e);
        WHEN e.event_type = 'task_described' THEN
            PERFORM turnlog.check_id('owner', coalesce(turnlog.readable(e.data) ->> 'owner', 'x'));
        WHEN is_trace OR e.event_type = 'erased' AND e.target_seq IS NOT NULL THEN
            NULL;
        ELSE
            PERFORM turnlog.refuse('invalid_input',
                format('unknown event_type "%s"; your own must start with "trace."', left(e.event_type, 60)));
    END CASE;
    RETURN e;
END
$$;
