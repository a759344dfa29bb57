-- A digest is a provider's own summary of all that came before it, which only its format can read. One that must be
-- the first thing in a request is a restart. A reader gives such a part the variant "digest" or "restart".
--
-- When something that a digest may hold is taken back, the digest goes, and the rest of its message stays. A redaction
-- cuts it out of the log. After a retraction it is outdated: it stays in the log, and is sent to nobody.

-- A message as the log keeps it after a redaction. Its hash is of what is left, so that a retry can still be known.
CREATE FUNCTION turnlog._with_digests_cut(e turnlog.trace_events) RETURNS turnlog.trace_events
LANGUAGE plpgsql STABLE AS $$
BEGIN
    e.data := turnlog._without_digests(e.format, e.data);
    e.checksum := turnlog._checksum(e.event_type, e.format, e.data, e.meta);
    RETURN e;
END
$$;

-- Whether something was redacted while this reply was on its way.
CREATE FUNCTION turnlog._missed_redaction(e turnlog.trace_events) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
DECLARE
    task text := e.task_id;
    made_at int := e.seen ->> 'seq';
BEGIN
    RETURN EXISTS (SELECT FROM turnlog.trace_events r
                   WHERE r.task_id = task AND r.seq > made_at AND r.event_type = 'redacted');
END
$$;

-- The retraction that outdated any digest in this message, in a read up to some event. NULL if there is none.
CREATE FUNCTION turnlog._outdated_since(e turnlog.trace_events, up_to int) RETURNS int
LANGUAGE plpgsql STABLE AS $$
DECLARE
    task text := e.task_id;
    made_at int := coalesce((e.seen ->> 'seq')::int, e.seq);
BEGIN
    RETURN (SELECT min(r.since) FROM turnlog.repairs r
            WHERE r.task_id = task AND r.reason = 'retracted' AND r.seq < e.seq
              AND r.since > made_at AND r.since <= up_to);
END
$$;

-- An event's data, less any outdated digest: for whoever takes messages as stored, and may send them to a model.
CREATE FUNCTION turnlog._sound_data(e turnlog.trace_events) RETURNS json
LANGUAGE plpgsql STABLE AS $$
DECLARE
    rest json := CASE WHEN e.role IS NOT NULL THEN turnlog._without_digests(e.format, e.data) END;
BEGIN
    RETURN CASE WHEN rest IS NULL THEN e.data
                WHEN turnlog._outdated_since(e, turnlog._last_seq(e.task_id)) IS NULL THEN e.data ELSE rest END;
END
$$;

-- Notes which of a frame's digests are outdated. If the others include a restart, the frame begins at the latest of
-- them, of either sort. Turn 0's instructions stay. The format's arrange leaves out what comes earlier in that step.
CREATE FUNCTION turnlog._with_digests(f turnlog.frame) RETURNS turnlog.frame
LANGUAGE plpgsql STABLE AS $$
DECLARE
    task text := f.task_id;
    digest record;
    message turnlog.trace_events;
    since int;
    latest_step bigint;
    latest_seq int;
BEGIN
    FOR digest IN
        SELECT d.* FROM (
            -- With no restart and no retraction, digests change nothing, however many they are.
            SELECT r.step, r.seq, r.reason, bool_or(r.reason <> 'digest') OVER () AS matters
            FROM turnlog.repairs r
            WHERE r.task_id = task AND r.reason IN ('digest', 'restart', 'retracted')) d
        WHERE d.matters AND d.reason <> 'retracted' AND d.step <@ f.standing AND d.seq <= f.seq
        ORDER BY d.step DESC, d.seq DESC
    LOOP
        CONTINUE WHEN turnlog._is_hidden(task, digest.step, digest.seq, f.seq);
        message := turnlog._event_at(task, digest.seq);
        since := turnlog._outdated_since(message, f.seq);
        IF since IS NOT NULL THEN
            f.outdated := f.outdated || ROW(digest.step, digest.seq, since)::turnlog.outdated_digest;
        END IF;
        CONTINUE WHEN since IS NOT NULL OR message.format <> f.format;
        latest_step := coalesce(latest_step, digest.step);
        latest_seq := coalesce(latest_seq, digest.seq);
        CONTINUE WHEN digest.reason = 'digest' OR NOT digest.step <@ f.shown; -- a summary has replaced that restart
        f.shown := f.standing - turnlog._positions(0, latest_step) + coalesce((
            SELECT range_agg(turnlog._only_step(e.step)) FROM turnlog.trace_events e
            WHERE e.task_id = task AND e.step >= 0 AND e.step < least(latest_step, turnlog._position_of(1))
              AND e.role = 'system' AND (e.meta IS NULL -- else it may be anyone's message, for the model alone
                  OR (turnlog._read_message(e.format, e.data, NULL)).role = 'system')), '{}');
        f.summarised := f.standing - f.shown;
        f.summary_seq := NULL;
        f.changed_seq := greatest(f.changed_seq, latest_seq);
        EXIT;
    END LOOP;
    RETURN f;
END
$$;
