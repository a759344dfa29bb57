-- An excerpt is a range of bytes in a message's request form. It holds a JSON string, or an object or a list that
-- stands for its own text.

CREATE FUNCTION turnlog._excerpt(source bytea, bytes int4range) RETURNS text
LANGUAGE sql STABLE
RETURN convert_from(substr(source, lower(bytes), upper(bytes) - lower(bytes)), 'UTF8');

CREATE FUNCTION turnlog._unquoted(excerpt text) RETURNS text
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN CASE WHEN ascii(excerpt) = ascii('"') THEN excerpt::json #>> '{}' ELSE excerpt END;
END
$$;

-- As a JSON string. Whether its sender wrote é or \u00e9 makes no difference to it.
CREATE FUNCTION turnlog._quoted(excerpt text) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN CASE WHEN ascii(excerpt) = ascii('"') AND NOT turnlog._has_escapes(excerpt) THEN excerpt
                ELSE to_json(turnlog._unquoted(excerpt))::text END;
END
$$;

-- A result's output, just as its excerpt would give it.
CREATE FUNCTION turnlog._output_of(result turnlog.part) RETURNS text
LANGUAGE sql STABLE
RETURN turnlog._quoted(coalesce((result).output::text, '""'));

-- The first string from start on that has these words, and spells some of them with \u.
CREATE FUNCTION turnlog._find_escaped(source bytea, start int, words text) RETURNS int4range
LANGUAGE plpgsql STABLE AS $$
DECLARE
    rest text := replace(replace(convert_from(substr(source, start), 'UTF8'), '\\', '__'), '\"', '__');
BEGIN
    RETURN (
        SELECT bytes FROM (
            SELECT piece, n, start + sum(octet_length(piece) + 1) OVER (ORDER BY n)::int AS after
            FROM string_to_table(rest, '"') WITH ORDINALITY AS pieces (piece, n)) AS measured,
            int4range(after - octet_length(piece) - 2, after) AS bytes
        WHERE CASE WHEN n % 2 = 0 AND turnlog._has_escapes(piece) -- every second piece is inside a string
                   THEN turnlog._unquoted(turnlog._excerpt(source, bytes)) = words END
        LIMIT 1);
END
$$;

-- Any range with the value's bytes will do. Only the first place where its beginning stands is tried, which takes
-- linear time whatever the source repeats. NULL if that is not the value, or if there is no such place.
CREATE FUNCTION turnlog._find_verbatim(source bytea, start int, value text) RETURNS int4range
LANGUAGE plpgsql STABLE AS $$
DECLARE
    wanted bytea := convert_to(value, 'UTF8');
    first int := start - 1 + position(substr(wanted, 1, 64) IN substr(source, start));
BEGIN
    RETURN CASE WHEN substr(source, first, length(wanted)) = wanted THEN int4range(first, first + length(wanted)) END;
END
$$;

-- For words that the source does not have as to_json would write them.
CREATE FUNCTION turnlog._find_otherwise(source bytea, start int, words text) RETURNS int4range
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN coalesce(CASE WHEN left(words, 1) IN ('{', '[') THEN turnlog._find_verbatim(source, start, words) END,
                    turnlog._find_escaped(source, start, words));
END
$$;
