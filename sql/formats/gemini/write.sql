-- Another provider's file id means nothing here, and Gemini reads no Office document and no GIF.
CREATE FUNCTION turnlog._gemini_write_media(m turnlog.media) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    media_type text := turnlog._media_type(m.url);
BEGIN
    RETURN CASE
        WHEN m.text IS NOT NULL THEN '{"inlineData":{"mimeType":"text/plain","data":"'
            || nullif(turnlog._text_as_base64(m.text), '') || '"}}'
        WHEN media_type ~ ('^(image/(png|jpeg|webp|hei[cf])|video/.*|application/pdf'
                           '|audio/(wav|mp3|mpeg|aiff|aac|ogg|flac|m4a|mp4|opus|webm|l16|alaw|mulaw))$')
            THEN format('{"inlineData":{"mimeType":%s,"data":', to_json(media_type))
                || to_json(turnlog._bare_base64(m.url))::text || '}}'
        WHEN m.url ~ '^https?:' OR m.provider = 'gemini' AND m.file_id IS NOT NULL
            THEN format('{"fileData":{"mimeType":%s,"fileUri":%s}}', to_json(turnlog._likely_type(m)),
                to_json(coalesce(m.url, m.file_id)))
    END;
END
$$;

-- One of Gemini's own calls or results under another id or name. All else in it stays, its signature too.
CREATE FUNCTION turnlog._gemini_mended(part turnlog.part, camel text, snake text) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN turnlog._with_keys(part.raw, format('{"%s":%s}', camel, turnlog._with_keys(
        turnlog._gemini_field(part.raw, camel, snake),
        concat('{"name":', to_json(part.name), ',"id":' || to_json(part.id)::text,
               CASE WHEN part.kind = 'call' THEN ',"args":' || turnlog._arguments_object(part.text) END, '}'),
        CASE WHEN part.id IS NULL THEN '{id}' ELSE '{}' END::text[])), ARRAY[snake]);
END
$$;

-- Any part but a call or a result.
CREATE FUNCTION turnlog._gemini_write_other(part turnlog.part) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN CASE
        WHEN part.kind <> 'text' THEN coalesce(part.raw::text, turnlog._gemini_write_media(part.media[1]))
        WHEN part.raw IS NOT NULL THEN turnlog._with_keys(part.raw, turnlog._gemini_text(part.text))
        WHEN part.text <> '' THEN turnlog._gemini_text(part.text)
    END;
END
$$;

-- Newer models refuse anything beside results, and older ones media inside them: both follow in a content of their own.
CREATE FUNCTION turnlog._gemini_write(parts turnlog.part[], original json) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    part turnlog.part;
    previous turnlog.part;
    results text[];
    others text[];
    is_blank boolean := true;
    call text;
    has_called boolean := false;
BEGIN
    FOREACH part IN ARRAY parts LOOP
        CONTINUE WHEN part.kind = 'media' AND part.role = 'system' AND part.raw IS NULL; -- a prompt takes only text
        IF part.raw IS NULL AND part.kind = 'call' THEN
            call := turnlog._gemini_spell_call(part.id, part.name, part.text);
            others := others || CASE WHEN has_called THEN call ELSE turnlog._gemini_signed(call) END;
            has_called := true;
        ELSIF part.raw IS NULL AND part.kind = 'result' THEN
            results := results
                || turnlog._gemini_spell_result(part.id, part.name, turnlog._output_of(part), part.is_error);
            IF part.media IS NOT NULL THEN
                others := others || ARRAY(SELECT turnlog._gemini_write_media(m) FROM unnest(part.media) m);
            END IF;
        ELSIF part.kind = 'result' THEN
            results := results || CASE WHEN part.changed
                THEN turnlog._gemini_mended(part, 'functionResponse', 'function_response') ELSE part.raw::text END;
        ELSIF part.kind = 'call' THEN
            others := others || CASE WHEN part.changed
                THEN turnlog._gemini_mended(part, 'functionCall', 'function_call') ELSE part.raw::text END;
            has_called := true;
        ELSIF turnlog._continues_text(previous, part) THEN
            part.text := previous.text || part.text;
            others[cardinality(others)] := turnlog._gemini_write_other(part);
        ELSE
            others := others || CASE WHEN part.raw IS NULL OR part.changed THEN turnlog._gemini_write_other(part)
                                     ELSE part.raw::text END;
        END IF;
        is_blank := is_blank AND part.kind = 'text' AND part.raw IS NULL AND turnlog._is_blank(part.text);
        previous := part;
    END LOOP;
    IF is_blank THEN
        others := NULL;
    END IF;
    RETURN nullif(concat_ws(',', turnlog._gemini_spell_message('tool', array_to_string(results, ',')),
        turnlog._gemini_spell_message(part.role, coalesce(nullif(array_to_string(others, ','), ''),
            CASE WHEN part.role = 'user' AND results IS NULL THEN turnlog._gemini_text(turnlog._no_text()) END))), '');
END
$$;

-- A whole systemInstruction comes back as it was given. Anything else is joined into one.
CREATE FUNCTION turnlog._gemini_write_preamble(messages json[]) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    first json := turnlog._readable(messages[1]);
BEGIN
    IF cardinality(messages) = 1 THEN
        RETURN CASE WHEN json_typeof(first -> 'content') = 'object' THEN (first -> 'content')::text
                    ELSE '{"parts":' || turnlog._gemini_prompt_parts(first)::text || '}' END;
    END IF;
    RETURN '{"parts":' || turnlog._as_list(ARRAY(
        SELECT json_array_elements(turnlog._gemini_prompt_parts(turnlog._readable(m)))::text
        FROM unnest(messages) m)) || '}';
END
$$;
