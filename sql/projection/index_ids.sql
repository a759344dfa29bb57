CREATE FUNCTION turnlog.id_row(e turnlog.trace_events, part turnlog.part, part_no int, of_call boolean) RETURNS turnlog.wire_ids
LANGUAGE sql STABLE
RETURN ROW(
    (e).task_id,
    CASE WHEN of_call THEN turnlog.id_key('call', (part).id) ELSE turnlog.id_key('item', (part).item_id) END,
    turnlog.part_ref((e).seq, part_no), (e).turn_no, NULL, NULL,
    CASE WHEN of_call THEN left(turnlog.sanitised((part).name), 256) END,
    CASE WHEN of_call AND (part_no = ANY ((e).clashes)) IS NOT TRUE THEN (e).format END
)::turnlog.wire_ids;

-- Records a call or an item id, and stamps whether the context may show that id as it is.
CREATE FUNCTION turnlog.index_id(e turnlog.trace_events, part turnlog.part, part_no int, of_call boolean) RETURNS turnlog.trace_events
LANGUAGE plpgsql AS $$
DECLARE
    entry turnlog.wire_ids := turnlog.id_row(e, part, part_no, of_call);
    earlier turnlog.wire_ids;
BEGIN
    SELECT w.* INTO earlier FROM turnlog.wire_ids w
    WHERE w.task_id = entry.task_id AND w.key = entry.key ORDER BY w.ref DESC LIMIT 1;
    IF NOT of_call THEN
        IF FOUND OR length(part.item_id) > 64 THEN
            e.clashes := e.clashes || -part_no;
            e.shape := e.shape || '!';
        END IF;
    ELSIF FOUND OR NOT turnlog.accepts_call_id(e.format, part.id, true) THEN
        e.reused := CASE WHEN FOUND THEN e.reused || part_no ELSE e.reused END;
        IF earlier.format IS DISTINCT FROM e.format OR NOT (turnlog.traits(e.format)).reuses_ids THEN
            e.clashes := e.clashes || part_no;
            entry.format := NULL;
        END IF;
        IF entry.format IS NULL OR earlier.turn_no = e.turn_no AND earlier.result_seq IS NULL THEN
            e.shape := e.shape || '?';
        END IF;
    END IF;
    INSERT INTO turnlog.wire_ids VALUES (entry.*);
    RETURN e;
END
$$;

-- The open call that a result answers. It is looked for in the event's own turn, which began at turn_seq, and then in
-- the others. The latest message wins, and its calls that share an id are answered in order. Where each call is an
-- item of its own, a turn's calls count as one message.
CREATE FUNCTION turnlog.open_call(task text, call_id text, own_turn int, turn_seq int, in_order boolean) RETURNS turnlog.wire_ids
LANGUAGE plpgsql STABLE AS $$
DECLARE
    wanted bigint := turnlog.id_key('call', call_id);
    call turnlog.wire_ids;
BEGIN
    SELECT w.* INTO call FROM turnlog.wire_ids w
    WHERE w.task_id = task AND w.key = wanted AND w.ref > turnlog.part_ref(turn_seq, 0)
      AND w.turn_no = own_turn AND w.result_seq IS NULL
    ORDER BY CASE WHEN NOT in_order THEN w.ref >> 16 END DESC, w.ref LIMIT 1;
    IF NOT FOUND THEN
        SELECT w.* INTO call FROM turnlog.wire_ids w
        WHERE w.task_id = task AND w.key IN (wanted, turnlog.aliased_key(call_id)) AND w.result_seq IS NULL
          AND (w.key = wanted OR turnlog.call_alias(w.key, w.ref) = call_id)
        ORDER BY w.ref >> 16 DESC, w.ref LIMIT 1;
    END IF;
    RETURN call;
END
$$;

-- Pairs a result with its call, whose turn the event then joins.
CREATE FUNCTION turnlog.index_result(e turnlog.trace_events, part turnlog.part, part_no int, turn_seq int) RETURNS turnlog.trace_events
LANGUAGE plpgsql AS $$
DECLARE
    call turnlog.wire_ids := turnlog.open_call(
        e.task_id, part.id, e.turn_no, turn_seq, (turnlog.traits(e.format)).results_follow = 'nothing');
BEGIN
    IF call.ref IS NULL OR starts_with(part.id, 'call_tl') THEN
        e.shape := e.shape || '?';
        IF call.ref IS NULL THEN
            RETURN e;
        END IF;
    END IF;
    IF call.turn_no <> e.turn_no AND (e.answers IS NOT NULL OR e.role <> 'tool') THEN
        PERFORM turnlog.refuse('invalid_input', 'the results in one message answer calls of different turns: append them separately');
    END IF;
    e.turn_no := call.turn_no;
    e.answers[part_no] := call.ref;
    IF part.variant IS DISTINCT FROM 'interim' THEN
        UPDATE turnlog.wire_ids w SET result_seq = e.seq, is_error = part.is_error
        WHERE w.task_id = call.task_id AND w.key = call.key AND w.ref = call.ref;
    END IF;
    RETURN e;
END
$$;

-- Part by part, so that each finds what the parts before it recorded.
CREATE FUNCTION turnlog.index_ids(e turnlog.trace_events, parts turnlog.part[], turn_seq int) RETURNS turnlog.trace_events
LANGUAGE plpgsql AS $$
DECLARE
    part turnlog.part;
    part_no int := 0;
BEGIN
    FOREACH part IN ARRAY parts LOOP
        part_no := part_no + 1;
        IF part.kind = 'result' THEN
            e := turnlog.index_result(e, part, part_no, turn_seq);
        ELSIF part.kind = 'call' THEN
            e := turnlog.index_id(e, part, part_no, true);
        END IF;
        IF part.item_id IS NOT NULL THEN
            e := turnlog.index_id(e, part, part_no, false);
        END IF;
    END LOOP;
    RETURN e;
END
$$;

-- A hidden message's ids are free again, and the calls that it answered are open again.
CREATE FUNCTION turnlog.unindex_ids(e turnlog.trace_events) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF e.event_type = 'rewound' THEN
        DELETE FROM turnlog.wire_ids w WHERE w.task_id = e.task_id AND w.turn_no >= e.turn_no;
    ELSE
        DELETE FROM turnlog.wire_ids w WHERE w.task_id = e.task_id AND w.ref >> 16 = e.target_seq;
        UPDATE turnlog.wire_ids w SET result_seq = NULL, is_error = NULL WHERE w.task_id = e.task_id AND w.result_seq = e.target_seq;
    END IF;
END
$$;
