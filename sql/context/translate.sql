-- Steps in another format that need no repair. Their text is in the transcript, their calls are in turnlog.calls, and
-- their arguments and outputs are excerpts (formats/gist.sql). So one statement spells them all, and parses no message.
-- A translated step is rendered instead when a neighbour needs that, so the two must give the same bytes.

-- Whether a step must be arranged together with the one before it, going by the roles that meet there.
CREATE FUNCTION turnlog.runs_on(last_role text, next_role text, rules turnlog.format_traits) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN CASE
    WHEN 'system' IN (last_role, next_role) THEN (rules).preamble_key IS NOT NULL
    WHEN last_role = 'assistant' THEN next_role = 'assistant'
    ELSE (rules).alternates AND next_role <> 'assistant' END;

-- Divides the steps that have a message which this format cannot take as stored. own are rendered in any case.
-- A step is translated if it is simple, and runs on neither from the step before nor into the next.
CREATE FUNCTION turnlog.foreign_steps(
    f turnlog.frame, own int8multirange,
    OUT translated int8multirange, OUT rendered int8multirange, OUT need_neighbours int8multirange
) LANGUAGE plpgsql STABLE AS $$
DECLARE
    task text := f.task_id;
    wanted text := f.format;
    rules turnlog.format_traits := f.rules;
    takes_plain boolean := rules.takes_plain;
    up_to int := f.seq;
    -- A reply that begins or ends a context is rendered, by taking it to have another beside it.
    before_first text := CASE WHEN f.at_start THEN 'assistant' END;
    after_last text := CASE WHEN f.at_end AND rules.minds_last_reply THEN 'assistant' END;
BEGIN
    WITH steps AS (
        -- is_simple: each event has a gist, and they add up to one message that has its text first, and its results.
        SELECT s.* FROM unnest(f.shown) AS span, LATERAL (
            SELECT e.step, e.step <@ own AS is_own, bool_or(e.is_foreign) AS is_foreign,
                   bool_or(e.role = 'user') AS asks, bool_or(e.role = 'system') AS instructs,
                   bool_or(e.role = 'tool') AS has_results,
                   count(e.gist) = count(*) AND max(e.seq) <= up_to
                       AND coalesce(max(e.seq) FILTER (WHERE e.gist = 'text'), 0)
                           <= min(e.seq) FILTER (WHERE e.gist <> 'nothing') AS is_simple
            FROM (
                SELECT l.step, l.seq, l.role,
                       l.role IS NOT NULL AND CASE WHEN l.plain THEN NOT takes_plain ELSE l.format <> wanted END
                           AS is_foreign,
                       CASE WHEN l.format = wanted AND (takes_plain OR l.plain IS NULL) THEN NULL
                            WHEN l.plain THEN 'text' ELSE l.gist END AS gist
                FROM turnlog.trace_events l
                WHERE l.task_id = task AND l.step >= lower(span) AND l.step < upper(span)
                  AND (l.role IS NOT NULL OR l.seq > up_to OR l.step <@ own)
                ORDER BY l.step, l.seq) e
            GROUP BY e.step ORDER BY e.step) s
    ), sides AS (
        -- Rendering may leave anything of a step but the user's, so it counts as a reply.
        SELECT step, is_foreign, instructs OR step < turnlog.position_of(1) AS needs_neighbours,
               is_simple AND NOT is_own AS is_simple,
               CASE WHEN asks THEN 'user' ELSE 'assistant' END AS first_role,
               CASE WHEN asks THEN 'user'
                    WHEN has_results AND (is_simple OR NOT is_foreign) AND NOT is_own THEN 'tool'
                    ELSE 'assistant' END AS last_role
        FROM steps OFFSET 0
    ), judged AS (
        -- A range reaches to the next step, so that steps in a row make one.
        SELECT step, is_foreign, needs_neighbours, int8range(step, lead(step, 1, step + 1) OVER in_order) AS span,
               is_simple AND NOT needs_neighbours
                   AND (turnlog.runs_on(lag(last_role, 1, before_first) OVER in_order, first_role, rules)
                        OR turnlog.runs_on(last_role, lead(first_role, 1, after_last) OVER in_order, rules)
                       ) IS NOT TRUE AS translates
        FROM sides WINDOW in_order AS (ORDER BY step)
    )
    SELECT coalesce(range_agg(span) FILTER (WHERE translates), '{}') * f.shown,
           coalesce(range_agg(span) FILTER (WHERE translates IS NOT TRUE), '{}') * f.shown,
           coalesce(range_agg(turnlog.only_step(step)) FILTER (WHERE needs_neighbours), '{}')
    INTO translated, rendered, need_neighbours
    FROM judged WHERE is_foreign;
