-- How events change a task's head. The trigger, rebuild, verify and a read of the past all fold next_head over the log.

CREATE FUNCTION turnlog._new_head(task text, tenant text, erased boolean) RETURNS turnlog.task_heads
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    head turnlog.task_heads;
BEGIN
    SELECT task, tenant, erased, '{}', '{}', '{}', false, false, false
    INTO head.task_id, head.tenant, head.erased, head.hidden, head.formats, head.message_types,
         head.has_streams, head.has_signed, head.has_media;
    RETURN head;
END
$$;

-- The event hides a message, or turns.
CREATE FUNCTION turnlog._takes_away(event_type text, step bigint) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN turnlog._changes_branch(event_type) OR event_type IN ('retracted', 'redacted') AND step IS NOT NULL;

-- The earliest place at which an event changes what the model reads, if it does. Marking a stream changes no text.
CREATE FUNCTION turnlog._touched_position(step bigint, row_position bigint, event_type text) RETURNS bigint
LANGUAGE sql IMMUTABLE
RETURN least(step, CASE WHEN event_type IN ('delta', 'delivery_claimed', 'delivery_postponed', 'discarded')
                        THEN row_position END);

-- A step's positions, which are also those of its rows in the transcript.
CREATE FUNCTION turnlog._step_span(task text, of_step bigint) RETURNS int8multirange
LANGUAGE plpgsql STABLE AS $$
DECLARE
    next_turn bigint := turnlog._position_of(turnlog._turn_of(of_step) + 1);
BEGIN
    RETURN turnlog._positions(of_step, coalesce((
        SELECT e.step FROM turnlog.trace_events e
        WHERE e.task_id = task AND e.step > of_step AND e.step < next_turn ORDER BY e.step LIMIT 1), next_turn));
END
$$;

