-- A request may have 500 images, and 50 MB in all.
CREATE FUNCTION turnlog._openai_chat_limits() RETURNS turnlog.limits
LANGUAGE sql IMMUTABLE
RETURN ROW(500, NULL, 48000000)::turnlog.limits;
