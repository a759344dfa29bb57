-- A whole toolConfig, or only its list.
CREATE FUNCTION turnlog._bedrock_read_tools(tools json) RETURNS turnlog.tool[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(
        SELECT CASE WHEN coalesce(t -> 'systemTool', t -> 'cachePoint') IS NOT NULL THEN turnlog._unportable_tool(t)
                    ELSE turnlog._new_tool('bedrock', t, t -> 'toolSpec', t #> '{toolSpec,inputSchema,json}') END
        FROM unnest(turnlog._listed_tools('bedrock', coalesce(tools -> 'tools', tools))) AS t);
END
$$;

CREATE FUNCTION turnlog._bedrock_write_tools(tools turnlog.tool[], original json) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF json_typeof(original) = 'object' THEN
        RETURN original::text;
    END IF;
    RETURN '{"tools":' || coalesce(original::text, turnlog._as_list(ARRAY(
        SELECT coalesce(t.raw::text,
            format('{"toolSpec":{%s,"inputSchema":{"json":%s}}}', turnlog._name_and_description(t), t.schema))
        FROM unnest(tools) t))) || '}';
END
$$;
