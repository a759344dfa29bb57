-- No CASCADE: a column that still has one of these types stops the upgrade.
DO $$
BEGIN
    EXECUTE (
        SELECT 'DROP ROUTINE ' || string_agg(oid::regprocedure::text, ', ') FROM pg_proc
        WHERE oid = ANY (current_setting('turnlog_upgrade.functions')::oid[]));
    EXECUTE (
        SELECT coalesce('DROP TYPE ' || string_agg(reltype::regtype::text, ', '), '') FROM pg_class
        WHERE oid = ANY (current_setting('turnlog_upgrade.relations')::oid[]));
END
$$;
