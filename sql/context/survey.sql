-- Which steps of a frame must be rendered, and what that needs to know. The others are translated, or sent as stored.
CREATE TYPE turnlog.survey AS (
    steps      int8multirange, -- all that are rendered
    own        int8multirange, -- those of them that need it themselves, and not just as another's neighbours
    translated int8multirange, -- the others in this range go through translate
    hidden     int4multirange, -- seqs of the messages, streams and failures that are hidden
    stale      int4multirange, -- seqs of replies whose signed reasoning no longer holds
    hosts      int8multirange  -- steps that have a guest
);

-- Whether a repair counts in a read up to some event. What was redacted is hidden in a read of the past too.
-- A later guest has closed a call that was open then, so its host must be rendered.
CREATE FUNCTION turnlog._repair_applies(reason text, since int, up_to int) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN turnlog._was_there(since, up_to) OR reason IN ('redacted', 'guest');

-- Whether the event at at_seq had been retracted, redacted or discarded by up_to. A rewind does not count.
CREATE FUNCTION turnlog._is_hidden(task text, in_step bigint, at_seq int, up_to int) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (SELECT FROM turnlog.repairs r
                   WHERE r.task_id = task AND r.step = in_step AND r.seq = at_seq
                     AND turnlog._hides(r.reason) AND turnlog._repair_applies(r.reason, r.since, up_to));
END
$$;

-- What the projections record of a step, whatever the reader asks for.
CREATE VIEW turnlog._recorded_repairs AS
SELECT task_id, step, seq, since, reason FROM turnlog.repairs
UNION ALL
(SELECT task_id, step, seq, seq, 'open call' FROM turnlog.calls WHERE result_seq IS NULL ORDER BY task_id, step);

-- The steps that this frame cannot send as stored, though another could: they have gained a message since the
-- time being read, or have something that gives way. Instructions and turn 0 need their neighbours.
CREATE FUNCTION turnlog._steps_to_adapt(
    f turnlog.frame, OUT steps int8multirange, OUT need_neighbours int8multirange
) LANGUAGE plpgsql STABLE AS $$
DECLARE
    task text := f.task_id;
    up_to int := f.seq;
    cleared int8multirange := f.cleared;
BEGIN
    -- A range reaches to the next step, so that steps in a row make one. A later message that completed a stream
    -- brings that stream's step back.
    SELECT range_agg(int8range(step, greatest(next_step, step + 1)))
               + coalesce(range_agg(turnlog._only_step(row_position)) FILTER (WHERE seq > up_to), '{}') * f.shown,
           range_agg(turnlog._only_step(step)) FILTER (WHERE role = 'system' OR step < turnlog._position_of(1))
    INTO steps, need_neighbours
    FROM unnest(f.shown) AS span, LATERAL (
        SELECT l.step, l.seq, l.role, l.event_type, coalesce(l.row_position, l.step) AS row_position,
               lead(l.step) OVER (ORDER BY l.step, l.seq) AS next_step,
               l.seq > up_to OR (l.role = 'tool' OR l.media > 0) AND l.step <@ cleared AS must_adapt
        FROM turnlog.trace_events l WHERE l.task_id = task AND l.step >= lower(span) AND l.step < upper(span)) e
    -- A later retraction has removed the line and the calls that translating would read.
    WHERE must_adapt AND (role IS NOT NULL OR event_type = 'retracted');
END
$$;

-- The steps with a message that the gate replaces by a placeholder.
CREATE FUNCTION turnlog._gated_steps(f turnlog.frame) RETURNS int8multirange
LANGUAGE plpgsql STABLE AS $$
DECLARE
    task text := f.task_id;
BEGIN
    RETURN (
        SELECT range_agg(turnlog._only_step(gated.step)) FROM unnest(f.shown) AS span, LATERAL (
            SELECT e.step FROM turnlog.trace_events e
            WHERE e.task_id = task AND e.step >= lower(span) AND e.step < upper(span)
              AND e.message_type IS NOT NULL AND e.role IS NOT NULL
              AND (SELECT t.gated FROM turnlog._gated_transcript t
                   WHERE t.task_id = task
                     AND t.position = turnlog._own_position(e.role, e.turn_no, e.seq, e.row_position))
            ORDER BY e.step) AS gated);
END
$$;

