CREATE TABLE turnlog.transcript (
    task_id         text COLLATE "C" NOT NULL,
    position        bigint NOT NULL,
    seq             int NOT NULL,  -- the event that made the row: a message, a stream's first delta or a failure
    turn_id         text COLLATE "C" NOT NULL,
    tenant          text NOT NULL,
    kind            text NOT NULL, -- opener (of a turn), message or notice (of a failure)
    role            text NOT NULL,
    status          text NOT NULL, -- see is_visible. The others are blank, retracted and discarded
    created_at      timestamptz NOT NULL,
    message_seq     int,           -- the message whose text it has. NULL for a stream that none has completed
    message_type    text,
    content         text,          -- NULL while it is streaming, and once it is hidden
    attachments     json,
    interactions    json,

    -- On the message that opens a turn, as turnlog.turns has them.
    delivery_status text,
    ending          text,

    finish          text,          -- length or refusal, on a reply that was cut short
    PRIMARY KEY (task_id, position)
);

-- A turn has one opener and at most one notice.
CREATE UNIQUE INDEX transcript_turn_bounds ON turnlog.transcript (task_id, role, turn_id) WHERE kind <> 'message';

ALTER TABLE turnlog.transcript ENABLE ROW LEVEL SECURITY;
