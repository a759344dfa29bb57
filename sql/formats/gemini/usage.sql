-- The API spells keys in camelCase, and the SDK's dump in snake_case.
CREATE FUNCTION turnlog.gemini_report(payload json) RETURNS turnlog.usage_report
LANGUAGE sql IMMUTABLE
RETURN ROW(
    coalesce(payload ->> 'responseId', payload ->> 'response_id'),
    coalesce(payload ->> 'modelVersion', payload ->> 'model_version'),
    coalesce(payload -> 'usageMetadata', payload -> 'usage_metadata')
)::turnlog.usage_report;

-- The prompt includes the cache, but not what the provider's own tools added. The candidates leave thoughts out.
CREATE FUNCTION turnlog.gemini_tokens(usage json) RETURNS turnlog.token_counts
LANGUAGE sql IMMUTABLE
RETURN ROW(
    turnlog.token_sum(ARRAY[usage],
        'promptTokenCount', 'prompt_token_count', 'toolUsePromptTokenCount', 'tool_use_prompt_token_count'),
    turnlog.token_sum(ARRAY[usage],
        'candidatesTokenCount', 'candidates_token_count', 'thoughtsTokenCount', 'thoughts_token_count'),
    turnlog.token_sum(ARRAY[usage], 'cachedContentTokenCount', 'cached_content_token_count'),
    NULL,
    turnlog.token_sum(ARRAY[usage], 'thoughtsTokenCount', 'thoughts_token_count')
)::turnlog.token_counts;
