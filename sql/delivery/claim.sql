CREATE TYPE turnlog.claim AS (
    task_id text, turn_id text, attempt int, tenant text, claims int, lease_until timestamptz,
    meta json, traceparent text, alone boolean, more boolean
);

COMMENT ON TYPE turnlog.claim IS
    'A turn to answer, with its question''s meta. alone: it may be what kills its workers, so run no other beside it. '
    'more: other work may be due, so claim again.';

-- A turn that kills its worker takes the others in that process with it. So after two lapses, or before its last,
-- each runs alone, and only that one goes on to fail. A holder that gave its lease up was alive, so that is no sign.
CREATE FUNCTION turnlog._must_run_alone(turn turnlog.turns) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
DECLARE
    task text := turn.task_id;
    since int := coalesce(turn.retried_seq, turn.seq);
    is_last boolean := turn.lapses + 1 >= turnlog._max_attempts((turnlog._event_at(task, turn.attempt)).data);
BEGIN
    IF turn.lapses < 2 AND NOT is_last THEN
        RETURN false;
    END IF;
    RETURN (SELECT count(*) >= CASE WHEN is_last THEN 1 ELSE 2 END FROM turnlog.trace_events e
            WHERE e.task_id = task AND e.seq > since AND e.seq < turn.attempt AND e.turn_no = turn.turn_no
              AND e.event_type = 'delivery_expired' AND e.attempt IS NULL);
END
$$;

CREATE FUNCTION turnlog._claim_of(turn turnlog.turns, tenant text) RETURNS turnlog.claim
LANGUAGE plpgsql STABLE AS $$
DECLARE
    task text := turn.task_id;
    taken turnlog.claim := ROW(
        task, turn.turn_id::text, turn.attempt, tenant, turn.claims, turn.due_at, NULL, NULL, false, false);
BEGIN
    SELECT e.meta, e.traceparent INTO taken.meta, taken.traceparent FROM turnlog.trace_events e
    WHERE e.task_id = task AND e.seq = turn.seq;
    IF turn.lapses > 0 THEN
        taken.alone := turnlog._must_run_alone(turn);
    END IF;
    RETURN taken;
END
$$;

-- The next due task after a given one, straight from an index that holds only tasks with work or a lease.
CREATE FUNCTION turnlog._next_due(for_tenant text, due timestamptz, after_at timestamptz, after_task text)
RETURNS turnlog.task_heads
LANGUAGE plpgsql STABLE AS $$
DECLARE
    head turnlog.task_heads;
BEGIN
    IF for_tenant IS NULL THEN
        SELECT h.* INTO head FROM turnlog.task_heads h
        WHERE h.ready_at <= due AND (h.ready_at, h.task_id) > (after_at, after_task)
        ORDER BY h.ready_at, h.task_id LIMIT 1;
    ELSE
        -- Not "tenant = for_tenant", which a plan could serve by filtering every tenant's backlog.
        SELECT h.* INTO head FROM turnlog.task_heads h
        WHERE h.tenant COLLATE "C" BETWEEN for_tenant AND for_tenant AND h.ready_at BETWEEN after_at AND due
          AND (h.tenant COLLATE "C", h.ready_at, h.task_id) > (for_tenant, after_at, after_task)
        ORDER BY h.tenant COLLATE "C", h.ready_at, h.task_id LIMIT 1;
    END IF;
    RETURN head;
END
$$;

-- The tenant with due work that comes after another by name, or else the first.
CREATE FUNCTION turnlog._next_tenant(after text, since timestamptz, due timestamptz) RETURNS text
LANGUAGE plpgsql STABLE SET enable_sort = off AS $$
DECLARE
    start text;
    tenant text;
BEGIN
    FOREACH start IN ARRAY ARRAY[after || chr(1), ''] LOOP
        SELECT h.tenant INTO tenant FROM turnlog.task_heads h
        WHERE h.tenant COLLATE "C" >= start AND h.ready_at BETWEEN since AND due
        ORDER BY h.tenant COLLATE "C", h.ready_at LIMIT 1;
        EXIT WHEN FOUND;
    END LOOP;
    RETURN tenant;
END
$$;

-- Records the task's lapsed lease, if any, and claims its first pending turn. NULL if it is locked or has none.
CREATE FUNCTION turnlog._claim_task(task text, terms json) RETURNS turnlog.claim
LANGUAGE plpgsql AS $$
DECLARE
    head turnlog.task_heads := turnlog._try_lock(task);
    turn turnlog.turns;
