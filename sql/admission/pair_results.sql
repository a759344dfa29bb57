-- The open call that a result answers. Its own turn's and attempt's calls come first, then the latest reply's.
-- Within a reply, calls that share an id are answered in order. taken holds those that its message has answered.
CREATE FUNCTION turnlog._call_with_id(e turnlog.trace_events, id text, hidden int8multirange, taken bigint[])
RETURNS turnlog.calls
LANGUAGE plpgsql STABLE AS $$
DECLARE
    wanted bigint := turnlog._id_key(id);
    call turnlog.calls;
    best turnlog.calls;
BEGIN
    FOR call IN SELECT c.* FROM turnlog.calls c WHERE c.task_id = e.task_id AND c.key = wanted AND c.result_seq IS NULL
                ORDER BY c.result_seq -- picks calls_by_id, whatever the statistics
    LOOP
        CONTINUE WHEN call.step <@ hidden AND turnlog._turn_of(call.step) <> e.turn_no -- a switch may show it again
            OR turnlog._call_ref(call.seq, call.nth) = ANY (taken);
        IF best.seq IS NULL THEN
            best := call;
        ELSIF turnlog._call_precedence(e, call) > turnlog._call_precedence(e, best) THEN
            best := call;
        END IF;
    END LOOP;
    RETURN best;
END
$$;

CREATE FUNCTION turnlog._call_precedence(e turnlog.trace_events, call turnlog.calls) RETURNS bigint[]
LANGUAGE sql STABLE AS $$ -- a string, or Citus would see a cycle
    SELECT ARRAY[
        (turnlog._turn_of((call).step) = (e).turn_no)::int,
        ((call).attempt IS NOT DISTINCT FROM (e).attempt AND (e).attempt IS NOT NULL)::int,
        (call).step,
        CASE WHEN (turnlog._traits((e).format)).replies_are_items THEN -(call).seq ELSE (call).seq END,
        -(call).nth]
$$;

-- For a result that its id does not pair: the call that it names by alias or, where ids are optional, the first open
-- one of its name in the turn's latest reply, else the first there.
CREATE FUNCTION turnlog._call_without_id(
    e turnlog.trace_events, result turnlog.part, hidden int8multirange, taken bigint[]
) RETURNS turnlog.calls
LANGUAGE plpgsql STABLE AS $$
DECLARE
    aliased record := turnlog._aliased_call(result.id);
    call turnlog.calls;
BEGIN
    IF aliased.seq IS NOT NULL THEN
        -- A handle still has its call's key after an export and import, which changes every seq.
        SELECT c.* INTO call FROM turnlog.calls c
        WHERE c.task_id = e.task_id AND c.key = aliased.key AND c.result_seq IS NULL
          AND (NOT c.step <@ hidden OR turnlog._turn_of(c.step) = e.turn_no)
          AND (turnlog._call_ref(c.seq, c.nth) = ANY (taken)) IS NOT TRUE
        ORDER BY c.seq = aliased.seq DESC, c.step DESC, c.part_no = aliased.part_no DESC, c.seq, c.nth LIMIT 1;
        IF FOUND THEN
            RETURN call;
        END IF;
        SELECT c.* INTO call FROM turnlog.calls c
        WHERE c.task_id = e.task_id AND c.seq = aliased.seq AND c.part_no = aliased.part_no AND c.result_seq IS NULL
          AND (NOT c.step <@ hidden OR turnlog._turn_of(c.step) = e.turn_no)
          AND (turnlog._call_ref(c.seq, c.nth) = ANY (taken)) IS NOT TRUE;
    ELSIF result.name IS NOT NULL THEN
        SELECT c.* INTO call FROM turnlog.calls c
        WHERE c.task_id = e.task_id AND c.step >= 0 AND c.result_seq IS NULL AND NOT c.step <@ hidden
          AND (result.id IS NULL OR c.key = turnlog._id_key(NULL))
          AND (c.name = result.name OR turnlog._turn_of(c.step) = e.turn_no)
          AND (turnlog._call_ref(c.seq, c.nth) = ANY (taken)) IS NOT TRUE
        ORDER BY c.name = result.name DESC, turnlog._turn_of(c.step) = e.turn_no DESC, c.step DESC, c.seq, c.nth
        LIMIT 1;
    END IF;
    RETURN call;
END
$$;

-- A result for another turn's call takes its message there, which the message's other results must agree with.
-- But one that names its turn or attempt, and repeats a result there, answers nothing.
CREATE FUNCTION turnlog._may_move(e turnlog.trace_events, call turnlog.calls, has_paired boolean) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF (e.turn_id IS NOT NULL OR e.attempt IS NOT NULL) AND EXISTS (
        SELECT FROM turnlog.calls c
        WHERE c.task_id = e.task_id AND c.key = call.key AND turnlog._turn_of(c.step) = e.turn_no
    ) THEN
        RETURN false;
    ELSIF has_paired OR e.role <> 'tool' THEN
        PERFORM turnlog._refuse('invalid_input',
            'the results in one message answer calls of different turns: append them separately');
    END IF;
    RETURN true;
