-- Converse names a format where others name a media type.
CREATE FUNCTION turnlog._bedrock_formats() RETURNS TABLE (kind text, format text, media_type text)
LANGUAGE sql IMMUTABLE
BEGIN ATOMIC
    SELECT 'image', name, turnlog._type_by_name(name) FROM unnest('{png,jpeg,gif,webp}'::text[]) AS name
    UNION ALL
    SELECT 'document', name, turnlog._type_by_name(name)
    FROM unnest('{pdf,csv,doc,docx,xls,xlsx,html,txt,md}'::text[]) AS name
    UNION ALL
    VALUES ('video', 'mp4', 'video/mp4'), ('video', 'webm', 'video/webm'), ('video', 'mpeg', 'video/mpeg'),
           ('video', 'mpg', 'video/mpeg'), ('video', 'mov', 'video/quicktime'), ('video', 'mkv', 'video/x-matroska'),
           ('video', 'flv', 'video/x-flv'), ('video', 'wmv', 'video/x-ms-wmv'), ('video', 'three_gp', 'video/3gpp');
END;

-- A block's one key.
CREATE FUNCTION turnlog._bedrock_key(block text) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN split_part(left(block, 80), '"', 2);

-- An opaque part if the block is not media.
CREATE FUNCTION turnlog._bedrock_read_media(role text, block json) RETURNS turnlog.part
LANGUAGE plpgsql STABLE AS $$
DECLARE
    sort text := turnlog._bedrock_key(block::text);
    body json := block -> sort;
    source json := body -> 'source';
    label text := CASE WHEN sort = 'audio' THEN 'audio/' || (body ->> 'format') ELSE (
        SELECT f.media_type FROM turnlog._bedrock_formats() f WHERE (f.kind, f.format) = (sort, body ->> 'format')) END;
BEGIN
    IF sort NOT IN ('image', 'document', 'video', 'audio') THEN
        RETURN turnlog._new_part(role, 'opaque', block);
    ELSIF label IS NULL AND (sort <> 'document' OR body -> 'format' IS NOT NULL) THEN
        RETURN turnlog._problem_part(role, format('the %s needs a "format" that Converse knows', sort));
    ELSIF num_nonnulls(source -> 'bytes', source -> 's3Location', source -> 'text', source -> 'content') <> 1
          OR source -> 'bytes' IS NOT NULL AND NOT turnlog._is_base64(source -> 'bytes') THEN
        RETURN turnlog._problem_part(role, format('the %s needs one "source": base64 "bytes" or "s3Location"', sort));
    END IF;
    RETURN turnlog._new_part(role, 'media', block, media => turnlog._new_media(
        replace(sort, 'document', 'file'), turnlog._data_url(label, source ->> 'bytes'),
        source #>> '{s3Location,uri}', 'bedrock', body ->> 'name', coalesce(source ->> 'text', (
            SELECT string_agg(b ->> 'text', E'\n') FROM unnest(turnlog._elements(source -> 'content')) b))));
END
$$;

CREATE FUNCTION turnlog._bedrock_is_misnamed(m turnlog.media) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN (m).type = 'file' AND ((m).name COLLATE "C" ~ '^[][\w() -]{1,200}$' AND strpos((m).name, '  ') = 0) IS NOT TRUE;

-- A document's name may be in a request only once. Its place in the log makes it so, and never changes.
CREATE FUNCTION turnlog._bedrock_document_name(name text, part turnlog.part, nth bigint) RETURNS text
LANGUAGE sql STABLE
RETURN concat(
    coalesce(nullif(trim(left(regexp_replace(name COLLATE "C", '[^][\w()-]+', ' ', 'g'), 150)), ''), 'document'),
    ' (', concat_ws('-', turnlog._ref_seq((part).message), (part).ord, nth), ')');

-- One of Bedrock's own blocks, under a name that is free if it is a document.
CREATE FUNCTION turnlog._bedrock_renamed(block json, part turnlog.part, nth bigint) RETURNS text
LANGUAGE sql STABLE AS $$ -- a string, or Citus would see a cycle
    SELECT CASE WHEN block -> 'document' IS NULL OR (part).item_id IS NOT NULL THEN block::text
                ELSE '{"document":' || turnlog._with_keys(block -> 'document', json_build_object(
                    'name', turnlog._bedrock_document_name(block #>> '{document,name}', part, nth))::text) || '}' END
$$;

-- Converse fetches nothing by URL. nth is the place among a result's media.
CREATE FUNCTION turnlog._bedrock_write_media(m turnlog.media, part turnlog.part, nth bigint) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    bytes text := nullif(coalesce(turnlog._text_as_base64(m.text), turnlog._bare_base64(m.url)), '');
    known record;
BEGIN
    SELECT f.kind, f.format INTO known FROM turnlog._bedrock_formats() f
    WHERE f.media_type = turnlog._media_type(m.url) OR f.format = 'txt' AND m.text IS NOT NULL
    ORDER BY f.format = 'txt', f.format LIMIT 1;
    RETURN '{"' || known.kind || '":{"format":"' || known.format || '",'
        || CASE WHEN known.kind = 'document'
                THEN '"name":' || to_json(turnlog._bedrock_document_name(m.name, part, nth))::text || ',' ELSE '' END
        || '"source":{"bytes":' || to_json(bytes)::text || '}}}';
END
$$;
