-- A response does not name its model, and has no id. boto3 adds that of its request, which append does not keep.
CREATE FUNCTION turnlog._bedrock_report(payload json) RETURNS turnlog.usage_report
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN ROW(payload #>> '{ResponseMetadata,RequestId}', NULL, payload -> 'usage')::turnlog.usage_report;
END
$$;

-- inputTokens leaves the cache out.
CREATE FUNCTION turnlog._bedrock_tokens(usage json) RETURNS turnlog.token_counts
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN ROW(
        turnlog._token_sum(usage ->> 'inputTokens', usage ->> 'cacheReadInputTokens',
            usage ->> 'cacheWriteInputTokens'),
        turnlog._token_count(usage ->> 'outputTokens'),
        turnlog._token_count(usage ->> 'cacheReadInputTokens'),
        turnlog._token_count(usage ->> 'cacheWriteInputTokens'),
        NULL
    )::turnlog.token_counts;
END
$$;
