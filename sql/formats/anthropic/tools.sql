-- A tool with a type of its own is one whose schema only Anthropic knows.
CREATE FUNCTION turnlog.anthropic_read_tools(tools json) RETURNS turnlog.tool[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    tool json;
    read turnlog.tool[];
BEGIN
    FOREACH tool IN ARRAY turnlog.listed_tools('anthropic', tools) LOOP
        IF tool ->> 'type' NOT IN ('custom', 'function') THEN
            read := read || turnlog.unportable_tool(tool);
        ELSIF tool ->> 'input_schema' IS NULL OR tool ->> 'type' = 'function' THEN
            PERFORM turnlog.refuse_tools('anthropic', 'each needs a "name" and an "input_schema"');
        ELSE
            read := read || turnlog.new_tool('anthropic', tool, tool, tool -> 'input_schema');
        END IF;
    END LOOP;
    RETURN read;
END
$$;

CREATE FUNCTION turnlog.anthropic_write_tools(tools turnlog.tool[], original json) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN coalesce(original::text, turnlog.as_list(ARRAY(
        SELECT coalesce(t.raw::text, format('{%s,"input_schema":%s}', turnlog.name_and_description(t), t.schema))
        FROM unnest(tools) t)));
END
$$;
