CREATE TYPE turnlog.anthropic_message_fields AS (
    role text, content json, tool_calls json, output_config json,
    text json, message json, parts json, images json, attachments json -- other shapes have these
);

-- Inline bytes that are not what their block says, or that no such block can hold, are written anew.
CREATE FUNCTION turnlog._anthropic_read_media(role text, type text, block json) RETURNS turnlog.part
LANGUAGE plpgsql STABLE AS $$
DECLARE
    source json := block -> 'source';
    sort text := source ->> 'type';
    media turnlog.media[] := turnlog._new_media(CASE WHEN type = 'image' THEN 'image' ELSE 'file' END,
        CASE WHEN sort = 'base64' THEN format('data:%s;base64,%s', source ->> 'media_type', source ->> 'data')
             ELSE source ->> 'url' END,
        coalesce(source ->> 'file_id', block ->> 'file_id'), 'anthropic', block ->> 'title',
        CASE sort
            WHEN 'text' THEN source ->> 'data'
            WHEN 'content' THEN turnlog._joined_text(turnlog._anthropic_read_blocks('user', source -> 'content'))
        END);
    part turnlog.part := turnlog._new_part(role, 'media', block, media => media);
BEGIN
    IF sort = 'base64' AND ((media[1]).relabelled OR (turnlog._is_common_image(source ->> 'media_type')
                                                      OR source ->> 'media_type' = 'application/pdf') IS NOT TRUE) THEN
        part.raw := turnlog._anthropic_write_media(media[1]);
        part.changed := true;
    ELSIF sort IS NULL AND type <> 'container_upload' THEN
        part.problem := (turnlog._lacking(role, '"source" object')).problem;
        part.doubtful := true;
    END IF;
    RETURN part;
END
$$;

-- Any block but text, a call, a result or thinking in its place. role is "tool" inside a result.
CREATE FUNCTION turnlog._anthropic_read_other(role text, b turnlog.anthropic_fields, block json) RETURNS turnlog.part
LANGUAGE plpgsql STABLE AS $$
DECLARE
    id text := CASE WHEN json_typeof(coalesce(b.tool_use_id, b.id)) = 'string'
        THEN coalesce(b.tool_use_id, b.id) #>> '{}' END;
BEGIN
    RETURN CASE
        WHEN b.type IN ('image', 'document', 'container_upload') THEN turnlog._anthropic_read_media(role, b.type, block)
        WHEN role = 'tool' THEN turnlog._new_part(role, 'text', block,
            CASE WHEN b.type = 'search_result' THEN turnlog._anthropic_search_text(block) ELSE block::text END)
        WHEN b.type = 'search_result' THEN turnlog._new_part(role, 'opaque', block,
            media => turnlog._new_media('file', NULL, NULL, NULL, NULL, turnlog._anthropic_search_text(block)))
        WHEN b.type = 'text' THEN turnlog._lacking(role, '"text" string')
        WHEN b.type IN ('tool_result', 'tool_use', 'thinking', 'redacted_thinking')
            THEN turnlog._problem_part(role,
                format('a %s message cannot hold a %s block: check its "role"', role, b.type))
        WHEN b.type IN ('server_tool_use', 'mcp_tool_use') THEN turnlog._new_part(role,
            CASE WHEN role = 'assistant' AND id ~ '^[a-zA-Z0-9_-]+$' AND b.tool_use_id IS NULL
                THEN 'hosted_call' ELSE 'void' END,
            block, id => id, item_id => id, doubtful => true)
        WHEN b.type LIKE '%\_tool\_result' THEN turnlog._new_part(role,
            CASE WHEN role = 'assistant' AND b.tool_use_id IS NOT NULL THEN 'hosted_result' ELSE 'void' END,
            block, id => id, doubtful => true)
        WHEN b.type = 'compaction' AND role = 'system' THEN turnlog._void_part(role)
        WHEN b.type = 'compaction' THEN turnlog._new_part(role, 'opaque', block, doubtful => true, variant => CASE
            WHEN b.signature::text <> '""' THEN 'restart' WHEN b.content::text <> '""' THEN 'digest' END)
        WHEN b.type = 'fallback' THEN turnlog._new_part(role, 'opaque', block, variant => 'fallback')
        ELSE turnlog._unknown_block('anthropic', role, block)
    END;
END
$$;

CREATE FUNCTION turnlog._anthropic_read_block(role text, block json) RETURNS turnlog.part
LANGUAGE plpgsql STABLE AS $$
DECLARE
    b turnlog.anthropic_fields := json_populate_record(
        NULL::turnlog.anthropic_fields, CASE WHEN json_typeof(block) = 'object' THEN block END);
    signed boolean;
