-- A reader holds rows of four kinds (message, call, reasoning, turn), and applies the parts in order:
--   replaced   data is the row that is now at this position. The calls of one reply share theirs, and differ in "call"
--   extended   add data.text to the row's content; see text_added
--   removed    drop the rows of this kind from this position through data.through
CREATE TYPE turnlog.feed_part AS (kind text, change text, "position" bigint, data json);

CREATE FUNCTION turnlog._removals(kind text, gone int8multirange) RETURNS SETOF turnlog.feed_part
LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT kind, 'removed', lower(span), json_build_object('through', upper(span) - 1) FROM unnest(gone) AS span;
END;

-- No event before this one has made anything at a position or after it.
CREATE FUNCTION turnlog._earliest_seq(task text, at_position bigint) RETURNS int
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN coalesce(
        nullif(turnlog._slot_of(at_position), 0), (turnlog._turn_at(task, turnlog._turn_of(at_position))).seq, 0);
END
$$;

-- Whether the user may read a stream's text. One in a turn that has since been hidden is among the lines to redraw.
CREATE FUNCTION turnlog._is_stream_shown(task text, stream bigint) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    PERFORM FROM turnlog._gated_transcript t
    WHERE t.task_id = task AND t.position = stream AND turnlog._is_visible(t.status) AND NOT t.gated;
    RETURN FOUND;
END
$$;

CREATE FUNCTION turnlog._feed_messages(task text, news turnlog.news) RETURNS SETOF turnlog.feed_part
LANGUAGE sql STABLE AS $$ -- a string, or Citus would see a cycle
    SELECT 'message', CASE WHEN (r.shown).position IS NULL THEN 'removed' ELSE 'replaced' END, (r.line).position,
           coalesce(to_json(r.shown), json_build_object('through', (r.line).position))
    FROM turnlog._redrawn_lines(task, (news).lines, (news).since) r
$$;

CREATE FUNCTION turnlog._feed_turns(task text, news turnlog.news) RETURNS SETOF turnlog.feed_part
LANGUAGE plpgsql STABLE AS $$
DECLARE
    span int8range;
BEGIN
    IF NOT isempty(news.moved + news.swept) THEN -- those that are queued may now wait for something else
        SELECT news.moved + coalesce(range_agg(turnlog._only_step(turnlog._position_of(q.turn_no))), '{}')
        INTO news.moved FROM turnlog._queued_turns q WHERE q.task_id = task AND q.delivery_status = 'pending';
    END IF;
    FOR span IN SELECT unnest(news.added + news.swept + news.moved) LOOP
        CONTINUE WHEN turnlog._position_of(turnlog._turn_of(upper(span) - 1)) < lower(span); -- it holds no opener
        RETURN QUERY
        SELECT 'turn', 'replaced', turnlog._position_of(t.turn_no), json_build_object(
                   'turn_id', t.turn_id, 'delivery_status', t.delivery_status, 'ending', t.ending,
                   'waits_for', turnlog._waits_for(t.delivery_status, t.due_at, m.event_type, h.live_turn, h.ready_at),
                   'due_at', CASE WHEN t.delivery_status = 'pending' AND t.due_at IS NULL THEN m.timer_at END)
        FROM turnlog.turns t JOIN turnlog.task_heads h ON h.task_id = t.task_id
        LEFT JOIN LATERAL (SELECT e.event_type, e.timer_at FROM turnlog.trace_events e
                           WHERE e.task_id = t.task_id AND e.seq = t.moved_seq AND t.ending IS NULL OFFSET 0) m ON true
        WHERE t.task_id = task AND t.turn_no > 0
          AND t.turn_no BETWEEN turnlog._turn_of(lower(span)) AND turnlog._turn_of(upper(span) - 1)
          AND turnlog._position_of(t.turn_no) <@ span AND NOT turnlog._is_rewound(t.turn_no, h.hidden)
        ORDER BY t.turn_no;
    END LOOP;
END
$$;

-- The calls to send, each with its call_ref, by reply. One with no result changes state when its turn moves.
CREATE FUNCTION turnlog._touched_calls(task text, news turnlog.news)
RETURNS TABLE (ref bigint, shown turnlog._every_tool_call)
LANGUAGE plpgsql STABLE AS $$
DECLARE
    wanted int8multirange := news.added + news.swept;
    refs int8multirange;
    seqs int4range;
