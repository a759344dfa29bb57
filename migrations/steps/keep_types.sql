-- A client's prepared statements rest on the identity of the types that public functions return. So each of those
-- steps aside, and takes the place of its successor if that turns out to have the same fields.
DO $$
DECLARE
    name text;
BEGIN
    FOR name IN SELECT relname FROM pg_class WHERE oid = ANY (current_setting('turnlog_upgrade.results')::oid[]) LOOP
        EXECUTE format('ALTER TYPE turnlog.%I RENAME TO %I', name, 'old ' || name);
    END LOOP;
END
$$;

CREATE PROCEDURE turnlog._keep_types() LANGUAGE plpgsql AS $$
DECLARE
    name text;
BEGIN
    FOR name IN
        SELECT successor.relname FROM pg_class former
        JOIN pg_class successor ON successor.relnamespace = former.relnamespace AND successor.relkind = 'c'
                               AND 'old ' || successor.relname = former.relname
        WHERE former.oid = ANY (current_setting('turnlog_upgrade.results')::oid[]) AND NOT EXISTS (
            SELECT FROM pg_attribute WHERE attrelid IN (former.oid, successor.oid)
            GROUP BY attnum, attname, atttypid, atttypmod, attcollation HAVING count(*) = 1)
    LOOP
        EXECUTE format('DROP TYPE turnlog.%I', name);
        EXECUTE format('ALTER TYPE turnlog.%I RENAME TO %I', 'old ' || name, name);
    END LOOP;
END
$$;
