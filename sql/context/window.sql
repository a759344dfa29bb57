-- last_turns and max_bytes cut between whole turns. With a stride, the cut moves only to turns 1 + n * stride.
-- The stride is the argument that callers know as "step". It counts turns, and has nothing to do with a step of a turn.

-- The last turn that has anything to say.
CREATE FUNCTION turnlog._last_spoken_turn(f turnlog.frame) RETURNS int
LANGUAGE plpgsql STABLE AS $$
DECLARE
    task text := f.task_id;
    said record;
BEGIN
    FOR said IN
        SELECT e.turn_no, e.step, e.seq FROM turnlog.trace_events e
        WHERE e.task_id = task AND e.step >= 0 AND e.step < upper(f.standing) AND e.step <@ f.standing
          AND turnlog._was_there(e.seq, f.seq) AND (e.role IN ('user', 'assistant') OR e.ending = 'failed')
        ORDER BY e.step DESC, e.seq DESC
    LOOP
        IF NOT turnlog._is_hidden(task, said.step, said.seq, f.seq) THEN
            RETURN said.turn_no;
        END IF;
    END LOOP;
    RETURN 0;
END
$$;

-- The turn that is so many standing turns before, or after, another. NULL if there is none. With a count of 0, that
-- turn itself if it stands, and else the nearest that does.
CREATE FUNCTION turnlog._turn_before(f turnlog.frame, from_turn int, count int) RETURNS int
LANGUAGE plpgsql STABLE AS $$
DECLARE
    task text := f.task_id;
BEGIN
    RETURN (SELECT t.turn_no FROM turnlog.turns t
            WHERE t.task_id = task AND t.turn_no BETWEEN 1 AND from_turn
              AND turnlog._position_of(t.turn_no) <@ f.standing
            ORDER BY t.turn_no DESC OFFSET count LIMIT 1);
END
$$;

CREATE FUNCTION turnlog._turn_after(f turnlog.frame, from_turn int, count int) RETURNS int
LANGUAGE plpgsql STABLE AS $$
DECLARE
    task text := f.task_id;
BEGIN
    RETURN (SELECT t.turn_no FROM turnlog.turns t
            WHERE t.task_id = task AND t.turn_no >= from_turn AND turnlog._position_of(t.turn_no) <@ f.standing
            ORDER BY t.turn_no OFFSET count LIMIT 1);
END
$$;

-- Leaves out the turns between turn 0 and this one.
CREATE FUNCTION turnlog._cut_at(f turnlog.frame, first_turn int) RETURNS turnlog.frame
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    cut turnlog.cut;
BEGIN
    cut.first_step := turnlog._position_of(first_turn);
    RETURN CASE WHEN f.shown && turnlog._whole_turns(1, first_turn - 1) THEN turnlog._with_cut(f, cut) ELSE f END;
END
$$;

-- Keeps at most so many turns, up to last_turn. The stride gives way if it would leave none.
CREATE FUNCTION turnlog._with_last_turns(f turnlog.frame, last_turn int, turns int, stride int)
RETURNS turnlog.frame
LANGUAGE plpgsql STABLE AS $$
DECLARE
    edge int := turnlog._turn_before(f, last_turn, turns - 1); -- the earliest turn that may stay
    on_stride bigint := (edge + stride::bigint - 2) / stride * stride + 1; -- edge, rounded up to 1 + n * stride
BEGIN
    IF turnlog._turn_before(f, edge - 1, 0) IS NULL OR NOT f.shown && turnlog._whole_turns(1, edge - 1) THEN
        RETURN f; -- all fits, but for what the summary stands for
    END IF;
    RETURN turnlog._cut_at(f, CASE WHEN on_stride <= last_turn THEN on_stride::int ELSE edge END);
END
$$;