-- These steps with the one before and the one after each run of them, for the rules that look across steps.
-- Neighbours are chosen among the candidates, and all in between comes too. only_replies: a neighbour itself comes
-- only if it has a reply on that side.
CREATE FUNCTION turnlog._with_neighbours(
    task text, steps int8multirange, candidates int8multirange, only_replies boolean
) RETURNS int8multirange
LANGUAGE plpgsql STABLE AS $$
DECLARE
    run int8range;
    before turnlog.context_tail;
    after record;
    reach int8range[];
BEGIN
    FOR run IN SELECT unnest(steps) LOOP
        before := turnlog._last_stored(task, candidates * turnlog._positions(0, lower(run)));
        after := turnlog._first_stored(task, candidates - turnlog._positions(0, upper(run)));
        -- Where there is no neighbour, the bound is NULL, and the range is open on that side.
        reach := reach || int8range(before.resume + (only_replies AND before.awaits_reply)::int,
                                    after.step + (NOT only_replies OR after.role = 'assistant')::int);
    END LOOP;
    RETURN (SELECT range_agg(span) FROM unnest(reach) AS span);
END
$$;

-- whole is what the request shows, of which the caller may hold all before f.shown.
CREATE FUNCTION turnlog._survey(f turnlog.frame, whole int8multirange) RETURNS turnlog.survey
LANGUAGE plpgsql STABLE AS $$
DECLARE
    task text := f.task_id;
    shown int8multirange := f.shown;
    needs turnlog.survey;
    need_neighbours int8multirange;
    more record;
BEGIN
    SELECT coalesce(range_agg(turnlog._only_step(r.step)), '{}'),
           range_agg(int4range(r.seq, r.seq + 1)) FILTER (WHERE turnlog._hides(r.reason)),
           range_agg(turnlog._only_step(r.step)) FILTER (WHERE r.reason = 'guest'),
           coalesce(range_agg(turnlog._only_step(r.step)) FILTER (
               WHERE r.reason IN ('instruction', 'retracted', 'redacted') OR r.step < turnlog._position_of(1)), '{}')
    INTO needs.own, needs.hidden, needs.hosts, need_neighbours
    FROM turnlog._recorded_repairs r
    WHERE r.task_id = task AND r.step >= lower(shown) AND r.step < upper(shown) AND r.step <@ shown
      AND turnlog._repair_applies(r.reason, r.since, f.seq) AND (r.reason <> 'marks' OR f.marks ? r.seq::text);
    IF f.is_past OR f.cleared && shown THEN
        more := turnlog._steps_to_adapt(f);
        needs.own := needs.own + coalesce(more.steps, '{}');
        need_neighbours := need_neighbours + coalesce(more.need_neighbours, '{}');
    END IF;
    IF (f.cut).large_step <@ shown THEN
        needs.own := needs.own + int8multirange(turnlog._only_step((f.cut).large_step));
    END IF;
    IF cardinality(f.gates) > 1 THEN -- the task has messages with a type
        needs.own := needs.own + coalesce(turnlog._gated_steps(f), '{}');
    END IF;
    IF f.has_signed THEN
        more := turnlog._stale_replies(f, whole);
        needs.stale := coalesce(more.seqs, '{}');
        IF NOT isempty(needs.own) THEN -- every step with two replies is among these
            needs.stale := needs.stale + coalesce(turnlog._stale_within(f, needs.own), '{}');
        END IF;
        needs.own := needs.own + coalesce(more.steps, '{}');
    END IF;
    needs.translated := '{}';
    needs.steps := '{}';
    IF f.is_mixed THEN
        more := turnlog._foreign_steps(f);
        needs.own := needs.own + more.own;
        need_neighbours := need_neighbours + more.need_neighbours;
        needs.steps := more.also;
        needs.translated := more.translated;
    END IF;
    needs.steps := needs.steps + needs.own;
    IF (f.rules).alternates THEN -- any of them may have to join a message of the same side next to it
        need_neighbours := needs.own + turnlog._summary_span(f);
    ELSIF (f.rules).joins_replies AND NOT isempty(needs.own) THEN
        needs.steps := needs.steps + shown * turnlog._with_neighbours(task, needs.own, shown, only_replies => true);
    END IF;
    IF NOT isempty(need_neighbours) THEN
        -- A rendered step may come to nothing, so it is no neighbour, unless it gets neighbours of its own.
        needs.steps := needs.steps + shown * turnlog._with_neighbours(
            task, need_neighbours, shown - (needs.own - need_neighbours), only_replies => false);
    END IF;
    RETURN needs;
END
$$;
