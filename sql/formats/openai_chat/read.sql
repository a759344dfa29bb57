CREATE TYPE turnlog.openai_chat_fields AS (
    role text, type text, content json, refusal text, tool_calls json, tool_call_id json,
    function_call json, audio json, reasoning_content text, reasoning text, reasoning_details json,
    text json, message json, parts json, images json, attachments json -- other shapes have these
);

CREATE TYPE turnlog.openai_chat_call_fields AS (id json, type text, function json, custom json, name json);

-- An inline file must be a PDF, and an image an image.
CREATE FUNCTION turnlog._openai_chat_read_media(role text, type text, block json) RETURNS turnlog.part
LANGUAGE plpgsql STABLE AS $$
DECLARE
    media turnlog.media[] := CASE type
        WHEN 'image_url' THEN turnlog._new_media('image',
            coalesce(block #>> '{image_url,url}', block ->> 'image_url'), NULL, NULL)
        WHEN 'file' THEN turnlog._new_media('file', turnlog._as_url(block #>> '{file,file_data}'),
            block #>> '{file,file_id}', 'openai', block #>> '{file,filename}')
        ELSE turnlog._new_audio(block -> type) END;
    m turnlog.media := media[1];
    unfit boolean := m.relabelled OR m.text IS NOT NULL
        OR type = 'file' AND starts_with(m.url, 'data:') AND NOT starts_with(m.url, 'data:application/pdf;');
BEGIN
    RETURN turnlog._new_part(role, 'media', CASE WHEN unfit IS
        NOT TRUE THEN block END, media => media, changed => unfit,
        doubtful => block ->> type IS NULL,
        problem => CASE WHEN block ->> type IS NULL
            THEN (turnlog._lacking(role, format('"%s" object', type))).problem END);
END
$$;

-- The words of a list of thoughts, as Mistral and OpenRouter give them.
CREATE FUNCTION turnlog._openai_chat_thoughts(thoughts json) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT string_agg(coalesce(thought ->> 'text', thought ->> 'summary'), E'\n\n')
            FROM unnest(turnlog._elements(thoughts)) AS thought);
END
$$;

CREATE FUNCTION turnlog._openai_chat_read_blocks(role text, content json) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    block json;
    type text;
    parts turnlog.part[] := '{}';
BEGIN
    FOREACH block IN ARRAY turnlog._elements(content) LOOP
        type := block ->> 'type';
        IF type IN ('text', 'refusal') THEN
            parts := parts || CASE WHEN json_typeof(block -> type) = 'string'
                THEN turnlog._new_part(role, 'text', CASE WHEN type = 'text' THEN block END, block ->> type)
                ELSE turnlog._lacking(role, format('"%s" string', type)) END;
        ELSIF role <> 'assistant' THEN
            parts := parts || CASE WHEN type IN ('image_url', 'file', 'input_audio')
                THEN turnlog._openai_chat_read_media(role, type, block)
                ELSE turnlog._unknown_block('openai_chat', role, block) END;
        ELSIF type = 'thinking' THEN
            parts := parts || turnlog._new_part(role, 'reasoning', block, CASE json_typeof(block -> type)
                WHEN 'string' THEN block ->> type ELSE turnlog._openai_chat_thoughts(block -> type) END);
        ELSE
            parts := parts || turnlog._problem_part(role, CASE WHEN type IS DISTINCT FROM 'redacted_thinking'
                THEN turnlog._type_problem('a block of a reply''s "content"', block) END);
        END IF;
    END LOOP;
    RETURN parts;
END
$$;

CREATE FUNCTION turnlog._openai_chat_read_call(call json) RETURNS turnlog.part
LANGUAGE plpgsql STABLE AS $$
DECLARE
    c turnlog.openai_chat_call_fields := json_populate_record(
        NULL::turnlog.openai_chat_call_fields, CASE WHEN json_typeof(call) = 'object' THEN call END);
    name json := CASE WHEN c.type = 'custom' THEN c.custom ELSE c.function END -> 'name';
    arguments json := CASE WHEN c.type = 'custom' THEN c.custom -> 'input' ELSE c.function -> 'arguments' END;
BEGIN
    IF name::text LIKE '"_%"' THEN
        RETURN turnlog._new_part('assistant', 'call', call, coalesce(arguments #>> '{}', '{}'),
            id => coalesce(c.id #>> '{}', ''), name => name #>> '{}',
            variant => CASE WHEN c.type = 'custom' THEN c.type END,
            changed => (json_typeof(arguments) = 'string' AND c.type IN ('function', 'custom')
                        AND json_typeof(c.id) = 'string') IS NOT TRUE);
    ELSIF c.function IS NULL AND c.custom IS NULL AND call::text ~* 'name|^[^{]' THEN
        RETURN turnlog._problem_part('assistant',
            'each of "tool_calls" must be an object with a "function" that has a "name"');
    END IF;
    RETURN turnlog._nameless_call(name);
END
$$;

-- What a reply says when its content says nothing. It always has a text part, which holds its place in the message.
CREATE FUNCTION turnlog._openai_chat_read_silence(m turnlog.openai_chat_fields, message json, parts turnlog.part[])
RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF m.refusal <> '' THEN
        RETURN ARRAY[turnlog._new_part('assistant', 'text', words => m.refusal, changed => true)];
    ELSIF cardinality(parts) > 0 THEN
        RETURN parts;
    ELSIF coalesce(m.tool_calls -> 0, m.function_call -> 'name', m.audio -> 'id') IS NULL THEN
        RETURN turnlog._minding_strays(ARRAY[turnlog._void_part('assistant')], message);
    END IF;
    RETURN ARRAY[turnlog._new_part('assistant', 'text', changed => m.content IS NOT NULL)];
END
$$;

-- Aliases are made from the numbers of a message's parts, so reasoning_details goes last, where it moves no call.
CREATE FUNCTION turnlog._openai_chat_with_reasoning(m turnlog.openai_chat_fields, parts turnlog.part[])
RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    words text := coalesce(m.reasoning_content, m.reasoning);
BEGIN
    IF words <> '' THEN
        RETURN turnlog._new_part('assistant', 'reasoning', words => words) || parts;
    END IF;
    words := turnlog._openai_chat_thoughts(m.reasoning_details);
    RETURN CASE WHEN words <> '' THEN parts || turnlog._new_part('assistant', 'reasoning', words => words)
        ELSE parts END;
END
$$;

CREATE FUNCTION turnlog._openai_chat_read_reply(m turnlog.openai_chat_fields, message json, parts turnlog.part[])
RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    call json;
BEGIN
    IF cardinality(parts) = 0 OR m.refusal <> '' AND turnlog._joined_text(parts) IS NULL THEN
        parts := turnlog._openai_chat_read_silence(m, message, parts);
    END IF;
    IF m.tool_calls -> 0 IS NOT NULL THEN
        FOREACH call IN ARRAY turnlog._elements(m.tool_calls) LOOP
            parts := parts || turnlog._openai_chat_read_call(call);
        END LOOP;
    ELSIF m.tool_calls IS NOT NULL THEN
        parts := parts || turnlog._problem_part('assistant',
            CASE WHEN json_typeof(m.tool_calls) <> 'array' THEN '"tool_calls" must be a list' END);
    END IF;
    RETURN CASE WHEN num_nonnulls(m.reasoning_content, m.reasoning, m.reasoning_details) = 0 THEN parts
                ELSE turnlog._openai_chat_with_reasoning(m, parts) END;
END
$$;

-- A result that is not a string under a string id. It is sent as stored only if it is all text.
CREATE FUNCTION turnlog._openai_chat_read_result(m turnlog.openai_chat_fields, message json) RETURNS turnlog.part
LANGUAGE plpgsql STABLE AS $$
DECLARE
    inside turnlog.part[];
    media turnlog.media[];
    id text := coalesce(m.tool_call_id #>> '{}', '');
    odd_id boolean := json_typeof(m.tool_call_id) IS DISTINCT FROM 'string';
BEGIN
    IF json_typeof(m.content) = 'string' THEN
        RETURN turnlog._new_part('tool', 'result', message, output => m.content, id => id, changed => odd_id);
    ELSIF m.content -> 0 IS NULL OR NOT turnlog._is_block_list(m.content,
        '{"text": "{text}", "image_url": "{image_url}", "file": "{file}", "input_audio": "{input_audio}"}') THEN
        RETURN turnlog._value_result('openai_chat', m.content, id);
    END IF;
    inside := turnlog._openai_chat_read_blocks('tool', m.content);
    media := turnlog._all_media(inside);
    RETURN turnlog._new_part('tool', 'result', CASE WHEN media IS NULL THEN message END,
        output => to_json(turnlog._joined_text(inside)), id => id, media => media,
        changed => odd_id OR media IS NOT NULL);
END
$$;

CREATE FUNCTION turnlog._openai_chat_problem(m turnlog.openai_chat_fields, message json) RETURNS text
LANGUAGE sql STABLE
RETURN CASE
    WHEN ((m).role IN ('user', 'assistant', 'tool', 'system', 'developer', 'function')) IS NOT TRUE
        THEN '"role" must be system, developer, user, assistant or tool'
    WHEN (m).tool_calls IS NOT NULL AND (m).role <> 'assistant' THEN 'only an assistant message may have "tool_calls"'
    WHEN (m).type IS NOT NULL AND turnlog._is_foreign('openai_chat', message)
        THEN turnlog._type_problem('the message', message)
    WHEN (m).role <> 'tool' AND coalesce(json_typeof((m).content) NOT IN ('string', 'array'),
                                         (m).role NOT IN ('assistant', 'function'))
        THEN '"content" must be a string or a list'
END;

CREATE FUNCTION turnlog._openai_chat_read_any(m turnlog.openai_chat_fields, message json) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    problem text := turnlog._openai_chat_problem(m, message);
    role text := CASE m.role WHEN 'developer' THEN 'system' ELSE m.role END;
    parts turnlog.part[];
BEGIN
    IF problem IS NOT NULL THEN
        RETURN ARRAY[turnlog._problem_part('assistant', problem)];
    ELSIF role = 'tool' THEN
        RETURN ARRAY[turnlog._openai_chat_read_result(m, message)];
    ELSIF role = 'function' THEN
        RETURN ARRAY[CASE WHEN json_typeof(m.content) = 'array'
            THEN turnlog._problem_part('tool', 'the "content" of a function message must be a string')
            ELSE turnlog._new_part('tool', 'opaque', message) END];
    END IF;
    parts := CASE WHEN json_typeof(m.content) = 'string'
        THEN ARRAY[turnlog._new_part(role, 'text', words => m.content #>> '{}')]
                  ELSE turnlog._openai_chat_read_blocks(role, m.content) END;
    RETURN CASE WHEN role = 'assistant' THEN turnlog._openai_chat_read_reply(m, message, parts)
                WHEN cardinality(parts) = 0 THEN ARRAY[turnlog._new_part(role, 'text', changed => true)] ELSE parts END;
END
$$;

-- The two commonest shapes come first: a string result, and a reply with calls.
CREATE FUNCTION turnlog._openai_chat_read(message json) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    m turnlog.openai_chat_fields := json_populate_record(NULL::turnlog.openai_chat_fields, message);
BEGIN
    IF num_nonnulls(m.text, m.message, m.parts, m.images, m.attachments, m.type) > 0 THEN
        RETURN turnlog._minding_strays(turnlog._openai_chat_read_any(m, message), message);
    ELSIF m.role = 'tool' AND json_typeof(m.content) = 'string' AND json_typeof(m.tool_call_id) = 'string'
          AND m.tool_calls IS NULL THEN
        RETURN ARRAY[turnlog._new_part('tool', 'result', message, output => m.content, id => m.tool_call_id #>> '{}')];
    ELSIF m.role = 'assistant' AND m.tool_calls -> 0 IS NOT NULL
        AND coalesce(json_typeof(m.content) = 'string', true) THEN
        RETURN turnlog._openai_chat_read_reply(m, message,
            ARRAY[turnlog._new_part('assistant', 'text', words => m.content #>> '{}')]);
    END IF;
    RETURN turnlog._openai_chat_read_any(m, message);
END
$$;
