-- updated_at is when something was last said: not a trace, an instruction, a title or a lease.
CREATE VIEW turnlog.every_task AS
SELECT h.task_id, h.owner, h.title, h.details, first.created_at,
       coalesce((SELECT e.created_at FROM turnlog.trace_events e
                 WHERE e.task_id = h.task_id AND (e.role <> 'system' OR e.event_type = 'delta' OR e.ending = 'failed')
                 ORDER BY e.seq DESC LIMIT 1), first.created_at) AS updated_at,
       (SELECT e.seq FROM turnlog.trace_events e WHERE e.task_id = h.task_id ORDER BY e.seq DESC LIMIT 1) AS last_seq,
       (SELECT left(t.content, 200) FROM turnlog.every_line t
        WHERE t.task_id = h.task_id AND turnlog.is_visible(t.status) AND NOT t.position <@ h.hidden
        ORDER BY t.position DESC LIMIT 1) AS preview,
       h.tenant
FROM turnlog.task_heads h
CROSS JOIN LATERAL (
    SELECT e.created_at FROM turnlog.trace_events e
    WHERE e.task_id = h.task_id AND e.seq > coalesce(h.deleted_seq, 0) ORDER BY e.seq LIMIT 1
) first
WHERE NOT h.erased;

-- No barrier, so that a join finds its tasks by key. The tenant test is written as in turnlog.messages.
CREATE OR REPLACE VIEW turnlog.tasks AS
SELECT * FROM turnlog.every_task
WHERE (tenant = (SELECT turnlog.current_tenant())) IS TRUE AND tenant = turnlog.current_tenant();

COMMENT ON VIEW turnlog.tasks IS 'The conversation list. owner, title and details come from task_described events.';

CREATE FUNCTION turnlog.list_tasks(
    owner text DEFAULT NULL, before_at timestamptz DEFAULT NULL, before_task text DEFAULT NULL,
    max_rows int DEFAULT NULL, tenant text DEFAULT NULL
) RETURNS SETOF turnlog.every_task
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp
SET plan_cache_mode = force_custom_plan SET enable_bitmapscan = off AS $$
#variable_conflict use_variable
BEGIN
    tenant := turnlog.current_tenant(tenant);
    RETURN QUERY SELECT t.* FROM turnlog.every_task t
    WHERE t.tenant = tenant AND (owner IS NULL OR t.owner = owner)
      AND (before_at IS NULL OR (t.updated_at, t.task_id) < (before_at, coalesce(before_task, '')))
    ORDER BY t.updated_at DESC, t.task_id DESC LIMIT max_rows;
END
$$;

COMMENT ON FUNCTION turnlog.list_tasks IS
    'A page of turnlog.tasks, latest first. Pass the last row''s updated_at and task_id for the next.';
