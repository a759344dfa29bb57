-- A view that must outlive the old code gets, for now, a query of NULLs. So it keeps its identity, its grants and
-- whatever is built on it. These are the public views, and an application's views that use the old code directly.
DO $$
DECLARE
    functions oid[] := current_setting('turnlog_upgrade.functions');
    relations oid[] := current_setting('turnlog_upgrade.relations');
    on_citus boolean := to_regclass('pg_catalog.pg_dist_object') IS NOT NULL;
    kept record;
    definitions text[] := '{}';
BEGIN
    FOR kept IN
        SELECT c.oid::regclass AS name, c.reloptions, pg_get_viewdef(c.oid) AS query, own.is_public
        FROM pg_class c, LATERAL (
            SELECT c.oid = ANY (current_setting('turnlog_upgrade.public_views')::oid[])) AS own (is_public)
        WHERE c.relkind = 'v' AND c.oid <> ALL (relations) AND (own.is_public OR c.oid IN (
            SELECT r.ev_class FROM pg_rewrite r JOIN pg_depend d ON (d.classid, d.objid) = (r.tableoid, r.oid)
            WHERE d.refclassid = 'pg_proc'::regclass AND d.refobjid = ANY (functions)
               OR d.refclassid = 'pg_class'::regclass AND d.refobjid = ANY (relations)))
        ORDER BY c.oid
    LOOP
        IF NOT kept.is_public THEN
            definitions := definitions || ARRAY[[kept.name::text,
                concat('WITH (' || array_to_string(kept.reloptions, ', ') || ')', ' AS ', kept.query)]];
        END IF;
        IF on_citus THEN -- which would send the NULLs to the workers, and then refuse a query on a local table
            PERFORM set_config('citus.enable_ddl_propagation', EXISTS (
                SELECT FROM pg_dist_object WHERE classid = 'pg_class'::regclass AND objid = kept.name)::text, true);
        END IF;
        BEGIN
            EXECUTE format('CREATE OR REPLACE VIEW %s AS SELECT %s', kept.name, (
                SELECT string_agg(concat('NULL::', format_type(atttypid, atttypmod),
                    ' COLLATE ' || nullif(attcollation, 0)::regcollation, ' AS ', quote_ident(attname)),
                    ', ' ORDER BY attnum)
                FROM pg_attribute WHERE attrelid = kept.name AND attnum > 0));
        EXCEPTION WHEN insufficient_privilege THEN
            RAISE 'the upgrade must redefine view %, which uses turnlog''s code: %', kept.name, SQLERRM
                USING HINT = 'Migrate as a member of both its owner''s role and the turnlog schema''s.';
        END;
    END LOOP;
    IF on_citus THEN
        PERFORM set_config('citus.enable_ddl_propagation', 'on', true);
    END IF;
    PERFORM set_config('turnlog_upgrade.views', definitions::text, true);
END
$$;

-- turnlog's triggers, policies and checks that call functions go. A DBA's triggers sleep through the table changes.
DO $$
DECLARE
    own oid[] := current_setting('turnlog_upgrade.own');
    tables oid[] := current_setting('turnlog_upgrade.tables');
    command text;
BEGIN
    FOREACH command IN ARRAY ARRAY(
        SELECT format(CASE WHEN oid = ANY (own) THEN 'DROP TRIGGER %I ON %s'
                           ELSE 'ALTER TABLE %2$s DISABLE TRIGGER %1$I' END, tgname, tgrelid::regclass)
        FROM pg_trigger WHERE tgrelid = ANY (tables) AND NOT tgisinternal
        UNION ALL
        SELECT format('DROP POLICY %I ON %s', polname, polrelid::regclass)
        FROM pg_policy WHERE oid = ANY (own)
        UNION ALL
        SELECT format('ALTER TABLE %s DROP CONSTRAINT %I', c.conrelid::regclass, c.conname)
        FROM pg_constraint c WHERE c.oid = ANY (own) AND EXISTS (
            SELECT FROM pg_depend d
            WHERE (d.classid, d.objid) = (c.tableoid, c.oid) AND d.refclassid = 'pg_proc'::regclass))
    LOOP
        EXECUTE command;
    END LOOP;
END
$$;
