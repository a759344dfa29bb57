-- A format's reader turns its messages into parts, and its writer does the reverse. Parts are never stored.

CREATE TYPE turnlog.part AS (
    role     text,    -- system, user, assistant or tool
    kind     text,    -- text, media, call, result, reasoning, hosted_call, hosted_result, opaque, or void (never sent)
    raw      json,    -- the block as stored, if its own format can send that
    text     text,    -- the words; a call's arguments
    output   json,    -- a result's text, as a JSON string, so that translating it need not decode it.
                      -- Of a call: what stands in for its result, if more is known than that it has none
    id       text,    -- of the call. NULL where the format has none, and a result is then paired by name
    name     text,    -- of the tool
    variant  text,    -- the sort of tool, unless a plain function. Of an opaque part, see context/digests.sql
    media    turnlog.media[],
    is_error boolean,
    item_id  text,    -- what a request may hold only once
    caller   text,    -- call: the id of the hosted call that made it
    pending  boolean, -- a call that may stay unanswered, a result that leaves its call open, or an unfinished reply
    signed   boolean, -- reasoning that is signed over everything before it
    doubtful boolean, -- whether it can be sent depends on its neighbours
    changed  boolean, -- it cannot be sent as stored
    problem  text,    -- why admission refuses it; see refuse_message.sql. Such a part is also doubtful or changed

    -- Set while a step is rendered.
    ord      int,     -- its place in the step, in log order
    message  bigint,  -- parts that make one message share this. It is packed like a call_ref, from seq and item
    native   boolean, -- it is stored in the format being written
    turn_no  int,
    ref      bigint,  -- a call_ref: of a call, and of the results that answer it
    original json,    -- on the first part of a native message: that message as stored,
    siblings int,     -- and how many parts it has
    repair   text,    -- why it does not say what was stored; see context/explain_request.sql
    joins    boolean  -- whether it is of one message with the part before it, where arrange has decided that
);

CREATE FUNCTION turnlog._new_part(
    role text, kind text, raw json DEFAULT NULL, words text DEFAULT NULL, output json DEFAULT NULL,
    id text DEFAULT NULL, name text DEFAULT NULL, variant text DEFAULT NULL, media turnlog.media[] DEFAULT NULL,
    is_error boolean DEFAULT NULL, item_id text DEFAULT NULL, caller text DEFAULT NULL, pending boolean DEFAULT NULL,
    signed boolean DEFAULT NULL, doubtful boolean DEFAULT NULL, changed boolean DEFAULT NULL,
    message bigint DEFAULT NULL, problem text DEFAULT NULL
) RETURNS turnlog.part
LANGUAGE sql IMMUTABLE
RETURN ROW(role, kind, raw, words, output, id, name, variant, media, is_error, item_id, caller, pending, signed,
           doubtful, changed, problem, NULL, message, NULL, NULL, NULL, NULL, NULL, NULL, NULL)::turnlog.part;

CREATE FUNCTION turnlog._void_part(role text) RETURNS turnlog.part
LANGUAGE sql IMMUTABLE
RETURN turnlog._new_part(role, 'void', changed => true);

-- Whether another format can use a part. Of a user's message something must be left, if only to say that it was there.
CREATE FUNCTION turnlog._is_portable(part turnlog.part) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN CASE (part).kind
    WHEN 'result' THEN true
    WHEN 'call' THEN coalesce((part).variant, 'custom') = 'custom'
    WHEN 'media' THEN true
    ELSE (part).role = 'user' OR (part).kind = 'text' AND (part).text <> '' END IS TRUE;

-- For a format that takes only an object as a call's arguments. Anything else is wrapped in one.
-- The cheap tests only spare a call: 400 characters are too few to nest too deeply.
CREATE FUNCTION turnlog._arguments_object(arguments text) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF turnlog._is_blank(arguments) THEN
        RETURN '{}';
    ELSIF (length(arguments) < 400 OR NOT turnlog._nests_too_deep(arguments))
        AND turnlog._is_json_object(arguments) THEN
        RETURN CASE WHEN turnlog._has_escapes(arguments) THEN turnlog._readable(arguments::json)::text
            ELSE arguments END;
    END IF;
    RETURN format('{"input":%s}', to_json(arguments));
END
$$;

-- Neighbouring blocks of a reply are one text, split by citations. Any others are separate lines.
CREATE FUNCTION turnlog._joined_text(parts turnlog.part[]) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    part turnlog.part;
    pieces text[];
    separator text;
BEGIN
    FOREACH part IN ARRAY parts LOOP
        IF part.kind = 'text' AND part.text <> '' THEN
            pieces := pieces || concat(separator, part.text);
            separator := CASE WHEN part.role = 'assistant' THEN '' ELSE E'\n' END;
        ELSIF pieces IS NOT NULL THEN
            separator := E'\n';
        END IF;
    END LOOP;
    RETURN array_to_string(pieces, '');
END
$$;

CREATE FUNCTION turnlog._all_media(parts turnlog.part[]) RETURNS turnlog.media[]
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    part turnlog.part;
    found_media turnlog.media[];
BEGIN
    FOREACH part IN ARRAY parts LOOP
        IF part.kind = 'media' THEN
            found_media := found_media || part.media[1];
        END IF;
    END LOOP;
    RETURN found_media;
END
$$;

-- Stands in for a message that has to be there but has nothing that the format can carry.
CREATE FUNCTION turnlog._no_text() RETURNS text
LANGUAGE sql IMMUTABLE
RETURN '(no text)';

-- Reasoning and what a provider's own tool did are nothing without their id. Any other item can be sent without it.
CREATE FUNCTION turnlog._without_item_id(part turnlog.part) RETURNS turnlog.part
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    part.kind := CASE WHEN part.kind IN ('reasoning', 'hosted_call', 'opaque') THEN 'void' ELSE part.kind END;
    part.item_id := NULL;
    part.changed := true;
    RETURN part;
END
$$;

CREATE FUNCTION turnlog._marked_changed(part turnlog.part) RETURNS turnlog.part
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    part.changed := true;
    RETURN part;
END
$$;
