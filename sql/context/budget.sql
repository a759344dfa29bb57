-- max_tokens. The oldest results and media give way first, then old turns, then old steps of the last turn.
--
-- So that the cut holds while a conversation grows, it is made only at an anchor: a step with which the conversation's
-- stored size passes another quarter of the budget. It leaves that quarter free for the steps that follow, which are
-- sent whole. Anchors depend on the log alone, so every reader makes the same cut.
--
--   | turn 0, summary | earlier steps | question | earlier steps | anchor | later steps |
--     always stay       may give way    stays      may give way    stays    sent whole
--
-- The question is the one that opens the anchor's turn. Every budget, room and size here is in bytes.
-- This file reads best from within_tokens, at its end, upwards.

CREATE FUNCTION turnlog._tokens_for_media() RETURNS int
LANGUAGE sql IMMUTABLE
RETURN 1600;

-- Steps that are measured apart may be written a little differently when they are together. This allows for one seam.
CREATE FUNCTION turnlog._seam_bytes() RETURNS int
LANGUAGE sql IMMUTABLE
RETURN 64;

CREATE FUNCTION turnlog._anchor_spacing(budget bigint, base bigint) RETURNS bigint
LANGUAGE sql IMMUTABLE
RETURN greatest((budget - base) / 4, 1);

-- The cut that lets the anchor's own results give way, from the largest down, until a span fits or none is left.
CREATE FUNCTION turnlog._without_large_results(
    f turnlog.frame, cut turnlog.cut, anchor bigint, span int8multirange, room bigint
) RETURNS turnlog.cut
LANGUAGE plpgsql STABLE AS $$
BEGIN
    cut.large_step := anchor;
    cut.max_result := least(greatest(room, 0), turnlog._max_payload());
    WHILE cut.max_result > 0 AND turnlog._size_of(turnlog._with_cut(f, cut), span) > room LOOP
        cut.max_result := cut.max_result / 2;
    END LOOP;
    RETURN cut;
END
$$;

-- Where the latest of these steps that fit the room begin, and what they take. NULLs if none does.
-- A turn before the anchor's stays or goes whole, and the anchor's own step by step.
CREATE FUNCTION turnlog._latest_that_fit(
    steps bigint[], sizes bigint[], anchor_turn int, room bigint, OUT first_step bigint, OUT bytes bigint
) LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    WITH units AS (
        SELECT CASE WHEN turnlog._turn_of(step) < anchor_turn THEN turnlog._position_of(turnlog._turn_of(step))
                    ELSE step END AS start, size
        FROM unnest(steps, sizes) AS measured (step, size)
    ), tails AS (
        SELECT start, sum(sum(size)) OVER (ORDER BY start DESC) AS from_here_on FROM units GROUP BY start
    )
    SELECT min(start), max(from_here_on) INTO first_step, bytes FROM tails WHERE from_here_on <= room;
END
$$;

-- The step from which on results and media can stay, if they may add spare bytes, and how many they add.
-- NULLs if not even the last step's can. steps and sizes are of the earlier steps with all of those given way.
CREATE FUNCTION turnlog._latest_kept_whole(
    f turnlog.frame, earlier int8multirange, room bigint, steps bigint[], sizes bigint[], spare bigint,
    OUT first_step bigint, OUT added_bytes bigint
) LANGUAGE plpgsql STABLE AS $$
BEGIN
    WITH both_ways (step, size, is_whole) AS (
        SELECT whole.step, whole.bytes, true FROM turnlog._last_sizes(f, earlier, room) whole
        UNION ALL
        SELECT cleared.step, -cleared.size, false FROM unnest(steps, sizes) AS cleared (step, size)
    ), tails AS (
        SELECT step, sum(sum(size)) OVER (ORDER BY step DESC) AS added, bool_or(is_whole) AS was_measured_whole
        FROM both_ways GROUP BY step
    )
    SELECT step, added INTO first_step, added_bytes FROM tails
    WHERE was_measured_whole AND added <= spare ORDER BY step LIMIT 1;
END
$$;

-- Adds to a cut whatever must give way in the earlier steps for them to fit the room, and says what they then take.
CREATE FUNCTION turnlog._fit_earlier_steps(
    f turnlog.frame, INOUT cut turnlog.cut, anchor bigint, earlier int8multirange, room bigint, OUT bytes bigint
) LANGUAGE plpgsql STABLE AS $$
DECLARE
    anchor_turn int := turnlog._turn_of(anchor);
    steps bigint[];
    sizes bigint[];
    kept record;
