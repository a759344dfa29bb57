-- A ModelRequest or a ModelResponse, as Pydantic AI's ModelMessagesTypeAdapter dumps it. It is only read.
CREATE FUNCTION turnlog._pydantic_ai_traits() RETURNS turnlog.format_traits
LANGUAGE sql IMMUTABLE
RETURN turnlog._define_format();

CREATE FUNCTION turnlog._pydantic_ai_recognises(source json) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN (source ->> 'kind' IN ('request', 'response') AND json_typeof(source -> 'parts') = 'array') IS TRUE;
