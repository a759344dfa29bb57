-- Where else the text of an event may be. A reply's: in its turn's deltas, but for those that another partial reply
-- is made of. Any message's: in an adopted turn's source rows, in a trace or record that quotes it, in its
-- annotations, and in every summary and snapshot that was saved after the first of these.
-- digests are the messages that have a provider's own summary from the time when it was first shown.
CREATE FUNCTION turnlog.copies_of(target turnlog.trace_events, OUT copies int[], OUT digests int[])
LANGUAGE plpgsql STABLE AS $$
DECLARE
    task text := target.task_id;
    line turnlog.lines := turnlog.line_of(target);
    message turnlog.trace_events := turnlog.event_at(task, coalesce(line.message_seq, target.seq));
    quoted text := to_json(nullif((turnlog.reading_of(message)).text, ''));
    spoken boolean := message.role = 'assistant' OR target.event_type = 'delta';
    kept bigint[] := ARRAY(
        SELECT t.position FROM turnlog.transcript t
        WHERE t.task_id = task AND t.position <@ turnlog.whole_turns(target.turn_no, target.turn_no)
          AND t.message_seq IS NULL AND turnlog.is_visible(t.status) AND t.position IS DISTINCT FROM line.position);
    since int;
BEGIN
    copies := ARRAY[target.seq, message.seq] || ARRAY(
        SELECT e.seq FROM turnlog.trace_events e
        WHERE e.task_id = task AND CASE
            WHEN e.event_type = 'delta'
                THEN spoken AND e.turn_no = target.turn_no AND (e.row_position = ANY (kept)) IS NOT TRUE
            WHEN e.event_type = 'annotated' THEN e.row_position = line.position
            WHEN e.event_type LIKE 'trace.%' AND coalesce(message.step, line.position) IS NOT NULL
                THEN e.event_type LIKE 'trace.xagent.%' AND e.turn_id = target.turn_id
                     OR strpos(e.data::text, quoted) > 0 END);
    digests := '{}';
    IF coalesce(message.step, line.position) IS NULL AND target.event_type NOT IN ('compacted', 'configured') THEN
        RETURN; -- no context has held it
    END IF;
    since := (SELECT min(e.seq) FROM turnlog.trace_events e
              WHERE e.task_id = task AND e.seq = ANY (copies) AND e.event_type NOT LIKE 'trace.%');
    digests := ARRAY(
        SELECT e.seq FROM turnlog.trace_events e
        WHERE e.task_id = task AND e.seq > least(line.seq, target.seq) AND e.seq <> ALL (copies)
          AND e.role IS NOT NULL AND turnlog.without_digests(e.format, e.data) IS NOT NULL);
    copies := copies || turnlog.records_quoting(message); -- by itself, or Citus would run it on a worker
    copies := copies || ARRAY(
        SELECT e.seq FROM turnlog.trace_events e
        WHERE e.task_id = task AND e.seq > since AND (e.event_type IN ('snapshot', 'compacted')
            OR e.event_type = 'record' AND turnlog.readable(e.meta) ->> 'summary' = 'true'));
END
$$;

-- Cuts a provider's summaries out of these messages, and keeps the rest. The caller must then rebuild the task.
CREATE FUNCTION turnlog.cut_digests(task text, seqs int[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    at_seq int;
    e turnlog.trace_events;
BEGIN
    FOREACH at_seq IN ARRAY seqs LOOP
        e := turnlog.with_digests_cut(turnlog.event_at(task, at_seq));
        UPDATE turnlog.trace_events l SET (data, digest) = (e.data, e.digest) WHERE l.task_id = task AND l.seq = at_seq;
    END LOOP;
END
$$;

CREATE FUNCTION turnlog.redact(task_id text, seq int) RETURNS int
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    head turnlog.task_heads := turnlog.lock_task(task_id, NULL);
    target turnlog.trace_events := turnlog.event_at(task_id, seq);
    copies int[];
    digests int[];
    ends_summary boolean;
    repeats int[];
    scrubbed int;
BEGIN
    IF target.seq IS NULL OR head.erased OR seq = head.deleted_seq THEN
        PERFORM turnlog.refuse('not_found', format('task %s has no event %s', left(task_id, 512), seq));
    ELSIF target.event_type = 'delivery_claimed' THEN
        PERFORM turnlog.refuse('invalid_input', 'a claim holds only its worker and its terms, which a replay needs');
    ELSIF target.event_type = 'spawned' THEN
        PERFORM turnlog.refuse('invalid_input', 'that event holds only the ids of a parent task and its call');
    ELSIF EXISTS (SELECT FROM turnlog.trace_events r
                  WHERE r.task_id = task_id AND r.target_seq = seq AND r.event_type = 'redacted') THEN
        -- It is hidden already, but under revision 0001 a stream could go on, and be stored.
        copies := ARRAY(SELECT d.seq FROM turnlog.trace_events d
                        WHERE d.task_id = task_id AND d.target_seq BETWEEN seq AND seq AND d.event_type = 'delta'
                        ORDER BY d.target_seq, d.seq);
        RETURN turnlog.scrub(task_id, copies, keep_digest => false);
    END IF;
    repeats := turnlog.repeats_of(target);
    repeats := repeats || ARRAY(
        SELECT s.superseded_by FROM turnlog.reasoning_sources s
        WHERE s.task_id = task_id AND s.from_seq = target.target_seq AND s.seq = target.target_seq
          AND s.superseded_by IS NOT NULL);
    SELECT * INTO copies, digests FROM turnlog.copies_of(target);
    ends_summary := digests <> '{}' OR EXISTS (
        SELECT FROM turnlog.trace_events e
        WHERE e.task_id = task_id AND e.seq = ANY (copies) AND e.event_type = 'compacted');
    -- covers tells next_head, in a replay too, that the summaries changed here.
    INSERT INTO turnlog.trace_events (task_id, event_type, data, target_seq, covers, tenant)
    VALUES (task_id, 'redacted', json_build_object('seq', seq), seq,
            CASE WHEN ends_summary THEN turnlog.every_position() END, head.tenant);
    scrubbed := turnlog.scrub(task_id, copies, keep_digest => false);
    IF digests <> '{}' THEN
        PERFORM turnlog.cut_digests(task_id, digests);
        PERFORM turnlog.rebuild(task_id);
    ELSIF ends_summary OR target.event_type = 'task_described' THEN
        PERFORM turnlog.rebuild_head(task_id);
    END IF;
    RETURN scrubbed + (SELECT coalesce(sum(turnlog.redact(task_id, again)), 0) FROM unnest(repeats) AS again);
END
$$;

COMMENT ON FUNCTION turnlog.redact IS
    'Hides one event and removes its payload, with the deltas, summaries and snapshots that may hold it. '
    'Returns the events scrubbed.';
