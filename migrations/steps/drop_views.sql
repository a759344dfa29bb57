-- With the views go the functions that return their rows. The others stay for the revision's data moves.
DO $$
DECLARE
    views text := (
        SELECT string_agg(oid::regclass::text, ', ') FROM pg_class
        WHERE oid = ANY (current_setting('turnlog_upgrade.relations')::oid[]) AND relkind = 'v');
BEGIN
    EXECUTE format('DROP VIEW %s CASCADE', views);
END
$$;
