-- A step also holds its request, the HTTP exchange and the earlier steps, which no redaction would reach. What is
-- stored is its reply with how it finished and what it cost, and then the results of any tools that the SDK ran.
CREATE FUNCTION turnlog._ai_sdk_step_events(step json) RETURNS text[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    messages text[] := turnlog._ai_sdk_step_messages(step);
BEGIN
    RETURN turnlog._with_keys(step, '{"response":' || turnlog._with_keys(
        step -> 'response', '{"messages":' || turnlog._as_list(messages[:1]) || '}', '{headers, body}') || '}',
        '{request, content, experimental_context, runtimeContext, toolsContext}') || messages[2:];
END
$$;

CREATE FUNCTION turnlog._ai_sdk_receive(payload json) RETURNS json
LANGUAGE plpgsql STABLE AS $$
DECLARE
    is_list boolean := json_typeof(payload) = 'array';
    events text[];
BEGIN
    IF NOT turnlog._mentions(payload, ARRAY['%"messages"%']) THEN
        RETURN payload;
    END IF;
    events := ARRAY(
        SELECT unnest(CASE WHEN turnlog._ai_sdk_is_response(given) THEN turnlog._ai_sdk_step_events(given)
                           ELSE ARRAY[given::text] END)
        FROM json_array_elements(turnlog._shielded(
            CASE WHEN is_list THEN payload::text ELSE '[' || payload::text || ']' END)::json) AS given);
    RETURN turnlog._unshielded(
        CASE WHEN is_list OR cardinality(events) > 1 THEN turnlog._as_list(events) ELSE events[1] END);
END
$$;
