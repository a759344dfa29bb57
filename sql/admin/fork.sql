-- An event as the fork holds it: without retry keys, claims or fences. NULL if the fork does not need it.
CREATE FUNCTION turnlog.forked_event(e turnlog.trace_events, new_task text) RETURNS turnlog.trace_events
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    IF e.event_type LIKE 'delivery\_%' THEN
        IF e.ending IS NULL AND e.row_position IS NULL THEN
            RETURN NULL;
        END IF;
        e.event_type := CASE WHEN e.ending IS NULL THEN 'stream_settled' ELSE 'turn_' || e.ending END;
        e.data := CASE WHEN e.ending IS NULL THEN '{}' ELSE e.data END;
    END IF;
    SELECT new_task, true, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL
    INTO e.task_id, e.copied,
         e.event_id, e.attempt, e.expected_seq, e.delivery, e.due_at, e.batch, e.digest, e.opener_seq;
    RETURN e;
END
$$;

-- The copies keep their seq and their stamps, so the fork's context is the original's, byte for byte.
CREATE FUNCTION turnlog.copy_events(source turnlog.task_heads, new_task text, through int) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    rewinds int[] := turnlog.first_rewinds(source.task_id);
    summaries int[] := ARRAY(SELECT s.seq FROM unnest(source.summaries) s WHERE s.through <= copy_events.through);
    e turnlog.trace_events;
BEGIN
    FOR e IN
        SELECT l.* FROM turnlog.trace_events l
        WHERE l.task_id = source.task_id AND l.event_type NOT LIKE 'trace.%' AND l.event_type <> 'snapshot'
        ORDER BY l.seq
    LOOP
        CONTINUE WHEN NOT CASE e.event_type
            WHEN 'task_described' THEN true
            WHEN 'compacted' THEN e.seq = ANY (summaries)
            ELSE e.turn_no <= through AND rewinds[e.turn_no] IS NULL END;
        e := turnlog.forked_event(e, new_task);
        CONTINUE WHEN e.seq IS NULL;
        INSERT INTO turnlog.trace_events VALUES (e.*);
    END LOOP;
END
$$;

CREATE FUNCTION turnlog.fork(task_id text, new_task_id text, through_turn text DEFAULT NULL, tenant text DEFAULT NULL)
RETURNS turnlog.receipt
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    turn turnlog.transcript;
BEGIN
    tenant := turnlog.current_tenant(tenant);
    PERFORM turnlog.check_id('task_id', task_id), turnlog.check_id('new_task_id', new_task_id);
    PERFORM turnlog.lock_task(least(task_id, new_task_id), tenant),
            turnlog.lock_task(greatest(task_id, new_task_id), tenant);
    IF turnlog.last_seq(task_id) = 0 THEN
        PERFORM turnlog.refuse('not_found', format('there is no task %s', task_id));
    ELSIF turnlog.last_seq(new_task_id) = 0 THEN
        turn := CASE WHEN through_turn IS NOT NULL THEN turnlog.required_turn(task_id, through_turn) END;
        IF turn.status = 'rewound' THEN
            PERFORM turnlog.refuse('wrong_state', format('turn %s of task %s was rewound', through_turn, task_id));
        END IF;
        PERFORM turnlog.copy_events(
            turnlog.read_head(task_id, tenant), new_task_id, coalesce(turn.turn_no, turnlog.last_turn_no(task_id)));
        IF turnlog.last_seq(new_task_id) > 0 THEN
            PERFORM turnlog.rebuild(new_task_id);
        END IF;
    ELSIF (turnlog.keyed_event(new_task_id, 'turnlog.fork', NULL)).seq IS NULL THEN
        PERFORM turnlog.refuse('key_conflict', format('task %s already exists', new_task_id));
    END IF;
    RETURN turnlog.append_event(
        new_task_id, 'trace.forked', json_build_object('from', task_id, 'through_turn', through_turn),
        event_id => 'turnlog.fork', tenant => tenant);
END
$$;

COMMENT ON FUNCTION turnlog.fork IS
    'Copies a conversation, or its turns through one, to a new task: no claims, traces or snapshots.';
