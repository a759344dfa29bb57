-- Takes the task's lock, so that the call stays as it is returned.
CREATE FUNCTION turnlog._locked_call(task text, handle text, for_tenant text) RETURNS turnlog.calls
LANGUAGE plpgsql AS $$
DECLARE
    head turnlog.task_heads;
BEGIN
    PERFORM turnlog._check_id('task_id', task);
    head := turnlog._lock_task(task, turnlog.current_tenant(for_tenant));
    RETURN turnlog._named_call(head, handle); -- a statement of its own, to see what the lock's last holder wrote
END
$$;

CREATE FUNCTION turnlog._neutral_result(handle text, output json, is_error boolean) RETURNS json
LANGUAGE sql STABLE
RETURN json_build_object('call', handle, 'output', output, 'is_error', is_error IS TRUE);

-- A neutral result as a message in its call's format, which a context in that format can send as it is stored.
-- NULL if that would lose anything.
CREATE FUNCTION turnlog._in_format_of(format text, call turnlog.calls, neutral json) RETURNS json
LANGUAGE plpgsql STABLE AS $$
DECLARE
    result turnlog.part;
    message json;
    read_back turnlog.part[];
BEGIN
    IF (turnlog._traits(format)).list_key IS NULL OR call.id IS NULL OR call.variant IS NOT NULL
       OR turnlog._readable(neutral)::text <> neutral::text THEN
        RETURN NULL;
    END IF;
    result := (turnlog._neutral_read(neutral))[1];
    result.id := call.id;
    result.name := call.name;
    message := turnlog._write(format, ARRAY[result], NULL);
    read_back := turnlog._read(format, message);
    RETURN CASE WHEN cardinality(read_back) = 1 AND (read_back[1]).output #>> '{}' = result.output #>> '{}'
                     AND ((read_back[1]).is_error IS TRUE) = (result.is_error IS TRUE) THEN message END;
END
$$;

-- Whether the provider's id is enough to tell which call a result answers.
CREATE FUNCTION turnlog._has_own_id(call turnlog.calls) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
DECLARE
    task text := call.task_id;
BEGIN
    PERFORM FROM turnlog.calls c
    WHERE c.task_id = task AND c.key = call.key AND c.result_seq IS NULL AND (c.seq, c.nth) <> (call.seq, call.nth)
    ORDER BY c.result_seq LIMIT 1; -- picks calls_by_id, whatever the statistics
    RETURN NOT FOUND;
END
$$;

-- The first result of a call stands. A tool that ran twice may have said something else, and that is nobody's fault.
CREATE FUNCTION turnlog._store_result(made turnlog.calls, neutral json, tenant text) RETURNS turnlog.receipt
LANGUAGE plpgsql AS $$
DECLARE
    reply turnlog.trace_events;
    message json;
BEGIN
    IF made.result_seq IS NOT NULL THEN
        RETURN turnlog._receipt_of(turnlog._event_at(made.task_id, made.result_seq));
    END IF;
    reply := turnlog._event_at(made.task_id, made.seq);
    message := CASE WHEN turnlog._has_own_id(made) THEN turnlog._in_format_of(reply.format, made, neutral) END;
    RETURN turnlog.append_event(made.task_id, 'message', coalesce(message, neutral), reply.turn_id,
        format => CASE WHEN message IS NULL THEN 'neutral' ELSE reply.format END, tenant => tenant);
END
$$;

-- A text argument cannot hold a NUL or half a surrogate pair, and a JSON string can.
CREATE FUNCTION turnlog.answer_json(
    task_id text, call text, output json, is_error boolean DEFAULT false, tenant text DEFAULT NULL
) RETURNS turnlog.receipt
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN turnlog._store_result(turnlog._locked_call(task_id, call, tenant),
        turnlog._neutral_result(call, output, is_error), tenant);
END
$$;

COMMENT ON FUNCTION turnlog.answer_json IS
    'answer, with the output as JSON: a string, which can hold any character, or a value to send as its JSON text.';

CREATE FUNCTION turnlog.answer(
    task_id text, call text, output text, is_error boolean DEFAULT false, tenant text DEFAULT NULL
) RETURNS turnlog.receipt
LANGUAGE sql
RETURN turnlog.answer_json(task_id, call, to_json(output), is_error, tenant);

COMMENT ON FUNCTION turnlog.answer IS
    'Stores a call''s result, which a context has in whichever format is asked for. '
    'It needs no lease, and the first stands.';
