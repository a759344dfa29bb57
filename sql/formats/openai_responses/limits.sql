-- The same as for Chat Completions.
CREATE FUNCTION turnlog._openai_responses_limits() RETURNS turnlog.limits
LANGUAGE sql IMMUTABLE
RETURN turnlog._openai_chat_limits();
