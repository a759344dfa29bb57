-- LangChain's messages: as model_dump, message_to_dict or dumpd gives them. The format is only read.
CREATE FUNCTION turnlog.langchain_traits() RETURNS turnlog.format_traits
LANGUAGE sql IMMUTABLE
RETURN turnlog.define_format();

-- message_to_dict has a message's fields under "data", and dumpd under "kwargs".
CREATE FUNCTION turnlog.langchain_fields_of(message json) RETURNS json
LANGUAGE sql IMMUTABLE
RETURN CASE WHEN message -> 'content' IS NOT NULL THEN message
            WHEN json_typeof(message -> 'data') = 'object' THEN message -> 'data'
            WHEN json_typeof(message -> 'kwargs') = 'object' THEN message -> 'kwargs' ELSE message END;
