-- An event without its payload. Its stamps still replay, and it keeps what it cost and whether it made a row.
-- A record keeps its meta, and a fork's origin all that it has, since those hold no text; see lineage.sql.
-- A checksum lets a retry be compared with it, and would let anyone test a guess at the text.
CREATE FUNCTION turnlog._scrubbed(e turnlog.trace_events, keep_checksum boolean) RETURNS turnlog.trace_events
LANGUAGE plpgsql STABLE AS $$
DECLARE
    paid turnlog.usage_report := turnlog._report_of(
        e.format, CASE WHEN turnlog._may_report(e.role, e.plain, e.wire) THEN e.data END, e.meta);
BEGIN
    IF e.role <> 'user' THEN
        e.row_position := (turnlog._line_of(e)).position;
    END IF;
    e.checksum := CASE WHEN keep_checksum AND e.event_id IS NOT NULL
                     THEN turnlog._checksum(e.event_type, e.format, e.data, e.meta) END;
    IF (e.event_type, e.event_id) IS DISTINCT FROM ('trace.forked', 'turnlog.fork') THEN
        e.data := '{}';
        e.meta := CASE WHEN e.event_type = 'record' THEN e.meta WHEN paid.usage IS NOT NULL THEN to_json(paid) END;
    END IF;
    e.wire := NULL;
    e.bytes := NULL;
    e.gist := NULL;
    e.bulk := NULL;
    e.scrubbed := true;
    RETURN e;
END
$$;

-- Scrubs these events, and returns how many of them still had a payload.
CREATE FUNCTION turnlog._scrub(task text, seqs int[], keep_checksum boolean) RETURNS int
LANGUAGE plpgsql AS $$
DECLARE
    at_seq int;
    e turnlog.trace_events;
    removed int := 0;
BEGIN
    FOREACH at_seq IN ARRAY seqs LOOP
        e := turnlog._event_at(task, at_seq);
        CONTINUE WHEN e.seq IS NULL OR e.scrubbed AND (keep_checksum OR e.checksum IS NULL);
        removed := removed + (e.scrubbed IS NULL)::int;
        e := turnlog._scrubbed(e, keep_checksum);
        UPDATE turnlog.trace_events l
        SET (data, meta, wire, bytes, gist, bulk, checksum, row_position, scrubbed) =
            (e.data, e.meta, e.wire, e.bytes, e.gist, e.bulk, e.checksum, e.row_position, true)
        WHERE l.task_id = task AND l.seq = e.seq;
        IF e.meta IS NOT NULL THEN -- its report is now read from there
            PERFORM turnlog._project_usage(e);
        END IF;
    END LOOP;
    RETURN removed;
END
$$;
