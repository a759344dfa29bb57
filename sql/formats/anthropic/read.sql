CREATE TYPE turnlog.anthropic_fields AS (
    role text, type text, content json, tool_calls json, output_config json, text json, id text, input json,
    tool_use_id text, is_error json, status text, thinking json, signature json, data json
);

CREATE FUNCTION turnlog.is_anthropic(source json) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN source -> 'stop_reason' IS NOT NULL OR source ->> 'type' IN (
    'tool_use', 'tool_result', 'server_tool_use', 'thinking', 'redacted_thinking', 'image', 'document');

CREATE FUNCTION turnlog.read_anthropic_media(type text, block json) RETURNS turnlog.media[]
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
            WHEN 'content' THEN turnlog.joined_text(turnlog.read_anthropic_blocks('user', source -> 'content'))
        END);
END
$$;

CREATE FUNCTION turnlog.read_anthropic_result(b turnlog.anthropic_fields, block json) RETURNS turnlog.part
LANGUAGE plpgsql STABLE AS $$
DECLARE
    result turnlog.part := turnlog.new_part('tool', 'result',
        CASE WHEN b.status = 'running' THEN '?' ELSE 'r' END, block,
        id => coalesce(b.tool_use_id, ''), variant => CASE WHEN b.status = 'running' THEN 'interim' END,
        is_error => b.is_error::text = 'true');
    inside turnlog.part[];
    stored text := coalesce((block -> 'content')::text, '""');
    content text := stored;
BEGIN
    IF json_typeof(b.content) = 'string' THEN
        result.text := b.content #>> '{}';
    ELSIF turnlog.is_block_list(b.content) THEN
        inside := turnlog.read_anthropic_blocks('user', b.content);
        result.text := turnlog.joined_text(inside);
        result.media := turnlog.all_media(inside);
        IF EXISTS (SELECT FROM unnest(inside) p WHERE p.mark = '!') THEN
            content := turnlog.as_list(ARRAY(SELECT p.raw::text FROM unnest(inside) p WHERE p.mark <> '!'));
        END IF;
    ELSE
        result.text := b.content::text;
        content := to_json(coalesce(result.text, ''));
    END IF;
    IF result.is_error AND content IN ('""', '[]') THEN
        content := to_json(turnlog.no_text());
    END IF;
    IF content <> stored OR json_typeof(block -> 'tool_use_id') IS DISTINCT FROM 'string' THEN
        result.mark := '!';
        result.raw := turnlog.with_keys(block, format('{"content":%s}', content));
    END IF;
    RETURN result;
END
$$;

CREATE FUNCTION turnlog.read_anthropic_block(role text, block json) RETURNS turnlog.part
LANGUAGE plpgsql STABLE AS $$
DECLARE
    type text := turnlog.block_type('anthropic', block);
    b turnlog.anthropic_fields := json_populate_record(NULL::turnlog.anthropic_fields, block);
