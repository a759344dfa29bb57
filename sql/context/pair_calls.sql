-- Rendering, stage 2: each call of a step gets exactly one result, where the format wants it.

-- A result that matches its call's id, name and sort of tool.
CREATE FUNCTION turnlog._answering(call turnlog.part, result turnlog.part) RETURNS turnlog.part
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    IF result.native THEN
        -- A plain function's result can answer a search for tools too.
        IF result.variant IS DISTINCT FROM call.variant
           AND (result.variant, call.variant) IS DISTINCT FROM (NULL, 'tool_search') THEN
            result.raw := NULL;
            result.original := NULL;
            result.native := false;
        END IF;
        result.changed := result.changed OR result.id <> call.id OR turnlog._is_alias(result.id) AND call.id IS NULL
            OR (call.changed OR NOT call.native) AND (result.id IS DISTINCT FROM call.id OR result.name <> call.name);
    END IF;
    result.id := call.id;
    result.name := call.name;
    result.variant := call.variant;
    RETURN result;
END
$$;

-- A step's parts after an event has moved some of its calls. From the request for approval until it is dispatched,
-- a call is known not to have run.
CREATE FUNCTION turnlog._with_stand_ins(parts turnlog.part[], moved bigint[], event_type text) RETURNS turnlog.part[]
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    part turnlog.part;
BEGIN
    FOR n IN 1..cardinality(parts) LOOP
        part := parts[n];
        CONTINUE WHEN (part.kind = 'call' AND part.ref = ANY (moved)) IS NOT TRUE;
        part.output := CASE event_type
            WHEN 'approval_requested' THEN '"This tool call has not run. It needs approval, which has not been given."'
            WHEN 'call_handed_off' THEN '"This tool call is still running. Its result will come later."'
            WHEN 'call_approved' THEN '"This tool call has not run. It was approved, but has not been started."' END;
        parts[n] := part;
    END LOOP;
    RETURN parts;
END
$$;

CREATE FUNCTION turnlog._stand_in(call turnlog.part) RETURNS turnlog.part
LANGUAGE plpgsql STABLE AS $$
DECLARE
    result turnlog.part := turnlog._new_part('tool', 'result', is_error => true, output => coalesce(
        call.output, '"No result was recorded for this tool call. Its outcome is unknown, and it may have run."'));
BEGIN
    result.ref := call.ref;
    result.repair := CASE WHEN call.output IS NULL THEN 'no_result' ELSE 'no_result_yet' END;
    RETURN turnlog._answering(call, result);
END
$$;

-- Puts each result after its call's message, and a fixed one where there is none. Results that the format accepts
-- where they are stay there. Only those can have interim results before the last.
CREATE FUNCTION turnlog._in_call_order(parts turnlog.part[], rules turnlog.format_traits) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(
        WITH counted AS (
            SELECT p AS part, p.ord, p.ref, p.kind, p.role, p.native IS TRUE AS native, p.pending,
                   max(p.ord) FILTER (WHERE p.role = 'assistant') OVER (PARTITION BY p.message) AS message_end,
                   count(*) FILTER (WHERE p.role <> 'assistant' AND p.kind <> 'void') OVER (ORDER BY p.ord) AS inputs,
                   count(*) FILTER (WHERE p.role = 'user') OVER (ORDER BY p.ord) AS user_parts
            FROM unnest(parts) p
        ), numbered AS (
            -- The assistant's parts in a row, and the inputs that come next, are one round.
            SELECT *, max(inputs) FILTER (WHERE role = 'assistant') OVER (ORDER BY ord) AS round FROM counted
        ), exchanges AS (
            -- A row for each call. is_own: it and its results are native, and no user has spoken before them.
            -- is_prompt: its first result came in its own round.
            SELECT ref, (array_agg(part) FILTER (WHERE kind = 'call'))[1] AS call,
                   min(message_end) FILTER (WHERE kind = 'call') AS message_end,
                   max(ord) FILTER (WHERE kind = 'result') AS last_result,
                   bool_and(native AND user_parts = 0) AS is_own,
                   min(round) FILTER (WHERE kind = 'result') = min(round) FILTER (WHERE kind = 'call') AS is_prompt
            FROM numbered WHERE ref IS NOT NULL GROUP BY ref
        ), judged AS (
            -- stays: its results remain where they were stored.
            SELECT *, rules.results_may_wait AND CASE WHEN rules.replies_are_items THEN is_own
                                                      ELSE bool_and((is_own AND is_prompt) IS TRUE) OVER () END AS stays
            FROM exchanges
        )
        SELECT part FROM (
            -- At one place, rank puts the message's own part first, then its results, then any stand-ins.
            SELECT n.part,
                   CASE WHEN n.kind <> 'result' OR j.stays IS NOT FALSE THEN n.ord ELSE j.message_end END AS place,
                   (n.kind = 'result')::int AS rank, n.ref, n.ord
            FROM numbered n LEFT JOIN judged j USING (ref)
            WHERE n.kind <> 'result' OR j.stays IS NOT FALSE OR n.ord = j.last_result
            UNION ALL
            SELECT turnlog._stand_in(call), message_end, CASE WHEN rules.results_together THEN 1 ELSE 2 END, ref, 0
            FROM judged WHERE last_result IS NULL AND ((call).native AND (call).pending) IS NOT TRUE
        ) AS placed
        ORDER BY place, rank, CASE WHEN rules.results_together THEN ref END, ord, ref);
