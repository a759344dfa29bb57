-- The hooks that use these are in PL/pgSQL, which is not inlined, so that only the format at hand is prepared.

-- What a response says of its cost, in its provider's words.
CREATE TYPE turnlog.usage_report AS (response_id text, model text, usage json);

-- The same for every provider: the input includes what was read from the cache and written to it, and the output
-- includes reasoning. A count that is not reported is NULL.
CREATE TYPE turnlog.token_counts AS (
    input_tokens bigint, output_tokens bigint, cached_tokens bigint, cache_write_tokens bigint, reasoning_tokens bigint
);

-- For a response that has "id", "model" and "usage" at its top.
CREATE FUNCTION turnlog._usual_report(payload json) RETURNS turnlog.usage_report
LANGUAGE sql IMMUTABLE
RETURN ROW(payload ->> 'id', payload ->> 'model', payload -> 'usage')::turnlog.usage_report;

CREATE FUNCTION turnlog._is_count(reported text) RETURNS boolean
LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN octet_length(reported) BETWEEN 1 AND 15 AND ltrim(reported, '0123456789') = '';

-- NULL for anything but a plain count, so that a malformed report cannot fail its message.
CREATE FUNCTION turnlog._token_count(reported text) RETURNS bigint
LANGUAGE plpgsql IMMUTABLE STRICT AS $$
BEGIN
    RETURN CASE WHEN turnlog._is_count(reported) THEN reported::bigint END;
END
$$;

-- The sum of those that are counts. NULL if none is.
CREATE FUNCTION turnlog._token_sum(VARIADIC reported text[]) RETURNS bigint
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    one text;
    total bigint;
BEGIN
    FOREACH one IN ARRAY array_remove(reported, NULL) LOOP
        total := CASE WHEN turnlog._is_count(one) THEN least(coalesce(total, 0) + one::bigint, 1e18) ELSE total END;
    END LOOP;
    RETURN total;
END
$$;
