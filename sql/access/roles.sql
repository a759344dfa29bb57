-- Roles span the cluster, so they may exist already: made by a DBA, or by another database's migration.
DO $$
DECLARE
    missing text;
BEGIN
    IF current_setting('server_encoding') <> 'UTF8' THEN
        RAISE EXCEPTION 'turnlog needs a UTF8 database, and this one is %', current_setting('server_encoding');
    END IF;
    FOR missing IN
        SELECT name FROM unnest(ARRAY['turnlog_ui', 'turnlog_service', 'turnlog_admin']) AS name
        WHERE to_regrole(name) IS NULL
    LOOP
        BEGIN
            EXECUTE format('CREATE ROLE %I NOLOGIN', missing);
        EXCEPTION WHEN duplicate_object OR unique_violation THEN
            NULL;
        END;
    END LOOP;
END
$$;
