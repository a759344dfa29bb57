-- Signed reasoning holds only if all before it is what its model saw: the same window, summary and gate, and no event
-- that came later. A provider refuses any other, so it is stale, and is left out.

-- latest is the last event that has changed anything before the reply's step.
-- A reply that named no cursor is taken to have been read with the present arguments.
CREATE FUNCTION turnlog._saw_the_same(
    seen turnlog.cursor, step bigint, latest int, format text, cut turnlog.cut, holds_from bigint, gates bigint[]
) RETURNS boolean
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN seen.seq >= latest AND seen.gate = ANY (gates)
       AND CASE WHEN seen.format IS NULL THEN step > holds_from
                ELSE seen.format = format AND turnlog._cut_alike(step, seen.cut, cut) END;
END
$$;

-- The streams that are a step of the context, with no message there. One that is blank sends nothing.
CREATE VIEW turnlog._unfinished_streams AS
SELECT t.task_id, t.position AS step FROM turnlog.transcript t WHERE t.message_seq IS NULL AND t.status <> 'blank';

-- The replies in a frame whose reasoning is stale. whole is as for survey.
CREATE FUNCTION turnlog._stale_replies(
    f turnlog.frame, whole int8multirange, OUT steps int8multirange, OUT seqs int4multirange
) LANGUAGE plpgsql STABLE AS $$
DECLARE
    task text := f.task_id;
    earlier int := 0; -- the latest event in what the caller holds, as far as it can matter
BEGIN
    IF NOT f.at_start THEN
        SELECT max(e.seq) INTO earlier FROM turnlog.trace_events e
        WHERE e.task_id = task AND e.step < lower(f.shown) AND e.step <@ whole
          AND (e.event_type <> 'delta'
               OR (SELECT true FROM turnlog._unfinished_streams u WHERE u.task_id = task AND u.step = e.step))
          AND e.seq > (SELECT min((seen ->> 'seq')::int) FROM (
                  SELECT s.seen FROM turnlog.trace_events s
                  WHERE s.task_id = task AND s.step >= lower(f.shown) AND s.step < upper(f.shown) AND s.signed
                  ORDER BY s.step) AS replies);
    END IF;
    WITH changes AS (
        SELECT events.* FROM unnest(f.shown) AS span, LATERAL (
            (SELECT e.step, e.seq, CASE WHEN e.signed AND e.format = f.format THEN e.seen END AS seen
             FROM turnlog.trace_events e
             WHERE e.task_id = task AND e.step >= lower(span) AND e.step < upper(span) AND e.event_type <> 'delta'
               AND (e.seq <= f.seq OR e.event_type = 'redacted') ORDER BY e.step)
            UNION ALL -- a guest's results change their call's step
            SELECT r.step, r.since, NULL FROM turnlog.repairs r
            WHERE r.task_id = task AND r.step >= lower(span) AND r.step < upper(span) AND r.since <= f.seq
              AND (r.reason = 'guest' OR r.reason = 'stream' AND NOT f.is_past
                   AND (SELECT true FROM turnlog._unfinished_streams u WHERE u.task_id = task AND u.step = r.step))
        ) AS events
        UNION ALL
        SELECT stream, turnlog._slot_of(stream), NULL FROM unnest(f.past_streams) AS stream WHERE stream <@ f.shown
        UNION ALL -- an outdated digest came before the reasoning of its own step too
        SELECT d.step - 1, d.since, NULL FROM unnest(f.outdated) d WHERE d.step <@ whole
    )
    SELECT range_agg(turnlog._only_step(step)), range_agg(int4range(seq, seq + 1)) INTO steps, seqs
    FROM (SELECT *, max(seq) OVER (ORDER BY step RANGE BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING) AS latest
          FROM changes) AS placed
    WHERE seen IS NOT NULL AND NOT turnlog._saw_the_same(
        json_populate_record(NULL::turnlog.cursor, seen), step, greatest(latest, earlier, f.changed_seq, 0),
        f.format, f.cut, f.holds_from, f.gates);
END
$$;

-- The same within these steps. Replies in a row share one, as when a model goes on after a pause or a crash.
CREATE FUNCTION turnlog._stale_within(f turnlog.frame, steps int8multirange) RETURNS int4multirange
LANGUAGE plpgsql STABLE AS $$
DECLARE
    task text := f.task_id;
BEGIN
    RETURN (
        SELECT range_agg(int4range(stale.seq, stale.seq + 1)) FROM unnest(steps) AS span, LATERAL (
            SELECT r.step, r.seq, (r.seen ->> 'seq')::int AS made_at, r.seen ->> 'format' IS NOT NULL AS named_cursor
            FROM turnlog.trace_events r
            WHERE r.task_id = task AND r.step >= lower(span) AND r.step < upper(span) AND r.signed
              AND r.seq <> turnlog._slot_of(r.step) AND r.seq <= f.seq
            ORDER BY r.step) AS reply, LATERAL (
            SELECT CASE WHEN e.role = 'assistant' THEN e.seq ELSE reply.seq END AS seq FROM turnlog.trace_events e
            WHERE e.task_id = task AND e.step BETWEEN reply.step AND reply.step AND CASE
                -- A reply of nothing but reasoning was not in its request, and must not come back before it.
                WHEN e.role = 'assistant' THEN reply.named_cursor AND e.seq <= reply.made_at AND e.signed
                    AND e.gist = 'nothing' AND e.seq = turnlog._slot_of(e.step)
                -- Or a message that it saw has since been hidden, or has got a result.
                ELSE e.seq > reply.made_at AND (e.seq <= f.seq OR e.event_type = 'redacted') AND reply.made_at >= CASE
                    WHEN turnlog._takes_away(e.event_type, e.step) THEN e.target_seq
                    WHEN e.role = 'tool' THEN turnlog._ref_seq(e.answers[1]) END END
            ORDER BY e.step) AS stale);
END
$$;

-- The survey's rule, and the one way in to this file. mended has every step with two replies.
CREATE FUNCTION turnlog._stale_reasoning(f turnlog.frame, whole int8multirange, mended int8multirange)
RETURNS turnlog.survey
LANGUAGE plpgsql STABLE AS $$
DECLARE
    across_steps record := turnlog._stale_replies(f, whole);
    needs turnlog.survey;
BEGIN
    needs.mended := across_steps.steps;
    needs.stale := coalesce(across_steps.seqs, '{}');
    IF NOT isempty(mended) THEN
        needs.stale := needs.stale + coalesce(turnlog._stale_within(f, mended), '{}');
    END IF;
    RETURN needs;
END
$$;
