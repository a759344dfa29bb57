-- How every reading function checks its tenant. Another tenant's task reads like one that does not exist.
CREATE FUNCTION turnlog._read_head(task text, for_tenant text) RETURNS turnlog.task_heads
LANGUAGE plpgsql STABLE AS $$
DECLARE
    head turnlog.task_heads;
BEGIN
    SELECT h.* INTO head FROM turnlog.task_heads h WHERE h.task_id = task;
    RETURN CASE WHEN head.tenant = turnlog.current_tenant(for_tenant) THEN head END;
END
$$;
