-- What a cut does to the parts of a step.

CREATE FUNCTION turnlog._result_left_out() RETURNS json
LANGUAGE sql IMMUTABLE
RETURN '"[This result was left out to save space.]"'::json;

-- Replaces each result that has more bytes than max_result and, if asked, each image or file, by a line that says so.
-- A result that is no longer than that line stays.
CREATE FUNCTION turnlog._given_way(parts turnlog.part[], max_result int, media_too boolean, media_cost int)
RETURNS turnlog.part[]
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    part turnlog.part;
    sent turnlog.part[] := '{}';
BEGIN
    max_result := greatest(max_result, octet_length(turnlog._result_left_out()::text));
    FOREACH part IN ARRAY parts LOOP
        IF part.kind = 'result' AND turnlog._result_bytes(part, media_cost) > max_result THEN
            part.output := turnlog._result_left_out();
        ELSIF part.kind = 'media' AND media_too THEN
            part.kind := 'text';
            part.text := '[An image or file was left out to save space.]';
        ELSE
            sent := sent || part;
            CONTINUE;
        END IF;
        part.media := NULL;
        part.raw := NULL;
        part.changed := true;
        sent := sent || part;
    END LOOP;
    RETURN sent;
END
$$;

-- What a result takes of a budget: its text, and its media or the blocks that are not text.
CREATE FUNCTION turnlog._result_bytes(result turnlog.part, media_cost int) RETURNS bigint
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    envelope CONSTANT int := 200; -- a stored result has more than this beside its text only if it holds other blocks
BEGIN
    IF result.media IS NULL THEN
        RETURN greatest(octet_length(result.output::text), octet_length(result.raw::text) - envelope);
    END IF;
    RETURN coalesce(octet_length(result.output::text), 0)
        + (SELECT sum(media_cost + coalesce(octet_length(m.text), 0)) FROM unnest(result.media) m);
END
$$;

-- What the images and files in rendered messages add to their bytes, counted at a fixed cost and not as base64.
CREATE FUNCTION turnlog._media_bytes(parts turnlog.part[], messages text, media_cost int) RETURNS bigint
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    part turnlog.part;
    bytes bigint := 0;
BEGIN
    FOREACH part IN ARRAY parts LOOP
        IF part.media IS NOT NULL AND part.kind <> 'void' THEN
            bytes := bytes + cardinality(part.media) * media_cost - turnlog._inline_bytes(part.media, messages);
        END IF;
    END LOOP;
    RETURN bytes;
END
$$;
