-- Most items have nothing to clean, and this tells so without parsing them.
CREATE FUNCTION turnlog._openai_responses_may_be_dump(source json) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN turnlog._mentions(source, ARRAY['%null%', '%"parsed%', '%"created_by"%', '%"async_"%']);

-- An SDK's dump has keys of its own, and nulls where a request may only leave the key out. Which nulls those are
-- is known for an item and its blocks. In what a hosted tool did or found, and in a dumped tool, it is all but a few.
CREATE FUNCTION turnlog._openai_responses_clean(source json, all_nulls boolean DEFAULT false) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    field record;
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
            cleaned := turnlog._openai_responses_clean(field.value, field.key IN ('action', 'results', 'error'));
            changes := changes
                || CASE WHEN cleaned <> field.value::text THEN ARRAY[format('"%s":%s', field.key, cleaned)] END;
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
