CREATE FUNCTION turnlog._refuse_delivery() RETURNS void
LANGUAGE sql STABLE
RETURN turnlog._refuse('invalid_input',
    'only a user message that opens a turn can be submitted, with delivery ''pending''');

CREATE FUNCTION turnlog._message_type_of(meta json) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    message_type text := turnlog._readable(meta) ->> 'message_type';
BEGIN
    IF octet_length(message_type) > 512 THEN
        PERFORM turnlog._check_id('message_type', message_type);
    END IF;
    RETURN message_type;
END
$$;

-- A user's message, or what its batch has for the model alone just before it, begins a step of the next turn.
CREATE FUNCTION turnlog._place_in_new_turn(e turnlog.trace_events, head turnlog.task_heads) RETURNS turnlog.trace_events
LANGUAGE plpgsql AS $$
DECLARE
    latest turnlog.turns := turnlog._turn_at(e.task_id, NULL);
BEGIN
    e.turn_no := greatest(latest.turn_no, head.deleted_turns) + 1;
    e.step := turnlog._position_of(e.turn_no, e.seq);
    IF e.turn_id IS NULL THEN
        e.turn_id := '~' || e.turn_no;
    ELSIF e.turn_id ~ '^~[0-9]+$' AND e.turn_id <> '~' || e.turn_no THEN
        PERFORM turnlog._refuse('invalid_input',
            'a turn_id made of ~ and digits is one that turnlog gives; choose another');
    END IF;
    IF e.delivery = 'pending' THEN
        e.due_at := clock_timestamp();
    ELSIF e.delivery IS NOT NULL THEN
        PERFORM turnlog._refuse_delivery();
    END IF;
    IF turnlog._is_rewound(latest.turn_no, head.hidden) THEN
        e.timer_at := turnlog._effects_timer(e, head.hidden);
    END IF;
    -- With no lease to lapse, this is the only sign that the turn before has lost its worker.
    IF head.has_streams AND e.role = 'user' THEN
        IF head.switched_seq IS NOT NULL THEN
            latest := turnlog._turn_at(e.task_id, turnlog._last_standing(latest.turn_no, head.hidden));
        END IF;
        IF latest.delivery_status IS NULL THEN
            e := turnlog._settle_stream(e, latest.turn_no, 'streaming', 'interrupted');
        END IF;
    END IF;
    RETURN e;
END
$$;

-- Assistant messages in a row are one reply, and so one step, unless the first has void calls.
CREATE FUNCTION turnlog._place_reply(
    e turnlog.trace_events, said turnlog.reading, head turnlog.task_heads, last turnlog.neighbour
) RETURNS turnlog.trace_events
LANGUAGE plpgsql AS $$
DECLARE
    turn turnlog.turns := turnlog._meant_turn(e.task_id, e.turn_id, e.attempt, head.live_turn);
BEGIN
    IF e.meta IS NOT NULL AND said.text IS NOT NULL THEN
        e.message_type := turnlog._message_type_of(e.meta);
    END IF;
    IF turnlog._is_closed_to(e.attempt, turn.attempt, turn.delivery_status, turn.due_at, turn.ending)
       OR turnlog._is_rewound(turn.turn_no, head.hidden) THEN
        -- A writer that gives expected_seq knows of every rewind, so its reply is not late.
        turn := CASE WHEN e.expected_seq IS NULL THEN turnlog._replied_turn(e.task_id, e.turn_id, e.attempt, head)
                     ELSE turnlog._standing_turn(e.task_id, e.turn_id, e.attempt, head) END;
        PERFORM turnlog._require_writer(turn, e.attempt, head.hidden);
    END IF;
    e.turn_no := turn.turn_no;
    e.turn_id := turn.turn_id;
    IF last.role IS NULL OR turnlog._turn_of(last.step) <> e.turn_no OR said.signed THEN
        last := turnlog._last_message(e.task_id, e.turn_no);
    END IF;
    e.step := turnlog._position_of(e.turn_no, e.seq);
    IF last.role = 'assistant' OR last.continues THEN
        e.step := CASE WHEN turnlog._has_void_calls(e.task_id, last.seq) THEN e.step ELSE last.step END;
    END IF;
    IF said.has_calls IS NULL AND (said.text IS NULL OR said.finish = 'malformed') THEN
        e.no_answer := turnlog._why_no_answer(e, said, last);
    END IF;
    IF said.signed OR e.seen IS NOT NULL THEN
        e.seen := turnlog._what_was_seen(e, head, greatest(last.seq, e.attempt));
    END IF;
    IF said.text IS NOT NULL AND head.has_streams THEN
        e := turnlog._complete_stream(e, turnlog._last_stream(e.task_id, e.turn_no), said.text);
    END IF;
    RETURN e;
