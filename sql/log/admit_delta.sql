-- The delta that a new one continues, if any. Each attempt starts afresh, and so does reasoning after each message.
CREATE FUNCTION turnlog.previous_delta(turn turnlog.transcript, stream turnlog.transcript, of_text boolean) RETURNS turnlog.trace_events
LANGUAGE plpgsql STABLE AS $$
DECLARE
    since int := stream.seq;
    delta turnlog.trace_events;
BEGIN
    IF NOT of_text THEN
        SELECT m.seq INTO since FROM turnlog.trace_events m
        WHERE m.task_id = turn.task_id AND m.turn_no = turn.turn_no AND m.shape <> '' ORDER BY m.seq DESC LIMIT 1;
    END IF;
    since := greatest(since, turn.attempt, 0);
    SELECT d.* INTO delta FROM turnlog.trace_events d
    WHERE d.task_id = turn.task_id AND d.turn_no = turn.turn_no AND d.seq >= since AND d.event_type = 'delta'
      AND d.text_range IS NOT NULL AND (d.row_position IS NOT NULL) = of_text
    ORDER BY d.seq DESC LIMIT 1;
    RETURN delta;
END
$$;

CREATE FUNCTION turnlog.place_delta(e turnlog.trace_events, turn turnlog.transcript, of_text boolean, start int, size int)
RETURNS turnlog.trace_events
LANGUAGE plpgsql STABLE AS $$
DECLARE
    stream turnlog.transcript;
    previous turnlog.trace_events;
    streamed int;
BEGIN
    IF of_text THEN
        stream := turnlog.last_stream(e.task_id, e.turn_no);
    END IF;
    -- What follows a retracted stream stays hidden with it, unless it starts over.
    IF NOT of_text OR stream.status = 'streaming' OR stream.status = 'retracted' AND start IS DISTINCT FROM 0 THEN
        previous := turnlog.previous_delta(turn, stream, of_text);
    END IF;
    streamed := coalesce(previous.text_range[2], 0);
    IF start > streamed THEN
        PERFORM turnlog.refuse('wrong_state', format('a delta at offset %s leaves a gap: %s characters have been streamed', start, streamed));
    ELSIF previous.seq IS NULL AND size = 0 THEN
        RETURN e;
    END IF;
    e.target_seq := coalesce(previous.target_seq, e.seq);
    e.text_range := ARRAY[coalesce(start, streamed), coalesce(start, streamed) + size];
    IF of_text THEN
        e.row_position := turnlog.position_of(e.turn_no, e.target_seq);
        IF previous.seq IS NULL OR stream.status = 'streaming' AND e.message_type <> coalesce(stream.message_type, '') THEN
            e.row_status := 'streaming';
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
    RETURN turnlog.place_delta(e, turn, kind = 'text', turnlog.whole_number(data, 'offset'), length(data ->> 'text'));
END
$$;
