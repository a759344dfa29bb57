-- A whole response is a step of generateText or streamText.
CREATE FUNCTION turnlog._ai_sdk_is_response(payload json) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN (json_typeof(payload -> 'response' -> 'messages') = 'array' AND payload -> 'role' IS NULL) IS TRUE;

-- The SDK has no word for a pause. A stream that breaks off ends in "other", with no word of the provider's.
CREATE FUNCTION turnlog._ai_sdk_finish(payload json) RETURNS turnlog.finish
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    reason text := payload ->> 'finishReason';
    raw text := payload ->> 'rawFinishReason';
BEGIN
    RETURN ROW(CASE
        WHEN raw IN ('pause_turn', 'compaction') THEN 'paused'
        WHEN reason = 'length' THEN 'length'
        WHEN reason = 'content-filter' THEN 'refusal'
        WHEN reason = 'error' OR reason = 'other' AND raw IS NULL THEN 'error'
        WHEN reason = 'other' THEN turnlog._any_finish_kind(raw) END, coalesce(raw, reason));
END
$$;
