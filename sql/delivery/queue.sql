CREATE VIEW turnlog._queued_turns AS
SELECT t.* FROM turnlog.turns t WHERE t.delivery_status IS NOT NULL AND t.ending IS NULL;

CREATE VIEW turnlog._every_queue_entry AS
SELECT q.task_id, q.turn_id, q.turn_no::bigint << 32 AS position, q.delivery_status, q.worker, q.attempt,
       coalesce(q.claims, 0) AS claims,
       CASE WHEN q.delivery_status = 'pending' THEN q.due_at END AS pending_since,
       CASE WHEN turnlog._is_live(q.delivery_status) THEN q.due_at END AS lease_until, h.tenant,
       (SELECT e.created_at FROM turnlog.trace_events e
        WHERE e.task_id = q.task_id AND e.seq = coalesce(q.moved_seq, q.seq)) AS since
FROM turnlog._queued_turns q JOIN turnlog.task_heads h ON h.task_id = q.task_id AND NOT h.erased;

CREATE OR REPLACE VIEW turnlog.all_queue AS
SELECT * FROM turnlog._every_queue_entry;

COMMENT ON VIEW turnlog.all_queue IS 'turnlog.queue of every tenant, for turnlog_admin.';

CREATE OR REPLACE VIEW turnlog.queue WITH (security_barrier) AS
SELECT * FROM turnlog._every_queue_entry WHERE tenant = turnlog.current_tenant();

COMMENT ON VIEW turnlog.queue IS 'Submitted turns that have not ended: the backlog and the leases.';

CREATE FUNCTION turnlog.list_queue(task_id text DEFAULT NULL, max_rows int DEFAULT NULL, tenant text DEFAULT NULL)
RETURNS SETOF turnlog._every_queue_entry
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
BEGIN
    tenant := turnlog.current_tenant(tenant);
    IF task_id IS NULL THEN
        RETURN QUERY SELECT q.* FROM turnlog._every_queue_entry q
        WHERE q.tenant = tenant ORDER BY q.task_id, q.position LIMIT max_rows;
    ELSE
        RETURN QUERY SELECT q.* FROM turnlog._every_queue_entry q
        WHERE q.tenant = tenant AND q.task_id = task_id ORDER BY q.position LIMIT max_rows;
    END IF;
END
$$;

COMMENT ON FUNCTION turnlog.list_queue IS 'turnlog.queue, for a tenant that may be given.';
