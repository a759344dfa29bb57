-- A tool with a type of its own is one whose schema only Anthropic knows.
CREATE FUNCTION turnlog._anthropic_read_tools(tools json) RETURNS turnlog.tool[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    tool json;
    read turnlog.tool[];
BEGIN
    FOREACH tool IN ARRAY turnlog._listed_tools('anthropic', tools) LOOP
        IF tool ->> 'type' NOT IN ('custom', 'function') THEN
            read := read || turnlog._unportable_tool(tool);
        ELSIF tool ->> 'input_schema' IS NULL OR tool ->> 'type' = 'function' THEN
            PERFORM turnlog._refuse_tools('anthropic', 'each needs a "name" and an "input_schema"');
        ELSE
            read := read || turnlog._new_tool('anthropic', tool, tool, tool -> 'input_schema');
        END IF;
    END LOOP;
    RETURN read;
END
$$;

CREATE FUNCTION turnlog._anthropic_write_tools(tools turnlog.tool[], original json) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN coalesce(original::text, turnlog._as_list(ARRAY(
        SELECT coalesce(t.raw::text, format('{%s,"input_schema":%s}', turnlog._name_and_description(t), t.schema))
        FROM unnest(tools) t)));
END
$$;
