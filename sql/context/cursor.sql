-- What a caller holds. All but its last turn still stands if the frame, the gate and the log up to seq are what they
-- were, and no later event has touched an earlier turn.
CREATE TYPE turnlog.held AS (
    fingerprint bigint,
    seq         int,
    nonce       int,
    last_turn   int,
    last_items  int,
    disturbed   int
);

-- Where the log stands, and everything outside it that the context depends on.
CREATE FUNCTION turnlog.held_now(head turnlog.task_heads, f turnlog.frame) RETURNS turnlog.held
LANGUAGE plpgsql STABLE AS $$
DECLARE
    now turnlog.held;
BEGIN
    SELECT e.seq, e.nonce, f.last_turn, 0 INTO now.seq, now.nonce, now.last_turn, now.last_items
    FROM turnlog.trace_events e WHERE e.task_id = f.task_id ORDER BY e.seq DESC LIMIT 1;
    now.fingerprint := hashtextextended(
        concat_ws(' ', f.format, f.first_turn, f.marks_from, f.marks_dropped,
                  head.summaries_seq, extract(epoch FROM head.rebuilt_at), f.task_id),
        CASE WHEN head.typed THEN turnlog.gate_version() ELSE 0 END);
    RETURN now;
END
$$;

-- The cursor's state if it still stands, else NULL.
CREATE FUNCTION turnlog.still_held(task text, cursor text, now turnlog.held) RETURNS turnlog.held
LANGUAGE plpgsql STABLE AS $$
DECLARE
    held turnlog.held;
    stands boolean;
BEGIN
    IF cursor !~ '^\(-?[0-9]+(,[0-9]+){5}\)$' THEN
        PERFORM turnlog.refuse('invalid_input', 'that is not a cursor that context_since returned');
    END IF;
    held := cursor::turnlog.held;
    IF held.fingerprint <> now.fingerprint OR held.last_turn NOT BETWEEN 1 AND now.last_turn THEN
        RETURN NULL;
    END IF;
    SELECT bool_or(e.seq = held.seq AND e.nonce = held.nonce)
           AND NOT bool_or(e.seq > held.seq AND e.turn_no < held.last_turn
                           AND (turnlog.alters_turn(e.shape, e.row_position) OR e.event_type = 'rewound'))
    INTO stands FROM turnlog.trace_events e WHERE e.task_id = task AND e.seq >= held.seq;
    RETURN CASE WHEN stands THEN held END;
END
$$;
