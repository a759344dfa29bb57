CREATE TABLE turnlog.wire_ids (
    task_id text COLLATE "C" NOT NULL,
    key     bigint NOT NULL, -- a hash of the id
    seq     int NOT NULL,
    step    bigint NOT NULL,
    PRIMARY KEY (task_id, key, seq)
);
