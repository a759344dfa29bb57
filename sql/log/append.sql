CREATE FUNCTION turnlog._role_of(format text, message json, meta json) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    PERFORM turnlog._check_payload('a message', message, false), turnlog._check_payload('meta', meta, false);
    RETURN (turnlog._read_message(format, message, meta)).role;
END
$$;

-- The index of the first message in a batch, from some index on, whose role is not one of these. NULL if none is.
CREATE FUNCTION turnlog._first_not_in(format text, messages json[], metas json[], start int, roles text[]) RETURNS int
LANGUAGE plpgsql STABLE AS $$
BEGIN
    FOR n IN start..cardinality(messages) LOOP
        IF turnlog._role_of(format, messages[n], metas[n]) <> ALL (roles) THEN
            RETURN n;
        END IF;
    END LOOP;
    RETURN NULL;
END
$$;

-- The indexes of the messages for the model alone that a question follows directly. They belong to its turn, but for
-- the instructions that a conversation begins with, which are turn 0's.
CREATE FUNCTION turnlog._lead_ins(task text, format text, messages json[], metas json[]) RETURNS int4multirange
LANGUAGE plpgsql STABLE AS $$
DECLARE
    n int := 1;
    next int;
    leading_in int4multirange := '{}';
    opener int; -- the index of the conversation's first question; 0 if that is stored already
BEGIN
    WHILE n < cardinality(messages) LOOP
        next := n + 1;
        IF turnlog._mentions(metas[n], '{%audience%}') OR turnlog._mentions(messages[n], '{%system%, %developer%}') THEN
            opener := coalesce(opener, CASE WHEN (turnlog._turn_at(task, NULL)).turn_no > 0 THEN 0 END,
                               turnlog._first_not_in(format, messages, metas, 1, '{system, assistant, tool}'), n);
            IF n > opener OR turnlog._readable(metas[n]) ->> 'audience' = 'model' THEN
                next := coalesce(turnlog._first_not_in(format, messages, metas, n, '{system}'), cardinality(messages));
                IF next > n AND turnlog._role_of(format, messages[next], metas[next]) = 'user' THEN
                    leading_in := leading_in + int4multirange(int4range(n, next));
                END IF;
            END IF;
        END IF;
        n := greatest(next, n + 1);
    END LOOP;
    RETURN leading_in;
END
$$;