-- The newest four summaries are kept. Hiding what one has seen voids it; adding to a turn takes that turn from it
-- or, in the turn that was running, that step.
CREATE FUNCTION turnlog._next_summaries(summaries turnlog.standing_summary[], e turnlog.trace_events)
RETURNS turnlog.standing_summary[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    summary turnlog.standing_summary;
    standing turnlog.standing_summary[];
    touched bigint := turnlog._touched_position(e.step, e.row_position, e.event_type);
BEGIN
    IF e.event_type = 'compacted' AND e.scrubbed IS NULL THEN
        RETURN ROW(e.seq, e.last_turn, e.covers)::turnlog.standing_summary || summaries[1:3];
    END IF;
    FOREACH summary IN ARRAY coalesce(summaries, '{}') LOOP
        CONTINUE WHEN turnlog._takes_away(e.event_type, e.step) AND e.turn_no <= summary.last_turn
            AND (e.target_seq IS NULL OR least(e.target_seq, turnlog._slot_of(e.row_position)) < summary.seq);
        IF (touched IS NOT NULL OR e.delivery = 'pending') AND turnlog._position_of(e.turn_no) <@ summary.covers THEN
            summary.covers := summary.covers - turnlog._whole_turns(e.turn_no, e.turn_no);
        ELSIF touched <@ summary.covers THEN
            summary.covers := summary.covers - turnlog._step_span(e.task_id, touched);
        END IF;
        standing := standing || summary;
    END LOOP;
    RETURN standing;
END
$$;

CREATE FUNCTION turnlog._merged_details(details json, data json) RETURNS json
LANGUAGE sql STABLE
RETURN turnlog._with_keys(coalesce(details, '{}'), turnlog._readable(data)::text)::json;

-- How a message counts among a head's formats.
CREATE FUNCTION turnlog._counted_format(format text, plain boolean) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN CASE WHEN plain THEN 'plain' ELSE format END;

CREATE FUNCTION turnlog._with_new(list text[], entry text) RETURNS text[]
LANGUAGE sql IMMUTABLE
RETURN CASE WHEN entry <> ALL (list) AND entry IS NOT NULL THEN list || entry ELSE list END;

-- A task's head after one event, but for ready_at.
CREATE FUNCTION turnlog._next_head(head turnlog.task_heads, e turnlog.trace_events) RETURNS turnlog.task_heads
LANGUAGE plpgsql STABLE AS $$
DECLARE
    summaries turnlog.standing_summary[];
BEGIN
    IF head.active IS NULL AND head.deleted_seq IS NOT NULL
       AND e.event_type IN ('configured', 'task_described', 'trace.usage') THEN
        NULL; -- these do not start a deleted task again, so it stays off the list
    ELSIF head.active IS NULL
          OR turnlog._is_said(e.event_type, e.role, e.ending) AND NOT e.created_at <@ head.active THEN
        head.active := turnlog._next_span(head.active, e.created_at);
    END IF;
    IF e.role IS NOT NULL THEN
        head.formats := turnlog._with_new(head.formats, turnlog._counted_format(e.format, e.plain));
        head.reply_format := CASE WHEN e.role = 'assistant' THEN e.format ELSE head.reply_format END;
        head.has_signed := head.has_signed OR e.signed IS TRUE;
        head.has_media := head.has_media OR e.media IS NOT NULL;
    ELSIF e.event_type = 'delta' THEN
        head.has_streams := head.has_streams OR e.row_position IS NOT NULL; -- prune may delete any other
    ELSIF e.event_type = 'erased' THEN
        head := turnlog._new_head(e.task_id, e.tenant, true);
        head.parent_task := e.data ->> 'parent';
    ELSIF e.event_type = 'spawned' THEN
        head.parent_task := e.data ->> 'parent';
        head.parent_call := e.data ->> 'call';
        head.root_task := e.data ->> 'root';
        head.parent_waits := e.data ->> 'waits';
    ELSIF e.event_type = 'annotated' THEN
        head.annotated_seq := e.seq;
    ELSIF e.event_type = 'configured' OR e.event_type = 'redacted' AND e.target_seq = head.configured_seq THEN
        head.configured_seq := e.seq;
    ELSIF e.event_type = 'task_described' THEN
        head.details := turnlog._merged_details(head.details, e.data);
        head.owner := head.details ->> 'owner';
        head.title := turnlog._sanitised(head.details ->> 'title');
    ELSIF e.event_type = 'deleted' THEN
        head := turnlog._new_head(e.task_id, e.tenant, false);
        head.deleted_seq := e.seq;
        head.deleted_turns := e.last_turn;
    ELSIF turnlog._changes_branch(e.event_type) THEN
        head.hidden := turnlog._flipped(head.hidden, e.covers);
        head.switched_seq := CASE WHEN e.event_type = 'switched' THEN e.seq END;
        head.live_turn := CASE WHEN head.live_turn < e.turn_no THEN head.live_turn END;
    ELSIF e.event_type = 'delivery_steered' THEN
        head.steered_turn := greatest(head.steered_turn, e.turn_no);
    ELSIF turnlog._is_live(e.delivery) THEN
        head.live_turn := e.turn_no;
    ELSIF e.delivery IS NOT NULL THEN
        head.live_turn := nullif(head.live_turn, e.turn_no);
    END IF;
    IF e.message_type IS NOT NULL THEN
        head.message_types := turnlog._with_new(head.message_types, e.message_type);
    END IF;
    IF head.summaries IS NOT NULL OR e.covers IS NOT NULL THEN
        summaries := turnlog._next_summaries(head.summaries, e);
        -- A redaction has covers if it removed a summary, of which a replay then finds no trace.
        IF summaries IS DISTINCT FROM head.summaries OR e.event_type = 'redacted' AND e.covers IS NOT NULL THEN
            head.summaries := summaries;
            head.summaries_seq := e.seq;
        END IF;
    END IF;
    RETURN head;
END
$$;

-- A task is ready when its live claim's lease ends or, with none, when its first pending turn became claimable. But a
-- turn that waited behind another joins the queue only now, and delivery/horizon.sql counts on that.
-- before is the task's ready_at so far, which stands if it is still true.
CREATE FUNCTION turnlog._ready_at(task text, before timestamptz) RETURNS timestamptz
LANGUAGE plpgsql STABLE AS $$
DECLARE
    due timestamptz := (turnlog._first_due(task)).due_at;
BEGIN
    RETURN CASE WHEN before BETWEEN due AND clock_timestamp() THEN before
                WHEN due IS NOT NULL THEN greatest(due, clock_timestamp()) END;
END
$$;

CREATE FUNCTION turnlog._save_head(head turnlog.task_heads) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    UPDATE turnlog.task_heads h
    SET (tenant, erased, live_turn, ready_at, summaries_seq, owner, title, details, rebuilt_at, hidden, summaries,
         reply_format, formats, message_types, has_streams, has_signed, has_media,
         configured_seq, switched_seq, deleted_seq, deleted_turns, active, annotated_seq,
         parent_task, parent_call, root_task, steered_turn, parent_waits) =
        (head.tenant, head.erased, head.live_turn, head.ready_at, head.summaries_seq, head.owner, head.title,
         head.details, head.rebuilt_at, head.hidden, head.summaries,
         head.reply_format, head.formats, head.message_types, head.has_streams, head.has_signed, head.has_media,
         head.configured_seq, head.switched_seq, head.deleted_seq, head.deleted_turns, head.active, head.annotated_seq,
         head.parent_task, head.parent_call, head.root_task, head.steered_turn, head.parent_waits)
    WHERE h.task_id = head.task_id;
    RETURN true;
END
$$;
