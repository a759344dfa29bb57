-- Of a compaction item, or of a CompactedResponse with the messages that it repeats, a response with no output is left.
CREATE FUNCTION turnlog.openai_responses_without_digests(payload json) RETURNS json
LANGUAGE sql STABLE
RETURN CASE
    WHEN NOT turnlog.mentions(payload, ARRAY['%"compaction"%']) THEN NULL
    WHEN turnlog.readable(payload) ->> 'type' = 'compaction' THEN '{"object":"response","output":[]}'
    WHEN turnlog.readable(payload) ->> 'object' = 'response.compaction'
        THEN turnlog.with_keys(turnlog.readable(payload), '{"output":[]}')::json
    WHEN turnlog.readable(payload) ->> 'object' = 'response'
        THEN turnlog.without_blocks(payload, '{output}', '{type}', 'compaction') END;
