-- The one place where a frame is measured. A size is in bytes of JSON. Under a budget, a token counts as the frame's
-- bytes_per_token, and what is estimated in tokens is turned into bytes by that: media always, and all else unless the
-- caller has fixed bytes_per_token.

CREATE FUNCTION turnlog._measure_of(
    step bigint, items text, bulk turnlog.bulk, rates turnlog.rates, bytes_per_token real
) RETURNS turnlog.measure
LANGUAGE plpgsql STABLE AS $$
DECLARE
    mix turnlog.mix := bulk.mix;
BEGIN
    IF mix.words IS NULL THEN
        IF rates.words IS NULL THEN
            RETURN ROW(step, octet_length(items) + 1::bigint, NULL::turnlog.mix); -- with its comma
        END IF;
        mix := turnlog._mix_of(items);
    END IF;
    RETURN ROW(step, ceil(bytes_per_token * turnlog._tokens_at(mix, coalesce(rates, '(1,1,1,1,1,1)')))::bigint,
               mix);
END
$$;

-- The stored messages of a range of steps. Bytes alone need no payload.
CREATE FUNCTION turnlog._stored_sizes(
    task text, first bigint, past_last bigint, rates turnlog.rates, bytes_per_token real, wanted text DEFAULT NULL
) RETURNS TABLE (seq int, bytes int, measure turnlog.measure)
LANGUAGE plpgsql STABLE AS $$ -- not SQL: Citus would not see the table in a function that is inlined
BEGIN
    IF past_last IS NULL THEN
        RETURN;
    END IF;
    RETURN QUERY
    SELECT e.seq, e.bytes, CASE
        WHEN e.media IS NULL AND (rates).words IS NULL OR e.scrubbed
            THEN ROW(e.step, coalesce(e.bytes + 1, 0) + turnlog._bytes_added(e.plain, e.role, e.format, wanted),
                     NULL)::turnlog.measure
        WHEN e.media IS NOT NULL AND bytes_per_token IS NOT NULL
            THEN turnlog._measure_of(
                e.step, NULL, turnlog._stored_bulk(e.bulk, e.format, e.data), rates, bytes_per_token)
        ELSE turnlog._measure_of(e.step, coalesce(e.wire, e.data::text), NULL, rates, bytes_per_token) END
    FROM turnlog.trace_events e
    WHERE e.task_id = task AND e.step >= first AND e.step < past_last AND e.role IS NOT NULL
    ORDER BY e.step;
END
$$;

-- A row for each stored message and each rendered piece, so a step may have several. What stands outside the list
-- counts at step 0, less the comma that the last item does not have.
CREATE FUNCTION turnlog._step_sizes(f turnlog.frame) RETURNS SETOF turnlog.measure
LANGUAGE plpgsql STABLE AS $$
DECLARE
    task text := f.task_id;
    wanted text := f.format;
    rates turnlog.rates := f.rates;
    bytes_per_token real := f.bytes_per_token;
BEGIN
    f.has_signed := false; -- so all signed reasoning counts: what stays of it depends on the cut that is being chosen
    RETURN QUERY
    SELECT (sizes.measure).* FROM (
        SELECT CASE
            WHEN p.stored_until IS NOT NULL THEN m.measure
            WHEN p.step IS NOT NULL THEN turnlog._measure_of(
                p.step, p.messages, CASE WHEN p.parts IS NOT NULL THEN turnlog._bulk_of(p.parts) END,
                rates, bytes_per_token)
            WHEN f.at_start THEN turnlog._measure_of(0, left(turnlog._outside_list(f, p.tail), -2), NULL,
                                                     rates, bytes_per_token) END AS measure
        FROM turnlog._pieces(f) p
        LEFT JOIN LATERAL turnlog._stored_sizes(task, p.step, p.stored_until, rates, bytes_per_token, wanted) m ON true
        OFFSET 0) AS sizes
    WHERE (sizes.measure).size IS NOT NULL;
END
$$;

CREATE FUNCTION turnlog._outside_list(f turnlog.frame, tail turnlog.context_tail) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN turnlog._fragment(
        (f.rules).list_key, (f.rules).preamble_key, tail.preamble, (f.rules).tools_key, tail.tools, '');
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

CREATE FUNCTION turnlog._sizes(f turnlog.frame, span int8multirange) RETURNS turnlog.measure[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN CASE WHEN f.shown && span THEN ARRAY(SELECT s FROM turnlog._step_sizes(turnlog._narrowed(f, span)) s)
                ELSE '{}' END;
END
$$;

-- The sum of those from one position up to another.
CREATE FUNCTION turnlog._total(sizes turnlog.measure[], first bigint DEFAULT 0, past_last bigint DEFAULT NULL)
RETURNS turnlog.measure
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN (SELECT ROW(first, coalesce(sum(s.size), 0), ROW(
                       coalesce(sum((s.mix).words), 0), coalesce(sum((s.mix).digits), 0),
                       coalesce(sum((s.mix).wide), 0), coalesce(sum((s.mix).rare), 0),
                       coalesce(sum((s.mix).opaque), 0), coalesce(sum((s.mix).markup), 0)))::turnlog.measure
            FROM unnest(sizes) s WHERE s.step >= first AND (s.step >= past_last) IS NOT TRUE);
END
$$;

CREATE FUNCTION turnlog._size_of(f turnlog.frame, span int8multirange) RETURNS bigint
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (turnlog._total(turnlog._sizes(f, span))).size;
END
$$;

-- The sizes of a span's last steps: all of them, or as many as take more than enough. It measures backwards in
-- batches, so that the cost follows the budget and not the length of the task.
CREATE FUNCTION turnlog._last_sizes(f turnlog.frame, span int8multirange, enough bigint) RETURNS turnlog.measure[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    task text := f.task_id;
    batch int := least(32, 8 + greatest(enough, 0) / 256); -- messages
    start bigint;
    measured bigint := 0;
    counted int := 0;
    sizes turnlog.measure[] := '{}';
BEGIN
    span := span * f.shown;
    WHILE NOT isempty(span) AND measured <= enough LOOP
        SELECT m.step INTO start FROM turnlog._stored_messages m
        WHERE m.task_id = task AND m.step >= lower(span) AND m.step < upper(span)
        ORDER BY m.step DESC OFFSET batch LIMIT 1;
        start := coalesce(start, lower(span));
        sizes := turnlog._sizes(f, span - turnlog._positions(0, start)) || sizes;
        measured := (turnlog._total(sizes)).size;
        span := span * turnlog._positions(0, start);
        counted := counted + batch;
        -- A few more than should make up the rest at the average size so far.
        batch := least(8 + counted * greatest(enough - measured, 0) / greatest(measured, 1), 4 * counted);
    END LOOP;
    RETURN sizes;
END
$$;
