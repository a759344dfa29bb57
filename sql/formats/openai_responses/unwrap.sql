-- An SDK's dump has keys of its own, and nulls where a request may only leave the key out. Which nulls those are
-- is known for an item and its blocks. In what a hosted tool did or found, and in a dumped tool, it is all but a few.
CREATE FUNCTION turnlog.openai_responses_clean(source json, all_nulls boolean DEFAULT false) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    field record;
    cleaned text;
    changes text[];
    removed text[];
BEGIN
    IF json_typeof(source) = 'array' THEN
        changes := ARRAY(
            SELECT turnlog.openai_responses_clean(element, all_nulls) FROM json_array_elements(source) AS element);
        RETURN CASE WHEN changes = turnlog.elements(source)::text[] THEN source::text ELSE turnlog.as_list(changes) END;
    ELSIF json_typeof(source) <> 'object' THEN
        RETURN source::text;
    END IF;
    FOR field IN SELECT key, value FROM json_each(source) LOOP
        IF field.key IN ('parsed', 'parsed_arguments', 'created_by', 'async_')
           OR json_typeof(field.value) = 'null' AND (
               (all_nulls OR source -> 'async_' IS NOT NULL OR source ->> 'type' = 'video_read_call')
                   AND field.key NOT IN ('parameters', 'strict', 'keys', 'caption', 'thumbnail_url')
               OR field.key IN ('status', 'logprobs', 'namespace', 'async', 'action', 'actions', 'svg_usage')
               OR (field.key, source ->> 'type') IN (
                   ('content', 'reasoning'), ('id', 'function_call'), ('id', 'custom_tool_call'),
                   ('error', 'image_generation_call'))
        ) THEN
            removed := removed || field.key;
        ELSIF field.key IN ('content', 'action', 'results', 'tools')
           OR (field.key, source ->> 'type') IN (('output', 'shell_call_output'), ('error', 'image_generation_call'))
        THEN
            cleaned := turnlog.openai_responses_clean(field.value, field.key IN ('action', 'results', 'error'));
            changes := changes
                || CASE WHEN cleaned <> field.value::text THEN ARRAY[format('"%s":%s', field.key, cleaned)] END;
        END IF;
    END LOOP;
    RETURN CASE WHEN coalesce(changes, removed) IS NULL THEN source::text
        ELSE turnlog.with_keys(source, format('{%s}', array_to_string(changes, ',')), coalesce(removed, '{}')) END;
END
$$;

-- Takes the output items out of a Response, and cleans a dumped item.
CREATE FUNCTION turnlog.openai_responses_unwrap(payload json) RETURNS text[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF NOT turnlog.mentions(payload, ARRAY['%null%', '%"response"%', '%"parsed%', '%"created_by"%', '%"async_"%']) THEN
        RETURN NULL;
    ELSIF payload ->> 'object' = 'response' THEN
        IF EXISTS (
            SELECT FROM unnest(turnlog.elements(payload -> 'output')) AS item WHERE json_typeof(item) <> 'object'
        ) THEN
            PERFORM turnlog.refuse_message('openai_responses', NULL, 'each item of "output" must be an object');
        END IF;
        RETURN ARRAY(
            SELECT turnlog.openai_responses_clean(item) FROM unnest(turnlog.elements(payload -> 'output')) AS item);
    END IF;
    RETURN nullif(ARRAY[turnlog.openai_responses_clean(payload)], ARRAY[payload::text]);
END
$$;