BEGIN
    IF type = 'text' THEN
        RETURN turnlog.read_anthropic_text(role, block, turnlog.required_string('anthropic', block, 'text'));
    ELSIF type = 'tool_result' AND role = 'user' THEN
        RETURN turnlog.read_anthropic_result(b, block);
    ELSIF type = 'tool_use' AND role = 'assistant' THEN
        RETURN turnlog.new_part(role, 'call',
            CASE WHEN json_typeof(b.input) = 'object' AND json_typeof(block -> 'id') = 'string' THEN 'c' ELSE '!' END,
            block, coalesce(b.input #>> '{}', '{}'), coalesce(b.id, ''),
            turnlog.required_string('anthropic', block, 'name'));
    ELSIF type IN ('thinking', 'redacted_thinking') AND role = 'assistant' THEN
        RETURN turnlog.new_part(role, 'reasoning', CASE
            WHEN type = 'thinking' AND b.signature::text LIKE '"_%"' AND json_typeof(b.thinking) = 'string' THEN 'K'
            WHEN type <> 'thinking' AND b.data::text LIKE '"_%"' THEN 'K'
            ELSE '!' END, block, b.thinking #>> '{}');
    ELSIF type IN ('tool_result', 'tool_use', 'thinking', 'redacted_thinking') THEN
        PERFORM turnlog.refuse_message('anthropic', NULL, format('a %s message cannot hold a %s block', role, type));
    ELSIF type IN ('image', 'document', 'container_upload') THEN
        RETURN turnlog.new_part(role, 'media', turnlog.role_mark(role), block,
            media => turnlog.read_anthropic_media(type, block));
    ELSIF type IN ('server_tool_use', 'mcp_tool_use') THEN
        RETURN turnlog.new_part(role,
            CASE WHEN json_typeof(block -> 'id') = 'string' AND turnlog.accepts_call_id('anthropic', b.id, true)
                THEN 'hosted_call' ELSE 'void' END,
            '?', block, id => b.id, item_id => b.id);
    ELSIF type LIKE '%\_tool\_result' THEN
        RETURN turnlog.new_part(role, 'hosted_result', '?', block,
            id => CASE WHEN json_typeof(block -> 'tool_use_id') = 'string' THEN b.tool_use_id END);
    END IF;
    PERFORM turnlog.refuse_message('anthropic', block);
    RETURN turnlog.new_part(role, 'opaque', turnlog.role_mark(role), block);
END
$$;

CREATE FUNCTION turnlog.read_anthropic_text(role text, block json, words text) RETURNS turnlog.part
LANGUAGE sql IMMUTABLE
RETURN turnlog.new_part(role, 'text', CASE
    WHEN words = '' THEN '!'
    WHEN role = 'assistant' AND strpos(turnlog.whitespace(), right(words, 1)) > 0 THEN 'w'
    ELSE turnlog.role_mark(role) END, block, words);

CREATE FUNCTION turnlog.read_anthropic_blocks(role text, content json) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    block json;
    part turnlog.part;
    previous turnlog.part;
    parts turnlog.part[] := '{}';
BEGIN
    IF json_typeof(content) = 'string' THEN
        RETURN ARRAY[turnlog.read_anthropic_text(role, block, content #>> '{}')];
    END IF;
    FOREACH block IN ARRAY turnlog.elements(content) LOOP
        part := turnlog.read_anthropic_block(role, block);
        -- A hosted call with its result right behind it needs no repair.
        IF part.kind = 'hosted_result' AND previous.kind = 'hosted_call'
           AND previous.id = part.id AND role = 'assistant' THEN
            previous.mark := 'A';
            part.mark := 'A';
            parts[cardinality(parts)] := previous;
        END IF;
        parts := parts || part;
        previous := part;
    END LOOP;
    RETURN parts;
END
$$;

CREATE FUNCTION turnlog.read_anthropic(message json) RETURNS turnlog.part[]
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
        RETURN ARRAY[turnlog.new_part('system', 'opaque', '?')];
    ELSIF coalesce(json_typeof(m.content), '') NOT IN ('string', 'array') THEN
        PERFORM turnlog.refuse_message('anthropic', NULL, '"content" must be a string or a list');
    END IF;
    parts := turnlog.read_anthropic_blocks(m.role, m.content);
    part := coalesce(parts[1], turnlog.new_part(m.role, 'text', '!'));
    IF part.kind = 'text' AND turnlog.is_blank(part.text) AND turnlog.is_blank(turnlog.joined_text(parts))
       AND NOT EXISTS (SELECT FROM unnest(parts) p WHERE p.kind <> 'text') THEN
        part.mark := '!';
        parts[1] := part;
    ELSIF m.role = 'system' AND part.mark <> '!' THEN
        part.mark := '?';
        parts[1] := part;
    END IF;
    RETURN parts;
END
$$;
