CREATE TABLE turnlog.transcript (
    task_id         text COLLATE "C" NOT NULL,
    position        bigint NOT NULL,
    seq             int NOT NULL,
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

    -- On the message that opens a turn, as turnlog.turns has them.
    delivery_status text,
    ending          text,
    PRIMARY KEY (task_id, position)
);

-- A turn has one opener and at most one notice.
CREATE UNIQUE INDEX transcript_turn_bounds ON turnlog.transcript (task_id, role, turn_id) WHERE kind <> 'message';

ALTER TABLE turnlog.transcript ENABLE ROW LEVEL SECURITY;
