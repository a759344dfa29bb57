-- The steps hand what they know to one another in settings named turnlog_upgrade.*, which end with the transaction.
DO $$
DECLARE
    installed text := (SELECT max(version_num) FROM turnlog.alembic_version);
    distributed boolean := false;
BEGIN
    IF installed IS DISTINCT FROM current_setting('turnlog_upgrade.from') THEN
        RAISE 'this upgrade starts from revision %, and the database is at %',
            current_setting('turnlog_upgrade.from'), installed;
    END IF;
    IF to_regclass('pg_catalog.pg_dist_partition') IS NOT NULL THEN
        distributed := EXISTS (
            SELECT FROM pg_dist_partition WHERE logicalrelid = 'turnlog.trace_events'::regclass AND partmethod = 'h');
        -- One connection to each worker, so that each step sees what the steps before it did there.
        PERFORM set_config('citus.multi_shard_modify_mode', 'sequential', true);
    END IF;
    PERFORM set_config('turnlog_upgrade.distributed', distributed::text, true),
            set_config('client_min_messages', 'warning', true);
END
$$;

-- Readers and writers take these locks in different orders. Letting go of all of them before deadlock_timeout, and
-- trying again, means that neither they nor the upgrade are cancelled as a deadlock.
DO $$
DECLARE
    patience text := current_setting('lock_timeout');
    deadline timestamptz := clock_timestamp() + patience::interval;
    listed text[] := string_to_array(current_setting('turnlog_upgrade.listed'), E'\n');
    relations text := (
        SELECT string_agg(oid::regclass::text, ', ' ORDER BY relname <> 'trace_events', relkind, oid) FROM pg_class
        WHERE relnamespace = 'turnlog'::regnamespace AND relname <> 'alembic_version'
          AND ARRAY['table ' || oid::regclass, 'view ' || oid::regclass] && listed);
BEGIN
    -- This wait blocks no reader or writer, and lasts long enough for autovacuum to give way.
    EXECUTE format('LOCK %s IN SHARE UPDATE EXCLUSIVE MODE', relations);
    PERFORM set_config('lock_timeout', CASE WHEN patience::interval < '400ms' THEN patience ELSE '400ms' END, true);
    LOOP
        BEGIN
            EXECUTE 'LOCK ' || relations;
            EXIT;
        EXCEPTION WHEN lock_not_available OR deadlock_detected THEN
            IF clock_timestamp() >= deadline THEN
                RAISE;
            END IF;
        END;
    END LOOP;
    PERFORM set_config('lock_timeout', patience, true);
END
$$;
