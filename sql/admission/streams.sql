-- A stream is a transcript row that deltas make. It is a step of its own until a message completes it.

-- Gives a turn's stream a new status, if it has the one expected.
CREATE FUNCTION turnlog._settle_stream(e turnlog.trace_events, in_turn int, was text, becomes text)
RETURNS turnlog.trace_events
LANGUAGE plpgsql STABLE AS $$
DECLARE
    stream turnlog._lines := turnlog._last_stream(e.task_id, in_turn);
BEGIN
    IF stream.status = was THEN
        e.row_position := stream.position;
        e.row_status := becomes;
    END IF;
    RETURN e;
END
$$;

-- Whether a reply goes on from a stream that was hidden. A redacted one has left only its length to go by.
CREATE FUNCTION turnlog._resumes_hidden(task text, stream_seq int, words text) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
DECLARE
    hider turnlog.trace_events := turnlog._event_at(task, (
        SELECT min(r.since) FROM turnlog.repairs r
        WHERE r.task_id = task AND r.step = (turnlog._event_at(task, stream_seq)).step AND turnlog._hides(r.reason)));
    begun int := nullif(hider.text_range[2], 0);
BEGIN
    words := ltrim(words, turnlog._whitespace());
    IF (turnlog._event_at(task, stream_seq)).scrubbed AND length(words) >= begun THEN
        PERFORM turnlog._refuse('wrong_state',
            'this reply was redacted while it was streaming: end the turn, or stream another from offset 0');
    END IF;
    RETURN (left(words, begun) = turnlog._streamed_prefix(task, stream_seq, hider.seq)) IS TRUE;
END
$$;

-- What a stream had said by an event, as a finished reply would begin. Its last character may be half a pair.
CREATE FUNCTION turnlog._streamed_prefix(task text, stream_seq int, up_to int) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN rtrim(ltrim(turnlog._stream_text(task, stream_seq, up_to), turnlog._whitespace()),
                 turnlog._whitespace() || U&'\FFFD');
END
$$;

-- A reply's text takes over the turn's stream: its row, its type, and its step if the user has spoken meanwhile.
-- After a guardrail has retracted the stream, the reply that it began stays hidden, and any other text is a new row.
CREATE FUNCTION turnlog._complete_stream(e turnlog.trace_events, stream turnlog._lines, words text)
RETURNS turnlog.trace_events
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF stream.status IN ('streaming', 'interrupted') THEN
        e.row_status := 'complete';
        PERFORM FROM turnlog.transcript t
        WHERE t.task_id = e.task_id AND t.position > stream.position
          AND t.position < turnlog._position_of(e.turn_no + 1)
        LIMIT 1;
        e.step := CASE WHEN FOUND THEN stream.position ELSE e.step END;
    ELSIF stream.status = 'retracted' AND turnlog._resumes_hidden(e.task_id, stream.seq, words) THEN
        e.row_status := 'retracted';
    ELSE
        RETURN e;
    END IF;
    e.row_position := stream.position;
    e.message_type := coalesce(e.message_type, stream.message_type);
    RETURN e;
END
$$;

-- What placing a delta needs to know of the one before it.
CREATE TYPE turnlog.earlier_delta AS (seq int, target_seq int, text_range int[], scrubbed boolean);

-- The delta that a new one continues, if any. Each attempt starts afresh. After a message, so do reasoning and
-- a stream that has only been blank.
CREATE FUNCTION turnlog._previous_delta(turn turnlog.turns, stream turnlog._lines, of_text boolean)
RETURNS turnlog.earlier_delta
LANGUAGE plpgsql STABLE AS $$
DECLARE
    since int := greatest(turn.attempt, turn.seq);
    delta turnlog.earlier_delta;
