CREATE TABLE turnlog.calls (
    step       bigint NOT NULL,
    key        bigint NOT NULL, -- a hash of id, which can be kilobytes long
    seq        int NOT NULL,    -- the message that made it
    nth        int NOT NULL,    -- among that message's calls
    part_no    int NOT NULL,    -- among that message's parts
    attempt    int,
    result_seq int,
    is_error   boolean,
    pauses     boolean,         -- it was made while a tool of the provider's own was running
    reused     boolean,         -- an earlier call has its id
    task_id    text COLLATE "C" NOT NULL,
    id         text,            -- the provider's, where the format has one
    name       text NOT NULL,
    variant    text,            -- the sort of tool, unless a plain function
    arguments  int4range,       -- an excerpt of its message, if that has a gist; see formats/gist.sql
    output     int4range,       -- the same, of its result

    -- The events that have moved it; see agent/admit_call_move.sql.
    asked_seq      int,
    approved_seq   int,
    dispatched_seq int,

    -- How its reply finished, if that was cut short; see formats/finish.sql. The call is then void: it is never handed
    -- out, though it still takes a result from whoever has run it anyway.
    voided         text,

    handed_seq     int, -- the event that handed it off, which dispatched it too
    PRIMARY KEY (task_id, seq, nth)
);

-- Each is partial on its own column, so that a plan made on empty statistics cannot pick it for the other's query.
CREATE INDEX calls_by_id ON turnlog.calls (task_id, key, result_seq) WHERE key IS NOT NULL;
CREATE INDEX calls_open ON turnlog.calls (task_id, step) WHERE result_seq IS NULL AND step IS NOT NULL;
