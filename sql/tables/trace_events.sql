CREATE TABLE turnlog.trace_events (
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
    delivery     text,

    -- Stamps. Admission decides them once, so a replay needs no clock, setting or rule.
    turn_no      int NOT NULL,
    nonce        int NOT NULL, -- tells this event from a rolled-back one that had the same seq
    opener_seq   int,          -- of its turn, if that is now the current one, not submitted and not ended
    role         text,         -- message: user (opens a turn), assistant, system (instructions) or tool
    shape        text,         -- set on every event that bears on the context; see formats/part.sql
    wire         text,         -- message: its request form, if that is not data; items joined by commas
    items        int,          -- message: how many items wire holds, if not one
    marks        int,          -- message: how many cache marks it carries
    text_hash    bigint,       -- message: of its text, to compare with the transcript's
    message_type text,
    answers      bigint[],     -- message: by part number, the call that a result answers
    reused       int[],        -- message: parts whose call id was used before
    clashes      int[],        -- message: parts whose call id (n) or item id (-n) even its own format refuses
    row_position bigint,       -- the transcript row that the event makes or changes
    row_status   text,         -- and that row's new status
    ending       text,         -- how the event ends its turn
    due_at       timestamptz,  -- when the turn became claimable, or when its lease ends
    target_seq   int,          -- delta, message: the first delta of its stream; retracted, redacted: what is hidden
    text_range   int[],        -- delta: {start, end} within its stream
    last_turn    int,          -- rewound, compacted: the last turn covered
    block_hash   bigint,       -- an opener: of the block of turns that it settles; see context/settled.sql
    exposed      int[],        -- compacted: covered turns that hold more than the summary saw
    name         text COLLATE "C", -- snapshot: its name
    batch        int[],        -- in a keyed batch: how many events come {before, after} this one
    digest       bytea,        -- what a retry must match, if data alone no longer tells
    copied       boolean,      -- made by fork
    scrubbed     boolean,      -- payload removed by redact or prune
    PRIMARY KEY (task_id, seq)
);

-- All partial, so that a plan made on empty statistics cannot pick one for another's query. Such a plan could still
-- pick the primary key for theirs, so a lookup by one of these is written as a range, in the index's order.
CREATE UNIQUE INDEX events_by_retry_key ON turnlog.trace_events (task_id, event_id) WHERE event_id IS NOT NULL;
CREATE INDEX events_in_context ON turnlog.trace_events (task_id, turn_no, seq) WHERE shape IS NOT NULL;
CREATE INDEX events_streamed ON turnlog.trace_events (task_id, turn_no, seq) WHERE event_type = 'delta';
CREATE INDEX events_marked ON turnlog.trace_events (task_id, turn_no, seq) WHERE marks IS NOT NULL;
CREATE INDEX events_hiding ON turnlog.trace_events (task_id, target_seq) WHERE event_type IN ('retracted', 'redacted');
CREATE UNIQUE INDEX events_by_name ON turnlog.trace_events (task_id, name) WHERE name IS NOT NULL;

-- A tool result of a few kilobytes stays in its row, where reading it costs no TOAST lookup.
ALTER TABLE turnlog.trace_events ALTER data SET STORAGE MAIN, ALTER wire SET STORAGE MAIN;

DO $$
BEGIN
    IF EXISTS (SELECT FROM pg_settings WHERE name = 'default_toast_compression' AND 'lz4' = ANY (enumvals)) THEN
        ALTER TABLE turnlog.trace_events ALTER data SET COMPRESSION lz4, ALTER wire SET COMPRESSION lz4;
    END IF;
END
$$;

COMMENT ON TABLE turnlog.trace_events IS
    'The log, and the only thing a service writes. Columns after "delivery" are internal stamps.';
COMMENT ON COLUMN turnlog.trace_events.task_id IS 'One conversation. Chosen by the caller.';
COMMENT ON COLUMN turnlog.trace_events.seq IS 'Per task, from 1, in commit order. Given by the trigger.';
COMMENT ON COLUMN turnlog.trace_events.event_id IS 'Optional retry key, unique per task.';
COMMENT ON COLUMN turnlog.trace_events.turn_id IS 'The turn. Also the retry key of its opener and of its ending.';
COMMENT ON COLUMN turnlog.trace_events.format IS 'Of a message: openai_chat (default), openai_responses or anthropic.';
COMMENT ON COLUMN turnlog.trace_events.data IS 'The payload, kept as sent.';
COMMENT ON COLUMN turnlog.trace_events.meta IS
    'attachments, interactions, message_type, audience, model, usage, and anything of the caller''s.';
COMMENT ON COLUMN turnlog.trace_events.attempt IS 'The fencing token that claim returned.';
COMMENT ON COLUMN turnlog.trace_events.created_at IS 'The server''s clock unless given. Never decides order.';
COMMENT ON COLUMN turnlog.trace_events.expected_seq IS
    'If given, the event is refused unless this is the task''s last seq.';
COMMENT ON COLUMN turnlog.trace_events.delivery IS
    'Give ''pending'' to queue a user message for a worker. On other events, the turn''s new delivery status.';

ALTER TABLE turnlog.trace_events ENABLE ROW LEVEL SECURITY;
