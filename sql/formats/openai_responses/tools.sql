CREATE FUNCTION turnlog._openai_responses_read_tools(tools json) RETURNS turnlog.tool[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(
        SELECT CASE WHEN t ->> 'type' NOT IN ('function', 'custom') THEN turnlog._unportable_tool(t)
                    ELSE turnlog._new_tool('openai_responses', t, CASE WHEN t ->> 'type' IS NOT NULL THEN t END,
                             t -> 'parameters', t ->> 'strict' = 'true', nullif(t ->> 'type', 'function')) END
        FROM unnest(turnlog._listed_tools('openai_responses', tools)) AS t);
END
$$;

-- A function is strict here unless it says otherwise.
CREATE FUNCTION turnlog._openai_responses_write_tools(tools turnlog.tool[], original json) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN coalesce(original::text, turnlog._as_list(ARRAY(
        SELECT coalesce(t.raw::text, CASE
            WHEN t.variant = 'custom' THEN format('{"type":"custom",%s}', turnlog._name_and_description(t))
            ELSE format('{"type":"function",%s,"parameters":%s,"strict":%s}',
                        turnlog._name_and_description(t), t.schema, to_json(t.strict IS TRUE)) END)
        FROM unnest(tools) t)));
END
$$;
