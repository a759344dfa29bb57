CREATE TYPE turnlog.ai_sdk_block AS (
    type text, text json, "toolCallId" json, "toolName" json, input json, output json, "providerExecuted" text
);

-- The optional members of a part that the SDK's schemas would refuse, and with them every later request.
CREATE FUNCTION turnlog._ai_sdk_misfits(block json) RETURNS text[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF json_typeof(block) <> 'object'
       OR NOT turnlog._mentions(block, ARRAY['%"provider%', '%"mediaType"%', '%"filename"%']) THEN
        RETURN '{}';
    END IF;
    RETURN ARRAY(SELECT key FROM json_each(block) AS member WHERE CASE
        WHEN key IN ('mediaType', 'filename') THEN json_typeof(value) <> 'string'
        WHEN key = 'providerExecuted' THEN json_typeof(value) <> 'boolean'
        WHEN key <> 'providerOptions' THEN false
        WHEN json_typeof(value) <> 'object' THEN true
        ELSE EXISTS (SELECT FROM json_each(member.value) o WHERE json_typeof(o.value) <> 'object') END);
END
$$;

-- An image or a file, of a message or of a result. Its source is a URL, or bare base64.
CREATE FUNCTION turnlog._ai_sdk_read_media(role text, type text, block json) RETURNS turnlog.part
LANGUAGE plpgsql STABLE AS $$
DECLARE
    given json := coalesce(block -> 'image', block -> 'data', block -> 'url');
    source text := CASE json_typeof(given) WHEN 'string' THEN given #>> '{}' END;
    is_url boolean := left(source, 20) ~ '^[a-z][a-z0-9]*:';
    label text := block ->> 'mediaType';
    media turnlog.media[];
    unfit boolean;
BEGIN
    IF (is_url OR turnlog._is_base64(given) AND type NOT LIKE '%-url') IS NOT TRUE
       OR label IS NULL AND type IN ('file', 'media', 'file-data', 'image-data') THEN
        RETURN turnlog._lacking(role, 'URL or base64 as a string, or its "mediaType"');
    END IF;
    media := turnlog._new_media(
        coalesce(substring(type FROM '^image'), substring(label FROM '^(image|audio|video)/'), 'file'),
        CASE WHEN is_url THEN source
             ELSE turnlog._data_url(CASE WHEN label ~ '^[-\w.+]+/[-\w.+]+$' THEN label END, source) END,
        NULL, NULL, block ->> 'filename');
    unfit := (media[1]).relabelled AND label IS NOT NULL; -- the SDK finds an image's type by itself
    RETURN turnlog._new_part(role, 'media', CASE WHEN NOT unfit THEN block END, media => media, changed => unfit);
END
$$;

-- An output that is a list of texts and media.
CREATE FUNCTION turnlog._ai_sdk_read_content(result turnlog.part, content json) RETURNS turnlog.part
LANGUAGE plpgsql STABLE AS $$
DECLARE
    inside turnlog.part[] := ARRAY(
        SELECT CASE
            WHEN turnlog._ai_sdk_misfits(b) <> '{}' THEN turnlog._lacking('tool', 'well-formed options')
            WHEN type = 'text' AND json_typeof(b -> 'text') = 'string'
                THEN turnlog._new_part('tool', 'text', words => b ->> 'text')
            WHEN type ~ '^(media|(image|file)-(data|url))$' THEN turnlog._ai_sdk_read_media('tool', type, b)
            WHEN type IN ('file-id', 'image-file-id', 'custom') THEN turnlog._new_part('tool', 'opaque')
            ELSE turnlog._problem_part('tool', turnlog._type_problem('a part of a result', b)) END
        FROM unnest(turnlog._elements(content)) AS b, concat(b ->> 'type') AS type);
BEGIN
    result.output := to_json(coalesce(turnlog._joined_text(inside), ''));
    result.media := turnlog._all_media(inside);
    IF turnlog._any_changed(inside) THEN
        result.problem := (SELECT min(p.problem) FROM unnest(inside) p);
        result.raw := NULL;
        result.changed := true;
    END IF;
    RETURN result;
END
$$;

CREATE FUNCTION turnlog._ai_sdk_read_result(block json, b turnlog.ai_sdk_block) RETURNS turnlog.part
LANGUAGE plpgsql STABLE AS $$
DECLARE
    type text := b.output ->> 'type';
    value json := b.output -> 'value';
    result turnlog.part := turnlog._new_part('tool', 'result', block, id => coalesce(b."toolCallId" #>> '{}', ''),
        is_error => nullif(type IN ('error-text', 'error-json', 'execution-denied'), false),
        changed => (json_typeof(b."toolCallId") = 'string' AND json_typeof(b."toolName") = 'string') IS NOT TRUE);
BEGIN
    IF type IN ('text', 'error-text') AND json_typeof(value) = 'string' THEN
        result.output := value;
    ELSIF type IN ('json', 'error-json') AND value IS NOT NULL THEN
        result.output := CASE json_typeof(value) WHEN 'string' THEN value ELSE to_json(value::text) END;
    ELSIF type = 'execution-denied' THEN
        result.output := to_json(coalesce(b.output ->> 'reason', turnlog._ai_sdk_denied()));
    ELSIF type = 'content' AND json_typeof(value) = 'array' THEN
        RETURN turnlog._ai_sdk_read_content(result, value);
    ELSE
        RETURN turnlog._problem_part('tool', 'a result needs an "output" such as {"type": "text", "value": "..."}');
    END IF;
    RETURN result;
END
$$;

-- The SDK would run a tool on seeing its approval, whatever result it has, so only a provider's own approvals are sent.
CREATE FUNCTION turnlog._ai_sdk_read_block(role text, block json) RETURNS turnlog.part
LANGUAGE plpgsql STABLE AS $$
DECLARE
    b turnlog.ai_sdk_block := json_populate_record(
        NULL::turnlog.ai_sdk_block, CASE WHEN json_typeof(block) = 'object' THEN block END);
    is_hosted boolean := b."providerExecuted" IS NOT DISTINCT FROM 'true';
BEGIN
    IF b.type = 'text' AND role <> 'tool' OR b.type = 'reasoning' AND role = 'assistant' THEN
        RETURN CASE WHEN json_typeof(b.text) = 'string' THEN turnlog._new_part(role, b.type, block, b.text #>> '{}')
                    ELSE turnlog._lacking(role, '"text" string') END;
    ELSIF b.type = 'tool-result' AND role = 'tool' THEN
        RETURN turnlog._ai_sdk_read_result(block, b);
    ELSIF b.type = 'tool-call' AND role = 'assistant' AND NOT is_hosted THEN
        IF (b."toolName"::text LIKE '"_%"') IS NOT TRUE THEN
            RETURN turnlog._lacking(role, '"toolName" string');
        END IF;
        RETURN turnlog._new_part(role, 'call', block, coalesce(b.input #>> '{}', '{}'),
            id => coalesce(b."toolCallId" #>> '{}', ''), name => b."toolName" #>> '{}',
            changed => b.input IS NULL OR json_typeof(b."toolCallId") IS DISTINCT FROM 'string');
    ELSIF b.type = 'image' AND role = 'user' OR b.type = 'file' AND role IN ('user', 'assistant') THEN
        RETURN turnlog._ai_sdk_read_media(role, b.type, block);
    ELSIF b.type = 'tool-approval-response' AND role = 'tool' THEN
        RETURN CASE WHEN is_hosted THEN turnlog._new_part(role, 'opaque', block, doubtful => true)
                    ELSE turnlog._void_part(role) END;
    ELSIF b.type IN ('tool-call', 'tool-result', 'tool-approval-request', 'reasoning-file', 'custom')
          AND role = 'assistant' THEN
        RETURN turnlog._new_part(role, 'opaque', block);
    END IF;
    RETURN turnlog._problem_part(role, turnlog._type_problem(format('a part of the %s message', role), block));
END
$$;

CREATE FUNCTION turnlog._ai_sdk_read(message json) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    role text := message ->> 'role';
    content json := message -> 'content';
    block json;
    misfits text[];
    parts turnlog.part[];
BEGIN
    IF (role IN ('system', 'user', 'assistant', 'tool')
        AND (json_typeof(content) = 'array' OR json_typeof(content) = 'string' AND role <> 'tool')) IS NOT TRUE THEN
        RETURN ARRAY[turnlog._problem_part('user',
            '"role" must be system, user, assistant or tool, with its "content" or a UIMessage''s "parts"')];
    ELSIF role = 'assistant' AND message #> '{tool_calls,0}' IS NOT NULL THEN
        RETURN ARRAY[turnlog._problem_part(role, 'a message has no "tool_calls": each call is a part of "content"')];
    ELSIF json_typeof(content) = 'string' THEN
        parts := ARRAY[turnlog._new_part(role, 'text', words => content #>> '{}')];
    END IF;
    FOREACH block IN ARRAY turnlog._elements(content) LOOP
        misfits := turnlog._ai_sdk_misfits(block);
        parts := parts || CASE WHEN misfits = '{}' THEN turnlog._ai_sdk_read_block(role, block)
            ELSE turnlog._marked_changed(turnlog._ai_sdk_read_block(role, turnlog._dropping_keys(block, misfits)::json))
        END;
    END LOOP;
    IF parts IS NULL THEN
        RETURN ARRAY[CASE role WHEN 'user' THEN turnlog._new_part(role, 'text', changed => true)
                               ELSE turnlog._void_part(role) END];
    ELSIF role = 'system' THEN -- it belongs outside the list, and its content must be a string
        parts[1].doubtful := true;
        parts[1].changed := json_typeof(content) <> 'string';
    END IF;
    RETURN CASE WHEN json_typeof(content) = 'string' THEN turnlog._minding_strays(parts, message) ELSE parts END;
END
$$;
