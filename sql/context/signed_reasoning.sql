-- Signed reasoning holds only if all before it is what its model saw: the same window, summary and gate, and no event
-- that came later. A provider refuses any other, so it is stale, and is left out.

-- What of trace_events.seen bears on that. The rest of a cursor would take longer to read.
CREATE TYPE turnlog.sight AS (seq int, format text, gate bigint, cut turnlog.cut);

-- latest is the last event that has changed anything before the reply.
-- A reply that named no cursor is taken to have been read with the present arguments.
CREATE FUNCTION turnlog._saw_the_same(
    seen turnlog.sight, step bigint, latest int, format text, cut turnlog.cut, holds_from bigint, gates bigint[]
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

-- Replies in a row share a step, as when a model goes on after a pause or a crash. This is the last event that has
-- changed what one of them saw of its own step: a message there has been hidden, or has got a result. If the first is
-- nothing but reasoning, it is a later reply that was made without it, before which it must not come back.
CREATE FUNCTION turnlog._latest_in_step(task text, in_step bigint, reply int, seen json, up_to int) RETURNS int
LANGUAGE plpgsql STABLE AS $$
DECLARE
    made_at int := seen ->> 'seq';
    latest int;
BEGIN
    SELECT max(seq) INTO latest FROM (
        SELECT e.seq FROM turnlog.trace_events e
        WHERE e.task_id = task AND e.step BETWEEN in_step AND in_step
          AND (turnlog._was_there(e.seq, up_to) OR e.event_type = 'redacted') AND CASE
            WHEN reply = turnlog._slot_of(in_step)
                THEN e.signed AND e.seen ->> 'format' IS NOT NULL AND (e.seen ->> 'seq')::int >= reply
            WHEN turnlog._takes_away(e.event_type, e.step) THEN e.target_seq <= made_at
            WHEN e.role = 'tool' THEN turnlog._ref_seq(e.answers[1]) <= made_at END
        ORDER BY e.step) AS changes;
    RETURN latest;
END
$$;

-- The survey's rule, and the one place where reasoning is judged. whole is as for survey.
CREATE FUNCTION turnlog._stale_reasoning(f turnlog.frame, whole int8multirange) RETURNS turnlog.survey
LANGUAGE plpgsql STABLE AS $$
DECLARE
    task text := f.task_id;
    earlier int := 0; -- the latest event in what the caller holds, as far as it can matter
    needs turnlog.survey;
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
            (SELECT e.step, e.seq, CASE WHEN e.signed AND e.format = f.format THEN e.seen END AS seen, e.gist
             FROM turnlog.trace_events e
             WHERE e.task_id = task AND e.step >= lower(span) AND e.step < upper(span) AND e.event_type <> 'delta'
               AND (e.seq <= f.seq OR e.event_type = 'redacted') ORDER BY e.step)
            UNION ALL -- a guest's results change their call's step
            SELECT r.step, r.since, NULL, NULL FROM turnlog.repairs r
            WHERE r.task_id = task AND r.step >= lower(span) AND r.step < upper(span) AND r.since <= f.seq
              AND (r.reason = 'guest' OR r.reason = 'stream' AND NOT f.is_past
                   AND (SELECT true FROM turnlog._unfinished_streams u WHERE u.task_id = task AND u.step = r.step))
        ) AS events
        UNION ALL
        SELECT stream, turnlog._slot_of(stream), NULL, NULL
        FROM unnest(f.past_streams) AS stream WHERE stream <@ f.shown
        UNION ALL -- an outdated digest came before the reasoning of its own step too
        SELECT d.step - 1, d.since, NULL, NULL FROM unnest(f.outdated) d WHERE d.step <@ whole
    )
    SELECT range_agg(turnlog._only_step(step)), coalesce(range_agg(int4range(seq, seq + 1)), '{}')
    INTO needs.mended, needs.stale
    FROM (SELECT *, max(seq) OVER (ORDER BY step RANGE BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING) AS latest
          FROM changes) AS placed
    WHERE seen IS NOT NULL AND NOT turnlog._saw_the_same(
        json_populate_record(NULL::turnlog.sight, seen), step,
        greatest(latest, earlier, f.changed_seq, 0,
                 CASE WHEN seq <> turnlog._slot_of(step) OR gist = 'nothing'
                      THEN turnlog._latest_in_step(task, step, seq, seen, f.seq) END),
        f.format, f.cut, f.holds_from, f.gates);
    RETURN needs;
END
$$;
