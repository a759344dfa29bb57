-- The only place where the rest of the schema meets a format. A new format is a folder and a line in each of these.

CREATE TYPE turnlog.format_traits AS (
    list_key        text,    -- what the request calls its list
    results_follow  text,    -- what a result must directly follow: its call's message, the assistant's run, or nothing
    reuses_ids      boolean, -- accepts a call id that an earlier exchange used
    binds_reasoning boolean, -- signs reasoning over everything before it
    max_marks       int      -- cache marks allowed in one request
);

CREATE FUNCTION turnlog.traits(format text) RETURNS turnlog.format_traits
LANGUAGE sql IMMUTABLE
RETURN CASE format
    WHEN 'openai_chat' THEN '(messages,message,t,f,)'::turnlog.format_traits
    WHEN 'openai_responses' THEN '(input,nothing,f,f,)'::turnlog.format_traits
    WHEN 'anthropic' THEN '(messages,run,t,t,4)'::turnlog.format_traits
END;

CREATE FUNCTION turnlog.refuse_format(format text) RETURNS void
LANGUAGE sql STABLE
RETURN turnlog.refuse('invalid_input',
    format('unknown format "%s": use openai_chat, openai_responses or anthropic', left(format, 60)));

-- Whose message or block this plainly is, if anyone's.
CREATE FUNCTION turnlog.guess_format(source json) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN CASE
    WHEN turnlog.is_anthropic(source) THEN 'anthropic'
    WHEN turnlog.is_openai_chat(source) THEN 'openai_chat'
    WHEN turnlog.is_openai_responses(source) THEN 'openai_responses'
END;

-- U+FFFD may stand for a NUL, which a rewritten call and its stored result would spell differently.
CREATE FUNCTION turnlog.accepts_call_id(format text, id text, native boolean) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN strpos(id, U&'\FFFD') = 0 AND CASE format
    WHEN 'openai_chat' THEN length(id) BETWEEN 1 AND CASE WHEN native THEN 64 ELSE 40 END
    WHEN 'openai_responses' THEN length(id) BETWEEN 1 AND 64
    WHEN 'anthropic' THEN id <> '' AND id !~ '[^a-zA-Z0-9_-]'
END;

-- False if the payload is surely a request item as it stands, with no cache mark.
CREATE FUNCTION turnlog.may_need_stamps(format text, payload text) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    CASE format
        WHEN 'openai_chat' THEN
            RETURN strpos(payload, '\u') > 0 OR turnlog.may_be_openai_chat_dump(payload);
        WHEN 'openai_responses' THEN
            RETURN strpos(payload, '\u') > 0 OR turnlog.may_be_openai_responses_dump(payload);
        WHEN 'anthropic' THEN
            RETURN strpos(payload, '\u') + strpos(payload, '"cache_control"') > 0
                OR turnlog.may_be_anthropic_dump(payload);
        ELSE
            PERFORM turnlog.refuse_format(format);
    END CASE;
    RETURN NULL;
END
$$;

-- The request items inside an SDK's response. NULL if the payload is a request item already.
CREATE FUNCTION turnlog.unwrap(format text, payload json) RETURNS text[]
LANGUAGE sql STABLE
RETURN CASE format
    WHEN 'openai_chat' THEN turnlog.unwrap_openai_chat(payload)
    WHEN 'openai_responses' THEN turnlog.unwrap_openai_responses(payload)
    WHEN 'anthropic' THEN turnlog.unwrap_anthropic(payload)
END;

-- One item as parts: at least one.
CREATE FUNCTION turnlog.read_item(format text, item json) RETURNS turnlog.part[]
LANGUAGE sql STABLE
RETURN CASE format
    WHEN 'openai_chat' THEN turnlog.read_openai_chat(item)
    WHEN 'openai_responses' THEN turnlog.read_openai_responses(item)
    WHEN 'anthropic' THEN turnlog.read_anthropic(item)
END;

-- Applies the format's own rules to a turn whose results already sit by their calls.
CREATE FUNCTION turnlog.arrange(format text, parts turnlog.part[], turn_no int, at_start boolean, at_end boolean)
RETURNS turnlog.part[]
LANGUAGE sql STABLE
RETURN CASE format
    WHEN 'openai_chat' THEN turnlog.arrange_openai_chat(parts)
    WHEN 'openai_responses' THEN turnlog.arrange_openai_responses(parts)
    WHEN 'anthropic' THEN turnlog.arrange_anthropic(parts, turn_no, at_start, at_end)
END;

-- The parts of one message as items. original is the stored item that they come from, if it is in this format.
CREATE FUNCTION turnlog.write_items(format text, parts turnlog.part[], original json) RETURNS text[]
LANGUAGE sql STABLE
RETURN CASE format
    WHEN 'openai_chat' THEN turnlog.write_openai_chat(parts, original)
    WHEN 'openai_responses' THEN turnlog.write_openai_responses(parts, original)
    WHEN 'anthropic' THEN turnlog.write_anthropic(parts, original)
END;

-- Only one format limits cache marks, and only one takes instructions outside its list.
CREATE FUNCTION turnlog.count_marks(format text, item json) RETURNS int
LANGUAGE sql STABLE
RETURN CASE WHEN format = 'anthropic' AND strpos(item::text, '"cache_control"') > 0
    THEN nullif((turnlog.strip_anthropic_marks(turnlog.readable(item), 0)).seen, 0) END;

CREATE FUNCTION turnlog.strip_marks(wire text, data json, oldest int) RETURNS text
LANGUAGE sql STABLE
RETURN (turnlog.strip_anthropic_marks(turnlog.readable(coalesce(wire::json, data)), oldest)).stripped;

CREATE FUNCTION turnlog.write_preamble(messages text[]) RETURNS text
LANGUAGE sql STABLE
RETURN turnlog.write_anthropic_system(messages);
