-- No statistics may hold users' text: see sql/tables/statistics.sql. At this point no view of turnlog's pins a column.
-- What would take long, or cannot be done in a transaction, waits for the commit in the view _later_commands.
DO $statistics$
DECLARE
    forget text := $forget$
-- include migrations/steps/forget_statistics.sql
    $forget$;
    -- Citus would send on what it can of that, refuse the rest, and hide the shards.
    locally text := $$SELECT set_config('citus.enable_ddl_propagation', 'off', true),
                             set_config('citus.override_table_visibility', 'off', true)$$;
    checked text := $$DO $check$ DECLARE failure text := (SELECT min(result) FROM %s WHERE NOT success);
                      BEGIN IF failure IS NOT NULL THEN RAISE '%%', failure; END IF; END $check$ $$;
    later text[] := '{}';
    index record;
BEGIN
    IF to_regclass('turnlog._later_commands') IS NOT NULL THEN -- the last upgrade was not finished
        later := ARRAY(SELECT c FROM turnlog._later_commands AS l (c) WHERE NOT starts_with(c, 'DROP VIEW'));
    END IF;

    IF current_setting('turnlog_upgrade.distributed')::boolean THEN
        later := later || ARRAY(
            SELECT format(checked, format('run_command_on_placements(%L, %L)', attrelid::regclass,
                'ALTER TABLE %s ' || string_agg(format('ALTER %I SET STATISTICS 0', attname), ', ')))
            FROM pg_attribute WHERE attrelid = ANY (current_setting('turnlog_upgrade.tables')::oid[])
              AND attnum > 0 AND NOT attisdropped AND attstattarget = 0 GROUP BY attrelid)
            || format(checked, format('run_command_on_all_nodes(%L)', format(
                'DO %L', format('BEGIN SET LOCAL lock_timeout = 5000; EXECUTE %L; EXECUTE %L; END', locally, forget))));
    ELSIF current_setting('server_version_num')::int < 180000 AND NOT current_setting('is_superuser')::boolean THEN
        -- Here the only way to forget would build each index on an expression again, under this transaction's locks.
        FOR index IN
            SELECT DISTINCT i.indexrelid::regclass::text AS name, pg_get_indexdef(i.indexrelid) AS definition,
                   obj_description(i.indexrelid, 'pg_class') AS comment, i.indexrelid AS oid,
                   i.indkey::int2[] AS columns
            FROM pg_index i JOIN pg_class t ON t.oid = i.indrelid JOIN pg_class x ON x.oid = i.indexrelid
            JOIN pg_depend d ON (d.classid, d.objid, d.refobjid) = (t.tableoid, i.indexrelid, t.oid)
            JOIN pg_attribute a ON (a.attrelid, a.attnum) = (t.oid, d.refobjsubid) AND a.attstattarget = 0
            JOIN pg_stats s ON (s.schemaname, s.tablename, s.attname) = ('turnlog', t.relname, a.attname)
            WHERE t.oid = ANY (current_setting('turnlog_upgrade.tables')::oid[]) AND x.reltablespace = 0
              AND num_nonnulls(i.indexprs, i.indpred) > 0 AND NOT i.indisunique AND NOT i.indisexclusion
        LOOP
            later := later || ('DROP INDEX CONCURRENTLY IF EXISTS ' || index.name) -- of a run that was stopped
                || ('CREATE INDEX CONCURRENTLY' || substr(index.definition, length('CREATE INDEX') + 1))
                || ARRAY(SELECT format('ALTER INDEX %s ALTER %s SET STATISTICS 0', index.name, n)
                         FROM unnest(array_positions(index.columns[:], 0::int2)) AS n)
                || format('COMMENT ON INDEX %s IS %L', index.name, index.comment);
            EXECUTE 'DROP INDEX ' || index.name;
            PERFORM set_config('turnlog_upgrade.additions', coalesce(json_agg(a), '[]')::text, true)
            FROM json_array_elements(current_setting('turnlog_upgrade.additions')::json) AS a
            WHERE (a ->> 'objid')::oid <> index.oid;
        END LOOP;
    END IF;

    IF later <> '{}' THEN
        EXECUTE format('CREATE OR REPLACE VIEW turnlog._later_commands AS SELECT unnest(%L::text[]) AS command',
            later || 'DROP VIEW turnlog._later_commands'::text);
    END IF;
    EXECUTE locally;
    EXECUTE forget;
    PERFORM set_config('citus.enable_ddl_propagation', 'on', true);
END
$statistics$;
