-- A provider's block is in the content as it came or, among LangChain's standard blocks, as the value of one.
CREATE FUNCTION turnlog._langchain_without_digests(payload json) RETURNS json
LANGUAGE plpgsql STABLE AS $$
DECLARE
    content text[];
    rest json;
BEGIN
    IF turnlog._mentions(payload, ARRAY['%"compaction"%']) THEN
        content := array_remove(ARRAY[turnlog._langchain_fields_key(turnlog._readable(payload)), 'content'], NULL);
        rest := turnlog._without_blocks(payload, content, '{type}', 'compaction');
        rest := coalesce(turnlog._without_blocks(coalesce(rest, payload), content, '{value,type}', 'compaction'), rest);
    END IF;
    RETURN rest;
END
$$;
