DO $$
DECLARE
    relations oid[] := current_setting('turnlog_upgrade.relations');
BEGIN
    -- With the views go the functions that return their rows.
    EXECUTE (SELECT format('DROP VIEW %s CASCADE', string_agg(oid::regclass::text, ', '))
             FROM pg_class WHERE oid = ANY (relations) AND relkind = 'v');
    EXECUTE (SELECT 'DROP ROUTINE ' || string_agg(oid::regprocedure::text, ', ')
             FROM pg_proc WHERE oid = ANY (current_setting('turnlog_upgrade.functions')::oid[]));
    EXECUTE (SELECT 'DROP TYPE ' || string_agg(reltype::regtype::text, ', ') FROM pg_class WHERE oid = ANY (relations));
END
$$;
