-- Judging turns one by one costs more than sending them, so old turns are judged once, in blocks. If all of a block
-- can be replayed, a later opener is stamped with the hash of its text. The block is then settled until an event alters
-- one of its turns, and a context need only see that the gated transcript still has that hash.

CREATE FUNCTION turnlog.block_size() RETURNS int
LANGUAGE sql IMMUTABLE
RETURN 16;

CREATE FUNCTION turnlog.block_start(turn_no int) RETURNS int
LANGUAGE sql IMMUTABLE
RETURN turn_no - turn_no % turnlog.block_size();

-- The place of a turn's block in a head's bits, from 1.
CREATE FUNCTION turnlog.block_bit(turn_no int) RETURNS int
LANGUAGE sql IMMUTABLE
RETURN turn_no / turnlog.block_size() + 1;

CREATE FUNCTION turnlog.is_settled(blocks varbit, turn_no int) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN (substring(blocks FROM turnlog.block_bit(turn_no) FOR 1) = B'1') IS TRUE;

-- The turn whose opener settles a turn's block. Not the very next, which may be queued before that block is answered.
CREATE FUNCTION turnlog.settler_of(turn_no int) RETURNS int
LANGUAGE sql IMMUTABLE
RETURN turnlog.block_start(turn_no) + turnlog.block_size() + 2;

-- Of the blocks that hold these turns: the hash of what the gated transcript shows, and the one they were settled with.
CREATE FUNCTION turnlog.block_hashes(
    task text, format text, from_turn int, to_turn int, OUT shown bigint, OUT settled bigint
) LANGUAGE plpgsql STABLE AS $$
DECLARE
    signs boolean := (turnlog.traits(format)).binds_reasoning;
    next_block int := turnlog.block_start(to_turn) + turnlog.block_size();
    first_settler int := turnlog.settler_of(from_turn);
    first_row bigint := turnlog.position_of(turnlog.block_start(from_turn));
    last_row bigint := turnlog.position_of(turnlog.settler_of(to_turn));
BEGIN
    SELECT bit_xor(turnlog.shown_hash(t.status, t.settled_content, t.message_seq, t.position, signs AND t.was_gated))
               FILTER (WHERE t.turn_no < next_block),
           bit_xor(t.block_hash) FILTER (WHERE t.turn_no >= first_settler)
    INTO shown, settled FROM turnlog.gated_transcript t
    WHERE t.task_id = task AND t.position BETWEEN first_row AND last_row;
END
$$;

-- What a settler is stamped with. NULL if its block needs repair, or has an event that came after the signed reasoning
-- of a later turn. So a context that passes over a settled block has missed nothing that disturbs such reasoning.
CREATE FUNCTION turnlog.settling_hash(task text, format text, settler int) RETURNS bigint
LANGUAGE plpgsql STABLE AS $$
DECLARE
    next_block int := turnlog.block_start(settler);
    first_turn int := next_block - turnlog.block_size();
    plan turnlog.turn_plan;
    latest int;
BEGIN
    FOREACH plan IN ARRAY turnlog.plan_turns(task, format, first_turn, settler - 1, settler) LOOP
        IF plan.turn_no < next_block AND plan.action <> 'replay' OR plan.first_signed < latest THEN
            RETURN NULL;
        END IF;
        latest := greatest(latest, plan.last_seq);
    END LOOP;
    RETURN (turnlog.block_hashes(task, format, first_turn, first_turn)).shown;
END
$$;

-- A task's head with its settled blocks after one event.
CREATE FUNCTION turnlog.next_settled(head turnlog.task_heads, e turnlog.trace_events) RETURNS turnlog.task_heads
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    IF e.block_hash IS NOT NULL THEN
        head.settled := rpad(CASE WHEN head.settled_as = e.format THEN head.settled::text ELSE '' END,
                             turnlog.block_bit(e.turn_no) - 2, '0') || '1';
        head.settled_as := e.format;
    ELSIF e.event_type = 'rewound' THEN
        head.settled := substring(head.settled FOR turnlog.block_bit(e.turn_no) - 1);
    ELSIF turnlog.is_settled(head.settled, e.turn_no) AND turnlog.alters_turn(e.shape, e.row_position) THEN
        head.settled := overlay(head.settled PLACING B'0' FROM turnlog.block_bit(e.turn_no));
    END IF;
    RETURN head;
END
$$;
