CREATE FUNCTION turnlog._openai_chat_spell_call(id text, name text, arguments text) RETURNS text
LANGUAGE sql STABLE
RETURN concat('{"id":', to_json(id), ',"type":"function","function":{"name":', to_json(name),
              ',"arguments":', to_json(arguments), '}}');

CREATE FUNCTION turnlog._openai_chat_spell_result(id text, name text, output text, is_error boolean) RETURNS text
LANGUAGE sql STABLE
RETURN concat('{"role":"tool","tool_call_id":', to_json(id), ',"content":', output, '}');

CREATE FUNCTION turnlog._openai_chat_spell_message(role text, content text, calls text) RETURNS text
LANGUAGE sql STABLE
RETURN concat('{"role":"', role, '","content":', coalesce(content, 'null'), ',"tool_calls":[' || calls || ']', '}');

CREATE FUNCTION turnlog._openai_chat_spell_step(role text, words text, calls text, results text) RETURNS text
LANGUAGE sql STABLE
RETURN concat_ws(',', turnlog._openai_chat_spell_message(role, to_json(words)::text, calls), results);
