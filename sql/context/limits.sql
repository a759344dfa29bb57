-- A provider refuses a request with too many images or documents, or too many bytes of them. The oldest give way.
-- They go a quarter of the limit at a time, so that the prefix holds in between.

-- The format's limits, with any that the caller has changed. A null there lifts one.
CREATE FUNCTION turnlog._limits_for(format text, changed json) RETURNS turnlog.limits
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF changed IS NULL THEN
        RETURN turnlog._limits(format);
    ELSIF (CASE WHEN json_typeof(changed) <> 'object' THEN true ELSE EXISTS (
        SELECT FROM json_each(changed) l
        WHERE l.key NOT IN ('images', 'documents', 'bytes') OR l.value::text !~ '^(null|[0-9]{1,15})$') END) THEN
        PERFORM turnlog._refuse('invalid_input',
            'limits must be an object that gives "images", "documents" or "bytes" a whole number, or null');
    END IF;
    RETURN json_populate_record(turnlog._limits(format), changed);
END
$$;

-- Whether these amounts are more than a share of the limits.
CREATE FUNCTION turnlog._exceeds(amount turnlog.limits, limits turnlog.limits, share numeric) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN ((amount).images > ceil((limits).images * share) OR (amount).documents > ceil((limits).documents * share)
        OR (amount).bytes > (limits).bytes * share) IS TRUE;

-- The messages with images or files that a frame sends, from a position on.
CREATE FUNCTION turnlog._media_messages(f turnlog.frame, start bigint)
RETURNS TABLE (step bigint, seq int, images int, documents int, bytes bigint)
LANGUAGE plpgsql STABLE AS $$
DECLARE
    task text := f.task_id;
BEGIN
    RETURN QUERY
    SELECT m.step, m.seq, b.images, b.documents, b.bytes
    FROM unnest(f.shown - turnlog._positions(0, start)) AS span, LATERAL (
        SELECT e.step, e.seq, e.bulk, e.format, e.data FROM turnlog.trace_events e
        WHERE e.task_id = task AND e.step >= lower(span) AND e.step < upper(span) AND e.media > 0
          AND e.scrubbed IS NULL AND turnlog._was_there(e.seq, f.seq)
        ORDER BY e.step, e.seq OFFSET 0) m, turnlog._stored_bulk(m.bulk, m.format, m.data) b
    WHERE NOT turnlog._is_hidden(task, m.step, m.seq, f.seq);
END
$$;

-- How many of a step's images and files must go, from the first, if it alone is over the limits.
CREATE FUNCTION turnlog._surplus_media(f turnlog.frame, of_step bigint, limits turnlog.limits) RETURNS int
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT count(*) FROM (
        SELECT ROW(count(*) FILTER (WHERE m.type = 'image') OVER later,
                   count(*) FILTER (WHERE m.type = 'file') OVER later,
                   sum(coalesce(octet_length(coalesce(m.url, m.text)), 0)) OVER later)::turnlog.limits AS amount
        FROM turnlog._media_messages(f, of_step) s, turnlog._event_at(f.task_id, s.seq) e,
             unnest((turnlog._read_message(e.format, e.data, NULL)).parts) WITH ORDINALITY p,
             unnest(p.media) WITH ORDINALITY m
        WHERE s.step = of_step
        WINDOW later AS (ORDER BY s.seq DESC, p.ordinality DESC, m.ordinality DESC)) AS from_each_on
        WHERE turnlog._exceeds(amount, limits, 1));
END
$$;

-- Goes through the steps with media in order, as the conversation did, from where an earlier read's cut left them.
CREATE FUNCTION turnlog._media_cut(f turnlog.frame, limits turnlog.limits, cut turnlog.cut) RETURNS turnlog.cut
LANGUAGE plpgsql STABLE AS $$
DECLARE
    next record;
    steps bigint[];
    amounts turnlog.limits[];
    oldest int := 1; -- of those that stay,
    total turnlog.limits := ROW(0, 0, 0); -- and what they add up to
BEGIN
    FOR next IN
        SELECT m.step, ROW(sum(m.images), sum(m.documents), sum(m.bytes))::turnlog.limits AS amount
        FROM turnlog._media_messages(f, coalesce(cut.media_until, 0)) m GROUP BY m.step ORDER BY m.step
    LOOP
        steps := steps || next.step;
        amounts := amounts || next.amount;
        total := ROW(total.images + (next.amount).images, total.documents + (next.amount).documents,
                     total.bytes + (next.amount).bytes);
        CONTINUE WHEN NOT turnlog._exceeds(total, limits, 1);
        WHILE steps[oldest] < next.step AND turnlog._exceeds(total, limits, 0.75) LOOP
            total := ROW(total.images - (amounts[oldest]).images, total.documents - (amounts[oldest]).documents,
                         total.bytes - (amounts[oldest]).bytes);
            oldest := oldest + 1;
        END LOOP;
        cut.media_until := steps[oldest];
        cut.media_since := next.step;
    END LOOP;
    cut.media_dropped := CASE WHEN turnlog._exceeds(total, limits, 1)
                              THEN turnlog._surplus_media(f, cut.media_until, limits) END;
    RETURN cut;
END
$$;

-- held is the caller's cursor, if that still stands.
CREATE FUNCTION turnlog._within_limits(f turnlog.frame, limits turnlog.limits, held turnlog.cursor)
RETURNS turnlog.frame
LANGUAGE plpgsql STABLE AS $$
DECLARE
    cut turnlog.cut;
BEGIN
    IF (held.cut).media_since >= held.resume THEN -- the step that made the caller's cut may have grown since
        held := NULL;
    END IF;
    cut.media_until := (held.cut).media_until;
    cut.media_dropped := (held.cut).media_dropped;
    cut.media_since := (held.cut).media_since;
    IF held.resume IS NULL OR EXISTS (SELECT FROM turnlog._media_messages(f, held.resume)) THEN
        cut := turnlog._media_cut(f, limits, cut);
    END IF;
    f.holds_from := greatest(f.holds_from, cut.media_since);
    RETURN CASE WHEN cut.media_until IS NULL THEN f ELSE turnlog._with_cut(f, cut) END;
END
$$;
