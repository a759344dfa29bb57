-- The schema is in use again. The rest blocks no service, and if it is stopped, "turnlog migrate" goes on with it.
SELECT pg_catalog.pg_try_advisory_lock(pg_catalog.hashtext('turnlog.finish_upgrade')) AS claimed \gset
\if :claimed
SET statement_timeout = 0;

SELECT pg_catalog.to_regclass('turnlog._later_commands') IS NOT NULL AS has_commands \gset
\if :has_commands
TABLE turnlog._later_commands \gexec
\endif

DO $$
DECLARE
    finished boolean := false;
BEGIN
    WHILE NOT finished LOOP
        COMMIT;
        SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
        SET LOCAL citus.propagate_set_commands = local; -- on Citus the wait is a worker's
        SET LOCAL lock_timeout = '500ms';
        BEGIN
            finished := turnlog.finish_upgrade(1);
        EXCEPTION WHEN lock_not_available OR deadlock_detected THEN
            NULL; -- a writer has the task
        END;
    END LOOP;
END
$$;
\endif
