-- Where else the text of a redacted event may be: its turn's deltas, but for those that another partial reply is made
-- of, and every later snapshot and summary that could have seen it.
CREATE FUNCTION turnlog.copies_of(redaction turnlog.trace_events, target turnlog.trace_events) RETURNS int[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    since int := least(target.seq, (turnlog.row_at(redaction.task_id, redaction.row_position)).seq);
    spoken boolean := target.role = 'assistant' OR target.event_type = 'delta';
    kept bigint[] := ARRAY(
        SELECT t.position FROM turnlog.transcript t
        WHERE t.task_id = redaction.task_id AND t.turn_no = redaction.turn_no
          AND t.message_seq IS NULL AND turnlog.is_visible(t.status));
BEGIN
    RETURN ARRAY(
        SELECT e.seq FROM turnlog.trace_events e
        WHERE e.task_id = redaction.task_id AND (
            spoken AND e.event_type = 'delta' AND e.turn_no = redaction.turn_no
               AND (e.row_position = ANY (kept)) IS NOT TRUE
            OR redaction.shape IS NOT NULL AND e.seq > since
               AND (e.event_type = 'snapshot' OR e.event_type = 'compacted' AND e.last_turn >= redaction.turn_no)));
END
$$;

CREATE FUNCTION turnlog.redact(task_id text, seq int) RETURNS int
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    head turnlog.task_heads := turnlog.lock_task(task_id, NULL);
    target turnlog.trace_events := turnlog.event_at(task_id, seq);
    redaction turnlog.trace_events;
    repeated_in int;
    scrubbed int;
BEGIN
    IF target.seq IS NULL OR head.erased THEN
        PERFORM turnlog.refuse('not_found', format('task %s has no event %s', left(task_id, 512), seq));
    ELSIF target.event_type = 'delivery_claimed' THEN
        PERFORM turnlog.refuse('invalid_input', 'a claim holds only its worker and its terms, which a replay needs');
    ELSIF EXISTS (SELECT FROM turnlog.trace_events r
                  WHERE r.task_id = task_id AND r.target_seq = seq AND r.event_type = 'redacted') THEN
        RETURN 0;
    END IF;
    SELECT s.superseded_by INTO repeated_in FROM turnlog.reasoning_streams s
    WHERE s.task_id = task_id AND s.seq = target.target_seq;
    INSERT INTO turnlog.trace_events AS e (task_id, event_type, data, target_seq, tenant)
    VALUES (task_id, 'redacted', json_build_object('seq', seq), seq, head.tenant) RETURNING e.* INTO redaction;
    scrubbed := turnlog.scrub(task_id, ARRAY[seq, redaction.target_seq] || turnlog.copies_of(redaction, target));
    IF target.event_type = 'task_described' THEN
        PERFORM turnlog.rebuild_head(task_id);
    END IF;
    RETURN scrubbed + CASE WHEN repeated_in IS NULL THEN 0 ELSE turnlog.redact(task_id, repeated_in) END;
END
$$;

COMMENT ON FUNCTION turnlog.redact IS
    'Hides one event and removes its payload, with the deltas, summaries and snapshots that may hold it. '
    'Returns the events scrubbed.';
