-- An owner's tasks, and the forks of those that have no owner because they were made before their source had one.
-- A sub-agent keeps the owner that it began with, but goes with its conversation if that has changed hands.
CREATE FUNCTION turnlog._owned_tasks(of_tenant text, of_owner text) RETURNS text[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    tasks text[] := '{}';
    found_last text[];
    head turnlog.task_heads;
BEGIN
    FOR head IN SELECT h.* FROM turnlog.task_heads h WHERE h.tenant = of_tenant AND h.owner = of_owner LOOP
        CONTINUE WHEN (turnlog._read_head(head.root_task, of_tenant)).owner <> of_owner;
        tasks := tasks || head.task_id::text;
    END LOOP;
    found_last := tasks;
    WHILE found_last <> '{}' LOOP
        found_last := ARRAY(
            SELECT h.task_id FROM turnlog._spans h JOIN turnlog.trace_events e ON e.task_id = h.task_id
            WHERE h.tenant COLLATE "C" = of_tenant AND h.owner IS NULL AND e.event_id = 'turnlog.fork'
              AND turnlog._sources_in(e.data, e.meta) && found_last AND h.task_id <> ALL (tasks));
        tasks := tasks || found_last;
    END LOOP;
    RETURN ARRAY(SELECT task FROM unnest(tasks) AS task ORDER BY task COLLATE "C");
END
$$;

-- Everything is locked before anything goes. A task that changes hands, or is forked, while this waits for a lock is
-- seen when the list is read again.
CREATE FUNCTION turnlog.delete_owner(owner text, tenant text DEFAULT NULL) RETURNS int
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    locked text[] := '{}';
    tasks text[];
    task text;
    deleted int;
BEGIN
    PERFORM turnlog._check_id('owner', owner);
    LOOP
        tasks := turnlog._owned_tasks(turnlog.current_tenant(tenant), owner);
        EXIT WHEN tasks = locked;
        FOREACH task IN ARRAY tasks LOOP
            IF (turnlog._read_head(task, tenant)).parent_task IS NULL THEN -- a sub-agent is locked after its parent
                PERFORM turnlog._lock_family(task);
            END IF;
        END LOOP;
        locked := tasks;
    END LOOP;
    deleted := (SELECT count(*) FROM unnest(tasks) AS id WHERE (turnlog._read_head(id, tenant)).parent_task IS NULL);
    PERFORM turnlog._delete_family(id) FROM unnest(tasks) AS id;
    RETURN deleted;
END
$$;

COMMENT ON FUNCTION turnlog.delete_owner IS
    'Deletes all of one owner''s conversations in the tenant, with their forks and sub-agents. Returns how many.';
