CREATE TABLE turnlog.usage_reports (
    key                bigint NOT NULL, -- a hash of the response's id or, if it has none, the seq
    created_at         timestamptz NOT NULL,
    input_tokens       bigint,
    output_tokens      bigint,
    cached_tokens      bigint,
    cache_write_tokens bigint,
    reasoning_tokens   bigint,
    seq                int NOT NULL,    -- the last event that reports this response
    day                date NOT NULL,
    task_id            text COLLATE "C" NOT NULL,
    turn_id            text COLLATE "C" NOT NULL,
    tenant             text NOT NULL,
    model              text,
    usage              json NOT NULL,
    PRIMARY KEY (task_id, key)
);

CREATE INDEX usage_by_day ON turnlog.usage_reports (day, tenant);
