-- compacted: which positions the summary stands for. seen_seq is the last event that its writer saw.

-- Whole turns, but not one that has gained something since, or is still to be answered.
CREATE FUNCTION turnlog.summarised_turns(task text, last_turn int, seen_seq int) RETURNS int8multirange
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        SELECT turnlog.whole_turns(1, last_turn) - coalesce(range_agg(turnlog.whole_turns(turn_no, turn_no)), '{}')
        FROM (SELECT turnlog.turn_of(turnlog.touched_position(l.step, l.row_position, l.event_type))
              FROM turnlog.trace_events l WHERE l.task_id = task AND l.seq > seen_seq
              UNION
              SELECT q.turn_no FROM turnlog.queued_turns q
              WHERE q.task_id = task AND q.turn_no <= last_turn AND q.delivery_status <> 'outcome_unknown'
        ) AS exposed (turn_no) WHERE turn_no <= last_turn);
END
$$;

-- The steps after a running turn's question, but not one that has gained something since, or is unfinished.
CREATE FUNCTION turnlog.summarised_steps(task text, turn_no int, seen_seq int) RETURNS int8multirange
LANGUAGE plpgsql STABLE AS $$
DECLARE
    question bigint := turnlog.position_of(turn_no, (turnlog.turn_at(task, turn_no)).seq);
    until bigint := turnlog.position_of(turn_no, seen_seq + 1);
BEGIN
    RETURN (
        SELECT turnlog.positions(question + 1, until) - coalesce(range_agg(turnlog.step_span(task, step)), '{}')
        FROM (SELECT turnlog.touched_position(l.step, l.row_position, l.event_type)
              FROM turnlog.trace_events l WHERE l.task_id = task AND l.seq > seen_seq
              UNION
              SELECT r.step FROM turnlog.recorded_repairs r
              WHERE r.task_id = task AND r.step > question AND r.step < until
                AND (r.reason IN ('open call', 'stream') OR r.since > seen_seq)
        ) AS exposed (step) WHERE step > question AND step < until);
END
$$;

-- Whether more is to come of a turn: it has gone on, a worker has it or will, or the model has the next word.
CREATE FUNCTION turnlog.is_running(task text, last_turn int, seen_seq int) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
DECLARE
    tail record := turnlog.last_stored(task, turnlog.whole_turns(last_turn, last_turn));
BEGIN
    RETURN tail.awaits_reply IS TRUE
        OR NOT turnlog.position_of(last_turn) <@ turnlog.summarised_turns(task, last_turn, seen_seq)
        OR EXISTS (SELECT FROM turnlog.recorded_repairs r
                   WHERE r.task_id = task AND r.step = tail.resume AND r.reason IN ('open call', 'stream'));
END
$$;

-- A summary is refused if it may repeat what has been hidden since it was written.
CREATE FUNCTION turnlog.admit_summary(e turnlog.trace_events, head turnlog.task_heads) RETURNS turnlog.trace_events
LANGUAGE plpgsql STABLE AS $$
DECLARE
    data json := turnlog.readable(e.data);
    through_turn text := data ->> 'through_turn';
    seen_seq int := least(turnlog.whole_number(data, 'through_seq'), e.seq); -- if none is given, it saw all
BEGIN
    IF json_typeof(data -> 'summary') IS DISTINCT FROM 'string' OR turnlog.is_blank(data ->> 'summary')
       OR coalesce(through_turn, data ->> 'through_seq', '~0') = '~0' THEN -- neither, or turn 0
        PERFORM turnlog.refuse('invalid_input',
            'a compaction needs a "summary" text, and the turn_id of a "through_turn" or a "through_seq"');
    END IF;
    e.last_turn := CASE
        WHEN through_turn IS NOT NULL THEN (turnlog.required_turn(e.task_id, through_turn)).turn_no
        ELSE turnlog.last_spoken_turn(turnlog.whole_frame(head, turnlog.default_format(), seen_seq)) END;
    IF e.last_turn = 0 THEN
        PERFORM turnlog.refuse('invalid_input',
            format('task %s had no turn to summarise at seq %s', e.task_id, seen_seq));
    ELSIF turnlog.is_rewound(e.last_turn, head.hidden) OR EXISTS (
        SELECT FROM turnlog.trace_events l
        WHERE l.task_id = e.task_id AND l.seq > seen_seq AND turnlog.takes_away(l.event_type, l.step)
          AND (l.turn_no <= e.last_turn OR l.event_type = 'redacted')
    ) THEN
        PERFORM turnlog.refuse('wrong_state',
            'the summary covers something that has since been hidden: summarise again');
    END IF;
    e.covers := CASE WHEN through_turn IS NULL AND turnlog.is_running(e.task_id, e.last_turn, seen_seq)
                     THEN turnlog.summarised_turns(e.task_id, e.last_turn - 1, seen_seq)
                        + turnlog.summarised_steps(e.task_id, e.last_turn, seen_seq)
                     ELSE turnlog.summarised_turns(e.task_id, e.last_turn, seen_seq) END;
    RETURN e;
END
$$;
