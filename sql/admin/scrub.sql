-- Removes payloads and keeps the events. Their stamps still replay, and their digests still answer retries.
CREATE FUNCTION turnlog.scrub(task text, seqs int[]) RETURNS int
LANGUAGE plpgsql AS $$
DECLARE
    at_seq int;
    e turnlog.trace_events;
    paid record;
    removed int := 0;
BEGIN
    FOREACH at_seq IN ARRAY seqs LOOP
        e := turnlog.event_at(task, at_seq);
        CONTINUE WHEN e.seq IS NULL OR e.scrubbed;
        e.digest := CASE WHEN coalesce(e.event_id, e.ending, e.name) IS NOT NULL OR e.role = 'user'
                         THEN turnlog.digest(e) END;
        paid := turnlog.usage_of(CASE WHEN e.wire IS NOT NULL THEN e.data END, e.meta);
        e.meta := CASE WHEN paid.usage IS NOT NULL THEN to_json(paid) END;
        UPDATE turnlog.trace_events l
        SET data = '{}', meta = e.meta, wire = NULL, marks = NULL, text_hash = NULL, digest = e.digest, scrubbed = true
        WHERE l.task_id = task AND l.seq = e.seq;
        removed := removed + 1;
    END LOOP;
    RETURN removed;
END
$$;
