-- Cuts a provider's summaries out of these messages, and keeps the rest. The caller must then rebuild the task.
CREATE FUNCTION turnlog._cut_digests(task text, seqs int[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    at_seq int;
    e turnlog.trace_events;
BEGIN
    FOREACH at_seq IN ARRAY seqs LOOP
        e := turnlog._with_digests_cut(turnlog._event_at(task, at_seq));
        UPDATE turnlog.trace_events l SET (data, checksum) = (e.data, e.checksum)
        WHERE l.task_id = task AND l.seq = at_seq;
    END LOOP;
END
$$;

-- Hides and scrubs some events of a locked task with their copies, and returns how many had a payload.
CREATE FUNCTION turnlog._redact_events(head turnlog.task_heads, targets int[], sought turnlog.redaction) RETURNS int
LANGUAGE plpgsql AS $$
DECLARE
    task text := head.task_id;
    copies int[] := turnlog._copies_of(task, sought);
    digests int[] := ARRAY(
        SELECT e.seq FROM turnlog.trace_events e
        WHERE e.task_id = task AND e.seq > sought.since AND e.seq <> ALL (copies)
          AND e.role IS NOT NULL AND turnlog._without_digests(e.format, e.data) IS NOT NULL);
    types text[] := ARRAY(
        SELECT DISTINCT e.event_type FROM turnlog.trace_events e WHERE e.task_id = task AND e.seq = ANY (copies));
    -- This tells next_head, in a replay too, that the summaries changed here.
    summarised int8multirange := CASE WHEN digests <> '{}' OR 'compacted' = ANY (types)
                                      THEN turnlog._every_position() END;
    target int;
    scrubbed int;
BEGIN
    FOREACH target IN ARRAY targets LOOP
        INSERT INTO turnlog.trace_events (task_id, event_type, data, trusted, covers, tenant)
        VALUES (task, 'redacted', json_build_object('seq', target), true, summarised, head.tenant);
    END LOOP;
    scrubbed := turnlog._scrub(task, copies, keep_checksum => false);
    IF digests <> '{}' THEN
        PERFORM turnlog._cut_digests(task, digests);
        PERFORM turnlog.rebuild(task);
    ELSIF types && '{compacted, task_described}' THEN
        PERFORM turnlog._rebuild_head(task);
    END IF;
    RETURN scrubbed;
END
$$;

-- Scrubs the descriptions of a locked task that repeat the words. What else they said is said again.
CREATE FUNCTION turnlog._redact_details(task text, words text[]) RETURNS int
LANGUAGE plpgsql AS $$
DECLARE
    head turnlog.task_heads := turnlog._lock_task(task, NULL);
    kept json := turnlog._without_keys(head.details, turnlog._details_repeating(head.details, words));
    described int[] := ARRAY(
        SELECT e.seq FROM turnlog.trace_events e
        WHERE e.task_id = task AND head.details IS NOT NULL
          AND CASE WHEN e.event_type = 'task_described' THEN turnlog._details_repeating(e.data, words) <> '{}' END);
BEGIN
    IF described <> '{}' THEN
        PERFORM turnlog._scrub(task, described, keep_checksum => false);
        PERFORM turnlog._rebuild_head(task);
        PERFORM turnlog.append_event(task, 'task_described', kept, tenant => head.tenant);
    END IF;
    RETURN cardinality(described);
END
$$;

-- Redacts what the sub-agents of a locked task were told, where that repeats the words.
CREATE FUNCTION turnlog._redact_in_subtasks(task text, words text[]) RETURNS int
LANGUAGE plpgsql AS $$
DECLARE
    child turnlog.task_heads;
    child_task text;
    told turnlog.trace_events;
    scrubbed int := 0;
BEGIN
    FOREACH child IN ARRAY (turnlog._lock_family(task))[2:] LOOP
        CONTINUE WHEN child.erased;
        child_task := child.task_id;
        FOR told IN SELECT e.* FROM turnlog.trace_events e
                    WHERE e.task_id = child_task AND e.role IN ('user', 'system') AND e.scrubbed IS NULL LOOP
            IF turnlog._repeats(turnlog._words_of(told), words, may_be_extract => true) THEN
                scrubbed := scrubbed + turnlog.redact(child_task, told.seq);
            END IF;
        END LOOP;
        scrubbed := scrubbed + turnlog._redact_details(child_task, words);
    END LOOP;
    RETURN scrubbed;
END
$$;

-- Hiding a result opens its call again. In a turn that a worker may go on with, the tool would then run a second time.
CREATE FUNCTION turnlog._close_redacted_calls(task text, result turnlog.trace_events) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    head turnlog.task_heads := turnlog._lock_task(task, NULL);
    turn turnlog.turns := turnlog._turn_at(task, result.turn_no);
BEGIN
    IF result.role = 'tool' AND turn.delivery_status <> 'completed' THEN
        PERFORM turnlog._answer_if_open(head, turnlog._call_handle(c.key, c.seq, c.part_no),
                                        'This tool call had a result, which has been removed.', true)
        FROM turnlog._unanswered_calls(turn) c WHERE turnlog._call_ref(c.seq, c.nth) = ANY (result.answers);
    END IF;
END
$$;

-- Redacts what locked forks have copied of all that a task has just lost. A copy has its original's seq and nonce.
-- The first delta of a reply may be gone from the task, and its line then says when that was stored.
CREATE FUNCTION turnlog._redact_in_forks(task text, forks text[], sought turnlog.redaction) RETURNS int
LANGUAGE plpgsql AS $$
DECLARE
    original record;
    fork text;
    copy turnlog.trace_events;
    scrubbed int := 0;
BEGIN
    FOR original IN
        SELECT e.seq, e.nonce, e.created_at FROM turnlog.trace_events e
        WHERE e.task_id = task
          AND (e.seq = ANY (sought.seqs) OR e.event_type = 'compacted' AND e.scrubbed AND e.seq > sought.since)
        UNION ALL
        SELECT t.seq, NULL, t.created_at FROM turnlog.transcript t
        WHERE t.task_id = task AND t.position <@ sought.lines AND t.seq IS DISTINCT FROM t.message_seq
    LOOP
        FOREACH fork IN ARRAY forks LOOP
            copy := turnlog._event_at(fork, original.seq);
            IF copy.copied AND copy.scrubbed IS NULL
               AND coalesce(copy.nonce = original.nonce, copy.created_at = original.created_at) THEN
                scrubbed := scrubbed + turnlog._redact(fork, copy.seq, forks => '{}');
            END IF;
        END LOOP;
    END LOOP;
    FOREACH fork IN ARRAY forks LOOP
        scrubbed := scrubbed + turnlog._redact_details(fork, sought.words);
    END LOOP;
    RETURN scrubbed;
END
$$;

CREATE FUNCTION turnlog._redact(task_id text, seq int, forks text[]) RETURNS int
LANGUAGE plpgsql AS $$
#variable_conflict use_variable
DECLARE
    waiting record := turnlog._lock_waiting_parent(task_id);
    parent turnlog.task_heads := waiting.parent;
    head turnlog.task_heads := turnlog._lock_task(task_id, NULL);
    target turnlog.trace_events := turnlog._event_at(task_id, seq);
    targets int[];
    sought turnlog.redaction;
    report turnlog.trace_events; -- a sub-agent's reply, as its parent's result
    scrubbed int;
BEGIN
    IF target.seq IS NULL OR head.erased OR seq = head.deleted_seq THEN
        PERFORM turnlog._refuse('not_found', format('task %s has no event %s', left(task_id, 512), seq));
    ELSIF target.event_type = 'delivery_claimed' THEN
        PERFORM turnlog._refuse('invalid_input', 'a claim holds only its worker and its terms, which a replay needs');
    ELSIF target.event_type = 'spawned' THEN
        PERFORM turnlog._refuse('invalid_input', 'that event holds only the ids of a parent task and its call');
    ELSIF EXISTS (SELECT FROM turnlog.trace_events r
                  WHERE r.task_id = task_id AND r.target_seq = seq AND r.event_type = 'redacted') THEN
        -- It is hidden already, but an earlier revision left it in forks, and under 0001 a stream could go on.
        targets := ARRAY(SELECT d.seq FROM turnlog.trace_events d
                         WHERE d.task_id = task_id AND d.target_seq BETWEEN seq AND seq AND d.event_type = 'delta'
                         ORDER BY d.target_seq, d.seq);
        RETURN turnlog._scrub(task_id, targets, keep_checksum => false)
             + turnlog._redact_in_forks(task_id, forks, turnlog._redaction_of(task_id, ARRAY[seq]));
    END IF;
    targets := turnlog._with_repeats(target);
    sought := turnlog._redaction_of(task_id, targets);
    scrubbed := turnlog._redact_events(head, targets, sought);
    PERFORM turnlog._close_redacted_calls(task_id, target);
    IF target.event_type = 'task_described' AND head.owner IS NOT NULL
       AND turnlog._keys_of(turnlog._readable(target.data)) <> '{owner}' THEN -- or delete_owner would miss the task
        PERFORM turnlog.append_event(task_id, 'task_described', json_build_object('owner', head.owner),
                                     tenant => head.tenant);
    END IF;
    scrubbed := scrubbed + turnlog._redact_details(task_id, sought.words);
    scrubbed := scrubbed + turnlog._redact_in_subtasks(task_id, sought.words);
    scrubbed := scrubbed + turnlog._redact_in_forks(task_id, forks, sought);
    report := turnlog._event_at(head.parent_task, (turnlog._find_call(parent, waiting.call)).result_seq);
    IF turnlog._repeats(turnlog._words_of(report), sought.words, may_be_extract => false) THEN
        scrubbed := scrubbed + turnlog.redact(head.parent_task, report.seq);
    END IF;
    RETURN scrubbed;
END
$$;

CREATE FUNCTION turnlog.redact(task_id text, seq int) RETURNS int
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM turnlog._lock_waiting_parent(task_id);
    RETURN turnlog._redact(task_id, seq, turnlog._lock_with_forks(task_id));
END
$$;

COMMENT ON FUNCTION turnlog.redact IS
    'Hides one event and removes its payload, with the deltas, summaries, snapshots and titles that may hold it, '
    'its copies in forks, and what its sub-agents were told of it. Returns the events scrubbed.';
