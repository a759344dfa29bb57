-- Which steps of a frame must be rendered, and what that needs to know. Each reason is a rule that returns a survey of
-- its own, and _survey, at the end, lists them.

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

-- Rule: a step has a row in repairs, or an open call.
CREATE FUNCTION turnlog._steps_in_repair(f turnlog.frame) RETURNS turnlog.survey
LANGUAGE plpgsql STABLE AS $$
DECLARE
    task text := f.task_id;
    shown int8multirange := f.shown;
    needs turnlog.survey := ROW('{}', '{}', '{}', '{}', NULL, NULL, NULL);
BEGIN
    SELECT coalesce(range_agg(turnlog._only_step(r.step)), '{}'),
           range_agg(int4range(r.seq, r.seq + 1)) FILTER (WHERE turnlog._hides(r.reason)),
           range_agg(turnlog._only_step(r.step)) FILTER (WHERE r.reason = 'guest'),
           coalesce(range_agg(turnlog._only_step(r.step)) FILTER (
               WHERE r.reason IN ('instruction', 'retracted', 'redacted') OR r.step < turnlog._position_of(1)), '{}')
    INTO needs.mended, needs.hidden, needs.hosts, needs.exposed
    FROM turnlog._recorded_repairs r
    WHERE r.task_id = task AND r.step >= lower(shown) AND r.step < upper(shown) AND r.step <@ shown
      AND turnlog._repair_applies(r.reason, r.since, f.seq) AND (r.reason <> 'marks' OR f.marks ? r.seq::text);
    RETURN needs;
END
$$;

-- Rule: in a read of the past, a step has gained a message since. A later message that completed a stream brings that
-- stream's step back, and a later retraction has removed the line and the calls that translating would read.
CREATE FUNCTION turnlog._steps_changed_since(f turnlog.frame) RETURNS turnlog.survey
LANGUAGE plpgsql STABLE AS $$
DECLARE
    task text := f.task_id;
    up_to int := f.seq;
    needs turnlog.survey;
BEGIN
    -- A range reaches to the next step, so that steps in a row make one.
    SELECT range_agg(int8range(step, greatest(next_step, step + 1)))
               + range_agg(turnlog._only_step(row_position)) * f.shown,
           range_agg(turnlog._only_step(step)) FILTER (WHERE role = 'system' OR step < turnlog._position_of(1))
    INTO needs.mended, needs.exposed
    FROM unnest(f.shown) AS span, LATERAL (
        SELECT l.step, l.seq, l.role, l.event_type, coalesce(l.row_position, l.step) AS row_position,
               lead(l.step) OVER (ORDER BY l.step, l.seq) AS next_step
        FROM turnlog.trace_events l WHERE l.task_id = task AND l.step >= lower(span) AND l.step < upper(span)) e
    WHERE seq > up_to AND (role IS NOT NULL OR event_type = 'retracted');
    RETURN needs;
END
$$;

-- Rule: a step has a result, a call or media that the cut may shorten.
CREATE FUNCTION turnlog._steps_giving_way(f turnlog.frame) RETURNS turnlog.survey
LANGUAGE plpgsql STABLE AS $$
DECLARE
    task text := f.task_id;
    cut turnlog.cut := f.cut;
    of_all int8multirange := coalesce(f.cleared, '{}') + coalesce((
        SELECT range_agg(turnlog._only_step(step)) FROM unnest(ARRAY[cut.large_step, cut.edge_step]) AS step
        WHERE step IS NOT NULL), '{}');
    of_media int8multirange :=
        turnlog._positions(0, coalesce(cut.media_until + (cut.media_dropped IS NOT NULL)::int, 0));
    needs turnlog.survey;
BEGIN
    SELECT range_agg(int8range(step, greatest(next_step, step + 1))),
           range_agg(turnlog._only_step(step)) FILTER (WHERE role = 'system' OR step < turnlog._position_of(1))
    INTO needs.mended, needs.exposed
    FROM unnest(f.shown * (of_all + of_media)) AS span, LATERAL (
        SELECT l.step, l.role, l.media, lead(l.step) OVER (ORDER BY l.step, l.seq) AS next_step
        FROM turnlog.trace_events l WHERE l.task_id = task AND l.step >= lower(span) AND l.step < upper(span)) e
    WHERE media > 0 OR role = 'tool' AND step <@ of_all;
    RETURN needs;
