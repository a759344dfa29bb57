-- What the SDK tells a model of a call that was denied for no stated reason.
CREATE FUNCTION turnlog._ai_sdk_denied() RETURNS text
LANGUAGE sql IMMUTABLE
RETURN 'Tool call execution denied.';

-- NULL if there are no words.
CREATE FUNCTION turnlog._ai_sdk_text(words text) RETURNS text
LANGUAGE sql STABLE
RETURN '{"type":"text","text":' || to_json(words)::text || '}';

CREATE FUNCTION turnlog._ai_sdk_spell_call(id text, name text, arguments text) RETURNS text
LANGUAGE sql STABLE
RETURN concat('{"type":"tool-call","toolCallId":', to_json(id), ',"toolName":', to_json(name),
              ',"input":', turnlog._arguments_object(arguments), '}');

CREATE FUNCTION turnlog._ai_sdk_result(id text, name text, type text, value text) RETURNS text
LANGUAGE sql STABLE
RETURN concat('{"type":"tool-result","toolCallId":', to_json(id), ',"toolName":', to_json(name),
              ',"output":{"type":"', type, '","value":', value, '}}');

CREATE FUNCTION turnlog._ai_sdk_spell_result(id text, name text, output text, is_error boolean) RETURNS text
LANGUAGE sql STABLE
RETURN turnlog._ai_sdk_result(id, name, CASE WHEN is_error THEN 'error-text' ELSE 'text' END, output);

-- A message of only words. NULL if there are none.
CREATE FUNCTION turnlog._ai_sdk_saying(role text, words text) RETURNS text
LANGUAGE sql STABLE
RETURN '{"role":"' || role || '","content":' || to_json(words)::text || '}';

-- A message of these parts. NULL if they are.
CREATE FUNCTION turnlog._ai_sdk_listing(role text, parts text) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN '{"role":"' || role || '","content":[' || parts || ']}';

CREATE FUNCTION turnlog._ai_sdk_spell_step(role text, words text, calls text, results text) RETURNS text
LANGUAGE sql STABLE
RETURN CASE WHEN calls IS NULL THEN turnlog._ai_sdk_saying(role, words)
    ELSE concat_ws(',', turnlog._ai_sdk_listing(role, concat_ws(',', turnlog._ai_sdk_text(words), calls)),
                   turnlog._ai_sdk_listing('tool', results)) END;
