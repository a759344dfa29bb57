-- NULL if there are no words.
CREATE FUNCTION turnlog._anthropic_text(words text) RETURNS text
LANGUAGE sql STABLE
RETURN '{"type":"text","text":' || to_json(words)::text || '}';

CREATE FUNCTION turnlog._anthropic_spell_call(id text, name text, arguments text) RETURNS text
LANGUAGE sql STABLE
RETURN concat('{"type":"tool_use","id":', to_json(id), ',"name":', to_json(name),
              ',"input":', turnlog._arguments_object(arguments), '}');

-- An error may not be empty.
CREATE FUNCTION turnlog._anthropic_spell_result(id text, name text, output text, is_error boolean) RETURNS text
LANGUAGE sql STABLE
RETURN concat('{"type":"tool_result","tool_use_id":', to_json(id), ',"content":',
    CASE WHEN is_error AND output = '""' THEN to_json(turnlog._no_text())::text ELSE output END,
    CASE WHEN is_error THEN ',"is_error":true' END, '}');

-- NULL if it has no content.
CREATE FUNCTION turnlog._anthropic_spell_message(role text, content text) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN '{"role":"' || role || '","content":' || content || '}';

CREATE FUNCTION turnlog._anthropic_spell_step(role text, words text, calls text, results text) RETURNS text
LANGUAGE sql STABLE
RETURN CASE WHEN calls IS NULL THEN turnlog._anthropic_spell_message(role, to_json(words)::text)
    ELSE concat_ws(',',
        turnlog._anthropic_spell_message(role, concat('[', turnlog._anthropic_text(words) || ',', calls, ']')),
        turnlog._anthropic_spell_message('user', concat('[', results, ']'))) END;
