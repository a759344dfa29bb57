-- Reclaiming what nothing shows any more. A turn's ending does it for that turn, and prune for a whole task.
-- Both look at a task's events from one seq through another. in_turn is the turn that has ended, and NULL for prune.

-- The first seqs of the streams that a message has replaced or a new attempt has discarded. With keeps_past, neither
-- a discarded one, which is the only record of its attempt, nor one that a reply's request held unfinished.
CREATE FUNCTION turnlog._spent_streams(task text, low int, high int, keeps_past boolean) RETURNS int4multirange
LANGUAGE plpgsql STABLE AS $$
DECLARE
    requests int4multirange;
    texts bigint[];
    first_reasoning int;
    stream bigint;
    line turnlog._lines;
    spent int[] := '{}';
BEGIN
    SELECT range_agg(int4range((e.seen ->> 'seq')::int, (e.seen ->> 'seq')::int, '[]'))
               FILTER (WHERE e.seen ->> 'format' IS NOT NULL),
           array_agg(e.row_position) FILTER (WHERE e.target_seq = e.seq AND e.row_position IS NOT NULL),
           min(e.seq) FILTER (WHERE e.target_seq = e.seq AND e.row_position IS NULL)
    INTO requests, texts, first_reasoning FROM turnlog.trace_events e
    WHERE e.task_id = task AND e.seq BETWEEN low AND high AND (e.seen IS NOT NULL OR e.target_seq = e.seq);
    FOREACH stream IN ARRAY coalesce(texts, '{}') LOOP
        line := turnlog._line_at(task, stream);
        IF line.status = 'discarded' AND NOT keeps_past OR line.message_seq IS NOT NULL
           AND (keeps_past AND int4range(line.seq, line.message_seq) && requests) IS NOT TRUE THEN
            spent := spent || line.seq;
        END IF;
    END LOOP;
    IF first_reasoning IS NOT NULL THEN
        spent := spent || ARRAY(
            SELECT s.seq FROM turnlog._reasoning_sources s
            WHERE s.task_id = task AND s.from_seq = first_reasoning AND s.streamed AND s.superseded_by IS NOT NULL);
    END IF;
    RETURN (SELECT range_agg(int4range(seq, seq + 1)) FROM unnest(spent) AS seq);
END
$$;

-- The deltas of spent streams, the lease renewals of ended turns, and traces from before a time. NULL if none.
CREATE FUNCTION turnlog._prunable(task text, low int, high int, in_turn int, traces_before timestamptz, max_rows int)
RETURNS int4multirange
LANGUAGE plpgsql STABLE AS $$
DECLARE
    spent int4multirange := turnlog._spent_streams(task, low, high, keeps_past => in_turn IS NOT NULL);
BEGIN
    RETURN (SELECT range_agg(int4range(p.seq, p.seq + 1)) FROM (
        SELECT e.seq FROM turnlog.trace_events e
        WHERE e.task_id = task AND e.seq BETWEEN low AND high AND e.turn_no = coalesce(in_turn, e.turn_no)
          AND e.scrubbed IS NULL AND CASE e.event_type
            WHEN 'delta' THEN e.target_seq IS NULL OR e.target_seq <@ spent
            WHEN 'delivery_renewed' THEN (SELECT t.ending IS NOT NULL FROM turnlog.turns t
                                          WHERE t.task_id = task AND t.turn_no = e.turn_no)
            ELSE e.event_type LIKE 'trace.%' AND e.created_at < traces_before END
        ORDER BY e.seq DESC LIMIT max_rows) p);
END
$$;

-- Removes these events of a locked task, and returns how many they were.
-- An event stays, without its payload, if a retry, a replay, seen or the task's seq still needs it.
CREATE FUNCTION turnlog._reclaim(task text, seqs int4multirange) RETURNS int
LANGUAGE plpgsql AS $$
DECLARE
    low int := lower(seqs);
    high int := upper(seqs) - 1;
    first int := (SELECT coalesce(h.deleted_seq, 0) + 1 FROM turnlog.task_heads h WHERE h.task_id = task);
    last int := turnlog._last_seq(task);
    removed int;
    kept int[];
    span tstzrange;
BEGIN
    DELETE FROM turnlog.trace_events e
    WHERE e.task_id = task AND e.seq BETWEEN low AND high AND e.seq <@ seqs AND e.seq NOT IN (first, last)
      AND num_nonnulls(e.event_id, e.row_status, e.seen) = 0 AND (strpos(e.meta::text, '"usage"') > 0) IS NOT TRUE;
    GET DIAGNOSTICS removed = ROW_COUNT;
    kept := ARRAY(
        SELECT e.seq FROM turnlog.trace_events e
        WHERE e.task_id = task AND e.seq BETWEEN low AND high AND e.seq <@ seqs);
    removed := removed + turnlog._scrub(task, kept, keep_checksum => true);
    span := turnlog._next_span(NULL, turnlog._updated_at(task)); -- a delta may have been the last thing said
    UPDATE turnlog.task_heads h SET active = span WHERE h.task_id = task AND NOT h.active @> span;
    RETURN removed;
END
$$;

-- It reads the events from the turn's only claim, or else from its question, through the last that can matter.
CREATE FUNCTION turnlog._reclaim_turn() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    task text := NEW.task_id;
    turn turnlog.turns := turnlog._turn_at(task, NEW.turn_no);
    low int := coalesce(CASE WHEN turn.claims = 1 THEN turn.attempt END, turn.seq);
    high int := NEW.seq;
    steps int8range;
    seqs int4multirange;
BEGIN
    IF turn.claims IS NULL THEN -- it has no renewals, and a stream is spent only by a later step of the turn
        steps := int8range(turnlog._position_of(turn.turn_no), turnlog._position_of(turn.turn_no + 1));
        SELECT max(s.seq) INTO high FROM (
            SELECT e.seq FROM turnlog.trace_events e
            WHERE e.task_id = task AND e.step >= lower(steps) AND e.step < upper(steps) ORDER BY e.step) s;
    END IF;
    PERFORM FROM turnlog.trace_events e
    WHERE e.task_id = task AND e.seq BETWEEN low AND high AND e.event_type IN ('delta', 'delivery_renewed') LIMIT 1;
    IF FOUND THEN
        seqs := turnlog._prunable(task, low, high, turn.turn_no, NULL, NULL);
    END IF;
    IF seqs IS NOT NULL THEN
        PERFORM turnlog._reclaim(task, seqs);
    END IF;
    RETURN NULL;
END
$$;

CREATE TRIGGER reclaim_turn AFTER INSERT ON turnlog.trace_events
    FOR EACH ROW WHEN (NEW.ending IS NOT NULL AND NEW.copied IS NULL) EXECUTE FUNCTION turnlog._reclaim_turn();

COMMENT ON TRIGGER reclaim_turn ON turnlog.trace_events IS
    'Removes the deltas that an ended turn''s replies replaced, and its lease renewals. Do not ENABLE ALWAYS.';

CREATE FUNCTION turnlog._prune_task(task text, traces_before timestamptz, max_rows int) RETURNS int
LANGUAGE plpgsql AS $$
BEGIN
    IF turnlog._prunable(task, 1, turnlog._last_seq(task), NULL, traces_before, 1) IS NULL
       OR (turnlog._lock_task(task, NULL)).erased THEN
        RETURN 0;
    END IF;
    RETURN turnlog._reclaim(task, turnlog._prunable(task, 1, turnlog._last_seq(task), NULL, traces_before, max_rows));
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
    'Reclaims completed deltas and spent lease renewals, and traces if given an age. '
    'Returns how many; call it again while that equals max_rows.';
