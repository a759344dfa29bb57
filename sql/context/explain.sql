-- Why an event's step is not in a frame; NULL if it is.
CREATE FUNCTION turnlog._left_out_because(seq int, step bigint, f turnlog.frame) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN CASE
    WHEN seq > (f).seq THEN 'later'
    WHEN step <@ (f).shown THEN NULL
    WHEN step <@ (f).summarised THEN 'summarised'
    WHEN NOT step <@ (f).standing THEN CASE WHEN step >= upper((f).standing) THEN 'queued' ELSE 'other_version' END
    WHEN step < ((f).asked).window_start OR ((f).cut).question IS NULL THEN 'window' -- only a budget's has a question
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
    WHEN 'media_over_limit' THEN 'Its images and files gave way, since the provider takes only so many.'
    WHEN 'media_not_carried' THEN 'It has an attachment that this format cannot carry. The model gets the rest.'
    -- Only explain_request gives these.
    WHEN 'not_carried' THEN 'This format cannot carry it.'
    WHEN 'no_result' THEN 'The call has no result, so the model is told that its outcome is unknown.'
    WHEN 'no_result_yet' THEN 'The call has no result, and the model is told why.'
    WHEN 'result_left_out' THEN 'Its result gave way to fit max_tokens.'
    WHEN 'result_clipped' THEN 'The middle of its result gave way to fit max_tokens.'
    WHEN 'arguments_clipped' THEN 'The middle of its arguments gave way to fit max_tokens.'
    WHEN 'renamed' THEN 'The call has another id or name here, since this format would refuse its own.'
    WHEN 'stale_reasoning' THEN 'This reasoning was signed over another request, so the provider would refuse it.'
    WHEN 'rewritten' THEN 'It is written anew, since the provider might refuse it as it was stored.'
    WHEN 'instructions' THEN 'Only the model gets instructions.'
    WHEN 'tools' THEN 'Only the model gets the tools'' definitions.'
    WHEN 'summary' THEN 'It stands for the messages that are summarised.'
    WHEN 'model_only' THEN 'This message is for the model alone.'
    WHEN 'filler' THEN 'The format needs a message here, so turnlog has added one.'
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

-- Each row of the transcript that is not among the hidden, and what becomes of it in a frame.
CREATE FUNCTION turnlog._explained_lines(f turnlog.frame, hidden int8multirange)
RETURNS TABLE ("position" bigint, seq int, turn_id text, role text, sent boolean, reason text, explanation text)
LANGUAGE plpgsql STABLE AS $$
#variable_conflict use_variable
DECLARE
    task text := f.task_id;
    wanted text := f.format;
BEGIN
    RETURN QUERY
    SELECT r.position, r.seq, r.turn_id, r.role, r.because IS NULL, coalesce(r.because, r.difference),
           turnlog._explanation(coalesce(r.because, r.difference))
    FROM (SELECT t.position, t.seq, t.turn_id::text COLLATE "default" AS turn_id, t.role,
                 turnlog._left_out_because(t.seq, e.step, f) AS because,
                 CASE WHEN t.gated THEN 'gated' WHEN t.status = 'notice' THEN 'failure'
                      WHEN e.media > 0 AND e.step <@ f.cleared THEN 'media_left_out'
                      WHEN e.media > 0 AND e.step < (f.cut).media_until + ((f.cut).media_dropped IS NOT NULL)::int
                          THEN 'media_over_limit'
                      WHEN e.media IS NULL OR e.format = wanted THEN NULL
                      WHEN turnlog._loses_media(e.format, e.data, wanted) THEN 'media_not_carried' END AS difference
          FROM turnlog._gated_transcript t, LATERAL (
              SELECT l.step, l.media, l.format, l.data FROM turnlog.trace_events l
              WHERE l.task_id = task AND l.seq = coalesce(t.message_seq, t.seq) OFFSET 0) e
          WHERE t.task_id = task AND turnlog._is_visible(t.status) AND NOT t.position <@ hidden) r
    ORDER BY r.position;
END
$$;

CREATE FUNCTION turnlog.explain(
    task_id text, format text DEFAULT NULL, last_turns int DEFAULT NULL, max_bytes int DEFAULT NULL,
    step int DEFAULT NULL, tenant text DEFAULT NULL, at_seq int DEFAULT NULL, max_tokens int DEFAULT NULL,
    bytes_per_token real DEFAULT NULL, seen_by int DEFAULT NULL, limits json DEFAULT NULL
) RETURNS TABLE ("position" bigint, seq int, turn_id text, role text, sent boolean, reason text, explanation text)
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    head turnlog.task_heads := turnlog._read_head(task_id, tenant);
    f turnlog.frame := turnlog._fitted(turnlog._frame_of(head, format,
        ROW(last_turns, max_bytes, step, max_tokens, bytes_per_token, NULL), at_seq, seen_by), limits, NULL);
BEGIN
    RETURN QUERY SELECT * FROM turnlog._explained_lines(f, head.hidden);
END
$$;

COMMENT ON FUNCTION turnlog.explain IS
    'For each row of turnlog.messages, under context''s arguments: whether the model gets it and, if not, why.';
