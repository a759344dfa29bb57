-- Deletes up to so many rows of an erased task, and returns how many that was.
CREATE FUNCTION turnlog._erase_rows(task text, budget bigint) RETURNS bigint
LANGUAGE plpgsql AS $$
DECLARE
    deleted bigint;
BEGIN
    DELETE FROM turnlog.retired_ids r WHERE r.task_id = task;
    DELETE FROM turnlog.trace_events e WHERE e.task_id = task AND e.seq <= (SELECT max(seq) FROM (
        SELECT l.seq FROM turnlog.trace_events l WHERE l.task_id = task AND l.event_type <> 'erased'
        ORDER BY l.seq LIMIT budget) AS batch);
    GET DIAGNOSTICS deleted = ROW_COUNT;
    RETURN deleted + turnlog._delete_projections(task, budget - deleted);
END
$$;

-- The tombstones come first, so the tasks read as empty and refuse writes while later batches are still to run.
-- A sub-agent's names its parent, for those batches to find it.
CREATE FUNCTION turnlog.erase(task_id text, max_rows int DEFAULT NULL) RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    heads turnlog.task_heads[];
    head turnlog.task_heads;
    budget bigint := coalesce(max_rows, 9223372036854775807);
    link json;
BEGIN
    PERFORM turnlog._abandon_errand(task_id);
    heads := turnlog._lock_family(task_id);
    head := heads[1];
    IF budget < 1 THEN
        PERFORM turnlog._refuse('invalid_input', 'max_rows must be at least 1');
    ELSIF head.task_id IS NULL THEN
        PERFORM turnlog._refuse('not_found', format('there is no task %s', left(task_id, 512)));
    END IF;
    FOREACH head IN ARRAY heads LOOP
        IF NOT head.erased THEN
            PERFORM turnlog._keep_usage(head.task_id);
            link := json_strip_nulls(json_build_object('parent', head.parent_task));
            INSERT INTO turnlog.trace_events (task_id, event_type, data, turn_id, trusted, tenant)
            VALUES (head.task_id, 'erased', link, '~0', true, head.tenant);
        END IF;
        IF budget > 0 THEN
            budget := budget - turnlog._erase_rows(head.task_id, budget);
        END IF;
    END LOOP;
    RETURN budget > 0;
END
$$;

COMMENT ON FUNCTION turnlog.erase IS
    'Deletes a task and its sub-agents but for a tombstone each. '
    'With max_rows, call it again until it returns true; without, it does all at once.';
