-- An SDK's dump has keys of its own, and nulls where a request may only leave the key out.
CREATE FUNCTION turnlog.anthropic_clean_block(block json) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    citations text[];
BEGIN
    IF json_typeof(block) <> 'object' THEN
        RETURN block::text;
    END IF;
    citations := ARRAY(
        SELECT CASE WHEN json_typeof(c) = 'object' THEN turnlog.with_keys(c, '{}', '{file_id}') ELSE c::text END
        FROM unnest(turnlog.elements(block -> 'citations')) c);
    RETURN turnlog.with_keys(block,
        CASE WHEN citations = '{}' THEN '{}' ELSE format('{"citations":%s}', turnlog.as_list(citations)) END,
        array_remove(turnlog.null_keys(block), 'content') || '{parsed_output}');
END
$$;

-- Reduces a Message, or a message made of dumped blocks, to its role and content.
CREATE FUNCTION turnlog.anthropic_unwrap(payload json) RETURNS text[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    blocks json[];
BEGIN
    IF NOT turnlog.mentions(payload, ARRAY[
        '%"message"%', '%"stop_reason"%', '%"usage"%', '%"model"%', '%"caller"%', '%"parsed_output"%', '%"file_id"%'])
    THEN
        RETURN NULL;
    END IF;
    blocks := turnlog.elements(payload -> 'content');
    IF payload ->> 'role' IS DISTINCT FROM 'assistant' OR payload ->> 'tool_calls' IS NOT NULL
       OR coalesce(payload -> 'type', payload -> 'stop_reason', payload -> 'usage', payload -> 'model') IS NULL
           AND NOT EXISTS (
               SELECT FROM unnest(blocks) b
               WHERE json_typeof(b -> 'caller') = 'null' OR b -> 'parsed_output' IS NOT NULL
                  OR strpos(b ->> 'citations', '"file_id"') > 0) THEN
        RETURN NULL;
    END IF;
    RETURN ARRAY[format('{"role":"assistant","content":%s}', CASE
        WHEN cardinality(blocks) = 0 THEN coalesce(payload -> 'content', 'null')::text
        ELSE turnlog.as_list(ARRAY(SELECT turnlog.anthropic_clean_block(b) FROM unnest(blocks) b)) END)];
END
$$;
