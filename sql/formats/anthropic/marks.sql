-- The lifetime in seconds of each cache mark of a message or block, those inside a tool result first.
CREATE FUNCTION turnlog._anthropic_marks(source json) RETURNS int[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    block json;
    lifetimes int[];
BEGIN
    IF strpos(source::text, '"cache_control"') = 0 THEN
        RETURN NULL;
    END IF;
    FOREACH block IN ARRAY turnlog._elements(source -> 'content') LOOP
        lifetimes := lifetimes || turnlog._anthropic_marks(block);
    END LOOP;
    IF source ->> 'cache_control' IS NOT NULL THEN
        lifetimes := lifetimes || CASE WHEN source #>> '{cache_control,ttl}' = '1h' THEN 3600 ELSE 300 END;
    END IF;
    RETURN lifetimes;
END
$$;

CREATE FUNCTION turnlog._anthropic_with_marks(source json, lifetimes int[]) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    own int[] := turnlog._anthropic_marks(source);
    block json;
    blocks text[];
    passed int := 0;
BEGIN
    IF own IS NULL OR own = lifetimes[1:cardinality(own)] THEN
        RETURN source::text;
    END IF;
    FOREACH block IN ARRAY turnlog._elements(source -> 'content') LOOP
        blocks := blocks || turnlog._anthropic_with_marks(block, lifetimes[passed + 1:]);
        passed := passed + coalesce(cardinality(turnlog._anthropic_marks(block)), 0);
    END LOOP;
    RETURN turnlog._with_keys(source,
        '{' || concat_ws(',',
            CASE WHEN passed > 0 THEN '"content":' || turnlog._as_list(blocks) END,
            CASE WHEN lifetimes[passed + 1] < own[passed + 1] THEN '"cache_control":{"type":"ephemeral"}' END) || '}',
        CASE WHEN lifetimes[passed + 1] IS NULL THEN '{cache_control}' ELSE '{}' END::text[]);
END
$$;
