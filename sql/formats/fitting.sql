-- Which format a conversation is in, when nobody has said. The formats' own readers decide.

-- How many of the messages a format admits before it refuses one, and how many parts it makes sense of in those.
CREATE FUNCTION turnlog._fit(format text, messages json[], OUT admitted int, OUT understood int)
LANGUAGE plpgsql STABLE AS $$
DECLARE
    message json;
    said turnlog.reading;
BEGIN
    admitted := 0;
    understood := 0;
    FOREACH message IN ARRAY messages LOOP
        EXIT WHEN json_typeof(message) <> 'object';
        said := turnlog._read_in_format(format, message);
        EXIT WHEN said.problem IS NOT NULL;
        admitted := admitted + 1;
        understood := understood + (SELECT count(*) FROM unnest(said.parts) p
                                    WHERE p.kind NOT IN ('opaque', 'void') AND (p.kind <> 'text' OR p.text <> ''));
    END LOOP;
EXCEPTION WHEN SQLSTATE 'TL001' OR SQLSTATE 'TL002' OR data_exception THEN
    RETURN;
END
$$;

-- Whether a message, or a block of its content, is plainly this format's.
CREATE FUNCTION turnlog._recognises_any(format text, messages json[]) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (
        SELECT FROM unnest(messages) AS message, unnest(message || turnlog._elements(message -> 'content')) AS source
        WHERE turnlog._recognises(format, source));
END
$$;

-- If no format admits all, these are the ones that get furthest, and whose refusal therefore names the real cause.
CREATE FUNCTION turnlog.fitting_formats(messages json) RETURNS TABLE (format text, recognised boolean)
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp ROWS 3 AS $$
DECLARE
    telling json[]; -- a plain message is the same in every format
BEGIN
    IF json_typeof(messages) IS DISTINCT FROM 'array' THEN
        PERFORM turnlog._refuse('invalid_input', 'messages must be a JSON list');
    END IF;
    telling := ARRAY(SELECT message FROM json_array_elements(turnlog._readable(messages)) AS message
                     WHERE turnlog._plain_role(message, message -> 'content') IS NULL);
    RETURN QUERY
    SELECT name, is_own
    FROM unnest(turnlog._formats()) AS name, turnlog._recognises_any(name, telling) AS is_own,
         turnlog._fit(name, telling) AS fit
    WHERE (is_own OR (turnlog._traits(name)).list_key IS NOT NULL) -- a framework's reader takes nearly anything
      AND (turnlog._traits(name)).stored_as IS NULL
    ORDER BY fit.admitted DESC, is_own DESC, fit.understood DESC FETCH FIRST ROW WITH TIES;
END
$$;

COMMENT ON FUNCTION turnlog.fitting_formats IS
    'The formats that read a list of messages best, and whether it has anything that is plainly their own.';
