-- updated_at is when something was last said. A task that has been deleted has no row until it starts again.
CREATE VIEW turnlog._dated_heads AS
SELECT h.task_id, h.owner, h.title, h.details, h.tenant, h.hidden, h.parent_task, h.active,
       (SELECT e.created_at FROM turnlog.trace_events e
        WHERE e.task_id = h.task_id AND e.seq > coalesce(h.deleted_seq, 0) ORDER BY e.seq LIMIT 1) AS created_at,
       (SELECT e.created_at FROM turnlog.trace_events e
        WHERE e.task_id = h.task_id AND turnlog._is_said(e.event_type, e.role, e.ending)
        ORDER BY e.seq DESC LIMIT 1) AS said_at
FROM turnlog.task_heads h WHERE h.active IS NOT NULL;

CREATE FUNCTION turnlog._updated_at(task text) RETURNS timestamptz
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT coalesce(h.said_at, h.created_at) FROM turnlog._dated_heads h WHERE h.task_id = task);
END
$$;

CREATE VIEW turnlog._every_task AS
SELECT h.task_id, h.owner, h.title, h.details, h.created_at, coalesce(h.said_at, h.created_at) AS updated_at,
       (SELECT e.seq FROM turnlog.trace_events e WHERE e.task_id = h.task_id ORDER BY e.seq DESC LIMIT 1) AS last_seq,
       (SELECT left(t.content, 200) FROM turnlog._every_line t
        WHERE t.task_id = h.task_id AND turnlog._is_visible(t.status) AND NOT t.position <@ h.hidden
        ORDER BY t.position DESC LIMIT 1) AS preview,
       h.tenant
FROM turnlog._dated_heads h WHERE h.parent_task IS NULL;

-- No barrier, so that a join finds its tasks by key. The tenant test is written as in turnlog.messages.
CREATE OR REPLACE VIEW turnlog.tasks AS
SELECT * FROM turnlog._every_task
WHERE (tenant = (SELECT turnlog.current_tenant())) IS TRUE AND tenant = turnlog.current_tenant();

COMMENT ON VIEW turnlog.tasks IS
    'The conversation list, without sub-agents. owner, title and details come from task_described events.';

-- Whether each key has the wanted value. A key that was never set counts as null, and as false.
CREATE FUNCTION turnlog._has_details(details json, wanted json) RETURNS boolean
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN NOT EXISTS (
        SELECT FROM json_each_text(wanted) w
        WHERE nullif(details ->> w.key, 'false') IS DISTINCT FROM nullif(w.value, 'false'));
END
$$;

-- A place in the list, which goes from the highest down.
CREATE TYPE turnlog.list_place AS (at timestamptz, task_id text COLLATE "C");

CREATE TYPE turnlog.list_filter AS (tenant text, owner text, details json);

CREATE VIEW turnlog._spans AS
SELECT task_id, tenant, owner, details, upper(active) - lower(active) AS length, lower(active) AS start
FROM turnlog.task_heads WHERE lower(active) IS NOT NULL AND parent_task IS NULL;

-- Where the spans of one length start, from before one place down to another. Each branch has an index of its own.
CREATE FUNCTION turnlog._span_starts(
    wanted turnlog.list_filter, of_length interval, before turnlog.list_place, down_to turnlog.list_place, max_rows int
) RETURNS turnlog.list_place[]
LANGUAGE plpgsql STABLE SET enable_sort = off AS $$
DECLARE
    starts turnlog.list_place[];
BEGIN
    IF wanted.owner IS NULL THEN
        SELECT array_agg(ROW(page.*)::turnlog.list_place) INTO starts FROM (
            SELECT s.start, s.task_id FROM turnlog._spans s
            WHERE s.tenant COLLATE "C" = wanted.tenant AND s.length = of_length
              AND (s.start, s.task_id) < (before.at, before.task_id)
              AND (s.start, s.task_id) >= (down_to.at, down_to.task_id)
              AND (wanted.details IS NULL OR turnlog._has_details(s.details, wanted.details))
            ORDER BY s.start DESC, s.task_id DESC LIMIT max_rows) page;
    ELSE
        SELECT array_agg(ROW(page.*)::turnlog.list_place) INTO starts FROM (
            SELECT s.start, s.task_id FROM turnlog._spans s
            WHERE s.tenant = wanted.tenant AND s.owner = wanted.owner AND s.length = of_length
              AND (s.start, s.task_id) < (before.at, before.task_id)
              AND (s.start, s.task_id) >= (down_to.at, down_to.task_id)
              AND (wanted.details IS NULL OR turnlog._has_details(s.details, wanted.details))
            ORDER BY s.start DESC, s.task_id DESC LIMIT max_rows) page;
    END IF;
    RETURN starts;
END
$$;

-- The tasks that can be in a page. A page's worth of spans that end before it begins shows how far down it can reach,
-- and every span that overlaps that stretch is a candidate.
CREATE FUNCTION turnlog._page_candidates(wanted turnlog.list_filter, before turnlog.list_place, max_rows int)
RETURNS text[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    reach turnlog.list_place := ROW('-infinity'::timestamptz, '');
    length interval;
    certain turnlog.list_place[];
    possible turnlog.list_place[];
BEGIN
    FOREACH length IN ARRAY turnlog._span_lengths() LOOP
        EXIT WHEN max_rows IS NULL;
        certain := certain
            || turnlog._span_starts(wanted, length, (before.at - length, before.task_id), reach, max_rows);
        IF cardinality(certain) >= max_rows THEN
            SELECT c.* INTO reach FROM unnest(certain) c ORDER BY c.at DESC, c.task_id DESC OFFSET max_rows - 1 LIMIT 1;
        END IF;
    END LOOP;
    FOREACH length IN ARRAY turnlog._span_lengths() LOOP
        possible := possible || turnlog._span_starts(wanted, length, before, (reach.at - length, reach.task_id), NULL);
    END LOOP;
    RETURN ARRAY(SELECT p.task_id FROM unnest(possible) p);
END
$$;

CREATE FUNCTION turnlog.list_tasks(
    owner text DEFAULT turnlog.all_owners(), before_at timestamptz DEFAULT NULL, before_task text DEFAULT NULL,
    max_rows int DEFAULT NULL, tenant text DEFAULT NULL, details json DEFAULT NULL
) RETURNS SETOF turnlog._every_task
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    page text[];
BEGIN
    PERFORM turnlog._check_payload('details', details, false);
    IF max_rows < 0 THEN
        PERFORM turnlog._refuse('invalid_input', 'max_rows must not be below 0');
    END IF;
    owner := turnlog._owner_filter(owner);
    before_at := coalesce(before_at, 'infinity');
    before_task := coalesce(before_task, '');
    page := turnlog._page_candidates(
        (turnlog.current_tenant(tenant), owner, turnlog._readable(details)), (before_at, before_task), max_rows);
    page := ARRAY(
        SELECT t.task_id FROM turnlog._every_task t
        WHERE t.task_id = ANY (page) AND (t.updated_at, t.task_id) < (before_at, before_task)
        ORDER BY t.updated_at DESC, t.task_id DESC LIMIT max_rows);
    RETURN QUERY SELECT t.* FROM turnlog._every_task t WHERE t.task_id = ANY (page)
    ORDER BY t.updated_at DESC, t.task_id DESC;
END
$$;

COMMENT ON FUNCTION turnlog.list_tasks IS
    'A page of turnlog.tasks, latest first: those with these details. '
    'Pass the last row''s updated_at and task_id for the next.';
