-- What follows from how a reply finished; see formats/finish.sql. Admission stamps no_answer on a reply that leaves
-- the user with nothing, and a second trigger fails its turn once the statement has stored all of its rows.

-- The kind of finish of a stored message.
CREATE FUNCTION turnlog._stored_finish(format text, data json) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (turnlog._finish(format, turnlog._readable(data))).kind;
END
$$;

-- The model is told why a void call has not run, as it would be told a result. So its next reply is a new step.
CREATE FUNCTION turnlog._has_void_calls(task text, at_seq int) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (SELECT FROM turnlog.calls c WHERE c.task_id = task AND c.seq = at_seq AND c.voided IS NOT NULL);
END
$$;

-- Whether a message is a reply that the user can read, and that leaves the model nothing to do.
CREATE FUNCTION turnlog._is_answer(task text, message turnlog.neighbour) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
DECLARE
    said turnlog.reading := CASE WHEN message.role = 'assistant'
                                 THEN turnlog._reading_of(turnlog._event_at(task, message.seq)) END;
BEGIN
    RETURN said.text IS NOT NULL AND said.has_calls IS NULL AND said.finish IS DISTINCT FROM 'paused';
END
$$;

-- Why a reply with no calls leaves the user no answer, as its failure's reason. NULL if it does not, or if its
-- writer decides what comes next: that of a request item or a framework's message, of a batch that goes on, and one
-- that counts the events of a turn that it has not claimed, as an import does.
-- An ordinary end in a block that only its provider reads, such as a generated image, may be the answer.
CREATE FUNCTION turnlog._why_no_answer(e turnlog.trace_events, said turnlog.reading, last turnlog.neighbour)
RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    payload json := turnlog._readable(e.data);
BEGIN
    IF turnlog._is_response(e.format, payload) IS NOT TRUE OR e.turn_no = 0
       OR e.followed OR e.expected_seq IS NOT NULL AND e.attempt IS NULL THEN
        RETURN NULL;
    ELSIF said.finish = 'paused' OR turnlog._is_answer(e.task_id, last)
          OR said.finish IS NULL AND (said.parts[cardinality(said.parts)]).kind IN ('opaque', 'hosted_call') THEN
        RETURN NULL;
    END IF;
    RETURN concat(coalesce(said.finish, 'empty'), ' (' || nullif(
        substring((turnlog._finish(e.format, payload)).reason COLLATE "C" FROM '^\w{1,64}$'), said.finish) || ')');
END
$$;

-- The failure has the stamp too, by which admit_ending knows it. A later row of the statement may have ended the turn,
-- or gone on with the conversation.
CREATE FUNCTION turnlog._fail_unanswered() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    e turnlog.trace_events := NEW; -- on Citus, NEW has a shard's row type
    task text := e.task_id;
    reply_seq int := e.seq;
    failure json := json_build_object('step', 'model', 'reason', e.no_answer, 'detail', NULL);
BEGIN
    IF e.role IS NULL OR e.copied OR (turnlog._turn_at(task, e.turn_no)).ending IS NOT NULL THEN
        RETURN NULL;
    END IF;
    PERFORM FROM turnlog.trace_events l
    WHERE l.task_id = task AND l.seq > reply_seq AND (l.role IS NOT NULL OR turnlog._changes_branch(l.event_type))
    LIMIT 1;
    IF NOT FOUND THEN
        INSERT INTO turnlog.trace_events (task_id, event_type, data, turn_id, attempt, created_at, tenant, no_answer)
        VALUES (task, 'turn_failed', failure, e.turn_id, e.attempt, e.created_at, e.tenant, e.no_answer);
    END IF;
    RETURN NULL;
END
$$;

CREATE TRIGGER fail_unanswered AFTER INSERT ON turnlog.trace_events
    FOR EACH ROW WHEN (NEW.no_answer IS NOT NULL) EXECUTE FUNCTION turnlog._fail_unanswered();

COMMENT ON TRIGGER fail_unanswered ON turnlog.trace_events IS
    'Appends turn_failed after a response that leaves the user no answer. Do not ENABLE ALWAYS.';
