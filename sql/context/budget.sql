-- max_tokens. The oldest results, long arguments and media give way first, then old turns, then old steps of the last.
--
-- So that the cut holds while a conversation grows, it is made only at an anchor (anchors.sql), about once in each
-- fifth of the budget. It leaves that fifth free for the steps that follow, which are sent whole.
--
--   | turn 0, summary | earlier steps | question | earlier steps | anchor | later steps |
--     always stay       may give way    stays      may give way    stays    sent whole
--
-- The question is the one that opens the anchor's turn. Every budget, room and size here is as in sizes.sql.
-- This file reads best from within_tokens, at its end, upwards.

-- Steps that are measured apart may be written a little differently when they are together. This allows for one seam.
CREATE FUNCTION turnlog._seam_bytes() RETURNS int
LANGUAGE sql IMMUTABLE
RETURN 64;

-- How many characters each result and call of a step may keep for a span to fit the room, and what it then takes.
CREATE FUNCTION turnlog._clip_to_fit(
    f turnlog.frame, step bigint, span int8multirange, room bigint, OUT chars int, OUT taken turnlog.measure
) LANGUAGE plpgsql STABLE AS $$
DECLARE
    cut turnlog.cut;
    too_many int := least(2 * greatest(room, 0), turnlog._max_payload());
    tried turnlog.measure;
BEGIN
    cut.large_step := step;
    chars := 0;
    WHILE too_many - chars > greatest(chars / 16, 16) LOOP
        cut.large_chars := (chars + too_many) / 2;
        tried := turnlog._total(turnlog._sizes(turnlog._with_cut(f, cut), span));
        IF tried.size <= room THEN
            chars := cut.large_chars;
            taken := tried;
        ELSE
            too_many := cut.large_chars;
        END IF;
    END LOOP;
    IF chars = 0 THEN
        cut.large_chars := 0;
        taken := turnlog._total(turnlog._sizes(turnlog._with_cut(f, cut), span));
    END IF;
END
$$;

-- Where the latest of these steps that fit the room begin. NULL if none does.
-- A turn before the anchor's stays or goes whole, and the anchor's own step by step.
CREATE FUNCTION turnlog._latest_that_fit(sizes turnlog.measure[], anchor_turn int, room bigint) RETURNS bigint
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN (
        WITH units AS (
            SELECT CASE WHEN turnlog._turn_of(step) < anchor_turn THEN turnlog._position_of(turnlog._turn_of(step))
                        ELSE step END AS start, size
            FROM unnest(sizes)
        ), tails AS (
            SELECT start, sum(sum(size)) OVER (ORDER BY start DESC) AS from_here_on FROM units GROUP BY start
        )
        SELECT min(start) FROM tails WHERE from_here_on <= room);
END
$$;

-- The step from which on nothing need give way, if there is so much to spare once all has. NULL if there is none.
CREATE FUNCTION turnlog._latest_kept_whole(whole turnlog.measure[], cleared turnlog.measure[], spare bigint)
RETURNS bigint
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN (
        WITH both_ways (step, size, is_whole) AS (
            SELECT step, size, true FROM unnest(whole) UNION ALL SELECT step, -size, false FROM unnest(cleared)
        ), tails AS (
            SELECT step, sum(sum(size)) OVER (ORDER BY step DESC) AS added, bool_or(is_whole) AS was_measured_whole
            FROM both_ways GROUP BY step
        )
        SELECT min(step) FROM tails WHERE was_measured_whole AND added <= spare);
END
$$;

-- Adds to a cut whatever must give way in the earlier steps for them to fit the room, and says what they then take.
-- whole has the sizes of enough of them, as they are.
CREATE FUNCTION turnlog._fit_earlier_steps(
    f turnlog.frame, INOUT cut turnlog.cut, anchor bigint, earlier int8multirange, whole turnlog.measure[], room bigint,
    OUT taken turnlog.measure
) LANGUAGE plpgsql STABLE AS $$
DECLARE
    anchor_turn int := turnlog._turn_of(anchor);
    cleared turnlog.measure[];
    edge bigint; -- the last step that has given way
    others turnlog.measure;
    clip record;
