-- Rendering, stage 1: the events of one step as parts.

-- What rendering needs of an event.
CREATE TYPE turnlog.step_event AS (
    seq int, turn_no int, role text, format text, data json, wire text, plain boolean, message_type text,
    row_position bigint, ending text, answers bigint[], reused int[], reused_items int[], event_type text
);

-- The events that put something in a context: messages, the first delta of each stream, failures, and calls' moves.
CREATE VIEW turnlog._step_events AS
SELECT e.task_id, e.step, e.seq, e.role IS NOT NULL AS is_message,
       ROW(e.seq, e.turn_no, e.role, e.format, e.data, e.wire, e.plain, e.message_type,
           e.row_position, e.ending, e.answers, e.reused, e.reused_items, e.event_type)::turnlog.step_event AS event
FROM turnlog.trace_events e WHERE e.step IS NOT NULL AND e.event_type NOT IN ('retracted', 'redacted');

-- The event, less any digest that is outdated in this frame.
CREATE FUNCTION turnlog._sound_event(f turnlog.frame, e turnlog.step_event) RETURNS turnlog.step_event
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF e.seq IN (SELECT d.seq FROM unnest(f.outdated) d) THEN
        e.data := turnlog._without_digests(e.format, e.data);
        e.wire := (turnlog._read_message(e.format, e.data, NULL)).wire;
    END IF;
    RETURN e;
END
$$;

-- What no message holds: text that was streamed, or the model's line in place of a failure's notice.
CREATE FUNCTION turnlog._bare_parts(f turnlog.frame, e turnlog.step_event) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    task text := f.task_id;
    failure json;
    line record;
BEGIN
    IF e.ending IS NOT NULL THEN
        failure := turnlog._readable(e.data);
        RETURN ARRAY[turnlog._new_part('user', 'text', message => turnlog._call_ref(e.seq, 1),
            words => turnlog._sanitised(format('Previous execution failed: step=%s; reason=%s',
                coalesce(failure ->> 'step', 'unknown'), coalesce(failure ->> 'reason', 'unknown'))))];
    END IF;
    SELECT t.settled_content AS text, t.gated, t.message_seq, t.status INTO line
    FROM turnlog._gated_transcript t WHERE t.task_id = task AND t.position = e.row_position;
    IF (CASE WHEN f.is_past THEN e.row_position <> ALL (f.past_streams)
             ELSE line.message_seq IS NOT NULL OR line.status = 'blank' END) THEN
        RETURN '{}';
    ELSIF line.text IS NULL OR f.is_past AND NOT line.gated THEN
        line.text := turnlog._stream_text(task, e.seq, f.seq);
    END IF;
    RETURN CASE WHEN turnlog._is_blank(line.text) THEN '{}' ELSE ARRAY[turnlog._new_part(
        'assistant', 'text', words => line.text, pending => true, message => turnlog._call_ref(e.seq, 1))] END;
END
$$;

-- If the gate has closed on a reply, its placeholder stands once for all of its text and media.
CREATE FUNCTION turnlog._through_gate(task text, e turnlog.step_event, parts turnlog.part[]) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    placeholder text;
    part turnlog.part;
    passed turnlog.part[] := '{}';
BEGIN
    SELECT t.settled_content INTO placeholder FROM turnlog._gated_transcript t
    WHERE t.task_id = task AND t.position = turnlog._own_position(e.role, e.turn_no, e.seq, e.row_position) AND t.gated;
    IF NOT FOUND THEN
        RETURN parts;
    END IF;
    FOREACH part IN ARRAY parts LOOP
        IF part.kind IN ('text', 'media') THEN -- the first takes the placeholder, and leaves none for the others
            SELECT CASE WHEN placeholder IS NULL THEN 'void' ELSE 'text' END, placeholder, NULL::json, true, NULL
            INTO part.kind, part.text, part.raw, part.changed, placeholder;
        END IF;
        passed := passed || part;
    END LOOP;
    RETURN passed;
END
$$;

-- A message's parts as its reader gives them. If the format being written can take an item as stored, the item's
-- first part carries it.
CREATE FUNCTION turnlog._stored_parts(f turnlog.frame, e turnlog.step_event) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    sendable boolean := CASE WHEN e.plain THEN (f.rules).takes_plain ELSE e.format = f.format END;
    items json[] := turnlog._items_of(e.data, e.wire);
    item json;
    readable json;
    item_no int := 0;
    read turnlog.part[];
    part turnlog.part;
    parts turnlog.part[] := '{}';
