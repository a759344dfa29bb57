-- Of a compaction item, or of a CompactedResponse with the messages that it repeats, a response with no output is left.
CREATE FUNCTION turnlog._openai_responses_without_digests(payload json) RETURNS json
LANGUAGE sql STABLE
RETURN CASE
    WHEN NOT turnlog._mentions(payload, ARRAY['%"compaction"%']) THEN NULL
    WHEN turnlog._readable(payload) ->> 'type' = 'compaction' THEN '{"object":"response","output":[]}'
    WHEN turnlog._readable(payload) ->> 'object' = 'response.compaction'
        THEN turnlog._with_keys(turnlog._readable(payload), '{"output":[]}')::json
    WHEN turnlog._readable(payload) ->> 'object' = 'response'
        THEN turnlog._without_blocks(payload, '{output}', '{type}', 'compaction') END;
