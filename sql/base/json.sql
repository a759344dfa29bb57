-- Payloads are json, never jsonb, so that they come back as sent. These work on that text.

-- Whether it has a \u. For so short a string, a search in bytes is about four times as fast as strpos.
CREATE FUNCTION turnlog._has_escapes(source text) RETURNS boolean
LANGUAGE sql STABLE
RETURN position('\x5c75'::bytea IN convert_to(source, 'UTF8')) > 0;

-- chr(1) and chr(2) cannot occur in JSON text. They stand in for an escaped backslash and for each \u of a whole pair.
CREATE FUNCTION turnlog._without_lone_surrogates(source text) RETURNS text
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    IF NOT turnlog._has_escapes(source) OR strpos(source, '\ud') = 0 AND strpos(source, '\uD') = 0 THEN
        RETURN source;
    END IF;
    source := replace(source, '\\', chr(1));
    source := regexp_replace(source, '\\u([dD][89abAB]..)\\u([dD][c-fC-F]..)', chr(2) || '\1' || chr(2) || '\2', 'g');
    source := regexp_replace(source, '\\u[dD][89a-fA-F]..', '\\ufffd', 'g');
    RETURN replace(replace(source, chr(2), '\u'), chr(1), '\\');
END
$$;

-- One NUL or lone surrogate anywhere makes every json operator fail, so all parsing is of this copy.
CREATE FUNCTION turnlog._readable(source json) RETURNS json
LANGUAGE plpgsql IMMUTABLE STRICT AS $$
BEGIN
    IF NOT turnlog._has_escapes(source::text) THEN
        RETURN source;
    END IF;
    RETURN replace(
        replace(replace(turnlog._without_lone_surrogates(source::text), '\\', chr(1)), '\u0000', '\ufffd'),
        chr(1), '\\')::json;
END
$$;

-- Counts opening brackets, those in strings too: a cheap upper bound on the depth.
CREATE FUNCTION turnlog._brackets(source text) RETURNS int
LANGUAGE sql IMMUTABLE
RETURN octet_length(source) - octet_length(replace(replace(source, '{', ''), '[', ''));

CREATE FUNCTION turnlog._nests_too_deep(source text, max_depth int DEFAULT 200) RETURNS boolean
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    before text;
BEGIN
    IF source IS NULL OR turnlog._brackets(source) <= max_depth THEN
        RETURN false;
    END IF;
    SELECT string_agg(piece, '') INTO source
    FROM string_to_table(replace(replace(source, '\\', ''), '\"', ''), '"') WITH ORDINALITY AS pieces (piece, n)
    WHERE n % 2 = 1; -- outside the strings
    source := translate(source, E'[]{},: 0123456789.-+eEtrufalsn\n\r\t', '[][]');
    -- Only the brackets are left. Filling in each valley keeps the depth, and leaves one peak.
    WHILE source IS DISTINCT FROM before AND strpos(source, repeat('[', max_depth + 1)) = 0 LOOP
        before := source;
        FOR power IN REVERSE 7..0 LOOP
            source := replace(source, repeat(']', 1 << power) || repeat('[', 1 << power), '');
        END LOOP;
    END LOOP;
    RETURN strpos(source, repeat('[', max_depth + 1)) > 0;
END
$$;

-- Sets and removes top-level keys. The others keep their order and their text. Of a repeated key, the last value wins.
CREATE FUNCTION turnlog._with_keys(original json, changes text, removed text[] DEFAULT '{}') RETURNS text
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    IF original IS NULL THEN
        RETURN changes;
    END IF;
    RETURN (
        SELECT '{' || coalesce(string_agg(to_json(key)::text || ':' || latest::text, ',' ORDER BY place), '') || '}'
        FROM (SELECT key, min(n) AS place, (array_agg(value))[count(*)] AS latest
              FROM (SELECT *, row_number() OVER () AS n
                    FROM (SELECT * FROM json_each(original)
                          UNION ALL SELECT * FROM json_each(changes::json)) AS both_sides
                    ORDER BY key, n) AS fields
              WHERE key <> ALL (removed) GROUP BY key) AS merged);
END
$$;

CREATE FUNCTION turnlog._is_json_object(source text) RETURNS boolean
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN source IS NOT NULL AND json_typeof(source::json) = 'object';
EXCEPTION WHEN invalid_text_representation THEN
    RETURN false;
