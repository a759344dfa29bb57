CREATE FUNCTION turnlog.is_summarised(summary turnlog.summary, turn_no int) RETURNS boolean
LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN coalesce(turn_no BETWEEN 1 AND (summary).through AND turn_no <> ALL ((summary).exposed), false);
