CREATE FUNCTION turnlog.context_since(
    task_id text, cursor text DEFAULT NULL, format text DEFAULT NULL,
    last_turns int DEFAULT NULL, max_bytes int DEFAULT NULL, step int DEFAULT NULL, tenant text DEFAULT NULL,
    OUT context json, OUT replaces int, OUT next_cursor text, OUT seq int
) LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    list text;
    rest json;
BEGIN
    SELECT string_agg(r.messages, ',') FILTER (WHERE r.turn_no IS NOT NULL),
           min(r.messages) FILTER (WHERE r.turn_no IS NULL)
    INTO list, rest FROM turnlog.context_rows(task_id, format, last_turns, max_bytes, step, cursor, tenant) r;
    context := concat('{', '"system":' || (rest -> 'system')::text || ',', rest -> 'key', ':[', list, ']}');
    replaces := rest ->> 'replaces';
    next_cursor := rest ->> 'cursor';
    seq := rest ->> 'seq';
END
$$;

COMMENT ON FUNCTION turnlog.context_since IS
    'For a caller that holds a context: drop its last "replaces" messages and add these. '
    'If replaces is NULL, this is all of it.';

CREATE FUNCTION turnlog.context(
    task_id text, format text DEFAULT NULL, last_turns int DEFAULT NULL, max_bytes int DEFAULT NULL,
    step int DEFAULT NULL, tenant text DEFAULT NULL
) RETURNS json
LANGUAGE sql STABLE
RETURN (turnlog.context_since(task_id, NULL, format, last_turns, max_bytes, step, tenant)).context;

COMMENT ON FUNCTION turnlog.context IS
    'What the model gets: {"messages": ...}, {"input": ...} or {"system": ..., "messages": ...}. '
    'Always a valid request.';
