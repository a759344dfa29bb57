-- max_tokens. The oldest results and media give way first, then old turns, then old steps of the last turn.
--
-- So that the cut holds while a conversation grows, it is made only at an anchor: a step with which the conversation's
-- stored size passes another quarter of the budget. It leaves that quarter free for the steps that follow, which are
-- sent whole. Anchors depend on the log alone, so every reader makes the same cut.

CREATE FUNCTION turnlog.tokens_for_media() RETURNS int
LANGUAGE sql IMMUTABLE
RETURN 1600;

CREATE FUNCTION turnlog.anchor_spacing(budget bigint, base bigint) RETURNS bigint
LANGUAGE sql IMMUTABLE
RETURN greatest((budget - base) / 4, 1);

-- The cut that lets the results of the anchor's step give way, from the largest down, until a span fits or none is left.
CREATE FUNCTION turnlog.without_large_results(f turnlog.frame, cut turnlog.cut, anchor bigint, span int8multirange, room bigint)
RETURNS turnlog.cut
LANGUAGE plpgsql STABLE AS $$
BEGIN
    cut.large_step := anchor;
    cut.max_result := least(greatest(room, 0), turnlog.max_payload());
    WHILE cut.max_result > 0 AND turnlog.size_of(turnlog.with_cut(f, cut), span) > room LOOP
        cut.max_result := cut.max_result / 2;
    END LOOP;
    RETURN cut;
END
$$;

-- Adds to a cut whatever must give way in the earlier steps for them to fit the room, and says how much they then take.
CREATE FUNCTION turnlog.fitted(
    f turnlog.frame, INOUT cut turnlog.cut, anchor bigint, earlier int8multirange, room bigint, OUT bytes bigint
) LANGUAGE plpgsql STABLE AS $$
DECLARE
    own_turn bigint := turnlog.position_of(turnlog.turn_of(anchor));
    steps bigint[];
    sizes bigint[];
BEGIN
    cut.cleared_until := anchor;
    SELECT array_agg(s.step), array_agg(s.bytes), coalesce(sum(s.bytes), 0) INTO steps, sizes, bytes
    FROM turnlog.last_sizes(turnlog.with_cut(f, cut), earlier, room) s;
    IF bytes > room THEN
        -- An earlier turn goes whole, and the anchor's own step by step.
        SELECT coalesce(min(start), CASE WHEN anchor > cut.question THEN anchor ELSE own_turn END), coalesce(max(running), 0)
        INTO cut.first_step, bytes
        FROM (SELECT start, sum(sum(size)) OVER (ORDER BY start DESC) AS running
              FROM unnest(steps, sizes) AS s (step, size), LATERAL (
                  SELECT CASE WHEN step < own_turn THEN turnlog.position_of(turnlog.turn_of(step)) ELSE step END) AS u (start)
              GROUP BY start) AS units
        WHERE running <= room;
        RETURN;
    END IF;
    -- All of them fit, so the latest keep their results and media for as long as the rest of the room lasts.
    SELECT coalesce(min(step), anchor), bytes + coalesce((array_agg(more ORDER BY step))[1], 0) INTO cut.cleared_until, bytes
    FROM (SELECT step, sum(sum(size)) OVER latest_first AS more, max(sum(size)) OVER latest_first AS most,
                 bool_or(is_whole) AS is_whole
          FROM (SELECT w.step, w.bytes, true FROM turnlog.last_sizes(f, earlier, room) w
                UNION ALL SELECT c.step, -c.size, false FROM unnest(steps, sizes) AS c (step, size)
               ) AS both_ways (step, size, is_whole)
          GROUP BY step WINDOW latest_first AS (ORDER BY step DESC)) AS gains
    WHERE is_whole AND bytes + more <= room;
END
$$;

-- The plan for an anchor. If that is the last step, it has all that comes after it too, and must fit the budget.
CREATE FUNCTION turnlog.planned(f turnlog.frame, plan turnlog.plan, budget bigint, is_last boolean) RETURNS turnlog.plan
LANGUAGE plpgsql STABLE AS $$
DECLARE
    spacing bigint := turnlog.anchor_spacing(budget, plan.base);
    turn turnlog.turns := turnlog.turn_at(f.task_id, turnlog.turn_of(plan.anchor));
    cut turnlog.cut := ROW(NULL, NULL, turnlog.position_of(turn.turn_no, turn.seq), NULL, NULL);
    kept int8multirange := turnlog.question_steps(cut.question)
        + turnlog.positions(plan.anchor, CASE WHEN is_last THEN upper(f.shown) ELSE plan.anchor + 1 END);
    earlier int8multirange := turnlog.positions(turnlog.position_of(1), plan.anchor) - kept;
    fixed bigint := plan.base + turnlog.size_of(f, kept);
    most bigint := budget - CASE WHEN is_last THEN 0 ELSE spacing END;
    fit record;
BEGIN
    plan.whole_bytes := fixed + (SELECT coalesce(sum(s.bytes), 0) FROM turnlog.last_sizes(f, earlier, budget - fixed) s);
    IF plan.whole_bytes <= budget - spacing THEN
        plan.cut := NULL;
        plan.cut_bytes := plan.whole_bytes;
        RETURN plan;
    ELSIF fixed > most THEN
        cut := turnlog.without_large_results(f, cut, plan.anchor, kept, most - plan.base);
        fixed := plan.base + turnlog.size_of(turnlog.with_cut(f, cut), kept);
    END IF;
    fit := turnlog.fitted(f, cut, plan.anchor, earlier, budget - fixed - least(spacing, (budget - fixed) / 2));
    plan.cut := fit.cut;
    plan.cut_bytes := fixed + fit.bytes;
    RETURN plan;
