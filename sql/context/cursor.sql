-- A cursor says which context a caller has. It is this type as JSON text.
CREATE TYPE turnlog.cursor AS (
    -- What the model saw. A reply keeps these four in trace_events.seen.
    seq        int,
    format     text,
    first_step bigint,
    gate       bigint,

    nonce      int,
    task       int,    -- a hash of the task's id
    rest       bigint, -- a hash of all else, outside the turns, that the context depends on
    resume     bigint, -- the step from which a later read starts again,
    items      int     -- and how many of the context's items came from there on
);

CREATE FUNCTION turnlog.cursor_of(f turnlog.frame, rebuilt_at timestamptz) RETURNS turnlog.cursor
LANGUAGE sql STABLE
RETURN ROW((f).seq, (f).format, (f).first_step, (f).gates[cardinality((f).gates)], (f).nonce, hashtext((f).task_id),
           hashtextextended(concat_ws(' ', (f).holds_from, (f).changed_seq, (f).marks, extract(epoch FROM rebuilt_at)), 0),
           NULL, NULL)::turnlog.cursor;

CREATE FUNCTION turnlog.parsed_cursor(cursor json) RETURNS turnlog.cursor
LANGUAGE plpgsql STABLE AS $$
DECLARE
    parsed turnlog.cursor;
BEGIN
    IF json_typeof(cursor) = 'object' THEN
        parsed := json_populate_record(NULL::turnlog.cursor, cursor);
    END IF;
    IF num_nulls(parsed.seq, parsed.format, parsed.first_step, parsed.gate, parsed.task) > 0 THEN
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
    RETURN format('{"seq":%s,"gate":%s,"format":%s,"first_step":%s}',
        seen.seq, seen.gate, to_json(seen.format), seen.first_step);
END
$$;

-- The caller's cursor, if all that it has before resume still stands. Else NULL. That is so if the frame is the same,
-- and the events since have only added to resume or to later steps.
CREATE FUNCTION turnlog.still_held(f turnlog.frame, cursor text, now turnlog.cursor) RETURNS turnlog.cursor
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
    IF ((held.format, held.first_step, held.gate, held.task, held.rest)
            = (now.format, now.first_step, now.gate, now.task, now.rest)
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
