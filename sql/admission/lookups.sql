CREATE FUNCTION turnlog._event_at(task text, at_seq int) RETURNS turnlog.trace_events
LANGUAGE plpgsql STABLE AS $$
DECLARE
    event turnlog.trace_events;
BEGIN
    SELECT e.* INTO event FROM turnlog.trace_events e WHERE e.task_id = task AND e.seq = at_seq;
    RETURN event;
END
$$;

CREATE FUNCTION turnlog._last_seq(task text) RETURNS int
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN coalesce((SELECT e.seq FROM turnlog.trace_events e WHERE e.task_id = task ORDER BY e.seq DESC LIMIT 1), 0);
END
$$;

-- What placing a message needs to know of an earlier event.
CREATE TYPE turnlog.neighbour AS (seq int, step bigint, role text, continues boolean);

-- The message that a turn ends with, in the order in which the model reads it.
CREATE FUNCTION turnlog._last_message(task text, in_turn int) RETURNS turnlog.neighbour
LANGUAGE plpgsql STABLE AS $$
DECLARE
    last turnlog.neighbour;
BEGIN
    SELECT e.seq, e.step, e.role, e.continues INTO last FROM turnlog.trace_events e
    WHERE e.task_id = task AND e.step >= turnlog._position_of(in_turn) AND e.step < turnlog._position_of(in_turn + 1)
      AND e.role IS NOT NULL
    ORDER BY e.step DESC, e.seq DESC LIMIT 1;
    RETURN last;
END
$$;

CREATE FUNCTION turnlog._line_at(task text, at_position bigint) RETURNS turnlog._lines
LANGUAGE plpgsql STABLE AS $$
DECLARE
    line turnlog._lines;
BEGIN
    SELECT t.* INTO line FROM turnlog._lines t WHERE t.task_id = task AND t.position = at_position;
    RETURN line;
END
$$;

-- The turn's last assistant row, if it is a stream that no message has completed.
CREATE FUNCTION turnlog._last_stream(task text, in_turn int) RETURNS turnlog._lines
LANGUAGE plpgsql STABLE AS $$
DECLARE
    line turnlog._lines;
BEGIN
    SELECT t.* INTO line FROM turnlog._lines t
    WHERE t.task_id = task
      AND t.position > turnlog._position_of(in_turn) AND t.position < turnlog._position_of(in_turn + 1)
      AND t.role = 'assistant'
    ORDER BY t.position DESC LIMIT 1;
    RETURN CASE WHEN line.message_seq IS NULL AND line.kind = 'message' THEN line END;
END
$$;
