-- All but tab, LF and CR.
CREATE FUNCTION turnlog._control_characters() RETURNS text
LANGUAGE sql IMMUTABLE
RETURN '[\x01-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]';

CREATE FUNCTION turnlog._sanitised(original text) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN regexp_replace(original, turnlog._control_characters(), U&'\FFFD', 'g');

-- Spelled out, because what \s matches depends on the database's locale.
CREATE FUNCTION turnlog._whitespace() RETURNS text
LANGUAGE sql IMMUTABLE
RETURN U&' \0009\000A\000B\000C\000D\001C\001D\001E\001F\0085\00A0\1680\2000\2001\2002\2003\2004\2005\2006\2007'
    || U&'\2008\2009\200A\2028\2029\202F\205F\3000';

-- True of the empty text too.
CREATE FUNCTION turnlog._ends_in_whitespace(words text) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN words COLLATE "C" ~ ('^$|[' || turnlog._whitespace() || ']$');

CREATE FUNCTION turnlog._is_blank(words text) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN words IS NULL
    OR (strpos(turnlog._whitespace(), left(words, 1)) > 0 AND words !~ ('[^' || turnlog._whitespace() || ']'));
