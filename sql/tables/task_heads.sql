CREATE TYPE turnlog.summary AS (seq int, through int, exposed int[]);

CREATE TABLE turnlog.task_heads (
    task_id       text COLLATE "C" PRIMARY KEY,
    tenant        text NOT NULL,
    erased        boolean NOT NULL DEFAULT false,
    typed         boolean NOT NULL DEFAULT false, -- has a row that the gate applies to
    live_turn     int,
    ready_at      timestamptz,
    summaries     turnlog.summary[],              -- newest first; each stands in if those before it are voided
    summaries_seq int,                            -- the event that last changed them
    settled       varbit,                         -- a bit for each block of turns; see context/settled.sql
    settled_as    text,                           -- the format in which they need no repair
    owner         text,
    title         text,
    details       json,

    -- Not derived from the log.
    locked_by     xid8,
    locked_at     timestamptz,
    rebuilt_at    timestamptz
) WITH (fillfactor = 70);

CREATE INDEX heads_ready ON turnlog.task_heads (ready_at, task_id) WHERE ready_at IS NOT NULL;
CREATE INDEX heads_ready_by_tenant ON turnlog.task_heads (tenant COLLATE "C", ready_at, task_id)
    WHERE ready_at IS NOT NULL;
CREATE INDEX heads_by_owner ON turnlog.task_heads (tenant, owner) WHERE owner IS NOT NULL;

COMMENT ON TABLE turnlog.task_heads IS
    'Internal. One row per task: the lock that writers take, and its place in the queue.';
COMMENT ON COLUMN turnlog.task_heads.ready_at IS
    'When claim next has something to do here: a pending turn or a lapsed lease.';
