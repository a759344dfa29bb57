-- Rows are only ever added, so that deleting one conversation never waits for the deletion of another.
CREATE TABLE turnlog.kept_usage (
    input_tokens       bigint,
    output_tokens      bigint,
    cached_tokens      bigint,
    cache_write_tokens bigint,
    reasoning_tokens   bigint,
    day                date NOT NULL,
    tenant             text NOT NULL,
    model              text
);

CREATE INDEX kept_usage_by_day ON turnlog.kept_usage (day, tenant);
