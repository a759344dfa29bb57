-- Functions and views run with their owner's rights. So whoever migrates, what is new belongs to the log's owner.
DO $$
DECLARE
    owner regrole := (SELECT relowner FROM pg_class WHERE oid = 'turnlog.trace_events'::regclass);
    command text;
BEGIN
    IF pg_get_userbyid(owner) = current_user THEN
        RETURN;
    END IF;
    FOREACH command IN ARRAY ARRAY(
        SELECT format('ALTER %s %s OWNER TO %s', o.type, o.identity, owner)
        FROM pg_depend d, pg_identify_object(d.classid, d.objid, 0) o
        WHERE d.refclassid = 'pg_namespace'::regclass AND d.refobjid = 'turnlog'::regnamespace
          AND d.objid <> ALL (current_setting('turnlog_upgrade.existing')::oid[]))
    LOOP
        EXECUTE command;
    END LOOP;
END
$$;
