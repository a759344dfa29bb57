-- Mistral takes only nine letters and digits. The id given is unique in its request, and 53 bits keep it so.
CREATE FUNCTION turnlog._openai_compatible_id(id text) RETURNS text
LANGUAGE sql STABLE
RETURN CASE WHEN octet_length(id) = 9 AND id COLLATE "C" !~ '[^a-zA-Z0-9]' THEN id
            ELSE translate(left(encode(sha256(convert_to(id, 'UTF8')), 'base64'), 9), '+/', 'Aa') END;

CREATE FUNCTION turnlog._openai_compatible_spell_call(id text, name text, arguments text) RETURNS text
LANGUAGE sql STABLE
RETURN turnlog._openai_chat_spell_call(turnlog._openai_compatible_id(id), name, turnlog._arguments_object(arguments));

CREATE FUNCTION turnlog._openai_compatible_spell_result(id text, name text, output text, is_error boolean) RETURNS text
LANGUAGE sql STABLE
RETURN turnlog._openai_chat_spell_result(turnlog._openai_compatible_id(id), name, output, is_error);

CREATE FUNCTION turnlog._openai_compatible_spell_step(role text, words text, calls text, results text) RETURNS text
LANGUAGE sql STABLE
RETURN turnlog._openai_chat_spell_step(role, words, calls, results);
