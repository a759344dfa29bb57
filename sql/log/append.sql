-- The index of the first message in a batch that opens a turn, or NULL.
CREATE FUNCTION turnlog.first_opener(format text, messages json[], metas json[]) RETURNS int
LANGUAGE plpgsql STABLE AS $$
DECLARE
    e turnlog.trace_events;
BEGIN
    FOR n IN 1..cardinality(messages) LOOP
        SELECT 'batch', '', 'message', format, messages[n], metas[n]
        INTO e.task_id, e.tenant, e.event_type, e.format, e.data, e.meta;
        e := turnlog.checked(e);
        e.wire := CASE WHEN turnlog.may_need_stamps(format, e.data::text) THEN (turnlog.stamp_wire(e)).wire END;
        IF (turnlog.read_message(format, e.data, e.wire, e.meta)).role = 'user' THEN
            RETURN n;
        END IF;
    END LOOP;
    RETURN NULL;
END
$$;

-- meta is a list with one entry for each message, or one object for all. Then only the last has its usage.
CREATE FUNCTION turnlog.batch_metas(meta json, size int) RETURNS json[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    shared json := meta;
BEGIN
    IF json_typeof(meta) = 'array' THEN
        IF json_array_length(meta) <> size THEN
            PERFORM turnlog.refuse('invalid_input', 'a list given as meta must have one entry for each message');
        END IF;
        RETURN ARRAY(SELECT CASE WHEN json_typeof(m) <> 'null' THEN m END FROM json_array_elements(meta) m);
    ELSIF json_typeof(meta) = 'null' THEN
        RETURN NULL;
    ELSIF turnlog.readable(meta) -> 'usage' IS NOT NULL THEN
        -- Its \u escapes are hidden from the parser meanwhile, so that NUL survives.
        shared := replace(
            turnlog.with_keys(replace(replace(meta::text, '\\', '\u005c'), '\u', '\\u')::json, '{}', '{usage}'),
            '\\u', '\u');
    END IF;
    RETURN array_fill(shared, ARRAY[size - 1]) || meta;
END
$$;

-- A retry key covers the whole batch. turn_id goes to the first opener and to what follows it; with no opener, to all.
CREATE FUNCTION turnlog.append_batch(
    task text, messages json[], metas json[], in_format text, named_turn text, retry_key text, fence int,
    expected int, at timestamptz, for_tenant text
) RETURNS turnlog.receipt
LANGUAGE plpgsql AS $$
DECLARE
    size int := cardinality(messages);
    opener int := CASE WHEN named_turn IS NOT NULL THEN turnlog.first_opener(in_format, messages, metas) END;
    whole bytea;
    first turnlog.trace_events;
    next turnlog.trace_events;
    receipt turnlog.receipt;
BEGIN
    IF retry_key IS NOT NULL OR opener IS NOT NULL THEN
        PERFORM turnlog.check_id('task_id', task),
                turnlog.check_id('tenant', coalesce(nullif(for_tenant, ''), 'default'));
        PERFORM turnlog.check_payload('a message', message, false) FROM unnest(messages) AS message;
        whole := sha256((SELECT string_agg(turnlog.digest('message', in_format, message, meta), '')
                         FROM unnest(messages, metas) AS batch (message, meta))
                        || convert_to(concat(named_turn), 'UTF8'));
        PERFORM turnlog.lock_task(task, for_tenant);
        first := turnlog.keyed_event(task, retry_key, CASE WHEN opener IS NOT NULL THEN named_turn END);
        IF first.seq IS NOT NULL THEN
            PERFORM turnlog.require_same(first, whole, named_turn);
            RETURN turnlog.receipt_of(first);
        END IF;
    END IF;
    FOR n IN 1..size LOOP
        next.batch := CASE WHEN n = opener OR n = 1 AND retry_key IS NOT NULL THEN ARRAY[n - 1, size - n] END;
        next.digest := CASE WHEN next.batch IS NOT NULL THEN whole END;
        next.turn_id := CASE WHEN n >= coalesce(opener, 1) THEN named_turn END;
        next.data := messages[n];
        next.meta := metas[n];
        INSERT INTO turnlog.trace_events AS e
               (task_id, event_type, data, turn_id, event_id, attempt, meta,
                expected_seq, created_at, format, tenant, batch, digest)
        VALUES (coalesce(task, ''), 'message', next.data, next.turn_id, retry_key, fence, next.meta,
                expected, at, in_format, for_tenant, next.batch, next.digest)
        RETURNING e.task_id, e.turn_id, e.seq - size + 1, e.seq INTO receipt;
        retry_key := NULL;
        expected := NULL;
    END LOOP;
    RETURN receipt;
END
$$;

CREATE FUNCTION turnlog.append(
    task_id text, messages json, format text DEFAULT 'openai_chat', turn_id text DEFAULT NULL,
    event_id text DEFAULT NULL, attempt int DEFAULT NULL, meta json DEFAULT NULL, expected_seq int DEFAULT NULL,
    created_at timestamptz DEFAULT NULL, tenant text DEFAULT NULL
) RETURNS turnlog.receipt
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    batch json[];
    metas json[];
BEGIN
    IF json_typeof(messages) = 'array' THEN
        batch := ARRAY(SELECT json_array_elements(messages));
        IF cardinality(batch) = 0 THEN
            PERFORM turnlog.refuse('invalid_input', 'there are no messages to append');
        ELSIF cardinality(batch) > 100000 THEN
            PERFORM turnlog.refuse('too_large', 'a batch has more than 100000 messages');
        ELSIF meta IS NOT NULL THEN
            metas := turnlog.batch_metas(meta, cardinality(batch));
        END IF;
        IF cardinality(batch) > 1 THEN
            RETURN turnlog.append_batch(task_id, batch, metas, coalesce(format, 'openai_chat'), turn_id, event_id,
                attempt, expected_seq, created_at, turnlog.current_tenant(tenant));
        END IF;
        messages := batch[1];
        meta := metas[1];
    END IF;
    RETURN turnlog.append_event(task_id, 'message', messages, turn_id, event_id, attempt, meta,
        expected_seq, created_at, format, NULL, tenant);
END
$$;

COMMENT ON FUNCTION turnlog.append IS
    'Appends one message or an array of them, atomically, and returns the receipt. A retry returns the first receipt.';
