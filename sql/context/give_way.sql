-- What a cut does to the parts of a step.

-- A part that no longer says what was stored, and why; see explain_request.sql.
CREATE FUNCTION turnlog._repaired(part turnlog.part, repair text) RETURNS turnlog.part
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    part.repair := repair;
    part.changed := true;
    IF part.kind <> 'call' THEN -- a call's block may hold a signature
        part.raw := NULL;
    END IF;
    RETURN part;
END
$$;

-- The head and the tail of a text, so many characters in all, and its size.
CREATE FUNCTION turnlog._clipped(words text, chars int) RETURNS text
LANGUAGE sql STABLE
RETURN concat(left(words, chars - chars / 2), E'\n[', length(words) - chars, ' of ', length(words),
              E' characters were left out here to save space.]\n', right(words, chars / 2));

-- Whether clipping would save more than its own line takes.
CREATE FUNCTION turnlog._is_too_long(words text, chars int) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN (length(words) > chars + 100) IS TRUE;

-- A result's text, and its media or the blocks that are not text.
CREATE FUNCTION turnlog._result_bytes(result turnlog.part, media_cost int) RETURNS bigint
LANGUAGE plpgsql STABLE AS $$
DECLARE
    envelope CONSTANT int := 200; -- a stored result has more than this beside its text only if it holds other blocks
BEGIN
    IF result.media IS NULL THEN
        RETURN greatest(octet_length(result.output::text), octet_length(result.raw::text) - envelope);
    END IF;
    RETURN coalesce(octet_length(result.output::text), 0) + (
        SELECT sum(coalesce(media_cost, 3 * turnlog._media_tokens(m)) + coalesce(octet_length(m.text), 0))
        FROM unnest(result.media) m);
END
$$;

-- A line in place of a result that has more bytes than max_result, and than that line.
CREATE FUNCTION turnlog._without_result(result turnlog.part, max_result int, media_cost int) RETURNS turnlog.part
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    line CONSTANT text := '"[This result was left out to save space.]"';
BEGIN
    IF turnlog._result_bytes(result, media_cost) > greatest(max_result, octet_length(line)) THEN
        result.output := line;
        result.media := NULL;
        RETURN turnlog._repaired(result, 'result_left_out');
    END IF;
    RETURN result;
END
$$;

-- A line in place of an image or a file, or of the first so many that a result has.
CREATE FUNCTION turnlog._without_media(part turnlog.part, count int, repair text) RETURNS turnlog.part
LANGUAGE plpgsql STABLE AS $$
DECLARE
    line CONSTANT text := '[An image or file was left out to save space.]';
BEGIN
    IF part.kind = 'result' THEN
        part.output := to_json(concat_ws(E'\n', nullif(part.output #>> '{}', ''), line));
    ELSE
        part.kind := 'text';
        part.text := line;
    END IF;
    part.media := CASE WHEN count < cardinality(part.media) THEN part.media[count + 1:] END;
    RETURN turnlog._repaired(part, repair);
END
$$;

-- What is not text stays only if it is small enough too.
CREATE FUNCTION turnlog._with_result_clipped(result turnlog.part, chars int) RETURNS turnlog.part
LANGUAGE plpgsql STABLE AS $$
DECLARE
    words text := result.output #>> '{}';
    beside_text bigint := turnlog._result_bytes(result, NULL) - coalesce(octet_length(result.output::text), 0);
BEGIN
    IF turnlog._is_too_long(words, chars) THEN
        result.output := to_json(turnlog._clipped(words, chars));
        result := turnlog._repaired(result, 'result_clipped');
    END IF;
    IF beside_text > chars AND (result.media IS NOT NULL OR result.raw IS NOT NULL) THEN
        RETURN turnlog._without_media(result, NULL, coalesce(result.repair, 'media_left_out'));
    END IF;
    RETURN result;
END
$$;

-- A function's arguments stay an object. Those of a tool that the provider has defined have a shape that it checks.
CREATE FUNCTION turnlog._with_arguments_clipped(call turnlog.part, chars int) RETURNS turnlog.part
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF coalesce(call.variant, 'custom') = 'custom' AND turnlog._is_too_long(call.text, chars) THEN
        call.text := turnlog._clipped(call.text, chars);
        call.text := CASE WHEN call.variant IS NULL THEN format('{"input":%s}', to_json(call.text)) ELSE call.text END;
        RETURN turnlog._repaired(call, 'arguments_clipped');
    END IF;
    RETURN call;
END
$$;

CREATE FUNCTION turnlog._given_way(f turnlog.frame, step bigint, parts turnlog.part[]) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    cut turnlog.cut := f.cut;
    is_cleared boolean := step <@ f.cleared;
    chars int := CASE step WHEN cut.large_step THEN cut.large_chars WHEN cut.edge_step THEN cut.edge_chars END;
    surplus int := CASE WHEN step = cut.media_until THEN cut.media_dropped END; -- images and files that must still go
    media int;
    part turnlog.part;
    sent turnlog.part[] := '{}';
BEGIN
    FOREACH part IN ARRAY parts LOOP
        media := CASE WHEN part.kind IN ('media', 'result') THEN cardinality(part.media) END;
        IF part.kind = 'media' AND is_cleared THEN
            part := turnlog._without_media(part, NULL, 'media_left_out');
        ELSIF media > 0 AND (step < cut.media_until OR surplus > 0) THEN
            part := turnlog._without_media(part, surplus, 'media_over_limit');
            surplus := surplus - media;
        END IF;
        IF part.kind = 'call' THEN
            part := turnlog._with_arguments_clipped(part, CASE WHEN is_cleared THEN cut.max_arguments ELSE chars END);
        ELSIF part.kind = 'result' AND (is_cleared OR step = cut.large_step AND cut.max_result IS NOT NULL) THEN
            part := turnlog._without_result(part, CASE WHEN is_cleared THEN 0 ELSE cut.max_result END, f.media_cost);
        ELSIF part.kind = 'result' AND chars IS NOT NULL THEN
            part := turnlog._with_result_clipped(part, chars);
        END IF;
        sent := sent || part;
    END LOOP;
    RETURN sent;
END
$$;
