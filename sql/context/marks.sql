-- A message's wire has no cache marks. The few messages that keep theirs are rendered from their data.

-- The latest marked messages in a span that can be sent with their marks, oldest first.
CREATE FUNCTION turnlog._latest_marked(f turnlog.frame, span int8multirange) RETURNS turnlog.repairs[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    task text := f.task_id;
    marked turnlog.repairs;
    latest turnlog.repairs[];
BEGIN
    FOR marked IN
        SELECT r.* FROM turnlog.repairs r
        WHERE r.task_id = task AND r.step >= lower(span) AND r.step < upper(span) AND r.reason = 'marks'
          AND r.step <@ span AND r.seq <= f.seq
        ORDER BY r.step DESC, r.seq DESC
    LOOP
        CONTINUE WHEN (turnlog._event_at(task, marked.seq)).format <> f.format
            OR turnlog._is_hidden(task, marked.step, marked.seq, f.seq);
        latest := marked || latest;
        EXIT WHEN cardinality(latest) = (f.rules).max_cache_marks;
    END LOOP;
    RETURN latest;
END
$$;

-- Chooses the cache marks that stay: those of the configuration and of turn 0, then the newest.
-- None may outlive one before it in the request, where turn 0's instructions come first.
CREATE FUNCTION turnlog._kept_marks(f turnlog.frame) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
DECLARE
    later turnlog.repairs[] := turnlog._latest_marked(f, f.shown);
BEGIN
    IF f.configured_seq IS NOT NULL THEN
        later := later || turnlog._marked_configuration(f);
    END IF;
    IF later IS NULL THEN
        RETURN NULL;
    END IF;
    RETURN (
        WITH marks AS (
            SELECT m.step, m.seq, mark.n, mark.lifetime,
                   turnlog._turn_of(m.step) > 0 OR EXISTS (
                       SELECT FROM turnlog._event_at(f.task_id, m.seq) e WHERE e.role <> 'system') AS is_in_list,
                   row_number() OVER (
                       ORDER BY turnlog._turn_of(m.step) = 0 DESC, m.step DESC, m.seq DESC, mark.n DESC
                   ) <= (f.rules).max_cache_marks AS stays
            FROM (SELECT DISTINCT * FROM unnest(turnlog._latest_marked(f, turnlog._whole_turns(0, 0)) || later)) AS m,
                 unnest(m.marks) WITH ORDINALITY AS mark (lifetime, n)
        ), shortened AS (
            SELECT seq, n,
                   CASE WHEN stays THEN min(lifetime) FILTER (WHERE stays) OVER as_sent END AS lifetime
            FROM marks WINDOW as_sent AS (ORDER BY is_in_list, step, seq, n)
        )
        SELECT jsonb_object_agg(seq, lifetimes) FROM (
            SELECT seq, array_agg(lifetime ORDER BY n)::text AS lifetimes FROM shortened
            GROUP BY seq HAVING count(lifetime) > 0) AS by_message);
END
$$;
