-- project_message and project_other write all that follows from an admitted event, and return the row for the log.
-- "done" is never read. The writers return a boolean only because an assignment is cheaper than PERFORM.

CREATE FUNCTION turnlog._project_head(e turnlog.trace_events, head turnlog.task_heads) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    after turnlog.task_heads := turnlog._next_head(head, e);
BEGIN
    IF e.delivery IS NOT NULL OR turnlog._takes_away(e.event_type, e.step) OR e.answers IS NOT NULL THEN
        after.ready_at := turnlog._ready_at(e.task_id, head.ready_at);
    END IF;
    RETURN after *<> head AND turnlog._save_head(after); -- *<> compares bytes, since json has no equality
END
$$;

-- Most messages need no repair and leave the head as it is. The last two tests here rule that out cheaply, and the
-- functions behind them decide. So whatever repairs_of or next_head learns to do for a message needs a term there too.
CREATE FUNCTION turnlog._project_message(e turnlog.trace_events, said turnlog.reading, head turnlog.task_heads)
RETURNS turnlog.trace_events
LANGUAGE plpgsql AS $$
DECLARE
    done boolean;
BEGIN
    e.wire := said.wire;
    e.bytes := turnlog._message_bytes(e.data, said.wire, said.inline_bytes);
    IF said.plain THEN
        e.plain := true;
    ELSE
        e.signed := said.signed;
        IF said.media IS NOT NULL THEN
            e.media := said.media;
            e.bulk := turnlog._kept_bulk(said.parts);
        END IF;
        e.gist := said.gist;
        done := e.row_status IS DISTINCT FROM 'retracted' AND turnlog._project_calls(e, said);
    END IF;
    IF e.row_status IS NOT NULL THEN
        done := turnlog._project_lines(e, said);
    ELSIF said.text IS NOT NULL OR e.role = 'user' THEN
        done := turnlog._add_line(turnlog._message_line(e, said));
    END IF;
    IF e.role = 'user' THEN
        done := turnlog._add_turn(turnlog._opened_turn(e, head.hidden));
    ELSIF e.delivery IS NOT NULL THEN -- a result that requeues its turn
        done := turnlog._move_turn(turnlog._turn_at(e.task_id, e.turn_no), e);
    END IF;
    IF e.timer_at IS NOT NULL THEN
        done := turnlog._project_timers(e);
    END IF;
    IF num_nonnulls(said.flawed, said.stranded, said.marks, e.reused, e.reused_items, e.row_status, e.placement) > 0
       OR turnlog._may_be_misplaced(e.step, e.seq, e.answers, said.has_results) THEN
        done := turnlog._project_repairs(e, said);
    END IF;
    IF num_nonnulls(e.delivery, e.message_type, e.signed, e.media, head.summaries) > 0
       OR turnlog._counted_format(e.format, e.plain) <> ALL (head.formats) OR NOT e.created_at <@ head.active
       OR e.format IS DISTINCT FROM head.reply_format AND e.role = 'assistant' THEN
        done := turnlog._project_head(e, head);
    END IF;
    IF e.meta IS NOT NULL OR turnlog._may_report(e.role, e.plain, e.wire) THEN
        done := turnlog._project_usage(e);
    END IF;
    RETURN e;
END
$$;

-- A delta that only extends its row writes nothing: text is joined on read. The first test passes over most of
-- them, so whatever next_head learns to do for a delta needs a term there too.
CREATE FUNCTION turnlog._project_other(e turnlog.trace_events, head turnlog.task_heads) RETURNS turnlog.trace_events
LANGUAGE plpgsql AS $$
DECLARE
    turn turnlog.turns;
    done boolean;
BEGIN
    IF e.event_type = 'delta' AND num_nonnulls(e.row_status, e.meta, head.summaries) = 0
       AND e.created_at <@ head.active THEN
        RETURN e;
    END IF;
    IF e.row_status IS NOT NULL OR e.ending = 'failed' THEN
        done := turnlog._project_lines(e, NULL);
    END IF;
    IF e.step IS NOT NULL OR e.row_status = 'discarded' THEN
        done := turnlog._project_repairs(e, NULL);
    END IF;
    IF turnlog._moves_turn(e.event_type, e.delivery, e.ending) THEN
        done := turnlog._move_turn(turnlog._turn_at(e.task_id, e.turn_no), e);
    END IF;
    IF turnlog._changes_branch(e.event_type) THEN
        FOR turn IN SELECT q.* FROM turnlog._queued_turns q WHERE q.task_id = e.task_id AND q.turn_no >= e.turn_no LOOP
            done := turnlog._move_turn(turn, e);
        END LOOP;
    ELSIF turnlog._takes_away(e.event_type, e.step) THEN
        PERFORM turnlog._forget_calls(turnlog._event_at(e.task_id, e.target_seq));
    ELSIF e.answers IS NOT NULL THEN
        PERFORM turnlog._move_calls(e);
    END IF;
    IF e.timer_at IS NOT NULL OR e.event_type = 'timer_fired' THEN
        done := turnlog._project_timers(e);
    END IF;
    IF e.meta IS NOT NULL THEN
        done := turnlog._project_usage(e);
    END IF;
    done := turnlog._project_head(e, head);
    RETURN e;
END
$$;
