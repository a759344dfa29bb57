CREATE FUNCTION turnlog.refuse_format(format text, to_write boolean) RETURNS void
LANGUAGE plpgsql STABLE AS $$
BEGIN
    PERFORM turnlog.refuse('invalid_input', format('unknown format "%s": use %s', left(format, 60), (
        SELECT string_agg(name, ', ') FROM unnest(turnlog.formats()) AS name
        WHERE NOT to_write OR (turnlog.traits(name)).list_key IS NOT NULL)));
END
$$;

-- Refuses what plainly belongs to another format, and says which. With a problem, refuses it in any case.
CREATE FUNCTION turnlog.refuse_message(format text, source json, problem text DEFAULT NULL) RETURNS void
LANGUAGE plpgsql STABLE AS $$
DECLARE
    resembles text := (SELECT name FROM unnest(turnlog.formats()) AS name
                       WHERE turnlog.recognises(name, source) LIMIT 1);
BEGIN
    IF resembles <> format THEN
        problem := format('it looks like %1$s; pass format ''%1$s''', resembles);
    END IF;
    IF problem IS NOT NULL THEN
        PERFORM turnlog.refuse('invalid_input', format('not a message in format %s: %s', format, problem));
    END IF;
END
$$;

CREATE FUNCTION turnlog.block_type(format text, block json) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF json_typeof(block -> 'type') IS DISTINCT FROM 'string' OR block ->> 'type' = '' THEN
        PERFORM turnlog.refuse_message(format, block, 'each block of content must be an object with a "type"');
    END IF;
    RETURN block ->> 'type';
END
$$;

CREATE FUNCTION turnlog.required_string(format text, source json, key text) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF json_typeof(source -> key) IS DISTINCT FROM 'string' OR (key = 'name' AND source ->> key = '') THEN
        PERFORM turnlog.refuse_message(format, source, format('a block or call lacks its "%s" string', key));
    END IF;
    RETURN source ->> key;
END
$$;