BEGIN
    IF f.marks ? e.seq::text THEN
        item := turnlog._readable(e.data);
        items := ARRAY[turnlog._with_marks(
            e.format, coalesce((turnlog._unwrap(e.format, item))[1]::json, item), (f.marks ->> e.seq::text)::int[])];
    END IF;
    FOREACH item IN ARRAY items LOOP
        item_no := item_no + 1;
        readable := turnlog._readable(item);
        read := CASE WHEN e.plain THEN turnlog._plain_parts(readable) ELSE turnlog._read(e.format, readable) END;
        IF NOT sendable AND cardinality(items) = 1 THEN
            RETURN read;
        END IF;
        FOR n IN 1..cardinality(read) LOOP
            part := read[n];
            part.message := item_no;
            IF sendable AND n = 1 AND (e.format = f.format OR NOT turnlog._is_blank(part.text)) THEN
                part.original := turnlog._as_sent(
                    turnlog._without_lone_surrogates(item::text), e.plain, part.role, e.format, f.format);
                part.siblings := cardinality(read);
            END IF;
            parts := parts || part;
        END LOOP;
    END LOOP;
    RETURN parts;
END
$$;

CREATE FUNCTION turnlog._plain_parts(message json) RETURNS turnlog.part[]
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN ARRAY[turnlog._new_part(message ->> 'role', 'text', words => message ->> 'content')];
END
$$;

-- A call under an id and a name that the format accepts. is_taken: the id is not free for it.
CREATE FUNCTION turnlog._named_call(
    call turnlog.part, rules turnlog.format_traits, is_taken boolean, seq int, part_no int
) RETURNS turnlog.part
LANGUAGE plpgsql STABLE AS $$
DECLARE
    id text := CASE WHEN call.native
        THEN turnlog._sent_id(call.id, is_taken, rules.id_forbids, rules.max_id, seq, part_no)
        ELSE turnlog._foreign_id(rules, call.id, is_taken, seq, part_no) END;
    name text := turnlog._sent_name(rules, call.name);
BEGIN
    IF (id, name) IS DISTINCT FROM (call.id, call.name) THEN
        call.id := id;
        call.name := name;
        call.changed := true;
        call.repair := 'renamed';
    END IF;
    RETURN call;
END
$$;

-- The parts of a reply that did not end in the ordinary way. A paused one leaves the model something to do. A void call
-- gets an object as its arguments, which some hosts insist on, and the reason in place of a result. But a framework
-- runs its own tools, whatever the finish, so of its calls that is not known.
CREATE FUNCTION turnlog._as_finished(parts turnlog.part[], finish text, format text) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    part turnlog.part;
    finished turnlog.part[] := '{}';
BEGIN
    FOREACH part IN ARRAY parts LOOP
        IF finish = 'paused' AND part.kind NOT IN ('call', 'result') THEN
            part.pending := true;
        ELSIF finish <> 'paused' AND part.kind = 'call' THEN
            part.pending := NULL;
            part.output := CASE WHEN (turnlog._traits(format)).list_key IS NOT NULL
                                THEN to_json(turnlog._why_not_run(finish)) END;
            IF part.variant IS NULL AND turnlog._arguments_object(part.text) <> part.text THEN
                part.text := turnlog._arguments_object(part.text);
                part.changed := true;
            END IF;
        END IF;
        finished := finished || part;
    END LOOP;
    RETURN finished;
END
$$;

-- One message's parts, with what admission decided about it, less what the format being written cannot use.
-- is_stale: its signed reasoning no longer holds. follows_reply: it is not the first message of its step.
CREATE FUNCTION turnlog._message_parts(f turnlog.frame, e turnlog.step_event, is_stale boolean, follows_reply boolean)
RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    native boolean := e.format = f.format AND (e.plain IS NULL OR (f.rules).takes_plain);
    read turnlog.part[] := turnlog._stored_parts(f, e);
    finish text := CASE WHEN e.role IN ('assistant', 'system') THEN turnlog._stored_finish(e.format, e.data) END;
    part turnlog.part;
    part_no int := 0;
    ids text[] := '{}';
    results int := 0;
    item_ids int := 0;
    parts turnlog.part[] := '{}';
