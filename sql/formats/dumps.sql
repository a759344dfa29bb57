-- An SDK's dump has keys of its own, and nulls where a request may only leave the key out. This is an object without
-- those keys, and without its nulls but for one key's.
CREATE FUNCTION turnlog._without_nulls(source json, removed text[], kept_null text) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT concat('{', string_agg(concat(to_json(key), ':', value), ','), '}') FROM json_each(source)
            WHERE key <> ALL (removed) AND (value::text <> 'null' OR key = kept_null));
END
$$;

-- For readable JSON, and far quicker than with_keys or without_keys.
CREATE FUNCTION turnlog._dropping_keys(source json, removed text[]) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT concat('{', string_agg(concat(to_json(key), ':', value), ','), '}') FROM json_each(source)
            WHERE key <> ALL (removed));
END
$$;
