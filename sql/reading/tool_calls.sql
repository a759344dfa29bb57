-- The state of a call that has no result depends on what has become of its turn.
CREATE VIEW turnlog._call_states AS
SELECT c.*, CASE
           WHEN c.is_error THEN 'error' WHEN c.result_seq IS NOT NULL THEN 'answered'
           WHEN c.voided IS NOT NULL THEN 'error'
           ELSE (SELECT CASE WHEN turnlog._is_withdrawn(c.asked_seq, c.dispatched_seq, t.ending) THEN 'withdrawn'
                             WHEN t.ending IN ('failed', 'cancelled') THEN 'stopped'
                             WHEN t.delivery_status = 'outcome_unknown' AND c.dispatched_seq IS NOT NULL
                                  AND c.handed_seq IS NULL THEN 'unknown'
                             ELSE 'open' END
                 FROM turnlog.turns t WHERE t.task_id = c.task_id AND t.turn_no = (c.step >> 32)::int)
       END AS state
FROM turnlog.calls c;

CREATE VIEW turnlog._every_tool_call AS
SELECT c.task_id, c.seq, c.part_no, e.turn_id, c.name, c.state,
       c.result_seq, (e.turn_no::bigint << 32) + e.seq AS position, e.created_at, e.tenant,
       turnlog._call_handle(c.key, c.seq, c.part_no) AS call,
       CASE WHEN c.approved_seq IS NOT NULL THEN 'approved' WHEN c.asked_seq IS NULL OR c.state = 'withdrawn' THEN NULL
            WHEN c.is_error OR c.result_seq IS NOT NULL AND c.attempt IS NULL THEN 'denied'
            ELSE 'asked' END AS approval,
       c.dispatched_seq IS NOT NULL AS dispatched, c.handed_seq IS NOT NULL AS handed_off
FROM turnlog._call_states c
CROSS JOIN LATERAL (SELECT e.turn_id, e.turn_no, e.seq, e.created_at, e.tenant FROM turnlog.trace_events e
                    WHERE e.task_id = c.task_id AND e.seq = c.seq ORDER BY e.seq) e
JOIN turnlog.task_heads h ON h.task_id = c.task_id AND NOT h.erased
WHERE NOT c.step <@ h.hidden;

CREATE OR REPLACE VIEW turnlog.tool_calls WITH (security_barrier) AS
SELECT * FROM turnlog._every_tool_call WHERE tenant = turnlog.current_tenant();

COMMENT ON VIEW turnlog.tool_calls IS
    'Each call''s name, state (open, answered, error, withdrawn, stopped or unknown) '
    'and approval (asked, approved or denied), without payload. '
    'A call of a reply that was cut short is an error with no result_seq. '
    'position sorts it among turnlog.messages.';

CREATE FUNCTION turnlog.list_tool_calls(task_id text, tenant text DEFAULT NULL) RETURNS SETOF turnlog._every_tool_call
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
BEGIN
    tenant := turnlog.current_tenant(tenant);
    RETURN QUERY SELECT c.* FROM turnlog._every_tool_call c
    WHERE c.task_id = task_id AND c.tenant = tenant ORDER BY c.position, c.part_no;
END
$$;

COMMENT ON FUNCTION turnlog.list_tool_calls IS 'turnlog.tool_calls of one task, in order.';
