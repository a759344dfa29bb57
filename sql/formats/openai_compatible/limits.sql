-- Hosts differ, so these are Chat's.
CREATE FUNCTION turnlog._openai_compatible_limits() RETURNS turnlog.limits
LANGUAGE sql IMMUTABLE
RETURN turnlog._openai_chat_limits();
