CREATE FUNCTION turnlog.new_head(task text, tenant text, erased boolean) RETURNS turnlog.task_heads
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    head turnlog.task_heads;
BEGIN
    SELECT task, tenant, erased, false INTO head.task_id, head.tenant, head.erased, head.typed;
    RETURN head;
END
$$;

-- The newest four summaries are kept. Hiding something voids those that cover it; adding to a covered turn exposes it.
CREATE FUNCTION turnlog.next_summaries(summaries turnlog.summary[], e turnlog.trace_events) RETURNS turnlog.summary[]
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    summary turnlog.summary;
    standing turnlog.summary[];
BEGIN
    IF e.event_type = 'compacted' THEN
        RETURN ROW(e.seq, e.last_turn, e.exposed)::turnlog.summary || summaries[1:3];
    END IF;
    FOREACH summary IN ARRAY coalesce(summaries, '{}') LOOP
        CONTINUE WHEN turnlog.voids(e.event_type, e.shape) AND e.turn_no <= summary.through;
        IF turnlog.is_summarised(summary, e.turn_no)
           AND (turnlog.alters_turn(e.shape, e.row_position) OR e.delivery = 'pending') THEN
            summary.exposed := summary.exposed || e.turn_no;
        END IF;
        standing := standing || summary;
    END LOOP;
    RETURN standing;
END
$$;

-- A task's head after one event, but for its place in the queue.
CREATE FUNCTION turnlog.next_head(head turnlog.task_heads, e turnlog.trace_events) RETURNS turnlog.task_heads
LANGUAGE plpgsql STABLE AS $$
DECLARE
    summaries turnlog.summary[] := turnlog.next_summaries(head.summaries, e);
BEGIN
    IF e.event_type = 'erased' THEN
        RETURN turnlog.new_head(e.task_id, e.tenant, true);
    ELSIF e.event_type = 'task_described' THEN
        head.details := turnlog.with_keys(head.details, turnlog.readable(e.data)::text);
        head.owner := head.details ->> 'owner';
        head.title := turnlog.sanitised(head.details ->> 'title');
    ELSIF summaries IS DISTINCT FROM head.summaries THEN
        head.summaries := summaries;
        head.summaries_seq := e.seq;
    END IF;
    head.typed := head.typed OR e.message_type IS NOT NULL;
    RETURN turnlog.next_settled(head, e);
END
$$;

-- A task is due when its live claim's lease ends or, with none, when its first pending turn became claimable.
CREATE FUNCTION turnlog.scheduled(head turnlog.task_heads) RETURNS turnlog.task_heads
LANGUAGE plpgsql STABLE AS $$
DECLARE
    turn turnlog.transcript := CASE WHEN NOT head.erased THEN turnlog.first_due(head.task_id) END;
BEGIN
    head.live_turn := CASE WHEN turnlog.is_live(turn.delivery_status) THEN turn.turn_no END;
    head.ready_at := turn.due_at;
    RETURN head;
END
$$;
