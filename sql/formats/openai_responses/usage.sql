CREATE FUNCTION turnlog._openai_responses_report(payload json) RETURNS turnlog.usage_report
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN turnlog._usual_report(payload);
END
$$;

CREATE FUNCTION turnlog._openai_responses_tokens(usage json) RETURNS turnlog.token_counts
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN ROW(
        turnlog._token_count(usage ->> 'input_tokens'),
        turnlog._token_count(usage ->> 'output_tokens'),
        turnlog._token_count(usage #>> '{input_tokens_details,cached_tokens}'),
        turnlog._token_count(usage #>> '{input_tokens_details,cache_write_tokens}'),
        turnlog._token_count(usage #>> '{output_tokens_details,reasoning_tokens}')
    )::turnlog.token_counts;
END
$$;
