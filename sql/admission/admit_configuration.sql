-- What a configured event says. Any other event, and a scrubbed one, says that there is nothing.
CREATE TYPE turnlog.configuration AS (
    format text,
    prompt json, -- the instructions, as a system message
    tools  json
);

CREATE FUNCTION turnlog._configuration_of(data json) RETURNS turnlog.configuration
LANGUAGE plpgsql STABLE AS $$
DECLARE
    readable json := turnlog._readable(data);
    system json := readable -> 'system';
    tools json := readable -> 'tools';
BEGIN
    RETURN ROW(
        turnlog._known_format(readable ->> 'format'),
        CASE WHEN NOT turnlog._is_blank(system #>> '{}') AND system::text !~ '^\[\s*\]$'
             THEN ('{"role":"system","content":' || system::text || '}')::json END,
        CASE WHEN tools::text !~ '^(null|\[\s*\])$' THEN tools END);
END
$$;

-- No provider takes two tools of one name, so their names must differ however a format mends them.
CREATE FUNCTION turnlog._check_tool_names(tools turnlog.tool[]) RETURNS void
LANGUAGE plpgsql STABLE AS $$
DECLARE
    alike text := (
        SELECT string_agg(to_json(left(t.name, 80))::text, ' and ')
        FROM unnest(tools) t, unnest(turnlog._formats()) AS format, turnlog._traits(format) AS rules
        WHERE t.name IS NOT NULL AND rules.list_key IS NOT NULL
        GROUP BY format, turnlog._sent_name(rules, t.name) HAVING count(*) > 1 LIMIT 1);
BEGIN
    IF alike IS NOT NULL THEN
        PERFORM turnlog._refuse('invalid_input',
            format('the tools %s would have one name: rename one', left(alike, 200)));
    END IF;
END
$$;

-- NULL if the task is configured just so already.
CREATE FUNCTION turnlog._admit_configuration(e turnlog.trace_events, configured_seq int) RETURNS turnlog.trace_events
LANGUAGE plpgsql STABLE AS $$
DECLARE
    in_force turnlog.trace_events := turnlog._event_at(e.task_id, configured_seq);
    given turnlog.configuration;
BEGIN
    IF in_force.scrubbed IS NULL AND turnlog._has_content(in_force, e.event_type, NULL, e.data, e.meta) THEN
        RETURN NULL;
    END IF;
    given := turnlog._configuration_of(e.data);
    IF (turnlog._traits(given.format)).list_key IS NULL THEN
        PERFORM turnlog._refuse_format(given.format, true);
    END IF;
    IF given.prompt IS NOT NULL THEN
        IF EXISTS (SELECT FROM unnest(turnlog._read(given.format, given.prompt)) p
                   WHERE p.kind NOT IN ('text', 'opaque') OR p.problem IS NOT NULL OR p.variant = 'in place') THEN
            PERFORM turnlog._refuse('invalid_input', 'system must be a text, or the format''s own blocks of text');
        END IF;
    END IF;
    IF given.tools IS NOT NULL THEN
        PERFORM turnlog._check_tool_names(turnlog._read_tools(given.format, given.tools));
    END IF;
    RETURN e;
END
$$;
