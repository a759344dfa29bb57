-- Judging a turn against the transcript costs more than sending it, so old turns are judged once, in blocks. If all of
-- a block can be replayed as stored, a later opener is stamped so. The block is then settled, and a context takes it
-- unjudged, until an event alters one of its turns. A task's head has a bit for each block.

CREATE FUNCTION turnlog.block_size() RETURNS int
LANGUAGE sql IMMUTABLE
RETURN 16;

CREATE FUNCTION turnlog.is_settled(blocks varbit, turn_no int) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN (substring(blocks FROM turn_no / turnlog.block_size() + 1 FOR 1) = B'1') IS TRUE;

-- Two turns late, because a queued question may arrive before the answer to the one before it.
CREATE FUNCTION turnlog.may_settle(turn_no int) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN turn_no % turnlog.block_size() = 2 AND turn_no > turnlog.block_size();

-- A row with a message_type never settles, since the gate can change without an event. Nor does a block that has
-- disturbed signed reasoning, its own or a later turn's.
CREATE FUNCTION turnlog.stamp_settled(e turnlog.trace_events) RETURNS turnlog.trace_events
LANGUAGE plpgsql STABLE AS $$
DECLARE
    next_block int := e.turn_no - e.turn_no % turnlog.block_size();
    first_turn int := next_block - turnlog.block_size();
    first_row bigint := turnlog.position_of(first_turn);
    plan turnlog.turn_plan;
    latest int;
BEGIN
    IF EXISTS (SELECT FROM turnlog.transcript t
               WHERE t.task_id = e.task_id AND t.position >= first_row AND t.message_type IS NOT NULL) THEN
        RETURN e;
    END IF;
    FOREACH plan IN ARRAY turnlog.plan_turns(e.task_id, e.format, first_turn, e.turn_no - 1, e.turn_no) LOOP
        IF plan.turn_no < next_block AND plan.action <> 'replay' OR plan.first_signed < latest THEN
            RETURN e;
        END IF;
        latest := greatest(latest, plan.last_seq);
    END LOOP;
    e.last_turn := next_block - 1;
    RETURN e;
END
$$;

-- A task's head with its settled blocks after one event.
CREATE FUNCTION turnlog.next_settled(head turnlog.task_heads, e turnlog.trace_events) RETURNS turnlog.task_heads
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    IF e.event_type = 'message' AND e.last_turn IS NOT NULL THEN
        head.settled := rpad(CASE WHEN head.settled_as = e.format THEN head.settled::text ELSE '' END,
                             e.last_turn / turnlog.block_size(), '0') || '1';
        head.settled_as := e.format;
    ELSIF e.event_type = 'rewound' THEN
        head.settled := substring(head.settled FOR e.turn_no / turnlog.block_size());
    ELSIF turnlog.is_settled(head.settled, e.turn_no) AND turnlog.alters_turn(e.shape, e.row_position) THEN
        head.settled := overlay(head.settled PLACING B'0' FROM e.turn_no / turnlog.block_size() + 1);
    END IF;
    RETURN head;
END
$$;
