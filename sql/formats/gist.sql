-- What another format gets of a message is noted while it is read for admission, so that translating it parses nothing.
-- Its gist is one of these, or NULL if there is more to it, such as an image or a second text:
--
--   text             one text, which the transcript has
--   text and calls   that, and then calls
--   exchange         only calls, or only results
--   nothing          a reply that has only what stays in its own format, such as reasoning
--
-- Its excerpts say where its request form spells each call's arguments, or each result's output.
-- turnlog.calls keeps them.

-- Each search goes through the rest of the message, so one that is both wide and large gets no gist.
CREATE FUNCTION turnlog._is_cheap_to_search(parts int, bytes int) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN (parts - 1)::bigint * bytes < 20000000;

-- The reading with its gist and its excerpts, or unchanged if any part does not fit a gist.
CREATE FUNCTION turnlog._with_gist(said turnlog.reading, request_form text) RETURNS turnlog.reading
LANGUAGE plpgsql STABLE AS $$
DECLARE
    source bytea := convert_to(request_form, 'UTF8');
    part turnlog.part;
    found_at int4range := '[0,1)';
    excerpts int4range[];
    has_text boolean := false;
BEGIN
    FOREACH part IN ARRAY said.parts LOOP
        IF part.kind = (CASE said.role WHEN 'assistant' THEN 'call' ELSE 'result' END)
           AND part.variant IS NULL AND part.media IS NULL
           AND turnlog._is_cheap_to_search(cardinality(said.parts), length(source)) THEN
            found_at := coalesce(
                turnlog._find_verbatim(source, upper(found_at), coalesce(part.output, to_json(part.text))::text),
                turnlog._find_otherwise(source, upper(found_at), coalesce(part.output #>> '{}', part.text)));
            IF found_at IS NULL THEN
                RETURN said;
            END IF;
            excerpts := excerpts || found_at;
        ELSIF part.kind = 'text' AND part.role = said.role AND said.role IN ('user', 'assistant')
              AND NOT has_text AND excerpts IS NULL AND NOT turnlog._is_blank(part.text) THEN
            has_text := true;
        ELSIF said.role <> 'assistant' OR part.kind = 'call' OR turnlog._is_portable(part) THEN
            RETURN said;
        END IF;
    END LOOP;
    said.gist := CASE WHEN excerpts IS NULL THEN CASE WHEN has_text THEN 'text' ELSE 'nothing' END
                      WHEN has_text THEN 'text and calls' ELSE 'exchange' END;
    said.excerpts := excerpts;
    RETURN said;
END
$$;
