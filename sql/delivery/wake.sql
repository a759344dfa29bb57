-- A turn that has no question is opened by a note: a message for the model alone, whose row the user is never shown.

CREATE FUNCTION turnlog._open_with_note(
    task text, note json, meta json, turn_id text, queued boolean, for_tenant text, traceparent text,
    event_id text DEFAULT NULL
) RETURNS turnlog.receipt
LANGUAGE sql
RETURN turnlog._append_opener(
    task, json_build_object('role', 'user', 'content', note), NULL,
    turnlog._with_keys(turnlog._readable(meta), '{"audience":"model"}')::json, turn_id, event_id, NULL,
    queued, for_tenant, traceparent, 'opener');

-- The event that scheduled a turn of that name, if any.
CREATE FUNCTION turnlog._scheduled(task text, turn_id text) RETURNS turnlog.trace_events
LANGUAGE sql STABLE AS $$ -- a string, or Citus would see a cycle
    SELECT turnlog._keyed_event(task, 'turnlog.wake:' || md5(turn_id), NULL)
$$;

CREATE FUNCTION turnlog._schedule(
    task text, note text, at timestamptz, name text, queued boolean, meta json, for_tenant text, traceparent text
) RETURNS turnlog.receipt
LANGUAGE plpgsql AS $$
DECLARE
    receipt turnlog.receipt;
    plan json := json_build_object('note', note, 'at', extract(epoch FROM at), 'queued', queued, 'meta', meta);
    retry_key text;
    earlier int;
    has_opened boolean;
BEGIN
    PERFORM turnlog._check_time('at', at);
    name := coalesce(name, '~wake' || turnlog._last_seq(task) + 1);
    retry_key := 'turnlog.wake:' || md5(name);
    earlier := (turnlog._scheduled(task, name)).seq;
    has_opened := (turnlog._turn_named(task, name)).seq IS NOT NULL;
    IF earlier IS NULL AND (name ~ '^~[0-9]+$' OR has_opened) THEN
        PERFORM turnlog._refuse('key_conflict', format('task %s has, or may get, another turn %s', task, name));
    ELSIF earlier IS NOT NULL AND NOT has_opened AND NOT turnlog._is_timer_set(task, earlier) THEN
        PERFORM turnlog._refuse('key_conflict',
            format('turn %s of task %s was withdrawn: schedule the new one under another turn_id', name, task));
    END IF;
    at := greatest(at, clock_timestamp());
    INSERT INTO turnlog.trace_events AS e
           (task_id, event_type, data, turn_id, event_id, timer_at, trusted, tenant, traceparent)
    VALUES (task, 'wake_scheduled', plan, name, retry_key, at, true, for_tenant, left(traceparent, 128))
    RETURNING e.task_id, e.turn_id, e.seq, e.seq INTO receipt;
    RETURN CASE WHEN FOUND THEN receipt ELSE turnlog._receipt_of(turnlog._scheduled(task, name)) END;
END
$$;

-- Nothing opens if the note has been redacted, or its turn_id taken.
CREATE FUNCTION turnlog._wake_as_scheduled(e turnlog.trace_events) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    plan json := turnlog._readable(e.data);
BEGIN
    IF e.scrubbed IS NULL AND (turnlog._turn_named(e.task_id, e.turn_id)).seq IS NULL THEN
        PERFORM turnlog._open_with_note(e.task_id, plan -> 'note', (plan ->> 'meta')::json, e.turn_id,
                                        (plan ->> 'queued')::boolean, e.tenant, e.traceparent);
    END IF;
END
$$;

-- Withdraws a scheduled turn that has not opened. NULL if there is no such turn.
CREATE FUNCTION turnlog._unschedule(task text, name text, for_tenant text) RETURNS turnlog.receipt
LANGUAGE plpgsql AS $$
DECLARE
    setter turnlog.trace_events := turnlog._scheduled(task, name);
    cleared int;
BEGIN
    IF setter.seq IS NULL THEN
        RETURN NULL;
    END IF;
    PERFORM turnlog._lock_task(task, for_tenant);
    IF (turnlog._turn_named(task, name)).seq IS NOT NULL THEN
        RETURN NULL;
    ELSIF turnlog._is_timer_set(task, setter.seq) THEN
        RETURN turnlog._clear_timer(setter);
    END IF;
    SELECT e.seq INTO cleared FROM turnlog.trace_events e
    WHERE e.task_id = task AND e.target_seq = setter.seq AND e.event_type = 'timer_fired';
    RETURN turnlog._receipt_of(turnlog._event_at(task, cleared));
END
$$;

CREATE FUNCTION turnlog.wake(
    task_id text, note text, at timestamptz DEFAULT NULL, turn_id text DEFAULT NULL, queued boolean DEFAULT true,
    meta json DEFAULT NULL, traceparent text DEFAULT NULL, tenant text DEFAULT NULL
) RETURNS turnlog.receipt
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    head turnlog.task_heads;
BEGIN
    PERFORM turnlog._check_id('task_id', task_id), turnlog._check_payload('meta', meta, false);
    IF turnlog._is_blank(note) THEN
        PERFORM turnlog._refuse('invalid_input', 'the note must tell the model why it is woken');
    END IF;
    head := turnlog._lock_task(task_id, turnlog.current_tenant(tenant));
    IF head.deleted_seq IS NOT NULL AND head.active IS NULL THEN
        PERFORM turnlog._refuse('turn_ended', format('task %s has been deleted, and cannot be woken', task_id));
    ELSIF at IS NOT NULL THEN
        RETURN turnlog._schedule(task_id, note, at, turn_id, queued IS NOT FALSE, meta, head.tenant, traceparent);
    END IF;
    RETURN turnlog._open_with_note(task_id, to_json(note), meta, turn_id, queued IS NOT FALSE, head.tenant,
                                   traceparent);
END
$$;

COMMENT ON FUNCTION turnlog.wake IS
    'Opens a turn that has no question, now or at a time. Only the model gets the note. '
    'Unless it is queued, no worker gets the turn, and the caller appends its reply.';
