-- retracted and redacted: the event moves to the turn of what it hides. Any event of a streamed row names that row.
CREATE FUNCTION turnlog.admit_hiding(e turnlog.trace_events) RETURNS turnlog.trace_events
LANGUAGE plpgsql STABLE AS $$
DECLARE
    target turnlog.trace_events := turnlog.event_at(e.task_id, turnlog.whole_number(turnlog.readable(e.data), 'seq'));
    line turnlog.transcript := turnlog.row_at(e.task_id, CASE
        WHEN target.ending = 'failed' THEN turnlog.position_of(target.turn_no, target.seq)
        WHEN target.event_type IN ('message', 'delta') THEN target.row_position END);
    is_message boolean := target.event_type = 'message' OR line.position IS NOT NULL;
    begun text;
BEGIN
    IF target.seq IS NULL OR e.event_type = 'retracted' AND NOT is_message THEN
        PERFORM turnlog.refuse('not_found', format('"seq" names no message of task %s', e.task_id));
    END IF;
    e.turn_no := CASE WHEN target.event_type = 'compacted' THEN target.last_turn ELSE target.turn_no END;
    e.turn_id := (turnlog.turn_at(e.task_id, e.turn_no)).turn_id;
    e.target_seq := coalesce(line.message_seq, line.seq, target.seq);
    e.shape := CASE WHEN is_message OR target.event_type = 'compacted' THEN '!' END;
    e.row_position := line.position;
    e.row_status := CASE
        WHEN line.status IN ('rewound', 'discarded') THEN line.status
        WHEN line.status IS NOT NULL THEN 'retracted' END;
    IF line.status = 'streaming' THEN
        -- To know the finished reply by its beginning. The last character may be half a surrogate pair.
        SELECT rtrim(ltrim(s.text, turnlog.whitespace()), turnlog.whitespace() || U&'\FFFD') INTO begun
        FROM turnlog.streams s WHERE s.task_id = e.task_id AND s.seq = line.seq;
        e.text_hash := hashtextextended(nullif(begun, ''), 0);
        e.text_range := ARRAY[0, length(begun)];
    END IF;
    -- No worker is handed a question that is gone.
    IF line.delivery_status IN ('pending', 'waiting', 'outcome_unknown') THEN
        e.ending := 'cancelled';
        e.delivery := 'cancelled';
    END IF;
    RETURN e;
END
$$;

-- Returns NULL for a retry, which must not hide the turns that have replaced these.
CREATE FUNCTION turnlog.admit_rewind(e turnlog.trace_events) RETURNS turnlog.trace_events
LANGUAGE plpgsql STABLE AS $$
DECLARE
    turn turnlog.transcript :=
        turnlog.required_turn(e.task_id, coalesce(turnlog.readable(e.data) ->> 'turn_id', e.turn_id));
BEGIN
    IF turn.turn_no = 0 THEN
        PERFORM turnlog.refuse('invalid_input', 'turn 0 cannot be rewound: retract its messages');
    ELSIF turn.status = 'rewound' THEN
        RETURN NULL;
    END IF;
    e.turn_no := turn.turn_no;
    e.turn_id := turn.turn_id;
    e.last_turn := turnlog.last_turn_no(e.task_id);
    RETURN e;
END
$$;

-- A covered turn stays in the context too if it has gained something since through_seq, or is still to be answered.
CREATE FUNCTION turnlog.admit_summary(e turnlog.trace_events) RETURNS turnlog.trace_events
LANGUAGE plpgsql STABLE AS $$
DECLARE
    data json := turnlog.readable(e.data);
    through turnlog.transcript;
    seen int := coalesce(turnlog.whole_number(data, 'through_seq'), e.seq);
BEGIN
    IF json_typeof(data -> 'summary') IS DISTINCT FROM 'string' OR turnlog.is_blank(data ->> 'summary')
       OR coalesce(data ->> 'through_turn', '~0') = '~0' THEN
        PERFORM turnlog.refuse('invalid_input',
            'a compaction needs a "summary" text and the turn_id of a "through_turn"');
    END IF;
    through := turnlog.required_turn(e.task_id, data ->> 'through_turn');
    IF through.status = 'rewound' OR EXISTS (
        SELECT FROM turnlog.trace_events l
        WHERE l.task_id = e.task_id AND l.seq > seen AND turnlog.voids(l.event_type, l.shape)
          AND l.turn_no <= through.turn_no
    ) THEN
        PERFORM turnlog.refuse('wrong_state',
            'the summary covers something that has since been hidden: summarise again');
    END IF;
    e.last_turn := through.turn_no;
    e.exposed := ARRAY(
        SELECT l.turn_no FROM turnlog.trace_events l
        WHERE l.task_id = e.task_id AND l.seq > seen AND turnlog.alters_turn(l.shape, l.row_position)
          AND l.turn_no BETWEEN 1 AND through.turn_no
        UNION
        SELECT q.turn_no FROM turnlog.every_queued_turn q
        WHERE q.task_id = e.task_id AND q.turn_no <= through.turn_no AND q.delivery_status <> 'outcome_unknown'
        ORDER BY 1);
    RETURN e;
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
    END IF;
    e.name := data ->> 'name';
    first := turnlog.snapshot_named(e.task_id, e.name);
    IF first.seq IS NULL THEN
        RETURN e;
    ELSIF turnlog.digest(first) <> turnlog.digest(e) THEN
        PERFORM turnlog.refuse('key_conflict',
            format('task %s already has another snapshot named %s', e.task_id, e.name));
    END IF;
    RETURN NULL;
END
$$;
