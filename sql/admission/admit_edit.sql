-- The transcript row that an event made or wrote to, if any.
CREATE FUNCTION turnlog._line_of(e turnlog.trace_events) RETURNS turnlog._lines
LANGUAGE sql STABLE
RETURN turnlog._line_at((e).task_id, CASE
    WHEN (e).ending = 'failed' THEN (e).step
    WHEN (e).event_type = 'delta' THEN (e).row_position
    WHEN (e).role IS NOT NULL THEN turnlog._own_position((e).role, (e).turn_no, (e).seq, (e).row_position) END);

-- retracted and redacted: the event moves to the turn and step of what it hides. Any event of a row names that row.
CREATE FUNCTION turnlog._admit_hiding(e turnlog.trace_events) RETURNS turnlog.trace_events
LANGUAGE plpgsql STABLE AS $$
DECLARE
    target turnlog.trace_events := turnlog._event_at(e.task_id,
        turnlog._whole_number(turnlog._readable(e.data), 'seq'));
    line turnlog._lines := turnlog._line_of(target);
    turn turnlog.turns := turnlog._turn_at(e.task_id, target.turn_no);
BEGIN
    IF target.seq IS NULL OR e.event_type = 'retracted' AND target.role IS NULL AND line.position IS NULL THEN
        PERFORM turnlog._refuse('not_found', format('"seq" names no message of task %s', e.task_id));
    END IF;
    e := turnlog._in_turn(e, turn);
    e.target_seq := coalesce(line.message_seq, line.seq, target.seq);
    e.step := CASE WHEN target.role IS NOT NULL OR line.position IS NOT NULL
                   THEN (turnlog._event_at(e.task_id, e.target_seq)).step END;
    e.row_position := line.position;
    e.row_status := CASE WHEN line.status = 'discarded' THEN 'discarded'
                         WHEN line.status IS NOT NULL THEN 'retracted' END;
    IF line.status IN ('streaming', 'interrupted') THEN
        e.text_range := ARRAY[0, length(turnlog._streamed_prefix(e.task_id, line.seq, e.seq))];
    END IF;
    -- No worker is handed a question that is gone, and no turn waits for calls that are.
    IF line.delivery_status IN ('pending', 'waiting', 'outcome_unknown')
       OR turnlog._waits_only_for_reply(turn, e.target_seq) THEN
        e.ending := 'cancelled';
        e.delivery := 'cancelled';
    END IF;
    RETURN e;
END
$$;

-- Marks the stream that is running in the turns that an event hides: those shown from its own on.
CREATE FUNCTION turnlog._interrupt_hidden(e turnlog.trace_events, head turnlog.task_heads) RETURNS turnlog.trace_events
LANGUAGE plpgsql STABLE AS $$
DECLARE
    running int := CASE WHEN head.live_turn >= e.turn_no THEN head.live_turn
                        ELSE (turnlog._last_shown_turn(head)).turn_no END;
BEGIN
    RETURN CASE WHEN running >= e.turn_no THEN turnlog._settle_stream(e, running, 'streaming', 'interrupted')
        ELSE e END;
END
$$;

-- Returns NULL for a retry, which must not hide the turns that have replaced these.
CREATE FUNCTION turnlog._admit_rewind(e turnlog.trace_events, head turnlog.task_heads) RETURNS turnlog.trace_events
LANGUAGE plpgsql STABLE AS $$
DECLARE
    turn turnlog.turns := turnlog._required_turn(e.task_id,
        coalesce(turnlog._readable(e.data) ->> 'turn_id', e.turn_id));
    latest int := (turnlog._turn_at(e.task_id, NULL)).turn_no;
BEGIN
    IF turn.turn_no = 0 THEN
        PERFORM turnlog._refuse('invalid_input', 'turn 0 cannot be rewound: retract its messages');
    ELSIF turnlog._is_rewound(turn.turn_no, head.hidden) THEN
        RETURN NULL;
    END IF;
    e.covers := turnlog._whole_turns(turn.turn_no, latest) - head.hidden;
    RETURN turnlog._interrupt_hidden(turnlog._in_turn(e, turn), head);
END
$$;

-- An attempt is not needed for an edit, but one that is given must be current.
CREATE FUNCTION turnlog._check_attempt(e turnlog.trace_events, live_turn int) RETURNS void
LANGUAGE plpgsql STABLE AS $$
DECLARE
    turn turnlog.turns := turnlog._meant_turn(e.task_id, NULL, e.attempt, live_turn);
BEGIN
    IF e.attempt <> coalesce(turn.attempt, 0) THEN
        PERFORM turnlog._refuse_attempt(turn, e.attempt);
    END IF;
END
$$;

-- What changes the conversation or speaks of it, rather than adding to a turn.
CREATE FUNCTION turnlog._admit_edit(e turnlog.trace_events, head turnlog.task_heads) RETURNS turnlog.trace_events
LANGUAGE plpgsql AS $$
BEGIN
    IF e.attempt IS NOT NULL THEN
        PERFORM turnlog._check_attempt(e, head.live_turn);
    END IF;
    IF e.event_type IN ('retracted', 'redacted') THEN
        RETURN turnlog._admit_hiding(e);
    ELSIF e.event_type = 'rewound' THEN
        RETURN turnlog._admit_rewind(e, head);
    ELSIF e.event_type = 'switched' THEN
        RETURN turnlog._admit_switch(e, head);
    ELSIF e.event_type = 'annotated' THEN
        RETURN turnlog._admit_annotation(e, head.hidden);
    END IF;
    e := turnlog._in_turn(e, turnlog._standing_turn(e.task_id, e.turn_id, e.attempt, head));
    IF e.event_type = 'compacted' THEN
        RETURN turnlog._admit_summary(e, head);
    ELSIF e.event_type = 'snapshot' THEN
        RETURN turnlog._admit_snapshot(e);
    ELSIF e.event_type = 'configured' THEN
        RETURN turnlog._admit_configuration(e, head.configured_seq);
    ELSIF e.event_type = 'task_described' THEN
        PERFORM turnlog._check_id('owner', coalesce(turnlog._readable(e.data) ->> 'owner', 'nobody')),
                turnlog._check_payload('details', turnlog._merged_details(head.details, e.data), false);
    END IF;
    RETURN e;
END
$$;
