-- How events make the transcript. The trigger, rebuild and verify all fold next_line over the log.

-- The transcript's own columns, to which a DBA may have added others.
CREATE VIEW turnlog._lines AS
SELECT task_id, position, seq, turn_id, tenant, kind, role, status, created_at,
       message_seq, message_type, content, attachments, interactions, delivery_status, ending, finish
FROM turnlog.transcript;

CREATE FUNCTION turnlog._is_visible(status text) RETURNS boolean
LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN status IN ('complete', 'streaming', 'interrupted', 'notice');

-- Where a message's text goes: first in the turn that it opens, else in the row that it takes over, else in a new one.
CREATE FUNCTION turnlog._own_position(role text, turn_no int, seq int, row_position bigint) RETURNS bigint
LANGUAGE sql IMMUTABLE
RETURN CASE WHEN role = 'user' THEN turnlog._position_of(turn_no)
            ELSE coalesce(row_position, turnlog._position_of(turn_no, seq)) END;

-- The rows that an event may make or change: a message's own, a failure's notice, and the one that it was stamped with.
CREATE FUNCTION turnlog._touched_rows(role text, turn_no int, seq int, row_position bigint, ending text)
RETURNS bigint[]
LANGUAGE sql IMMUTABLE
RETURN array_remove(ARRAY[row_position, nullif(
    CASE WHEN role IS NOT NULL OR ending = 'failed'
         THEN turnlog._own_position(role, turn_no, seq, CASE WHEN role IS NOT NULL THEN row_position END) END,
    row_position)], NULL);

CREATE FUNCTION turnlog._message_line(e turnlog.trace_events, said turnlog.reading) RETURNS turnlog._lines
LANGUAGE sql STABLE AS $$ -- a string, or Citus would see a cycle
SELECT ROW(
    (e).task_id, turnlog._own_position((e).role, (e).turn_no, (e).seq, (e).row_position), (e).seq,
    (e).turn_id, (e).tenant,
    CASE WHEN (e).role = 'user' THEN 'opener' ELSE 'message' END,
    CASE WHEN (e).role = 'assistant' THEN 'assistant' ELSE 'user' END,
    CASE WHEN (e).placement = 'opener' THEN 'blank' ELSE 'complete' END,
    (e).created_at, (e).seq, (e).message_type, (said).text,
    CASE WHEN (said).attachments IS NOT NULL THEN turnlog._with_handles(said, (e).seq) END, (said).interactions,
    CASE WHEN (e).role = 'user' THEN (e).delivery END, NULL, turnlog._shown_finish((said).finish)
)::turnlog._lines
$$;

-- A row that no message makes: a stream, or a failure's notice.
CREATE FUNCTION turnlog._bare_line(e turnlog.trace_events, at_position bigint) RETURNS turnlog._lines
LANGUAGE sql IMMUTABLE
RETURN ROW(
    (e).task_id, at_position, (e).seq, (e).turn_id, (e).tenant,
    CASE WHEN (e).ending = 'failed' THEN 'notice' ELSE 'message' END, 'assistant',
    CASE WHEN (e).ending = 'failed' THEN 'notice' ELSE 'streaming' END, (e).created_at, NULL, NULL,
    CASE WHEN (e).ending = 'failed' THEN 'Task execution failed.' END, NULL, NULL, NULL, NULL, NULL
)::turnlog._lines;

-- A row after an event has given it a new status. A stream that has stopped holds its text, joined once and for all.
CREATE FUNCTION turnlog._with_status(line turnlog._lines, e turnlog.trace_events) RETURNS turnlog._lines
LANGUAGE plpgsql STABLE AS $$
BEGIN
    line.status := e.row_status;
    line.kind := CASE WHEN line.status = 'discarded' THEN 'message' ELSE line.kind END; -- its turn may fail again
    line.message_type := coalesce(e.message_type, line.message_type);
    IF line.status = 'streaming' OR NOT turnlog._is_visible(line.status) THEN
        line.content := NULL;
        line.attachments := NULL;
        line.interactions := NULL;
        line.finish := NULL;
    ELSIF line.message_seq IS NULL THEN
        line.content := turnlog._stream_text(e.task_id, line.seq, e.seq);
    END IF;
    RETURN line;
END
$$;

-- One of its touched_rows after one event. line is NULL if there is no such row yet, and so may the result be.
CREATE FUNCTION turnlog._next_line(line turnlog._lines, at_position bigint, e turnlog.trace_events,
    said turnlog.reading)
RETURNS turnlog._lines
LANGUAGE plpgsql STABLE AS $$
DECLARE
    stream turnlog._lines := line; -- a message that completes one keeps its seq and its time
BEGIN
    IF e.role IS NULL THEN
        line := CASE WHEN line.position IS NULL THEN turnlog._bare_line(e, at_position) ELSE line END;
    ELSIF at_position = turnlog._own_position(e.role, e.turn_no, e.seq, e.row_position)
          AND (said.text IS NOT NULL OR e.role = 'user' OR e.row_position IS NOT NULL) THEN
        line := turnlog._message_line(e, said);
        line.seq := coalesce(stream.seq, line.seq);
        line.created_at := coalesce(stream.created_at, line.created_at);
    END IF;
    IF at_position = e.row_position AND e.row_status IS NOT NULL THEN
        line := turnlog._with_status(line, e);
    END IF;
    RETURN line;
END
$$;

CREATE FUNCTION turnlog._add_line(line turnlog._lines) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO turnlog.transcript
        (task_id, position, seq, turn_id, tenant, kind, role, status, created_at,
         message_seq, message_type, content, attachments, interactions, delivery_status, ending, finish)
    VALUES (line.*);
    RETURN true;
END
$$;

CREATE FUNCTION turnlog._project_lines(e turnlog.trace_events, said turnlog.reading) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    at_position bigint;
    before turnlog._lines;
    line turnlog._lines;
BEGIN
    FOREACH at_position IN ARRAY turnlog._touched_rows(e.role, e.turn_no, e.seq, e.row_position, e.ending) LOOP
        before := turnlog._line_at(e.task_id, at_position);
        line := turnlog._next_line(before, at_position, e, said);
        IF before.position IS NULL THEN
            PERFORM turnlog._add_line(line);
        ELSE
            UPDATE turnlog.transcript t
            SET (kind, status, message_seq, message_type, content, attachments, interactions, finish) =
                (line.kind, line.status, line.message_seq, line.message_type, line.content, line.attachments,
                 line.interactions, line.finish)
            WHERE t.task_id = e.task_id AND t.position = at_position;
        END IF;
    END LOOP;
    RETURN true;
END
$$;