BEGIN
    cut.cleared_until := anchor;
    SELECT array_agg(s.step), array_agg(s.bytes), coalesce(sum(s.bytes), 0) INTO steps, sizes, bytes
    FROM turnlog._last_sizes(turnlog._with_cut(f, cut), earlier, room) s;
    IF bytes > room THEN -- even with no results and no media
        kept := turnlog._latest_that_fit(steps, sizes, anchor_turn, room);
        cut.first_step := coalesce(
            kept.first_step, CASE WHEN anchor > cut.question THEN anchor ELSE turnlog._position_of(anchor_turn) END);
        bytes := coalesce(kept.bytes, 0);
    ELSE
        kept := turnlog._latest_kept_whole(f, earlier, room, steps, sizes, room - bytes);
        cut.cleared_until := coalesce(kept.first_step, anchor);
        bytes := bytes + coalesce(kept.added_bytes, 0);
    END IF;
END
$$;

-- The plan of a conversation that has no anchor yet: only what stands before turn 1 has been measured.
CREATE FUNCTION turnlog._first_plan(f turnlog.frame) RETURNS turnlog.plan
LANGUAGE plpgsql STABLE AS $$
DECLARE
    plan turnlog.plan;
BEGIN
    plan.base := turnlog._size_of(f, turnlog._whole_turns(0, 0));
    plan.anchor := turnlog._summary_step();
    plan.weight := 0;
    plan.whole_bytes := plan.base;
    plan.cut_bytes := plan.base;
    RETURN plan;
END
$$;

-- Makes the cut for a plan's anchor, and measures the context through it with and without that cut.
-- is_last: no later step has a message. A stream or a failure after the anchor then counts with it, and the two may
-- take all of the budget.
CREATE FUNCTION turnlog._plan_at_anchor(f turnlog.frame, plan turnlog.plan, budget bigint, is_last boolean)
RETURNS turnlog.plan
LANGUAGE plpgsql STABLE AS $$
DECLARE
    spacing bigint := turnlog._anchor_spacing(budget, plan.base);
    turn turnlog.turns := turnlog._turn_at(f.task_id, turnlog._turn_of(plan.anchor));
    question bigint := turnlog._position_of(turn.turn_no, turn.seq);
    staying int8multirange := turnlog._question_steps(question)
        + turnlog._positions(plan.anchor, CASE WHEN is_last THEN upper(f.shown) ELSE plan.anchor + 1 END);
    earlier int8multirange := turnlog._positions(turnlog._position_of(1), plan.anchor) - staying;
    staying_bytes bigint := plan.base + turnlog._size_of(f, staying);
    max_staying bigint := budget - CASE WHEN is_last THEN 0 ELSE spacing END;
    cut turnlog.cut;
    room bigint;
    fit record;
BEGIN
    SELECT staying_bytes + coalesce(sum(s.bytes), 0) INTO plan.whole_bytes
    FROM turnlog._last_sizes(f, earlier, budget - staying_bytes) s;
    IF plan.whole_bytes <= budget - spacing THEN
        plan.cut := NULL;
        plan.cut_bytes := plan.whole_bytes;
        RETURN plan;
    END IF;
    cut.question := question;
    IF staying_bytes > max_staying THEN
        cut := turnlog._without_large_results(f, cut, plan.anchor, staying, max_staying - plan.base);
        staying_bytes := plan.base + turnlog._size_of(turnlog._with_cut(f, cut), staying);
    END IF;
    room := budget - staying_bytes;
    room := room - least(spacing, room / 2); -- the later steps get their quarter, but no more than half of what is left
    fit := turnlog._fit_earlier_steps(f, cut, plan.anchor, earlier, room);
    plan.cut := fit.cut;
    plan.cut_bytes := staying_bytes + fit.bytes;
    RETURN plan;
END
$$;

-- Moves a plan's anchor and weight on to the latest anchor; the rest of the plan is then out of date. last_step is the
-- last that has a message, or NULL if none after the old anchor does. This reads no payload.
CREATE FUNCTION turnlog._next_anchor(f turnlog.frame, INOUT plan turnlog.plan, spacing bigint, OUT last_step bigint)
LANGUAGE plpgsql STABLE AS $$
DECLARE
    task text := f.task_id;
    before bigint := plan.weight;
    latest bigint[]; -- {anchor, weight}, so that one max finds both
