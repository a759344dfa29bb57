-- A sub-agent's task names its parent and the call in its own log and head. The parent's log says nothing of it.
-- Lock order: a parent, then its children by id. These functions reach several tasks, so no trigger may call them.

CREATE FUNCTION turnlog._children_of(task text) RETURNS SETOF turnlog.task_heads
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY SELECT h.* FROM turnlog.task_heads h WHERE h.parent_task = task ORDER BY h.parent_task, h.task_id;
END
$$;

-- A task and all below it, parents first.
CREATE FUNCTION turnlog._family(task text) RETURNS text[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    tasks text[] := ARRAY[task];
    done int := 0;
BEGIN
    WHILE done < cardinality(tasks) LOOP
        done := done + 1;
        tasks := tasks || ARRAY(SELECT c.task_id FROM turnlog._children_of(tasks[done]) c);
    END LOOP;
    RETURN tasks;
END
$$;

-- The same as heads. Each is locked before its children are looked for, so that none can be spawned unnoticed.
CREATE FUNCTION turnlog._lock_family(task text) RETURNS turnlog.task_heads[]
LANGUAGE plpgsql AS $$
DECLARE
    heads turnlog.task_heads[] := ARRAY[turnlog._lock_task(task, NULL)];
    parent text;
    child turnlog.task_heads;
    done int := 0;
BEGIN
    WHILE done < cardinality(heads) LOOP
        done := done + 1;
        parent := heads[done].task_id;
        FOR child IN SELECT * FROM turnlog._children_of(parent) LOOP
            child := turnlog._lock_task(child.task_id, NULL);
            IF child.parent_task = parent THEN -- or it was deleted meanwhile
                heads := heads || child;
            END IF;
        END LOOP;
    END LOOP;
    RETURN heads;
END
$$;

-- Cancels what is queued or running in a task: its submitted turns and its last, unless they have ended.
CREATE FUNCTION turnlog._cancel_unfinished(head turnlog.task_heads) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    task text := head.task_id;
    last int := (turnlog._last_shown_turn(head)).turn_no;
    turn text;
BEGIN
    FOR turn IN
        SELECT t.turn_id FROM turnlog.turns t
        WHERE t.task_id = task AND t.turn_no > 0 AND t.ending IS NULL AND NOT head.erased
          AND (t.delivery_status IS NOT NULL OR t.turn_no = last)
        ORDER BY t.turn_no
    LOOP
        INSERT INTO turnlog.trace_events (task_id, event_type, turn_id, tenant)
        VALUES (task, 'turn_cancelled', turn, head.tenant);
    END LOOP;
END
$$;

-- After an event that cancelled or hid turns: the same for all that their calls have spawned.
CREATE FUNCTION turnlog._cancel_subtasks(task text, at_seq int) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    e turnlog.trace_events;
    child turnlog.task_heads;
    call_turn int;
BEGIN
    FOR child IN SELECT * FROM turnlog._children_of(task) c WHERE NOT c.erased LOOP
        e := CASE WHEN e.seq IS NULL THEN turnlog._event_at(task, at_seq) ELSE e END;
        call_turn := (turnlog._event_at(task, (turnlog._aliased_call(child.parent_call)).seq)).turn_no;
        IF coalesce(turnlog._position_of(call_turn) <@ e.covers, call_turn = e.turn_no) THEN
            PERFORM turnlog._cancel_unfinished(head) FROM unnest(turnlog._lock_family(child.task_id)) AS head;
        END IF;
    END LOOP;
END
$$;

-- Makes a task that has no messages a child.
CREATE FUNCTION turnlog._adopt_child(
    parent turnlog.task_heads, call turnlog.calls, child turnlog.task_heads, waits boolean
) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    turn turnlog.turns := turnlog._turn_at(parent.task_id, turnlog._turn_of(call.step));
    link json := json_build_object('parent', parent.task_id, 'root', coalesce(parent.root_task, parent.task_id),
                                   'call', turnlog._call_handle(call.key, call.seq, call.part_no),
                                   'waits', nullif(waits, false));
BEGIN
    IF child.formats <> '{}' OR child.parent_task IS NOT NULL THEN
        PERFORM turnlog._refuse('key_conflict', format('task %s already exists', child.task_id));
    ELSIF turn.ending = 'cancelled' THEN
        PERFORM turnlog._refuse_ended(turn);
    END IF;
    INSERT INTO turnlog.trace_events (task_id, event_type, data, trusted, tenant)
    VALUES (child.task_id, 'spawned', link, true, child.tenant);
    IF child.owner IS NULL AND parent.owner IS NOT NULL THEN
        PERFORM turnlog.append_event(child.task_id, 'task_described', json_build_object('owner', parent.owner),
            tenant => child.tenant);
    END IF;
END
$$;

CREATE FUNCTION turnlog.spawn(
    task_id text, call text, child_task_id text, message json, format text DEFAULT NULL, meta json DEFAULT NULL,
    queued boolean DEFAULT true, tenant text DEFAULT NULL, wait boolean DEFAULT false, attempt int DEFAULT NULL,
    timeout interval DEFAULT NULL, traceparent text DEFAULT NULL
) RETURNS turnlog.receipt
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    parent turnlog.task_heads := turnlog._lock_existing(task_id, tenant);
    made turnlog.calls := turnlog._required_call(parent, call);
    child turnlog.task_heads;
    is_new boolean;
    receipt turnlog.receipt;
BEGIN
    PERFORM turnlog._check_id('child_task_id', child_task_id);
    IF turnlog._role_of(turnlog._known_format(format), coalesce(message, 'null'), meta) <> 'user' THEN
        PERFORM turnlog._refuse('invalid_input', 'a sub-agent''s task begins with a user message');
    ELSIF timeout IS NOT NULL AND wait IS NOT TRUE THEN
        PERFORM turnlog._refuse('invalid_input', 'a timeout goes with wait');
    END IF;
    child := turnlog._lock_task(child_task_id, parent.tenant);
    is_new := (child.parent_task, child.parent_call) IS DISTINCT FROM (task_id, call);
    IF is_new THEN
        PERFORM turnlog._adopt_child(parent, made, child, wait);
    END IF;
    receipt := turnlog._append_opener(child_task_id, message, format, meta, NULL,
        'turnlog.spawn:' || call || hashtext(task_id), NULL, queued, parent.tenant, traceparent);
    IF is_new AND wait THEN -- last, so that a timeout that is already over finds the child's turn to cancel
        attempt := coalesce(attempt, (turnlog._turn_at(task_id, turnlog._turn_of(made.step))).attempt);
        PERFORM turnlog.hand_off(task_id, call, attempt, timeout, parent.tenant);
    END IF;
    RETURN receipt;
END
$$;

COMMENT ON FUNCTION turnlog.spawn IS
    'Starts a sub-agent''s task under a call, and returns the receipt of its message. A retry returns the first. '
    'With wait, the call is handed off to it, and its last reply or its failure is the result.';

CREATE TYPE turnlog.subtask AS (task_id text, call text, turn_id text, position bigint, title text);

CREATE FUNCTION turnlog.subtasks(task_id text, tenant text DEFAULT NULL) RETURNS SETOF turnlog.subtask
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    child turnlog.task_heads;
    named record;
BEGIN
    tenant := turnlog.current_tenant(tenant);
    FOR child IN SELECT c.* FROM turnlog._children_of(task_id) c, turnlog._aliased_call(c.parent_call) a
                 WHERE c.tenant = tenant AND NOT c.erased ORDER BY a.seq, a.part_no, c.task_id LOOP
        named := turnlog._aliased_call(child.parent_call);
        RETURN QUERY SELECT child.task_id::text, child.parent_call, c.turn_id::text, c.position, child.title
        FROM turnlog._every_tool_call c WHERE c.task_id = task_id AND c.seq = named.seq AND c.part_no = named.part_no;
    END LOOP;
END
$$;

COMMENT ON FUNCTION turnlog.subtasks IS 'The tasks that a task''s calls have spawned, each with its row of tool_calls.';
