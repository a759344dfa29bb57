-- What an event adds to turnlog.usage_reports. The trigger, rebuild and verify share these.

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

-- Whether a message may be a provider's whole response.
CREATE FUNCTION turnlog.may_report(role text, plain boolean, wire text) RETURNS boolean
LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN wire IS NOT NULL OR role = 'assistant' AND plain IS NULL;

-- The cheap test before usage_of. Every provider's key for its report has that word in it.
CREATE FUNCTION turnlog.mentions_usage(response json, meta json) RETURNS boolean
LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN meta::text COLLATE "C" LIKE '%usage%' OR response::text COLLATE "C" LIKE '%usage%';

CREATE FUNCTION turnlog.counts_of(usage json, format text, meta json) RETURNS turnlog.token_counts
LANGUAGE plpgsql STABLE AS $$
DECLARE
    counts turnlog.token_counts;
BEGIN
    IF (meta::text COLLATE "C" LIKE '%"usage"%') IS NOT TRUE THEN
        counts := turnlog.tokens(format, usage);
    END IF;
    IF counts.input_tokens IS NULL THEN
        RETURN turnlog.best_counts(usage, coalesce(format, turnlog.readable(meta) ->> 'format'));
    END IF;
    RETURN counts;
END
$$;

CREATE FUNCTION turnlog.report_key(response_id text, seq int) RETURNS bigint
LANGUAGE sql IMMUTABLE
RETURN coalesce(hashtextextended(response_id, 0), seq);

CREATE FUNCTION turnlog.day_of(at timestamptz) RETURNS date
LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN (at AT TIME ZONE 'UTC')::date;

-- Hidden messages count, because they were paid for. Of a task's events that report one response, the last counts.
CREATE FUNCTION turnlog.project_usage(e turnlog.trace_events) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    report turnlog.usage_report;
    counts turnlog.token_counts;
BEGIN
    IF turnlog.mentions_usage(e.data, e.meta) AND e.event_type <> 'record' AND e.copied IS NULL THEN
        report := turnlog.report_of(
            e.format, CASE WHEN turnlog.may_report(e.role, e.plain, e.wire) THEN e.data END, e.meta);
    END IF;
    IF report.usage IS NULL THEN
        RETURN false;
    END IF;
    counts := turnlog.counts_of(report.usage, e.format, e.meta);
    INSERT INTO turnlog.usage_reports AS u
    VALUES (turnlog.report_key(report.response_id, e.seq), e.created_at, counts.*, e.seq, turnlog.day_of(e.created_at),
            e.task_id, e.turn_id, e.tenant, report.model, report.usage)
    ON CONFLICT DO NOTHING;
    IF NOT FOUND THEN
        DELETE FROM turnlog.usage_reports u
        WHERE u.task_id = e.task_id AND u.key = turnlog.report_key(report.response_id, e.seq) AND u.seq <= e.seq;
        RETURN FOUND AND turnlog.project_usage(e);
    END IF;
    RETURN true;
END
$$;

-- All NULL if there is no report.
-- A definer only so that the readers of a view need no rights on its helpers: it reads no table.
-- It spells its columns out, because Citus takes a view that reads them from a type for a cycle.
CREATE FUNCTION turnlog.usage_of(
    seq int, format text, response json, meta json, OUT key bigint, OUT model text, OUT usage json,
    OUT input_tokens bigint, OUT output_tokens bigint, OUT cached_tokens bigint, OUT cache_write_tokens bigint,
    OUT reasoning_tokens bigint
) LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    report turnlog.usage_report := turnlog.report_of(format, response, meta);
BEGIN
    IF report.usage IS NOT NULL THEN
        SELECT turnlog.report_key(report.response_id, seq), report.model, report.usage, counts.*
        INTO key, model, usage, input_tokens, output_tokens, cached_tokens, cache_write_tokens, reasoning_tokens
        FROM turnlog.counts_of(report.usage, format, meta) AS counts;
    END IF;
END
$$;

-- What turnlog.usage_reports should hold, from the log alone, and whose it is. A fork's copies do not count.
-- The window is also by what a reader filters on, so that the filter comes first.
CREATE VIEW turnlog.logged_usage AS
SELECT * FROM (
    SELECT u.*, e.created_at, e.seq, turnlog.day_of(e.created_at) AS day, e.task_id, e.turn_id, h.tenant, h.owner,
           coalesce(h.root_task, h.task_id) AS root_task_id,
           max(e.seq) OVER (PARTITION BY e.task_id, h.tenant, h.owner, coalesce(h.root_task, h.task_id), u.key) AS last
    FROM turnlog.trace_events e
    JOIN turnlog.task_heads h ON h.task_id = e.task_id AND NOT h.erased
    CROSS JOIN LATERAL turnlog.usage_of(
        e.seq, e.format, CASE WHEN turnlog.may_report(e.role, e.plain, e.wire) THEN e.data END, e.meta) u
    WHERE e.copied IS NULL AND e.event_type <> 'record' AND u.usage IS NOT NULL
      AND turnlog.mentions_usage(CASE WHEN turnlog.may_report(e.role, e.plain, e.wire) THEN e.data END, e.meta)
) reported
WHERE seq = last;

CREATE FUNCTION turnlog.replayed_usage(task text) RETURNS SETOF turnlog.usage_reports
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY
    SELECT key, created_at, input_tokens, output_tokens, cached_tokens, cache_write_tokens, reasoning_tokens, seq, day,
           task_id, turn_id, tenant, model, usage
    FROM turnlog.logged_usage WHERE task_id = task;
END
$$;
