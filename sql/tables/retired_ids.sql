CREATE TABLE turnlog.retired_ids (
    task_id text COLLATE "C" NOT NULL,
    key     bigint NOT NULL, -- a hash of an event_id or a turn_id; see chat/delete.sql
    PRIMARY KEY (task_id, key)
);
