-- NULL if there are no words.
CREATE FUNCTION turnlog._gemini_text(words text) RETURNS text
LANGUAGE sql STABLE
RETURN '{"text":' || to_json(words)::text || '}';

CREATE FUNCTION turnlog._gemini_spell_call(id text, name text, arguments text) RETURNS text
LANGUAGE sql STABLE
RETURN concat('{"functionCall":{', '"id":' || to_json(id)::text || ',', '"name":', to_json(name),
              ',"args":', turnlog._arguments_object(arguments), '}}');

-- Gemini 3 wants a signature on a reply's first call, and documents this stand-in for the calls of other models.
CREATE FUNCTION turnlog._gemini_signed(calls text) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN '{"thoughtSignature":"skip_thought_signature_validator",' || substr(calls, 2);

CREATE FUNCTION turnlog._gemini_spell_result(id text, name text, output text, is_error boolean) RETURNS text
LANGUAGE sql STABLE
RETURN concat('{"functionResponse":{', '"id":' || to_json(id)::text || ',', '"name":', to_json(name),
              ',"response":{"', CASE WHEN is_error THEN 'error' ELSE 'output' END, '":', output, '}}}');

-- NULL if it has no parts.
CREATE FUNCTION turnlog._gemini_spell_message(role text, parts text) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN '{"role":"' || CASE role WHEN 'assistant' THEN 'model' WHEN 'tool' THEN 'user' ELSE role END
    || '","parts":[' || parts || ']}';

CREATE FUNCTION turnlog._gemini_spell_step(role text, words text, calls text, results text) RETURNS text
LANGUAGE sql STABLE
RETURN concat_ws(',',
    turnlog._gemini_spell_message(role, concat_ws(',', turnlog._gemini_text(words), turnlog._gemini_signed(calls))),
    turnlog._gemini_spell_message('tool', results));
