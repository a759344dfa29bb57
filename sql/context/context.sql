-- A request fragment from its preamble and its tools, if any, and its items joined by commas.
CREATE FUNCTION turnlog._fragment(
    list_key text, preamble_key text, preamble text, tools_key text, tools text, items text
) RETURNS text
LANGUAGE sql STABLE
RETURN concat('{', '"' || preamble_key || '":' || preamble || ',', '"' || tools_key || '":' || tools || ',',
              '"', list_key, '":[', items, ']}');

-- All that an answer has beside its items, as JSON.
CREATE FUNCTION turnlog._trailer(
    rules turnlog.format_traits, now turnlog.cursor, tail turnlog.context_tail, replaces int, is_exact boolean
) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    now.resume := tail.resume;
    now.items := tail.items;
    RETURN concat(
        '{"key":"', rules.list_key, '","seq":', now.seq, ',"awaits_reply":', (tail.awaits_reply IS NOT FALSE)::text,
        ',"system":' || tail.preamble || ',"system_key":"' || rules.preamble_key || '"', ',"replaces":' || replaces,
        ',"tools":' || tail.tools || ',"tools_key":"' || rules.tools_key || '"',
        ',"tokens":' || now.tokens, CASE WHEN NOT is_exact THEN ',"exact":false' END,
        CASE WHEN now.task IS NOT NULL THEN ',"cursor":' || to_json(json_strip_nulls(to_json(now))::text)::text END,
        '}');
END
$$;

-- The context as rows, which reach a client sooner than one large value. Each holds one or more messages, joined by
-- commas. The last has no turn_no, and holds the trailer.
CREATE FUNCTION turnlog.context_rows(
    task_id text, format text DEFAULT NULL, last_turns int DEFAULT NULL, max_bytes int DEFAULT NULL,
    step int DEFAULT NULL, cursor text DEFAULT NULL, tenant text DEFAULT NULL, at_seq int DEFAULT NULL,
    max_tokens int DEFAULT NULL, bytes_per_token real DEFAULT NULL, seen_by int DEFAULT NULL,
    limits json DEFAULT NULL
) RETURNS TABLE (turn_no int, messages text)
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET work_mem = '32MB' AS $$
#variable_conflict use_variable
DECLARE
    head turnlog.task_heads := turnlog._read_head(task_id, tenant);
    f turnlog.frame := turnlog._frame_of(
        head, format, ROW(last_turns, max_bytes, step, max_tokens, bytes_per_token, NULL), at_seq, seen_by);
    task text := f.task_id;
    wanted text := f.format;
    fingerprint bigint := turnlog._fingerprint_of(f, head.rebuilt_at, limits);
    held turnlog.cursor := CASE WHEN cursor IS NOT NULL THEN turnlog._still_held(f, cursor, fingerprint) END;
    whole int8multirange; -- what the request shows, with what the caller holds
    now turnlog.cursor;
BEGIN
    IF f.has_media OR max_tokens IS NOT NULL OR limits IS NOT NULL THEN
        f := turnlog._fitted(f, limits, held);
    END IF;
    now := turnlog._cursor_of(f, fingerprint);
    whole := f.shown;
    IF held.resume IS NOT NULL AND (held.cut, held.holds_from) IS NOT DISTINCT FROM (now.cut, now.holds_from) THEN
        f.shown := f.shown - turnlog._positions(0, held.resume);
        f.at_start := false;
    ELSE
        held.items := NULL; -- so that replaces is NULL: this is the whole context
    END IF;
    -- A lateral join is a nested loop, so the rows come in the order of the pieces, and within one in the index's.
    RETURN QUERY
    SELECT turnlog._turn_of(coalesce(m.step, p.step)),
           coalesce(m.text, p.messages, turnlog._trailer(f.rules, now, p.tail, held.items, f.is_exact))
    FROM turnlog._pieces(f, whole) p
    LEFT JOIN LATERAL (SELECT s.step, turnlog._as_sent(s.text, s.plain, s.role, s.format, wanted) AS text
                       FROM turnlog._stored_messages s
                       WHERE s.task_id = task AND s.step >= p.step AND s.step < p.stored_until
                       ORDER BY s.step, s.seq) m ON true
    WHERE m.step IS NOT NULL OR p.stored_until IS NULL;
END
$$;

COMMENT ON FUNCTION turnlog.context_rows IS
    'What context and context_since are built on, as rows. The fastest way to read a long context.';

CREATE FUNCTION turnlog.context_since(
    task_id text, cursor text DEFAULT NULL, format text DEFAULT NULL, last_turns int DEFAULT NULL,
    max_bytes int DEFAULT NULL, step int DEFAULT NULL, tenant text DEFAULT NULL, at_seq int DEFAULT NULL,
    max_tokens int DEFAULT NULL, bytes_per_token real DEFAULT NULL, seen_by int DEFAULT NULL, limits json DEFAULT NULL,
    OUT context json, OUT replaces int, OUT next_cursor text, OUT seq int, OUT awaits_reply boolean,
    OUT tokens int, OUT exact boolean
) LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    list text;
    trailer json;
BEGIN
    SELECT string_agg(r.messages, ',') FILTER (WHERE r.turn_no IS NOT NULL),
           min(r.messages) FILTER (WHERE r.turn_no IS NULL)
    INTO list, trailer FROM turnlog.context_rows(
        task_id, format, last_turns, max_bytes, step, cursor, tenant, at_seq, max_tokens, bytes_per_token, seen_by,
        limits) r;
    context := turnlog._fragment(trailer ->> 'key', trailer ->> 'system_key', (trailer -> 'system')::text,
                                 trailer ->> 'tools_key', (trailer -> 'tools')::text, list);
    replaces := trailer ->> 'replaces';
    next_cursor := trailer ->> 'cursor';
    seq := trailer ->> 'seq';
    awaits_reply := trailer ->> 'awaits_reply';
    tokens := trailer ->> 'tokens';
    exact := trailer -> 'exact' IS NULL;
END
$$;

COMMENT ON FUNCTION turnlog.context_since IS
    'For a caller that holds a context: drop its last "replaces" messages and add these. '
    'If replaces is NULL, this is all of it.';

CREATE FUNCTION turnlog.context(
    task_id text, format text DEFAULT NULL, last_turns int DEFAULT NULL, max_bytes int DEFAULT NULL,
    step int DEFAULT NULL, tenant text DEFAULT NULL, at_seq int DEFAULT NULL,
    max_tokens int DEFAULT NULL, bytes_per_token real DEFAULT NULL, limits json DEFAULT NULL
) RETURNS json
LANGUAGE sql STABLE
RETURN (turnlog.context_since(
    task_id, NULL, format, last_turns, max_bytes, step, tenant, at_seq, max_tokens, bytes_per_token, NULL, limits
)).context;

COMMENT ON FUNCTION turnlog.context IS
    'What the model gets: {"messages": ...}, {"input": ...} or {"system": ..., "messages": ...}. '
    'Always a valid request.';

CREATE FUNCTION turnlog.seen(task_id text, seq int, tenant text DEFAULT NULL) RETURNS json
LANGUAGE sql STABLE
RETURN (turnlog.context_since(task_id, tenant => tenant, seen_by => coalesce(seq, 0))).context;

COMMENT ON FUNCTION turnlog.seen IS
    'The request that a reply was made from, through today''s gate and without what has since been redacted. '
    'It is a reconstruction if the reply named none: explain_reply says which.';
