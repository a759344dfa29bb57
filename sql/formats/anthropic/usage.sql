CREATE FUNCTION turnlog.anthropic_report(payload json) RETURNS turnlog.usage_report
LANGUAGE sql IMMUTABLE
RETURN turnlog.usual_report(payload);

-- input_tokens leaves the cache out, and what compaction cost is only in "iterations".
CREATE FUNCTION turnlog.anthropic_tokens(usage json) RETURNS turnlog.token_counts
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    paid json[] := ARRAY[usage];
BEGIN
    IF json_typeof(usage -> 'iterations') = 'array' THEN
        paid := paid || ARRAY(
            SELECT i FROM json_array_elements(usage -> 'iterations') i WHERE i ->> 'type' = 'compaction');
    END IF;
    RETURN ROW(
        turnlog.token_sum(paid, 'input_tokens', 'cache_read_input_tokens', 'cache_creation_input_tokens'),
        turnlog.token_sum(paid, 'output_tokens'),
        turnlog.token_sum(paid, 'cache_read_input_tokens'),
        turnlog.token_sum(paid, 'cache_creation_input_tokens'),
        turnlog.token_count(usage #>> '{output_tokens_details,thinking_tokens}'));
END
$$;
