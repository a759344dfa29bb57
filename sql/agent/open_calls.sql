CREATE TYPE turnlog.open_call AS (
    call text, turn_id text, name text, arguments json, approval text, dispatched boolean, provider_id text,
    handed_off boolean
);

COMMENT ON TYPE turnlog.open_call IS 'A call with no result. approval is NULL, asked or approved.';

-- A JSON object. What a model wrote that is not one, as for a custom tool, is given as a JSON string.
CREATE FUNCTION turnlog._call_arguments(written text) RETURNS json
LANGUAGE sql STABLE
RETURN CASE WHEN turnlog._is_blank(written) THEN '{}'::json
            WHEN NOT turnlog._nests_too_deep(written) AND turnlog._is_json_object(written) THEN written::json
            ELSE to_json(written) END;

-- A call that needed approval and was never started is withdrawn when its turn ends.
CREATE FUNCTION turnlog._is_withdrawn(asked_seq int, dispatched_seq int, ending text) RETURNS boolean
LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN asked_seq IS NOT NULL AND dispatched_seq IS NULL AND ending IS NOT NULL;

CREATE FUNCTION turnlog._open_calls(head turnlog.task_heads, steps int8multirange) RETURNS SETOF turnlog.open_call
LANGUAGE plpgsql STABLE AS $$
DECLARE
    task text := head.task_id;
    call turnlog.calls;
    reply turnlog.trace_events;
    parts turnlog.part[];
    part turnlog.part;
BEGIN
    FOR call IN SELECT * FROM turnlog._unanswered_calls(task, range_merge(steps)) c
                WHERE NOT c.step <@ head.hidden ORDER BY c.step, c.seq, c.nth LOOP
        CONTINUE WHEN turnlog._is_withdrawn(
            call.asked_seq, call.dispatched_seq, (turnlog._turn_at(task, turnlog._turn_of(call.step))).ending);
        IF reply.seq IS DISTINCT FROM call.seq THEN
            reply := turnlog._event_at(task, call.seq);
            parts := (turnlog._reading_of(reply)).parts;
        END IF;
        part := parts[call.part_no];
        RETURN NEXT ROW(
            turnlog._call_handle(call.key, call.seq, call.part_no), reply.turn_id, part.name,
            turnlog._call_arguments(part.text),
            CASE WHEN call.approved_seq IS NOT NULL THEN 'approved' WHEN call.asked_seq IS NOT NULL THEN 'asked' END,
            call.dispatched_seq IS NOT NULL, part.id, call.handed_seq IS NOT NULL)::turnlog.open_call;
    END LOOP;
END
$$;

CREATE FUNCTION turnlog.open_calls(task_id text, turn_id text DEFAULT NULL, tenant text DEFAULT NULL)
RETURNS SETOF turnlog.open_call
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    head turnlog.task_heads := turnlog._read_head(task_id, tenant);
    turn_no int;
BEGIN
    IF head.erased IS NOT FALSE THEN
        RETURN;
    ELSIF turn_id IS NOT NULL THEN
        turn_no := (turnlog._required_turn(task_id, turn_id)).turn_no;
    END IF;
    RETURN QUERY SELECT * FROM turnlog._open_calls(
        head, CASE WHEN turn_no IS NULL THEN turnlog._every_position() ELSE turnlog._whole_turns(turn_no, turn_no) END);
END
$$;

COMMENT ON FUNCTION turnlog.open_calls IS
    'The calls that have no result, in order: of every turn, or of one. '
    'Never those that are withdrawn, or of a reply that was cut short.';
