-- Stamps the request form of a message, if that is not the payload as it stands.
CREATE FUNCTION turnlog.stamp_wire(e turnlog.trace_events) RETURNS turnlog.trace_events
LANGUAGE plpgsql STABLE AS $$
DECLARE
    items text[] := turnlog.unwrap(e.format, e.data);
BEGIN
    IF items IS NOT NULL THEN
        e.wire := array_to_string(items, ',');
        e.items := nullif(cardinality(items), 1);
    ELSE
        e.wire := nullif(turnlog.without_lone_surrogates(e.data::text), e.data::text);
    END IF;
    e.marks := turnlog.count_marks(e.format, e.data);
    RETURN e;
END
$$;

CREATE FUNCTION turnlog.stamp_message_type(e turnlog.trace_events) RETURNS turnlog.trace_events
LANGUAGE plpgsql STABLE AS $$
BEGIN
    e.message_type := turnlog.readable(e.meta) ->> 'message_type';
    IF octet_length(e.message_type) > 512 THEN
        PERFORM turnlog.check_id('message_type', e.message_type);
    END IF;
    RETURN e;
END
$$;

CREATE FUNCTION turnlog.refuse_delivery() RETURNS void
LANGUAGE sql STABLE
RETURN turnlog.refuse('invalid_input',
    'only a user message that opens a turn can be submitted, with delivery ''pending''');

CREATE FUNCTION turnlog.open_turn(e turnlog.trace_events, live_turn int) RETURNS turnlog.trace_events
LANGUAGE plpgsql AS $$
BEGIN
    e.turn_no := turnlog.last_turn_no(e.task_id) + 1;
    IF e.turn_id ~ '^~[0-9]+$' AND e.turn_id <> '~' || e.turn_no THEN
        PERFORM turnlog.refuse('invalid_input',
            'a turn_id made of ~ and digits is one that turnlog gives; choose another');
    END IF;
    e.turn_id := coalesce(e.turn_id, '~' || e.turn_no);
    e.row_position := turnlog.position_of(e.turn_no);
    IF e.turn_no = turnlog.settler_of(greatest(e.turn_no - turnlog.block_size(), 0)) THEN
        e.block_hash := turnlog.settling_hash(e.task_id, e.format, e.turn_no);
    END IF;
    IF e.delivery IS NULL THEN
        e.opener_seq := CASE WHEN live_turn IS NULL THEN e.seq END;
    ELSIF e.delivery = 'pending' THEN
        e.due_at := clock_timestamp();
    ELSE
        PERFORM turnlog.refuse_delivery();
    END IF;
    RETURN e;
END
$$;

-- Only the assistant needs an open turn. A result of an open call needs nothing, because its effect happened.
CREATE FUNCTION turnlog.join_turn(e turnlog.trace_events, said turnlog.reading, live_turn int, tail turnlog.tail)
RETURNS turnlog.trace_events
LANGUAGE plpgsql AS $$
DECLARE
    turn turnlog.transcript := turnlog.joined_turn(e.task_id, e.turn_id, e.attempt, live_turn, tail);
BEGIN
    e.turn_no := turn.turn_no;
    e.opener_seq := CASE WHEN turn.kind = 'current' THEN turn.seq END;
    IF said.has_ids AND turn.status IS DISTINCT FROM 'rewound' THEN
        e := turnlog.index_ids(e, said.parts, turn);
        IF e.turn_no <> turn.turn_no THEN
            turn := turnlog.turn_at(e.task_id, e.turn_no);
            e.opener_seq := NULL;
        END IF;
    END IF;
    e.turn_id := turn.turn_id;
    IF num_nonnulls(turn.ending, turn.delivery_status, e.attempt) > 0 THEN
        IF e.role = 'assistant' OR e.role = 'system' AND e.attempt <> coalesce(turn.attempt, 0)
           OR e.answers IS NULL AND turn.ending IS NULL
              AND (e.attempt IS NOT NULL OR turnlog.is_live(turn.delivery_status)) THEN
            PERFORM turnlog.require_writer(turn, e.attempt);
        END IF;
    END IF;
    IF said.text IS NOT NULL AND turn.status IS DISTINCT FROM 'rewound' THEN
        e.row_position := turnlog.position_of(e.turn_no, e.seq);
    END IF;
    RETURN e;
END
$$;

-- The message takes over the stream's row. If the user spoke meanwhile, it takes that place in the context too.
-- After a guardrail has retracted the stream, the reply that it began stays hidden, and any other text is a new row.
CREATE FUNCTION turnlog.complete_stream(e turnlog.trace_events, stream turnlog.transcript, words text)
RETURNS turnlog.trace_events
LANGUAGE plpgsql STABLE AS $$
DECLARE
    hider turnlog.trace_events;
BEGIN
    IF stream.status = 'retracted' THEN
        SELECT d.hidden_at INTO hider.seq FROM turnlog.events_and_hiders d
        WHERE d.task_id = e.task_id AND d.seq = stream.seq;
        hider := turnlog.event_at(e.task_id, hider.seq);
        words := left(ltrim(turnlog.sanitised(words), turnlog.whitespace()), hider.text_range[2]);
        IF (hashtextextended(words, 0) = hider.text_hash) IS NOT TRUE THEN
            RETURN e;
        ELSIF (turnlog.event_at(e.task_id, stream.seq)).scrubbed THEN
            PERFORM turnlog.refuse('wrong_state', 'this reply was redacted while it was streaming');
        END IF;
        e.row_status := 'retracted';
        e.shape := e.shape || '!';
    ELSIF EXISTS (SELECT FROM turnlog.transcript t
                  WHERE t.task_id = e.task_id AND t.position > stream.position AND t.position < e.row_position) THEN
        e.target_seq := stream.seq;
        e.shape := e.shape || '?';
    END IF;
    e.row_position := stream.position;
    RETURN e;
END
$$;

CREATE FUNCTION turnlog.admit_message(e turnlog.trace_events, said turnlog.reading, live_turn int, tail turnlog.tail)
RETURNS turnlog.trace_events
LANGUAGE plpgsql AS $$
DECLARE
    stream turnlog.transcript;
BEGIN
    e.role := said.role;
    e.shape := said.shape;
    IF cardinality(said.parts) > 10001 THEN -- a Chat reply has one for its text besides its calls
        PERFORM turnlog.refuse_many_blocks();
    ELSIF said.role = 'user' THEN
        e := turnlog.open_turn(e, live_turn);
        IF said.has_ids THEN
            e := turnlog.index_ids(e, said.parts, NULL);
        END IF;
    ELSIF e.delivery IS NOT NULL THEN
        PERFORM turnlog.refuse_delivery();
    ELSE
        e := turnlog.join_turn(e, said, live_turn, tail);
    END IF;
    IF e.row_position IS NULL THEN
        RETURN e;
    END IF;
    e.row_status := 'complete';
    e.text_hash := hashtextextended(said.text, e.seq);
    IF strpos(said.text, U&'\FFFD') > 0 THEN
        -- The reader sees U+FFFD where the payload has NUL, and then the two texts only look equal.
        e.text_hash := e.text_hash # (strpos(e.data::text, '\u0000') > 0)::int;
    END IF;
    IF said.role = 'assistant' THEN
        stream := turnlog.last_stream(e.task_id, e.turn_no);
        IF stream.status IN ('streaming', 'retracted') AND stream.kind = 'message' THEN
            e := turnlog.complete_stream(e, stream, said.text);
        END IF;
        IF e.meta IS NOT NULL THEN
            e := turnlog.stamp_message_type(e);
        END IF;
    END IF;
    RETURN e;
END
$$;
