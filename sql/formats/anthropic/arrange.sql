-- Leaves out empty blocks, blank replies, thinking that is unsigned or that no output follows, and hosted calls that
-- can no longer get their result, with the calls that they made.
CREATE FUNCTION turnlog._anthropic_sendable(parts turnlog.part[], at_end boolean) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(
        WITH numbered AS (
            SELECT p AS part, p.role, p.kind, p.id, p.text, p.signed, p.message, p.ref, p.caller,
                   row_number() OVER in_order AS n,
                   -- A hosted call may stay open only while the user sends nothing but results.
                   count(*) FILTER (WHERE p.role IN ('user', 'system')) OVER in_order AS stretch
            FROM unnest(parts) p
            WHERE p.kind <> 'void' AND (p.role, p.kind, p.raw IS NULL) <> ('assistant', 'media', true)
            WINDOW in_order AS (ROWS UNBOUNDED PRECEDING)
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
            SELECT *, bool_or(kind NOT IN ('text', 'reasoning') OR kind = 'text' AND NOT turnlog._is_blank(text))
                          OVER (PARTITION BY message, role) AS has_substance
            FROM paired
            WHERE ref IS NULL OR ref NOT IN (
                SELECT ref FROM paired
                WHERE kind = 'call' AND caller NOT IN (SELECT id FROM paired WHERE kind = 'hosted_call')
                  AND caller IS NOT NULL)
        )
        SELECT CASE WHEN has_substance OR kind <> 'text' THEN part ELSE turnlog._marked_changed(part) END FROM kept
        WHERE kind <> 'text' OR (has_substance AND text <> '') OR (role = 'user' AND NOT has_substance)
        ORDER BY n);
END
$$;

-- Thinking stays only before output of the same reply.
CREATE FUNCTION turnlog._anthropic_without_stranded(parts turnlog.part[]) RETURNS turnlog.part[]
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
CREATE FUNCTION turnlog._anthropic_instructions(parts turnlog.part[], at_end boolean) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    part turnlog.part;
    instruction turnlog.part;
    run turnlog.part[] := '{}';
    may_stay boolean := false;
    placed turnlog.part[] := '{}';
BEGIN
    FOREACH part IN ARRAY parts || turnlog._void_part(CASE WHEN at_end THEN 'assistant' ELSE 'user' END) LOOP
        IF part.role = 'system' THEN
            run := run || part;
            may_stay := may_stay AND part.native;
            CONTINUE;
        END IF;
        FOREACH instruction IN ARRAY run LOOP
            -- One with no content only sets options, and may stand anywhere.
            IF (may_stay AND part.role = 'assistant' OR instruction.kind = 'opaque' AND instruction.raw IS NULL)
               IS NOT TRUE THEN
                CONTINUE WHEN instruction.kind NOT IN ('text', 'media');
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
CREATE FUNCTION turnlog._anthropic_trimmed(parts turnlog.part[]) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    last turnlog.part := parts[cardinality(parts)];
BEGIN
    IF last.role = 'assistant' AND last.kind = 'text' AND turnlog._ends_in_whitespace(last.text) THEN
        last.text := rtrim(last.text, turnlog._whitespace());
        last.changed := true;
        RETURN CASE WHEN last.text = ''
            THEN turnlog._anthropic_trimmed(trim_array(parts, 1))
            ELSE trim_array(parts, 1) || last END;
    END IF;
    RETURN parts;
END
$$;

-- A signed compaction block replaces all before it, and no other may follow it.
CREATE FUNCTION turnlog._anthropic_from_restart(parts turnlog.part[]) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    parts := parts[(SELECT max(p.ordinality) FROM unnest(parts) WITH ORDINALITY p WHERE p.variant = 'restart'):];
    RETURN ARRAY(
        SELECT p FROM unnest(parts) p
        WHERE p.variant IS DISTINCT FROM 'digest'
          AND (p.kind <> 'result' OR p.ref IN (SELECT c.ref FROM unnest(parts) c WHERE c.kind = 'call')));
END
$$;

-- A result has the toolset_name of its call, or none.
CREATE FUNCTION turnlog._anthropic_with_toolsets(parts turnlog.part[]) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    toolsets jsonb := (SELECT jsonb_object_agg(p.ref, (p.raw -> 'toolset_name')::text) FROM unnest(parts) p
                       WHERE p.kind = 'call' AND p.raw ->> 'toolset_name' IS NOT NULL);
    part turnlog.part;
    toolset json;
    named turnlog.part[] := '{}';
BEGIN
    FOREACH part IN ARRAY parts LOOP
        toolset := toolsets ->> part.ref::text;
        IF part.kind = 'result' AND part.raw ->> 'toolset_name' IS DISTINCT FROM toolset #>> '{}' THEN
            part.raw := turnlog._with_keys(turnlog._anthropic_write_result(part)::json,
                format('{"toolset_name":%s}', coalesce(toolset, 'null')),
                CASE WHEN toolset IS NULL THEN '{toolset_name}' ELSE '{}' END::text[]);
            part.changed := true;
        END IF;
        named := named || part;
    END LOOP;
    RETURN named;
END
$$;

-- Which of the rules above a part may call for.
CREATE FUNCTION turnlog._anthropic_concern(part turnlog.part) RETURNS text
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN CASE
        WHEN part.role = 'system' THEN 'instruction'
        WHEN part.variant = 'restart' AND part.native THEN 'restart'
        WHEN part.kind IN ('call', 'result') THEN 'exchange'
        ELSE 'other' END;
END
$$;

CREATE FUNCTION turnlog._anthropic_arrange(parts turnlog.part[], at_start boolean, at_end boolean)
RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    part turnlog.part;
    concerns text[];
BEGIN
    FOREACH part IN ARRAY parts LOOP
        IF part.role = 'system' OR part.doubtful OR part.media IS NOT NULL AND part.is_error
           OR part.kind NOT IN ('call', 'result') AND (part.kind <> 'text' OR turnlog._is_blank(part.text)) THEN
            concerns := turnlog._with_new(coalesce(concerns, '{}'), turnlog._anthropic_concern(part));
        END IF;
    END LOOP;
    IF concerns IS NOT NULL THEN
        parts := CASE WHEN 'restart' = ANY (concerns) THEN turnlog._anthropic_from_restart(parts) ELSE parts END;
        IF 'exchange' = ANY (concerns) THEN
            parts := turnlog._anthropic_with_toolsets(turnlog._with_media_moved(parts, of_errors_only => true));
        END IF;
        parts := turnlog._anthropic_without_stranded(turnlog._anthropic_sendable(parts, at_end));
        parts := CASE WHEN 'instruction' = ANY (concerns)
            THEN turnlog._anthropic_instructions(parts, at_end) ELSE parts END;
    END IF;
    -- Some hosts need a user message first. A greeting in Anthropic's own format is left as it is, and so is a digest.
    IF at_start AND (parts[1]).role = 'assistant' AND ((parts[1]).native IS NOT TRUE OR (parts[1]).turn_no > 0)
       AND ((parts[1]).variant IN ('digest', 'restart')) IS NOT TRUE THEN
        parts := turnlog._new_part('user', 'text') || parts;
    END IF;
    RETURN CASE WHEN at_end THEN turnlog._anthropic_trimmed(parts) ELSE parts END;
END
$$;
