-- A context is made of pieces: runs of steps that are sent as stored, and between them those that were translated or
-- rendered.

-- Turn 0's instructions stand outside the list, in a format that has a place for them.
CREATE FUNCTION turnlog._is_preamble(first turnlog.part, rules turnlog.format_traits) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN (first).role = 'system' AND (rules).preamble_key IS NOT NULL
    AND ((first).kind = 'text' OR (first).raw IS NOT NULL)
    AND ((first).native AND (first).variant = 'in place') IS NOT TRUE;

CREATE FUNCTION turnlog._first_role(parts turnlog.part[]) RETURNS text
LANGUAGE plpgsql IMMUTABLE STRICT AS $$
DECLARE
    part turnlog.part;
BEGIN
    FOREACH part IN ARRAY parts LOOP
        EXIT WHEN part.kind <> 'void';
    END LOOP;
    RETURN part.role;
END
$$;

-- Whether the last of these parts leaves the model something to do.
CREATE FUNCTION turnlog._awaits_reply(parts turnlog.part[]) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT p.role <> 'assistant' OR p.pending IS TRUE OR p.kind = 'hosted_call'
            FROM unnest(parts) WITH ORDINALITY p WHERE p.kind <> 'void' ORDER BY p.ordinality DESC LIMIT 1);
END
$$;

CREATE FUNCTION turnlog._if_any_media(parts turnlog.part[]) RETURNS turnlog.part[]
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    part turnlog.part;
BEGIN
    FOREACH part IN ARRAY parts LOOP
        IF part.media IS NOT NULL THEN
            RETURN parts;
        END IF;
    END LOOP;
    RETURN NULL;
END
$$;

-- A frame in order, as rows of three kinds:
--   stored     from step on, all is sent as stored or translated
--   rendered   one step, as parts with their calls paired. parts is NULL if nothing is left of it
--   end        the last row
CREATE FUNCTION turnlog._outline(f turnlog.frame, survey turnlog.survey)
RETURNS TABLE (kind text, step bigint, parts turnlog.part[])
LANGUAGE plpgsql STABLE AS $$
DECLARE
    task text := f.task_id;
    rules turnlog.format_traits := f.rules;
    summary int8multirange := turnlog._summary_span(f);
    stored int8multirange := f.shown - survey.rendered - summary;
    rendered int8multirange := survey.rendered - summary;
    mended int8multirange := survey.mended;
    up_to int := f.seq;
BEGIN
    -- The survey is copied for each step that is read, and these can be large.
    survey.rendered := NULL;
    survey.mended := NULL;
    survey.translated := NULL;
    RETURN QUERY
    SELECT spans.kind, coalesce(steps.step, lower(spans.span)), CASE
               WHEN steps.step IS NOT NULL
                   THEN turnlog._pair_calls(turnlog._read_step(f, survey, steps.step, steps.events), rules)
               WHEN lower(spans.span) <@ summary THEN turnlog._summary_parts(task, f.summary_seq) END
    FROM (SELECT unnest(stored), 'stored' UNION ALL SELECT unnest(rendered), 'rendered'
          UNION ALL SELECT unnest(summary), 'rendered' UNION ALL SELECT int8range(upper(f.shown), NULL), 'end'
          ORDER BY 1) AS spans (span, kind)
    LEFT JOIN LATERAL (
        SELECT e.step, array_agg(e.event) AS events FROM (
            SELECT s.step, s.event FROM turnlog._step_events s
            WHERE spans.kind = 'rendered' AND s.task_id = task
              AND s.step >= lower(spans.span) AND s.step < upper(spans.span) AND turnlog._was_there(s.seq, up_to)
              AND (s.is_message OR s.step <@ mended) -- in a mere neighbour, only the messages count
            ORDER BY s.step, s.seq) e
        GROUP BY e.step ORDER BY e.step) steps ON true;
END
$$;

-- A frame's rendered pieces, and its tail. Each step is arranged and written by itself, unless it runs on from the
-- one before. tail is that of the last step that is not rendered, and stands unless a rendered piece comes after it.
CREATE FUNCTION turnlog._written_pieces(f turnlog.frame, survey turnlog.survey, tail turnlog.context_tail)
RETURNS SETOF turnlog.piece
LANGUAGE plpgsql STABLE AS $$
DECLARE
    next record;
    next_role text;
    part turnlog.part;
    waiting turnlog.part[];    -- the parts that are still to be written,
    last_role text;            -- the role that they end in,
    piece turnlog.piece;       -- and the piece that they will make
    last turnlog.piece;        -- the latest piece written after the last stored step,
    last_parts turnlog.part[]; -- and its parts
    prompt text;
    tools text;
    preamble text[];
