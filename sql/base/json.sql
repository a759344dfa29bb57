-- Payloads are json, never jsonb, so that they come back as sent. These work on that text.

-- chr(1) and chr(2) cannot occur in JSON text. They stand in for an escaped backslash and for each \u of a whole pair.
CREATE FUNCTION turnlog.without_lone_surrogates(source text) RETURNS text
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    IF strpos(source, '\ud') = 0 AND strpos(source, '\uD') = 0 THEN
        RETURN source;
    END IF;
    source := replace(source, '\\', chr(1));
    source := regexp_replace(source, '\\u([dD][89abAB]..)\\u([dD][c-fC-F]..)', chr(2) || '\1' || chr(2) || '\2', 'g');
    source := regexp_replace(source, '\\u[dD][89a-fA-F]..', '\\ufffd', 'g');
    RETURN replace(replace(source, chr(2), '\u'), chr(1), '\\');
END
$$;

-- One NUL or lone surrogate anywhere makes every json operator fail, so all parsing is of this copy.
CREATE FUNCTION turnlog.readable(source json) RETURNS json
LANGUAGE plpgsql IMMUTABLE STRICT AS $$
BEGIN
    IF strpos(source::text, '\u') = 0 THEN
        RETURN source;
    END IF;
    RETURN replace(
        replace(replace(turnlog.without_lone_surrogates(source::text), '\\', chr(1)), '\u0000', '\ufffd'),
        chr(1), '\\')::json;
END
$$;

-- Counts opening brackets, those in strings too: a cheap upper bound on the depth.
CREATE FUNCTION turnlog.brackets(source text) RETURNS int
LANGUAGE sql IMMUTABLE
RETURN octet_length(source) - octet_length(replace(replace(source, '{', ''), '[', ''));

CREATE FUNCTION turnlog.nests_too_deep(source text) RETURNS boolean
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    max_depth CONSTANT int := 200;
BEGIN
    IF source IS NULL OR turnlog.brackets(source) <= max_depth THEN
        RETURN false;
    END IF;
    source := replace(replace(source, '\\', ''), '\"', '');
    source := translate(regexp_replace(source, '(?:"[^"]*"|[^][{}"])+', '', 'g'), '{}', '[]');
    -- Only the brackets are left, and each pass takes off the innermost level.
    FOR pass IN 1..max_depth LOOP
        source := replace(source, '[]', '');
        EXIT WHEN source = '';
    END LOOP;
    RETURN source <> '';
END
$$;

-- Sets and removes top-level keys. The others keep their order and their text.
CREATE FUNCTION turnlog.with_keys(original json, changes text, removed text[] DEFAULT '{}') RETURNS text
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    IF original IS NULL THEN
        RETURN changes;
    END IF;
    RETURN (
        SELECT '{' || coalesce(string_agg(to_json(key)::text || ':' || coalesce(n.value, o.value)::text, ','
                                          ORDER BY o.ordinality, n.ordinality), '') || '}'
        FROM json_each(original) WITH ORDINALITY o
        FULL JOIN json_each(changes::json) WITH ORDINALITY n USING (key)
        WHERE key <> ALL (removed));
END
$$;

CREATE FUNCTION turnlog.is_json_object(source text) RETURNS boolean
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN source IS NOT NULL AND json_typeof(source::json) = 'object';
EXCEPTION WHEN invalid_text_representation THEN
    RETURN false;
END
$$;

CREATE FUNCTION turnlog.null_keys(source json) RETURNS text[]
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN ARRAY(SELECT key FROM json_each(source) WHERE json_typeof(value) = 'null');
END
$$;

CREATE FUNCTION turnlog.as_list(elements text[]) RETURNS text
LANGUAGE sql STABLE
RETURN '[' || array_to_string(elements, ',') || ']';

CREATE FUNCTION turnlog.refuse_many_blocks() RETURNS void
LANGUAGE sql STABLE
RETURN turnlog.refuse('too_large', 'a message has more than 10000 blocks');

-- The elements of a list within a message; none if the value is anything else.
CREATE FUNCTION turnlog.elements(source json) RETURNS json[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    size int := CASE WHEN json_typeof(source) = 'array' THEN json_array_length(source) END;
BEGIN
    IF size = 1 THEN
        RETURN ARRAY[source -> 0]; -- the commonest list by far, and this starts no query
    ELSIF size IS NULL THEN
        RETURN '{}';
    ELSIF size > 10000 THEN
        PERFORM turnlog.refuse_many_blocks();
    END IF;
    RETURN ARRAY(SELECT json_array_elements(source));
END
$$;

CREATE FUNCTION turnlog.whole_number(source json, key text) RETURNS int
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF source ->> key !~ '^[0-9]{1,9}$' THEN
        PERFORM turnlog.refuse('invalid_input', format('"%s" must be a whole number', key));
    END IF;
    RETURN (source ->> key)::int;
END
$$;
