-- While an old snapshot is open, the indexes of due work keep an entry for all that was ever due, and each claim would
-- pass over them again. So a session remembers a time before which nothing is left, and starts there.
--
-- That is sound because nothing is entered under a time that has passed (see _ready_at), by a transaction that has
-- its id by then. Once all that had an id at some time have ended, whatever is due before that time can be seen.
CREATE TYPE turnlog.claim_memory AS (
    scope       text,        -- the tenant that it claims for; NULL for any
    since       timestamptz, -- nothing is due before this
    settled_at  timestamptz, -- all that is due before this can be seen,
    next_at     timestamptz, -- and so can all that is due before this,
    next_xid    bigint,      -- once the transactions before this one have ended
    good_until  timestamptz, -- in case the clock is set back, or an owner edits the tables
    last_tenant text         -- the one that it served last
);

-- Call this before looking for work. Citus's workers have transactions that the coordinator knows nothing of.
CREATE FUNCTION turnlog._recall(for_tenant text) RETURNS turnlog.claim_memory
LANGUAGE plpgsql AS $$
DECLARE
    memory turnlog.claim_memory := json_populate_record(
        NULL::turnlog.claim_memory, nullif(current_setting('turnlog.claim_memory', true), '')::json);
    snapshot pg_snapshot := pg_current_snapshot();
    oldest_xid bigint := pg_snapshot_xmin(snapshot)::text;
    next_xid bigint := pg_snapshot_xmax(snapshot)::text::bigint + age(xid(pg_snapshot_xmax(snapshot)));
BEGIN
    IF (memory.scope IS NOT DISTINCT FROM for_tenant AND now() BETWEEN memory.since AND memory.good_until
        AND current_setting('citus.version', true) IS NULL) IS NOT TRUE THEN
        memory := ROW(for_tenant, '-infinity', '-infinity', '-infinity', 0, now() + '1 minute', memory.last_tenant);
    END IF;
    IF oldest_xid >= memory.next_xid THEN
        memory.settled_at := CASE WHEN oldest_xid >= next_xid THEN now() ELSE memory.next_at END;
        memory.next_at := now();
        memory.next_xid := next_xid;
    END IF;
    RETURN memory;
END
$$;

-- first_due_at is the earliest that it found, if any.
CREATE FUNCTION turnlog._remember(memory turnlog.claim_memory, first_due_at timestamptz) RETURNS text
LANGUAGE plpgsql AS $$
BEGIN
    memory.since := greatest(memory.since, least(memory.settled_at, first_due_at));
    RETURN set_config('turnlog.claim_memory', to_json(memory)::text, false);
END
$$;
