-- Only STOP is an ordinary end, and the list of the others keeps growing. Older SDKs dump STOP as 1.
CREATE FUNCTION turnlog._gemini_finish_kind(reason text) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN CASE
    WHEN reason IN ('STOP', '1') THEN NULL
    WHEN reason IN ('MAX_TOKENS', 'CONTINUATION') THEN 'length'
    WHEN reason IN ('SAFETY', 'RECITATION', 'LANGUAGE', 'BLOCKLIST', 'PROHIBITED_CONTENT', 'SPII', 'IMAGE_SAFETY',
                    'IMAGE_PROHIBITED_CONTENT', 'IMAGE_RECITATION', 'ESCALATION', 'PUP_LIMITED_DISABLED', 'MODEL_ARMOR')
        THEN 'refusal'
    WHEN reason IN ('MALFORMED_FUNCTION_CALL', 'MALFORMED_RESPONSE', 'UNEXPECTED_TOOL_CALL') THEN 'malformed'
    WHEN reason IS NOT NULL THEN 'error' END;

-- Of a response, or of one candidate. A prompt that was blocked has no candidates.
CREATE FUNCTION turnlog._gemini_finish(payload json) RETURNS turnlog.finish
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    reason text := upper(coalesce(
        payload #>> '{candidates,0,finishReason}', payload #>> '{candidates,0,finish_reason}',
        payload ->> 'finishReason', payload ->> 'finish_reason') COLLATE "C");
    blocked text;
BEGIN
    IF reason = 'STOP' THEN
        RETURN NULL;
    END IF;
    blocked := coalesce(payload #>> '{promptFeedback,blockReason}', payload #>> '{prompt_feedback,block_reason}');
    IF blocked IS NOT NULL THEN
        RETURN ROW('refusal'::text, blocked);
    END IF;
    RETURN ROW(turnlog._gemini_finish_kind(reason), reason);
END
$$;
