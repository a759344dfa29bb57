CREATE TYPE turnlog.rendered AS (messages text, items int, preamble text, disturbed int);

-- One message. If it is a stored item with all its parts and none changed, it is that item, byte for byte.
CREATE FUNCTION turnlog.write_message(format text, parts turnlog.part[], intact boolean, original text) RETURNS text[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    envelope json;
BEGIN
    IF intact AND cardinality(parts) = (parts[1]).siblings THEN
        RETURN ARRAY[original];
    END IF;
    envelope := turnlog.readable(original::json);
    RETURN turnlog.write_items(format, parts, envelope);
END
$$;

-- Neighbouring parts make one message if they share a native item or a foreign message, or are all foreign results.
CREATE FUNCTION turnlog.write_turn(
    format text, parts turnlog.part[], originals text[], OUT messages text[], OUT preamble text[]
)
LANGUAGE plpgsql STABLE AS $$
DECLARE
    part turnlog.part;
    first turnlog.part;
    members turnlog.part[] := '{}';
    intact boolean;
    key text;
    open_key text;
    item text;
BEGIN
    messages := '{}';
    FOREACH part IN ARRAY parts || turnlog.new_part('end', 'void', '!') LOOP
        key := CASE WHEN part.item IS NOT NULL THEN 'item ' || part.item WHEN part.kind = 'result' THEN 'results'
                    ELSE concat(part.role, part.message) END;
        IF key <> open_key THEN
            FOREACH item IN ARRAY turnlog.write_message(format, members, intact, originals[first.item]) LOOP
                IF first.role = 'preamble' THEN
                    preamble := preamble || item;
                ELSE
                    messages := messages || item;
                END IF;
            END LOOP;
            members := '{}';
        END IF;
        IF cardinality(members) = 0 THEN
            first := part;
            open_key := key;
            intact := part.item IS NOT NULL;
        END IF;
        intact := intact AND part.changed IS NOT TRUE AND part.ord = first.ord + cardinality(members);
        members := members || part;
    END LOOP;
END
$$;

-- A turn that cannot be replayed as stored. Every repair is made here, while reading, and none is stored.
CREATE FUNCTION turnlog.render_turn(f turnlog.frame, in_turn int, disturbed int) RETURNS turnlog.rendered
LANGUAGE plpgsql STABLE AS $$
DECLARE
    turn record := turnlog.collect_turn(f, in_turn, disturbed);
    parts turnlog.part[] := turnlog.pair_calls(turn.parts, (f.traits).results_follow);
    written record;
BEGIN
    parts := turnlog.arrange(f.format, parts, in_turn, in_turn <= f.first_turn, in_turn = f.last_turn);
    written := turnlog.write_turn(f.format, parts, turn.originals);
    RETURN ROW(array_to_string(written.messages, ','), cardinality(written.messages),
               CASE WHEN written.preamble IS NOT NULL THEN turnlog.write_preamble(written.preamble) END,
               turn.disturbed);
END
$$;

-- As the user's words: a summary is made of what users and tools said, so it gets no system authority.
CREATE FUNCTION turnlog.render_summary(f turnlog.frame) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    data json := (turnlog.event_at(f.task_id, (f.summary).seq)).data;
BEGIN
    RETURN (turnlog.write_items(
        f.format,
        ARRAY[turnlog.new_part('user', 'text', 'U', NULL,
            E'Summary of the earlier conversation:\n' || turnlog.sanitised(turnlog.readable(data) ->> 'summary'))],
        NULL))[1];
END
$$;
