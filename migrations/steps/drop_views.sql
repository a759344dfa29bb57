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

-- A body that was parsed when its function was made pins the columns that it names. The same body as text does not.
DO $$
DECLARE
    command text;
BEGIN
    FOREACH command IN ARRAY ARRAY(
        SELECT replace(pg_get_functiondef(p.oid), body, 'AS ' || quote_literal(
            regexp_replace(regexp_replace(body, '^RETURN', 'SELECT'), '^BEGIN ATOMIC(.*)END$', '\1')))
        FROM pg_proc p, pg_get_function_sqlbody(p.oid) AS body
        WHERE p.oid = ANY (current_setting('turnlog_upgrade.functions')::oid[]) AND p.oid IN (
            SELECT d.objid FROM pg_depend d WHERE d.classid = p.tableoid AND d.refclassid = 'pg_class'::regclass
              AND d.refobjid = ANY (current_setting('turnlog_upgrade.tables')::oid[])))
    LOOP
        EXECUTE command;
    END LOOP;
END
$$;
