CREATE FUNCTION turnlog.openai_responses_write_media(m turnlog.media) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    source text := CASE
        WHEN m.provider = 'openai' AND m.file_id IS NOT NULL THEN '"file_id":' || to_json(m.file_id)::text
        WHEN m.type = 'image' THEN '"image_url":' || to_json(m.url)::text
        WHEN turnlog.media_type(m.url) IS NULL THEN '"file_url":' || to_json(m.url)::text
        ELSE format('"filename":%s,"file_data":%s', to_json(turnlog.file_name(m)), to_json(m.url))
    END;
BEGIN
    RETURN CASE
        WHEN m.text IS NOT NULL THEN format('{"type":"input_text","text":%s}', to_json(m.text))
        WHEN turnlog.is_showable(m) THEN '{"type":"input_image",' || source || ',"detail":"auto"}'
        WHEN m.type = 'file' AND turnlog.media_type(m.url) IS DISTINCT FROM 'application/octet-stream'
            THEN '{"type":"input_file",' || source || '}'
    END;
END
$$;

CREATE FUNCTION turnlog.openai_responses_write_result(part turnlog.part) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    words text := coalesce(part.output, '""');
    blocks text[];
BEGIN
    IF part.media IS NOT NULL THEN
        blocks := array_remove(ARRAY(SELECT turnlog.openai_responses_write_media(m) FROM unnest(part.media) m), NULL);
    END IF;
    RETURN format(
        CASE part.variant
            WHEN 'custom' THEN '{"type":"custom_tool_call_output","call_id":%s,"output":%s}'
            WHEN 'apply_patch' THEN '{"type":"apply_patch_call_output","call_id":%s,"status":"failed","output":%3$s}'
            WHEN 'local_shell' THEN '{"type":"local_shell_call_output","call_id":%s,"output":%3$s}'
            WHEN 'shell' THEN '{"type":"shell_call_output","call_id":%s,'
                              '"output":[{"stdout":"","stderr":%3$s,"outcome":{"type":"timeout"}}]}'
            ELSE '{"type":"function_call_output","call_id":%s,"output":%s}'
        END,
        to_json(part.id),
        CASE WHEN blocks <> '{}'
            THEN turnlog.as_list(('{"type":"input_text","text":' || nullif(words, '""') || '}') || blocks)
            ELSE words END,
        words);
END
$$;

-- Any part that is an item of its own.
CREATE FUNCTION turnlog.openai_responses_write_item(part turnlog.part) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    fields text;
BEGIN
    IF part.kind = 'result' AND part.raw IS NULL THEN
        RETURN CASE WHEN part.variant IS NULL AND part.media IS NULL
            THEN concat('{"type":"function_call_output","call_id":', to_json(part.id), ',"output":',
                coalesce(part.output, '""'), '}')
            ELSE turnlog.openai_responses_write_result(part) END;
    END IF;
    fields := CASE
        WHEN part.id IS NULL THEN '{}'
        WHEN part.kind <> 'call' OR part.text IS NULL THEN concat('{"call_id":', to_json(part.id), '}')
        ELSE concat('{"type":', CASE WHEN part.variant = 'custom' THEN '"custom_tool_call"' ELSE '"function_call"' END,
            ',"call_id":', to_json(part.id), ',"name":', to_json(part.name),
            CASE WHEN part.variant = 'custom' THEN ',"input":' ELSE ',"arguments":' END, to_json(part.text), '}') END;
    RETURN CASE WHEN part.raw IS NULL THEN fields
        ELSE turnlog.with_keys(part.raw, fields, CASE WHEN part.item_id IS NULL THEN '{id}' ELSE '{}' END::text[]) END;
END
$$;

-- NULL if it has nothing to say.
CREATE FUNCTION turnlog.openai_responses_write_message(parts turnlog.part[], original json) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    part turnlog.part;
    blocks text[] := '{}';
    words text := turnlog.joined_text(parts);
    only_text boolean := json_typeof(original -> 'content') IS DISTINCT FROM 'array';
    content text;
BEGIN
    FOREACH part IN ARRAY parts LOOP
        IF part.kind = 'text' THEN
            blocks := blocks || turnlog.with_keys(part.raw, format(CASE
                WHEN part.role <> 'assistant' THEN '{"type":"input_text","text":%s}'
                WHEN part.raw IS NULL THEN '{"type":"output_text","text":%s,"annotations":[]}'
                ELSE '{"text":%s}' END, to_json(coalesce(part.text, ''))));
        ELSE
            content := coalesce(part.raw::text,
                CASE WHEN part.role <> 'assistant' THEN turnlog.openai_responses_write_media(part.media[1]) END);
            blocks := blocks || array_remove(ARRAY[content], NULL);
            only_text := only_text AND content IS NULL;
        END IF;
    END LOOP;
    content := CASE
        WHEN blocks = '{}' THEN CASE WHEN part.role = 'user' THEN to_json(turnlog.no_text())::text END
        WHEN NOT only_text THEN turnlog.as_list(blocks)
        WHEN part.role = 'user' OR original IS NOT NULL OR NOT turnlog.is_blank(words)
            THEN to_json(coalesce(words, ''))::text
    END;
    RETURN CASE WHEN content IS NOT NULL THEN turnlog.with_keys(original,
        format('{"role":%s,"content":%s}', coalesce(original -> 'role', to_json(part.role)), content),
        CASE WHEN (parts[1]).item_id IS NULL THEN '{id}' ELSE '{}' END::text[]) END;
END
$$;

CREATE FUNCTION turnlog.openai_responses_write(parts turnlog.part[], original json) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    part turnlog.part;
    items text[];
    said turnlog.part[];
BEGIN
    FOREACH part IN ARRAY parts LOOP
        IF part.kind IN ('call', 'result', 'reasoning') OR part.variant = 'reference'
           OR original ->> 'type' NOT IN ('message', '') THEN
            items := items || turnlog.openai_responses_write_item(part);
        ELSE
            said := said || part;
        END IF;
    END LOOP;
    RETURN nullif(array_to_string(CASE WHEN said IS NULL THEN items
        ELSE turnlog.openai_responses_write_message(said, original) || items END, ','), '');
END
$$;
