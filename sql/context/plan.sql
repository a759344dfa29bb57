CREATE TYPE turnlog.turn_plan AS (
    turn_no      int,
    action       text, -- replay (as stored), render (parse and repair) or skip
    items        int,
    last_seq     int,
    first_signed int,  -- seq of its first signed reasoning
    disturbed    int   -- the highest seq in the turns before it: reasoning older than that signed another prefix
);

-- A turn is replayed as stored if it is in the wanted format, its shape is regular, and the gated transcript says
-- exactly what its messages say. Returns the other turns, those with signed reasoning, and the last of the span.
CREATE FUNCTION turnlog.plan_turns(task text, wanted text, from_turn int, to_turn int, signs boolean) RETURNS turnlog.turn_plan[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(
        WITH logged AS (
            SELECT e.turn_no, string_agg(CASE WHEN e.format <> wanted THEN '?' ELSE e.shape END, '') AS shape,
                   bit_xor(e.text_hash) AS hash, sum(coalesce(e.items, (e.role IS NOT NULL)::int)) AS items,
                   max(e.seq) AS last_seq, min(e.seq) FILTER (WHERE signs AND strpos(e.shape, 'K') > 0) AS first_signed
            FROM (SELECT e.* FROM turnlog.trace_events e
                  WHERE e.task_id = task AND e.turn_no BETWEEN from_turn AND to_turn AND e.shape IS NOT NULL
                  ORDER BY e.turn_no, e.seq) e
            GROUP BY e.turn_no
        ), shown AS (
            SELECT t.turn_no, bool_or(t.status = 'rewound') AS rewound,
                   bit_xor(CASE WHEN NOT turnlog.is_visible(t.status) THEN NULL
                                WHEN t.message_seq IS NULL OR signs AND t.was_gated THEN t.position
                                ELSE hashtextextended(t.settled_content, t.message_seq) END) AS hash
            FROM turnlog.gated_transcript t
            WHERE t.task_id = task AND t.position >= turnlog.position_of(from_turn) AND t.position < turnlog.position_of(to_turn + 1)
            GROUP BY t.turn_no
        ), judged AS (
            SELECT turn_no, l.items, CASE WHEN s.rewound IS NOT TRUE THEN l.last_seq END AS last_seq, l.first_signed, CASE
                       WHEN s.rewound THEN 'skip'
                       WHEN l.hash IS NOT DISTINCT FROM s.hash AND turnlog.is_regular(l.shape)
                            AND (turn_no < to_turn OR right(l.shape, 1) <> 'w') THEN 'replay'
                       ELSE 'render' END AS action,
                   max(l.last_seq) FILTER (WHERE s.rewound IS NOT TRUE)
                       OVER (ORDER BY turn_no ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING) AS disturbed
            FROM logged l FULL JOIN shown s USING (turn_no) -- FULL, because that is never a nested loop
        )
        SELECT ROW(turn_no, action, items, last_seq, first_signed, disturbed)::turnlog.turn_plan FROM judged
        WHERE action <> 'replay' OR first_signed IS NOT NULL OR turn_no = to_turn
        ORDER BY turn_no);
END
$$;
