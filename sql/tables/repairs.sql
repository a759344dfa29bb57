CREATE TABLE turnlog.repairs (
    step    bigint NOT NULL,
    seq     int NOT NULL,  -- the event concerned
    since   int NOT NULL,  -- the event that made it so
    task_id text COLLATE "C" NOT NULL,
    reason  text NOT NULL, -- see projection/repairs.sql
    marks   int[],         -- the lifetime of each of its cache marks, in seconds
    PRIMARY KEY (task_id, step, seq, reason)
);
