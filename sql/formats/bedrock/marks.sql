-- A cache mark is a block of its own.
CREATE FUNCTION turnlog.bedrock_lifetime(block json) RETURNS int
LANGUAGE sql IMMUTABLE
RETURN CASE WHEN block #>> '{cachePoint,ttl}' = '1h' THEN 3600 WHEN block -> 'cachePoint' IS NOT NULL THEN 300 END;

CREATE FUNCTION turnlog.bedrock_marks(message json) RETURNS int[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF strpos(message::text, '"cachePoint"') = 0 THEN
        RETURN NULL;
    END IF;
    RETURN nullif(array_remove(ARRAY(
        SELECT turnlog.bedrock_lifetime(b) FROM unnest(turnlog.elements(message -> 'content')) b), NULL), '{}');
END
$$;

CREATE FUNCTION turnlog.bedrock_with_marks(message json, lifetimes int[]) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    block json;
    blocks text[] := '{}';
    nth int := 0;
BEGIN
    IF coalesce(turnlog.bedrock_marks(message) = lifetimes, true) THEN
        RETURN message::text;
    END IF;
    FOREACH block IN ARRAY turnlog.elements(message -> 'content') LOOP
        nth := nth + (block -> 'cachePoint' IS NOT NULL)::int;
        blocks := blocks || CASE
            WHEN block -> 'cachePoint' IS NULL OR lifetimes[nth] >= turnlog.bedrock_lifetime(block) THEN block::text
            WHEN lifetimes[nth] IS NOT NULL THEN '{"cachePoint":{"type":"default"}}' END;
    END LOOP;
    RETURN turnlog.with_keys(message, '{"content":' || turnlog.as_list(blocks) || '}');
END
$$;
