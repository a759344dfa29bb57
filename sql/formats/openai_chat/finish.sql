-- Only length and content_filter are OpenAI's words. The rest are those of other hosts of its API.
CREATE FUNCTION turnlog._openai_chat_finish_kind(reason text) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN CASE WHEN reason IN ('length', 'model_length') THEN 'length'
            WHEN reason IN ('content_filter', 'sensitive') THEN 'refusal'
            WHEN reason IN ('error', 'abort', 'repetition', 'insufficient_system_resource', 'network_error')
                THEN 'error' END;

-- A refusal has the ordinary finish_reason. What an SDK has gathered of an unfinished stream has a null there.
CREATE FUNCTION turnlog._openai_chat_finish(payload json) RETURNS turnlog.finish
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    stated json := payload #> '{choices,0,finish_reason}';
BEGIN
    IF payload #>> (CASE WHEN stated IS NULL THEN '{refusal}' ELSE '{choices,0,message,refusal}' END)::text[] <> '' THEN
        RETURN ROW('refusal'::text, NULL::text);
    ELSIF stated IS NULL OR stated::text IN ('"stop"', '"tool_calls"') THEN
        RETURN NULL;
    ELSIF json_typeof(stated) = 'null' THEN
        RETURN ROW('error'::text, NULL::text);
    END IF;
    RETURN ROW(nullif(turnlog._any_finish_kind(stated #>> '{}'), 'paused'), stated #>> '{}');
END
$$;

CREATE FUNCTION turnlog._openai_chat_is_response(payload json) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN payload #> '{choices,0,message}' IS NOT NULL;
