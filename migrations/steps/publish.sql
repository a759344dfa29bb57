-- A publication that has the whole transcript gets the new tables too, since a replica cannot be read without them.
DO $$
DECLARE
    publication record;
    tables text := (
        SELECT string_agg(oid::regclass::text, ', ' ORDER BY relname) FROM pg_class
        WHERE relnamespace = 'turnlog'::regnamespace AND relkind = 'r'
          AND oid <> ALL (current_setting('turnlog_upgrade.existing')::oid[]));
    command text;
BEGIN
    FOR publication IN
        SELECT p.pubname, pg_has_role(p.pubowner, 'USAGE') AND r.prqual IS NULL AS may_add
        FROM pg_publication p JOIN pg_publication_rel r ON r.prpubid = p.oid
        WHERE r.prrelid = 'turnlog.transcript'::regclass AND tables IS NOT NULL
    LOOP
        command := format('ALTER PUBLICATION %I ADD TABLE %s', publication.pubname, tables);
        IF publication.may_add THEN
            EXECUTE command;
        ELSE
            RAISE WARNING 'publication % lacks turnlog''s new tables', publication.pubname
                USING HINT = format('As its owner, and with any row filter that it needs, run: %s', command);
        END IF;
    END LOOP;
END
$$;
