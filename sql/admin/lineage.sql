-- A fork says where it came from in its own log, in the event under the key turnlog.fork. Its source's log says nothing
-- of it. That event's meta has the source's own sources, so that deleting one task of a line does not hide the later.

CREATE FUNCTION turnlog._sources_in(data json, meta json) RETURNS text[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN array_remove(
        ARRAY[turnlog._readable(data) ->> 'from'] || ARRAY(SELECT json_array_elements_text(meta -> 'earlier')), NULL);
END
$$;

-- The meta of that event in a new fork of this task.
CREATE FUNCTION turnlog._lineage_after(task text) RETURNS json
LANGUAGE plpgsql STABLE AS $$
DECLARE
    origin turnlog.trace_events := turnlog._keyed_event(task, 'turnlog.fork', NULL);
BEGIN
    RETURN CASE WHEN origin.seq IS NOT NULL
                THEN json_build_object('earlier', turnlog._sources_in(origin.data, origin.meta)) END;
END
$$;

-- A task, its forks and theirs, by id. No index leads to them, so this looks once at each task of the tenant.
CREATE FUNCTION turnlog._with_forks(task text) RETURNS text[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    of_tenant text := (SELECT h.tenant FROM turnlog.task_heads h WHERE h.task_id = task);
    origins json;
BEGIN
    SELECT json_agg(json_build_object('fork', e.task_id, 'data', e.data, 'meta', e.meta)) INTO origins
    FROM turnlog.task_heads h JOIN turnlog.trace_events e ON e.task_id = h.task_id
    WHERE h.tenant = of_tenant AND NOT h.erased AND e.event_id = 'turnlog.fork';
    RETURN ARRAY(
        WITH RECURSIVE links AS (
            SELECT o.fork, unnest(turnlog._sources_in(o.data, o.meta)) AS source
            FROM json_to_recordset(origins) AS o (fork text, data json, meta json)
        ), line (id) AS (SELECT task COLLATE "default" UNION SELECT l.fork FROM links l JOIN line ON l.source = line.id)
        SELECT id FROM line ORDER BY id COLLATE "C");
END
$$;

-- Locks those, and returns the forks. One that is made while this waits for a lock is seen when the list is read again.
CREATE FUNCTION turnlog._lock_with_forks(task text) RETURNS text[]
LANGUAGE plpgsql AS $$
DECLARE
    locked text[];
    tasks text[];
BEGIN
    LOOP
        tasks := turnlog._with_forks(task);
        EXIT WHEN tasks = locked;
        PERFORM turnlog._lock_task(id, NULL) FROM unnest(tasks) AS id;
        locked := tasks;
    END LOOP;
    RETURN array_remove(tasks, task);
END
$$;
