-- What admission and projection need to know of one message event. All of it can be computed again.
-- A flag is true or NULL, because the log keeps some as they are, and project_message counts others with num_nonnulls.
CREATE TYPE turnlog.reading AS (
    role         text,
    text         text,    -- sanitised. NULL if the message makes no transcript row
    plain        boolean,
    flawed       boolean, -- even its own format may not be able to take it as stored
    wire         text,
    parts        turnlog.part[],
    has_calls    boolean,
    has_results  boolean,
    has_item_ids boolean,
    signed       boolean,
    pauses       boolean, -- a tool of the provider's own is still running
    stranded     boolean, -- it ends in reasoning, which needs the output that comes next
    marks        int[],
    gist         text,    -- see gist.sql. A plain message needs none
    excerpts     int4range[],
    media        int,     -- images and files
    inline_bytes int,     -- their base64
    attachments  json,
    interactions json,
    problem      text,    -- the first that any part has
    digest       text,    -- of a provider's own summary: 'digest' or 'restart'. See context/digests.sql
    finish       text     -- of a reply that did not end in the ordinary way; see finish.sql
);

-- Of a plain message, which has a user's or an assistant's string and nothing else: its role. Else NULL.
-- It compares what is left of the text without that string, which is under 50 bytes even with some spacing.
CREATE FUNCTION turnlog._plain_role(message json, content json) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN CASE CASE WHEN json_typeof(content) = 'string' AND octet_length(message::text) - octet_length(content::text) < 50
                 THEN translate(replace(message::text, content::text, ''), E' \n\t\r', '') END
    WHEN '{"role":"user","content":}' THEN 'user'
    WHEN '{"role":"assistant","content":}' THEN 'assistant'
    WHEN '{"content":,"role":"user"}' THEN 'user'
    WHEN '{"content":,"role":"assistant"}' THEN 'assistant'
END;

-- The items of a stored message: its wire if it has one, else its data.
CREATE FUNCTION turnlog._items_of(data json, wire text) RETURNS json[]
LANGUAGE sql STABLE
RETURN CASE WHEN wire IS NULL THEN ARRAY[data] ELSE turnlog._elements(('[' || wire || ']')::json) END;

CREATE FUNCTION turnlog._read_items(format text, items json[]) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF cardinality(items) = 0 THEN
        RETURN ARRAY[turnlog._void_part('assistant')];
    END IF;
    RETURN ARRAY(SELECT unnest(turnlog._read(format, item)) FROM unnest(items) AS item);
END
$$;

-- Once the message has a seq, what it holds inline has a handle for turnlog.attachment.
CREATE FUNCTION turnlog._attachments_of(parts turnlog.part[], seq int DEFAULT NULL) RETURNS json
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        SELECT json_strip_nulls(json_agg(json_build_object(
            'type', m.type, 'name', m.name, 'media_type', turnlog._media_type(m.url), 'file_id', m.file_id,
            'url', CASE WHEN NOT starts_with(lower(left(m.url, 5)), 'data:') THEN m.url END,
            'handle', CASE WHEN turnlog._is_inline(m.url, m.text) THEN seq || '.' || m.ordinality END)))
        FROM unnest(turnlog._all_media(parts)) WITH ORDINALITY m);
END
$$;

-- A list that meta gave is the caller's, and stays as it is.
CREATE FUNCTION turnlog._with_handles(said turnlog.reading, seq int) RETURNS json
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF said.parts IS NULL OR said.attachments::text IS DISTINCT FROM turnlog._attachments_of(said.parts)::text THEN
        RETURN said.attachments;
    END IF;
    RETURN turnlog._attachments_of(said.parts, seq);
END
$$;

-- The length of the base64 in these media.
CREATE FUNCTION turnlog._inline_bytes(media turnlog.media[]) RETURNS int
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN (SELECT coalesce(sum(octet_length(m.url) - strpos(left(m.url, 200), ',')), 0)
            FROM unnest(media) m WHERE starts_with(m.url, 'data:'));
END
$$;

-- What trace_events.bytes holds.
CREATE FUNCTION turnlog._message_bytes(data json, wire text, inline_bytes int) RETURNS int
LANGUAGE sql IMMUTABLE
RETURN octet_length(coalesce(wire, data::text)) - coalesce(inline_bytes, 0);

