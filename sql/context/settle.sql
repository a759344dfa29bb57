-- Judging a turn costs more than sending it, so old turns are judged once, in blocks of sixteen. The opener of a turn
-- shortly after a block is stamped if all of that block can be replayed. The block is then settled, and a context takes
-- it unjudged, until an event alters one of its turns or someone edits the task's transcript by hand.

CREATE FUNCTION turnlog.block_of(turn_no int) RETURNS int4range
LANGUAGE sql IMMUTABLE
RETURN int4range(turn_no / 16 * 16, turn_no / 16 * 16 + 16);

-- Two turns late, because a queued question may arrive before the answer to the one before it.
CREATE FUNCTION turnlog.may_settle(turn_no int) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN turn_no % 16 = 2 AND turn_no > 16;

-- A row with a message_type never settles, since the gate can change without an event.
CREATE FUNCTION turnlog.stamp_settled(e turnlog.trace_events) RETURNS turnlog.trace_events
LANGUAGE plpgsql STABLE AS $$
DECLARE
    block int4range := turnlog.block_of(e.turn_no - 16);
    first_row bigint := turnlog.position_of(lower(block));
    plan turnlog.turn_plan;
    latest int;
BEGIN
    IF EXISTS (SELECT FROM turnlog.transcript t
               WHERE t.task_id = e.task_id AND t.position >= first_row AND t.message_type IS NOT NULL) THEN
        RETURN e;
    END IF;
    FOREACH plan IN ARRAY turnlog.plan_turns(e.task_id, e.format, lower(block), e.turn_no - 1, e.turn_no) LOOP
        IF plan.turn_no <@ block AND plan.action <> 'replay' OR plan.first_signed < latest THEN
            RETURN e;
        END IF;
        latest := greatest(latest, plan.last_seq);
    END LOOP;
    e.last_turn := upper(block) - 1;
    RETURN e;
END
$$;

-- A task's head with its settled turns after one event.
CREATE FUNCTION turnlog.next_settled(head turnlog.task_heads, e turnlog.trace_events) RETURNS turnlog.task_heads
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    IF e.event_type = 'message' AND e.last_turn IS NOT NULL THEN
        head.settled := int4multirange(turnlog.block_of(e.last_turn))
            + CASE WHEN head.settled_as = e.format THEN head.settled ELSE '{}' END;
        head.settled_as := e.format;
    ELSIF e.event_type = 'rewound' THEN
        head.settled := head.settled - int4multirange(int4range(e.turn_no, NULL));
    ELSIF turnlog.alters_turn(e.shape, e.row_position) THEN
        head.settled := head.settled - int4multirange(turnlog.block_of(e.turn_no));
    END IF;
    RETURN head;
END
$$;

CREATE FUNCTION turnlog.note_hand_edit() RETURNS trigger
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    UPDATE turnlog.task_heads h SET edited_at = now()
    WHERE h.task_id = OLD.task_id AND h.edited_at IS DISTINCT FROM now() AND NOT h.erased;
    RETURN NULL;
END
$$;

CREATE TRIGGER note_hand_edit AFTER UPDATE OR DELETE ON turnlog.transcript
    FOR EACH ROW WHEN (pg_trigger_depth() = 0) EXECUTE FUNCTION turnlog.note_hand_edit();

COMMENT ON TRIGGER note_hand_edit ON turnlog.transcript IS
    'Keeps the context following a row that was changed by hand, until the task is rebuilt.';
