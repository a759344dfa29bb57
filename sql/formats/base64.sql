-- For formats that hold bytes as bare base64.

-- Judged by how it begins, which tells it from a URL or from the repr of bytes.
CREATE FUNCTION turnlog.required_base64(format text, field text, encoded json) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF (left(encoded::text, 24) COLLATE "C" ~ '^"[-\w+/\\][-\w+/\\=]*"?$') IS NOT TRUE THEN
        PERFORM turnlog.refuse_message(format, NULL, format('"%s" must be a string of base64', field));
    END IF;
    RETURN encoded #>> '{}';
END
$$;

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