BEGIN
    cut.cleared_until := anchor;
    cut.max_arguments := 200;
    cleared := turnlog._last_sizes(turnlog._with_cut(f, cut), earlier, room);
    taken := turnlog._total(cleared);
    IF taken.size > room THEN -- even so
        cut.first_step := coalesce(
            turnlog._latest_that_fit(cleared, anchor_turn, room),
            CASE WHEN anchor > cut.question THEN anchor ELSE turnlog._position_of(anchor_turn) END);
        taken := turnlog._total(cleared, cut.first_step);
        RETURN;
    END IF;
    cut.cleared_until := coalesce(turnlog._latest_kept_whole(whole, cleared, room - taken.size), anchor);
    others := turnlog._total(whole, cut.cleared_until);
    taken := turnlog._total(ARRAY[turnlog._total(cleared, 0, cut.cleared_until), others]);
    edge := (SELECT max(c.step) FROM unnest(cleared) c WHERE c.step < cut.cleared_until);
    IF edge IS NOT NULL AND room - taken.size > room / 20 THEN -- too much to leave unused
        others := turnlog._total(ARRAY[turnlog._total(cleared, 0, edge), others]);
        clip := turnlog._clip_to_fit(
            f, edge, earlier * turnlog._positions(edge, cut.cleared_until), room - others.size);
        IF clip.chars > 0 THEN
            cut.cleared_until := edge;
            cut.edge_step := edge;
            cut.edge_chars := clip.chars;
            taken := turnlog._total(ARRAY[others, clip.taken]);
        END IF;
    END IF;
END
$$;

-- Makes the cut for a plan's anchor, and measures the context through it with and without that cut.
-- is_last: no later step has a message. A stream or a failure after the anchor then counts with it, and the two may
-- take all of the budget.
CREATE FUNCTION turnlog._plan_at_anchor(f turnlog.frame, plan turnlog.plan, budget bigint, is_last boolean)
RETURNS turnlog.plan
LANGUAGE plpgsql STABLE AS $$
DECLARE
    -- What the later steps can take before the next anchor. That is by the first rates, and the model's may be higher.
    reserve bigint := (plan.spacing - plan.weight % plan.spacing) * greatest(1, greatest(
        (f.rates).words, (f.rates).digits, (f.rates).wide, (f.rates).rare) / (turnlog._first_rates()).words);
    turn turnlog.turns := turnlog._turn_at(f.task_id, turnlog._turn_of(plan.anchor));
    question bigint := turnlog._position_of(turn.turn_no, turn.seq);
    staying int8multirange := turnlog._question_steps(question)
        + turnlog._positions(plan.anchor, CASE WHEN is_last THEN upper(f.shown) ELSE plan.anchor + 1 END);
    earlier int8multirange := turnlog._positions(turnlog._position_of(1), plan.anchor) - staying;
    base turnlog.measure := turnlog._total(turnlog._sizes(f, turnlog._whole_turns(0, 0)));
    stays turnlog.measure := turnlog._total(turnlog._sizes(f, staying));
    whole turnlog.measure[] := turnlog._last_sizes(f, earlier, budget - base.size);
    room bigint := budget - base.size - CASE WHEN is_last THEN 0 ELSE reserve END;
    cut turnlog.cut;
    fit record;
BEGIN
    plan.whole := turnlog._total(whole || base || stays);
    IF (plan.whole).size <= budget - reserve THEN
        plan.cut := NULL;
        plan.under_cut := plan.whole;
        RETURN plan;
    END IF;
    cut.question := question;
    IF stays.size > room THEN -- the anchor is clipped, and leaves up to half to the earlier steps
        fit := turnlog._clip_to_fit(f, plan.anchor, staying, greatest(room / 2, room - (turnlog._total(whole)).size));
        cut.large_step := plan.anchor;
        cut.large_chars := fit.chars;
        stays := fit.taken;
    END IF;
    room := budget - base.size - stays.size;
    room := room - least(reserve, room / 2); -- the later steps get their reserve, but no more than half of what is left
    fit := turnlog._fit_earlier_steps(f, cut, plan.anchor, earlier, whole, room);
    plan.cut := fit.cut;
    plan.under_cut := turnlog._total(ARRAY[base, stays, fit.taken]);
    RETURN plan;
END
$$;

-- The plan of a conversation that has no anchor yet: only what stands before turn 1 is measured.
CREATE FUNCTION turnlog._before_any_anchor(f turnlog.frame, plan turnlog.plan, budget bigint) RETURNS turnlog.plan
LANGUAGE plpgsql STABLE AS $$
BEGIN
    plan.whole := turnlog._total(turnlog._sizes(f, turnlog._whole_turns(0, 0)));
    plan.under_cut := plan.whole;
    plan.rates := f.rates;
    plan.spacing := coalesce(plan.spacing, greatest((budget - (plan.whole).size) / 5, 1));
    plan.anchor := turnlog._summary_step();
    plan.bytes := 0;
    plan.weight := 0;
    RETURN plan;
END
$$;

-- Brings a frame's plan up to date with its last anchor and its model. The frame gets the plan's rates, and keeps
-- the plan that a later read may start from: one that is made for the last step is not the one that such a read makes.
CREATE FUNCTION turnlog._current_plan(
    INOUT f turnlog.frame, budget bigint, OUT plan turnlog.plan, OUT last_step bigint
) LANGUAGE plpgsql STABLE AS $$
DECLARE
    mark record := turnlog._next_mark(f, f.plan);
    model text := CASE WHEN f.rates IS NOT NULL THEN turnlog._reporting_model(f) END;
    excess_step bigint;
