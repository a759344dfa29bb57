-- For formats that hold bytes as bare base64.

-- Judged by how it begins, which tells it from a URL or from the repr of bytes.
CREATE FUNCTION turnlog._is_base64(encoded json) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN (left(encoded::text, 24) COLLATE "C" ~ '^"[-\w+/\\][-\w+/\\=]*"?$') IS TRUE;

CREATE FUNCTION turnlog._data_url(media_type text, base64 text) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN 'data:' || coalesce(media_type, 'application/octet-stream') || ';base64,' || turnlog._standard_base64(base64);

-- A data: URL's bytes as such a format takes them. NULL if it has none, or they were cut off within a byte.
CREATE FUNCTION turnlog._bare_base64(url text) RETURNS text
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    base64 text := turnlog._standard_base64(turnlog._inline_base64(url));
BEGIN
    RETURN CASE WHEN base64 <> '' AND base64 NOT LIKE '%===' THEN base64 END;
END
$$;

CREATE FUNCTION turnlog._as_base64(bytes bytea) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN replace(encode(bytes, 'base64'), E'\n', '');

CREATE FUNCTION turnlog._text_as_base64(words text) RETURNS text
LANGUAGE sql STABLE
RETURN turnlog._as_base64(convert_to(words, 'UTF8'));