BEGIN
    IF f.configured_seq IS NOT NULL AND f.at_start THEN
        SELECT c.prompt, c.tools INTO prompt, tools FROM turnlog._written_configuration(f) c;
        IF (f.rules).preamble_key IS NOT NULL THEN
            preamble := array_remove(ARRAY[prompt], NULL);
        ELSIF prompt IS NOT NULL THEN
            RETURN NEXT ROW(turnlog._configuration_step(), NULL, prompt, NULL, NULL)::turnlog.piece;
        END IF;
    END IF;
    FOR next IN SELECT * FROM turnlog._outline(f, survey) o WHERE o.parts IS NOT NULL OR o.kind <> 'rendered' LOOP
        next_role := turnlog._first_role(next.parts);
        -- First, write what is waiting, unless this row belongs outside the list or runs on from it.
        IF next.step < turnlog._summary_step() AND turnlog._is_preamble(next.parts[1], f.rules) THEN
            preamble := array_remove(preamble || turnlog._write_parts(f.format, f.rules, next.parts), NULL);
            IF f.keeps_parts THEN
                RETURN NEXT ROW(next.step, NULL, NULL, next.parts, NULL)::turnlog.piece;
            END IF;
            CONTINUE;
        ELSIF waiting IS NOT NULL AND (next.parts IS NULL OR NOT turnlog._runs_on(last_role, next_role, f.rules)) THEN
            waiting := turnlog._arrange(f.format, waiting, f.at_start, next.kind = 'end' AND f.at_end);
            piece.messages := turnlog._write_parts(f.format, f.rules, waiting);
            IF piece.messages IS NOT NULL THEN
                piece.parts := CASE WHEN f.keeps_parts THEN waiting
                    WHEN f.has_media AND f.bytes_per_token IS NOT NULL THEN turnlog._if_any_media(waiting) END;
                RETURN NEXT piece;
                f.at_start := false;
                IF (piece.step > tail.resume) IS NOT FALSE THEN
                    last := piece;
                    last_parts := waiting;
                END IF;
            END IF;
            waiting := NULL;
        END IF;
        -- Then let this row's parts wait.
        IF next.kind = 'stored' THEN
            f.at_start := false;
        ELSIF next.kind = 'rendered' THEN
            piece.step := CASE WHEN waiting IS NULL THEN next.step ELSE piece.step END;
            FOREACH part IN ARRAY next.parts LOOP
                waiting := waiting || part;
                last_role := CASE WHEN part.kind = 'void' THEN last_role ELSE part.role END;
            END LOOP;
        END IF;
    END LOOP;
    IF last.step IS NOT NULL THEN
        -- A later read cannot resume at a piece that begins with a message which only the start of a context gets.
        tail := ROW(CASE WHEN (last_parts[1]).message IS NOT NULL THEN last.step END,
                      turnlog._count_items(last.messages), turnlog._awaits_reply(last_parts), NULL, NULL);
    ELSIF tail.resume <@ survey.translated THEN
        tail.items := (SELECT coalesce(turnlog._count_items(t.messages), tail.items)
                         FROM turnlog._translate(f, int8multirange(turnlog._only_step(tail.resume))) t);
    END IF;
    tail.tools := tools;
    tail.preamble := CASE WHEN preamble <> '{}' THEN turnlog._write_preamble(f.format, preamble::json[]) END;
    IF (f.rules).preamble_key = (f.rules).list_key AND tail.preamble IS NOT NULL THEN
        RETURN NEXT ROW(turnlog._configuration_step(), NULL, tail.preamble, NULL, NULL)::turnlog.piece;
        tail.preamble := NULL;
    END IF;
    RETURN NEXT ROW(NULL, NULL, NULL, NULL, tail)::turnlog.piece;
END
$$;

-- The pieces of a frame in order, and last one that has only the tail. whole is as for survey.
CREATE FUNCTION turnlog._pieces(f turnlog.frame, whole int8multirange DEFAULT NULL) RETURNS SETOF turnlog.piece
LANGUAGE plpgsql STABLE AS $$
DECLARE
    survey turnlog.survey := turnlog._survey(f, whole);
    tail turnlog.context_tail := turnlog._last_stored(f.task_id, f.shown - survey.rendered);
BEGIN
    IF isempty(survey.rendered + survey.translated)
       AND (coalesce(f.summary_seq, f.configured_seq) IS NULL OR NOT f.at_start) THEN
        RETURN QUERY -- nothing to render
        SELECT lower(span), upper(span), NULL, NULL::turnlog.part[], NULL::turnlog.context_tail
        FROM unnest(f.shown) AS span
        UNION ALL SELECT NULL, NULL, NULL, NULL, tail;
        RETURN;
    END IF;
    IF tail.resume <@ survey.translated AND NOT tail.awaits_reply
       AND turnlog._reply_ends_in_whitespace(f.task_id, tail.resume) THEN
        survey.rendered := survey.rendered + int8multirange(turnlog._only_step(tail.resume));
        tail := turnlog._last_stored(f.task_id, f.shown - survey.rendered);
    END IF;
    -- All that follows the last unrendered step is rendered or empty. As one range, it shows which piece is the last.
    survey.rendered := survey.rendered + (f.shown - turnlog._positions(0, coalesce(tail.resume + 1, 0)));
    survey.translated := survey.translated - survey.rendered;
    RETURN QUERY
    SELECT * FROM turnlog._written_pieces(f, survey, tail)
    UNION ALL SELECT * FROM turnlog._translate(f, survey.translated) WHERE NOT isempty(survey.translated)
    UNION ALL SELECT lower(span), upper(span), NULL, NULL, NULL
              FROM unnest(f.shown - survey.rendered - survey.translated - turnlog._summary_span(f)) AS span
    ORDER BY step, stored_until NULLS FIRST;
END
$$;
