-- Every statement behind an entry point is a key lookup or an index range on one task. Pinning that keeps a plan that
-- was cached while the tables were empty from scanning them once they have grown. The page cost is so high that
-- one more level in an index counts for nothing, and the index that gives the wanted order always wins.
DO $$
DECLARE
    entry regprocedure;
BEGIN
    FOR entry IN
        SELECT p.oid FROM pg_proc p
        WHERE p.pronamespace = 'turnlog'::regnamespace AND (
            p.prosecdef AND p.proname NOT IN (
                'append', 'append_event', 'context_since', '_join_deltas', '_reasoning_text',
                'record_usage', 'require_revision', '_usage_of', '_counts_of')
            -- append itself only inserts. These are where it looks something up.
            OR p.proname IN ('_append_batch', '_cancel_subtasks', '_receipt_of', '_repeated_event', '_fire_timer'))
        ORDER BY p.proname
    LOOP
        EXECUTE format('ALTER FUNCTION %s SET plan_cache_mode = force_generic_plan SET enable_seqscan = off '
                       'SET enable_bitmapscan = off SET jit = off SET random_page_cost = 100', entry);
    END LOOP;
END
$$;
