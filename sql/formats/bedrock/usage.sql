-- A response does not name its model, and has no id. boto3 adds that of its request, which append does not keep.
CREATE FUNCTION turnlog.bedrock_report(payload json) RETURNS turnlog.usage_report
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN ROW(payload #>> '{ResponseMetadata,RequestId}', NULL, payload -> 'usage')::turnlog.usage_report;
END
$$;

-- inputTokens leaves the cache out.
CREATE FUNCTION turnlog.bedrock_tokens(usage json) RETURNS turnlog.token_counts
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN ROW(
        turnlog.token_sum(usage ->> 'inputTokens', usage ->> 'cacheReadInputTokens', usage ->> 'cacheWriteInputTokens'),
        turnlog.token_count(usage ->> 'outputTokens'),
        turnlog.token_count(usage ->> 'cacheReadInputTokens'),
        turnlog.token_count(usage ->> 'cacheWriteInputTokens'),
        NULL
    )::turnlog.token_counts;
END
$$;
