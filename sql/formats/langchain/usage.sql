CREATE FUNCTION turnlog._langchain_report(payload json) RETURNS turnlog.usage_report
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    fields json := turnlog._langchain_fields_of(payload);
BEGIN
    RETURN ROW(fields ->> 'id',
               coalesce(fields #>> '{response_metadata,model_name}', fields #>> '{response_metadata,model}'),
               fields -> 'usage_metadata')::turnlog.usage_report;
END
$$;

CREATE FUNCTION turnlog._langchain_tokens(usage json) RETURNS turnlog.token_counts
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN ROW(
        turnlog._token_count(usage ->> 'input_tokens'),
        turnlog._token_count(usage ->> 'output_tokens'),
        turnlog._token_count(usage #>> '{input_token_details,cache_read}'),
        turnlog._token_count(usage #>> '{input_token_details,cache_creation}'),
        turnlog._token_count(usage #>> '{output_token_details,reasoning}')
    )::turnlog.token_counts;
END
$$;
