-- The question that replaced a turn's, if the turn is hidden because of it: the opener that follows its rewind.
CREATE FUNCTION turnlog._replacement_of(turn turnlog.turns) RETURNS turnlog.trace_events
LANGUAGE plpgsql STABLE AS $$
DECLARE
    flip turnlog.trace_events := turnlog._last_flip(turn.task_id, turn.turn_no);
    next turnlog.trace_events;
BEGIN
    IF flip.event_type = 'rewound' AND flip.turn_no = turn.turn_no THEN
        SELECT e.* INTO next FROM turnlog.trace_events e
        WHERE e.task_id = flip.task_id AND e.seq > flip.seq AND e.role IS DISTINCT FROM 'system' ORDER BY e.seq LIMIT 1;
    END IF;
    RETURN CASE WHEN next.role = 'user' THEN next END;
END
$$;

-- The question that an earlier call stored, if this one repeats it. With no key, the old turn's id is the key.
CREATE FUNCTION turnlog._regenerated_already(old turnlog.turns, question turnlog.trace_events, hidden int8multirange)
RETURNS turnlog.trace_events
LANGUAGE plpgsql STABLE AS $$
DECLARE
    first turnlog.trace_events := turnlog._keyed_event(old.task_id, question.event_id, question.turn_id);
    is_keyed boolean := coalesce(question.event_id, question.turn_id) IS NOT NULL;
BEGIN
    IF NOT is_keyed AND turnlog._is_rewound(old.turn_no, hidden) THEN
        first := turnlog._replacement_of(old);
    END IF;
    IF first.seq IS NULL THEN
        RETURN NULL;
    ELSIF first.role = 'user' AND first.turn_no > old.turn_no AND turnlog._may_have_named(first, question.turn_id)
          AND (turnlog._turn_at(old.task_id, first.turn_no)).follows = old.follows
          AND (question.scrubbed
               OR turnlog._has_content(first, 'message', question.format, question.data, question.meta)) THEN
        RETURN first;
    ELSIF is_keyed THEN
        PERFORM turnlog._refuse_key(first);
    END IF;
    RETURN NULL;
END
$$;

-- What a turn had for the model alone before its question goes before the same question again.
CREATE FUNCTION turnlog._repeat_lead_ins(old turnlog.turns, new_turn text) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    e turnlog.trace_events;
BEGIN
    FOR e IN
        SELECT l.* FROM turnlog.trace_events l
        WHERE l.task_id = old.task_id AND l.role = 'system'
          AND l.step >= turnlog._position_of(old.turn_no) AND l.step < turnlog._position_of(old.turn_no, old.seq)
        ORDER BY l.step, l.seq
    LOOP
        CONTINUE WHEN turnlog._is_hidden(e.task_id, e.step, e.seq, turnlog._last_seq(e.task_id));
        INSERT INTO turnlog.trace_events (task_id, event_type, data, turn_id, meta, format, tenant, placement)
        VALUES (e.task_id, 'message', e.data, new_turn, e.meta, e.format, e.tenant, 'lead-in');
    END LOOP;
END
$$;

CREATE FUNCTION turnlog.regenerate(
    task_id text, turn_id text, message json DEFAULT NULL, new_turn_id text DEFAULT NULL, format text DEFAULT NULL,
    event_id text DEFAULT NULL, meta json DEFAULT NULL, tenant text DEFAULT NULL
) RETURNS turnlog.receipt
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    head turnlog.task_heads := turnlog._lock_existing(task_id, tenant);
    old turnlog.turns := turnlog._required_turn(task_id, turn_id);
    question turnlog.trace_events := turnlog._event_at(task_id, old.seq);
    first turnlog.trace_events;
    receipt turnlog.receipt;
BEGIN
    question.format := turnlog._known_format(coalesce(format, question.format));
    question.meta := coalesce(meta, CASE WHEN message IS NULL THEN question.meta END);
    question.scrubbed := question.scrubbed AND message IS NULL;
    question.data := coalesce(message, question.data);
    question.turn_id := new_turn_id;
    question.event_id := event_id;
    IF old.turn_no = 0 THEN
        PERFORM turnlog._refuse('invalid_input', 'turn 0 has no question, and so no versions');
    ELSIF message IS NOT NULL AND turnlog._role_of(question.format, message, meta) <> 'user' THEN
        PERFORM turnlog._refuse('invalid_input', 'a new version of a turn begins with a user message');
    END IF;
    first := turnlog._regenerated_already(old, question, head.hidden);
    IF first.seq IS NOT NULL THEN
        RETURN turnlog._receipt_of(first);
    ELSIF message IS NULL AND turnlog._lacks_question(old) THEN
        PERFORM turnlog._refuse('wrong_state',
            format('the question of turn %s of task %s was removed: give a message', turn_id, task_id));
    END IF;
    PERFORM turnlog.switch(task_id, turn_id, NULL, head.tenant);
    PERFORM turnlog.rewind(task_id, turn_id, head.tenant);
    IF message IS NULL THEN
        PERFORM turnlog._repeat_lead_ins(old, new_turn_id);
    END IF;
    receipt := turnlog._append_opener(task_id, question.data, question.format, question.meta, new_turn_id, event_id,
        NULL, old.delivery_status IS NOT NULL, head.tenant, NULL,
        CASE WHEN message IS NULL THEN question.placement END);
    PERFORM turnlog._tell_hidden_effects(turnlog._turn_at(task_id, NULL), head.tenant);
    PERFORM turnlog._fire_timer(task_id, receipt.seq); -- which that has made needless
    RETURN receipt;
END
$$;

COMMENT ON FUNCTION turnlog.regenerate IS
    'Opens a new version of a turn, with the same question or this one, queued if the old one was. '
    'A retry returns the first receipt.';
