CREATE FUNCTION turnlog._anthropic_clean_block(block json) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF json_typeof(block) <> 'object' THEN
        RETURN block::text;
    ELSIF block #> '{citations,0}' IS NOT NULL THEN
        block := turnlog._with_keys(block, format('{"citations":%s}', turnlog._as_list(ARRAY(
            SELECT CASE WHEN json_typeof(c) = 'object' THEN turnlog._dropping_keys(c, '{file_id}') ELSE c::text END
            FROM unnest(turnlog._elements(block -> 'citations')) c))));
    END IF;
    RETURN turnlog._without_nulls(block, '{parsed_output}', 'content');
END
$$;

CREATE FUNCTION turnlog._anthropic_has_dumped_block(content json) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (
        SELECT FROM unnest(turnlog._elements(content)) b
        WHERE json_typeof(b -> 'caller') = 'null' OR b -> 'parsed_output' IS NOT NULL
           OR strpos(b ->> 'citations', '"file_id"') > 0);
END
$$;

CREATE TYPE turnlog.anthropic_response_fields AS (
    role text, content json, tool_calls json, type json, stop_reason json, usage json, model json
);

-- Reduces a Message, or a message made of dumped blocks, to its role and content.
CREATE FUNCTION turnlog._anthropic_unwrap(payload json) RETURNS text[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    r turnlog.anthropic_response_fields;
    block json;
    blocks text[];
BEGIN
    IF NOT turnlog._mentions(payload, ARRAY[
        '%"message"%', '%"stop_reason"%', '%"usage"%', '%"model"%', '%"caller"%', '%"parsed_output"%', '%"file_id"%'])
    THEN
        RETURN NULL;
    END IF;
    r := json_populate_record(r, payload);
    IF (r.role = 'assistant' AND r.tool_calls IS NULL AND json_typeof(r.content) IN ('array', 'string')
        AND (num_nonnulls(r.type, r.stop_reason, r.usage, r.model) > 0 OR payload -> 'stop_reason' IS NOT NULL
             OR turnlog._anthropic_has_dumped_block(r.content))) IS NOT TRUE THEN
        RETURN NULL;
    ELSIF turnlog._mentions(r.content, ARRAY['[%null%', '[%"parsed_output"%', '[%"file_id"%']) THEN
        FOREACH block IN ARRAY turnlog._elements(r.content) LOOP
            blocks := blocks || turnlog._anthropic_clean_block(block);
        END LOOP;
        r.content := turnlog._as_list(blocks);
    END IF;
    RETURN ARRAY['{"role":"assistant","content":' || r.content::text || '}'];
END
$$;
