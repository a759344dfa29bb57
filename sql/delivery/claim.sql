CREATE TYPE turnlog.claim AS (
    task_id text, turn_id text, attempt int, tenant text, claims int, lease_until timestamptz
);

-- The next due task after a given one, straight from an index that holds only tasks with work.
CREATE FUNCTION turnlog._next_due(
    for_tenant text, only_task text, due timestamptz, after_at timestamptz, after_task text
) RETURNS turnlog.task_heads
LANGUAGE plpgsql STABLE AS $$
DECLARE
    head turnlog.task_heads;
BEGIN
    IF only_task IS NOT NULL THEN
        SELECT h.* INTO head FROM turnlog.task_heads h WHERE h.task_id = only_task AND after_task = '';
    ELSIF for_tenant IS NULL THEN
        SELECT h.* INTO head FROM turnlog.task_heads h
        WHERE h.ready_at <= due AND (h.ready_at, h.task_id) > (after_at, after_task)
        ORDER BY h.ready_at, h.task_id LIMIT 1;
    ELSE
        -- Not "tenant = for_tenant", which a plan could serve by filtering every tenant's backlog.
        SELECT h.* INTO head FROM turnlog.task_heads h
        WHERE h.ready_at IS NOT NULL
          AND (h.tenant COLLATE "C", h.ready_at, h.task_id) > (for_tenant, after_at, after_task)
        ORDER BY h.tenant COLLATE "C", h.ready_at, h.task_id LIMIT 1;
    END IF;
    RETURN CASE WHEN head.ready_at <= due AND head.tenant = coalesce(for_tenant, head.tenant) THEN head END;
END
$$;

-- Records the task's lapsed lease, if any, and claims its first pending turn. NULL if it is locked or has none.
CREATE FUNCTION turnlog._claim_task(task text, due timestamptz, terms json) RETURNS turnlog.claim
LANGUAGE plpgsql AS $$
DECLARE
    head turnlog.task_heads;
    turn turnlog.turns;
BEGIN
    SELECT h.* INTO head FROM turnlog.task_heads h WHERE h.task_id = task FOR NO KEY UPDATE SKIP LOCKED;
    IF (head.ready_at <= due) IS NOT TRUE THEN
        RETURN NULL;
    ELSIF head.live_turn IS NOT NULL THEN
        INSERT INTO turnlog.trace_events (task_id, event_type, data, tenant)
        VALUES (task, 'delivery_expired', '{"step":"delivery","reason":"lease expired"}', head.tenant);
    END IF;
    turn := turnlog._first_due(task);
    IF turn.task_id IS NULL THEN
        RETURN NULL;
    END IF;
    PERFORM turnlog.cancel(task, waiting, tenant => head.tenant) FROM turnlog._overtaken_by(turn) AS waiting;
    INSERT INTO turnlog.trace_events AS e (task_id, event_type, data, tenant)
    VALUES (task, 'delivery_claimed', terms, head.tenant)
    RETURNING e.attempt, e.due_at INTO turn.attempt, turn.due_at;
    RETURN ROW(task, turn.turn_id::text, turn.attempt, head.tenant, coalesce(turn.claims, 0) + 1, turn.due_at);
END
$$;

-- Finding and locking are separate statements, each on one task, so that this also runs on Citus.
CREATE FUNCTION turnlog.claim(
    worker text, lease interval DEFAULT '1 minute', max_attempts int DEFAULT NULL, task_id text DEFAULT NULL,
    any_tenant boolean DEFAULT false, tenant text DEFAULT NULL
) RETURNS SETOF turnlog.claim
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp ROWS 1 AS $$
DECLARE
    terms json := json_build_object('worker', worker, 'lease', extract(epoch FROM lease), 'max_attempts', max_attempts);
    due timestamptz := clock_timestamp();
    head turnlog.task_heads;
    taken turnlog.claim;
BEGIN
    tenant := CASE WHEN any_tenant THEN NULL ELSE turnlog.current_tenant(tenant) END;
    LOOP
        head := turnlog._next_due(tenant, task_id, due,
            coalesce(head.ready_at, '-infinity'), coalesce(head.task_id, ''));
        EXIT WHEN head.task_id IS NULL;
        taken := turnlog._claim_task(head.task_id, due, terms);
        IF taken.task_id IS NOT NULL THEN
            RETURN NEXT taken;
            RETURN;
        END IF;
    END LOOP;
    PERFORM turnlog._checked_terms(terms); -- so that a misconfigured worker learns of it before there is work
END
$$;

COMMENT ON FUNCTION turnlog.claim IS
    'Takes the turn that has waited longest, under a lease, and records the expiries it finds. '
    'No row if there is no work.';
