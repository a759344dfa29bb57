CREATE TYPE turnlog.pydantic_ai_message AS (kind text, parts json);

CREATE TYPE turnlog.pydantic_ai_fields AS (
    part_kind text, content json, tool_name text, tool_call_id text, args json, outcome text, transcript text
);

-- NULL if the value is no image or file. Inline bytes are in base64's URL alphabet, which no provider takes.
CREATE FUNCTION turnlog._pydantic_ai_media(value json) RETURNS turnlog.media[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    kind text := value ->> 'kind';
    type text := substring(concat(kind, ' ', value ->> 'media_type') FROM '\m(image|audio)[-/]');
BEGIN
    RETURN CASE
        WHEN kind IN ('image-url', 'audio-url', 'video-url', 'document-url') AND value ->> 'url' IS NOT NULL
            THEN turnlog._new_media(coalesce(type, 'file'), value ->> 'url', NULL, NULL)
        WHEN kind = 'binary' AND value ->> 'data' IS NOT NULL THEN turnlog._new_media(coalesce(type, 'file'),
            concat('data:', value ->> 'media_type', ';base64,', replace(replace(value ->> 'data', '-', '+'), '_', '/')),
            NULL, NULL)
        WHEN kind = 'uploaded-file' AND value ->> 'file_id' IS NOT NULL
            THEN turnlog._new_media(coalesce(type, 'file'), NULL, value ->> 'file_id', value ->> 'provider_name')
    END;
END
$$;

-- A string, a file, or a list of either.
CREATE FUNCTION turnlog._pydantic_ai_read_content(role text, content json) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    value json;
    media turnlog.media[];
    parts turnlog.part[];
BEGIN
    IF json_typeof(content) = 'string' THEN
        RETURN ARRAY[turnlog._new_part(role, 'text', words => content #>> '{}')];
    ELSIF coalesce(json_typeof(content), '') NOT IN ('array', 'object') THEN
        RETURN ARRAY[turnlog._problem_part(role, 'a part''s "content" must be a string or a list')];
    END IF;
    FOREACH value IN ARRAY CASE json_typeof(content) WHEN 'array' THEN turnlog._elements(content)
        ELSE ARRAY[content] END
    LOOP
        media := turnlog._pydantic_ai_media(value);
        IF media IS NOT NULL THEN
            parts := parts || turnlog._new_part(role, 'media', media => media);
        ELSIF json_typeof(coalesce(value -> 'content', value)) = 'string' THEN
            parts := parts || turnlog._new_part(role, 'text', words => coalesce(value -> 'content', value) #>> '{}');
        END IF;
    END LOOP;
    RETURN parts;
END
$$;

-- Files are taken out of a return value. What is left is sent as its JSON text, unless it is one string.
CREATE FUNCTION turnlog._pydantic_ai_read_result(p turnlog.pydantic_ai_fields) RETURNS turnlog.part
LANGUAGE plpgsql STABLE AS $$
DECLARE
    result turnlog.part := turnlog._new_part('tool', 'result', output => p.content, id => p.tool_call_id,
        name => p.tool_name, is_error => nullif(p.part_kind = 'retry-prompt' OR p.outcome <> 'success', false));
    value json;
    media turnlog.media[];
    rest text[];
BEGIN
    IF json_typeof(p.content) = 'string' THEN
        RETURN result;
    ELSIF turnlog._mentions(p.content, '{%media_type%}') THEN
        FOR value IN SELECT json_array_elements(
            CASE json_typeof(p.content) WHEN 'array' THEN p.content ELSE json_build_array(p.content) END)
        LOOP
            media := turnlog._pydantic_ai_media(value);
            result.media := result.media || media;
            rest := rest || CASE WHEN media IS NULL THEN ARRAY[value::text] END;
        END LOOP;
    END IF;
    IF result.media IS NOT NULL THEN
        p.content := CASE WHEN cardinality(rest) > 1 THEN turnlog._as_list(rest) ELSE rest[1] END;
    END IF;
    result.output := to_json(coalesce(p.content #>> '{}', ''));
    RETURN result;
END
$$;

-- Only Pydantic AI can use what is left out: a provider's own tools.
CREATE FUNCTION turnlog._pydantic_ai_read_response(sources turnlog.pydantic_ai_fields[]) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    p turnlog.pydantic_ai_fields;
    parts turnlog.part[];
BEGIN
    FOREACH p IN ARRAY sources LOOP
        IF p.part_kind = 'tool-call' THEN
            parts := parts || CASE WHEN p.tool_name <> '' THEN turnlog._new_part('assistant', 'call',
                    words => coalesce(nullif(p.args #>> '{}', ''), '{}'), id => p.tool_call_id, name => p.tool_name)
                ELSE turnlog._void_part('assistant') END;
        ELSIF p.part_kind IN ('text', 'file') THEN
            parts := parts || turnlog._pydantic_ai_read_content('assistant', p.content);
        ELSIF p.part_kind = 'thinking' THEN
            parts := parts || turnlog._new_part('assistant', 'reasoning', words => p.content #>> '{}');
        ELSIF p.part_kind = 'speech' THEN
            parts := parts || turnlog._new_part('assistant', 'text', words => p.transcript);
        ELSIF p.part_kind = 'compaction' THEN
            parts := parts || turnlog._new_part('assistant', 'opaque', variant => 'digest', doubtful => true);
        END IF;
    END LOOP;
    RETURN coalesce(parts, ARRAY[turnlog._void_part('assistant')]);
END
$$;

-- A message has one role. So what is for the model alone is read only from a request that has no question or result.
-- Feedback on a reply may quote that reply, so it has a user's authority, though no user sees it.
CREATE FUNCTION turnlog._pydantic_ai_read_request(sources turnlog.pydantic_ai_fields[]) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    p turnlog.pydantic_ai_fields;
    results turnlog.part[];
    asked turnlog.part[];
    unseen turnlog.part[] := ARRAY[turnlog._void_part('system')];
BEGIN
    FOREACH p IN ARRAY sources LOOP
        IF p.part_kind = 'user-prompt' THEN
            asked := asked || coalesce(turnlog._pydantic_ai_read_content('user', p.content),
                                       ARRAY[turnlog._new_part('user', 'text')]);
        ELSIF p.part_kind = 'tool-return' OR p.part_kind = 'retry-prompt' AND p.tool_name IS NOT NULL THEN
            results := results || turnlog._pydantic_ai_read_result(p);
        ELSIF p.part_kind = 'speech' THEN
            asked := asked || turnlog._new_part('user', 'text', words => p.transcript);
        ELSIF p.part_kind = 'system-prompt' THEN
            unseen := unseen || turnlog._pydantic_ai_read_content('system', p.content);
        ELSIF p.part_kind IN ('retry-prompt', 'retry-feedback') THEN
            unseen := unseen || turnlog._new_part('user', 'text', words => p.content #>> '{}');
        END IF;
    END LOOP;
    RETURN coalesce(results || asked, unseen);
END
$$;

CREATE FUNCTION turnlog._pydantic_ai_read(item json) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    m turnlog.pydantic_ai_message := json_populate_record(NULL::turnlog.pydantic_ai_message, item);
    source json;
    p turnlog.pydantic_ai_fields;
    sources turnlog.pydantic_ai_fields[] := '{}';
BEGIN
    IF (m.kind IN ('request', 'response') AND json_typeof(m.parts) = 'array') IS NOT TRUE THEN
        RETURN ARRAY[turnlog._problem_part('assistant', 'it needs a "kind" of request or response, and "parts"')];
    END IF;
    FOREACH source IN ARRAY turnlog._elements(m.parts) LOOP
        p := CASE WHEN json_typeof(source) = 'object'
                  THEN json_populate_record(NULL::turnlog.pydantic_ai_fields, source) END;
        IF p.part_kind IS NULL THEN
            RETURN ARRAY[turnlog._problem_part('assistant', 'each of "parts" must be an object with a "part_kind"')];
        END IF;
        sources := sources || p;
    END LOOP;
    RETURN CASE m.kind WHEN 'request' THEN turnlog._pydantic_ai_read_request(sources)
                       ELSE turnlog._pydantic_ai_read_response(sources) END;
END
$$;

-- A user's prompt is in a run's first request, or in one by itself. So any that comes with results later is a tool's.
CREATE FUNCTION turnlog._pydantic_ai_metas(messages json[], metas json[]) RETURNS json[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    request json;
BEGIN
    FOR n IN 2..cardinality(messages) LOOP
        CONTINUE WHEN NOT turnlog._mentions(messages[n], '{%user-prompt%}') OR metas[n] IS NOT NULL;
        request := turnlog._readable(messages[n]);
        IF request ->> 'run_id' = turnlog._readable(messages[n - 1]) ->> 'run_id' AND (
            SELECT '{result, text}' <@ array_agg(kind) OR '{result, media}' <@ array_agg(kind)
            FROM unnest(turnlog._pydantic_ai_read(request))
        ) THEN
            metas := coalesce(metas, array_fill(NULL::json, ARRAY[cardinality(messages)]));
            metas[n] := '{"audience":"model"}';
        END IF;
    END LOOP;
    RETURN metas;
END
$$;