-- The size of a frame, and how many of its latest turns would fit a budget beside what every window keeps.
CREATE FUNCTION turnlog._measure_turns(f turnlog.frame, budget int, OUT size bigint, OUT fitting int)
LANGUAGE plpgsql STABLE AS $$
BEGIN
    SELECT max(running), count(*) FILTER (WHERE running <= budget AND turn_no > 0) INTO size, fitting
    FROM (SELECT turn_no, sum(sum(bytes)) OVER (ORDER BY turn_no > 0, turn_no DESC) AS running
          FROM (SELECT turnlog._turn_of(s.step) AS turn_no, s.size AS bytes FROM turnlog._step_sizes(f) s) AS sizes
          GROUP BY turn_no) AS turns;
END
$$;

-- The most turns that fit a budget, and at least one. It measures growing windows, not all of a long task.
CREATE FUNCTION turnlog._turns_within(f turnlog.frame, last_turn int, most int, budget int, stride int) RETURNS int
LANGUAGE plpgsql STABLE AS $$
DECLARE
    turns int := least(8, most);
    measured record;
BEGIN
    LOOP
        measured := turnlog._measure_turns(turnlog._with_last_turns(f, last_turn, turns, 1), budget);
        EXIT WHEN measured.size > budget;
        IF turns = most THEN
            RETURN most;
        END IF;
        turns := least(most, turns * greatest(2, 1.1 * budget / measured.size));
    END LOOP;
    -- Steps that are written together count in the first one's turn, and a cut can change how what is left begins.
    -- So the choice is measured again, from one turn more.
    LOOP
        turns := greatest(least(measured.fitting + 1, turns - 1), 1);
        measured := turnlog._measure_turns(turnlog._with_last_turns(f, last_turn, turns, stride), budget);
        EXIT WHEN turns = 1 OR measured.size <= budget;
    END LOOP;
    RETURN turns;
END
$$;

-- The step with which the window before this one became too long. Until then, a read got that window or an earlier one.
-- whole is the frame with no cut, and first_turn is where this window begins.
CREATE FUNCTION turnlog._outgrown_at(whole turnlog.frame, first_turn int, last_turns int, max_bytes int, stride int)
RETURNS bigint
LANGUAGE plpgsql STABLE AS $$
DECLARE
    previous int := turnlog._turn_before(whole, first_turn - 1, 0); -- where the window before this one began
    outgrown bigint;
BEGIN
    previous := CASE WHEN (first_turn - 1) % stride = 0 THEN previous - (previous - 1) % stride ELSE previous END;
    previous := greatest(previous, turnlog._turn_of(lower(whole.shown * turnlog._whole_turns(1, first_turn - 1))));
    IF max_bytes IS NOT NULL THEN
        SELECT min(sizes.step) INTO outgrown FROM (
            SELECT s.step, sum(s.size) OVER (ORDER BY s.step) AS running
            FROM turnlog._step_sizes(turnlog._cut_at(whole, previous)) s) AS sizes
        WHERE running > max_bytes;
    END IF;
    RETURN least(outgrown, CASE WHEN last_turns IS NOT NULL
                                THEN turnlog._position_of(turnlog._turn_after(whole, previous, last_turns)) END);
END
$$;

CREATE FUNCTION turnlog._with_window(whole turnlog.frame, last_turns int, max_bytes int, stride int)
RETURNS turnlog.frame
LANGUAGE plpgsql STABLE AS $$
DECLARE
    last_turn int := turnlog._last_spoken_turn(whole);
    turns int := greatest(least(last_turns, last_turn), 1);
    f turnlog.frame;
BEGIN
    IF max_bytes IS NOT NULL THEN
        turns := turnlog._turns_within(whole, last_turn, turns, max_bytes, stride);
    END IF;
    f := turnlog._with_last_turns(whole, last_turn, turns, stride);
    IF (f.cut).first_step IS NOT NULL THEN
        -- Only signed reasoning needs the true step, which takes measuring. See holds_from in frame.sql.
        f.holds_from := CASE WHEN NOT f.has_signed THEN (f.cut).first_step ELSE coalesce(
            turnlog._outgrown_at(whole, turnlog._turn_of((f.cut).first_step), last_turns, max_bytes, stride),
            turnlog._position_of(last_turn)) END;
    END IF;
    RETURN f;
END
$$;
