-- The provider is not known here, so these are the lowest of Anthropic's, Gemini's and OpenAI's.
CREATE FUNCTION turnlog._ai_sdk_limits() RETURNS turnlog.limits
LANGUAGE sql IMMUTABLE
RETURN ROW(100, NULL, 18000000)::turnlog.limits;
