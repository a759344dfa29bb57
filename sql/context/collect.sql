-- One turn as parts, and the stored items that the native ones come from.
-- Presence, order and text come from the gated transcript. The log gives the wire form, and what only the model sees.
-- disturbed rises wherever the turn is no longer what it was: signed reasoning after that point goes,
-- if its seq is lower.
CREATE FUNCTION turnlog.collect_turn(
    f turnlog.frame, in_turn int, INOUT disturbed int, OUT parts turnlog.part[], OUT originals text[]
) LANGUAGE plpgsql STABLE AS $$
DECLARE
    e turnlog.turn_events;
    items json[];
    read turnlog.part[];
    part turnlog.part;
    previous turnlog.part;
    ord int := 0;
    altered boolean;
    stranded boolean; -- the next item's id is only valid behind reasoning that is gone
BEGIN
    parts := '{}';
    originals := '{}';
    FOR e IN
        SELECT * FROM (SELECT s.* FROM turnlog.turn_events s
                       WHERE s.task_id = f.task_id AND s.turn_no BETWEEN in_turn AND in_turn
                       ORDER BY s.turn_no, s.seq) AS steps
        ORDER BY stands_at, seq
    LOOP
        IF e.visible AND e.content IS NULL THEN
            SELECT s.text INTO e.content FROM turnlog.streams s WHERE s.task_id = f.task_id AND s.seq = e.stands_at;
        END IF;
        altered := hashtextextended(e.content, e.seq) <> e.text_hash;
        IF e.hidden_at IS NOT NULL OR e.has_row AND (e.visible IS NOT TRUE OR e.content IS NULL) THEN
            disturbed := greatest(disturbed, e.hidden_at);
            stranded := e.shape ~ 'T[?!]*$';
            ord := ord + 1;
            CONTINUE;
        ELSIF e.event_type = 'message' THEN
            items := CASE WHEN e.wire IS NULL AND e.marks IS NULL THEN ARRAY[e.data] ELSE turnlog.wire_items(f, e) END;
            read := turnlog.event_parts(e, f.format, items);
            IF altered THEN
                read := turnlog.with_text(read, e.content, e.gated);
            END IF;
        ELSE
            items := '{}';
            read := ARRAY[turnlog.bare_part(e)];
        END IF;
        FOREACH part IN ARRAY read LOOP
            ord := ord + 1;
            part.ord := ord;
            part.item := part.item + cardinality(originals);
            IF stranded AND part.item_id IS NOT NULL AND part.kind IN ('text', 'call') THEN
                part := turnlog.without_item_id(part);
            END IF;
            stranded := part.kind = 'void' AND part.mark = 'T';
            CONTINUE WHEN part.kind = 'void' OR part.mark = 'K' AND part.seq < disturbed;
            IF part.attaches AND previous.role = 'assistant' AND (previous.item IS NULL) = (part.item IS NULL) THEN
                part.message := previous.message;
            END IF;
            parts := parts || part;
            previous := part;
        END LOOP;
        FOR n IN 1..cardinality(items) LOOP
            originals := originals || CASE WHEN e.format = f.format THEN items[n]::text END;
        END LOOP;
        IF altered OR e.gated OR e.was_gated THEN
            disturbed := turnlog.for_good();
        END IF;
    END LOOP;
END
$$;
