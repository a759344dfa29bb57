-- What the projections should hold, from the log alone. These write nothing, so they also run on a standby.

CREATE FUNCTION turnlog._projections() RETURNS text[]
LANGUAGE sql IMMUTABLE
RETURN ARRAY['turnlog.transcript', 'turnlog.turns', 'turnlog.calls', 'turnlog.wire_ids', 'turnlog.repairs',
             'turnlog.timers', 'turnlog.usage_reports', 'turnlog.task_heads'];

-- What a message event says. NULL for any other event, and for a scrubbed one.
CREATE FUNCTION turnlog._reading_of(e turnlog.trace_events) RETURNS turnlog.reading
LANGUAGE sql STABLE
RETURN CASE WHEN (e).event_type = 'message' AND (e).scrubbed IS NULL
            THEN turnlog._read_message((e).format, (e).data, (e).meta) END;

-- A turn that is still to be finished is cancelled by the first rewind or switch, from the nth on, that reaches it.
CREATE FUNCTION turnlog._after_changes(turn turnlog.turns, changes turnlog.trace_events[], nth int)
RETURNS turnlog.turns
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    WHILE turn.delivery_status IS NOT NULL AND turn.ending IS NULL AND nth <= cardinality(changes) LOOP
        turn := CASE WHEN (changes[nth]).turn_no <= turn.turn_no AND (changes[nth]).seq > coalesce(turn.retried_seq, 0)
                     THEN turnlog._moved_turn(turn, changes[nth]) ELSE turn END;
        nth := nth + 1;
    END LOOP;
    RETURN turn;
END
$$;

-- A task's turns, in order. One is folded at a time, so that a long task takes no more memory than a short one.
CREATE FUNCTION turnlog._replayed_turns(task text) RETURNS SETOF turnlog.turns
LANGUAGE plpgsql STABLE AS $$
DECLARE
    turn turnlog.turns := turnlog._turn_zero(task);
    e turnlog.trace_events;
    changes turnlog.trace_events[] := '{}';
    next_change int := 1; -- the first that came after the turn was opened
    hidden int8multirange := '{}';
BEGIN
    FOR e IN SELECT l.* FROM turnlog.trace_events l
             WHERE l.task_id = task AND turnlog._changes_branch(l.event_type) ORDER BY l.seq LOOP
        changes := changes || e;
    END LOOP;
    FOR e IN
        SELECT l.* FROM turnlog.trace_events l
        WHERE l.task_id = task AND (l.role = 'user' OR turnlog._moves_turn(l.event_type, l.delivery, l.ending))
        ORDER BY l.turn_no, l.seq
    LOOP
        IF e.role = 'user' THEN
            RETURN NEXT turnlog._after_changes(turn, changes, next_change);
            WHILE (changes[next_change]).seq < e.seq LOOP
                hidden := turnlog._flipped(hidden, (changes[next_change]).covers);
                next_change := next_change + 1;
            END LOOP;
            turn := turnlog._opened_turn(e, hidden);
        ELSIF e.turn_no = turn.turn_no THEN
            turn := turnlog._moved_turn(turn, e);
        END IF;
    END LOOP;
    RETURN NEXT turnlog._after_changes(turn, changes, next_change);
END
$$;

-- Row by row: the events that bear on it, in order. An opener then shows its turn's state.
CREATE FUNCTION turnlog._replayed_lines(task text) RETURNS SETOF turnlog._lines
LANGUAGE plpgsql STABLE AS $$
DECLARE
    turns refcursor;
    turn turnlog.turns;
    story record;
    at_seq int;
    e turnlog.trace_events;
    line turnlog._lines;
