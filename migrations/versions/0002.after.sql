-- The data move of revision 0002. Task by task, each event gets the stamps that admission gives today, and rebuild
-- makes the projections. What revision 0001 decided stands: the turn, the row, and the call that a result answers.

-- As place_reply. The message's target_seq was set if it takes its stream's place in the context.
CREATE FUNCTION turnlog.upgrade_reply(
    e turnlog.trace_events, last turnlog.neighbour, head turnlog.task_heads, withheld boolean
) RETURNS turnlog.trace_events
LANGUAGE plpgsql STABLE AS $$
DECLARE
    stream_seq int := nullif(turnlog.slot_of(e.row_position), e.seq);
BEGIN
    IF last.role IS NULL OR last.seq < e.seq - 1 OR turnlog.turn_of(last.step) <> e.turn_no OR e.signed THEN
        last := turnlog.last_message(e.task_id, e.turn_no);
    END IF;
    e.step := CASE WHEN e.target_seq IS NOT NULL THEN e.row_position
                   WHEN last.role = 'assistant' OR last.continues THEN last.step ELSE e.step END;
    -- Thinking is sent where revision 0001 sent it, because every later reply was signed over that. It took a reply
    -- to have seen the whole log, with no window.
    IF e.signed THEN
        e.seen := turnlog.with_keys(turnlog.what_was_seen(e, head, CASE WHEN withheld THEN -1 ELSE e.seq - 1 END),
                                    json_build_object('format', e.format, 'first_step', 0)::text);
    END IF;
    IF stream_seq IS NOT NULL AND e.message_type IS NULL AND head.message_types <> '{}' THEN
        SELECT d.message_type INTO e.message_type FROM turnlog.trace_events d
        WHERE d.task_id = e.task_id AND d.target_seq BETWEEN stream_seq AND stream_seq AND d.event_type = 'delta'
          AND d.message_type IS NOT NULL
        ORDER BY d.target_seq DESC, d.seq DESC LIMIT 1;
    END IF;
    RETURN e;
END
$$;

-- As place_input and pair_results. Later events have no step yet, so a lookup by step sees the log as it then was.
CREATE FUNCTION turnlog.upgrade_input(e turnlog.trace_events, said turnlog.reading, has_pauses boolean)
RETURNS turnlog.trace_events
LANGUAGE plpgsql STABLE AS $$
DECLARE
    speaks boolean := said.text IS NOT NULL OR e.scrubbed IS TRUE AND e.row_position IS NOT NULL;
    part turnlog.part;
    ref bigint;
    asker turnlog.trace_events;
    host bigint;
    is_guest boolean;
BEGIN
    IF e.answers IS NULL THEN
        e.step := coalesce(
            (SELECT l.step FROM turnlog.last_message(e.task_id, e.turn_no) l
             WHERE e.role = 'tool' AND NOT speaks AND l.role IN ('assistant', 'tool')), e.step);
        RETURN e;
    END IF;
    FOREACH ref IN ARRAY e.answers LOOP
        CONTINUE WHEN ref IS NULL OR turnlog.ref_seq(ref) = asker.seq;
        asker := turnlog.event_at(e.task_id, turnlog.ref_seq(ref));
        is_guest := is_guest OR host <> asker.step;
        host := coalesce(asker.step, host);
        IF has_pauses THEN
            e.continues := coalesce(e.continues, nullif((turnlog.reading_of(asker)).pauses, false));
        END IF;
    END LOOP;
    FOREACH part IN ARRAY coalesce(said.parts, '{}') LOOP
        e.continues := CASE WHEN part.kind = 'result' AND part.pending THEN true ELSE e.continues END;
    END LOOP;
    IF speaks AND is_guest IS NOT TRUE THEN
        is_guest := EXISTS (
            SELECT FROM turnlog.trace_events l
            WHERE l.task_id = e.task_id AND l.step > host AND l.step < turnlog.position_of(e.turn_no + 1));
    END IF;
    e.step := CASE WHEN is_guest OR host IS NULL THEN e.step ELSE host END;
    RETURN e;
END
$$;

-- Which of a message's item ids are among these. Of an id that it holds more often, the later ones.
CREATE FUNCTION turnlog.upgrade_item_ids(parts turnlog.part[], reused_ids text[]) RETURNS int[]
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN (
        SELECT array_agg(nth ORDER BY nth) FROM (
            SELECT p.item_id, row_number() OVER (ORDER BY p.ordinality) AS nth,
                   row_number() OVER (PARTITION BY p.item_id ORDER BY p.ordinality DESC) AS from_end
            FROM unnest(parts) WITH ORDINALITY p WHERE p.item_id IS NOT NULL) AS items
        WHERE from_end <= cardinality(array_positions(reused_ids, item_id)));
