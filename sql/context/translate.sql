-- Steps in another format that need no repair. Their text is in the transcript, and turnlog.calls has their calls, with
-- the excerpts that are their arguments and outputs. So one statement spells them all, and parses no message.
-- Such a step is rendered instead when a neighbour needs that, so the two must give the same bytes.
-- Nothing here looks at the gate, at what is hidden or at the time being read: the survey renders all such steps.

-- What translating needs of a message. line is where the transcript has its text, if it has one.
CREATE VIEW turnlog._translatable_messages AS
SELECT e.task_id, e.step, e.seq, e.role, e.format, e.plain, e.gist IN ('exchange', 'text and calls') AS has_excerpts,
       coalesce(e.wire, e.data::text) AS request_form,
       CASE WHEN e.plain OR e.gist IN ('text', 'text and calls')
            THEN turnlog._own_position(e.role, e.turn_no, e.seq, e.row_position) END AS line
FROM turnlog.trace_events e WHERE e.step IS NOT NULL AND e.role IS NOT NULL;

-- Not every format lets a context end in whitespace, so such a reply is rendered if it may be the last.
CREATE FUNCTION turnlog._reply_ends_in_whitespace(task text, of_step bigint) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT turnlog._ends_in_whitespace(t.content) FROM turnlog.transcript t
            WHERE t.task_id = task AND t.position = (
                SELECT m.line FROM turnlog._translatable_messages m
                WHERE m.task_id = task AND m.step BETWEEN of_step AND of_step AND m.line IS NOT NULL
                ORDER BY m.step, m.seq LIMIT 1));
END
$$;

-- A piece for each step in these ranges, none of which needs rendering. One that the format takes is left as stored.
CREATE FUNCTION turnlog._translate(f turnlog.frame, spans int8multirange) RETURNS SETOF turnlog.piece
LANGUAGE plpgsql STABLE AS $$
DECLARE
    task text := f.task_id;
    wanted text := f.format;
    rules turnlog.format_traits := f.rules;
    takes_plain boolean := rules.takes_plain;
    in_call_order boolean := rules.results_together;
BEGIN
    RETURN QUERY
    WITH steps AS (
        -- sources are the messages that have excerpts, and seqs says which those are.
        SELECT grouped.* FROM unnest(spans) AS span, LATERAL (
            SELECT m.step, bool_and(CASE WHEN m.plain THEN takes_plain ELSE m.format = wanted END) AS is_stored,
                   min(m.line) AS line, max(m.seq) FILTER (WHERE m.role = 'assistant') AS last_reply,
                   array_agg(m.seq) FILTER (WHERE m.has_excerpts AND m.format <> wanted) AS seqs,
                   array_agg(convert_to(m.request_form, 'UTF8'))
                       FILTER (WHERE m.has_excerpts AND m.format <> wanted) AS sources
            FROM turnlog._translatable_messages m
            WHERE m.task_id = task AND m.step >= lower(span) AND m.step < upper(span)
            GROUP BY m.step ORDER BY m.step) AS grouped
    ), worded AS (
        SELECT s.*, CASE WHEN s.last_reply IS NULL THEN 'user' ELSE 'assistant' END AS role,
               CASE WHEN s.line IS NOT NULL AND NOT s.is_stored THEN (
                   SELECT t.content FROM turnlog.transcript t WHERE t.task_id = task AND t.position = s.line
               ) END AS words
        FROM steps s OFFSET 0
    )
    SELECT s.step, CASE WHEN s.is_stored THEN s.step + 1 END, CASE
        WHEN s.is_stored THEN NULL
        WHEN s.seqs IS NULL THEN turnlog._spell_step(wanted, s.role, s.words, NULL, NULL)
        ELSE (
            WITH exchanges AS (
                SELECT c.seq, c.nth, turnlog._foreign_id(rules, c.id, c.reused, c.seq, c.part_no) AS id,
                       turnlog._sent_name(rules, c.name) AS name, c.is_error,
                       turnlog._unquoted(turnlog._excerpt(s.sources[array_position(s.seqs, c.seq)], c.arguments))
                           AS arguments,
                       turnlog._quoted(turnlog._excerpt(s.sources[array_position(s.seqs, c.result_seq)], c.output))
                           AS output,
                       -- Results go in the order of their calls, or else as stored: by message, and then within it.
                       CASE WHEN in_call_order THEN turnlog._call_ref(c.seq, c.nth)
                            ELSE (c.result_seq::bigint << 32) + lower(c.output) END AS place
                FROM turnlog.calls c
                WHERE c.task_id = task AND c.seq BETWEEN turnlog._slot_of(s.step) AND s.last_reply AND c.step = s.step
                ORDER BY c.seq, c.nth OFFSET 0
            )
            SELECT turnlog._spell_step(wanted, s.role, s.words,
                string_agg(turnlog._spell_call(wanted, x.id, x.name, x.arguments), ',' ORDER BY x.seq, x.nth),
                string_agg(turnlog._spell_result(wanted, x.id, x.name, x.output, x.is_error), ',' ORDER BY x.place))
            FROM exchanges x) END,
        NULL::turnlog.part[], NULL::turnlog.context_tail
    FROM worded s;
END
$$;
