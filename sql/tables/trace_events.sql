CREATE TABLE turnlog.trace_events (
    -- What was sent.
    task_id      text COLLATE "C" NOT NULL,
    seq          int NOT NULL,
    event_id     text COLLATE "C",
    turn_id      text COLLATE "C" NOT NULL,
    event_type   text NOT NULL,
    format       text,
    data         json NOT NULL,
    meta         json,
    attempt      int,
    created_at   timestamptz NOT NULL,
    tenant       text NOT NULL DEFAULT turnlog.current_tenant(),
    expected_seq int,
    delivery     text, -- 'pending' submits a message. Admission also stamps here a turn's new delivery_status

    -- What admission decided, so that a replay needs no clock, setting or rule.
    turn_no      int NOT NULL,
    nonce        int NOT NULL, -- tells this event from a rolled-back one that had the same seq
    role         text,         -- message: user (opens a turn), assistant, system (for the model alone) or tool
    wire         text,         -- message: its request form, if that is not data. rebuild renews it
    message_type text,
    answers      bigint[],     -- message: for its nth result, the call_ref that it answers; else the calls it moves
    reused       int[],        -- message: the nth calls whose id an earlier call has
    row_position bigint,       -- a transcript row, other than a new message's own, that the event makes or changes
    row_status   text,         -- and that row's new status
    ending       text,         -- how the event ends its turn
    due_at       timestamptz,  -- when the turn became claimable, or when its lease ends
    target_seq   int,          -- delta: the first of its stream; retracted, redacted: the event hidden
    text_range   int[],        -- delta: {start, end} within its stream; hiding a stream: how much had been streamed
    last_turn    int,          -- compacted: the last turn that it summarises, in whole or in part; deleted: the last
    name         text COLLATE "C", -- snapshot: its name; record: its key
    batch        int[],        -- in a keyed batch: how many events come {before, after} this one
    checksum     bytea,        -- what a retry must match, once prune has removed the payload, or redact a part of it
    copied       boolean,      -- made by fork
    scrubbed     boolean,      -- payload removed by redact or prune
    step         bigint,       -- the step that it belongs to, if it bears on the context; see base/positions.sql
    continues    boolean,      -- result: the next reply still belongs to this step
    reused_items int[],        -- message: the nth item ids that an earlier item has
    covers       int8multirange, -- the positions that a rewind or switch hides or shows, or that a summary stands for
    seen         json,         -- reply, delta: what it was made from; see context/seen.sql

    -- What a message's reader made of it, kept here so that a read needs no join. rebuild renews it.
    plain        boolean,      -- only a role and a string, which several formats take as it is
    signed       boolean,      -- has signed reasoning or a digest, which rest on everything before it
    bytes        int,          -- of its request form, less inline images and files
    media        int,          -- how many images and files it has
    gist         text,         -- what another format gets of it, if that is simple; see formats/gist.sql

    -- See admission/admit_finish.sql.
    followed     boolean,      -- message: another of its batch comes next
    no_answer    text,         -- a response, and the failure that it causes: why it leaves the user no answer

    -- What turnlog's own functions tell admission. No caller is granted these.
    trusted      boolean,      -- it is of a type that only they may write
    placement    text,         -- message: for the model alone, 'lead-in' to the next question or 'opener' of a turn
    batch_index  int,          -- message: its place in a list, from 0, for an error to name it by

    timer_at     timestamptz,  -- when claim has something to do because of it; see delivery/timers.sql
    traceparent  text,         -- opener: the W3C trace that its worker goes on with. No part of a retry's content
    bulk         jsonb,        -- message with images or files: see context/tokens.sql. rebuild renews it
    PRIMARY KEY (task_id, seq)
);

-- All partial, so that a plan made on empty statistics cannot pick one for another's query. Such a plan could still
-- pick the primary key for theirs, so a lookup by one of these is written as a range, in the index's order.
CREATE UNIQUE INDEX events_by_retry_key ON turnlog.trace_events (task_id, event_id) WHERE event_id IS NOT NULL;
CREATE INDEX events_by_name ON turnlog.trace_events (task_id, name, seq) WHERE name IS NOT NULL;
CREATE INDEX events_by_step ON turnlog.trace_events (task_id, step, seq) WHERE step IS NOT NULL;
CREATE INDEX events_by_target ON turnlog.trace_events (task_id, target_seq, seq) WHERE target_seq IS NOT NULL;

-- A tool result of a few kilobytes stays in its row, where reading it costs no TOAST lookup. The small
-- values beside it must say the same, or PostgreSQL moves each that has over 24 bytes out of such a row in its place.
ALTER TABLE turnlog.trace_events
    ALTER task_id SET STORAGE MAIN, ALTER event_id SET STORAGE MAIN, ALTER turn_id SET STORAGE MAIN,
    ALTER tenant SET STORAGE MAIN, ALTER meta SET STORAGE MAIN, ALTER answers SET STORAGE MAIN,
    ALTER reused SET STORAGE MAIN, ALTER seen SET STORAGE MAIN,
    ALTER data SET STORAGE MAIN, ALTER wire SET STORAGE MAIN;

DO $$
BEGIN
    IF EXISTS (SELECT FROM pg_settings WHERE name = 'default_toast_compression' AND 'lz4' = ANY (enumvals)) THEN
        ALTER TABLE turnlog.trace_events ALTER data SET COMPRESSION lz4, ALTER wire SET COMPRESSION lz4;
    END IF;
END
$$;

ALTER TABLE turnlog.trace_events ENABLE ROW LEVEL SECURITY;