END
$$;

-- As admit_hiding. A message that made no row may make one today, and that is hidden too.
CREATE FUNCTION turnlog.upgrade_hiding(e turnlog.trace_events) RETURNS turnlog.trace_events
LANGUAGE plpgsql STABLE AS $$
DECLARE
    target turnlog.trace_events := turnlog.event_at(e.task_id, e.target_seq);
BEGIN
    IF e.row_position IS NULL AND (turnlog.reading_of(target)).text IS NOT NULL THEN
        e.row_position := turnlog.own_position(target.role, target.turn_no, target.seq, target.row_position);
    END IF;
    e.step := CASE WHEN target.role IS NOT NULL OR e.row_position IS NOT NULL THEN target.step END;
    e.row_status := CASE WHEN e.row_status = 'discarded' THEN 'discarded'
                         WHEN e.row_position IS NOT NULL THEN 'retracted' END;
    RETURN e;
END
$$;

-- The nearest time that check_time admits, and that a client can read in any time zone.
CREATE FUNCTION turnlog.upgrade_time(at timestamptz) RETURNS timestamptz
LANGUAGE sql IMMUTABLE
RETURN CASE WHEN at < '0001-01-02 00:00Z' THEN '0001-01-02 00:00Z'
            WHEN at > '9999-12-31 00:00Z' THEN '9999-12-31 00:00Z' ELSE at END;

-- Writes each event whose stamps change, once. That also takes the dropped columns, with their hashes, out of its row.
CREATE FUNCTION turnlog.upgrade_stamps(task text) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    e turnlog.trace_events;
    old turnlog.old_stamps;
    said turnlog.reading;
    head turnlog.task_heads := turnlog.new_head(task, '', false);
    last turnlog.neighbour;
    has_pauses boolean;
BEGIN
    FOR e IN
        SELECT l.* FROM turnlog.trace_events l
        WHERE l.task_id = task AND (
            l.event_type IN ('message', 'retracted', 'redacted', 'rewound', 'compacted') OR l.ending = 'failed'
            OR l.event_type = 'delta' AND l.row_status IS NOT NULL OR l.digest IS NOT NULL
            OR turnlog.upgrade_time(l.created_at) <> l.created_at OR turnlog.upgrade_time(l.due_at) <> l.due_at)
        ORDER BY l.seq
    LOOP
        IF e.role IS NOT NULL THEN
            said := turnlog.reading_of(e);
            e.wire := said.wire;
            e.plain := said.plain;
            e.signed := said.signed;
            e.bytes := CASE WHEN e.scrubbed IS NULL
                            THEN turnlog.message_bytes(e.data, said.wire, said.inline_bytes) END;
            e.media := said.media;
            e.gist := said.gist;
            e.step := turnlog.position_of(e.turn_no, e.seq);
            IF e.answers IS NOT NULL OR e.reused IS NOT NULL OR said.has_item_ids OR said.signed THEN
                SELECT o.* INTO old FROM turnlog.old_stamps o WHERE o.task_id = task AND o.seq = e.seq;
                e.answers := old.answers;
                e.reused := old.reused;
                e.reused_items := CASE WHEN old.reused_ids IS NOT NULL
                                       THEN turnlog.upgrade_item_ids(said.parts, old.reused_ids) END;
            END IF;
            IF e.role = 'assistant' THEN
                e := turnlog.upgrade_reply(e, last, head, old.withheld);
                has_pauses := has_pauses OR said.pauses;
            ELSIF e.role <> 'user' THEN
                e := turnlog.upgrade_input(e, said, has_pauses);
            END IF;
            -- Only a stream's row is stamped, and the row of a message that can no longer tell that it made one.
            IF e.role = 'user' OR turnlog.slot_of(e.row_position) = e.seq THEN
                e.row_position := CASE WHEN e.scrubbed AND e.role <> 'user' THEN e.row_position END;
                e.row_status := NULL;
            END IF;
            e.target_seq := NULL;
        ELSIF e.event_type IN ('retracted', 'redacted') THEN
            e := turnlog.upgrade_hiding(e);
        ELSIF e.event_type = 'rewound' THEN
            e.covers := turnlog.whole_turns(e.turn_no, e.last_turn) - head.hidden;
            e.last_turn := NULL;
            head.hidden := head.hidden + e.covers;
        ELSIF e.event_type = 'compacted' THEN
            SELECT o.* INTO old FROM turnlog.old_stamps o WHERE o.task_id = task AND o.seq = e.seq;
            SELECT turnlog.whole_turns(1, e.last_turn) - coalesce(range_agg(turnlog.whole_turns(n, n)), '{}')
            INTO e.covers FROM unnest(old.exposed) AS n;
        ELSIF e.ending = 'failed' OR e.event_type = 'delta' AND e.target_seq = e.seq AND e.row_position IS NOT NULL THEN
            e.step := turnlog.position_of(e.turn_no, e.seq);
        END IF;
        -- Only what prune removes keeps a digest. upgrade_redactions takes it from those that were redacted.
        IF (e.scrubbed AND (e.event_type = 'delta' OR e.event_type LIKE 'trace.%')) IS NOT TRUE THEN
            e.digest := NULL;
        END IF;
        e.created_at := turnlog.upgrade_time(e.created_at);
        e.due_at := turnlog.upgrade_time(e.due_at);
        UPDATE turnlog.trace_events l
        SET (created_at, message_type, answers, reused, row_position, row_status, due_at, target_seq, last_turn, digest,
             step, continues, reused_items, covers, seen, wire, plain, signed, bytes, media, gist) =
            (e.created_at, e.message_type, e.answers, e.reused, e.row_position, e.row_status, e.due_at, e.target_seq,
             e.last_turn, e.digest, e.step, e.continues, e.reused_items, e.covers, e.seen, e.wire, e.plain, e.signed,
             e.bytes, e.media, e.gist)
        WHERE l.task_id = task AND l.seq = e.seq;
        IF e.message_type IS NOT NULL THEN
            head.message_types := turnlog.with_new(head.message_types, e.message_type);
        END IF;
        last := ROW(e.seq, e.step, e.role, e.continues);
    END LOOP;
