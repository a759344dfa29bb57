-- The frame for a reader's arguments, but for max_tokens. With seen_by, the one that a reply was made from.
CREATE FUNCTION turnlog._frame_of(
    head turnlog.task_heads, format text, last_turns int, max_bytes int, step int, at_seq int, seen_by int
) RETURNS turnlog.frame
LANGUAGE plpgsql STABLE AS $$
DECLARE
    seen turnlog.cursor;
    f turnlog.frame;
BEGIN
    IF least(last_turns, max_bytes, step, at_seq + 1) < 1 THEN
        PERFORM turnlog._refuse('invalid_input',
            'last_turns, max_bytes and step must be at least 1, and at_seq at least 0');
    ELSIF seen_by IS NOT NULL THEN
        seen := turnlog._made_from(head, seen_by);
    END IF;
    f := turnlog._whole_frame(head, coalesce(format, seen.format), coalesce(seen.seq, at_seq));
    IF f.has_signed THEN
        f := turnlog._with_digests(f);
    END IF;
    IF (f.rules).max_cache_marks IS NOT NULL THEN
        f.marks := turnlog._kept_marks(f);
    END IF;
    IF coalesce(last_turns, max_bytes) IS NOT NULL THEN
        RETURN turnlog._with_window(f, last_turns, max_bytes, coalesce(step, 1));
    ELSIF seen.holds_from IS NOT NULL THEN -- the reply was made under a window or a budget
        f.holds_from := seen.holds_from;
        f.media_cost := seen.media_cost;
        RETURN turnlog._with_cut(f, seen.cut);
    END IF;
    RETURN f;
END
$$;
