CREATE FUNCTION turnlog._openai_chat_traits() RETURNS turnlog.format_traits
LANGUAGE sql IMMUTABLE
RETURN turnlog._define_format(
    list_key => 'messages', is_default => true, takes_plain => true,
    reuses_ids => true, max_id => 64, max_foreign_id => 40);

CREATE FUNCTION turnlog._openai_chat_recognises(source json) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN source ->> 'role' IN ('tool', 'function') OR source ->> 'type' IN ('image_url', 'file')
    OR coalesce(source ->> 'tool_calls', source ->> 'choices') IS NOT NULL;
