-- Everything but a message. Returns NULL if the event repeats what the log already says.
CREATE FUNCTION turnlog.admit_other(e turnlog.trace_events, live_turn int, tail turnlog.tail)
RETURNS turnlog.trace_events
LANGUAGE plpgsql AS $$
DECLARE
    turn turnlog.transcript;
    is_trace boolean := e.event_type LIKE 'trace._%';
BEGIN
    IF e.delivery IS NOT NULL THEN
        PERFORM turnlog.refuse_delivery();
    END IF;
    e.format := NULL;
    -- These need no attempt, but one that is given must be current.
    IF e.attempt IS NOT NULL
       AND e.event_type IN ('retracted', 'rewound', 'compacted', 'snapshot', 'task_described') THEN
        turn := turnlog.joined_turn(e.task_id, NULL, e.attempt, live_turn, tail);
        IF e.attempt <> coalesce(turn.attempt, 0) THEN
            PERFORM turnlog.refuse_attempt(turn, e.attempt);
        END IF;
    END IF;
    -- redacted and erased arrive with a stamp that only the schema's owner can set.
    IF e.event_type = 'retracted' OR e.event_type = 'redacted' AND e.target_seq IS NOT NULL THEN
        RETURN turnlog.admit_hiding(e);
    ELSIF e.event_type = 'rewound' THEN
        RETURN turnlog.admit_rewind(e);
    ELSIF e.event_type = 'delivery_claimed' THEN
        RETURN turnlog.admit_claim(e);
    END IF;
    -- A trace may name a turn that does not exist yet.
    turn := turnlog.joined_turn(e.task_id, CASE WHEN NOT is_trace THEN e.turn_id END, e.attempt, live_turn, tail);
    e.turn_no := turn.turn_no;
    IF turn.kind = 'current' AND (e.event_type = 'delta' OR is_trace AND e.turn_id IS NULL) THEN
        e.opener_seq := turn.seq;
    END IF;
    IF e.turn_id IS NULL AND e.attempt IS NULL AND live_turn IS NULL AND tail.opener_seq IS NULL THEN
        PERFORM turnlog.require_obvious_turn(e);
    END IF;
    e.turn_id := coalesce(e.turn_id, turn.turn_id);
    CASE
        WHEN e.event_type = 'delta' THEN
            RETURN turnlog.admit_delta(e, turn);
        WHEN e.event_type IN ('turn_completed', 'turn_failed', 'turn_cancelled') THEN
            RETURN turnlog.admit_ending(e, turn);
        WHEN e.event_type IN ('delivery_renewed', 'delivery_dispatched', 'delivery_suspended',
                              'delivery_expired', 'delivery_requeued') THEN
            RETURN turnlog.admit_move(e, turn);
        WHEN e.event_type = 'compacted' THEN
            RETURN turnlog.admit_summary(e);
        WHEN e.event_type = 'snapshot' THEN
            RETURN turnlog.admit_snapshot(e);
        WHEN e.event_type = 'task_described' THEN
            PERFORM turnlog.check_id('owner', coalesce(turnlog.readable(e.data) ->> 'owner', 'x'));
        WHEN is_trace OR e.event_type = 'erased' AND e.target_seq IS NOT NULL THEN
            NULL;
        ELSE
            PERFORM turnlog.refuse('invalid_input',
                format('unknown event_type "%s"; your own must start with "trace."', left(e.event_type, 60)));
    END CASE;
    RETURN e;
END
$$;

-- The one write path: admit the event (lock, retry check, rules, stamps), then project it.
-- It runs BEFORE each row, so that row two of an INSERT sees what row one did. A retry inserts nothing.
CREATE FUNCTION turnlog.on_event() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    e turnlog.trace_events := NEW; -- on Citus, NEW has a shard's row type
    head turnlog.task_heads;
    tail turnlog.tail;
    said turnlog.reading;
    admitted turnlog.trace_events;
    payload text := e.data;
    is_message boolean := e.event_type = 'message';
BEGIN
    IF (turnlog.are_plain_ids(e.task_id, e.event_type, e.tenant, e.event_id, e.turn_id)
        AND turnlog.is_plain_object(payload) AND e.seq IS NULL) IS NOT TRUE THEN
        IF e.copied THEN
            RETURN e; -- fork's copies were admitted once already
        END IF;
        e := turnlog.checked(e);
    ELSIF e.meta IS NOT NULL THEN
        IF NOT turnlog.is_plain_object(e.meta::text) THEN
            e := turnlog.checked(e);
        END IF;
    END IF;
    IF is_message THEN
        e.format := coalesce(e.format, 'openai_chat');
        IF turnlog.may_need_stamps(e.format, payload) THEN
            e := turnlog.stamp_wire(e);
        END IF;
        said := turnlog.read_message(e.format, e.data, e.wire, e.meta);
    END IF;

    head := turnlog.lock_task(e.task_id, e.tenant);
    IF e.event_id IS NOT NULL OR e.turn_id IS NOT NULL AND said.role = 'user' THEN
        IF turnlog.is_retry(e, said.role = 'user') THEN
            RETURN NULL;
        END IF;
    END IF;
    tail := turnlog.tail_of(e.task_id);
    e.seq := coalesce(tail.seq + 1, 1);
    e.nonce := random() * 2e9;
    e.created_at := coalesce(e.created_at, clock_timestamp());
    IF is_message THEN
        e := turnlog.admit_message(e, said, head.live_turn, tail);
    ELSE
        admitted := turnlog.admit_other(e, head.live_turn, tail);
        IF admitted.seq IS NULL THEN
            RETURN NULL;
        END IF;
        e := admitted;
    END IF;
    IF e.expected_seq <> e.seq - 1 THEN
        PERFORM turnlog.refuse('seq_mismatch',
            format('task %s is at seq %s, not %s', e.task_id, e.seq - 1, e.expected_seq));
    END IF;

    head := turnlog.project(e, said, head);
    RETURN e;
END
$$;

CREATE TRIGGER admit_and_project BEFORE INSERT ON turnlog.trace_events
    FOR EACH ROW EXECUTE FUNCTION turnlog.on_event();

COMMENT ON TRIGGER admit_and_project ON turnlog.trace_events IS
    'Holds every rule. Do not ENABLE ALWAYS: a replica receives the projections ready-made.';
