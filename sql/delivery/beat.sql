-- One statement for all the turns that a worker holds. It takes only locks that are free, so it waits for nobody and
-- can be part of no deadlock, in whatever order the turns come.

CREATE TYPE turnlog.setback AS (task_id text, attempt int, outcome text, problem text);

COMMENT ON TYPE turnlog.setback IS 'A turn whose beat did not go through. outcome is lost, locked or refused.';

-- Renews a turn's lease once a third of that has passed. If that is due, or it has deltas to store, this takes the
-- task's lock. Returns why the turn can go no further, if it cannot.
CREATE FUNCTION turnlog._keep_lease(task text, holder int, lease interval, for_tenant text, has_deltas boolean)
RETURNS text
LANGUAGE plpgsql AS $$
DECLARE
    head turnlog.task_heads := CASE WHEN has_deltas THEN turnlog._try_lock(task) END;
    due_before timestamptz := clock_timestamp() + lease * 2 / 3;
    is_due boolean;
BEGIN
    IF head.tenant = for_tenant AND head.ready_at >= due_before THEN
        RETURN NULL; -- a fresh lease. If it is somebody else's, the trigger refuses the deltas
    END IF;
    SELECT t.due_at < due_before INTO is_due FROM turnlog.turns t
    WHERE t.task_id = task
      AND t.turn_no = (SELECT h.live_turn FROM turnlog.task_heads h
                       WHERE h.task_id = task AND h.tenant = for_tenant AND NOT h.erased)
      AND NOT turnlog._is_closed_to(holder, t.attempt, t.delivery_status, t.due_at, t.ending);
    IF NOT FOUND THEN
        RETURN 'lost';
    ELSIF NOT (has_deltas OR is_due) THEN
        RETURN NULL;
    ELSIF (turnlog._try_lock(task)).task_id IS NULL THEN
        RETURN 'locked';
    ELSIF is_due THEN
        INSERT INTO turnlog.trace_events (task_id, event_type, data, attempt, tenant)
        VALUES (task, 'delivery_renewed', json_build_object('lease', extract(epoch FROM lease)), holder, for_tenant);
    END IF;
    RETURN NULL;
END
$$;

-- Stores one turn's deltas, and keeps its lease. NULL if all is well.
CREATE FUNCTION turnlog._beat_turn(entry json, lease interval, for_tenant text) RETURNS turnlog.setback
LANGUAGE plpgsql AS $$
DECLARE
    readable json := turnlog._readable(entry);
    task text := readable ->> 'task_id';
    holder int := turnlog._whole_number(readable, 'attempt');
    size int := coalesce(json_array_length(readable -> 'deltas'), 0);
    shielded json := turnlog._shielded(entry::text)::json; -- so a NUL or half a surrogate pair is stored as sent
    given_meta json := CASE WHEN readable ->> 'meta' IS NOT NULL
        THEN turnlog._unshielded((shielded -> 'meta')::text)::json END;
    cursor text := readable ->> 'seen';
    outcome text;
    delta json;
    request json;
BEGIN
    IF task IS NULL OR holder IS NULL THEN
        PERFORM turnlog._refuse('invalid_input', 'each turn of a beat needs a "task_id" and an "attempt"');
    ELSIF size > 10000 THEN
        PERFORM turnlog._refuse('too_large', 'a turn of a beat has more than 10000 deltas');
    END IF;
    for_tenant := coalesce(readable ->> 'tenant', for_tenant);
    outcome := turnlog._keep_lease(task, holder, lease, for_tenant, size > 0);
    IF outcome IS NOT NULL THEN
        RETURN ROW(task, holder, outcome, NULL::text);
    END IF;
    FOREACH delta IN ARRAY turnlog._elements(shielded -> 'deltas') LOOP
        delta := turnlog._unshielded(delta::text)::json;
        IF cursor IS NOT NULL THEN -- only a delta that may begin a stream names the request
            request := CASE WHEN (turnlog._whole_number(turnlog._readable(delta), 'offset') > 0) IS NOT TRUE
                            THEN cursor::json END;
        END IF;
        INSERT INTO turnlog.trace_events (task_id, event_type, data, attempt, meta, tenant, seen)
        VALUES (task, 'delta', delta, holder, given_meta, for_tenant, request);
    END LOOP;
    RETURN NULL;
END
$$;

-- The same in a subtransaction. A turn whose deltas are refused still has its lease renewed.
CREATE FUNCTION turnlog._beat_turn_apart(entry json, lease interval, for_tenant text) RETURNS turnlog.setback
LANGUAGE plpgsql AS $$
DECLARE
    readable json := turnlog._readable(entry);
    setback turnlog.setback;
BEGIN
    RETURN turnlog._beat_turn(entry, lease, for_tenant);
EXCEPTION WHEN SQLSTATE 'TL000' OR data_exception OR program_limit_exceeded THEN -- TL000 is any of turnlog's own
    IF readable -> 'deltas' IS NOT NULL THEN
        setback := turnlog._beat_turn_apart(turnlog._without_keys(readable, '{deltas}'), lease, for_tenant);
    END IF;
    IF setback.outcome = 'lost' THEN
        RETURN setback;
    END IF;
    RETURN ROW(readable ->> 'task_id', substring(readable ->> 'attempt' FROM '^[0-9]{1,9}$')::int,
               CASE WHEN SQLSTATE IN ('TL005', 'TL006', 'TL010') THEN 'lost' ELSE 'refused' END, SQLERRM);
END
$$;

CREATE FUNCTION turnlog.beat(turns json, lease interval DEFAULT '1 minute', tenant text DEFAULT NULL)
RETURNS SETOF turnlog.setback
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    entry json;
    setbacks turnlog.setback[];
BEGIN
    IF json_typeof(turns) IS DISTINCT FROM 'array' OR (lease > '0') IS NOT TRUE THEN
        PERFORM turnlog._refuse('invalid_input', 'beat takes a JSON array of turns, and a positive lease');
    END IF;
    tenant := turnlog.current_tenant(tenant);
    BEGIN -- All the turns share one subtransaction, unless something is refused.
        FOR entry IN SELECT json_array_elements(turns) LOOP
            setbacks := setbacks || turnlog._beat_turn(entry, lease, tenant);
        END LOOP;
    EXCEPTION WHEN SQLSTATE 'TL000' OR data_exception OR program_limit_exceeded THEN
        setbacks := '{}';
        FOR entry IN SELECT json_array_elements(turns) LOOP
            setbacks := setbacks || turnlog._beat_turn_apart(entry, lease, tenant);
        END LOOP;
    END;
    RETURN QUERY SELECT s.* FROM unnest(setbacks) s WHERE s.outcome IS NOT NULL;
END
$$;

COMMENT ON FUNCTION turnlog.beat IS
    'Stores the deltas of many claimed turns and renews the leases that are due. '
    'Returns those that are lost, locked or refused.';
