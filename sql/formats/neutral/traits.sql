-- A result in no provider's format: {"call": handle, "output": any JSON, "is_error": boolean}. It is only read.
CREATE FUNCTION turnlog._neutral_traits() RETURNS turnlog.format_traits
LANGUAGE sql IMMUTABLE
RETURN turnlog._define_format();
