-- Which steps of a frame must be rendered, and what rendering them needs to know. All others are sent as stored.
CREATE TYPE turnlog.survey AS (
    steps  int8multirange,
    own    int8multirange, -- those of them that are not just another's neighbours
    hidden int4multirange, -- seqs
    stale  int4multirange, -- seqs of replies whose signed reasoning no longer holds
    hosts  int8multirange  -- steps that have a guest
);

-- What was redacted is hidden in a read of the past too.
CREATE FUNCTION turnlog.applies(reason text, since int, up_to int) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN turnlog.was_there(since, up_to) OR reason = 'redacted';

CREATE FUNCTION turnlog.is_hidden(task text, in_step bigint, at_seq int, up_to int) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (SELECT FROM turnlog.repairs r
                   WHERE r.task_id = task AND r.step = in_step AND r.seq = at_seq
                     AND turnlog.hides(r.reason) AND turnlog.applies(r.reason, r.since, up_to));
END
$$;

-- What the projections record of a step, whatever the reader asks for.
CREATE VIEW turnlog.recorded_repairs AS
SELECT task_id, step, seq, since, reason FROM turnlog.repairs
UNION ALL
(SELECT task_id, step, seq, seq, 'open call' FROM turnlog.calls WHERE result_seq IS NULL ORDER BY task_id, step);

-- The steps that are in another format, have changed since the time being read, or have something that gives way; and
-- of those, the ones that need their neighbours. A range reaches to the next step, so that steps in a row make one.
CREATE FUNCTION turnlog.unlike_steps(f turnlog.frame, OUT steps int8multirange, OUT in_company int8multirange)
LANGUAGE plpgsql STABLE AS $$
DECLARE
    task text := f.task_id;
    wanted text := f.format;
    takes_plain boolean := (f.rules).takes_plain;
    up_to int := f.seq;
    cleared int8multirange := f.cleared;
BEGIN
    SELECT range_agg(int8range(step, greatest(next_step, step + 1)))
               + coalesce(range_agg(turnlog.only_step(row_position)) FILTER (WHERE seq > up_to), '{}') * f.shown,
           range_agg(turnlog.only_step(step)) FILTER (WHERE role = 'system' OR step < turnlog.position_of(1))
    INTO steps, in_company
    FROM unnest(f.shown) AS span, LATERAL (
        SELECT l.step, l.seq, l.role, coalesce(l.row_position, l.step) AS row_position,
               lead(l.step) OVER (ORDER BY l.step, l.seq) AS next_step,
               l.seq > up_to OR CASE WHEN l.plain THEN NOT takes_plain ELSE l.format <> wanted END
                   OR (l.role = 'tool' OR l.media > 0) AND l.step <@ cleared AS is_unlike
        FROM turnlog.trace_events l WHERE l.task_id = task AND l.step >= lower(span) AND l.step < upper(span)) e
    WHERE is_unlike AND role IS NOT NULL;
END
$$;

CREATE FUNCTION turnlog.gated_steps(f turnlog.frame) RETURNS int8multirange
LANGUAGE plpgsql STABLE AS $$
DECLARE
    task text := f.task_id;
BEGIN
    RETURN (
        SELECT range_agg(turnlog.only_step(gated.step)) FROM unnest(f.shown) AS span, LATERAL (
            SELECT e.step FROM turnlog.trace_events e
            WHERE e.task_id = task AND e.step >= lower(span) AND e.step < upper(span)
              AND e.message_type IS NOT NULL AND e.role IS NOT NULL
              AND (SELECT t.gated FROM turnlog.gated_transcript t
                   WHERE t.task_id = task AND t.position = turnlog.own_position(e.role, e.turn_no, e.seq, e.row_position))
            ORDER BY e.step) AS gated);
END
$$;

-- Signed reasoning holds only if all before it is what its model saw: the same window, summary and gate, and no event
-- that came later. whole is what the request shows, of which the caller may hold all before f.shown.
CREATE FUNCTION turnlog.stale_replies(
    f turnlog.frame, whole int8multirange, OUT steps int8multirange, OUT seqs int4multirange
) LANGUAGE plpgsql STABLE AS $$
DECLARE
    task text := f.task_id;
    earlier int := 0; -- the latest event in what the caller holds, as far as it can matter
