-- How redact recognises a message's words where something else repeats them.

-- A message's text, its results, the strings in its calls' arguments, and the beginning of each image or file.
CREATE FUNCTION turnlog._words_of(message turnlog.trace_events) RETURNS text[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    said turnlog.reading := turnlog._reading_of(message);
    data json := turnlog._readable(message.data);
    words text[] := ARRAY[said.text, CASE WHEN said.plain THEN data ->> 'content' END, data ->> 'summary',
                          CASE WHEN message.ending = 'failed' THEN data ->> 'reason' END];
    part turnlog.part;
BEGIN
    FOREACH part IN ARRAY coalesce(said.parts, '{}') LOOP
        words := words || ARRAY[part.text, part.output #>> '{}'] || ARRAY(
            SELECT regexp_replace(left(coalesce(m.url, m.text), 1000), '^data:[^,]*,', '') FROM unnest(part.media) m);
        IF part.kind = 'call' THEN
            words := words || turnlog._strings_in(turnlog._arguments_object(part.text));
        END IF;
    END LOOP;
    RETURN ARRAY(SELECT DISTINCT word FROM unnest(words) AS word WHERE word <> '');
END
$$;

-- A title is often a message in other spacing and case, cut short and ended with dots.
CREATE FUNCTION turnlog._loosely(words text) RETURNS text
LANGUAGE sql STABLE
RETURN btrim(regexp_replace(turnlog._folded(turnlog._sanitised(words)), '[' || turnlog._whitespace() || ']+', ' ', 'g'),
             U&' ."\2026');

-- Whether a text holds one of the words or, if it may be an extract, is a piece of one. What is short must be whole.
CREATE FUNCTION turnlog._repeats(texts text[], words text[], may_be_extract boolean) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (
        SELECT FROM (SELECT turnlog._loosely(t) FROM unnest(texts) t OFFSET 0) AS copy (text),
                    (SELECT turnlog._loosely(w) FROM unnest(words) w OFFSET 0) AS word (text)
        WHERE CASE WHEN least(length(copy.text), length(word.text)) < 8 THEN copy.text = nullif(word.text, '')
                   ELSE strpos(copy.text, word.text) > 0 OR may_be_extract AND strpos(word.text, copy.text) > 0 END);
END
$$;

-- The keys of a task's details whose values repeat the words. Its owner is no one's words.
CREATE FUNCTION turnlog._details_repeating(details json, words text[]) RETURNS text[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(SELECT key FROM json_each(turnlog._readable(details))
                 WHERE key <> 'owner' AND turnlog._repeats(turnlog._strings_in(value::text), words, key = 'title'));
END
$$;

-- The records whose data repeats any of these words.
-- Anything short must be a whole string there, or "no" would take every record with a "note".
CREATE FUNCTION turnlog._records_quoting(task text, words text[]) RETURNS int[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    quotes text[] := ARRAY(
        SELECT CASE WHEN length(word) < 8 THEN quoted ELSE substr(quoted, 2, length(quoted) - 2) END
        FROM unnest(words) AS word, CAST(to_json(word) AS text) AS quoted WHERE word <> '');
BEGIN
    RETURN ARRAY(
        SELECT e.seq FROM turnlog.trace_events e
        WHERE e.task_id = task AND e.name IS NOT NULL AND e.event_type = 'record' AND e.scrubbed IS NULL AND EXISTS (
            SELECT FROM unnest(quotes) AS quote WHERE strpos(turnlog._one_spelling(e.data), quote) > 0));
END
$$;