END
$$;

-- Whether the first input of a step is one of the format's own messages, and has all the results, under their own ids.
CREATE FUNCTION turnlog._is_answered_at_once(parts turnlog.part[]) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        SELECT bool_and((p.native AND p.changed IS NOT TRUE AND p.message = first_input) IS TRUE)
        FROM unnest(parts) p,
             (SELECT i.message AS first_input FROM unnest(parts) i WHERE i.role <> 'assistant' ORDER BY i.ord LIMIT 1) i
        WHERE p.kind = 'result');
END
$$;

-- Whether a part would keep two messages of the user's apart, were it all that a reply has.
CREATE FUNCTION turnlog._takes_a_turn(part turnlog.part) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN (part).role <> 'assistant' OR (part).kind NOT IN ('text', 'reasoning', 'media')
    OR (part).kind = 'text' AND NOT turnlog._is_blank((part).text);

-- Matches each result to its call and leaves out those that have none, unless the step refers to items that only
-- the provider holds. The step is put in order if anything stands between a call and its result, or one is missing.
-- Returns NULL if nothing is left of it.
CREATE FUNCTION turnlog._pair_calls(parts turnlog.part[], rules turnlog.format_traits) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    part turnlog.part;
    calls turnlog.part[] := '{}';
    refs bigint[] := '{}';
    asking bigint; -- the message whose calls are waiting
    waiting int := 0;
    answered bigint; -- the call that the latest result answered
    is_disordered boolean;
    refers boolean; -- to an item that only the provider holds, which may be the call of a result here
    has_content boolean;
    paired turnlog.part[] := '{}';
BEGIN
    FOREACH part IN ARRAY parts LOOP
        IF part.kind = 'result' THEN
            IF part.ref = ANY (refs) THEN
                part := turnlog._answering(calls[array_position(refs, part.ref)], part);
                waiting := waiting - (part.pending IS NOT TRUE)::int;
                is_disordered := is_disordered OR part.pending
                    OR rules.results_together AND part.ref < answered;
                answered := part.ref;
            ELSE
                CONTINUE WHEN (refers AND part.ref IS NULL AND part.raw IS NOT NULL) IS NOT TRUE;
            END IF;
        ELSIF part.kind <> 'void' THEN
            is_disordered := is_disordered OR waiting > 0 AND part.message <> asking;
            refers := refers OR part.variant = 'reference';
            IF part.kind = 'call' THEN
                calls := calls || part;
                refs := refs || part.ref;
                waiting := waiting + 1;
                asking := part.message;
            END IF;
        END IF;
        has_content := has_content OR part.kind <> 'void'
            AND (NOT rules.alternates OR turnlog._takes_a_turn(part));
        part.ord := cardinality(paired) + 1;
        paired := paired || part;
    END LOOP;
    RETURN CASE
        WHEN waiting > 0 OR is_disordered AND NOT (rules.results_together AND turnlog._is_answered_at_once(paired))
            THEN turnlog._in_call_order(paired, rules)
        WHEN has_content THEN paired END;
END
$$;
