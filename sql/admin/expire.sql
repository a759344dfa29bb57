-- The next task after a place in heads_by_tenant. That is in order of tenant, length of span and start of span, so each
-- run of one tenant and one length has its idlest tasks first.
CREATE FUNCTION turnlog._next_by_span(of_tenant text, of_length interval, after_start timestamptz, after_task text)
RETURNS turnlog.task_heads
LANGUAGE plpgsql STABLE SET enable_sort = off AS $$
DECLARE
    head turnlog.task_heads;
BEGIN
    SELECT h.* INTO head FROM turnlog.task_heads h
    WHERE lower(h.active) IS NOT NULL
      AND (h.tenant COLLATE "C", upper(h.active) - lower(h.active), lower(h.active), h.task_id)
          > (of_tenant, of_length, after_start, after_task)
    ORDER BY h.tenant COLLATE "C", upper(h.active) - lower(h.active), lower(h.active), h.task_id LIMIT 1;
    RETURN head;
END
$$;

-- Whether a task has been taken up since then, though nothing has been said yet: made by a fork, or a turn queued,
-- claimed or shown again.
CREATE FUNCTION turnlog._was_taken_up(task text, since timestamptz) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (SELECT FROM turnlog.trace_events e WHERE e.task_id = task AND e.created_at >= since
                   AND (e.delivery IN ('pending', 'claimed') OR e.event_type IN ('trace.forked', 'switched')));
END
$$;

-- Locks a task and its sub-agents, and tells whether none has said anything since then. One that is locked is being
-- written to. Nothing here waits, so the order in which expire comes to its tasks can cause no deadlock.
CREATE FUNCTION turnlog._lock_if_idle(task text, since timestamptz) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    child turnlog.task_heads;
BEGIN
    IF turnlog._updated_at(task) >= since THEN
        RETURN false;
    END IF;
    PERFORM FROM turnlog.task_heads h WHERE h.task_id = task FOR NO KEY UPDATE SKIP LOCKED;
    IF NOT FOUND OR turnlog._updated_at(task) >= since OR turnlog._was_taken_up(task, since) THEN
        RETURN false;
    END IF;
    PERFORM FROM turnlog.timers t WHERE t.task_id = task LIMIT 1; -- such as a follow-up, which is still to be said
    IF FOUND THEN
        RETURN false;
    END IF;
    FOR child IN SELECT * FROM turnlog._children_of(task) LOOP
        IF NOT turnlog._lock_if_idle(child.task_id, since) THEN
            RETURN false;
        END IF;
    END LOOP;
    RETURN true;
END
$$;

CREATE FUNCTION turnlog.expire(idle_for interval, max_rows int DEFAULT NULL, only_tenant text DEFAULT NULL) RETURNS int
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    since timestamptz := now() - least(idle_for, '2000 years');
    head turnlog.task_heads := turnlog._next_by_span(coalesce(only_tenant, ''), '0', '-infinity', '');
    start timestamptz;
    expired int := 0;
BEGIN
    IF (idle_for > '0') IS NOT TRUE OR max_rows < 1 THEN
        PERFORM turnlog._refuse('invalid_input', 'idle_for must be a time above 0, and max_rows at least 1');
    END IF;
    WHILE head.tenant = coalesce(only_tenant, head.tenant) AND expired IS DISTINCT FROM max_rows LOOP
        start := CASE WHEN lower(head.active) < since THEN lower(head.active) ELSE 'infinity' END; -- to the next run
        IF start < since AND head.parent_task IS NULL THEN
            IF turnlog._lock_if_idle(head.task_id, since) THEN
                expired := expired + turnlog._delete_family(head.task_id)::int;
            END IF;
        END IF;
        head := turnlog._next_by_span(head.tenant, upper(head.active) - lower(head.active), start, head.task_id);
    END LOOP;
    RETURN expired;
END
$$;

COMMENT ON FUNCTION turnlog.expire IS
    'Deletes the conversations, of every tenant or of one, in which nothing was said for that long. '
    'Returns how many; call it again while that equals max_rows.';
