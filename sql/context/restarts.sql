-- A digest is a provider's own summary of all that came before it, which only its format can read. One that must be
-- the first thing in a request is a restart. A reader gives such a part the variant "digest" or "restart".

-- If a frame has a restart, it begins at its latest digest of either sort. Turn 0's instructions stay. The format's
-- arrange leaves out what comes earlier within that step.
CREATE FUNCTION turnlog.from_restart(f turnlog.frame) RETURNS turnlog.frame
LANGUAGE plpgsql STABLE AS $$
DECLARE
    task text := f.task_id;
    digest turnlog.repairs;
    latest turnlog.repairs;
BEGIN
    FOR digest IN
        SELECT r.* FROM turnlog.repairs r
        WHERE r.task_id = task AND r.reason IN ('digest', 'restart') AND r.step <@ f.shown AND r.seq <= f.seq
        ORDER BY r.step DESC, r.seq DESC
    LOOP
        CONTINUE WHEN (turnlog.event_at(task, digest.seq)).format <> f.format
            OR turnlog.is_hidden(task, digest.step, digest.seq, f.seq);
        latest := coalesce(latest, digest);
        CONTINUE WHEN digest.reason = 'digest';
        f.shown := f.standing - turnlog.positions(0, latest.step) + coalesce((
            SELECT range_agg(turnlog.only_step(e.step)) FROM turnlog.trace_events e
            WHERE e.task_id = task AND e.step >= 0 AND e.step < least(latest.step, turnlog.position_of(1))
              AND e.role = 'system'), '{}');
        f.summarised := f.standing - f.shown;
        f.summary_seq := NULL;
        f.changed_seq := greatest(f.changed_seq, latest.seq);
        EXIT;
    END LOOP;
    RETURN f;
END
$$;
