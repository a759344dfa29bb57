CREATE TYPE turnlog.gemini_content AS (role text, parts json, content json);

CREATE TYPE turnlog.gemini_part AS (
    text json, thought text, type json, "thoughtSignature" json, thought_signature json,
    "functionCall" json, function_call json, "functionResponse" json, function_response json,
    "inlineData" json, inline_data json, "fileData" json, file_data json
);

-- A functionCall or a functionResponse.
CREATE TYPE turnlog.gemini_exchange AS (
    id json, name json, args json, response json, parts json, "partialArgs" json, partial_args json
);

-- Only Gemini can fetch from its Files API, from Cloud Storage and from YouTube.
CREATE FUNCTION turnlog._gemini_read_media(role text, raw json) RETURNS turnlog.part
LANGUAGE plpgsql STABLE AS $$
DECLARE
    inline json := turnlog._gemini_field(raw, 'inlineData', 'inline_data');
    source json := coalesce(inline, turnlog._gemini_field(raw, 'fileData', 'file_data'));
    media_type text := turnlog._gemini_field(source, 'mimeType', 'mime_type') #>> '{}';
    url text := turnlog._gemini_field(source, 'fileUri', 'file_uri') #>> '{}';
    is_private boolean := url !~ '^https?:' OR url ~ '^https?://(\w+\.)?(generativelanguage\.|youtube\.com|youtu\.be)';
    type text := substring(coalesce(media_type, turnlog._type_by_name(url)) FROM '^(image|audio|video)/');