END
$$;

-- The next three read the new projections, and return whether they changed the log.

-- A stream whose worker was lost is interrupted by the next question, if its turn has no lease, or by a rewind.
CREATE FUNCTION turnlog.upgrade_streams(task text) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    stream record;
    turn turnlog.turns;
    last_delta int;
    ender int;
    changed boolean := false;
BEGIN
    FOR stream IN SELECT t.position, t.seq FROM turnlog.transcript t WHERE t.task_id = task AND t.status = 'streaming'
    LOOP
        turn := turnlog.turn_at(task, turnlog.turn_of(stream.position));
        SELECT d.seq INTO last_delta FROM turnlog.trace_events d
        WHERE d.task_id = task AND d.target_seq BETWEEN stream.seq AND stream.seq
        ORDER BY d.target_seq DESC, d.seq DESC LIMIT 1;
        SELECT l.seq INTO ender FROM turnlog.trace_events l
        WHERE l.task_id = task AND l.seq > last_delta AND l.row_position IS NULL
          AND (l.role = 'user' AND turn.delivery_status IS NULL
               OR l.event_type = 'rewound' AND stream.position <@ l.covers)
        ORDER BY l.seq LIMIT 1;
        -- One that has gone on after the next question still has its worker.
        CONTINUE WHEN ender IS NULL OR (turnlog.event_at(task, ender)).turn_no > turn.turn_no + 1;
        UPDATE turnlog.trace_events l SET row_position = stream.position, row_status = 'interrupted'
        WHERE l.task_id = task AND l.seq = ender;
        changed := true;
    END LOOP;
    RETURN changed;
END
$$;

-- Each redaction takes what it would take today: what was stored before it, or made from the log before it.
CREATE FUNCTION turnlog.upgrade_redactions(task text) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    redaction turnlog.trace_events;
    target turnlog.trace_events;
    copy turnlog.trace_events;
    copies int[];
    digests int[];
    at_seq int;
    ends_summary boolean;
BEGIN
    FOR redaction IN
        SELECT l.* FROM turnlog.trace_events l WHERE l.task_id = task AND l.event_type = 'redacted' ORDER BY l.seq
    LOOP
        target := turnlog.event_at(task, coalesce((redaction.data ->> 'seq')::int, redaction.target_seq));
        CONTINUE WHEN target.scrubbed IS NULL; -- a fork has the redaction of a trace, and not the trace
        SELECT * INTO copies, digests FROM turnlog.copies_of(target);
        digests := ARRAY(SELECT seq FROM unnest(digests) AS seq WHERE seq < redaction.seq);
        PERFORM turnlog.cut_digests(task, digests);
        ends_summary := digests <> '{}';
        FOREACH at_seq IN ARRAY copies LOOP
            copy := turnlog.event_at(task, at_seq);
            CONTINUE WHEN redaction.seq < least(at_seq, CASE WHEN copy.event_type = 'compacted'
                THEN turnlog.whole_number(turnlog.readable(copy.data), 'through_seq') END);
            ends_summary := ends_summary OR copy.event_type = 'compacted';
            PERFORM turnlog.scrub(task, ARRAY[at_seq], keep_digest => false);
        END LOOP;
        IF ends_summary THEN
            UPDATE turnlog.trace_events l SET covers = turnlog.every_position()
            WHERE l.task_id = task AND l.seq = redaction.seq;
        END IF;
    END LOOP;
    RETURN redaction.seq IS NOT NULL;
