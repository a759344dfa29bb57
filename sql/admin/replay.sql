-- What the projections should hold, from the log alone. These write nothing, so they also run on a standby.

CREATE FUNCTION turnlog.projections() RETURNS text[]
LANGUAGE sql IMMUTABLE
RETURN ARRAY['turnlog.transcript', 'turnlog.turns', 'turnlog.calls', 'turnlog.wire_ids', 'turnlog.repairs',
             'turnlog.task_heads'];

-- What a message event says. NULL for any other event, and for a scrubbed one.
CREATE FUNCTION turnlog.reading_of(e turnlog.trace_events) RETURNS turnlog.reading
LANGUAGE sql STABLE
RETURN CASE WHEN (e).event_type = 'message' AND (e).scrubbed IS NULL
            THEN turnlog.read_message((e).format, (e).data, (e).meta) END;

-- A task's turns. The fold is over an array with a place for each turn's number.
CREATE FUNCTION turnlog.replayed_turns(task text) RETURNS SETOF turnlog.turns
LANGUAGE plpgsql STABLE AS $$
DECLARE
    turns turnlog.turns[];
    e turnlog.trace_events;
    hidden int8multirange := '{}';
    queued int[] := '{}';
    turn_no int;
BEGIN
    turns[0] := turnlog.turn_zero(task);
    FOR e IN
        SELECT l.* FROM turnlog.trace_events l
        WHERE l.task_id = task AND (l.role = 'user' OR num_nonnulls(l.delivery, l.ending, l.covers) > 0) ORDER BY l.seq
    LOOP
        IF e.role = 'user' THEN
            turns[e.turn_no] := turnlog.opened_turn(e, hidden);
            queued := CASE WHEN e.delivery IS NULL THEN queued ELSE queued || e.turn_no END;
        ELSIF turnlog.changes_line(e.event_type) THEN
            hidden := turnlog.flipped(hidden, e.covers);
            FOREACH turn_no IN ARRAY queued LOOP
                CONTINUE WHEN turn_no < e.turn_no;
                turns[turn_no] := turnlog.moved_turn(turns[turn_no], e);
                queued := array_remove(queued, turn_no);
            END LOOP;
        ELSIF coalesce(e.delivery, e.ending) IS NOT NULL THEN
            turns[e.turn_no] := turnlog.moved_turn(turns[e.turn_no], e);
            queued := CASE WHEN e.ending IS NULL THEN queued ELSE array_remove(queued, e.turn_no) END;
        END IF;
    END LOOP;
    RETURN QUERY SELECT t.* FROM unnest(turns) t WHERE t.turn_no IS NOT NULL;
END
$$;

-- Row by row: the events that bear on it, in order. An opener then shows its turn's state.
CREATE FUNCTION turnlog.replayed_lines(task text) RETURNS SETOF turnlog.lines
LANGUAGE plpgsql STABLE AS $$
DECLARE
    states turnlog.turns[];
    turn turnlog.turns;
    story record;
    at_seq int;
    e turnlog.trace_events;
    line turnlog.lines;
BEGIN
    FOR turn IN SELECT * FROM turnlog.replayed_turns(task) LOOP
        states[turn.turn_no] := turn;
    END LOOP;
    FOR story IN
        SELECT p.at, array_agg(l.seq ORDER BY l.seq) AS seqs FROM turnlog.trace_events l
        CROSS JOIN unnest(turnlog.touched_rows(l.role, l.turn_no, l.seq, l.row_position, l.ending)) AS p (at)
        WHERE l.task_id = task AND (l.event_type <> 'delta' OR l.row_status IS NOT NULL) GROUP BY p.at
    LOOP
        line := NULL;
        FOREACH at_seq IN ARRAY story.seqs LOOP
            e := turnlog.event_at(task, at_seq);
            line := turnlog.next_line(line, story.at, e, turnlog.reading_of(e));
        END LOOP;
        CONTINUE WHEN line.position IS NULL;
        IF line.kind = 'opener' THEN
            turn := states[turnlog.turn_of(line.position)];
            line.delivery_status := turn.delivery_status;
            line.ending := turn.ending;
        END IF;
        RETURN NEXT line;
    END LOOP;
END
$$;

-- One row for each event that is in a step or hides a stream, with what it adds to the other projections.
CREATE FUNCTION turnlog.replayed_steps(task text) RETURNS TABLE (
    seq int, calls turnlog.calls[], answers turnlog.answer[], items turnlog.wire_ids[], repairs turnlog.repairs[],
    mends turnlog.repairs[]
) LANGUAGE plpgsql STABLE AS $$
DECLARE
    e turnlog.trace_events;
    said turnlog.reading;
