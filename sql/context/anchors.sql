-- Where a budget's cut is made. Anchors depend on the log alone, so every reader makes the same cut.
--
-- A mark is a step with which the conversation's stored bytes pass a round number, which takes no payload to find out.
-- It is an anchor, and so is each step after it with which the estimate since that mark passes another spacing.
-- So is a step whose reply reported more than was estimated, since new rates take effect only at an anchor.
--
--   mark ... anchor ... anchor ... anchor .. mark ... anchor ... last step

-- Moves a plan on to the last mark after its anchor, if there is one. last_step is the last step that has a message,
-- or NULL if none after the old anchor does.
CREATE FUNCTION turnlog._next_mark(f turnlog.frame, INOUT plan turnlog.plan, OUT last_step bigint)
LANGUAGE plpgsql STABLE AS $$
DECLARE
    task text := f.task_id;
    before bigint := plan.bytes;
    spacing bigint := 5 * plan.spacing;
    latest bigint[]; -- {step, bytes}, so that one max finds both
BEGIN
    SELECT max(ARRAY[step, running]) FILTER (WHERE running / spacing > (running - bytes) / spacing), max(step)
    INTO latest, last_step
    FROM (SELECT m.step, m.bytes, (before + sum(m.bytes) OVER (ORDER BY m.step))::bigint AS running
          FROM unnest(f.shown - turnlog._positions(0, plan.anchor + 1)) AS span, LATERAL (
              SELECT s.step, coalesce(sum(s.bytes), 0) AS bytes FROM turnlog._stored_messages s
              WHERE s.task_id = task AND s.step >= lower(span) AND s.step < upper(span)
                AND turnlog._was_there(s.seq, f.seq)
              GROUP BY s.step) m) AS weighed;
    IF latest IS NOT NULL THEN
        plan.anchor := latest[1];
        plan.bytes := latest[2];
        plan.weight := 0;
    END IF;
END
$$;

-- Moves a plan on to the last anchor before the next mark. f has the first rates, whatever has been reported.
CREATE FUNCTION turnlog._next_anchor(f turnlog.frame, plan turnlog.plan, excess_step bigint DEFAULT NULL)
RETURNS turnlog.plan
LANGUAGE plpgsql STABLE AS $$
DECLARE
    task text := f.task_id;
    rates turnlog.rates := f.rates;
    bytes_per_token real := f.bytes_per_token;
    latest bigint[]; -- {step, weight, bytes}
BEGIN
    SELECT max(ARRAY[step, running, bytes]) FILTER (
        WHERE running / plan.spacing > (running - weight) / plan.spacing OR step = excess_step)
    INTO latest
    FROM (SELECT m.step, m.weight, (plan.weight + sum(m.weight) OVER (ORDER BY m.step))::bigint AS running,
                 (plan.bytes + sum(m.bytes) OVER (ORDER BY m.step))::bigint AS bytes
          FROM unnest(f.shown - turnlog._positions(0, plan.anchor + 1)) AS span, LATERAL (
              SELECT (s.measure).step, sum((s.measure).size)::bigint AS weight, coalesce(sum(s.bytes), 0) AS bytes
              FROM turnlog._stored_sizes(task, lower(span), upper(span), rates, bytes_per_token) s
              WHERE turnlog._was_there(s.seq, f.seq) GROUP BY 1) m) AS weighed;
    IF latest IS NOT NULL THEN
        plan.anchor := latest[1];
        plan.weight := latest[2];
        plan.bytes := latest[3];
    END IF;
    RETURN plan;
END
$$;
