-- For frameworks that treat a conversation as a list. Each hides under the task's lock, so two callers never race.

CREATE FUNCTION turnlog.pop(task_id text, tenant text DEFAULT NULL) RETURNS SETOF turnlog.event
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp ROWS 1 AS $$
DECLARE
    last turnlog.event;
BEGIN
    IF (turnlog._read_head(task_id, tenant)).erased IS FALSE THEN
        PERFORM turnlog._lock_task(task_id, turnlog.current_tenant(tenant));
        FOR last IN SELECT * FROM turnlog.history(task_id, 1, tenant) LOOP
            PERFORM turnlog.retract(task_id, last.seq, tenant);
            RETURN NEXT last;
        END LOOP;
    END IF;
END
$$;

COMMENT ON FUNCTION turnlog.pop IS 'Retracts the last message of history and returns it. No row if there is none.';

-- Turn 0 cannot be rewound, so its messages are retracted. One rewind covers the other turns.
CREATE FUNCTION turnlog.clear(task_id text, tenant text DEFAULT NULL) RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    head turnlog.task_heads := turnlog._read_head(task_id, tenant);
    first_turn text;
    seqs int[];
BEGIN
    IF head.erased IS NOT FALSE THEN
        RETURN false;
    END IF;
    head := turnlog._lock_task(task_id, head.tenant);
    seqs := ARRAY(SELECT e.seq FROM turnlog._standing_events e
                  WHERE e.task_id = task_id AND e.step < turnlog._position_of(1) AND e.role IS NOT NULL ORDER BY e.seq);
    PERFORM turnlog.retract(task_id, seq, tenant) FROM unnest(seqs) AS seq;
    SELECT t.turn_id INTO first_turn FROM turnlog.turns t
    WHERE t.task_id = task_id AND t.turn_no > 0 AND NOT turnlog._is_rewound(t.turn_no, head.hidden)
    ORDER BY t.turn_no LIMIT 1;
    IF FOUND THEN
        PERFORM turnlog.append_event(task_id, 'rewound', json_build_object('turn_id', first_turn, 'cleared', true),
                                     tenant => tenant);
    END IF;
    RETURN first_turn IS NOT NULL OR seqs <> '{}';
END
$$;

COMMENT ON FUNCTION turnlog.clear IS 'Hides every message, and returns whether there was any. The log keeps them.';
