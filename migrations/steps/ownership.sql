-- turnlog's own objects are those on its release's list, and those that sql/citus.sql makes. The rest are a DBA's.
DO $$
DECLARE
    listed text[] := string_to_array(current_setting('turnlog_upgrade.listed'), E'\n');
    objects json := (SELECT json_agg(o) FROM (
-- include migrations/steps/objects.sql
    ) AS o);
    own oid[] := ARRAY(
        SELECT objid FROM json_to_recordset(objects) AS o (objid oid, part int, object text)
        WHERE part = 0 AND object IN (SELECT unnest(listed)));
BEGIN
    IF current_setting('turnlog_upgrade.distributed')::boolean THEN
        own := own || ARRAY(
            SELECT oid FROM pg_proc WHERE pronamespace = 'turnlog'::regnamespace AND ltrim(proname, '_') IN (
                SELECT ltrim(proname, '_') || '_here' FROM pg_proc WHERE oid = ANY (own)
                UNION ALL SELECT relname || '_rows' FROM pg_class WHERE oid = ANY (own) AND relkind = 'v'
                UNION ALL VALUES ('served_tasks'), ('forwarded_tenant'), ('fill_tenant'))
            UNION ALL
            SELECT oid FROM pg_trigger WHERE tgrelid = 'turnlog.trace_events'::regclass AND tgname = 'add_tenant');
    END IF;
    PERFORM set_config('turnlog_upgrade.own', own::text, true),
            set_config('turnlog_upgrade.existing', array_agg(objid)::text, true),
            -- PostgreSQL drops these with a column or a table, and says nothing.
            set_config('turnlog_upgrade.additions', coalesce(json_agg(json_build_object(
                'object', object, 'classid', classid, 'objid', objid, 'part', part, 'relation', relation::regclass))
                FILTER (WHERE relation = ANY (own) AND object <> ALL (listed) AND (part > 0 OR objid <> ALL (own))),
                '[]')::text, true)
    FROM json_to_recordset(objects) AS o (classid oid, objid oid, part int, relation oid, object text);
END
$$;
