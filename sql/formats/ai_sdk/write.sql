-- Several of the SDK's providers refuse a later system message, or a reply first. An error holds only text.
CREATE FUNCTION turnlog._ai_sdk_arrange(parts turnlog.part[], at_start boolean, at_end boolean) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    part turnlog.part;
    arranged turnlog.part[] := '{}';
BEGIN
    FOREACH part IN ARRAY turnlog._with_media_moved(parts, of_errors_only => true) LOOP
        CONTINUE WHEN part.kind = 'void';
        arranged := arranged || CASE part.role WHEN 'system' THEN turnlog._as_user_text(part) ELSE part END;
    END LOOP;
    RETURN CASE WHEN at_start THEN turnlog._with_user_first(arranged) ELSE arranged END;
END
$$;

CREATE FUNCTION turnlog._ai_sdk_write_media(m turnlog.media, in_result boolean) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    is_image boolean := turnlog._is_showable(m);
    is_inline boolean := starts_with(m.url, 'data:');
    source text := to_json(CASE WHEN is_inline THEN turnlog._bare_base64(m.url) WHEN m.url ~ '^https?:' THEN m.url END);
    label text := CASE WHEN is_inline OR NOT is_image
        THEN ',"mediaType":' || to_json(turnlog._likely_type(m))::text END;
    name text := CASE WHEN NOT is_image THEN ',"filename":' || to_json(m.name)::text END;
BEGIN
    RETURN CASE
        WHEN m.text IS NOT NULL THEN turnlog._ai_sdk_text(m.text)
        WHEN source IS NULL OR m.type = 'image' AND NOT is_image OR label LIKE '%octet-stream"' THEN NULL
        WHEN in_result THEN concat('{"type":"', CASE WHEN is_image THEN 'image' ELSE 'file' END,
            CASE WHEN is_inline THEN '-data","data":' ELSE '-url","url":' END, source, label,
            CASE WHEN is_inline THEN name END, '}')
        ELSE concat(CASE WHEN is_image THEN '{"type":"image","image":' ELSE '{"type":"file","data":' END,
                    source, label, name, '}') END;
END
$$;

CREATE FUNCTION turnlog._ai_sdk_write_result(part turnlog.part) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    output text := turnlog._output_of(part);
    media text;
BEGIN
    IF part.raw IS NOT NULL THEN
        RETURN turnlog._with_keys(part.raw,
            concat('{"toolCallId":', to_json(part.id), ',"toolName":', to_json(part.name), '}'));
    ELSIF part.media IS NOT NULL THEN
        media := (SELECT string_agg(turnlog._ai_sdk_write_media(m, true), ',') FROM unnest(part.media) m);
    END IF;
    RETURN CASE WHEN media IS NULL THEN turnlog._ai_sdk_spell_result(part.id, part.name, output, part.is_error)
        ELSE turnlog._ai_sdk_result(part.id, part.name, 'content',
            concat('[', '{"type":"text","text":' || nullif(output, '""') || '},', media, ']')) END;
END
$$;

-- NULL if it cannot be sent.
CREATE FUNCTION turnlog._ai_sdk_write_block(part turnlog.part) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN CASE
        WHEN part.raw IS NOT NULL AND part.changed IS NOT TRUE THEN part.raw::text
        WHEN part.kind = 'result' THEN turnlog._ai_sdk_write_result(part)
        WHEN part.kind = 'call'
            THEN turnlog._with_keys(part.raw, turnlog._ai_sdk_spell_call(part.id, part.name, part.text))
        WHEN part.kind = 'text'
            THEN CASE WHEN part.text <> '' THEN turnlog._with_keys(part.raw, turnlog._ai_sdk_text(part.text)) END
        WHEN part.raw IS NOT NULL THEN part.raw::text
        WHEN part.role = 'user' THEN turnlog._ai_sdk_write_media(part.media[1], false) END;
END
$$;

-- A message that is only text has it as a string. The pieces of another format's reply are one text.
CREATE FUNCTION turnlog._ai_sdk_write(parts turnlog.part[], original json) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    part turnlog.part;
    previous turnlog.part;
    blocks text[] := '{}';
    only_text boolean := true;
    words text := turnlog._joined_text(parts);
    message text;
BEGIN
    FOREACH part IN ARRAY parts LOOP
        IF turnlog._continues_text(previous, part) THEN
            part.text := previous.text || part.text;
            blocks := trim_array(blocks, 1);
        END IF;
        blocks := blocks || turnlog._ai_sdk_write_block(part);
        only_text := only_text AND (part.kind = 'text' AND part.raw IS NULL OR blocks[cardinality(blocks)] IS NULL);
        previous := part;
    END LOOP;
    message := CASE
        WHEN NOT only_text AND part.role <> 'system'
            THEN turnlog._ai_sdk_listing(part.role, array_to_string(blocks, ','))
        WHEN NOT turnlog._is_blank(words) THEN turnlog._ai_sdk_saying(part.role, words)
        WHEN part.role = 'user' THEN turnlog._ai_sdk_saying(part.role, turnlog._no_text()) END;
    RETURN CASE WHEN message IS NOT NULL THEN turnlog._with_keys(original, message) END;
END
$$;

-- One text, unless a message has providerOptions, such as a cache mark, which only a list of messages can carry.
CREATE FUNCTION turnlog._ai_sdk_write_preamble(messages json[]) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT CASE WHEN count(m ->> 'providerOptions') > 0 THEN turnlog._as_list(messages::text[])
                        WHEN count(*) = 1 THEN min((m -> 'content')::text)
                        ELSE to_json(string_agg(m ->> 'content', E'\n\n'))::text END
            FROM unnest(messages) AS message, turnlog._readable(message) AS m);
END
$$;
