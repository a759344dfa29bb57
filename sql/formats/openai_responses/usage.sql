CREATE FUNCTION turnlog.openai_responses_report(payload json) RETURNS turnlog.usage_report
LANGUAGE sql IMMUTABLE
RETURN turnlog.usual_report(payload);

CREATE FUNCTION turnlog.openai_responses_tokens(usage json) RETURNS turnlog.token_counts
LANGUAGE sql IMMUTABLE
RETURN ROW(
    turnlog.token_count(usage ->> 'input_tokens'),
    turnlog.token_count(usage ->> 'output_tokens'),
    turnlog.token_count(usage #>> '{input_tokens_details,cached_tokens}'),
    turnlog.token_count(usage #>> '{input_tokens_details,cache_write_tokens}'),
    turnlog.token_count(usage #>> '{output_tokens_details,reasoning_tokens}')
)::turnlog.token_counts;
