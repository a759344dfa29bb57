CREATE FUNCTION turnlog._anthropic_write_media(m turnlog.media) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    media_type text := turnlog._media_type(m.url);
    source text := CASE
        WHEN m.text IS NOT NULL THEN format('{"type":"text","media_type":"text/plain","data":%s}', to_json(m.text))
        WHEN m.provider = 'anthropic' AND m.file_id IS NOT NULL
            THEN format('{"type":"file","file_id":%s}', to_json(m.file_id))
        WHEN media_type IS NULL THEN '{"type":"url","url":' || to_json(m.url)::text || '}'
        WHEN turnlog._is_common_image(media_type) OR media_type = 'application/pdf'
            THEN '{"type":"base64","media_type":"' || media_type || '","data":'
                || to_json(turnlog._bare_base64(m.url))::text || '}'
    END;
BEGIN
    RETURN CASE
        WHEN turnlog._media_kind(m) = 'image' THEN '{"type":"image","source":' || source || '}'
        WHEN m.type IN ('file', 'image')
            THEN '{"type":"document","source":' || source || coalesce(',"title":' || to_json(m.name)::text, '') || '}'
    END;
END
$$;

CREATE FUNCTION turnlog._anthropic_write_result(part turnlog.part) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    output text := turnlog._output_of(part);
    blocks text[];
BEGIN
    IF part.raw IS NOT NULL THEN
        RETURN turnlog._with_keys(part.raw, format('{"tool_use_id":%s}', to_json(part.id)));
    ELSIF part.media IS NOT NULL THEN
        blocks := array_remove(ARRAY(SELECT turnlog._anthropic_write_media(m) FROM unnest(part.media) m), NULL);
        output := CASE WHEN blocks = '{}' THEN output
            ELSE turnlog._as_list(turnlog._anthropic_text(nullif(part.output #>> '{}', '')) || blocks) END;
    END IF;
    RETURN turnlog._anthropic_spell_result(part.id, part.name, output, part.is_error);
END
$$;

-- NULL if the part has nothing that can be sent.
CREATE FUNCTION turnlog._anthropic_write_block(part turnlog.part) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    block text;
BEGIN
    IF part.raw IS NOT NULL AND (part.changed IS NOT TRUE OR part.kind NOT IN ('text', 'call', 'result')) THEN
        RETURN part.raw;
    ELSIF part.kind = 'call' THEN
        block := turnlog._anthropic_spell_call(part.id, part.name, part.text);
    ELSIF part.kind = 'result' THEN
        RETURN turnlog._anthropic_write_result(part);
    ELSIF part.kind = 'text' AND part.text <> '' THEN
        block := turnlog._anthropic_text(part.text);
    ELSE
        RETURN CASE WHEN part.role = 'user' THEN turnlog._anthropic_write_media(part.media[1]) END;
    END IF;
    RETURN CASE WHEN part.raw IS NULL THEN block ELSE turnlog._with_keys(part.raw, block) END;
END
$$;

CREATE FUNCTION turnlog._anthropic_write(parts turnlog.part[], original json) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    part turnlog.part;
    block text;
    blocks text[];
    has_substance boolean := false;
    words text; -- of the last block, if that came as a string
    message text;
BEGIN
    FOREACH part IN ARRAY parts LOOP
        CONTINUE WHEN part.kind = 'text' AND part.text IS NULL;
        block := turnlog._anthropic_write_block(part);
        CONTINUE WHEN block IS NULL;
        blocks := blocks || block;
        has_substance := has_substance OR part.kind <> 'text' OR NOT turnlog._is_blank(part.text);
        words := CASE WHEN part.kind = 'text' AND part.raw IS NULL THEN part.text END;
    END LOOP;
    IF NOT has_substance AND (part.role <> 'user' OR part.variant = 'moved') THEN
        RETURN NULL;
    END IF;
    message := turnlog._anthropic_spell_message(CASE part.role WHEN 'tool' THEN 'user' ELSE part.role END, CASE
        WHEN NOT has_substance THEN to_json(turnlog._no_text())::text
        WHEN words IS NOT NULL AND cardinality(blocks) = 1 THEN to_json(words)::text
        ELSE turnlog._as_list(blocks) END);
    RETURN CASE WHEN original IS NULL THEN message ELSE turnlog._with_keys(original, message) END;
END
$$;

-- One system message gives its content as it is. Several are joined as blocks.
CREATE FUNCTION turnlog._anthropic_write_preamble(messages json[]) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    contents json[] := ARRAY(SELECT turnlog._readable(message) -> 'content' FROM unnest(messages) AS message);
BEGIN
    IF cardinality(messages) = 1 THEN
        RETURN contents[1]::text;
    END IF;
    RETURN turnlog._as_list(ARRAY(
        SELECT unnest(CASE WHEN json_typeof(content) = 'string' THEN ARRAY[format('{"type":"text","text":%s}', content)]
                           ELSE turnlog._elements(content)::text[] END)
        FROM unnest(contents) AS content));
END
$$;
