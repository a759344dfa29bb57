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
