-- Deltas whose text nothing shows any more, and traces from before a time.
CREATE FUNCTION turnlog._prunable(task text, traces_before timestamptz, max_rows int) RETURNS int[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    superseded int[] := ARRAY(
        SELECT s.seq FROM turnlog._reasoning_streams s WHERE s.task_id = task AND s.superseded_by IS NOT NULL);
BEGIN
    RETURN ARRAY(
        SELECT e.seq FROM turnlog.trace_events e
        WHERE e.task_id = task AND e.scrubbed IS NULL AND CASE
            WHEN e.event_type <> 'delta' THEN e.event_type LIKE 'trace.%' AND e.created_at < traces_before
            WHEN e.row_position IS NULL THEN e.target_seq IS NULL OR e.target_seq = ANY (superseded)
            ELSE (SELECT t.message_seq IS NOT NULL OR t.status = 'discarded' FROM turnlog.transcript t
                  WHERE t.task_id = task AND t.position = e.row_position) END
        ORDER BY e.seq DESC LIMIT max_rows);
END
$$;

-- An event stays, without its payload, if a retry, a replay or the task's seq still needs it.
CREATE FUNCTION turnlog._prune_task(task text, traces_before timestamptz, max_rows int) RETURNS int
LANGUAGE plpgsql AS $$
DECLARE
    seqs int[];
    at_seq int;
    first int;
    last int;
    span tstzrange;
BEGIN
    IF cardinality(turnlog._prunable(task, traces_before, 1)) = 0 OR (turnlog._lock_task(task, NULL)).erased THEN
        RETURN 0;
    END IF;
    seqs := turnlog._prunable(task, traces_before, max_rows);
    first := (SELECT coalesce(h.deleted_seq, 0) + 1 FROM turnlog.task_heads h WHERE h.task_id = task);
    last := turnlog._last_seq(task);
    FOREACH at_seq IN ARRAY seqs LOOP
        DELETE FROM turnlog.trace_events e
        WHERE e.task_id = task AND e.seq = at_seq AND e.seq NOT IN (first, last)
          AND coalesce(e.event_id, e.row_status) IS NULL AND (strpos(e.meta::text, '"usage"') > 0) IS NOT TRUE;
        IF NOT FOUND THEN
            PERFORM turnlog._scrub(task, ARRAY[at_seq], keep_checksum => true);
        END IF;
    END LOOP;
    span := turnlog._next_span(NULL, turnlog._updated_at(task)); -- a delta may have been the last thing said
    UPDATE turnlog.task_heads h SET active = span WHERE h.task_id = task AND NOT h.active @> span;
    RETURN cardinality(seqs);
END
$$;

CREATE FUNCTION turnlog.prune(
    task_id text DEFAULT NULL, traces_older_than interval DEFAULT NULL, max_rows int DEFAULT 10000
) RETURNS int
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    task text;
    pruned int := 0;
BEGIN
    IF coalesce(max_rows, 0) < 1 OR traces_older_than < '0' THEN
        PERFORM turnlog._refuse('invalid_input', 'max_rows must be at least 1, and traces_older_than not negative');
    END IF;
    FOREACH task IN ARRAY CASE WHEN task_id IS NULL THEN ARRAY(SELECT turnlog.task_ids()) ELSE ARRAY[task_id] END LOOP
        pruned := pruned + turnlog._prune_task(task, now() - traces_older_than, max_rows - pruned);
        EXIT WHEN pruned = max_rows;
    END LOOP;
    RETURN pruned;
END
$$;

COMMENT ON FUNCTION turnlog.prune IS
    'Reclaims completed deltas, and traces if given an age. '
    'Returns how many; call it again while that equals max_rows.';
