-- A rendered turn or, with no messages, a run of turns to be read from the log as stored.
CREATE TYPE turnlog.piece AS (first_turn int, last_turn int, messages text);

-- The first run of turns in a span that must be judged, if any. Settled turns need not be, unless something before
-- them has changed since they began: that may have disturbed their signed reasoning.
CREATE FUNCTION turnlog.first_unsettled(f turnlog.frame, span int4range, disturbed int) RETURNS int4range
LANGUAGE plpgsql STABLE AS $$
DECLARE
    size int := turnlog.block_size();
    first_block int := lower(span) / size;
    blocks int;
BEGIN
    IF turnlog.is_settled(f.settled, lower(span)) THEN
        IF (f.traits).binds_reasoning AND disturbed > 0 THEN
            IF disturbed > coalesce((turnlog.turn_at(f.task_id, lower(span))).seq, 0) THEN
                RETURN span;
            END IF;
        END IF;
        first_block := first_block + position(B'0' IN substring(f.settled FROM first_block + 1) || B'0') - 1;
    END IF;
    blocks := nullif(position(B'1' IN substring(f.settled FROM first_block + 1)), 0) - 1;
    RETURN span * int4range(first_block * size, (first_block + blocks) * size);
END
$$;

-- A span of turns as pieces. last_items and before_last, the value of disturbed there, are of the context's last turn.
CREATE FUNCTION turnlog.outline(
    f turnlog.frame, from_turn int, to_turn int, INOUT disturbed int,
    OUT pieces turnlog.piece[], OUT preamble text, OUT last_items int, OUT before_last int
) LANGUAGE plpgsql STABLE AS $$
DECLARE
    judged int4range := int4range(least(from_turn, to_turn + 1), to_turn + 1);
    plan turnlog.turn_plan;
    turn turnlog.rendered;
BEGIN
    LOOP
        IF f.settled IS NOT NULL THEN
            judged := turnlog.first_unsettled(f, judged, disturbed);
        END IF;
        EXIT WHEN isempty(judged);
        FOREACH plan IN ARRAY turnlog.plan_turns(f.task_id, f.format, lower(judged), upper(judged) - 1, f.last_turn)
        LOOP
            IF plan.turn_no = f.last_turn THEN
                before_last := disturbed;
                last_items := plan.items;
            END IF;
            IF plan.action <> 'replay' OR plan.first_signed < disturbed THEN
                IF from_turn < plan.turn_no THEN
                    pieces := pieces || ROW(from_turn, plan.turn_no - 1, NULL)::turnlog.piece;
                END IF;
                from_turn := plan.turn_no + 1;
                CONTINUE WHEN plan.action = 'skip';
                turn := turnlog.render_turn(f, plan.turn_no, disturbed);
                IF turn.items > 0 THEN
                    pieces := pieces || ROW(plan.turn_no, plan.turn_no, turn.messages)::turnlog.piece;
                END IF;
                last_items := turn.items;
                preamble := coalesce(preamble, turn.preamble);
                disturbed := turn.disturbed;
            END IF;
            disturbed := greatest(disturbed, plan.last_seq);
        END LOOP;
        EXIT WHEN upper(judged) > to_turn;
        judged := int4range(upper(judged), to_turn + 1);
    END LOOP;
    IF from_turn <= to_turn THEN
        pieces := pieces || ROW(from_turn, to_turn, NULL)::turnlog.piece;
    END IF;
END
$$;
