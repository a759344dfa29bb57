-- A fork has no claims, so it keeps of a claim's move only what it did to the turn, its calls or its stream.
-- It has one branch of turns, so the same goes for a rewind or a switch. NULL if the fork does not need it.
CREATE FUNCTION turnlog._forked_event(e turnlog.trace_events, new_task text) RETURNS turnlog.trace_events
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    IF turnlog._changes_branch(e.event_type) THEN
        e.turn_no := turnlog._turn_of(e.row_position);
        e.covers := NULL;
    END IF;
    IF e.event_type = 'delivery_dispatched' AND e.answers IS NOT NULL THEN
        e.event_type := 'call_dispatched';
    ELSIF e.event_type LIKE 'delivery\_%' OR turnlog._changes_branch(e.event_type) THEN
        IF e.ending IS NULL AND e.row_position IS NULL THEN
            RETURN NULL;
        END IF;
        e.event_type := CASE WHEN e.ending IS NULL THEN 'stream_settled' ELSE 'turn_' || e.ending END;
        e.data := CASE WHEN e.ending IS NULL THEN '{}' ELSE e.data END;
    END IF;
    e.task_id := new_task;
    RETURN e;
END
$$;

-- The events whose payload no view shows: hidden messages with their annotations, hidden failures, and deltas that are
-- hidden or replaced.
CREATE FUNCTION turnlog._unseen_events(task text) RETURNS int4multirange
LANGUAGE plpgsql STABLE AS $$
DECLARE
    hidden int[] := ARRAY(SELECT r.seq FROM turnlog.repairs r WHERE r.task_id = task AND turnlog._hides(r.reason));
BEGIN
    hidden := hidden || ARRAY(
        SELECT e.seq FROM turnlog.trace_events e
        WHERE e.task_id = task AND e.event_type IN ('delta', 'annotated')
          AND NOT (SELECT turnlog._is_visible(t.status) FROM turnlog.transcript t
                   WHERE t.task_id = task AND t.position = e.row_position));
    RETURN (SELECT range_agg(seqs) FROM (
        SELECT int4range(seq, seq + 1) FROM unnest(hidden) AS seq
        UNION ALL SELECT unnest(turnlog._prunable(task, 1, turnlog._last_seq(task), NULL, NULL, NULL))
    ) AS unseen (seqs));
END
$$;

-- Whether a message has nothing but results for calls that are hidden, and so is in no view.
CREATE FUNCTION turnlog._answers_only_hidden(e turnlog.trace_events, unseen int4multirange) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN e.role = 'tool' AND (SELECT bool_and(turnlog._ref_seq(ref) <@ unseen) FROM unnest(e.answers) AS ref)
       AND (turnlog._line_of(e)).position IS NULL;
END
$$;

-- The copies have no retry keys or fences. They keep their seq and their other stamps, so the fork's
-- context is the original's, byte for byte. What is unseen there keeps only its place, with no payload.
CREATE FUNCTION turnlog._copy_events(source turnlog.task_heads, new_task text, through int) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    task text := source.task_id;
    summaries int[] := ARRAY(SELECT s.seq FROM unnest(source.summaries) s WHERE s.last_turn <= _copy_events.through);
    unseen int4multirange := turnlog._unseen_events(task);
    e turnlog.trace_events;
    is_copied boolean;
