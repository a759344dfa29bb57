CREATE FUNCTION turnlog._openai_responses_read_tool(t json) RETURNS turnlog.tool
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN CASE WHEN t ->> 'type' NOT IN ('function', 'custom') THEN turnlog._unportable_tool(t)
                ELSE turnlog._new_tool('openai_responses', t, CASE WHEN t ->> 'type' IS NOT NULL THEN t END,
                         t -> 'parameters', t ->> 'strict' = 'true', nullif(t ->> 'type', 'function')) END;
END
$$;

-- A namespace's tools cross under their own names, as their calls do. Only a name that is taken gets the namespace's.
CREATE FUNCTION turnlog._openai_responses_read_tools(tools json) RETURNS turnlog.tool[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    listed json[] := turnlog._listed_tools('openai_responses', tools);
BEGIN
    RETURN ARRAY(SELECT turnlog._openai_responses_read_tool(t) FROM unnest(listed) AS t) || ARRAY(
        SELECT ROW(CASE WHEN count(*) OVER (PARTITION BY t.name) > 1
                             OR t.name IN (SELECT l ->> 'name' FROM unnest(listed) l WHERE l -> 'tools' IS NULL)
                        THEN concat(space ->> 'name', '_', t.name) ELSE t.name END,
                   nullif(concat_ws(E'\n', nullif(space ->> 'description', ''), t.description), ''),
                   t.schema, t.strict, t.variant, NULL, concat(space ->> 'name'))::turnlog.tool
        FROM unnest(listed) WITH ORDINALITY AS spaces (space, n),
             LATERAL (SELECT * FROM unnest(turnlog._elements(space -> 'tools')) WITH ORDINALITY AS members (member, nth)
                      WHERE space ->> 'type' = 'namespace' AND member ->> 'type' IN ('function', 'custom')
                        AND (member -> 'name')::text LIKE '"_%"'
                        AND coalesce(json_typeof(member -> 'parameters'), 'null') IN ('object', 'null')
                      OFFSET 0) AS sound,
             turnlog._openai_responses_read_tool(sound.member) AS t
        ORDER BY n, nth);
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
        FROM unnest(tools) t WHERE t.namespace IS NULL)));
END
$$;
