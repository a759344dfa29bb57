CREATE FUNCTION turnlog._bedrock_write_result(part turnlog.part) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    output text := turnlog._output_of(part);
    blocks text[];
BEGIN
    IF part.raw IS NOT NULL THEN
        RETURN format('{"toolResult":%s}', turnlog._with_keys(part.raw -> 'toolResult', format(
            '{"toolUseId":%s,"content":%s}', to_json(part.id), turnlog._as_list(ARRAY(
                SELECT turnlog._bedrock_renamed(b, part, n)
                FROM json_array_elements(part.raw #> '{toolResult,content}') WITH ORDINALITY AS content (b, n))))));
    ELSIF part.media IS NOT NULL THEN
        blocks := ARRAY(SELECT turnlog._bedrock_write_media(part.media[n], part, n)
                        FROM generate_subscripts(part.media, 1) n);
    END IF;
    RETURN turnlog._bedrock_result(part.id, output, part.is_error, nullif(array_to_string(blocks, ','), ''));
END
$$;

-- Any block that is not sent as stored. NULL if it cannot be sent at all.
CREATE FUNCTION turnlog._bedrock_write_block(part turnlog.part) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF part.kind = 'result' THEN
        RETURN turnlog._bedrock_write_result(part);
    ELSIF part.kind = 'call' THEN
        RETURN turnlog._bedrock_spell_call(part.id, part.name, part.text);
    ELSIF part.kind = 'text' THEN
        RETURN CASE WHEN NOT turnlog._is_blank(part.text) THEN turnlog._bedrock_text(part.text) END;
    ELSIF part.kind = 'media' THEN
        RETURN CASE WHEN part.role = 'user' THEN coalesce(
            turnlog._bedrock_renamed(part.raw, part, NULL),
                turnlog._bedrock_write_media(part.media[1], part, NULL)) END;
    END IF;
    RETURN part.raw::text;
END
$$;

-- A cache point needs a block before it that is not reasoning, reasoning needs output after it, and a document a text.
CREATE FUNCTION turnlog._bedrock_sendable(blocks text[]) RETURNS text[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    block text;
    keys text[] := '{}';
    kept text[] := '{}';
    through int := 0; -- the last block that is not reasoning
BEGIN
    FOREACH block IN ARRAY blocks LOOP
        CONTINUE WHEN turnlog._bedrock_key(block) = 'cachePoint' AND (keys = '{}' OR through < cardinality(kept));
        keys := keys || turnlog._bedrock_key(block);
        kept := kept || block;
        through := CASE WHEN turnlog._bedrock_key(block) = 'reasoningContent' THEN through ELSE cardinality(kept) END;
    END LOOP;
    RETURN kept[:through] || CASE WHEN 'document' = ANY (keys) AND 'text' <> ALL (keys)
                                  THEN ARRAY[turnlog._bedrock_text(turnlog._no_text())] END;
END
$$;

-- The pieces of another format's reply are one text, because a blank block between two would be refused.
CREATE FUNCTION turnlog._bedrock_write(parts turnlog.part[], original json) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    part turnlog.part;
    previous turnlog.part;
    blocks text[] := '{}';
    is_simple boolean := true;
BEGIN
    FOREACH part IN ARRAY parts LOOP
        IF turnlog._continues_text(previous, part) THEN
            part.text := previous.text || part.text;
            blocks := trim_array(blocks, 1);
        END IF;
        blocks := blocks || CASE
            WHEN part.raw IS NULL OR part.changed OR part.kind = 'text' AND turnlog._is_blank(part.text)
            THEN turnlog._bedrock_write_block(part) ELSE part.raw::text END;
        is_simple := is_simple AND part.kind IN ('text', 'call', 'result');
        previous := part;
    END LOOP;
    IF NOT is_simple THEN
        blocks := turnlog._bedrock_sendable(array_remove(blocks, NULL));
    END IF;
    RETURN turnlog._bedrock_spell_message(part.role, coalesce(nullif(array_to_string(blocks, ','), ''),
        CASE WHEN part.role = 'user' THEN turnlog._bedrock_text(turnlog._no_text()) END));
END
$$;

CREATE FUNCTION turnlog._bedrock_write_preamble(messages json[]) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF cardinality(messages) = 1 THEN
        RETURN turnlog._readable(messages[1]) ->> 'content';
    END IF;
    RETURN turnlog._as_list(ARRAY(
        SELECT json_array_elements(turnlog._readable(m) -> 'content')::text FROM unnest(messages) m));
END
$$;
