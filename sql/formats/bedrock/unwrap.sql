-- A response marks a call with a "type" that requests do not know. boto3 will not send a block that it could not read.
CREATE FUNCTION turnlog._bedrock_clean_block(block json) RETURNS text
LANGUAGE sql STABLE
RETURN CASE
    WHEN block #>> '{toolUse,type}' = 'tool_use'
        THEN '{"toolUse":' || turnlog._with_keys(block -> 'toolUse', '{}', '{type}') || '}'
    WHEN block -> 'SDK_UNKNOWN_MEMBER' IS NULL THEN block::text END;

-- The message in a Converse response.
CREATE FUNCTION turnlog._bedrock_unwrap(payload json) RETURNS text[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    message json := CASE WHEN turnlog._mentions(payload, ARRAY['%"output"%']) THEN payload #> '{output,message}' END;
BEGIN
    IF json_typeof(message) IS DISTINCT FROM 'object' THEN
        RETURN NULL;
    ELSIF turnlog._mentions(message, ARRAY['%"tool_use"%', '%"SDK_UNKNOWN_MEMBER"%']) THEN
        RETURN ARRAY['{"role":"assistant","content":' || turnlog._as_list(ARRAY(
            SELECT turnlog._bedrock_clean_block(b) FROM unnest(turnlog._elements(message -> 'content')) b)) || '}'];
    END IF;
    RETURN ARRAY[message::text];
END
$$;