BEGIN
    last_step := mark.last_step;
    plan := turnlog._next_anchor(f, mark.plan);
    IF model IS NOT NULL THEN
        excess_step := turnlog._last_excess(f, plan);
        plan := CASE WHEN excess_step IS NULL THEN plan ELSE turnlog._next_anchor(f, plan, excess_step) END;
        plan.heard := f.seq;
    END IF;
    IF plan.anchor = (f.plan).anchor AND model IS NOT DISTINCT FROM plan.model THEN
        f.rates := plan.rates;
        f.plan := plan;
        RETURN;
    ELSIF model IS NOT NULL THEN
        f.rates := turnlog._fitted_rates(turnlog._lessons(f, plan.anchor, model));
    END IF;
    plan.model := model;
    plan.rates := f.rates;
    plan := CASE WHEN plan.anchor = turnlog._summary_step() THEN turnlog._before_any_anchor(f, plan, budget)
                 ELSE turnlog._plan_at_anchor(f, plan, budget, (plan.anchor = last_step) IS TRUE) END;
    IF plan.anchor IS DISTINCT FROM last_step THEN
        f.plan := plan;
    END IF;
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

-- Cuts a frame to a budget. Its plan is one made earlier, for an anchor up to which nothing has changed.
CREATE FUNCTION turnlog._within_budget(f turnlog.frame, budget bigint) RETURNS turnlog.frame
LANGUAGE plpgsql STABLE AS $$
DECLARE
    current record := turnlog._current_plan(f, budget);
    plan turnlog.plan := current.plan;
    later turnlog.measure[] := '{}'; -- the steps after the anchor
    outgrown bigint;                 -- the one of those with which the whole no longer fitted
BEGIN
    f := current.f;
    IF plan.anchor IS DISTINCT FROM current.last_step THEN
        later := turnlog._sizes(f, f.shown - turnlog._positions(0, plan.anchor + 1));
    END IF;
    f.estimate := turnlog._total(later || plan.whole);
    IF turnlog._fits_whole(f, (f.estimate).size, budget) THEN
        RETURN f;
    END IF;
    f.estimate := turnlog._total(later || plan.under_cut);
    IF (f.estimate).size + turnlog._seam_bytes() > budget AND current.last_step > plan.anchor THEN
        -- The later steps take more room in this format than they do as stored, so this read cuts at the last one.
        plan.anchor := current.last_step;
        plan := turnlog._plan_at_anchor(f, plan, budget, is_last => true);
        f.estimate := plan.under_cut;
    ELSIF (plan.whole).size <= budget THEN
        SELECT min(step) INTO outgrown
        FROM (SELECT step, sum(size) OVER (ORDER BY step) AS running FROM unnest(later)) s
        WHERE (plan.whole).size + running > budget;
    END IF;
    IF (f.estimate).size > budget OR plan.cut IS NULL THEN
        PERFORM turnlog._refuse('invalid_input', format(
            'max_tokens is too small: what always stays takes %s%% of it. That is the instructions, all else before'
            ' the first user message, the summary, the last question and the last step',
            ceil(100.0 * (f.estimate).size / budget)));
    END IF;
    f.holds_from := greatest(f.holds_from, plan.anchor, outgrown);
    RETURN turnlog._with_cut(f, plan.cut);
END
$$;

-- held is NULL, or a plan made earlier for an anchor up to which nothing has changed.
CREATE FUNCTION turnlog._within_tokens(f turnlog.frame, max_tokens int, bytes_per_token real, held turnlog.plan)
RETURNS turnlog.frame
LANGUAGE plpgsql STABLE AS $$
DECLARE
    budget bigint;
BEGIN
    IF max_tokens < 1 OR bytes_per_token NOT BETWEEN 0.1 AND 1000 THEN
        PERFORM turnlog._refuse('invalid_input', 'max_tokens must be at least 1, and bytes_per_token from 0.1 to 1000');
    END IF;
    f.rates := CASE WHEN bytes_per_token IS NULL THEN turnlog._first_rates() END;
    f.bytes_per_token := coalesce(bytes_per_token, 4);
    budget := greatest(floor(max_tokens * f.bytes_per_token::numeric), 1);
    f.plan := CASE WHEN held.spacing IS NULL THEN turnlog._before_any_anchor(f, NULL, budget) ELSE held END;
    f := turnlog._within_budget(f, budget);
    f.tokens := least(ceil((f.estimate).size / f.bytes_per_token), max_tokens);
    RETURN f;
END
$$;