END
$$;

-- Each of these steps as its items, joined by commas.
CREATE FUNCTION turnlog.translate(f turnlog.frame, steps int8multirange) RETURNS TABLE (step bigint, messages text)
LANGUAGE plpgsql STABLE AS $$
#variable_conflict use_column
DECLARE
    task text := f.task_id;
    wanted text := f.format;
    rules turnlog.format_traits := f.rules;
BEGIN
    RETURN QUERY
    WITH parts AS (
        -- A row for each call or result of a message, or one if it has none.
        SELECT m.step, m.seq, m.role, m.words, m.answers, m.source, unnest(m.excerpts) AS bytes,
               generate_series(1, coalesce(cardinality(m.excerpts), 1)) AS nth
        FROM unnest(steps) AS span, LATERAL (
            SELECT e.step, e.seq, e.role, e.answers, e.excerpts,
                   CASE WHEN e.excerpts IS NOT NULL
                        THEN convert_to(coalesce(e.wire, e.data::text), 'UTF8') END AS source,
                   CASE WHEN e.plain OR e.gist = 'text' THEN (
                       SELECT t.content FROM turnlog.transcript t WHERE t.task_id = task
                          AND t.position = turnlog.own_position(e.role, e.turn_no, e.seq, e.row_position)) END AS words
            FROM turnlog.trace_events e
            WHERE e.task_id = task AND e.step >= lower(span) AND e.step < upper(span) AND e.role IS NOT NULL
            ORDER BY e.step, e.seq OFFSET 0) m
    ), spelled AS (
        SELECT p.step, p.role, CASE WHEN p.nth = 1 THEN p.words END AS words, CASE WHEN p.bytes IS NOT NULL THEN (
                   SELECT CASE WHEN p.role = 'tool'
                       THEN turnlog.spell_result(wanted, c.id, c.name, turnlog.quoted(c.excerpt), c.is_error)
                       ELSE turnlog.spell_call(wanted, c.id, c.name, turnlog.unquoted(c.excerpt)) END
                   FROM (
                       SELECT turnlog.foreign_id(rules, k.id, k.reused, k.seq, k.part_no) AS id,
                              turnlog.sent_name(rules, k.name) AS name, k.is_error,
                              turnlog.excerpt(p.source, p.bytes) AS excerpt
                       FROM turnlog.calls k
                       WHERE k.task_id = task AND k.seq = coalesce(turnlog.ref_seq(p.answers[p.nth]), p.seq)
                         AND k.nth = coalesce(turnlog.ref_nth(p.answers[p.nth]), p.nth) OFFSET 0) c) END AS block
        FROM parts p
        ORDER BY p.step, CASE WHEN rules.results_together THEN p.answers[p.nth] END, p.seq, p.nth
    )
    SELECT s.step, turnlog.spell_step(wanted, s.role, s.words, s.calls, s.results) FROM (
        SELECT step, CASE WHEN bool_or(role = 'user') THEN 'user' ELSE 'assistant' END AS role,
               string_agg(words, '') AS words, string_agg(block, ',') FILTER (WHERE role = 'assistant') AS calls,
               string_agg(block, ',') FILTER (WHERE role = 'tool') AS results
        FROM spelled GROUP BY step ORDER BY step) s;
END
$$;
