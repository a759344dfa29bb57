-- A query for all that is in the schema or on its tables, each named by its kind, table and name.
-- Versions of PostgreSQL differ in which built-in types they quote and qualify.
SELECT classid, objid, part, relation,
       i.type || ' ' || replace(replace(i.identity, 'pg_catalog.', ''), '"', '') AS object
FROM (
    SELECT classid, objid, 0, NULL::oid FROM pg_depend
    WHERE refclassid = 'pg_namespace'::regclass AND refobjid = 'turnlog'::regnamespace
    UNION ALL
    SELECT o.* FROM pg_class t JOIN (
        SELECT tableoid, oid, 0, tgrelid FROM pg_trigger WHERE NOT tgisinternal
        UNION ALL SELECT tableoid, oid, 0, polrelid FROM pg_policy
        UNION ALL SELECT tableoid, oid, 0, conrelid FROM pg_constraint WHERE contype NOT IN ('p', 'n')
        UNION ALL SELECT tableoid, oid, 0, stxrelid FROM pg_statistic_ext
        UNION ALL SELECT tableoid, oid, 0, prrelid FROM pg_publication_rel
        UNION ALL SELECT 'pg_class'::regclass, indexrelid, 0, indrelid FROM pg_index WHERE NOT indisprimary
        UNION ALL SELECT 'pg_class'::regclass, attrelid, attnum, attrelid FROM pg_attribute
                  WHERE attnum > 0 AND NOT attisdropped
    ) AS o (classid, objid, part, relation) ON o.relation = t.oid
    WHERE t.relnamespace = 'turnlog'::regnamespace AND t.relkind = 'r'
) AS found (classid, objid, part, relation), pg_identify_object(classid, objid, part) AS i
