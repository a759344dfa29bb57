-- A timer is work that an event leaves for later: for its time to come, or because the trigger cannot do it, which
-- writes one event to one task. claim fires those that are due, so none is lost. append_event fires its own at once if
-- it can. A timer is never taken back: one that has become needless fires and does nothing.
--
--   set by                       fires
--   delivery_postponed           its turn is pending again
--   turn_retried                 the same, if it waited for a guarded tool
--   wake_scheduled               its turn opens
--   call_handed_off              the call times out
--   a question after a rewind    the model is told what the hidden turns did
--   the last late result         a turn opens, for the model to tell of it
--   the end of a child's turn    the call that waits for it is answered

-- Reads {"key": seconds} as the time that is so long from now. NULL if there is none.
CREATE FUNCTION turnlog._time_after(data json, key text) RETURNS timestamptz
LANGUAGE plpgsql AS $$
DECLARE
    seconds text := turnlog._readable(data) ->> key;
BEGIN
    IF seconds !~ '^[0-9]{1,10}(\.[0-9]+)?$' THEN
        PERFORM turnlog._refuse('invalid_input', format('"%s" must be from 0 seconds to 300 years', key));
    END IF;
    RETURN clock_timestamp() + seconds::interval;
END
$$;

CREATE FUNCTION turnlog._admit_timer_fired(e turnlog.trace_events) RETURNS turnlog.trace_events
LANGUAGE plpgsql AS $$
DECLARE
    setter turnlog.trace_events := turnlog._event_at(e.task_id, e.target_seq);
    turn turnlog.turns := turnlog._turn_at(e.task_id, setter.turn_no);
BEGIN
    e.turn_no := setter.turn_no;
    e.turn_id := setter.turn_id;
    IF turn.moved_seq = setter.seq AND turn.delivery_status = 'pending' AND turn.due_at IS NULL THEN
        e.delivery := 'pending';
        e.due_at := clock_timestamp();
    END IF;
    RETURN e;
END
$$;

-- A note that waited is not kept twice, so that redacting its message leaves no copy.
CREATE FUNCTION turnlog._clear_timer(setter turnlog.trace_events) RETURNS turnlog.receipt
LANGUAGE plpgsql AS $$
DECLARE
    receipt turnlog.receipt;
BEGIN
    INSERT INTO turnlog.trace_events AS e (task_id, event_type, target_seq, trusted, tenant)
    VALUES (setter.task_id, 'timer_fired', setter.seq, true, setter.tenant)
    RETURNING e.task_id, e.turn_id, e.seq, e.seq INTO receipt;
    IF setter.event_type = 'wake_scheduled' THEN
        PERFORM turnlog._scrub(setter.task_id, ARRAY[setter.seq], keep_checksum => false);
    END IF;
    RETURN receipt;
END
$$;

CREATE FUNCTION turnlog._is_timer_set(task text, at_seq int) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (SELECT 1 FROM turnlog.timers t WHERE t.task_id = task AND t.seq = at_seq);
END
$$;

-- Whether the timer was fired. It waits for no lock, so it may take a parent's after its child's.
-- What it does is checked first and should never be refused. If it is, that must not stop every claim.
CREATE FUNCTION turnlog._fire_timer(task text, at_seq int) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    head turnlog.task_heads := turnlog._try_lock(task);
    setter turnlog.trace_events := turnlog._event_at(task, at_seq);
    other text := CASE WHEN setter.event_type = 'call_handed_off' THEN turnlog._awaited_child(setter)
                       WHEN turnlog._may_end_errand(setter.event_type, setter.ending) THEN head.parent_task END;
BEGIN
    IF head.erased IS NOT FALSE OR NOT turnlog._is_timer_set(task, at_seq) THEN
        RETURN false;
    ELSIF other IS NOT NULL AND (turnlog._try_lock(other)).task_id IS NULL THEN
        RETURN false;
    END IF;
    PERFORM turnlog._clear_timer(setter);
    BEGIN
        IF setter.event_type = 'wake_scheduled' THEN
            PERFORM turnlog._wake_as_scheduled(setter);
        ELSIF setter.event_type = 'call_handed_off' THEN
            PERFORM turnlog._time_out(head, setter, other);
        ELSIF setter.role = 'user' THEN
            PERFORM turnlog._tell_hidden_effects(turnlog._turn_at(task, setter.turn_no), head.tenant);
        ELSIF setter.role IS NOT NULL THEN
            PERFORM turnlog._wake_for_results(head, setter);
        ELSIF other IS NOT NULL THEN
            PERFORM turnlog._report_to_parent(head);
        END IF;
    EXCEPTION WHEN SQLSTATE 'TL000' THEN
        RAISE WARNING 'the timer that seq % of task % set did nothing: %', at_seq, task, SQLERRM;
    END;
    RETURN true;
END
$$;

-- The next due timer after a given one: of a task, else of a tenant, else of any.
CREATE FUNCTION turnlog._next_timer(only_task text, for_tenant text, after turnlog.timers, due timestamptz)
RETURNS turnlog.timers
LANGUAGE plpgsql STABLE AS $$
DECLARE
    timer turnlog.timers;
BEGIN
    IF only_task IS NOT NULL THEN
        SELECT t.* INTO timer FROM turnlog.timers t
        WHERE t.task_id = only_task AND t.seq > after.seq AND (t.due_at <= due) IS TRUE ORDER BY t.seq LIMIT 1;
    ELSIF for_tenant IS NULL THEN
        SELECT t.* INTO timer FROM turnlog.timers t
        WHERE (t.due_at, t.task_id, t.seq) > (after.due_at, after.task_id, after.seq) AND t.due_at <= due
        ORDER BY t.due_at, t.task_id, t.seq LIMIT 1;
    ELSE
        SELECT t.* INTO timer FROM turnlog.timers t
        WHERE (t.tenant, t.due_at, t.task_id, t.seq) > (for_tenant, after.due_at, after.task_id, after.seq)
          AND (t.tenant, t.due_at) <= (for_tenant, due)
        ORDER BY t.tenant, t.due_at, t.task_id, t.seq LIMIT 1;
    END IF;
    RETURN CASE WHEN timer.tenant = coalesce(for_tenant, timer.tenant) THEN timer END;
END
$$;

-- Fires a few of the timers that have come due since a time, so that one claim does not pay for a whole burst.
-- Returns how many that was, and the time of the first that it found.
CREATE FUNCTION turnlog._fire_due_timers(
    only_task text, for_tenant text, since timestamptz, OUT fired int, OUT first_at timestamptz
) LANGUAGE plpgsql AS $$
DECLARE
    timer turnlog.timers := ROW(since, 0, '', '');
BEGIN
    fired := 0;
    WHILE fired < 4 LOOP
        timer := turnlog._next_timer(only_task, for_tenant, timer, clock_timestamp());
        EXIT WHEN timer.seq IS NULL;
        first_at := least(first_at, timer.due_at);
        fired := fired + turnlog._fire_timer(timer.task_id, timer.seq)::int;
    END LOOP;
END
$$;
