CREATE FUNCTION turnlog._anthropic_traits() RETURNS turnlog.format_traits
LANGUAGE sql IMMUTABLE
RETURN turnlog._define_format(
    list_key => 'messages', preamble_key => 'system', takes_plain => true, results_may_wait => true,
    id_forbids => '[^a-zA-Z0-9_-]', max_name => 200, max_cache_marks => 4);

CREATE FUNCTION turnlog._anthropic_recognises(source json) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN source -> 'stop_reason' IS NOT NULL OR source ->> 'type' IN (
    'tool_use', 'tool_result', 'server_tool_use', 'thinking', 'redacted_thinking', 'image', 'document');
