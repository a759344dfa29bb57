-- A tool's definition, as it passes from one format's read_tools to another's write_tools.
CREATE TYPE turnlog.tool AS (
    name        text,    -- NULL for what only its own format knows, such as a tool that the provider runs
    description text,
    schema      json,    -- JSON Schema of its arguments
    strict      boolean, -- as OpenAI means it
    variant     text,    -- custom: it takes free text
    raw         json,    -- as given, if the format being written can send that
    namespace   text     -- the group that its own format sends it in, as one tool with no name
);

CREATE FUNCTION turnlog._refuse_tools(format text, expected text) RETURNS void
LANGUAGE sql STABLE
RETURN turnlog._refuse('invalid_input', format('not tools in format %s: %s', format, expected));

CREATE FUNCTION turnlog._listed_tools(format text, tools json) RETURNS json[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF json_typeof(tools) IS DISTINCT FROM 'array'
       OR EXISTS (SELECT FROM json_array_elements(tools) t WHERE json_typeof(t) <> 'object') THEN
        PERFORM turnlog._refuse_tools(format, 'they must be a list of objects');
    END IF;
    RETURN turnlog._elements(tools);
END
$$;

-- definition has the tool's name and description. Free text crosses as the argument "input": see arguments_object.
CREATE FUNCTION turnlog._new_tool(
    format text, raw json, definition json, schema json, strict boolean DEFAULT NULL, variant text DEFAULT NULL
) RETURNS turnlog.tool
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF ((definition -> 'name')::text LIKE '"_%"') IS NOT TRUE THEN
        PERFORM turnlog._refuse_tools(format, 'a tool has no "name" where this format has it');
    ELSIF json_typeof(schema) NOT IN ('object', 'null') THEN
        PERFORM turnlog._refuse_tools(format, 'the schema of a tool''s arguments must be an object');
    END IF;
    RETURN ROW(definition ->> 'name', nullif(definition ->> 'description', ''), CASE
        WHEN variant = 'custom' THEN '{"type":"object","properties":{"input":{"type":"string"}},"required":["input"]}'
        WHEN schema ->> 'type' IS NOT NULL THEN schema
        WHEN json_typeof(schema) = 'object' THEN turnlog._with_keys('{"type":"object"}', schema::text)::json
        ELSE '{"type":"object","properties":{}}' END, strict, variant, raw, NULL::text);
END
$$;

CREATE FUNCTION turnlog._unportable_tool(raw json) RETURNS turnlog.tool
LANGUAGE sql IMMUTABLE
RETURN ROW(NULL, NULL, NULL, NULL, NULL, raw, NULL)::turnlog.tool;

-- The members that every format's definition begins with.
CREATE FUNCTION turnlog._name_and_description(tool turnlog.tool) RETURNS text
LANGUAGE sql STABLE
RETURN concat('"name":', to_json((tool).name), ',"description":' || to_json((tool).description)::text);
