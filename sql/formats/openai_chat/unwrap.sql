CREATE FUNCTION turnlog.may_be_openai_chat_dump(payload text) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN strpos(payload, '"choices"') + strpos(payload, '"annotations"') + strpos(payload, '"parsed')
     + strpos(payload, '"index"') + strpos(payload, '"transcript"') > 0;

-- Takes the message out of a ChatCompletion, and drops what only a response may carry.
CREATE FUNCTION turnlog.unwrap_openai_chat(payload json) RETURNS text[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    message json;
    calls text[];
    call json;
    changes text;
BEGIN
    payload := turnlog.readable(payload);
    message := coalesce(payload #> '{choices,0,message}', payload);
    IF message ->> 'role' IS DISTINCT FROM 'assistant' OR coalesce(
        payload -> 'choices', message -> 'annotations', message -> 'parsed', message #> '{audio,transcript}',
        message #> '{tool_calls,0,index}', message #> '{tool_calls,0,function,parsed_arguments}') IS NULL THEN
        RETURN NULL;
    END IF;
    FOREACH call IN ARRAY turnlog.elements(message -> 'tool_calls') LOOP
        calls := calls || CASE WHEN json_typeof(call) <> 'object' THEN call::text ELSE turnlog.with_keys(call,
            CASE WHEN json_typeof(call -> 'function') = 'object'
                THEN format('{"function":%s}', turnlog.with_keys(call -> 'function', '{}', '{parsed_arguments}'))
                ELSE '{}' END,
            '{index}') END;
    END LOOP;
    -- A NULL operand drops its key, so a refusal or an audio transcript is used only where there is no content.
    changes := '{' || concat_ws(',',
        '"content":' || to_json(coalesce(message ->> 'refusal', message #>> '{audio,transcript}'))::text
            || CASE WHEN message ->> 'content' IS NULL THEN '' END,
        '"tool_calls":' || turnlog.as_list(calls),
        '"audio":{"id":' || (message #> '{audio,id}')::text || '}') || '}';
    RETURN ARRAY[turnlog.with_keys(message, changes,
        array_remove(turnlog.null_keys(message), 'content') || '{annotations,parsed}'
            || CASE WHEN message ->> 'tool_calls' = '[]' THEN '{tool_calls}'::text[] END)];
END
$$;
