-- What has happened since a cursor, read from the log. changes and feed both start from this.
CREATE TYPE turnlog.news AS (
    since     int,            -- the last event that the reader has had
    next_seq  bigint,         -- its next cursor
    added     int8multirange, -- positions that were empty at the cursor
    swept     int8multirange, -- positions at which anything may have been hidden, or shown again
    moved     int8multirange, -- positions of the openers of turns that have moved or ended
    lines     int8multirange, -- positions of all the rows to redraw, the above among them
    streams   bigint[],       -- positions of the rows from before the cursor that have had deltas
    reasoning int[],          -- the first seq of each such stream of reasoning
    calls     bigint[],       -- the call_refs that have been answered, moved or opened again
    replied   int[]           -- the turns with a new reply that may hold reasoning
);

CREATE FUNCTION turnlog._no_news() RETURNS turnlog.news
LANGUAGE sql IMMUTABLE
RETURN ROW(NULL, NULL, '{}', '{}', '{}', '{}', '{}', '{}', NULL, NULL)::turnlog.news;

-- All that an event may have added. What follows it in its turn is newer still, so a turn's news is one range.
CREATE FUNCTION turnlog._added_positions(role text, turn_no int, seq int) RETURNS int8range
LANGUAGE sql IMMUTABLE
RETURN int8range(turnlog._position_of(turn_no, CASE WHEN role = 'user' THEN 0 ELSE seq END),
                 turnlog._position_of(turn_no + 1));

-- Redacting a reply also removes the reasoning that was streamed in its turn.
CREATE FUNCTION turnlog._swept_positions(event_type text, turn_no int, target_seq int, covers int8multirange)
RETURNS int8multirange
LANGUAGE sql IMMUTABLE
RETURN CASE event_type
    WHEN 'retracted' THEN int8multirange(turnlog._only_step(turnlog._position_of(turn_no, target_seq)))
    WHEN 'redacted' THEN turnlog._whole_turns(turn_no, turn_no)
    WHEN 'compacted' THEN NULL
    ELSE covers END;

-- What the events after a cursor have done, other than add to a stream.
CREATE FUNCTION turnlog._touched_since(task text, since int) RETURNS turnlog.news
LANGUAGE plpgsql STABLE AS $$
DECLARE
    news turnlog.news;
BEGIN
    SELECT coalesce(range_agg(turnlog._added_positions(e.role, e.turn_no, e.seq))
                        FILTER (WHERE e.event_type <> 'delta' AND e.step IS NOT NULL OR e.target_seq = e.seq), '{}'),
           coalesce(range_agg(turnlog._swept_positions(e.event_type, e.turn_no, e.target_seq, e.covers)), '{}'),
           coalesce(range_agg(turnlog._only_step(turnlog._position_of(e.turn_no)))
                        FILTER (WHERE turnlog._moves_turn(e.event_type, e.delivery, e.ending)
                                  AND e.event_type <> 'delivery_renewed'), '{}'),
           coalesce(range_agg(turnlog._only_step(e.row_position))
                        FILTER (WHERE e.row_position IS NOT NULL
                                  AND (e.event_type <> 'delta' OR e.row_status IS NOT NULL)), '{}'),
           array_agg(c.ref) FILTER (WHERE c.ref IS NOT NULL),
           array_agg(DISTINCT e.turn_no) FILTER (WHERE e.role = 'assistant' AND e.plain IS NULL)
    INTO news.added, news.swept, news.moved, news.lines, news.calls, news.replied
    FROM turnlog.trace_events e
    LEFT JOIN LATERAL unnest(CASE WHEN e.event_type IN ('retracted', 'redacted')
                                  THEN (turnlog._event_at(task, e.target_seq)).answers
                                  ELSE e.answers END) AS c (ref) ON true
    WHERE e.task_id = task AND e.seq > since;
    news.lines := news.lines + news.added + news.swept + news.moved;
    RETURN news;
END
$$;

-- Most reads find nothing, or only deltas that go on with a stream, and so are spared touched_since.
-- next_seq is the last event's seq, and NULL if there is none after the cursor.
CREATE FUNCTION turnlog._events_since(task text, since int) RETURNS turnlog.news
LANGUAGE plpgsql STABLE AS $$
DECLARE
    e record;
    only_grew boolean := true;
    streams bigint[] := '{}';
    reasoning int[] := '{}';
    news turnlog.news;
BEGIN
    FOR e IN SELECT d.seq, d.event_type = 'delta' AS is_delta, d.row_position, d.row_status, d.target_seq
             FROM turnlog.trace_events d WHERE d.task_id = task AND d.seq > since ORDER BY d.seq LOOP
        only_grew := only_grew AND e.is_delta AND e.row_status IS NULL AND e.target_seq <= since;
        IF e.is_delta AND e.target_seq <= since THEN
            IF e.row_position IS NOT NULL AND e.row_position <> ALL (streams) THEN
                streams := streams || e.row_position;
            ELSIF e.row_position IS NULL AND e.target_seq <> ALL (reasoning) THEN
                reasoning := reasoning || e.target_seq;
            END IF;
        END IF;
    END LOOP;
    IF NOT FOUND THEN
        RETURN NULL;
    END IF;
    news := CASE WHEN only_grew THEN turnlog._no_news() ELSE turnlog._touched_since(task, since) END;
    news.streams := streams;
    news.reasoning := reasoning;
    news.next_seq := e.seq;
    RETURN news;