BEGIN
    IF NOT of_text OR stream.status = 'blank' THEN
        since := greatest(since, (turnlog._last_message(turn.task_id, turn.turn_no)).seq);
    END IF;
    IF of_text THEN
        SELECT d.seq, d.target_seq, d.text_range, d.scrubbed INTO delta FROM turnlog.trace_events d
        WHERE d.task_id = turn.task_id AND d.target_seq BETWEEN stream.seq AND stream.seq AND d.event_type = 'delta'
        ORDER BY d.target_seq DESC, d.seq DESC LIMIT 1;
    ELSE
        SELECT d.seq, d.target_seq, d.text_range, d.scrubbed INTO delta FROM turnlog.trace_events d
        WHERE d.task_id = turn.task_id AND d.seq > since AND d.turn_no = turn.turn_no AND d.event_type = 'delta'
          AND d.text_range IS NOT NULL AND d.row_position IS NULL
        ORDER BY d.seq DESC LIMIT 1;
    END IF;
    RETURN CASE WHEN delta.seq > since THEN delta END;
END
$$;

-- Stamps the stream that a delta belongs to, its range there, and any change to the stream's row.
CREATE FUNCTION turnlog._place_delta(e turnlog.trace_events, turn turnlog.turns, of_text boolean, start int, words text)
RETURNS turnlog.trace_events
LANGUAGE plpgsql STABLE AS $$
DECLARE
    stream turnlog._lines := CASE WHEN of_text THEN turnlog._last_stream(e.task_id, e.turn_no) END;
    previous turnlog.earlier_delta;
    streamed int;
    status text;
BEGIN
    -- What follows a retracted stream stays hidden with it, unless it starts over.
    IF NOT of_text OR stream.status IN ('streaming', 'interrupted', 'blank')
       OR stream.status = 'retracted' AND start IS DISTINCT FROM 0 THEN
        previous := turnlog._previous_delta(turn, stream, of_text);
    END IF;
    streamed := coalesce(previous.text_range[2], 0);
    IF start > streamed THEN
        PERFORM turnlog._refuse('wrong_state',
            format('a delta at offset %s leaves a gap: %s characters have been streamed', start, streamed));
    ELSIF previous.seq IS NULL AND words = '' THEN
        RETURN e;
    END IF;
    e.target_seq := coalesce(previous.target_seq, e.seq);
    e.text_range := ARRAY[coalesce(start, streamed), coalesce(start, streamed) + length(words)];
    IF of_text THEN
        e.row_position := turnlog._position_of(e.turn_no, e.target_seq);
        e.step := CASE WHEN previous.seq IS NULL THEN e.row_position END;
        status := CASE
            WHEN previous.seq IS NOT NULL AND stream.status = 'retracted' THEN 'retracted'
            WHEN e.text_range[1] > 0 AND stream.status <> 'blank' THEN 'streaming'
            WHEN turnlog._is_blank(words) THEN 'blank' -- the row is shown once it has more than whitespace
            ELSE 'streaming' END;
        IF previous.seq IS NULL OR status <> stream.status OR e.message_type <> coalesce(stream.message_type, '') THEN
            e.row_status := status;
        END IF;
    END IF;
    IF previous.scrubbed AND (NOT of_text OR status = 'retracted') THEN -- it goes on from what was redacted
        RETURN turnlog._scrubbed(e, keep_checksum => false);
    END IF;
    RETURN e;
END
$$;

CREATE FUNCTION turnlog._admit_delta(e turnlog.trace_events, turn turnlog.turns, hidden int8multirange)
RETURNS turnlog.trace_events
LANGUAGE plpgsql AS $$
DECLARE
    data json := turnlog._readable(e.data);
    kind text := coalesce(data ->> 'kind', 'text');
BEGIN
    IF json_typeof(data -> 'text') IS DISTINCT FROM 'string' OR kind NOT IN ('text', 'reasoning') THEN
        PERFORM turnlog._refuse('invalid_input', 'a delta needs a "text" string, and its "kind" is text or reasoning');
    END IF;
    PERFORM turnlog._require_writer(turn, e.attempt, hidden);
    e.turn_no := turn.turn_no;
    e.turn_id := turn.turn_id;
    IF e.meta IS NOT NULL AND kind = 'text' THEN
        e.message_type := turnlog._message_type_of(e.meta);
    END IF;
    RETURN turnlog._place_delta(e, turn, kind = 'text', turnlog._whole_number(data, 'offset'), data ->> 'text');
END
$$;
