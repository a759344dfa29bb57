-- An event that names no turn is refused where the current turn is surely not the one meant: a stream whose turn was
-- rewound, and the ending of a first question that no worker has claimed yet.
CREATE FUNCTION turnlog.require_obvious_turn(e turnlog.trace_events) RETURNS void
LANGUAGE plpgsql STABLE AS $$
DECLARE
    last turnlog.transcript := turnlog.turn_at(e.task_id, turnlog.last_turn_no(e.task_id));
BEGIN
    IF e.event_type = 'delta' AND last.status = 'rewound' THEN
        PERFORM turnlog.refuse_ended(last);
    ELSIF e.event_type LIKE 'turn\_%' AND e.turn_no = 0 AND last.delivery_status = 'pending' THEN
        PERFORM turnlog.refuse('wrong_state',
            format('no turn of task %s has begun: name the pending one by its turn_id', e.task_id));
    END IF;
END
$$;

-- When a worker stops, what it streamed stays, marked. The next claim discards it.
CREATE FUNCTION turnlog.settle_stream(e turnlog.trace_events, was text, becomes text) RETURNS turnlog.trace_events
LANGUAGE plpgsql STABLE AS $$
DECLARE
    stream turnlog.transcript := turnlog.last_stream(e.task_id, e.turn_no);
BEGIN
    IF stream.status = was THEN
        e.row_position := stream.position;
        e.row_status := becomes;
    END IF;
    RETURN e;
END
$$;

CREATE FUNCTION turnlog.end_turn(e turnlog.trace_events, turn turnlog.transcript, ending text)
RETURNS turnlog.trace_events
LANGUAGE plpgsql STABLE AS $$
BEGIN
    e.ending := ending;
    e.delivery := CASE WHEN turn.delivery_status IS NOT NULL THEN ending END;
    e.shape := CASE WHEN ending = 'failed' THEN '!' END;
    RETURN turnlog.settle_stream(e, 'streaming', CASE WHEN ending = 'completed' THEN 'complete' ELSE 'interrupted' END);
END
$$;

-- Returns NULL for a retry. A cancel needs no attempt, and neither does the ending of a turn that nobody holds.
-- Only a dispatched turn may be ended after its lease, since nobody else will have been given it.
CREATE FUNCTION turnlog.admit_ending(e turnlog.trace_events, turn turnlog.transcript) RETURNS turnlog.trace_events
LANGUAGE plpgsql AS $$
DECLARE
    ending text := substr(e.event_type, length('turn_') + 1);
    first turnlog.trace_events;
BEGIN
    IF e.attempt <> coalesce(turn.attempt, 0) AND turn.ending IS DISTINCT FROM 'cancelled' THEN
        PERFORM turnlog.refuse_attempt(turn, e.attempt);
    ELSIF turn.ending IS NOT NULL THEN
        first := turnlog.event_at(e.task_id, turn.moved_seq);
        IF first.event_type <> e.event_type THEN
            PERFORM turnlog.refuse_ended(turn);
        END IF;
        PERFORM turnlog.require_same(first, turnlog.digest(e), e.turn_id);
        RETURN NULL;
    ELSIF ending <> 'cancelled'
          AND (turn.delivery_status = 'claimed' OR turn.delivery_status = 'dispatched' AND e.attempt IS NULL) THEN
        PERFORM turnlog.require_writer(turn, e.attempt);
    END IF;
    RETURN turnlog.end_turn(e, turn, ending);
END
$$;
