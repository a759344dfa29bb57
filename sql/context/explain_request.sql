-- Where each part of a request came from. Every step is rendered for this, and its parts know their events and repairs.

CREATE TYPE turnlog.request_part AS (
    item        int,     -- its index in the request's list, from 0. NULL if it stands beside the list, or is not sent
    sent        boolean,
    seq         int,     -- the event that it came from. NULL if turnlog wrote it
    "position"  bigint,  -- that event's row in turnlog.messages, if it has one
    call        text,    -- of a call or a result: the handle that turnlog.tool_calls has
    role        text,
    kind        text,    -- instructions, tools, text, media, call, result, reasoning or other
    name        text,    -- of the tool, or the file
    text        text,    -- the words, the arguments or the result, as sent
    media       json,    -- of each image or file: its type, media_type, name, bytes, and url or, if inline, sha256
    reason      text,    -- its repair, why it is not sent, or why the user does not see it
    explanation text
);

-- Names inline media, for request_media.
CREATE FUNCTION turnlog._url_sha256(url text) RETURNS text
LANGUAGE sql STABLE
RETURN CASE WHEN starts_with(url, 'data:') THEN encode(sha256(convert_to(url, 'UTF8')), 'hex') END;

CREATE FUNCTION turnlog._described_media(media turnlog.media[]) RETURNS json
LANGUAGE plpgsql STABLE STRICT AS $$
BEGIN
    RETURN (SELECT json_strip_nulls(json_agg(json_build_object(
                'type', m.type, 'media_type', turnlog._media_type(m.url), 'name', m.name, 'file_id', m.file_id,
                'bytes', octet_length(rtrim(turnlog._inline_base64(m.url), '=')) * 3 / 4,
                'sha256', turnlog._url_sha256(m.url), 'url', CASE WHEN NOT starts_with(m.url, 'data:') THEN m.url END)))
            FROM unnest(media) m);
END
$$;

-- The parts of a rendered piece, each with the index of its item within the piece. One message may be written as
-- several items: one for each of its parts, or else they all count with the first.
CREATE FUNCTION turnlog._itemised(f turnlog.frame, parts turnlog.part[]) RETURNS TABLE (item int, part turnlog.part)
LANGUAGE plpgsql STABLE AS $$
DECLARE
    next turnlog.part;
    members turnlog.part[] := '{}';
    before int := 0;
    written int;
BEGIN
    FOREACH next IN ARRAY parts || NULL::turnlog.part LOOP
        IF next.kind = 'void' THEN
            RETURN QUERY SELECT NULL::int, next WHERE next.repair IS NOT NULL;
            CONTINUE;
        ELSIF cardinality(members) > 0 AND (next.kind IS NULL OR NOT turnlog._share_a_message(
                  members[cardinality(members)], next, (f.rules).replies_are_items)) THEN
            written := turnlog._count_items(coalesce(turnlog._write_message(f.format, members), ''));
            FOR n IN 1..cardinality(members) LOOP
                item := CASE written WHEN 0 THEN NULL WHEN cardinality(members) THEN before + n - 1 ELSE before END;
                part := members[n];
                RETURN NEXT;
            END LOOP;
            before := before + written;
            members := '{}';
        END IF;
        members := members || next;
    END LOOP;
END
$$;

-- All but the item, and whether it is sent.
CREATE FUNCTION turnlog._provenance(f turnlog.frame, part turnlog.part) RETURNS turnlog.request_part
LANGUAGE plpgsql STABLE AS $$
DECLARE
    task text := f.task_id;
    call_seq int := turnlog._ref_seq(part.ref);
    call_nth int := turnlog._ref_nth(part.ref);
    e record;
    told turnlog.request_part;
BEGIN
    -- A call that is an item of its own is written with the message before it, so only its ref names its event.
    told.seq := CASE WHEN part.kind = 'call' THEN call_seq ELSE turnlog._ref_seq(part.message) END;
    SELECT l.role, l.turn_no, (
        SELECT t.position FROM turnlog.transcript t WHERE t.task_id = task AND t.position = CASE
            WHEN l.role IS NULL THEN l.step ELSE turnlog._own_position(l.role, l.turn_no, l.seq, l.row_position) END
          AND turnlog._is_visible(t.status)
    ) AS position INTO e FROM turnlog.trace_events l WHERE l.task_id = task AND l.seq = told.seq;
    told.position := CASE WHEN part.kind IN ('text', 'media') THEN e.position END;
    IF part.ref IS NOT NULL THEN
        SELECT turnlog._call_handle(c.key, c.seq, c.part_no) INTO told.call FROM turnlog.calls c
        WHERE c.task_id = task AND c.seq = call_seq AND c.nth = call_nth;
    END IF;
    told.role := part.role;
    told.kind := CASE WHEN part.role = 'system' AND part.kind = 'text' THEN 'instructions'
                      WHEN part.kind IN ('text', 'media', 'call', 'result', 'reasoning') THEN part.kind
                      WHEN part.kind = 'void' THEN 'reasoning' ELSE 'other' END;
    told.name := coalesce(part.name, CASE WHEN part.kind = 'media' THEN (part.media[1]).name END);
    told.text := CASE WHEN part.kind = 'result' THEN part.output #>> '{}'
                      WHEN part.kind = 'media' THEN (part.media[1]).text
                      ELSE coalesce(part.text, part.raw::text, turnlog._no_text()) END;
    told.media := turnlog._described_media(part.media);
    told.reason := coalesce(part.repair, CASE
        WHEN told.seq IS NULL THEN 'filler'
        WHEN told.seq = f.summary_seq THEN 'summary'
        WHEN told.kind = 'instructions' THEN 'instructions'
        WHEN told.kind IN ('text', 'media') AND told.position IS NULL THEN 'model_only'
        WHEN part.native AND part.changed THEN 'rewritten' END);
    RETURN told;