BEGIN
    FOR e IN
        SELECT l.* FROM turnlog.trace_events l
        WHERE l.task_id = task AND l.event_type NOT LIKE 'trace.%'
          AND l.event_type NOT IN ('snapshot', 'record', 'deleted', 'spawned', 'wake_scheduled', 'timer_fired')
        ORDER BY l.seq
    LOOP
        CONTINUE WHEN e.answers IS NOT NULL AND unseen IS NOT NULL AND turnlog._answers_only_hidden(e, unseen);
        e.data := CASE WHEN unseen IS NULL THEN e.data ELSE turnlog._sound_data(e) END;
        e := turnlog._forked_event(CASE WHEN e.seq <@ unseen THEN turnlog._scrubbed(e, false) ELSE e END, new_task);
        is_copied := CASE e.event_type
            WHEN 'task_described' THEN true
            WHEN 'configured' THEN true
            WHEN 'compacted' THEN e.seq = ANY (summaries)
            ELSE e.turn_no <= through AND NOT turnlog._is_rewound(e.turn_no, source.hidden) END;
        IF NOT is_copied AND e.event_type = 'redacted' AND e.covers IS NOT NULL THEN
            -- Its turn is not copied, but the thinking over a summary that it removed is stale in the fork too.
            SELECT 0, '~0', NULL, NULL, NULL, NULL
            INTO e.turn_no, e.turn_id, e.step, e.row_position, e.row_status, e.ending;
            is_copied := true;
        END IF;
        CONTINUE WHEN is_copied IS NOT TRUE;
        INSERT INTO turnlog.trace_events (
            task_id, seq, turn_id, event_type, format, data, meta, created_at, tenant, turn_no, nonce, role,
            message_type, answers, reused, row_position, row_status, ending, target_seq, text_range, last_turn,
            copied, scrubbed, step, continues, reused_items, covers, seen, wire, plain, signed, bytes, media,
            gist, bulk, no_answer, placement)
        VALUES (
            e.task_id, e.seq, e.turn_id, e.event_type, e.format, e.data, e.meta, e.created_at, e.tenant, e.turn_no,
            e.nonce, e.role, e.message_type, e.answers, e.reused, e.row_position, e.row_status, e.ending, e.target_seq,
            e.text_range, e.last_turn, true, e.scrubbed, e.step, e.continues, e.reused_items, e.covers, e.seen,
            e.wire, e.plain, e.signed, e.bytes, e.media, e.gist, e.bulk, e.no_answer, e.placement);
    END LOOP;
END
$$;

-- The result of a call that was handed off goes to the task that made it, so a fork must not wait for one.
CREATE FUNCTION turnlog._close_handed_calls(task text) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    head turnlog.task_heads := turnlog._lock_task(task, NULL);
    answered bigint[] := ARRAY( -- a call is open again if its result is hidden, but no other is on its way
        SELECT ref FROM turnlog.trace_events e, unnest(e.answers) AS ref
        WHERE e.task_id = task AND e.role = 'tool' AND ref IS NOT NULL);
BEGIN
    PERFORM turnlog._answer_if_open(head, turnlog._call_handle(c.key, c.seq, c.part_no),
        'This tool call was running when the conversation was copied. Its result will not come here, '
        'and it may have run.', true)
    FROM turnlog._unanswered_calls(task, range_merge(turnlog._every_position())) c
    WHERE c.handed_seq IS NOT NULL AND turnlog._call_ref(c.seq, c.nth) <> ALL (answered);
END
$$;

CREATE FUNCTION turnlog.fork(task_id text, new_task_id text, through_turn text DEFAULT NULL, tenant text DEFAULT NULL)
RETURNS turnlog.receipt
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    turn turnlog.turns;
    source turnlog.task_heads;
    origin turnlog.trace_events;
BEGIN
    tenant := turnlog.current_tenant(tenant);
    PERFORM turnlog._check_id('task_id', task_id), turnlog._check_id('new_task_id', new_task_id);
    PERFORM turnlog._lock_task(least(task_id, new_task_id), tenant),
            turnlog._lock_task(greatest(task_id, new_task_id), tenant);
    source := turnlog._read_head(task_id, tenant);
    origin := turnlog._keyed_event(new_task_id, 'turnlog.fork', NULL);
    IF source.active IS NULL THEN -- it holds nothing, or was deleted and has not started again
        PERFORM turnlog._refuse('not_found', format('there is no task %s', task_id));
    ELSIF turnlog._last_seq(new_task_id) = 0 THEN
        turn := CASE WHEN through_turn IS NOT NULL THEN turnlog._required_turn(task_id, through_turn) END;
        IF turnlog._is_rewound(turn.turn_no, source.hidden) THEN
            PERFORM turnlog._refuse('wrong_state', format('turn %s of task %s was rewound', through_turn, task_id));
        END IF;
        PERFORM turnlog._copy_events(source, new_task_id, (turnlog._turn_at(task_id, turn.turn_no)).turn_no);
        IF turnlog._last_seq(new_task_id) > 0 THEN
            PERFORM turnlog.rebuild(new_task_id);
            PERFORM turnlog._close_handed_calls(new_task_id);
        END IF;
        origin.meta := turnlog._lineage_after(task_id);
    ELSIF origin.seq IS NULL THEN
        PERFORM turnlog._refuse('key_conflict', format('task %s exists, or did', new_task_id));
    END IF;
    RETURN turnlog.append_event(
        new_task_id, 'trace.forked', json_build_object('from', task_id, 'through_turn', through_turn),
        event_id => 'turnlog.fork', meta => origin.meta, tenant => tenant);
END
$$;

COMMENT ON FUNCTION turnlog.fork IS
    'Copies a conversation, or its turns through one, to a new task: no claims, traces or snapshots.';