BEGIN
    FOR e IN SELECT l.* FROM turnlog.trace_events l
             WHERE l.task_id = task AND (l.step IS NOT NULL OR l.row_status = 'discarded') ORDER BY l.seq LOOP
        said := turnlog.reading_of(e);
        said.parts := coalesce(said.parts, '{}');
        seq := e.seq;
        calls := turnlog.calls_of(e, said);
        answers := turnlog.answers_of(e.answers, said.parts);
        items := turnlog.ids_of(e, said.parts);
        repairs := turnlog.repairs_of(e, said);
        mends := turnlog.mended_by(e);
        RETURN NEXT;
    END LOOP;
END
$$;

-- The rows of calls, wire_ids and repairs. Each row of the result has one of them.
CREATE FUNCTION turnlog.replayed_rows(task text)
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
        SELECT * FROM turnlog.replayed_steps(task)
    ), added AS (
        SELECT DISTINCT ON (r.step, r.seq, r.reason) r.* FROM (SELECT (unnest(e.repairs)).* FROM events e) r
        ORDER BY r.step, r.seq, r.reason, r.since
    ), mended AS (
        SELECT m.step, m.reason, max(m.since) AS since FROM (SELECT (unnest(e.mends)).* FROM events e) m GROUP BY 1, 2
    ), standing AS (
        SELECT e.* FROM events e WHERE NOT EXISTS (SELECT FROM added a WHERE a.seq = e.seq AND turnlog.hides(a.reason))
    )
    SELECT turnlog.replayed_call(c.call, a.seq, (a.answer).is_error, m.asked_seq, m.approved_seq, m.dispatched_seq),
           NULL::turnlog.wire_ids, NULL::turnlog.repairs
    FROM (SELECT unnest(s.calls) AS call FROM standing s) c
    LEFT JOIN (SELECT s.seq, unnest(s.answers) AS answer FROM standing s) a
        ON (a.answer).ref = turnlog.call_ref((c.call).seq, (c.call).nth)
    LEFT JOIN turnlog.call_moves(moves) m ON m.ref = turnlog.call_ref((c.call).seq, (c.call).nth)
    UNION ALL
    SELECT DISTINCT NULL::turnlog.calls, unnest(s.items), NULL::turnlog.repairs FROM standing s
    UNION ALL
    SELECT NULL, NULL, ROW(a.*)::turnlog.repairs FROM added a LEFT JOIN mended m USING (step, reason)
    WHERE (m.since > a.since) IS NOT TRUE;
END
$$;

CREATE FUNCTION turnlog.replayed_call(
    call turnlog.calls, result_seq int, is_error boolean, asked_seq int, approved_seq int, dispatched_seq int
) RETURNS turnlog.calls
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    call.result_seq := result_seq;
    call.is_error := is_error;
    call.asked_seq := asked_seq;
    call.approved_seq := approved_seq;
    call.dispatched_seq := dispatched_seq;
    RETURN call;
END
$$;

-- A task's head. NULL if it has no events.
CREATE FUNCTION turnlog.replayed_head(task text) RETURNS turnlog.task_heads
LANGUAGE plpgsql STABLE AS $$
DECLARE
    head turnlog.task_heads;
    e turnlog.trace_events;
BEGIN
    FOR e IN SELECT l.* FROM turnlog.trace_events l WHERE l.task_id = task ORDER BY l.seq LOOP
        head := turnlog.next_head(
            CASE WHEN head.task_id IS NULL THEN turnlog.new_head(task, e.tenant, false) ELSE head END, e);
    END LOOP;
    IF NOT head.erased THEN
        head.ready_at := turnlog.due_at(task);
    END IF;
    RETURN CASE WHEN head.task_id IS NOT NULL THEN head END;
END
$$;

-- A task's head as it was at some event, as far as a context needs it. What it has ever held stays as it is today.
CREATE FUNCTION turnlog.head_at(today turnlog.task_heads, at_seq int) RETURNS turnlog.task_heads
LANGUAGE plpgsql STABLE AS $$
DECLARE
    task text := today.task_id;
    head turnlog.task_heads := today;
    last_claim int;
    e turnlog.trace_events;
BEGIN
    SELECT max(l.seq) FILTER (WHERE l.event_type = 'delivery_claimed'),
           (array_agg(l.format ORDER BY l.seq DESC) FILTER (WHERE l.role = 'assistant'))[1], NULL, '{}', NULL, NULL
    INTO last_claim, head.reply_format, head.live_turn, head.hidden, head.summaries, head.summaries_seq
    FROM turnlog.trace_events l WHERE l.task_id = task AND l.seq <= at_seq;
    head.configured_seq := NULL;
    FOR e IN
        SELECT l.* FROM turnlog.trace_events l
        WHERE l.task_id = task AND l.seq <= at_seq
          AND (l.covers IS NOT NULL OR l.seq >= last_claim AND l.delivery IS NOT NULL OR today.summaries_seq IS NOT NULL
               OR l.event_type IN ('configured', 'redacted'))
        ORDER BY l.seq
    LOOP
        head := turnlog.next_head(head, e);
    END LOOP;
    RETURN head;
END
$$;
