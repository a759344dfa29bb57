-- What a piece of media really is. Senders mislabel them, so the bytes are believed first, then the label and the name.

CREATE TYPE turnlog.media AS (
    type       text,   -- image, file, audio or video
    url        text,   -- inline bytes are a data: URL, labelled as what they are
    file_id    text,
    provider   text,   -- whose file_id it is
    name       text,
    text       text,   -- the words of a text document, or of an inline text file
    relabelled boolean -- its block calls it something that it is not
);

-- The label of a data: URL. NULL for any other.
CREATE FUNCTION turnlog._media_type(url text) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN substring(left(url, 200) FROM '^data:([^;,]+)');

-- The base64 in a data: URL. NULL for any other.
CREATE FUNCTION turnlog._inline_base64(url text) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN CASE WHEN left(url, 200) ~ '^data:[^,]*;base64,' THEN substr(url, strpos(left(url, 200), ',') + 1) END;

-- A file's data as a URL. Bare base64 gets a label that says nothing.
CREATE FUNCTION turnlog._as_url(data text) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN CASE WHEN left(data, 20) ~ '^[a-z]+:' THEN '' ELSE 'data:application/octet-stream;base64,' END || data;

-- The patterns are magic numbers, as base64 spells them.
CREATE FUNCTION turnlog._type_by_bytes(base64 text) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN CASE
    WHEN base64 LIKE 'iVBORw%' THEN 'image/png'
    WHEN base64 LIKE '/9j/%' THEN 'image/jpeg'
    WHEN base64 LIKE 'R0lGOD%' THEN 'image/gif'
    WHEN base64 LIKE 'UklGR_______RUJQ%' THEN 'image/webp'
    WHEN base64 LIKE 'SUkqA%' OR base64 LIKE 'TU0AK%' THEN 'image/tiff'
    WHEN base64 LIKE 'JVBER%' THEN 'application/pdf'
END;

CREATE FUNCTION turnlog._type_by_name(name text) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN '{"pdf": "application/pdf", "png": "image/png", "jpg": "image/jpeg", "jpeg": "image/jpeg", "gif": "image/gif",
         "webp": "image/webp", "txt": "text/plain", "csv": "text/csv", "tsv": "text/tab-separated-values",
         "md": "text/markdown", "html": "text/html", "json": "application/json", "xml": "application/xml",
         "doc": "application/msword", "xls": "application/vnd.ms-excel",
         "docx": "application/vnd.openxmlformats-officedocument.wordprocessingml.document",
         "xlsx": "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet"}'::jsonb
       ->> lower(split_part(name, '.', -1) COLLATE "C");

CREATE FUNCTION turnlog._is_text_type(media_type text) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN media_type ~ '^text/|^application/(.*[-+])?(json|ndjson|xml|yaml|toml|sql|javascript|sh)$';

CREATE FUNCTION turnlog._is_inline(url text, words text) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN coalesce(starts_with(url, 'data:'), words IS NOT NULL);

-- Base64 in the standard alphabet, padded and on one line.
CREATE FUNCTION turnlog._standard_base64(base64 text) RETURNS text
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    space text;
BEGIN
    FOREACH space IN ARRAY ARRAY[E'\n', E'\r', E'\t', ' '] LOOP -- replace copies nothing unless it finds one
        base64 := replace(base64, space, '');
    END LOOP;
    base64 := replace(replace(base64, '-', '+'), '_', '/');
    RETURN base64 || repeat('=', -octet_length(base64) & 3);
END
$$;

-- The bytes of a data: URL. NULL if its base64 is broken.
CREATE FUNCTION turnlog._inline_content(url text) RETURNS bytea
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN coalesce(decode(turnlog._standard_base64(turnlog._inline_base64(url)), 'base64'), (
        SELECT string_agg(coalesce(decode(piece[1], 'hex'), convert_to(piece[2], 'UTF8')), '')
        FROM regexp_matches(substr(url, strpos(url, ',') + 1), '%([0-9a-fA-F]{2})|([^%]+|%)', 'g') AS piece));
EXCEPTION WHEN data_exception THEN
    RETURN NULL;
END
$$;

-- The words of an inline file. NULL if it is not text in that encoding.
CREATE FUNCTION turnlog._inline_text(url text, encoding name DEFAULT 'UTF8') RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN convert_from(turnlog._inline_content(url), encoding);
EXCEPTION WHEN data_exception THEN
    RETURN NULL;
END
$$;

