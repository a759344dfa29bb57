-- A deleted task keeps one event, so that its seqs, and with them its attempts and cursors, and its turns' numbers
-- go on and never repeat. Of the ids that callers chose it keeps hashes, and its tenant keeps its token counts.
-- Nothing else is left.

CREATE FUNCTION turnlog._retire_ids(task text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO turnlog.retired_ids (task_id, key)
    SELECT e.task_id, turnlog._retired_key('event', e.event_id) FROM turnlog.trace_events e
    WHERE e.task_id = task AND e.event_id IS NOT NULL ON CONFLICT DO NOTHING;
    INSERT INTO turnlog.retired_ids (task_id, key)
    SELECT t.task_id, turnlog._retired_key('turn', t.turn_id) FROM turnlog.turns t
    WHERE t.task_id = task AND t.turn_no > 0 ON CONFLICT DO NOTHING;
END
$$;

-- Before a task's usage goes with it.
CREATE FUNCTION turnlog._keep_usage(task text) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    total turnlog.kept_usage;
BEGIN
    FOR total IN
        SELECT sum(input_tokens), sum(output_tokens), sum(cached_tokens), sum(cache_write_tokens),
               sum(reasoning_tokens), day, tenant, model
        FROM turnlog._every_usage WHERE task_id = task GROUP BY day, tenant, model
    LOOP
        INSERT INTO turnlog.kept_usage VALUES (total.*);
    END LOOP;
END
$$;

-- Returns whether the task held anything.
CREATE FUNCTION turnlog._delete_one(head turnlog.task_heads) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    task text := head.task_id;
    latest int := greatest((turnlog._turn_at(task, NULL)).turn_no, head.deleted_turns);
    tombstone int;
BEGIN
    IF head.erased OR turnlog._last_seq(task) = head.deleted_seq THEN
        RETURN false;
    END IF;
    PERFORM turnlog._retire_ids(task), turnlog._keep_usage(task);
    INSERT INTO turnlog.trace_events AS e (task_id, event_type, turn_id, trusted, last_turn, tenant)
    VALUES (task, 'deleted', '~0', true, latest, head.tenant) RETURNING e.seq INTO tombstone;
    DELETE FROM turnlog.trace_events e WHERE e.task_id = task AND e.seq < tombstone;
    PERFORM turnlog._delete_projections(task, NULL);
    PERFORM turnlog._add_turn(turnlog._turn_zero(task));
    RETURN true;
END
$$;

CREATE FUNCTION turnlog._delete_family(task text) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    head turnlog.task_heads;
    deleted boolean := false;
BEGIN
    PERFORM turnlog._abandon_errand(task);
    FOREACH head IN ARRAY turnlog._lock_family(task) LOOP
        deleted := turnlog._delete_one(head) OR deleted;
    END LOOP;
    RETURN deleted;
END
$$;

CREATE FUNCTION turnlog.delete(task_id text, tenant text DEFAULT NULL) RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF (turnlog._read_head(task_id, tenant)).erased IS NOT FALSE THEN
        RETURN false;
    END IF;
    RETURN turnlog._delete_family(task_id);
END
$$;

COMMENT ON FUNCTION turnlog.delete IS
    'Removes a conversation and its sub-agents for good, and returns whether there was one. Its id can start again.';