END
$$;

-- Stamps the call that each result answers, and gives the message its calls' step. A message cannot go there if its
-- calls are of two steps, or if it has words of the user's that would then come before what the user saw first.
-- It is then a guest: a step of its own, whose results are moved while reading.
CREATE FUNCTION turnlog._pair_results(e turnlog.trace_events, said turnlog.reading, hidden int8multirange)
RETURNS turnlog.trace_events
LANGUAGE plpgsql STABLE AS $$
DECLARE
    part turnlog.part;
    call turnlog.calls;
    answers bigint[];
    is_guest boolean;
    is_awaited boolean;
BEGIN
    FOREACH part IN ARRAY said.parts LOOP
        CONTINUE WHEN part.kind <> 'result';
        call := CASE WHEN part.id IS NOT NULL THEN turnlog._call_with_id(e, part.id, hidden, answers) END;
        IF call.seq IS NULL THEN
            call := turnlog._call_without_id(e, part, hidden, answers);
        END IF;
        IF turnlog._turn_of(call.step) <> e.turn_no THEN
            call := CASE WHEN turnlog._may_move(e, call, e.step IS NOT NULL) THEN call END;
            e.turn_no := coalesce(turnlog._turn_of(call.step), e.turn_no);
        END IF;
        answers := answers || turnlog._call_ref(call.seq, call.nth);
        is_guest := is_guest OR e.step <> call.step;
        e.step := coalesce(call.step, e.step);
        IF part.pending OR call.pauses THEN
            e.continues := true;
        END IF;
        is_awaited := is_awaited OR coalesce(call.asked_seq, call.dispatched_seq) IS NOT NULL;
    END LOOP;
    e.answers := CASE WHEN e.step IS NOT NULL THEN answers END;
    IF said.text IS NOT NULL AND is_guest IS NOT TRUE AND e.step IS NOT NULL THEN
        is_guest := upper(turnlog._step_span(e.task_id, e.step)) < turnlog._position_of(e.turn_no + 1);
    END IF;
    IF is_guest THEN
        e.step := turnlog._position_of(e.turn_no, e.seq);
    END IF;
    IF is_awaited THEN
        RETURN turnlog._requeued_if_settled(
            e, ARRAY(SELECT ref FROM unnest(turnlog._answers_of(answers, said))), hidden);
    END IF;
    RETURN e;
END
$$;

-- A response has the results of the calls that its provider ran itself. This is the call that each answers.
CREATE FUNCTION turnlog._own_answers(seq int, parts turnlog.part[]) RETURNS bigint[]
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    part turnlog.part;
    open_ids text[] := '{}';
    nth int;
    answers bigint[];
BEGIN
    FOREACH part IN ARRAY parts LOOP
        IF part.kind = 'call' THEN
            open_ids := open_ids || part.id;
        ELSIF part.kind = 'result' THEN
            nth := array_position(open_ids, coalesce(part.id, ''));
            answers := answers || turnlog._call_ref(seq, nth);
            IF nth IS NOT NULL THEN
                open_ids[nth] := NULL;
            END IF;
        END IF;
    END LOOP;
    RETURN answers;
END
$$;

-- Stamps the calls and the item ids that repeat one which the conversation, or this very message, already has.
-- A hidden turn after its own counts, because a switch may show the two together.
CREATE FUNCTION turnlog._note_reused_ids(e turnlog.trace_events, parts turnlog.part[], hidden int8multirange)
RETURNS turnlog.trace_events
LANGUAGE plpgsql STABLE AS $$
DECLARE
    part turnlog.part;
    wanted bigint;
    calls bigint[] := '{}';
    items bigint[] := '{}';
BEGIN
    FOREACH part IN ARRAY parts LOOP
        IF part.kind = 'call' THEN
            wanted := turnlog._id_key(part.id);
            PERFORM FROM turnlog.calls c
            WHERE c.task_id = e.task_id AND c.key = wanted AND (NOT c.step <@ hidden OR c.step > e.step)
            ORDER BY c.result_seq LIMIT 1;
            IF (FOUND OR wanted = ANY (calls)) AND part.id IS NOT NULL THEN
                e.reused := e.reused || cardinality(calls) + 1;
            END IF;
            calls := calls || wanted;
        END IF;
        IF part.item_id IS NOT NULL THEN
            wanted := turnlog._id_key(part.item_id);
            PERFORM FROM turnlog.wire_ids w
            WHERE w.task_id = e.task_id AND w.key = wanted AND (NOT w.step <@ hidden OR w.step > e.step) LIMIT 1;
            IF FOUND OR wanted = ANY (items) THEN
                e.reused_items := e.reused_items || cardinality(items) + 1;
            END IF;
            items := items || wanted;
        END IF;
    END LOOP;
    RETURN e;
END
$$;
