-- A UIMessage has its usage wherever the service put it, which by custom is in its metadata. A user's message comes
-- from a browser, and has cost nothing.
CREATE FUNCTION turnlog._ai_sdk_report(payload json) RETURNS turnlog.usage_report
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    IF turnlog._ai_sdk_is_response(payload) THEN
        RETURN ROW(payload #>> '{response,id}', payload #>> '{response,modelId}', payload -> 'usage');
    ELSIF payload ->> 'role' = 'assistant' THEN
        RETURN ROW(payload ->> 'id', coalesce(payload #>> '{metadata,model}', payload #>> '{metadata,modelId}'),
                   coalesce(payload #> '{metadata,totalUsage}', payload #> '{metadata,usage}'));
    END IF;
    RETURN NULL;
END
$$;

CREATE FUNCTION turnlog._ai_sdk_tokens(usage json) RETURNS turnlog.token_counts
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN ROW(
        turnlog._token_count(usage ->> 'inputTokens'),
        turnlog._token_count(usage ->> 'outputTokens'),
        turnlog._token_count(coalesce(usage #>> '{inputTokenDetails,cacheReadTokens}', usage ->> 'cachedInputTokens')),
        turnlog._token_count(usage #>> '{inputTokenDetails,cacheWriteTokens}'),
        turnlog._token_count(coalesce(usage #>> '{outputTokenDetails,reasoningTokens}', usage ->> 'reasoningTokens'))
    )::turnlog.token_counts;
END
$$;