BEGIN
    IF b.type = 'text' AND json_typeof(b.text) = 'string' THEN
        RETURN turnlog._new_part(role, 'text', block, b.text #>> '{}', changed => b.text::text = '""');
    ELSIF b.type = 'tool_result' AND role = 'user' THEN
        IF json_typeof(b.content) = 'string' AND json_typeof(b.tool_use_id) = 'string'
           AND b.status IS NULL AND b.toolset_name IS NULL AND coalesce(b.is_error::text = 'false', true) THEN
            RETURN turnlog._new_part('tool', 'result', block, output => b.content, id => b.tool_use_id #>> '{}',
                is_error => b.is_error::text = 'true');
        END IF;
        RETURN turnlog._anthropic_read_result(b, block);
    ELSIF b.type = 'tool_use' AND role = 'assistant' THEN
        IF b.name::text LIKE '"_%"' THEN
            RETURN turnlog._new_part(role, 'call', block, coalesce(b.input #>> '{}', '{}'),
                id => coalesce(b.id #>> '{}', ''), name => b.name #>> '{}', caller => b.caller ->> 'tool_id',
                doubtful => b.caller ->> 'tool_id' IS NOT NULL OR b.toolset_name IS NOT NULL,
                changed => (json_typeof(b.input) = 'object' AND json_typeof(b.id) = 'string') IS NOT TRUE);
        END IF;
        RETURN turnlog._nameless_call(b.name);
    ELSIF b.type IN ('thinking', 'redacted_thinking') AND role = 'assistant' THEN
        signed := CASE WHEN b.type = 'thinking'
            THEN b.signature::text LIKE '"_%"' AND json_typeof(b.thinking) = 'string'
                       ELSE b.data::text LIKE '"_%"' END IS TRUE;
        RETURN turnlog._new_part(role, 'reasoning', block, b.thinking #>> '{}', signed => signed,
            changed => NOT signed);
    END IF;
    RETURN turnlog._anthropic_read_other(role, b, block);
END
$$;

-- What comes before a fallback block is from a model that then declined. Its calls were never made, and its thinking
-- is not for the model that took over.
CREATE FUNCTION turnlog._anthropic_declined(part turnlog.part) RETURNS turnlog.part
LANGUAGE sql IMMUTABLE AS $$ -- a string, or Citus would see a cycle
    SELECT CASE (part).kind
        WHEN 'call' THEN turnlog._void_part('assistant')
        WHEN 'reasoning' THEN turnlog._new_part('assistant', 'reasoning', (part).raw, (part).text, signed => false,
            changed => true)
        ELSE part END
$$;

CREATE FUNCTION turnlog._anthropic_read_blocks(role text, content json) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    block json;
    part turnlog.part;
    previous turnlog.part;
    settled int := 0; -- the parts up to the last fallback block
    parts turnlog.part[] := '{}';
BEGIN
    IF json_typeof(content) = 'string' THEN
        RETURN ARRAY[turnlog._new_part(role, 'text', words => content #>> '{}', changed => content::text = '""')];
    END IF;
    FOREACH block IN ARRAY turnlog._elements(content) LOOP
        part := turnlog._anthropic_read_block(role, block);
        IF part.kind = 'hosted_result' OR part.variant = 'fallback' THEN
            previous := parts[cardinality(parts)];
            IF part.variant = 'fallback' THEN
                FOR n IN settled + 1..cardinality(parts) LOOP
                    parts[n] := turnlog._anthropic_declined(parts[n]);
                END LOOP;
                settled := cardinality(parts);
            ELSIF previous.kind = 'hosted_call' AND previous.id = part.id THEN -- a pair like this needs no repair
                previous.doubtful := false;
                part.doubtful := false;
                parts[cardinality(parts)] := previous;
            END IF;
        END IF;
        parts := parts || part;
    END LOOP;
    RETURN parts;
END
$$;

-- Marks a message that is blank, that is an instruction, or that could not end a context.
CREATE FUNCTION turnlog._anthropic_judged(role text, parts turnlog.part[]) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    first turnlog.part := coalesce(parts[1], turnlog._new_part(role, 'text'));
BEGIN
    IF NOT EXISTS (SELECT FROM unnest(parts) p WHERE p.kind <> 'text' OR NOT turnlog._is_blank(p.text)) THEN
        first.changed := true;
    ELSIF role <> 'user' THEN
        first.doubtful := true;
    END IF;
    RETURN first || parts[2:];
END
$$;

CREATE FUNCTION turnlog._anthropic_read(message json) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    m turnlog.anthropic_message_fields := json_populate_record(NULL::turnlog.anthropic_message_fields, message);
    parts turnlog.part[];
BEGIN
    IF m.role = 'system' AND m.output_config::text ~ '^\{\s*"' AND coalesce(m.content::text, '""') IN ('""', '[]') THEN
        RETURN ARRAY[turnlog._new_part('system', 'opaque', doubtful => true)];
    ELSIF (m.role IN ('user', 'assistant', 'system') AND m.tool_calls IS NULL
           AND json_typeof(m.content) IN ('string', 'array')) IS NOT TRUE THEN
        RETURN ARRAY[turnlog._problem_part('assistant', CASE
            WHEN (m.role IN ('user', 'assistant', 'system')) IS NOT TRUE THEN '"role" must be system, user or assistant'
            WHEN m.tool_calls IS NOT NULL THEN 'a message has no "tool_calls": put tool_use blocks in "content"'
            ELSE '"content" must be a string or a list' END)];
    END IF;
    parts := turnlog._anthropic_read_blocks(m.role, m.content);
    IF m.role = 'system' OR cardinality(parts) = 0
       OR turnlog._ends_in_whitespace((parts[cardinality(parts)]).text) THEN
        parts := turnlog._anthropic_judged(m.role, parts);
    END IF;
    RETURN CASE WHEN num_nonnulls(m.text, m.message, m.parts, m.images, m.attachments) = 0 THEN parts
                ELSE turnlog._minding_strays(parts, message) END;
END
$$;
