-- A cache mark is a block of its own.
CREATE FUNCTION turnlog._bedrock_lifetime(block json) RETURNS int
LANGUAGE sql IMMUTABLE
RETURN CASE WHEN block #>> '{cachePoint,ttl}' = '1h' THEN 3600 WHEN block -> 'cachePoint' IS NOT NULL THEN 300 END;

-- A toolConfig has marks too.
CREATE FUNCTION turnlog._bedrock_list_key(message json) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN CASE WHEN message -> 'content' IS NULL THEN 'tools' ELSE 'content' END;

CREATE FUNCTION turnlog._bedrock_marks(message json) RETURNS int[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF (strpos(message::text, '"cachePoint"') > 0) IS NOT TRUE THEN
        RETURN NULL;
    END IF;
    RETURN nullif(array_remove(ARRAY(
        SELECT turnlog._bedrock_lifetime(b)
        FROM unnest(turnlog._elements(message -> turnlog._bedrock_list_key(message))) b), NULL), '{}');
END
$$;

CREATE FUNCTION turnlog._bedrock_with_marks(message json, lifetimes int[]) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    block json;
    blocks text[] := '{}';
    nth int := 0;
BEGIN
    IF coalesce(turnlog._bedrock_marks(message) = lifetimes, true) THEN
        RETURN message::text;
    END IF;
    FOREACH block IN ARRAY turnlog._elements(message -> turnlog._bedrock_list_key(message)) LOOP
        nth := nth + (block -> 'cachePoint' IS NOT NULL)::int;
        blocks := blocks || CASE
            WHEN block -> 'cachePoint' IS NULL OR lifetimes[nth] >= turnlog._bedrock_lifetime(block) THEN block::text
            WHEN lifetimes[nth] IS NOT NULL THEN '{"cachePoint":{"type":"default"}}' END;
    END LOOP;
    RETURN turnlog._with_keys(message,
        format('{"%s":%s}', turnlog._bedrock_list_key(message), turnlog._as_list(blocks)));
END
$$;
