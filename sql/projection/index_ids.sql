-- The wire_ids row for a part's call id (of_call), or else for its item id.
CREATE FUNCTION turnlog.id_row(e turnlog.trace_events, part turnlog.part, part_no int, of_call boolean)
RETURNS turnlog.wire_ids
LANGUAGE sql STABLE
RETURN ROW(
    (e).task_id,
    CASE WHEN of_call THEN turnlog.id_key('call', (part).id) ELSE turnlog.id_key('item', (part).item_id) END,
    turnlog.part_ref((e).seq, part_no), (e).turn_no, NULL, NULL, (of_call AND part_no = ANY ((e).reused)) IS TRUE,
    CASE WHEN of_call THEN left(turnlog.sanitised((part).name), 256) END,
    CASE WHEN of_call AND (part_no = ANY ((e).clashes)) IS NOT TRUE THEN (e).format END
)::turnlog.wire_ids;

-- Records a call or an item id, and stamps whether the context may show that id as it is.
CREATE FUNCTION turnlog.index_id(e turnlog.trace_events, part turnlog.part, part_no int, of_call boolean)
RETURNS turnlog.trace_events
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
        END IF;
        entry := turnlog.id_row(e, part, part_no, of_call);
        IF entry.format IS NULL OR earlier.turn_no = e.turn_no AND earlier.result_seq IS NULL THEN
            e.shape := e.shape || '?';
        END IF;
    END IF;
    INSERT INTO turnlog.wire_ids VALUES (entry.*);
    RETURN e;
END
$$;

-- The latest open call with an id in one turn, after a seq. Calls of one message that share an id are answered in
-- order; with in_order, so are all that were made since the id was last answered.
CREATE FUNCTION turnlog.open_call_in(task text, wanted bigint, in_turn int, after_seq int, in_order boolean)
RETURNS turnlog.wire_ids
LANGUAGE plpgsql STABLE AS $$
DECLARE
    floor bigint := turnlog.part_ref(after_seq, 0);
    answered bigint;
    call turnlog.wire_ids;
BEGIN
    SELECT w.* INTO call FROM turnlog.wire_ids w
    WHERE w.task_id = task AND w.key = wanted AND w.ref > floor AND w.turn_no = in_turn AND w.result_seq IS NULL
    ORDER BY w.ref DESC LIMIT 1;
    IF call.repeats THEN
        SELECT w.ref INTO answered FROM turnlog.wire_ids w
        WHERE w.task_id = task AND w.key = wanted AND w.ref BETWEEN floor AND call.ref AND w.result_seq IS NOT NULL
        ORDER BY w.ref DESC LIMIT 1;
        floor := CASE WHEN in_order THEN greatest(floor, answered) ELSE turnlog.part_ref((call.ref >> 16)::int, 0) END;
        SELECT w.* INTO call FROM turnlog.wire_ids w
        WHERE w.task_id = task AND w.key = wanted AND w.ref > floor AND w.turn_no = in_turn AND w.result_seq IS NULL
        ORDER BY w.ref LIMIT 1;
    END IF;
    RETURN call;
END
$$;

-- A late result, or one that answers to an alias. One that names its turn or attempt, and repeats a result there,
-- is not given to another turn's call.
CREATE FUNCTION turnlog.open_call_elsewhere(e turnlog.trace_events, call_id text) RETURNS turnlog.wire_ids
LANGUAGE plpgsql STABLE AS $$
DECLARE
    wanted bigint := turnlog.id_key('call', call_id);
    aliased bigint := turnlog.aliased_key(call_id);
    is_named boolean := e.turn_id IS NOT NULL OR e.attempt IS NOT NULL;
    call turnlog.wire_ids;
BEGIN
    SELECT w.* INTO call FROM turnlog.wire_ids w
    WHERE w.task_id = e.task_id AND w.key IN (wanted, aliased)
      AND (w.result_seq IS NULL OR is_named AND w.turn_no = e.turn_no)
      AND (w.key = wanted OR turnlog.call_alias(w.key, w.ref) = call_id)
    ORDER BY w.turn_no = e.turn_no DESC, w.result_seq IS NULL DESC, w.ref >> 16 DESC, w.ref LIMIT 1;
    RETURN CASE WHEN call.result_seq IS NULL THEN call END;
END
$$;

-- Pairs a result with its call, whose turn the event then joins. The calls of its own attempt come first.
CREATE FUNCTION turnlog.index_result(e turnlog.trace_events, part turnlog.part, part_no int, turn turnlog.transcript)
RETURNS turnlog.trace_events
LANGUAGE plpgsql AS $$
DECLARE
    call turnlog.wire_ids := turnlog.open_call_in(
        e.task_id, turnlog.id_key('call', part.id), e.turn_no,
        coalesce(e.attempt, CASE WHEN e.turn_no > 0 THEN turn.seq END, 0),
        (turnlog.traits(e.format)).results_follow = 'nothing' OR coalesce(e.attempt <> turn.attempt, false));
BEGIN
    IF call.ref IS NULL THEN
        call := turnlog.open_call_elsewhere(e, part.id);
    END IF;
    IF call.ref IS NULL OR starts_with(part.id, 'call_tl') THEN
        e.shape := e.shape || '?';
        IF call.ref IS NULL THEN
            RETURN e;
        END IF;
    END IF;
    IF call.turn_no <> e.turn_no AND (e.answers IS NOT NULL OR e.role <> 'tool') THEN
        PERFORM turnlog.refuse('invalid_input',
            'the results in one message answer calls of different turns: append them separately');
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
CREATE FUNCTION turnlog.index_ids(e turnlog.trace_events, parts turnlog.part[], turn turnlog.transcript)
RETURNS turnlog.trace_events
LANGUAGE plpgsql AS $$
DECLARE
    part turnlog.part;
    part_no int := 0;
BEGIN
    FOREACH part IN ARRAY parts LOOP
        part_no := part_no + 1;
        IF part.kind = 'result' THEN
            e := turnlog.index_result(e, part, part_no, turn);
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
DECLARE
    target turnlog.trace_events := turnlog.event_at(e.task_id, e.target_seq);
    part turnlog.part;
    part_no int := 0;
    keys bigint[];
    one_key bigint;
    own_ref bigint;
    answered bigint;
BEGIN
    IF e.event_type = 'rewound' THEN
        DELETE FROM turnlog.wire_ids w WHERE w.task_id = e.task_id AND w.turn_no >= e.turn_no;
    END IF;
    FOREACH part IN ARRAY coalesce((turnlog.reading_of(target)).parts, '{}') LOOP
        part_no := part_no + 1;
        own_ref := turnlog.part_ref(target.seq, part_no);
        answered := target.answers[part_no];
        keys := ARRAY[
            turnlog.id_key('call', part.id), turnlog.aliased_key(part.id), turnlog.id_key('item', part.item_id)];
        FOREACH one_key IN ARRAY array_remove(keys, NULL) LOOP
            DELETE FROM turnlog.wire_ids w WHERE w.task_id = e.task_id AND w.key = one_key AND w.ref = own_ref;
            UPDATE turnlog.wire_ids w SET result_seq = NULL, is_error = NULL
            WHERE w.task_id = e.task_id AND w.key = one_key AND w.ref = answered AND w.result_seq = target.seq;
        END LOOP;
    END LOOP;
END
$$;
