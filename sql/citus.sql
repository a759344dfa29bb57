-- Distributes the schema on Citus by task_id. Its owner runs it on the coordinator, after migrating. It is one
-- transaction, and a second run changes nothing. The upgrade of a distributed database runs the two marked parts.
BEGIN ISOLATION LEVEL READ COMMITTED;

-- Not SET LOCAL: Citus may forward that to the workers together with the rest of the query string.
DO $$
BEGIN
    PERFORM pg_catalog.set_config('search_path', 'pg_catalog, pg_temp', true);
    PERFORM set_config('client_min_messages', 'warning', true), set_config('lock_timeout', '5s', true);
    -- One connection to each worker, so that each step sees the objects that the steps before it made there.
    PERFORM set_config('citus.multi_shard_modify_mode', 'sequential', true);
END
$$;

DO $$
DECLARE
    lacking text;
BEGIN
    IF NOT EXISTS (SELECT FROM pg_extension WHERE extname = 'citus') THEN
        RAISE 'this database has no Citus: run CREATE EXTENSION citus on every node, and add the workers';
    ELSIF to_regclass('turnlog.trace_events') IS NULL THEN
        RAISE 'this database has no turnlog schema: run "turnlog migrate" first';
    ELSIF NOT pg_has_role((SELECT relowner FROM pg_class WHERE oid = 'turnlog.trace_events'::regclass), 'USAGE') THEN
        RAISE 'only the owner of the turnlog schema can distribute it';
    END IF;
    SELECT string_agg(node, ', ') INTO lacking FROM (
        SELECT 'the coordinator', current_setting('citus.enable_unsafe_triggers')
        UNION ALL
        SELECT nodename || ':' || nodeport, result FROM run_command_on_workers('SHOW citus.enable_unsafe_triggers')
        WHERE success
    ) AS nodes (node, setting) WHERE setting <> 'on';
    IF lacking IS NOT NULL THEN
        RAISE 'turnlog needs citus.enable_unsafe_triggers = on, and it is off on %', lacking;
    END IF;
END
$$;

-- The types go to the workers first, and each function as soon as the tables that it needs are there. Left to Citus,
-- they would go with the first table that needs them, and an owner who is no superuser cannot do that.
DO $$
BEGIN
    EXECUTE format('CREATE FUNCTION turnlog._needs_every_type(%s) RETURNS int RETURN 0', (
        SELECT string_agg(reltype::regtype::text, ', ') FROM pg_class
        WHERE relnamespace = 'turnlog'::regnamespace AND relkind = 'c'));
    DROP FUNCTION turnlog._needs_every_type;
END
$$;

-- Upgrades run from here, before the new code is installed,
-- Tables with a task_id are distributed, and the others copied to every node. Stored rows move with the triggers off.
DO $$
DECLARE
    local record;
    triggers name[];
    trigger name;
    definition text;
    colocated text := (SELECT logicalrelid::text FROM pg_dist_partition
                       WHERE logicalrelid = 'turnlog.trace_events'::regclass AND partmethod = 'h');
BEGIN
    LOCK turnlog.trace_events;
    FOR local IN
        SELECT c.oid::regclass AS name, a.attname IS NOT NULL AS by_task
        FROM pg_class c LEFT JOIN pg_attribute a ON a.attrelid = c.oid AND a.attname = 'task_id'
        WHERE c.relnamespace = 'turnlog'::regnamespace AND c.relkind = 'r'
          AND c.oid NOT IN (SELECT logicalrelid FROM pg_dist_partition WHERE partmethod = 'h' OR repmodel = 't')
        ORDER BY by_task, c.relname = 'trace_events', c.oid
    LOOP
        FOR definition IN SELECT pg_get_functiondef(p.oid) FROM pg_proc p
        WHERE p.pronamespace = 'turnlog'::regnamespace AND ('pg_proc'::regclass, p.oid) NOT IN (
            WITH RECURSIVE later (classid, objid) AS (
                SELECT tableoid, oid FROM pg_class
                WHERE relnamespace = 'turnlog'::regnamespace AND relkind IN ('r', 'v')
                  AND oid NOT IN (SELECT objid FROM pg_dist_object WHERE classid = 'pg_class'::regclass)
                UNION
                SELECT d.classid, d.objid
                FROM pg_depend d JOIN later l ON (d.refclassid, d.refobjid) = (l.classid, l.objid))
            SELECT * FROM later UNION SELECT classid, objid FROM pg_dist_object)
        ORDER BY p.oid LOOP
            EXECUTE definition; -- Citus sends on what is defined
        END LOOP;
        triggers := ARRAY(
            SELECT tgname FROM pg_trigger WHERE tgrelid = local.name AND tgenabled = 'O' AND NOT tgisinternal);
        FOREACH trigger IN ARRAY triggers LOOP
            EXECUTE format('ALTER TABLE %s DISABLE TRIGGER %I', local.name, trigger);
        END LOOP;
        IF local.by_task THEN
            PERFORM create_distributed_table(local.name, 'task_id', colocate_with => coalesce(colocated, 'none'));
            colocated := local.name;
        ELSE
            PERFORM create_reference_table(local.name);
        END IF;
        -- Citus leaves the old rows on the coordinator, where erase would never reach them.
        PERFORM truncate_local_data_after_distributing_table(local.name);
        -- A notification would stay on its worker.
        FOREACH trigger IN ARRAY array_remove(triggers, 'notify') LOOP
            EXECUTE format('ALTER TABLE %s ENABLE TRIGGER %I', local.name, trigger);
        END LOOP;
    END LOOP;
