-- Gemini reads every field in camelCase and in snake_case, and its SDK dumps either. NULL for a JSON null too.
CREATE FUNCTION turnlog._gemini_field(source json, camel text, snake text) RETURNS json
LANGUAGE sql IMMUTABLE
RETURN CASE WHEN source ->> camel IS NOT NULL THEN source -> camel
            WHEN source ->> snake IS NOT NULL THEN source -> snake END;

-- A whole response, or a chunk of one.
CREATE FUNCTION turnlog._gemini_is_response(payload json) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN coalesce(payload -> 'candidates', payload -> 'usageMetadata', payload -> 'usage_metadata',
                payload -> 'promptFeedback', payload -> 'prompt_feedback') IS NOT NULL;

-- Without the fields that a dump has as null. What a tool was given or has returned is not Gemini's, and stays whole.
CREATE FUNCTION turnlog._gemini_without_nulls(source json) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF json_typeof(source) NOT IN ('object', 'array') OR source::text COLLATE "C" !~ ':\s*null' THEN
        RETURN source::text;
    ELSIF json_typeof(source) = 'array' THEN
        RETURN (SELECT CASE WHEN bool_and(clean = element::text) THEN source::text
                            ELSE turnlog._as_list(array_agg(clean)) END
                FROM json_array_elements(source) AS element, turnlog._gemini_without_nulls(element) AS clean);
    END IF;
    RETURN (
        SELECT CASE WHEN bool_and(clean = value::text AND clean <> 'null') THEN source::text ELSE concat(
            '{', string_agg(to_json(key)::text || ':' || clean, ',') FILTER (WHERE clean <> 'null'), '}') END
        FROM (SELECT key, value, CASE WHEN key IN ('args', 'response', 'partMetadata', 'part_metadata') THEN value::text
                                      ELSE turnlog._gemini_without_nulls(value) END AS clean
              FROM json_each(source) OFFSET 0) AS fields);
END
$$;

-- The first candidate's content out of a response, or a dumped content without its nulls.
-- A reply that was blocked or cut short may have no content, and then has no item.
CREATE FUNCTION turnlog._gemini_unwrap(payload json) RETURNS text[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    content json;
    clean text;
BEGIN
    IF NOT turnlog._mentions(payload, ARRAY['%null%', '%"candidates"%', '%etadata"%', '%eedback"%', '%"content"%']) THEN
        RETURN NULL;
    ELSIF turnlog._gemini_is_response(payload) THEN
        content := payload #> '{candidates,0,content}';
    ELSIF payload -> 'role' IS NULL AND payload #> '{content,parts}' IS NOT NULL THEN
        content := payload -> 'content'; -- a candidate
    ELSE
        clean := turnlog._gemini_without_nulls(payload);
        RETURN CASE WHEN clean <> payload::text THEN ARRAY[clean] END;
    END IF;
    IF content #> '{parts,0}' IS NULL THEN
        RETURN '{}';
    END IF;
    RETURN ARRAY['{"role":"model","parts":' || turnlog._gemini_without_nulls(content -> 'parts') || '}'];
END
$$;
