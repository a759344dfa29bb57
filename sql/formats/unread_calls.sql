-- Libraries have places of their own for a reply's calls. No reader looks there, so the calls would vanish, and their
-- results with them. Only admission heeds this, so what was stored before reads as it did.

CREATE TYPE turnlog.unread_call_fields AS (
    additional_kwargs json, "toolCalls" json, "toolInvocations" json, "functionCall" json, tool_call json,
    function_calls json, blocks json, data json, kwargs json
);

-- Whether a message has any of those keys: the cheap test before _unread_calls_problem.
CREATE FUNCTION turnlog._may_hide_calls(message json) RETURNS boolean
LANGUAGE sql STABLE
RETURN NOT json_populate_record(NULL::turnlog.unread_call_fields, message) IS NULL;

-- For a reply in which its format found no call. A LangChain message has no role. Its dumps are looked at, but not
-- what a running graph stores, which may have taken the calls away on purpose.
CREATE FUNCTION turnlog._unread_calls_problem(message json) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    reply json := CASE WHEN message -> 'role' IS NOT NULL THEN message
                       ELSE coalesce(message -> 'data', message -> 'kwargs') END;
BEGIN
    RETURN (
        SELECT format('"%s" is not read: move what it holds to where this format has it', place)
        FROM (VALUES ('additional_kwargs.tool_calls', NULL), ('additional_kwargs.function_call', 'function_call'),
                     ('toolCalls', NULL), ('toolInvocations', 'parts'), ('functionCall', NULL), ('tool_call', NULL),
                     ('function_calls', NULL), ('blocks', 'content')) AS places (place, repeats)
        WHERE reply #>> string_to_array(place, '.') NOT IN ('', '[]', '{}', 'false') AND reply ->> repeats IS NULL
        LIMIT 1);
END
$$;
