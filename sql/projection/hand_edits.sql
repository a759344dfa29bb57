-- Settled turns are not compared with the transcript, so a change to it that no event made must say so.
CREATE FUNCTION turnlog.note_hand_edit() RETURNS trigger
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    UPDATE turnlog.task_heads h SET edited_at = now()
    WHERE h.task_id = OLD.task_id AND h.edited_at IS DISTINCT FROM now() AND NOT h.erased;
    RETURN NULL;
END
$$;

CREATE TRIGGER note_hand_edit AFTER UPDATE OR DELETE ON turnlog.transcript
    FOR EACH ROW WHEN (pg_trigger_depth() = 0) EXECUTE FUNCTION turnlog.note_hand_edit();

COMMENT ON TRIGGER note_hand_edit ON turnlog.transcript IS
    'Keeps the context following a row that was changed by hand, until the task is rebuilt.';