-- What a message's parts add up to.
CREATE FUNCTION turnlog._read_parts(format text, parts turnlog.part[]) RETURNS turnlog.reading
LANGUAGE plpgsql STABLE AS $$
DECLARE
    said turnlog.reading;
    part turnlog.part;
    speaks boolean;
BEGIN
    IF cardinality(parts) > 10001 THEN -- a reply may have one for its text besides its calls
        PERFORM turnlog._refuse_many_blocks();
    END IF;
    said.parts := parts;
    FOREACH part IN ARRAY parts LOOP
        IF said.role IS NULL OR said.role = 'user' THEN -- results make a message a tool's, whatever else it has
            said.role := part.role;
        END IF;
        IF part.changed OR part.doubtful THEN
            said.flawed := true;
            said.pauses := said.pauses OR part.kind = 'hosted_call' OR part.caller IS NOT NULL;
            said.problem := coalesce(said.problem, part.problem);
            IF part.variant IN ('digest', 'restart') THEN
                said.digest := greatest(said.digest, part.variant);
                said.signed := true;
            END IF;
        END IF;
        IF part.item_id IS NOT NULL THEN
            said.has_item_ids := true;
        END IF;
        IF part.media IS NOT NULL THEN
            said.media := coalesce(said.media, 0) + cardinality(part.media);
            said.inline_bytes := coalesce(said.inline_bytes, 0) + turnlog._inline_bytes(part.media);
        END IF;
        IF part.kind = 'result' THEN
            said.has_results := true;
            IF turnlog._is_alias(part.id) THEN
                said.flawed := true;
            END IF;
        ELSIF part.kind = 'call' THEN
            said.has_calls := true;
            IF turnlog._is_misnamed(part.id, part.name, turnlog._traits(format)) THEN
                said.flawed := true;
            END IF;
        ELSIF part.text IS NOT NULL AND part.kind = 'text' OR part.kind = 'media' THEN
            speaks := true;
        ELSIF part.signed THEN
            said.signed := true;
        END IF;
    END LOOP;
    IF part.kind = 'reasoning' AND part.raw IS NOT NULL THEN
        said.stranded := true;
    END IF;
    IF speaks AND said.role <> 'system' OR said.role = 'user' THEN
        said.text := coalesce(turnlog._joined_text(parts), '');
        said.attachments := CASE WHEN said.media IS NOT NULL THEN turnlog._attachments_of(parts) END;
        said.flawed := said.flawed OR nullif(said.role = 'tool', false);
    END IF;
    RETURN said;
END
$$;

CREATE FUNCTION turnlog._is_misnamed(id text, name text, rules turnlog.format_traits) RETURNS boolean
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN turnlog._breaks_rule(id, rules.id_forbids, rules.max_id)
        OR turnlog._breaks_rule(name, rules.name_forbids, rules.max_name);
END
$$;

-- Text that the transcript will not hold as it is, or that some format refuses: blank, or ending in whitespace.
CREATE FUNCTION turnlog._is_untidy(words text) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN words COLLATE "C" ~ ('^$|[' || turnlog._whitespace() || ']$|' || turnlog._control_characters());

-- Applies meta's audience, attachments and interactions. A message for the model alone makes no transcript row.
CREATE FUNCTION turnlog._with_meta(said turnlog.reading, meta json) RETURNS turnlog.reading
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    IF meta ->> 'audience' = 'model' THEN
        -- A reply may be what a context begins with.
        said.flawed := nullif(
            said.flawed OR said.role = 'assistant' OR said.plain AND turnlog._is_untidy(said.text), false);
        said.role := CASE WHEN said.role = 'tool' THEN 'tool' ELSE 'system' END;
        said.text := NULL;
    ELSIF said.text IS NOT NULL THEN
        said.attachments := coalesce(
            CASE WHEN meta ->> 'attachments' <> '[]' THEN meta -> 'attachments' END, said.attachments);
        said.interactions := CASE WHEN meta ->> 'interactions' <> '[]' THEN meta -> 'interactions' END;
    END IF;
    RETURN said;
END
$$;

-- was_unreadable: the payload has a NUL or a lone surrogate. Only a user makes a row of a blank message.
CREATE FUNCTION turnlog._tidied(said turnlog.reading, was_unreadable boolean) RETURNS turnlog.reading
LANGUAGE plpgsql STABLE AS $$
DECLARE
    shown text := turnlog._sanitised(said.text);