BEGIN
    IF finish IS NOT NULL THEN
        read := turnlog._as_finished(read, finish, e.format);
    END IF;
    IF e.message_type IS NOT NULL THEN
        read := turnlog._through_gate(f.task_id, e, read);
    END IF;
    FOREACH part IN ARRAY read LOOP
        part_no := part_no + 1;
        part.native := native;
        part.message := turnlog._call_ref(e.seq, coalesce(part.message, 1)::int);
        IF part.kind = 'call' THEN
            part.ref := turnlog._call_ref(e.seq, cardinality(ids) + 1);
            ids := ids || part.id;
            part := turnlog._named_call(part, f.rules,
                cardinality(ids) = ANY (e.reused) AND (NOT (native AND (f.rules).reuses_ids) OR follows_reply
                                                       OR array_position(ids, part.id) < cardinality(ids)),
                e.seq, part_no);
        ELSIF part.kind = 'result' THEN
            results := results + 1;
            part.ref := e.answers[results];
        ELSIF part.kind = 'text' AND e.role <> 'system' THEN
            -- The reader has U+FFFD where the payload has a NUL.
            IF part.text COLLATE "C" ~ turnlog._control_characters()
               OR strpos(part.text, U&'\FFFD') > 0 AND strpos(e.data::text, '\u0000') > 0 THEN
                part.text := turnlog._sanitised(part.text);
                part.changed := true;
            END IF;
        END IF;
        IF native THEN
            part.turn_no := e.turn_no;
            item_ids := item_ids + (part.item_id IS NOT NULL)::int;
            IF part.item_id IS NOT NULL AND item_ids = ANY (e.reused_items) THEN
                part := turnlog._without_item_id(part);
            ELSIF part.signed AND is_stale THEN
                part.kind := 'void';
                part.repair := 'stale_reasoning';
            END IF;
        ELSIF turnlog._is_portable(part) THEN
            part.raw := NULL;
            part.item_id := NULL;
            part.caller := NULL;
        ELSE
            CONTINUE;
        END IF;
        parts := parts || CASE WHEN part.media IS NULL THEN part ELSE turnlog._as_carried(part, f.format) END;
    END LOOP;
    RETURN parts;
END
$$;

-- The results that guests in later steps have brought.
CREATE FUNCTION turnlog._guest_results(f turnlog.frame, host bigint, hidden int4multirange) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    task text := f.task_id;
    guest turnlog.step_event;
    results turnlog.part[] := '{}';
BEGIN
    FOR guest IN
        SELECT (e.event).* FROM turnlog.repairs r,
             LATERAL (SELECT e.event FROM turnlog._step_events e
                      WHERE e.task_id = r.task_id AND e.seq = r.seq ORDER BY e.seq) e
        WHERE r.task_id = task AND r.step = host AND r.reason = 'guest' AND r.seq <= f.seq
          AND (r.seq <@ hidden) IS NOT TRUE
        ORDER BY r.seq
    LOOP
        results := results || ARRAY(
            SELECT p FROM unnest(turnlog._message_parts(f, guest, false, false)) p WHERE p.kind = 'result');
    END LOOP;
    RETURN results;
END
$$;

-- A hidden part of a reply leaves a void, because what is left of that reply may depend on it.
CREATE FUNCTION turnlog._read_step(f turnlog.frame, survey turnlog.survey, step bigint, events turnlog.step_event[])
RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    e turnlog.step_event;
    part turnlog.part;
    previous turnlog.part;
    parts turnlog.part[] := '{}';
BEGIN
    FOREACH e IN ARRAY events LOOP
        IF e.role IS NULL AND e.answers IS NOT NULL THEN -- an event that moves calls
            parts := turnlog._with_stand_ins(parts, e.answers, e.event_type);
            CONTINUE;
        ELSIF e.role = 'tool' AND e.seq <@ survey.hidden THEN -- its calls no longer wait, though their results are gone
            parts := turnlog._with_stand_ins(parts, e.answers, e.event_type);
        ELSIF f.outdated IS NOT NULL THEN
            e := turnlog._sound_event(f, e);
        END IF;
        FOREACH part IN ARRAY CASE
            WHEN e.seq <@ survey.hidden THEN ARRAY[turnlog._void_part(coalesce(e.role, 'assistant'))]
            WHEN e.role IS NULL THEN turnlog._bare_parts(f, e)
            ELSE turnlog._message_parts(f, e, e.seq <@ survey.stale, previous.role IS NOT NULL) END
        LOOP
            -- A call that is an item of its own belongs to the message before it.
            IF part.kind = 'call' AND previous.role = 'assistant' AND previous.kind <> 'void'
               AND previous.native = part.native AND (turnlog._traits(e.format)).replies_are_items THEN
                part.message := previous.message;
            END IF;
            parts := parts || part;
            previous := part;
        END LOOP;
    END LOOP;
    IF step <@ survey.hosts THEN
        parts := parts || turnlog._guest_results(f, step, survey.hidden);
    END IF;
    RETURN CASE WHEN step <@ f.cleared OR step <= (f.cut).media_until OR step IN ((f.cut).large_step, (f.cut).edge_step)
                THEN turnlog._given_way(f, step, parts) ELSE parts END;
END
$$;

-- As the user's words: a summary is made of what users and tools said, so it gets no system authority.
CREATE FUNCTION turnlog._summary_parts(task text, summary_seq int) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY[turnlog._new_part('user', 'text', message => turnlog._call_ref(summary_seq, 1),
        words => E'Summary of the earlier conversation:\n'
            || turnlog._sanitised(turnlog._readable((turnlog._event_at(task, summary_seq)).data) ->> 'summary'))];
END
$$;
