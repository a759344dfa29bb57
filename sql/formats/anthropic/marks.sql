-- Counts the cache marks of a message or block, those inside a tool result too, and removes the oldest of them.
CREATE FUNCTION turnlog.strip_anthropic_marks(source json, oldest int, OUT stripped text, OUT seen int)
LANGUAGE plpgsql STABLE AS $$
DECLARE
    block json;
    inside record;
    blocks text[];
BEGIN
    stripped := source::text;
    seen := 0;
    IF strpos(stripped, '"cache_control"') = 0 THEN
        RETURN;
    END IF;
    FOREACH block IN ARRAY turnlog.elements(source -> 'content') LOOP
        inside := turnlog.strip_anthropic_marks(block, oldest - seen);
        blocks := blocks || inside.stripped;
        seen := seen + inside.seen;
    END LOOP;
    IF seen > 0 AND oldest > 0 THEN
        stripped := turnlog.with_keys(source, format('{"content":%s}', turnlog.as_list(blocks)));
    END IF;
    IF source ->> 'cache_control' IS NOT NULL THEN
        seen := seen + 1;
        IF seen <= oldest THEN
            stripped := turnlog.with_keys(stripped::json, '{}', '{cache_control}');
        END IF;
    END IF;
END
$$;
