-- A tool message cannot hold an image or a file, so those follow the run of results as a user message.
CREATE FUNCTION turnlog.openai_chat_arrange(parts turnlog.part[], at_start boolean, at_end boolean)
RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    part turnlog.part;
    media turnlog.media;
    held turnlog.part[];
    arranged turnlog.part[] := '{}';
BEGIN
    FOREACH part IN ARRAY parts LOOP
        IF held IS NOT NULL AND part.kind <> 'result' THEN
            arranged := arranged || held;
            held := NULL;
        END IF;
        arranged := arranged || part;
        CONTINUE WHEN part.kind <> 'result' OR part.raw IS NOT NULL OR part.media IS NULL;
        FOREACH media IN ARRAY part.media LOOP
            IF turnlog.openai_chat_write_media(media) IS NOT NULL THEN
                held := held || turnlog.new_part('user', 'media', media => ARRAY[media]);
            END IF;
        END LOOP;
    END LOOP;
    RETURN arranged || held;
END
$$;

CREATE FUNCTION turnlog.openai_chat_write_media(m turnlog.media) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN CASE
        WHEN m.text IS NOT NULL THEN format('{"type":"text","text":%s}', to_json(m.text))
        WHEN m.type = 'image' AND m.url IS NOT NULL
            THEN format('{"type":"image_url","image_url":{"url":%s}}', to_json(m.url))
        WHEN m.type <> 'file' THEN NULL
        WHEN m.provider = 'openai' AND m.file_id IS NOT NULL
            THEN format('{"type":"file","file":{"file_id":%s}}', to_json(m.file_id))
        WHEN turnlog.media_type(m.url) IS NOT NULL
            THEN format('{"type":"file","file":{"filename":%s,"file_data":%s}}',
                to_json(turnlog.file_name(m)), to_json(m.url))
    END;
END
$$;

CREATE FUNCTION turnlog.openai_chat_write_call(part turnlog.part) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN turnlog.with_keys(part.raw, format('{"id":%1$s,"type":"%2$s","%2$s":{"name":%3$s,"%4$s":%5$s}}',
        to_json(part.id), coalesce(part.variant, 'function'), to_json(part.name),
        CASE WHEN part.variant = 'custom' THEN 'input' ELSE 'arguments' END, to_json(part.text)));
END
$$;

CREATE FUNCTION turnlog.openai_chat_write(parts turnlog.part[], original json) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    part turnlog.part;
    results text[];
    calls text[];
    blocks text[] := '{}';
    words text := turnlog.joined_text(parts);
    only_text boolean := true;
    content text;
BEGIN
    FOREACH part IN ARRAY parts LOOP
        IF part.kind = 'result' THEN
            results := results || turnlog.with_keys(part.raw, format('{"role":"tool","tool_call_id":%s%s}',
                to_json(part.id),
                CASE WHEN part.raw IS NULL THEN ',"content":' || coalesce(part.output, '""')::text END));
        ELSIF part.kind = 'call' THEN
            calls := calls || turnlog.openai_chat_write_call(part);
        ELSIF part.kind = 'text' AND part.text IS NOT NULL THEN
            blocks := blocks || turnlog.with_keys(part.raw, format('{"type":"text","text":%s}', to_json(part.text)));
            only_text := only_text AND part.raw IS NULL;
        ELSIF part.kind IN ('media', 'opaque') THEN
            content := coalesce(part.raw::text,
                CASE WHEN part.role = 'user' THEN turnlog.openai_chat_write_media(part.media[1]) END);
            blocks := blocks || array_remove(ARRAY[content], NULL);
            only_text := only_text AND content IS NULL;
        END IF;
    END LOOP;
    IF results IS NOT NULL THEN
        RETURN array_to_string(results, ',');
    END IF;
    content := CASE
        WHEN NOT only_text THEN turnlog.as_list(blocks)
        WHEN part.role = 'user'
            THEN to_json(coalesce(words, CASE WHEN blocks = '{}' THEN turnlog.no_text() ELSE '' END))::text
        WHEN NOT turnlog.is_blank(words) THEN to_json(words)::text
        WHEN calls IS NOT NULL THEN 'null'
    END;
    IF content IS NULL THEN
        RETURN NULL;
    END IF;
    RETURN turnlog.with_keys(original,
        format('{"role":%s,"content":%s%s}',
            coalesce(original -> 'role', to_json(part.role)), content, ',"tool_calls":' || turnlog.as_list(calls)),
        CASE WHEN calls IS NULL THEN '{refusal,audio,tool_calls}' ELSE '{refusal,audio}' END::text[]);
END
$$;
