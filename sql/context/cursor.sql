-- A cursor says which context a caller has. It is this type as JSON text, without its nulls.
CREATE TYPE turnlog.cursor AS (
    -- What the model saw, as its frame had it. Replies keep these in trace_events.seen, so the names must not change.
    seq         int,
    format      text,
    gate        bigint, -- the last of the frame's gates
    cut         turnlog.cut,
    holds_from  bigint, -- NULL with no cut
    media_cost  int,
    asked       turnlog.asked,
    tokens      int,
    mix         turnlog.mix, -- see rates.sql

    -- What a later read needs to send only what is new.
    nonce       int,
    task        int,    -- a hash of the task's id
    fingerprint bigint,
    plan        turnlog.plan,
    resume      bigint, -- the step from which a later read starts again,
    items       int     -- and how many of the context's items came from there on
);

-- A hash of the arguments, and of all else outside the turns that a context depends on. f has only a window's cut.
CREATE FUNCTION turnlog._fingerprint_of(f turnlog.frame, rebuilt_at timestamptz, limits json) RETURNS bigint
LANGUAGE sql STABLE
RETURN hashtextextended(ROW(
    (f).format, (f).gates, (f).cut, (f).changed_seq, (f).marks, extract(epoch FROM rebuilt_at),
    ((f).asked).max_tokens, ((f).asked).bytes_per_token, limits
)::text, 0);

-- All but resume and items, which are known only once the context has been written.
CREATE FUNCTION turnlog._cursor_of(f turnlog.frame, fingerprint bigint) RETURNS turnlog.cursor
LANGUAGE sql IMMUTABLE
RETURN ROW((f).seq, (f).format, (f).gates[cardinality((f).gates)], (f).cut, nullif((f).holds_from, 0), (f).media_cost,
           (f).asked, (f).tokens, CASE WHEN ((f).rates).words IS NOT NULL THEN ((f).estimate).mix END,
           (f).nonce, hashtext((f).task_id), fingerprint, (f).plan, NULL, NULL)::turnlog.cursor;

CREATE FUNCTION turnlog._parsed_cursor(cursor json) RETURNS turnlog.cursor
LANGUAGE plpgsql STABLE AS $$
DECLARE
    parsed turnlog.cursor;
BEGIN
    IF json_typeof(cursor) = 'object' THEN
        parsed := json_populate_record(NULL::turnlog.cursor, cursor);
    END IF;
    IF num_nulls(parsed.seq, parsed.format, parsed.gate, parsed.task) > 0 THEN
        PERFORM turnlog._refuse('invalid_input', 'that is not a cursor that context_since returned');
    END IF;
    RETURN parsed;
END
$$;

-- The caller's cursor, if all that it has before resume still stands. Else NULL. That is so if the frame is the same,
-- and the events since have only added to resume or to later steps.
CREATE FUNCTION turnlog._still_held(f turnlog.frame, cursor text, fingerprint bigint) RETURNS turnlog.cursor
LANGUAGE plpgsql STABLE AS $$
DECLARE
    task text := f.task_id;
    held turnlog.cursor;
    stands boolean;
BEGIN
    IF cursor ~ '^\([-0-9,]+\)$' THEN
        RETURN NULL; -- a cursor of revision 0001, which a caller may hold across the upgrade
    END IF;
    held := turnlog._parsed_cursor(CASE WHEN starts_with(cursor, '{') THEN cursor::json END);
    IF (held.task = hashtext(task) AND held.fingerprint = fingerprint
        AND held.resume > turnlog._summary_step() AND held.resume <@ f.shown AND NOT f.is_past) IS NOT TRUE THEN
        RETURN NULL;
    END IF;
    -- The event that the cursor was made at must not have been rolled back, and no later one may
    SELECT bool_or(e.seq = held.seq AND e.nonce = held.nonce) AND bool_and(e.seq = held.seq OR (
               -- add to an earlier step,
               turnlog._touched_position(e.step, e.row_position, e.event_type) < held.resume
               -- hide or summarise anything,
               OR turnlog._takes_away(e.event_type, e.step) OR e.covers IS NOT NULL
               -- complete a stream or hide a row up to resume, so that what follows may join what came before,
               OR e.row_position <= held.resume AND (e.role = 'assistant' OR NOT turnlog._is_visible(e.row_status))
               -- or be a guest, whose results belong to an earlier step.
               OR e.answers IS NOT NULL AND turnlog._slot_of(e.step) = e.seq) IS NOT TRUE)
    INTO stands FROM turnlog.trace_events e WHERE e.task_id = task AND e.seq >= held.seq;
    RETURN CASE WHEN stands THEN held END;
END
$$;
