CREATE TYPE turnlog.openai_responses_fields AS (
    type text, role text, id text, status text, content json, call_id json, arguments json, input json,
    output json, summary json, execution text, tool_calls json, stop_reason text, name json, async json, caller json,
    text json, message json, parts json, images json, attachments json -- other shapes have these
);

CREATE FUNCTION turnlog._openai_responses_read_media(role text, type text, block json) RETURNS turnlog.part
LANGUAGE plpgsql STABLE AS $$
DECLARE
    media turnlog.media[] := CASE type
        WHEN 'input_image' THEN turnlog._new_media('image', block ->> 'image_url', block ->> 'file_id', 'openai')
        WHEN 'input_file' THEN turnlog._new_media('file',
            coalesce(block ->> 'file_url', turnlog._as_url(block ->> 'file_data')),
            block ->> 'file_id', 'openai', block ->> 'filename')
        ELSE turnlog._new_audio(block -> type) END;
    unfit boolean := (media[1]).relabelled OR type = 'input_image' AND (media[1]).text IS NOT NULL;
BEGIN
    RETURN turnlog._new_part(role, 'media', CASE WHEN NOT unfit THEN block END, media => media, changed => unfit);
END
$$;

CREATE FUNCTION turnlog._openai_responses_read_blocks(role text, content json, item_id text) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    block json;
    type text;
    words json;
    part turnlog.part;
    parts turnlog.part[];
