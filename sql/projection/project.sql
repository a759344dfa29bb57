CREATE FUNCTION turnlog.save_head(head turnlog.task_heads) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    UPDATE turnlog.task_heads h
    SET (tenant, erased, typed, live_turn, ready_at, summaries, summaries_seq,
         settled, settled_as, owner, title, details, rebuilt_at) =
        (head.tenant, head.erased, head.typed, head.live_turn, head.ready_at, head.summaries, head.summaries_seq,
         head.settled, head.settled_as, head.owner, head.title, head.details, head.rebuilt_at)
    WHERE h.task_id = head.task_id;
END
$$;

CREATE FUNCTION turnlog.project_row(
    before turnlog.transcript, at_position bigint, e turnlog.trace_events, said turnlog.reading
) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    line turnlog.transcript := turnlog.next_row(before, at_position, e, said);
BEGIN
    IF before.position IS NULL THEN
        INSERT INTO turnlog.transcript VALUES (line.*);
        RETURN;
    END IF;
    UPDATE turnlog.transcript t
    SET (status, message_seq, message_type, content, attachments, interactions,
         delivery_status, due_at, attempt, worker, claims, lapses,
         ending, moved_seq) =
        (line.status, line.message_seq, line.message_type, line.content, line.attachments, line.interactions,
         line.delivery_status, line.due_at, line.attempt, line.worker, line.claims, line.lapses,
         line.ending, line.moved_seq)
    WHERE t.task_id = line.task_id AND t.position = at_position;
END
$$;

-- Writes what follows from an admitted event, and returns the new head.
-- A delta that only extends its row writes nothing: text is joined on read.
CREATE FUNCTION turnlog.project(e turnlog.trace_events, said turnlog.reading, head turnlog.task_heads)
RETURNS turnlog.task_heads
LANGUAGE plpgsql AS $$
DECLARE
    line turnlog.transcript;
    at_position bigint;
    after turnlog.task_heads;
BEGIN
    IF coalesce(e.row_status, e.delivery, e.ending) IS NULL AND e.event_type <> 'rewound' THEN
        NULL;
    ELSIF e.role = 'user' OR e.role IS NOT NULL AND e.row_position = turnlog.position_of(e.turn_no, e.seq) THEN
        line := turnlog.message_row(e, said);
        INSERT INTO turnlog.transcript VALUES (line.*);
    ELSIF e.event_type = 'rewound' THEN
        FOR line IN
            SELECT t.* FROM turnlog.transcript t
            WHERE t.task_id = e.task_id AND t.position >= turnlog.position_of(e.turn_no) AND t.status <> 'rewound'
        LOOP
            PERFORM turnlog.project_row(line, line.position, e, said);
        END LOOP;
    ELSE
        FOREACH at_position IN ARRAY turnlog.touched_rows(e.turn_no, e.seq, e.row_position, e.delivery, e.ending) LOOP
            PERFORM turnlog.project_row(turnlog.row_at(e.task_id, at_position), at_position, e, said);
        END LOOP;
    END IF;
    IF e.event_type IN ('message', 'delta') AND e.delivery IS NULL AND (e.message_type IS NULL OR head.typed)
       AND head.summaries IS NULL AND e.block_hash IS NULL AND NOT turnlog.is_settled(head.settled, e.turn_no) THEN
        RETURN head;
    ELSIF turnlog.voids(e.event_type, e.shape) THEN
        PERFORM turnlog.unindex_ids(e);
    END IF;
    after := turnlog.next_head(head, e);
    IF e.delivery IS NOT NULL OR e.event_type = 'rewound' THEN
        after := turnlog.scheduled(after);
    END IF;
    IF after *<> head THEN
        PERFORM turnlog.save_head(after);
    END IF;
    RETURN after;
END
$$;