BEGIN
    OPEN turns FOR SELECT * FROM turnlog._replayed_turns(task);
    FOR story IN
        SELECT p.at, array_agg(l.seq ORDER BY l.seq) AS seqs FROM turnlog.trace_events l
        CROSS JOIN unnest(turnlog._touched_rows(l.role, l.turn_no, l.seq, l.row_position, l.ending)) AS p (at)
        WHERE l.task_id = task AND (l.event_type <> 'delta' OR l.row_status IS NOT NULL) GROUP BY p.at ORDER BY p.at
    LOOP
        line := NULL;
        FOREACH at_seq IN ARRAY story.seqs LOOP
            e := turnlog._event_at(task, at_seq);
            line := turnlog._next_line(line, story.at, e, turnlog._reading_of(e));
        END LOOP;
        CONTINUE WHEN line.position IS NULL;
        IF line.kind = 'opener' THEN
            LOOP
                FETCH turns INTO turn;
                EXIT WHEN NOT FOUND OR turn.turn_no = turnlog._turn_of(line.position);
            END LOOP;
            line.delivery_status := turn.delivery_status;
            line.ending := turn.ending;
        END IF;
        RETURN NEXT line;
    END LOOP;
    CLOSE turns;
END
$$;

-- One row for each event that is in a step or hides a stream, with what it adds to the other projections.
CREATE FUNCTION turnlog._replayed_steps(task text) RETURNS TABLE (
    seq int, calls turnlog.calls[], answers turnlog.answer[], items turnlog.wire_ids[], repairs turnlog.repairs[],
    mends turnlog.repairs[]
) LANGUAGE plpgsql STABLE AS $$
DECLARE
    e turnlog.trace_events;
    said turnlog.reading;
BEGIN
    FOR e IN SELECT l.* FROM turnlog.trace_events l
             WHERE l.task_id = task AND (l.step IS NOT NULL OR l.row_status = 'discarded') ORDER BY l.seq LOOP
        said := turnlog._reading_of(e);
        said.parts := coalesce(said.parts, '{}');
        seq := e.seq;
        calls := turnlog._calls_of(e, said);
        answers := turnlog._answers_of(e.answers, said);
        items := turnlog._ids_of(e, said.parts);
        repairs := turnlog._repairs_of(e, said);
        mends := turnlog._mended_by(e);
        RETURN NEXT;
    END LOOP;
END
$$;

-- The rows of calls, wire_ids and repairs. Each row of the result has one of them.
CREATE FUNCTION turnlog._replayed_rows(task text)
RETURNS TABLE (call turnlog.calls, item turnlog.wire_ids, repair turnlog.repairs)
LANGUAGE plpgsql STABLE SET enable_nestloop = off AS $$
DECLARE
    move turnlog.trace_events;
    moves turnlog.trace_events[];
BEGIN
    FOR move IN SELECT l.* FROM turnlog.trace_events l
             WHERE l.task_id = task AND l.role IS NULL AND l.answers IS NOT NULL LOOP
        moves := moves || move;
    END LOOP;
    RETURN QUERY
    WITH events AS MATERIALIZED (
        SELECT * FROM turnlog._replayed_steps(task)
    ), added AS (
        SELECT DISTINCT ON (r.step, r.seq, r.reason) r.* FROM (SELECT (unnest(e.repairs)).* FROM events e) r
        ORDER BY r.step, r.seq, r.reason, r.since
    ), mended AS (
        SELECT m.step, m.reason, max(m.since) AS since FROM (SELECT (unnest(e.mends)).* FROM events e) m GROUP BY 1, 2
    ), standing AS (
        SELECT e.* FROM events e WHERE NOT EXISTS (SELECT FROM added a WHERE a.seq = e.seq AND turnlog._hides(a.reason))
    )
    SELECT turnlog._replayed_call(c.call, a.seq, a.answer, m.asked_seq, m.approved_seq, m.dispatched_seq,
                                  m.handed_seq),
           NULL::turnlog.wire_ids, NULL::turnlog.repairs
    FROM (SELECT unnest(s.calls) AS call FROM standing s) c
    LEFT JOIN (SELECT s.seq, unnest(s.answers) AS answer FROM standing s) a
        ON (a.answer).ref = turnlog._call_ref((c.call).seq, (c.call).nth)
    LEFT JOIN turnlog._call_moves(moves) m ON m.ref = turnlog._call_ref((c.call).seq, (c.call).nth)
    UNION ALL
    SELECT DISTINCT NULL::turnlog.calls, unnest(s.items), NULL::turnlog.repairs FROM standing s
    UNION ALL
    SELECT NULL, NULL, ROW(a.*)::turnlog.repairs FROM added a LEFT JOIN mended m USING (step, reason)
    WHERE (m.since > a.since) IS NOT TRUE;
