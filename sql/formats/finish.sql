-- How a reply finished. reason is the provider's own word, and kind is what turnlog makes of it:
--
--   NULL       in the ordinary way, with an answer or with calls; or the message does not say
--   paused     the provider goes on when it is sent the reply back
--   length     a limit cut it off
--   refusal    the model or a filter refused
--   malformed  the provider could not make a call, or the output that was asked for, of what the model wrote
--   error      it broke off in any other way, as when a stream ends with no stop reason
--
-- The last four cut a reply short. It may hold less than the model meant, so its calls are void.
CREATE TYPE turnlog.finish AS (kind text, reason text);

-- For a library or a host that passes any provider's word on. One that no list has counts as an ordinary end.
CREATE FUNCTION turnlog._any_finish_kind(reason text) RETURNS text
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN coalesce(turnlog._openai_chat_finish_kind(lower(reason COLLATE "C")), turnlog._anthropic_finish_kind(reason),
                    turnlog._bedrock_finish_kind(reason), nullif(turnlog._gemini_finish_kind(reason), 'error'));
END
$$;

-- What messages.finish says of a reply's text.
CREATE FUNCTION turnlog._shown_finish(finish text) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN CASE WHEN finish = 'refusal' THEN finish WHEN finish <> 'paused' THEN 'length' END;

-- What the model is told in place of a void call's result.
CREATE FUNCTION turnlog._why_not_run(finish text) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN 'This tool call has not run, because the reply that made it ' || CASE finish
    WHEN 'length' THEN 'was cut off at a limit on its length.'
    WHEN 'refusal' THEN 'was refused or filtered.'
    WHEN 'malformed' THEN 'was malformed.'
    ELSE 'broke off before its end.' END;