END
$$;

-- Whether the text is LIKE any of these: a cheap way to rule out keys that would take parsing to find.
CREATE FUNCTION turnlog._mentions(source json, patterns text[]) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN source::text COLLATE "C" LIKE ANY (patterns);

CREATE FUNCTION turnlog._null_keys(source json) RETURNS text[]
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN ARRAY(SELECT key FROM json_each(source) WHERE json_typeof(value) = 'null');
END
$$;

CREATE FUNCTION turnlog._keys_of(source json) RETURNS text[]
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN ARRAY(SELECT json_object_keys(source));
END
$$;

-- Unlike with_keys, this takes any JSON, and keeps a NUL: its escapes are hidden from the parser meanwhile.
CREATE FUNCTION turnlog._without_keys(source json, removed text[]) RETURNS json
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    IF json_typeof(source) <> 'object' THEN
        RETURN source;
    ELSIF NOT turnlog._keys_of(turnlog._readable(source)) && removed THEN
        RETURN source;
    END IF;
    RETURN replace(
        turnlog._with_keys(replace(replace(source::text, '\\', '\u005c'), '\u', '\\u')::json, '{}', removed),
        '\\u', '\u');
END
$$;

-- One object with the last value, other than null, that any of these has for each key.
CREATE FUNCTION turnlog._last_values(objects json[]) RETURNS json
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT json_object_agg(key, value) FROM (
        SELECT DISTINCT ON (key) key, value
        FROM unnest(objects) WITH ORDINALITY AS listed (object, n), json_each(object)
        WHERE json_typeof(object) = 'object' AND json_typeof(value) <> 'null' ORDER BY key, n DESC) AS latest);
END
$$;

CREATE FUNCTION turnlog._as_list(elements text[]) RETURNS text
LANGUAGE sql STABLE
RETURN '[' || array_to_string(elements, ',') || ']';

CREATE FUNCTION turnlog._refuse_many_blocks() RETURNS void
LANGUAGE sql STABLE
RETURN turnlog._refuse('too_large', 'a message has more than 10000 blocks');

-- The elements of a list within a message; none if the value is anything else.
CREATE FUNCTION turnlog._elements(source json) RETURNS json[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    size int := CASE WHEN json_typeof(source) = 'array' THEN json_array_length(source) END;
BEGIN
    IF size = 1 THEN
        RETURN ARRAY[source -> 0]; -- the commonest list by far, and this starts no query
    ELSIF size IS NULL THEN
        RETURN '{}';
    ELSIF size > 10000 THEN
        PERFORM turnlog._refuse_many_blocks();
    END IF;
    RETURN ARRAY(SELECT json_array_elements(source));
END
$$;

CREATE FUNCTION turnlog._whole_number(source json, key text) RETURNS int
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF source ->> key !~ '^[0-9]{1,9}$' THEN
        PERFORM turnlog._refuse('invalid_input', format('"%s" must be a whole number', key));
    END IF;
    RETURN (source ->> key)::int;
END
$$;

-- PostgreSQL cannot parse every \u escape. While JSON is taken apart that must keep its text, they are all spelled \/u,
-- and \/ is spelled \//.
CREATE FUNCTION turnlog._shielded(source text) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN replace(replace(source, '\/', '\//'), '\u', '\/u');

CREATE FUNCTION turnlog._unshielded(source text) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN replace(replace(source, '\/u', '\u'), '\//', '\/');

-- A message without those blocks of one list that have this value at this path. NULL if it has none.
CREATE FUNCTION turnlog._without_blocks(message json, list_path text[], path text[], value text) RETURNS json
LANGUAGE plpgsql STABLE AS $$
DECLARE
    shielded text := turnlog._shielded(message::text);
    list json := shielded::json #> list_path;
    blocks json[] := turnlog._elements(list);
    kept text[] := ARRAY(SELECT block::text FROM unnest(blocks) AS block WHERE block #>> path IS DISTINCT FROM value);
BEGIN
    RETURN CASE WHEN cardinality(kept) < cardinality(blocks)
        THEN turnlog._unshielded(replace(shielded, list::text, turnlog._as_list(kept))) END;
END
$$;
