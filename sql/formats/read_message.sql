-- What admission and the projection need to know of one message event.
CREATE TYPE turnlog.reading AS (
    parts        turnlog.part[],
    role         text,
    shape        text,
    has_ids      boolean,
    text         text, -- NULL if the message makes no transcript row
    attachments  json,
    interactions json
);

CREATE FUNCTION turnlog.attachments_of(parts turnlog.part[]) RETURNS json
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        SELECT json_strip_nulls(json_agg(json_build_object(
            'type', m.type, 'name', m.name, 'media_type', turnlog.media_type(m.url), 'file_id', m.file_id,
            'url', CASE WHEN NOT starts_with(lower(left(m.url, 5)), 'data:') THEN m.url END)))
        FROM unnest(turnlog.all_media(parts)) m);
END
$$;

-- wire holds request items separated by commas, with no brackets around them.
CREATE FUNCTION turnlog.read_items(format text, wire text) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    list json := turnlog.readable(('[' || wire || ']')::json);
    item json;
    parts turnlog.part[] := '{}';
BEGIN
    FOREACH item IN ARRAY turnlog.elements(list) LOOP
        parts := parts || turnlog.read_item(format, item);
    END LOOP;
    RETURN parts;
END
$$;

CREATE FUNCTION turnlog.read_message(format text, data json, wire text, meta json) RETURNS turnlog.reading
LANGUAGE plpgsql STABLE AS $$
DECLARE
    said turnlog.reading;
    part turnlog.part;
    speaks boolean;
    has_media boolean;
BEGIN
    IF wire IS NULL THEN
        data := turnlog.readable(data);
        said.parts := turnlog.read_item(format, data);
    ELSE
        said := ROW(turnlog.read_items(format, wire), CASE WHEN wire = '' THEN 'assistant' END,
                    CASE WHEN wire = '' THEN '?' END, NULL, NULL, NULL, NULL)::turnlog.reading;
    END IF;
    FOREACH part IN ARRAY said.parts LOOP
        said.role := CASE WHEN said.role IN ('assistant', 'tool') THEN said.role ELSE part.role END;
        said.shape := concat(said.shape, part.mark);
        IF coalesce(part.id, part.item_id) IS NOT NULL THEN
            said.has_ids := true;
        END IF;
        IF part.kind = 'media' THEN
            has_media := true;
        ELSIF part.kind = 'text' AND part.text IS NOT NULL THEN
            speaks := true;
        END IF;
    END LOOP;
    IF said.role = 'user' OR (speaks OR has_media) AND said.role <> 'system' THEN
        said.text := coalesce(
            CASE WHEN cardinality(said.parts) = 1 THEN part.text ELSE turnlog.joined_text(said.parts) END, '');
        IF has_media THEN
            said.attachments := turnlog.attachments_of(said.parts);
        END IF;
    END IF;
    IF meta IS NOT NULL THEN
        said := turnlog.with_meta(said, turnlog.readable(meta));
    END IF;
    IF said.role <> 'user' AND said.text IS NOT NULL THEN
        IF turnlog.is_blank(said.text) AND coalesce(said.attachments, said.interactions) IS NULL THEN
            said.text := NULL;
        END IF;
    END IF;
    RETURN said;
END
$$;

-- Applies meta's audience, attachments and interactions. A message for the model alone makes no transcript row.
CREATE FUNCTION turnlog.with_meta(said turnlog.reading, meta json) RETURNS turnlog.reading
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    IF meta ->> 'audience' = 'model' THEN
        said.role := CASE WHEN said.role = 'tool' THEN 'tool' ELSE 'system' END;
        said.text := NULL;
    END IF;
    IF said.text IS NOT NULL THEN
        said.attachments := coalesce(
            CASE WHEN meta ->> 'attachments' <> '[]' THEN meta -> 'attachments' END, said.attachments);
        said.interactions := CASE WHEN meta ->> 'interactions' <> '[]' THEN meta -> 'interactions' END;
    END IF;
    RETURN said;
END
$$;
