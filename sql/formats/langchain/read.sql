CREATE TYPE turnlog.langchain_fields AS (
    type text, role text, content json, tool_calls json, invalid_tool_calls json, tool_call_id text, status text
);

-- LangChain's own blocks, and the providers' that it passes on.
CREATE FUNCTION turnlog._langchain_media(type text, block json) RETURNS turnlog.media[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    label text := coalesce(block ->> 'mime_type', block #>> '{source,media_type}', 'application/octet-stream');
    words text := CASE WHEN type = 'text-plain' THEN block ->> 'text'
                       WHEN block #>> '{source,type}' = 'text' THEN block #>> '{source,data}' END;
    base64 text := coalesce(block ->> 'base64', block ->> 'data', block #>> '{source,data}');
BEGIN
    IF type = 'input_audio' THEN
        RETURN turnlog._new_audio(block -> type);
    END IF;
    RETURN turnlog._new_media(
        CASE WHEN type IN ('image', 'image_url') THEN 'image' WHEN type = 'audio' THEN 'audio' ELSE 'file' END,
        CASE WHEN words IS NULL THEN coalesce(
            'data:' || label || ';base64,' || base64, block ->> 'url', block #>> '{source,url}',
            block #>> '{image_url,url}', block ->> 'image_url', turnlog._as_url(block #>> '{file,file_data}')) END,
        coalesce(block ->> 'file_id', block #>> '{file,file_id}'), NULL,
        coalesce(block ->> 'filename', block #>> '{extras,filename}', block #>> '{file,filename}', block ->> 'title'),
        words);
END
$$;

-- Any other block is one provider's alone, or repeats what tool_calls has.
CREATE FUNCTION turnlog._langchain_read_content(role text, content json) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    block json;
    type text;
    parts turnlog.part[] := '{}';
BEGIN
    FOREACH block IN ARRAY CASE json_typeof(content) WHEN 'string' THEN ARRAY[content]
        ELSE turnlog._elements(content) END
    LOOP
        type := CASE WHEN json_typeof(block) = 'string' THEN 'string' ELSE block ->> 'type' END;
        IF type IN ('string', 'text', 'input_text', 'output_text', 'refusal') THEN
            parts := parts || turnlog._new_part(role, 'text', words =>
                CASE type WHEN 'string' THEN block #>> '{}' ELSE coalesce(block ->> 'text', block ->> 'refusal') END);
        ELSIF type IN ('reasoning', 'thinking') AND role = 'assistant' THEN
            parts := parts || turnlog._new_part(role, 'reasoning',
                words => coalesce(block ->> type, block #>> '{summary,0,text}'));
        ELSIF type IN ('image', 'image_url', 'file', 'document', 'text-plain', 'audio', 'input_audio', 'video') THEN
            parts := parts || turnlog._new_part(role, 'media', media => turnlog._langchain_media(type, block));
        ELSIF role = 'assistant' AND 'compaction' IN (type, block #>> '{value,type}') THEN
            parts := parts || turnlog._new_part(role, 'opaque', variant => 'digest', doubtful => true);
        END IF;
    END LOOP;
    RETURN parts;
END
$$;

-- A list with anything but blocks in it is a return value, and is sent as its JSON text.
CREATE FUNCTION turnlog._langchain_read_result(m turnlog.langchain_fields) RETURNS turnlog.part
LANGUAGE plpgsql STABLE AS $$
DECLARE
    inside turnlog.part[];
    output json := m.content;
BEGIN
    IF json_typeof(m.content) = 'array' THEN
        inside := CASE WHEN json_array_length(m.content) <= 10000
                       THEN turnlog._langchain_read_content('tool', m.content) END;
        output := to_json(CASE WHEN cardinality(inside) = json_array_length(m.content)
                               THEN coalesce(turnlog._joined_text(inside), '') ELSE m.content::text END);
    END IF;
    RETURN turnlog._new_part('tool', 'result', output => output, id => coalesce(m.tool_call_id, ''),
        media => turnlog._all_media(coalesce(inside, '{}')), is_error => nullif(m.status = 'error', false));
END
$$;

CREATE FUNCTION turnlog._langchain_read(message json) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    m turnlog.langchain_fields := json_populate_record(NULL::turnlog.langchain_fields,
        turnlog._langchain_fields_of(message));
    kind text := lower(replace(coalesce(m.type, message ->> 'type'), 'MessageChunk', '') COLLATE "C");
    role text := CASE
        WHEN kind = 'human' OR kind = 'chat' AND m.role IN ('user', 'human') THEN 'user'
        WHEN kind = 'system' OR kind = 'chat' AND m.role IN ('system', 'developer') THEN 'system'
        WHEN kind IN ('tool', 'function') THEN 'tool'
        WHEN kind <> 'remove' THEN 'assistant' END; -- a subclass may have any type
    call json;
    parts turnlog.part[];
BEGIN
    IF role IS NULL OR (json_typeof(m.content) IN ('string', 'array')) IS NOT TRUE THEN
        RETURN ARRAY[turnlog._problem_part('assistant',
            'it needs a "type" such as human, ai, system or tool, and a "content" that is a string or a list')];
    ELSIF role = 'tool' THEN
        RETURN ARRAY[turnlog._langchain_read_result(m)];
    END IF;
    parts := turnlog._langchain_read_content(role, m.content);
    IF role = 'assistant' AND coalesce(m.tool_calls, m.invalid_tool_calls) IS NOT NULL THEN
        FOREACH call IN ARRAY turnlog._elements(m.tool_calls) || turnlog._elements(m.invalid_tool_calls) LOOP
            parts := parts || CASE WHEN (call -> 'name')::text LIKE '"_%"'
                THEN turnlog._new_part(role, 'call', words => coalesce(call ->> 'args', '{}'),
                                       id => coalesce(call ->> 'id', ''), name => call ->> 'name')
                ELSE turnlog._nameless_call(call -> 'name') END;
        END LOOP;
    END IF;
    RETURN CASE WHEN cardinality(parts) > 0 THEN parts ELSE ARRAY[turnlog._new_part(role, 'text')] END;
END
$$;
