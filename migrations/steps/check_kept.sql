-- What a DBA had added to the tables is still there. A table that is no more has only left its publications.
DO $$
DECLARE
    lost text;
BEGIN
    SELECT string_agg(a.object, ', ' ORDER BY a.object) INTO lost
    FROM json_to_recordset(current_setting('turnlog_upgrade.additions')::json)
        AS a (object text, classid oid, objid oid, part int, relation text)
    WHERE pg_describe_object(a.classid, a.objid, a.part) IS NULL
      AND (a.classid <> 'pg_publication_rel'::regclass OR to_regclass(a.relation) IS NOT NULL);
    IF lost IS NOT NULL THEN
        RAISE 'the upgrade changes turnlog''s tables, and cannot keep: %', lost
            USING HINT = 'Drop each of these, and migrate again.';
    END IF;
END
$$;
