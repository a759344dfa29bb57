CREATE FUNCTION turnlog._bedrock_finish_kind(reason text) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN CASE WHEN reason IN ('max_tokens', 'model_context_window_exceeded') THEN 'length'
            WHEN reason IN ('guardrail_intervened', 'content_filtered', 'refusal') THEN 'refusal'
            WHEN reason IN ('malformed_model_output', 'malformed_tool_use') THEN 'malformed' END;

-- bedrock_assembled gives a null stopReason to a stream that had none.
CREATE FUNCTION turnlog._bedrock_finish(payload json) RETURNS turnlog.finish
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    stated json := payload -> 'stopReason';
BEGIN
    IF stated IS NULL OR stated::text IN ('"end_turn"', '"tool_use"') THEN
        RETURN NULL;
    ELSIF json_typeof(stated) = 'null' THEN
        RETURN ROW('error'::text, NULL::text);
    END IF;
    RETURN ROW(turnlog._bedrock_finish_kind(stated #>> '{}'), stated #>> '{}');
END
$$;

CREATE FUNCTION turnlog._bedrock_is_response(payload json) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN payload #> '{output,message}' IS NOT NULL;
