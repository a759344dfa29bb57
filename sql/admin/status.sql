CREATE VIEW turnlog.status AS
SELECT (SELECT max(version_num) FROM turnlog.alembic_version) AS revision,
       count(*) FILTER (WHERE q.delivery_status = 'pending') AS pending,
       min(q.due_at) FILTER (WHERE q.delivery_status = 'pending') AS oldest_pending_at,
       count(*) FILTER (WHERE turnlog.is_live(q.delivery_status)) AS leased,
       count(*) FILTER (WHERE turnlog.is_live(q.delivery_status) AND q.due_at <= statement_timestamp()) AS expired_leases,
       count(*) FILTER (WHERE q.delivery_status = 'waiting') AS waiting,
       count(*) FILTER (WHERE q.delivery_status = 'outcome_unknown') AS outcome_unknown,
       pg_total_relation_size('turnlog.trace_events') AS log_bytes,
       pg_total_relation_size('turnlog.transcript') + pg_total_relation_size('turnlog.wire_ids')
           + pg_total_relation_size('turnlog.task_heads') AS projection_bytes
FROM turnlog.every_queued_turn q;

COMMENT ON VIEW turnlog.status IS 'One row for the whole database: backlog, oldest pending turn, expired leases and sizes.';
