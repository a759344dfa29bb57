CREATE TYPE turnlog.openai_chat_fields AS (
    role text, type text, content json, refusal text, tool_calls json, tool_call_id json,
    function_call json, audio json, reasoning_content text, reasoning text
);

CREATE FUNCTION turnlog.openai_chat_read_blocks(role text, content json) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    block json;
    type text;
    media turnlog.media[];
    parts turnlog.part[] := '{}';
BEGIN
    FOREACH block IN ARRAY turnlog.elements(content) LOOP
        type := turnlog.block_type('openai_chat', block);
        IF type IN ('text', 'refusal') THEN
            parts := parts || turnlog.new_part(role, 'text',
                CASE WHEN type = 'text' THEN block END, turnlog.required_string('openai_chat', block, type));
            CONTINUE;
        END IF;
        PERFORM turnlog.refuse_message('openai_chat', block);
        media := CASE type
            WHEN 'image_url' THEN turnlog.new_media('image',
                coalesce(block #>> '{image_url,url}', block ->> 'image_url'), NULL, NULL)
            WHEN 'file' THEN turnlog.new_media('file',
                turnlog.as_url(block #>> '{file,file_data}'),
                block #>> '{file,file_id}', 'openai', block #>> '{file,filename}')
            WHEN 'input_audio' THEN turnlog.new_media('audio', NULL, NULL, NULL)
        END;
        parts := parts || CASE
            WHEN role = 'assistant' THEN turnlog.void_part(role)
            ELSE turnlog.new_part(role, CASE WHEN media IS NULL THEN 'opaque' ELSE 'media' END, block, media => media)
        END;
    END LOOP;
    RETURN parts;
END
$$;

CREATE FUNCTION turnlog.openai_chat_read_call(call json) RETURNS turnlog.part
LANGUAGE plpgsql STABLE AS $$
DECLARE
    type text := CASE WHEN call ->> 'type' = 'custom' THEN 'custom' ELSE 'function' END;
    arguments json := call -> type -> CASE WHEN type = 'custom' THEN 'input' ELSE 'arguments' END;
    sound boolean := json_typeof(arguments) = 'string' AND call ->> 'type' = type
        AND json_typeof(call -> 'id') = 'string';
BEGIN
    RETURN turnlog.new_part('assistant', 'call', call, coalesce(arguments #>> '{}', '{}'),
        id => coalesce(call ->> 'id', ''), name => turnlog.required_string('openai_chat', call -> type, 'name'),
        variant => nullif(type, 'function'), changed => sound IS NOT TRUE);
END
$$;

-- A reply always has a text part, even an empty one, which holds its place in the message.
CREATE FUNCTION turnlog.openai_chat_read_reply(m turnlog.openai_chat_fields, parts turnlog.part[])
RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    call json;
    calls json[] := CASE WHEN m.tool_calls IS NULL THEN '{}' ELSE turnlog.elements(m.tool_calls) END;
BEGIN
    IF (m.refusal <> '') IS TRUE AND turnlog.joined_text(parts) IS NULL THEN
        parts := ARRAY[turnlog.new_part('assistant', 'text', words => m.refusal, changed => true)];
    ELSIF cardinality(parts) = 0 THEN
        IF cardinality(calls) = 0 AND coalesce(m.function_call -> 'name', m.audio -> 'id') IS NULL THEN
            RETURN ARRAY[turnlog.void_part('assistant')];
        END IF;
        parts := ARRAY[turnlog.new_part('assistant', 'text', changed => m.content IS NOT NULL)];
    END IF;
    IF coalesce(m.reasoning_content, m.reasoning) <> '' THEN
        parts := turnlog.new_part('assistant', 'reasoning', words => coalesce(m.reasoning_content, m.reasoning)) || parts;
    END IF;
    IF m.tool_calls IS NOT NULL AND cardinality(calls) = 0 THEN
        IF json_typeof(m.tool_calls) <> 'array' THEN
            PERFORM turnlog.refuse_message('openai_chat', NULL, '"tool_calls" must be a list');
        END IF;
        parts := parts || turnlog.void_part('assistant');
    END IF;
    FOREACH call IN ARRAY calls LOOP
        parts := parts || turnlog.openai_chat_read_call(call);
    END LOOP;
    RETURN parts;
END
$$;

CREATE FUNCTION turnlog.openai_chat_read_result(m turnlog.openai_chat_fields, message json) RETURNS turnlog.part
LANGUAGE plpgsql STABLE AS $$
DECLARE
    inside turnlog.part[];
    id text := coalesce(m.tool_call_id #>> '{}', '');
    odd_id boolean := json_typeof(m.tool_call_id) IS DISTINCT FROM 'string';
BEGIN
    IF json_typeof(m.content) = 'string' THEN
        RETURN turnlog.new_part('tool', 'result', message, output => m.content, id => id, changed => odd_id);
    ELSIF turnlog.is_block_list(m.content) AND json_array_length(m.content) > 0 THEN
        inside := turnlog.openai_chat_read_blocks('tool', m.content);
        RETURN turnlog.new_part('tool', 'result', message, output => to_json(turnlog.joined_text(inside)), id => id,
            media => turnlog.all_media(inside), changed => odd_id);
    END IF;
    RETURN turnlog.new_part('tool', 'result', output => to_json(m.content #>> '{}'), id => id, changed => true);
END
$$;

CREATE FUNCTION turnlog.openai_chat_read(message json) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    m turnlog.openai_chat_fields := json_populate_record(NULL::turnlog.openai_chat_fields, message);
    role text := CASE m.role WHEN 'developer' THEN 'system' ELSE m.role END;
    parts turnlog.part[];
BEGIN
    IF role IS NULL OR role NOT IN ('user', 'assistant', 'tool', 'system', 'function') THEN
        PERFORM turnlog.refuse_message('openai_chat', message,
            '"role" must be system, developer, user, assistant or tool');
    ELSIF m.tool_calls IS NOT NULL AND role <> 'assistant' THEN
        PERFORM turnlog.refuse_message('openai_chat', NULL, 'only an assistant message may have "tool_calls"');
    ELSIF m.type IS NOT NULL THEN
        PERFORM turnlog.refuse_message('openai_chat', message);
    END IF;
    IF role = 'tool' THEN
        RETURN ARRAY[turnlog.openai_chat_read_result(m, message)];
    ELSIF json_typeof(m.content) = 'string' THEN
        parts := ARRAY[turnlog.new_part(role, 'text', words => m.content #>> '{}')];
    ELSIF json_typeof(m.content) = 'array' THEN
        parts := turnlog.openai_chat_read_blocks(role, m.content);
    ELSIF m.content IS NULL AND role IN ('assistant', 'function') THEN
        parts := '{}';
    ELSE
        PERFORM turnlog.refuse_message('openai_chat', message, '"content" must be a string or a list');
    END IF;
    IF role = 'assistant' THEN
        RETURN turnlog.openai_chat_read_reply(m, parts);
    ELSIF role = 'function' THEN
        RETURN ARRAY[turnlog.new_part('tool', 'opaque', message)];
    END IF;
    RETURN CASE WHEN cardinality(parts) = 0 THEN ARRAY[turnlog.new_part(role, 'text', changed => true)] ELSE parts END;
END
$$;
