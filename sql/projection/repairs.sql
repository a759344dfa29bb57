-- Why a step cannot simply be sent as stored. A step with an open call has no row here: turnlog.calls says so.
--
--   flawed     a message that its own format may refuse, alone or beside its neighbours; or a reply that was paused,
--              or has void calls
--   instruction  the same, of a message for the model alone; or a note, which has no text in the transcript
--   stranded   a message that ends in reasoning, until the output that it led to arrives
--   guest      a result for this step stands in a later one; see pair_results
--   stream     streamed text, until a message completes it
--   failure    the model gets a line in place of the user's notice
--   marks      a message with cache marks, which only the newest few keep
--   digest, restart   a provider's own summary of all before it; see context/digests.sql
--   retracted, redacted, discarded   the message, stream or notice is hidden

CREATE FUNCTION turnlog._hides(reason text) RETURNS boolean
LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN reason IN ('retracted', 'redacted', 'discarded');

-- The cheap test before is_misplaced. It passes over the two commonest messages: one that begins a step after turn 0,
-- and a lone result for the first call of the message that began its step.
CREATE FUNCTION turnlog._may_be_misplaced(step bigint, seq int, answers bigint[], has_results boolean) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN CASE WHEN has_results THEN answers IS DISTINCT FROM ARRAY[turnlog._call_ref(turnlog._slot_of(step), 1)]
            ELSE step < turnlog._position_of(1) OR turnlog._slot_of(step) <> seq END;

-- Whether a message that is sound in itself is out of place where admission has put it.
CREATE FUNCTION turnlog._is_misplaced(e turnlog.trace_events, said turnlog.reading) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
DECLARE
    rules turnlog.format_traits := turnlog._traits(e.format);
    first turnlog.part := said.parts[1];
    joins boolean := e.step <> turnlog._position_of(e.turn_no, e.seq);
BEGIN
    IF e.reused_items IS NOT NULL THEN
        RETURN true;
    ELSIF said.has_results THEN
        RETURN e.answers IS NULL OR array_position(e.answers, NULL) IS NOT NULL OR NOT joins
            OR rules.results_together AND turnlog._ref_nth(e.answers[1]) > 1;
    ELSIF e.role = 'assistant' THEN
        RETURN e.turn_no = 0 -- it may be what a context begins with
            OR e.reused IS NOT NULL AND (joins OR NOT rules.reuses_ids OR e.reused <> '{1}')
            OR joins AND (NOT rules.replies_are_items OR first.item_id IS NULL AND first.kind IS DISTINCT FROM 'call');
    END IF;
    RETURN false;
END
$$;

CREATE FUNCTION turnlog._repair(e turnlog.trace_events, reason text, step bigint, seq int, marks int[] DEFAULT NULL)
RETURNS turnlog.repairs
LANGUAGE sql IMMUTABLE
RETURN ROW(step, seq, (e).seq, (e).task_id, reason, marks)::turnlog.repairs;

-- The rows that an event adds.
CREATE FUNCTION turnlog._repairs_of(e turnlog.trace_events, said turnlog.reading) RETURNS turnlog.repairs[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    needed turnlog.repairs[] := '{}';
BEGIN
    IF e.event_type IN ('retracted', 'redacted') AND e.step IS NOT NULL THEN
        RETURN ARRAY[turnlog._repair(e, e.event_type, e.step, e.target_seq)];
    ELSIF e.row_status = 'discarded' THEN
        RETURN ARRAY[turnlog._repair(e, 'discarded', e.row_position, turnlog._slot_of(e.row_position))];
    ELSIF e.role IS NULL AND e.step IS NOT NULL AND e.answers IS NULL THEN
        RETURN ARRAY[turnlog._repair(e, CASE WHEN e.ending IS NULL THEN 'stream' ELSE 'failure' END, e.step, e.seq)];
    ELSIF e.role IS NOT NULL AND e.row_status = 'retracted' THEN
        RETURN ARRAY[turnlog._repair(e, 'retracted', e.step, e.seq)];
    ELSIF said.role IS NULL THEN
        RETURN needed;
    END IF;
    IF said.flawed OR e.placement = 'opener' OR turnlog._is_misplaced(e, said) THEN
        needed := needed || turnlog._repair(e, CASE WHEN said.role = 'system' THEN 'instruction' ELSE 'flawed' END,
                                            e.step, e.seq);
    END IF;
    IF said.digest IS NOT NULL THEN
        needed := needed || turnlog._repair(e, said.digest, e.step, e.seq);
    END IF;
    IF said.stranded THEN
        needed := needed || turnlog._repair(e, 'stranded', e.step, e.seq);
    END IF;
    IF said.marks IS NOT NULL THEN
        needed := needed || turnlog._repair(e, 'marks', e.step, e.seq, said.marks);
    END IF;
    IF e.answers IS NOT NULL AND e.role <> 'assistant' AND e.step = turnlog._position_of(e.turn_no, e.seq) THEN
        needed := needed || ARRAY(
            SELECT DISTINCT turnlog._repair(e, 'guest', (turnlog._event_at(e.task_id, turnlog._ref_seq(ref))).step,
                e.seq)
            FROM unnest(e.answers) AS ref WHERE ref IS NOT NULL);
    END IF;
    RETURN needed;
END
$$;

-- The repairs that a reply makes needless, by step and reason: the stream that it completes, and reasoning that was
-- stranded before it in its step.
CREATE FUNCTION turnlog._mended_by(e turnlog.trace_events) RETURNS turnlog.repairs[]
LANGUAGE sql IMMUTABLE AS $$ -- a string, or Citus would see a cycle
    SELECT CASE WHEN (e).role = 'assistant' THEN
        CASE WHEN (e).row_status IS NOT NULL THEN ARRAY[turnlog._repair(e, 'stream', (e).row_position, NULL)] END
        || CASE WHEN turnlog._slot_of((e).step) <> (e).seq
            THEN ARRAY[turnlog._repair(e, 'stranded', (e).step, NULL)] END
    END
$$;

CREATE FUNCTION turnlog._project_repairs(e turnlog.trace_events, said turnlog.reading) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    repair turnlog.repairs;
BEGIN
    FOREACH repair IN ARRAY coalesce(turnlog._mended_by(e), '{}') LOOP
        DELETE FROM turnlog.repairs r WHERE r.task_id = e.task_id AND r.step = repair.step AND r.reason = repair.reason;
    END LOOP;
    IF e.event_type = 'redacted' THEN -- what was read from its payload goes with that
        DELETE FROM turnlog.repairs r
        WHERE r.task_id = e.task_id AND r.seq = e.target_seq
          AND r.reason IN ('flawed', 'instruction', 'stranded', 'marks', 'guest', 'digest', 'restart')
          AND r.step BETWEEN turnlog._position_of(e.turn_no) AND e.step;
    END IF;
    FOREACH repair IN ARRAY turnlog._repairs_of(e, said) LOOP
        INSERT INTO turnlog.repairs VALUES (repair.*) ON CONFLICT DO NOTHING;
    END LOOP;
    RETURN true;
END
$$;
