-- Those that keep_types.sql could not keep. No CASCADE: a column that still has one of them stops the upgrade.
DROP PROCEDURE turnlog._keep_types;

DO $$
BEGIN
    EXECUTE (SELECT coalesce('DROP TYPE ' || string_agg(reltype::regtype::text, ', '), '') FROM pg_class
             WHERE oid = ANY (current_setting('turnlog_upgrade.results')::oid[]) AND starts_with(relname, 'old '));
END
$$;
