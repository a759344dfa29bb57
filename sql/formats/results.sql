-- What the formats share in reading and writing a tool's result.

-- Whether a result is a list of blocks. Anything else but a string is a return value that nobody serialised, and is
-- sent as its JSON text. Records often have a "type" too, so needs gives the path that each type of block must have.
CREATE FUNCTION turnlog._is_block_list(content json, needs jsonb) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
DECLARE
    block json;
    path text[];
BEGIN
    IF json_typeof(content) IS DISTINCT FROM 'array' THEN
        RETURN false;
    ELSIF json_array_length(content) > 10000 THEN -- too many for blocks, but not for records
        RETURN turnlog._is_block_list(json_build_array(content -> 0), needs);
    END IF;
    FOREACH block IN ARRAY turnlog._elements(content) LOOP
        path := needs ->> (block ->> 'type');
        IF block #>> path IS NULL OR path = '{text}' AND NOT turnlog._is_only_text(block) THEN
            RETURN false;
        END IF;
    END LOOP;
    RETURN true;
END
$$;

CREATE FUNCTION turnlog._is_only_text(block json) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF json_typeof(block -> 'text') <> 'string' THEN
        RETURN false;
    ELSIF octet_length(block::text) - octet_length((block -> 'text')::text) < 28 THEN -- no room for a third key
        RETURN true;
    END IF;
    RETURN NOT EXISTS (
        SELECT FROM json_each_text(block)
        WHERE value IS NOT NULL AND key !~ '^(type|text|citations|annotations|logprobs)$|cache');
END
$$;

-- A return value as a result. Another format's image or result is no record, and must not be taken for one.
CREATE FUNCTION turnlog._value_result(format text, value json, id text, variant text DEFAULT NULL) RETURNS turnlog.part
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN turnlog._new_part('tool', 'result', output => to_json(value #>> '{}'), id => id, variant => variant,
        changed => true, problem => (
            SELECT turnlog._type_problem('a block of a result', block)
            FROM json_array_elements(CASE WHEN json_typeof(value) = 'array' THEN value END) AS block
            WHERE CASE WHEN coalesce(block #>> '{source,data}', block #>> '{image_url,url}') IS NOT NULL
                       THEN turnlog._is_foreign(format, block)
                       ELSE block ->> 'type' IN ('tool-result', 'tool_result') END
            LIMIT 1));
END
$$;

CREATE FUNCTION turnlog._any_changed(parts turnlog.part[]) RETURNS boolean
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    part turnlog.part;
BEGIN
    FOREACH part IN ARRAY parts LOOP
        IF part.changed THEN
            RETURN true;
        END IF;
    END LOOP;
    RETURN false;
END
$$;

-- For a format whose results, or whose error results, hold only text: their media follow the run of results, as the
-- user's. Their variant is "moved", so that a writer that can carry none of them writes no message.
CREATE FUNCTION turnlog._with_media_moved(parts turnlog.part[], of_errors_only boolean) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    part turnlog.part;
    media turnlog.media;
    held turnlog.part[];
    arranged turnlog.part[] := '{}';
BEGIN
    FOREACH part IN ARRAY parts LOOP
        IF part.kind NOT IN ('result', 'void') THEN
            arranged := arranged || held;
            held := NULL;
        ELSIF part.kind = 'result' AND part.media IS NOT NULL AND (part.is_error OR NOT of_errors_only) THEN
            FOREACH media IN ARRAY part.media LOOP
                held := held || turnlog._new_part('user', 'media', media => ARRAY[media], variant => 'moved');
            END LOOP;
            part.media := NULL;
        END IF;
        arranged := arranged || part;
    END LOOP;
    RETURN arranged || held;
END
$$;
