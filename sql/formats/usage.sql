-- What a response says of its cost, in its provider's words.
CREATE TYPE turnlog.usage_report AS (response_id text, model text, usage json);

-- The same for every provider: the input includes what was read from the cache and written to it, and the output
-- includes reasoning. A count that is not reported is NULL.
CREATE TYPE turnlog.token_counts AS (
    input_tokens bigint, output_tokens bigint, cached_tokens bigint, cache_write_tokens bigint, reasoning_tokens bigint
);

-- For a response that has "id", "model" and "usage" at its top.
CREATE FUNCTION turnlog.usual_report(payload json) RETURNS turnlog.usage_report
LANGUAGE sql IMMUTABLE
RETURN ROW(payload ->> 'id', payload ->> 'model', payload -> 'usage')::turnlog.usage_report;

-- NULL for anything but a plain count, so that a malformed report cannot break the view.
CREATE FUNCTION turnlog.token_count(reported text) RETURNS bigint
LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN substring(reported FROM '^[0-9]{1,15}$')::bigint;

-- The sum of those keys that some report has. NULL if none has any.
CREATE FUNCTION turnlog.token_sum(reports json[], VARIADIC keys text[]) RETURNS bigint
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN (SELECT least(sum(turnlog.token_count(report ->> key)), 1e18) FROM unnest(reports) report, unnest(keys) key
            HAVING count(turnlog.token_count(report ->> key)) > 0);
END
$$;
