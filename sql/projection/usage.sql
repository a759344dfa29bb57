-- What an event adds to turnlog.usage_reports. The trigger, rebuild and verify share these.

-- What an event says of its cost. Where both have a value, meta wins over the response.
CREATE FUNCTION turnlog._report_of(format text, response json, meta json) RETURNS turnlog.usage_report
LANGUAGE plpgsql STABLE AS $$
DECLARE
    own turnlog.usage_report := turnlog._report(format, turnlog._readable(response));
BEGIN
    IF meta IS NULL AND json_typeof(own.usage) = 'object' THEN
        RETURN own;
    END IF;
    meta := turnlog._readable(meta);
    IF meta ->> 'repeated' = 'true' THEN -- it was paid for once
        RETURN NULL;
    END IF;
    RETURN ROW(coalesce(meta ->> 'response_id', own.response_id), coalesce(meta ->> 'model', own.model),
               CASE 'object' WHEN json_typeof(meta -> 'usage') THEN meta -> 'usage'
                             WHEN json_typeof(own.usage) THEN own.usage END);
END
$$;

-- Whether a message may be a provider's whole response.
CREATE FUNCTION turnlog._may_report(role text, plain boolean, wire text) RETURNS boolean
LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN wire IS NOT NULL OR role = 'assistant' AND plain IS NULL;

-- The cheap test before report_of. Every provider's key for its report has that word in it.
CREATE FUNCTION turnlog._mentions_usage(source json) RETURNS boolean
LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN source::text COLLATE "C" LIKE ANY ('{%usage%, %totalUsage%}');

CREATE FUNCTION turnlog._day_of(at timestamptz) RETURNS date
LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN (at AT TIME ZONE 'UTC')::date;

CREATE FUNCTION turnlog._report_key(response_id text, seq int) RETURNS bigint
LANGUAGE sql IMMUTABLE
RETURN coalesce(hashtextextended(nullif(response_id, ''), 0), seq);

-- Hidden messages count, because they were paid for. Of a task's events that report one response, the last counts.
CREATE FUNCTION turnlog._project_usage(e turnlog.trace_events) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    report turnlog.usage_report := CASE WHEN turnlog._mentions_usage(e.data) OR turnlog._mentions_usage(e.meta)
        THEN turnlog._report_of(e.format, CASE WHEN turnlog._may_report(e.role, e.plain, e.wire)
            THEN e.data END, e.meta)
    END;
BEGIN
    IF report.usage IS NULL OR e.event_type = 'record' OR e.copied THEN
        RETURN false;
    END IF;
    INSERT INTO turnlog.usage_reports
    VALUES (turnlog._report_key(report.response_id, e.seq), e.created_at, e.seq, turnlog._day_of(e.created_at),
            turnlog._mentions_usage(e.meta) IS TRUE, e.task_id, e.turn_id, e.tenant,
            coalesce(e.format, turnlog._readable(e.meta) ->> 'format'), report.model, report.usage)
    ON CONFLICT DO NOTHING;
    IF NOT FOUND THEN
        DELETE FROM turnlog.usage_reports u
        WHERE u.task_id = e.task_id AND u.key = turnlog._report_key(report.response_id, e.seq) AND u.seq <= e.seq;
        RETURN FOUND AND turnlog._project_usage(e);
    END IF;
    RETURN true;
END
$$;

-- A definer only so that the readers of a view need no rights on its helpers: it reads no table.
CREATE FUNCTION turnlog._usage_of(
    seq int, INOUT format text, response json, meta json, OUT key bigint, OUT model text, OUT usage json
) LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    report turnlog.usage_report := turnlog._report_of(format, response, meta);
BEGIN
    format := coalesce(format, turnlog._readable(meta) ->> 'format');
    key := turnlog._report_key(report.response_id, seq);
    model := report.model;
    usage := report.usage;
END
$$;

-- What turnlog.usage_reports should hold, from the log alone, and whose it is. A fork's copies do not count.
-- The window is also by what a reader filters on, so that the filter comes first.
CREATE VIEW turnlog._logged_usage AS
SELECT key, created_at, seq, day, in_meta, task_id, turn_id, tenant, format, model, usage, owner, root_task_id FROM (
    SELECT u.*, e.created_at, e.seq, turnlog._day_of(e.created_at) AS day, e.task_id, e.turn_id, h.tenant, h.owner,
           turnlog._mentions_usage(e.meta) IS TRUE AS in_meta, coalesce(h.root_task, h.task_id) AS root_task_id,
           max(e.seq) OVER (PARTITION BY e.task_id, h.tenant, h.owner, coalesce(h.root_task, h.task_id), u.key) AS last
    FROM turnlog.trace_events e
    JOIN turnlog.task_heads h ON h.task_id = e.task_id AND NOT h.erased
    CROSS JOIN LATERAL turnlog._usage_of(
        e.seq, e.format, CASE WHEN turnlog._may_report(e.role, e.plain, e.wire) THEN e.data END, e.meta) u
    WHERE e.copied IS NULL AND e.event_type <> 'record' AND u.usage IS NOT NULL
      AND (turnlog._may_report(e.role, e.plain, e.wire) AND turnlog._mentions_usage(e.data)
           OR turnlog._mentions_usage(e.meta))
) reported
WHERE seq = last;

CREATE FUNCTION turnlog._replayed_usage(task text) RETURNS SETOF turnlog.usage_reports
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY SELECT key, created_at, seq, day, in_meta, task_id, turn_id, tenant, format, model, usage
    FROM turnlog._logged_usage WHERE task_id = task;
END
$$;
