DO $$
DECLARE
    command text;
BEGIN
    FOREACH command IN ARRAY current_setting('turnlog_upgrade.put_back')::text[] LOOP
        EXECUTE command;
    END LOOP;
END
$$;