END
$$;
-- to here.

-- Upgrades run from here, once the new code is installed,
-- A reader that takes several statements must see one snapshot, and each statement sent to a worker gets a new one.
-- So its body moves to _NAME_here, which NAME calls on the task's worker, having first settled the tenant.
DO $$
DECLARE
    readers text[] := ARRAY[
        'turnlog._both_versions',
        'turnlog.changes',
        'turnlog.context_rows',
        'turnlog.explain',
        'turnlog.explain_reply',
        'turnlog.explain_request',
        'turnlog.full_feed'];
    name text;
    reader pg_proc;
    here text;
BEGIN
    FOREACH name IN ARRAY readers LOOP
        SELECT * INTO STRICT reader FROM pg_proc
        WHERE pronamespace = 'turnlog'::regnamespace AND 'turnlog.' || proname = name AND proretset;
        here := format('turnlog._%s_here', ltrim(reader.proname, '_'));
        CONTINUE WHEN to_regproc(here) IS NOT NULL;
        EXECUTE regexp_replace(pg_get_functiondef(reader.oid), '[^ ]+\(', here || '(');
        EXECUTE format('ALTER FUNCTION %s SET citus.allow_nested_distributed_execution = on', here);
        EXECUTE format($define$
            CREATE OR REPLACE FUNCTION turnlog.%1$s(%2$s) RETURNS %3$s
            LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog,
                pg_temp SET plan_cache_mode = force_custom_plan AS $body$
            BEGIN
                %4$s
                RETURN QUERY SELECT r.*
                FROM (SELECT count(*) FROM turnlog.task_heads h WHERE h.task_id = coalesce($1, '')) AS route,
                     %6$s(%5$s) r;
            END
            $body$ $define$,
            reader.proname, pg_get_function_arguments(reader.oid), pg_get_function_result(reader.oid),
            CASE WHEN 'tenant' = ANY (reader.proargnames) THEN 'tenant := turnlog.current_tenant(tenant);' END,
            (SELECT string_agg('$' || n, ', ') FROM generate_series(1, reader.pronargs) n), here);
    END LOOP;
END
$$;

-- Citus runs a view's query on the workers with its reader's rights, and without the reader's settings. So the views
-- go through functions, which run on the coordinator. A filter on task_id applies before that task's rows are fetched.
CREATE OR REPLACE FUNCTION turnlog._served_tasks() RETURNS SETOF text
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET plan_cache_mode = auto AS $$
DECLARE
    served text := turnlog.current_tenant();
BEGIN
    RETURN QUERY SELECT h.task_id FROM turnlog.task_heads h WHERE h.tenant = served AND NOT h.erased;
END
$$;

-- A view of one tenant has a function list_VIEW, with the same columns. A view of all tenants keeps its own query.
-- _VIEW_rows spells its columns out: Citus takes a view over a function of another view's row type for a cycle.
DO $$
DECLARE
    name text;
    body text;
    per_task boolean;
    source text;
    definitions text;
    columns text;
    reader regrole;
