-- Table changes and data moves. The old views and triggers are gone.

-- task_heads.summaries has this type, so it is not made again with the others.
DO $$
BEGIN
    PERFORM set_config('turnlog_upgrade.relations', array_remove(
        current_setting('turnlog_upgrade.relations')::oid[], 'turnlog.summary'::regclass::oid)::text, true);
END
$$;
