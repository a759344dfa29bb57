CREATE FUNCTION turnlog._openai_chat_clean_call(call json) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF json_typeof(call) <> 'object' THEN
        RETURN call::text;
    ELSIF call #> '{function,parsed_arguments}' IS NOT NULL THEN
        call := turnlog._with_keys(call, '{"function":'
            || turnlog._dropping_keys(call -> 'function', '{parsed_arguments}') || '}');
    END IF;
    RETURN turnlog._dropping_keys(call, '{index}');
END
$$;

-- A refusal or an audio transcript stands in for absent content. Audio goes back by its id alone.
CREATE FUNCTION turnlog._openai_chat_clean_fields(message json) RETURNS json
LANGUAGE plpgsql STABLE AS $$
DECLARE
    calls json := message -> 'tool_calls';
    changes text := concat_ws(',',
        CASE WHEN message ->> 'content' IS NULL
            THEN '"content":' || to_json(coalesce(message ->> 'refusal', message #>> '{audio,transcript}'))::text END,
        '"audio":{"id":' || (message #> '{audio,id}')::text || '}');
BEGIN
    IF json_typeof(calls) = 'array' AND calls -> 0 IS NULL THEN
        message := turnlog._dropping_keys(message, '{tool_calls}');
    ELSIF json_typeof(calls) = 'array' AND turnlog._mentions(calls, ARRAY['%"index"%', '%"parsed_arguments"%']) THEN
        changes := concat_ws(',', nullif(changes, ''), '"tool_calls":'
            || turnlog._as_list(ARRAY(SELECT turnlog._openai_chat_clean_call(c) FROM json_array_elements(calls) c)));
    END IF;
    RETURN CASE WHEN changes = '' THEN message ELSE turnlog._with_keys(message, '{' || changes || '}')::json END;
END
$$;

-- Takes the message out of a ChatCompletion, or cleans one that an SDK dumped.
CREATE FUNCTION turnlog._openai_chat_unwrap(payload json) RETURNS text[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    message json;
BEGIN
    IF NOT turnlog._mentions(payload,
        ARRAY['%"choices"%', '%"annotations"%', '%"parsed%', '%"index"%', '%"transcript"%']) THEN
        RETURN NULL;
    END IF;
    message := payload #> '{choices,0,message}';
    IF message IS NULL THEN
        message := CASE WHEN coalesce(
            payload -> 'annotations', payload -> 'parsed', payload #> '{audio,transcript}',
            payload #> '{tool_calls,0,index}', payload #> '{tool_calls,0,function,parsed_arguments}') IS NOT NULL
            THEN payload END;
    END IF;
    IF message ->> 'role' IS DISTINCT FROM 'assistant' THEN
        RETURN NULL;
    ELSIF coalesce(message ->> 'tool_calls', message ->> 'refusal', message ->> 'audio') IS NOT NULL THEN
        message := turnlog._openai_chat_clean_fields(message);
    END IF;
    RETURN ARRAY[turnlog._without_nulls(message, '{annotations,parsed}', 'content')];
END
$$;
