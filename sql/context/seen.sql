-- trace_events.seen: which context a reply was made from. Admission stamps it, and reads of the past go by it.

-- What a reply was made from: what its cursor says or, with none, the log as it stood at the reply's last input.
CREATE FUNCTION turnlog._what_was_seen(e turnlog.trace_events, head turnlog.task_heads, last_input int) RETURNS json
LANGUAGE plpgsql STABLE AS $$
DECLARE
    seen turnlog.cursor;
    gates bigint[];
BEGIN
    IF e.seen IS NULL OR json_typeof(e.seen) = 'number' THEN -- a framework has no cursor, and names a seq
        gates := turnlog._gate_states(head.message_types);
        RETURN format('{"seq":%s,"gate":%s}', least(coalesce(last_input, 0), e.seen::text::numeric)::int,
                      gates[cardinality(gates)]);
    END IF;
    seen := turnlog._parsed_cursor(e.seen);
    IF seen.task <> hashtext(e.task_id) OR seen.seq >= e.seq THEN
        PERFORM turnlog._refuse('invalid_input', format('seen is not the cursor of a context of task %s', e.task_id));
    ELSIF seen.seq < head.switched_seq THEN
        PERFORM turnlog._require_same_branch(e, head.switched_seq);
    END IF;
    -- Only what the model saw is kept. The other fields serve held reads.
    RETURN json_strip_nulls(to_json(ROW(
        seen.seq, seen.format, seen.gate, seen.cut, seen.holds_from, seen.media_cost, seen.asked, seen.tokens, seen.mix,
        NULL, NULL, NULL, NULL, NULL, NULL)::turnlog.cursor));
END
$$;

-- The seq of the input that came last before a reply in its turn, in the model's order. A reply that was paused or cut
-- short counts as one, since the model was sent it.
CREATE FUNCTION turnlog._last_input_before(task text, reply turnlog.trace_events) RETURNS int
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT m.seq FROM turnlog.trace_events m
            WHERE m.task_id = task AND m.step >= turnlog._position_of(reply.turn_no)
              AND m.step < turnlog._position_of(reply.turn_no, reply.seq)
              AND turnlog._was_there(m.seq, reply.seq)
              AND (m.role <> 'assistant' OR turnlog._stored_finish(m.format, m.data) IS NOT NULL)
            ORDER BY m.step DESC, m.seq DESC LIMIT 1);
END
$$;

-- The request that a stream last named.
CREATE FUNCTION turnlog._seen_by_stream(task text, stream_seq int) RETURNS json
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT d.seen FROM turnlog.trace_events d
            WHERE d.task_id = task AND d.target_seq BETWEEN stream_seq AND stream_seq AND d.seen IS NOT NULL
            ORDER BY d.target_seq DESC, d.seq DESC LIMIT 1);
END
$$;

-- What a stored reply was made from. at_seq may name it by its message or by any of its deltas. If neither the message
-- nor the stream named a request, it is a guess, and is not exact.
CREATE FUNCTION turnlog._made_from(
    head turnlog.task_heads, at_seq int, OUT seen turnlog.cursor, OUT is_exact boolean
) LANGUAGE plpgsql STABLE AS $$
DECLARE
    task text := CASE WHEN NOT head.erased THEN head.task_id END;
    reply turnlog.trace_events := turnlog._event_at(task, at_seq);
    stream_seq int := coalesce(turnlog._slot_of(reply.row_position), reply.target_seq);
    line turnlog._lines;
BEGIN
    IF reply.event_type = 'delta' THEN
        line := turnlog._line_of(reply);
        reply := turnlog._event_at(task, coalesce(line.message_seq, line.seq, at_seq));
    ELSIF reply.role IS DISTINCT FROM 'assistant' THEN
        PERFORM turnlog._refuse('not_found', format('there is no reply at seq %s of this task', at_seq));
    END IF;
    IF reply.role IS NULL OR reply.seen ->> 'format' IS NULL THEN
        reply.seen := coalesce(turnlog._seen_by_stream(task, stream_seq), reply.seen);
    END IF;
    seen := json_populate_record(NULL::turnlog.cursor, coalesce(reply.seen, '{}'));
    is_exact := seen.format IS NOT NULL;
    IF NOT is_exact THEN
        seen.format := CASE WHEN (turnlog._traits(reply.format)).list_key IS NOT NULL THEN reply.format END;
        seen.seq := greatest(turnlog._last_input_before(task, reply), reply.attempt, 0);
    END IF;
END
$$;
