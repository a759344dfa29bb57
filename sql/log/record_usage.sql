-- A trace, so it needs no lease and no open turn. A response that has an id is its own retry key.
CREATE FUNCTION turnlog.record_usage(
    task_id text, response json, format text DEFAULT NULL, turn_id text DEFAULT NULL, event_id text DEFAULT NULL,
    meta json DEFAULT NULL, tenant text DEFAULT NULL
) RETURNS turnlog.receipt
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    report turnlog.usage_report;
BEGIN
    format := turnlog._known_format(format);
    IF json_typeof(response) = 'array' THEN -- the chunks of a stream
        response := turnlog._receive(format, response);
    END IF;
    PERFORM turnlog._check_payload('a response', response, false), turnlog._check_payload('meta', meta, false);
    report := turnlog._report_of(format, response, meta);
    IF report.usage IS NULL THEN
        PERFORM turnlog._refuse('invalid_input', format('this is no whole %s response: it reports no usage', format));
    END IF;
    meta := turnlog._with_keys(to_json(report), json_build_object('format', format)::text);
    IF event_id IS NULL AND report.response_id <> '' THEN
        event_id := 'turnlog.usage:' || encode(turnlog._checksum('trace.usage', turn_id, '{}', meta), 'hex');
    END IF;
    RETURN turnlog.append_event(task_id, 'trace.usage', '{}', turn_id, event_id, meta => meta, tenant => tenant);
END
$$;

COMMENT ON FUNCTION turnlog.record_usage IS
    'Keeps what a response cost and none of its text, for a reply that was refused or is not to be stored.';