BEGIN
    IF NOT f.at_start THEN
        SELECT max(e.seq) INTO earlier FROM turnlog.trace_events e
        WHERE e.task_id = task AND e.step < lower(f.shown) AND e.step <@ whole AND e.event_type <> 'delta'
          AND e.seq > (SELECT min((seen ->> 'seq')::int) FROM (
                  SELECT s.seen FROM turnlog.trace_events s
                  WHERE s.task_id = task AND s.step >= lower(f.shown) AND s.step < upper(f.shown) AND s.signed
                  ORDER BY s.step) AS replies);
    END IF;
    SELECT range_agg(turnlog.only_step(step)), range_agg(int4range(seq, seq + 1)) INTO steps, seqs
    FROM (SELECT step, seq, seen, max(seq) OVER (ORDER BY step RANGE BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING) AS latest
          FROM unnest(f.shown) AS span, LATERAL (
              (SELECT e.step, e.seq, CASE WHEN e.signed AND e.format = f.format THEN e.seen END AS seen
              FROM turnlog.trace_events e
              WHERE e.task_id = task AND e.step >= lower(span) AND e.step < upper(span) AND e.event_type <> 'delta'
                AND (e.seq <= f.seq OR e.event_type = 'redacted') ORDER BY e.step)
              UNION ALL
              SELECT r.step, r.since, NULL FROM turnlog.repairs r
              WHERE r.task_id = task AND r.step >= lower(span) AND r.step < upper(span)
                AND r.reason IN ('guest', 'stream') AND r.since <= f.seq) AS events) AS placed
    WHERE seen IS NOT NULL AND NOT turnlog.saw_the_same(
        json_populate_record(NULL::turnlog.cursor, seen), step, greatest(latest, earlier, f.changed_seq, 0),
        f.format, f.cut, f.holds_from, f.gates);
END
$$;

-- A reply that named no cursor is taken to have been read with the present arguments.
CREATE FUNCTION turnlog.saw_the_same(
    seen turnlog.cursor, step bigint, latest int, format text, cut turnlog.cut, holds_from bigint, gates bigint[]
) RETURNS boolean
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN seen.seq >= latest AND seen.gate = ANY (gates)
       AND CASE WHEN seen.format IS NULL THEN step > holds_from
                ELSE seen.format = format AND turnlog.cut_alike(step, seen.cut, cut) END;
END
$$;

-- The first step with a message among these positions. It leaps from range to range, and reads nothing in between.
CREATE FUNCTION turnlog.first_stored(task text, within int8multirange) RETURNS bigint
LANGUAGE plpgsql STABLE AS $$
DECLARE
    step bigint;
BEGIN
    WHILE NOT isempty(within) LOOP
        SELECT m.step INTO step FROM turnlog.stored_messages m
        WHERE m.task_id = task AND m.step >= lower(within) AND m.step < upper(within) ORDER BY m.step LIMIT 1;
        IF step IS NULL OR step <@ within THEN
            RETURN step;
        END IF;
        within := within - turnlog.positions(0, step);
    END LOOP;
    RETURN NULL;
END
$$;

-- These steps with the one before and the one after each run of them, for the rules that look across steps.
CREATE FUNCTION turnlog.with_neighbours(task text, shown int8multirange, steps int8multirange) RETURNS int8multirange
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN shown * (
        SELECT range_agg(int8range(
            (turnlog.last_stored(task, shown * turnlog.positions(0, lower(run)))).resume,
            turnlog.first_stored(task, shown - turnlog.positions(0, upper(run))), '[]'))
        FROM unnest(steps) AS run);
END
$$;

-- whole is what the request shows, of which the caller may hold all before f.shown.
CREATE FUNCTION turnlog.survey(f turnlog.frame, whole int8multirange) RETURNS turnlog.survey
LANGUAGE plpgsql STABLE AS $$
DECLARE
    task text := f.task_id;
    shown int8multirange := f.shown;
    needs turnlog.survey;
    in_company int8multirange; -- steps that are rendered with their neighbours
    more record;
BEGIN
    SELECT coalesce(range_agg(turnlog.only_step(r.step)), '{}'),
           range_agg(int4range(r.seq, r.seq + 1)) FILTER (WHERE turnlog.hides(r.reason)),
           range_agg(turnlog.only_step(r.step)) FILTER (WHERE r.reason = 'guest'),
           coalesce(range_agg(turnlog.only_step(r.step)) FILTER (
               WHERE r.reason IN ('instruction', 'retracted', 'redacted') OR r.step < turnlog.position_of(1)), '{}')
    INTO needs.own, needs.hidden, needs.hosts, in_company
    FROM turnlog.recorded_repairs r
    WHERE r.task_id = task AND r.step >= lower(shown) AND r.step < upper(shown) AND r.step <@ shown
      AND turnlog.applies(r.reason, r.since, f.seq) AND (r.reason <> 'marks' OR f.marks ? r.seq::text);
    IF f.is_mixed OR f.is_past OR f.cleared && shown THEN
        more := turnlog.unlike_steps(f);
        needs.own := needs.own + coalesce(more.steps, '{}');
        in_company := in_company + coalesce(more.in_company, '{}');
    END IF;
    IF (f.cut).large_step <@ shown THEN
        needs.own := needs.own + int8multirange(turnlog.only_step((f.cut).large_step));
    END IF;
    IF cardinality(f.gates) > 1 THEN
        needs.own := needs.own + coalesce(turnlog.gated_steps(f), '{}');
    END IF;
    IF f.has_signed THEN
        more := turnlog.stale_replies(f, whole);
        needs.own := needs.own + coalesce(more.steps, '{}');
        needs.stale := more.seqs;
    END IF;
    IF (f.rules).alternates THEN
        in_company := needs.own + turnlog.summary_span(f);
    END IF;
    needs.steps := CASE WHEN isempty(in_company) THEN needs.own
                        ELSE needs.own + turnlog.with_neighbours(task, shown, in_company) END;
    RETURN needs;
END
$$;