END
$$;

CREATE FUNCTION turnlog._replayed_call(
    call turnlog.calls, result_seq int, answer turnlog.answer, asked_seq int, approved_seq int, dispatched_seq int,
    handed_seq int
) RETURNS turnlog.calls
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    call.result_seq := result_seq;
    call.is_error := answer.is_error;
    call.output := answer.output;
    call.asked_seq := asked_seq;
    call.approved_seq := approved_seq;
    call.dispatched_seq := dispatched_seq;
    call.handed_seq := handed_seq;
    call.voided := CASE WHEN dispatched_seq IS NULL THEN call.voided END; -- revision 0002 let it be dispatched
    RETURN call;
END
$$;

-- A task's head. NULL if it has no events.
CREATE FUNCTION turnlog._replayed_head(task text) RETURNS turnlog.task_heads
LANGUAGE plpgsql STABLE AS $$
DECLARE
    head turnlog.task_heads;
    e turnlog.trace_events;
BEGIN
    FOR e IN SELECT l.* FROM turnlog.trace_events l WHERE l.task_id = task ORDER BY l.seq LOOP
        head := turnlog._next_head(
            CASE WHEN head.task_id IS NULL THEN turnlog._new_head(task, e.tenant, false) ELSE head END, e);
    END LOOP;
    IF NOT head.erased THEN
        SELECT h.ready_at INTO head.ready_at FROM turnlog.task_heads h WHERE h.task_id = task;
        head.ready_at := turnlog._ready_at(task, head.ready_at); -- apart, or Citus would send it to the shard
    END IF;
    RETURN CASE WHEN head.task_id IS NOT NULL THEN head END;
END
$$;

-- A task's head as it was at some event, as far as a context needs it. What it has ever held stays as it is today.
CREATE FUNCTION turnlog._head_at(today turnlog.task_heads, at_seq int) RETURNS turnlog.task_heads
LANGUAGE plpgsql STABLE AS $$
DECLARE
    task text := today.task_id;
    head turnlog.task_heads := today;
    last_claim int;
    e turnlog.trace_events;
BEGIN
    SELECT max(l.seq) FILTER (WHERE l.event_type = 'delivery_claimed'),
           (array_agg(l.format ORDER BY l.seq DESC) FILTER (WHERE l.role = 'assistant'))[1]
    INTO last_claim, head.reply_format
    FROM turnlog.trace_events l WHERE l.task_id = task AND l.seq <= at_seq;
    -- These start afresh, and only the events that bear on them are folded. Any event can bear on a summary.
    head.live_turn := NULL;
    head.hidden := '{}';
    head.summaries := NULL;
    head.summaries_seq := NULL;
    head.configured_seq := NULL;
    FOR e IN
        SELECT l.* FROM turnlog.trace_events l
        WHERE l.task_id = task AND l.seq <= at_seq
          AND (l.covers IS NOT NULL OR l.seq >= last_claim AND l.delivery IS NOT NULL OR today.summaries_seq IS NOT NULL
               OR l.event_type IN ('configured', 'redacted'))
        ORDER BY l.seq
    LOOP
        head := turnlog._next_head(head, e);
    END LOOP;
    RETURN head;
END
$$;
