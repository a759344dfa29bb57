CREATE TYPE turnlog.turn_plan AS (
    turn_no      int,
    action       text, -- replay (as stored), render (parse and repair) or skip
    items        int,
    last_seq     int,
    first_signed int   -- the seq of its first signed reasoning
);

-- A row that shows its message's text has that message's text_hash. Any other that is visible has no message's.
CREATE FUNCTION turnlog.shown_hash(status text, content text, message_seq int, at_position bigint, regated boolean)
RETURNS bigint
LANGUAGE sql IMMUTABLE
RETURN CASE
    WHEN status <> 'complete' AND NOT turnlog.is_visible(status) THEN NULL
    WHEN message_seq IS NULL OR regated THEN at_position
    ELSE hashtextextended(content, message_seq)
END;

-- A turn is replayed as stored if it is in the wanted format, its shape is regular, and the gated transcript says
-- exactly what its messages say. Returns the other turns and the context's last; for a format that signs, all.
CREATE FUNCTION turnlog.plan_turns(task text, wanted text, from_turn int, to_turn int, last_turn int)
RETURNS turnlog.turn_plan[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    signs boolean := (turnlog.traits(wanted)).binds_reasoning;
    first_row bigint := turnlog.position_of(from_turn);
    next_span bigint := turnlog.position_of(to_turn + 1);
    plans turnlog.turn_plan[];
BEGIN
    WITH logged AS (
        SELECT turn_no, string_agg(shape, '') AS shape, bit_xor(text_hash) AS hash, sum(items) AS items,
               max(seq) AS last_seq, min(seq) FILTER (WHERE signs AND strpos(shape, 'K') > 0) AS first_signed
        FROM (SELECT e.turn_no, e.seq, e.text_hash, CASE WHEN e.format <> wanted THEN '?' ELSE e.shape END AS shape,
                     CASE WHEN e.role IS NOT NULL THEN coalesce(e.items, 1) END AS items
              FROM turnlog.trace_events e
              WHERE e.task_id = task AND e.turn_no BETWEEN from_turn AND to_turn AND e.shape IS NOT NULL
              ORDER BY e.turn_no, e.seq) AS events
        GROUP BY turn_no
    ), shown AS (
        SELECT turn_no, bool_or(rewound) AS rewound, bit_xor(hash) AS hash
        FROM (SELECT t.turn_no, t.status = 'rewound' AS rewound, turnlog.shown_hash(
                         t.status, t.settled_content, t.message_seq, t.position, signs AND t.was_gated) AS hash
              FROM turnlog.gated_transcript t
              WHERE t.task_id = task AND t.position >= first_row AND t.position < next_span
              OFFSET 0) AS lines -- hashed here, so that no text is sorted
        GROUP BY turn_no
    ), judged AS (
        SELECT turn_no, l.items, l.last_seq, l.first_signed, CASE
                   WHEN s.rewound THEN 'skip'
                   WHEN l.hash IS NOT DISTINCT FROM s.hash AND turnlog.is_regular(l.shape)
                        AND (turn_no < last_turn OR right(l.shape, 1) <> 'w') THEN 'replay'
                   ELSE 'render'
               END AS action
        FROM logged l FULL JOIN shown s USING (turn_no) -- FULL, because that is never a nested loop
        OFFSET 0
    )
    SELECT array_agg(ROW(turn_no, action, items, last_seq, first_signed)::turnlog.turn_plan ORDER BY turn_no) INTO plans
    FROM judged WHERE action <> 'replay' OR signs OR turn_no = last_turn;
    RETURN coalesce(plans, '{}');
END
$$;