BEGIN
    SELECT max(ARRAY[step, running]) FILTER (WHERE running / spacing > (running - weight) / spacing), max(step)
    INTO latest, last_step
    FROM (SELECT m.step, m.weight, (before + sum(m.weight) OVER (ORDER BY m.step))::bigint AS running
          FROM unnest(f.shown - turnlog._positions(0, plan.anchor + 1)) AS span, LATERAL (
              SELECT s.step, coalesce(sum(s.bytes + coalesce(s.media::bigint * f.media_cost, 0)), 0)::bigint AS weight
              FROM turnlog._stored_messages s
              WHERE s.task_id = task AND s.step >= lower(span) AND s.step < upper(span)
                AND turnlog._was_there(s.seq, f.seq)
              GROUP BY s.step) m) AS weighed;
    plan.anchor := coalesce(latest[1], plan.anchor);
    plan.weight := coalesce(latest[2], plan.weight);
END
$$;

-- Whether a frame fits with no cut. The sum of its parts decides, unless a few seams could tip the balance.
CREATE FUNCTION turnlog._fits_whole(f turnlog.frame, measured_apart bigint, budget bigint) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN CASE WHEN abs(measured_apart - budget) > 8 * turnlog._seam_bytes() THEN measured_apart < budget
                ELSE turnlog._size_of(f, f.shown) <= budget END;
END
$$;

-- Cuts a frame to a budget. held is NULL, or a plan made earlier for an anchor up to which nothing has changed.
CREATE FUNCTION turnlog._within_budget(f turnlog.frame, budget bigint, held turnlog.plan) RETURNS turnlog.frame
LANGUAGE plpgsql STABLE AS $$
DECLARE
    plan turnlog.plan := CASE WHEN held.base IS NULL THEN turnlog._first_plan(f) ELSE held END;
    next record := turnlog._next_anchor(f, plan, turnlog._anchor_spacing(budget, plan.base));
    later_bytes bigint := 0; -- of the steps after the anchor
    outgrown bigint;         -- the one of those with which the whole no longer fitted
BEGIN
    f.plan := plan;
    IF (next.plan).anchor = next.last_step THEN
        -- This plan is not the one that a later read makes for the same anchor, so no cursor may carry it.
        plan := turnlog._plan_at_anchor(f, next.plan, budget, is_last => true);
    ELSIF (next.plan).anchor > plan.anchor THEN
        plan := turnlog._plan_at_anchor(f, next.plan, budget, is_last => false);
        f.plan := plan;
    END IF;
    IF plan.anchor IS DISTINCT FROM next.last_step THEN
        SELECT coalesce(max(running), 0), min(step) FILTER (WHERE plan.whole_bytes + running > budget)
        INTO later_bytes, outgrown
        FROM (SELECT s.step, sum(s.bytes) OVER (ORDER BY s.step) AS running
              FROM turnlog._step_sizes(turnlog._narrowed(f, f.shown - turnlog._positions(0, plan.anchor + 1))) s) AS later;
    END IF;
    IF turnlog._fits_whole(f, plan.whole_bytes + later_bytes, budget) THEN
        RETURN f;
    ELSIF plan.cut_bytes + later_bytes + turnlog._seam_bytes() > budget AND next.last_step > plan.anchor THEN
        -- The later steps take more room in this format than they do as stored, so this read cuts at the last one.
        plan.anchor := next.last_step;
        plan := turnlog._plan_at_anchor(f, plan, budget, is_last => true);
        later_bytes := 0;
    END IF;
    IF plan.cut_bytes + later_bytes > budget OR plan.cut IS NULL THEN
        PERFORM turnlog._refuse('invalid_input', format(
            'max_tokens is too small: the instructions, the summary, the question and the last step take %s%% of it',
            ceil(100.0 * (plan.cut_bytes + later_bytes) / budget)));
    END IF;
    f.holds_from := greatest(f.holds_from, plan.anchor, CASE WHEN plan.whole_bytes <= budget THEN outgrown END);
    RETURN turnlog._with_cut(f, plan.cut);
END
$$;

CREATE FUNCTION turnlog._within_tokens(f turnlog.frame, max_tokens int, bytes_per_token real, held turnlog.plan)
RETURNS turnlog.frame
LANGUAGE plpgsql STABLE AS $$
BEGIN
    bytes_per_token := coalesce(bytes_per_token, 3);
    IF max_tokens < 1 OR bytes_per_token NOT BETWEEN 0.1 AND 1000 THEN
        PERFORM turnlog._refuse('invalid_input', 'max_tokens must be at least 1, and bytes_per_token from 0.1 to 1000');
    END IF;
    f.media_cost := turnlog._tokens_for_media() * bytes_per_token;
    RETURN turnlog._within_budget(f, greatest(floor(max_tokens * bytes_per_token::numeric), 1)::bigint, held);
END
$$;
