CREATE VIEW turnlog._backlog AS
SELECT count(q.pending_since) AS pending,
       min(q.pending_since) AS oldest_pending_at,
       count(q.lease_until) AS leased,
       count(*) FILTER (WHERE q.lease_until <= statement_timestamp()) AS expired_leases,
       count(*) FILTER (WHERE q.delivery_status = 'waiting') AS waiting,
       count(*) FILTER (WHERE q.delivery_status = 'outcome_unknown') AS outcome_unknown,
       count(*) FILTER (WHERE q.delivery_status = 'pending' AND q.waits_for = 'time') AS postponed,
       count(*) FILTER (WHERE q.delivery_status = 'scheduled') AS scheduled,
       min(q.claimed_at) AS longest_running_since,
       (array_agg(q.task_id ORDER BY q.claimed_at) FILTER (WHERE q.claimed_at IS NOT NULL))[1] AS longest_running_task
FROM turnlog._every_queue_entry q;

CREATE OR REPLACE VIEW turnlog.status AS
SELECT (SELECT max(version_num) FROM turnlog.alembic_version) AS revision,
       b.pending, b.oldest_pending_at, b.leased, b.expired_leases, b.waiting, b.outcome_unknown,
       pg_total_relation_size('turnlog.trace_events') AS log_bytes,
       (SELECT sum(pg_total_relation_size(name))::bigint FROM unnest(turnlog._projections()) AS name)
           AS projection_bytes,
       b.postponed, b.scheduled, b.longest_running_since, b.longest_running_task
FROM turnlog._backlog b;

COMMENT ON VIEW turnlog.status IS
    'One row for the whole database: backlog, oldest pending turn, leases, longest-running turn and sizes.';
