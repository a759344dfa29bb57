-- What becomes of a message, or of its media, on the way into a format.

-- A message that is sent as stored, given as its text. Only another format's plain reply may need a touch.
CREATE FUNCTION turnlog._as_sent(message text, plain boolean, role text, stored_format text, format text) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN CASE WHEN plain AND role = 'assistant' AND stored_format <> format
            THEN turnlog._spell_plain_reply(format, message) ELSE message END;

-- What that adds to its length.
CREATE FUNCTION turnlog._bytes_added(plain boolean, role text, stored_format text, format text) RETURNS int
LANGUAGE sql IMMUTABLE
RETURN octet_length(turnlog._as_sent('{}', plain, role, stored_format, format)) - 2;

-- Whether a format writes more of a user's image or file than of one that has no source.
CREATE FUNCTION turnlog._carries(format text, media turnlog.media) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN turnlog._write(format, ARRAY[turnlog._new_part('user', 'media', media => ARRAY[media])], NULL)
        IS DISTINCT FROM turnlog._write(format, ARRAY[turnlog._new_part('user', 'media')], NULL);
END
$$;

CREATE FUNCTION turnlog._not_carried(m turnlog.media) RETURNS text
LANGUAGE sql STABLE
RETURN turnlog._sanitised(concat(
    '[', CASE (m).type WHEN 'image' THEN 'An image' WHEN 'audio' THEN 'A recording' WHEN 'video' THEN 'A video'
                       ELSE 'A file' END, ' was left out, because it cannot be sent to this model',
    ': ' || nullif(concat_ws(', ', left((m).name, 200), substring(left((m).url, 2000) FROM '^https?:.*')), ''), ']'));

-- A user's attachment or a tool's result, with a line in place of each piece of media that the format cannot carry.
CREATE FUNCTION turnlog._as_carried(part turnlog.part, format text) RETURNS turnlog.part
LANGUAGE plpgsql STABLE AS $$
DECLARE
    media turnlog.media;
    kept turnlog.media[];
    lines text;
BEGIN
    IF part.raw IS NOT NULL OR part.role NOT IN ('user', 'tool') OR part.kind NOT IN ('media', 'result') THEN
        RETURN part;
    END IF;
    FOREACH media IN ARRAY part.media LOOP
        IF turnlog._carries(format, media) THEN
            kept := kept || media;
        ELSE
            lines := concat_ws(E'\n', lines, turnlog._not_carried(media));
        END IF;
    END LOOP;
    IF lines IS NULL THEN
        RETURN part;
    ELSIF part.kind = 'result' THEN
        part.output := to_json(concat_ws(E'\n', nullif(part.output #>> '{}', ''), lines));
    ELSE
        part.kind := 'text';
        part.text := lines;
    END IF;
    part.media := kept;
    part.changed := true;
    RETURN part;
END
$$;
