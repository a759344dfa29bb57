-- What a window or a budget leaves out. Turn 0 and the summary are never part of it. A window sets only first_step.
-- Replies keep a cut as JSON in trace_events.seen, so the names of these fields must not change.
CREATE TYPE turnlog.cut AS (
    first_step    bigint, -- the steps before this one are left out,
    cleared_until bigint, -- and the results and media of those before this one give way,
    question      bigint, -- but for this step and what leads in to it
    large_step    bigint, -- the results of this step give way too, if they have more bytes than max_result
    max_result    int
);

-- Whether a reply in this step, made under one cut, has the same before it under another. They must begin at the same
-- step. In what they clear, and in their large results, they must agree or else differ only from this step on.
CREATE FUNCTION turnlog._cut_alike(step bigint, one turnlog.cut, other turnlog.cut) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN (one).first_step IS NOT DISTINCT FROM (other).first_step
   AND (((one).cleared_until, (one).question) IS NOT DISTINCT FROM ((other).cleared_until, (other).question)
        OR step <= least((one).cleared_until, (other).cleared_until, (one).question, (other).question)
           AND num_nulls((one).cleared_until, (other).cleared_until) = 0)
   AND (((one).large_step, (one).max_result) IS NOT DISTINCT FROM ((other).large_step, (other).max_result)
        OR step <= least((one).large_step, (other).large_step));

-- How a budget was last fitted; see budget.sql. A cursor carries it, so that a held read need not work it out again.
CREATE TYPE turnlog.plan AS (
    base        bigint, -- the bytes of turn 0, the summary and all that is outside the list
    anchor      bigint, -- the step at which the cut was made
    weight      bigint, -- the stored bytes from turn 1 through the anchor, which decide where the next one is
    whole_bytes bigint, -- of the context through the anchor, with no cut; any number above the budget if it is more
    cut         turnlog.cut, -- NULL if the whole leaves room for the steps up to the next anchor
    cut_bytes   bigint  -- of the context through the anchor, with that cut
);

-- A question's step, and those that lead in to it: what its turn has for the model alone before it.
CREATE FUNCTION turnlog._question_steps(question bigint) RETURNS int8multirange
LANGUAGE sql IMMUTABLE
RETURN CASE WHEN question IS NULL THEN '{}'
            ELSE turnlog._positions(turnlog._position_of(turnlog._turn_of(question)), question + 1) END;
