-- A reader also reads what an earlier revision admitted, and must not fail on that. So it gives a part a problem, which
-- says what field is wrong and what to do. Admission refuses a message that has one; a replay pays it no heed.

CREATE FUNCTION turnlog._refuse_format(format text, to_write boolean) RETURNS void
LANGUAGE plpgsql STABLE AS $$
BEGIN
    PERFORM turnlog._refuse('invalid_input', format('unknown format "%s": use %s', left(format, 60), (
        SELECT string_agg(name, ', ') FROM unnest(turnlog._formats()) AS name
        WHERE NOT to_write OR (turnlog._traits(name)).list_key IS NOT NULL)));
END
$$;

-- A format that has a part of this message for its own, and would admit all of it. So the advice leads in no circle.
CREATE FUNCTION turnlog._fitting_format(message json) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        SELECT name FROM unnest(turnlog._formats()) AS name
        WHERE CASE WHEN EXISTS (SELECT FROM unnest(message || turnlog._elements(message -> 'content')) AS source
                                WHERE turnlog._recognises(name, source))
                   THEN (turnlog._read_message(name, message, NULL)).problem IS NULL END
        LIMIT 1);
EXCEPTION WHEN SQLSTATE 'TL001' THEN
    RETURN NULL;
END
$$;

-- batch_index counts from 0, and is NULL for a message that came alone.
CREATE FUNCTION turnlog._refuse_problem(format text, message json, problem text, batch_index int) RETURNS void
LANGUAGE plpgsql STABLE AS $$
DECLARE
    fitting text := turnlog._fitting_format(turnlog._readable(message));
BEGIN
    PERFORM turnlog._refuse('invalid_input', concat(
        'the item at index ' || batch_index || ' is ', 'not a message in format ', format, ': ', problem,
        '. It looks like ' || fitting || '; pass format ''' || fitting || ''''));
END
$$;

CREATE FUNCTION turnlog._problem_part(role text, problem text) RETURNS turnlog.part
LANGUAGE sql IMMUTABLE
RETURN turnlog._new_part(role, 'void', changed => true, problem => problem);

-- Whether a message or block is plainly another format's.
CREATE FUNCTION turnlog._is_foreign(format text, source json) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN turnlog._recognises(format, source) IS NOT TRUE
       AND EXISTS (SELECT FROM unnest(turnlog._formats()) AS name WHERE turnlog._recognises(name, source));
END
$$;

-- A type is named only if it looks like one, since an error never quotes a payload.
CREATE FUNCTION turnlog._type_problem(place text, source json) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN place || ' has '
    || coalesce('the "type" ' || substring(source ->> 'type' FROM '^[a-z][a-z_-]{0,40}$'), 'a "type"')
    || ', which this format does not have there: convert it to one that it has';

-- Providers add types all the time, so one that a reader does not know is passed on. But not if it is another
-- format's or a framework's, or has words that no view would show.
CREATE FUNCTION turnlog._unknown_type_problem(format text, place text, source json) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN CASE
        WHEN json_typeof(source -> 'type') IS DISTINCT FROM 'string' OR source ->> 'type' = ''
            THEN place || ' must be an object with a "type"'
        WHEN source ->> 'type' LIKE '%-%' OR json_typeof(source -> 'text') = 'string'
            OR turnlog._is_foreign(format, source)
            THEN turnlog._type_problem(place, source)
    END;
END
$$;

CREATE FUNCTION turnlog._unknown_block(format text, role text, block json) RETURNS turnlog.part
LANGUAGE plpgsql STABLE AS $$
DECLARE
    problem text := turnlog._unknown_type_problem(format, 'a block of "content"', block);
BEGIN
    RETURN turnlog._new_part(role, 'opaque', block, doubtful => problem IS NOT NULL, problem => problem);
END
$$;

CREATE FUNCTION turnlog._lacking(role text, what text) RETURNS turnlog.part
LANGUAGE sql IMMUTABLE
RETURN turnlog._problem_part(role, 'a block of "content" lacks its ' || what || ': add that, or leave the block out');

-- A call that a stream's accumulator began and never named is left out.
CREATE FUNCTION turnlog._nameless_call(name json) RETURNS turnlog.part
LANGUAGE sql IMMUTABLE
RETURN turnlog._problem_part('assistant', CASE WHEN name #>> '{}' <> '' THEN 'a call''s "name" must be a string' END);

-- A message's parts, with a problem if it has something to show in a field that its reader does not read.
CREATE FUNCTION turnlog._minding_strays(parts turnlog.part[], message json) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    first turnlog.part := parts[1];
BEGIN
    SELECT format('"%s" is not read: move what it holds into "content"', key), true INTO first.problem, first.doubtful
    FROM json_each(message)
    WHERE key IN ('text', 'message', 'parts', 'images', 'attachments', 'body', 'value', 'answer', 'response', 'output')
      AND value #>> '{}' NOT IN ('', '[]', '{}', coalesce(message ->> 'content', ''))
    LIMIT 1;
    RETURN CASE WHEN FOUND THEN first || parts[2:] ELSE parts END;
END
$$;

-- For a format of which nothing is stored that it would now refuse, and whose reader may therefore raise.
-- Refuses what plainly belongs to another format, and says which. With a problem, refuses it in any case.
CREATE FUNCTION turnlog._refuse_message(format text, source json, problem text DEFAULT NULL) RETURNS void
LANGUAGE plpgsql STABLE AS $$
DECLARE
    resembles text := (SELECT name FROM unnest(turnlog._formats()) AS name
                       WHERE turnlog._recognises(name, source) LIMIT 1);
BEGIN
    IF resembles <> format THEN
        problem := format('it looks like %1$s; pass format ''%1$s''', resembles);
    END IF;
    IF problem IS NOT NULL THEN
        PERFORM turnlog._refuse('invalid_input', format('not a message in format %s: %s', format, problem));
    END IF;
END
$$;

CREATE FUNCTION turnlog._required_string(format text, source json, key text) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF json_typeof(source -> key) IS DISTINCT FROM 'string' OR (key = 'name' AND source ->> key = '') THEN
        PERFORM turnlog._refuse_message(format, source, format('a block or call lacks its "%s" string', key));
    END IF;
    RETURN source ->> key;
END
$$;
