-- The ModelMessages in a step or a UIMessage.

-- A step lists the messages of the steps before it too. Its own are the last reply and what follows that.
CREATE FUNCTION turnlog._ai_sdk_step_messages(step json) RETURNS text[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    messages json[] := turnlog._elements(step #> '{response,messages}');
BEGIN
    IF json_typeof(step -> 'content') = 'array' AND NOT EXISTS ( -- it said nothing, so the last reply is not its own
        SELECT FROM json_array_elements(step -> 'content') AS part
        WHERE part ->> 'type' <> 'source' AND (part ->> 'type', part ->> 'text') IS DISTINCT FROM ('text', '')
    ) THEN
        RETURN '{}';
    END IF;
    FOR n IN REVERSE cardinality(messages)..1 LOOP
        IF messages[n] ->> 'role' = 'assistant' THEN
            RETURN messages[n:];
        END IF;
    END LOOP;
    RETURN '{}';
END
$$;

-- A member of an object, after a comma. NULL if the value is absent or null.
CREATE FUNCTION turnlog._ai_sdk_member(key text, value json) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN ',"' || key || '":' || nullif(value::text, 'null');

-- A tool's part as a call, and as a result if it has one yet.
CREATE FUNCTION turnlog._ai_sdk_ui_exchange(part json, OUT call text, OUT result text)
LANGUAGE plpgsql STABLE AS $$
DECLARE
    names text := concat(
        turnlog._ai_sdk_member('toolCallId', part -> 'toolCallId'),
        turnlog._ai_sdk_member('toolName', CASE WHEN part ->> 'type' = 'dynamic-tool' THEN part -> 'toolName'
                                                ELSE to_json(substr(part ->> 'type', length('tool-') + 1)) END));
    options text := turnlog._ai_sdk_member('providerOptions', part -> 'callProviderMetadata');
    output text := CASE part ->> 'state'
        WHEN 'output-available' THEN CASE WHEN part ->> 'preliminary' IS DISTINCT FROM 'true' THEN format(
            '{"type":"%s","value":%s}', CASE json_typeof(part -> 'output') WHEN 'string' THEN 'text' ELSE 'json' END,
            coalesce(part -> 'output', 'null')) END
        WHEN 'output-error' THEN format('{"type":"error-%s","value":%s}',
            CASE part ->> 'providerExecuted' WHEN 'true' THEN 'json' ELSE 'text' END,
            to_json(coalesce(part ->> 'errorText', '')))
        WHEN 'output-denied' THEN format('{"type":"error-text","value":%s}',
            to_json(coalesce(part #>> '{approval,reason}', turnlog._ai_sdk_denied()))) END;
BEGIN
    call := concat('{"type":"tool-call"', names, ',"input":', coalesce(part -> 'input', part -> 'rawInput', '{}'),
                   turnlog._ai_sdk_member('providerExecuted', part -> 'providerExecuted'), options, '}');
    IF part ->> 'providerExecuted' = 'true' THEN
        options := coalesce(turnlog._ai_sdk_member('providerOptions', part -> 'resultProviderMetadata'), options);
    END IF;
    result := '{"type":"tool-result"' || names || ',"output":' || output || concat(options, '}');
END
$$;

-- Any part but a tool's. NULL for what is only the page's. One that is not known is left for the reader to refuse.
CREATE FUNCTION turnlog._ai_sdk_ui_block(part json) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    type text := part ->> 'type';
    options text := turnlog._ai_sdk_member('providerOptions', part -> 'providerMetadata');
BEGIN
    RETURN CASE
        WHEN type IN ('text', 'reasoning')
            THEN concat('{"type":"', type, '"', turnlog._ai_sdk_member('text', part -> 'text'), options, '}')
        WHEN type = 'file' THEN concat('{"type":"file"', turnlog._ai_sdk_member('mediaType', part -> 'mediaType'),
            turnlog._ai_sdk_member('filename', part -> 'filename'), turnlog._ai_sdk_member('data', part -> 'url'),
            options, '}')
        WHEN type ~ '^(data-|source-|step-start$)' THEN NULL
        ELSE part::text END;
END
$$;

-- As convertToModelMessages does it: each step of a reply makes a message, and the results of its calls another.
CREATE FUNCTION turnlog._ai_sdk_ui_messages(role text, parts json) RETURNS text[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    part json;
    exchange record;
    blocks text[];
    results text[];
    messages text[] := '{}';
BEGIN
    FOREACH part IN ARRAY turnlog._elements(parts) || '{"type":"step-start"}'::json LOOP
        IF role <> 'assistant' OR (part ->> 'type' ~ '^(tool-|dynamic-tool$|step-start$)') IS NOT TRUE THEN
            blocks := blocks || turnlog._ai_sdk_ui_block(part);
        ELSIF part ->> 'type' = 'step-start' THEN
            messages := messages || turnlog._ai_sdk_listing(role, nullif(array_to_string(blocks, ','), ''))
                || turnlog._ai_sdk_listing('tool', nullif(array_to_string(results, ','), ''));
            blocks := NULL;
            results := NULL;
        ELSIF part ->> 'state' IS DISTINCT FROM 'input-streaming' THEN
            exchange := turnlog._ai_sdk_ui_exchange(part);
            blocks := blocks || exchange.call;
            IF part ->> 'providerExecuted' = 'true' THEN
                blocks := blocks || exchange.result;
            ELSE
                results := results || exchange.result;
            END IF;
        END IF;
    END LOOP;
    RETURN CASE WHEN role = 'assistant' THEN array_remove(messages, NULL)
                ELSE ARRAY[turnlog._ai_sdk_listing(role, array_to_string(blocks, ','))] END;
END
$$;

CREATE FUNCTION turnlog._ai_sdk_unwrap(payload json) RETURNS text[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF NOT turnlog._mentions(payload, ARRAY['%"parts"%', '%"messages"%']) THEN
        RETURN NULL;
    ELSIF turnlog._ai_sdk_is_response(payload) THEN
        RETURN turnlog._ai_sdk_step_messages(payload);
    ELSIF json_typeof(payload -> 'parts') = 'array' AND payload ->> 'role' IN ('system', 'user', 'assistant') THEN
        RETURN turnlog._ai_sdk_ui_messages(payload ->> 'role', payload -> 'parts');
    END IF;
    RETURN NULL;
END
$$;