END
$$;

-- Moves a plan's anchor on to the latest, and finds the last step. Neither reads a payload.
CREATE FUNCTION turnlog.next_anchor(f turnlog.frame, INOUT plan turnlog.plan, spacing bigint, OUT last_step bigint)
LANGUAGE plpgsql STABLE AS $$
DECLARE
    task text := f.task_id;
    before bigint := plan.weight;
    latest bigint[];
BEGIN
    SELECT max(ARRAY[step, running]) FILTER (WHERE running / spacing > (running - weight) / spacing), max(step)
    INTO latest, last_step
    FROM (SELECT m.step, m.weight, (before + sum(m.weight) OVER (ORDER BY m.step))::bigint AS running
          FROM unnest(f.shown - turnlog.positions(0, plan.anchor + 1)) AS span, LATERAL (
              SELECT s.step, coalesce(sum(s.bytes + coalesce(s.media::bigint * f.media_cost, 0)), 0)::bigint AS weight
              FROM turnlog.stored_messages s
              WHERE s.task_id = task AND s.step >= lower(span) AND s.step < upper(span)
                AND turnlog.was_there(s.seq, f.seq)
              GROUP BY s.step) m) AS weighed;
    plan.anchor := coalesce(latest[1], plan.anchor);
    plan.weight := coalesce(latest[2], plan.weight);
END
$$;

-- Cuts a frame to a budget of bytes. held is a plan made earlier for an anchor up to which nothing has changed.
CREATE FUNCTION turnlog.within_budget(f turnlog.frame, budget bigint, held turnlog.plan) RETURNS turnlog.frame
LANGUAGE plpgsql STABLE AS $$
DECLARE
    base bigint := coalesce(held.base, turnlog.size_of(f, turnlog.whole_turns(0, 0)));
    plan turnlog.plan := CASE WHEN held.base IS NULL THEN ROW(base, turnlog.summary_step(), 0, base, NULL, base)::turnlog.plan
                              ELSE held END;
    next record := turnlog.next_anchor(f, plan, turnlog.anchor_spacing(budget, base));
    since bigint := 0; -- the bytes of the steps after the anchor
    outgrown bigint;   -- the step with which the whole no longer fitted
BEGIN
    IF (next.plan).anchor > plan.anchor THEN
        plan := turnlog.planned(f, next.plan, budget, (next.plan).anchor = next.last_step);
    END IF;
    f.plan := plan;
    IF plan.anchor IS DISTINCT FROM next.last_step THEN
        SELECT coalesce(max(running), 0), min(step) FILTER (WHERE plan.whole_bytes + running > budget) INTO since, outgrown
        FROM (SELECT s.step, sum(s.bytes) OVER (ORDER BY s.step) AS running
              FROM turnlog.step_sizes(turnlog.part_of(f, f.shown - turnlog.positions(0, plan.anchor + 1))) s) AS later;
    END IF;
    IF turnlog.fits_whole(f, plan.whole_bytes + since, budget) THEN
        RETURN f;
    ELSIF plan.cut_bytes + since + turnlog.seam_bytes() > budget AND next.last_step > plan.anchor THEN
        plan.anchor := next.last_step; -- these steps take more room in this format than they do as stored
        plan := turnlog.planned(f, plan, budget, true);
        since := 0;
    END IF;
    IF plan.cut_bytes + since > budget OR plan.cut IS NULL THEN
        PERFORM turnlog.refuse('invalid_input', format(
            'max_tokens is too small: the instructions, the summary, the question and the last step take %s%% of it',
            ceil(100.0 * (plan.cut_bytes + since) / budget)));
    END IF;
    f.holds_from := greatest(f.holds_from, plan.anchor, CASE WHEN plan.whole_bytes <= budget THEN outgrown END);
    RETURN turnlog.with_cut(f, plan.cut);
END
$$;

-- Steps that are measured apart may be written a little differently when they are together.
CREATE FUNCTION turnlog.seam_bytes() RETURNS int
LANGUAGE sql IMMUTABLE
RETURN 64;

CREATE FUNCTION turnlog.fits_whole(f turnlog.frame, measured_apart bigint, budget bigint) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN CASE WHEN abs(measured_apart - budget) > 8 * turnlog.seam_bytes() THEN measured_apart < budget
                ELSE turnlog.size_of(f, f.shown) <= budget END;
END
$$;

CREATE FUNCTION turnlog.within_tokens(f turnlog.frame, max_tokens int, bytes_per_token real, held turnlog.plan)
RETURNS turnlog.frame
LANGUAGE plpgsql STABLE AS $$
BEGIN
    bytes_per_token := coalesce(bytes_per_token, 3);
    IF max_tokens < 1 OR bytes_per_token NOT BETWEEN 0.1 AND 1000 THEN
        PERFORM turnlog.refuse('invalid_input', 'max_tokens must be at least 1, and bytes_per_token from 0.1 to 1000');
    END IF;
    f.media_cost := turnlog.tokens_for_media() * bytes_per_token;
    RETURN turnlog.within_budget(f, greatest(floor(max_tokens * bytes_per_token::numeric), 1)::bigint, held);
END
$$;
