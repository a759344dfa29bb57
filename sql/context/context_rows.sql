-- The spans of turns to show from a turn on, in order. {-1,-1} stands for the summary.
CREATE FUNCTION turnlog.spans(f turnlog.frame, from_turn int) RETURNS int[]
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    spans int[] := CASE WHEN from_turn = 0 THEN '{{0,0}}' ELSE '{}' END::int[];
    exposed int;
BEGIN
    IF (f.summary).seq IS NOT NULL AND f.last_turn > 0 THEN
        spans := spans || CASE WHEN from_turn = 0 THEN '{{-1,-1}}'::int[] END;
        FOR exposed IN
            SELECT n FROM unnest((f.summary).exposed) n
            WHERE n BETWEEN greatest(f.first_turn, from_turn) AND f.last_turn ORDER BY n
        LOOP
            spans := spans || ARRAY[[exposed, exposed]];
        END LOOP;
        from_turn := greatest(from_turn, (f.summary).through + 1);
    ELSIF NOT f.cut THEN
        RETURN ARRAY[[from_turn, f.last_turn]];
    END IF;
    RETURN spans || ARRAY[[greatest(f.first_turn, from_turn), f.last_turn]];
END
$$;

-- The context as rows, which reach a client sooner than one large value. Each holds one or more messages, joined by
-- commas. The last has no turn_no, and holds the rest of the answer: {key, system, replaces, seq, cursor}.
CREATE FUNCTION turnlog.context_rows(
    task_id text, format text DEFAULT NULL, last_turns int DEFAULT NULL, max_bytes int DEFAULT NULL,
    step int DEFAULT NULL, cursor text DEFAULT NULL, tenant text DEFAULT NULL
) RETURNS TABLE (turn_no int, messages text)
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET work_mem = '32MB' AS $$
#variable_conflict use_variable
DECLARE
    head turnlog.task_heads := turnlog.read_head(task_id, tenant);
    f turnlog.frame := turnlog.frame_of(head, format, last_turns, max_bytes, step);
    now turnlog.held := turnlog.held_now(head, f);
    held turnlog.held;
    span int[];
    outline record;
    piece turnlog.piece;
    preamble text;
    disturbed int := 0;
BEGIN
    IF cursor IS NOT NULL THEN
        held := turnlog.still_held(f.task_id, cursor, now);
        disturbed := coalesce(held.disturbed, 0);
    END IF;
    FOREACH span SLICE 1 IN ARRAY turnlog.spans(f, coalesce(held.last_turn, 0)) LOOP
        IF span[1] < 0 THEN
            RETURN QUERY SELECT 0, turnlog.render_summary(f);
            disturbed := greatest(disturbed, head.summaries_seq);
            CONTINUE;
        END IF;
        outline := turnlog.outline(f, span[1], span[2],
            CASE WHEN f.cut AND span[1] > 0 THEN turnlog.for_good() ELSE disturbed END);
        FOREACH piece IN ARRAY coalesce(outline.pieces, '{}') LOOP
            IF piece.messages IS NOT NULL THEN
                turn_no := piece.first_turn;
                messages := piece.messages;
                RETURN NEXT;
                CONTINUE;
            END IF;
            RETURN QUERY
            SELECT e.turn_no, turnlog.replayed(e.wire, e.data, e.marks, e.turn_no, e.seq, f.marks_from, f.marks_dropped)
            FROM turnlog.trace_events e
            WHERE e.task_id = f.task_id AND e.turn_no BETWEEN piece.first_turn AND piece.last_turn
              AND e.shape IS NOT NULL AND e.role IS NOT NULL
            ORDER BY e.turn_no, e.seq;
        END LOOP;
        preamble := coalesce(preamble, outline.preamble);
        disturbed := outline.disturbed;
        IF outline.before_last IS NOT NULL THEN
            now.disturbed := outline.before_last;
            now.last_items := coalesce(outline.last_items, 0);
        END IF;
    END LOOP;

    now.disturbed := coalesce(now.disturbed, disturbed);
    turn_no := NULL;
    messages := concat(
        '{"key":"', (f.traits).list_key, '","seq":', coalesce(now.seq, 0),
        ',"system":' || preamble, ',"replaces":' || held.last_items,
        CASE WHEN now.seq IS NOT NULL THEN ',"cursor":"' || now::text || '"' END, '}');
    RETURN NEXT;
END
$$;

COMMENT ON FUNCTION turnlog.context_rows IS
    'What context and context_since are built on, as rows. The fastest way to read a long context.';
