CREATE FUNCTION turnlog._notify() RETURNS trigger
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM pg_notify('turnlog', NEW.task_id);
    RETURN NULL;
END
$$;

CREATE TRIGGER notify AFTER INSERT ON turnlog.trace_events FOR EACH ROW EXECUTE FUNCTION turnlog._notify();
ALTER TABLE turnlog.trace_events DISABLE TRIGGER notify;

COMMENT ON TRIGGER notify ON turnlog.trace_events IS
    'Sends the task_id on channel "turnlog". Off unless you enable it: a notifying commit takes a cluster-wide lock.';