BEGIN
    FOR name, per_task, source IN
        SELECT c.relname, coalesce(p.pronargs > p.pronargdefaults, false),
               CASE WHEN p.oid IS NULL THEN rtrim(pg_get_viewdef(c.oid), ';') END
        FROM pg_class c LEFT JOIN pg_proc p ON p.pronamespace = c.relnamespace AND p.proname = 'list_' || c.relname
        WHERE c.relnamespace = 'turnlog'::regnamespace AND c.relkind = 'v'
          AND (p.oid IS NOT NULL OR c.relname = 'status' OR starts_with(c.relname, 'all_'))
          AND to_regproc(format('turnlog._%s_rows', c.relname)) IS NULL
          AND has_table_privilege('turnlog_admin', c.oid, 'SELECT')
    LOOP
        body := CASE WHEN name = 'status' THEN $body$
            SELECT max(v.version_num) INTO revision FROM turnlog.alembic_version v;
            log_bytes := citus_total_relation_size('turnlog.trace_events');
            SELECT sum(citus_total_relation_size(c.oid)) INTO projection_bytes
            FROM pg_class c JOIN pg_dist_partition d ON d.logicalrelid = c.oid AND d.partmethod = 'h'
            WHERE c.relnamespace = 'turnlog'::regnamespace AND c.relname <> 'trace_events';
            RETURN QUERY SELECT revision, b.pending, b.oldest_pending_at, b.leased, b.expired_leases, b.waiting,
                b.outcome_unknown, log_bytes, projection_bytes, b.postponed, b.scheduled, b.longest_running_since,
                b.longest_running_task
            FROM turnlog._backlog b; $body$
            WHEN source IS NOT NULL THEN format('RETURN QUERY %s;', source)
            WHEN name = 'usage' THEN $body$
            RETURN QUERY SELECT * FROM turnlog.list_usage(id) r WHERE r.task_id = id;
            IF id IS NULL THEN
                RETURN QUERY SELECT * FROM turnlog._past_usage p WHERE p.tenant = turnlog.current_tenant();
            END IF; $body$
            WHEN per_task THEN format('RETURN QUERY SELECT * FROM turnlog.list_%s(id) r WHERE r.task_id = id;', name)
            ELSE format('RETURN QUERY SELECT * FROM turnlog.list_%s();', name) END;
        SELECT string_agg(format('%I %s', attname, atttypid::regtype), ', ' ORDER BY attnum),
               string_agg(CASE WHEN per_task AND attname = 'task_id' THEN 't.' ELSE 'r.' END || quote_ident(attname)
                   || coalesce(' COLLATE ' || nullif(attcollation, 0)::regcollation, ''), ', ' ORDER BY attnum)
        INTO definitions, columns FROM pg_attribute WHERE attrelid = ('turnlog.' || name)::regclass AND attnum > 0;
        EXECUTE format('CREATE OR REPLACE FUNCTION turnlog._%s_rows(%s) RETURNS TABLE (%s) LANGUAGE plpgsql STABLE '
                       'AS %L SECURITY DEFINER SET search_path = pg_catalog, pg_temp',
            name, CASE WHEN per_task THEN 'id text' END, definitions,
            E'#variable_conflict use_column\nBEGIN ' || body || ' END');
        EXECUTE format('CREATE OR REPLACE VIEW turnlog.%1$s AS SELECT %2$s FROM ' || CASE
            WHEN name = 'usage' -- the sums of deleted conversations have no task
                THEN '(SELECT * FROM turnlog._served_tasks() UNION ALL SELECT NULL) AS t (task_id), '
                     'turnlog._%1$s_rows(t.task_id) r'
            WHEN per_task THEN 'turnlog._served_tasks() AS t (task_id), turnlog._%1$s_rows(t.task_id) r'
            ELSE 'turnlog._%1$s_rows() r' END, name, columns);
        FOR reader IN SELECT a.grantee FROM pg_class c, aclexplode(c.relacl) a
                      WHERE c.oid = ('turnlog.' || name)::regclass AND a.privilege_type = 'SELECT'
                        AND a.grantee NOT IN (0, c.relowner) LOOP
            EXECUTE format('GRANT EXECUTE ON FUNCTION turnlog._served_tasks, turnlog._%s_rows TO %s', name, reader);
            EXECUTE format('GRANT SELECT ON turnlog.%s TO %s', name, reader); -- again, for the workers
        END LOOP;
    END LOOP;
