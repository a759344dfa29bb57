-- Each trigger is on or off as it was: notify, and a DBA's own.
DO $$
DECLARE
    command text;
BEGIN
    FOREACH command IN ARRAY ARRAY(
        SELECT format('ALTER TABLE %s %s TRIGGER %I', old.relation, CASE old.enabled
            WHEN 'O' THEN 'ENABLE' WHEN 'D' THEN 'DISABLE' WHEN 'R' THEN 'ENABLE REPLICA' ELSE 'ENABLE ALWAYS' END,
            old.name)
        FROM json_to_recordset(current_setting('turnlog_upgrade.triggers')::json)
            AS old (relation text, name name, enabled "char")
        JOIN pg_trigger t ON t.tgrelid = to_regclass(old.relation) AND t.tgname = old.name
        WHERE t.tgenabled <> old.enabled)
    LOOP
        EXECUTE command;
    END LOOP;
END
$$;

-- The application's views get their queries back, which now bind to the new functions.
DO $$
DECLARE
    views text[] := current_setting('turnlog_upgrade.views');
BEGIN
    FOR n IN 1 .. coalesce(array_length(views, 1), 0) LOOP
        BEGIN
            EXECUTE format('CREATE OR REPLACE VIEW %s %s', views[n][1], views[n][2]);
        EXCEPTION WHEN syntax_error_or_access_rule_violation THEN
            RAISE 'the upgrade cannot keep view %: %', views[n][1], SQLERRM
                USING HINT = 'Drop it, migrate, and create it again.';
        END;
    END LOOP;
END
$$;
