-- What an event says of its cost. Where both have a value, meta wins over the response.
CREATE FUNCTION turnlog.report_of(format text, response json, meta json) RETURNS turnlog.usage_report
LANGUAGE plpgsql STABLE AS $$
DECLARE
    own turnlog.usage_report := turnlog.report(format, turnlog.readable(response));
BEGIN
    meta := turnlog.readable(meta);
    IF meta ->> 'repeated' = 'true' THEN -- it was paid for once
        RETURN NULL;
    END IF;
    RETURN ROW(coalesce(meta ->> 'response_id', nullif(own.response_id, '')), coalesce(meta ->> 'model', own.model),
               CASE 'object' WHEN json_typeof(meta -> 'usage') THEN meta -> 'usage'
                             WHEN json_typeof(own.usage) THEN own.usage END);
END
$$;

-- A report in meta need not be in its message's format, so the format that reads the most of it counts it.
CREATE FUNCTION turnlog.best_counts(usage json, preferred text) RETURNS turnlog.token_counts
LANGUAGE plpgsql STABLE AS $$
DECLARE
    best turnlog.token_counts;
BEGIN
    SELECT t.* INTO best FROM unnest(turnlog.formats()) AS name, turnlog.tokens(name, usage) t
    ORDER BY num_nulls(t.input_tokens, t.output_tokens, t.cached_tokens, t.cache_write_tokens, t.reasoning_tokens),
             name IS DISTINCT FROM preferred, t.input_tokens DESC LIMIT 1;
    RETURN best;
END
$$;

-- A definer only so that the readers of a view need no rights on its helpers: it reads no table.
-- It spells its columns out, because Citus takes a view that reads them from those two types for a cycle.
CREATE FUNCTION turnlog.usage_of(
    format text, response json, meta json, OUT response_id text, OUT model text, OUT usage json,
    OUT input_tokens bigint, OUT output_tokens bigint, OUT cached_tokens bigint, OUT cache_write_tokens bigint,
    OUT reasoning_tokens bigint
) LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    report turnlog.usage_report := turnlog.report_of(format, response, meta);
    counts turnlog.token_counts;
BEGIN
    IF report.usage IS NOT NULL AND meta IS NULL THEN
        counts := turnlog.tokens(format, report.usage);
    END IF;
    IF report.usage IS NOT NULL AND counts.input_tokens IS NULL THEN
        counts := turnlog.best_counts(report.usage, coalesce(format, turnlog.readable(meta) ->> 'format'));
    END IF;
    SELECT report.*, counts.*
    INTO response_id, model, usage, input_tokens, output_tokens, cached_tokens, cache_write_tokens, reasoning_tokens;
END
$$;

-- Whether a message may be a provider's whole response.
CREATE FUNCTION turnlog.may_report(role text, plain boolean, wire text) RETURNS boolean
LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN wire IS NOT NULL OR role = 'assistant' AND plain IS NULL;

-- Hidden messages count, because they were paid for. A fork's copies do not. Of the events of a task that report one
-- response, the last counts. The window is also by what a reader filters on, so that the filter comes first.
CREATE VIEW turnlog.every_usage AS
SELECT task_id, seq, turn_id, model, input_tokens, output_tokens, usage, created_at,
       tenant, cached_tokens, cache_write_tokens, reasoning_tokens, owner,
       (created_at AT TIME ZONE 'UTC')::date AS day, root_task_id
FROM (
    SELECT e.task_id, e.seq, e.turn_id, e.created_at, h.tenant, h.owner, u.*,
           coalesce(h.root_task, h.task_id) AS root_task_id,
           max(e.seq) OVER (PARTITION BY e.task_id, h.tenant, h.owner, coalesce(h.root_task, h.task_id),
                                         u.response_id) AS last_report
    FROM turnlog.trace_events e
    JOIN turnlog.task_heads h ON h.task_id = e.task_id AND NOT h.erased
    CROSS JOIN LATERAL turnlog.usage_of(
        e.format, CASE WHEN turnlog.may_report(e.role, e.plain, e.wire) THEN e.data END, e.meta) u
    WHERE e.copied IS NULL AND (turnlog.may_report(e.role, e.plain, e.wire) OR e.meta IS NOT NULL)
      AND u.usage IS NOT NULL
) reported
WHERE response_id IS NULL OR seq = last_report;

CREATE OR REPLACE VIEW turnlog.usage WITH (security_barrier) AS
SELECT * FROM turnlog.every_usage WHERE tenant = turnlog.current_tenant();

COMMENT ON VIEW turnlog.usage IS
    'Model and tokens of each response, whole or reported in meta. Sum it by owner, model or day (UTC).';
COMMENT ON COLUMN turnlog.usage.input_tokens IS
    'All of the prompt: cached_tokens and cache_write_tokens are part of it.';
COMMENT ON COLUMN turnlog.usage.output_tokens IS 'All of the reply: reasoning_tokens are part of it.';
COMMENT ON COLUMN turnlog.usage.root_task_id IS 'The conversation that a sub-agent works for; else task_id.';

CREATE OR REPLACE VIEW turnlog.all_usage AS
SELECT * FROM turnlog.every_usage;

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

-- A trace, so it needs no lease and no open turn. A response that has an id is its own retry key.
CREATE FUNCTION turnlog.record_usage(
    task_id text, response json, format text DEFAULT NULL, turn_id text DEFAULT NULL, event_id text DEFAULT NULL,
    meta json DEFAULT NULL, tenant text DEFAULT NULL
) RETURNS turnlog.receipt
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    report turnlog.usage_report;
BEGIN
    format := turnlog.known_format(format);
    IF json_typeof(response) = 'array' THEN -- the chunks of a stream
        response := turnlog.receive(format, response);
    END IF;
    PERFORM turnlog.check_payload('a response', response, false), turnlog.check_payload('meta', meta, false);
    report := turnlog.report_of(format, response, meta);
    IF report.usage IS NULL THEN
        PERFORM turnlog.refuse('invalid_input', format('this is no whole %s response: it reports no usage', format));
    END IF;
    meta := turnlog.with_keys(to_json(report), json_build_object('format', format)::text);
    IF event_id IS NULL AND report.response_id IS NOT NULL THEN
        event_id := 'turnlog.usage:' || encode(turnlog.digest('trace.usage', turn_id, '{}', meta), 'hex');
    END IF;
    RETURN turnlog.append_event(task_id, 'trace.usage', '{}', turn_id, event_id, meta => meta, tenant => tenant);
END
$$;

COMMENT ON FUNCTION turnlog.record_usage IS
    'Keeps what a response cost and none of its text, for a reply that was refused or is not to be stored.';
