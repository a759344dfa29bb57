-- Leaves out empty blocks, unsigned thinking, blank replies, and hosted calls that can no longer get their result.
CREATE FUNCTION turnlog.anthropic_sendable(parts turnlog.part[], at_end boolean) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    one turnlog.part;
    doubtful boolean := false;
BEGIN
    FOREACH one IN ARRAY parts LOOP
        doubtful := doubtful OR one.kind IN ('hosted_call', 'hosted_result', 'reasoning')
            OR one.kind = 'text' AND turnlog.is_blank(one.text);
    END LOOP;
    IF NOT doubtful THEN
        RETURN parts;
    END IF;
    RETURN ARRAY(
        WITH numbered AS (
            SELECT p AS part, p.role, p.kind, p.id, p.text, p.mark, p.message, row_number() OVER in_order AS n,
                   -- A hosted call may stay open only while the user sends nothing but results.
                   count(*) FILTER (WHERE p.role IN ('user', 'system')) OVER in_order AS stretch
            FROM unnest(parts) p WINDOW in_order AS (ROWS UNBOUNDED PRECEDING)
        ), judged AS (
            SELECT *, max(stretch) OVER () AS last_stretch,
                   min(n) FILTER (WHERE kind = 'hosted_call') OVER exchange AS call_n,
                   min(n) FILTER (WHERE kind = 'hosted_result') OVER exchange AS result_n
            FROM numbered WINDOW exchange AS (PARTITION BY stretch, id)
        ), kept AS (
            SELECT *, bool_or(kind NOT IN ('text', 'reasoning') OR kind = 'text' AND NOT turnlog.is_blank(text))
                          OVER (PARTITION BY message, role) AS has_substance
            FROM judged
            WHERE CASE kind
                WHEN 'hosted_call' THEN n = call_n AND coalesce(result_n > n, at_end AND stretch = last_stretch)
                WHEN 'hosted_result' THEN n = result_n AND call_n < n
                WHEN 'reasoning' THEN mark = 'K'
                ELSE true END
        )
        SELECT part FROM kept
        WHERE kind <> 'text' OR (has_substance AND text <> '') OR (role = 'user' AND NOT has_substance)
        ORDER BY n);
END
$$;

-- Turn 0's instructions become the top-level "system". A later one stays only between a user turn and a reply or the
-- end. Where it cannot, it is sent as user text; a native one that no reply follows is left out.
CREATE FUNCTION turnlog.anthropic_instructions(parts turnlog.part[], turn_no int, at_end boolean) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    part turnlog.part;
    instruction turnlog.part;
    run turnlog.part[] := '{}';
    after_user boolean := false;
    replied boolean;
    preamble turnlog.part[] := '{}';
    placed turnlog.part[] := '{}';
BEGIN
    IF NOT turnlog.has_any(parts, 'system') THEN
        RETURN parts;
    END IF;
    FOREACH part IN ARRAY parts || turnlog.new_part(CASE WHEN at_end THEN 'end' ELSE 'user' END, 'void', '!') LOOP
        IF part.role = 'system' THEN
            run := run || part;
            CONTINUE;
        END IF;
        replied := part.role IN ('assistant', 'end') AND NOT EXISTS (SELECT FROM unnest(run) p WHERE p.item IS NULL);
        FOREACH instruction IN ARRAY run LOOP
            IF turn_no = 0 AND (instruction.kind = 'text' OR instruction.raw IS NOT NULL) THEN
                instruction.role := 'preamble';
                preamble := preamble || instruction;
                CONTINUE;
            ELSIF instruction.item IS NULL
               OR NOT (after_user AND replied OR instruction.kind = 'opaque' AND instruction.raw IS NULL) THEN
                CONTINUE WHEN instruction.kind <> 'text' OR instruction.item IS NOT NULL AND part.role <> 'assistant';
                instruction.role := 'user';
                instruction.changed := true;
            END IF;
            placed := placed || instruction;
        END LOOP;
        run := '{}';
        after_user := part.role IN ('user', 'tool') OR part.kind = 'hosted_result';
        placed := placed || part;
    END LOOP;
    RETURN preamble || trim_array(placed, 1);
END
$$;

-- A context that ends in a reply may not end in whitespace.
CREATE FUNCTION turnlog.anthropic_trimmed(parts turnlog.part[]) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    last turnlog.part := parts[cardinality(parts)];
BEGIN
    IF last.role = 'assistant' AND last.kind = 'text' AND last.text <> rtrim(last.text, turnlog.whitespace()) THEN
        last.text := rtrim(last.text, turnlog.whitespace());
        last.changed := true;
        RETURN CASE WHEN last.text = ''
            THEN turnlog.anthropic_trimmed(trim_array(parts, 1))
            ELSE trim_array(parts, 1) || last END;
    END IF;
    RETURN parts;
END
$$;

CREATE FUNCTION turnlog.arrange_anthropic(parts turnlog.part[], turn_no int, at_start boolean, at_end boolean)
RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    parts := turnlog.drop_stranded_reasoning(turnlog.anthropic_sendable(parts, at_end));
    parts := turnlog.anthropic_instructions(parts, turn_no, at_end);
    -- Some hosts need a user message first. A native history that has none is left as it is.
    IF at_start AND turnlog.has_any(parts, 'assistant') THEN
        IF (SELECT p.role = 'assistant' AND (p.item IS NULL OR turn_no > 0)
            FROM unnest(parts) p WHERE p.role <> 'preamble' LIMIT 1) THEN
            parts := turnlog.new_part('user', 'text', 'U') || parts;
        END IF;
    END IF;
    RETURN CASE WHEN at_end THEN turnlog.anthropic_trimmed(parts) ELSE parts END;
END
$$;
