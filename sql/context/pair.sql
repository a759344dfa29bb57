-- A call as the model sees it: under an alias, if its own id cannot be used.
CREATE FUNCTION turnlog.shown_call(call turnlog.part, renamed boolean) RETURNS turnlog.part
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF renamed THEN
        call.id := turnlog.call_alias(turnlog.id_key('call', call.id), call.ref);
        call.changed := true;
    END IF;
    RETURN call;
END
$$;

-- A result that matches its call's id and sort of tool. With no result, the fixed one.
CREATE FUNCTION turnlog.shown_result(call turnlog.part, result turnlog.part) RETURNS turnlog.part
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    IF result.kind IS NULL THEN
        result := turnlog.new_part('tool', 'result', 'r', is_error => true,
            words => 'No result was recorded for this tool call. Its outcome is unknown, and it may have run.');
        result.ref := call.ref;
    END IF;
    IF coalesce(nullif(result.variant, 'interim'), '')
       NOT IN (coalesce(call.variant, ''), coalesce(nullif(call.variant, 'tool_search'), '')) THEN
        result.raw := NULL;
        result.item := NULL;
    END IF;
    result.changed := result.changed OR result.id <> call.id;
    result.id := call.id;
    result.variant := call.variant;
    RETURN result;
END
$$;

-- True if pair_calls would change nothing: each message's few calls are plain ones, and their results come next.
CREATE FUNCTION turnlog.is_paired(parts turnlog.part[]) RETURNS boolean
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    part turnlog.part;
    previous turnlog.part;
    refs bigint[] := '{}'; -- of the calls that are open
    ids text[] := '{}';
BEGIN
    FOREACH part IN ARRAY parts LOOP
        IF part.kind = 'call' AND (refs = '{}' OR previous.kind = 'call' AND previous.message = part.message)
           AND part.renamed IS NOT TRUE AND part.variant IS NULL AND part.id <> ALL (ids) AND cardinality(ids) < 64 THEN
            refs := refs || part.ref;
            ids := ids || part.id;
        ELSIF part.kind = 'result' AND part.variant IS NULL AND part.id = ids[array_position(refs, part.ref)] THEN
            refs := array_remove(refs, part.ref);
            ids := array_remove(ids, part.id);
        ELSIF part.kind IN ('call', 'result') OR refs <> '{}' THEN
            RETURN false;
        END IF;
        previous := part;
    END LOOP;
    RETURN refs = '{}';
END
$$;

-- Gives each call exactly one result, where the format wants it, and leaves out results that have no call.
-- A history that the format accepts as it is keeps its order.
CREATE FUNCTION turnlog.pair_calls(parts turnlog.part[], results_follow text) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF turnlog.is_paired(parts) THEN
        RETURN parts;
    END IF;
    RETURN ARRAY(
        WITH numbered AS (
            SELECT p AS part, p.ord, p.ref, p.id, p.kind, p.role, p.item IS NOT NULL AS native,
                   max(p.ord) FILTER (WHERE p.role = 'assistant') OVER (PARTITION BY p.message) AS message_end,
                   count(*) FILTER (WHERE p.role <> 'assistant') OVER (ORDER BY p.ord) AS run,
                   count(*) FILTER (WHERE p.role = 'user') OVER (ORDER BY p.ord) AS users_before,
                   bool_or(p.variant = 'reference') OVER () AS refers
            FROM unnest(parts) p
        ), exchanges AS (
            SELECT ref, array_agg(part ORDER BY ord) FILTER (WHERE kind = 'result') AS results,
                   bool_and(native) AS native, min(users_before) = max(users_before) AS unbroken,
                   min(run) FILTER (WHERE kind = 'result') AS result_run,
                   (array_agg(part) FILTER (WHERE kind = 'call'))[1] AS call,
                   min(run) FILTER (WHERE kind = 'call') AS run,
                   min(message_end) FILTER (WHERE kind = 'call') AS message_end
            FROM numbered WHERE ref IS NOT NULL GROUP BY ref HAVING bool_or(kind = 'call')
        ), anchored AS (
            -- Results follow their call's message, or a whole run of messages that is answered in full and at once.
            SELECT *, CASE WHEN results_follow = 'run' AND bool_and(native AND results IS NOT NULL) OVER same_run
                                AND min(result_run) OVER same_run = run + 1
                           THEN min((results[1]).ord) OVER same_run - 1 ELSE message_end END AS anchor
            FROM exchanges WINDOW same_run AS (PARTITION BY run)
        ), named AS (
            SELECT results, native, unbroken, anchor, turnlog.shown_call(call,
                       (call).renamed OR row_number() OVER (PARTITION BY anchor, (call).id ORDER BY ref) > 1) AS call
            FROM anchored
        )
        SELECT part FROM (
            SELECT part, ord AS place, 0 AS rank, 0 AS tie FROM numbered
            -- A result with no call may answer one that the provider holds, and that the turn only refers to.
            WHERE kind NOT IN ('call', 'result') OR ref IS NULL AND native AND (part).raw IS NOT NULL AND refers
            UNION ALL
            SELECT call, (call).ord, 0, 0 FROM named
            UNION ALL
            SELECT turnlog.shown_result(call, NULL), anchor, 2, (call).ord FROM named
            WHERE results IS NULL AND NOT (native AND (call).mark = 'A') -- an async call may stay open
            UNION ALL
            -- Only a native interim result has successors. They stay where they are; another format gets the last.
            SELECT turnlog.shown_result(call, results[n]),
                   CASE WHEN native AND (results_follow = 'nothing' AND unbroken OR n > 1) THEN (results[n]).ord
                        ELSE anchor END,
                   1, (results[n]).ord
            FROM named, generate_subscripts(results, 1) AS n
            WHERE n = cardinality(results) OR native AND (results[n]).variant = 'interim'
        ) placed ORDER BY place, rank, tie);
END
$$;
