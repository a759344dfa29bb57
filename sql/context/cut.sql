-- What a window, a budget or a provider's limits leave out. A window sets only first_step, and limits only the last
-- three fields. Turn 0 and the summary are never part of the others.
-- Replies keep a cut as JSON in trace_events.seen, so the name and the meaning of a field must not change.
CREATE TYPE turnlog.cut AS (
    first_step    bigint, -- the steps before this one are left out,
    cleared_until bigint, -- and the results and media of those before this one give way,
    max_arguments int,    -- as do their calls' arguments beyond so many characters,
    question      bigint, -- but for this step and what leads in to it
    edge_step     bigint, -- the step at cleared_until, if it has room for only
    edge_chars    int,    -- so many characters of each result and of each call's arguments
    large_step    bigint, -- the same for an anchor that is too large
    large_chars   int,
    max_result    int,    -- in a cut of revision 0002: large_step's results go whole, if they have more bytes
    media_until   bigint, -- the images and files of the steps before this one give way,
    media_dropped int,    -- and so many of its own, from the first
    media_since   bigint  -- the step that made it so
);

-- Whether a reply in this step, made under one cut, has the same before it under another. They must begin at the same
-- step. In what they clear, and in what they clip, they must agree or else differ only from this step on.
CREATE FUNCTION turnlog._cut_alike(step bigint, one turnlog.cut, other turnlog.cut) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN ((one).first_step, (one).media_until, (one).media_dropped)
       IS NOT DISTINCT FROM ((other).first_step, (other).media_until, (other).media_dropped)
   AND (((one).cleared_until, (one).question) IS NOT DISTINCT FROM ((other).cleared_until, (other).question)
        OR step <= least((one).cleared_until, (other).cleared_until, (one).question, (other).question)
           AND num_nulls((one).cleared_until, (other).cleared_until) = 0)
   AND (one).max_arguments IS NOT DISTINCT FROM (other).max_arguments
   AND (((one).edge_step, (one).edge_chars) IS NOT DISTINCT FROM ((other).edge_step, (other).edge_chars)
        OR step <= least((one).edge_step, (other).edge_step))
   AND (((one).large_step, (one).large_chars, (one).max_result)
        IS NOT DISTINCT FROM ((other).large_step, (other).large_chars, (other).max_result)
        OR step <= least((one).large_step, (other).large_step));

-- What some steps take of a budget; see sizes.sql. step is the first of them.
CREATE TYPE turnlog.measure AS (step bigint, size bigint, mix turnlog.mix);

-- How a budget was last fitted; see budget.sql. A cursor carries it, so that a held read need not work it out again.
CREATE TYPE turnlog.plan AS (
    spacing    bigint, -- a fifth of what turn 0, the summary and all outside the list leave of the budget
    anchor     bigint, -- the step at which the cut was made
    bytes      bigint, -- stored, from turn 1 through the anchor,
    weight     bigint, -- and the size since the last mark. These decide where the next anchor is
    heard      int,    -- no reply after the anchor and up to this event reported more than was estimated
    model      text,   -- whose reports gave the rates
    rates      turnlog.rates,
    whole      turnlog.measure, -- the context through the anchor, with no cut; any size above the budget if it is more
    cut        turnlog.cut,     -- NULL if the whole leaves room for the steps up to the next anchor
    under_cut  turnlog.measure  -- the context through the anchor, with that cut
);

-- The arguments of a read that decide its cut, to tell later why something was left out.
CREATE TYPE turnlog.asked AS (
    last_turns int, max_bytes int, step int, max_tokens int, bytes_per_token real,
    window_start bigint -- the first step of the window that they gave
);

-- A question's step, and those that lead in to it: what its turn has for the model alone before it.
CREATE FUNCTION turnlog._question_steps(question bigint) RETURNS int8multirange
LANGUAGE sql IMMUTABLE
RETURN CASE WHEN question IS NULL THEN '{}'
            ELSE turnlog._positions(turnlog._position_of(turnlog._turn_of(question)), question + 1) END;
