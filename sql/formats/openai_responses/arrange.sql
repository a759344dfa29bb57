-- Reasoning with an id needs the very item that was made after it, under that item's id. Any needs some output next.
CREATE FUNCTION turnlog._openai_responses_is_followed(reasoning turnlog.part, next turnlog.part) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN ((next).role = 'assistant' AND (next).native AND (next).kind <> 'void' AND (
    (reasoning).item_id IS NULL
    OR (next).item_id IS NOT NULL
    OR (next).kind NOT IN ('text', 'media') AND (next).changed IS NOT TRUE)) IS TRUE;

-- Voids reasoning that has lost its output, and a computer call with no screenshot, which nothing else can answer.
CREATE FUNCTION turnlog._openai_responses_void_stranded(parts turnlog.part[]) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    part turnlog.part;
    next turnlog.part;
    unanswerable bigint[];
BEGIN
    FOR n IN REVERSE cardinality(parts)..1 LOOP
        part := parts[n];
        IF part.kind = 'result' AND part.variant = 'computer' AND part.raw IS NULL THEN
            unanswerable := unanswerable || part.ref;
        END IF;
        IF part.ref = ANY (unanswerable)
           OR part.kind = 'reasoning'
              AND (part.raw IS NULL OR NOT turnlog._openai_responses_is_followed(part, next)) THEN
            part.kind := 'void';
            parts[n] := part;
        END IF;
        next := part;
    END LOOP;
    RETURN parts;
END
$$;

-- A program stays if it has its output or, at the end, results to resume from. The calls that it made go with it.
-- A compaction trigger stays only as the last item.
CREATE FUNCTION turnlog._openai_responses_without_abandoned(parts turnlog.part[], at_end boolean) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(
        WITH numbered AS (
            SELECT p AS part, p.kind, p.id, p.caller, p.ref, p.variant, row_number() OVER () AS n FROM unnest(parts) p
        ), programs AS (
            SELECT id FROM numbered WHERE kind = 'hosted_call' AND (
                id IN (SELECT id FROM numbered WHERE kind = 'hosted_result')
                OR at_end AND id IN (SELECT caller FROM numbered WHERE caller IS NOT NULL))
        )
        SELECT CASE WHEN kind LIKE 'hosted%' AND (id IN (SELECT id FROM programs)) IS NOT TRUE
                      OR ref IN (SELECT ref FROM numbered
                                 WHERE caller IS NOT NULL AND caller NOT IN (SELECT id FROM programs))
                    THEN turnlog._void_part((part).role) ELSE part END
        FROM numbered WHERE variant IS DISTINCT FROM 'trigger' OR at_end AND n = cardinality(parts)
        ORDER BY n);
END
$$;

-- An item's id is valid only behind the reasoning that it was made with. So after a gap in a reply, none is kept
-- until there is reasoning again.
CREATE FUNCTION turnlog._openai_responses_without_loose_ids(parts turnlog.part[]) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    part turnlog.part;
    after_gap boolean;
    kept turnlog.part[] := '{}';
BEGIN
    FOREACH part IN ARRAY parts LOOP
        IF part.role <> 'assistant' OR part.kind = 'reasoning' THEN
            after_gap := false;
        ELSIF part.kind = 'void' THEN
            after_gap := true;
        ELSIF after_gap AND part.item_id IS NOT NULL THEN
            part := turnlog._without_item_id(part);
        END IF;
        kept := kept || part;
    END LOOP;
    RETURN kept;
END
$$;

-- Only this format's own items have rules to keep.
CREATE FUNCTION turnlog._openai_responses_arrange(parts turnlog.part[], at_start boolean, at_end boolean)
RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    part turnlog.part;
    has_own boolean;
BEGIN
    FOREACH part IN ARRAY parts LOOP
        CONTINUE WHEN part.native IS NOT TRUE;
        has_own := true;
        IF part.kind LIKE 'hosted%' OR part.caller IS NOT NULL OR part.variant = 'trigger' THEN
            parts := turnlog._openai_responses_without_abandoned(parts, at_end);
            EXIT;
        END IF;
    END LOOP;
    RETURN CASE WHEN has_own AND cardinality(parts) > 0
        THEN turnlog._openai_responses_without_loose_ids(turnlog._openai_responses_void_stranded(parts)) ELSE parts END;
END
$$;
