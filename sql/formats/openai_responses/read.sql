CREATE TYPE turnlog.openai_responses_fields AS (
    type text, role text, id text, status text, content json, call_id text, arguments json, input json,
    output json, summary json, execution text, tool_calls json, stop_reason text
);

CREATE FUNCTION turnlog.openai_responses_read_blocks(role text, content json, item_id text) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    block json;
    type text;
    sound boolean;
    media turnlog.media[];
    parts turnlog.part[] := '{}';
BEGIN
    FOREACH block IN ARRAY turnlog.elements(content) LOOP
        type := turnlog.block_type('openai_responses', block);
        IF type IN ('input_text', 'output_text', 'text', 'refusal') THEN
            sound := type <> 'text' AND (type = 'input_text') = (role <> 'assistant');
            parts := parts || turnlog.new_part(role, 'text', CASE WHEN sound AND type <> 'refusal' THEN block END,
                turnlog.required_string('openai_responses', block,
                    CASE WHEN type = 'refusal' THEN type ELSE 'text' END),
                item_id => CASE WHEN cardinality(parts) = 0 THEN item_id END, changed => NOT sound);
            CONTINUE;
        END IF;
        PERFORM turnlog.refuse_message('openai_responses', block);
        media := CASE type
            WHEN 'input_image' THEN turnlog.new_media('image', block ->> 'image_url', block ->> 'file_id', 'openai')
            WHEN 'input_file' THEN turnlog.new_media('file',
                coalesce(block ->> 'file_url', turnlog.as_url(block ->> 'file_data')),
                block ->> 'file_id', 'openai', block ->> 'filename')
            WHEN 'input_audio' THEN turnlog.new_media('audio', NULL, NULL, NULL)
        END;
        parts := parts || turnlog.new_part(role, CASE WHEN media IS NULL THEN 'opaque' ELSE 'media' END, block,
            media => media, item_id => CASE WHEN cardinality(parts) = 0 THEN item_id END);
    END LOOP;
    RETURN parts;
END
$$;

