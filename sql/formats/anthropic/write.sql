CREATE FUNCTION turnlog.anthropic_write_media(m turnlog.media) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    media_type text := turnlog.media_type(m.url);
    source text := CASE
        WHEN m.text IS NOT NULL THEN format('{"type":"text","media_type":"text/plain","data":%s}', to_json(m.text))
        WHEN m.provider = 'anthropic' AND m.file_id IS NOT NULL
            THEN format('{"type":"file","file_id":%s}', to_json(m.file_id))
        WHEN media_type IS NULL THEN '{"type":"url","url":' || to_json(m.url)::text || '}'
        WHEN turnlog.is_common_image(media_type) OR media_type = 'application/pdf'
            THEN '{"type":"base64","media_type":"' || media_type || '","data":' || to_json(turnlog.inline_base64(m.url))::text || '}'
    END;
BEGIN
    RETURN CASE
        WHEN turnlog.media_kind(m) = 'image' THEN '{"type":"image","source":' || source || '}'
        WHEN m.type IN ('file', 'image')
            THEN '{"type":"document","source":' || source || coalesce(',"title":' || to_json(m.name)::text, '') || '}'
    END;
END
$$;

CREATE FUNCTION turnlog.anthropic_write_result(part turnlog.part) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    words text := coalesce(nullif(part.output::text, '""'),
                           CASE WHEN part.is_error THEN to_json(turnlog.no_text())::text END);
    blocks text[];
BEGIN
    IF part.raw IS NOT NULL THEN
        RETURN turnlog.with_keys(part.raw, format('{"tool_use_id":%s}', to_json(part.id)));
    ELSIF part.media IS NOT NULL THEN
        blocks := array_remove(ARRAY(SELECT turnlog.anthropic_write_media(m) FROM unnest(part.media) m), NULL);
    END IF;
    RETURN format('{"type":"tool_result","tool_use_id":%s,"content":%s%s}', to_json(part.id),
        CASE WHEN blocks <> '{}'
            THEN turnlog.as_list(('{"type":"text","text":' || words || '}') || blocks)
            ELSE coalesce(words, '""') END,
        CASE WHEN part.is_error THEN ',"is_error":true' END);
END
$$;

CREATE FUNCTION turnlog.anthropic_write(parts turnlog.part[], original json) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    part turnlog.part;
    block text;
    blocks text[] := '{}';
    has_substance boolean := false;
    words text;
BEGIN
    FOREACH part IN ARRAY parts LOOP
        block := CASE
            WHEN part.raw IS NOT NULL AND part.changed IS NOT TRUE THEN part.raw::text
            WHEN part.kind = 'text' THEN CASE WHEN part.text <> ''
                THEN turnlog.with_keys(part.raw, format('{"type":"text","text":%s}', to_json(part.text))) END
            WHEN part.kind = 'call' THEN turnlog.with_keys(part.raw,
                format('{"type":"tool_use","id":%s,"name":%s,"input":%s}',
                    to_json(part.id), to_json(part.name), turnlog.arguments_object(part.text)))
            WHEN part.kind = 'result' THEN turnlog.anthropic_write_result(part)
            ELSE coalesce(part.raw::text,
                CASE WHEN part.role = 'user' THEN turnlog.anthropic_write_media(part.media[1]) END)
        END;
        CONTINUE WHEN block IS NULL;
        blocks := blocks || block;
        has_substance := has_substance OR part.kind <> 'text' OR NOT turnlog.is_blank(part.text);
        words := CASE WHEN cardinality(blocks) = 1 AND part.kind = 'text' AND part.raw IS NULL THEN part.text END;
    END LOOP;
    IF NOT has_substance AND (part.role <> 'user' OR part.variant = 'moved') THEN
        RETURN NULL;
    END IF;
    RETURN turnlog.with_keys(original, format('{"role":"%s","content":%s}',
        CASE part.role WHEN 'tool' THEN 'user' ELSE part.role END,
        coalesce(to_json(CASE WHEN has_substance THEN words ELSE turnlog.no_text() END)::text,
                 turnlog.as_list(blocks))));
END
$$;

-- One system message gives its content as it is. Several are joined as blocks.
CREATE FUNCTION turnlog.anthropic_write_preamble(messages json[]) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    contents json[] := ARRAY(SELECT turnlog.readable(message) -> 'content' FROM unnest(messages) AS message);
BEGIN
    IF cardinality(messages) = 1 THEN
        RETURN contents[1]::text;
    END IF;
    RETURN turnlog.as_list(ARRAY(
        SELECT unnest(CASE WHEN json_typeof(content) = 'string' THEN ARRAY[format('{"type":"text","text":%s}', content)]
                           ELSE turnlog.elements(content)::text[] END)
        FROM unnest(contents) AS content));
END
$$;
