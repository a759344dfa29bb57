-- Gemini spells every member of an enum as a string, whatever its type.
CREATE FUNCTION turnlog._gemini_enum(members json, type text, is_nullable boolean) RETURNS json
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN to_json(ARRAY(
        SELECT CASE WHEN type IN ('integer', 'number', 'boolean')
                         AND member #>> '{}' ~ '^(true|false|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?)$'
                    THEN (member #>> '{}')::json ELSE member END
        FROM unnest(turnlog._elements(members)) AS member) || CASE WHEN is_nullable THEN '{"null"}'::json[] END);
END
$$;

-- Gemini's own Schema as JSON Schema. It has types in capitals, "nullable", counts as strings, and either case of key.
CREATE FUNCTION turnlog._gemini_json_schema(schema json) RETURNS json
LANGUAGE plpgsql STABLE AS $$
DECLARE
    type text := lower((schema ->> 'type') COLLATE "C"); -- a Turkish locale would make it "strıng"
    is_nullable boolean := schema ->> 'nullable' = 'true';
BEGIN
    IF json_typeof(schema) IS DISTINCT FROM 'object' THEN
        RETURN schema;
    END IF;
    RETURN (
        SELECT coalesce(json_object_agg(CASE WHEN name IN ('ref', 'defs') THEN '$' || name ELSE name END, CASE
            WHEN name = 'type' AND json_typeof(value) = 'string'
                THEN CASE WHEN is_nullable THEN json_build_array(type, 'null') ELSE to_json(type) END
            WHEN name = 'enum' AND (type <> 'string' OR is_nullable) THEN turnlog._gemini_enum(value, type, is_nullable)
            WHEN name = 'ref' THEN replace(value::text, '#/defs/', '#/$defs/')::json
            WHEN name IN ('items', 'additionalProperties') THEN turnlog._gemini_json_schema(value)
            WHEN name = 'anyOf'
                THEN to_json(ARRAY(SELECT turnlog._gemini_json_schema(s) FROM unnest(turnlog._elements(value)) s))
            WHEN name IN ('properties', 'defs') AND json_typeof(value) = 'object'
                THEN (SELECT coalesce(json_object_agg(p.key, turnlog._gemini_json_schema(p.value)), '{}')
                      FROM json_each(field.value) p)
            WHEN name ~ '^(min|max)' AND value::text ~ '^"(0|[1-9][0-9]*)"$' THEN (value #>> '{}')::json
            ELSE value END), '{}')
        FROM json_each(schema) AS field,
             concat(split_part(key, '_', 1), initcap(split_part(key, '_', 2) COLLATE "C")) AS name
        WHERE json_typeof(value) <> 'null' AND name NOT IN ('nullable', 'propertyOrdering')
          AND (name, type) IS DISTINCT FROM ('type', 'type_unspecified'));
END
$$;

-- Each entry of the list may declare functions, and may switch on tools of Google's own.
CREATE FUNCTION turnlog._gemini_read_tools(tools json) RETURNS turnlog.tool[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    entry json;
    declarations json;
    read turnlog.tool[];
BEGIN
    FOREACH entry IN ARRAY turnlog._listed_tools('gemini', tools) LOOP
        IF turnlog._keys_of(entry) && '{name, type, function, toolSpec}' THEN
            PERFORM turnlog._refuse_tools('gemini', 'functions go in [{"functionDeclarations": [...]}]');
        END IF;
        declarations := turnlog._gemini_field(entry, 'functionDeclarations', 'function_declarations');
        read := read || ARRAY(
            SELECT turnlog._new_tool('gemini', d, d, coalesce(
                turnlog._gemini_field(d, 'parametersJsonSchema', 'parameters_json_schema'),
                turnlog._gemini_json_schema(d -> 'parameters')))
            FROM unnest(turnlog._listed_tools('gemini', coalesce(declarations, '[]'))) d);
        entry := turnlog._with_keys(entry, '{}',
            turnlog._null_keys(entry) || '{functionDeclarations, function_declarations}');
        IF entry::text <> '{}' THEN
            read := read || turnlog._unportable_tool(entry);
        END IF;
    END LOOP;
    RETURN read;
END
$$;

CREATE FUNCTION turnlog._gemini_write_tools(tools turnlog.tool[], original json) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN coalesce(original::text, (
        SELECT '[' || concat_ws(',',
            '{"functionDeclarations":[' || string_agg(coalesce(t.raw::text, format(
                '{%s,"parametersJsonSchema":%s}', turnlog._name_and_description(t), t.schema)), ',')
                FILTER (WHERE t.name IS NOT NULL) || ']}',
            string_agg(t.raw::text, ',') FILTER (WHERE t.name IS NULL)) || ']'
        FROM unnest(tools) t));
END
$$;
