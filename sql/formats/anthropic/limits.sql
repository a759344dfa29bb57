-- A request may have 100 images, and 32 MB in all.
CREATE FUNCTION turnlog._anthropic_limits() RETURNS turnlog.limits
LANGUAGE sql IMMUTABLE
RETURN ROW(100, NULL, 30000000)::turnlog.limits;