BEGIN
    IF inline IS NULL AND coalesce(url, '') = '' THEN
        RETURN turnlog._problem_part(role, 'media needs "inlineData", or "fileData" with a "fileUri"');
    ELSIF inline IS NOT NULL AND (media_type <> '' AND turnlog._is_base64(inline -> 'data')) IS NOT TRUE THEN
        RETURN turnlog._problem_part(role, '"inlineData" needs a "mimeType", and its "data" in base64');
    END IF;
    RETURN turnlog._new_part(role, 'media', raw, media => turnlog._new_media(coalesce(type, 'file'),
        coalesce(turnlog._data_url(media_type, inline ->> 'data'), CASE WHEN NOT is_private THEN url END),
        CASE WHEN is_private THEN url END, 'gemini',
        turnlog._gemini_field(source, 'displayName', 'display_name') #>> '{}'));
END
$$;

-- Gemini takes a "$ref" key anywhere in a response for the name of one of its parts, and refuses it if there is none.
CREATE FUNCTION turnlog._gemini_has_stray_ref(x turnlog.gemini_exchange) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (
        SELECT FROM regexp_matches(x.response::text, '[{,]\s*"\$ref"\s*:\s*("(?:[^"\\]|\\.)*")?', 'g') AS ref
        WHERE (ref[1]::json #>> '{}' IN (
            SELECT (m.media[1]).name
            FROM unnest(turnlog._elements(x.parts)) AS p, turnlog._gemini_read_media('tool', p) AS m)) IS NOT TRUE);
END
$$;

-- A response that only wraps a text is that text in other formats. Any other is its JSON.
CREATE FUNCTION turnlog._gemini_read_result(raw json, x turnlog.gemini_exchange) RETURNS turnlog.part
LANGUAGE plpgsql STABLE AS $$
DECLARE
    key text := split_part(left(x.response::text, 30), '"', 2);
    output json := CASE WHEN key IN ('output', 'result', 'content', 'error') THEN x.response -> key END;
    result turnlog.part;
BEGIN
    IF json_typeof(x.response) IS DISTINCT FROM 'object' THEN
        output := to_json(coalesce(x.response #>> '{}', ''));
        raw := NULL;
    ELSIF (json_typeof(output) = 'string' AND CASE
              WHEN octet_length(x.response::text) - octet_length(output::text) - length(key) <= length('{"": }')
              THEN true
              ELSE turnlog._keys_of(x.response) = ARRAY[key] END) IS NOT TRUE THEN
        key := CASE WHEN x.response ->> 'error' NOT IN ('false', '') THEN 'error' END;
        output := to_json(x.response::text);
        IF strpos(x.response::text, '"$ref"') > 0 AND turnlog._gemini_has_stray_ref(x) THEN
            raw := NULL;
        END IF;
    END IF;
    result := turnlog._new_part('tool', 'result', raw, output => output, id => nullif(x.id #>> '{}', ''),
        name => x.name #>> '{}', is_error => nullif(key = 'error', false),
        changed => raw IS NULL OR json_typeof(x.id) <> 'string');
    IF x.parts IS NOT NULL THEN
        SELECT array_agg(m.media[1]), min(m.problem), bool_or(m.changed)
        INTO result.media, result.problem, result.doubtful
        FROM unnest(turnlog._elements(x.parts)) AS p, turnlog._gemini_read_media('tool', p) AS m;
    END IF;
    RETURN result;
END
$$;

CREATE FUNCTION turnlog._gemini_read_exchange(role text, raw json, call json, response json) RETURNS turnlog.part
LANGUAGE plpgsql STABLE AS $$
DECLARE
    body json := coalesce(call, response);
    x turnlog.gemini_exchange := json_populate_record(
        NULL::turnlog.gemini_exchange, CASE WHEN json_typeof(body) = 'object' THEN body END);
BEGIN
    IF call IS NOT NULL AND role = 'assistant' AND (x.name::text LIKE '"_%"') IS NOT TRUE THEN
        RETURN turnlog._nameless_call(call -> 'name');
    ELSIF (x.name::text LIKE '"_%"' AND role = CASE WHEN call IS NULL THEN 'user' ELSE 'assistant' END) IS NOT TRUE THEN
        RETURN turnlog._problem_part(role, CASE
            WHEN call IS NULL THEN 'a functionResponse needs a "name", and belongs in a user content'
            ELSE 'a functionCall belongs in a model content' END);
    ELSIF call IS NULL THEN
        RETURN turnlog._gemini_read_result(raw, x);
    ELSIF coalesce(x."partialArgs", x.partial_args) IS NOT NULL THEN
        RETURN turnlog._problem_part(role, 'a functionCall has "partialArgs": join them into "args" first');
    END IF;
    RETURN turnlog._new_part(role, 'call', raw, coalesce(x.args #>> '{}', '{}'), id => nullif(x.id #>> '{}', ''),
        name => x.name #>> '{}', changed => json_typeof(x.args) <> 'object' OR json_typeof(x.id) <> 'string');
END
$$;

CREATE FUNCTION turnlog._gemini_read_part(role text, raw json) RETURNS turnlog.part
LANGUAGE plpgsql STABLE AS $$
DECLARE
    p turnlog.gemini_part := json_populate_record(
        NULL::turnlog.gemini_part, CASE WHEN json_typeof(raw) = 'object' THEN raw END);
    call json := coalesce(p."functionCall", p.function_call);
    response json := coalesce(p."functionResponse", p.function_response);
    kinds int := num_nonnulls(p.text, call, response, p."inlineData", p.inline_data, p."fileData", p.file_data);
    signature json := coalesce(p."thoughtSignature", p.thought_signature);
BEGIN
    IF signature::text <> '""' AND NOT turnlog._is_base64(signature) THEN
        RETURN turnlog._problem_part(role, 'a "thoughtSignature" must be a string of base64');
    ELSIF kinds > 1 OR p.type IS NOT NULL OR json_typeof(raw) <> 'object' OR json_typeof(p.text) <> 'string' THEN
        RETURN turnlog._problem_part(role,
            'each part must be an object with one kind of data, such as a "text" string, and no "type"');
    ELSIF coalesce(call, response) IS NOT NULL THEN
        RETURN turnlog._gemini_read_exchange(role, raw, call, response);
    ELSIF p.text IS NOT NULL THEN
        RETURN turnlog._new_part(role,
            CASE WHEN p.thought = 'true' AND role = 'assistant' THEN 'reasoning' ELSE 'text' END, raw, p.text #>> '{}');
    ELSIF role = 'system' THEN
        RETURN turnlog._problem_part(role, 'a system prompt holds only text parts');
    ELSIF kinds = 1 THEN
        RETURN turnlog._gemini_read_media(role, raw);
    ELSIF turnlog._keys_of(raw) <@ '{thought}' THEN
        RETURN turnlog._void_part(role);
    END IF;
    RETURN turnlog._new_part(role, 'opaque', raw); -- a signature by itself, or what a tool of Google's own did
END
$$;

-- A system message has "parts", or as its "content" a string, a list of parts or a whole systemInstruction.
CREATE FUNCTION turnlog._gemini_prompt_parts(message json) RETURNS json
LANGUAGE sql IMMUTABLE
RETURN coalesce(message -> 'parts', message #> '{content,parts}', CASE json_typeof(message -> 'content')
    WHEN 'string' THEN ('[{"text":' || (message -> 'content')::text || '}]')::json ELSE message -> 'content' END);

CREATE FUNCTION turnlog._gemini_read(content json) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    c turnlog.gemini_content := json_populate_record(NULL::turnlog.gemini_content, content);
    role text := CASE WHEN c.role = 'model' THEN 'assistant' WHEN c.role = 'system' THEN c.role
                      WHEN c.role IS NULL OR c.role IN ('user', 'function', 'tool', '') THEN 'user' END;
    raw json;
    parts turnlog.part[];
BEGIN
    IF role = 'system' THEN
        c.parts := turnlog._gemini_prompt_parts(content);
    END IF;
    IF role IS NULL OR json_typeof(c.parts) IS DISTINCT FROM 'array' THEN
        RETURN ARRAY[turnlog._problem_part('user',
            'a content needs a list of "parts", and its "role" must be system, user or model')];
    END IF;
    FOREACH raw IN ARRAY turnlog._elements(c.parts) LOOP
        parts := parts || turnlog._gemini_read_part(role, raw);
    END LOOP;
    IF parts IS NULL THEN
        RETURN ARRAY[turnlog._new_part(role, 'text', changed => true)];
    ELSIF role = 'system' THEN
        parts[1].doubtful := true;
    ELSIF c.role = 'tool' OR c.role IS NULL AND turnlog._keys_of(content) <> '{parts}'
          OR turnlog._has_other_keys(content, c.role, c.parts, length('{"role": "", "parts": }')) THEN
        parts[1].changed := true;
        parts[1].problem := coalesce((parts[1]).problem,
            CASE WHEN coalesce(content ->> 'content', content ->> 'text') <> ''
                 THEN 'only "parts" is read: move all there' END);
    END IF;
    RETURN parts;
END
$$;
