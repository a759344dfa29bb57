-- A DBA's objects get a name that turnlog never had, until put_back.sql. A long or quoted name is one already.
DO $$
DECLARE
    own oid[] := current_setting('turnlog_upgrade.own');
    theirs record;
    undo text[] := '{}';
BEGIN
    FOR theirs IN
        SELECT * FROM (
            SELECT oid, tgname, 'ALTER TRIGGER %1$I ON %3$s RENAME TO %2$I', tgrelid::regclass::text
            FROM pg_trigger WHERE tgrelid = ANY (own) AND NOT tgisinternal
            UNION ALL
            SELECT oid, polname, 'ALTER POLICY %1$I ON %3$s RENAME TO %2$I', polrelid::regclass::text
            FROM pg_policy WHERE polrelid = ANY (own)
            UNION ALL
            SELECT oid, conname, 'ALTER TABLE %3$s RENAME CONSTRAINT %1$I TO %2$I', conrelid::regclass::text
            FROM pg_constraint WHERE conrelid = ANY (own) AND contype = 'c'
            UNION ALL
            SELECT oid, proname, 'ALTER ROUTINE turnlog.%1$I(%3$s) RENAME TO %2$I', oidvectortypes(proargtypes)
            FROM pg_proc WHERE pronamespace = 'turnlog'::regnamespace AND pg_has_role(proowner, 'USAGE')
            UNION ALL
            SELECT oid, relname, 'ALTER VIEW turnlog.%1$I RENAME TO %2$I', NULL
            FROM pg_class WHERE relnamespace = 'turnlog'::regnamespace AND relkind = 'v'
              AND pg_has_role(relowner, 'USAGE')
        ) AS o (oid, name, command, place)
        WHERE oid <> ALL (own) AND name ~ '^[a-z0-9_]{1,50}$'
    LOOP
        EXECUTE format(theirs.command, theirs.name, theirs.name || '_set_aside', theirs.place);
        undo := undo || format(theirs.command, theirs.name || '_set_aside', theirs.name, theirs.place);
    END LOOP;
    PERFORM set_config('turnlog_upgrade.put_back', undo::text, true);
END
$$;
