-- The conversation list is ordered by when something was last said. An index on that time would cost every message
-- a new index entry, so task_heads.active is a span that holds it, and moves only when a message falls outside.
-- Each span is longer than the one before, up to a limit: a task that was written at once stays sharply placed.

-- Not a trace, an instruction, a title or a lease.
CREATE FUNCTION turnlog._is_said(event_type text, role text, ending text) RETURNS boolean
LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN role <> 'system' OR event_type = 'delta' OR ending = 'failed';

-- There are few lengths, so that list_tasks can read one index range for each.
CREATE FUNCTION turnlog._span_lengths() RETURNS interval[]
LANGUAGE sql IMMUTABLE
RETURN '{0, 4 ms, 100 ms, 2.5 s, 1 minute}'::interval[];

-- The span for a time that is outside the present one, if there is one: the shortest that is twice the gap.
CREATE FUNCTION turnlog._next_span(active tstzrange, at timestamptz) RETURNS tstzrange
LANGUAGE plpgsql STABLE AS $$
DECLARE
    length interval;
BEGIN
    FOREACH length IN ARRAY turnlog._span_lengths() LOOP
        EXIT WHEN active IS NULL OR length >= 2 * (at - lower(active));
    END LOOP;
    RETURN tstzrange(at, at + length, '[]');
END
$$;

-- Which span a task has depends on deltas that prune may since have removed. Any that holds the time is right.
CREATE FUNCTION turnlog._is_span_for(active tstzrange, at timestamptz) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN at <@ active AND upper(active) - lower(active) = ANY (turnlog._span_lengths());
