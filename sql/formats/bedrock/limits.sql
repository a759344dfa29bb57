-- Converse takes 20 images and five documents.
CREATE FUNCTION turnlog._bedrock_limits() RETURNS turnlog.limits
LANGUAGE sql IMMUTABLE
RETURN ROW(20, 5, NULL)::turnlog.limits;
