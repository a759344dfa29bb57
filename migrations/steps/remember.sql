-- Which objects are the old code, and what a DBA has added to the schema.
DO $$
DECLARE
    names text[] := current_setting('turnlog_upgrade.names');
    public_views text[] := current_setting('turnlog_upgrade.public_views');
    kept_types text[] := current_setting('turnlog_upgrade.kept_types');
    tables oid[] := ARRAY(
        SELECT oid FROM pg_class WHERE relnamespace = 'turnlog'::regnamespace AND relkind = 'r'
          AND relname = ANY (names) AND relname <> 'alembic_version');
    -- Columns have current_tenant as a default, so it is replaced in place. The suffixes are the Citus layer's.
    functions oid[] := ARRAY(
        SELECT oid FROM pg_proc WHERE pronamespace = 'turnlog'::regnamespace AND proname <> 'current_tenant'
          AND ARRAY[proname::text, regexp_replace(proname, '_(here|rows)$', '')] && names);
    -- Views that are not public, and composite types that change or go.
    relations oid[] := ARRAY(
        SELECT oid FROM pg_class WHERE relnamespace = 'turnlog'::regnamespace AND relkind IN ('v', 'c')
          AND relname = ANY (names) AND relname <> ALL (public_views || kept_types));
BEGIN
    PERFORM set_config('turnlog_upgrade.tables', tables::text, true),
            set_config('turnlog_upgrade.functions', functions::text, true),
            set_config('turnlog_upgrade.relations', relations::text, true);
    PERFORM set_config('turnlog_upgrade.existing', array_agg(objid)::text, true)
    FROM pg_depend WHERE refclassid = 'pg_namespace'::regclass AND refobjid = 'turnlog'::regnamespace;

    PERFORM set_config('turnlog_upgrade.triggers', coalesce(json_agg(t), '[]')::text, true) FROM (
        SELECT tgrelid::regclass AS relation, tgname AS name, tgenabled AS enabled
        FROM pg_trigger WHERE tgrelid = ANY (tables) AND NOT tgisinternal) t;

    -- turnlog's own roles get their helpers from sql/. Public functions are those with a comment.
    PERFORM set_config('turnlog_upgrade.grants', coalesce(json_agg(g), '[]')::text, true) FROM (
        SELECT p.proname AS function, a.grantee, a.is_grantable, NOT own.role AS outsider
        FROM pg_proc p, aclexplode(p.proacl) a,
             LATERAL (SELECT a.grantee::regrole::text IN ('turnlog_ui', 'turnlog_service', 'turnlog_admin')) own (role)
        WHERE p.oid = ANY (functions) AND a.grantee <> p.proowner
          AND (NOT own.role OR obj_description(p.oid, 'pg_proc') IS NOT NULL)) g;

    -- PostgreSQL drops these with a column or a table, and says nothing.
    PERFORM set_config('turnlog_upgrade.additions', coalesce(json_agg(a), '[]')::text, true) FROM (
        SELECT pg_describe_object(classid, objid, part) AS object, classid, objid, part, relation::regclass
        FROM (
            SELECT tableoid, oid, 0, tgrelid, tgname FROM pg_trigger WHERE NOT tgisinternal
            UNION ALL SELECT tableoid, oid, 0, polrelid, polname FROM pg_policy
            UNION ALL SELECT tableoid, oid, 0, conrelid, conname FROM pg_constraint WHERE contype NOT IN ('p', 'n')
            UNION ALL SELECT tableoid, oid, 0, stxrelid, stxname FROM pg_statistic_ext
            UNION ALL SELECT tableoid, oid, 0, prrelid, '' FROM pg_publication_rel
            UNION ALL SELECT c.tableoid, c.oid, 0, i.indrelid, c.relname
                      FROM pg_index i JOIN pg_class c ON c.oid = i.indexrelid WHERE NOT i.indisprimary
            UNION ALL SELECT 'pg_class'::regclass, attrelid, attnum, attrelid, attname
                      FROM pg_attribute WHERE attnum > 0 AND NOT attisdropped
        ) AS o (classid, objid, part, relation, name)
        WHERE relation = ANY (tables) AND name <> ALL (names)) a;
END
$$;