END
$$;

-- Rule: a step has a message that the gate replaces by a placeholder.
CREATE FUNCTION turnlog._gated_steps(f turnlog.frame) RETURNS turnlog.survey
LANGUAGE plpgsql STABLE AS $$
DECLARE
    task text := f.task_id;
    needs turnlog.survey;
BEGIN
    SELECT range_agg(turnlog._only_step(gated.step)) INTO needs.mended FROM unnest(f.shown) AS span, LATERAL (
        SELECT e.step FROM turnlog.trace_events e
        WHERE e.task_id = task AND e.step >= lower(span) AND e.step < upper(span)
          AND e.message_type IS NOT NULL AND e.role IS NOT NULL
          AND (SELECT t.gated FROM turnlog._gated_transcript t
               WHERE t.task_id = task AND t.position = turnlog._own_position(e.role, e.turn_no, e.seq, e.row_position))
        ORDER BY e.step) AS gated;
    RETURN needs;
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

-- Rule: a step is next to one that is mended, and the format has rules that look across the two.
CREATE FUNCTION turnlog._neighbouring_steps(f turnlog.frame, so_far turnlog.survey) RETURNS turnlog.survey
LANGUAGE plpgsql STABLE AS $$
DECLARE
    exposed int8multirange := so_far.exposed;
    needs turnlog.survey;
BEGIN
    needs.rendered := '{}';
    IF (f.rules).alternates THEN -- any of them may have to join a message of the same side next to it
        exposed := so_far.mended + turnlog._summary_span(f);
    ELSIF (f.rules).joins_replies AND NOT isempty(so_far.mended) THEN
        needs.rendered := f.shown * turnlog._with_neighbours(f.task_id, so_far.mended, f.shown, only_replies => true);
    END IF;
    IF NOT isempty(exposed) THEN
        -- A mended step may come to nothing, so it is no neighbour, unless it gets neighbours of its own.
        needs.rendered := needs.rendered + f.shown * turnlog._with_neighbours(
            f.task_id, exposed, f.shown - (so_far.mended - exposed), only_replies => false);
    END IF;
    RETURN needs;
END
$$;

-- A survey with what one more rule has so_far.
CREATE FUNCTION turnlog._and_also(needs turnlog.survey, more turnlog.survey) RETURNS turnlog.survey
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN ROW(needs.rendered + coalesce(more.rendered, '{}'), needs.mended + coalesce(more.mended, '{}'),
               needs.exposed + coalesce(more.exposed, '{}'), coalesce(more.translated, needs.translated),
               needs.hidden, coalesce(more.stale, needs.stale), needs.hosts);
END
$$;

-- whole is what the request shows, of which the caller may hold all before f.shown.
-- The test before a rule only spares a frame that it cannot apply to.
CREATE FUNCTION turnlog._survey(f turnlog.frame, whole int8multirange) RETURNS turnlog.survey
LANGUAGE plpgsql STABLE AS $$
DECLARE
    needs turnlog.survey := turnlog._steps_in_repair(f);
BEGIN
    IF f.is_past THEN
        needs := turnlog._and_also(needs, turnlog._steps_changed_since(f));
    END IF;
    IF coalesce((f.cut).cleared_until, (f.cut).large_step, (f.cut).media_until) IS NOT NULL THEN
        needs := turnlog._and_also(needs, turnlog._steps_giving_way(f));
    END IF;
    IF cardinality(f.gates) > 1 THEN -- the task has messages with a type
        needs := turnlog._and_also(needs, turnlog._gated_steps(f));
    END IF;
    IF f.has_signed THEN
        needs := turnlog._and_also(needs, turnlog._stale_reasoning(f, whole));
    END IF;
    IF f.is_mixed THEN
        needs := turnlog._and_also(needs, turnlog._foreign_steps(f));
    END IF;
    IF NOT isempty(needs.mended) OR (f.rules).alternates THEN
        needs := turnlog._and_also(needs, turnlog._neighbouring_steps(f, needs));
    END IF;
    needs.rendered := CASE WHEN f.keeps_parts THEN f.shown ELSE needs.rendered + needs.mended END;
    RETURN needs;
END
$$;
