-- The positions of the rows that events after a seq may have touched, read from the log. NULL if there are none.
CREATE FUNCTION turnlog.touched_since(task text, after_seq int) RETURNS int8multirange
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        SELECT range_agg(touched.positions) FROM turnlog.trace_events e, LATERAL (
            SELECT turnlog.only_step(at) FROM unnest(
                turnlog.touched_rows(e.role, e.turn_no, e.seq, e.row_position, e.ending)
                || CASE WHEN coalesce(e.delivery, e.ending) IS NOT NULL THEN turnlog.position_of(e.turn_no) END) AS at
            WHERE at IS NOT NULL
            UNION ALL
            SELECT unnest(e.covers)
        ) AS touched (positions)
        WHERE e.task_id = task AND e.seq > after_seq);
END
$$;

-- The cursor is the last seq. For a task that the gate applies to, its high bits also name the state of the gate,
-- so that an edit to the allow-list reaches a live UI too. That edit, like a change of summary, redraws every row.
CREATE FUNCTION turnlog.changes(task_id text, after_seq bigint DEFAULT 0, tenant text DEFAULT NULL)
RETURNS TABLE (
    next_seq bigint, removed boolean, "position" bigint, seq int, turn_id text, role text, content text, status text,
    delivery_status text, turn_ending text, attachments json, interactions json, message_type text, gated boolean,
    summarised boolean, created_at timestamptz
)
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    head turnlog.task_heads := turnlog.read_head(task_id, tenant);
    gate bigint := CASE WHEN head.message_types <> '{}' THEN turnlog.gate_version() & 1048575 ELSE 0 END;
    since int := greatest(after_seq, 0) & 2147483647;
    last int;
    wanted int8multirange;
    span int8range;
BEGIN
    IF head.erased THEN
        PERFORM turnlog.refuse('task_erased', format('task %s was erased', task_id));
    ELSIF since > 0 AND since < head.deleted_seq THEN
        PERFORM turnlog.refuse('task_erased',
            format('task %s was deleted: drop its rows, and start again without a cursor', task_id));
    ELSIF head.task_id IS NULL THEN
        RETURN;
    END IF;
    wanted := CASE WHEN since = 0 OR head.summaries_seq > since OR gate <> after_seq >> 32 THEN turnlog.every_position()
                   ELSE turnlog.touched_since(task_id, since) END;
    IF wanted IS NULL THEN
        RETURN;
    END IF;
    last := turnlog.last_seq(task_id);
    -- One index range for each run of touched turns. Citus cannot join a list of positions to the transcript.
    FOR span IN
        SELECT range_merge(wanted * int8multirange(run)) FROM unnest((
            SELECT range_agg(turnlog.whole_turns(turnlog.turn_of(lower(part)), turnlog.turn_of(upper(part) - 1)))
            FROM unnest(wanted) AS part)) AS run
    LOOP
        RETURN QUERY
        SELECT (gate << 32) + last, m.position IS NULL, t.position, t.seq, t.turn_id::text COLLATE "default", t.role,
               m.content, t.status, m.delivery_status, m.turn_ending, m.attachments, m.interactions, m.message_type,
               m.gated, m.summarised, t.created_at
        FROM turnlog.transcript t
        LEFT JOIN LATERAL (
            SELECT v.* FROM turnlog.every_message v WHERE v.task_id = t.task_id AND v.position = t.position LIMIT 1
        ) m ON true
        WHERE t.task_id = task_id AND t.position >= lower(span) AND t.position < upper(span) AND t.position <@ wanted
          AND (m.position IS NOT NULL OR t.seq <= since)
        ORDER BY t.position;
    END LOOP;
END
$$;

COMMENT ON FUNCTION turnlog.changes IS
    'The rows of turnlog.messages to redraw or remove since a cursor. '
    'Pass back next_seq; with no rows, keep the cursor.';
