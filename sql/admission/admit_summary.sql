-- compacted: which positions the summary stands for. seen_seq is the last event that its writer saw.

-- Whether the model has had the last word in a turn, and has finished it.
CREATE FUNCTION turnlog._has_its_answer(task text, turn_no int) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
DECLARE
    tail record := turnlog._last_stored(task, turnlog._whole_turns(turn_no, turn_no));
BEGIN
    RETURN tail.awaits_reply IS NOT TRUE AND NOT EXISTS (
        SELECT FROM turnlog._recorded_repairs r
        WHERE r.task_id = task AND r.step = tail.resume AND r.reason IN ('open call', 'stream'));
END
$$;

-- Whole turns, but not one that has gained something since, or is still to be answered.
CREATE FUNCTION turnlog._summarised_turns(task text, last_turn int, seen_seq int) RETURNS int8multirange
LANGUAGE plpgsql STABLE AS $$
DECLARE
    exposed int[] := ARRAY(
        SELECT DISTINCT turnlog._turn_of(turnlog._touched_position(l.step, l.row_position, l.event_type))
        FROM turnlog.trace_events l WHERE l.task_id = task AND l.seq > seen_seq);
    turn turnlog.turns;
BEGIN
    FOR turn IN SELECT q.* FROM turnlog._queued_turns q
                WHERE q.task_id = task AND q.turn_no <= last_turn AND q.delivery_status <> 'outcome_unknown' LOOP
        CONTINUE WHEN turnlog._is_live(turn.delivery_status) AND turnlog._has_its_answer(task, turn.turn_no);
        exposed := exposed || turn.turn_no;
    END LOOP;
    RETURN turnlog._whole_turns(1, last_turn) - (
        SELECT coalesce(range_agg(turnlog._whole_turns(n, n)), '{}') FROM unnest(exposed) AS n WHERE n <= last_turn);
END
$$;

-- The steps after a running turn's question, but not one that has gained something since, or is unfinished.
CREATE FUNCTION turnlog._summarised_steps(task text, turn_no int, seen_seq int) RETURNS int8multirange
LANGUAGE plpgsql STABLE AS $$
DECLARE
    question bigint := turnlog._position_of(turn_no, (turnlog._turn_at(task, turn_no)).seq);
    until bigint := turnlog._position_of(turn_no, seen_seq + 1);
BEGIN
    RETURN (
        SELECT turnlog._positions(question + 1, until) - coalesce(range_agg(turnlog._step_span(task, step)), '{}')
        FROM (SELECT turnlog._touched_position(l.step, l.row_position, l.event_type)
              FROM turnlog.trace_events l WHERE l.task_id = task AND l.seq > seen_seq
              UNION
              SELECT r.step FROM turnlog._recorded_repairs r
              WHERE r.task_id = task AND r.step > question AND r.step < until
                AND (r.reason IN ('open call', 'stream') OR r.since > seen_seq)
        ) AS exposed (step) WHERE step > question AND step < until);
END
$$;

-- The turns that got a message out of turn, such as a late result, after the last question or reply of this one.
-- A writer who names only this turn has read that much, and nothing shows that it has read more.
CREATE FUNCTION turnlog._turns_with_late_messages(task text, through int) RETURNS int8multirange
LANGUAGE plpgsql STABLE AS $$
DECLARE
    last_said int := (
        SELECT max(seq) FROM (
            SELECT l.seq, l.role FROM turnlog.trace_events l
            WHERE l.task_id = task AND l.step >= turnlog._position_of(through)
              AND l.step < turnlog._position_of(through + 1) ORDER BY l.step OFFSET 0
        ) AS of_turn WHERE role IN ('user', 'assistant'));
BEGIN
    RETURN (SELECT coalesce(range_agg(turnlog._whole_turns(l.turn_no, l.turn_no)), '{}') FROM turnlog.trace_events l
            WHERE l.task_id = task AND l.seq > last_said AND l.role IS NOT NULL AND l.turn_no <= through
              AND l.seq > (SELECT t.seq FROM turnlog.turns t WHERE t.task_id = task AND t.turn_no = l.turn_no + 1));
END
$$;

-- A summary is refused if it may repeat what has been hidden since it was written.
CREATE FUNCTION turnlog._admit_summary(e turnlog.trace_events, head turnlog.task_heads) RETURNS turnlog.trace_events
LANGUAGE plpgsql STABLE AS $$
DECLARE
    data json := turnlog._readable(e.data);
    through_turn text := data ->> 'through_turn';
    seen_seq int := least(turnlog._whole_number(data, 'through_seq'), e.seq);
BEGIN
    IF json_typeof(data -> 'summary') IS DISTINCT FROM 'string' OR turnlog._is_blank(data ->> 'summary')
       OR coalesce(through_turn, data ->> 'through_seq', '~0') = '~0' THEN -- neither, or turn 0
        PERFORM turnlog._refuse('invalid_input',
            'a compaction needs a "summary" text, and the turn_id of a "through_turn" or a "through_seq"');
    END IF;
    e.last_turn := CASE
        WHEN through_turn IS NOT NULL THEN (turnlog._required_turn(e.task_id, through_turn)).turn_no
        ELSE turnlog._last_spoken_turn(turnlog._whole_frame(head, turnlog._default_format(), seen_seq)) END;
    IF e.last_turn = 0 THEN
        PERFORM turnlog._refuse('invalid_input',
            format('task %s had no turn to summarise at seq %s', e.task_id, seen_seq));
    ELSIF turnlog._is_rewound(e.last_turn, head.hidden) OR EXISTS (
        SELECT FROM turnlog.trace_events l
        WHERE l.task_id = e.task_id AND l.seq > seen_seq AND turnlog._takes_away(l.event_type, l.step)
          AND (l.turn_no <= e.last_turn OR l.event_type = 'redacted')
    ) THEN
        PERFORM turnlog._refuse('wrong_state',
            'the summary covers something that has since been hidden: summarise again');
    END IF;
    e.covers := turnlog._summarised_turns(e.task_id, e.last_turn, seen_seq);
    IF through_turn IS NULL -- more is to come of the last turn, so it keeps its question
       AND NOT (turnlog._position_of(e.last_turn) <@ e.covers AND turnlog._has_its_answer(e.task_id, e.last_turn)) THEN
        e.covers := e.covers - turnlog._whole_turns(e.last_turn, e.last_turn)
                  + turnlog._summarised_steps(e.task_id, e.last_turn, seen_seq);
    END IF;
    IF data ->> 'through_seq' IS NULL THEN
        e.covers := e.covers - turnlog._turns_with_late_messages(e.task_id, e.last_turn);
    END IF;
    RETURN e;
END
$$;
