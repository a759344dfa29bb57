-- reason is that of incomplete_details, or else the status. A steered response is followed by another.
CREATE FUNCTION turnlog._openai_responses_finish_kind(status text, reason text) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN CASE
    WHEN status IN ('failed', 'cancelled', 'in_progress', 'queued') THEN 'error'
    WHEN status = 'incomplete'
        THEN CASE reason WHEN 'content_filter' THEN 'refusal' WHEN 'steered' THEN 'paused' ELSE 'length' END END;

-- What output items say by themselves. A hosted tool's status is that of its own work, and not of the reply.
CREATE FUNCTION turnlog._openai_responses_items_finish(items json[]) RETURNS turnlog.finish
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF EXISTS (SELECT FROM unnest(items) AS item, unnest(turnlog._elements(item -> 'content')) AS block
               WHERE block ->> 'type' = 'refusal') THEN
        RETURN ROW('refusal'::text, NULL::text);
    ELSIF EXISTS (SELECT FROM unnest(items) AS item
                  WHERE item ->> 'status' = 'incomplete'
                    AND (item ->> 'type' = 'message' OR item ->> 'call_id' IS NOT NULL AND item ->> 'type' ~ '_call$'))
    THEN
        RETURN ROW('length'::text, 'incomplete'::text);
    END IF;
    RETURN NULL;
END
$$;

CREATE FUNCTION turnlog._openai_responses_is_response(payload json) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN payload ->> 'object' = 'response';

-- llama.cpp calls a response completed though its limit came within a call, and then refuses to be sent that call.
CREATE FUNCTION turnlog._openai_responses_breaks_off(last_item json) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN last_item ->> 'type' = 'function_call' AND starts_with(last_item ->> 'arguments', '{')
       AND NOT turnlog._nests_too_deep(last_item ->> 'arguments')
       AND NOT turnlog._is_json_object(last_item ->> 'arguments');
END
$$;

CREATE FUNCTION turnlog._openai_responses_finish(payload json) RETURNS turnlog.finish
LANGUAGE plpgsql STABLE AS $$
DECLARE
    status text := payload ->> 'status';
    reason text;
BEGIN
    IF status = 'completed' AND turnlog._openai_responses_breaks_off(payload #> '{output,-1}') THEN
        RETURN ROW('malformed'::text, NULL::text);
    ELSIF status = 'in_progress' AND payload ->> 'type' IN ('function_call', 'custom_tool_call') THEN
        RETURN ROW('error'::text, status);
    ELSIF coalesce(status, payload ->> 'error', 'completed') = 'completed'
       AND NOT turnlog._mentions(payload, ARRAY['%"incomplete"%', '%"refusal"%']) THEN
        RETURN NULL;
    ELSIF turnlog._openai_responses_is_response(payload) IS NOT TRUE THEN
        RETURN turnlog._openai_responses_items_finish(ARRAY[payload]);
    ELSIF payload ->> 'error' IS NOT NULL THEN
        RETURN ROW('error'::text, payload #>> '{error,code}');
    ELSIF status <> 'completed' THEN
        reason := coalesce(payload #>> '{incomplete_details,reason}', status);
        RETURN ROW(turnlog._openai_responses_finish_kind(status, reason), reason);
    END IF;
    RETURN turnlog._openai_responses_items_finish(turnlog._elements(payload -> 'output'));
END
$$;
