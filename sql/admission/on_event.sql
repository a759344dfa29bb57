-- The one write path: check and read the event, take the task's lock, admit it, project it.
-- It runs BEFORE each row, so that row two of an INSERT sees what row one did. A retry inserts nothing.
--
-- PL/pgSQL prepares each expression that it reaches anew in every transaction. So here, and in all that this calls,
-- a cheap test stands before whatever is seldom needed, and a result is assigned rather than PERFORMed away.
CREATE FUNCTION turnlog._on_event() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    e turnlog.trace_events := NEW; -- on Citus, NEW has a shard's row type
    head turnlog.task_heads;
    last turnlog.neighbour;
    said turnlog.reading;
BEGIN
    -- A fork's copy has a seq, so it always comes this way. No caller is granted the column copied.
    IF (turnlog._are_short_ids(e.task_id, e.event_type, e.tenant, e.event_id, e.turn_id)
        AND turnlog._is_small_object(e.data) AND num_nonnulls(e.seq, e.meta, e.created_at) = 0) IS NOT TRUE THEN
        IF e.copied THEN
            RETURN e; -- fork's copies were admitted once already
        END IF;
        e := turnlog._checked_event(e);
    END IF;
    IF e.event_type = 'message' THEN
        e.format := turnlog._known_format(e.format);
        said := turnlog._read_message(e.format, e.data, e.meta);
        IF said.problem IS NOT NULL THEN
            PERFORM turnlog._refuse_problem(e.format, e.data, said.problem, e.batch_index);
        END IF;
    END IF;

    head := turnlog._lock_task(e.task_id, e.tenant);
    IF head.deleted_seq IS NOT NULL THEN
        e := turnlog._admit_after_deletion(e, said.role, head);
    END IF;
    IF coalesce(e.event_id, e.turn_id) IS NOT NULL THEN
        IF turnlog._is_retry(e, said.role = 'user' OR e.placement = 'opener', head.hidden) THEN
            RETURN NULL;
        END IF;
    END IF;
    SELECT l.seq, l.step, l.role, l.continues INTO last
    FROM turnlog.trace_events l WHERE l.task_id = e.task_id ORDER BY l.seq DESC LIMIT 1;
    e.seq := coalesce(last.seq + 1, 1);
    e.nonce := random() * 2e9;
    e.created_at := coalesce(e.created_at, clock_timestamp());

    IF said.role IS NULL THEN -- not a message
        e := turnlog._admit_other(e, head);
        IF e.seq IS NULL THEN -- it repeats what the log already says
            RETURN NULL;
        ELSIF head.parent_waits THEN
            e.timer_at := CASE WHEN turnlog._may_end_errand(e.event_type, e.ending) THEN clock_timestamp()
                               ELSE e.timer_at END;
        END IF;
    ELSE
        e := turnlog._admit_message(e, said, head, last);
        IF said.digest IS NOT NULL THEN
            IF turnlog._missed_redaction(e) THEN
                e := turnlog._with_digests_cut(e);
                said := turnlog._read_message(e.format, e.data, e.meta);
            END IF;
        END IF;
    END IF;
    IF e.expected_seq <> e.seq - 1 THEN
        PERFORM turnlog._refuse('seq_mismatch',
            format('task %s is at seq %s, not %s', e.task_id, e.seq - 1, e.expected_seq));
    END IF;

    IF said.role IS NULL THEN
        RETURN turnlog._project_other(e, head);
    END IF;
    RETURN turnlog._project_message(e, said, head);
END
$$;

CREATE TRIGGER admit_and_project BEFORE INSERT ON turnlog.trace_events
    FOR EACH ROW EXECUTE FUNCTION turnlog._on_event();

COMMENT ON TRIGGER admit_and_project ON turnlog.trace_events IS
    'Holds every rule. Do not ENABLE ALWAYS: a replica receives the projections ready-made.';
