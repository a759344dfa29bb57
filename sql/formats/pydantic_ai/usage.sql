CREATE FUNCTION turnlog._pydantic_ai_report(payload json) RETURNS turnlog.usage_report
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN ROW(payload ->> 'provider_response_id', payload ->> 'model_name', payload -> 'usage')::turnlog.usage_report;
END
$$;

CREATE FUNCTION turnlog._pydantic_ai_tokens(usage json) RETURNS turnlog.token_counts
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN ROW(
        turnlog._token_count(usage ->> 'input_tokens'),
        turnlog._token_count(usage ->> 'output_tokens'),
        turnlog._token_count(usage ->> 'cache_read_tokens'),
        turnlog._token_count(usage ->> 'cache_write_tokens'),
        turnlog._token_count(usage ->> 'output_reasoning_tokens')
    )::turnlog.token_counts;
END
$$;