CREATE FUNCTION turnlog.openai_responses_read_message(m turnlog.openai_responses_fields, item json)
RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    role text := CASE m.role WHEN 'developer' THEN 'system' ELSE m.role END;
BEGIN
    IF role IS NULL OR role NOT IN ('user', 'assistant', 'system')
       OR m.tool_calls IS NOT NULL OR m.stop_reason IS NOT NULL THEN
        PERFORM turnlog.refuse_message('openai_responses', item,
            'an item needs a "type", or a "role" of system, developer, user or assistant');
    ELSIF json_typeof(m.content) = 'string' THEN
        RETURN ARRAY[turnlog.new_part(role, 'text', words => m.content #>> '{}', item_id => m.id)];
    ELSIF m.content IS NULL AND role = 'assistant' THEN
        RETURN ARRAY[turnlog.void_part(role)];
    ELSIF json_typeof(m.content) IS DISTINCT FROM 'array' THEN
        PERFORM turnlog.refuse_message('openai_responses', item, '"content" must be a string or a list');
    ELSIF json_array_length(m.content) = 0 THEN
        RETURN ARRAY[turnlog.new_part(role, 'text', item_id => m.id)];
    END IF;
    RETURN turnlog.openai_responses_read_blocks(role, m.content, m.id);
END
$$;

CREATE FUNCTION turnlog.openai_responses_read_result(m turnlog.openai_responses_fields, item json, variant text)
RETURNS turnlog.part
LANGUAGE plpgsql STABLE AS $$
DECLARE
    inside turnlog.part[];
BEGIN
    IF json_typeof(m.output) = 'string' OR variant <> 'custom' THEN
        RETURN turnlog.new_part('tool', 'result', item, id => m.call_id, variant => variant, item_id => m.id,
            output => CASE WHEN json_typeof(m.output) = 'string' THEN m.output ELSE to_json(m.output::text) END,
            doubtful => variant IS NOT NULL);
    ELSIF turnlog.is_block_list(m.output) THEN
        inside := turnlog.openai_responses_read_blocks('tool', m.output, NULL);
        RETURN turnlog.new_part('tool', 'result', item, output => to_json(turnlog.joined_text(inside)), id => m.call_id,
            variant => variant, media => turnlog.all_media(inside), item_id => m.id, doubtful => variant IS NOT NULL);
    END IF;
    RETURN turnlog.new_part('tool', 'result', output => to_json(m.output #>> '{}'), id => m.call_id,
        variant => variant, changed => true);
END
$$;

CREATE FUNCTION turnlog.openai_responses_read_reasoning(m turnlog.openai_responses_fields, item json)
RETURNS turnlog.part
LANGUAGE plpgsql STABLE AS $$
DECLARE
    words text := (SELECT string_agg(block ->> 'text', E'\n\n')
                   FROM unnest(turnlog.elements(m.summary) || turnlog.elements(m.content)) AS block);
BEGIN
    IF json_typeof(m.summary) IS DISTINCT FROM 'array' THEN
        RETURN turnlog.new_part('assistant', 'reasoning',
            turnlog.with_keys(item, '{"summary":[]}')::json, words, item_id => m.id, changed => true);
    END IF;
    RETURN turnlog.new_part('assistant', 'reasoning', item, words, item_id => m.id);
END
$$;

-- Everything that is not a message is one part.
CREATE FUNCTION turnlog.openai_responses_read_other(m turnlog.openai_responses_fields, item json) RETURNS turnlog.part
LANGUAGE plpgsql STABLE AS $$
DECLARE
    tool text := CASE
        WHEN m.type IN ('function_call', 'function_call_output') THEN 'function'
        WHEN m.type IN ('custom_tool_call', 'custom_tool_call_output') THEN 'custom'
        WHEN m.type IN ('tool_search_call', 'tool_search_output') AND m.execution IS DISTINCT FROM 'server'
            THEN 'tool_search'
        ELSE substring(m.type FROM '^(computer|apply_patch|shell)_call(?:_output)?$')
    END;
BEGIN
    IF tool IN ('function', 'custom') AND m.type LIKE '%call' THEN
        RETURN turnlog.new_part('assistant', 'call', item, coalesce(coalesce(m.arguments, m.input) #>> '{}', '{}'),
            id => coalesce(m.call_id, ''), name => turnlog.required_string('openai_responses', item, 'name'),
            variant => nullif(tool, 'function'), item_id => m.id, pending => item ->> 'async' = 'true',
            doubtful => tool = 'custom',
            changed => json_typeof(coalesce(m.arguments, m.input)) IS DISTINCT FROM 'string');
    ELSIF tool IS NOT NULL AND m.type LIKE '%call' AND (m.call_id IS NOT NULL OR tool <> 'tool_search') THEN
        RETURN turnlog.new_part('assistant', 'call', item,
            id => coalesce(m.call_id, ''), name => tool, variant => tool, item_id => m.id, doubtful => true);
    ELSIF tool IS NOT NULL AND m.call_id IS NOT NULL THEN
        RETURN turnlog.openai_responses_read_result(m, item, nullif(tool, 'function'));
    ELSIF m.type = 'reasoning' THEN
        RETURN turnlog.openai_responses_read_reasoning(m, item);
    END IF;
    PERFORM turnlog.refuse_message('openai_responses', item);
    RETURN CASE
        WHEN m.type LIKE '%call' AND m.status IN ('in_progress', 'searching', 'interpreting', 'generating', 'calling')
            OR tool = 'function' AND coalesce(json_typeof(m.output), '') NOT IN ('string', 'array')
            THEN turnlog.void_part('assistant')
        WHEN m.role IN ('system', 'developer') THEN turnlog.new_part('system', 'opaque', item, item_id => m.id)
        WHEN m.type ~ '_(call_output|response)$' THEN turnlog.new_part('tool', 'opaque', item, item_id => m.id)
        ELSE turnlog.new_part('assistant', 'opaque', item,
            variant => CASE WHEN m.type = 'item_reference' THEN 'reference' END, item_id => m.id)
    END;
END
$$;

CREATE FUNCTION turnlog.openai_responses_read(item json) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    m turnlog.openai_responses_fields := json_populate_record(NULL::turnlog.openai_responses_fields, item);
BEGIN
    m.id := nullif(m.id, '');
    IF m.type IS NOT NULL AND (
        json_typeof(item -> 'type') <> 'string' OR m.call_id IS NOT NULL AND json_typeof(item -> 'call_id') <> 'string'
    ) THEN
        PERFORM turnlog.refuse_message('openai_responses', NULL, '"type" and "call_id" must be strings');
    ELSIF m.type IS NULL AND m.role IS NULL THEN
        m.type := CASE WHEN ARRAY(SELECT json_object_keys(item)) = '{id}' AND m.id IS NOT NULL
            THEN 'item_reference' END;
    END IF;
    IF coalesce(m.type, '') IN ('message', '') THEN
        RETURN turnlog.openai_responses_read_message(m, item);
    END IF;
    RETURN ARRAY[turnlog.openai_responses_read_other(m, item)];
END
$$;
