-- A retry opens the same turn again, so its question, its calls and its place in every window stay as they are.

-- A guarded tool runs to its end despite a cancel. So its result is still to come, unless its worker has been lost.
CREATE FUNCTION turnlog._is_tool_still_running(turn turnlog.turns) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
DECLARE
    task text := turn.task_id;
BEGIN
    IF turn.ending <> 'cancelled' OR NOT turnlog._has_call_in_flight(turn) THEN
        RETURN false;
    END IF;
    RETURN NOT EXISTS (SELECT FROM turnlog.trace_events e WHERE e.task_id = task AND e.seq > turn.attempt
                       AND e.turn_no = turn.turn_no AND e.event_type = 'delivery_expired');
END
$$;

-- discarded: the notice or the unfinished text at row_position leaves both views.
CREATE FUNCTION turnlog._admit_retry(e turnlog.trace_events) RETURNS turnlog.trace_events
LANGUAGE plpgsql AS $$
DECLARE
    turn turnlog.turns := turnlog._required_turn(e.task_id, e.turn_id);
BEGIN
    IF e.event_type = 'discarded' THEN
        e.row_status := 'discarded';
    ELSIF turn.delivery_status IS NOT NULL THEN
        e.delivery := 'pending';
        IF turnlog._is_tool_still_running(turn) THEN -- postponed, but its result ends that sooner
            e.timer_at := clock_timestamp() + '5 minutes';
        ELSE
            e.due_at := clock_timestamp();
        END IF;
    END IF;
    RETURN turnlog._in_turn(e, turn);
END
$$;

-- Hides what a turn's end left behind: its notice, its unfinished text, and the reply that was no answer.
CREATE FUNCTION turnlog._clear_for_retry(turn turnlog.turns, for_tenant text) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    task text := turn.task_id;
    last turnlog.trace_events := turnlog._event_at(task, (turnlog._last_message(task, turn.turn_no)).seq);
    left_over bigint;
BEGIN
    FOR left_over IN
        SELECT t.position FROM turnlog.transcript t
        WHERE t.task_id = task
          AND t.position > turnlog._position_of(turn.turn_no) AND t.position < turnlog._position_of(turn.turn_no + 1)
          AND (t.status = 'notice' OR t.status = 'interrupted' AND t.position > last.step)
        ORDER BY t.position
    LOOP
        INSERT INTO turnlog.trace_events (task_id, event_type, turn_id, row_position, trusted, tenant)
        VALUES (task, 'discarded', turn.turn_id, left_over, true, for_tenant);
    END LOOP;
    IF last.no_answer IS NOT NULL AND NOT turnlog._is_hidden(task, last.step, last.seq, turnlog._last_seq(task)) THEN
        PERFORM turnlog.retract(task, last.seq, for_tenant);
    END IF;
END
$$;

-- Whether the whole turn has been dispatched since it opened or was last retried, so any of its calls may have run.
CREATE FUNCTION turnlog._was_dispatched(turn turnlog.turns) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
DECLARE
    task text := turn.task_id;
    since int := coalesce(turn.retried_seq, turn.seq);
BEGIN
    RETURN EXISTS (SELECT FROM turnlog.trace_events e WHERE e.task_id = task AND e.seq > since
                   AND e.turn_no = turn.turn_no AND e.event_type = 'delivery_dispatched');
END
$$;

CREATE FUNCTION turnlog.retry(task_id text, tenant text DEFAULT NULL) RETURNS turnlog.receipt
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    head turnlog.task_heads := turnlog._lock_existing(task_id, tenant);
    turn turnlog.turns := turnlog._last_shown_turn(head);
    receipt turnlog.receipt;
BEGIN
    IF turn.ending IS NULL AND turn.retried_seq IS NOT NULL THEN
        RETURN turnlog._receipt_of(turnlog._event_at(task_id, turn.retried_seq));
    ELSIF (turn.ending IN ('failed', 'cancelled') AND turn.turn_no > 0) IS NOT TRUE THEN
        PERFORM turnlog._refuse('wrong_state',
            format('the last turn of task %s has neither failed nor been cancelled', task_id));
    ELSIF turnlog._lacks_question(turn) THEN
        PERFORM turnlog._refuse('wrong_state',
            format('the question of turn %s of task %s was removed', turn.turn_id, task_id));
    END IF;
    PERFORM turnlog._clear_for_retry(turn, head.tenant);
    IF turnlog._was_dispatched(turn) THEN
        PERFORM turnlog._answer_as_lost(head, c) FROM turnlog._unanswered_calls(turn) c
        WHERE c.handed_seq IS NULL AND NOT turnlog._is_undecided(c);
    END IF;
    INSERT INTO turnlog.trace_events AS e (task_id, event_type, turn_id, trusted, tenant)
    VALUES (task_id, 'turn_retried', turn.turn_id, true, head.tenant)
    RETURNING e.task_id, e.turn_id, e.seq, e.seq INTO receipt;
    RETURN receipt;
END
$$;

COMMENT ON FUNCTION turnlog.retry IS
    'Takes up the last turn where it stopped, if it failed or was cancelled. Its results stay, and its notice goes.';
