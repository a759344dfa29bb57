-- The tombstone comes first, so the task reads as empty and refuses writes while later batches are still to run.
CREATE FUNCTION turnlog.erase(task_id text, max_rows int DEFAULT NULL) RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    head turnlog.task_heads := turnlog.lock_task(task_id, NULL);
    budget bigint := coalesce(max_rows, 9223372036854775807);
    deleted bigint;
BEGIN
    IF budget < 1 THEN
        PERFORM turnlog.refuse('invalid_input', 'max_rows must be at least 1');
    ELSIF head.task_id IS NULL THEN
        PERFORM turnlog.refuse('not_found', format('there is no task %s', left(task_id, 512)));
    ELSIF NOT head.erased THEN
        INSERT INTO turnlog.trace_events (task_id, event_type, turn_id, target_seq, tenant)
        VALUES (task_id, 'erased', '~0', 0, head.tenant);
    END IF;
    DELETE FROM turnlog.retired_ids r WHERE r.task_id = task_id;
    DELETE FROM turnlog.trace_events e WHERE e.task_id = task_id AND e.seq <= (SELECT max(seq) FROM (
        SELECT l.seq FROM turnlog.trace_events l WHERE l.task_id = task_id AND l.event_type <> 'erased'
        ORDER BY l.seq LIMIT budget) AS batch);
    GET DIAGNOSTICS deleted = ROW_COUNT;
    budget := budget - deleted;
    RETURN turnlog.delete_projections(task_id, budget) < budget;
END
$$;

COMMENT ON FUNCTION turnlog.erase IS
    'Deletes a task but for a tombstone. '
    'With max_rows, call it again until it returns true; without, it does all at once.';
