CREATE VIEW turnlog._backlog AS
SELECT count(*) FILTER (WHERE q.delivery_status = 'pending') AS pending,
       min(q.pending_since) AS oldest_pending_at,
       count(q.lease_until) AS leased,
       count(*) FILTER (WHERE q.lease_until <= statement_timestamp()) AS expired_leases,
       count(*) FILTER (WHERE q.delivery_status = 'waiting') AS waiting,
       count(*) FILTER (WHERE q.delivery_status = 'outcome_unknown') AS outcome_unknown
FROM turnlog._every_queue_entry q;

CREATE OR REPLACE VIEW turnlog.status AS
SELECT (SELECT max(version_num) FROM turnlog.alembic_version) AS revision, b.*,
       pg_total_relation_size('turnlog.trace_events') AS log_bytes,
       (SELECT sum(pg_total_relation_size(name))::bigint FROM unnest(turnlog._projections()) AS name) AS projection_bytes
FROM turnlog._backlog b;

COMMENT ON VIEW turnlog.status IS
    'One row for the whole database: backlog, oldest pending turn, expired leases and sizes.';
