CREATE FUNCTION turnlog._openai_chat_read_tools(tools json) RETURNS turnlog.tool[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(
        SELECT CASE WHEN type NOT IN ('function', 'custom') THEN turnlog._unportable_tool(t)
                    ELSE turnlog._new_tool('openai_chat', t, t -> type, t -> type -> 'parameters',
                                           t -> type ->> 'strict' = 'true', nullif(type, 'function')) END
        FROM unnest(turnlog._listed_tools('openai_chat', tools)) AS t, coalesce(t ->> 'type', 'function') AS type);
END
$$;

CREATE FUNCTION turnlog._openai_chat_write_tools(tools turnlog.tool[], original json) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN coalesce(original::text, turnlog._as_list(ARRAY(
        SELECT coalesce(t.raw::text, CASE
            WHEN t.variant = 'custom' THEN format('{"type":"custom","custom":{%s}}', turnlog._name_and_description(t))
            ELSE format('{"type":"function","function":{%s,"parameters":%s%s}}',
                        turnlog._name_and_description(t), t.schema, CASE WHEN t.strict THEN ',"strict":true' END) END)
        FROM unnest(tools) t)));
END
$$;
