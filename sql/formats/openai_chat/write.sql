-- A tool message holds only text.
CREATE FUNCTION turnlog.openai_chat_arrange(parts turnlog.part[], at_start boolean, at_end boolean)
RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    part turnlog.part;
BEGIN
    FOREACH part IN ARRAY parts LOOP
        IF part.media IS NOT NULL THEN
            RETURN turnlog.with_media_moved(parts, of_errors_only => false);
        END IF;
    END LOOP;
    RETURN parts;
END
$$;

CREATE FUNCTION turnlog.openai_chat_write_media(m turnlog.media) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN CASE
        WHEN m.text IS NOT NULL THEN format('{"type":"text","text":%s}', to_json(m.text))
        WHEN turnlog.is_showable(m) AND m.url IS NOT NULL
            THEN format('{"type":"image_url","image_url":{"url":%s}}', to_json(m.url))
        WHEN m.type <> 'file' THEN NULL
        WHEN m.provider = 'openai' AND m.file_id IS NOT NULL
            THEN format('{"type":"file","file":{"file_id":%s}}', to_json(m.file_id))
        WHEN starts_with(m.url, 'data:application/pdf;')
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
        ELSE
            content := coalesce(part.raw::text,
                CASE WHEN part.role = 'user' OR part.role = 'system' AND (part.media[1]).text IS NOT NULL
                     THEN turnlog.openai_chat_write_media(part.media[1]) END);
            blocks := blocks || array_remove(ARRAY[content], NULL);
            only_text := only_text AND content IS NULL;
        END IF;
    END LOOP;
    IF results IS NOT NULL THEN
        RETURN array_to_string(results, ',');
    END IF;
    content := CASE
        WHEN NOT only_text THEN turnlog.as_list(blocks)
        WHEN part.variant = 'moved' THEN NULL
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
