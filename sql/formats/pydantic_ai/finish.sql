-- finish_reason has Chat's words for all that is not an ordinary end.
CREATE FUNCTION turnlog._pydantic_ai_finish(payload json) RETURNS turnlog.finish
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    reason text := payload ->> 'finish_reason';
BEGIN
    RETURN ROW(CASE WHEN payload ->> 'state' = 'suspended' THEN 'paused'
                    ELSE turnlog._openai_chat_finish_kind(reason) END, reason);
END
$$;
