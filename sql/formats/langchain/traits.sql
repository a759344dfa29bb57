-- LangChain's messages: as model_dump, message_to_dict or dumpd gives them. The format is only read.
CREATE FUNCTION turnlog._langchain_traits() RETURNS turnlog.format_traits
LANGUAGE sql IMMUTABLE
RETURN turnlog._define_format();

CREATE FUNCTION turnlog._langchain_recognises(source json) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN source ->> 'type' IN ('human', 'ai', 'system', 'tool', 'AIMessageChunk', 'constructor')
   AND source -> 'role' IS NULL AND coalesce(source -> 'content', source -> 'data', source -> 'kwargs') IS NOT NULL;

-- message_to_dict has a message's fields under "data", and dumpd under "kwargs". NULL if they are at its top.
CREATE FUNCTION turnlog._langchain_fields_key(message json) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN CASE WHEN message -> 'content' IS NOT NULL THEN NULL
            WHEN json_typeof(message -> 'data') = 'object' THEN 'data'
            WHEN json_typeof(message -> 'kwargs') = 'object' THEN 'kwargs' END;

CREATE FUNCTION turnlog._langchain_fields_of(message json) RETURNS json
LANGUAGE sql IMMUTABLE
RETURN coalesce(message -> turnlog._langchain_fields_key(message), message);