BEGIN
    IF NOT isempty(news.moved) THEN
        news.calls := news.calls || ARRAY(
            SELECT turnlog._call_ref(c.seq, c.nth)
            FROM turnlog._unanswered_calls(task, int8range(lower(news.moved), upper(turnlog._every_position()))) c
            WHERE turnlog._position_of(turnlog._turn_of(c.step)) <@ news.moved);
    END IF;
    IF coalesce(news.calls, '{}') = '{}' AND isempty(news.swept) THEN -- only a new call can be wanted
        PERFORM FROM turnlog.calls c WHERE c.task_id = task AND c.seq > news.since ORDER BY c.seq LIMIT 1;
        IF NOT FOUND THEN
            RETURN;
        END IF;
    END IF;
    refs := (SELECT range_agg(int8range(one, one + 1)) FROM unnest(news.calls) AS one);
    FOR seqs IN SELECT unnest(range_agg(made)) FROM (
        SELECT int4range(news.since + 1, NULL)
        UNION ALL
        SELECT int4range(turnlog._earliest_seq(task, lower(span)), nullif(turnlog._slot_of(upper(span)), 0))
        FROM unnest(news.swept) AS span
        UNION ALL
        SELECT int4range(turnlog._ref_seq(one), turnlog._ref_seq(one) + 1) FROM unnest(news.calls) AS one
    ) AS touched (made) LOOP
        RETURN QUERY
        SELECT c.ref, c.shown FROM (
            SELECT DISTINCT c.task_id, c.seq FROM turnlog.calls c
            WHERE c.task_id = task AND c.seq >= lower(seqs) AND c.seq < coalesce(upper(seqs), 2147483647)
        ) reply, LATERAL (
            SELECT turnlog._call_ref(v.seq, (row_number() OVER (PARTITION BY v.task_id ORDER BY v.part_no))::int)
                AS ref,
                   ROW(v.*)::turnlog._every_tool_call AS shown, v.position
            FROM turnlog._every_tool_call v WHERE v.task_id = reply.task_id AND v.seq = reply.seq
        ) c
        WHERE c.position <@ wanted OR c.ref <@ refs ORDER BY c.ref;
    END LOOP;
END
$$;

-- Whoever is asked to approve a call must see its arguments. Any other payload is sent only with payloads.
CREATE FUNCTION turnlog._feed_calls(task text, news turnlog.news, payloads boolean) RETURNS SETOF turnlog.feed_part
LANGUAGE plpgsql STABLE AS $$
DECLARE
    touched record;
    call turnlog._every_tool_call;
    read_seq int;
    parts turnlog.part[];
    arguments json;
    result turnlog.trace_events;
    outputs json[];
    output json;
BEGIN
    FOR touched IN SELECT * FROM turnlog._touched_calls(task, news) LOOP
        call := touched.shown;
        arguments := NULL;
        IF payloads OR call.approval = 'asked' AND call.state = 'open' THEN
            IF read_seq IS DISTINCT FROM call.seq THEN
                read_seq := call.seq;
                parts := (turnlog._reading_of(turnlog._event_at(task, call.seq))).parts;
            END IF;
            arguments := turnlog._call_arguments((parts[call.part_no]).text);
        END IF;
        IF payloads AND result.seq IS DISTINCT FROM call.result_seq THEN
            result := turnlog._event_at(task, call.result_seq);
            outputs := ARRAY(SELECT p.output FROM unnest((turnlog._reading_of(result)).parts) p
                WHERE p.kind = 'result');
        END IF;
        output := outputs[array_position(result.answers, touched.ref)];
        RETURN NEXT ('call'::text, 'replaced'::text, call.position,
                     (SELECT to_json(whole) FROM (SELECT call.*, arguments, output) AS whole));
    END LOOP;
END
$$;

-- Where the reader may hold streamed reasoning that a new reply has superseded: after the turn's last message then.
CREATE FUNCTION turnlog._superseded_positions(task text, news turnlog.news) RETURNS int8multirange
LANGUAGE plpgsql STABLE AS $$
DECLARE
    turn int;
    last_message int;
    superseded int8multirange := '{}';
BEGIN
    FOREACH turn IN ARRAY coalesce(news.replied, '{}') LOOP
        CONTINUE WHEN turnlog._position_of(turn) <@ news.added;
        SELECT e.seq INTO last_message FROM turnlog.trace_events e
        WHERE e.task_id = task AND e.seq <= news.since AND e.turn_no = turn AND e.role IS NOT NULL
        ORDER BY e.seq DESC LIMIT 1;
        superseded := superseded + turnlog._positions(
            turnlog._position_of(turn, coalesce(last_message, 0) + 1), turnlog._position_of(turn, news.since + 1));
    END LOOP;
    RETURN superseded;
END
$$;

CREATE FUNCTION turnlog._feed_reasoning(task text, news turnlog.news) RETURNS SETOF turnlog.feed_part
LANGUAGE plpgsql STABLE AS $$
DECLARE
    gone int8multirange := news.swept + turnlog._superseded_positions(task, news);
    stream_seq int;
    stream bigint;
    added json;
    first_seq int;
