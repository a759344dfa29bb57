CREATE FUNCTION turnlog._openai_responses_spell_call(id text, name text, arguments text) RETURNS text
LANGUAGE sql STABLE
RETURN concat('{"type":"function_call","call_id":', to_json(id), ',"name":', to_json(name),
              ',"arguments":', to_json(arguments), '}');

CREATE FUNCTION turnlog._openai_responses_spell_result(id text, name text, output text, is_error boolean) RETURNS text
LANGUAGE sql STABLE
RETURN concat('{"type":"function_call_output","call_id":', to_json(id), ',"output":', output, '}');

-- NULL if it has no content. OpenAI does without the type, but not every host of this API.
CREATE FUNCTION turnlog._openai_responses_spell_message(role text, content text) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN '{"type":"message","role":"' || role || '","content":' || content || '}';

CREATE FUNCTION turnlog._openai_responses_spell_step(role text, words text, calls text, results text) RETURNS text
LANGUAGE sql STABLE
RETURN concat_ws(',', turnlog._openai_responses_spell_message(role, to_json(words)::text), calls, results);

CREATE FUNCTION turnlog._openai_responses_spell_plain_reply(message text) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN '{"type":"message",' || substr(message, strpos(message, '{') + 1);
