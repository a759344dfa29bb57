-- The code is laid down anew, which would undo what a DBA has altered in it. And it fills whole rows of the projections,
-- but for the transcript's.
DO $$
DECLARE
    own oid[] := current_setting('turnlog_upgrade.own');
    listed text[] := string_to_array(current_setting('turnlog_upgrade.listed'), E'\n');
    altered text;
BEGIN
    SELECT string_agg(what, ', ' ORDER BY what) INTO altered FROM (
        SELECT format('your change to policy %I on %s', p.polname, p.polrelid::regclass) FROM pg_policy p
        WHERE p.oid = ANY (own) AND (p.polroles <> '{0}'
            OR pg_get_expr(p.polqual, p.polrelid) !~ '^\(tenant = turnlog\._?(current|forwarded)_tenant\(\)\)$'
            OR p.polwithcheck IS NOT NULL AND NOT current_setting('turnlog_upgrade.distributed')::boolean)
        UNION ALL
        SELECT format('%s on view %s', option, c.oid::regclass) FROM pg_class c, unnest(c.reloptions) AS option
        WHERE c.oid = ANY (own) AND c.relkind = 'v' AND option !~ '^security_barrier=|=(false|off)$'
        UNION ALL
        SELECT format('%s on function turnlog.%I', setting, p.proname) FROM pg_proc p, unnest(p.proconfig) AS setting
        WHERE p.oid = ANY (own)
          AND setting !~ '^(search_path|plan_cache_mode|enable_\w+|jit|random_page_cost|work_mem|lock_timeout|citus\..+)='
        UNION ALL
        SELECT format('column %s.%I', c.oid::regclass, a.attname)
        FROM pg_class c JOIN pg_attribute a ON a.attrelid = c.oid AND a.attnum > 0 AND NOT a.attisdropped
        WHERE c.oid = ANY (own) AND c.relname IN ('turns', 'calls', 'wire_ids', 'repairs')
          AND format('table column %s.%s', c.oid::regclass, a.attname) <> ALL (listed)
    ) AS found (what);
    IF altered IS NOT NULL THEN
        RAISE 'the upgrade replaces turnlog''s code, and cannot keep: %', altered
            USING HINT = 'Undo each of these, and migrate again. A RESTRICTIVE policy of your own is kept, and can take '
                         'the place of a change to own_tenant, which is USING (tenant = turnlog.current_tenant()).';
    END IF;
END
$$;
