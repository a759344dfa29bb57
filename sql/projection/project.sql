-- What follows from an event that is no message, or a result that requeues its turn, beyond rows of the transcript.
CREATE FUNCTION turnlog.project_other(e turnlog.trace_events) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    turn turnlog.turns;
BEGIN
    IF coalesce(e.delivery, e.ending) IS NOT NULL THEN
        PERFORM turnlog.move_turn(turnlog.turn_at(e.task_id, e.turn_no), e);
    END IF;
    IF e.event_type = 'rewound' THEN
        FOR turn IN SELECT q.* FROM turnlog.queued_turns q WHERE q.task_id = e.task_id AND q.turn_no >= e.turn_no LOOP
            PERFORM turnlog.move_turn(turn, e);
        END LOOP;
    ELSIF turnlog.takes_away(e.event_type, e.step) THEN
        PERFORM turnlog.forget_calls(turnlog.event_at(e.task_id, e.target_seq));
    ELSIF e.answers IS NOT NULL THEN
        PERFORM turnlog.move_calls(e);
    END IF;
    RETURN true;
END
$$;

-- Writes all that follows from an admitted event, and returns the row for the log.
-- A delta that only extends its row writes nothing: text is joined on read.
CREATE FUNCTION turnlog.project(e turnlog.trace_events, said turnlog.reading, head turnlog.task_heads)
RETURNS turnlog.trace_events
LANGUAGE plpgsql AS $$
DECLARE
    done boolean;
    after turnlog.task_heads;
BEGIN
    e.wire := said.wire;
    e.plain := said.plain;
    e.signed := said.signed;
    IF e.row_status IS NOT NULL OR e.ending = 'failed' THEN
        done := turnlog.project_lines(e, said);
    ELSIF said.text IS NOT NULL THEN
        done := turnlog.add_line(turnlog.message_line(e, said, turnlog.own_position(e.role, e.turn_no, e.seq, NULL)));
    END IF;
    IF e.role = 'user' THEN
        done := turnlog.add_turn(turnlog.opened_turn(e, head.hidden));
    ELSIF e.role IS NULL OR e.delivery IS NOT NULL THEN
        done := turnlog.project_other(e);
    END IF;
    IF said.parts IS NOT NULL AND e.row_status IS DISTINCT FROM 'retracted' THEN
        done := turnlog.project_calls(e, said);
    END IF;
    IF e.step IS NOT NULL OR e.row_status = 'discarded' THEN
        done := turnlog.project_repairs(e, said);
    END IF;

    after := turnlog.next_head(head, e);
    IF e.delivery IS NOT NULL OR e.event_type = 'rewound' THEN
        after.ready_at := turnlog.due_at(e.task_id);
    END IF;
    IF after *<> head THEN
        done := turnlog.save_head(after);
    END IF;
    RETURN e;
END
$$;
