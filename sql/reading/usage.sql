-- The responses of every task. Those of a task that finish_upgrade has yet to reach are read from its log.
CREATE VIEW turnlog.every_usage AS
SELECT u.task_id, u.seq, u.turn_id, u.model, u.input_tokens, u.output_tokens, u.usage, u.created_at, u.tenant,
       u.cached_tokens, u.cache_write_tokens, u.reasoning_tokens, h.owner, u.day,
       coalesce(h.root_task, h.task_id) AS root_task_id
FROM turnlog.usage_reports u JOIN turnlog.task_heads h ON h.task_id = u.task_id AND h.tenant = u.tenant AND NOT h.erased
WHERE (u.task_id > (SELECT after_task FROM turnlog.upgrade_progress)
       AND u.task_id <= (SELECT through_task FROM turnlog.upgrade_progress)) IS NOT TRUE
UNION ALL
SELECT task_id, seq, turn_id, model, input_tokens, output_tokens, usage, created_at, tenant,
       cached_tokens, cache_write_tokens, reasoning_tokens, owner, day, root_task_id
FROM turnlog.logged_usage
WHERE task_id > (SELECT after_task FROM turnlog.upgrade_progress)
  AND task_id <= (SELECT through_task FROM turnlog.upgrade_progress)
  AND EXISTS (SELECT FROM turnlog.upgrade_progress);

-- What is left of the conversations that are gone, in the same columns.
CREATE VIEW turnlog.past_usage AS
SELECT NULL::text COLLATE "C" AS task_id, NULL::int AS seq, NULL::text COLLATE "C" AS turn_id, model, input_tokens,
       output_tokens, NULL::json AS usage, day::timestamp AT TIME ZONE 'UTC' AS created_at, tenant, cached_tokens,
       cache_write_tokens, reasoning_tokens, NULL::text AS owner, day, NULL::text COLLATE "C" AS root_task_id
FROM turnlog.kept_usage;

CREATE OR REPLACE VIEW turnlog.usage WITH (security_barrier) AS
SELECT * FROM (TABLE turnlog.every_usage UNION ALL TABLE turnlog.past_usage) AS u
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
TABLE turnlog.every_usage UNION ALL TABLE turnlog.past_usage;

COMMENT ON VIEW turnlog.all_usage IS 'turnlog.usage of every tenant, for turnlog_admin.';

CREATE FUNCTION turnlog.list_usage(task_id text, tenant text DEFAULT NULL) RETURNS SETOF turnlog.every_usage
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    task text;
BEGIN
    tenant := turnlog.current_tenant(tenant);
    FOREACH task IN ARRAY turnlog.family(task_id) LOOP
        RETURN QUERY SELECT u.* FROM turnlog.every_usage u WHERE u.task_id = task AND u.tenant = tenant ORDER BY u.seq;
    END LOOP;
END
$$;

COMMENT ON FUNCTION turnlog.list_usage IS 'turnlog.usage of one task in order, and then of its sub-agents.';
