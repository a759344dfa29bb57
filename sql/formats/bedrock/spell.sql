-- NULL if there are no words.
CREATE FUNCTION turnlog._bedrock_text(words text) RETURNS text
LANGUAGE sql STABLE
RETURN '{"text":' || to_json(words)::text || '}';

CREATE FUNCTION turnlog._bedrock_spell_call(id text, name text, arguments text) RETURNS text
LANGUAGE sql STABLE
RETURN concat('{"toolUse":{"toolUseId":', to_json(id), ',"name":', to_json(name),
              ',"input":', turnlog._arguments_object(arguments), '}}');

-- No text may be blank, and an error may not be empty. An output that plainly has a word is not decoded to tell.
CREATE FUNCTION turnlog._bedrock_result(id text, output text, is_error boolean, media text) RETURNS text
LANGUAGE sql STABLE
RETURN concat('{"toolResult":{"toolUseId":', to_json(id), ',"content":[', concat_ws(',', CASE
        WHEN ascii(substr(output, 2, 1)) BETWEEN ascii('#') AND ascii('~') AND NOT starts_with(output, '"\')
             OR NOT turnlog._is_blank(output::json #>> '{}') THEN concat('{"text":', output, '}')
        WHEN is_error THEN turnlog._bedrock_text(turnlog._no_text()) END, media),
    ']', CASE WHEN is_error THEN ',"status":"error"' END, '}}');

CREATE FUNCTION turnlog._bedrock_spell_result(id text, name text, output text, is_error boolean) RETURNS text
LANGUAGE sql STABLE
RETURN turnlog._bedrock_result(id, output, is_error, NULL);

-- NULL if it has no blocks.
CREATE FUNCTION turnlog._bedrock_spell_message(role text, blocks text) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN '{"role":"' || replace(role, 'tool', 'user') || '","content":[' || blocks || ']}';

CREATE FUNCTION turnlog._bedrock_spell_step(role text, words text, calls text, results text) RETURNS text
LANGUAGE sql STABLE
RETURN concat_ws(',', turnlog._bedrock_spell_message(role, concat_ws(',', turnlog._bedrock_text(words), calls)),
                 turnlog._bedrock_spell_message('tool', results));
