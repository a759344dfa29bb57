CREATE TABLE turnlog.usage_reports (
    key        bigint NOT NULL,  -- a hash of the response's id or, if it has none, the seq
    created_at timestamptz NOT NULL,
    seq        int NOT NULL,     -- the last event that reports this response
    day        date NOT NULL,
    in_meta    boolean NOT NULL, -- the caller gave the report, so it need not be in its message's format
    task_id    text COLLATE "C" NOT NULL,
    turn_id    text COLLATE "C" NOT NULL,
    tenant     text NOT NULL,
    format     text,
    model      text,
    usage      json NOT NULL,    -- as reported. It is counted on reading, which keeps that off the write path
    PRIMARY KEY (task_id, key)
);

CREATE INDEX usage_by_day ON turnlog.usage_reports (day, tenant);
