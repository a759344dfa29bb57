CREATE FUNCTION turnlog.openai_chat_clean_call(call json) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF json_typeof(call) <> 'object' THEN
        RETURN call::text;
    END IF;
    RETURN turnlog.with_keys(call,
        CASE WHEN json_typeof(call -> 'function') = 'object'
            THEN format('{"function":%s}', turnlog.with_keys(call -> 'function', '{}', '{parsed_arguments}'))
            ELSE '{}' END,
        '{index}');
END
$$;

-- A reply without what only a response may carry. A refusal or an audio transcript stands in for absent content.
CREATE FUNCTION turnlog.openai_chat_clean_reply(message json) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF message ->> 'content' IS NULL THEN
        IF coalesce(message ->> 'refusal', message #>> '{audio,transcript}') IS NOT NULL THEN
            message := turnlog.with_keys(message, json_build_object(
                'content', coalesce(message ->> 'refusal', message #>> '{audio,transcript}'))::text);
        END IF;
    END IF;
    RETURN (
        SELECT '{' || string_agg(to_json(key)::text || ':' || CASE
            WHEN key = 'audio' AND value -> 'id' IS NOT NULL THEN '{"id":' || (value -> 'id')::text || '}'
            WHEN key = 'tool_calls' AND value::text ~ '"index"|"parsed_arguments"' AND json_typeof(value) = 'array'
                THEN turnlog.as_list(ARRAY(SELECT turnlog.openai_chat_clean_call(c) FROM json_array_elements(value) c))
            ELSE value::text END, ',') || '}'
        FROM json_each(message)
        WHERE key = 'content' OR key NOT IN ('annotations', 'parsed') AND value::text <> 'null'
                                 AND (key, value::text) <> ('tool_calls', '[]'));
END
$$;

-- Takes the message out of a ChatCompletion, or cleans one that an SDK dumped.
CREATE FUNCTION turnlog.openai_chat_unwrap(payload json) RETURNS text[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    message json;
BEGIN
    IF NOT turnlog.mentions(payload, ARRAY['%"choices"%', '%"annotations"%', '%"parsed%', '%"index"%', '%"transcript"%'])
    THEN
        RETURN NULL;
    END IF;
    message := payload #> '{choices,0,message}';
    IF message IS NULL AND coalesce(
        payload -> 'annotations', payload -> 'parsed', payload #> '{audio,transcript}',
        payload #> '{tool_calls,0,index}', payload #> '{tool_calls,0,function,parsed_arguments}') IS NOT NULL THEN
        message := payload;
    END IF;
    RETURN CASE WHEN message ->> 'role' = 'assistant' THEN ARRAY[turnlog.openai_chat_clean_reply(message)] END;
END
$$;
