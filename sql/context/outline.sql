-- A rendered turn or, with no messages, a run of turns to be read from the log as stored.
CREATE TYPE turnlog.piece AS (first_turn int, last_turn int, messages text);

-- The turns from from_turn on that are all settled, or all not: where they end, and whether they can go unjudged.
CREATE FUNCTION turnlog.next_run(
    f turnlog.frame, from_turn int, to_turn int, disturbed int, OUT last_turn int, OUT trusted boolean
) LANGUAGE plpgsql STABLE AS $$
DECLARE
    ahead varbit := substring(f.settled FROM turnlog.block_bit(from_turn)) || B'0';
    hashes record;
BEGIN
    trusted := turnlog.is_settled(f.settled, from_turn);
    last_turn := least(to_turn, turnlog.block_start(from_turn) - 1
        + (nullif(position(CASE WHEN trusted THEN B'0' ELSE B'1' END IN ahead), 0) - 1) * turnlog.block_size());
    -- What has changed before these turns since they began may have disturbed their signed reasoning.
    IF trusted AND (f.traits).binds_reasoning AND disturbed > 0 THEN
        trusted := disturbed <= coalesce((turnlog.turn_at(f.task_id, from_turn)).seq, 0);
    END IF;
    IF trusted THEN
        hashes := turnlog.block_hashes(f.task_id, f.format, from_turn, last_turn);
        trusted := (hashes.shown = hashes.settled) IS TRUE;
    END IF;
END
$$;

-- A span of turns as pieces. If it has the context's last turn, then last_items counts that turn's items, and
-- before_last is what disturbed was before it.
CREATE FUNCTION turnlog.outline(
    f turnlog.frame, from_turn int, to_turn int, INOUT disturbed int,
    OUT pieces turnlog.piece[], OUT preamble text, OUT last_items int, OUT before_last int
) LANGUAGE plpgsql STABLE AS $$
DECLARE
    unsent int := from_turn;
    run record;
    through int;
    plan turnlog.turn_plan;
    turn turnlog.rendered;
BEGIN
    WHILE from_turn <= to_turn LOOP
        through := to_turn;
        -- A few turns are judged sooner than a run is found and checked.
        IF f.settled IS NOT NULL AND to_turn - from_turn > turnlog.block_size() THEN
            run := turnlog.next_run(f, from_turn, to_turn, disturbed);
            through := run.last_turn;
            IF run.trusted THEN
                from_turn := through + 1;
                CONTINUE;
            END IF;
        END IF;
        FOREACH plan IN ARRAY turnlog.plan_turns(f.task_id, f.format, from_turn, through, f.last_turn) LOOP
            before_last := CASE WHEN plan.turn_no = f.last_turn THEN disturbed END;
            IF plan.action <> 'replay' OR plan.first_signed < disturbed THEN
                IF unsent < plan.turn_no THEN
                    pieces := pieces || ROW(unsent, plan.turn_no - 1, NULL)::turnlog.piece;
                END IF;
                unsent := plan.turn_no + 1;
                CONTINUE WHEN plan.action = 'skip';
                turn := turnlog.render_turn(f, plan.turn_no, disturbed);
                IF turn.items > 0 THEN
                    pieces := pieces || ROW(plan.turn_no, plan.turn_no, turn.messages)::turnlog.piece;
                END IF;
                plan.items := turn.items;
                preamble := coalesce(preamble, turn.preamble);
                disturbed := turn.disturbed;
            END IF;
            last_items := CASE WHEN plan.turn_no = f.last_turn THEN plan.items END;
            disturbed := greatest(disturbed, plan.last_seq);
        END LOOP;
        from_turn := through + 1;
    END LOOP;
    IF unsent <= to_turn THEN
        pieces := pieces || ROW(unsent, to_turn, NULL)::turnlog.piece;
    END IF;
END
$$;
