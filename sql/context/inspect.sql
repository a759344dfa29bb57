-- What a debugger needs beside explain: how a reply went, the media of a request, and a version that is now hidden.

CREATE FUNCTION turnlog.reply_outcome(task_id text, seq int, tenant text DEFAULT NULL)
RETURNS TABLE (last_seq int, exact boolean, finish text, finish_reason text, ended_at timestamptz, took interval)
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    head turnlog.task_heads := turnlog._read_head(task_id, tenant);
    made record := turnlog._made_from(head, seq);
    reply turnlog.trace_events := turnlog._event_at(task_id, seq);
    ending turnlog.finish;
BEGIN
    IF reply.event_type = 'delta' THEN
        reply := turnlog._event_at(task_id, (turnlog._line_of(reply)).message_seq);
    END IF;
    IF reply.seq IS NOT NULL AND reply.scrubbed IS NULL THEN
        ending := turnlog._finish(reply.format, turnlog._readable(reply.data));
        IF ending.kind IS NULL AND turnlog._is_response(reply.format, turnlog._readable(reply.data)) THEN
            ending.kind := 'ordinary'; -- a bare message does not say
        END IF;
    END IF;
    -- A reply that named no request may have been stored together with its question, so its times say nothing.
    RETURN QUERY SELECT reply.seq, made.is_exact, ending.kind, ending.reason, reply.created_at,
        CASE WHEN made.is_exact THEN reply.created_at - (turnlog._event_at(task_id, (made.seen).seq)).created_at END;
END
$$;

COMMENT ON FUNCTION turnlog.reply_outcome IS
    'How a reply finished, and how long after the last event of its request. Only exact is known of an open stream.';

-- A result's media that a format moves into a message of turnlog's own have no seq, and are looked for.
CREATE FUNCTION turnlog.request_media(task_id text, sha256 text, seq int DEFAULT NULL, tenant text DEFAULT NULL)
RETURNS SETOF turnlog.attachment
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    head turnlog.task_heads := turnlog._read_head(task_id, tenant);
    task text := CASE WHEN NOT head.erased THEN head.task_id END;
    e turnlog.trace_events;
    at_position bigint;
BEGIN
    FOR e IN
        SELECT l.* FROM turnlog.trace_events l
        WHERE l.task_id = task AND l.seq BETWEEN coalesce(seq, 0) AND coalesce(seq, 2147483647)
          AND (seq IS NOT NULL OR l.answers IS NOT NULL AND l.media > 0)
          AND NOT EXISTS (SELECT FROM turnlog.repairs r WHERE r.task_id = l.task_id AND r.step = l.step
                                                          AND r.seq = l.seq AND turnlog._hides(r.reason))
        ORDER BY l.seq DESC
    LOOP
        at_position := (turnlog._line_of(e)).position;
        CONTINUE WHEN EXISTS (
            SELECT FROM turnlog._gated_transcript t WHERE t.task_id = task AND t.position = at_position AND t.gated);
        RETURN QUERY SELECT m.name, turnlog._media_type(m.url), turnlog._inline_content(m.url)
        FROM unnest((turnlog._reading_of(e)).parts) p, unnest(p.media) m
        WHERE turnlog._url_sha256(m.url) = sha256 LIMIT 1;
        EXIT WHEN FOUND;
    END LOOP;
END
$$;

COMMENT ON FUNCTION turnlog.request_media IS
    'The bytes of an image or file that explain_request lists, in a message or a result. No row once it is hidden.';

-- What was hidden while the version that a frame reads was the one shown. NULL if it still is.
CREATE FUNCTION turnlog._hidden_beside(f turnlog.frame, head turnlog.task_heads) RETURNS int8multirange
LANGUAGE plpgsql STABLE AS $$
DECLARE
    task text := f.task_id;
    last turnlog.turns;
BEGIN
    SELECT t.* INTO last FROM turnlog.turns t
    WHERE t.task_id = task AND t.seq <= f.seq AND turnlog._position_of(t.turn_no) <@ f.standing
    ORDER BY t.turn_no DESC LIMIT 1;
    RETURN CASE WHEN turnlog._is_rewound(last.turn_no, head.hidden)
                THEN turnlog._off_the_branch(turnlog._last_follower(last)) END;
END
$$;

CREATE FUNCTION turnlog.explain_version(
    task_id text, format text DEFAULT NULL, last_turns int DEFAULT NULL, max_bytes int DEFAULT NULL,
    step int DEFAULT NULL, tenant text DEFAULT NULL, at_seq int DEFAULT NULL, max_tokens int DEFAULT NULL,
    seen_by int DEFAULT NULL
) RETURNS TABLE (message json, call json, reason text, explanation text)
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    head turnlog.task_heads := turnlog._read_head(task_id, tenant);
    f turnlog.frame := turnlog._fitted(turnlog._frame_of(head, format,
        ROW(last_turns, max_bytes, step, max_tokens, NULL, NULL), at_seq, seen_by), NULL, NULL);
    task text := f.task_id;
    hidden int8multirange := turnlog._hidden_beside(f, head);
BEGIN
    IF hidden IS NULL THEN
        RETURN;
    END IF;
    RETURN QUERY
    SELECT to_json(m), NULL::json, x.reason, x.explanation
    FROM turnlog._explained_lines(f, hidden) x JOIN (
        SELECT t.position, t.seq, t.turn_id, t.role, t.content, t.status, t.delivery_status, t.ending AS turn_ending,
               t.attachments, t.interactions, t.message_type, t.gated, t.position <@ f.summarised AS summarised,
               t.created_at, t.finish
        FROM turnlog._every_line t WHERE t.task_id = task OFFSET 0) m ON m.position = x.position;
    RETURN QUERY
    SELECT NULL::json, to_json(c), turnlog._left_out_because(c.seq, c.step, f),
           turnlog._explanation(turnlog._left_out_because(c.seq, c.step, f))
    FROM (SELECT turnlog._position_of(e.turn_no, e.seq) AS position, s.seq, s.step, s.part_no, e.turn_id, s.name,
                 s.state, s.result_seq, e.created_at, turnlog._call_handle(s.key, s.seq, s.part_no) AS call,
                 NULL AS approval, s.dispatched_seq IS NOT NULL AS dispatched, s.handed_seq IS NOT NULL AS handed_off
          FROM turnlog._call_states s,
               LATERAL (SELECT e.turn_no, e.seq, e.turn_id, e.created_at FROM turnlog.trace_events e
                        WHERE e.task_id = s.task_id AND e.seq = s.seq ORDER BY e.seq) e
          WHERE s.task_id = task AND NOT s.step <@ hidden OFFSET 0) c
    ORDER BY c.seq, c.part_no;
END
$$;

COMMENT ON FUNCTION turnlog.explain_version IS
    'The messages and calls of the version that was shown at a point, each with its reason. No rows if it still is.';
