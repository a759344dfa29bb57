CREATE TYPE turnlog.anthropic_fields AS (
    type text, content json, text json, id json, name json, input json, caller json, toolset_name json,
    tool_use_id json, is_error json, status text, thinking json, signature json, data json
);

-- Its title, its source and its passages, a line for each.
CREATE FUNCTION turnlog._anthropic_search_text(block json) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN concat_ws(E'\n', block ->> 'title', block ->> 'source', (
        SELECT string_agg(passage ->> 'text', E'\n') FROM unnest(turnlog._elements(block -> 'content')) AS passage));
END
$$;

-- Gives a result its output and media, and returns it with its content in raw, as that can be sent. An error holds
-- only text; arrange moves its media.
CREATE FUNCTION turnlog._anthropic_with_blocks(result turnlog.part, content json) RETURNS turnlog.part
LANGUAGE plpgsql STABLE AS $$
DECLARE
    inside turnlog.part[] := turnlog._anthropic_read_blocks('tool', content);
BEGIN
    result.output := to_json(turnlog._joined_text(inside));
    result.media := turnlog._all_media(inside);
    result.raw := content;
    IF result.is_error OR turnlog._any_changed(inside) THEN
        SELECT CASE WHEN result.is_error AND bool_or(p.raw ->> 'type' IS DISTINCT FROM 'text')
            THEN coalesce(result.output, '""')
                    WHEN bool_or(p.changed) THEN turnlog._as_list(
                        coalesce(array_agg(p.raw::text) FILTER (WHERE p.text IS DISTINCT FROM ''), '{}'))::json
                    ELSE content END
        INTO result.raw FROM unnest(inside) p;
    END IF;
    RETURN result;
END
$$;

-- Any result but a string under a string id that reports no error.
CREATE FUNCTION turnlog._anthropic_read_result(b turnlog.anthropic_fields, block json) RETURNS turnlog.part
LANGUAGE plpgsql STABLE AS $$
DECLARE
    result turnlog.part := turnlog._new_part('tool', 'result', id => coalesce(b.tool_use_id #>> '{}', ''),
        is_error => b.is_error::text = 'true' OR nullif(b.status = 'failed', false), pending => b.status = 'running',
        doubtful => b.status = 'running' OR b.toolset_name IS NOT NULL);
    content text;
    -- A result may not have both.
    surplus text := CASE WHEN b.is_error IS NULL OR b.status IS NULL THEN NULL
                         WHEN b.is_error::text = 'true' AND b.status <> 'running' THEN 'status' ELSE 'is_error' END;
BEGIN
    IF turnlog._is_block_list(b.content, '{"text": "{text}", "image": "{source,type}", "document": "{source,type}",
        "search_result": "{content}", "tool_reference": "{tool_name}", "browser_state": "{}"}') THEN
        result := turnlog._anthropic_with_blocks(result, b.content);
        content := result.raw;
    ELSIF json_typeof(b.content) = 'string' THEN
        result.output := b.content;
    ELSE
        result.output := to_json(coalesce(b.content::text, ''));
        result.problem := (turnlog._value_result('anthropic', b.content, NULL)).problem;
    END IF;
    content := coalesce(content, result.output::text);
    IF result.is_error AND content ~ '^(""|\[\s*\])$' THEN
        content := to_json(turnlog._no_text());
    END IF;
    result.changed := content <> coalesce((block -> 'content')::text, '""') OR surplus IS NOT NULL
        OR json_typeof(b.tool_use_id) IS DISTINCT FROM 'string';
    result.raw := CASE WHEN result.changed
        THEN turnlog._with_keys(block, format('{"content":%s}', content), ARRAY[coalesce(surplus, '')])::json
            ELSE block END;
    RETURN result;
END
$$;
