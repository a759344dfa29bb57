-- The only place where the rest of the schema meets a format. A format is a folder with a function _NAME_traits.
-- For each hook below, this makes turnlog._HOOK(format, ...), which calls _NAME_HOOK(...) if the folder has one.
DO $$
DECLARE
    formats text[] := ARRAY(
        SELECT substring(p.proname FROM '^_(.+)_traits$') FROM pg_proc p
        WHERE p.pronamespace = 'turnlog'::regnamespace AND p.proname LIKE '\_%\_traits' ORDER BY p.proname);
    hook record;
BEGIN
    FOR hook IN
        SELECT * FROM (VALUES
            -- See traits.sql.
            ('traits', '', 'turnlog.format_traits', 'IMMUTABLE', 'NULL'),
            -- See limits.sql.
            ('limits', '', 'turnlog.limits', 'IMMUTABLE', 'NULL'),
            -- Whether this message or block is plainly the format's, to tell a caller who named another.
            ('recognises', 'source json', 'boolean', 'STABLE', 'false'),
            -- What append stores: one response for the chunks of a stream, and nothing of the HTTP exchange.
            ('receive', 'payload json', 'json', 'STABLE', 'payload'),
            -- The meta of each message of a batch, with what only its neighbours tell.
            ('metas', 'messages json[], metas json[]', 'json[]', 'STABLE', 'metas'),
            -- The request items inside an SDK's response. NULL if the payload is a request item already.
            ('unwrap', 'payload json', 'text[]', 'STABLE', 'NULL'),
            -- How a reply finished (see finish.sql), and whether the payload is a provider's whole response.
            ('finish', 'payload json', 'turnlog.finish', 'STABLE', 'NULL'),
            ('is_response', 'payload json', 'boolean', 'STABLE', 'false'),
            -- One item as parts: at least one.
            ('read', 'item json', 'turnlog.part[]', 'STABLE', 'NULL'),
            -- The format's own rules, for neighbouring steps whose calls all have their results.
            ('arrange', 'parts turnlog.part[], at_start boolean, at_end boolean', 'turnlog.part[]', 'STABLE', 'parts'),
            -- The parts of one message as items joined by commas, or NULL. original is as in turnlog.part.
            ('write', 'parts turnlog.part[], original json', 'text', 'STABLE', 'NULL'),
            -- Another format's call; its result, whose output is a JSON string; and a whole step, from its words and
            -- its spelled calls and results, each joined by commas or NULL. These are single expressions, which
            -- context/translate.sql inlines. write is built on them.
            ('spell_call', 'id text, name text, arguments text', 'text', 'STABLE', 'NULL'),
            ('spell_result', 'id text, name text, output text, is_error boolean', 'text', 'STABLE', 'NULL'),
            ('spell_step', 'role text, words text, calls text, results text', 'text', 'STABLE', 'NULL'),
            -- Another format's plain reply, from its text as stored, if this one takes plain messages.
            ('spell_plain_reply', 'message text', 'text', 'IMMUTABLE', 'message'),
            -- The value under preamble_key, from the system messages that write has made.
            ('write_preamble', 'messages json[]', 'text', 'STABLE', 'NULL'),
            -- What a whole response says of its cost, and the counts in that report's usage. See usage.sql.
            ('report', 'payload json', 'turnlog.usage_report', 'STABLE', 'NULL'),
            ('tokens', 'usage json', 'turnlog.token_counts', 'STABLE', 'NULL'),
            -- Tool definitions as a request has them, and back. original is what was read, if it can be sent as it is.
            ('read_tools', 'tools json', 'turnlog.tool[]', 'STABLE', 'NULL'),
            ('write_tools', 'tools turnlog.tool[], original json', 'text', 'STABLE', 'NULL'),
            -- The payload without the provider's own summaries, or NULL if it has none. See context/digests.sql.
            ('without_digests', 'payload json', 'json', 'STABLE', 'NULL'),
            -- The lifetime in seconds of each cache mark in an item, or NULL.
            ('marks', 'item json', 'int[]', 'STABLE', 'NULL'),
            -- The item with its nth cache mark at the nth lifetime, and without it where that is NULL.
            ('with_marks', 'item json, lifetimes int[]', 'text', 'STABLE', 'NULL')
        ) AS hooks (name, parameters, result, volatility, fallback)
    LOOP
        EXECUTE format(
            'CREATE FUNCTION turnlog._%s(%s) RETURNS %s LANGUAGE sql %s RETURN CASE format %s ELSE %s END',
            hook.name, concat_ws(', ', 'format text', nullif(hook.parameters, '')), hook.result, hook.volatility,
            (SELECT string_agg(format('WHEN %L THEN turnlog._%s_%s(%s)', name, name, hook.name,
                                      regexp_replace(hook.parameters, '(\w+) [^,]+', '\1', 'g')), ' ')
             FROM unnest(formats) AS name WHERE to_regproc(format('turnlog._%s_%s', name, hook.name)) IS NOT NULL),
            hook.fallback);
    END LOOP;
    EXECUTE format('CREATE FUNCTION turnlog._formats() RETURNS text[] LANGUAGE sql IMMUTABLE RETURN %L::text[]',
        formats);
    EXECUTE format('CREATE FUNCTION turnlog._default_format() RETURNS text LANGUAGE sql IMMUTABLE RETURN %L',
        (SELECT name FROM unnest(formats) AS name WHERE (turnlog._traits(name)).is_default));
    -- The format that a message given under this name is stored in. NULL if the name is no format's.
    EXECUTE format('CREATE FUNCTION turnlog._stored_format(format text) RETURNS text LANGUAGE sql IMMUTABLE '
                   'RETURN %L::jsonb ->> format',
        (SELECT jsonb_object_agg(name, coalesce((turnlog._traits(name)).stored_as, name))
            FROM unnest(formats) AS name));
END
$$;
