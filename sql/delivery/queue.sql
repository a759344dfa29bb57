CREATE VIEW turnlog._queued_turns AS
SELECT t.* FROM turnlog.turns t WHERE t.delivery_status IS NOT NULL AND t.ending IS NULL;

-- Why a turn that no worker has is not claimable. last_move is that event's type, and the last two are its head's.
CREATE FUNCTION turnlog._waits_for(
    delivery_status text, due_at timestamptz, last_move text, live_turn int, ready_at timestamptz
) RETURNS text
LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN CASE delivery_status
    WHEN 'outcome_unknown' THEN 'outcome'
    WHEN 'pending' THEN CASE WHEN due_at IS NULL THEN 'time'
                             WHEN live_turn IS NOT NULL OR ready_at IS NULL THEN 'earlier_turn' END
    WHEN 'waiting' THEN CASE last_move WHEN 'approval_requested' THEN 'approval' WHEN 'delivery_parked' THEN 'results'
                                       ELSE 'requeue' END END;

-- Each event is looked up by its key. A plan that was made for a short log would join by reading all of the task's.
CREATE VIEW turnlog._every_queue_entry AS
SELECT q.task_id, q.turn_id, q.turn_no::bigint << 32 AS position, q.delivery_status, q.worker, q.attempt,
       coalesce(q.claims, 0) AS claims,
       CASE WHEN q.delivery_status = 'pending' THEN q.due_at END AS pending_since,
       CASE WHEN turnlog._is_live(q.delivery_status) THEN q.due_at END AS lease_until, h.tenant,
       (SELECT e.created_at FROM turnlog.trace_events e
        WHERE e.task_id = q.task_id AND e.seq = coalesce(q.moved_seq, q.seq)) AS since,
       turnlog._waits_for(q.delivery_status, q.due_at,
           (SELECT e.event_type FROM turnlog.trace_events e WHERE e.task_id = q.task_id AND e.seq = q.moved_seq),
           h.live_turn, h.ready_at) AS waits_for,
       CASE WHEN q.delivery_status = 'pending' AND q.due_at IS NULL THEN (
           SELECT e.timer_at FROM turnlog.trace_events e WHERE e.task_id = q.task_id AND e.seq = q.moved_seq)
       END AS due_at,
       CASE WHEN turnlog._is_live(q.delivery_status) THEN (
           SELECT c.created_at FROM turnlog.trace_events c WHERE c.task_id = q.task_id AND c.seq = q.attempt)
       END AS claimed_at
FROM turnlog._queued_turns q
JOIN turnlog.task_heads h ON h.task_id = q.task_id AND NOT h.erased
UNION ALL
SELECT t.task_id, (SELECT e.turn_id FROM turnlog.trace_events e WHERE e.task_id = t.task_id AND e.seq = t.seq),
       NULL, 'scheduled', NULL, NULL, 0, NULL, NULL, h.tenant,
       (SELECT e.created_at FROM turnlog.trace_events e WHERE e.task_id = t.task_id AND e.seq = t.seq),
       'time', t.due_at, NULL
FROM turnlog.timers t
JOIN turnlog.task_heads h ON h.task_id = t.task_id AND NOT h.erased
WHERE (SELECT e.event_type FROM turnlog.trace_events e WHERE e.task_id = t.task_id AND e.seq = t.seq)
      = 'wake_scheduled';

CREATE OR REPLACE VIEW turnlog.all_queue AS
SELECT * FROM turnlog._every_queue_entry;

COMMENT ON VIEW turnlog.all_queue IS 'turnlog.queue of every tenant, for turnlog_admin.';

CREATE OR REPLACE VIEW turnlog.queue WITH (security_barrier) AS
SELECT * FROM turnlog._every_queue_entry WHERE tenant = turnlog.current_tenant();

COMMENT ON VIEW turnlog.queue IS 'Turns that are scheduled, or submitted and not ended, and what each waits for.';

CREATE FUNCTION turnlog.list_queue(task_id text DEFAULT NULL, max_rows int DEFAULT NULL, tenant text DEFAULT NULL)
RETURNS SETOF turnlog._every_queue_entry
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
BEGIN
    tenant := turnlog.current_tenant(tenant);
    IF task_id IS NULL THEN
        RETURN QUERY SELECT q.* FROM turnlog._every_queue_entry q
        WHERE q.tenant = tenant ORDER BY q.task_id, q.position, q.due_at LIMIT max_rows;
    ELSE
        RETURN QUERY SELECT q.* FROM turnlog._every_queue_entry q
        WHERE q.tenant = tenant AND q.task_id = task_id ORDER BY q.position, q.due_at LIMIT max_rows;
    END IF;
END
$$;

COMMENT ON FUNCTION turnlog.list_queue IS 'turnlog.queue, for a tenant that may be given.';
