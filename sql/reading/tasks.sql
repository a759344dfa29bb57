-- updated_at is when something was last said. A task that has been deleted has no row until it starts again.
CREATE VIEW turnlog.dated_heads AS
SELECT h.task_id, h.owner, h.title, h.details, h.tenant, h.hidden, h.parent_task, h.active,
       (SELECT e.created_at FROM turnlog.trace_events e
        WHERE e.task_id = h.task_id AND e.seq > coalesce(h.deleted_seq, 0) ORDER BY e.seq LIMIT 1) AS created_at,
       (SELECT e.created_at FROM turnlog.trace_events e
        WHERE e.task_id = h.task_id AND turnlog.is_said(e.event_type, e.role, e.ending)
        ORDER BY e.seq DESC LIMIT 1) AS said_at
FROM turnlog.task_heads h WHERE h.active IS NOT NULL;

CREATE FUNCTION turnlog.updated_at(task text) RETURNS timestamptz
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT coalesce(h.said_at, h.created_at) FROM turnlog.dated_heads h WHERE h.task_id = task);
END
$$;

CREATE VIEW turnlog.every_task AS
SELECT h.task_id, h.owner, h.title, h.details, h.created_at, coalesce(h.said_at, h.created_at) AS updated_at,
       (SELECT e.seq FROM turnlog.trace_events e WHERE e.task_id = h.task_id ORDER BY e.seq DESC LIMIT 1) AS last_seq,
       (SELECT left(t.content, 200) FROM turnlog.every_line t
        WHERE t.task_id = h.task_id AND turnlog.is_visible(t.status) AND NOT t.position <@ h.hidden
        ORDER BY t.position DESC LIMIT 1) AS preview,
       h.tenant
FROM turnlog.dated_heads h WHERE h.parent_task IS NULL;

-- No barrier, so that a join finds its tasks by key. The tenant test is written as in turnlog.messages.
CREATE OR REPLACE VIEW turnlog.tasks AS
SELECT * FROM turnlog.every_task
WHERE (tenant = (SELECT turnlog.current_tenant())) IS TRUE AND tenant = turnlog.current_tenant();

COMMENT ON VIEW turnlog.tasks IS
    'The conversation list, without sub-agents. owner, title and details come from task_described events.';

-- Whether each key has the wanted value. A key that was never set counts as null, and as false.
CREATE FUNCTION turnlog.has_details(details json, wanted json) RETURNS boolean
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN NOT EXISTS (
        SELECT FROM json_each_text(wanted) w
        WHERE nullif(details ->> w.key, 'false') IS DISTINCT FROM nullif(w.value, 'false'));
END
$$;

-- A place in the list.
CREATE TYPE turnlog.list_place AS (updated_at timestamptz, task_id text COLLATE "C");

-- The tasks before a place, in the index's order, which is by the latest that each updated_at can be: so many of them,
-- or all that may come before another place.
CREATE FUNCTION turnlog.roughly_listed(
    of_tenant text, of_owner text, wanted json, before turnlog.list_place, down_to turnlog.list_place, max_rows int
) RETURNS SETOF turnlog.list_place
LANGUAGE plpgsql STABLE SET plan_cache_mode = force_custom_plan SET enable_sort = off AS $$
DECLARE
    latest timestamptz := before.updated_at + turnlog.max_slack();
BEGIN
    RETURN QUERY SELECT t.* FROM (
        SELECT coalesce(h.said_at, h.created_at) AS updated_at, h.task_id FROM turnlog.dated_heads h
        WHERE h.tenant = of_tenant AND (of_owner IS NULL OR h.owner = of_owner) AND h.parent_task IS NULL
          AND (upper(h.active), h.task_id) >= (down_to.updated_at, down_to.task_id) AND upper(h.active) <= latest
          AND (lower(h.active), h.task_id) < (before.updated_at, before.task_id)
          AND (wanted IS NULL OR turnlog.has_details(h.details, wanted))
          AND (upper(h.active) < before.updated_at
               OR (coalesce(h.said_at, h.created_at), h.task_id) < (before.updated_at, before.task_id))
        ORDER BY upper(h.active) DESC, h.task_id DESC LIMIT max_rows) t;
END
$$;

-- The first so many by the index show how far back the page can reach. It is then sorted from all that can be in it.
CREATE FUNCTION turnlog.list_tasks(
    owner text DEFAULT NULL, before_at timestamptz DEFAULT NULL, before_task text DEFAULT NULL,
    max_rows int DEFAULT NULL, tenant text DEFAULT NULL, details json DEFAULT NULL
) RETURNS SETOF turnlog.every_task
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    before turnlog.list_place := ROW(coalesce(before_at, 'infinity'), coalesce(before_task, ''));
    reach turnlog.list_place := ROW('-infinity'::timestamptz, '');
    page text[];
BEGIN
    PERFORM turnlog.check_payload('details', details, false);
    details := turnlog.readable(details);
    tenant := turnlog.current_tenant(tenant);
    IF max_rows IS NOT NULL THEN
        SELECT p.* INTO reach FROM turnlog.roughly_listed(tenant, owner, details, before, reach, max_rows) p
        ORDER BY p.updated_at, p.task_id LIMIT 1;
    END IF;
    page := ARRAY(SELECT p.task_id FROM turnlog.roughly_listed(tenant, owner, details, before, reach, NULL) p
                  ORDER BY p.updated_at DESC, p.task_id DESC LIMIT max_rows);
    RETURN QUERY SELECT t.* FROM turnlog.every_task t WHERE t.task_id = ANY (page)
    ORDER BY t.updated_at DESC, t.task_id DESC;
END
$$;

COMMENT ON FUNCTION turnlog.list_tasks IS
    'A page of turnlog.tasks, latest first: those with these details. '
    'Pass the last row''s updated_at and task_id for the next.';