END
$$;

-- Row security is applied on the worker, which hears only of SET LOCAL. An empty setting there may hide any tenant on
-- the coordinator, so the default tenant must be asked for.
CREATE OR REPLACE FUNCTION turnlog._forwarded_tenant() RETURNS text
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF turnlog.current_tenant() = '' AND current_setting('turnlog.default_tenant', true) IS DISTINCT FROM 'on' THEN
        RAISE insufficient_privilege USING MESSAGE =
            'the tenant did not reach the Citus worker: in a transaction, '
            'SET LOCAL citus.propagate_set_commands = local, then '
            'SET LOCAL turnlog.tenant or SET LOCAL turnlog.default_tenant = on';
    END IF;
    RETURN turnlog.current_tenant();
END
$$;

-- The column's default is computed on the coordinator, but a NULL given for it would be filled in on the worker.
CREATE OR REPLACE FUNCTION turnlog._fill_tenant() RETURNS trigger
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    NEW.tenant := turnlog._forwarded_tenant();
    RETURN NEW;
END
$$;

-- Citus picks the shard from a statement's values, so it cannot make a generic plan for most. It reads a worker's
-- binary results as if they were in the client's encoding, which garbles text unless that is UTF8. And a trigger may
-- read through a view that Citus cannot narrow to the task's shard. So may what deletes several tasks, and that read
-- fails if the shards of one worker were written over several connections.
DO $$
DECLARE
    entry record;
BEGIN
    FOR entry IN
        SELECT oid::regprocedure AS name, concat(
            CASE WHEN 'plan_cache_mode=force_generic_plan' = ANY (proconfig) THEN ' SET plan_cache_mode = auto' END,
            CASE WHEN prosecdef THEN ' SET citus.enable_binary_protocol = off' END,
            CASE WHEN prosecdef AND prorettype = 'trigger'::regtype
                THEN ' SET citus.allow_nested_distributed_execution = on' END,
            CASE WHEN proname IN ('delete', 'delete_owner', 'erase', 'expire')
                THEN ' SET citus.multi_shard_modify_mode = sequential' END) AS settings
        FROM pg_proc WHERE pronamespace = 'turnlog'::regnamespace ORDER BY oid
    LOOP
        CONTINUE WHEN entry.settings = '';
        EXECUTE format('ALTER FUNCTION %s %s', entry.name, entry.settings);
    END LOOP;
END
$$;

-- The trigger runs on the task's worker, so every function must be there.
DO $$
BEGIN
    PERFORM create_distributed_function(p.oid::regprocedure) FROM pg_proc p
    WHERE p.pronamespace = 'turnlog'::regnamespace
      AND NOT EXISTS (SELECT FROM pg_dist_object o WHERE o.classid = 'pg_proc'::regclass AND o.objid = p.oid)
    ORDER BY p.oid;
END
$$;

-- Citus copies a function's grants to the workers, but not the absence of PUBLIC's.
REVOKE ALL ON ALL FUNCTIONS IN SCHEMA turnlog FROM PUBLIC;
GRANT EXECUTE ON FUNCTION turnlog._forwarded_tenant TO turnlog_service, turnlog_admin;

DO $$
DECLARE
    guarded regclass;
BEGIN
    -- Its name sorts it before admit_and_project.
    IF NOT EXISTS (SELECT FROM pg_trigger
        WHERE tgrelid = 'turnlog.trace_events'::regclass AND tgname = 'add_tenant') THEN
        CREATE TRIGGER add_tenant BEFORE INSERT ON turnlog.trace_events
            FOR EACH ROW WHEN (NEW.tenant IS NULL) EXECUTE FUNCTION turnlog._fill_tenant();
    END IF;
    FOR guarded IN SELECT c.oid FROM pg_policy p JOIN pg_class c ON c.oid = p.polrelid
                   WHERE c.relnamespace = 'turnlog'::regnamespace AND p.polname = 'own_tenant' LOOP
        EXECUTE format('ALTER POLICY own_tenant ON %s USING (tenant = turnlog._forwarded_tenant())', guarded);
    END LOOP;
    ALTER POLICY own_tenant ON turnlog.trace_events WITH CHECK (turnlog.current_tenant() IN (tenant, ''));
END
$$;
-- to here.

COMMIT;
