-- A version hides a reply, not what its tools did. The turns between one and the turn that it follows are all hidden,
-- so each turn tells the model of the guarded calls among those. It does so in a message, which stays as it was sent.

CREATE FUNCTION turnlog._effect_of(call turnlog.calls) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    made turnlog.part := ((turnlog._reading_of(turnlog._event_at(call.task_id, call.seq))).parts)[call.part_no];
    result turnlog.trace_events := turnlog._event_at(call.task_id, call.result_seq);
    outputs json[] := ARRAY(SELECT p.output FROM unnest((turnlog._reading_of(result)).parts) p WHERE p.kind = 'result');
    output text := outputs[array_position(result.answers, turnlog._call_ref(call.seq, call.nth))] #>> '{}';
BEGIN
    RETURN format('- %s with %s: %s', call.name, left(made.text, 2000), CASE
        WHEN call.result_seq IS NULL THEN 'it was started, and its outcome is unknown'
        WHEN call.is_error THEN 'it returned the error ' || to_json(left(output, 2000))
        ELSE 'it returned ' || to_json(coalesce(left(output, 2000), '')) END);
END
$$;

-- The last guarded calls of the turns between two, latest first. What clear hid is no version of anything: the
-- conversation started again.
CREATE FUNCTION turnlog._hidden_effects(task text, follows int, of_turn int) RETURNS SETOF turnlog.calls
LANGUAGE plpgsql STABLE AS $$
DECLARE
    since int := (turnlog._turn_at(task, follows)).seq;
    call turnlog.calls;
BEGIN
    FOR call IN
        SELECT c.* FROM turnlog.calls c
        WHERE c.task_id = task AND c.seq > since AND c.dispatched_seq IS NOT NULL
          AND c.step <@ turnlog._whole_turns(follows + 1, of_turn - 1)
        ORDER BY c.seq DESC, c.nth DESC LIMIT 50
    LOOP
        CONTINUE WHEN (turnlog._last_flip(task, turnlog._turn_of(call.step))).data ->> 'cleared' IS NOT NULL;
        RETURN NEXT call;
    END LOOP;
END
$$;

-- A question that no worker will claim sets a timer for its note. But a writer that counts the events must get none
-- that it did not ask for.
CREATE FUNCTION turnlog._effects_timer(e turnlog.trace_events, hidden int8multirange) RETURNS timestamptz
LANGUAGE plpgsql AS $$
BEGIN
    IF e.role = 'user' AND e.delivery IS NULL AND e.expected_seq IS NULL THEN
        PERFORM FROM turnlog._hidden_effects(e.task_id, turnlog._last_standing(e.turn_no - 1, hidden), e.turn_no);
    END IF;
    RETURN CASE WHEN FOUND THEN clock_timestamp() END;
END
$$;

-- After a reply the note would be too late, and the model would have to answer it.
CREATE FUNCTION turnlog._tell_hidden_effects(turn turnlog.turns, for_tenant text) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    task text := turn.task_id;
    retry_key text := 'turnlog.effects:' || turn.seq;
    call turnlog.calls;
    effects text[];
    sources int[];
BEGIN
    IF (turnlog._keyed_event(task, retry_key, NULL)).seq IS NOT NULL
       OR (turnlog._last_message(task, turn.turn_no)).role IN ('assistant', 'tool') THEN
        RETURN;
    END IF;
    FOR call IN SELECT * FROM turnlog._hidden_effects(task, turn.follows, turn.turn_no) LOOP
        effects := turnlog._effect_of(call) || effects;
        sources := sources || call.seq || call.result_seq;
    END LOOP;
    IF effects IS NOT NULL THEN
        PERFORM turnlog.append_event(task, 'message', json_build_object('role', 'user', 'content',
            E'In another version of this conversation, which is no longer shown, these tools already ran. '
            'Their effects stand, so do not repeat them unless the user asks for that again.\n'
            || array_to_string(effects, E'\n')), turn.turn_id, retry_key,
            meta => json_build_object('audience', 'model', 'effects_of', array_remove(sources, NULL)),
            tenant => for_tenant);
    END IF;
END
$$;

-- The messages that tell of this one's calls or results.
CREATE FUNCTION turnlog._tellings_of(message turnlog.trace_events) RETURNS int[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    task text := message.task_id;
BEGIN
    RETURN ARRAY(
        SELECT e.seq FROM turnlog.trace_events e
        WHERE e.task_id = task AND e.seq > message.seq AND CASE WHEN starts_with(e.event_id, 'turnlog.effects:')
            THEN (e.meta -> 'effects_of')::jsonb @> to_jsonb(message.seq) END);
END
$$;
