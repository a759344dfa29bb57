-- Leaves out empty blocks, blank replies, thinking that is unsigned or that no output follows, and hosted calls that
-- can no longer get their result, with the calls that they made.
CREATE FUNCTION turnlog.anthropic_sendable(parts turnlog.part[], at_end boolean) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(
        WITH numbered AS (
            SELECT p AS part, p.role, p.kind, p.id, p.text, p.signed, p.message, p.ref, p.caller,
                   row_number() OVER in_order AS n,
                   -- A hosted call may stay open only while the user sends nothing but results.
                   count(*) FILTER (WHERE p.role IN ('user', 'system')) OVER in_order AS stretch
            FROM unnest(parts) p WHERE p.kind <> 'void' WINDOW in_order AS (ROWS UNBOUNDED PRECEDING)
        ), paired AS (
            SELECT * FROM (
                SELECT *, max(stretch) OVER () AS last_stretch,
                       min(n) FILTER (WHERE kind = 'hosted_call') OVER exchange AS call_n,
                       min(n) FILTER (WHERE kind = 'hosted_result') OVER exchange AS result_n
                FROM numbered WINDOW exchange AS (PARTITION BY stretch, id)) AS judged
            WHERE CASE kind
                WHEN 'hosted_call' THEN n = call_n AND coalesce(result_n > n, at_end AND stretch = last_stretch)
                WHEN 'hosted_result' THEN n = result_n AND call_n < n
                WHEN 'reasoning' THEN signed
                ELSE true END
        ), kept AS (
            SELECT *, bool_or(kind NOT IN ('text', 'reasoning') OR kind = 'text' AND NOT turnlog.is_blank(text))
                          OVER (PARTITION BY message, role) AS has_substance
            FROM paired
            WHERE ref IS NULL OR ref NOT IN (
                SELECT ref FROM paired
                WHERE kind = 'call' AND caller NOT IN (SELECT id FROM paired WHERE kind = 'hosted_call')
                  AND caller IS NOT NULL)
        )
        SELECT CASE WHEN has_substance OR kind <> 'text' THEN part ELSE turnlog.marked_changed(part) END FROM kept
        WHERE kind <> 'text' OR (has_substance AND text <> '') OR (role = 'user' AND NOT has_substance)
        ORDER BY n);
END
$$;

-- Thinking stays only before output of the same reply.
CREATE FUNCTION turnlog.anthropic_without_stranded(parts turnlog.part[]) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    part turnlog.part;
    followed boolean;
BEGIN
    FOR n IN REVERSE cardinality(parts)..1 LOOP
        part := parts[n];
        IF part.kind <> 'reasoning' THEN
            followed := part.role = 'assistant' AND part.native;
        ELSIF followed IS NOT TRUE THEN
            parts[n] := NULL;
        END IF;
    END LOOP;
    RETURN ARRAY(SELECT parts[n] FROM generate_subscripts(parts, 1) AS n WHERE (parts[n]).kind IS NOT NULL);
END
$$;

-- An instruction stays inline only between a user's message and a reply or the end, and only if it is Anthropic's own.
-- Anywhere else it is sent as user text.
CREATE FUNCTION turnlog.anthropic_instructions(parts turnlog.part[], at_end boolean) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    part turnlog.part;
    instruction turnlog.part;
    run turnlog.part[] := '{}';
    may_stay boolean := false;
    placed turnlog.part[] := '{}';
BEGIN
    FOREACH part IN ARRAY parts || turnlog.void_part(CASE WHEN at_end THEN 'assistant' ELSE 'user' END) LOOP
        IF part.role = 'system' THEN
            run := run || part;
            may_stay := may_stay AND part.native;
            CONTINUE;
        END IF;
        FOREACH instruction IN ARRAY run LOOP
            -- One with no content only sets options, and may stand anywhere.
            IF (may_stay AND part.role = 'assistant' OR instruction.kind = 'opaque' AND instruction.raw IS NULL)
               IS NOT TRUE THEN
                CONTINUE WHEN instruction.kind <> 'text';
                instruction.role := 'user';
                instruction.changed := true;
            END IF;
            placed := placed || instruction;
        END LOOP;
        run := '{}';
        may_stay := part.role IN ('user', 'tool') OR part.kind = 'hosted_result';
        placed := placed || part;
    END LOOP;
    RETURN trim_array(placed, 1);
END
$$;

-- A context that ends in a reply may not end in whitespace.
CREATE FUNCTION turnlog.anthropic_trimmed(parts turnlog.part[]) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    last turnlog.part := parts[cardinality(parts)];
BEGIN
    IF last.role = 'assistant' AND last.kind = 'text' AND turnlog.ends_in_whitespace(last.text) THEN
        last.text := rtrim(last.text, turnlog.whitespace());
        last.changed := true;
        RETURN CASE WHEN last.text = ''
            THEN turnlog.anthropic_trimmed(trim_array(parts, 1))
            ELSE trim_array(parts, 1) || last END;
    END IF;
    RETURN parts;
END
$$;

CREATE FUNCTION turnlog.anthropic_arrange(parts turnlog.part[], at_start boolean, at_end boolean)
RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    part turnlog.part;
    kinds text[] := '{}';
BEGIN
    FOREACH part IN ARRAY parts LOOP
        IF part.role = 'system' THEN
            kinds := kinds || part.role;
        END IF;
        IF part.kind NOT IN ('call', 'result', 'text') OR part.caller IS NOT NULL
           OR part.kind = 'text' AND turnlog.is_blank(part.text) THEN
            kinds := kinds || part.kind;
        END IF;
    END LOOP;
    IF kinds <> '{}' THEN
        parts := turnlog.anthropic_without_stranded(turnlog.anthropic_sendable(parts, at_end));
        parts := CASE WHEN 'system' = ANY (kinds) THEN turnlog.anthropic_instructions(parts, at_end) ELSE parts END;
    END IF;
    -- Some hosts need a user message first. A greeting in Anthropic's own format is left as it is.
    IF at_start AND (parts[1]).role = 'assistant' AND (NOT (parts[1]).native OR (parts[1]).turn_no > 0) THEN
        parts := turnlog.new_part('user', 'text') || parts;
    END IF;
    RETURN CASE WHEN at_end THEN turnlog.anthropic_trimmed(parts) ELSE parts END;
END
$$;
