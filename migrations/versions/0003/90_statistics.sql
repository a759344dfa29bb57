-- Citus cannot send this to the shards. They get it after the commit: see migrations/steps/statistics.sql.
DO $$ BEGIN PERFORM set_config('citus.enable_ddl_propagation', 'off', true); END $$;
-- include sql/tables/statistics.sql
DO $$ BEGIN PERFORM set_config('citus.enable_ddl_propagation', 'on', true); END $$;

-- Extended statistics on those columns would keep their samples for good.
DO $$
DECLARE
    sampling text := (
        SELECT string_agg(DISTINCT pg_describe_object(d.classid, d.objid, 0), ', ')
        FROM pg_depend d JOIN pg_class c ON c.oid = d.refobjid AND c.relnamespace = 'turnlog'::regnamespace
        JOIN pg_attribute a ON (a.attrelid, a.attnum) = (d.refobjid, d.refobjsubid) AND a.attstattarget = 0
        WHERE d.classid = 'pg_statistic_ext'::regclass);
BEGIN
    IF sampling IS NOT NULL THEN
        RAISE 'the upgrade removes all samples of users'' text, and cannot keep: %', sampling
            USING HINT = 'Drop each of these, and migrate again.';
    END IF;
END
$$;