BEGIN
    IF (head.ready_at <= clock_timestamp()) IS NOT TRUE THEN
        RETURN NULL;
    ELSIF head.live_turn IS NOT NULL THEN
        INSERT INTO turnlog.trace_events (task_id, event_type, data, tenant)
        VALUES (task, 'delivery_expired', '{"step":"delivery","reason":"lease expired"}', head.tenant);
    END IF;
    turn := turnlog._first_due(task);
    IF turn.due_at IS NULL THEN
        RETURN NULL;
    END IF;
    PERFORM turnlog.append_event(task, o.ending, '{}', o.turn_id, tenant => head.tenant)
    FROM turnlog._overtaken_by(turn) o;
    IF turn.claims IS NULL AND turn.follows < turn.turn_no - 1 THEN
        PERFORM turnlog._tell_hidden_effects(turn, head.tenant);
    END IF;
    INSERT INTO turnlog.trace_events AS e (task_id, event_type, data, tenant)
    VALUES (task, 'delivery_claimed', terms, head.tenant)
    RETURNING e.attempt, e.due_at INTO turn.attempt, turn.due_at;
    turn.claims := coalesce(turn.claims, 0) + 1;
    turn.lapses := coalesce(turn.lapses, 0);
    RETURN turnlog._claim_of(turn, head.tenant);
END
$$;

-- The first task from this one on that can be claimed.
-- Finding and locking are separate statements, each on one task, so that this also runs on Citus.
CREATE FUNCTION turnlog._claim_from(head turnlog.task_heads, for_tenant text, terms json) RETURNS turnlog.claim
LANGUAGE plpgsql AS $$
DECLARE
    taken turnlog.claim;
BEGIN
    WHILE head.task_id IS NOT NULL LOOP
        taken := turnlog._claim_task(head.task_id, terms);
        EXIT WHEN taken.task_id IS NOT NULL;
        head := turnlog._next_due(for_tenant, clock_timestamp(), head.ready_at, head.task_id);
    END LOOP;
    RETURN taken;
END
$$;

-- Of one tenant, the task that has been ready longest. Of all, the same of the tenant whose turn it is in this session.
CREATE FUNCTION turnlog._claim_next(for_tenant text, terms json, OUT taken turnlog.claim, OUT fired int)
LANGUAGE plpgsql AS $$
DECLARE
    memory turnlog.claim_memory := turnlog._recall(for_tenant);
    timers record := turnlog._fire_due_timers(NULL, for_tenant, memory.since);
    due timestamptz := clock_timestamp();
    oldest turnlog.task_heads := turnlog._next_due(for_tenant, due, memory.since, '');
    tenant text;
BEGIN
    IF for_tenant IS NULL AND oldest.task_id IS NOT NULL AND memory.last_tenant IS NOT NULL THEN
        tenant := turnlog._next_tenant(memory.last_tenant, memory.since, due);
    END IF;
    IF tenant <> oldest.tenant THEN
        taken := turnlog._claim_from(turnlog._next_due(tenant, due, memory.since, ''), tenant, terms);
    END IF;
    IF taken.task_id IS NULL THEN
        taken := turnlog._claim_from(oldest, for_tenant, terms);
    END IF;
    IF taken.task_id IS NOT NULL THEN
        taken.more := timers.fired > 0 OR (turnlog._next_due(for_tenant, due, memory.since, '')).task_id IS NOT NULL;
    END IF;
    memory.last_tenant := coalesce(tenant, taken.tenant, memory.last_tenant);
    fired := timers.fired;
    PERFORM turnlog._remember(memory, least(oldest.ready_at, timers.first_at));
END
$$;

CREATE FUNCTION turnlog._claim_named(task text, for_tenant text, terms json, OUT taken turnlog.claim, OUT fired int)
LANGUAGE plpgsql AS $$
DECLARE
    due timestamptz;
BEGIN
    fired := (turnlog._fire_due_timers(task, for_tenant, '-infinity')).fired;
    due := clock_timestamp();
    PERFORM FROM turnlog.task_heads h
    WHERE h.task_id = task AND (h.ready_at <= due AND h.tenant = coalesce(for_tenant, h.tenant)) IS TRUE;
    IF FOUND THEN
        taken := turnlog._claim_task(task, terms);
    END IF;
END
$$;

CREATE FUNCTION turnlog.claim(
    worker text, lease interval DEFAULT '1 minute', max_attempts int DEFAULT NULL, task_id text DEFAULT NULL,
    any_tenant boolean DEFAULT false, tenant text DEFAULT NULL
) RETURNS SETOF turnlog.claim
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp ROWS 1 AS $$
#variable_conflict use_variable
DECLARE
    terms json := json_build_object('worker', worker, 'lease', extract(epoch FROM lease), 'max_attempts', max_attempts);
    tried record;
BEGIN
    tenant := CASE WHEN any_tenant THEN NULL ELSE turnlog.current_tenant(tenant) END;
    LOOP
        IF task_id IS NULL THEN
            tried := turnlog._claim_next(tenant, terms);
        ELSE
            tried := turnlog._claim_named(task_id, tenant, terms);
        END IF;
        IF (tried.taken).task_id IS NOT NULL THEN
            RETURN NEXT tried.taken;
            RETURN;
        END IF;
        EXIT WHEN tried.fired = 0;
    END LOOP;
    PERFORM turnlog._checked_terms(terms); -- so that a misconfigured worker learns of it before there is work
END
$$;

COMMENT ON FUNCTION turnlog.claim IS
    'Takes the turn that has been ready longest, under a lease, and serves tenants in turn. '
    'It records the expiries and fires the timers that it finds. No row if there is no work.';
