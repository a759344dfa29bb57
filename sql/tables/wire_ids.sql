CREATE TABLE turnlog.wire_ids (
    task_id    text COLLATE "C" NOT NULL,
    key        bigint NOT NULL,
    ref        bigint NOT NULL,
    turn_no    int NOT NULL,
    result_seq int,
    is_error   boolean,
    repeats    boolean, -- an earlier call had this id
    name       text,    -- the tool; NULL for an item id
    format     text,    -- the call's; NULL if the id is rewritten even in that format
    PRIMARY KEY (task_id, key, ref)
);

COMMENT ON TABLE turnlog.wire_ids IS
    'Internal. Every standing tool call and item id, to pair results and to notice reuse.';
