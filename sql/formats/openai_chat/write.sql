-- A tool message holds only text.
CREATE FUNCTION turnlog._openai_chat_arrange(parts turnlog.part[], at_start boolean, at_end boolean)
RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    part turnlog.part;
BEGIN
    FOREACH part IN ARRAY parts LOOP
        IF part.media IS NOT NULL THEN
            RETURN turnlog._with_media_moved(parts, of_errors_only => false);
        END IF;
    END LOOP;
    RETURN parts;
END
$$;

CREATE FUNCTION turnlog._openai_chat_write_media(m turnlog.media) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN CASE
        WHEN m.text IS NOT NULL THEN format('{"type":"text","text":%s}', to_json(m.text))
        WHEN turnlog._is_showable(m) AND m.url IS NOT NULL
            THEN format('{"type":"image_url","image_url":{"url":%s}}', to_json(m.url))
        WHEN m.type <> 'file' THEN NULL
        WHEN m.provider = 'openai' AND m.file_id IS NOT NULL
            THEN format('{"type":"file","file":{"file_id":%s}}', to_json(m.file_id))
        WHEN starts_with(m.url, 'data:application/pdf;')
            THEN format('{"type":"file","file":{"filename":%s,"file_data":%s}}',
                to_json(turnlog._file_name(m)), to_json(m.url))
    END;
END
$$;

CREATE FUNCTION turnlog._openai_chat_write_call(part turnlog.part) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    call text := CASE WHEN part.variant = 'custom'
        THEN format('{"id":%s,"type":"custom","custom":{"name":%s,"input":%s}}',
            to_json(part.id), to_json(part.name), to_json(part.text))
        ELSE turnlog._openai_chat_spell_call(part.id, part.name, part.text) END;
BEGIN
    RETURN CASE WHEN part.raw IS NULL THEN call ELSE turnlog._with_keys(part.raw, call) END;
END
$$;

CREATE FUNCTION turnlog._openai_chat_write_result(part turnlog.part) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN CASE WHEN part.raw IS NULL
        THEN turnlog._openai_chat_spell_result(part.id, part.name, turnlog._output_of(part), part.is_error)
        ELSE turnlog._with_keys(part.raw, concat('{"tool_call_id":', to_json(part.id), '}')) END;
END
$$;

-- A message's content: a list only if it needs one. NULL if it has nothing to say.
CREATE FUNCTION turnlog._openai_chat_write_content(parts turnlog.part[]) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    part turnlog.part;
    block text;
    blocks text[] := '{}';
    only_text boolean := true;
    words text := turnlog._joined_text(parts);
BEGIN
    FOREACH part IN ARRAY parts LOOP
        block := CASE
            WHEN part.kind = 'text' THEN CASE WHEN part.text IS NOT NULL
                THEN turnlog._with_keys(part.raw, format('{"type":"text","text":%s}', to_json(part.text))) END
            WHEN part.raw IS NOT NULL THEN part.raw::text
            WHEN part.role = 'user' OR part.role = 'system' AND (part.media[1]).text IS NOT NULL
                THEN turnlog._openai_chat_write_media(part.media[1]) END;
        CONTINUE WHEN block IS NULL;
        blocks := blocks || block;
        only_text := only_text AND part.kind = 'text' AND part.raw IS NULL;
    END LOOP;
    RETURN CASE
        WHEN NOT only_text THEN turnlog._as_list(blocks)
        WHEN part.variant = 'moved' THEN NULL
        WHEN part.role = 'user'
            THEN to_json(coalesce(words, CASE WHEN blocks = '{}' THEN turnlog._no_text() ELSE '' END))::text
        WHEN NOT turnlog._is_blank(words) THEN to_json(words)::text
    END;
END
$$;

CREATE FUNCTION turnlog._openai_chat_write(parts turnlog.part[], original json) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    part turnlog.part;
    results text[];
    calls text[];
    said turnlog.part[];
    content text;
BEGIN
    FOREACH part IN ARRAY parts LOOP
        IF part.kind = 'result' THEN
            results := results || turnlog._openai_chat_write_result(part);
        ELSIF part.kind = 'call' THEN
            calls := calls || turnlog._openai_chat_write_call(part);
        ELSE
            said := said || part;
        END IF;
    END LOOP;
    content := CASE WHEN said IS NOT NULL THEN turnlog._openai_chat_write_content(said) END;
    IF results IS NOT NULL OR content IS NULL AND calls IS NULL THEN
        RETURN array_to_string(results, ',');
    END IF;
    content := turnlog._openai_chat_spell_message(
        coalesce(original ->> 'role', part.role), content, array_to_string(calls, ','));
    RETURN CASE WHEN original IS NULL THEN content ELSE turnlog._with_keys(original, content,
        CASE WHEN calls IS NULL THEN '{refusal,audio,tool_calls}' ELSE '{refusal,audio}' END::text[]) END;
END
$$;
