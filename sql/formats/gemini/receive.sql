-- The SDK adds the HTTP headers, which may hold secrets, and a copy of earlier turns, which no redaction would reach.
CREATE FUNCTION turnlog._gemini_without_extras(response json) RETURNS json
LANGUAGE sql STABLE
RETURN turnlog._without_keys(response,
    '{sdkHttpResponse, sdk_http_response, automaticFunctionCallingHistory, automatic_function_calling_history}');

-- The parts of a stream. Pieces of one text are joined, but a part that has anything more, such as a signature, is not.
CREATE FUNCTION turnlog._gemini_streamed_parts(chunks json[]) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        WITH streamed AS (
            SELECT part, row_number() OVER () AS n, CASE
                       WHEN json_typeof(part -> 'text') = 'string' AND turnlog._keys_of(part) <@ '{text,thought}'
                       THEN part ->> 'thought' IS NOT DISTINCT FROM 'true' END AS is_thought
            FROM (SELECT turnlog._gemini_without_nulls(element)::json AS part
                  FROM unnest(chunks) AS chunk,
                       unnest(turnlog._elements(chunk #> '{candidates,0,content,parts}')) AS element
                  WHERE coalesce(chunk #>> '{candidates,0,index}', '0') = '0' OFFSET 0) AS elements
        ), marked AS (
            SELECT *, (is_thought = lag(is_thought) OVER (ORDER BY n)) IS NOT TRUE AS begins FROM streamed
            WHERE is_thought IS NULL OR part ->> 'text' <> ''
        ), joined AS (
            SELECT run, CASE WHEN is_thought IS NULL THEN min(part::text) ELSE concat(
                       '{"text":', to_json(string_agg(part ->> 'text', '' ORDER BY n)),
                       CASE WHEN is_thought THEN ',"thought":true' END, '}') END AS part
            FROM (SELECT *, count(*) FILTER (WHERE begins) OVER (ORDER BY n) AS run FROM marked) AS runs
            GROUP BY run, is_thought
        )
        SELECT concat('[', string_agg(part, ',' ORDER BY run), ']') FROM joined);
END
$$;

-- The response that these chunks add up to. Of any field but the parts, the last value counts: usage is cumulative.
CREATE FUNCTION turnlog._gemini_assembled(chunks json[]) RETURNS json
LANGUAGE plpgsql STABLE AS $$
DECLARE
    candidate json := turnlog._last_values(ARRAY(
        SELECT chunk #> '{candidates,0}' FROM unnest(chunks) AS chunk
        WHERE coalesce(chunk #>> '{candidates,0,index}', '0') = '0'));
BEGIN
    IF turnlog._gemini_field(candidate, 'finishReason', 'finish_reason') IS NULL THEN -- the stream broke off
        candidate := turnlog._with_keys(coalesce(candidate, '{}'), '{"finishReason":"FINISH_REASON_UNSPECIFIED"}');
    END IF;
    RETURN turnlog._with_keys(turnlog._last_values(chunks), format('{"candidates":[%s]}', turnlog._with_keys(
        candidate, format('{"content":{"role":"model","parts":%s}}', turnlog._gemini_streamed_parts(chunks)))));
END
$$;

-- A list is one stream if it has only responses, and they share an id or at most one of them is finished.
-- One finished response needs no joining.
CREATE FUNCTION turnlog._gemini_receive(payload json) RETURNS json
LANGUAGE plpgsql STABLE AS $$
DECLARE
    chunks json[];
BEGIN
    IF NOT turnlog._mentions(payload, ARRAY['%"candidates"%', '%"sdk%']) THEN
        RETURN payload;
    ELSIF json_typeof(payload) <> 'array' THEN
        RETURN turnlog._gemini_without_extras(payload);
    END IF;
    chunks := ARRAY(SELECT json_array_elements(turnlog._readable(payload)));
    IF (SELECT (count(*) > 1 OR count(reason) = 0) AND bool_and(turnlog._gemini_is_response(c)) AND CASE
                   count(DISTINCT turnlog._gemini_field(c, 'responseId', 'response_id')::text)
               WHEN 0 THEN count(reason) <= 1
               WHEN 1 THEN true END
        FROM unnest(chunks) AS c,
             turnlog._gemini_field(c #> '{candidates,0}', 'finishReason', 'finish_reason') AS reason) THEN
        RETURN turnlog._gemini_without_extras(turnlog._gemini_assembled(chunks));
    END IF;
    RETURN turnlog._as_list(ARRAY(SELECT turnlog._gemini_without_extras(m)::text FROM json_array_elements(payload) AS m));
END
$$;
