CREATE TABLE turnlog.timers (
    due_at  timestamptz NOT NULL,
    seq     int NOT NULL, -- the event that set it, which says what it is for; see delivery/timers.sql
    task_id text COLLATE "C" NOT NULL,
    tenant  text COLLATE "C" NOT NULL,
    PRIMARY KEY (task_id, seq)
);

CREATE INDEX timers_due ON turnlog.timers (due_at, task_id, seq);
CREATE INDEX timers_due_by_tenant ON turnlog.timers (tenant, due_at, task_id, seq);
