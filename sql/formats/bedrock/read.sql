CREATE TYPE turnlog.bedrock_message AS (role text, content json);

CREATE TYPE turnlog.bedrock_block AS (
    text json, "toolUse" json, "toolResult" json, "reasoningContent" json, "citationsContent" json, "cachePoint" json,
    type json
);

-- A toolUse or a toolResult.
CREATE TYPE turnlog.bedrock_exchange AS ("toolUseId" json, name json, input json, content json, status text, type text);

-- The name of the one document in a block, which a request may hold only once. NULL if it must get another anyway,
-- as must each of several in one result, since a block has only one id to compare.
CREATE FUNCTION turnlog._bedrock_item_id(media turnlog.media[]) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT CASE WHEN count(*) = 1 AND NOT bool_or(turnlog._bedrock_is_misnamed(m))
                        THEN 'document ' || min(m.name) END
            FROM unnest(media) m WHERE m.type = 'file');
END
$$;

-- Any other content of a result is a return value that nobody serialised, and is sent as its JSON text.
CREATE FUNCTION turnlog._bedrock_is_block_list(content json) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF json_typeof(content) IS DISTINCT FROM 'array' THEN
        RETURN false;
    END IF;
    RETURN NOT EXISTS (
        SELECT FROM json_array_elements(content) AS block
        WHERE json_typeof(block) <> 'object'
           OR array_to_string(turnlog._keys_of(block), ' ') !~ '^(text|json|image|document|video|searchResult)$');
END
$$;

-- A result that is more than one text. What Converse would refuse in it is mended here.
CREATE FUNCTION turnlog._bedrock_read_output(result turnlog.part, content json) RETURNS turnlog.part
LANGUAGE plpgsql STABLE AS $$
DECLARE
    block json;
    inner_part turnlog.part;
    lines text[];
    blocks text[] := '{}';