-- Inline media under its true type and label, and with its words if it is a text file.
CREATE FUNCTION turnlog._identified(m turnlog.media) RETURNS turnlog.media
LANGUAGE plpgsql STABLE AS $$
DECLARE
    label text := turnlog._media_type(m.url);
    claimed text := nullif(replace(lower(label COLLATE "C"), 'image/jpg', 'image/jpeg'), 'application/octet-stream');
    named text := turnlog._type_by_name(m.name);
    actual text := turnlog._type_by_bytes(turnlog._inline_base64(left(m.url, 250)));
    type text;
BEGIN
    IF turnlog._inline_base64(left(m.url, 250)) COLLATE "C" ~ '[^-\w\s+/=]' THEN -- a placeholder, and no bytes
        RETURN ROW(m.type, NULL, m.file_id, m.provider, m.name, NULL, true)::turnlog.media;
    ELSIF actual IS NULL
          AND (turnlog._is_text_type(claimed) OR turnlog._is_text_type(named) OR coalesce(claimed, named) IS NULL) THEN
        actual := CASE WHEN turnlog._is_text_type(claimed) THEN claimed ELSE named END;
        m.text := coalesce(turnlog._inline_text(m.url),
                           CASE WHEN actual IS NOT NULL THEN turnlog._inline_text(m.url, 'WIN1252') END);
        actual := CASE WHEN m.text IS NOT NULL THEN coalesce(actual, 'text/plain') END;
    END IF;
    actual := coalesce(actual, claimed, named, 'application/octet-stream');
    type := CASE WHEN actual LIKE 'image/%' THEN 'image' WHEN m.type = 'image' THEN 'file' ELSE m.type END;
    m.relabelled := type <> m.type OR actual IS DISTINCT FROM label;
    m.type := type;
    IF actual IS DISTINCT FROM label THEN
        m.url := 'data:' || actual || substr(m.url, length(concat('data:', label)) + 1);
    END IF;
    RETURN m;
END
$$;

-- Readers make all media with this, so a writer can trust what it gets.
CREATE FUNCTION turnlog._new_media(
    type text, url text, file_id text, provider text, name text DEFAULT NULL, words text DEFAULT NULL
) RETURNS turnlog.media[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    m turnlog.media := ROW(type, url, file_id, provider, name, words, false);
BEGIN
    RETURN ARRAY[CASE WHEN starts_with(url, 'data:') THEN turnlog._identified(m) ELSE m END];
END
$$;

-- Audio as several formats have it: {"data": base64, "format": "wav"}.
CREATE FUNCTION turnlog._new_audio(audio json) RETURNS turnlog.media[]
LANGUAGE sql STABLE
RETURN turnlog._new_media('audio', 'data:audio/' || substring(lower((audio ->> 'format') COLLATE "C") FROM '^\w{1,20}$')
                                   || ';base64,' || (audio ->> 'data'), NULL, NULL);

-- image, pdf, text or other.
CREATE FUNCTION turnlog._media_kind(m turnlog.media) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN CASE
    WHEN (m).text IS NOT NULL THEN 'text'
    WHEN (m).type = 'image' THEN 'image'
    WHEN coalesce(turnlog._media_type((m).url), turnlog._type_by_name(coalesce((m).name, split_part((m).url, '?', 1))))
         = 'application/pdf' THEN 'pdf'
    ELSE 'other' END;

-- For the formats that require one.
CREATE FUNCTION turnlog._file_name(m turnlog.media) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN coalesce((m).name, 'document.' || split_part(turnlog._media_type((m).url), '/', 2));

CREATE FUNCTION turnlog._is_common_image(media_type text) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN media_type IN ('image/jpeg', 'image/png', 'image/gif', 'image/webp');

-- An image, and if it is inline, one of a sort that every model can see.
CREATE FUNCTION turnlog._is_showable(m turnlog.media) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN (m).type = 'image' AND turnlog._is_common_image(turnlog._media_type((m).url)) IS NOT FALSE;

-- For the formats that require a type even of what is only a URL or an id.
CREATE FUNCTION turnlog._likely_type(m turnlog.media) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN coalesce(
    turnlog._media_type((m).url), turnlog._type_by_name((m).name),
    turnlog._type_by_name(split_part(coalesce((m).url, (m).file_id), '?', 1)),
    CASE (m).type WHEN 'image' THEN 'image/jpeg' WHEN 'audio' THEN 'audio/mpeg' WHEN 'video' THEN 'video/mp4'
                  ELSE 'application/pdf' END);
