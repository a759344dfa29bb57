-- How many bytes of JSON a frame would make, for windows and budgets.

-- A row for each stored message and each rendered piece, so a step may have several. Each counts with its comma, and
-- what stands outside the list counts at step 0. Given a media_cost, an image or a file counts as that and not as its
-- base64.
CREATE FUNCTION turnlog._step_sizes(f turnlog.frame) RETURNS TABLE (step bigint, bytes bigint)
LANGUAGE plpgsql STABLE AS $$
DECLARE
    task text := f.task_id;
    media_cost int := f.media_cost;
BEGIN
    f.has_signed := false; -- so all signed reasoning counts: what stays of it depends on the cut that is being chosen
    RETURN QUERY
    SELECT * FROM (
        SELECT coalesce(m.step, p.step, 0), CASE
                   WHEN p.step IS NULL THEN CASE WHEN f.at_start THEN turnlog._bytes_outside(f, p.tail) END
                   WHEN p.messages IS NOT NULL THEN octet_length(p.messages) + 1 + coalesce(p.media_bytes, 0)
                   WHEN m.media IS NULL OR media_cost IS NOT NULL
                       THEN m.bytes + 1 + coalesce(m.media::bigint * media_cost, 0)
                   ELSE octet_length(m.text) + 1 END::bigint AS size
        FROM turnlog._pieces(f) p
        LEFT JOIN LATERAL (
            SELECT s.step, s.bytes, s.media,
                   CASE WHEN s.media IS NOT NULL AND media_cost IS NULL THEN s.text END AS text
            FROM turnlog._stored_messages s
            WHERE s.task_id = task AND s.step >= p.step AND s.step < p.stored_until ORDER BY s.step) m ON true) AS sizes
    WHERE size IS NOT NULL;
END
$$;

-- Less one, because each item is counted with a comma.
CREATE FUNCTION turnlog._bytes_outside(f turnlog.frame, tail turnlog.context_tail) RETURNS int
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN octet_length(turnlog._fragment(
        (f.rules).list_key, (f.rules).preamble_key, tail.preamble, (f.rules).tools_key, tail.tools, '')) - 1;
END
$$;

-- A frame that reads only these positions, as they would stand within the whole.
CREATE FUNCTION turnlog._narrowed(f turnlog.frame, span int8multirange) RETURNS turnlog.frame
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    f.at_start := f.at_start AND 0::bigint <@ span;
    f.at_end := f.at_end AND upper(span) >= upper(f.shown);
    f.shown := f.shown * span;
    RETURN f;
END
$$;

CREATE FUNCTION turnlog._size_of(f turnlog.frame, span int8multirange) RETURNS bigint
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN CASE WHEN f.shown && span
        THEN (SELECT coalesce(sum(s.bytes), 0) FROM turnlog._step_sizes(turnlog._narrowed(f, span)) s) ELSE 0 END;
END
$$;

-- The step_sizes of a span's last steps: all of them, or as many as have more than enough bytes. It measures backwards
-- in batches, so that the cost follows the budget and not the length of the task.
CREATE FUNCTION turnlog._last_sizes(f turnlog.frame, span int8multirange, enough bigint)
RETURNS TABLE (step bigint, bytes bigint)
LANGUAGE plpgsql STABLE AS $$
DECLARE
    task text := f.task_id;
    batch int := 32; -- messages
    start bigint;
    measured bigint := 0;
    counted int := 0;
BEGIN
    span := span * f.shown;
    WHILE NOT isempty(span) AND measured <= enough LOOP
        SELECT m.step INTO start FROM turnlog._stored_messages m
        WHERE m.task_id = task AND m.step >= lower(span) AND m.step < upper(span)
        ORDER BY m.step DESC OFFSET batch LIMIT 1;
        start := coalesce(start, lower(span));
        FOR step, bytes IN SELECT * FROM turnlog._step_sizes(turnlog._narrowed(f, span - turnlog._positions(0, start)))
        LOOP
            measured := measured + bytes;
            RETURN NEXT;
        END LOOP;
        span := span * turnlog._positions(0, start);
        counted := counted + batch;
        -- A few more than should make up the rest at the average size so far.
        batch := least(8 + counted * greatest(enough - measured, 0) / greatest(measured, 1), 4 * counted);
    END LOOP;
END
$$;
