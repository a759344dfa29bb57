-- Most items have nothing to clean, and this tells so without parsing them.
CREATE FUNCTION turnlog._openai_responses_may_be_dump(source json) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN turnlog._mentions(source, ARRAY['%null%', '%"parsed%', '%"created_by"%', '%"async_"%', '%"schema\_"%']);

-- Whether a member of an item is the SDK's own structure to its leaves: what a hosted tool did or found, a tool's
-- definition, a setting, or the blocks of an output. A return value that nobody serialised is not.
CREATE FUNCTION turnlog._openai_responses_is_structure(type text, key text, value json) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN (key IN ('action', 'results') OR (key, type) = ('error', 'image_generation_call')
    OR key = 'tools' AND type IN ('tool_search_output', 'additional_tools')
    OR key = 'output' AND coalesce(value ->> 'type', value #>> '{0,type}')
        IN ('input_text', 'input_image', 'input_file', 'input_audio', 'computer_screenshot')) IS TRUE;

-- An SDK's dump has keys of its own, Python's names for two others, and nulls where a request may only leave the key
-- out. Which nulls those are is known for an item and its blocks. In a structure it is all but a few, and those that
-- are a caller's own data, such as a schema's.
CREATE FUNCTION turnlog._openai_responses_clean(source json, all_nulls boolean DEFAULT false) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    type text;
    field record;
    is_structure boolean;
    cleaned text;
    changes text[];
    removed text[];
BEGIN
    IF json_typeof(source) NOT IN ('object', 'array') OR NOT turnlog._openai_responses_may_be_dump(source) THEN
        RETURN source::text;
    ELSIF json_typeof(source) = 'array' THEN
        SELECT CASE WHEN bool_and(clean = element::text) THEN source::text ELSE turnlog._as_list(array_agg(clean)) END
        INTO cleaned FROM json_array_elements(source) AS element,
            turnlog._openai_responses_clean(element, all_nulls) AS clean;
        RETURN cleaned;
    END IF;
    type := source ->> 'type';
    all_nulls := all_nulls OR type IN ('video_read_call', 'video_read_call_output', 'configuration_update');
    FOR field IN SELECT key, value FROM json_each(source) LOOP
        IF field.key IN ('parsed', 'parsed_arguments', 'created_by')
           OR json_typeof(field.value) = 'null' AND (
               (all_nulls OR source -> 'async_' IS NOT NULL)
                   AND field.key NOT IN ('keys', 'caption', 'thumbnail_url', 'code', 'param')
                   AND (field.key IN ('parameters', 'strict') AND type = 'function') IS NOT TRUE
               OR field.key IN ('status', 'logprobs', 'namespace', 'async', 'action', 'actions', 'svg_usage')
               OR (field.key, type) IN (
                   ('content', 'reasoning'), ('id', 'function_call'), ('id', 'custom_tool_call'),
                   ('error', 'image_generation_call'))
        ) THEN
            removed := removed || field.key;
        ELSIF field.key IN ('async_', 'schema_') THEN
            removed := removed || field.key;
            changes := changes || format('"%s":%s', rtrim(field.key, '_'), field.value);
        ELSIF json_typeof(field.value) IN ('object', 'array') THEN
            is_structure := CASE WHEN all_nulls THEN field.key NOT IN (
                'parameters', 'schema', 'input_schema', 'output_schema', 'arguments', 'attributes', 'headers', 'env')
                ELSE turnlog._openai_responses_is_structure(type, field.key, field.value) END;
            IF is_structure OR field.key IN ('content', 'tools') OR (field.key, type) = ('output', 'shell_call_output')
            THEN
                cleaned := turnlog._openai_responses_clean(field.value, is_structure);
                changes := changes || CASE WHEN cleaned <> field.value::text
                                           THEN ARRAY[format('%s:%s', to_json(field.key), cleaned)] END;
            END IF;
        END IF;
    END LOOP;
    RETURN CASE WHEN coalesce(changes, removed) IS NULL THEN source::text
        WHEN changes IS NULL THEN turnlog._dropping_keys(source, removed)
        ELSE turnlog._with_keys(source, format('{%s}', array_to_string(changes, ',')), coalesce(removed, '{}')) END;
END
$$;

-- Takes the output items out of a Response, and cleans a dumped item. Some endpoints refuse the status that a response
-- gives its reasoning. A CompactedResponse repeats messages that the conversation has, so those are not taken.
CREATE FUNCTION turnlog._openai_responses_unwrap(payload json) RETURNS text[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    object text := CASE WHEN turnlog._mentions(payload, ARRAY['%"response%']) THEN payload ->> 'object' END;
    item json;
    items text[] := '{}';
BEGIN
    IF (object IN ('response', 'response.compaction')) IS NOT TRUE THEN
        RETURN CASE WHEN turnlog._openai_responses_may_be_dump(payload)
                    THEN nullif(ARRAY[turnlog._openai_responses_clean(payload)], ARRAY[payload::text]) END;
    END IF;
    FOREACH item IN ARRAY turnlog._elements(payload -> 'output') LOOP
        IF json_typeof(item) <> 'object' THEN
            RETURN NULL; -- the reader then says what is wrong
        END IF;
        CONTINUE WHEN object = 'response.compaction' AND item ->> 'type' IS DISTINCT FROM 'compaction';
        IF item ->> 'type' = 'reasoning' AND item ->> 'status' IS NOT NULL THEN
            item := turnlog._dropping_keys(item, '{status}');
        END IF;
        items := items || CASE WHEN turnlog._openai_responses_may_be_dump(item)
            THEN turnlog._openai_responses_clean(item)
                               ELSE item::text END;
    END LOOP;
    RETURN items;
END
$$;
