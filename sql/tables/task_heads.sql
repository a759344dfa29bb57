-- A summary, the last turn that it speaks of, and the positions that it still stands for.
CREATE TYPE turnlog.standing_summary AS (seq int, last_turn int, covers int8multirange);

CREATE TABLE turnlog.task_heads (
    task_id       text COLLATE "C" PRIMARY KEY,
    tenant        text NOT NULL,
    erased        boolean NOT NULL DEFAULT false,
    live_turn     int,         -- the turn that a worker holds
    ready_at      timestamptz, -- when its lease ends, or since when it has had a turn to claim
    summaries_seq int,         -- the event that last changed the summaries
    owner         text,
    title         text,
    details       json,

    -- Not derived from the log.
    locked_by     xid8,
    locked_at     timestamptz,
    rebuilt_at    timestamptz,

    hidden        int8multirange NOT NULL DEFAULT '{}', -- the positions of rewound turns
    summaries     turnlog.standing_summary[],           -- newest first; each stands in if those before it are voided
    reply_format  text,                                 -- of the last reply

    -- What the task has ever held, so that a write or a read need not look for what is not there.
    formats       text[] NOT NULL DEFAULT '{}', -- of its messages; a plain one counts as "plain"
    message_types text[] NOT NULL DEFAULT '{}', -- in the order of their first use
    has_streams   boolean NOT NULL DEFAULT false,
    has_signed    boolean NOT NULL DEFAULT false,

    switched_seq  int, -- the last switch, unless a rewind has come since
    deleted_seq   int, -- the event that deleted all before it,
    deleted_turns int, -- and the number of the last turn until then

    configured_seq int, -- the event that last set the instructions and tools, or redacted them

    active        tstzrange, -- holds the time when something was last said; see projection/activity.sql
    annotated_seq int,       -- the last annotation

    -- Of a sub-agent's task.
    parent_task   text COLLATE "C",
    parent_call   text,
    root_task     text COLLATE "C",

    steered_turn  int,     -- the last turn that was made a steering message
    parent_waits  boolean, -- the parent's call is handed off to this task; see agent/errands.sql
    has_media     boolean DEFAULT false -- it has ever held an image or a file. NULL if that is not known
) WITH (fillfactor = 70);

CREATE INDEX heads_ready ON turnlog.task_heads (ready_at, task_id) WHERE ready_at IS NOT NULL;
CREATE INDEX heads_ready_by_tenant ON turnlog.task_heads (tenant COLLATE "C", ready_at, task_id)
    WHERE ready_at IS NOT NULL;
-- The second's collation and condition keep a plan for one owner's tasks, or for one task, from reading all of it.
CREATE INDEX heads_by_owner ON turnlog.task_heads
    (tenant, owner, (upper(active) - lower(active)), lower(active), task_id)
    WHERE owner IS NOT NULL;
CREATE INDEX heads_by_tenant ON turnlog.task_heads
    (tenant COLLATE "C", (upper(active) - lower(active)), lower(active), task_id)
    WHERE lower(active) IS NOT NULL;
CREATE INDEX heads_by_parent ON turnlog.task_heads (parent_task, task_id) WHERE parent_task IS NOT NULL;