END
$$;

-- The configured tools and instructions. The instructions are the first item, unless the format has a place for them.
CREATE FUNCTION turnlog._configured_parts(f turnlog.frame) RETURNS SETOF turnlog.request_part
LANGUAGE plpgsql STABLE AS $$
DECLARE
    given turnlog.configuration := turnlog._stored_configuration(f);
BEGIN
    RETURN QUERY
    SELECT c.item, true, f.configured_seq, NULL::bigint, NULL::text, 'system', c.kind, NULL::text, c.words, NULL::json,
           c.kind, NULL::text
    FROM (VALUES (NULL, 'tools', (turnlog._written_configuration(f)).tools),
                 (CASE WHEN (f.rules).preamble_key IS NULL THEN 0 END, 'instructions',
                  CASE WHEN given.prompt IS NOT NULL
                       THEN turnlog._joined_text(turnlog._read(given.format, given.prompt)) END))
                           AS c (item, kind, words)
    WHERE c.words IS NOT NULL;
END
$$;

CREATE FUNCTION turnlog._request_parts(f turnlog.frame) RETURNS SETOF turnlog.request_part
LANGUAGE plpgsql STABLE AS $$
DECLARE
    piece record;
    one record;
    items int := 0;
    told turnlog.request_part;
BEGIN
    IF f.configured_seq IS NOT NULL THEN
        RETURN QUERY SELECT * FROM turnlog._configured_parts(f);
    END IF;
    f.keeps_parts := true;
    FOR piece IN SELECT p.messages, p.parts FROM turnlog._pieces(f, f.shown) p WHERE p.step IS NOT NULL LOOP
        FOR one IN SELECT * FROM turnlog._itemised(f, piece.parts) WHERE piece.parts IS NOT NULL LOOP
            CONTINUE WHEN (one.part).kind = 'text' AND (one.part).role = 'assistant'
                AND coalesce((one.part).text, '') = '';
            told := turnlog._provenance(f, one.part);
            told.item := CASE WHEN piece.messages IS NOT NULL THEN items + one.item END;
            told.sent := one.item IS NOT NULL;
            told.reason := CASE WHEN told.sent THEN told.reason ELSE coalesce((one.part).repair, 'not_carried') END;
            RETURN NEXT told;
        END LOOP;
        items := items + coalesce(turnlog._count_items(piece.messages), 0);
    END LOOP;
END
$$;

CREATE FUNCTION turnlog.explain_request(
    task_id text, format text DEFAULT NULL, last_turns int DEFAULT NULL, max_bytes int DEFAULT NULL,
    step int DEFAULT NULL, tenant text DEFAULT NULL, at_seq int DEFAULT NULL, max_tokens int DEFAULT NULL,
    bytes_per_token real DEFAULT NULL, seen_by int DEFAULT NULL, limits json DEFAULT NULL
) RETURNS SETOF turnlog.request_part
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    head turnlog.task_heads := turnlog._read_head(task_id, tenant);
    f turnlog.frame := turnlog._fitted(turnlog._frame_of(head, format,
        ROW(last_turns, max_bytes, step, max_tokens, bytes_per_token, NULL), at_seq, seen_by), limits, NULL);
    task text := f.task_id;
    told turnlog.request_part;
    sent_calls text[] := '{}';
    sent jsonb; -- the same as keys, which are quick to look up
BEGIN
    FOR told IN SELECT * FROM turnlog._request_parts(f) LOOP
        told.explanation := turnlog._explanation(told.reason);
        IF told.kind = 'call' AND told.call IS NOT NULL THEN
            sent_calls := sent_calls || told.call;
        END IF;
        RETURN NEXT told;
    END LOOP;
    sent := jsonb_object(sent_calls, sent_calls);
    RETURN QUERY
    SELECT NULL::int, false, c.seq, NULL::bigint, c.call, 'assistant', 'call', c.name, NULL::text, NULL::json, c.reason,
           turnlog._explanation(c.reason)
    FROM (SELECT l.seq, l.nth, l.name, turnlog._call_handle(l.key, l.seq, l.part_no) AS call,
                 coalesce(turnlog._left_out_because(l.seq, l.step, f), 'not_carried') AS reason
          FROM turnlog.calls l WHERE l.task_id = task AND NOT l.step <@ head.hidden) c
    WHERE NOT sent ? c.call
    ORDER BY c.seq, c.nth;
END
$$;

COMMENT ON FUNCTION turnlog.explain_request IS
    'Each part of a request in order, with the event that it came from and its repair; then the calls left out of it.';
