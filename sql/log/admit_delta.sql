-- The delta that a new one continues, if any. Each attempt starts afresh. After a message, so do reasoning and
-- a stream that has only been blank.
CREATE FUNCTION turnlog.previous_delta(turn turnlog.transcript, stream turnlog.transcript, of_text boolean)
RETURNS turnlog.trace_events
LANGUAGE plpgsql STABLE AS $$
DECLARE
    since int;
    delta turnlog.trace_events;
BEGIN
    IF NOT of_text OR stream.status = 'blank' THEN
        SELECT m.seq INTO since FROM turnlog.trace_events m
        WHERE m.task_id = turn.task_id AND m.turn_no = turn.turn_no AND m.shape <> '' ORDER BY m.seq DESC LIMIT 1;
    END IF;
    since := greatest(since, stream.seq, turn.attempt, 0);
    SELECT d.* INTO delta FROM turnlog.trace_events d
    WHERE d.task_id = turn.task_id AND d.turn_no = turn.turn_no AND d.seq >= since AND d.event_type = 'delta'
      AND d.text_range IS NOT NULL AND (d.row_position IS NOT NULL) = of_text
    ORDER BY d.seq DESC LIMIT 1;
    RETURN delta;
END
$$;

-- Stamps the stream that a delta belongs to, its range there, and any change to the stream's row.
CREATE FUNCTION turnlog.place_delta(
    e turnlog.trace_events, turn turnlog.transcript, of_text boolean, start int, words text
) RETURNS turnlog.trace_events
LANGUAGE plpgsql STABLE AS $$
DECLARE
    stream turnlog.transcript;
    previous turnlog.trace_events;
    streamed int;
    status text;
BEGIN
    IF of_text THEN
        stream := turnlog.last_stream(e.task_id, e.turn_no);
    END IF;
    -- What follows a retracted stream stays hidden with it, unless it starts over.
    IF NOT of_text OR stream.status IN ('streaming', 'blank')
       OR stream.status = 'retracted' AND start IS DISTINCT FROM 0 THEN
        previous := turnlog.previous_delta(turn, stream, of_text);
    END IF;
    streamed := coalesce(previous.text_range[2], 0);
    IF start > streamed THEN
        PERFORM turnlog.refuse('wrong_state',
            format('a delta at offset %s leaves a gap: %s characters have been streamed', start, streamed));
    ELSIF previous.seq IS NULL AND words = '' THEN
        RETURN e;
    END IF;
    e.target_seq := coalesce(previous.target_seq, e.seq);
    e.text_range := ARRAY[coalesce(start, streamed), coalesce(start, streamed) + length(words)];
    IF of_text THEN
        e.row_position := turnlog.position_of(e.turn_no, e.target_seq);
        -- The row is shown once it has more than whitespace.
        status := CASE
            WHEN previous.seq IS NOT NULL AND stream.status <> 'blank' AND e.text_range[1] > 0 THEN stream.status
            WHEN turnlog.is_blank(words) THEN 'blank' ELSE 'streaming' END;
        IF previous.seq IS NULL OR status <> stream.status OR e.message_type <> coalesce(stream.message_type, '') THEN
            e.row_status := status;
            e.shape := '';
        END IF;
    END IF;
    RETURN e;
END
$$;

CREATE FUNCTION turnlog.admit_delta(e turnlog.trace_events, turn turnlog.transcript) RETURNS turnlog.trace_events
LANGUAGE plpgsql AS $$
DECLARE
    data json := turnlog.readable(e.data);
    kind text := coalesce(data ->> 'kind', 'text');
BEGIN
    IF json_typeof(data -> 'text') IS DISTINCT FROM 'string' OR kind NOT IN ('text', 'reasoning') THEN
        PERFORM turnlog.refuse('invalid_input', 'a delta needs a "text" string, and its "kind" is text or reasoning');
    END IF;
    PERFORM turnlog.require_writer(turn, e.attempt);
    IF e.meta IS NOT NULL AND kind = 'text' THEN
        e := turnlog.stamp_message_type(e);
    END IF;
    RETURN turnlog.place_delta(e, turn, kind = 'text', turnlog.whole_number(data, 'offset'), data ->> 'text');
END
$$;