BEGIN
    FOREACH block IN ARRAY turnlog._elements(content) LOOP
        type := block ->> 'type';
        words := block -> CASE WHEN type = 'refusal' THEN type ELSE 'text' END;
        IF json_typeof(words) = 'string'
           AND type = (CASE role WHEN 'assistant' THEN 'output_text' ELSE 'input_text' END) THEN
            part := turnlog._new_part(role, 'text', block, words #>> '{}');
        ELSIF type IN ('input_text', 'output_text', 'text', 'refusal') THEN
            part := CASE WHEN json_typeof(words) = 'string'
                THEN turnlog._new_part(role, 'text', words => words #>> '{}',
                    changed => (type, role) <> ('refusal', 'assistant'))
                ELSE turnlog._lacking(role, '"text" string') END;
        ELSIF type IN ('input_image', 'input_file', 'input_audio') THEN
            part := turnlog._openai_responses_read_media(role, type, block);
        ELSE
            part := turnlog._unknown_block('openai_responses', role, block);
        END IF;
        IF parts IS NULL THEN
            part.item_id := item_id;
        END IF;
        parts := parts || part;
    END LOOP;
    RETURN coalesce(parts, '{}');
END
$$;

CREATE FUNCTION turnlog._openai_responses_read_message(m turnlog.openai_responses_fields, item json)
RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    role text := CASE m.role WHEN 'developer' THEN 'system' ELSE m.role END;
BEGIN
    IF (role IN ('user', 'assistant', 'system') AND m.tool_calls IS NULL AND m.stop_reason IS NULL) IS NOT TRUE THEN
        RETURN ARRAY[turnlog._problem_part('assistant', CASE
            WHEN m.tool_calls IS NOT NULL THEN 'a message has no "tool_calls": each call is an item of its own'
            WHEN m.output IS NOT NULL THEN 'each item of "output" must be an object'
            WHEN m.stop_reason IS NOT NULL THEN 'a message has no "stop_reason"'
            ELSE 'an item needs a "type", or a "role" of system, developer, user or assistant' END)];
    ELSIF m.content -> 0 IS NOT NULL THEN
        RETURN turnlog._openai_responses_read_blocks(role, m.content, m.id);
    ELSIF json_typeof(m.content) IN ('string', 'array') THEN
        RETURN ARRAY[turnlog._new_part(role, 'text', item_id => m.id,
            words => CASE WHEN json_typeof(m.content) = 'string' THEN m.content #>> '{}' END)];
    END IF;
    RETURN turnlog._minding_strays(ARRAY[turnlog._problem_part(role,
        CASE WHEN m.content IS NOT NULL OR role <> 'assistant' THEN '"content" must be a string or a list' END)], item);
END
$$;

CREATE FUNCTION turnlog._openai_responses_read_result(m turnlog.openai_responses_fields, item json, variant text)
RETURNS turnlog.part
LANGUAGE plpgsql STABLE AS $$
DECLARE
    result turnlog.part := turnlog._new_part('tool', 'result', item, id => coalesce(m.call_id #>> '{}', m.id),
        variant => variant, item_id => m.id, doubtful => variant IS NOT NULL);
    inside turnlog.part[];
BEGIN
    IF json_typeof(m.output) = 'string' OR variant <> 'custom' THEN
        result.output := CASE WHEN json_typeof(m.output) = 'string' THEN m.output ELSE to_json(m.output::text) END;
    ELSIF turnlog._is_block_list(m.output, '{"input_text": "{text}", "output_text": "{text}", "text": "{text}",
                                            "input_image": "{}", "input_file": "{}", "input_audio": "{}"}') THEN
        inside := turnlog._openai_responses_read_blocks('tool', m.output, NULL);
        result.output := to_json(turnlog._joined_text(inside));
        result.media := turnlog._all_media(inside);
        result.changed := turnlog._any_changed(inside);
        result.raw := CASE WHEN NOT result.changed THEN item END;
    ELSE
        result := turnlog._value_result('openai_responses', m.output, result.id, variant);
    END IF;
    result.is_error := nullif(m.status = 'failed', false);
    RETURN result;
END
$$;

CREATE FUNCTION turnlog._openai_responses_read_call(m turnlog.openai_responses_fields, item json, variant text)
RETURNS turnlog.part
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF m.name::text LIKE '"_%"' THEN
        RETURN turnlog._new_part('assistant', 'call', item, coalesce(coalesce(m.arguments, m.input) #>> '{}', '{}'),
            id => coalesce(m.call_id #>> '{}', ''), name => m.name #>> '{}', variant => variant, item_id => m.id,
            pending => m.async::text = 'true', caller => m.caller ->> 'caller_id',
            doubtful => variant IS NOT NULL OR m.caller ->> 'caller_id' IS NOT NULL,
            changed => json_typeof(CASE WHEN variant IS NULL THEN m.arguments ELSE m.input END)
                       IS DISTINCT FROM 'string');
    END IF;
    RETURN turnlog._nameless_call(m.name);
END
$$;

CREATE FUNCTION turnlog._openai_responses_read_reasoning(m turnlog.openai_responses_fields, item json)
RETURNS turnlog.part
LANGUAGE plpgsql STABLE AS $$
DECLARE
    words text := (SELECT string_agg(block ->> 'text', E'\n\n')
                   FROM unnest(turnlog._elements(m.summary) || turnlog._elements(m.content)) AS block);
BEGIN
    IF json_typeof(m.summary) IS DISTINCT FROM 'array' THEN
        RETURN turnlog._new_part('assistant', 'reasoning',
            turnlog._with_keys(item, '{"summary":[]}')::json, words, item_id => m.id, changed => true);
    END IF;
    RETURN turnlog._new_part('assistant', 'reasoning', item, words, item_id => m.id);
END
$$;

-- An item that only this format can carry.
CREATE FUNCTION turnlog._openai_responses_read_own(m turnlog.openai_responses_fields, item json) RETURNS turnlog.part
LANGUAGE plpgsql STABLE AS $$
DECLARE
    problem text := coalesce(turnlog._unknown_type_problem('openai_responses', 'the item', item), CASE
        WHEN m.role IN ('user', 'assistant', 'tool') OR json_typeof(m.content) = 'string'
            THEN turnlog._type_problem('the item', item) END);
BEGIN
    RETURN CASE
        WHEN m.type IN ('program', 'program_output') THEN turnlog._new_part('assistant',
            CASE m.type WHEN 'program' THEN 'hosted_call' ELSE 'hosted_result' END,
            item, id => m.call_id #>> '{}', item_id => m.id, doubtful => true)
        WHEN m.type = 'compaction_trigger' THEN turnlog._new_part('assistant', 'opaque', item,
            variant => 'trigger', item_id => m.id, pending => true, doubtful => true)
        WHEN m.type = 'compaction' THEN turnlog._new_part('assistant', 'opaque', item,
            variant => 'digest', item_id => m.id, doubtful => true)
        WHEN m.type = 'item_reference' THEN turnlog._new_part('assistant', 'opaque', item, variant => 'reference',
            item_id => m.id)
        WHEN m.type LIKE '%call' AND m.status IN ('in_progress', 'searching', 'interpreting', 'generating', 'calling')
            OR m.type IN ('function_call_output', 'custom_tool_call_output')
               AND (turnlog._openai_responses_read_result(m, item, NULL)).changed
            THEN turnlog._void_part('assistant')
        ELSE turnlog._new_part(
            CASE WHEN m.role IN ('system', 'developer') THEN 'system'
                 WHEN m.type ~ '_(call_output|response)$' THEN 'tool' ELSE 'assistant' END,
            'opaque', item, item_id => m.id, doubtful => problem IS NOT NULL, problem => problem)
    END;
END
$$;

-- Everything that is not a message is one part.
CREATE FUNCTION turnlog._openai_responses_read_other(m turnlog.openai_responses_fields, item json) RETURNS turnlog.part
LANGUAGE plpgsql STABLE AS $$
DECLARE
    tool text;
BEGIN
    IF m.type = 'reasoning' THEN
        RETURN turnlog._openai_responses_read_reasoning(m, item);
    ELSIF m.type IN ('function_call', 'custom_tool_call') THEN
        RETURN turnlog._openai_responses_read_call(m, item, CASE WHEN m.type = 'custom_tool_call' THEN 'custom' END);
    END IF;
    tool := CASE
        WHEN m.type = 'function_call_output' THEN 'function'
        WHEN m.type = 'custom_tool_call_output' THEN 'custom'
        WHEN m.type IN ('tool_search_call', 'tool_search_output') AND m.execution IS DISTINCT FROM 'server'
            THEN 'tool_search'
        ELSE substring(m.type FROM '^(computer|apply_patch|shell|local_shell)_call(?:_output)?$')
    END;
    IF tool IS NOT NULL AND m.type LIKE '%call' AND (m.call_id IS NOT NULL OR tool <> 'tool_search') THEN
        RETURN turnlog._new_part('assistant', 'call', item, id => coalesce(m.call_id #>> '{}', ''), name => tool,
            variant => tool, item_id => m.id, caller => m.caller ->> 'caller_id', doubtful => true);
    ELSIF tool IS NOT NULL AND (m.call_id IS NOT NULL OR tool = 'local_shell') THEN -- its SDK type has only an id
        RETURN turnlog._openai_responses_read_result(m, item, nullif(tool, 'function'));
    END IF;
    RETURN turnlog._openai_responses_read_own(m, item);
END
$$;

-- Whether the server would take this for an id of its own. Bridges from other APIs make them up.
CREATE FUNCTION turnlog._openai_responses_is_item_id(id text, type text) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN length(id) BETWEEN 1 AND 64 AND id <> '__fake_id__' AND NOT starts_with(id, 'chatcmpl') AND starts_with(id,
    CASE type WHEN 'message' THEN 'msg' WHEN 'function_call' THEN 'fc' WHEN 'custom_tool_call' THEN 'ctc' ELSE '' END);

-- Reasoning can do without an id if it brings its own content. If not, arrange leaves it out.
CREATE FUNCTION turnlog._openai_responses_without_id(parts turnlog.part[]) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    first turnlog.part := turnlog._without_item_id(parts[1]);
BEGIN
    IF (parts[1]).kind = 'reasoning' THEN
        first.kind := 'reasoning';
        first.raw := CASE WHEN first.raw ->> 'encrypted_content' <> '' THEN first.raw END;
    END IF;
    RETURN first || parts[2:];
END
$$;

CREATE FUNCTION turnlog._openai_responses_read(item json) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    m turnlog.openai_responses_fields := json_populate_record(NULL::turnlog.openai_responses_fields, item);
    parts turnlog.part[];
BEGIN
    IF m.type = 'function_call_output' AND json_typeof(m.output) = 'string' AND json_typeof(m.call_id) = 'string' THEN
        parts := ARRAY[turnlog._new_part('tool', 'result', item, output => m.output, id => m.call_id #>> '{}',
            item_id => m.id, is_error => nullif(m.status = 'failed', false))];
    ELSIF m.type <> 'message' AND m.type <> '' THEN
        parts := ARRAY[CASE WHEN json_typeof(m.call_id) <> 'string'
            THEN turnlog._problem_part('assistant', '"call_id" must be a string')
            WHEN m.type = 'function_call' THEN turnlog._openai_responses_read_call(m, item, NULL)
            ELSE turnlog._openai_responses_read_other(m, item) END];
    ELSIF m.role IS NULL AND m.id <> '' AND item::text ~ '^\s*\{\s*"id"\s*:\s*"[^"]*"\s*\}\s*$' THEN
        m.type := 'item_reference';
        parts := ARRAY[turnlog._openai_responses_read_own(m, item)];
    ELSIF m.role IS NULL AND item ->> '__enc__' IS NOT NULL THEN -- the Agents SDK has encrypted it, so no view has it
        RETURN ARRAY[turnlog._void_part('system')];
    ELSE
        m.type := 'message';
        parts := turnlog._openai_responses_read_message(m, item);
        IF num_nonnulls(m.text, m.message, m.parts, m.images, m.attachments) > 0 THEN
            parts := turnlog._minding_strays(parts, item);
        END IF;
    END IF;
    RETURN CASE WHEN NOT turnlog._openai_responses_is_item_id(m.id, m.type)
        THEN turnlog._openai_responses_without_id(parts) ELSE parts END;
END
$$;
