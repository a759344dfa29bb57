CREATE FUNCTION turnlog._anthropic_report(payload json) RETURNS turnlog.usage_report
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN turnlog._usual_report(payload);
END
$$;

-- input_tokens leaves the cache out, and what compaction or an advisor cost is only in "iterations".
CREATE FUNCTION turnlog._anthropic_tokens(usage json) RETURNS turnlog.token_counts
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    cached text := usage ->> 'cache_read_input_tokens';
    written text := usage ->> 'cache_creation_input_tokens';
    counts turnlog.token_counts := ROW(
        turnlog._token_sum(usage ->> 'input_tokens', cached, written), turnlog._token_count(usage ->> 'output_tokens'),
        turnlog._token_count(cached), turnlog._token_count(written),
        turnlog._token_count(usage #>> '{output_tokens_details,thinking_tokens}'));
BEGIN
    IF json_typeof(usage -> 'iterations') = 'array' THEN
        SELECT turnlog._token_sum(VARIADIC array_agg(input_tokens::text)),
               turnlog._token_sum(VARIADIC array_agg(output_tokens::text)),
               turnlog._token_sum(VARIADIC array_agg(cached_tokens::text)),
               turnlog._token_sum(VARIADIC array_agg(cache_write_tokens::text)), counts.reasoning_tokens
        INTO counts FROM (
            SELECT counts.* UNION ALL
            SELECT t.* FROM json_array_elements(usage -> 'iterations') i, turnlog._anthropic_tokens(i) t
            WHERE i ->> 'type' IN ('compaction', 'advisor_message')) AS paid;
    END IF;
    RETURN counts;
END
$$;