END
$$;

-- The cursor is the last seq. For a task that the gate applies to, its high bits also name the state of the gate,
-- so that an edit to the allow-list reaches a live UI too. That edit, like a change of summary, redraws every row.
-- The seq is in the low 31 bits. The gate has 20 bits from bit 32 on, so that a JavaScript number can hold the whole.
-- NULL if nothing has happened.
CREATE FUNCTION turnlog._news_since(task text, after_seq bigint, for_tenant text) RETURNS turnlog.news
LANGUAGE plpgsql STABLE AS $$
DECLARE
    head turnlog.task_heads := turnlog._read_head(task, for_tenant);
    gate bigint := CASE WHEN head.message_types <> '{}' THEN turnlog._gate_version() & 1048575 ELSE 0 END;
    since int := greatest(after_seq, 0) & 2147483647;
    regated boolean := gate <> greatest(after_seq, 0) >> 32;
    news turnlog.news;
BEGIN
    IF head.erased THEN
        PERFORM turnlog._refuse('task_erased', format('task %s was erased', task));
    ELSIF since > 0 AND since < head.deleted_seq THEN
        PERFORM turnlog._refuse('task_erased',
            format('task %s was deleted: drop its rows, and start again without a cursor', task));
    ELSIF head.task_id IS NULL THEN
        RETURN NULL;
    ELSIF since > 0 THEN
        news := turnlog._events_since(task, since);
    END IF;
    IF news.next_seq IS NULL THEN
        IF since > 0 AND NOT regated THEN
            RETURN NULL;
        END IF;
        news := turnlog._no_news();
        news.next_seq := turnlog._last_seq(task);
        IF news.next_seq = 0 AND NOT regated THEN
            RETURN NULL;
        END IF;
    END IF;
    IF since = 0 THEN
        news.added := turnlog._every_position();
    END IF;
    IF since = 0 OR regated OR head.summaries_seq > since THEN
        news.lines := turnlog._every_position();
    END IF;
    news.since := since;
    news.next_seq := (gate << 32) + news.next_seq;
    RETURN news;
END
$$;

-- The rows at some positions, in order. shown is NULL for one that the reader may hold and must remove.
-- One index range for each run: Citus cannot join a list of positions to the transcript.
CREATE FUNCTION turnlog._redrawn_lines(task text, wanted int8multirange, since int)
RETURNS TABLE (line turnlog._lines, shown turnlog._every_message)
LANGUAGE plpgsql STABLE AS $$
DECLARE
    span int8range;
BEGIN
    FOR span IN SELECT unnest(wanted) LOOP
        RETURN QUERY
        SELECT ROW(t.*)::turnlog._lines, m.shown FROM turnlog._lines t
        LEFT JOIN LATERAL (
            SELECT ROW(v.*)::turnlog._every_message AS shown, v.position FROM turnlog._every_message v
            WHERE v.task_id = t.task_id AND v.position = t.position LIMIT 1
        ) m ON true
        WHERE t.task_id = task AND t.position >= lower(span) AND t.position < upper(span)
          AND (m.position IS NOT NULL OR t.seq <= since)
        ORDER BY t.position;
    END LOOP;
END
$$;

CREATE FUNCTION turnlog.changes(task_id text, after_seq bigint DEFAULT 0, tenant text DEFAULT NULL)
RETURNS TABLE (
    next_seq bigint, removed boolean, "position" bigint, seq int, turn_id text, role text, content text, status text,
    delivery_status text, turn_ending text, attachments json, interactions json, message_type text, gated boolean,
    summarised boolean, created_at timestamptz, annotations json, finish text
)
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    news turnlog.news := turnlog._news_since(task_id, after_seq, tenant);
    wanted int8multirange;
BEGIN
    IF news.next_seq IS NULL THEN
        RETURN;
    END IF;
    SELECT news.lines + coalesce(range_agg(turnlog._only_step(at)), '{}') INTO wanted FROM unnest(news.streams) AS at;
    RETURN QUERY
    SELECT news.next_seq, m.position IS NULL, t.position, t.seq, t.turn_id::text COLLATE "default", t.role,
           m.content, t.status, m.delivery_status, m.turn_ending, m.attachments, m.interactions, m.message_type,
           m.gated, m.summarised, t.created_at, m.annotations, m.finish
    FROM turnlog._redrawn_lines(task_id, wanted, news.since) r,
         LATERAL (SELECT (r.line).*) t, LATERAL (SELECT (r.shown).*) m;
END
$$;

COMMENT ON FUNCTION turnlog.changes IS
    'The rows of turnlog.messages to redraw or remove since a cursor. '
    'Pass back next_seq; with no rows, keep the cursor.';
