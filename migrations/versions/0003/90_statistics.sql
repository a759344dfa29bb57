-- Citus cannot send this to the shards. They get it after the commit: see migrations/steps/statistics.sql.
DO $$ BEGIN PERFORM set_config('citus.enable_ddl_propagation', 'off', true); END $$;
-- include sql/tables/statistics.sql
DO $$ BEGIN PERFORM set_config('citus.enable_ddl_propagation', 'on', true); END $$;
