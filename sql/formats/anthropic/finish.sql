CREATE FUNCTION turnlog._anthropic_finish_kind(reason text) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN CASE WHEN reason IN ('max_tokens', 'model_context_window_exceeded') THEN 'length'
            WHEN reason IN ('pause_turn', 'compaction', 'server_timeout') THEN 'paused'
            WHEN reason = 'refusal' THEN 'refusal'
            WHEN reason = 'schema_enforcement_failed' THEN 'malformed' END;

-- stop_reason is null only in what an SDK has gathered of an unfinished stream.
CREATE FUNCTION turnlog._anthropic_finish(payload json) RETURNS turnlog.finish
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    stated json := payload -> 'stop_reason';
BEGIN
    IF stated IS NULL OR stated::text IN ('"end_turn"', '"tool_use"') THEN
        RETURN NULL;
    ELSIF json_typeof(stated) = 'null' THEN
        RETURN ROW('error'::text, NULL::text);
    END IF;
    RETURN ROW(turnlog._anthropic_finish_kind(stated #>> '{}'), stated #>> '{}');
END
$$;

CREATE FUNCTION turnlog._anthropic_is_response(payload json) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN payload -> 'stop_reason' IS NOT NULL;
