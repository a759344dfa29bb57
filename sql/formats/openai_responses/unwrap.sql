-- An SDK's dump has keys of its own, and nulls where a request may only leave the key out.
CREATE FUNCTION turnlog.clean_openai_responses(source json) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    removed text[];
    blocks text[];
BEGIN
    IF json_typeof(source) <> 'object' THEN
        PERFORM turnlog.refuse_message('openai_responses', NULL, 'each item and block must be an object');
    END IF;
    removed := ARRAY(
        SELECT key FROM json_each(source)
        WHERE key IN ('parsed', 'parsed_arguments', 'created_by', 'async_')
           OR json_typeof(value) = 'null' AND (key IN ('status', 'logprobs', 'namespace', 'async')
               OR (key, source ->> 'type') IN (('content', 'reasoning'), ('id', 'function_call'), ('id', 'custom_tool_call'))));
    blocks := ARRAY(SELECT turnlog.clean_openai_responses(block) FROM unnest(turnlog.elements(source -> 'content')) AS block);
    IF blocks <> turnlog.elements(source -> 'content')::text[] THEN
        RETURN turnlog.with_keys(source, format('{"content":%s}', turnlog.as_list(blocks)), removed);
    END IF;
    RETURN CASE WHEN removed = '{}' THEN source::text ELSE turnlog.with_keys(source, '{}', removed) END;
END
$$;

-- Takes the output items out of a Response, and cleans a dumped item.
CREATE FUNCTION turnlog.unwrap_openai_responses(payload json) RETURNS text[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF NOT payload::text LIKE ANY ('{%null%,%\"response\"%,%\"parsed%,%\"created_by\"%}') THEN
        RETURN NULL;
    END IF;
    payload := turnlog.readable(payload);
    IF payload ->> 'object' = 'response' THEN
        RETURN ARRAY(SELECT turnlog.clean_openai_responses(item) FROM unnest(turnlog.elements(payload -> 'output')) AS item);
    END IF;
    RETURN nullif(ARRAY[turnlog.clean_openai_responses(payload)], ARRAY[payload::text]);
END
$$;
