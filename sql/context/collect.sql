-- The events that make up a turn, each with its row of the gated transcript and the seq that hid it.
CREATE VIEW turnlog.turn_events AS
SELECT e.task_id, e.turn_no, e.seq, coalesce(e.target_seq, e.seq) AS stands_at,
       line.content, line.gated, line.was_gated, e.hidden_at,
       e.hidden_at IS NULL AND (line.content IS NOT NULL OR e.row_position IS NULL AND e.ending IS NULL) AS present
FROM turnlog.events_and_hiders e
LEFT JOIN LATERAL (
    SELECT t.content, t.message_seq, t.gated, t.was_gated FROM turnlog.every_line t
    WHERE t.task_id = e.task_id
      AND t.position = CASE WHEN e.ending IS NULL THEN e.row_position ELSE turnlog.position_of(e.turn_no, e.seq) END
    LIMIT 1) line ON true
WHERE e.shape IS NOT NULL AND e.event_type NOT IN ('retracted', 'redacted')
  AND (e.event_type <> 'delta' OR e.target_seq = e.seq AND line.message_seq IS NULL);

-- One turn as parts, and the stored items that the native ones come from.
-- Presence, order and text come from the gated transcript. The log gives the wire form, and what only the model sees.
-- disturbed rises wherever the turn is no longer what it was: signed reasoning after that point goes,
-- if its seq is lower.
CREATE FUNCTION turnlog.collect_turn(
    f turnlog.frame, in_turn int, INOUT disturbed int, OUT parts turnlog.part[], OUT originals text[]
) LANGUAGE plpgsql STABLE AS $$
DECLARE
    step record;
    e turnlog.trace_events;
    wire text;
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
    FOR step IN
        SELECT * FROM (SELECT s.* FROM turnlog.turn_events s
                       WHERE s.task_id = f.task_id AND s.turn_no BETWEEN in_turn AND in_turn
                       ORDER BY s.turn_no, s.seq) AS steps
        ORDER BY stands_at, seq
    LOOP
        e := turnlog.event_at(f.task_id, step.seq);
        altered := hashtextextended(step.content, e.seq) <> e.text_hash;
        IF NOT step.present THEN
            disturbed := greatest(disturbed, step.hidden_at);
            stranded := e.shape ~ 'T[?!]*$';
            ord := ord + 1;
            CONTINUE;
        ELSIF e.event_type = 'message' THEN
            wire := turnlog.replayed(e.wire, e.data, e.marks, e.turn_no, e.seq, f.marks_from, f.marks_dropped);
            items := CASE WHEN e.items IS NULL THEN ARRAY[wire::json]
                          ELSE turnlog.elements(('[' || wire || ']')::json) END;
            read := turnlog.event_parts(e, f.format, items);
            IF altered THEN
                read := turnlog.with_text(read, step.content, step.gated);
            END IF;
        ELSE
            items := '{}';
            read := ARRAY[turnlog.bare_part(e, step.content)];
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
        IF altered OR step.gated OR step.was_gated THEN
            disturbed := 2147483647;
        END IF;
    END LOOP;
END
$$;
