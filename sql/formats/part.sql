-- A reader turns a provider's message into parts, and a writer does the reverse. Parts are never stored.

CREATE TYPE turnlog.media AS (
    type       text, -- image, file or audio
    url        text, -- inline bytes are a data: URL
    file_id    text,
    provider   text, -- whose file_id it is
    name       text,
    text       text  -- a plain-text document
);

CREATE TYPE turnlog.part AS (
    role     text,    -- system, user, assistant or tool
    kind     text,    -- text, media, call, result, reasoning, hosted_call, hosted_result, opaque, or void (never sent)
    mark     text,    -- a letter of the event's shape, below
    raw      json,    -- the block as stored, if it can be sent
    text     text,    -- the words; a call's arguments
    id       text,    -- of the call
    name     text,    -- of the tool
    variant  text,    -- the sort of tool, unless a plain function; "interim" for a result that leaves its call open
    media    turnlog.media[],
    is_error boolean,
    item_id  text,    -- on an item's first part

    -- Set while a turn is rendered.
    seq      int,
    ord      int,     -- place in log order, with a gap wherever something is hidden
    item     int,     -- which stored item it comes from, if that is in the wanted format
    siblings int,     -- how many parts that item has
    message  bigint,  -- parts that make one message share this
    attaches boolean, -- a call stored as an item of its own, which belongs to the message before it
    ref      bigint,  -- a call, and the results that answer it
    renamed  boolean, -- the call needs an alias
    changed  boolean
);

-- An event's shape is the marks of its parts. A turn whose shapes spell a regular exchange is replayed unparsed.
--   U user    S instructions    c call    r result
--   A assistant    a assistant, with no item id    w assistant, ending in whitespace
--   t reasoning    T reasoning that needs the item after it    K reasoning signed over everything before it
--   ? may need repair    ! needs repair
CREATE FUNCTION turnlog.is_regular(shape text) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN shape COLLATE "C" ~ ('^(?:[US]|[tK]*[aw]|[tTK]*(?:A|c' || repeat('(?:c', 7) || repeat('r)?', 7) || 'r))*$');

CREATE FUNCTION turnlog.new_part(
    role text, kind text, mark text, raw json DEFAULT NULL, words text DEFAULT NULL, id text DEFAULT NULL,
    name text DEFAULT NULL, variant text DEFAULT NULL, media turnlog.media[] DEFAULT NULL,
    is_error boolean DEFAULT NULL, item_id text DEFAULT NULL
) RETURNS turnlog.part
LANGUAGE sql IMMUTABLE
RETURN ROW(role, kind, mark, raw, words, id, name, variant, media, is_error, item_id,
           NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL)::turnlog.part;

CREATE FUNCTION turnlog.new_media(
    type text, url text, file_id text, provider text, name text DEFAULT NULL, words text DEFAULT NULL
) RETURNS turnlog.media[]
LANGUAGE sql IMMUTABLE
RETURN ARRAY[ROW(type, url, file_id, provider, name, words)::turnlog.media];

CREATE FUNCTION turnlog.role_mark(role text) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN CASE role WHEN 'assistant' THEN 'A' WHEN 'system' THEN 'S' ELSE 'U' END;

-- A result that is neither a string nor such a list is a return value that nobody serialised. It is sent as JSON text.
CREATE FUNCTION turnlog.is_block_list(content json) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN json_typeof(content) = 'array'
    AND coalesce(json_typeof(content -> 0 -> 'type') = 'string', content -> 0 IS NULL);

CREATE FUNCTION turnlog.media_type(url text) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN substring(left(url, 200) FROM '^data:([^;,]+)');

-- Neighbouring blocks of a reply are one text, split by citations. Any others are separate lines.
CREATE FUNCTION turnlog.joined_text(parts turnlog.part[]) RETURNS text
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    part turnlog.part;
    joined text;
    separator text;
BEGIN
    FOREACH part IN ARRAY parts LOOP
        IF part.kind = 'text' AND part.text <> '' THEN
            joined := concat(joined, CASE WHEN joined IS NOT NULL THEN separator END, part.text);
            separator := CASE WHEN part.role = 'assistant' THEN '' ELSE E'\n' END;
        ELSE
            separator := E'\n';
        END IF;
    END LOOP;
    RETURN joined;
END
$$;

-- Lets a repair that has nothing to do return before it starts a query.
CREATE FUNCTION turnlog.has_any(parts turnlog.part[], kind_or_role text) RETURNS boolean
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    part turnlog.part;
BEGIN
    FOREACH part IN ARRAY parts LOOP
        IF kind_or_role IN (part.kind, part.role) THEN
            RETURN true;
        END IF;
    END LOOP;
    RETURN false;
END
$$;

CREATE FUNCTION turnlog.all_media(parts turnlog.part[]) RETURNS turnlog.media[]
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    IF NOT turnlog.has_any(parts, 'media') THEN
        RETURN NULL;
    END IF;
    RETURN ARRAY(SELECT unnest(p.media) FROM unnest(parts) p WHERE p.kind = 'media');
END
$$;

-- Stands in for a message that has to be there but has nothing that the format can carry.
CREATE FUNCTION turnlog.no_text() RETURNS text
LANGUAGE sql IMMUTABLE
RETURN '(no text)';
