-- What the projections should hold, from the log alone. These write nothing, so they also run on a standby.

-- By turn number, the rewind that hid it.
CREATE FUNCTION turnlog.first_rewinds(task text) RETURNS int[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    rewind record;
    rewinds int[] := '{}';
BEGIN
    FOR rewind IN SELECT e.seq, e.turn_no, e.last_turn FROM turnlog.trace_events e
                  WHERE e.task_id = task AND e.event_type = 'rewound' ORDER BY e.seq LOOP
        FOR turn_no IN rewind.turn_no..rewind.last_turn LOOP
            rewinds[turn_no] := coalesce(rewinds[turn_no], rewind.seq);
        END LOOP;
    END LOOP;
    RETURN rewinds;
END
$$;

-- What a message event says. NULL for any other event, and for a scrubbed one.
CREATE FUNCTION turnlog.reading_of(e turnlog.trace_events) RETURNS turnlog.reading
LANGUAGE sql STABLE
RETURN CASE WHEN (e).event_type = 'message' AND (e).scrubbed IS NULL
            THEN turnlog.read_message((e).format, (e).data, (e).wire, (e).meta) END;

-- Row by row: the events that bear on it, in order. A rewind is the last thing to change a row.
CREATE FUNCTION turnlog.replayed_transcript(task text) RETURNS SETOF turnlog.transcript
LANGUAGE plpgsql STABLE AS $$
DECLARE
    rewinds int[] := turnlog.first_rewinds(task);
    story record;
    at_seq int;
    e turnlog.trace_events;
    line turnlog.transcript;
BEGIN
    FOR story IN
        SELECT p.at, min(l.turn_no) AS turn_no, array_agg(l.seq ORDER BY l.seq) AS seqs
        FROM turnlog.trace_events l
        CROSS JOIN unnest(turnlog.touched_rows(l.turn_no, l.seq, l.row_position, l.delivery, l.ending)) AS p (at)
        WHERE l.task_id = task AND coalesce(l.row_status, l.delivery, l.ending) IS NOT NULL GROUP BY p.at
    LOOP
        line := NULL;
        FOREACH at_seq IN ARRAY array_remove(story.seqs || rewinds[story.turn_no], NULL) LOOP
            e := turnlog.event_at(task, at_seq);
            line := turnlog.next_row(line, story.at, e, turnlog.reading_of(e));
        END LOOP;
        RETURN NEXT line;
    END LOOP;
END
$$;

-- A row for each id, and one with no key for each result.
CREATE FUNCTION turnlog.id_mentions(task text) RETURNS SETOF turnlog.wire_ids
LANGUAGE plpgsql STABLE AS $$
DECLARE
    rewinds int[] := turnlog.first_rewinds(task);
    at_seq int;
    e turnlog.trace_events;
    part turnlog.part;
    part_no int;
    entry turnlog.wire_ids;
BEGIN
    FOR at_seq IN
        SELECT l.seq FROM turnlog.events_and_hiders l
        WHERE l.task_id = task AND l.event_type = 'message' AND l.hidden_at IS NULL
    LOOP
        e := turnlog.event_at(task, at_seq);
        CONTINUE WHEN rewinds[e.turn_no] IS NOT NULL;
        part_no := 0;
        FOREACH part IN ARRAY (turnlog.reading_of(e)).parts LOOP
            part_no := part_no + 1;
            IF part.kind = 'call' THEN
                RETURN NEXT turnlog.id_row(e, part, part_no, true);
            ELSIF e.answers[part_no] IS NOT NULL AND part.variant IS DISTINCT FROM 'interim' THEN
                SELECT e.answers[part_no], e.seq, part.is_error INTO entry.ref, entry.result_seq, entry.is_error;
                RETURN NEXT entry;
            END IF;
            IF part.item_id IS NOT NULL THEN
                RETURN NEXT turnlog.id_row(e, part, part_no, false);
            END IF;
        END LOOP;
    END LOOP;
END
$$;

-- The rows of wire_ids, each call with its result folded in.
CREATE FUNCTION turnlog.replayed_ids(task text) RETURNS SETOF turnlog.wire_ids
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY SELECT * FROM (
        SELECT m.task_id, m.key, m.ref, m.turn_no, max(m.result_seq) OVER same_call, bool_or(m.is_error) OVER same_call,
               m.repeats, m.name, m.format
        FROM turnlog.id_mentions(task) m
        WINDOW same_call AS (PARTITION BY m.ref, m.name IS NULL AND m.key IS NOT NULL)) AS ids
    WHERE ids.key IS NOT NULL;
END
$$;

CREATE FUNCTION turnlog.replayed_head(task text) RETURNS turnlog.task_heads
LANGUAGE plpgsql STABLE AS $$
DECLARE
    head turnlog.task_heads;
    e turnlog.trace_events;
BEGIN
    FOR e IN SELECT l.* FROM turnlog.trace_events l WHERE l.task_id = task ORDER BY l.seq LOOP
        IF head.task_id IS NULL THEN
            head := turnlog.new_head(task, e.tenant, false);
        END IF;
        head := turnlog.next_head(head, e);
    END LOOP;
    RETURN CASE WHEN head.task_id IS NOT NULL THEN turnlog.scheduled(head) END;
END
$$;
