-- Why a row of the transcript is not in a frame; NULL if it is. windowed is what it showed before any budget.
CREATE FUNCTION turnlog._left_out_because(seq int, step bigint, f turnlog.frame, windowed int8multirange)
RETURNS text
LANGUAGE sql IMMUTABLE
RETURN CASE
    WHEN seq > (f).seq THEN 'later'
    WHEN step <@ (f).shown THEN NULL
    WHEN step <@ (f).summarised THEN 'summarised'
    WHEN NOT step <@ (f).standing THEN CASE WHEN step >= upper((f).standing) THEN 'queued' ELSE 'other_version' END
    WHEN NOT step <@ windowed THEN 'window'
    ELSE 'max_tokens' END;

CREATE FUNCTION turnlog._explanation(reason text) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN CASE reason
    WHEN 'later' THEN 'It was said after this point.'
    WHEN 'summarised' THEN 'The model gets a summary in its place.'
    WHEN 'queued' THEN 'Its turn waits behind the one being answered.'
    WHEN 'other_version' THEN 'Another version of its turn was shown at this point.'
    WHEN 'window' THEN 'It is before the window.'
    WHEN 'max_tokens' THEN 'It gave way to fit max_tokens.'
    WHEN 'gated' THEN 'The model gets the same placeholder as the user.'
    WHEN 'failure' THEN 'The model gets the step and the reason in place of this notice.'
    WHEN 'media_left_out' THEN 'Its images and files gave way to fit max_tokens.'
    WHEN 'media_not_carried' THEN 'It has an attachment that this format cannot carry. The model gets the rest.'
END;

-- Whether a message has an attachment of which the format writes no more than of one that has no source.
CREATE FUNCTION turnlog._loses_media(stored_format text, data json, format text) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
DECLARE
    part turnlog.part;
    media turnlog.media;
    role text;
BEGIN
    FOREACH part IN ARRAY (turnlog._read_message(stored_format, data, NULL)).parts LOOP
        role := CASE part.role WHEN 'assistant' THEN 'assistant' ELSE 'user' END;
        FOREACH media IN ARRAY coalesce(part.media, '{}') LOOP
            IF turnlog._write(format, ARRAY[turnlog._new_part(role, 'media', media => ARRAY[media])], NULL)
               IS NOT DISTINCT FROM turnlog._write(format, ARRAY[turnlog._new_part(role, 'media')], NULL) THEN
                RETURN true;
            END IF;
        END LOOP;
    END LOOP;
    RETURN false;
END
$$;

CREATE FUNCTION turnlog.explain(
    task_id text, format text DEFAULT NULL, last_turns int DEFAULT NULL, max_bytes int DEFAULT NULL,
    step int DEFAULT NULL, tenant text DEFAULT NULL, at_seq int DEFAULT NULL, max_tokens int DEFAULT NULL,
    bytes_per_token real DEFAULT NULL, seen_by int DEFAULT NULL
) RETURNS TABLE ("position" bigint, seq int, turn_id text, role text, sent boolean, reason text, explanation text)
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    head turnlog.task_heads := turnlog._read_head(task_id, tenant);
    f turnlog.frame := turnlog._frame_of(head, format, last_turns, max_bytes, step, at_seq, seen_by);
    task text := f.task_id;
    wanted text := f.format;
    -- With seen_by, the frame has its reply's cut already. A cut with a question is a budget's.
    windowed int8multirange := CASE WHEN (f.cut).question IS NULL THEN f.shown ELSE f.standing END;
BEGIN
    IF max_tokens IS NOT NULL THEN
        f := turnlog._within_tokens(f, max_tokens, bytes_per_token, NULL);
    END IF;
    RETURN QUERY
    SELECT r.position, r.seq, r.turn_id, r.role, r.because IS NULL, coalesce(r.because, r.difference),
           turnlog._explanation(coalesce(r.because, r.difference))
    FROM (SELECT t.position, t.seq, t.turn_id::text COLLATE "default" AS turn_id, t.role,
                 turnlog._left_out_because(t.seq, e.step, f, windowed) AS because,
                 CASE WHEN t.gated THEN 'gated' WHEN t.status = 'notice' THEN 'failure'
                      WHEN e.media > 0 AND e.step <@ f.cleared THEN 'media_left_out'
                      WHEN e.media IS NULL OR e.format = wanted THEN NULL
                      WHEN turnlog._loses_media(e.format, e.data, wanted) THEN 'media_not_carried' END AS difference
          FROM turnlog._gated_transcript t, LATERAL (
              SELECT l.step, l.media, l.format, l.data FROM turnlog.trace_events l
              WHERE l.task_id = task AND l.seq = coalesce(t.message_seq, t.seq) OFFSET 0) e
          WHERE t.task_id = task AND turnlog._is_visible(t.status) AND NOT t.position <@ head.hidden) r
    ORDER BY r.position;
END
$$;

COMMENT ON FUNCTION turnlog.explain IS
    'For each row of turnlog.messages, under context''s arguments: whether the model gets it and, if not, why.';
