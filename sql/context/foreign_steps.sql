-- The survey of a task that has messages in other formats: which of their steps must be rendered, and not translated.

-- Whether a step must be arranged together with the one before it, going by the roles that meet there.
CREATE FUNCTION turnlog._runs_on(last_role text, next_role text, rules turnlog.format_traits) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN CASE
    WHEN 'system' IN (last_role, next_role) THEN (rules).preamble_key IS NOT NULL
    WHEN last_role = 'assistant' THEN next_role = 'assistant'
    ELSE (rules).alternates AND next_role <> 'assistant' END;

-- How a format takes a message: 'stored' if it is its own, 'plain' if it takes that as stored too, else by its gist,
-- or 'parsed' if it has none. The gist of a plain message is 'text'.
CREATE FUNCTION turnlog._taken_as(format text, plain boolean, gist text, wanted text, takes_plain boolean) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN CASE
    WHEN plain AND NOT takes_plain THEN 'text'
    WHEN format = wanted THEN 'stored'
    WHEN plain THEN 'plain'
    ELSE coalesce(gist, 'parsed') END;

-- Whether two neighbouring messages of a step can be sent without rendering it. Either all of its messages are stored
-- ones, or none is. And a translated reply is written as one text and then its calls, so no text may come later.
CREATE FUNCTION turnlog._go_together(taken_as text, is_first boolean, next_taken_as text) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN CASE
    WHEN taken_as = 'stored' THEN next_taken_as = 'stored'
    WHEN next_taken_as IN ('text', 'text and calls') THEN taken_as = 'nothing' AND is_first
    ELSE next_taken_as IN ('exchange', 'nothing') END;

-- The survey's rule for messages in other formats. Steps whose roles are certain are rendered but not mended:
-- a user's message, and two steps that must be written as one message.
CREATE FUNCTION turnlog._foreign_steps(f turnlog.frame) RETURNS turnlog.survey
LANGUAGE plpgsql STABLE AS $$
DECLARE
    needs turnlog.survey;
    task text := f.task_id;
    wanted text := f.format;
    rules turnlog.format_traits := f.rules;
    takes_plain boolean := rules.takes_plain;
    joins_replies boolean := rules.joins_replies;
    alternates boolean := rules.alternates;
    up_to int := f.seq;
BEGIN
    SELECT coalesce(range_agg(turnlog._only_step(step)) FILTER (WHERE need IN ('mended', 'exposed')), '{}'),
           coalesce(range_agg(turnlog._only_step(step)) FILTER (WHERE need = 'exposed'), '{}'),
           coalesce(range_agg(turnlog._only_step(step)) FILTER (WHERE need = 'rendered'), '{}')
               + coalesce(range_agg(int8range(step, next_step, '[]')) FILTER (WHERE joins_next), '{}') * f.shown,
           turnlog._positions(coalesce(min(step) FILTER (WHERE need IS NULL), 0),
                              coalesce(max(step) FILTER (WHERE need IS NULL) + 1, 0)) * f.shown
    INTO needs.mended, needs.exposed, needs.rendered, needs.translated
    FROM (
        SELECT step, next_step, is_foreign, CASE
                   WHEN is_foreign AND (role = 'system' OR step < turnlog._position_of(1)) THEN 'exposed'
                   WHEN taken_as = 'parsed' THEN CASE WHEN role = 'user' THEN 'rendered' ELSE 'mended' END
                   WHEN next_step = step THEN CASE
                       WHEN NOT turnlog._go_together(taken_as, turnlog._slot_of(step) = seq, next_taken_as)
                       THEN 'mended' END
                   WHEN taken_as = 'nothing' THEN 'mended' END AS need,
               joins_replies AND next_step > step AND (is_foreign OR next_taken_as <> 'stored')
                   AND CASE WHEN alternates THEN turnlog._runs_on(role, next_role, rules)
                            ELSE role = 'assistant' AND next_role = 'assistant' END AS joins_next
        FROM (
            -- A lateral join is a nested loop, so the window has the messages in order.
            SELECT e.*, taken_as NOT IN ('stored', 'plain') AS is_foreign, lead(step) OVER () AS next_step,
                   lead(role) OVER () AS next_role, lead(taken_as) OVER () AS next_taken_as
            FROM unnest(f.shown) AS span, LATERAL (
                SELECT l.step, l.seq, l.role,
                       turnlog._taken_as(l.format, l.plain, l.gist, wanted, takes_plain) AS taken_as
                FROM turnlog.trace_events l
                WHERE l.task_id = task AND l.step >= lower(span) AND l.step < upper(span) AND l.role IS NOT NULL
                  AND turnlog._was_there(l.seq, up_to)
                ORDER BY l.step, l.seq) e) AS messages
        OFFSET 0) AS judged
    WHERE is_foreign OR need IS NOT NULL OR joins_next;
    RETURN needs;
END
$$;
