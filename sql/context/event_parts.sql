-- Puts the transcript's text in place of a message's own: block by block if it was only sanitised, else once.
CREATE FUNCTION turnlog.with_text(parts turnlog.part[], shown text, gated boolean) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    only_sanitised boolean := turnlog.sanitised(turnlog.joined_text(parts)) = shown;
    part turnlog.part;
    result turnlog.part[] := '{}';
BEGIN
    FOREACH part IN ARRAY parts LOOP
        IF part.kind = 'text' AND only_sanitised THEN
            part.text := turnlog.sanitised(part.text);
            part.changed := true;
        ELSIF part.kind = 'text' OR part.kind = 'media' AND gated THEN
            SELECT CASE WHEN shown IS NULL THEN 'void' ELSE 'text' END, shown, NULL::json, true, NULL
            INTO part.kind, part.text, part.raw, part.changed, shown;
        END IF;
        result := result || part;
    END LOOP;
    RETURN result;
END
$$;

-- What another format can use of a part.
CREATE FUNCTION turnlog.is_portable(part turnlog.part) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN (part).kind IN ('media', 'result') OR (part).kind = 'text' AND (part).text IS NOT NULL
    OR (part).kind = 'call' AND coalesce((part).variant, 'custom') = 'custom'
    OR (part).role = 'user';

CREATE FUNCTION turnlog.wire_items(f turnlog.frame, e turnlog.turn_events) RETURNS json[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    wire text := turnlog.replayed(e.wire, e.data, e.marks, e.turn_no, e.seq, f.marks_from, f.marks_dropped);
BEGIN
    RETURN CASE WHEN e.items IS NULL THEN ARRAY[wire::json] ELSE turnlog.elements(('[' || wire || ']')::json) END;
END
$$;

-- The parts of one message event, with its stamps applied.
CREATE FUNCTION turnlog.event_parts(e turnlog.turn_events, wanted text, items json[]) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    native boolean := e.format = wanted;
    part turnlog.part;
    part_no int := 0;
    item json;
    read turnlog.part[];
    parts turnlog.part[] := '{}';
BEGIN
    FOR item_no IN 1..cardinality(items) LOOP
        item := turnlog.readable(items[item_no]);
        read := turnlog.read_item(e.format, item);
        FOREACH part IN ARRAY read LOOP
            part_no := part_no + 1;
            part.seq := e.seq;
            part.message := turnlog.part_ref(e.seq, item_no);
            part.item := CASE WHEN native THEN item_no END;
            part.siblings := cardinality(read);
            part.attaches := part.kind = 'call' AND (turnlog.traits(e.format)).results_follow = 'nothing';
            part.changed := part.mark = '!';
            IF part.kind = 'call' THEN
                part.ref := turnlog.part_ref(e.seq, part_no);
                part.renamed := part_no = ANY (CASE WHEN native THEN e.clashes ELSE e.reused END)
                    OR NOT turnlog.accepts_call_id(wanted, part.id, native);
            ELSIF part.kind = 'result' THEN
                part.ref := e.answers[part_no];
            END IF;
            IF NOT native THEN
                part.kind := CASE WHEN turnlog.is_portable(part) THEN part.kind ELSE 'void' END;
                part.raw := NULL;
                part.item_id := NULL;
            ELSIF -part_no = ANY (e.clashes) THEN
                part.kind := CASE WHEN part.kind IN ('reasoning', 'hosted_call', 'opaque') THEN 'void'
                                  ELSE part.kind END;
                part := turnlog.without_item_id(part);
            END IF;
            parts := parts || part;
        END LOOP;
    END LOOP;
    RETURN parts;
END
$$;

CREATE FUNCTION turnlog.without_item_id(part turnlog.part) RETURNS turnlog.part
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    part.item_id := NULL;
    part.changed := true;
    RETURN part;
END
$$;

-- A row that no message backs: text that was streamed, or the model's line in place of a failure notice.
CREATE FUNCTION turnlog.bare_part(e turnlog.turn_events) RETURNS turnlog.part
LANGUAGE plpgsql STABLE AS $$
DECLARE
    failure json := turnlog.readable(e.data);
    part turnlog.part := CASE
        WHEN e.ending IS NULL THEN turnlog.new_part(
            'assistant', CASE WHEN turnlog.is_blank(e.content) THEN 'void' ELSE 'text' END, 'a', NULL, e.content)
        ELSE turnlog.new_part('user', 'text', 'U', NULL, turnlog.sanitised(format(
            'Previous execution failed: step=%s; reason=%s',
            coalesce(failure ->> 'step', 'unknown'), coalesce(failure ->> 'reason', 'unknown'))))
    END;
BEGIN
    part.seq := e.seq;
    part.message := turnlog.part_ref(e.seq, 1);
    RETURN part;
END
$$;