BEGIN
    said.flawed := nullif(said.flawed OR was_unreadable OR shown <> said.text
        OR said.plain AND (said.role = 'assistant' OR turnlog._is_blank(shown)), false);
    said.text := CASE
        WHEN said.role = 'user' OR NOT turnlog._is_blank(shown) THEN shown
        WHEN coalesce(said.attachments, said.interactions) IS NOT NULL THEN shown END;
    RETURN said;
END
$$;

-- A plain message as a reading, which needs no format. NULL for any other.
CREATE FUNCTION turnlog._read_plain(message json) RETURNS turnlog.reading
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    content json := message -> 'content';
    said turnlog.reading;
BEGIN
    said.role := turnlog._plain_role(message, content);
    IF said.role IS NULL THEN
        RETURN NULL;
    END IF;
    said.plain := true;
    IF message ->> 'role' IS DISTINCT FROM said.role THEN -- plain_role drops the spaces within strings too
        said.problem := format('"role" must be exactly "%s"', said.role);
    END IF;
    said.text := content #>> '{}';
    RETURN said;
END
$$;

-- Reasoning with an id needs the id of the item after it. For items that come one by one, is_misplaced sees to that.
CREATE FUNCTION turnlog._strands_reasoning(parts turnlog.part[]) RETURNS boolean
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    part turnlog.part;
    needs_id boolean;
BEGIN
    FOREACH part IN ARRAY parts LOOP
        IF needs_id AND part.item_id IS NULL THEN
            RETURN true;
        END IF;
        needs_id := part.kind = 'reasoning' AND part.item_id IS NOT NULL;
    END LOOP;
    RETURN NULL;
END
$$;

-- Reads a message by its format's rules. Its wire is what an SDK's response holds, less any cache marks.
CREATE FUNCTION turnlog._read_in_format(format text, readable json) RETURNS turnlog.reading
LANGUAGE plpgsql STABLE AS $$
DECLARE
    items json[] := turnlog._unwrap(format, readable)::json[];
    marks int[] := turnlog._marks(format, readable);
    said turnlog.reading;
BEGIN
    IF marks IS NOT NULL THEN
        items := ARRAY[turnlog._with_marks(format, coalesce(items[1], readable), '{}')::json];
    END IF;
    IF items IS NULL THEN
        said := turnlog._read_parts(format, turnlog._read(format, readable));
        IF said.role <> 'assistant' THEN
            RETURN said;
        END IF;
    ELSIF cardinality(items) = 1 THEN
        said := coalesce(turnlog._read_plain(items[1]), turnlog._read_parts(format, turnlog._read(format, items[1])));
    ELSE
        said := turnlog._read_parts(format, turnlog._read_items(format, items));
        said.flawed := said.flawed OR turnlog._strands_reasoning(said.parts);
    END IF;
    said.wire := array_to_string(items, ',');
    said.marks := marks;
    IF said.has_calls IS NULL AND turnlog._may_hide_calls(readable) THEN
        said.problem := coalesce(said.problem, turnlog._unread_calls_problem(readable));
    END IF;
    said.finish := (turnlog._finish(format, readable)).kind;
    IF said.finish IS NOT NULL THEN -- a pause and a void call are both dealt with while rendering
        said.flawed := said.flawed OR said.has_calls OR nullif(said.finish = 'paused', false);
    END IF;
    RETURN said;
END
$$;

CREATE FUNCTION turnlog._read_message(format text, data json, meta json) RETURNS turnlog.reading
LANGUAGE plpgsql STABLE AS $$
DECLARE
    is_unreadable boolean;
    said turnlog.reading;
BEGIN
    IF turnlog._has_escapes(data::text) THEN
        is_unreadable := turnlog._readable(data)::text <> data::text;
        data := turnlog._readable(data);
    END IF;
    said := coalesce(turnlog._read_plain(data), turnlog._read_in_format(format, data));
    IF meta IS NOT NULL THEN
        said := turnlog._with_meta(said, turnlog._readable(meta));
    END IF;
    IF is_unreadable OR turnlog._is_untidy(said.text) THEN
        said := turnlog._tidied(said, is_unreadable);
    END IF;
    IF said.plain IS NULL THEN
        RETURN turnlog._with_gist(said, coalesce(said.wire, data::text));
    END IF;
    RETURN said;
END
$$;
