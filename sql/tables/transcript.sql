CREATE TABLE turnlog.transcript (
    task_id         text COLLATE "C" NOT NULL,
    position        bigint NOT NULL,
    seq             int NOT NULL,
    turn_no         int NOT NULL,
    turn_id         text COLLATE "C" NOT NULL,
    tenant          text NOT NULL,
    kind            text NOT NULL,
    role            text NOT NULL,
    status          text NOT NULL,
    created_at      timestamptz NOT NULL,
    message_seq     int,
    message_type    text,
    content         text,
    attachments     json,
    interactions    json,

    -- The state of a turn is kept on its opener.
    delivery_status text,
    due_at          timestamptz,
    attempt         int,
    worker          text,
    claims          int,
    lapses          int,
    ending          text,
    moved_seq       int,
    block_hash      bigint,
    PRIMARY KEY (task_id, position)
);

CREATE UNIQUE INDEX transcript_turn_bounds ON turnlog.transcript (task_id, role, turn_id) WHERE kind <> 'message';
CREATE UNIQUE INDEX transcript_live_claim ON turnlog.transcript (task_id)
    WHERE delivery_status IN ('claimed', 'dispatched');
CREATE INDEX transcript_unfinished ON turnlog.transcript (task_id, turn_no)
    WHERE delivery_status IS NOT NULL AND ending IS NULL;

COMMENT ON TABLE turnlog.transcript IS
    'What was said, before the gate. Kept by the log''s trigger; read it through turnlog.messages.';
COMMENT ON COLUMN turnlog.transcript.seq IS 'The event that made the row: its message, or its first delta.';
COMMENT ON COLUMN turnlog.transcript.kind IS 'opener, message or notice.';
COMMENT ON COLUMN turnlog.transcript.status IS
    'Visible: complete, streaming, interrupted, notice. '
    'Hidden: blank, retracted, rewound, discarded, anchor (turn 0''s state).';
COMMENT ON COLUMN turnlog.transcript.message_seq IS 'The event that holds the wire form.';
COMMENT ON COLUMN turnlog.transcript.content IS
    'Sanitised text. NULL when hidden, or when it is joined from deltas on read.';
COMMENT ON COLUMN turnlog.transcript.delivery_status IS
    'pending, claimed, dispatched, waiting, outcome_unknown, completed, failed or cancelled. NULL if never submitted.';
COMMENT ON COLUMN turnlog.transcript.due_at IS 'When a pending turn became claimable, or when the lease ends.';
COMMENT ON COLUMN turnlog.transcript.block_hash IS 'Of the text of 16 earlier turns, if they needed no repair.';
COMMENT ON COLUMN turnlog.transcript.moved_seq IS 'The event that last changed delivery_status or ended the turn.';

ALTER TABLE turnlog.transcript ENABLE ROW LEVEL SECURITY;