BEGIN
    IF NOT turnlog._bedrock_is_block_list(content) THEN
        RETURN turnlog._new_part('tool', 'result', output => to_json(coalesce(content #>> '{}', '')), id => result.id,
            is_error => result.is_error, changed => true);
    END IF;
    FOREACH block IN ARRAY turnlog._elements(content) LOOP
        inner_part := CASE WHEN coalesce(block -> 'text', block -> 'json') IS NULL
                           THEN turnlog._bedrock_read_media('tool', block) END;
        result.media := result.media || inner_part.media;
        result.problem := coalesce(result.problem, inner_part.problem);
        IF inner_part.media IS NULL THEN
            lines := lines || nullif(coalesce(block ->> 'text', block ->> 'json', block #>> '{}'), '');
        END IF;
        IF inner_part.media IS NOT NULL OR block -> 'searchResult' IS NOT NULL
           OR json_typeof(block -> 'json') = 'object' OR (block -> 'text')::text LIKE '"_%"' THEN
            blocks := blocks || block::text;
        ELSE
            blocks := blocks || ('{"text":' || to_json(lines[cardinality(lines)])::text || '}');
            result.changed := true;
        END IF;
    END LOOP;
    result.output := to_json(coalesce(array_to_string(lines, E'\n'), ''));
    IF result.is_error AND array_remove(blocks, NULL) = '{}' THEN
        result.raw := NULL;
        result.changed := true;
    ELSIF result.changed THEN
        result.raw := format('{"toolResult":%s}',
            turnlog._with_keys(result.raw -> 'toolResult', '{"content":' || turnlog._as_list(blocks) || '}'));
    END IF;
    IF result.media IS NOT NULL THEN
        result.item_id := turnlog._bedrock_item_id(result.media);
        result.changed := result.changed
            OR result.item_id IS NULL AND EXISTS (SELECT FROM unnest(result.media) m WHERE m.type = 'file');
    END IF;
    RETURN result;
END
$$;

CREATE FUNCTION turnlog._bedrock_read_exchange(role text, block json, call json, body json) RETURNS turnlog.part
LANGUAGE plpgsql STABLE AS $$
DECLARE
    x turnlog.bedrock_exchange := json_populate_record(
        NULL::turnlog.bedrock_exchange, CASE WHEN json_typeof(body) = 'object' THEN body END);
    id text := coalesce(x."toolUseId" #>> '{}', '');
    lacks_id boolean := json_typeof(x."toolUseId") IS DISTINCT FROM 'string';
    words json;
    result turnlog.part;
BEGIN
    IF call IS NOT NULL AND role = 'assistant' AND x.name::text LIKE '"_%"' THEN
        RETURN turnlog._new_part(role, CASE WHEN x.type = 'server_tool_use' THEN 'opaque' ELSE 'call' END, block,
            coalesce(x.input #>> '{}', '{}'), id => id, name => x.name #>> '{}',
            changed => lacks_id OR json_typeof(x.input) IS DISTINCT FROM 'object');
    ELSIF call IS NOT NULL THEN
        RETURN CASE WHEN role = 'assistant' THEN turnlog._nameless_call(call -> 'name')
                    ELSE turnlog._problem_part(role, 'a toolUse belongs in an assistant message') END;
    ELSIF role = 'system' OR json_typeof(body) <> 'object' OR x.status NOT IN ('success', 'error') THEN
        RETURN turnlog._problem_part(role,
            'a toolResult belongs in a user message, and its "status" is success or error');
    ELSIF role = 'assistant' THEN
        RETURN turnlog._new_part(role, 'hosted_result', block, id => id);
    END IF;
    words := x.content #> '{0,text}';
    result := turnlog._new_part('tool', 'result', block, output => words, id => id,
        is_error => nullif(x.status = 'error', false), changed => lacks_id);
    RETURN CASE WHEN words::text LIKE '"_%"'
                 AND octet_length(x.content::text) - octet_length(words::text) <= length('[{"text": }]')
        THEN result ELSE turnlog._bedrock_read_output(result, x.content) END;
END
$$;

CREATE FUNCTION turnlog._bedrock_read_other(role text, block json, b turnlog.bedrock_block) RETURNS turnlog.part
LANGUAGE plpgsql STABLE AS $$
DECLARE
    thought json := b."reasoningContent";
    part turnlog.part;
BEGIN
    IF thought IS NOT NULL THEN
        IF role <> 'assistant'
           OR num_nonnulls(thought #>> '{reasoningText,text}', thought ->> 'redactedContent') <> 1 THEN
            RETURN turnlog._problem_part(role,
                'reasoningContent belongs in an assistant message, and has "reasoningText" or "redactedContent"');
        END IF;
        RETURN turnlog._new_part(role, 'reasoning', block, thought #>> '{reasoningText,text}',
            signed => coalesce(thought #>> '{reasoningText,signature}', thought ->> 'redactedContent') <> '');
    ELSIF b."citationsContent" IS NOT NULL THEN
        RETURN turnlog._new_part(role, 'text', block, (
            SELECT string_agg(c ->> 'text', '') FROM unnest(turnlog._elements(b."citationsContent" -> 'content')) c));
    ELSIF b."cachePoint" IS NOT NULL THEN
        RETURN turnlog._new_part(role, 'opaque', block, variant => 'cache point');
    ELSIF role = 'system' AND coalesce(block -> 'toolAddition', block -> 'toolRemoval') IS NOT NULL THEN
        RETURN turnlog._new_part(role, 'opaque', block, variant => 'in place');
    ELSIF role = 'system' AND block -> 'guardContent' IS NULL THEN
        RETURN turnlog._problem_part(role,
            'a system message holds only text, guardContent, cachePoint, toolAddition and toolRemoval');
    ELSIF block #>> '{guardContent,text,text}' IS NOT NULL THEN
        RETURN turnlog._new_part(role, 'text', block, block #>> '{guardContent,text,text}');
    END IF;
    part := turnlog._bedrock_read_media(role, block);
    IF part.kind = 'media' THEN
        part.item_id := turnlog._bedrock_item_id(part.media);
        part.changed := role <> 'user' OR (part.media[1]).type = 'file' AND part.item_id IS NULL;
    END IF;
    RETURN part;
END
$$;

CREATE FUNCTION turnlog._bedrock_read_block(role text, block json) RETURNS turnlog.part
LANGUAGE plpgsql STABLE AS $$
DECLARE
    b turnlog.bedrock_block := json_populate_record(
        NULL::turnlog.bedrock_block, CASE WHEN json_typeof(block) = 'object' THEN block END);
    body json := coalesce(b.text, b."toolUse", b."toolResult");
BEGIN
    -- Only a block that is longer than its one known key allows has its keys counted.
    IF (octet_length(block::text) - octet_length(body::text)
        <= CASE WHEN b.text IS NULL THEN length('{"toolResult": }') ELSE length('{"text": }') END) IS NOT TRUE THEN
        IF json_typeof(block) <> 'object' OR b.type IS NOT NULL OR cardinality(turnlog._keys_of(block)) <> 1
           OR turnlog._null_keys(block) <> '{}' THEN
            RETURN turnlog._problem_part(role,
                'each block of content must be an object with one key, such as "text", and no "type"');
        END IF;
    END IF;
    IF b.text IS NULL THEN
        RETURN CASE WHEN body IS NULL THEN turnlog._bedrock_read_other(role, block, b)
                    ELSE turnlog._bedrock_read_exchange(role, block, b."toolUse", body) END;
    ELSIF json_typeof(b.text) <> 'string' THEN
        RETURN turnlog._problem_part(role, 'a block''s "text" must be a string');
    END IF;
    RETURN turnlog._new_part(role, 'text', block, b.text #>> '{}', changed => b.text::text = '""');
END
$$;

-- Marks the blocks that Converse refuses for what stands, or does not stand, beside them.
CREATE FUNCTION turnlog._bedrock_in_company(parts turnlog.part[]) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(
        SELECT CASE
            WHEN p.kind = 'hosted_result' AND first_value(p.kind) OVER (PARTITION BY p.id ORDER BY n) <> 'opaque'
                THEN turnlog._void_part(p.role)
            WHEN p.variant = 'cache point' AND coalesce(lag(p.kind) OVER (ORDER BY n), 'reasoning') = 'reasoning'
              OR p.kind = 'reasoning' AND n = cardinality(parts)
              OR p.kind = 'media' AND (p.media[1]).type = 'file' AND NOT bool_or(p.raw -> 'text' IS NOT NULL) OVER ()
              OR bool_and(p.variant IS NOT NULL OR p.kind = 'text' AND turnlog._is_blank(p.text)) OVER ()
                THEN turnlog._marked_changed(parts[n])
            ELSE parts[n] END
        FROM generate_subscripts(parts, 1) AS n, unnest(parts[n:n]) AS p ORDER BY n);
END
$$;

CREATE FUNCTION turnlog._bedrock_read(message json) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    m turnlog.bedrock_message := json_populate_record(NULL::turnlog.bedrock_message, message);
    block json;
    part turnlog.part;
    is_simple boolean := true;
    parts turnlog.part[];
BEGIN
    IF m.role = 'system' AND json_typeof(m.content) = 'string' THEN
        RETURN ARRAY[turnlog._new_part(m.role, 'text', words => m.content #>> '{}', changed => true)];
    ELSIF (m.role IN ('user', 'assistant', 'system') AND json_typeof(m.content) = 'array') IS NOT TRUE THEN
        RETURN ARRAY[turnlog._problem_part('user',
            '"role" must be system, user or assistant, and "content" a list of blocks')];
    END IF;
    FOREACH block IN ARRAY turnlog._elements(m.content) LOOP
        part := turnlog._bedrock_read_block(m.role, block);
        is_simple := is_simple
            AND (part.kind IN ('call', 'result') OR part.kind = 'text' AND NOT turnlog._is_blank(part.text));
        parts := parts || part;
    END LOOP;
    IF parts IS NULL THEN
        RETURN ARRAY[turnlog._new_part(m.role, 'text', changed => true)];
    ELSIF NOT is_simple THEN
        parts := turnlog._bedrock_in_company(parts);
    END IF;
    IF m.role = 'system' THEN
        parts[1].doubtful := true;
        RETURN turnlog._kept_in_place(parts);
    ELSIF turnlog._has_other_keys(message, m.role, m.content, length('{"role": "", "content": }')) THEN
        parts[1].changed := true;
        RETURN CASE WHEN turnlog._is_foreign('bedrock', message)
            THEN ARRAY[turnlog._problem_part(m.role, 'a message has only "role" and "content"')]
            ELSE turnlog._minding_strays(parts, message) END;
    END IF;
    RETURN parts;
END
$$;
