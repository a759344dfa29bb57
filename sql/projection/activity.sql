-- The conversation list is ordered by when something was last said. An index on that time would cost every message
-- a new index entry, so task_heads.active is a span that holds it, and moves only when a message falls outside.
-- Each span is longer than the one before, up to a limit: a task that was written at once stays sharply placed.

-- Not a trace, an instruction, a title or a lease.
CREATE FUNCTION turnlog.is_said(event_type text, role text, ending text) RETURNS boolean
LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN role <> 'system' OR event_type = 'delta' OR ending = 'failed';

CREATE FUNCTION turnlog.max_slack() RETURNS interval
LANGUAGE sql IMMUTABLE
RETURN interval '1 minute';

-- The span for a time that is outside the present one, if there is one.
CREATE FUNCTION turnlog.next_span(active tstzrange, at timestamptz) RETURNS tstzrange
LANGUAGE sql IMMUTABLE
RETURN tstzrange(at, (at AT TIME ZONE 'UTC' + least(greatest(8 * (at - lower(active)), '0'), turnlog.max_slack()))
                     AT TIME ZONE 'UTC', '[]');

-- Which span a task has depends on deltas that prune may since have removed. Any that holds the time is right.
CREATE FUNCTION turnlog.is_span_for(active tstzrange, at timestamptz) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN at <@ active AND upper(active) - lower(active) <= turnlog.max_slack();
