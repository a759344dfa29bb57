-- Which turns one request sees: turn 0, the summary, and the turns from first_turn to last_turn that it does not cover.
CREATE TYPE turnlog.frame AS (
    task_id       text,
    format        text,
    traits        turnlog.format_traits,
    first_turn    int,
    last_turn     int,
    cut           boolean,          -- the window leaves out something
    summary       turnlog.summary,
    marks_from    bigint,           -- events before this position lose their cache marks,
    marks_dropped int,              -- and the event at it loses so many
    settled       varbit            -- as in the head, less the last turn's block
);

-- As the seq that disturbed a context: no signed reasoning after this point is valid, however late it was written.
CREATE FUNCTION turnlog.for_good() RETURNS int
LANGUAGE sql IMMUTABLE
RETURN 2147483647;

-- The claimed turn, else the last one that has anything to say.
CREATE FUNCTION turnlog.with_last_turn(f turnlog.frame, live_turn int) RETURNS turnlog.frame
LANGUAGE plpgsql STABLE AS $$
DECLARE
    below bigint := coalesce(turnlog.position_of(live_turn + 1), 9223372036854775807);
    turn record;
BEGIN
    LOOP
        SELECT t.turn_no, t.kind, t.status INTO turn FROM turnlog.transcript t
        WHERE t.task_id = f.task_id AND t.position < below AND t.status <> 'rewound'
          AND (t.kind = 'opener' OR t.role = 'user' AND t.status = 'complete')
        ORDER BY t.position DESC LIMIT 1;
        f.last_turn := coalesce(turn.turn_no, 0);
        EXIT WHEN f.last_turn = 0 OR turn.status = 'complete';
        EXIT WHEN (turnlog.render_turn(f, f.last_turn, turnlog.for_good())).items > 0;
        below := turnlog.position_of(f.last_turn);
    END LOOP;
    RETURN f;
END
$$;

-- With a step, the cut moves only to turns 1 + n * step, so the prefix holds for that many turns.
CREATE FUNCTION turnlog.with_window(f turnlog.frame, last_turns int, step int) RETURNS turnlog.frame
LANGUAGE plpgsql STABLE AS $$
DECLARE
    edge int[] := ARRAY(
        SELECT t.turn_no FROM turnlog.transcript t
        WHERE t.task_id = f.task_id AND t.position > 0 AND t.position <= turnlog.position_of(f.last_turn)
          AND turnlog.is_opener(t.position) AND t.status <> 'rewound'
        ORDER BY t.position DESC OFFSET last_turns - 1 LIMIT 2);
    stepped bigint := (edge[1] + step::bigint - 2) / step * step + 1;
BEGIN
    IF edge[2] IS NULL THEN
        RETURN f;
    END IF;
    f.cut := (f.summary).seq IS NULL OR edge[2] > (f.summary).through OR edge[1] > ANY ((f.summary).exposed);
    IF f.cut THEN
        f.first_turn := CASE WHEN stepped <= f.last_turn THEN stepped ELSE edge[1] END;
    END IF;
    RETURN f;
END
$$;

-- The newest cache marks stay.
CREATE FUNCTION turnlog.with_marks(f turnlog.frame, allowed int) RETURNS turnlog.frame
LANGUAGE plpgsql STABLE AS $$
DECLARE
    span int[];
    marked record;
BEGIN
    FOREACH span SLICE 1 IN ARRAY ARRAY[[f.first_turn, f.last_turn], [0, 0]] LOOP
        FOR marked IN
            SELECT e.turn_no, e.seq, e.marks FROM turnlog.standing_events e
            WHERE e.task_id = f.task_id AND e.turn_no BETWEEN span[1] AND span[2] AND e.marks IS NOT NULL
            ORDER BY e.turn_no DESC, e.seq DESC
        LOOP
            CONTINUE WHEN turnlog.is_summarised(f.summary, marked.turn_no);
            allowed := allowed - marked.marks;
            IF allowed < 0 THEN
                f.marks_from := turnlog.position_of(marked.turn_no, marked.seq);
                f.marks_dropped := -allowed;
                RETURN f;
            END IF;
        END LOOP;
    END LOOP;
    RETURN f;
END
$$;

-- The format of the conversation's last message, which is the default for reading it.
CREATE FUNCTION turnlog.stored_format(task text) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN coalesce((SELECT e.format FROM turnlog.trace_events e
                     WHERE e.task_id = task AND e.shape IS NOT NULL AND e.role IS NOT NULL
                     ORDER BY e.turn_no DESC, e.seq DESC LIMIT 1), 'openai_chat');
END
$$;

-- An erased task, like one that is not there, gets a frame with no task_id, which finds nothing.
CREATE FUNCTION turnlog.frame_of(head turnlog.task_heads, format text, last_turns int, max_bytes int, step int)
RETURNS turnlog.frame
LANGUAGE plpgsql STABLE AS $$
DECLARE
    task text := CASE WHEN NOT head.erased THEN head.task_id END;
    traits turnlog.format_traits;
    f turnlog.frame;
BEGIN
    format := coalesce(format, turnlog.stored_format(task));
    traits := turnlog.traits(format);
    IF traits.list_key IS NULL THEN
        PERFORM turnlog.refuse_format(format);
    END IF;
    f := turnlog.with_last_turn(
        ROW(task, format, traits, 1, NULL, false, head.summaries[1], 0, 0, NULL)::turnlog.frame, head.live_turn);
    IF head.settled_as = format THEN
        f.settled := substring(head.settled FOR turnlog.block_bit(f.last_turn) - 1);
    END IF;
    IF coalesce(last_turns, max_bytes, step) IS NOT NULL THEN
        IF least(last_turns, max_bytes, step) < 1 THEN
            PERFORM turnlog.refuse('invalid_input', 'last_turns, max_bytes and step must be at least 1');
        ELSIF max_bytes IS NOT NULL THEN
            last_turns := turnlog.turns_within(task, format, last_turns, max_bytes, step, head.tenant);
        END IF;
        f := CASE WHEN last_turns IS NULL THEN f ELSE turnlog.with_window(f, last_turns, coalesce(step, 1)) END;
    END IF;
    IF traits.max_marks IS NOT NULL THEN
        f := turnlog.with_marks(f, traits.max_marks);
    END IF;
    RETURN f;
END
$$;

-- A message's request form, less the cache marks that no longer fit.
CREATE FUNCTION turnlog.replayed(
    wire text, data json, marks int, turn_no int, seq int, marks_from bigint, marks_dropped int
) RETURNS text
LANGUAGE sql STABLE
RETURN CASE
    WHEN marks IS NULL OR turnlog.position_of(turn_no, seq) > marks_from THEN coalesce(wire, data::text)
    ELSE turnlog.strip_marks(
        wire, data, CASE WHEN turnlog.position_of(turn_no, seq) = marks_from THEN marks_dropped ELSE marks END)
END;