END
$$;

-- A result goes to its call's step, however late it comes, and needs no lease, because its effect happened.
-- Anything else for the model alone is a step of its own, and is fenced only against another worker's turn.
CREATE FUNCTION turnlog._place_input(e turnlog.trace_events, said turnlog.reading, head turnlog.task_heads)
RETURNS turnlog.trace_events
LANGUAGE plpgsql AS $$
DECLARE
    turn turnlog.turns := turnlog._standing_turn(e.task_id, e.turn_id, e.attempt, head);
BEGIN
    e.turn_no := turn.turn_no;
    IF said.has_results THEN
        e := turnlog._pair_results(e, said, head.hidden);
    END IF;
    IF e.step IS NOT NULL THEN
        e.turn_id := CASE WHEN e.turn_no = turn.turn_no THEN turn.turn_id
                          ELSE (turnlog._turn_at(e.task_id, e.turn_no)).turn_id END;
        RETURN e;
    ELSIF e.role = 'system' AND e.attempt <> coalesce(turn.attempt, 0)
          OR turn.ending IS NULL AND (e.attempt IS NOT NULL OR turnlog._is_live(turn.delivery_status)) THEN
        PERFORM turnlog._require_writer(turn, e.attempt, '{}');
    END IF;
    e.turn_id := turn.turn_id;
    -- What answers nothing that turnlog knows may still answer something in the reply before it.
    e.step := coalesce(
        (SELECT l.step FROM turnlog._last_message(e.task_id, e.turn_no) l
         WHERE e.role = 'tool' AND said.text IS NULL AND l.role IN ('assistant', 'tool')),
        turnlog._position_of(e.turn_no, e.seq));
    RETURN e;
END
$$;

-- Decides a message's turn and step. last is the event before it in the log.
CREATE FUNCTION turnlog._admit_message(
    e turnlog.trace_events, said turnlog.reading, head turnlog.task_heads, last turnlog.neighbour
) RETURNS turnlog.trace_events
LANGUAGE plpgsql AS $$
BEGIN
    e.role := CASE WHEN e.placement = 'opener' THEN 'user' ELSE said.role END;
    IF e.role = 'user' OR e.placement = 'lead-in' THEN
        e := turnlog._place_in_new_turn(e, head);
    ELSIF e.delivery IS NOT NULL THEN
        PERFORM turnlog._refuse_delivery();
    ELSIF e.role = 'assistant' THEN
        e := turnlog._place_reply(e, said, head, last);
    ELSE
        e := turnlog._place_input(e, said, head);
    END IF;
    IF said.has_calls OR said.has_item_ids THEN
        e := turnlog._note_reused_ids(e, said.parts, head.hidden);
        IF said.has_results AND e.role = 'assistant' THEN
            e.answers := turnlog._own_answers(e.seq, said.parts);
        END IF;
    END IF;
    IF e.role <> 'assistant' AND (e.seen IS NOT NULL OR said.signed) THEN -- a reply for the model alone is signed too
        e.seen := CASE WHEN said.signed THEN turnlog._what_was_seen(
            e, head, greatest(coalesce((turnlog._last_message(e.task_id, e.turn_no)).seq, last.seq), e.attempt)) END;
    END IF;
    RETURN e;
END
$$;
