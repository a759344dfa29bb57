CREATE TYPE turnlog.anthropic_fields AS (
    role text, type text, content json, tool_calls json, output_config json, text json, id text, input json,
    tool_use_id text, is_error json, status text, thinking json, signature json, data json, caller json
);

CREATE FUNCTION turnlog.anthropic_read_media(type text, block json) RETURNS turnlog.media[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    source json := block -> 'source';
BEGIN
    RETURN turnlog.new_media(CASE WHEN type = 'image' THEN 'image' ELSE 'file' END,
        CASE WHEN source ->> 'type' = 'base64'
            THEN format('data:%s;base64,%s', source ->> 'media_type', source ->> 'data')
            ELSE source ->> 'url' END,
        coalesce(source ->> 'file_id', block ->> 'file_id'), 'anthropic', block ->> 'title',
        CASE source ->> 'type'
            WHEN 'text' THEN source ->> 'data'
            WHEN 'content' THEN turnlog.joined_text(turnlog.anthropic_read_blocks('user', source -> 'content'))
        END);
END
$$;

CREATE FUNCTION turnlog.anthropic_read_result(b turnlog.anthropic_fields, block json) RETURNS turnlog.part
LANGUAGE plpgsql STABLE AS $$
DECLARE
    result turnlog.part := turnlog.new_part('tool', 'result', block, id => coalesce(b.tool_use_id, ''),
        is_error => b.is_error::text = 'true', pending => b.status = 'running', doubtful => b.status = 'running');
    inside turnlog.part[];
    stored text := coalesce((block -> 'content')::text, '""');
    content text := stored;
BEGIN
    IF json_typeof(b.content) = 'string' THEN
        result.output := b.content;
    ELSIF turnlog.is_block_list(b.content) THEN
        inside := turnlog.anthropic_read_blocks('user', b.content);
        result.output := to_json(turnlog.joined_text(inside));
        result.media := turnlog.all_media(inside);
        IF EXISTS (SELECT FROM unnest(inside) p WHERE p.changed) THEN
            content := turnlog.as_list(ARRAY(SELECT p.raw::text FROM unnest(inside) p WHERE p.changed IS NOT TRUE));
        END IF;
    ELSE
        result.output := to_json(coalesce(b.content::text, ''));
        content := result.output;
    END IF;
    IF result.is_error AND content IN ('""', '[]') THEN
        content := to_json(turnlog.no_text());
    END IF;
    IF content <> stored OR json_typeof(block -> 'tool_use_id') IS DISTINCT FROM 'string' THEN
        result.changed := true;
        result.raw := turnlog.with_keys(block, format('{"content":%s}', content));
    END IF;
    RETURN result;
END
$$;

CREATE FUNCTION turnlog.anthropic_read_block(role text, block json) RETURNS turnlog.part
LANGUAGE plpgsql STABLE AS $$
DECLARE
    type text := turnlog.block_type('anthropic', block);
    b turnlog.anthropic_fields := json_populate_record(NULL::turnlog.anthropic_fields, block);
    signed boolean;
BEGIN
    IF type = 'text' THEN
        RETURN turnlog.anthropic_read_text(role, block, turnlog.required_string('anthropic', block, 'text'));
    ELSIF type = 'tool_result' AND role = 'user' THEN
        RETURN turnlog.anthropic_read_result(b, block);
    ELSIF type = 'tool_use' AND role = 'assistant' THEN
        RETURN turnlog.new_part(role, 'call', block, coalesce(b.input #>> '{}', '{}'),
            id => coalesce(b.id, ''), name => turnlog.required_string('anthropic', block, 'name'),
            caller => b.caller ->> 'tool_id', doubtful => b.caller ->> 'tool_id' IS NOT NULL,
            changed => (json_typeof(b.input) = 'object' AND json_typeof(block -> 'id') = 'string') IS NOT TRUE);
    ELSIF type IN ('thinking', 'redacted_thinking') AND role = 'assistant' THEN
        signed := CASE WHEN type = 'thinking' THEN b.signature::text LIKE '"_%"' AND json_typeof(b.thinking) = 'string'
                       ELSE b.data::text LIKE '"_%"' END IS TRUE;
        RETURN turnlog.new_part(role, 'reasoning', block, b.thinking #>> '{}', signed => signed, changed => NOT signed);
    ELSIF type IN ('tool_result', 'tool_use', 'thinking', 'redacted_thinking') THEN
        PERFORM turnlog.refuse_message('anthropic', NULL, format('a %s message cannot hold a %s block', role, type));
    ELSIF type IN ('image', 'document', 'container_upload') THEN
        RETURN turnlog.new_part(role, 'media', block, media => turnlog.anthropic_read_media(type, block));
    ELSIF type IN ('server_tool_use', 'mcp_tool_use') THEN
        RETURN turnlog.new_part(role,
            CASE WHEN json_typeof(block -> 'id') = 'string' AND b.id ~ '^[a-zA-Z0-9_-]+$'
                THEN 'hosted_call' ELSE 'void' END,
            block, id => b.id, item_id => b.id, doubtful => true);
    ELSIF type LIKE '%\_tool\_result' THEN
        RETURN turnlog.new_part(role, 'hosted_result', block, doubtful => true,
            id => CASE WHEN json_typeof(block -> 'tool_use_id') = 'string' THEN b.tool_use_id END);
    END IF;
    PERFORM turnlog.refuse_message('anthropic', block);
    RETURN turnlog.new_part(role, 'opaque', block);
END
$$;

CREATE FUNCTION turnlog.anthropic_read_text(role text, block json, words text) RETURNS turnlog.part
LANGUAGE sql IMMUTABLE
RETURN turnlog.new_part(role, 'text', block, words, changed => words = '');

CREATE FUNCTION turnlog.anthropic_read_blocks(role text, content json) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    block json;
    part turnlog.part;
    previous turnlog.part;
    parts turnlog.part[] := '{}';
BEGIN
    IF json_typeof(content) = 'string' THEN
        RETURN ARRAY[turnlog.anthropic_read_text(role, block, content #>> '{}')];
    END IF;
    FOREACH block IN ARRAY turnlog.elements(content) LOOP
        part := turnlog.anthropic_read_block(role, block);
        -- A hosted call with its result right behind it needs no repair.
        IF part.kind = 'hosted_result' AND previous.kind = 'hosted_call'
           AND previous.id = part.id AND role = 'assistant' THEN
            previous.doubtful := false;
            part.doubtful := false;
            parts[cardinality(parts)] := previous;
        END IF;
        parts := parts || part;
        previous := part;
    END LOOP;
    RETURN parts;
END
$$;

CREATE FUNCTION turnlog.anthropic_read(message json) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    m turnlog.anthropic_fields := json_populate_record(NULL::turnlog.anthropic_fields, message);
    parts turnlog.part[];
    part turnlog.part;
BEGIN
    IF m.role IS NULL OR m.role NOT IN ('user', 'assistant', 'system') OR m.tool_calls IS NOT NULL THEN
        PERFORM turnlog.refuse_message('anthropic', message, '"role" must be system, user or assistant');
    ELSIF m.role = 'system' AND m.output_config::text ~ '^\{\s*"'
       AND coalesce(m.content::text, '""') IN ('""', '[]') THEN
        RETURN ARRAY[turnlog.new_part('system', 'opaque', doubtful => true)];
    ELSIF coalesce(json_typeof(m.content), '') NOT IN ('string', 'array') THEN
        PERFORM turnlog.refuse_message('anthropic', NULL, '"content" must be a string or a list');
    END IF;
    parts := turnlog.anthropic_read_blocks(m.role, m.content);
    part := coalesce(parts[1], turnlog.new_part(m.role, 'text', changed => true));
    IF part.kind = 'text' AND turnlog.is_blank(part.text) AND turnlog.is_blank(turnlog.joined_text(parts))
       AND NOT EXISTS (SELECT FROM unnest(parts) p WHERE p.kind <> 'text') THEN
        part.changed := true;
        parts[1] := part;
    ELSIF m.role = 'system' OR m.role = 'assistant' AND turnlog.ends_in_whitespace((parts[cardinality(parts)]).text) THEN
        part.doubtful := true;
        parts[1] := part;
    END IF;
    RETURN parts;
END
$$;
