-- The API spells keys in camelCase, and the SDK's dump in snake_case.
CREATE FUNCTION turnlog._gemini_report(payload json) RETURNS turnlog.usage_report
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN ROW(
        coalesce(payload ->> 'responseId', payload ->> 'response_id'),
        coalesce(payload ->> 'modelVersion', payload ->> 'model_version'),
        coalesce(payload -> 'usageMetadata', payload -> 'usage_metadata')
    )::turnlog.usage_report;
END
$$;

-- The prompt includes the cache, but not what the provider's own tools added. The candidates leave thoughts out.
CREATE FUNCTION turnlog._gemini_tokens(usage json) RETURNS turnlog.token_counts
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    thoughts text := coalesce(usage ->> 'thoughtsTokenCount', usage ->> 'thoughts_token_count');
BEGIN
    RETURN ROW(
        turnlog._token_sum(usage ->> 'promptTokenCount', usage ->> 'prompt_token_count',
                           usage ->> 'toolUsePromptTokenCount', usage ->> 'tool_use_prompt_token_count'),
        turnlog._token_sum(usage ->> 'candidatesTokenCount', usage ->> 'candidates_token_count', thoughts),
        turnlog._token_count(coalesce(usage ->> 'cachedContentTokenCount', usage ->> 'cached_content_token_count')),
        NULL,
        turnlog._token_count(thoughts)
    )::turnlog.token_counts;
END
$$;
