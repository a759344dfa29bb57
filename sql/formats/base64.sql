-- For formats that hold bytes as bare base64.

-- Judged by how it begins, which tells it from a URL or from the repr of bytes.
CREATE FUNCTION turnlog.is_base64(encoded json) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN (left(encoded::text, 24) COLLATE "C" ~ '^"[-\w+/\\][-\w+/\\=]*"?$') IS TRUE;

-- A data: URL from base64 in either alphabet, padded or not.
CREATE FUNCTION turnlog.data_url(media_type text, base64 text) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN 'data:' || coalesce(media_type, 'application/octet-stream') || ';base64,'
    || replace(replace(base64, '-', '+'), '_', '/') || repeat('=', (4 - octet_length(base64) % 4) % 4);

CREATE FUNCTION turnlog.as_base64(bytes bytea) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN replace(encode(bytes, 'base64'), E'\n', '');

CREATE FUNCTION turnlog.text_as_base64(words text) RETURNS text
LANGUAGE sql STABLE
RETURN turnlog.as_base64(convert_to(words, 'UTF8'));
