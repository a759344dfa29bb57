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

-- What a beat says of each turn. The payloads are read shielded, so that a NUL or half a surrogate pair stays as sent.
CREATE FUNCTION turnlog._sent_turns(turns json, for_tenant text)
RETURNS TABLE (task_id text, attempt text, tenant text, seen text, deltas json[], meta json)
LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT t.task_id, t.attempt, coalesce(t.tenant, for_tenant), t.seen,
           coalesce(t.deltas, '{}'), turnlog._unshielded(t.meta::text)::json
    FROM ROWS FROM (
        json_to_recordset(turnlog._readable(turns)) AS (task_id text, attempt text, tenant text, seen text),
        json_to_recordset(turnlog._shielded(turns::text)::json) AS (deltas json[], meta json)) t;
END;

CREATE TYPE turnlog.sent_delta AS (task_id text, attempt int, tenant text, data json, meta json, seen json);

-- One INSERT for all, since to start one costs as much as a row.
-- Without RETURNING, Citus would send the rows by COPY, which loses a refusal's SQLSTATE.
CREATE FUNCTION turnlog._store_deltas(deltas turnlog.sent_delta[]) RETURNS SETOF int
LANGUAGE plpgsql AS $$
BEGIN
    RETURN QUERY INSERT INTO turnlog.trace_events (task_id, attempt, tenant, data, meta, seen, event_type)
    SELECT d.*, 'delta' FROM unnest(deltas) d RETURNING seq;
END
$$;

-- Keeps these turns' leases, and stores their deltas. Returns the setbacks, or NULL if there are none.
CREATE FUNCTION turnlog._beat_turns(turns json, lease interval, for_tenant text) RETURNS turnlog.setback[]
LANGUAGE plpgsql AS $$
DECLARE
    turn record;
    holder int;
    outcome text;
    delta json;
    request json;
    deltas turnlog.sent_delta[];
    setbacks turnlog.setback[];
BEGIN
    FOR turn IN SELECT * FROM turnlog._sent_turns(turns, for_tenant) LOOP
        IF turn.task_id IS NULL OR (turn.attempt ~ '^[0-9]{1,9}$') IS NOT TRUE THEN
            PERFORM turnlog._refuse('invalid_input',
                'each turn of a beat needs a "task_id", and a whole number as its "attempt"');
        ELSIF cardinality(turn.deltas) > 10000 THEN
            PERFORM turnlog._refuse('too_large', 'a turn of a beat has more than 10000 deltas');
        END IF;
        holder := turn.attempt;
        outcome := turnlog._keep_lease(turn.task_id, holder, lease, turn.tenant, cardinality(turn.deltas) > 0);
        IF outcome IS NOT NULL THEN
            setbacks := setbacks || ROW(turn.task_id, holder, outcome, NULL)::turnlog.setback;
            CONTINUE;
        END IF;
        FOREACH delta IN ARRAY turn.deltas LOOP
            delta := turnlog._unshielded(delta::text)::json;
            request := CASE WHEN turn.seen IS NULL OR turnlog._whole_number(turnlog._readable(delta), 'offset') > 0
                            THEN NULL ELSE turn.seen::json END; -- only a delta that may begin a stream names it
            deltas := deltas || ROW(turn.task_id, holder, turn.tenant, delta, turn.meta, request)::turnlog.sent_delta;
        END LOOP;
    END LOOP;
    PERFORM turnlog._store_deltas(deltas) WHERE deltas IS NOT NULL;
    RETURN setbacks;
END
$$;

-- The same for one turn, in a subtransaction. If its deltas are refused, it still has its lease renewed.
CREATE FUNCTION turnlog._beat_turn_apart(entry json, lease interval, for_tenant text) RETURNS turnlog.setback
LANGUAGE plpgsql AS $$
DECLARE
    readable json := turnlog._readable(entry);
    setback turnlog.setback;
BEGIN
    RETURN (turnlog._beat_turns(
        CASE json_typeof(entry) WHEN 'object' THEN json_build_array(entry) ELSE '[{}]' END, lease, for_tenant))[1];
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
        setbacks := turnlog._beat_turns(turns, lease, tenant);
    EXCEPTION WHEN SQLSTATE 'TL000' OR data_exception OR program_limit_exceeded THEN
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
