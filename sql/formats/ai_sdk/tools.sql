-- An object with a member for each tool. What jsonSchema() has wrapped is under "jsonSchema" once it is JSON.
CREATE FUNCTION turnlog._ai_sdk_read_tools(tools json) RETURNS turnlog.tool[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF json_typeof(tools) IS DISTINCT FROM 'object' THEN
        PERFORM turnlog._refuse_tools('ai_sdk', 'they must be an object, with each tool under its name');
    ELSIF EXISTS (SELECT FROM json_each(tools) WHERE value -> 'inputSchema' IS NULL
                  OR coalesce(value #> '{inputSchema,def}', value #> '{inputSchema,_def}') IS NOT NULL) THEN
        PERFORM turnlog._refuse_tools('ai_sdk', 'each needs an "inputSchema" in JSON Schema, not in Zod');
    END IF;
    RETURN ARRAY(
        SELECT turnlog._new_tool('ai_sdk', NULL, json_build_object('name', key, 'description', value -> 'description'),
            coalesce(value #> '{inputSchema,jsonSchema}', value -> 'inputSchema'), value ->> 'strict' = 'true')
        FROM json_each(tools));
END
$$;

CREATE FUNCTION turnlog._ai_sdk_write_tools(tools turnlog.tool[], original json) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT '{' || string_agg(concat(
                to_json(t.name), ':{', '"description":' || to_json(t.description)::text || ',',
                '"inputSchema":', t.schema, CASE WHEN t.strict THEN ',"strict":true' END, '}'), ',') || '}'
            FROM unnest(tools) t);
END
$$;
