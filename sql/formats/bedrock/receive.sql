-- The block that one start and its deltas add up to. A call's input that was cut short stays a string.
CREATE FUNCTION turnlog._bedrock_streamed_block(start json, deltas json[]) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    d record;
BEGIN
    SELECT string_agg(delta ->> 'text', '') AS words, string_agg(delta #>> '{toolUse,input}', '') AS input,
           string_agg(delta #>> '{reasoningContent,text}', '') AS thought,
           string_agg(delta #>> '{reasoningContent,signature}', '') AS signature,
           string_agg(decode(delta #>> '{reasoningContent,redactedContent}', 'base64'), '') AS redacted,
           string_agg(decode(delta #>> '{image,source,bytes}', 'base64'), '') AS image,
           string_agg(delta ->> 'citation', ',') AS citations,
           string_agg(nullif(array_to_string(turnlog._elements(delta -> 'toolResult'), ','), ''), ',') AS output
    INTO d FROM unnest(deltas) AS delta;
    RETURN CASE
        WHEN start -> 'toolUse' IS NOT NULL THEN format('{"toolUse":%s}',
            turnlog._with_keys(start -> 'toolUse', '{"input":' || turnlog._arguments_object(d.input) || '}'))
        WHEN start -> 'toolResult' IS NOT NULL
            THEN format('{"toolResult":%s}',
                turnlog._with_keys(start -> 'toolResult', format('{"content":[%s]}', d.output)))
        WHEN d.image IS NOT NULL THEN format('{"image":%s}',
            turnlog._with_keys(start -> 'image', format('{"source":{"bytes":"%s"}}', turnlog._as_base64(d.image))))
        WHEN d.redacted IS NOT NULL
            THEN format('{"reasoningContent":{"redactedContent":"%s"}}', turnlog._as_base64(d.redacted))
        WHEN coalesce(d.thought, d.signature) IS NOT NULL
            THEN format('{"reasoningContent":{"reasoningText":{"text":%s%s}}}',
                to_json(coalesce(d.thought, '')), ',"signature":' || to_json(d.signature)::text)
        WHEN d.citations IS NOT NULL THEN format('{"citationsContent":{"content":[{"text":%s}],"citations":[%s]}}',
            to_json(coalesce(d.words, '')), d.citations)
        WHEN d.words <> '' THEN format('{"text":%s}', to_json(d.words))
    END;
END
$$;

-- The response that the events of a ConverseStream add up to.
CREATE FUNCTION turnlog._bedrock_assembled(events json[]) RETURNS json
LANGUAGE plpgsql STABLE AS $$
DECLARE
    unstopped text := (SELECT '"stopReason":null,' FROM unnest(events) AS e
                       HAVING count(e #>> '{messageStop,stopReason}') = 0);
BEGIN
    IF (SELECT count(e -> 'messageStart') > 1
               OR bool_or(turnlog._bedrock_key(e::text) !~ '^(message|contentBlock|metadata)')
        FROM unnest(events) AS e) THEN
        PERFORM turnlog._refuse('invalid_input', 'a list of stream events must hold only those of one reply');
    END IF;
    RETURN turnlog._with_keys(
        turnlog._last_values(ARRAY(SELECT coalesce(e -> 'messageStop', e -> 'metadata') FROM unnest(events) AS e)),
        format('{%s"output":{"message":{"role":"assistant","content":%s}}}', unstopped, turnlog._as_list(ARRAY(
            SELECT turnlog._bedrock_streamed_block(min(body ->> 'start')::json, array_agg(body -> 'delta' ORDER BY n))
            FROM unnest(events) WITH ORDINALITY AS event (e, n),
                 coalesce(e -> 'contentBlockStart', e -> 'contentBlockDelta') AS body
            WHERE body IS NOT NULL GROUP BY body ->> 'contentBlockIndex' ORDER BY min(n)))));
END
$$;

-- boto3 adds ResponseMetadata, whose HTTP headers may hold secrets.
CREATE FUNCTION turnlog._bedrock_receive(payload json) RETURNS json
LANGUAGE plpgsql STABLE AS $$
DECLARE
    events json;
BEGIN
    IF NOT turnlog._mentions(payload, ARRAY['%"messageStart"%', '%"ResponseMetadata"%']) THEN
        RETURN payload;
    END IF;
    events := coalesce(turnlog._readable(payload) -> 'stream', turnlog._readable(payload));
    IF events #> '{0,messageStart}' IS NOT NULL THEN
        RETURN turnlog._bedrock_assembled(ARRAY(SELECT json_array_elements(events)));
    ELSIF json_typeof(payload) = 'array' THEN
        RETURN turnlog._as_list(ARRAY(
            SELECT turnlog._without_keys(m, '{ResponseMetadata}')::text FROM json_array_elements(payload) AS m));
    END IF;
    RETURN turnlog._without_keys(payload, '{ResponseMetadata}');
END
$$;
