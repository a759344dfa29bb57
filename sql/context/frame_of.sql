-- The frame for a reader's arguments, in two stages, since a caller's cursor is judged between them.

-- With only a window's cut. With seen_by, the frame that a reply was made from, with all of its cut.
CREATE FUNCTION turnlog._frame_of(head turnlog.task_heads, format text, asked turnlog.asked, at_seq int, seen_by int)
RETURNS turnlog.frame
LANGUAGE plpgsql STABLE AS $$
DECLARE
    made record;
    seen turnlog.cursor;
    is_exact boolean := true;
    f turnlog.frame;
BEGIN
    IF least(asked.last_turns, asked.max_bytes, asked.step, at_seq + 1) < 1 THEN
        PERFORM turnlog._refuse('invalid_input',
            'last_turns, max_bytes and step must be at least 1, and at_seq at least 0');
    ELSIF seen_by IS NOT NULL THEN
        made := turnlog._made_from(head, seen_by);
        seen := made.seen;
        is_exact := made.is_exact AND seen.format = coalesce(format, seen.format) AND asked IS NULL;
    END IF;
    f := turnlog._whole_frame(head, coalesce(format, seen.format), coalesce(seen.seq, at_seq));
    f.is_exact := is_exact;
    IF f.has_signed THEN
        f := turnlog._with_digests(f);
    END IF;
    IF (f.rules).max_cache_marks IS NOT NULL THEN
        f.marks := turnlog._kept_marks(f);
    END IF;
    IF coalesce(asked.last_turns, asked.max_bytes) IS NOT NULL THEN
        f := turnlog._with_window(f, asked.last_turns, asked.max_bytes, coalesce(asked.step, 1));
        asked.window_start := (f.cut).first_step;
    ELSIF seen.holds_from IS NOT NULL THEN -- the reply's request was cut
        f.holds_from := seen.holds_from;
        f.media_cost := seen.media_cost;
        f := turnlog._with_cut(f, seen.cut);
    END IF;
    IF seen_by IS NOT NULL AND is_exact THEN
        f.asked := seen.asked;
        f.tokens := seen.tokens;
        f.is_fitted := true;
    ELSIF NOT asked IS NULL THEN
        f.asked := asked;
    END IF;
    RETURN f;
END
$$;

-- Cuts a frame further, to its format's limits and to max_tokens. held is the caller's cursor, if that still stands.
CREATE FUNCTION turnlog._fitted(f turnlog.frame, limits json, held turnlog.cursor) RETURNS turnlog.frame
LANGUAGE plpgsql STABLE AS $$
DECLARE
    plan_holds boolean := (held.plan).anchor < held.resume;
BEGIN
    IF f.is_fitted THEN
        RETURN f;
    ELSIF f.has_media OR limits IS NOT NULL THEN
        f := turnlog._within_limits(f, turnlog._limits_for(f.format, limits), held);
        plan_holds := plan_holds AND (f.cut).media_since IS NOT DISTINCT FROM (held.cut).media_since
            AND (f.cut).media_dropped IS NOT DISTINCT FROM (held.cut).media_dropped;
    END IF;
    IF (f.asked).max_tokens IS NOT NULL THEN
        f := turnlog._within_tokens(
            f, (f.asked).max_tokens, (f.asked).bytes_per_token, CASE WHEN plan_holds THEN held.plan END);
    END IF;
    RETURN f;
END
$$;
