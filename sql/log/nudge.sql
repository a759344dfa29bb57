-- Reads no table, so it waits for no task and stays on a Citus coordinator. A transaction that only notifies writes
-- nothing that must be flushed, so it holds NOTIFY's cluster-wide lock for microseconds.
CREATE FUNCTION turnlog.nudge(task_ids text[], work boolean DEFAULT true, sender int DEFAULT NULL) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    -- Two bytes tell a follower that it may have news, and are shared by too many ids to name one.
    hashes text[] := ARRAY(
        SELECT DISTINCT encode(substr(sha256(convert_to(id, 'UTF8')), 1, 2), 'hex')
        FROM unnest(task_ids) id WHERE id IS NOT NULL);
    most CONSTANT int := 1000;  -- at 7 bytes each, in a payload of under 8,000
BEGIN
    FOR low IN 1 .. cardinality(hashes) BY most LOOP
        PERFORM pg_notify('turnlog_nudge', json_build_object(
            'tasks', hashes[low : low + most - 1], 'work', work IS NOT FALSE, 'sender', sender)::text);
    END LOOP;
END
$$;

COMMENT ON FUNCTION turnlog.nudge IS
    'Tells followers, and workers if work, that these tasks have news. Call it after the commit, by itself.';