-- meta is a list with one entry for each message, or one object for all. Then only the last has its usage.
CREATE FUNCTION turnlog._batch_metas(meta json, size int) RETURNS json[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    shared json := meta;
BEGIN
    IF json_typeof(meta) = 'array' THEN
        IF json_array_length(meta) <> size THEN
            PERFORM turnlog._refuse('invalid_input', 'a list given as meta must have one entry for each message');
        END IF;
        RETURN ARRAY(SELECT CASE WHEN json_typeof(m) <> 'null' THEN m END FROM json_array_elements(meta) m);
    ELSIF json_typeof(meta) = 'null' THEN
        RETURN NULL;
    ELSIF turnlog._readable(meta) -> 'usage' IS NOT NULL THEN
        shared := turnlog._without_keys(meta, '{usage}');
    END IF;
    RETURN array_fill(shared, ARRAY[size - 1]) || meta;
END
$$;

-- A retry key covers the whole batch, and the turn that it names.
CREATE FUNCTION turnlog._require_same_batch(
    first turnlog.trace_events, messages json[], metas json[], format text, named_turn text, opener int
) RETURNS void
LANGUAGE plpgsql STABLE AS $$
DECLARE
    stored turnlog.trace_events;
BEGIN
    IF (first.batch[1] + 1 + first.batch[2]) IS DISTINCT FROM cardinality(messages) THEN
        PERFORM turnlog._refuse_key(first);
    END IF;
    PERFORM turnlog._check_payload('a message', message, false) FROM unnest(messages) AS message;
    FOR n IN 1..cardinality(messages) LOOP
        stored := turnlog._event_at(first.task_id, first.seq - first.batch[1] + n - 1);
        IF turnlog._has_content(stored, 'message', format, messages[n], metas[n]) IS NOT TRUE
           OR n = coalesce(opener, 1) AND NOT turnlog._may_have_named(stored, named_turn) THEN
            PERFORM turnlog._refuse_key(first);
        END IF;
    END LOOP;
END
$$;

-- turn_id goes to the first opener, to what leads in to it and to what follows it; with no opener, to all.
CREATE FUNCTION turnlog._append_batch(
    task text, messages json[], metas json[], in_format text, named_turn text, retry_key text, fence int,
    expected int, at timestamptz, for_tenant text, cursor json
) RETURNS turnlog.receipt
LANGUAGE plpgsql AS $$
DECLARE
    size int := cardinality(messages);
    opener int := CASE WHEN named_turn IS NOT NULL
                       THEN turnlog._first_not_in(in_format, messages, metas, 1, '{system, assistant, tool}') END;
    leading_in int4multirange := turnlog._lead_ins(task, in_format, messages, metas);
    first turnlog.trace_events;
    next turnlog.trace_events;
    timed int; -- the question that has set a timer
    receipt turnlog.receipt;
BEGIN
    IF retry_key IS NOT NULL OR opener IS NOT NULL THEN
        PERFORM turnlog._check_id('task_id', task),
                turnlog._check_id('tenant', coalesce(nullif(for_tenant, ''), 'default')),
                turnlog._lock_task(task, for_tenant);
        first := turnlog._keyed_event(task, retry_key, CASE WHEN opener IS NOT NULL THEN named_turn END);
        IF first.seq IS NOT NULL THEN
            PERFORM turnlog._require_same_batch(first, messages, metas, in_format, named_turn, opener);
            RETURN turnlog._receipt_of(first);
        END IF;
    END IF;
    FOR n IN 1..size LOOP
        next.batch := CASE WHEN n = opener OR n = 1 AND retry_key IS NOT NULL THEN ARRAY[n - 1, size - n] END;
        next.placement := CASE WHEN n <@ leading_in THEN 'lead-in' END;
        next.turn_id := CASE WHEN n >= coalesce(opener, 1) OR int4range(n, opener) <@ leading_in THEN named_turn END;
        next.followed := nullif(n < size, false);
        next.data := messages[n];
        next.meta := metas[n];
        next.batch_index := n - 1;
        INSERT INTO turnlog.trace_events AS e
               (task_id, event_type, data, turn_id, event_id, attempt, meta,
                expected_seq, created_at, format, tenant, seen, batch, placement, batch_index, followed)
        VALUES (coalesce(task, ''), 'message', next.data, next.turn_id, retry_key, fence, next.meta,
                expected, at, in_format, for_tenant, cursor, next.batch, next.placement, next.batch_index,
                    next.followed)
        RETURNING e.task_id, e.turn_id, e.seq - size + 1, e.seq,
                  CASE WHEN e.role = 'user' AND e.timer_at IS NOT NULL THEN e.seq ELSE timed END
        INTO receipt.task_id, receipt.turn_id, receipt.first_seq, receipt.seq, timed;
        retry_key := NULL;
        expected := CASE WHEN expected IS NOT NULL THEN receipt.seq END;
    END LOOP;
    IF timed IS NOT NULL THEN
        PERFORM turnlog._fire_timer(task, timed);
    END IF;
    RETURN receipt;
END
$$;

-- For what is larger than one message may be. A custom plan would copy it.
CREATE FUNCTION turnlog._is_batch_of_smaller(messages json) RETURNS boolean
LANGUAGE plpgsql STABLE SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    IF json_typeof(messages) <> 'array' THEN
        RETURN false;
    END IF;
    RETURN NOT EXISTS (SELECT FROM json_array_elements(messages) m WHERE turnlog._is_plainly_too_large(m));
END
$$;

CREATE FUNCTION turnlog.append(
    task_id text, messages json, format text DEFAULT NULL, turn_id text DEFAULT NULL,
    event_id text DEFAULT NULL, attempt int DEFAULT NULL, meta json DEFAULT NULL, expected_seq int DEFAULT NULL,
    created_at timestamptz DEFAULT NULL, tenant text DEFAULT NULL, seen text DEFAULT NULL
) RETURNS turnlog.receipt
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    batch json[];
    metas json[];
BEGIN
    IF turnlog._is_plainly_too_large(messages) AND NOT turnlog._is_batch_of_smaller(messages) THEN
        PERFORM turnlog._refuse('too_large', 'a message is larger than 64 MiB'); -- before storing it makes copies
    END IF;
    messages := turnlog._receive(format, messages);
    IF json_typeof(messages) = 'array' THEN
        batch := ARRAY(SELECT json_array_elements(messages));
        IF cardinality(batch) = 0 THEN
            PERFORM turnlog._refuse('invalid_input', 'there are no messages to append');
        ELSIF cardinality(batch) > 100000 THEN
            PERFORM turnlog._refuse('too_large', 'a batch has more than 100000 messages');
        ELSIF meta IS NOT NULL THEN
            metas := turnlog._batch_metas(meta, cardinality(batch));
        END IF;
        IF cardinality(batch) > 1 THEN
            metas := turnlog._metas(format, batch, metas);
            RETURN turnlog._append_batch(task_id, batch, metas, turnlog._known_format(format), turn_id, event_id,
                attempt, expected_seq, created_at, turnlog.current_tenant(tenant), seen::json);
        END IF;
        messages := batch[1];
        meta := metas[1];
    END IF;
    RETURN turnlog.append_event(task_id, 'message', messages, turn_id, event_id, attempt, meta,
        expected_seq, created_at, format, NULL, tenant, seen);
END
$$;

COMMENT ON FUNCTION turnlog.append IS
    'Appends one message or an array of them, atomically, and returns the receipt. A retry returns the first receipt.';
