-- An annotation is an event whose data is the caller's, and whose meta names the message. It is stamped with that
-- message's row, which changes then redraws, and has no step, so no context reads it.
CREATE FUNCTION turnlog._admit_annotation(e turnlog.trace_events, hidden int8multirange) RETURNS turnlog.trace_events
LANGUAGE plpgsql STABLE AS $$
DECLARE
    target turnlog.trace_events := turnlog._event_at(e.task_id,
        turnlog._whole_number(turnlog._readable(e.meta), 'seq'));
    line turnlog._lines := turnlog._line_of(target);
BEGIN
    IF octet_length(e.data::text) > 64 * 1024 THEN -- every read of its message carries it
        PERFORM turnlog._refuse('too_large', 'an annotation is larger than 64 KiB');
    ELSIF (turnlog._is_visible(line.status) AND NOT line.position <@ hidden) IS NOT TRUE THEN
        PERFORM turnlog._refuse('not_found', format('"seq" names no message of task %s that is shown', e.task_id));
    END IF;
    e.target_seq := line.seq;
    e.row_position := line.position;
    RETURN turnlog._in_turn(e, turnlog._turn_at(e.task_id, turnlog._turn_of(line.position)));
END
$$;

CREATE FUNCTION turnlog.annotate(task_id text, seq int, data json, event_id text DEFAULT NULL, tenant text DEFAULT NULL)
RETURNS turnlog.receipt
LANGUAGE sql
RETURN turnlog.append_event(task_id, 'annotated', coalesce(data, 'null'),
    event_id => event_id, meta => json_build_object('seq', seq), tenant => tenant);

COMMENT ON FUNCTION turnlog.annotate IS 'Adds feedback to messages.annotations. The model never gets it.';
