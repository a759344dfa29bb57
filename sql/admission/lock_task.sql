-- Creates a task's head and its turn 0. NULL if another transaction has just done so.
CREATE FUNCTION turnlog._create_task(task text, for_tenant text, xact xid8, began timestamptz)
RETURNS turnlog.task_heads
LANGUAGE plpgsql AS $$
DECLARE
    head turnlog.task_heads;
BEGIN
    INSERT INTO turnlog.task_heads AS h (task_id, tenant, locked_by, locked_at) VALUES (task, for_tenant, xact, began)
    ON CONFLICT DO NOTHING RETURNING h.* INTO head;
    IF FOUND THEN
        PERFORM turnlog._add_turn(turnlog._turn_zero(task));
    END IF;
    RETURN head;
END
$$;

-- Lock order: a task's head, then its other rows. Of several tasks, a parent comes before its children, and others
-- go by id: see lock_family and fork.
--
-- The head is updated, not just locked, so that a REPEATABLE READ caller who lost the race gets 40001. That happens
-- once a transaction, because each further version of the row would slow the next event down.
-- A NULL tenant is for the admin functions, which cross tenants and create nothing.
CREATE FUNCTION turnlog._lock_task(task text, for_tenant text) RETURNS turnlog.task_heads
LANGUAGE plpgsql SET lock_timeout = '3s' AS $$
DECLARE
    head turnlog.task_heads;
    has_written boolean := pg_current_xact_id_if_assigned() IS NOT NULL; -- before the next line assigns one
    xact xid8 := pg_current_xact_id();
    began timestamptz := now();
BEGIN
    IF has_written THEN
        SELECT h.* INTO head FROM turnlog.task_heads h
        WHERE h.task_id = task AND h.locked_by = xact AND h.locked_at = began;
    END IF;
    WHILE head.task_id IS NULL LOOP
        UPDATE turnlog.task_heads h SET locked_by = xact, locked_at = began WHERE h.task_id = task
        RETURNING h.* INTO head;
        EXIT WHEN FOUND OR for_tenant IS NULL;
        head := turnlog._create_task(task, for_tenant, xact, began);
    END LOOP;
    IF head.tenant <> for_tenant THEN
        PERFORM turnlog._refuse('other_tenant', format('task %s belongs to another tenant', task));
    ELSIF head.erased AND for_tenant IS NOT NULL THEN
        PERFORM turnlog._refuse('task_erased', format('task %s was erased', task));
    END IF;
    RETURN head;
END
$$;

-- For a function that works on what a task already holds.
CREATE FUNCTION turnlog._lock_existing(task text, given_tenant text) RETURNS turnlog.task_heads
LANGUAGE plpgsql AS $$
BEGIN
    IF (turnlog._read_head(task, given_tenant)).task_id IS NULL THEN
        PERFORM turnlog._refuse('not_found', format('there is no task %s', left(task, 512)));
    END IF;
    RETURN turnlog._lock_task(task, turnlog.current_tenant(given_tenant));
END
$$;

-- Locks a task's head if nobody else has, and never waits. NULL if it is locked, or is not there.
CREATE FUNCTION turnlog._try_lock(task text) RETURNS turnlog.task_heads
LANGUAGE plpgsql AS $$
DECLARE
    head turnlog.task_heads;
BEGIN
    SELECT h.* INTO head FROM turnlog.task_heads h WHERE h.task_id = task FOR NO KEY UPDATE SKIP LOCKED;
    RETURN head;
END
$$;