BEGIN
    FOREACH stream_seq IN ARRAY news.reasoning LOOP
        SELECT turnlog._position_of(e.turn_no, e.seq) INTO stream FROM turnlog._standing_events e
        WHERE e.task_id = task AND e.seq = stream_seq AND e.scrubbed IS NULL;
        CONTINUE WHEN stream IS NULL OR stream <@ gone;
        added := turnlog._text_added(task, stream_seq, news.since);
        IF added IS NULL THEN
            gone := gone + int8multirange(turnlog._only_step(stream));
        ELSE
            RETURN NEXT ('reasoning'::text, 'extended'::text, stream, added);
        END IF;
    END LOOP;
    IF isempty(gone + news.added) THEN
        RETURN;
    END IF;
    RETURN QUERY SELECT * FROM turnlog._removals('reasoning', gone);
    SELECT least(news.since + 1, min(turnlog._earliest_seq(task, lower(span)))) INTO first_seq
    FROM unnest(gone) AS span;
    -- from_seq must name an event that is there, and prune leaves gaps.
    SELECT e.seq INTO first_seq FROM turnlog.trace_events e
    WHERE e.task_id = task AND e.seq >= first_seq ORDER BY e.seq LIMIT 1;
    RETURN QUERY
    SELECT 'reasoning', 'replaced', r.position, to_json(r) FROM (
        SELECT o.seq, o.turn_id, o.content, o.streamed, o.position, o.created_at FROM turnlog._reasoning_onwards o
        WHERE o.task_id = task AND o.from_seq = first_seq AND o.position <@ (gone + news.added) ORDER BY o.position
        OFFSET 0) r
    WHERE r.content <> '';
END
$$;

-- A turn's state comes last, so that a reader who stops at its ending has had all of it.
CREATE FUNCTION turnlog.full_feed(
    task_id text, after_seq bigint DEFAULT 0, reasoning boolean DEFAULT true, payloads boolean DEFAULT true,
    tenant text DEFAULT NULL
) RETURNS TABLE (next_seq bigint, kind text, change text, "position" bigint, data json)
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    news turnlog.news := turnlog._news_since(task_id, after_seq, tenant);
    has_parts boolean := false;
BEGIN
    IF news.next_seq IS NULL THEN
        RETURN;
    END IF;
    IF reasoning THEN
        RETURN QUERY SELECT news.next_seq, p.* FROM turnlog._feed_reasoning(task_id, news) p;
        has_parts := FOUND;
    END IF;
    next_seq := news.next_seq;
    kind := 'message';
    change := 'extended';
    FOREACH "position" IN ARRAY news.streams LOOP
        CONTINUE WHEN "position" <@ news.lines OR NOT turnlog._is_stream_shown(task_id, "position");
        data := turnlog._text_added(task_id, turnlog._slot_of("position"), news.since);
        IF data IS NULL THEN
            news.lines := news.lines + int8multirange(turnlog._only_step("position"));
        ELSE
            RETURN NEXT;
            has_parts := true;
        END IF;
    END LOOP;
    IF NOT isempty(news.lines) THEN
        RETURN QUERY SELECT news.next_seq, p.* FROM turnlog._feed_messages(task_id, news) p;
        has_parts := has_parts OR FOUND;
    END IF;
    IF NOT isempty(news.swept) THEN
        RETURN QUERY SELECT news.next_seq, p.* FROM turnlog._removals('call', news.swept) p
           UNION ALL SELECT news.next_seq, p.* FROM turnlog._removals('turn', news.swept) p;
        has_parts := true;
    END IF;
    IF NOT isempty(news.added + news.swept + news.moved) OR news.calls IS NOT NULL THEN
        RETURN QUERY SELECT news.next_seq, p.* FROM turnlog._feed_calls(task_id, news, payloads) p
           UNION ALL SELECT news.next_seq, p.* FROM turnlog._feed_turns(task_id, news) p;
        has_parts := has_parts OR FOUND;
    END IF;
    IF NOT has_parts THEN
        -- Or every later poll would read the same unseen events again.
        RETURN QUERY SELECT news.next_seq, 'cursor', NULL::text, NULL::bigint, NULL::json;
    END IF;
END
$$;

COMMENT ON FUNCTION turnlog.full_feed IS 'feed, with reasoning and with tool payloads. Not granted to turnlog_ui.';

CREATE FUNCTION turnlog.feed(task_id text, after_seq bigint DEFAULT 0, tenant text DEFAULT NULL)
RETURNS TABLE (next_seq bigint, kind text, change text, "position" bigint, data json)
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN QUERY SELECT * FROM turnlog.full_feed(task_id, after_seq, false, false, tenant);
END
$$;

COMMENT ON FUNCTION turnlog.feed IS
    'What is new since a cursor: messages, calls and turns that were replaced, extended or removed. '
    'Pass back next_seq; with no rows, keep the cursor.';
