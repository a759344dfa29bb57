CREATE TYPE turnlog.openai_chat_fields AS (
    role text, type text, content json, refusal text, tool_calls json, tool_call_id json,
    function_call json, audio json, reasoning_content text, reasoning text
);

CREATE FUNCTION turnlog.is_openai_chat(source json) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN source ->> 'role' IN ('tool', 'function') OR source ->> 'type' IN ('image_url', 'file')
    OR coalesce(source ->> 'tool_calls', source ->> 'choices') IS NOT NULL;

CREATE FUNCTION turnlog.read_openai_chat_blocks(role text, content json) RETURNS turnlog.part[]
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
            parts := parts || turnlog.new_part(role, 'text', turnlog.role_mark(role),
                CASE WHEN type = 'text' THEN block END, turnlog.required_string('openai_chat', block, type));
            CONTINUE;
        END IF;
        PERFORM turnlog.refuse_message('openai_chat', block);
        media := CASE type
            WHEN 'image_url' THEN turnlog.new_media('image',
                coalesce(block #>> '{image_url,url}', block ->> 'image_url'), NULL, NULL)
            WHEN 'file' THEN turnlog.new_media('file',
                turnlog.openai_file_url(block #>> '{file,file_data}'),
                block #>> '{file,file_id}', 'openai', block #>> '{file,filename}')
            WHEN 'input_audio' THEN turnlog.new_media('audio', NULL, NULL, NULL)
        END;
        parts := parts || CASE
            WHEN role = 'assistant' THEN turnlog.new_part(role, 'void', '!')
            ELSE turnlog.new_part(role, CASE WHEN media IS NULL THEN 'opaque' ELSE 'media' END,
                                  turnlog.role_mark(role), block, media => media)
        END;
    END LOOP;
    RETURN parts;
END
$$;

CREATE FUNCTION turnlog.read_openai_chat_call(call json) RETURNS turnlog.part
LANGUAGE plpgsql STABLE AS $$
DECLARE
    type text := CASE WHEN call ->> 'type' = 'custom' THEN 'custom' ELSE 'function' END;
    arguments json := call -> type -> CASE WHEN type = 'custom' THEN 'input' ELSE 'arguments' END;
    sound boolean := json_typeof(arguments) = 'string' AND call ->> 'type' = type
        AND json_typeof(call -> 'id') = 'string';
BEGIN
    RETURN turnlog.new_part('assistant', 'call', CASE WHEN sound THEN 'c' ELSE '!' END, call,
        coalesce(arguments #>> '{}', '{}'), coalesce(call ->> 'id', ''),
        turnlog.required_string('openai_chat', call -> type, 'name'), nullif(type, 'function'));
END
$$;

-- A reply always has a text part, even an empty one, so that its shape shows where the message starts.
CREATE FUNCTION turnlog.read_openai_chat_reply(m turnlog.openai_chat_fields, parts turnlog.part[])
RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    call json;
    calls json[] := CASE WHEN m.tool_calls IS NULL THEN '{}' ELSE turnlog.elements(m.tool_calls) END;
BEGIN
    IF (m.refusal <> '') IS TRUE AND turnlog.joined_text(parts) IS NULL THEN
        parts := ARRAY[turnlog.new_part('assistant', 'text', '!', words => m.refusal)];
    ELSIF cardinality(parts) = 0 THEN
        IF cardinality(calls) = 0 AND coalesce(m.function_call -> 'name', m.audio -> 'id') IS NULL THEN
            RETURN ARRAY[turnlog.new_part('assistant', 'void', '!')];
        END IF;
        parts := ARRAY[turnlog.new_part('assistant', 'text', CASE WHEN m.content IS NULL THEN 'A' ELSE '!' END)];
    END IF;
    IF coalesce(m.reasoning_content, m.reasoning) <> '' THEN
        parts := turnlog.new_part('assistant', 'reasoning', 't', words => coalesce(m.reasoning_content, m.reasoning))
            || parts;
    END IF;
    IF m.tool_calls IS NOT NULL AND cardinality(calls) = 0 THEN
        IF json_typeof(m.tool_calls) <> 'array' THEN
            PERFORM turnlog.refuse_message('openai_chat', NULL, '"tool_calls" must be a list');
        END IF;
        parts := parts || turnlog.new_part('assistant', 'void', '!');
    END IF;
    FOREACH call IN ARRAY calls LOOP
        parts := parts || turnlog.read_openai_chat_call(call);
    END LOOP;
    RETURN parts;
END
$$;

CREATE FUNCTION turnlog.read_openai_chat_result(m turnlog.openai_chat_fields, message json) RETURNS turnlog.part
LANGUAGE plpgsql STABLE AS $$
DECLARE
    inside turnlog.part[];
    id text := coalesce(m.tool_call_id #>> '{}', '');
    mark text := CASE WHEN json_typeof(m.tool_call_id) = 'string' THEN 'r' ELSE '!' END;
BEGIN
    IF json_typeof(m.content) = 'string' THEN
        RETURN turnlog.new_part('tool', 'result', mark, message, m.content #>> '{}', id);
    ELSIF turnlog.is_block_list(m.content) AND json_array_length(m.content) > 0 THEN
        inside := turnlog.read_openai_chat_blocks('tool', m.content);
        RETURN turnlog.new_part('tool', 'result', mark, message, turnlog.joined_text(inside), id,
            media => turnlog.all_media(inside));
    END IF;
    RETURN turnlog.new_part('tool', 'result', '!', NULL, m.content #>> '{}', id);
END
$$;

CREATE FUNCTION turnlog.read_openai_chat(message json) RETURNS turnlog.part[]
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
        RETURN ARRAY[turnlog.read_openai_chat_result(m, message)];
    ELSIF json_typeof(m.content) = 'string' THEN
        parts := ARRAY[turnlog.new_part(role, 'text', turnlog.role_mark(role), words => m.content #>> '{}')];
    ELSIF json_typeof(m.content) = 'array' THEN
        parts := turnlog.read_openai_chat_blocks(role, m.content);
    ELSIF m.content IS NULL AND role IN ('assistant', 'function') THEN
        parts := '{}';
    ELSE
        PERFORM turnlog.refuse_message('openai_chat', message, '"content" must be a string or a list');
    END IF;
    IF role = 'assistant' THEN
        RETURN turnlog.read_openai_chat_reply(m, parts);
    ELSIF role = 'function' THEN
        RETURN ARRAY[turnlog.new_part('tool', 'opaque', 'U', message)];
    END IF;
    RETURN CASE WHEN cardinality(parts) = 0 THEN ARRAY[turnlog.new_part(role, 'text', '!')] ELSE parts END;
END
$$;
