-- When a worker stops, what it streamed stays, marked. A failure is a step, for the model's line about it.
CREATE FUNCTION turnlog._end_turn(e turnlog.trace_events, turn turnlog.turns, ending text) RETURNS turnlog.trace_events
LANGUAGE plpgsql STABLE AS $$
BEGIN
    e.ending := ending;
    e.delivery := CASE WHEN turn.delivery_status IS NOT NULL THEN ending END;
    e.step := CASE WHEN ending = 'failed' THEN turnlog._position_of(e.turn_no, e.seq) END;
    RETURN turnlog._settle_stream(
        e, e.turn_no, 'streaming', CASE WHEN ending = 'completed' THEN 'complete' ELSE 'interrupted' END);
END
$$;

-- Returns NULL for a retry. A cancel needs no attempt, and neither does the ending of a turn that nobody holds.
-- Only a dispatched turn may be ended after its lease, since nobody else will have been given it.
-- If a reply has failed its turn, the writer of that reply may still complete or fail it, which changes nothing.
CREATE FUNCTION turnlog._admit_ending(e turnlog.trace_events, turn turnlog.turns, hidden int8multirange)
RETURNS turnlog.trace_events
LANGUAGE plpgsql AS $$
DECLARE
    ending text := substr(e.event_type, length('turn_') + 1);
    first turnlog.trace_events;
BEGIN
    IF e.attempt <> coalesce(turn.attempt, 0) AND turn.ending IS DISTINCT FROM 'cancelled' THEN
        PERFORM turnlog._refuse_attempt(turn, e.attempt);
    ELSIF turn.ending IS NOT NULL THEN
        first := turnlog._event_at(e.task_id, turn.moved_seq);
        IF first.no_answer IS NOT NULL AND ending <> 'cancelled' THEN
            RETURN NULL;
        ELSIF first.event_type <> e.event_type THEN
            PERFORM turnlog._refuse_ended(turn);
        END IF;
        PERFORM turnlog._require_same(first, e);
        RETURN NULL;
    ELSIF turnlog._is_rewound(turn.turn_no, hidden)
          OR ending <> 'cancelled'
             AND (turn.delivery_status = 'claimed' OR turn.delivery_status = 'dispatched' AND e.attempt IS NULL) THEN
        PERFORM turnlog._require_writer(turn, e.attempt, hidden);
    END IF;
    RETURN turnlog._end_turn(e, turn, ending);
END
$$;
