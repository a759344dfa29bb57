-- How events make the transcript, as pure functions. The trigger, rebuild and verify all fold these over the log.

-- The rows that an event bears on: its own or its stream's, its turn's opener, and a failure's notice.
-- A rewind bears on every row of the turns that it covers.
CREATE FUNCTION turnlog.touched_rows(turn_no int, seq int, row_position bigint, delivery text, ending text)
RETURNS bigint[]
LANGUAGE sql IMMUTABLE
RETURN array_remove(ARRAY[
    row_position,
    CASE WHEN coalesce(delivery, ending) IS NOT NULL AND row_position IS DISTINCT FROM turnlog.position_of(turn_no)
         THEN turnlog.position_of(turn_no) END,
    CASE WHEN ending = 'failed' THEN turnlog.position_of(turn_no, seq) END], NULL);

CREATE FUNCTION turnlog.message_row(e turnlog.trace_events, said turnlog.reading) RETURNS turnlog.transcript
LANGUAGE sql IMMUTABLE
RETURN ROW(
    (e).task_id, (e).row_position, (e).seq, (e).turn_no, (e).turn_id, (e).tenant,
    CASE WHEN (e).role = 'user' THEN 'opener' ELSE 'message' END,
    CASE WHEN (e).role = 'assistant' THEN 'assistant' ELSE 'user' END,
    'complete', (e).created_at, (e).seq, (e).message_type,
    turnlog.sanitised((said).text), (said).attachments, (said).interactions,
    (e).delivery, (e).due_at, NULL, NULL, NULL, NULL, NULL, NULL, (e).block_hash
)::turnlog.transcript;

-- A row that no message makes: a stream, a failure's notice, or the anchor that holds turn 0's ending.
CREATE FUNCTION turnlog.bare_row(e turnlog.trace_events, at_position bigint) RETURNS turnlog.transcript
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    line turnlog.transcript;
BEGIN
    SELECT e.task_id, at_position, e.seq, e.turn_no, e.turn_id, e.tenant,
           'message', 'assistant', 'streaming', e.created_at
    INTO line.task_id, line.position, line.seq, line.turn_no, line.turn_id, line.tenant,
         line.kind, line.role, line.status, line.created_at;
    IF at_position = 0 THEN
        SELECT 'opener', 'system', 'anchor' INTO line.kind, line.role, line.status;
    ELSIF e.ending = 'failed' THEN
        SELECT 'notice', 'notice', 'Task execution failed.' INTO line.kind, line.status, line.content;
    END IF;
    RETURN line;
END
$$;

-- A turn's opener after an event that moves its delivery or ends it.
CREATE FUNCTION turnlog.moved_turn(turn turnlog.transcript, e turnlog.trace_events) RETURNS turnlog.transcript
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    IF e.event_type = 'delivery_claimed' THEN
        turn.attempt := e.seq;
        turn.worker := turnlog.sanitised(turnlog.readable(e.data) ->> 'worker');
        turn.claims := coalesce(turn.claims, 0) + 1;
        turn.lapses := coalesce(turn.lapses, 0);
    ELSIF e.event_type = 'delivery_expired' THEN
        turn.lapses := turn.lapses + 1;
    END IF;
    IF e.delivery = 'pending' OR e.event_type = 'delivery_expired' AND e.ending IS NOT NULL THEN
        turn.attempt := NULL;
        turn.worker := NULL;
    END IF;
    turn.moved_seq := CASE WHEN e.event_type = 'delivery_renewed' THEN turn.moved_seq ELSE e.seq END;
    turn.delivery_status := e.delivery;
    turn.due_at := e.due_at;
    turn.ending := e.ending;
    RETURN turn;
END
$$;

CREATE FUNCTION turnlog.rewound_row(line turnlog.transcript, seq int) RETURNS turnlog.transcript
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    line.status := 'rewound';
    IF line.kind = 'opener' THEN
        line.moved_seq := seq;
        line.ending := coalesce(line.ending, 'cancelled');
        line.delivery_status := CASE WHEN line.delivery_status IS NOT NULL THEN line.ending END;
        line.due_at := NULL;
    END IF;
    RETURN line;
END
$$;

-- One row after one event. line is NULL if the row does not exist yet.
CREATE FUNCTION turnlog.next_row(
    line turnlog.transcript, at_position bigint, e turnlog.trace_events, said turnlog.reading
) RETURNS turnlog.transcript
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    stream turnlog.transcript := line;
BEGIN
    IF e.event_type = 'message' THEN
        line := turnlog.message_row(e, said);
        IF stream.position IS NOT NULL THEN
            line.seq := stream.seq;
            line.created_at := stream.created_at;
            line.message_type := stream.message_type;
        END IF;
    ELSIF line.position IS NULL THEN
        line := turnlog.bare_row(e, at_position);
    END IF;
    IF e.event_type = 'rewound' THEN
        line := turnlog.rewound_row(line, e.seq);
    ELSIF at_position = e.row_position THEN
        line.status := e.row_status;
        line.message_type := coalesce(e.message_type, line.message_type);
    END IF;
    IF line.kind = 'opener' AND e.event_type <> 'message' AND coalesce(e.delivery, e.ending) IS NOT NULL THEN
        line := turnlog.moved_turn(line, e);
    END IF;
    IF NOT turnlog.is_visible(line.status) THEN
        line.content := NULL;
        line.attachments := NULL;
        line.interactions := NULL;
    END IF;
    RETURN line;
END
$$;
