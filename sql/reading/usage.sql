-- The model and usage that an event reports. Where both have one, meta wins over data.
-- A definer only so that the readers of a view need no rights on its helpers: it reads no table.
CREATE FUNCTION turnlog.usage_of(data json, meta json, OUT model text, OUT usage json)
LANGUAGE plpgsql IMMUTABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    source json;
BEGIN
    FOREACH source IN ARRAY ARRAY[turnlog.readable(data), turnlog.readable(meta)] LOOP
        model := coalesce(source ->> 'model', model);
        usage := CASE WHEN json_typeof(source -> 'usage') = 'object' THEN source -> 'usage' ELSE usage END;
    END LOOP;
END
$$;

-- NULL for anything but a plain count, so that a malformed report cannot break the view.
CREATE FUNCTION turnlog.token_count(reported text) RETURNS bigint
LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN substring(reported FROM '^[0-9]{1,15}$')::bigint;

-- Hidden messages count, because they were paid for. A fork's copies do not.
CREATE VIEW turnlog.every_usage AS
SELECT e.task_id, e.seq, e.turn_id, u.model,
       turnlog.token_count(coalesce(u.usage ->> 'input_tokens', u.usage ->> 'prompt_tokens')) AS input_tokens,
       turnlog.token_count(coalesce(u.usage ->> 'output_tokens', u.usage ->> 'completion_tokens')) AS output_tokens,
       u.usage, e.created_at, e.tenant
FROM turnlog.trace_events e
JOIN turnlog.task_heads h ON h.task_id = e.task_id AND NOT h.erased
CROSS JOIN LATERAL turnlog.usage_of(CASE WHEN e.wire IS NOT NULL THEN e.data END, e.meta) u
WHERE e.copied IS NULL AND (e.wire IS NOT NULL OR e.meta IS NOT NULL) AND u.usage IS NOT NULL;

CREATE OR REPLACE VIEW turnlog.usage WITH (security_barrier) AS
SELECT * FROM turnlog.every_usage WHERE tenant = turnlog.current_tenant();

COMMENT ON VIEW turnlog.usage IS
    'Model and tokens of each event that reports them, in a whole response or in meta. Sum it.';

CREATE FUNCTION turnlog.list_usage(task_id text, tenant text DEFAULT NULL) RETURNS SETOF turnlog.every_usage
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
BEGIN
    tenant := turnlog.current_tenant(tenant);
    RETURN QUERY SELECT u.* FROM turnlog.every_usage u WHERE u.task_id = task_id AND u.tenant = tenant ORDER BY u.seq;
END
$$;

COMMENT ON FUNCTION turnlog.list_usage IS 'turnlog.usage of one task, in order.';
