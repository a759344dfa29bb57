-- A grant follows a function's name. A view calls its functions with the reader's rights, so a DBA's own role is
-- also granted those that the new views call: all of them if it may read the view, else those that lend no rights.
DO $$
DECLARE
    command text;
BEGIN
    FOREACH command IN ARRAY ARRAY(
        WITH RECURSIVE old AS (
            SELECT * FROM json_to_recordset(current_setting('turnlog_upgrade.grants')::json)
                AS (function name, grantee oid, is_grantable boolean, outsider boolean)
        ), used (view, classid, objid) AS (
            SELECT oid, tableoid, oid FROM pg_class
            WHERE oid = ANY (current_setting('turnlog_upgrade.public_views')::oid[])
            UNION
            SELECT u.view, d.refclassid, d.refobjid FROM used u
            LEFT JOIN pg_rewrite r ON u.classid = 'pg_class'::regclass AND r.ev_class = u.objid
            JOIN pg_depend d ON d.classid = coalesce(r.tableoid, u.classid) AND d.objid = coalesce(r.oid, u.objid)
        ), wanted (function, grantee, is_grantable) AS (
            SELECT p.oid, o.grantee, o.is_grantable
            FROM old o JOIN pg_proc p ON p.pronamespace = 'turnlog'::regnamespace AND p.proname = o.function
            WHERE p.oid <> ALL (current_setting('turnlog_upgrade.existing')::oid[])
            UNION
            SELECT p.oid, o.grantee, false
            FROM (SELECT DISTINCT grantee FROM old WHERE outsider) o, used u
            JOIN pg_proc p ON (p.tableoid, p.oid) = (u.classid, u.objid) AND p.pronamespace = 'turnlog'::regnamespace
            WHERE NOT p.prosecdef OR has_any_column_privilege(o.grantee, u.view, 'SELECT')
        )
        SELECT format('GRANT EXECUTE ON FUNCTION %s TO %s%s', string_agg(function::regprocedure::text, ', '),
            coalesce(nullif(grantee, 0)::regrole::text, 'PUBLIC'), CASE WHEN is_grantable THEN ' WITH GRANT OPTION' END)
        FROM wanted GROUP BY grantee, is_grantable)
    LOOP
        EXECUTE command;
    END LOOP;
END
$$;

-- A role that may read both the log and an internal table, as a backup's does, may read the new tables too.
DO $$
DECLARE
    command text;
BEGIN
    FOREACH command IN ARRAY ARRAY(
        SELECT format('GRANT SELECT ON %s TO %s', new.oid::regclass, reader.grantee::regrole)
        FROM pg_class new, (
            SELECT a.grantee FROM pg_class c, aclexplode(c.relacl) a
            WHERE c.relnamespace = 'turnlog'::regnamespace AND c.relname IN ('trace_events', 'turns')
              AND a.privilege_type = 'SELECT' AND a.grantee NOT IN (0, c.relowner)
            GROUP BY a.grantee HAVING count(DISTINCT c.oid) = 2) AS reader
        WHERE new.relnamespace = 'turnlog'::regnamespace AND new.relkind = 'r'
          AND new.oid <> ALL (current_setting('turnlog_upgrade.existing')::oid[]))
    LOOP
        EXECUTE command;
    END LOOP;
END
$$;
