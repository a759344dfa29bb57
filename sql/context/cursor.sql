-- A cursor says which context a caller has. It is this type as JSON text, without its nulls.
CREATE TYPE turnlog.cursor AS (
    -- What the model saw. A reply keeps these in trace_events.seen.
    seq        int,
    format     text,
    gate       bigint,
    cut        turnlog.cut,
    holds_from bigint,
    media_cost int,

    nonce      int,
    task       int,    -- a hash of the task's id
    rest       bigint, -- a hash of the arguments, and of all else outside the turns that the context depends on
    plan       turnlog.plan,
    resume     bigint, -- the step from which a later read starts again,
    items      int     -- and how many of the context's items came from there on
);

CREATE FUNCTION turnlog.rest_of(f turnlog.frame, rebuilt_at timestamptz, max_tokens int, bytes_per_token real)
RETURNS bigint
LANGUAGE sql STABLE
RETURN hashtextextended(ROW(
    (f).format, (f).gates, (f).cut, (f).changed_seq, (f).marks, extract(epoch FROM rebuilt_at), max_tokens, bytes_per_token
)::text, 0);

CREATE FUNCTION turnlog.cursor_of(f turnlog.frame, rest bigint) RETURNS turnlog.cursor
LANGUAGE sql IMMUTABLE
RETURN ROW((f).seq, (f).format, (f).gates[cardinality((f).gates)], (f).cut, nullif((f).holds_from, 0), (f).media_cost,
           (f).nonce, hashtext((f).task_id), rest, (f).plan, NULL, NULL)::turnlog.cursor;

CREATE FUNCTION turnlog.parsed_cursor(cursor json) RETURNS turnlog.cursor
LANGUAGE plpgsql STABLE AS $$
DECLARE
    parsed turnlog.cursor;
BEGIN
    IF json_typeof(cursor) = 'object' THEN
        parsed := json_populate_record(NULL::turnlog.cursor, cursor);
    END IF;
    IF num_nulls(parsed.seq, parsed.format, parsed.gate, parsed.task) > 0 THEN
        PERFORM turnlog.refuse('invalid_input', 'that is not a cursor that context_since returned');
    END IF;
    RETURN parsed;
END
$$;

-- What a reply was made from: what its cursor says or, with none, the log as it stood at the reply's last input.
CREATE FUNCTION turnlog.what_was_seen(e turnlog.trace_events, head turnlog.task_heads, last_input int) RETURNS json
LANGUAGE plpgsql STABLE AS $$
DECLARE
    seen turnlog.cursor;
    gates bigint[];
BEGIN
    IF e.seen IS NULL THEN
        gates := turnlog.gate_states(head.message_types);
        RETURN format('{"seq":%s,"gate":%s}', coalesce(last_input, 0), gates[cardinality(gates)]);
    END IF;
    seen := turnlog.parsed_cursor(e.seen);
    IF seen.task <> hashtext(e.task_id) OR seen.seq >= e.seq THEN
        PERFORM turnlog.refuse('invalid_input', format('seen is not the cursor of a context of task %s', e.task_id));
    ELSIF seen.seq < head.switched_seq THEN
        PERFORM turnlog.require_same_line(e, head.switched_seq);
    END IF;
    RETURN json_strip_nulls(to_json(ROW(
        seen.seq, seen.format, seen.gate, seen.cut, seen.holds_from, seen.media_cost, NULL, NULL, NULL, NULL, NULL, NULL
    )::turnlog.cursor));
END
$$;

-- The same for a stored reply, which seq names by any of its events.
CREATE FUNCTION turnlog.made_from(head turnlog.task_heads, at_seq int) RETURNS turnlog.cursor
LANGUAGE plpgsql STABLE AS $$
DECLARE
    task text := CASE WHEN NOT head.erased THEN head.task_id END;
    reply turnlog.trace_events := turnlog.event_at(task, at_seq);
    line turnlog.lines;
    seen turnlog.cursor;
BEGIN
    IF reply.event_type = 'delta' THEN
        line := turnlog.line_of(reply);
        reply := turnlog.event_at(task, coalesce(line.message_seq, line.seq, at_seq));
    ELSIF reply.role IS DISTINCT FROM 'assistant' THEN
        PERFORM turnlog.refuse('not_found', format('there is no reply at seq %s of this task', at_seq));
    END IF;
    seen := json_populate_record(NULL::turnlog.cursor, coalesce(reply.seen, '{}'));
    IF seen.format IS NULL THEN
        seen.format := CASE WHEN (turnlog.traits(reply.format)).list_key IS NOT NULL THEN reply.format END;
        SELECT greatest(max(e.seq), reply.attempt, 0) INTO seen.seq FROM turnlog.trace_events e
        WHERE e.task_id = task AND e.step >= turnlog.position_of(reply.turn_no) AND turnlog.was_there(e.seq, reply.seq)
          AND e.step = (SELECT m.step FROM turnlog.trace_events m
                        WHERE m.task_id = task AND m.step >= turnlog.position_of(reply.turn_no)
                          AND m.step < turnlog.position_of(reply.turn_no, reply.seq)
                          AND m.role <> 'assistant' AND turnlog.was_there(m.seq, reply.seq)
                        ORDER BY m.step DESC, m.seq DESC LIMIT 1)
          AND e.role <> 'assistant';
    END IF;
    RETURN seen;
END
$$;

-- The caller's cursor, if all that it has before resume still stands. Else NULL. That is so if the frame is the same,
-- and the events since have only added to resume or to later steps.
CREATE FUNCTION turnlog.still_held(f turnlog.frame, cursor text, rest bigint) RETURNS turnlog.cursor
LANGUAGE plpgsql STABLE AS $$
DECLARE
    task text := f.task_id;
    held turnlog.cursor;
    stands boolean;
BEGIN
    IF cursor ~ '^\([-0-9,]+\)$' THEN
        RETURN NULL; -- from before the upgrade to revision 0002
    END IF;
    held := turnlog.parsed_cursor(CASE WHEN starts_with(cursor, '{') THEN cursor::json END);
    IF (held.task = hashtext(task) AND held.rest = rest
        AND held.resume > turnlog.summary_step() AND held.resume <@ f.shown AND NOT f.is_past) IS NOT TRUE THEN
        RETURN NULL;
    END IF;
    SELECT bool_or(e.seq = held.seq AND e.nonce = held.nonce) AND bool_and(e.seq = held.seq OR (
               turnlog.touched_position(e.step, e.row_position, e.event_type) < held.resume
               OR turnlog.takes_away(e.event_type, e.step) OR e.covers IS NOT NULL
               OR e.row_position <= held.resume AND (e.row_position < held.resume AND e.role = 'assistant'
                                                     OR NOT turnlog.is_visible(e.row_status))
               OR e.answers IS NOT NULL AND turnlog.slot_of(e.step) = e.seq) IS NOT TRUE)
    INTO stands FROM turnlog.trace_events e WHERE e.task_id = task AND e.seq >= held.seq;
    RETURN CASE WHEN stands THEN held END;
END
$$;
