-- From here on only old code may depend on old code, so dropping it takes nothing else along.
DO $$
DECLARE
    functions oid[] := current_setting('turnlog_upgrade.functions');
    relations oid[] := current_setting('turnlog_upgrade.relations');
    dependents text;
BEGIN
    WITH old (classid, objid) AS (
        SELECT tableoid, oid FROM pg_proc WHERE oid = ANY (functions)
        UNION ALL SELECT tableoid, oid FROM pg_class WHERE oid = ANY (relations)
        UNION ALL SELECT tableoid, oid FROM pg_rewrite WHERE ev_class = ANY (relations)
        UNION ALL SELECT tableoid, unnest(ARRAY[oid, typarray]) FROM pg_type WHERE typrelid = ANY (relations)
    )
    SELECT string_agg(DISTINCT format('%s (uses %s)',
        replace(pg_describe_object(d.classid, d.objid, d.objsubid), 'rule _RETURN on ', ''),
        pg_describe_object(d.refclassid, d.refobjid, 0)), ', ')
    INTO dependents FROM pg_depend d
    WHERE d.deptype = 'n' AND (d.refclassid, d.refobjid) IN (TABLE old) AND (d.classid, d.objid) NOT IN (TABLE old);
    IF dependents IS NOT NULL THEN
        RAISE 'the upgrade replaces turnlog''s code, and cannot keep: %', dependents
            USING HINT = 'Drop each of these, migrate, and create it again.';
    END IF;
END
$$;
