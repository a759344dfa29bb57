-- The transcript row that an event made or wrote to, if any.
CREATE FUNCTION turnlog.line_of(e turnlog.trace_events) RETURNS turnlog.lines
LANGUAGE sql STABLE
RETURN turnlog.line_at((e).task_id, CASE
    WHEN (e).ending = 'failed' THEN (e).step
    WHEN (e).event_type = 'delta' THEN (e).row_position
    WHEN (e).role IS NOT NULL THEN turnlog.own_position((e).role, (e).turn_no, (e).seq, (e).row_position) END);

-- retracted and redacted: the event moves to the turn and step of what it hides. Any event of a row names that row.
CREATE FUNCTION turnlog.admit_hiding(e turnlog.trace_events) RETURNS turnlog.trace_events
LANGUAGE plpgsql STABLE AS $$
DECLARE
    target turnlog.trace_events := turnlog.event_at(e.task_id, turnlog.whole_number(turnlog.readable(e.data), 'seq'));
    line turnlog.lines := turnlog.line_of(target);
    turn turnlog.turns := turnlog.turn_at(e.task_id, target.turn_no);
BEGIN
    IF target.seq IS NULL OR e.event_type = 'retracted' AND target.role IS NULL AND line.position IS NULL THEN
        PERFORM turnlog.refuse('not_found', format('"seq" names no message of task %s', e.task_id));
    END IF;
    e := turnlog.in_turn(e, turn);
    e.target_seq := coalesce(line.message_seq, line.seq, target.seq);
    e.step := CASE WHEN target.role IS NOT NULL OR line.position IS NOT NULL
                   THEN (turnlog.event_at(e.task_id, e.target_seq)).step END;
    e.row_position := line.position;
    e.row_status := CASE WHEN line.status = 'discarded' THEN 'discarded' WHEN line.status IS NOT NULL THEN 'retracted' END;
    IF line.status IN ('streaming', 'interrupted') THEN
        e.text_range := ARRAY[0, length(turnlog.beginning(e.task_id, line.seq, e.seq))];
    END IF;
    -- No worker is handed a question that is gone.
    IF line.delivery_status IN ('pending', 'waiting', 'outcome_unknown') THEN
        e.ending := 'cancelled';
        e.delivery := 'cancelled';
    END IF;
    RETURN e;
END
$$;

-- Marks the stream that is running in the turns that an event hides: those shown from its own on.
CREATE FUNCTION turnlog.interrupt_hidden(e turnlog.trace_events, head turnlog.task_heads) RETURNS turnlog.trace_events
LANGUAGE plpgsql STABLE AS $$
DECLARE
    running int := CASE WHEN head.live_turn >= e.turn_no THEN head.live_turn
                        ELSE turnlog.last_standing((turnlog.turn_at(e.task_id, NULL)).turn_no, head.hidden) END;
BEGIN
    RETURN CASE WHEN running >= e.turn_no THEN turnlog.settle_stream(e, running, 'streaming', 'interrupted') ELSE e END;
END
$$;

-- Returns NULL for a retry, which must not hide the turns that have replaced these.
CREATE FUNCTION turnlog.admit_rewind(e turnlog.trace_events, head turnlog.task_heads) RETURNS turnlog.trace_events
LANGUAGE plpgsql STABLE AS $$
DECLARE
    turn turnlog.turns := turnlog.required_turn(e.task_id, coalesce(turnlog.readable(e.data) ->> 'turn_id', e.turn_id));
    latest int := (turnlog.turn_at(e.task_id, NULL)).turn_no;
BEGIN
    IF turn.turn_no = 0 THEN
        PERFORM turnlog.refuse('invalid_input', 'turn 0 cannot be rewound: retract its messages');
    ELSIF turnlog.is_rewound(turn.turn_no, head.hidden) THEN
        RETURN NULL;
    END IF;
    e.covers := turnlog.whole_turns(turn.turn_no, latest) - head.hidden;
    RETURN turnlog.interrupt_hidden(turnlog.in_turn(e, turn), head);
END
$$;

-- Returns NULL for a retry: the name is the snapshot's key.
CREATE FUNCTION turnlog.admit_snapshot(e turnlog.trace_events) RETURNS turnlog.trace_events
LANGUAGE plpgsql STABLE AS $$
DECLARE
    data json := turnlog.readable(e.data);
    first turnlog.trace_events;
BEGIN
    PERFORM turnlog.check_id('a snapshot''s name', data ->> 'name');
    IF NOT turnlog.is_json_object(data ->> 'context') THEN
        PERFORM turnlog.refuse('invalid_input', 'a snapshot needs a "context"');
    ELSIF turnlog.nests_too_deep(data ->> 'context', 210) THEN -- a message's 200, within a request
        PERFORM turnlog.refuse('too_large', 'a snapshot''s context nests too deeply');
    END IF;
    e.name := data ->> 'name';
    first := turnlog.snapshot_named(e.task_id, e.name);
    IF first.seq IS NULL THEN
        RETURN e;
    ELSIF first.scrubbed OR NOT turnlog.holds(first, e.event_type, NULL, e.data, e.meta) THEN
        PERFORM turnlog.refuse('key_conflict',
            format('task %s already has, or had, another snapshot named %s', e.task_id, e.name));
    END IF;
    RETURN NULL;
END
$$;
