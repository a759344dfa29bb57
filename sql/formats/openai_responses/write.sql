CREATE FUNCTION turnlog._openai_responses_write_media(m turnlog.media) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    source text := CASE
        WHEN m.provider = 'openai' AND m.file_id IS NOT NULL THEN '"file_id":' || to_json(m.file_id)::text
        WHEN m.type = 'image' THEN '"image_url":' || to_json(m.url)::text
        WHEN turnlog._media_type(m.url) IS NULL THEN '"file_url":' || to_json(m.url)::text
        ELSE format('"filename":%s,"file_data":%s', to_json(turnlog._file_name(m)), to_json(m.url))
    END;
BEGIN
    RETURN CASE
        WHEN m.text IS NOT NULL THEN format('{"type":"input_text","text":%s}', to_json(m.text))
        WHEN turnlog._is_showable(m) THEN '{"type":"input_image",' || source || ',"detail":"auto"}'
        WHEN m.type = 'file' AND turnlog._media_type(m.url) IS DISTINCT FROM 'application/octet-stream'
            THEN '{"type":"input_file",' || source || '}'
    END;
END
$$;

CREATE FUNCTION turnlog._openai_responses_write_result(part turnlog.part) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    words text := turnlog._output_of(part);
    output text := words;
    blocks text[];
BEGIN
    IF part.media IS NOT NULL THEN
        blocks := array_remove(ARRAY(SELECT turnlog._openai_responses_write_media(m) FROM unnest(part.media) m), NULL);
        output := CASE WHEN blocks = '{}' THEN words
            ELSE turnlog._as_list(('{"type":"input_text","text":' || nullif(words, '""') || '}') || blocks) END;
    END IF;
    RETURN CASE part.variant
        WHEN 'custom' THEN format('{"type":"custom_tool_call_output","call_id":%s,"output":%s}',
            to_json(part.id), output)
        WHEN 'apply_patch' THEN format('{"type":"apply_patch_call_output","call_id":%s,"status":"failed","output":%s}',
            to_json(part.id), words)
        WHEN 'local_shell' THEN format('{"type":"local_shell_call_output","call_id":%s,"output":%s}',
            to_json(part.id), words)
        WHEN 'shell' THEN format('{"type":"shell_call_output","call_id":%s,'
            '"output":[{"stdout":"","stderr":%s,"outcome":{"type":"timeout"}}]}', to_json(part.id), words)
        ELSE turnlog._openai_responses_spell_result(part.id, part.name, output, part.is_error) END;
END
$$;

-- Any part that is an item of its own.
CREATE FUNCTION turnlog._openai_responses_write_item(part turnlog.part) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    fields text;
BEGIN
    IF part.kind = 'result' AND part.raw IS NULL THEN
        RETURN turnlog._openai_responses_write_result(part);
    END IF;
    fields := CASE
        WHEN part.id IS NULL THEN '{}'
        WHEN part.kind <> 'call' OR part.text IS NULL THEN concat('{"call_id":', to_json(part.id), '}')
        WHEN part.variant = 'custom' THEN format('{"type":"custom_tool_call","call_id":%s,"name":%s,"input":%s}',
            to_json(part.id), to_json(part.name), to_json(part.text))
        ELSE turnlog._openai_responses_spell_call(part.id, part.name, part.text) END;
    RETURN CASE WHEN part.raw IS NULL THEN fields
        ELSE turnlog._with_keys(part.raw, fields, CASE WHEN part.item_id IS NULL THEN '{id}' ELSE '{}' END::text[]) END;
END
$$;

-- NULL if it has nothing to say.
CREATE FUNCTION turnlog._openai_responses_write_message(parts turnlog.part[], original json) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    part turnlog.part;
    blocks text[] := '{}';
    words text := turnlog._joined_text(parts);
    only_text boolean := json_typeof(original -> 'content') IS DISTINCT FROM 'array';
    content text;
BEGIN
    FOREACH part IN ARRAY parts LOOP
        IF part.kind = 'text' THEN
            blocks := blocks || turnlog._with_keys(part.raw, format(CASE
                WHEN part.role <> 'assistant' THEN '{"type":"input_text","text":%s}'
                WHEN part.raw IS NULL THEN '{"type":"output_text","text":%s,"annotations":[]}'
                ELSE '{"text":%s}' END, to_json(coalesce(part.text, ''))));
        ELSE
            content := coalesce(part.raw::text,
                CASE WHEN part.role <> 'assistant' THEN turnlog._openai_responses_write_media(part.media[1]) END);
            blocks := blocks || array_remove(ARRAY[content], NULL);
            only_text := only_text AND content IS NULL;
        END IF;
    END LOOP;
    content := CASE
        WHEN blocks = '{}' THEN CASE WHEN part.role = 'user' THEN to_json(turnlog._no_text())::text END
        WHEN NOT only_text THEN turnlog._as_list(blocks)
        WHEN part.role = 'user' OR original IS NOT NULL OR NOT turnlog._is_blank(words)
            THEN to_json(coalesce(words, ''))::text
    END;
    RETURN CASE WHEN content IS NOT NULL THEN turnlog._with_keys(original,
        turnlog._openai_responses_spell_message(coalesce(original ->> 'role', part.role), content),
        CASE WHEN (parts[1]).item_id IS NULL THEN '{id}' ELSE '{}' END::text[]) END;
END
$$;

CREATE FUNCTION turnlog._openai_responses_write(parts turnlog.part[], original json) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    part turnlog.part;
    items text[];
    said turnlog.part[];
BEGIN
    FOREACH part IN ARRAY parts LOOP
        IF part.kind IN ('call', 'result', 'reasoning') OR part.variant = 'reference'
           OR original ->> 'type' NOT IN ('message', '') THEN
            items := items || turnlog._openai_responses_write_item(part);
        ELSE
            said := said || part;
        END IF;
    END LOOP;
    RETURN nullif(array_to_string(CASE WHEN said IS NULL THEN items
        ELSE turnlog._openai_responses_write_message(said, original) || items END, ','), '');
END
$$;
