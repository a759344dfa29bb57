-- On Vertex AI, a request may have 3,000 images, and 20 MB in all.
CREATE FUNCTION turnlog._gemini_limits() RETURNS turnlog.limits
LANGUAGE sql IMMUTABLE
RETURN ROW(3000, NULL, 18000000)::turnlog.limits;
