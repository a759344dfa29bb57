-- An event that is stamped with timer_at has a row in turnlog.timers until a timer_fired event names it.

CREATE FUNCTION turnlog._project_timers(e turnlog.trace_events) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    IF e.timer_at IS NOT NULL THEN
        INSERT INTO turnlog.timers VALUES (e.timer_at, e.seq, e.task_id, e.tenant);
    ELSE
        DELETE FROM turnlog.timers t WHERE t.task_id = e.task_id AND t.seq = e.target_seq;
    END IF;
    RETURN true;
END
$$;

CREATE FUNCTION turnlog._replayed_timers(task text) RETURNS SETOF turnlog.timers
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY
    SELECT max(e.timer_at), min(e.seq), e.task_id, e.tenant COLLATE "C" FROM turnlog.trace_events e
    WHERE e.task_id = task AND (e.timer_at IS NOT NULL OR e.event_type = 'timer_fired')
    GROUP BY e.task_id, e.tenant, CASE WHEN e.timer_at IS NULL THEN e.target_seq ELSE e.seq END
    HAVING bool_and(e.timer_at IS NOT NULL);
END
$$;
