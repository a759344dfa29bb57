CREATE FUNCTION turnlog._in_turn(e turnlog.trace_events, turn turnlog.turns) RETURNS turnlog.trace_events
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    e.turn_no := turn.turn_no;
    e.turn_id := turn.turn_id;
    RETURN e;
END
$$;

-- Everything but a message. Returns NULL if the event repeats what the log already says.
CREATE FUNCTION turnlog._admit_other(e turnlog.trace_events, head turnlog.task_heads) RETURNS turnlog.trace_events
LANGUAGE plpgsql AS $$
DECLARE
    turn turnlog.turns;
BEGIN
    IF e.delivery IS NOT NULL THEN
        PERFORM turnlog._refuse_delivery();
    END IF;
    e.format := NULL;
    IF e.seen IS NOT NULL THEN
        e.seen := CASE WHEN e.event_type = 'delta' THEN turnlog._what_was_seen(e, head, NULL) END;
    END IF;
    CASE
        WHEN e.event_type = 'delta' THEN
            RETURN turnlog._admit_delta(e, turnlog._replied_turn(e.task_id, e.turn_id, e.attempt, head), head.hidden);
        WHEN e.event_type = 'record' THEN
            e.turn_no := 0; -- it is the task's, whichever turns are shown
            e.turn_id := '~0';
            RETURN turnlog._admit_record(e);
        WHEN e.event_type = 'delivery_claimed' THEN
            RETURN turnlog._admit_claim(e);
        WHEN e.event_type IN ('turn_completed', 'turn_failed', 'turn_cancelled') THEN
            turn := turnlog._ended_turn(e.task_id, e.event_type, e.turn_id, e.attempt, head);
            RETURN turnlog._admit_ending(turnlog._in_turn(e, turn), turn, head.hidden);
        WHEN e.event_type IN ('delivery_renewed', 'delivery_dispatched', 'delivery_suspended', 'delivery_parked',
                              'delivery_expired', 'delivery_requeued', 'delivery_steered', 'delivery_postponed') THEN
            turn := turnlog._begun_turn(e.task_id, e.turn_id, e.attempt, head);
            RETURN turnlog._admit_move(turnlog._in_turn(e, turn), turn, head.hidden);
        WHEN e.event_type IN ('approval_requested', 'call_approved')
             AND turnlog._readable(e.data) -> 'call_ids' IS NOT NULL THEN
            RETURN turnlog._admit_framework_approval(e, head);
        WHEN e.event_type IN ('approval_requested', 'call_approved', 'call_dispatched', 'call_handed_off') THEN
            RETURN turnlog._admit_call_move(e, head);
        WHEN e.event_type IN ('discarded', 'turn_retried') AND e.trusted THEN
            RETURN turnlog._admit_retry(e);
        WHEN e.event_type = 'timer_fired' AND e.trusted THEN
            RETURN turnlog._admit_timer_fired(e);
        WHEN e.event_type = 'wake_scheduled' AND e.trusted THEN
            e.turn_no := 0; -- its turn_id is that of a turn to come
            RETURN e;
        WHEN e.event_type LIKE 'trace._%' THEN
            -- A trace may name a turn that does not exist yet.
            turn := turnlog._standing_turn(e.task_id, NULL, e.attempt, head);
            e.turn_no := turn.turn_no;
            e.turn_id := coalesce(e.turn_id, turn.turn_id);
            RETURN e;
        WHEN e.event_type IN ('retracted', 'rewound', 'switched', 'annotated', 'compacted', 'snapshot',
                              'task_described', 'configured')
             OR e.event_type IN ('redacted', 'erased', 'deleted', 'spawned') AND e.trusted THEN
            RETURN turnlog._admit_edit(e, head);
        ELSE
            PERFORM turnlog._refuse('invalid_input',
                format('unknown event_type "%s"; your own must start with "trace."', left(e.event_type, 60)));
    END CASE;
    RETURN NULL;
END
$$;
