-- A sub-agent whose parent waits is on an errand: when it has nothing left to do, its outcome answers that call.

CREATE FUNCTION turnlog._may_end_errand(event_type text, ending text) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN ending IS NOT NULL OR turnlog._changes_branch(event_type);

-- The last reply of a turn as the user sees it, so through the gate. It is cut to stay within an event's size.
CREATE FUNCTION turnlog._last_reply(turn turnlog.turns) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    task text := turn.task_id;
BEGIN
    RETURN (SELECT left(m.content, 8000000) FROM turnlog._every_message m
            WHERE m.task_id = task AND m.role = 'assistant'
              AND m.position > turnlog._position_of(turn.turn_no)
                  AND m.position < turnlog._position_of(turn.turn_no + 1)
            ORDER BY m.position DESC LIMIT 1);
END
$$;

-- Whether a result that is still to come will open another turn.
CREATE FUNCTION turnlog._awaits_late_results(head turnlog.task_heads) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (
        SELECT FROM turnlog._unanswered_calls(head.task_id, range_merge(turnlog._every_position())) c
        WHERE c.handed_seq IS NOT NULL AND NOT c.step <@ head.hidden
          AND (turnlog._turn_at(c.task_id, turnlog._turn_of(c.step))).delivery_status = 'completed');
END
$$;

-- Both tasks are locked. Of a failure, the parent's model is told what the child's would be.
CREATE FUNCTION turnlog._report_to_parent(child turnlog.task_heads) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    task text := child.task_id;
    turn turnlog.turns := turnlog._last_shown_turn(child);
    failure json := turnlog._readable((turnlog._event_at(task, turn.moved_seq)).data);
BEGIN
    IF turn.ending IS NULL AND turn.turn_no > 0 OR EXISTS (SELECT 1 FROM turnlog._queued_turns q WHERE q.task_id = task)
    THEN
        RETURN;
    ELSIF turn.ending = 'completed' AND turnlog._awaits_late_results(child) THEN
        RETURN;
    END IF;
    PERFORM turnlog._answer_if_open(turnlog._lock_task(child.parent_task, NULL), child.parent_call, CASE turn.ending
        WHEN 'completed' THEN coalesce(turnlog._last_reply(turn), 'The sub-agent finished without a reply.')
        WHEN 'failed' THEN format('The sub-agent failed: step=%s; reason=%s',
                                  coalesce(failure ->> 'step', 'unknown'), coalesce(failure ->> 'reason', 'unknown'))
        ELSE 'The sub-agent was cancelled.' END, turn.ending IS DISTINCT FROM 'completed');
END
$$;

-- For what must reach from a sub-agent to the call that waits for it. Call it before locking the child.
CREATE FUNCTION turnlog._lock_waiting_parent(task text, OUT parent turnlog.task_heads, OUT call text)
LANGUAGE plpgsql AS $$
DECLARE
    parent_task text;
BEGIN
    SELECT h.parent_task, h.parent_call INTO parent_task, call FROM turnlog.task_heads h
    WHERE h.task_id = task AND h.parent_waits;
    IF FOUND THEN
        parent := turnlog._lock_task(parent_task, NULL);
    END IF;
END
$$;

-- Before a sub-agent is deleted by itself.
CREATE FUNCTION turnlog._abandon_errand(task text) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    waiting record := turnlog._lock_waiting_parent(task);
BEGIN
    IF waiting.call IS NOT NULL THEN
        PERFORM turnlog._answer_if_open(waiting.parent, waiting.call, 'The sub-agent was deleted.', true);
    END IF;
END
$$;
