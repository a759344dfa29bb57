CREATE TABLE turnlog.turns (
    turn_no         int NOT NULL,
    seq             int NOT NULL, -- of the message that opened it; 0 for turn 0
    follows         int,          -- the last turn up to this number is the one before it. Its versions have the same
    task_id         text COLLATE "C" NOT NULL,
    turn_id         text COLLATE "C" NOT NULL,
    ending          text,
    moved_seq       int,          -- the event that last changed delivery_status or ended the turn

    -- NULL unless the turn was submitted.
    delivery_status text,
    due_at          timestamptz,  -- when it became claimable, or when the lease ends. NULL while it is postponed
    attempt         int,          -- the seq of its claim
    worker          text,
    claims          int,
    lapses          int,          -- how many of its leases have expired

    retried_seq     int,          -- the event that last opened it again
    PRIMARY KEY (task_id, turn_no)
);

CREATE UNIQUE INDEX turns_live ON turnlog.turns (task_id) WHERE delivery_status IN ('claimed', 'dispatched');
CREATE INDEX turns_queued ON turnlog.turns (task_id, turn_no) WHERE delivery_status IS NOT NULL AND ending IS NULL;
