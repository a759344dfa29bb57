CREATE TYPE turnlog.attachment AS (name text, media_type text, content bytea);

COMMENT ON TYPE turnlog.attachment IS 'An image or file that came inside a message.';

-- A handle is the message's seq, a full stop, and the place among its media. See attachments_of.
CREATE FUNCTION turnlog.attachment(task_id text, handle text, tenant text DEFAULT NULL) RETURNS turnlog.attachment
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    named int[] := regexp_match(handle, '^([0-9]{1,9})\.([0-9]{1,9})$')::int[];
    message turnlog.trace_events := turnlog._event_at(task_id, named[1]);
    at_position bigint := (turnlog._line_of(message)).position;
    m turnlog.media;
    content bytea;
BEGIN
    tenant := turnlog.current_tenant(tenant);
    PERFORM FROM turnlog._every_message v
    WHERE v.task_id = task_id AND v.tenant = tenant AND v.position = at_position AND v.attachments IS NOT NULL;
    IF FOUND THEN
        m := (turnlog._all_media(coalesce((turnlog._reading_of(message)).parts, '{}')))[named[2]];
    END IF;
    IF turnlog._is_inline(m.url, m.text) IS NOT TRUE THEN
        PERFORM turnlog._refuse('not_found',
            format('task %s shows no attachment with the handle "%s"', left(task_id, 512), left(handle, 60)));
    END IF;
    content := CASE WHEN m.url IS NULL THEN convert_to(m.text, 'UTF8') ELSE turnlog._inline_content(m.url) END;
    IF content IS NULL THEN
        PERFORM turnlog._refuse('invalid_input',
            format('attachment %s of task %s is not valid base64', handle, task_id));
    END IF;
    RETURN ROW(m.name, coalesce(turnlog._media_type(m.url), 'text/plain'), content);
END
$$;

COMMENT ON FUNCTION turnlog.attachment IS 'The bytes behind a "handle" in messages.attachments, while that is shown.';
