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

-- Responses in a row are one stream if they share an id, or at most one of them is finished. One finished response
-- needs no joining, and nor does any one response that stands among other messages.
CREATE FUNCTION turnlog._gemini_is_stream(chunks json[], is_alone boolean) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        SELECT (count(*) > 1 OR is_alone AND count(reason) = 0) AND bool_and(turnlog._gemini_is_response(c))
               AND CASE count(DISTINCT turnlog._gemini_field(c, 'responseId', 'response_id')::text)
                   WHEN 0 THEN count(reason) <= 1
                   WHEN 1 THEN true END
        FROM unnest(chunks) AS c,
             turnlog._gemini_field(c #> '{candidates,0}', 'finishReason', 'finish_reason') AS reason);
END
$$;

-- A list has several streams, with results between them, if the SDK has run the functions that were called.
CREATE FUNCTION turnlog._gemini_receive(payload json) RETURNS json
LANGUAGE plpgsql STABLE AS $$
DECLARE
    messages text[];
    is_one_stream boolean;
BEGIN
    IF NOT turnlog._mentions(payload, ARRAY['%"candidates"%', '%"sdk%']) THEN
        RETURN payload;
    ELSIF json_typeof(payload) <> 'array' THEN
        RETURN turnlog._gemini_without_extras(payload);
    END IF;
    WITH given AS (
        SELECT m, n, readable, turnlog._gemini_is_response(readable) AS is_response
        FROM json_array_elements(payload) WITH ORDINALITY AS listed (m, n), turnlog._readable(m) AS readable
    ), runs AS (
        SELECT min(n) AS first, array_agg(m ORDER BY n) AS members, array_agg(readable ORDER BY n) AS chunks,
               count(*) OVER () = 1 AS is_alone
        FROM (SELECT *, count(*) FILTER (WHERE NOT is_response) OVER (ORDER BY n) AS run FROM given) AS numbered
        GROUP BY run, is_response
    )
    SELECT array_agg(turnlog._gemini_without_extras(message)::text ORDER BY first, nth),
        bool_and(is_alone AND is_stream)
    INTO messages, is_one_stream
    FROM runs, turnlog._gemini_is_stream(chunks, is_alone) AS is_stream,
         unnest(CASE WHEN is_stream THEN ARRAY[turnlog._gemini_assembled(chunks)] ELSE members END)
             WITH ORDINALITY AS received (message, nth);
    RETURN CASE WHEN is_one_stream THEN messages[1] ELSE turnlog._as_list(messages) END;
END
$$;
