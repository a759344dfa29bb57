-- response_metadata has the provider's own key and word. A word that no provider's list has counts as an ordinary end.
CREATE FUNCTION turnlog._langchain_finish(payload json) RETURNS turnlog.finish
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    stated json := turnlog._langchain_fields_of(payload) -> 'response_metadata';
    reason text := coalesce(stated ->> 'finish_reason', stated ->> 'stop_reason', stated ->> 'stopReason',
                            stated #>> '{incomplete_details,reason}');
BEGIN
    IF reason IS NULL OR reason IN ('stop', 'tool_calls', 'end_turn', 'tool_use', 'STOP') THEN
        RETURN NULL;
    END IF;
    RETURN ROW(coalesce(
        turnlog._openai_chat_finish_kind(reason), turnlog._anthropic_finish_kind(reason),
        turnlog._bedrock_finish_kind(reason), turnlog._openai_responses_finish_kind(stated ->> 'status', reason),
        nullif(turnlog._gemini_finish_kind(reason), 'error')), reason);
END
$$;
