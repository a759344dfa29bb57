-- What a message adds to turnlog.calls and turnlog.wire_ids. The trigger, rebuild and verify share these.

CREATE FUNCTION turnlog._calls_of(e turnlog.trace_events, said turnlog.reading) RETURNS turnlog.calls[]
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    part turnlog.part;
    part_no int := 0;
    calls turnlog.calls[] := '{}';
BEGIN
    FOREACH part IN ARRAY said.parts LOOP
        part_no := part_no + 1;
        CONTINUE WHEN part.kind <> 'call';
        calls := calls || ROW(e.step, turnlog._id_key(part.id), e.seq, cardinality(calls) + 1, part_no, e.attempt,
            NULL, NULL, said.pauses, cardinality(calls) + 1 = ANY (e.reused), e.task_id, part.id,
            left(turnlog._sanitised(part.name), 256), part.variant, said.excerpts[cardinality(calls) + 1], NULL,
            NULL, NULL, NULL, nullif(said.finish, 'paused'), NULL)::turnlog.calls;
    END LOOP;
    RETURN calls;
END
$$;

CREATE TYPE turnlog.answer AS (ref bigint, is_error boolean, output int4range);

-- The calls that a message closes.
CREATE FUNCTION turnlog._answers_of(answers bigint[], said turnlog.reading) RETURNS turnlog.answer[]
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    part turnlog.part;
    nth int := 0;
    closed turnlog.answer[] := '{}';
BEGIN
    FOREACH part IN ARRAY said.parts LOOP
        CONTINUE WHEN part.kind <> 'result';
        nth := nth + 1;
        IF answers[nth] IS NOT NULL AND part.pending IS NOT TRUE THEN
            closed := closed || ROW(answers[nth], part.is_error, said.excerpts[nth])::turnlog.answer;
        END IF;
    END LOOP;
    RETURN closed;
END
$$;

CREATE FUNCTION turnlog._ids_of(e turnlog.trace_events, parts turnlog.part[]) RETURNS turnlog.wire_ids[]
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    part turnlog.part;
    ids turnlog.wire_ids[] := '{}';
BEGIN
    FOREACH part IN ARRAY parts LOOP
        IF part.item_id IS NOT NULL THEN
            ids := ids || ROW(e.task_id, turnlog._id_key(part.item_id), e.seq, e.step)::turnlog.wire_ids;
        END IF;
    END LOOP;
    RETURN ids;
END
$$;

CREATE FUNCTION turnlog._project_calls(e turnlog.trace_events, said turnlog.reading) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    call turnlog.calls;
    answer turnlog.answer;
    item turnlog.wire_ids;
BEGIN
    IF said.has_calls THEN
        FOREACH call IN ARRAY turnlog._calls_of(e, said) LOOP
            INSERT INTO turnlog.calls VALUES (call.*);
        END LOOP;
    END IF;
    IF e.answers IS NOT NULL THEN
        FOREACH answer IN ARRAY turnlog._answers_of(e.answers, said) LOOP
            UPDATE turnlog.calls c SET result_seq = e.seq, is_error = answer.is_error, output = answer.output
            WHERE c.task_id = e.task_id AND c.seq = turnlog._ref_seq(answer.ref)
              AND c.nth = turnlog._ref_nth(answer.ref);
        END LOOP;
    END IF;
    IF said.has_item_ids THEN
        FOREACH item IN ARRAY turnlog._ids_of(e, said.parts) LOOP
            INSERT INTO turnlog.wire_ids VALUES (item.*) ON CONFLICT DO NOTHING;
        END LOOP;
    END IF;
    RETURN true;
END
$$;

-- What the events that move calls have made of each. The trigger asks it of one event, and a replay of them all.
CREATE FUNCTION turnlog._call_moves(events turnlog.trace_events[])
RETURNS TABLE (ref bigint, asked_seq int, approved_seq int, dispatched_seq int, handed_seq int)
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN QUERY
    SELECT moved, max(e.seq) FILTER (WHERE e.event_type = 'approval_requested'),
           max(e.seq) FILTER (WHERE e.event_type = 'call_approved'),
           max(e.seq) FILTER (WHERE e.event_type IN ('call_dispatched', 'delivery_dispatched', 'call_handed_off')),
           max(e.seq) FILTER (WHERE e.event_type = 'call_handed_off')
    FROM unnest(events) e, unnest(e.answers) AS moved GROUP BY moved;
END
$$;

CREATE FUNCTION turnlog._move_calls(e turnlog.trace_events) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    move record;
BEGIN
    FOR move IN SELECT * FROM turnlog._call_moves(ARRAY[e]) LOOP
        UPDATE turnlog.calls c
        SET asked_seq = coalesce(move.asked_seq, c.asked_seq),
            approved_seq = coalesce(move.approved_seq, c.approved_seq),
            dispatched_seq = coalesce(move.dispatched_seq, c.dispatched_seq),
            handed_seq = coalesce(move.handed_seq, c.handed_seq)
        WHERE c.task_id = e.task_id AND c.seq = turnlog._ref_seq(move.ref) AND c.nth = turnlog._ref_nth(move.ref);
    END LOOP;
END
$$;

-- A hidden message's ids are free again, and the calls that it answered are open again.
CREATE FUNCTION turnlog._forget_calls(hidden turnlog.trace_events) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    one bigint;
    item turnlog.wire_ids;
BEGIN
    DELETE FROM turnlog.calls c WHERE c.task_id = hidden.task_id AND c.seq = hidden.seq;
    FOREACH one IN ARRAY coalesce(hidden.answers, '{}') LOOP
        UPDATE turnlog.calls c SET result_seq = NULL, is_error = NULL, output = NULL
        WHERE c.task_id = hidden.task_id AND c.seq = turnlog._ref_seq(one) AND c.nth = turnlog._ref_nth(one)
          AND c.result_seq = hidden.seq;
    END LOOP;
    FOREACH item IN ARRAY turnlog._ids_of(hidden, coalesce((turnlog._reading_of(hidden)).parts, '{}')) LOOP
        DELETE FROM turnlog.wire_ids w WHERE w.task_id = hidden.task_id AND w.key = item.key AND w.seq = hidden.seq;
    END LOOP;
END
$$;
