-- SET STATISTICS 0 stops ANALYZE, and leaves what it has stored. This removes that from the node on which it runs.
DO $$
DECLARE
    target record;
    silenced oid[] := ARRAY(
        SELECT oid FROM pg_class WHERE relnamespace = 'turnlog'::regnamespace AND pg_has_role(relowner, 'USAGE'));
BEGIN
    -- An index keeps statistics of its expressions.
    FOR target IN
        SELECT DISTINCT i.indexrelid::regclass AS index, e.attnum
        FROM pg_index i JOIN pg_attribute e ON e.attrelid = i.indexrelid AND i.indkey[e.attnum - 1] = 0
        JOIN pg_depend d ON (d.classid, d.objid, d.refobjid) = ('pg_class'::regclass, i.indexrelid, i.indrelid)
        JOIN pg_attribute a ON (a.attrelid, a.attnum) = (d.refobjid, d.refobjsubid) AND a.attstattarget = 0
        WHERE i.indrelid = ANY (silenced)
    LOOP
        EXECUTE format('ALTER INDEX %s ALTER %s SET STATISTICS 0', target.index, target.attnum);
    END LOOP;

    FOR target IN
        SELECT a.*, c.oid::regclass AS relation, c.relname, c.relkind, (
            SELECT string_agg(DISTINCT pg_describe_object(d.classid, d.objid, 0), ', ') FROM pg_depend d
            WHERE (d.refclassid, d.refobjid, d.refobjsubid) = (c.tableoid, c.oid, a.attnum)
              AND d.objid NOT IN (SELECT oid FROM pg_attrdef WHERE adnum = a.attnum
                                  UNION ALL SELECT indexrelid FROM pg_index WHERE indexprs IS NULL AND indpred IS NULL)
            ) AS dependents
        FROM pg_class c JOIN pg_attribute a ON a.attrelid = c.oid AND a.attnum > 0 AND NOT a.attisdropped
        WHERE c.oid = ANY (silenced) AND a.attstattarget = 0 AND (c.relforcerowsecurity OR (c.relname, a.attname) IN (
            SELECT tablename, attname FROM pg_stats WHERE schemaname = 'turnlog'))
    LOOP
        IF current_setting('server_version_num')::int >= 180000 THEN
            PERFORM pg_clear_attribute_stats('turnlog', target.relname::text, target.attname::text, false);
        ELSIF current_setting('is_superuser')::boolean THEN
            DELETE FROM pg_statistic WHERE starelid = target.attrelid AND staattnum = target.attnum;
        ELSIF target.relkind = 'r' AND target.dependents IS NULL THEN
            -- A change to the same type reads no row. It also resets the storage and the compression.
            EXECUTE format('ALTER TABLE %s ALTER %I TYPE %s%s', target.relation, target.attname,
                format_type(target.atttypid, target.atttypmod),
                ' COLLATE ' || nullif(target.attcollation, 0)::regcollation);
            EXECUTE format('ALTER TABLE %1$s ALTER %2$I SET STORAGE %3$s, ALTER %2$I SET COMPRESSION %4$s',
                target.relation, target.attname,
                CASE target.attstorage WHEN 'm' THEN 'MAIN' WHEN 'e' THEN 'EXTERNAL' WHEN 'p' THEN 'PLAIN'
                                       ELSE 'EXTENDED' END,
                CASE target.attcompression WHEN 'l' THEN 'lz4' WHEN 'p' THEN 'pglz' ELSE 'default' END);
        ELSE
            RAISE WARNING 'the statistics of %.% still hold samples of its text%', target.relation, target.attname,
                    coalesce(', because of ' || target.dependents, '')
                USING HINT = format('As a superuser, run: DELETE FROM pg_statistic WHERE starelid = %L::regclass '
                                    'AND staattnum = %s', target.relation, target.attnum);
        END IF;
    END LOOP;
END
$$;
