-- The messages of the log in their request form, the first and last steps that have one, and a read's row types.

CREATE VIEW turnlog._stored_messages AS
SELECT e.task_id, e.step, e.seq, e.role, e.wire, e.bytes, e.plain, e.format, coalesce(e.wire, e.data::text) AS text
FROM turnlog.trace_events e WHERE e.step IS NOT NULL AND e.role IS NOT NULL;

-- How a context ends, and what it has outside its list.
CREATE TYPE turnlog.context_tail AS (
    resume       bigint, -- its last step, or the first of the last few if they were written together
    items        int,    -- from there on
    awaits_reply boolean, -- NULL if it is empty
    preamble     text,
    tools        text
);

-- What a frame's steps need; see survey.sql. Those that it does not name are sent as stored.
CREATE TYPE turnlog.survey AS (
    rendered   int8multirange, -- are read into parts and written anew
    mended     int8multirange, -- those of them that may then end in another role, or come to nothing
    exposed    int8multirange, -- those of these whose neighbours may have to change with them
    translated int8multirange, -- the others in this range go through translate
    hidden     int4multirange, -- seqs of the messages, streams and failures that are hidden
    stale      int4multirange, -- seqs of replies whose signed reasoning no longer holds
    hosts      int8multirange  -- steps that have a guest
);

-- A piece of a context (pieces.sql) is one of three things. The fields of the other two are NULL.
CREATE TYPE turnlog.piece AS (
    step         bigint, -- where it begins
    stored_until bigint, -- stored: the position after its last
    messages     text,   -- translated or rendered: its items, joined by commas,
    parts        turnlog.part[], -- and what they were written from, for a budget to price media, or to explain them
    tail         turnlog.context_tail -- the last piece has only this
);

CREATE FUNCTION turnlog._count_items(messages text) RETURNS int
LANGUAGE sql IMMUTABLE
RETURN json_array_length(('[' || messages || ']')::json);

-- The first step with a message among these positions. It leaps from range to range, and reads nothing in between.
CREATE FUNCTION turnlog._first_stored(task text, within int8multirange, OUT step bigint, OUT role text)
LANGUAGE plpgsql STABLE AS $$
BEGIN
    WHILE NOT isempty(within) LOOP
        SELECT m.step, m.role INTO step, role FROM turnlog._stored_messages m
        WHERE m.task_id = task AND m.step >= lower(within) AND m.step < upper(within) ORDER BY m.step, m.seq LIMIT 1;
        IF step IS NULL OR step <@ within THEN
            RETURN;
        END IF;
        within := within - turnlog._positions(0, step);
    END LOOP;
    step := NULL;
END
$$;

-- The last step with a message among these positions, as the tail of a context that sends it as stored.
CREATE FUNCTION turnlog._last_stored(task text, within int8multirange) RETURNS turnlog.context_tail
LANGUAGE plpgsql STABLE AS $$
DECLARE
    tail turnlog.context_tail;
BEGIN
    WHILE NOT isempty(within) LOOP
        SELECT m.step, sum(coalesce(turnlog._count_items(m.wire), 1)), bool_or(m.role <> 'assistant'), NULL, NULL
        INTO tail
        FROM turnlog._stored_messages m WHERE m.task_id = task AND m.step >= lower(within) AND m.step < upper(within)
        GROUP BY m.step ORDER BY m.step DESC LIMIT 1;
        IF tail.resume IS NULL OR tail.resume <@ within THEN
            RETURN tail;
        END IF;
        within := within * turnlog._positions(0, tail.resume);
    END LOOP;
    RETURN NULL;
END
$$;