END
$$;

-- A fork loses the payload of what was hidden already when it was made.
CREATE FUNCTION turnlog.upgrade_fork(task text) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    copied_through int := (SELECT max(l.seq) FROM turnlog.trace_events l WHERE l.task_id = task AND l.copied);
    unseen int4multirange := turnlog.unseen_events(task);
    hidden int[] := ARRAY(
        SELECT l.seq FROM turnlog.trace_events l
        LEFT JOIN turnlog.transcript t ON t.task_id = l.task_id AND t.position = l.row_position
        WHERE l.task_id = task AND l.copied AND l.seq <@ unseen
          AND (l.event_type = 'delta' AND turnlog.is_visible(t.status)) IS NOT TRUE
          AND coalesce(t.message_seq, l.target_seq, l.seq) NOT IN (
            SELECT r.seq FROM turnlog.repairs r
            WHERE r.task_id = task AND turnlog.hides(r.reason) AND r.since > copied_through));
BEGIN
    RETURN turnlog.scrub(task, hidden, keep_digest => false) > 0;
END
$$;

CREATE FUNCTION turnlog.upgrade_task(task text) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    before turnlog.task_heads;
    has record;
    changed boolean := false;
BEGIN
    SELECT h.* INTO before FROM turnlog.task_heads h WHERE h.task_id = task;
    IF before.erased THEN
        PERFORM turnlog.erase(task); -- in case its last batches are still to run
        PERFORM turnlog.rebuild(task);
        RETURN;
    END IF;
    PERFORM turnlog.upgrade_stamps(task);
    PERFORM turnlog.rebuild(task);

    SELECT bool_or(l.event_type = 'delta') AS streams, bool_or(l.event_type = 'redacted') AS redactions,
           bool_or(l.copied) AS copies
    INTO has FROM turnlog.trace_events l WHERE l.task_id = task;
    changed := CASE WHEN has.streams THEN turnlog.upgrade_streams(task) ELSE false END;
    changed := CASE WHEN has.redactions THEN turnlog.upgrade_redactions(task) ELSE false END OR changed;
    changed := CASE WHEN has.copies THEN turnlog.upgrade_fork(task) ELSE false END OR changed;
    IF changed THEN
        PERFORM turnlog.rebuild(task);
    END IF;

    -- If the model now gets another summary, or none, no thinking so far was signed over what it will be sent.
    IF before.summaries_seq IS NOT NULL
       AND (SELECT (h.summaries[1]).seq FROM turnlog.task_heads h WHERE h.task_id = task)
           IS DISTINCT FROM (SELECT o.seq FROM turnlog.old_stamps o WHERE o.task_id = task AND o.was_in_force) THEN
        UPDATE turnlog.trace_events l SET seen = '{"seq":-1,"gate":0}' WHERE l.task_id = task AND l.signed;
    END IF;
END
$$;

-- The statistics know nothing of the new columns, so the plans are pinned as in sql/access/planner.sql.
DO $$
DECLARE
    task text;
BEGIN
    EXECUTE format('ALTER FUNCTION turnlog.upgrade_task SET plan_cache_mode = %s SET enable_seqscan = off '
                   'SET enable_bitmapscan = off SET jit = off SET random_page_cost = 100',
        CASE WHEN current_setting('turnlog_upgrade.distributed')::boolean THEN 'auto' ELSE 'force_generic_plan' END);
    FOR task IN SELECT * FROM turnlog.task_ids() LOOP
        PERFORM turnlog.upgrade_task(task);
    END LOOP;
END
$$;

DROP FUNCTION turnlog.upgrade_task, turnlog.upgrade_fork, turnlog.upgrade_redactions, turnlog.upgrade_streams,
    turnlog.upgrade_stamps, turnlog.upgrade_time, turnlog.upgrade_hiding, turnlog.upgrade_item_ids,
    turnlog.upgrade_input, turnlog.upgrade_reply;
DROP TABLE turnlog.old_stamps;
