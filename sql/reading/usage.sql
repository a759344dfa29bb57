-- A report in meta need not be in its message's format, so the format that reads the most of it counts it.
-- A definer only so that the readers of a view need no rights on its helpers: it reads no table.
-- It spells its columns out, because Citus takes a view that reads them from a type for a cycle.
CREATE FUNCTION turnlog._counts_of(
    usage json, format text, in_meta boolean, OUT input_tokens bigint, OUT output_tokens bigint,
    OUT cached_tokens bigint, OUT cache_write_tokens bigint, OUT reasoning_tokens bigint
) LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    counts turnlog.token_counts := CASE WHEN NOT in_meta THEN turnlog._tokens(format, usage) END;
BEGIN
    IF counts.input_tokens IS NULL THEN
        SELECT t.* INTO counts FROM unnest(turnlog._formats()) AS name, turnlog._tokens(name, usage) t
        ORDER BY num_nulls(t.input_tokens, t.output_tokens, t.cached_tokens, t.cache_write_tokens, t.reasoning_tokens),
                 name IS DISTINCT FROM format, t.input_tokens DESC LIMIT 1;
    END IF;
    input_tokens := counts.input_tokens;
    output_tokens := counts.output_tokens;
    cached_tokens := counts.cached_tokens;
    cache_write_tokens := counts.cache_write_tokens;
    reasoning_tokens := counts.reasoning_tokens;
END
$$;

-- The responses of every task. Those of a task that finish_upgrade has yet to reach are read from its log.
CREATE VIEW turnlog._every_usage AS
SELECT u.task_id, u.seq, u.turn_id, u.model, c.input_tokens, c.output_tokens, u.usage, u.created_at, u.tenant,
       c.cached_tokens, c.cache_write_tokens, c.reasoning_tokens, u.owner, u.day, u.root_task_id
FROM (
    SELECT r.*, h.owner, coalesce(h.root_task, h.task_id) AS root_task_id
    FROM turnlog.usage_reports r
    JOIN turnlog.task_heads h ON h.task_id = r.task_id AND h.tenant = r.tenant AND NOT h.erased
    WHERE (r.task_id > (SELECT after_task FROM turnlog.upgrade_progress)
           AND r.task_id <= (SELECT through_task FROM turnlog.upgrade_progress)) IS NOT TRUE
    UNION ALL
    SELECT * FROM turnlog._logged_usage
    WHERE task_id > (SELECT after_task FROM turnlog.upgrade_progress)
      AND task_id <= (SELECT through_task FROM turnlog.upgrade_progress)
      AND EXISTS (SELECT 1 FROM turnlog.upgrade_progress)
) u, turnlog._counts_of(u.usage, u.format, u.in_meta) c;

-- What is left of the conversations that are gone, in the same columns.
CREATE VIEW turnlog._past_usage AS
SELECT NULL::text COLLATE "C" AS task_id, NULL::int AS seq, NULL::text COLLATE "C" AS turn_id, model, input_tokens,
       output_tokens, NULL::json AS usage, day::timestamp AT TIME ZONE 'UTC' AS created_at, tenant, cached_tokens,
       cache_write_tokens, reasoning_tokens, NULL::text AS owner, day, NULL::text COLLATE "C" AS root_task_id
FROM turnlog.kept_usage;

CREATE OR REPLACE VIEW turnlog.usage WITH (security_barrier) AS
SELECT * FROM (TABLE turnlog._every_usage UNION ALL TABLE turnlog._past_usage) AS u
WHERE tenant = turnlog.current_tenant();

COMMENT ON VIEW turnlog.usage IS
    'Model and tokens of each response, whole or reported in meta. Sum it by owner, model or day (UTC).';
COMMENT ON COLUMN turnlog.usage.task_id IS
    'NULL in the sums that deleted conversations leave, which have only a tenant, a day and a model.';
COMMENT ON COLUMN turnlog.usage.input_tokens IS
    'All of the prompt: cached_tokens and cache_write_tokens are part of it.';
COMMENT ON COLUMN turnlog.usage.output_tokens IS 'All of the reply: reasoning_tokens are part of it.';
COMMENT ON COLUMN turnlog.usage.root_task_id IS 'The conversation that a sub-agent works for; else task_id.';

CREATE OR REPLACE VIEW turnlog.all_usage AS
TABLE turnlog._every_usage UNION ALL TABLE turnlog._past_usage;

COMMENT ON VIEW turnlog.all_usage IS 'turnlog.usage of every tenant, for turnlog_admin.';

CREATE FUNCTION turnlog.list_usage(task_id text, tenant text DEFAULT NULL) RETURNS SETOF turnlog._every_usage
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    task text;
BEGIN
    tenant := turnlog.current_tenant(tenant);
    FOREACH task IN ARRAY turnlog._family(task_id) LOOP
        RETURN QUERY SELECT u.* FROM turnlog._every_usage u WHERE u.task_id = task AND u.tenant = tenant ORDER BY u.seq;
    END LOOP;
END
$$;

COMMENT ON FUNCTION turnlog.list_usage IS 'turnlog.usage of one task in order, and then of its sub-agents.';
