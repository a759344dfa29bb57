-- Which of turnlog's objects are the old code, and what a DBA has set on it.
DO $$
DECLARE
    listed text[] := string_to_array(current_setting('turnlog_upgrade.listed'), E'\n');
    own oid[] := current_setting('turnlog_upgrade.own');
    tables oid[] := ARRAY(
        SELECT oid FROM pg_class WHERE oid = ANY (own) AND relkind = 'r' AND relname <> 'alembic_version');
    public_views oid[] := ARRAY(
        SELECT oid FROM pg_class WHERE oid = ANY (own) AND 'public view ' || oid::regclass = ANY (listed));
    -- Two are replaced in place: the default of a column, and the expression of the optional search index.
    functions oid[] := ARRAY(
        SELECT oid FROM pg_proc WHERE oid = ANY (own) AND proname NOT IN ('current_tenant', 'search_keys'));
    -- A type that a column of turnlog's has belongs with the tables.
    types oid[] := ARRAY(
        SELECT t.typrelid FROM pg_type t WHERE t.oid = ANY (own) AND NOT EXISTS (
            SELECT FROM pg_attribute a WHERE a.attrelid = ANY (tables) AND a.atttypid IN (t.oid, t.typarray)
              AND format('table column %s.%s', a.attrelid::regclass, a.attname) = ANY (listed)));
    -- What a public function returns, which is one with a comment. See keep_types.sql.
    results oid[] := ARRAY(
        SELECT DISTINCT t.typrelid FROM pg_proc p JOIN pg_type t ON t.oid = p.prorettype
        WHERE p.oid = ANY (functions) AND obj_description(p.oid, 'pg_proc') IS NOT NULL AND t.typrelid = ANY (types)
          AND NOT EXISTS (SELECT FROM pg_attribute a JOIN pg_type f ON f.oid = a.atttypid
                          WHERE a.attrelid = t.typrelid AND f.typnamespace = t.typnamespace));
    relations oid[] := ARRAY(
        SELECT oid FROM pg_class WHERE (oid = ANY (own) AND relkind = 'v' OR oid = ANY (types))
          AND oid <> ALL (public_views || results));
BEGIN
    PERFORM set_config('turnlog_upgrade.tables', tables::text, true),
            set_config('turnlog_upgrade.public_views', public_views::text, true),
            set_config('turnlog_upgrade.functions', functions::text, true),
            set_config('turnlog_upgrade.results', results::text, true),
            set_config('turnlog_upgrade.relations', relations::text, true);

    PERFORM set_config('turnlog_upgrade.triggers', coalesce(json_agg(t), '[]')::text, true) FROM (
        SELECT tgrelid::regclass AS relation, tgname AS name, tgenabled AS enabled
        FROM pg_trigger WHERE tgrelid = ANY (tables) AND NOT tgisinternal) t;

    -- turnlog's own roles get their helpers from sql/.
    PERFORM set_config('turnlog_upgrade.grants', coalesce(json_agg(g), '[]')::text, true) FROM (
        SELECT p.proname AS function, a.grantee, a.is_grantable, NOT ours.role AS outsider
        FROM pg_proc p, aclexplode(p.proacl) a,
             LATERAL (SELECT a.grantee::regrole::text IN ('turnlog_ui', 'turnlog_service', 'turnlog_admin')) ours (role)
        WHERE p.oid = ANY (functions) AND a.grantee <> p.proowner
          AND (NOT ours.role OR obj_description(p.oid, 'pg_proc') IS NOT NULL)) g;
END
$$;
