-- sql/access/roles.sql
-- Roles span the cluster, so they may exist already: made by a DBA, or by another database's migration.
DO $$
DECLARE
    missing text;
BEGIN
    IF current_setting('server_encoding') <> 'UTF8' THEN
        RAISE EXCEPTION 'turnlog needs a UTF8 database, and this one is %', current_setting('server_encoding');
    END IF;
    FOR missing IN
        SELECT name FROM unnest(ARRAY['turnlog_ui', 'turnlog_service', 'turnlog_admin']) AS name
        WHERE to_regrole(name) IS NULL
    LOOP
        BEGIN
            EXECUTE format('CREATE ROLE %I NOLOGIN', missing);
        EXCEPTION WHEN duplicate_object OR unique_violation THEN
            NULL;
        END;
    END LOOP;
END
$$;

-- sql/base/refuse.sql
-- Every error of turnlog's own is raised here. A message may name ids and limits, never a payload.
CREATE FUNCTION turnlog.refuse(reason text, message text) RETURNS void
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RAISE EXCEPTION USING MESSAGE = message, ERRCODE = CASE reason
        WHEN 'invalid_input' THEN 'TL001'
        WHEN 'too_large' THEN 'TL002'
        WHEN 'key_conflict' THEN 'TL003'
        WHEN 'seq_mismatch' THEN 'TL004'
        WHEN 'turn_ended' THEN 'TL005'
        WHEN 'stale_attempt' THEN 'TL006'
        WHEN 'wrong_state' THEN 'TL007'
        WHEN 'not_found' THEN 'TL008'
        WHEN 'other_tenant' THEN 'TL009'
        WHEN 'task_erased' THEN 'TL010'
        WHEN 'wrong_revision' THEN 'TL011'
    END;
END
$$;

-- sql/base/current_tenant.sql
CREATE FUNCTION turnlog.current_tenant(given text DEFAULT NULL) RETURNS text
LANGUAGE sql STABLE PARALLEL SAFE
RETURN coalesce(given, current_setting('turnlog.tenant', true), '');

COMMENT ON FUNCTION turnlog.current_tenant IS
    'The tenant being served: the one given, else the setting turnlog.tenant, else the default tenant ('''').';

-- sql/base/require_revision.sql
COMMENT ON TABLE turnlog.alembic_version IS 'The revision of this schema. Alembic keeps it.';

CREATE FUNCTION turnlog.require_revision(expected text) RETURNS boolean
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    installed text := (SELECT max(v.version_num) FROM turnlog.alembic_version v);
BEGIN
    IF installed IS DISTINCT FROM expected THEN
        PERFORM turnlog.refuse('wrong_revision', format(
            'the turnlog schema is at revision %s and this client needs %s: '
            'run "turnlog migrate" or upgrade the client',
            coalesce(installed, 'none'), expected));
    END IF;
    RETURN true;
END
$$;

COMMENT ON FUNCTION turnlog.require_revision IS 'Raises TL011 unless the schema is at the expected revision.';

-- sql/base/text.sql
-- Control characters other than tab, LF and CR become U+FFFD.
CREATE FUNCTION turnlog.sanitised(original text) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN regexp_replace(original, '[\x01-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]', U&'\FFFD', 'g');

-- Spelled out, because what \s matches depends on the database's locale.
CREATE FUNCTION turnlog.whitespace() RETURNS text
LANGUAGE sql IMMUTABLE
RETURN U&' \0009\000A\000B\000C\000D\001C\001D\001E\001F\0085\00A0\1680\2000\2001\2002\2003\2004\2005\2006\2007'
    || U&'\2008\2009\200A\2028\2029\202F\205F\3000';

CREATE FUNCTION turnlog.is_blank(words text) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN words IS NULL
    OR (strpos(turnlog.whitespace(), left(words, 1)) > 0 AND words !~ ('[^' || turnlog.whitespace() || ']'));

-- sql/base/json.sql
-- Payloads are json, never jsonb, so that they come back as sent. These work on that text.

-- chr(1) and chr(2) cannot occur in JSON text. They stand in for an escaped backslash and for each \u of a whole pair.
CREATE FUNCTION turnlog.without_lone_surrogates(source text) RETURNS text
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    IF strpos(source, '\ud') = 0 AND strpos(source, '\uD') = 0 THEN
        RETURN source;
    END IF;
    source := replace(source, '\\', chr(1));
    source := regexp_replace(source, '\\u([dD][89abAB]..)\\u([dD][c-fC-F]..)', chr(2) || '\1' || chr(2) || '\2', 'g');
    source := regexp_replace(source, '\\u[dD][89a-fA-F]..', '\\ufffd', 'g');
    RETURN replace(replace(source, chr(2), '\u'), chr(1), '\\');
END
$$;

-- One NUL or lone surrogate anywhere makes every json operator fail, so all parsing is of this copy.
CREATE FUNCTION turnlog.readable(source json) RETURNS json
LANGUAGE plpgsql IMMUTABLE STRICT AS $$
BEGIN
    IF strpos(source::text, '\u') = 0 THEN
        RETURN source;
    END IF;
    RETURN replace(
        replace(replace(turnlog.without_lone_surrogates(source::text), '\\', chr(1)), '\u0000', '\ufffd'),
        chr(1), '\\')::json;
END
$$;

-- Counts opening brackets, those in strings too: a cheap upper bound on the depth.
CREATE FUNCTION turnlog.brackets(source text) RETURNS int
LANGUAGE sql IMMUTABLE
RETURN octet_length(source) - octet_length(replace(replace(source, '{', ''), '[', ''));

CREATE FUNCTION turnlog.nests_too_deep(source text) RETURNS boolean
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    max_depth CONSTANT int := 200;
BEGIN
    IF source IS NULL OR turnlog.brackets(source) <= max_depth THEN
        RETURN false;
    END IF;
    source := replace(replace(source, '\\', ''), '\"', '');
    source := translate(regexp_replace(source, '(?:"[^"]*"|[^][{}"])+', '', 'g'), '{}', '[]');
    -- Only the brackets are left, and each pass takes off the innermost level.
    FOR pass IN 1..max_depth LOOP
        source := replace(source, '[]', '');
        EXIT WHEN source = '';
    END LOOP;
    RETURN source <> '';
END
$$;

-- Sets and removes top-level keys. The others keep their order and their text.
CREATE FUNCTION turnlog.with_keys(original json, changes text, removed text[] DEFAULT '{}') RETURNS text
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    IF original IS NULL THEN
        RETURN changes;
    END IF;
    RETURN (
        SELECT '{' || coalesce(string_agg(to_json(key)::text || ':' || coalesce(n.value, o.value)::text, ','
                                          ORDER BY o.ordinality, n.ordinality), '') || '}'
        FROM json_each(original) WITH ORDINALITY o
        FULL JOIN json_each(changes::json) WITH ORDINALITY n USING (key)
        WHERE key <> ALL (removed));
END
$$;

CREATE FUNCTION turnlog.is_json_object(source text) RETURNS boolean
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN source IS NOT NULL AND json_typeof(source::json) = 'object';
EXCEPTION WHEN invalid_text_representation THEN
    RETURN false;
END
$$;

CREATE FUNCTION turnlog.null_keys(source json) RETURNS text[]
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN ARRAY(SELECT key FROM json_each(source) WHERE json_typeof(value) = 'null');
END
$$;

CREATE FUNCTION turnlog.as_list(elements text[]) RETURNS text
LANGUAGE sql STABLE
RETURN '[' || array_to_string(elements, ',') || ']';

CREATE FUNCTION turnlog.refuse_many_blocks() RETURNS void
LANGUAGE sql STABLE
RETURN turnlog.refuse('too_large', 'a message has more than 10000 blocks');

-- The elements of a list within a message; none if the value is anything else.
CREATE FUNCTION turnlog.elements(source json) RETURNS json[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    size int := CASE WHEN json_typeof(source) = 'array' THEN json_array_length(source) END;
BEGIN
    IF size = 1 THEN
        RETURN ARRAY[source -> 0]; -- the commonest list by far, and this starts no query
    ELSIF size IS NULL THEN
        RETURN '{}';
    ELSIF size > 10000 THEN
        PERFORM turnlog.refuse_many_blocks();
    END IF;
    RETURN ARRAY(SELECT json_array_elements(source));
END
$$;

CREATE FUNCTION turnlog.whole_number(source json, key text) RETURNS int
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF source ->> key !~ '^[0-9]{1,9}$' THEN
        PERFORM turnlog.refuse('invalid_input', format('"%s" must be a whole number', key));
    END IF;
    RETURN (source ->> key)::int;
END
$$;

-- sql/log/trace_events.sql
CREATE TABLE turnlog.trace_events (
    task_id      text COLLATE "C" NOT NULL,
    seq          int NOT NULL,
    event_id     text COLLATE "C",
    turn_id      text COLLATE "C" NOT NULL,
    event_type   text NOT NULL,
    format       text,
    data         json NOT NULL,
    meta         json,
    attempt      int,
    created_at   timestamptz NOT NULL,
    tenant       text NOT NULL DEFAULT turnlog.current_tenant(),
    expected_seq int,
    delivery     text,

    -- Stamps. Admission decides them once, so a replay needs no clock, setting or rule.
    turn_no      int NOT NULL,
    nonce        int NOT NULL, -- tells this event from a rolled-back one that had the same seq
    opener_seq   int,          -- of its turn, if that is now the current one, not submitted and not ended
    role         text,         -- message: user (opens a turn), assistant, system (instructions) or tool
    shape        text,         -- set on every event that bears on the context; see formats/part.sql
    wire         text,         -- message: its request form, if that is not data; items joined by commas
    items        int,          -- message: how many items wire holds, if not one
    marks        int,          -- message: how many cache marks it carries
    text_hash    bigint,       -- message: of its text, to compare with the transcript's
    message_type text,
    answers      bigint[],     -- message: by part number, the call that a result answers
    reused       int[],        -- message: parts whose call id was used before
    clashes      int[],        -- message: parts whose call id (n) or item id (-n) even its own format refuses
    row_position bigint,       -- the transcript row that the event makes or changes
    row_status   text,         -- and that row's new status
    ending       text,         -- how the event ends its turn
    due_at       timestamptz,  -- when the turn became claimable, or when its lease ends
    target_seq   int,          -- delta, message: the first delta of its stream; retracted, redacted: what is hidden
    text_range   int[],        -- delta: {start, end} within its stream
    last_turn    int,          -- rewound, compacted: the last turn covered
    block_hash   bigint,       -- an opener: of the block of turns that it settles; see context/settled.sql
    exposed      int[],        -- compacted: covered turns that hold more than the summary saw
    name         text COLLATE "C", -- snapshot: its name
    batch        int[],        -- in a keyed batch: how many events come {before, after} this one
    digest       bytea,        -- what a retry must match, if data alone no longer tells
    copied       boolean,      -- made by fork
    scrubbed     boolean,      -- payload removed by redact or prune
    PRIMARY KEY (task_id, seq)
);

-- All partial, so that a plan made on empty statistics cannot pick one for another's query. Such a plan could still
-- pick the primary key for theirs, so a lookup by one of these is written as a range, in the index's order.
CREATE UNIQUE INDEX events_by_retry_key ON turnlog.trace_events (task_id, event_id) WHERE event_id IS NOT NULL;
CREATE INDEX events_in_context ON turnlog.trace_events (task_id, turn_no, seq) WHERE shape IS NOT NULL;
CREATE INDEX events_streamed ON turnlog.trace_events (task_id, turn_no, seq) WHERE event_type = 'delta';
CREATE INDEX events_marked ON turnlog.trace_events (task_id, turn_no, seq) WHERE marks IS NOT NULL;
CREATE INDEX events_hiding ON turnlog.trace_events (task_id, target_seq) WHERE event_type IN ('retracted', 'redacted');
CREATE UNIQUE INDEX events_by_name ON turnlog.trace_events (task_id, name) WHERE name IS NOT NULL;

-- The event adds to, or takes from, what its turn says.
CREATE FUNCTION turnlog.alters_turn(shape text, row_position bigint) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN shape IS NOT NULL OR row_position IS NOT NULL;

-- The event hides something, and so voids any summary that covers its turn.
CREATE FUNCTION turnlog.voids(event_type text, shape text) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN event_type = 'rewound' OR event_type IN ('retracted', 'redacted') AND shape IS NOT NULL;

-- A tool result of a few kilobytes stays in its row, where reading it costs no TOAST lookup.
ALTER TABLE turnlog.trace_events ALTER data SET STORAGE MAIN, ALTER wire SET STORAGE MAIN;

DO $$
BEGIN
    IF EXISTS (SELECT FROM pg_settings WHERE name = 'default_toast_compression' AND 'lz4' = ANY (enumvals)) THEN
        ALTER TABLE turnlog.trace_events ALTER data SET COMPRESSION lz4, ALTER wire SET COMPRESSION lz4;
    END IF;
END
$$;

COMMENT ON TABLE turnlog.trace_events IS
    'The log, and the only thing a service writes. Columns after "delivery" are internal stamps.';
COMMENT ON COLUMN turnlog.trace_events.task_id IS 'One conversation. Chosen by the caller.';
COMMENT ON COLUMN turnlog.trace_events.seq IS 'Per task, from 1, in commit order. Given by the trigger.';
COMMENT ON COLUMN turnlog.trace_events.event_id IS 'Optional retry key, unique per task.';
COMMENT ON COLUMN turnlog.trace_events.turn_id IS 'The turn. Also the retry key of its opener and of its ending.';
COMMENT ON COLUMN turnlog.trace_events.format IS 'Of a message: openai_chat (default), openai_responses or anthropic.';
COMMENT ON COLUMN turnlog.trace_events.data IS 'The payload, kept as sent.';
COMMENT ON COLUMN turnlog.trace_events.meta IS
    'attachments, interactions, message_type, audience, model, usage, and anything of the caller''s.';
COMMENT ON COLUMN turnlog.trace_events.attempt IS 'The fencing token that claim returned.';
COMMENT ON COLUMN turnlog.trace_events.created_at IS 'The server''s clock unless given. Never decides order.';
COMMENT ON COLUMN turnlog.trace_events.expected_seq IS
    'If given, the event is refused unless this is the task''s last seq.';
COMMENT ON COLUMN turnlog.trace_events.delivery IS
    'Give ''pending'' to queue a user message for a worker. On other events, the turn''s new delivery status.';

-- sql/projection/transcript.sql
CREATE TABLE turnlog.transcript (
    task_id         text COLLATE "C" NOT NULL,
    position        bigint NOT NULL,
    seq             int NOT NULL,
    turn_no         int NOT NULL,
    turn_id         text COLLATE "C" NOT NULL,
    tenant          text NOT NULL,
    kind            text NOT NULL,
    role            text NOT NULL,
    status          text NOT NULL,
    created_at      timestamptz NOT NULL,
    message_seq     int,
    message_type    text,
    content         text,
    attachments     json,
    interactions    json,

    -- The state of a turn is kept on its opener.
    delivery_status text,
    due_at          timestamptz,
    attempt         int,
    worker          text,
    claims          int,
    lapses          int,
    ending          text,
    moved_seq       int,
    block_hash      bigint,
    PRIMARY KEY (task_id, position)
);

CREATE UNIQUE INDEX transcript_turn_bounds ON turnlog.transcript (task_id, role, turn_id) WHERE kind <> 'message';
CREATE UNIQUE INDEX transcript_live_claim ON turnlog.transcript (task_id)
    WHERE delivery_status IN ('claimed', 'dispatched');
CREATE INDEX transcript_unfinished ON turnlog.transcript (task_id, turn_no)
    WHERE delivery_status IS NOT NULL AND ending IS NULL;

-- Turn order, then log order. An opener has slot 0, so a turn's state is one key lookup.
CREATE FUNCTION turnlog.position_of(turn_no int, slot int DEFAULT 0) RETURNS bigint
LANGUAGE sql IMMUTABLE
RETURN (turn_no::bigint << 32) + slot;

-- For a scan by position. Asked for by kind, openers may be read from transcript_turn_bounds, all of them, and sorted.
CREATE FUNCTION turnlog.is_opener(at_position bigint) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN at_position & 4294967295 = 0;

CREATE FUNCTION turnlog.is_visible(status text) RETURNS boolean
LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN status IN ('complete', 'streaming', 'interrupted', 'notice');

COMMENT ON TABLE turnlog.transcript IS
    'What was said, before the gate. Kept by the log''s trigger; read it through turnlog.messages.';
COMMENT ON COLUMN turnlog.transcript.seq IS 'The event that made the row: its message, or its first delta.';
COMMENT ON COLUMN turnlog.transcript.kind IS 'opener, message or notice.';
COMMENT ON COLUMN turnlog.transcript.status IS
    'Visible: complete, streaming, interrupted, notice. '
    'Hidden: blank, retracted, rewound, discarded, anchor (turn 0''s state).';
COMMENT ON COLUMN turnlog.transcript.message_seq IS 'The event that holds the wire form.';
COMMENT ON COLUMN turnlog.transcript.content IS
    'Sanitised text. NULL when hidden, or when it is joined from deltas on read.';
COMMENT ON COLUMN turnlog.transcript.delivery_status IS
    'pending, claimed, dispatched, waiting, outcome_unknown, completed, failed or cancelled. NULL if never submitted.';
COMMENT ON COLUMN turnlog.transcript.due_at IS 'When a pending turn became claimable, or when the lease ends.';
COMMENT ON COLUMN turnlog.transcript.block_hash IS 'Of the text of 16 earlier turns, if they needed no repair.';
COMMENT ON COLUMN turnlog.transcript.moved_seq IS 'The event that last changed delivery_status or ended the turn.';

-- sql/projection/task_heads.sql
CREATE TYPE turnlog.summary AS (seq int, through int, exposed int[]);

CREATE TABLE turnlog.task_heads (
    task_id       text COLLATE "C" PRIMARY KEY,
    tenant        text NOT NULL,
    erased        boolean NOT NULL DEFAULT false,
    typed         boolean NOT NULL DEFAULT false, -- has a row that the gate applies to
    live_turn     int,
    ready_at      timestamptz,
    summaries     turnlog.summary[],              -- newest first; each stands in if those before it are voided
    summaries_seq int,                            -- the event that last changed them
    settled       varbit,                         -- a bit for each block of turns; see context/settled.sql
    settled_as    text,                           -- the format in which they need no repair
    owner         text,
    title         text,
    details       json,

    -- Not derived from the log.
    locked_by     xid8,
    locked_at     timestamptz,
    rebuilt_at    timestamptz
) WITH (fillfactor = 70);

CREATE INDEX heads_ready ON turnlog.task_heads (ready_at, task_id) WHERE ready_at IS NOT NULL;
CREATE INDEX heads_ready_by_tenant ON turnlog.task_heads (tenant COLLATE "C", ready_at, task_id)
    WHERE ready_at IS NOT NULL;
CREATE INDEX heads_by_owner ON turnlog.task_heads (tenant, owner) WHERE owner IS NOT NULL;

CREATE FUNCTION turnlog.is_summarised(summary turnlog.summary, turn_no int) RETURNS boolean
LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN coalesce(turn_no BETWEEN 1 AND (summary).through AND turn_no <> ALL ((summary).exposed), false);

COMMENT ON TABLE turnlog.task_heads IS
    'Internal. One row per task: the lock that writers take, and its place in the queue.';
COMMENT ON COLUMN turnlog.task_heads.ready_at IS
    'When claim next has something to do here: a pending turn or a lapsed lease.';

-- sql/projection/wire_ids.sql
CREATE TABLE turnlog.wire_ids (
    task_id    text COLLATE "C" NOT NULL,
    key        bigint NOT NULL,
    ref        bigint NOT NULL,
    turn_no    int NOT NULL,
    result_seq int,
    is_error   boolean,
    repeats    boolean, -- an earlier call had this id
    name       text,    -- the tool; NULL for an item id
    format     text,    -- the call's; NULL if the id is rewritten even in that format
    PRIMARY KEY (task_id, key, ref)
);

-- A provider's id can be kilobytes long, so the index holds 64 bits of its hash.
CREATE FUNCTION turnlog.id_key(kind text, id text) RETURNS bigint
LANGUAGE sql STABLE
RETURN ('x' || left(encode(sha256(convert_to(kind || id, 'UTF8')), 'hex'), 16))::bit(64)::bigint;

-- Names one part of one event. Unlike a provider's id, it never repeats within a task.
CREATE FUNCTION turnlog.part_ref(seq int, part_no int) RETURNS bigint
LANGUAGE sql IMMUTABLE
RETURN (seq::bigint << 16) + part_no;

-- The id that the context shows in place of one that the format would refuse. A result may answer to it.
CREATE FUNCTION turnlog.call_alias(key bigint, ref bigint) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN 'call_tl' || lpad(to_hex(key), 16, '0') || lpad(to_hex(ref), 12, '0');

CREATE FUNCTION turnlog.aliased_key(id text) RETURNS bigint
LANGUAGE sql IMMUTABLE
RETURN ('x' || substring(id FROM '^call_tl([0-9a-f]{16})'))::bit(64)::bigint;

COMMENT ON TABLE turnlog.wire_ids IS
    'Internal. Every standing tool call and item id, to pair results and to notice reuse.';

-- sql/formats/part.sql
-- A reader turns a provider's message into parts, and a writer does the reverse. Parts are never stored.

CREATE TYPE turnlog.media AS (
    type       text, -- image, file or audio
    url        text, -- inline bytes are a data: URL
    file_id    text,
    provider   text, -- whose file_id it is
    name       text,
    text       text  -- a plain-text document
);

CREATE TYPE turnlog.part AS (
    role     text,    -- system, user, assistant or tool
    kind     text,    -- text, media, call, result, reasoning, hosted_call, hosted_result, opaque, or void (never sent)
    mark     text,    -- a letter of the event's shape, below
    raw      json,    -- the block as stored, if it can be sent
    text     text,    -- the words; a call's arguments
    id       text,    -- of the call
    name     text,    -- of the tool
    variant  text,    -- the sort of tool, unless a plain function; "interim" for a result that leaves its call open
    media    turnlog.media[],
    is_error boolean,
    item_id  text,    -- on an item's first part

    -- Set while a turn is rendered.
    seq      int,
    ord      int,     -- place in log order, with a gap wherever something is hidden
    item     int,     -- which stored item it comes from, if that is in the wanted format
    siblings int,     -- how many parts that item has
    message  bigint,  -- parts that make one message share this
    attaches boolean, -- a call stored as an item of its own, which belongs to the message before it
    ref      bigint,  -- a call, and the results that answer it
    renamed  boolean, -- the call needs an alias
    changed  boolean
);

-- An event's shape is the marks of its parts. A turn whose shapes spell a regular exchange is replayed unparsed.
--   U user    S instructions    c call    r result
--   A assistant    a assistant, with no item id    w assistant, ending in whitespace
--   t reasoning    T reasoning that needs the item after it    K reasoning signed over everything before it
--   ? may need repair    ! needs repair
CREATE FUNCTION turnlog.is_regular(shape text) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN shape COLLATE "C" ~ ('^(?:[US]|[tK]*[aw]|[tTK]*(?:A|c' || repeat('(?:c', 7) || repeat('r)?', 7) || 'r))*$');

CREATE FUNCTION turnlog.new_part(
    role text, kind text, mark text, raw json DEFAULT NULL, words text DEFAULT NULL, id text DEFAULT NULL,
    name text DEFAULT NULL, variant text DEFAULT NULL, media turnlog.media[] DEFAULT NULL,
    is_error boolean DEFAULT NULL, item_id text DEFAULT NULL
) RETURNS turnlog.part
LANGUAGE sql IMMUTABLE
RETURN ROW(role, kind, mark, raw, words, id, name, variant, media, is_error, item_id,
           NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL)::turnlog.part;

CREATE FUNCTION turnlog.new_media(
    type text, url text, file_id text, provider text, name text DEFAULT NULL, words text DEFAULT NULL
) RETURNS turnlog.media[]
LANGUAGE sql IMMUTABLE
RETURN ARRAY[ROW(type, url, file_id, provider, name, words)::turnlog.media];

CREATE FUNCTION turnlog.role_mark(role text) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN CASE role WHEN 'assistant' THEN 'A' WHEN 'system' THEN 'S' ELSE 'U' END;

-- A result that is neither a string nor such a list is a return value that nobody serialised. It is sent as JSON text.
CREATE FUNCTION turnlog.is_block_list(content json) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN json_typeof(content) = 'array'
    AND coalesce(json_typeof(content -> 0 -> 'type') = 'string', content -> 0 IS NULL);

CREATE FUNCTION turnlog.media_type(url text) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN substring(left(url, 200) FROM '^data:([^;,]+)');

-- Neighbouring blocks of a reply are one text, split by citations. Any others are separate lines.
CREATE FUNCTION turnlog.joined_text(parts turnlog.part[]) RETURNS text
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    part turnlog.part;
    joined text;
    separator text;
BEGIN
    FOREACH part IN ARRAY parts LOOP
        IF part.kind = 'text' AND part.text <> '' THEN
            joined := concat(joined, CASE WHEN joined IS NOT NULL THEN separator END, part.text);
            separator := CASE WHEN part.role = 'assistant' THEN '' ELSE E'\n' END;
        ELSE
            separator := E'\n';
        END IF;
    END LOOP;
    RETURN joined;
END
$$;

-- Lets a repair that has nothing to do return before it starts a query.
CREATE FUNCTION turnlog.has_any(parts turnlog.part[], kind_or_role text) RETURNS boolean
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    part turnlog.part;
BEGIN
    FOREACH part IN ARRAY parts LOOP
        IF kind_or_role IN (part.kind, part.role) THEN
            RETURN true;
        END IF;
    END LOOP;
    RETURN false;
END
$$;

CREATE FUNCTION turnlog.all_media(parts turnlog.part[]) RETURNS turnlog.media[]
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    IF NOT turnlog.has_any(parts, 'media') THEN
        RETURN NULL;
    END IF;
    RETURN ARRAY(SELECT unnest(p.media) FROM unnest(parts) p WHERE p.kind = 'media');
END
$$;

-- Stands in for a message that has to be there but has nothing that the format can carry.
CREATE FUNCTION turnlog.no_text() RETURNS text
LANGUAGE sql IMMUTABLE
RETURN '(no text)';

-- sql/formats/refuse_message.sql
-- Refuses what plainly belongs to another format, and says which. With a problem, refuses it in any case.
CREATE FUNCTION turnlog.refuse_message(format text, source json, problem text DEFAULT NULL) RETURNS void
LANGUAGE plpgsql STABLE AS $$
DECLARE
    resembles text := nullif(turnlog.guess_format(source), format);
BEGIN
    IF resembles IS NOT NULL THEN
        problem := format('it looks like %1$s; pass format ''%1$s''', resembles);
    END IF;
    IF problem IS NOT NULL THEN
        PERFORM turnlog.refuse('invalid_input', format('not a message in format %s: %s', format, problem));
    END IF;
END
$$;

CREATE FUNCTION turnlog.block_type(format text, block json) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF json_typeof(block -> 'type') IS DISTINCT FROM 'string' OR block ->> 'type' = '' THEN
        PERFORM turnlog.refuse_message(format, block, 'each block of content must be an object with a "type"');
    END IF;
    RETURN block ->> 'type';
END
$$;

CREATE FUNCTION turnlog.required_string(format text, source json, key text) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF json_typeof(source -> key) IS DISTINCT FROM 'string' OR (key = 'name' AND source ->> key = '') THEN
        PERFORM turnlog.refuse_message(format, source, format('a block or call lacks its "%s" string', key));
    END IF;
    RETURN source ->> key;
END
$$;

-- sql/formats/reasoning.sql
-- Reasoning stays only before the output that it led to, and signed reasoning only behind what it was signed over.
CREATE FUNCTION turnlog.drop_stranded_reasoning(parts turnlog.part[]) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    part turnlog.part;
    following turnlog.part;
    kept turnlog.part[] := '{}';
BEGIN
    IF NOT turnlog.has_any(parts, 'reasoning') THEN
        RETURN parts;
    END IF;
    FOR part IN
        SELECT (numbered.part).* FROM (
            SELECT p AS part, row_number() OVER in_order AS n, max(p.seq) OVER in_order AS latest
            FROM unnest(parts) p WINDOW in_order AS (ROWS UNBOUNDED PRECEDING)) numbered
        WHERE (numbered.part).mark <> 'K' OR (numbered.part).seq = latest ORDER BY n DESC
    LOOP
        CONTINUE WHEN part.kind = 'reasoning' AND (
            following.role = 'assistant' AND following.item IS NOT NULL AND (
                part.item_id IS NULL
                OR following.ord = part.ord + 1 AND (
                    following.item_id IS NOT NULL
                    OR following.kind NOT IN ('text', 'media') AND following.mark <> 'a' AND NOT following.changed))
        ) IS NOT TRUE;
        kept := kept || part;
        following := part;
    END LOOP;
    RETURN ARRAY(SELECT kept[n] FROM generate_subscripts(kept, 1, true) AS n);
END
$$;

-- sql/formats/openai_files.sql
-- Both OpenAI formats take a file's bytes as a data: URL or as bare base64, which is a PDF.
CREATE FUNCTION turnlog.openai_file_url(file_data text) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN CASE WHEN starts_with(file_data, 'data:') THEN '' ELSE 'data:application/pdf;base64,' END || file_data;

CREATE FUNCTION turnlog.openai_file_name(file turnlog.media) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN coalesce((file).name, 'document.' || split_part(turnlog.media_type((file).url), '/', 2));

-- sql/formats/openai_chat/unwrap.sql
CREATE FUNCTION turnlog.may_be_openai_chat_dump(payload text) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN strpos(payload, '"choices"') + strpos(payload, '"annotations"') + strpos(payload, '"parsed')
     + strpos(payload, '"index"') + strpos(payload, '"transcript"') > 0;

-- Takes the message out of a ChatCompletion, and drops what only a response may carry.
CREATE FUNCTION turnlog.unwrap_openai_chat(payload json) RETURNS text[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    message json;
    calls text[];
    call json;
    changes text;
BEGIN
    payload := turnlog.readable(payload);
    message := coalesce(payload #> '{choices,0,message}', payload);
    IF message ->> 'role' IS DISTINCT FROM 'assistant' OR coalesce(
        payload -> 'choices', message -> 'annotations', message -> 'parsed', message #> '{audio,transcript}',
        message #> '{tool_calls,0,index}', message #> '{tool_calls,0,function,parsed_arguments}') IS NULL THEN
        RETURN NULL;
    END IF;
    FOREACH call IN ARRAY turnlog.elements(message -> 'tool_calls') LOOP
        calls := calls || CASE WHEN json_typeof(call) <> 'object' THEN call::text ELSE turnlog.with_keys(call,
            CASE WHEN json_typeof(call -> 'function') = 'object'
                THEN format('{"function":%s}', turnlog.with_keys(call -> 'function', '{}', '{parsed_arguments}'))
                ELSE '{}' END,
            '{index}') END;
    END LOOP;
    -- A NULL operand drops its key, so a refusal or an audio transcript is used only where there is no content.
    changes := '{' || concat_ws(',',
        '"content":' || to_json(coalesce(message ->> 'refusal', message #>> '{audio,transcript}'))::text
            || CASE WHEN message ->> 'content' IS NULL THEN '' END,
        '"tool_calls":' || turnlog.as_list(calls),
        '"audio":{"id":' || (message #> '{audio,id}')::text || '}') || '}';
    RETURN ARRAY[turnlog.with_keys(message, changes,
        array_remove(turnlog.null_keys(message), 'content') || '{annotations,parsed}'
            || CASE WHEN message ->> 'tool_calls' = '[]' THEN '{tool_calls}'::text[] END)];
END
$$;

-- sql/formats/openai_chat/read.sql
CREATE TYPE turnlog.openai_chat_fields AS (
    role text, type text, content json, refusal text, tool_calls json, tool_call_id json,
    function_call json, audio json, reasoning_content text, reasoning text
);

CREATE FUNCTION turnlog.is_openai_chat(source json) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN source ->> 'role' IN ('tool', 'function') OR source ->> 'type' IN ('image_url', 'file')
    OR coalesce(source ->> 'tool_calls', source ->> 'choices') IS NOT NULL;

CREATE FUNCTION turnlog.read_openai_chat_blocks(role text, content json) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    block json;
    type text;
    media turnlog.media[];
    parts turnlog.part[] := '{}';
BEGIN
    FOREACH block IN ARRAY turnlog.elements(content) LOOP
        type := turnlog.block_type('openai_chat', block);
        IF type IN ('text', 'refusal') THEN
            parts := parts || turnlog.new_part(role, 'text', turnlog.role_mark(role),
                CASE WHEN type = 'text' THEN block END, turnlog.required_string('openai_chat', block, type));
            CONTINUE;
        END IF;
        PERFORM turnlog.refuse_message('openai_chat', block);
        media := CASE type
            WHEN 'image_url' THEN turnlog.new_media('image',
                coalesce(block #>> '{image_url,url}', block ->> 'image_url'), NULL, NULL)
            WHEN 'file' THEN turnlog.new_media('file',
                turnlog.openai_file_url(block #>> '{file,file_data}'),
                block #>> '{file,file_id}', 'openai', block #>> '{file,filename}')
            WHEN 'input_audio' THEN turnlog.new_media('audio', NULL, NULL, NULL)
        END;
        parts := parts || CASE
            WHEN role = 'assistant' THEN turnlog.new_part(role, 'void', '!')
            ELSE turnlog.new_part(role, CASE WHEN media IS NULL THEN 'opaque' ELSE 'media' END,
                                  turnlog.role_mark(role), block, media => media)
        END;
    END LOOP;
    RETURN parts;
END
$$;

CREATE FUNCTION turnlog.read_openai_chat_call(call json) RETURNS turnlog.part
LANGUAGE plpgsql STABLE AS $$
DECLARE
    type text := CASE WHEN call ->> 'type' = 'custom' THEN 'custom' ELSE 'function' END;
    arguments json := call -> type -> CASE WHEN type = 'custom' THEN 'input' ELSE 'arguments' END;
    sound boolean := json_typeof(arguments) = 'string' AND call ->> 'type' = type
        AND json_typeof(call -> 'id') = 'string';
BEGIN
    RETURN turnlog.new_part('assistant', 'call', CASE WHEN sound THEN 'c' ELSE '!' END, call,
        coalesce(arguments #>> '{}', '{}'), coalesce(call ->> 'id', ''),
        turnlog.required_string('openai_chat', call -> type, 'name'), nullif(type, 'function'));
END
$$;

-- A reply always has a text part, even an empty one, so that its shape shows where the message starts.
CREATE FUNCTION turnlog.read_openai_chat_reply(m turnlog.openai_chat_fields, parts turnlog.part[])
RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    call json;
    calls json[] := CASE WHEN m.tool_calls IS NULL THEN '{}' ELSE turnlog.elements(m.tool_calls) END;
BEGIN
    IF (m.refusal <> '') IS TRUE AND turnlog.joined_text(parts) IS NULL THEN
        parts := ARRAY[turnlog.new_part('assistant', 'text', '!', words => m.refusal)];
    ELSIF cardinality(parts) = 0 THEN
        IF cardinality(calls) = 0 AND coalesce(m.function_call -> 'name', m.audio -> 'id') IS NULL THEN
            RETURN ARRAY[turnlog.new_part('assistant', 'void', '!')];
        END IF;
        parts := ARRAY[turnlog.new_part('assistant', 'text', CASE WHEN m.content IS NULL THEN 'A' ELSE '!' END)];
    END IF;
    IF coalesce(m.reasoning_content, m.reasoning) <> '' THEN
        parts := turnlog.new_part('assistant', 'reasoning', 't', words => coalesce(m.reasoning_content, m.reasoning))
            || parts;
    END IF;
    IF m.tool_calls IS NOT NULL AND cardinality(calls) = 0 THEN
        IF json_typeof(m.tool_calls) <> 'array' THEN
            PERFORM turnlog.refuse_message('openai_chat', NULL, '"tool_calls" must be a list');
        END IF;
        parts := parts || turnlog.new_part('assistant', 'void', '!');
    END IF;
    FOREACH call IN ARRAY calls LOOP
        parts := parts || turnlog.read_openai_chat_call(call);
    END LOOP;
    RETURN parts;
END
$$;

CREATE FUNCTION turnlog.read_openai_chat_result(m turnlog.openai_chat_fields, message json) RETURNS turnlog.part
LANGUAGE plpgsql STABLE AS $$
DECLARE
    inside turnlog.part[];
    id text := coalesce(m.tool_call_id #>> '{}', '');
    mark text := CASE WHEN json_typeof(m.tool_call_id) = 'string' THEN 'r' ELSE '!' END;
BEGIN
    IF json_typeof(m.content) = 'string' THEN
        RETURN turnlog.new_part('tool', 'result', mark, message, m.content #>> '{}', id);
    ELSIF turnlog.is_block_list(m.content) AND json_array_length(m.content) > 0 THEN
        inside := turnlog.read_openai_chat_blocks('tool', m.content);
        RETURN turnlog.new_part('tool', 'result', mark, message, turnlog.joined_text(inside), id,
            media => turnlog.all_media(inside));
    END IF;
    RETURN turnlog.new_part('tool', 'result', '!', NULL, m.content #>> '{}', id);
END
$$;

CREATE FUNCTION turnlog.read_openai_chat(message json) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    m turnlog.openai_chat_fields := json_populate_record(NULL::turnlog.openai_chat_fields, message);
    role text := CASE m.role WHEN 'developer' THEN 'system' ELSE m.role END;
    parts turnlog.part[];
BEGIN
    IF role IS NULL OR role NOT IN ('user', 'assistant', 'tool', 'system', 'function') THEN
        PERFORM turnlog.refuse_message('openai_chat', message,
            '"role" must be system, developer, user, assistant or tool');
    ELSIF m.tool_calls IS NOT NULL AND role <> 'assistant' THEN
        PERFORM turnlog.refuse_message('openai_chat', NULL, 'only an assistant message may have "tool_calls"');
    ELSIF m.type IS NOT NULL THEN
        PERFORM turnlog.refuse_message('openai_chat', message);
    END IF;
    IF role = 'tool' THEN
        RETURN ARRAY[turnlog.read_openai_chat_result(m, message)];
    ELSIF json_typeof(m.content) = 'string' THEN
        parts := ARRAY[turnlog.new_part(role, 'text', turnlog.role_mark(role), words => m.content #>> '{}')];
    ELSIF json_typeof(m.content) = 'array' THEN
        parts := turnlog.read_openai_chat_blocks(role, m.content);
    ELSIF m.content IS NULL AND role IN ('assistant', 'function') THEN
        parts := '{}';
    ELSE
        PERFORM turnlog.refuse_message('openai_chat', message, '"content" must be a string or a list');
    END IF;
    IF role = 'assistant' THEN
        RETURN turnlog.read_openai_chat_reply(m, parts);
    ELSIF role = 'function' THEN
        RETURN ARRAY[turnlog.new_part('tool', 'opaque', 'U', message)];
    END IF;
    RETURN CASE WHEN cardinality(parts) = 0 THEN ARRAY[turnlog.new_part(role, 'text', '!')] ELSE parts END;
END
$$;

-- sql/formats/openai_chat/write.sql
-- A tool message cannot hold an image or a file, so those follow the run of results as a user message.
CREATE FUNCTION turnlog.arrange_openai_chat(parts turnlog.part[]) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    part turnlog.part;
    media turnlog.media;
    held turnlog.part[];
    arranged turnlog.part[] := '{}';
BEGIN
    FOREACH part IN ARRAY parts LOOP
        IF held IS NOT NULL AND part.kind <> 'result' THEN
            arranged := arranged || held;
            held := NULL;
        END IF;
        arranged := arranged || part;
        CONTINUE WHEN part.kind <> 'result' OR part.raw IS NOT NULL OR part.media IS NULL;
        FOREACH media IN ARRAY part.media LOOP
            IF turnlog.write_openai_chat_media(media) IS NOT NULL THEN
                held := held || turnlog.new_part('user', 'media', 'U', media => ARRAY[media]);
            END IF;
        END LOOP;
    END LOOP;
    RETURN arranged || held;
END
$$;

CREATE FUNCTION turnlog.write_openai_chat_media(m turnlog.media) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN CASE
        WHEN m.text IS NOT NULL THEN format('{"type":"text","text":%s}', to_json(m.text))
        WHEN m.type = 'image' AND m.url IS NOT NULL
            THEN format('{"type":"image_url","image_url":{"url":%s}}', to_json(m.url))
        WHEN m.type <> 'file' THEN NULL
        WHEN m.provider = 'openai' AND m.file_id IS NOT NULL
            THEN format('{"type":"file","file":{"file_id":%s}}', to_json(m.file_id))
        WHEN turnlog.media_type(m.url) IS NOT NULL
            THEN format('{"type":"file","file":{"filename":%s,"file_data":%s}}',
                to_json(turnlog.openai_file_name(m)), to_json(m.url))
    END;
END
$$;

CREATE FUNCTION turnlog.write_openai_chat_call(part turnlog.part) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN turnlog.with_keys(part.raw, format('{"id":%1$s,"type":"%2$s","%2$s":{"name":%3$s,"%4$s":%5$s}}',
        to_json(part.id), coalesce(part.variant, 'function'), to_json(part.name),
        CASE WHEN part.variant = 'custom' THEN 'input' ELSE 'arguments' END, to_json(part.text)));
END
$$;

CREATE FUNCTION turnlog.write_openai_chat(parts turnlog.part[], original json) RETURNS text[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    part turnlog.part;
    results text[];
    calls text[];
    blocks text[] := '{}';
    words text := turnlog.joined_text(parts);
    only_text boolean := true;
    content text;
BEGIN
    FOREACH part IN ARRAY parts LOOP
        IF part.kind = 'result' THEN
            results := results || turnlog.with_keys(part.raw, format('{"role":"tool","tool_call_id":%s%s}',
                to_json(part.id),
                CASE WHEN part.raw IS NULL THEN ',"content":' || to_json(coalesce(part.text, ''))::text END));
        ELSIF part.kind = 'call' THEN
            calls := calls || turnlog.write_openai_chat_call(part);
        ELSIF part.kind = 'text' AND part.text IS NOT NULL THEN
            blocks := blocks || turnlog.with_keys(part.raw, format('{"type":"text","text":%s}', to_json(part.text)));
            only_text := only_text AND part.raw IS NULL;
        ELSIF part.kind IN ('media', 'opaque') THEN
            content := coalesce(part.raw::text,
                CASE WHEN part.role = 'user' THEN turnlog.write_openai_chat_media(part.media[1]) END);
            blocks := blocks || array_remove(ARRAY[content], NULL);
            only_text := only_text AND content IS NULL;
        END IF;
    END LOOP;
    IF results IS NOT NULL THEN
        RETURN results;
    END IF;
    content := CASE
        WHEN NOT only_text THEN turnlog.as_list(blocks)
        WHEN part.role = 'user'
            THEN to_json(coalesce(words, CASE WHEN blocks = '{}' THEN turnlog.no_text() ELSE '' END))::text
        WHEN NOT turnlog.is_blank(words) THEN to_json(words)::text
        WHEN calls IS NOT NULL THEN 'null'
    END;
    IF content IS NULL THEN
        RETURN '{}';
    END IF;
    RETURN ARRAY[turnlog.with_keys(original,
        format('{"role":%s,"content":%s%s}',
            coalesce(original -> 'role', to_json(part.role)), content, ',"tool_calls":' || turnlog.as_list(calls)),
        CASE WHEN calls IS NULL THEN '{refusal,audio,tool_calls}' ELSE '{refusal,audio}' END::text[])];
END
$$;

-- sql/formats/openai_responses/unwrap.sql
CREATE FUNCTION turnlog.may_be_openai_responses_dump(payload text) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN strpos(payload, 'null') + strpos(payload, '"response"')
     + strpos(payload, '"parsed') + strpos(payload, '"created_by"') + strpos(payload, '"async_"') > 0;

-- An SDK's dump has keys of its own, and nulls where a request may only leave the key out. Which nulls those are
-- is known for an item and its blocks. In what a hosted tool did or found, and in a dumped tool, it is all but a few.
CREATE FUNCTION turnlog.clean_openai_responses(source json, all_nulls boolean DEFAULT false) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    field record;
    cleaned text;
    changes text[];
    removed text[];
BEGIN
    IF json_typeof(source) = 'array' THEN
        changes := ARRAY(
            SELECT turnlog.clean_openai_responses(element, all_nulls) FROM json_array_elements(source) AS element);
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
            cleaned := turnlog.clean_openai_responses(field.value, field.key IN ('action', 'results', 'error'));
            changes := changes
                || CASE WHEN cleaned <> field.value::text THEN ARRAY[format('"%s":%s', field.key, cleaned)] END;
        END IF;
    END LOOP;
    RETURN CASE WHEN coalesce(changes, removed) IS NULL THEN source::text
        ELSE turnlog.with_keys(source, format('{%s}', array_to_string(changes, ',')), coalesce(removed, '{}')) END;
END
$$;

-- Takes the output items out of a Response, and cleans a dumped item.
CREATE FUNCTION turnlog.unwrap_openai_responses(payload json) RETURNS text[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    payload := turnlog.readable(payload);
    IF payload ->> 'object' = 'response' THEN
        IF EXISTS (
            SELECT FROM unnest(turnlog.elements(payload -> 'output')) AS item WHERE json_typeof(item) <> 'object'
        ) THEN
            PERFORM turnlog.refuse_message('openai_responses', NULL, 'each item of "output" must be an object');
        END IF;
        RETURN ARRAY(
            SELECT turnlog.clean_openai_responses(item) FROM unnest(turnlog.elements(payload -> 'output')) AS item);
    END IF;
    RETURN nullif(ARRAY[turnlog.clean_openai_responses(payload)], ARRAY[payload::text]);
END
$$;

-- sql/formats/openai_responses/read.sql
CREATE TYPE turnlog.openai_responses_fields AS (
    type text, role text, id text, status text, content json, call_id text, arguments json, input json,
    output json, summary json, execution text, tool_calls json, stop_reason text
);

CREATE FUNCTION turnlog.is_openai_responses(source json) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN source ->> 'object' = 'response' OR source ->> 'type' ~ '_call(_output)?$'
    OR source ->> 'type' IN ('message', 'reasoning', 'input_text', 'output_text', 'input_image', 'input_file');

CREATE FUNCTION turnlog.read_openai_responses_blocks(role text, mark text, content json, item_id text)
RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    block json;
    type text;
    sound boolean;
    media turnlog.media[];
    parts turnlog.part[] := '{}';
BEGIN
    FOREACH block IN ARRAY turnlog.elements(content) LOOP
        type := turnlog.block_type('openai_responses', block);
        IF type IN ('input_text', 'output_text', 'text', 'refusal') THEN
            sound := type <> 'text' AND (type = 'input_text') = (role <> 'assistant');
            parts := parts || turnlog.new_part(role, 'text', CASE WHEN sound THEN mark ELSE '!' END,
                CASE WHEN sound AND type <> 'refusal' THEN block END,
                turnlog.required_string('openai_responses', block,
                    CASE WHEN type = 'refusal' THEN type ELSE 'text' END),
                item_id => CASE WHEN cardinality(parts) = 0 THEN item_id END);
            CONTINUE;
        END IF;
        PERFORM turnlog.refuse_message('openai_responses', block);
        media := CASE type
            WHEN 'input_image' THEN turnlog.new_media('image', block ->> 'image_url', block ->> 'file_id', 'openai')
            WHEN 'input_file' THEN turnlog.new_media('file',
                coalesce(block ->> 'file_url', turnlog.openai_file_url(block ->> 'file_data')),
                block ->> 'file_id', 'openai', block ->> 'filename')
            WHEN 'input_audio' THEN turnlog.new_media('audio', NULL, NULL, NULL)
        END;
        parts := parts || turnlog.new_part(role, CASE WHEN media IS NULL THEN 'opaque' ELSE 'media' END, mark, block,
            media => media, item_id => CASE WHEN cardinality(parts) = 0 THEN item_id END);
    END LOOP;
    RETURN parts;
END
$$;

CREATE FUNCTION turnlog.read_openai_responses_message(m turnlog.openai_responses_fields, item json)
RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    role text := CASE m.role WHEN 'developer' THEN 'system' ELSE m.role END;
    mark text := CASE WHEN role = 'assistant' AND m.id IS NULL THEN 'a' ELSE turnlog.role_mark(role) END;
BEGIN
    IF role IS NULL OR role NOT IN ('user', 'assistant', 'system')
       OR m.tool_calls IS NOT NULL OR m.stop_reason IS NOT NULL THEN
        PERFORM turnlog.refuse_message('openai_responses', item,
            'an item needs a "type", or a "role" of system, developer, user or assistant');
    ELSIF json_typeof(m.content) = 'string' THEN
        RETURN ARRAY[turnlog.new_part(role, 'text', mark, words => m.content #>> '{}', item_id => m.id)];
    ELSIF m.content IS NULL AND role = 'assistant' THEN
        RETURN ARRAY[turnlog.new_part(role, 'void', '!')];
    ELSIF json_typeof(m.content) IS DISTINCT FROM 'array' THEN
        PERFORM turnlog.refuse_message('openai_responses', item, '"content" must be a string or a list');
    ELSIF json_array_length(m.content) = 0 THEN
        RETURN ARRAY[turnlog.new_part(role, 'text', mark, item_id => m.id)];
    END IF;
    RETURN turnlog.read_openai_responses_blocks(role, mark, m.content, m.id);
END
$$;

CREATE FUNCTION turnlog.read_openai_responses_result(m turnlog.openai_responses_fields, item json, variant text)
RETURNS turnlog.part
LANGUAGE plpgsql STABLE AS $$
DECLARE
    inside turnlog.part[];
    mark text := CASE WHEN variant IS NULL THEN 'r' ELSE '?' END;
BEGIN
    IF json_typeof(m.output) = 'string' OR variant <> 'custom' THEN
        RETURN turnlog.new_part('tool', 'result', mark, item, m.output #>> '{}', m.call_id,
            variant => variant, item_id => m.id);
    ELSIF turnlog.is_block_list(m.output) THEN
        inside := turnlog.read_openai_responses_blocks('tool', mark, m.output, NULL);
        RETURN turnlog.new_part('tool', 'result', mark, item, turnlog.joined_text(inside), m.call_id,
            variant => variant, media => turnlog.all_media(inside), item_id => m.id);
    END IF;
    RETURN turnlog.new_part('tool', 'result', '!', NULL, m.output #>> '{}', m.call_id, variant => variant);
END
$$;

CREATE FUNCTION turnlog.read_openai_responses_reasoning(m turnlog.openai_responses_fields, item json)
RETURNS turnlog.part
LANGUAGE plpgsql STABLE AS $$
DECLARE
    words text := (SELECT string_agg(block ->> 'text', E'\n\n')
                   FROM unnest(turnlog.elements(m.summary) || turnlog.elements(m.content)) AS block);
BEGIN
    IF json_typeof(m.summary) IS DISTINCT FROM 'array' THEN
        RETURN turnlog.new_part('assistant', 'reasoning', '!',
            turnlog.with_keys(item, '{"summary":[]}')::json, words, item_id => m.id);
    END IF;
    RETURN turnlog.new_part('assistant', 'reasoning', CASE WHEN m.id IS NULL THEN 't' ELSE 'T' END,
        item, words, item_id => m.id);
END
$$;

-- Everything that is not a message is one part.
CREATE FUNCTION turnlog.read_openai_responses_other(m turnlog.openai_responses_fields, item json) RETURNS turnlog.part
LANGUAGE plpgsql STABLE AS $$
DECLARE
    tool text := CASE
        WHEN m.type IN ('function_call', 'function_call_output') THEN 'function'
        WHEN m.type IN ('custom_tool_call', 'custom_tool_call_output') THEN 'custom'
        WHEN m.type IN ('tool_search_call', 'tool_search_output') AND m.execution IS DISTINCT FROM 'server'
            THEN 'tool_search'
        ELSE substring(m.type FROM '^(computer|apply_patch|shell)_call(?:_output)?$')
    END;
BEGIN
    IF tool IN ('function', 'custom') AND m.type LIKE '%call' THEN
        RETURN turnlog.new_part('assistant', 'call',
            CASE WHEN json_typeof(coalesce(m.arguments, m.input)) IS DISTINCT FROM 'string' THEN '!'
                 WHEN item ->> 'async' = 'true' THEN 'A'
                 WHEN tool = 'custom' THEN '?'
                 ELSE 'c' END,
            item, coalesce(coalesce(m.arguments, m.input) #>> '{}', '{}'), coalesce(m.call_id, ''),
            turnlog.required_string('openai_responses', item, 'name'), nullif(tool, 'function'), item_id => m.id);
    ELSIF tool IS NOT NULL AND m.type LIKE '%call' AND (m.call_id IS NOT NULL OR tool <> 'tool_search') THEN
        RETURN turnlog.new_part('assistant', 'call', '?',
            item, NULL, coalesce(m.call_id, ''), tool, tool, item_id => m.id);
    ELSIF tool IS NOT NULL AND m.call_id IS NOT NULL THEN
        RETURN turnlog.read_openai_responses_result(m, item, nullif(tool, 'function'));
    ELSIF m.type = 'reasoning' THEN
        RETURN turnlog.read_openai_responses_reasoning(m, item);
    END IF;
    PERFORM turnlog.refuse_message('openai_responses', item);
    RETURN CASE
        WHEN m.type LIKE '%call' AND m.status IN ('in_progress', 'searching', 'interpreting', 'generating', 'calling')
            OR tool = 'function' AND coalesce(json_typeof(m.output), '') NOT IN ('string', 'array')
            THEN turnlog.new_part('assistant', 'void', '!')
        WHEN m.role IN ('system', 'developer') THEN turnlog.new_part('system', 'opaque', 'S', item, item_id => m.id)
        WHEN m.type ~ '_(call_output|response)$' THEN turnlog.new_part('tool', 'opaque', 'U', item, item_id => m.id)
        ELSE turnlog.new_part('assistant', 'opaque', 'A', item,
            variant => CASE WHEN m.type = 'item_reference' THEN 'reference' END, item_id => m.id)
    END;
END
$$;

CREATE FUNCTION turnlog.read_openai_responses(item json) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    m turnlog.openai_responses_fields := json_populate_record(NULL::turnlog.openai_responses_fields, item);
BEGIN
    m.id := nullif(m.id, '');
    IF m.type IS NOT NULL AND (
        json_typeof(item -> 'type') <> 'string' OR m.call_id IS NOT NULL AND json_typeof(item -> 'call_id') <> 'string'
    ) THEN
        PERFORM turnlog.refuse_message('openai_responses', NULL, '"type" and "call_id" must be strings');
    ELSIF m.type IS NULL AND m.role IS NULL THEN
        m.type := CASE WHEN ARRAY(SELECT json_object_keys(item)) = '{id}' AND m.id IS NOT NULL
            THEN 'item_reference' END;
    END IF;
    IF coalesce(m.type, '') IN ('message', '') THEN
        RETURN turnlog.read_openai_responses_message(m, item);
    END IF;
    RETURN ARRAY[turnlog.read_openai_responses_other(m, item)];
END
$$;

-- sql/formats/openai_responses/write.sql
-- Only a screenshot can answer a computer call, so one that has none is left out.
CREATE FUNCTION turnlog.arrange_openai_responses(parts turnlog.part[]) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    unanswerable bigint[] := ARRAY(
        SELECT p.ref FROM unnest(parts) p WHERE p.kind = 'result' AND p.variant = 'computer' AND p.raw IS NULL);
BEGIN
    RETURN turnlog.drop_stranded_reasoning(ARRAY(
        SELECT p FROM unnest(parts) p WHERE p.ref IS NULL OR p.ref <> ALL (unanswerable)));
END
$$;

CREATE FUNCTION turnlog.write_openai_responses_media(m turnlog.media) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    source text := CASE
        WHEN m.provider = 'openai' AND m.file_id IS NOT NULL THEN '"file_id":' || to_json(m.file_id)::text
        WHEN m.type = 'image' THEN '"image_url":' || to_json(m.url)::text
        WHEN turnlog.media_type(m.url) IS NULL THEN '"file_url":' || to_json(m.url)::text
        ELSE format('"filename":%s,"file_data":%s', to_json(turnlog.openai_file_name(m)), to_json(m.url))
    END;
BEGIN
    RETURN CASE
        WHEN m.text IS NOT NULL THEN format('{"type":"input_text","text":%s}', to_json(m.text))
        WHEN m.type = 'image' THEN '{"type":"input_image",' || source || ',"detail":"auto"}'
        WHEN m.type = 'file' THEN '{"type":"input_file",' || source || '}'
    END;
END
$$;

CREATE FUNCTION turnlog.write_openai_responses_result(part turnlog.part) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    words text := to_json(coalesce(part.text, ''));
    blocks text[];
BEGIN
    IF part.media IS NOT NULL THEN
        blocks := array_remove(ARRAY(SELECT turnlog.write_openai_responses_media(m) FROM unnest(part.media) m), NULL);
    END IF;
    RETURN format(
        CASE part.variant
            WHEN 'custom' THEN '{"type":"custom_tool_call_output","call_id":%s,"output":%s}'
            WHEN 'apply_patch' THEN '{"type":"apply_patch_call_output","call_id":%s,"status":"failed","output":%3$s}'
            WHEN 'shell' THEN '{"type":"shell_call_output","call_id":%s,'
                              '"output":[{"stdout":"","stderr":%3$s,"outcome":{"type":"timeout"}}]}'
            ELSE '{"type":"function_call_output","call_id":%s,"output":%s}'
        END,
        to_json(part.id),
        CASE WHEN blocks <> '{}'
            THEN turnlog.as_list(('{"type":"input_text","text":' || nullif(words, '""') || '}') || blocks)
            ELSE words END,
        words);
END
$$;

CREATE FUNCTION turnlog.write_openai_responses_item(part turnlog.part) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF part.kind = 'result' AND part.raw IS NULL THEN
        RETURN turnlog.write_openai_responses_result(part);
    END IF;
    RETURN turnlog.with_keys(part.raw,
        CASE
            WHEN part.id IS NULL THEN '{}'
            WHEN part.kind = 'result' OR part.text IS NULL THEN format('{"call_id":%s}', to_json(part.id))
            ELSE format(
                CASE WHEN part.variant = 'custom'
                    THEN '{"type":"custom_tool_call","call_id":%s,"name":%s,"input":%s}'
                    ELSE '{"type":"function_call","call_id":%s,"name":%s,"arguments":%s}' END,
                to_json(part.id), to_json(part.name), to_json(part.text))
        END,
        CASE WHEN part.item_id IS NULL THEN '{id}' ELSE '{}' END::text[]);
END
$$;

CREATE FUNCTION turnlog.write_openai_responses(parts turnlog.part[], original json) RETURNS text[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    part turnlog.part;
    items text[] := '{}';
    blocks text[] := '{}';
    words text := turnlog.joined_text(parts);
    only_text boolean := json_typeof(original -> 'content') IS DISTINCT FROM 'array';
    content text;
BEGIN
    FOREACH part IN ARRAY parts LOOP
        IF part.kind IN ('call', 'result') OR part.variant = 'reference'
           OR original ->> 'type' NOT IN ('message', '') THEN
            items := items || turnlog.write_openai_responses_item(part);
        ELSIF part.kind = 'text' THEN
            blocks := blocks || turnlog.with_keys(part.raw, format(CASE
                WHEN part.role <> 'assistant' THEN '{"type":"input_text","text":%s}'
                WHEN part.raw IS NULL THEN '{"type":"output_text","text":%s,"annotations":[]}'
                ELSE '{"text":%s}' END, to_json(coalesce(part.text, ''))));
        ELSE
            content := coalesce(part.raw::text,
                CASE WHEN part.role <> 'assistant' THEN turnlog.write_openai_responses_media(part.media[1]) END);
            blocks := blocks || array_remove(ARRAY[content], NULL);
            only_text := only_text AND content IS NULL;
        END IF;
    END LOOP;
    content := CASE
        WHEN blocks = '{}' THEN CASE WHEN part.role = 'user' THEN to_json(turnlog.no_text())::text END
        WHEN NOT only_text THEN turnlog.as_list(blocks)
        WHEN part.role = 'user' OR original IS NOT NULL OR NOT turnlog.is_blank(words)
            THEN to_json(coalesce(words, ''))::text
    END;
    IF content IS NULL THEN
        RETURN items;
    END IF;
    RETURN turnlog.with_keys(original,
        format('{"role":%s,"content":%s}', coalesce(original -> 'role', to_json(part.role)), content),
        CASE WHEN (parts[1]).item_id IS NULL THEN '{id}' ELSE '{}' END::text[]) || items;
END
$$;

-- sql/formats/anthropic/unwrap.sql
CREATE FUNCTION turnlog.may_be_anthropic_dump(payload text) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN strpos(payload, '"message"') + strpos(payload, '"stop_reason"') + strpos(payload, '"usage"')
     + strpos(payload, '"model"') + strpos(payload, '"caller"') + strpos(payload, '"parsed_output"')
     + strpos(payload, '"file_id"') > 0;

-- An SDK's dump has keys of its own, and nulls where a request may only leave the key out.
CREATE FUNCTION turnlog.clean_anthropic_block(block json) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    citations text[];
BEGIN
    IF json_typeof(block) <> 'object' THEN
        RETURN block::text;
    END IF;
    citations := ARRAY(
        SELECT CASE WHEN json_typeof(c) = 'object' THEN turnlog.with_keys(c, '{}', '{file_id}') ELSE c::text END
        FROM unnest(turnlog.elements(block -> 'citations')) c);
    RETURN turnlog.with_keys(block,
        CASE WHEN citations = '{}' THEN '{}' ELSE format('{"citations":%s}', turnlog.as_list(citations)) END,
        array_remove(turnlog.null_keys(block), 'content') || '{parsed_output}');
END
$$;

-- Reduces a Message, or a message made of dumped blocks, to its role and content.
CREATE FUNCTION turnlog.unwrap_anthropic(payload json) RETURNS text[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    blocks json[];
BEGIN
    payload := turnlog.readable(payload);
    blocks := turnlog.elements(payload -> 'content');
    IF payload ->> 'role' IS DISTINCT FROM 'assistant' OR payload ->> 'tool_calls' IS NOT NULL
       OR coalesce(payload -> 'type', payload -> 'stop_reason', payload -> 'usage', payload -> 'model') IS NULL
           AND NOT EXISTS (
               SELECT FROM unnest(blocks) b
               WHERE json_typeof(b -> 'caller') = 'null' OR b -> 'parsed_output' IS NOT NULL
                  OR strpos(b ->> 'citations', '"file_id"') > 0) THEN
        RETURN NULL;
    END IF;
    RETURN ARRAY[format('{"role":"assistant","content":%s}', CASE
        WHEN cardinality(blocks) = 0 THEN coalesce(payload -> 'content', 'null')::text
        ELSE turnlog.as_list(ARRAY(SELECT turnlog.clean_anthropic_block(b) FROM unnest(blocks) b)) END)];
END
$$;

-- sql/formats/anthropic/read.sql
CREATE TYPE turnlog.anthropic_fields AS (
    role text, type text, content json, tool_calls json, output_config json, text json, id text, input json,
    tool_use_id text, is_error json, status text, thinking json, signature json, data json
);

CREATE FUNCTION turnlog.is_anthropic(source json) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN source -> 'stop_reason' IS NOT NULL OR source ->> 'type' IN (
    'tool_use', 'tool_result', 'server_tool_use', 'thinking', 'redacted_thinking', 'image', 'document');

CREATE FUNCTION turnlog.read_anthropic_media(type text, block json) RETURNS turnlog.media[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    source json := block -> 'source';
BEGIN
    RETURN turnlog.new_media(CASE WHEN type = 'image' THEN 'image' ELSE 'file' END,
        CASE WHEN source ->> 'type' = 'base64'
            THEN format('data:%s;base64,%s', source ->> 'media_type', source ->> 'data')
            ELSE source ->> 'url' END,
        coalesce(source ->> 'file_id', block ->> 'file_id'), 'anthropic', block ->> 'title',
        CASE source ->> 'type'
            WHEN 'text' THEN source ->> 'data'
            WHEN 'content' THEN turnlog.joined_text(turnlog.read_anthropic_blocks('user', source -> 'content'))
        END);
END
$$;

CREATE FUNCTION turnlog.read_anthropic_result(b turnlog.anthropic_fields, block json) RETURNS turnlog.part
LANGUAGE plpgsql STABLE AS $$
DECLARE
    result turnlog.part := turnlog.new_part('tool', 'result',
        CASE WHEN b.status = 'running' THEN '?' ELSE 'r' END, block,
        id => coalesce(b.tool_use_id, ''), variant => CASE WHEN b.status = 'running' THEN 'interim' END,
        is_error => b.is_error::text = 'true');
    inside turnlog.part[];
    stored text := coalesce((block -> 'content')::text, '""');
    content text := stored;
BEGIN
    IF json_typeof(b.content) = 'string' THEN
        result.text := b.content #>> '{}';
    ELSIF turnlog.is_block_list(b.content) THEN
        inside := turnlog.read_anthropic_blocks('user', b.content);
        result.text := turnlog.joined_text(inside);
        result.media := turnlog.all_media(inside);
        IF EXISTS (SELECT FROM unnest(inside) p WHERE p.mark = '!') THEN
            content := turnlog.as_list(ARRAY(SELECT p.raw::text FROM unnest(inside) p WHERE p.mark <> '!'));
        END IF;
    ELSE
        result.text := b.content::text;
        content := to_json(coalesce(result.text, ''));
    END IF;
    IF result.is_error AND content IN ('""', '[]') THEN
        content := to_json(turnlog.no_text());
    END IF;
    IF content <> stored OR json_typeof(block -> 'tool_use_id') IS DISTINCT FROM 'string' THEN
        result.mark := '!';
        result.raw := turnlog.with_keys(block, format('{"content":%s}', content));
    END IF;
    RETURN result;
END
$$;

CREATE FUNCTION turnlog.read_anthropic_block(role text, block json) RETURNS turnlog.part
LANGUAGE plpgsql STABLE AS $$
DECLARE
    type text := turnlog.block_type('anthropic', block);
    b turnlog.anthropic_fields := json_populate_record(NULL::turnlog.anthropic_fields, block);
BEGIN
    IF type = 'text' THEN
        RETURN turnlog.read_anthropic_text(role, block, turnlog.required_string('anthropic', block, 'text'));
    ELSIF type = 'tool_result' AND role = 'user' THEN
        RETURN turnlog.read_anthropic_result(b, block);
    ELSIF type = 'tool_use' AND role = 'assistant' THEN
        RETURN turnlog.new_part(role, 'call',
            CASE WHEN json_typeof(b.input) = 'object' AND json_typeof(block -> 'id') = 'string' THEN 'c' ELSE '!' END,
            block, coalesce(b.input #>> '{}', '{}'), coalesce(b.id, ''),
            turnlog.required_string('anthropic', block, 'name'));
    ELSIF type IN ('thinking', 'redacted_thinking') AND role = 'assistant' THEN
        RETURN turnlog.new_part(role, 'reasoning', CASE
            WHEN type = 'thinking' AND b.signature::text LIKE '"_%"' AND json_typeof(b.thinking) = 'string' THEN 'K'
            WHEN type <> 'thinking' AND b.data::text LIKE '"_%"' THEN 'K'
            ELSE '!' END, block, b.thinking #>> '{}');
    ELSIF type IN ('tool_result', 'tool_use', 'thinking', 'redacted_thinking') THEN
        PERFORM turnlog.refuse_message('anthropic', NULL, format('a %s message cannot hold a %s block', role, type));
    ELSIF type IN ('image', 'document', 'container_upload') THEN
        RETURN turnlog.new_part(role, 'media', turnlog.role_mark(role), block,
            media => turnlog.read_anthropic_media(type, block));
    ELSIF type IN ('server_tool_use', 'mcp_tool_use') THEN
        RETURN turnlog.new_part(role,
            CASE WHEN json_typeof(block -> 'id') = 'string' AND turnlog.accepts_call_id('anthropic', b.id, true)
                THEN 'hosted_call' ELSE 'void' END,
            '?', block, id => b.id, item_id => b.id);
    ELSIF type LIKE '%\_tool\_result' THEN
        RETURN turnlog.new_part(role, 'hosted_result', '?', block,
            id => CASE WHEN json_typeof(block -> 'tool_use_id') = 'string' THEN b.tool_use_id END);
    END IF;
    PERFORM turnlog.refuse_message('anthropic', block);
    RETURN turnlog.new_part(role, 'opaque', turnlog.role_mark(role), block);
END
$$;

CREATE FUNCTION turnlog.read_anthropic_text(role text, block json, words text) RETURNS turnlog.part
LANGUAGE sql IMMUTABLE
RETURN turnlog.new_part(role, 'text', CASE
    WHEN words = '' THEN '!'
    WHEN role = 'assistant' AND strpos(turnlog.whitespace(), right(words, 1)) > 0 THEN 'w'
    ELSE turnlog.role_mark(role) END, block, words);

CREATE FUNCTION turnlog.read_anthropic_blocks(role text, content json) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    block json;
    part turnlog.part;
    previous turnlog.part;
    parts turnlog.part[] := '{}';
BEGIN
    IF json_typeof(content) = 'string' THEN
        RETURN ARRAY[turnlog.read_anthropic_text(role, block, content #>> '{}')];
    END IF;
    FOREACH block IN ARRAY turnlog.elements(content) LOOP
        part := turnlog.read_anthropic_block(role, block);
        -- A hosted call with its result right behind it needs no repair.
        IF part.kind = 'hosted_result' AND previous.kind = 'hosted_call'
           AND previous.id = part.id AND role = 'assistant' THEN
            previous.mark := 'A';
            part.mark := 'A';
            parts[cardinality(parts)] := previous;
        END IF;
        parts := parts || part;
        previous := part;
    END LOOP;
    RETURN parts;
END
$$;

CREATE FUNCTION turnlog.read_anthropic(message json) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    m turnlog.anthropic_fields := json_populate_record(NULL::turnlog.anthropic_fields, message);
    parts turnlog.part[];
    part turnlog.part;
BEGIN
    IF m.role IS NULL OR m.role NOT IN ('user', 'assistant', 'system') OR m.tool_calls IS NOT NULL THEN
        PERFORM turnlog.refuse_message('anthropic', message, '"role" must be system, user or assistant');
    ELSIF m.role = 'system' AND m.output_config::text ~ '^\{\s*"'
       AND coalesce(m.content::text, '""') IN ('""', '[]') THEN
        RETURN ARRAY[turnlog.new_part('system', 'opaque', '?')];
    ELSIF coalesce(json_typeof(m.content), '') NOT IN ('string', 'array') THEN
        PERFORM turnlog.refuse_message('anthropic', NULL, '"content" must be a string or a list');
    END IF;
    parts := turnlog.read_anthropic_blocks(m.role, m.content);
    part := coalesce(parts[1], turnlog.new_part(m.role, 'text', '!'));
    IF part.kind = 'text' AND turnlog.is_blank(part.text) AND turnlog.is_blank(turnlog.joined_text(parts))
       AND NOT EXISTS (SELECT FROM unnest(parts) p WHERE p.kind <> 'text') THEN
        part.mark := '!';
        parts[1] := part;
    ELSIF m.role = 'system' AND part.mark <> '!' THEN
        part.mark := '?';
        parts[1] := part;
    END IF;
    RETURN parts;
END
$$;

-- sql/formats/anthropic/marks.sql
-- Counts the cache marks of a message or block, those inside a tool result too, and removes the oldest of them.
CREATE FUNCTION turnlog.strip_anthropic_marks(source json, oldest int, OUT stripped text, OUT seen int)
LANGUAGE plpgsql STABLE AS $$
DECLARE
    block json;
    inside record;
    blocks text[];
BEGIN
    stripped := source::text;
    seen := 0;
    IF strpos(stripped, '"cache_control"') = 0 THEN
        RETURN;
    END IF;
    FOREACH block IN ARRAY turnlog.elements(source -> 'content') LOOP
        inside := turnlog.strip_anthropic_marks(block, oldest - seen);
        blocks := blocks || inside.stripped;
        seen := seen + inside.seen;
    END LOOP;
    IF seen > 0 AND oldest > 0 THEN
        stripped := turnlog.with_keys(source, format('{"content":%s}', turnlog.as_list(blocks)));
    END IF;
    IF source ->> 'cache_control' IS NOT NULL THEN
        seen := seen + 1;
        IF seen <= oldest THEN
            stripped := turnlog.with_keys(stripped::json, '{}', '{cache_control}');
        END IF;
    END IF;
END
$$;

-- sql/formats/anthropic/arrange.sql
-- Leaves out empty blocks, unsigned thinking, blank replies, and hosted calls that can no longer get their result.
CREATE FUNCTION turnlog.anthropic_sendable(parts turnlog.part[], at_end boolean) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    one turnlog.part;
    doubtful boolean := false;
BEGIN
    FOREACH one IN ARRAY parts LOOP
        doubtful := doubtful OR one.kind IN ('hosted_call', 'hosted_result', 'reasoning')
            OR one.kind = 'text' AND turnlog.is_blank(one.text);
    END LOOP;
    IF NOT doubtful THEN
        RETURN parts;
    END IF;
    RETURN ARRAY(
        WITH numbered AS (
            SELECT p AS part, p.role, p.kind, p.id, p.text, p.mark, p.message, row_number() OVER in_order AS n,
                   -- A hosted call may stay open only while the user sends nothing but results.
                   count(*) FILTER (WHERE p.role IN ('user', 'system')) OVER in_order AS stretch
            FROM unnest(parts) p WINDOW in_order AS (ROWS UNBOUNDED PRECEDING)
        ), judged AS (
            SELECT *, max(stretch) OVER () AS last_stretch,
                   min(n) FILTER (WHERE kind = 'hosted_call') OVER exchange AS call_n,
                   min(n) FILTER (WHERE kind = 'hosted_result') OVER exchange AS result_n
            FROM numbered WINDOW exchange AS (PARTITION BY stretch, id)
        ), kept AS (
            SELECT *, bool_or(kind NOT IN ('text', 'reasoning') OR kind = 'text' AND NOT turnlog.is_blank(text))
                          OVER (PARTITION BY message, role) AS has_substance
            FROM judged
            WHERE CASE kind
                WHEN 'hosted_call' THEN n = call_n AND coalesce(result_n > n, at_end AND stretch = last_stretch)
                WHEN 'hosted_result' THEN n = result_n AND call_n < n
                WHEN 'reasoning' THEN mark = 'K'
                ELSE true END
        )
        SELECT part FROM kept
        WHERE kind <> 'text' OR (has_substance AND text <> '') OR (role = 'user' AND NOT has_substance)
        ORDER BY n);
END
$$;

-- Turn 0's instructions become the top-level "system". A later one stays only between a user turn and a reply or the
-- end. Where it cannot, it is sent as user text; a native one that no reply follows is left out.
CREATE FUNCTION turnlog.anthropic_instructions(parts turnlog.part[], turn_no int, at_end boolean) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    part turnlog.part;
    instruction turnlog.part;
    run turnlog.part[] := '{}';
    after_user boolean := false;
    replied boolean;
    preamble turnlog.part[] := '{}';
    placed turnlog.part[] := '{}';
BEGIN
    IF NOT turnlog.has_any(parts, 'system') THEN
        RETURN parts;
    END IF;
    FOREACH part IN ARRAY parts || turnlog.new_part(CASE WHEN at_end THEN 'end' ELSE 'user' END, 'void', '!') LOOP
        IF part.role = 'system' THEN
            run := run || part;
            CONTINUE;
        END IF;
        replied := part.role IN ('assistant', 'end') AND NOT EXISTS (SELECT FROM unnest(run) p WHERE p.item IS NULL);
        FOREACH instruction IN ARRAY run LOOP
            IF turn_no = 0 AND (instruction.kind = 'text' OR instruction.raw IS NOT NULL) THEN
                instruction.role := 'preamble';
                preamble := preamble || instruction;
                CONTINUE;
            ELSIF instruction.item IS NULL
               OR NOT (after_user AND replied OR instruction.kind = 'opaque' AND instruction.raw IS NULL) THEN
                CONTINUE WHEN instruction.kind <> 'text' OR instruction.item IS NOT NULL AND part.role <> 'assistant';
                instruction.role := 'user';
                instruction.changed := true;
            END IF;
            placed := placed || instruction;
        END LOOP;
        run := '{}';
        after_user := part.role IN ('user', 'tool') OR part.kind = 'hosted_result';
        placed := placed || part;
    END LOOP;
    RETURN preamble || trim_array(placed, 1);
END
$$;

-- A context that ends in a reply may not end in whitespace.
CREATE FUNCTION turnlog.anthropic_trimmed(parts turnlog.part[]) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    last turnlog.part := parts[cardinality(parts)];
BEGIN
    IF last.role = 'assistant' AND last.kind = 'text' AND last.text <> rtrim(last.text, turnlog.whitespace()) THEN
        last.text := rtrim(last.text, turnlog.whitespace());
        last.changed := true;
        RETURN CASE WHEN last.text = ''
            THEN turnlog.anthropic_trimmed(trim_array(parts, 1))
            ELSE trim_array(parts, 1) || last END;
    END IF;
    RETURN parts;
END
$$;

CREATE FUNCTION turnlog.arrange_anthropic(parts turnlog.part[], turn_no int, at_start boolean, at_end boolean)
RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    parts := turnlog.drop_stranded_reasoning(turnlog.anthropic_sendable(parts, at_end));
    parts := turnlog.anthropic_instructions(parts, turn_no, at_end);
    -- Some hosts need a user message first. A native history that has none is left as it is.
    IF at_start AND turnlog.has_any(parts, 'assistant') THEN
        IF (SELECT p.role = 'assistant' AND (p.item IS NULL OR turn_no > 0)
            FROM unnest(parts) p WHERE p.role <> 'preamble' LIMIT 1) THEN
            parts := turnlog.new_part('user', 'text', 'U') || parts;
        END IF;
    END IF;
    RETURN CASE WHEN at_end THEN turnlog.anthropic_trimmed(parts) ELSE parts END;
END
$$;

-- sql/formats/anthropic/write.sql
-- Anthropic takes only an object as a tool's input, so anything else is wrapped in one.
CREATE FUNCTION turnlog.anthropic_input(arguments text) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF turnlog.is_blank(arguments) THEN
        RETURN '{}';
    ELSIF NOT turnlog.nests_too_deep(arguments) AND turnlog.is_json_object(arguments) THEN
        RETURN turnlog.readable(arguments::json)::text;
    END IF;
    RETURN format('{"input":%s}', to_json(arguments));
END
$$;

-- The words of an inline text file. NULL if it is not UTF-8 in base64.
CREATE FUNCTION turnlog.inline_text(url text) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN convert_from(decode(substring(url FROM '^data:[^,]*;base64,(.*)'), 'base64'), 'UTF8');
EXCEPTION WHEN data_exception THEN
    RETURN NULL;
END
$$;

CREATE FUNCTION turnlog.write_anthropic_media(m turnlog.media) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    media_type text := replace(turnlog.media_type(m.url), 'image/jpg', 'image/jpeg');
    words text := CASE WHEN media_type LIKE 'text/%' THEN turnlog.inline_text(m.url) ELSE m.text END;
    source text := CASE
        WHEN words IS NOT NULL THEN format('{"type":"text","media_type":"text/plain","data":%s}', to_json(words))
        WHEN m.provider = 'anthropic' AND m.file_id IS NOT NULL
            THEN format('{"type":"file","file_id":%s}', to_json(m.file_id))
        WHEN media_type IS NULL THEN '{"type":"url","url":' || to_json(m.url)::text || '}'
        WHEN media_type IN ('image/jpeg', 'image/png', 'image/gif', 'image/webp', 'application/pdf')
             AND left(m.url, 200) ~ '^[^,]*;base64,'
            THEN format('{"type":"base64","media_type":"%s","data":%s}',
                media_type, to_json(substr(m.url, strpos(m.url, ',') + 1)))
    END;
BEGIN
    RETURN CASE
        WHEN media_type LIKE 'image/%' OR m.type = 'image' THEN '{"type":"image","source":' || source || '}'
        WHEN m.type = 'file'
            THEN '{"type":"document","source":' || source || coalesce(',"title":' || to_json(m.name)::text, '') || '}'
    END;
END
$$;

CREATE FUNCTION turnlog.write_anthropic_result(part turnlog.part) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    words text := to_json(coalesce(nullif(part.text, ''), CASE WHEN part.is_error THEN turnlog.no_text() END));
    blocks text[];
BEGIN
    IF part.raw IS NOT NULL THEN
        RETURN turnlog.with_keys(part.raw, format('{"tool_use_id":%s}', to_json(part.id)));
    ELSIF part.media IS NOT NULL THEN
        blocks := array_remove(ARRAY(SELECT turnlog.write_anthropic_media(m) FROM unnest(part.media) m), NULL);
    END IF;
    RETURN format('{"type":"tool_result","tool_use_id":%s,"content":%s%s}', to_json(part.id),
        CASE WHEN blocks <> '{}'
            THEN turnlog.as_list(('{"type":"text","text":' || words || '}') || blocks)
            ELSE coalesce(words, '""') END,
        CASE WHEN part.is_error THEN ',"is_error":true' END);
END
$$;

CREATE FUNCTION turnlog.write_anthropic(parts turnlog.part[], original json) RETURNS text[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    part turnlog.part;
    block text;
    blocks text[] := '{}';
    has_substance boolean := false;
    words text;
BEGIN
    FOREACH part IN ARRAY parts LOOP
        block := CASE
            WHEN part.raw IS NOT NULL AND part.changed IS NOT TRUE THEN part.raw::text
            WHEN part.kind = 'text' THEN CASE WHEN part.text <> ''
                THEN turnlog.with_keys(part.raw, format('{"type":"text","text":%s}', to_json(part.text))) END
            WHEN part.kind = 'call' THEN turnlog.with_keys(part.raw,
                format('{"type":"tool_use","id":%s,"name":%s,"input":%s}',
                    to_json(part.id), to_json(part.name), turnlog.anthropic_input(part.text)))
            WHEN part.kind = 'result' THEN turnlog.write_anthropic_result(part)
            ELSE coalesce(part.raw::text,
                CASE WHEN part.role = 'user' THEN turnlog.write_anthropic_media(part.media[1]) END)
        END;
        CONTINUE WHEN block IS NULL;
        blocks := blocks || block;
        has_substance := has_substance OR part.kind <> 'text' OR NOT turnlog.is_blank(part.text);
        words := CASE WHEN cardinality(blocks) = 1 AND part.kind = 'text' AND part.raw IS NULL THEN part.text END;
    END LOOP;
    IF NOT has_substance AND part.role <> 'user' THEN
        RETURN '{}';
    END IF;
    RETURN ARRAY[turnlog.with_keys(original, format('{"role":"%s","content":%s}',
        CASE part.role WHEN 'tool' THEN 'user' WHEN 'preamble' THEN 'system' ELSE part.role END,
        coalesce(to_json(CASE WHEN has_substance THEN words ELSE turnlog.no_text() END)::text,
                 turnlog.as_list(blocks))))];
END
$$;

-- One system message gives its content as it is. Several are joined as blocks.
CREATE FUNCTION turnlog.write_anthropic_system(messages text[]) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    contents json[] := ARRAY(SELECT turnlog.readable(message::json) -> 'content' FROM unnest(messages) AS message);
BEGIN
    IF cardinality(messages) = 1 THEN
        RETURN contents[1]::text;
    END IF;
    RETURN turnlog.as_list(ARRAY(
        SELECT unnest(CASE WHEN json_typeof(content) = 'string' THEN ARRAY[format('{"type":"text","text":%s}', content)]
                           ELSE turnlog.elements(content)::text[] END)
        FROM unnest(contents) AS content));
END
$$;

-- sql/formats/dispatch.sql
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

-- sql/formats/read_message.sql
-- What admission and the projection need to know of one message event.
CREATE TYPE turnlog.reading AS (
    parts        turnlog.part[],
    role         text,
    shape        text,
    has_ids      boolean,
    text         text, -- NULL if the message makes no transcript row
    attachments  json,
    interactions json
);

CREATE FUNCTION turnlog.attachments_of(parts turnlog.part[]) RETURNS json
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        SELECT json_strip_nulls(json_agg(json_build_object(
            'type', m.type, 'name', m.name, 'media_type', turnlog.media_type(m.url), 'file_id', m.file_id,
            'url', CASE WHEN NOT starts_with(lower(left(m.url, 5)), 'data:') THEN m.url END)))
        FROM unnest(turnlog.all_media(parts)) m);
END
$$;

-- wire holds request items separated by commas, with no brackets around them.
CREATE FUNCTION turnlog.read_items(format text, wire text) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    list json := turnlog.readable(('[' || wire || ']')::json);
    item json;
    parts turnlog.part[] := '{}';
BEGIN
    FOREACH item IN ARRAY turnlog.elements(list) LOOP
        parts := parts || turnlog.read_item(format, item);
    END LOOP;
    RETURN parts;
END
$$;

CREATE FUNCTION turnlog.read_message(format text, data json, wire text, meta json) RETURNS turnlog.reading
LANGUAGE plpgsql STABLE AS $$
DECLARE
    said turnlog.reading;
    part turnlog.part;
    speaks boolean;
    has_media boolean;
BEGIN
    IF wire IS NULL THEN
        data := turnlog.readable(data);
        said.parts := turnlog.read_item(format, data);
    ELSE
        said := ROW(turnlog.read_items(format, wire), CASE WHEN wire = '' THEN 'assistant' END,
                    CASE WHEN wire = '' THEN '?' END, NULL, NULL, NULL, NULL)::turnlog.reading;
    END IF;
    FOREACH part IN ARRAY said.parts LOOP
        said.role := CASE WHEN said.role IN ('assistant', 'tool') THEN said.role ELSE part.role END;
        said.shape := concat(said.shape, part.mark);
        IF coalesce(part.id, part.item_id) IS NOT NULL THEN
            said.has_ids := true;
        END IF;
        IF part.kind = 'media' THEN
            has_media := true;
        ELSIF part.kind = 'text' AND part.text IS NOT NULL THEN
            speaks := true;
        END IF;
    END LOOP;
    IF said.role = 'user' OR (speaks OR has_media) AND said.role <> 'system' THEN
        said.text := coalesce(
            CASE WHEN cardinality(said.parts) = 1 THEN part.text ELSE turnlog.joined_text(said.parts) END, '');
        IF has_media THEN
            said.attachments := turnlog.attachments_of(said.parts);
        END IF;
    END IF;
    IF meta IS NOT NULL THEN
        said := turnlog.with_meta(said, turnlog.readable(meta));
    END IF;
    IF said.role <> 'user' AND said.text IS NOT NULL THEN
        IF turnlog.is_blank(said.text) AND coalesce(said.attachments, said.interactions) IS NULL THEN
            said.text := NULL;
        END IF;
    END IF;
    RETURN said;
END
$$;

-- Applies meta's audience, attachments and interactions. A message for the model alone makes no transcript row.
CREATE FUNCTION turnlog.with_meta(said turnlog.reading, meta json) RETURNS turnlog.reading
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    IF meta ->> 'audience' = 'model' THEN
        said.role := CASE WHEN said.role = 'tool' THEN 'tool' ELSE 'system' END;
        said.text := NULL;
    END IF;
    IF said.text IS NOT NULL THEN
        said.attachments := coalesce(
            CASE WHEN meta ->> 'attachments' <> '[]' THEN meta -> 'attachments' END, said.attachments);
        said.interactions := CASE WHEN meta ->> 'interactions' <> '[]' THEN meta -> 'interactions' END;
    END IF;
    RETURN said;
END
$$;

-- sql/log/lookups.sql
CREATE FUNCTION turnlog.event_at(task text, at_seq int) RETURNS turnlog.trace_events
LANGUAGE plpgsql STABLE AS $$
DECLARE
    event turnlog.trace_events;
BEGIN
    SELECT e.* INTO event FROM turnlog.trace_events e WHERE e.task_id = task AND e.seq = at_seq;
    RETURN event;
END
$$;

-- What the next event needs to know of the last one.
CREATE TYPE turnlog.tail AS (seq int, turn_no int, turn_id text, opener_seq int);

CREATE FUNCTION turnlog.tail_of(task text) RETURNS turnlog.tail
LANGUAGE plpgsql STABLE AS $$
DECLARE
    tail turnlog.tail;
BEGIN
    SELECT e.seq, e.turn_no, e.turn_id, e.opener_seq INTO tail
    FROM turnlog.trace_events e WHERE e.task_id = task ORDER BY e.seq DESC LIMIT 1;
    RETURN tail;
END
$$;

-- Not a SQL body: Citus takes one that selects a field of another function's result for a circular dependency.
CREATE FUNCTION turnlog.last_seq(task text) RETURNS int
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN coalesce((turnlog.tail_of(task)).seq, 0);
END
$$;

CREATE FUNCTION turnlog.row_at(task text, at_position bigint) RETURNS turnlog.transcript
LANGUAGE plpgsql STABLE AS $$
DECLARE
    line turnlog.transcript;
BEGIN
    SELECT t.* INTO line FROM turnlog.transcript t WHERE t.task_id = task AND t.position = at_position;
    RETURN line;
END
$$;

-- The turn's last assistant row, if no message has completed it. Only that one can be streaming.
CREATE FUNCTION turnlog.last_stream(task text, in_turn int) RETURNS turnlog.transcript
LANGUAGE plpgsql STABLE AS $$
DECLARE
    line turnlog.transcript;
BEGIN
    SELECT t.* INTO line FROM turnlog.transcript t
    WHERE t.task_id = task
      AND t.position > turnlog.position_of(in_turn) AND t.position < turnlog.position_of(in_turn + 1)
      AND t.role = 'assistant'
    ORDER BY t.position DESC LIMIT 1;
    RETURN CASE WHEN line.message_seq IS NULL THEN line END;
END
$$;

CREATE FUNCTION turnlog.last_turn_no(task text) RETURNS int
LANGUAGE plpgsql STABLE AS $$
DECLARE
    last int;
BEGIN
    SELECT t.turn_no INTO last FROM turnlog.transcript t WHERE t.task_id = task ORDER BY t.position DESC LIMIT 1;
    RETURN coalesce(last, 0);
END
$$;

-- A turn is its opener's row. Turn 0 has no opener, and no row until it ends.
CREATE FUNCTION turnlog.turn_at(task text, turn_no int) RETURNS turnlog.transcript
LANGUAGE plpgsql STABLE AS $$
DECLARE
    turn turnlog.transcript := turnlog.row_at(task, turnlog.position_of(turn_no));
BEGIN
    IF turn.task_id IS NULL AND turn_no = 0 THEN
        turn.task_id := task;
        turn.seq := 0;
        turn.turn_no := 0;
        turn.turn_id := '~0';
    END IF;
    RETURN turn;
END
$$;

CREATE FUNCTION turnlog.turn_named(task text, name text) RETURNS turnlog.transcript
LANGUAGE plpgsql STABLE AS $$
DECLARE
    turn turnlog.transcript;
BEGIN
    IF name = '~0' THEN
        RETURN turnlog.turn_at(task, 0);
    END IF;
    SELECT t.* INTO turn FROM turnlog.transcript t
    WHERE t.task_id = task AND t.role = 'user' AND t.turn_id BETWEEN name AND name AND t.kind <> 'message'
    ORDER BY t.turn_id;
    RETURN turn;
END
$$;

CREATE FUNCTION turnlog.required_turn(task text, name text) RETURNS turnlog.transcript
LANGUAGE plpgsql STABLE AS $$
DECLARE
    turn turnlog.transcript := turnlog.turn_named(task, name);
BEGIN
    IF name IS NULL THEN
        PERFORM turnlog.refuse('invalid_input', 'this event must name its turn');
    ELSIF turn.task_id IS NULL THEN
        PERFORM turnlog.refuse('not_found', format('task %s has no turn %s', task, left(name, 512)));
    END IF;
    RETURN turn;
END
$$;

-- The turn that an event joins: the one it names, else its attempt's, else the claimed one, else the latest begun.
-- While one turn simply goes on, the last event says all there is to know of it. Such a turn has the kind "current".
CREATE FUNCTION turnlog.joined_turn(task text, name text, attempt int, live_turn int, tail turnlog.tail)
RETURNS turnlog.transcript
LANGUAGE plpgsql STABLE AS $$
DECLARE
    turn turnlog.transcript;
BEGIN
    IF tail.opener_seq IS NOT NULL AND attempt IS NULL AND coalesce(name = tail.turn_id, true) THEN
        turn.task_id := task;
        turn.seq := tail.opener_seq;
        turn.turn_no := tail.turn_no;
        turn.turn_id := tail.turn_id;
        turn.kind := 'current';
        RETURN turn;
    ELSIF name IS NOT NULL THEN
        RETURN turnlog.required_turn(task, name);
    ELSIF attempt IS NOT NULL OR live_turn IS NOT NULL THEN
        turn := turnlog.turn_at(task, coalesce(live_turn, 0));
        IF attempt <> coalesce(turn.attempt, 0) THEN
            RETURN turnlog.turn_at(task, coalesce((turnlog.event_at(task, attempt)).turn_no, turn.turn_no));
        END IF;
        RETURN turn;
    END IF;
    SELECT t.* INTO turn FROM turnlog.transcript t
    WHERE t.task_id = task AND turnlog.is_opener(t.position) AND t.status <> 'rewound'
      AND t.delivery_status IS DISTINCT FROM 'pending'
    ORDER BY t.position DESC LIMIT 1;
    IF NOT FOUND THEN
        turn := turnlog.turn_at(task, 0);
    END IF;
    IF turn.ending IS NULL AND turn.delivery_status IS NULL THEN
        turn.kind := 'current';
    END IF;
    RETURN turn;
END
$$;

-- sql/log/on_event.sql
-- The one write path: admit the event (lock, retry check, rules, stamps), then project it.
-- It runs BEFORE each row, so that row two of an INSERT sees what row one did. A retry inserts nothing.
CREATE FUNCTION turnlog.on_event() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    e turnlog.trace_events := NEW; -- on Citus, NEW has a shard's row type
    head turnlog.task_heads;
    tail turnlog.tail;
    said turnlog.reading;
    admitted turnlog.trace_events;
    payload text := e.data;
    is_message boolean := e.event_type = 'message';
BEGIN
    IF (turnlog.are_plain_ids(e.task_id, e.event_type, e.tenant, e.event_id, e.turn_id)
        AND turnlog.is_plain_object(payload) AND e.seq IS NULL) IS NOT TRUE THEN
        IF e.copied THEN
            RETURN e; -- fork's copies were admitted once already
        END IF;
        e := turnlog.checked(e);
    ELSIF e.meta IS NOT NULL THEN
        IF NOT turnlog.is_plain_object(e.meta::text) THEN
            e := turnlog.checked(e);
        END IF;
    END IF;
    IF is_message THEN
        e.format := coalesce(e.format, 'openai_chat');
        IF turnlog.may_need_stamps(e.format, payload) THEN
            e := turnlog.stamp_wire(e);
        END IF;
        said := turnlog.read_message(e.format, e.data, e.wire, e.meta);
    END IF;

    head := turnlog.lock_task(e.task_id, e.tenant);
    IF e.event_id IS NOT NULL OR e.turn_id IS NOT NULL AND said.role = 'user' THEN
        IF turnlog.is_retry(e, said.role = 'user') THEN
            RETURN NULL;
        END IF;
    END IF;
    tail := turnlog.tail_of(e.task_id);
    e.seq := coalesce(tail.seq + 1, 1);
    e.nonce := random() * 2e9;
    e.created_at := coalesce(e.created_at, clock_timestamp());
    IF is_message THEN
        e := turnlog.admit_message(e, said, head.live_turn, tail);
    ELSE
        admitted := turnlog.admit_other(e, head.live_turn, tail);
        IF admitted.seq IS NULL THEN
            RETURN NULL;
        END IF;
        e := admitted;
    END IF;
    IF e.expected_seq <> e.seq - 1 THEN
        PERFORM turnlog.refuse('seq_mismatch',
            format('task %s is at seq %s, not %s', e.task_id, e.seq - 1, e.expected_seq));
    END IF;

    head := turnlog.project(e, said, head);
    RETURN e;
END
$$;

CREATE TRIGGER admit_and_project BEFORE INSERT ON turnlog.trace_events
    FOR EACH ROW EXECUTE FUNCTION turnlog.on_event();

COMMENT ON TRIGGER admit_and_project ON turnlog.trace_events IS
    'Holds every rule. Do not ENABLE ALWAYS: a replica receives the projections ready-made.';

-- sql/log/check_event.sql
CREATE FUNCTION turnlog.check_id(name text, id text) RETURNS void
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF coalesce(id, '') = '' THEN
        PERFORM turnlog.refuse('invalid_input', format('%s must not be empty', name));
    ELSIF octet_length(id) > 512 THEN
        PERFORM turnlog.refuse('too_large', format('%s is longer than 512 bytes', name));
    END IF;
END
$$;

CREATE FUNCTION turnlog.check_payload(name text, payload json, any_json boolean) RETURNS void
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF octet_length(payload::text) > 64 * 1024 * 1024 THEN
        PERFORM turnlog.refuse('too_large', format('%s is larger than 64 MiB', name));
    ELSIF NOT any_json AND json_typeof(payload) <> 'object' THEN
        PERFORM turnlog.refuse('invalid_input', format('%s must be a JSON object, not %s', name, json_typeof(payload)));
    ELSIF turnlog.nests_too_deep(payload::text) THEN
        PERFORM turnlog.refuse('too_large', format('%s nests more than 200 levels deep', name));
    END IF;
END
$$;

-- Fills in defaults, and refuses what can be refused before the task's lock is taken.
CREATE FUNCTION turnlog.checked(e turnlog.trace_events) RETURNS turnlog.trace_events
LANGUAGE plpgsql STABLE AS $$
BEGIN
    e.tenant := turnlog.current_tenant(e.tenant);
    e.data := coalesce(e.data, '{}');
    e.meta := CASE WHEN json_typeof(e.meta) <> 'null' THEN e.meta END;
    PERFORM turnlog.check_id(name, id) FROM (VALUES
        ('task_id', coalesce(e.task_id, '')), ('event_type', coalesce(e.event_type, '')),
        ('tenant', nullif(e.tenant, '')), ('event_id', e.event_id), ('turn_id', e.turn_id)
    ) AS ids (name, id) WHERE id IS NOT NULL;
    PERFORM turnlog.check_payload(CASE e.event_type WHEN 'message' THEN 'a message' ELSE 'data' END,
                                  e.data, e.event_type LIKE 'trace.%'),
            turnlog.check_payload('meta', e.meta, false);
    IF e.seq IS NOT NULL THEN
        PERFORM turnlog.refuse('invalid_input',
            'seq is given by turnlog; to restore data, load it with triggers disabled');
    END IF;
    RETURN e;
END
$$;

-- These two tests pass for nearly every event, and then turnlog.checked would do nothing. PL/pgSQL prepares each
-- expression that it reaches anew in every transaction, so on the write path a cheap test stands before whatever
-- is seldom needed.
CREATE FUNCTION turnlog.is_plain_object(payload text) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN ascii(payload) = ascii('{') AND octet_length(payload) < 1000000 AND turnlog.brackets(payload) < 200;

CREATE FUNCTION turnlog.are_plain_ids(task_id text, event_type text, tenant text, event_id text, turn_id text)
RETURNS boolean
LANGUAGE sql STABLE
RETURN num_nulls(task_id, event_type, tenant) = 0
   AND array_position(ARRAY[task_id, event_type, event_id, turn_id], '') IS NULL
   AND octet_length(concat(task_id, event_type, tenant, event_id, turn_id)) <= 512;

-- sql/log/lock_task.sql
-- Lock order: a task's head, then its other rows. Whoever writes two tasks in one transaction takes them in one order.
--
-- The head is updated, not just locked, so that a REPEATABLE READ caller who lost the race gets 40001. That happens
-- once a transaction, because each further version of the row would slow the next event down.
-- A NULL tenant is for the admin functions, which cross tenants and create nothing.
CREATE FUNCTION turnlog.lock_task(task text, for_tenant text) RETURNS turnlog.task_heads
LANGUAGE plpgsql AS $$
DECLARE
    head turnlog.task_heads;
    has_written boolean := pg_current_xact_id_if_assigned() IS NOT NULL; -- before the next line assigns one
    xact xid8 := pg_current_xact_id();
    began timestamptz := now();
BEGIN
    IF has_written THEN
        SELECT h.* INTO head FROM turnlog.task_heads h
        WHERE h.task_id = task AND h.locked_by = xact AND h.locked_at = began;
    END IF;
    WHILE head.task_id IS NULL LOOP
        UPDATE turnlog.task_heads h SET locked_by = xact, locked_at = began WHERE h.task_id = task
        RETURNING h.* INTO head;
        EXIT WHEN FOUND OR for_tenant IS NULL;
        INSERT INTO turnlog.task_heads AS h (task_id, tenant, locked_by, locked_at)
        VALUES (task, for_tenant, xact, began)
        ON CONFLICT DO NOTHING RETURNING h.* INTO head;
    END LOOP;
    IF head.tenant <> for_tenant THEN
        PERFORM turnlog.refuse('other_tenant', format('task %s belongs to another tenant', task));
    ELSIF head.erased AND for_tenant IS NOT NULL THEN
        PERFORM turnlog.refuse('task_erased', format('task %s was erased', task));
    END IF;
    RETURN head;
END
$$;

-- sql/log/retries.sql
-- Spacing and key order are not content, so a retry may come from another serialiser.
CREATE FUNCTION turnlog.digest(event_type text, format text, data json, meta json) RETURNS bytea
LANGUAGE plpgsql STABLE AS $$
DECLARE
    content json := json_build_array(event_type, format, data, meta, strpos(concat(data, meta), '\u0000') > 0);
BEGIN
    RETURN sha256(convert_to(turnlog.readable(content)::jsonb::text, 'UTF8'));
EXCEPTION WHEN numeric_value_out_of_range THEN
    RETURN sha256(convert_to(content::text, 'UTF8'));
END
$$;

CREATE FUNCTION turnlog.digest(e turnlog.trace_events) RETURNS bytea
LANGUAGE sql STABLE
RETURN coalesce((e).digest, turnlog.digest((e).event_type, (e).format, (e).data, (e).meta));

-- The stored event that holds a retry key: the event_id if that is taken, else the opener of the turn.
CREATE FUNCTION turnlog.keyed_event(task text, retry_key text, opened_turn text) RETURNS turnlog.trace_events
LANGUAGE plpgsql STABLE AS $$
DECLARE
    first turnlog.trace_events;
BEGIN
    IF retry_key IS NOT NULL THEN
        SELECT e.* INTO first FROM turnlog.trace_events e
        WHERE e.task_id = task AND e.event_id BETWEEN retry_key AND retry_key ORDER BY e.event_id;
    END IF;
    IF first.seq IS NULL AND opened_turn IS NOT NULL THEN
        first := turnlog.event_at(task, (turnlog.turn_named(task, opened_turn)).seq);
    END IF;
    RETURN first;
END
$$;

CREATE FUNCTION turnlog.require_same(first turnlog.trace_events, digest bytea, turn_id text) RETURNS void
LANGUAGE plpgsql STABLE AS $$
BEGIN
    -- A result and an edit go to the turn that they bear on, whichever they named. A batch's digest has its turn.
    IF turnlog.digest(first) <> digest
       OR turn_id <> first.turn_id AND first.answers IS NULL AND first.batch IS NULL
          AND first.event_type NOT IN ('retracted', 'rewound') THEN
        PERFORM turnlog.refuse('key_conflict',
            format('this event_id or turn_id was already used for other content, at seq %s of task %s',
                   first.seq, first.task_id));
    END IF;
END
$$;

CREATE FUNCTION turnlog.is_retry(e turnlog.trace_events, opens_turn boolean) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
DECLARE
    first turnlog.trace_events := turnlog.keyed_event(e.task_id, e.event_id, CASE WHEN opens_turn THEN e.turn_id END);
BEGIN
    IF first.seq IS NULL THEN
        RETURN false;
    END IF;
    PERFORM turnlog.require_same(first, turnlog.digest(e), e.turn_id);
    RETURN true;
END
$$;

-- sql/log/admit_message.sql
-- Stamps the request form of a message, if that is not the payload as it stands.
CREATE FUNCTION turnlog.stamp_wire(e turnlog.trace_events) RETURNS turnlog.trace_events
LANGUAGE plpgsql STABLE AS $$
DECLARE
    items text[] := turnlog.unwrap(e.format, e.data);
BEGIN
    IF items IS NOT NULL THEN
        e.wire := array_to_string(items, ',');
        e.items := nullif(cardinality(items), 1);
    ELSE
        e.wire := nullif(turnlog.without_lone_surrogates(e.data::text), e.data::text);
    END IF;
    e.marks := turnlog.count_marks(e.format, e.data);
    RETURN e;
END
$$;

CREATE FUNCTION turnlog.stamp_message_type(e turnlog.trace_events) RETURNS turnlog.trace_events
LANGUAGE plpgsql STABLE AS $$
BEGIN
    e.message_type := turnlog.readable(e.meta) ->> 'message_type';
    IF octet_length(e.message_type) > 512 THEN
        PERFORM turnlog.check_id('message_type', e.message_type);
    END IF;
    RETURN e;
END
$$;

CREATE FUNCTION turnlog.refuse_delivery() RETURNS void
LANGUAGE sql STABLE
RETURN turnlog.refuse('invalid_input',
    'only a user message that opens a turn can be submitted, with delivery ''pending''');

CREATE FUNCTION turnlog.open_turn(e turnlog.trace_events, live_turn int) RETURNS turnlog.trace_events
LANGUAGE plpgsql AS $$
BEGIN
    e.turn_no := turnlog.last_turn_no(e.task_id) + 1;
    IF e.turn_id ~ '^~[0-9]+$' AND e.turn_id <> '~' || e.turn_no THEN
        PERFORM turnlog.refuse('invalid_input',
            'a turn_id made of ~ and digits is one that turnlog gives; choose another');
    END IF;
    e.turn_id := coalesce(e.turn_id, '~' || e.turn_no);
    e.row_position := turnlog.position_of(e.turn_no);
    IF e.turn_no = turnlog.settler_of(greatest(e.turn_no - turnlog.block_size(), 0)) THEN
        e.block_hash := turnlog.settling_hash(e.task_id, e.format, e.turn_no);
    END IF;
    IF e.delivery IS NULL THEN
        e.opener_seq := CASE WHEN live_turn IS NULL THEN e.seq END;
    ELSIF e.delivery = 'pending' THEN
        e.due_at := clock_timestamp();
    ELSE
        PERFORM turnlog.refuse_delivery();
    END IF;
    RETURN e;
END
$$;

-- Only the assistant needs an open turn. A result of an open call needs nothing, because its effect happened.
CREATE FUNCTION turnlog.join_turn(e turnlog.trace_events, said turnlog.reading, live_turn int, tail turnlog.tail)
RETURNS turnlog.trace_events
LANGUAGE plpgsql AS $$
DECLARE
    turn turnlog.transcript := turnlog.joined_turn(e.task_id, e.turn_id, e.attempt, live_turn, tail);
BEGIN
    e.turn_no := turn.turn_no;
    e.opener_seq := CASE WHEN turn.kind = 'current' THEN turn.seq END;
    IF said.has_ids AND turn.status IS DISTINCT FROM 'rewound' THEN
        e := turnlog.index_ids(e, said.parts, turn);
        IF e.turn_no <> turn.turn_no THEN
            turn := turnlog.turn_at(e.task_id, e.turn_no);
            e.opener_seq := NULL;
        END IF;
    END IF;
    e.turn_id := turn.turn_id;
    IF num_nonnulls(turn.ending, turn.delivery_status, e.attempt) > 0 THEN
        IF e.role = 'assistant' OR e.role = 'system' AND e.attempt <> coalesce(turn.attempt, 0)
           OR e.answers IS NULL AND turn.ending IS NULL
              AND (e.attempt IS NOT NULL OR turnlog.is_live(turn.delivery_status)) THEN
            PERFORM turnlog.require_writer(turn, e.attempt);
        END IF;
    END IF;
    IF said.text IS NOT NULL AND turn.status IS DISTINCT FROM 'rewound' THEN
        e.row_position := turnlog.position_of(e.turn_no, e.seq);
    END IF;
    RETURN e;
END
$$;

-- The message takes over the stream's row. If the user spoke meanwhile, it takes that place in the context too.
-- After a guardrail has retracted the stream, the reply that it began stays hidden, and any other text is a new row.
CREATE FUNCTION turnlog.complete_stream(e turnlog.trace_events, stream turnlog.transcript, words text)
RETURNS turnlog.trace_events
LANGUAGE plpgsql STABLE AS $$
DECLARE
    hider turnlog.trace_events;
BEGIN
    IF stream.status = 'retracted' THEN
        SELECT d.hidden_at INTO hider.seq FROM turnlog.events_and_hiders d
        WHERE d.task_id = e.task_id AND d.seq = stream.seq;
        hider := turnlog.event_at(e.task_id, hider.seq);
        words := left(ltrim(turnlog.sanitised(words), turnlog.whitespace()), hider.text_range[2]);
        IF (hashtextextended(words, 0) = hider.text_hash) IS NOT TRUE THEN
            RETURN e;
        ELSIF (turnlog.event_at(e.task_id, stream.seq)).scrubbed THEN
            PERFORM turnlog.refuse('wrong_state', 'this reply was redacted while it was streaming');
        END IF;
        e.row_status := 'retracted';
        e.shape := e.shape || '!';
    ELSIF EXISTS (SELECT FROM turnlog.transcript t
                  WHERE t.task_id = e.task_id AND t.position > stream.position AND t.position < e.row_position) THEN
        e.target_seq := stream.seq;
        e.shape := e.shape || '?';
    END IF;
    e.row_position := stream.position;
    RETURN e;
END
$$;

CREATE FUNCTION turnlog.admit_message(e turnlog.trace_events, said turnlog.reading, live_turn int, tail turnlog.tail)
RETURNS turnlog.trace_events
LANGUAGE plpgsql AS $$
DECLARE
    stream turnlog.transcript;
BEGIN
    e.role := said.role;
    e.shape := said.shape;
    IF cardinality(said.parts) > 10001 THEN -- a Chat reply has one for its text besides its calls
        PERFORM turnlog.refuse_many_blocks();
    ELSIF said.role = 'user' THEN
        e := turnlog.open_turn(e, live_turn);
        IF said.has_ids THEN
            e := turnlog.index_ids(e, said.parts, NULL);
        END IF;
    ELSIF e.delivery IS NOT NULL THEN
        PERFORM turnlog.refuse_delivery();
    ELSE
        e := turnlog.join_turn(e, said, live_turn, tail);
    END IF;
    IF e.row_position IS NULL THEN
        RETURN e;
    END IF;
    e.row_status := 'complete';
    e.text_hash := hashtextextended(said.text, e.seq);
    IF strpos(said.text, U&'\FFFD') > 0 THEN
        -- The reader sees U+FFFD where the payload has NUL, and then the two texts only look equal.
        e.text_hash := e.text_hash # (strpos(e.data::text, '\u0000') > 0)::int;
    END IF;
    IF said.role = 'assistant' THEN
        stream := turnlog.last_stream(e.task_id, e.turn_no);
        IF stream.status IN ('streaming', 'retracted') AND stream.kind = 'message' THEN
            e := turnlog.complete_stream(e, stream, said.text);
        END IF;
        IF e.meta IS NOT NULL THEN
            e := turnlog.stamp_message_type(e);
        END IF;
    END IF;
    RETURN e;
END
$$;

-- sql/log/admit_other.sql
-- Everything but a message. Returns NULL if the event repeats what the log already says.
CREATE FUNCTION turnlog.admit_other(e turnlog.trace_events, live_turn int, tail turnlog.tail)
RETURNS turnlog.trace_events
LANGUAGE plpgsql AS $$
DECLARE
    turn turnlog.transcript;
    is_trace boolean := e.event_type LIKE 'trace._%';
BEGIN
    IF e.delivery IS NOT NULL THEN
        PERFORM turnlog.refuse_delivery();
    END IF;
    e.format := NULL;
    -- These need no attempt, but one that is given must be current.
    IF e.attempt IS NOT NULL
       AND e.event_type IN ('retracted', 'rewound', 'compacted', 'snapshot', 'task_described') THEN
        turn := turnlog.joined_turn(e.task_id, NULL, e.attempt, live_turn, tail);
        IF e.attempt <> coalesce(turn.attempt, 0) THEN
            PERFORM turnlog.refuse_attempt(turn, e.attempt);
        END IF;
    END IF;
    -- redacted and erased arrive with a stamp that only the schema's owner can set.
    IF e.event_type = 'retracted' OR e.event_type = 'redacted' AND e.target_seq IS NOT NULL THEN
        RETURN turnlog.admit_hiding(e);
    ELSIF e.event_type = 'rewound' THEN
        RETURN turnlog.admit_rewind(e);
    ELSIF e.event_type = 'delivery_claimed' THEN
        RETURN turnlog.admit_claim(e);
    END IF;
    -- A trace may name a turn that does not exist yet.
    turn := turnlog.joined_turn(e.task_id, CASE WHEN NOT is_trace THEN e.turn_id END, e.attempt, live_turn, tail);
    e.turn_no := turn.turn_no;
    IF turn.kind = 'current' AND (e.event_type = 'delta' OR is_trace AND e.turn_id IS NULL) THEN
        e.opener_seq := turn.seq;
    END IF;
    IF e.turn_id IS NULL AND e.attempt IS NULL AND live_turn IS NULL AND tail.opener_seq IS NULL AND NOT is_trace THEN
        PERFORM turnlog.require_obvious_turn(e);
    END IF;
    e.turn_id := coalesce(e.turn_id, turn.turn_id);
    CASE
        WHEN e.event_type = 'delta' THEN
            RETURN turnlog.admit_delta(e, turn);
        WHEN e.event_type IN ('turn_completed', 'turn_failed', 'turn_cancelled') THEN
            RETURN turnlog.admit_ending(e, turn);
        WHEN e.event_type IN ('delivery_renewed', 'delivery_dispatched', 'delivery_suspended',
                              'delivery_expired', 'delivery_requeued') THEN
            RETURN turnlog.admit_move(e, turn);
        WHEN e.event_type = 'compacted' THEN
            RETURN turnlog.admit_summary(e);
        WHEN e.event_type = 'snapshot' THEN
            RETURN turnlog.admit_snapshot(e);
        WHEN e.event_type = 'task_described' THEN
            PERFORM turnlog.check_id('owner', coalesce(turnlog.readable(e.data) ->> 'owner', 'x'));
        WHEN is_trace OR e.event_type = 'erased' AND e.target_seq IS NOT NULL THEN
            NULL;
        ELSE
            PERFORM turnlog.refuse('invalid_input',
                format('unknown event_type "%s"; your own must start with "trace."', left(e.event_type, 60)));
    END CASE;
    RETURN e;
END
$$;

-- sql/log/admit_delta.sql
-- The delta that a new one continues, if any. Each attempt starts afresh. After a message, so do reasoning and
-- a stream that has only been blank.
CREATE FUNCTION turnlog.previous_delta(turn turnlog.transcript, stream turnlog.transcript, of_text boolean)
RETURNS turnlog.trace_events
LANGUAGE plpgsql STABLE AS $$
DECLARE
    since int;
    delta turnlog.trace_events;
BEGIN
    IF NOT of_text OR stream.status = 'blank' THEN
        SELECT m.seq INTO since FROM turnlog.trace_events m
        WHERE m.task_id = turn.task_id AND m.turn_no = turn.turn_no AND m.shape <> '' ORDER BY m.seq DESC LIMIT 1;
    END IF;
    since := greatest(since, stream.seq, turn.attempt, 0);
    SELECT d.* INTO delta FROM turnlog.trace_events d
    WHERE d.task_id = turn.task_id AND d.turn_no = turn.turn_no AND d.seq >= since AND d.event_type = 'delta'
      AND d.text_range IS NOT NULL AND (d.row_position IS NOT NULL) = of_text
    ORDER BY d.seq DESC LIMIT 1;
    RETURN delta;
END
$$;

-- Stamps the stream that a delta belongs to, its range there, and any change to the stream's row.
CREATE FUNCTION turnlog.place_delta(
    e turnlog.trace_events, turn turnlog.transcript, of_text boolean, start int, words text
) RETURNS turnlog.trace_events
LANGUAGE plpgsql STABLE AS $$
DECLARE
    stream turnlog.transcript;
    previous turnlog.trace_events;
    streamed int;
    status text;
BEGIN
    IF of_text THEN
        stream := turnlog.last_stream(e.task_id, e.turn_no);
    END IF;
    -- What follows a retracted stream stays hidden with it, unless it starts over.
    IF NOT of_text OR stream.status IN ('streaming', 'blank')
       OR stream.status = 'retracted' AND start IS DISTINCT FROM 0 THEN
        previous := turnlog.previous_delta(turn, stream, of_text);
    END IF;
    streamed := coalesce(previous.text_range[2], 0);
    IF start > streamed THEN
        PERFORM turnlog.refuse('wrong_state',
            format('a delta at offset %s leaves a gap: %s characters have been streamed', start, streamed));
    ELSIF previous.seq IS NULL AND words = '' THEN
        RETURN e;
    END IF;
    e.target_seq := coalesce(previous.target_seq, e.seq);
    e.text_range := ARRAY[coalesce(start, streamed), coalesce(start, streamed) + length(words)];
    IF of_text THEN
        e.row_position := turnlog.position_of(e.turn_no, e.target_seq);
        -- The row is shown once it has more than whitespace.
        status := CASE
            WHEN previous.seq IS NOT NULL AND stream.status <> 'blank' AND e.text_range[1] > 0 THEN stream.status
            WHEN turnlog.is_blank(words) THEN 'blank' ELSE 'streaming' END;
        IF previous.seq IS NULL OR status <> stream.status OR e.message_type <> coalesce(stream.message_type, '') THEN
            e.row_status := status;
            e.shape := '';
        END IF;
    END IF;
    RETURN e;
END
$$;

CREATE FUNCTION turnlog.admit_delta(e turnlog.trace_events, turn turnlog.transcript) RETURNS turnlog.trace_events
LANGUAGE plpgsql AS $$
DECLARE
    data json := turnlog.readable(e.data);
    kind text := coalesce(data ->> 'kind', 'text');
BEGIN
    IF json_typeof(data -> 'text') IS DISTINCT FROM 'string' OR kind NOT IN ('text', 'reasoning') THEN
        PERFORM turnlog.refuse('invalid_input', 'a delta needs a "text" string, and its "kind" is text or reasoning');
    END IF;
    PERFORM turnlog.require_writer(turn, e.attempt);
    IF e.meta IS NOT NULL AND kind = 'text' THEN
        e := turnlog.stamp_message_type(e);
    END IF;
    RETURN turnlog.place_delta(e, turn, kind = 'text', turnlog.whole_number(data, 'offset'), data ->> 'text');
END
$$;

-- sql/log/admit_ending.sql
-- An event that names no turn is refused where the current turn is surely not the one meant: a stream whose turn was
-- rewound, and the ending of a first question that no worker has claimed yet.
CREATE FUNCTION turnlog.require_obvious_turn(e turnlog.trace_events) RETURNS void
LANGUAGE plpgsql STABLE AS $$
DECLARE
    last turnlog.transcript := turnlog.turn_at(e.task_id, turnlog.last_turn_no(e.task_id));
BEGIN
    IF e.event_type = 'delta' AND last.status = 'rewound' THEN
        PERFORM turnlog.refuse_ended(last);
    ELSIF e.event_type LIKE 'turn\_%' AND e.turn_no = 0 AND last.delivery_status = 'pending' THEN
        PERFORM turnlog.refuse('wrong_state',
            format('no turn of task %s has begun: name the pending one by its turn_id', e.task_id));
    END IF;
END
$$;

-- When a worker stops, what it streamed stays, marked. The next claim discards it.
CREATE FUNCTION turnlog.settle_stream(e turnlog.trace_events, was text, becomes text) RETURNS turnlog.trace_events
LANGUAGE plpgsql STABLE AS $$
DECLARE
    stream turnlog.transcript := turnlog.last_stream(e.task_id, e.turn_no);
BEGIN
    IF stream.status = was THEN
        e.row_position := stream.position;
        e.row_status := becomes;
    END IF;
    RETURN e;
END
$$;

CREATE FUNCTION turnlog.end_turn(e turnlog.trace_events, turn turnlog.transcript, ending text)
RETURNS turnlog.trace_events
LANGUAGE plpgsql STABLE AS $$
BEGIN
    e.ending := ending;
    e.delivery := CASE WHEN turn.delivery_status IS NOT NULL THEN ending END;
    e.shape := CASE WHEN ending = 'failed' THEN '!' END;
    RETURN turnlog.settle_stream(e, 'streaming', CASE WHEN ending = 'completed' THEN 'complete' ELSE 'interrupted' END);
END
$$;

-- Returns NULL for a retry. A cancel needs no attempt, and neither does the ending of a turn that nobody holds.
-- Only a dispatched turn may be ended after its lease, since nobody else will have been given it.
CREATE FUNCTION turnlog.admit_ending(e turnlog.trace_events, turn turnlog.transcript) RETURNS turnlog.trace_events
LANGUAGE plpgsql AS $$
DECLARE
    ending text := substr(e.event_type, length('turn_') + 1);
    first turnlog.trace_events;
BEGIN
    IF e.attempt <> coalesce(turn.attempt, 0) AND turn.ending IS DISTINCT FROM 'cancelled' THEN
        PERFORM turnlog.refuse_attempt(turn, e.attempt);
    ELSIF turn.ending IS NOT NULL THEN
        first := turnlog.event_at(e.task_id, turn.moved_seq);
        IF first.event_type <> e.event_type THEN
            PERFORM turnlog.refuse_ended(turn);
        END IF;
        PERFORM turnlog.require_same(first, turnlog.digest(e), e.turn_id);
        RETURN NULL;
    ELSIF ending <> 'cancelled'
          AND (turn.delivery_status = 'claimed' OR turn.delivery_status = 'dispatched' AND e.attempt IS NULL) THEN
        PERFORM turnlog.require_writer(turn, e.attempt);
    END IF;
    RETURN turnlog.end_turn(e, turn, ending);
END
$$;

-- sql/log/admit_edit.sql
-- retracted and redacted: the event moves to the turn of what it hides. Any event of a streamed row names that row.
CREATE FUNCTION turnlog.admit_hiding(e turnlog.trace_events) RETURNS turnlog.trace_events
LANGUAGE plpgsql STABLE AS $$
DECLARE
    target turnlog.trace_events := turnlog.event_at(e.task_id, turnlog.whole_number(turnlog.readable(e.data), 'seq'));
    line turnlog.transcript := turnlog.row_at(e.task_id, CASE
        WHEN target.ending = 'failed' THEN turnlog.position_of(target.turn_no, target.seq)
        WHEN target.event_type IN ('message', 'delta') THEN target.row_position END);
    is_message boolean := target.event_type = 'message' OR line.position IS NOT NULL;
    begun text;
BEGIN
    IF target.seq IS NULL OR e.event_type = 'retracted' AND NOT is_message THEN
        PERFORM turnlog.refuse('not_found', format('"seq" names no message of task %s', e.task_id));
    END IF;
    e.turn_no := CASE WHEN target.event_type = 'compacted' THEN target.last_turn ELSE target.turn_no END;
    e.turn_id := (turnlog.turn_at(e.task_id, e.turn_no)).turn_id;
    e.target_seq := coalesce(line.message_seq, line.seq, target.seq);
    e.shape := CASE WHEN is_message OR target.event_type = 'compacted' THEN '!' END;
    e.row_position := line.position;
    e.row_status := CASE
        WHEN line.status IN ('rewound', 'discarded') THEN line.status
        WHEN line.status IS NOT NULL THEN 'retracted' END;
    IF line.status = 'streaming' THEN
        -- To know the finished reply by its beginning. The last character may be half a surrogate pair.
        SELECT rtrim(ltrim(s.text, turnlog.whitespace()), turnlog.whitespace() || U&'\FFFD') INTO begun
        FROM turnlog.streams s WHERE s.task_id = e.task_id AND s.seq = line.seq;
        e.text_hash := hashtextextended(nullif(begun, ''), 0);
        e.text_range := ARRAY[0, length(begun)];
    END IF;
    -- No worker is handed a question that is gone.
    IF line.delivery_status IN ('pending', 'waiting', 'outcome_unknown') THEN
        e.ending := 'cancelled';
        e.delivery := 'cancelled';
    END IF;
    RETURN e;
END
$$;

-- Returns NULL for a retry, which must not hide the turns that have replaced these.
CREATE FUNCTION turnlog.admit_rewind(e turnlog.trace_events) RETURNS turnlog.trace_events
LANGUAGE plpgsql STABLE AS $$
DECLARE
    turn turnlog.transcript :=
        turnlog.required_turn(e.task_id, coalesce(turnlog.readable(e.data) ->> 'turn_id', e.turn_id));
BEGIN
    IF turn.turn_no = 0 THEN
        PERFORM turnlog.refuse('invalid_input', 'turn 0 cannot be rewound: retract its messages');
    ELSIF turn.status = 'rewound' THEN
        RETURN NULL;
    END IF;
    e.turn_no := turn.turn_no;
    e.turn_id := turn.turn_id;
    e.last_turn := turnlog.last_turn_no(e.task_id);
    RETURN e;
END
$$;

-- A covered turn stays in the context too if it has gained something since through_seq, or is still to be answered.
CREATE FUNCTION turnlog.admit_summary(e turnlog.trace_events) RETURNS turnlog.trace_events
LANGUAGE plpgsql STABLE AS $$
DECLARE
    data json := turnlog.readable(e.data);
    through turnlog.transcript;
    seen int := coalesce(turnlog.whole_number(data, 'through_seq'), e.seq);
BEGIN
    IF json_typeof(data -> 'summary') IS DISTINCT FROM 'string' OR turnlog.is_blank(data ->> 'summary')
       OR coalesce(data ->> 'through_turn', '~0') = '~0' THEN
        PERFORM turnlog.refuse('invalid_input',
            'a compaction needs a "summary" text and the turn_id of a "through_turn"');
    END IF;
    through := turnlog.required_turn(e.task_id, data ->> 'through_turn');
    IF through.status = 'rewound' OR EXISTS (
        SELECT FROM turnlog.trace_events l
        WHERE l.task_id = e.task_id AND l.seq > seen AND turnlog.voids(l.event_type, l.shape)
          AND l.turn_no <= through.turn_no
    ) THEN
        PERFORM turnlog.refuse('wrong_state',
            'the summary covers something that has since been hidden: summarise again');
    END IF;
    e.last_turn := through.turn_no;
    e.exposed := ARRAY(
        SELECT l.turn_no FROM turnlog.trace_events l
        WHERE l.task_id = e.task_id AND l.seq > seen AND turnlog.alters_turn(l.shape, l.row_position)
          AND l.turn_no BETWEEN 1 AND through.turn_no
        UNION
        SELECT q.turn_no FROM turnlog.every_queued_turn q
        WHERE q.task_id = e.task_id AND q.turn_no <= through.turn_no AND q.delivery_status <> 'outcome_unknown'
        ORDER BY 1);
    RETURN e;
END
$$;

-- Returns NULL for a retry: the name is the snapshot's key.
CREATE FUNCTION turnlog.admit_snapshot(e turnlog.trace_events) RETURNS turnlog.trace_events
LANGUAGE plpgsql STABLE AS $$
DECLARE
    data json := turnlog.readable(e.data);
    first turnlog.trace_events;
BEGIN
    PERFORM turnlog.check_id('a snapshot''s name', data ->> 'name');
    IF NOT turnlog.is_json_object(data ->> 'context') THEN
        PERFORM turnlog.refuse('invalid_input', 'a snapshot needs a "context"');
    END IF;
    e.name := data ->> 'name';
    first := turnlog.snapshot_named(e.task_id, e.name);
    IF first.seq IS NULL THEN
        RETURN e;
    ELSIF turnlog.digest(first) <> turnlog.digest(e) THEN
        PERFORM turnlog.refuse('key_conflict',
            format('task %s already has another snapshot named %s', e.task_id, e.name));
    END IF;
    RETURN NULL;
END
$$;

-- sql/delivery/fence.sql
CREATE FUNCTION turnlog.is_live(delivery_status text) RETURNS boolean
LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN delivery_status IN ('claimed', 'dispatched');

CREATE FUNCTION turnlog.refuse_attempt(turn turnlog.transcript, attempt int) RETURNS void
LANGUAGE plpgsql STABLE AS $$
BEGIN
    PERFORM turnlog.refuse('stale_attempt', format('turn %s of task %s %s', turn.turn_id, turn.task_id, CASE
        WHEN attempt IS NULL THEN 'was submitted: claim it, and pass the attempt that claim returns'
        WHEN attempt = turn.attempt
            THEN format('is %s, and the lease of attempt %s is over', turn.delivery_status, attempt)
        ELSE format('is not held by attempt %s', attempt) END));
END
$$;

CREATE FUNCTION turnlog.refuse_ended(turn turnlog.transcript) RETURNS void
LANGUAGE sql STABLE
RETURN turnlog.refuse('turn_ended',
    format('turn %s of task %s has ended: %s', (turn).turn_id, (turn).task_id, (turn).ending));

-- A worker may write to a turn that has not ended. If the turn was submitted, it must hold the lease.
CREATE FUNCTION turnlog.require_writer(turn turnlog.transcript, attempt int) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF turn.ending IS NOT NULL AND (attempt IS NULL OR attempt = turn.attempt OR turn.ending = 'cancelled') THEN
        PERFORM turnlog.refuse_ended(turn);
    ELSIF attempt IS DISTINCT FROM turn.attempt
          OR turn.delivery_status IS NOT NULL
             AND NOT (turnlog.is_live(turn.delivery_status) AND turn.due_at > clock_timestamp()) THEN
        PERFORM turnlog.refuse_attempt(turn, attempt);
    END IF;
END
$$;

-- sql/delivery/admit_move.sql
CREATE FUNCTION turnlog.lease_end(data json) RETURNS timestamptz
LANGUAGE plpgsql AS $$
DECLARE
    given text := turnlog.readable(data) ->> 'lease';
    lease interval := substring(given FROM '^[0-9]{1,9}(?:\.[0-9]+)?(?: ?(?:ms|s|(?:second|minute|hour|day)s?))?$');
BEGIN
    IF lease IS NULL OR lease <= '0' THEN
        PERFORM turnlog.refuse('invalid_input',
            'a "lease" must be a positive number of seconds, or a text such as "5 minutes"');
    END IF;
    RETURN clock_timestamp() + lease;
END
$$;

CREATE FUNCTION turnlog.max_attempts(data json) RETURNS int
LANGUAGE sql STABLE
RETURN coalesce(turnlog.whole_number(turnlog.readable(data), 'max_attempts'), 5);

-- Checks a claim's worker, lease and max_attempts, and returns when that lease would end.
CREATE FUNCTION turnlog.checked_terms(terms json) RETURNS timestamptz
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM turnlog.check_id('worker', turnlog.readable(terms) ->> 'worker');
    IF turnlog.max_attempts(terms) < 1 THEN
        PERFORM turnlog.refuse('invalid_input', '"max_attempts" must be at least 1');
    END IF;
    RETURN turnlog.lease_end(terms);
END
$$;

-- Turns are claimed in order, so this is the live claim if there is one, and else the first pending turn.
CREATE FUNCTION turnlog.first_due(task text) RETURNS turnlog.transcript
LANGUAGE plpgsql STABLE AS $$
DECLARE
    turn turnlog.transcript;
BEGIN
    SELECT q.* INTO turn FROM turnlog.every_queued_turn q
    WHERE q.task_id = task AND q.due_at IS NOT NULL ORDER BY q.turn_no LIMIT 1;
    RETURN turn;
END
$$;

-- The claim's own seq is the attempt: unique within the task, so a zombie of one turn cannot write into the next.
CREATE FUNCTION turnlog.admit_claim(e turnlog.trace_events) RETURNS turnlog.trace_events
LANGUAGE plpgsql AS $$
DECLARE
    turn turnlog.transcript := turnlog.first_due(e.task_id);
BEGIN
    e.due_at := turnlog.checked_terms(e.data);
    IF turn.delivery_status IS DISTINCT FROM 'pending' OR e.turn_id <> turn.turn_id THEN
        PERFORM turnlog.refuse('wrong_state',
            format('task %s has a live claim, or this is not its first pending turn', e.task_id));
    END IF;
    e.turn_no := turn.turn_no;
    e.turn_id := turn.turn_id;
    e.attempt := e.seq;
    e.delivery := 'claimed';
    RETURN turnlog.settle_stream(e, 'interrupted', 'discarded');
END
$$;

-- Anyone may record that a lease is over. Its holder may give it up early.
CREATE FUNCTION turnlog.admit_expiry(e turnlog.trace_events, turn turnlog.transcript) RETURNS turnlog.trace_events
LANGUAGE plpgsql AS $$
BEGIN
    IF e.attempt <> coalesce(turn.attempt, 0) THEN
        PERFORM turnlog.refuse_attempt(turn, e.attempt);
    ELSIF turnlog.is_live(turn.delivery_status) IS NOT TRUE
          OR e.attempt IS NULL AND turn.due_at > clock_timestamp() THEN
        PERFORM turnlog.refuse('wrong_state',
            format('turn %s of task %s has no lease that is over', turn.turn_id, e.task_id));
    ELSIF turn.delivery_status = 'dispatched' THEN
        e.delivery := 'outcome_unknown';
    ELSIF turn.status = 'retracted' THEN
        RETURN turnlog.end_turn(e, turn, 'cancelled');
    ELSIF turn.lapses + 1 >= turnlog.max_attempts((turnlog.event_at(e.task_id, turn.attempt)).data) THEN
        RETURN turnlog.end_turn(e, turn, 'failed');
    ELSE
        e.delivery := 'pending';
        e.due_at := least(turn.due_at, clock_timestamp());
    END IF;
    RETURN turnlog.settle_stream(e, 'streaming', 'interrupted');
END
$$;

CREATE FUNCTION turnlog.admit_requeue(e turnlog.trace_events, turn turnlog.transcript) RETURNS turnlog.trace_events
LANGUAGE plpgsql AS $$
BEGIN
    IF turn.ending IS NOT NULL THEN
        PERFORM turnlog.refuse_ended(turn);
    ELSIF turn.delivery_status = 'pending' THEN
        RETURN NULL;
    ELSIF e.attempt <> turn.attempt THEN
        PERFORM turnlog.refuse_attempt(turn, e.attempt);
    ELSIF turnlog.is_live(turn.delivery_status) THEN
        PERFORM turnlog.refuse('wrong_state',
            format('turn %s of task %s is %s, not waiting', turn.turn_id, e.task_id, turn.delivery_status));
    ELSIF turn.status = 'retracted' THEN
        RETURN turnlog.end_turn(e, turn, 'cancelled');
    ELSIF EXISTS (
        SELECT FROM turnlog.transcript t
        WHERE t.task_id = e.task_id AND t.position > turn.position AND t.claims > 0 AND t.status <> 'rewound'
    ) THEN
        PERFORM turnlog.refuse('wrong_state',
            format('a turn of task %s after %s has been claimed', e.task_id, turn.turn_id));
    END IF;
    e.delivery := 'pending';
    e.due_at := clock_timestamp();
    RETURN e;
END
$$;

-- Returns NULL for a move that has been made already.
CREATE FUNCTION turnlog.admit_move(e turnlog.trace_events, turn turnlog.transcript) RETURNS turnlog.trace_events
LANGUAGE plpgsql AS $$
BEGIN
    IF turn.delivery_status IS NULL THEN
        PERFORM turnlog.refuse('wrong_state', format('turn %s of task %s was not submitted', turn.turn_id, e.task_id));
    ELSIF e.event_type = 'delivery_expired' THEN
        RETURN turnlog.admit_expiry(e, turn);
    ELSIF e.event_type = 'delivery_requeued' THEN
        RETURN turnlog.admit_requeue(e, turn);
    ELSIF e.event_type = 'delivery_suspended' AND turn.delivery_status = 'waiting' AND e.attempt = turn.attempt THEN
        RETURN NULL;
    END IF;
    PERFORM turnlog.require_writer(turn, e.attempt);
    IF e.event_type = 'delivery_suspended' THEN
        e.delivery := 'waiting';
        RETURN turnlog.settle_stream(e, 'streaming', 'interrupted');
    ELSIF e.event_type = 'delivery_renewed' THEN
        e.delivery := turn.delivery_status;
        e.due_at := turnlog.lease_end(CASE WHEN turnlog.readable(e.data) ->> 'lease' IS NULL
            THEN (turnlog.event_at(e.task_id, turn.attempt)).data ELSE e.data END);
    ELSIF turn.delivery_status = 'dispatched' THEN
        RETURN NULL;
    ELSE
        e.delivery := 'dispatched';
        e.due_at := turn.due_at;
    END IF;
    RETURN e;
END
$$;

-- sql/projection/index_ids.sql
-- The wire_ids row for a part's call id (of_call), or else for its item id.
CREATE FUNCTION turnlog.id_row(e turnlog.trace_events, part turnlog.part, part_no int, of_call boolean)
RETURNS turnlog.wire_ids
LANGUAGE sql STABLE
RETURN ROW(
    (e).task_id,
    CASE WHEN of_call THEN turnlog.id_key('call', (part).id) ELSE turnlog.id_key('item', (part).item_id) END,
    turnlog.part_ref((e).seq, part_no), (e).turn_no, NULL, NULL, (of_call AND part_no = ANY ((e).reused)) IS TRUE,
    CASE WHEN of_call THEN left(turnlog.sanitised((part).name), 256) END,
    CASE WHEN of_call AND (part_no = ANY ((e).clashes)) IS NOT TRUE THEN (e).format END
)::turnlog.wire_ids;

-- Records a call or an item id, and stamps whether the context may show that id as it is.
CREATE FUNCTION turnlog.index_id(e turnlog.trace_events, part turnlog.part, part_no int, of_call boolean)
RETURNS turnlog.trace_events
LANGUAGE plpgsql AS $$
DECLARE
    entry turnlog.wire_ids := turnlog.id_row(e, part, part_no, of_call);
    earlier turnlog.wire_ids;
BEGIN
    SELECT w.* INTO earlier FROM turnlog.wire_ids w
    WHERE w.task_id = entry.task_id AND w.key = entry.key ORDER BY w.ref DESC LIMIT 1;
    IF NOT of_call THEN
        IF FOUND OR length(part.item_id) > 64 THEN
            e.clashes := e.clashes || -part_no;
            e.shape := e.shape || '!';
        END IF;
    ELSIF FOUND OR NOT turnlog.accepts_call_id(e.format, part.id, true) THEN
        e.reused := CASE WHEN FOUND THEN e.reused || part_no ELSE e.reused END;
        IF earlier.format IS DISTINCT FROM e.format OR NOT (turnlog.traits(e.format)).reuses_ids THEN
            e.clashes := e.clashes || part_no;
        END IF;
        entry := turnlog.id_row(e, part, part_no, of_call);
        IF entry.format IS NULL OR earlier.turn_no = e.turn_no AND earlier.result_seq IS NULL THEN
            e.shape := e.shape || '?';
        END IF;
    END IF;
    INSERT INTO turnlog.wire_ids VALUES (entry.*);
    RETURN e;
END
$$;

-- The latest open call with an id in one turn, after a seq. Calls of one message that share an id are answered in
-- order; with in_order, so are all that were made since the id was last answered.
CREATE FUNCTION turnlog.open_call_in(task text, wanted bigint, in_turn int, after_seq int, in_order boolean)
RETURNS turnlog.wire_ids
LANGUAGE plpgsql STABLE AS $$
DECLARE
    floor bigint := turnlog.part_ref(after_seq, 0);
    answered bigint;
    call turnlog.wire_ids;
BEGIN
    SELECT w.* INTO call FROM turnlog.wire_ids w
    WHERE w.task_id = task AND w.key = wanted AND w.ref > floor AND w.turn_no = in_turn AND w.result_seq IS NULL
    ORDER BY w.ref DESC LIMIT 1;
    IF call.repeats THEN
        SELECT w.ref INTO answered FROM turnlog.wire_ids w
        WHERE w.task_id = task AND w.key = wanted AND w.ref BETWEEN floor AND call.ref AND w.result_seq IS NOT NULL
        ORDER BY w.ref DESC LIMIT 1;
        floor := CASE WHEN in_order THEN greatest(floor, answered) ELSE turnlog.part_ref((call.ref >> 16)::int, 0) END;
        SELECT w.* INTO call FROM turnlog.wire_ids w
        WHERE w.task_id = task AND w.key = wanted AND w.ref > floor AND w.turn_no = in_turn AND w.result_seq IS NULL
        ORDER BY w.ref LIMIT 1;
    END IF;
    RETURN call;
END
$$;

-- A late result, or one that answers to an alias. One that names its turn or attempt, and repeats a result there,
-- is not given to another turn's call.
CREATE FUNCTION turnlog.open_call_elsewhere(e turnlog.trace_events, call_id text) RETURNS turnlog.wire_ids
LANGUAGE plpgsql STABLE AS $$
DECLARE
    wanted bigint := turnlog.id_key('call', call_id);
    aliased bigint := turnlog.aliased_key(call_id);
    is_named boolean := e.turn_id IS NOT NULL OR e.attempt IS NOT NULL;
    call turnlog.wire_ids;
BEGIN
    SELECT w.* INTO call FROM turnlog.wire_ids w
    WHERE w.task_id = e.task_id AND w.key IN (wanted, aliased)
      AND (w.result_seq IS NULL OR is_named AND w.turn_no = e.turn_no)
      AND (w.key = wanted OR turnlog.call_alias(w.key, w.ref) = call_id)
    ORDER BY w.turn_no = e.turn_no DESC, w.result_seq IS NULL DESC, w.ref >> 16 DESC, w.ref LIMIT 1;
    RETURN CASE WHEN call.result_seq IS NULL THEN call END;
END
$$;

-- Pairs a result with its call, whose turn the event then joins. The calls of its own attempt come first.
CREATE FUNCTION turnlog.index_result(e turnlog.trace_events, part turnlog.part, part_no int, turn turnlog.transcript)
RETURNS turnlog.trace_events
LANGUAGE plpgsql AS $$
DECLARE
    call turnlog.wire_ids := turnlog.open_call_in(
        e.task_id, turnlog.id_key('call', part.id), e.turn_no,
        coalesce(e.attempt, CASE WHEN e.turn_no > 0 THEN turn.seq END, 0),
        (turnlog.traits(e.format)).results_follow = 'nothing' OR coalesce(e.attempt <> turn.attempt, false));
BEGIN
    IF call.ref IS NULL THEN
        call := turnlog.open_call_elsewhere(e, part.id);
    END IF;
    IF call.ref IS NULL OR starts_with(part.id, 'call_tl') THEN
        e.shape := e.shape || '?';
        IF call.ref IS NULL THEN
            RETURN e;
        END IF;
    END IF;
    IF call.turn_no <> e.turn_no AND (e.answers IS NOT NULL OR e.role <> 'tool') THEN
        PERFORM turnlog.refuse('invalid_input',
            'the results in one message answer calls of different turns: append them separately');
    END IF;
    e.turn_no := call.turn_no;
    e.answers[part_no] := call.ref;
    IF part.variant IS DISTINCT FROM 'interim' THEN
        UPDATE turnlog.wire_ids w SET result_seq = e.seq, is_error = part.is_error
        WHERE w.task_id = call.task_id AND w.key = call.key AND w.ref = call.ref;
    END IF;
    RETURN e;
END
$$;

-- Part by part, so that each finds what the parts before it recorded.
CREATE FUNCTION turnlog.index_ids(e turnlog.trace_events, parts turnlog.part[], turn turnlog.transcript)
RETURNS turnlog.trace_events
LANGUAGE plpgsql AS $$
DECLARE
    part turnlog.part;
    part_no int := 0;
BEGIN
    FOREACH part IN ARRAY parts LOOP
        part_no := part_no + 1;
        IF part.kind = 'result' THEN
            e := turnlog.index_result(e, part, part_no, turn);
        ELSIF part.kind = 'call' THEN
            e := turnlog.index_id(e, part, part_no, true);
        END IF;
        IF part.item_id IS NOT NULL THEN
            e := turnlog.index_id(e, part, part_no, false);
        END IF;
    END LOOP;
    RETURN e;
END
$$;

-- A hidden message's ids are free again, and the calls that it answered are open again.
CREATE FUNCTION turnlog.unindex_ids(e turnlog.trace_events) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    target turnlog.trace_events := turnlog.event_at(e.task_id, e.target_seq);
    part turnlog.part;
    part_no int := 0;
    keys bigint[];
    one_key bigint;
    own_ref bigint;
    answered bigint;
BEGIN
    IF e.event_type = 'rewound' THEN
        DELETE FROM turnlog.wire_ids w WHERE w.task_id = e.task_id AND w.turn_no >= e.turn_no;
    END IF;
    FOREACH part IN ARRAY coalesce((turnlog.reading_of(target)).parts, '{}') LOOP
        part_no := part_no + 1;
        own_ref := turnlog.part_ref(target.seq, part_no);
        answered := target.answers[part_no];
        keys := ARRAY[
            turnlog.id_key('call', part.id), turnlog.aliased_key(part.id), turnlog.id_key('item', part.item_id)];
        FOREACH one_key IN ARRAY array_remove(keys, NULL) LOOP
            DELETE FROM turnlog.wire_ids w WHERE w.task_id = e.task_id AND w.key = one_key AND w.ref = own_ref;
            UPDATE turnlog.wire_ids w SET result_seq = NULL, is_error = NULL
            WHERE w.task_id = e.task_id AND w.key = one_key AND w.ref = answered AND w.result_seq = target.seq;
        END LOOP;
    END LOOP;
END
$$;

-- sql/projection/next_row.sql
-- How events make the transcript, as pure functions. The trigger, rebuild and verify all fold these over the log.

-- The rows that an event bears on: its own or its stream's, its turn's opener, and a failure's notice.
-- A rewind bears on every row of the turns that it covers.
CREATE FUNCTION turnlog.touched_rows(turn_no int, seq int, row_position bigint, delivery text, ending text)
RETURNS bigint[]
LANGUAGE sql IMMUTABLE
RETURN array_remove(ARRAY[
    row_position,
    CASE WHEN coalesce(delivery, ending) IS NOT NULL AND row_position IS DISTINCT FROM turnlog.position_of(turn_no)
         THEN turnlog.position_of(turn_no) END,
    CASE WHEN ending = 'failed' THEN turnlog.position_of(turn_no, seq) END], NULL);

CREATE FUNCTION turnlog.message_row(e turnlog.trace_events, said turnlog.reading) RETURNS turnlog.transcript
LANGUAGE sql IMMUTABLE
RETURN ROW(
    (e).task_id, (e).row_position, (e).seq, (e).turn_no, (e).turn_id, (e).tenant,
    CASE WHEN (e).role = 'user' THEN 'opener' ELSE 'message' END,
    CASE WHEN (e).role = 'assistant' THEN 'assistant' ELSE 'user' END,
    'complete', (e).created_at, (e).seq, (e).message_type,
    turnlog.sanitised((said).text), (said).attachments, (said).interactions,
    (e).delivery, (e).due_at, NULL, NULL, NULL, NULL, NULL, NULL, (e).block_hash
)::turnlog.transcript;

-- A row that no message makes: a stream, a failure's notice, or the anchor that holds turn 0's ending.
CREATE FUNCTION turnlog.bare_row(e turnlog.trace_events, at_position bigint) RETURNS turnlog.transcript
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    line turnlog.transcript;
BEGIN
    SELECT e.task_id, at_position, e.seq, e.turn_no, e.turn_id, e.tenant,
           'message', 'assistant', 'streaming', e.created_at
    INTO line.task_id, line.position, line.seq, line.turn_no, line.turn_id, line.tenant,
         line.kind, line.role, line.status, line.created_at;
    IF at_position = 0 THEN
        SELECT 'opener', 'system', 'anchor' INTO line.kind, line.role, line.status;
    ELSIF e.ending = 'failed' THEN
        SELECT 'notice', 'notice', 'Task execution failed.' INTO line.kind, line.status, line.content;
    END IF;
    RETURN line;
END
$$;

-- A turn's opener after an event that moves its delivery or ends it.
CREATE FUNCTION turnlog.moved_turn(turn turnlog.transcript, e turnlog.trace_events) RETURNS turnlog.transcript
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    IF e.event_type = 'delivery_claimed' THEN
        turn.attempt := e.seq;
        turn.worker := turnlog.sanitised(turnlog.readable(e.data) ->> 'worker');
        turn.claims := coalesce(turn.claims, 0) + 1;
        turn.lapses := coalesce(turn.lapses, 0);
    ELSIF e.event_type = 'delivery_expired' THEN
        turn.lapses := turn.lapses + 1;
    END IF;
    IF e.delivery = 'pending' OR e.event_type = 'delivery_expired' AND e.ending IS NOT NULL THEN
        turn.attempt := NULL;
        turn.worker := NULL;
    END IF;
    turn.moved_seq := CASE WHEN e.event_type = 'delivery_renewed' THEN turn.moved_seq ELSE e.seq END;
    turn.delivery_status := e.delivery;
    turn.due_at := e.due_at;
    turn.ending := e.ending;
    RETURN turn;
END
$$;

CREATE FUNCTION turnlog.rewound_row(line turnlog.transcript, seq int) RETURNS turnlog.transcript
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    line.status := 'rewound';
    IF line.kind = 'opener' THEN
        line.moved_seq := seq;
        line.ending := coalesce(line.ending, 'cancelled');
        line.delivery_status := CASE WHEN line.delivery_status IS NOT NULL THEN line.ending END;
        line.due_at := NULL;
    END IF;
    RETURN line;
END
$$;

-- One row after one event. line is NULL if the row does not exist yet.
CREATE FUNCTION turnlog.next_row(
    line turnlog.transcript, at_position bigint, e turnlog.trace_events, said turnlog.reading
) RETURNS turnlog.transcript
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    stream turnlog.transcript := line;
BEGIN
    IF e.event_type = 'message' THEN
        line := turnlog.message_row(e, said);
        IF stream.position IS NOT NULL THEN
            line.seq := stream.seq;
            line.created_at := stream.created_at;
            line.message_type := stream.message_type;
        END IF;
    ELSIF line.position IS NULL THEN
        line := turnlog.bare_row(e, at_position);
    END IF;
    IF e.event_type = 'rewound' THEN
        line := turnlog.rewound_row(line, e.seq);
    ELSIF at_position = e.row_position THEN
        line.status := e.row_status;
        line.message_type := coalesce(e.message_type, line.message_type);
    END IF;
    IF line.kind = 'opener' AND e.event_type <> 'message' AND coalesce(e.delivery, e.ending) IS NOT NULL THEN
        line := turnlog.moved_turn(line, e);
    END IF;
    IF NOT turnlog.is_visible(line.status) THEN
        line.content := NULL;
        line.attachments := NULL;
        line.interactions := NULL;
    END IF;
    RETURN line;
END
$$;

-- sql/projection/next_head.sql
CREATE FUNCTION turnlog.new_head(task text, tenant text, erased boolean) RETURNS turnlog.task_heads
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    head turnlog.task_heads;
BEGIN
    SELECT task, tenant, erased, false INTO head.task_id, head.tenant, head.erased, head.typed;
    RETURN head;
END
$$;

-- The newest four summaries are kept. Hiding something voids those that cover it; adding to a covered turn exposes it.
CREATE FUNCTION turnlog.next_summaries(summaries turnlog.summary[], e turnlog.trace_events) RETURNS turnlog.summary[]
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    summary turnlog.summary;
    standing turnlog.summary[];
BEGIN
    IF e.event_type = 'compacted' THEN
        RETURN ROW(e.seq, e.last_turn, e.exposed)::turnlog.summary || summaries[1:3];
    END IF;
    FOREACH summary IN ARRAY coalesce(summaries, '{}') LOOP
        CONTINUE WHEN turnlog.voids(e.event_type, e.shape) AND e.turn_no <= summary.through;
        IF turnlog.is_summarised(summary, e.turn_no)
           AND (turnlog.alters_turn(e.shape, e.row_position) OR e.delivery = 'pending') THEN
            summary.exposed := summary.exposed || e.turn_no;
        END IF;
        standing := standing || summary;
    END LOOP;
    RETURN standing;
END
$$;

-- A task's head after one event, but for its place in the queue.
CREATE FUNCTION turnlog.next_head(head turnlog.task_heads, e turnlog.trace_events) RETURNS turnlog.task_heads
LANGUAGE plpgsql STABLE AS $$
DECLARE
    summaries turnlog.summary[] := turnlog.next_summaries(head.summaries, e);
BEGIN
    IF e.event_type = 'erased' THEN
        RETURN turnlog.new_head(e.task_id, e.tenant, true);
    ELSIF e.event_type = 'task_described' THEN
        head.details := turnlog.with_keys(head.details, turnlog.readable(e.data)::text);
        head.owner := head.details ->> 'owner';
        head.title := turnlog.sanitised(head.details ->> 'title');
    ELSIF summaries IS DISTINCT FROM head.summaries THEN
        head.summaries := summaries;
        head.summaries_seq := e.seq;
    END IF;
    head.typed := head.typed OR e.message_type IS NOT NULL;
    RETURN turnlog.next_settled(head, e);
END
$$;

-- A task is due when its live claim's lease ends or, with none, when its first pending turn became claimable.
CREATE FUNCTION turnlog.scheduled(head turnlog.task_heads) RETURNS turnlog.task_heads
LANGUAGE plpgsql STABLE AS $$
DECLARE
    turn turnlog.transcript := CASE WHEN NOT head.erased THEN turnlog.first_due(head.task_id) END;
BEGIN
    head.live_turn := CASE WHEN turnlog.is_live(turn.delivery_status) THEN turn.turn_no END;
    head.ready_at := turn.due_at;
    RETURN head;
END
$$;

-- sql/projection/project.sql
CREATE FUNCTION turnlog.save_head(head turnlog.task_heads) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    UPDATE turnlog.task_heads h
    SET (tenant, erased, typed, live_turn, ready_at, summaries, summaries_seq,
         settled, settled_as, owner, title, details, rebuilt_at) =
        (head.tenant, head.erased, head.typed, head.live_turn, head.ready_at, head.summaries, head.summaries_seq,
         head.settled, head.settled_as, head.owner, head.title, head.details, head.rebuilt_at)
    WHERE h.task_id = head.task_id;
END
$$;

CREATE FUNCTION turnlog.project_row(
    before turnlog.transcript, at_position bigint, e turnlog.trace_events, said turnlog.reading
) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    line turnlog.transcript := turnlog.next_row(before, at_position, e, said);
BEGIN
    IF before.position IS NULL THEN
        INSERT INTO turnlog.transcript VALUES (line.*);
        RETURN;
    END IF;
    UPDATE turnlog.transcript t
    SET (status, message_seq, message_type, content, attachments, interactions,
         delivery_status, due_at, attempt, worker, claims, lapses,
         ending, moved_seq) =
        (line.status, line.message_seq, line.message_type, line.content, line.attachments, line.interactions,
         line.delivery_status, line.due_at, line.attempt, line.worker, line.claims, line.lapses,
         line.ending, line.moved_seq)
    WHERE t.task_id = line.task_id AND t.position = at_position;
END
$$;

-- Writes what follows from an admitted event, and returns the new head.
-- A delta that only extends its row writes nothing: text is joined on read.
CREATE FUNCTION turnlog.project(e turnlog.trace_events, said turnlog.reading, head turnlog.task_heads)
RETURNS turnlog.task_heads
LANGUAGE plpgsql AS $$
DECLARE
    line turnlog.transcript;
    at_position bigint;
    after turnlog.task_heads;
BEGIN
    IF coalesce(e.row_status, e.delivery, e.ending) IS NULL AND e.event_type <> 'rewound' THEN
        NULL;
    ELSIF e.role = 'user' OR e.role IS NOT NULL AND e.row_position = turnlog.position_of(e.turn_no, e.seq) THEN
        line := turnlog.message_row(e, said);
        INSERT INTO turnlog.transcript VALUES (line.*);
    ELSIF e.event_type = 'rewound' THEN
        FOR line IN
            SELECT t.* FROM turnlog.transcript t
            WHERE t.task_id = e.task_id AND t.position >= turnlog.position_of(e.turn_no) AND t.status <> 'rewound'
        LOOP
            PERFORM turnlog.project_row(line, line.position, e, said);
        END LOOP;
    ELSE
        FOREACH at_position IN ARRAY turnlog.touched_rows(e.turn_no, e.seq, e.row_position, e.delivery, e.ending) LOOP
            PERFORM turnlog.project_row(turnlog.row_at(e.task_id, at_position), at_position, e, said);
        END LOOP;
    END IF;
    IF e.event_type IN ('message', 'delta') AND e.delivery IS NULL AND (e.message_type IS NULL OR head.typed)
       AND head.summaries IS NULL AND e.block_hash IS NULL AND NOT turnlog.is_settled(head.settled, e.turn_no) THEN
        RETURN head;
    ELSIF turnlog.voids(e.event_type, e.shape) THEN
        PERFORM turnlog.unindex_ids(e);
    END IF;
    after := turnlog.next_head(head, e);
    IF e.delivery IS NOT NULL OR e.event_type = 'rewound' THEN
        after := turnlog.scheduled(after);
    END IF;
    IF after *<> head THEN
        PERFORM turnlog.save_head(after);
    END IF;
    RETURN after;
END
$$;

-- sql/log/notify.sql
CREATE FUNCTION turnlog.notify() RETURNS trigger
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM pg_notify('turnlog', NEW.task_id);
    RETURN NULL;
END
$$;

CREATE TRIGGER notify AFTER INSERT ON turnlog.trace_events FOR EACH ROW EXECUTE FUNCTION turnlog.notify();
ALTER TABLE turnlog.trace_events DISABLE TRIGGER notify;

COMMENT ON TRIGGER notify ON turnlog.trace_events IS
    'Sends the task_id on channel "turnlog". Off unless you enable it: a notifying commit takes a cluster-wide lock.';

-- sql/log/append_event.sql
CREATE TYPE turnlog.receipt AS (task_id text, turn_id text, first_seq int, seq int);

COMMENT ON TYPE turnlog.receipt IS 'The seq of the first and of the last event stored, and the turn of the last.';

CREATE FUNCTION turnlog.receipt_of(e turnlog.trace_events) RETURNS turnlog.receipt
LANGUAGE plpgsql STABLE AS $$
DECLARE
    last int := e.seq + coalesce(e.batch[2], 0);
BEGIN
    RETURN ROW(e.task_id::text, (turnlog.event_at(e.task_id, last)).turn_id::text,
               e.seq - coalesce(e.batch[1], 0), last);
END
$$;

-- The event that a retry repeated: the one with its key, else the one that put its turn in the state it asked for.
CREATE FUNCTION turnlog.repeated_event(task text, event_type text, data json, turn_id text, event_id text, attempt int)
RETURNS turnlog.trace_events
LANGUAGE plpgsql STABLE AS $$
DECLARE
    first turnlog.trace_events :=
        turnlog.keyed_event(task, event_id, CASE WHEN event_type = 'message' THEN turn_id END);
    turn turnlog.transcript;
    live_turn int;
BEGIN
    IF first.seq IS NOT NULL THEN
        RETURN first;
    ELSIF event_type = 'snapshot' THEN
        RETURN turnlog.snapshot_named(task, turnlog.readable(data) ->> 'name');
    END IF;
    SELECT h.live_turn INTO live_turn FROM turnlog.task_heads h WHERE h.task_id = task;
    turn := turnlog.joined_turn(task,
        coalesce(CASE WHEN event_type = 'rewound' THEN turnlog.readable(data) ->> 'turn_id' END, turn_id),
        attempt, live_turn, NULL);
    RETURN turnlog.event_at(task, coalesce(turn.moved_seq, turn.seq));
END
$$;

CREATE FUNCTION turnlog.append_event(
    task_id text, event_type text, data json DEFAULT '{}', turn_id text DEFAULT NULL, event_id text DEFAULT NULL,
    attempt int DEFAULT NULL, meta json DEFAULT NULL, expected_seq int DEFAULT NULL,
    created_at timestamptz DEFAULT NULL, format text DEFAULT NULL, delivery text DEFAULT NULL, tenant text DEFAULT NULL
) RETURNS turnlog.receipt
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    receipt turnlog.receipt;
BEGIN
    tenant := turnlog.current_tenant(tenant);
    -- Citus would refuse a NULL task_id before the trigger could.
    INSERT INTO turnlog.trace_events AS e
           (task_id, event_type, data, turn_id, event_id, attempt, meta,
            expected_seq, created_at, format, delivery, tenant)
    VALUES (coalesce(task_id, ''), event_type, data, turn_id, event_id, attempt, meta,
            expected_seq, created_at, format, delivery, tenant)
    RETURNING e.task_id, e.turn_id, e.seq, e.seq INTO receipt;
    IF FOUND THEN
        RETURN receipt;
    END IF;
    RETURN turnlog.receipt_of(turnlog.repeated_event(task_id, event_type, data, turn_id, event_id, attempt));
END
$$;

COMMENT ON FUNCTION turnlog.append_event IS
    'Appends one event of any type and returns its receipt. A retry returns the first receipt.';

-- sql/log/append.sql
-- The index of the first message in a batch that opens a turn, or NULL.
CREATE FUNCTION turnlog.first_opener(format text, messages json[], metas json[]) RETURNS int
LANGUAGE plpgsql STABLE AS $$
DECLARE
    e turnlog.trace_events;
BEGIN
    FOR n IN 1..cardinality(messages) LOOP
        SELECT 'batch', '', 'message', format, messages[n], metas[n]
        INTO e.task_id, e.tenant, e.event_type, e.format, e.data, e.meta;
        e := turnlog.checked(e);
        e.wire := CASE WHEN turnlog.may_need_stamps(format, e.data::text) THEN (turnlog.stamp_wire(e)).wire END;
        IF (turnlog.read_message(format, e.data, e.wire, e.meta)).role = 'user' THEN
            RETURN n;
        END IF;
    END LOOP;
    RETURN NULL;
END
$$;

-- meta is a list with one entry for each message, or one object for all. Then only the last has its usage.
CREATE FUNCTION turnlog.batch_metas(meta json, size int) RETURNS json[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    shared json := meta;
BEGIN
    IF json_typeof(meta) = 'array' THEN
        IF json_array_length(meta) <> size THEN
            PERFORM turnlog.refuse('invalid_input', 'a list given as meta must have one entry for each message');
        END IF;
        RETURN ARRAY(SELECT CASE WHEN json_typeof(m) <> 'null' THEN m END FROM json_array_elements(meta) m);
    ELSIF json_typeof(meta) = 'null' THEN
        RETURN NULL;
    ELSIF turnlog.readable(meta) -> 'usage' IS NOT NULL THEN
        -- Its \u escapes are hidden from the parser meanwhile, so that NUL survives.
        shared := replace(
            turnlog.with_keys(replace(replace(meta::text, '\\', '\u005c'), '\u', '\\u')::json, '{}', '{usage}'),
            '\\u', '\u');
    END IF;
    RETURN array_fill(shared, ARRAY[size - 1]) || meta;
END
$$;

-- A retry key covers the whole batch. turn_id goes to the first opener and to what follows it; with no opener, to all.
CREATE FUNCTION turnlog.append_batch(
    task text, messages json[], metas json[], in_format text, named_turn text, retry_key text, fence int,
    expected int, at timestamptz, for_tenant text
) RETURNS turnlog.receipt
LANGUAGE plpgsql AS $$
DECLARE
    size int := cardinality(messages);
    opener int := CASE WHEN named_turn IS NOT NULL THEN turnlog.first_opener(in_format, messages, metas) END;
    whole bytea;
    first turnlog.trace_events;
    next turnlog.trace_events;
    receipt turnlog.receipt;
BEGIN
    IF retry_key IS NOT NULL OR opener IS NOT NULL THEN
        PERFORM turnlog.check_id('task_id', task),
                turnlog.check_id('tenant', coalesce(nullif(for_tenant, ''), 'default'));
        PERFORM turnlog.check_payload('a message', message, false) FROM unnest(messages) AS message;
        whole := sha256((SELECT string_agg(turnlog.digest('message', in_format, message, meta), '')
                         FROM unnest(messages, metas) AS batch (message, meta))
                        || convert_to(concat(named_turn), 'UTF8'));
        PERFORM turnlog.lock_task(task, for_tenant);
        first := turnlog.keyed_event(task, retry_key, CASE WHEN opener IS NOT NULL THEN named_turn END);
        IF first.seq IS NOT NULL THEN
            PERFORM turnlog.require_same(first, whole, named_turn);
            RETURN turnlog.receipt_of(first);
        END IF;
    END IF;
    FOR n IN 1..size LOOP
        next.batch := CASE WHEN n = opener OR n = 1 AND retry_key IS NOT NULL THEN ARRAY[n - 1, size - n] END;
        next.digest := CASE WHEN next.batch IS NOT NULL THEN whole END;
        next.turn_id := CASE WHEN n >= coalesce(opener, 1) THEN named_turn END;
        next.data := messages[n];
        next.meta := metas[n];
        INSERT INTO turnlog.trace_events AS e
               (task_id, event_type, data, turn_id, event_id, attempt, meta,
                expected_seq, created_at, format, tenant, batch, digest)
        VALUES (coalesce(task, ''), 'message', next.data, next.turn_id, retry_key, fence, next.meta,
                expected, at, in_format, for_tenant, next.batch, next.digest)
        RETURNING e.task_id, e.turn_id, e.seq - size + 1, e.seq INTO receipt;
        retry_key := NULL;
        expected := NULL;
    END LOOP;
    RETURN receipt;
END
$$;

CREATE FUNCTION turnlog.append(
    task_id text, messages json, format text DEFAULT 'openai_chat', turn_id text DEFAULT NULL,
    event_id text DEFAULT NULL, attempt int DEFAULT NULL, meta json DEFAULT NULL, expected_seq int DEFAULT NULL,
    created_at timestamptz DEFAULT NULL, tenant text DEFAULT NULL
) RETURNS turnlog.receipt
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    batch json[];
    metas json[];
BEGIN
    IF json_typeof(messages) = 'array' THEN
        batch := ARRAY(SELECT json_array_elements(messages));
        IF cardinality(batch) = 0 THEN
            PERFORM turnlog.refuse('invalid_input', 'there are no messages to append');
        ELSIF cardinality(batch) > 100000 THEN
            PERFORM turnlog.refuse('too_large', 'a batch has more than 100000 messages');
        ELSIF meta IS NOT NULL THEN
            metas := turnlog.batch_metas(meta, cardinality(batch));
        END IF;
        IF cardinality(batch) > 1 THEN
            RETURN turnlog.append_batch(task_id, batch, metas, coalesce(format, 'openai_chat'), turn_id, event_id,
                attempt, expected_seq, created_at, turnlog.current_tenant(tenant));
        END IF;
        messages := batch[1];
        meta := metas[1];
    END IF;
    RETURN turnlog.append_event(task_id, 'message', messages, turn_id, event_id, attempt, meta,
        expected_seq, created_at, format, NULL, tenant);
END
$$;

COMMENT ON FUNCTION turnlog.append IS
    'Appends one message or an array of them, atomically, and returns the receipt. A retry returns the first receipt.';

-- sql/log/edits.sql
-- Each of these appends one event, and holds no rule of its own.

CREATE FUNCTION turnlog.retract(
    task_id text, seq int, tenant text DEFAULT NULL
) RETURNS turnlog.receipt
LANGUAGE sql
RETURN turnlog.append_event(task_id, 'retracted', json_build_object('seq', seq), tenant => tenant);

COMMENT ON FUNCTION turnlog.retract IS 'Hides one message from the user and the model.';

CREATE FUNCTION turnlog.rewind(
    task_id text, turn_id text DEFAULT NULL, tenant text DEFAULT NULL
) RETURNS turnlog.receipt
LANGUAGE sql
RETURN turnlog.append_event(task_id, 'rewound', json_build_object('turn_id', turn_id), tenant => tenant);

COMMENT ON FUNCTION turnlog.rewind IS 'Hides that turn and all later ones, and cancels those unfinished.';

CREATE FUNCTION turnlog.compact(
    task_id text, summary text, through_turn text, through_seq int DEFAULT NULL, event_id text DEFAULT NULL,
    tenant text DEFAULT NULL
) RETURNS turnlog.receipt
LANGUAGE sql
RETURN turnlog.append_event(task_id, 'compacted',
    json_build_object('summary', summary, 'through_turn', through_turn, 'through_seq', through_seq),
    event_id => event_id, tenant => tenant);

COMMENT ON FUNCTION turnlog.compact IS
    'Gives the model a summary in place of those turns. through_seq is the last event that the summariser saw.';

-- sql/delivery/moves.sql
-- Each of these appends one event, and holds no rule of its own.

CREATE FUNCTION turnlog.submit(
    task_id text, message json, turn_id text DEFAULT NULL, format text DEFAULT 'openai_chat',
    event_id text DEFAULT NULL, meta json DEFAULT NULL, expected_seq int DEFAULT NULL, tenant text DEFAULT NULL
) RETURNS turnlog.receipt
LANGUAGE sql
RETURN turnlog.append_event(task_id, 'message', message, turn_id, event_id, NULL, meta, expected_seq,
    format => format, delivery => 'pending', tenant => tenant);

COMMENT ON FUNCTION turnlog.submit IS 'Appends a user message and queues its turn for a worker.';

CREATE FUNCTION turnlog.renew(
    task_id text, turn_id text DEFAULT NULL, attempt int DEFAULT NULL,
    lease interval DEFAULT NULL, tenant text DEFAULT NULL
) RETURNS turnlog.receipt
LANGUAGE sql
RETURN turnlog.append_event(task_id, 'delivery_renewed', json_build_object('lease', extract(epoch FROM lease)), turn_id,
    attempt => attempt, tenant => tenant);

COMMENT ON FUNCTION turnlog.renew IS 'Restarts the lease, for as long as the claim asked unless told otherwise.';

CREATE FUNCTION turnlog.dispatch(
    task_id text, turn_id text DEFAULT NULL, attempt int DEFAULT NULL, tenant text DEFAULT NULL
) RETURNS turnlog.receipt
LANGUAGE sql
RETURN turnlog.append_event(task_id, 'delivery_dispatched', '{}', turn_id, attempt => attempt, tenant => tenant);

COMMENT ON FUNCTION turnlog.dispatch IS
    'From here on the turn is never redelivered by itself. Commit this before a side effect.';

CREATE FUNCTION turnlog.suspend(
    task_id text, turn_id text DEFAULT NULL, attempt int DEFAULT NULL, tenant text DEFAULT NULL
) RETURNS turnlog.receipt
LANGUAGE sql
RETURN turnlog.append_event(task_id, 'delivery_suspended', '{}', turn_id, attempt => attempt, tenant => tenant);

COMMENT ON FUNCTION turnlog.suspend IS 'Parks the turn, with no lease, until it is requeued.';

CREATE FUNCTION turnlog.requeue(
    task_id text, turn_id text DEFAULT NULL, attempt int DEFAULT NULL, tenant text DEFAULT NULL
) RETURNS turnlog.receipt
LANGUAGE sql
RETURN turnlog.append_event(task_id, 'delivery_requeued', '{}', turn_id, attempt => attempt, tenant => tenant);

COMMENT ON FUNCTION turnlog.requeue IS 'Makes a waiting or outcome_unknown turn pending again.';

CREATE FUNCTION turnlog.complete(
    task_id text, turn_id text DEFAULT NULL, attempt int DEFAULT NULL, tenant text DEFAULT NULL
) RETURNS turnlog.receipt
LANGUAGE sql
RETURN turnlog.append_event(task_id, 'turn_completed', '{}', turn_id, attempt => attempt, tenant => tenant);

COMMENT ON FUNCTION turnlog.complete IS 'Ends the turn well.';

CREATE FUNCTION turnlog.fail(
    task_id text, turn_id text DEFAULT NULL, attempt int DEFAULT NULL, step text DEFAULT NULL, reason text DEFAULT NULL,
    detail json DEFAULT NULL, tenant text DEFAULT NULL
) RETURNS turnlog.receipt
LANGUAGE sql
RETURN turnlog.append_event(task_id, 'turn_failed', json_build_object('step', step, 'reason', reason, 'detail', detail),
    turn_id, attempt => attempt, tenant => tenant);

COMMENT ON FUNCTION turnlog.fail IS
    'Ends the turn. The user gets a fixed notice, the model step and reason, neither the detail.';

CREATE FUNCTION turnlog.cancel(
    task_id text, turn_id text DEFAULT NULL, attempt int DEFAULT NULL, tenant text DEFAULT NULL
) RETURNS turnlog.receipt
LANGUAGE sql
RETURN turnlog.append_event(task_id, 'turn_cancelled', '{}', turn_id, attempt => attempt, tenant => tenant);

COMMENT ON FUNCTION turnlog.cancel IS 'Ends the turn and adds no message. Its worker learns of it at its next write.';

-- sql/delivery/claim.sql
CREATE TYPE turnlog.claim AS (
    task_id text, turn_id text, attempt int, tenant text, claims int, lease_until timestamptz
);

-- The next due task after a given one, straight from an index that holds only tasks with work.
CREATE FUNCTION turnlog.next_due(
    for_tenant text, only_task text, due timestamptz, after_at timestamptz, after_task text
) RETURNS turnlog.task_heads
LANGUAGE plpgsql STABLE AS $$
DECLARE
    head turnlog.task_heads;
BEGIN
    IF only_task IS NOT NULL THEN
        SELECT h.* INTO head FROM turnlog.task_heads h WHERE h.task_id = only_task AND after_task = '';
    ELSIF for_tenant IS NULL THEN
        SELECT h.* INTO head FROM turnlog.task_heads h
        WHERE h.ready_at <= due AND (h.ready_at, h.task_id) > (after_at, after_task)
        ORDER BY h.ready_at, h.task_id LIMIT 1;
    ELSE
        -- Not "tenant = for_tenant", which a plan could serve by filtering every tenant's backlog.
        SELECT h.* INTO head FROM turnlog.task_heads h
        WHERE h.ready_at IS NOT NULL
          AND (h.tenant COLLATE "C", h.ready_at, h.task_id) > (for_tenant, after_at, after_task)
        ORDER BY h.tenant COLLATE "C", h.ready_at, h.task_id LIMIT 1;
    END IF;
    RETURN CASE WHEN head.ready_at <= due AND head.tenant = coalesce(for_tenant, head.tenant) THEN head END;
END
$$;

-- Records the task's lapsed lease, if any, and claims its first pending turn. NULL if it is locked or has none.
CREATE FUNCTION turnlog.claim_task(task text, due timestamptz, terms json) RETURNS turnlog.claim
LANGUAGE plpgsql AS $$
DECLARE
    head turnlog.task_heads;
    turn turnlog.transcript;
BEGIN
    SELECT h.* INTO head FROM turnlog.task_heads h WHERE h.task_id = task FOR NO KEY UPDATE SKIP LOCKED;
    IF (head.ready_at <= due) IS NOT TRUE THEN
        RETURN NULL;
    ELSIF head.live_turn IS NOT NULL THEN
        INSERT INTO turnlog.trace_events (task_id, event_type, data, tenant)
        VALUES (task, 'delivery_expired', '{"step":"delivery","reason":"lease expired"}', head.tenant);
    END IF;
    turn := turnlog.first_due(task);
    IF turn.task_id IS NULL THEN
        RETURN NULL;
    END IF;
    INSERT INTO turnlog.trace_events AS e (task_id, event_type, data, tenant)
    VALUES (task, 'delivery_claimed', terms, head.tenant)
    RETURNING e.attempt, e.due_at INTO turn.attempt, turn.due_at;
    RETURN ROW(task, turn.turn_id::text, turn.attempt, head.tenant, coalesce(turn.claims, 0) + 1, turn.due_at);
END
$$;

-- Finding and locking are separate statements, each on one task, so that this also runs on Citus.
CREATE FUNCTION turnlog.claim(
    worker text, lease interval DEFAULT '1 minute', max_attempts int DEFAULT NULL, task_id text DEFAULT NULL,
    any_tenant boolean DEFAULT false, tenant text DEFAULT NULL
) RETURNS SETOF turnlog.claim
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp ROWS 1 AS $$
DECLARE
    terms json := json_build_object('worker', worker, 'lease', extract(epoch FROM lease), 'max_attempts', max_attempts);
    due timestamptz := clock_timestamp();
    head turnlog.task_heads;
    taken turnlog.claim;
BEGIN
    tenant := CASE WHEN any_tenant THEN NULL ELSE turnlog.current_tenant(tenant) END;
    LOOP
        head := turnlog.next_due(tenant, task_id, due,
            coalesce(head.ready_at, '-infinity'), coalesce(head.task_id, ''));
        EXIT WHEN head.task_id IS NULL;
        taken := turnlog.claim_task(head.task_id, due, terms);
        IF taken.task_id IS NOT NULL THEN
            RETURN NEXT taken;
            RETURN;
        END IF;
    END LOOP;
    PERFORM turnlog.checked_terms(terms); -- so that a misconfigured worker learns of it before there is work
END
$$;

COMMENT ON FUNCTION turnlog.claim IS
    'Takes the turn that has waited longest, under a lease, and records the expiries it finds. '
    'No row if there is no work.';

-- sql/delivery/queue.sql
CREATE VIEW turnlog.every_queued_turn AS
SELECT t.* FROM turnlog.transcript t WHERE t.delivery_status IS NOT NULL AND t.ending IS NULL;

-- position is computed, so that ordering by it cannot lead a plan through all of a task's transcript.
CREATE VIEW turnlog.every_queue_entry AS
SELECT q.task_id, q.turn_id, q.turn_no::bigint << 32 AS position, q.delivery_status, q.worker, q.attempt,
       coalesce(q.claims, 0) AS claims,
       CASE WHEN q.delivery_status = 'pending' THEN q.due_at END AS pending_since,
       CASE WHEN turnlog.is_live(q.delivery_status) THEN q.due_at END AS lease_until, q.tenant
FROM turnlog.every_queued_turn q JOIN turnlog.task_heads h ON h.task_id = q.task_id AND NOT h.erased;

CREATE VIEW turnlog.queue WITH (security_barrier) AS
SELECT * FROM turnlog.every_queue_entry WHERE tenant = turnlog.current_tenant();

COMMENT ON VIEW turnlog.queue IS 'Submitted turns that have not ended: the backlog and the leases.';

CREATE FUNCTION turnlog.list_queue(task_id text DEFAULT NULL, max_rows int DEFAULT NULL, tenant text DEFAULT NULL)
RETURNS SETOF turnlog.every_queue_entry
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
BEGIN
    tenant := turnlog.current_tenant(tenant);
    IF task_id IS NULL THEN
        RETURN QUERY SELECT q.* FROM turnlog.every_queue_entry q
        WHERE q.tenant = tenant ORDER BY q.task_id, q.position LIMIT max_rows;
    ELSE
        RETURN QUERY SELECT q.* FROM turnlog.every_queue_entry q
        WHERE q.tenant = tenant AND q.task_id = task_id ORDER BY q.position LIMIT max_rows;
    END IF;
END
$$;

COMMENT ON FUNCTION turnlog.list_queue IS 'turnlog.queue, for a tenant that may be given.';

-- sql/reading/read_head.sql
-- How every reading function checks its tenant. Another tenant's task reads like one that does not exist.
CREATE FUNCTION turnlog.read_head(task text, for_tenant text) RETURNS turnlog.task_heads
LANGUAGE plpgsql STABLE AS $$
DECLARE
    head turnlog.task_heads;
BEGIN
    SELECT h.* INTO head FROM turnlog.task_heads h WHERE h.task_id = task;
    RETURN CASE WHEN head.tenant = turnlog.current_tenant(for_tenant) THEN head END;
END
$$;

-- sql/reading/join_deltas.sql
-- A delta's text with its escapes left in, so that the halves of a surrogate pair are joined before they are read.
CREATE FUNCTION turnlog.delta_literal(data json) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN replace(replace(replace(data::text, '\\', '\u005c'), '\"', '\u0022'), '\', '\\')::json ->> 'text';

-- The text of a JSON string, given without its quotes.
CREATE FUNCTION turnlog.literal_text(literal text) RETURNS text
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    quoted json := '"' || literal || '"';
BEGIN
    RETURN turnlog.readable(quoted) #>> '{}';
END
$$;

-- The text of a stream. A delta survives up to the lowest offset at which a later one starts.
-- A definer only so that the readers of a view need no rights on its helpers: it reads no table.
CREATE FUNCTION turnlog.join_deltas(newest_first json[], starts int[], ends int[]) RETURNS text
LANGUAGE plpgsql IMMUTABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN turnlog.sanitised(turnlog.literal_text((
        SELECT coalesce(string_agg(
            CASE WHEN stop <= limit_at THEN turnlog.delta_literal(data)
                 ELSE turnlog.delta_literal(
                     json_build_object('text', left(turnlog.readable(data) ->> 'text', limit_at - start)))
            END,
            '' ORDER BY age DESC), '')
        FROM (SELECT *, coalesce(min(start) OVER (ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING), stop) AS limit_at
              FROM unnest(newest_first, starts, ends) WITH ORDINALITY AS d (data, start, stop, age)) AS delta
        WHERE start < limit_at)));
END
$$;

-- Each stream of text or reasoning, under the seq of its first delta.
CREATE VIEW turnlog.streams AS
SELECT s.task_id, s.seq, (
           SELECT turnlog.join_deltas(array_agg(d.data), array_agg(d.text_range[1]), array_agg(d.text_range[2]))
           FROM (SELECT d.data, d.text_range FROM turnlog.trace_events d
                 WHERE d.task_id = s.task_id AND d.turn_no BETWEEN s.turn_no AND s.turn_no AND d.seq >= s.seq
                   AND d.event_type = 'delta' AND d.target_seq = s.seq
                 ORDER BY d.turn_no DESC, d.seq DESC) d) AS text
FROM turnlog.trace_events s;

-- sql/reading/gate.sql
CREATE TABLE turnlog.allowed_types (
    message_type text PRIMARY KEY,
    allowed_at   timestamptz NOT NULL DEFAULT now()
);

CREATE TABLE turnlog.placeholders (
    message_type text PRIMARY KEY,
    placeholder  text NOT NULL CHECK (NOT turnlog.is_blank(placeholder))
);

COMMENT ON TABLE turnlog.allowed_types IS
    'The gate''s allow-list. '
    'An assistant message whose meta.message_type is not here shows a placeholder, in every view.';
COMMENT ON TABLE turnlog.placeholders IS 'What the gate shows for a type, if not "This message is not available."';

-- 0 for an empty gate, and another number after any edit.
CREATE FUNCTION turnlog.gate_version() RETURNS bigint
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN coalesce((SELECT bit_xor(hashtextextended(a.message_type, (extract(epoch FROM a.allowed_at) * 1e6)::bigint))
                     FROM turnlog.allowed_types a), 0)
         # coalesce((SELECT bit_xor(hashtextextended(p.placeholder, hashtext(p.message_type)))
                     FROM turnlog.placeholders p), 0);
END
$$;

-- The one gate. The UI, the live feed and the model's context all read the transcript through it.
CREATE VIEW turnlog.gated_transcript AS
SELECT t.task_id, t.position, t.seq, t.turn_no, t.turn_id, t.tenant, t.kind, t.role, t.status, t.created_at,
       t.message_seq, t.delivery_status, t.ending, t.block_hash, t.gated,
       CASE WHEN NOT t.gated THEN t.message_type END AS message_type,
       CASE WHEN NOT t.gated THEN t.attachments END AS attachments,
       CASE WHEN NOT t.gated THEN t.interactions END AS interactions,
       CASE
           WHEN t.gated THEN coalesce(
               (SELECT p.placeholder FROM turnlog.placeholders p WHERE p.message_type = t.message_type),
               'This message is not available.')
           ELSE t.content
       END AS settled_content,
       t.message_type IS NOT NULL AND EXISTS (
           SELECT FROM turnlog.allowed_types a WHERE a.message_type = t.message_type AND a.allowed_at > t.created_at
       ) AS was_gated
FROM (SELECT r.*, r.message_type IS NOT NULL
                  AND r.message_type NOT IN (SELECT a.message_type FROM turnlog.allowed_types a) AS gated
      FROM turnlog.transcript r) t;

-- The same, with the text of each stream that no message has completed.
CREATE VIEW turnlog.every_line AS
SELECT t.*, CASE WHEN turnlog.is_visible(t.status) THEN coalesce(t.settled_content, (
           SELECT s.text FROM turnlog.streams s WHERE s.task_id = t.task_id AND s.seq = t.seq)) END AS content
FROM turnlog.gated_transcript t;

-- sql/reading/messages.sql
CREATE VIEW turnlog.every_message AS
SELECT t.task_id, t.position, t.seq, t.turn_id, t.role, t.content, t.status, t.delivery_status, t.ending AS turn_ending,
       t.attachments, t.interactions, t.message_type, t.gated,
       turnlog.is_summarised(h.summaries[1], t.turn_no) AS summarised, t.created_at, t.tenant
FROM turnlog.every_line t JOIN turnlog.task_heads h ON h.task_id = t.task_id AND NOT h.erased
WHERE turnlog.is_visible(t.status);

-- A security barrier would keep ORDER BY position from using the index. Written like this, the tenant test is the
-- cheapest filter there can be and comes first, so a reader's own filter never runs on another tenant's row.
CREATE VIEW turnlog.messages AS
SELECT * FROM turnlog.every_message WHERE (tenant = (SELECT turnlog.current_tenant())) IS TRUE;

COMMENT ON VIEW turnlog.messages IS 'What the user sees, gated. Order and page it by position.';
COMMENT ON COLUMN turnlog.messages.position IS
    'Turn order, then log order. Never changes, and identifies the row within its task.';
COMMENT ON COLUMN turnlog.messages.status IS
    'complete, streaming, interrupted (a partial reply) or notice (of a failure).';
COMMENT ON COLUMN turnlog.messages.turn_ending IS 'On the message that opens a turn: completed, failed or cancelled.';
COMMENT ON COLUMN turnlog.messages.summarised IS 'The model has this turn only in summary.';

CREATE FUNCTION turnlog.list_messages(
    task_id text, after bigint DEFAULT NULL, before bigint DEFAULT NULL, first int DEFAULT NULL, last int DEFAULT NULL,
    tenant text DEFAULT NULL
) RETURNS SETOF turnlog.every_message
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
BEGIN
    tenant := turnlog.current_tenant(tenant);
    after := coalesce(after, 0);
    before := coalesce(before, 9223372036854775807);
    IF first < 0 OR last < 0 OR first IS NOT NULL AND last IS NOT NULL THEN
        PERFORM turnlog.refuse('invalid_input', 'give either first or last, and not below 0');
    ELSIF last IS NULL THEN
        RETURN QUERY SELECT m.* FROM turnlog.every_message m
        WHERE m.task_id = task_id AND m.tenant = tenant AND m.position > after AND m.position < before
        ORDER BY m.position LIMIT first;
    ELSE
        RETURN QUERY SELECT page.* FROM (
            SELECT m.* FROM turnlog.every_message m
            WHERE m.task_id = task_id AND m.tenant = tenant AND m.position > after AND m.position < before
            ORDER BY m.position DESC LIMIT last
        ) page ORDER BY page.position;
    END IF;
END
$$;

COMMENT ON FUNCTION turnlog.list_messages IS
    'A page of turnlog.messages, oldest first: the first or last so many between two positions.';

-- sql/reading/changes.sql
-- The positions of the rows that events after a seq have touched, read from the log.
CREATE FUNCTION turnlog.touched_since(task text, after_seq int) RETURNS bigint[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    touched bigint[];
    rewound_from int;
BEGIN
    SELECT array_agg(DISTINCT p.at) FILTER (WHERE p.at IS NOT NULL),
           min(e.turn_no) FILTER (WHERE e.event_type = 'rewound')
    INTO touched, rewound_from FROM turnlog.trace_events e
    LEFT JOIN unnest(turnlog.touched_rows(e.turn_no, e.seq, e.row_position, e.delivery, e.ending)) AS p (at) ON true
    WHERE e.task_id = task AND e.seq > after_seq;
    IF rewound_from IS NULL THEN
        RETURN touched;
    END IF;
    RETURN touched || ARRAY(
        SELECT t.position FROM turnlog.transcript t
        WHERE t.task_id = task AND t.position >= turnlog.position_of(rewound_from));
END
$$;

-- The cursor is the last seq. For a task that the gate applies to, its high bits also name the state of the gate,
-- so that an edit to the allow-list reaches a live UI too. That edit, like a change of summary, redraws every row.
CREATE FUNCTION turnlog.changes(task_id text, after_seq bigint DEFAULT 0, tenant text DEFAULT NULL)
RETURNS TABLE (
    next_seq bigint, removed boolean, "position" bigint, seq int, turn_id text, role text, content text, status text,
    delivery_status text, turn_ending text, attachments json, interactions json, message_type text, gated boolean,
    summarised boolean, created_at timestamptz
)
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    head turnlog.task_heads := turnlog.read_head(task_id, tenant);
    gate bigint := CASE WHEN head.typed THEN turnlog.gate_version() & 1048575 ELSE 0 END;
    since int := greatest(after_seq, 0) & 2147483647;
    last int;
    touched bigint[];
    wanted int8multirange;
    turns int8multirange;
    span int8range;
BEGIN
    IF head.erased THEN
        PERFORM turnlog.refuse('task_erased', format('task %s was erased', task_id));
    ELSIF head.task_id IS NULL THEN
        RETURN;
    END IF;
    IF since = 0 OR head.summaries_seq > since OR gate <> after_seq >> 32 THEN
        touched := ARRAY(SELECT t.position FROM turnlog.transcript t WHERE t.task_id = task_id);
    ELSE
        touched := turnlog.touched_since(task_id, since);
    END IF;
    IF touched IS NULL THEN
        RETURN;
    END IF;
    last := turnlog.last_seq(task_id);
    -- One index range for each run of touched turns. Citus cannot join a list of positions to the transcript.
    SELECT range_agg(int8range(at, at + 1)), range_agg(int8range(at >> 32 << 32, ((at >> 32) + 1) << 32))
    INTO wanted, turns FROM unnest(touched) AS at;
    FOR span IN SELECT range_merge(wanted * int8multirange(run)) FROM unnest(turns) AS run LOOP
        RETURN QUERY
        SELECT (gate << 32) + last, m.position IS NULL, t.position, t.seq, t.turn_id::text COLLATE "default", t.role,
               m.content, t.status, m.delivery_status, m.turn_ending, m.attachments, m.interactions, m.message_type,
               m.gated, m.summarised, t.created_at
        FROM turnlog.transcript t
        LEFT JOIN LATERAL (
            SELECT v.* FROM turnlog.every_message v WHERE v.task_id = t.task_id AND v.position = t.position LIMIT 1
        ) m ON true
        WHERE t.task_id = task_id AND t.position >= lower(span) AND t.position < upper(span) AND t.position <@ wanted
          AND (m.position IS NOT NULL OR t.seq <= since AND t.position > 0)
        ORDER BY t.position;
    END LOOP;
END
$$;

COMMENT ON FUNCTION turnlog.changes IS
    'The rows of turnlog.messages to redraw or remove since a cursor. '
    'Pass back next_seq; with no rows, keep the cursor.';

-- sql/reading/tasks.sql
CREATE VIEW turnlog.every_task AS
SELECT h.task_id, h.owner, h.title, h.details,
       (SELECT e.created_at FROM turnlog.trace_events e
        WHERE e.task_id = h.task_id ORDER BY e.seq LIMIT 1) AS created_at,
       latest.created_at AS updated_at, latest.seq AS last_seq,
       (SELECT left(t.content, 200) FROM turnlog.every_line t
        WHERE t.task_id = h.task_id AND turnlog.is_visible(t.status) ORDER BY t.position DESC LIMIT 1) AS preview,
       h.tenant
FROM turnlog.task_heads h
CROSS JOIN LATERAL (
    SELECT e.seq, e.created_at FROM turnlog.trace_events e WHERE e.task_id = h.task_id ORDER BY e.seq DESC LIMIT 1
) latest
WHERE NOT h.erased;

-- No barrier, so that a join finds its tasks by key. The tenant test is written as in turnlog.messages.
CREATE VIEW turnlog.tasks AS
SELECT * FROM turnlog.every_task
WHERE (tenant = (SELECT turnlog.current_tenant())) IS TRUE AND tenant = turnlog.current_tenant();

COMMENT ON VIEW turnlog.tasks IS 'The conversation list. owner, title and details come from task_described events.';

CREATE FUNCTION turnlog.list_tasks(
    owner text DEFAULT NULL, before_at timestamptz DEFAULT NULL, before_task text DEFAULT NULL,
    max_rows int DEFAULT NULL, tenant text DEFAULT NULL
) RETURNS SETOF turnlog.every_task
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp
SET plan_cache_mode = force_custom_plan SET enable_bitmapscan = off AS $$
#variable_conflict use_variable
BEGIN
    tenant := turnlog.current_tenant(tenant);
    RETURN QUERY SELECT t.* FROM turnlog.every_task t
    WHERE t.tenant = tenant AND (owner IS NULL OR t.owner = owner)
      AND (before_at IS NULL OR (t.updated_at, t.task_id) < (before_at, coalesce(before_task, '')))
    ORDER BY t.updated_at DESC, t.task_id DESC LIMIT max_rows;
END
$$;

COMMENT ON FUNCTION turnlog.list_tasks IS
    'A page of turnlog.tasks, latest first. Pass the last row''s updated_at and task_id for the next.';

-- sql/reading/tool_calls.sql
CREATE VIEW turnlog.every_tool_call AS
SELECT w.task_id, e.seq, (w.ref & 65535)::int AS part_no, e.turn_id, w.name,
       CASE WHEN w.is_error THEN 'error' WHEN w.result_seq IS NULL THEN 'open' ELSE 'answered' END AS state,
       w.result_seq, (w.turn_no::bigint << 32) + e.seq AS position, e.created_at, e.tenant
FROM turnlog.wire_ids w
JOIN turnlog.trace_events e ON e.task_id = w.task_id AND e.seq = (w.ref >> 16)::int
JOIN turnlog.task_heads h ON h.task_id = w.task_id AND NOT h.erased
WHERE w.name IS NOT NULL;

CREATE VIEW turnlog.tool_calls WITH (security_barrier) AS
SELECT * FROM turnlog.every_tool_call WHERE tenant = turnlog.current_tenant();

COMMENT ON VIEW turnlog.tool_calls IS
    'Each call''s name and state (open, answered or error), without payload. position sorts it among turnlog.messages.';

CREATE FUNCTION turnlog.list_tool_calls(task_id text, tenant text DEFAULT NULL) RETURNS SETOF turnlog.every_tool_call
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
BEGIN
    tenant := turnlog.current_tenant(tenant);
    RETURN QUERY SELECT c.* FROM turnlog.every_tool_call c
    WHERE c.task_id = task_id AND c.tenant = tenant ORDER BY c.position, c.part_no;
END
$$;

COMMENT ON FUNCTION turnlog.list_tool_calls IS 'turnlog.tool_calls of one task, in order.';

-- sql/reading/history.sql
-- For each event, the retraction or redaction that hid it, if any.
CREATE VIEW turnlog.events_and_hiders AS
SELECT e.*, (SELECT r.seq FROM turnlog.trace_events r
             WHERE r.task_id = e.task_id AND r.target_seq BETWEEN e.seq AND e.seq
               AND r.event_type IN ('retracted', 'redacted')
             ORDER BY r.target_seq LIMIT 1) AS hidden_at
FROM turnlog.trace_events e;

-- For each event, whether it stands: nothing has hidden it or its turn.
CREATE VIEW turnlog.events_and_standing AS
SELECT e.*, e.hidden_at IS NULL AND e.row_status IS DISTINCT FROM 'retracted' AND (
           SELECT t.status FROM turnlog.transcript t
           WHERE t.task_id = e.task_id AND t.position = e.turn_no::bigint << 32
       ) IS DISTINCT FROM 'rewound' AS stands
FROM turnlog.events_and_hiders e;

CREATE VIEW turnlog.standing_events AS
SELECT * FROM turnlog.events_and_standing WHERE stands;

CREATE TYPE turnlog.event AS (
    seq int, event_id text, turn_id text, event_type text, format text,
    data json, meta json, attempt int, created_at timestamptz
);

CREATE FUNCTION turnlog.history(task_id text, last int DEFAULT NULL, tenant text DEFAULT NULL)
RETURNS SETOF turnlog.event
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    head turnlog.task_heads := turnlog.read_head(task_id, tenant);
    settled varbit := head.settled; -- no event has hidden anything there
BEGIN
    IF NOT head.erased THEN
        RETURN QUERY SELECT page.* FROM (
            SELECT e.seq, e.event_id, e.turn_id, e.event_type, e.format, e.data, e.meta, e.attempt, e.created_at
            FROM turnlog.events_and_standing e
            WHERE e.task_id = task_id AND e.event_type = 'message'
              AND (turnlog.is_settled(settled, e.turn_no) OR e.stands)
            ORDER BY e.seq DESC LIMIT last
        ) page ORDER BY page.seq;
    END IF;
END
$$;

COMMENT ON FUNCTION turnlog.history IS
    'The messages that are not hidden, as appended and in log order: no gate, no repair.';

CREATE FUNCTION turnlog.list_events(
    task_id text, after_seq bigint DEFAULT 0, max_rows int DEFAULT NULL, tenant text DEFAULT NULL
) RETURNS SETOF turnlog.event
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
BEGIN
    IF NOT (turnlog.read_head(task_id, tenant)).erased THEN
        RETURN QUERY
        SELECT e.seq, e.event_id, e.turn_id, e.event_type, e.format, e.data, e.meta, e.attempt, e.created_at
        FROM turnlog.trace_events e WHERE e.task_id = task_id AND e.seq > after_seq ORDER BY e.seq LIMIT max_rows;
    END IF;
END
$$;

COMMENT ON FUNCTION turnlog.list_events IS 'A page of one task''s log.';

-- sql/reading/reasoning.sql
-- A definer only so that the readers of a view need no rights on its helpers: it reads no table.
CREATE FUNCTION turnlog.reasoning_text(format text, wire text) RETURNS text
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN (SELECT turnlog.sanitised(string_agg(p.text, E'\n\n')) FROM unnest(turnlog.read_items(format, wire)) p
            WHERE p.kind = 'reasoning' AND p.text <> '');
END
$$;

-- Streamed reasoning stands until the next message of its turn, if that one holds the reasoning itself.
CREATE VIEW turnlog.reasoning_streams AS
SELECT d.*, (
           SELECT CASE WHEN m.shape ~ '[tTK]' THEN m.seq END FROM turnlog.trace_events m
           WHERE m.task_id = d.task_id AND m.turn_no = d.turn_no AND m.seq > d.seq AND m.shape <> ''
           ORDER BY m.seq LIMIT 1
       ) AS superseded_by
FROM turnlog.standing_events d
WHERE d.event_type = 'delta' AND d.row_position IS NULL AND d.target_seq = d.seq AND d.scrubbed IS NULL;

CREATE VIEW turnlog.every_reasoning AS
SELECT r.* FROM (
    SELECT e.task_id, e.seq, e.turn_id,
           CASE WHEN e.scrubbed IS NULL
                THEN turnlog.reasoning_text(e.format, coalesce(e.wire, e.data::text)) END AS content,
           false AS streamed, (e.turn_no::bigint << 32) + e.seq AS position, e.created_at, e.tenant
    FROM turnlog.standing_events e WHERE e.shape ~ '[tTK]'
    UNION ALL
    SELECT s.task_id, s.seq, s.turn_id,
           (SELECT j.text FROM turnlog.streams j WHERE j.task_id = s.task_id AND j.seq = s.seq),
           true, (s.turn_no::bigint << 32) + s.seq, s.created_at, s.tenant
    FROM turnlog.reasoning_streams s WHERE s.superseded_by IS NULL
) r JOIN turnlog.task_heads h ON h.task_id = r.task_id AND NOT h.erased
WHERE r.content <> '';

CREATE VIEW turnlog.reasoning WITH (security_barrier) AS
SELECT * FROM turnlog.every_reasoning WHERE tenant = turnlog.current_tenant();

COMMENT ON VIEW turnlog.reasoning IS 'Readable reasoning, from messages and from deltas. Not granted to turnlog_ui.';

CREATE FUNCTION turnlog.list_reasoning(task_id text, tenant text DEFAULT NULL) RETURNS SETOF turnlog.every_reasoning
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
BEGIN
    tenant := turnlog.current_tenant(tenant);
    RETURN QUERY SELECT r.* FROM turnlog.every_reasoning r
    WHERE r.task_id = task_id AND r.tenant = tenant ORDER BY r.position;
END
$$;

COMMENT ON FUNCTION turnlog.list_reasoning IS 'turnlog.reasoning of one task, in order.';

-- sql/reading/usage.sql
-- The model and usage that an event reports. Where both have one, meta wins over data.
-- A definer only so that the readers of a view need no rights on its helpers: it reads no table.
CREATE FUNCTION turnlog.usage_of(data json, meta json, OUT model text, OUT usage json)
LANGUAGE plpgsql IMMUTABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    source json;
BEGIN
    FOREACH source IN ARRAY ARRAY[turnlog.readable(data), turnlog.readable(meta)] LOOP
        model := coalesce(source ->> 'model', model);
        usage := CASE WHEN json_typeof(source -> 'usage') = 'object' THEN source -> 'usage' ELSE usage END;
    END LOOP;
END
$$;

-- NULL for anything but a plain count, so that a malformed report cannot break the view.
CREATE FUNCTION turnlog.token_count(reported text) RETURNS bigint
LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN substring(reported FROM '^[0-9]{1,15}$')::bigint;

-- Hidden messages count, because they were paid for. A fork's copies do not.
CREATE VIEW turnlog.every_usage AS
SELECT e.task_id, e.seq, e.turn_id, u.model,
       turnlog.token_count(coalesce(u.usage ->> 'input_tokens', u.usage ->> 'prompt_tokens')) AS input_tokens,
       turnlog.token_count(coalesce(u.usage ->> 'output_tokens', u.usage ->> 'completion_tokens')) AS output_tokens,
       u.usage, e.created_at, e.tenant
FROM turnlog.trace_events e
JOIN turnlog.task_heads h ON h.task_id = e.task_id AND NOT h.erased
CROSS JOIN LATERAL turnlog.usage_of(CASE WHEN e.wire IS NOT NULL THEN e.data END, e.meta) u
WHERE e.copied IS NULL AND (e.wire IS NOT NULL OR e.meta IS NOT NULL) AND u.usage IS NOT NULL;

CREATE VIEW turnlog.usage WITH (security_barrier) AS
SELECT * FROM turnlog.every_usage WHERE tenant = turnlog.current_tenant();

COMMENT ON VIEW turnlog.usage IS
    'Model and tokens of each event that reports them, in a whole response or in meta. Sum it.';

CREATE FUNCTION turnlog.list_usage(task_id text, tenant text DEFAULT NULL) RETURNS SETOF turnlog.every_usage
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
BEGIN
    tenant := turnlog.current_tenant(tenant);
    RETURN QUERY SELECT u.* FROM turnlog.every_usage u WHERE u.task_id = task_id AND u.tenant = tenant ORDER BY u.seq;
END
$$;

COMMENT ON FUNCTION turnlog.list_usage IS 'turnlog.usage of one task, in order.';

-- sql/context/frame.sql
-- Which turns one request sees: turn 0, the summary, and the turns from first_turn to last_turn that it does not cover.
CREATE TYPE turnlog.frame AS (
    task_id       text,
    format        text,
    traits        turnlog.format_traits,
    first_turn    int,
    last_turn     int,
    cut           boolean,          -- the window leaves out something
    summary       turnlog.summary,
    marks_from    bigint,           -- events before this position lose their cache marks,
    marks_dropped int,              -- and the event at it loses so many
    settled       varbit            -- as in the head, less the last turn's block
);

-- As the seq that disturbed a context: no signed reasoning after this point is valid, however late it was written.
CREATE FUNCTION turnlog.for_good() RETURNS int
LANGUAGE sql IMMUTABLE
RETURN 2147483647;

-- The claimed turn, else the last one that has anything to say.
CREATE FUNCTION turnlog.with_last_turn(f turnlog.frame, live_turn int) RETURNS turnlog.frame
LANGUAGE plpgsql STABLE AS $$
DECLARE
    below bigint := coalesce(turnlog.position_of(live_turn + 1), 9223372036854775807);
    turn record;
BEGIN
    LOOP
        SELECT t.turn_no, t.kind, t.status INTO turn FROM turnlog.transcript t
        WHERE t.task_id = f.task_id AND t.position < below AND t.status <> 'rewound'
          AND (t.kind = 'opener' OR t.role = 'user' AND t.status = 'complete')
        ORDER BY t.position DESC LIMIT 1;
        f.last_turn := coalesce(turn.turn_no, 0);
        EXIT WHEN f.last_turn = 0 OR turn.status = 'complete';
        EXIT WHEN (turnlog.render_turn(f, f.last_turn, turnlog.for_good())).items > 0;
        below := turnlog.position_of(f.last_turn);
    END LOOP;
    RETURN f;
END
$$;

-- With a step, the cut moves only to turns 1 + n * step, so the prefix holds for that many turns.
CREATE FUNCTION turnlog.with_window(f turnlog.frame, last_turns int, step int) RETURNS turnlog.frame
LANGUAGE plpgsql STABLE AS $$
DECLARE
    edge int[] := ARRAY(
        SELECT t.turn_no FROM turnlog.transcript t
        WHERE t.task_id = f.task_id AND t.position > 0 AND t.position <= turnlog.position_of(f.last_turn)
          AND turnlog.is_opener(t.position) AND t.status <> 'rewound'
        ORDER BY t.position DESC OFFSET last_turns - 1 LIMIT 2);
    stepped bigint := (edge[1] + step::bigint - 2) / step * step + 1;
BEGIN
    IF edge[2] IS NULL THEN
        RETURN f;
    END IF;
    f.cut := (f.summary).seq IS NULL OR edge[2] > (f.summary).through OR edge[1] > ANY ((f.summary).exposed);
    IF f.cut THEN
        f.first_turn := CASE WHEN stepped <= f.last_turn THEN stepped ELSE edge[1] END;
    END IF;
    RETURN f;
END
$$;

-- The newest cache marks stay.
CREATE FUNCTION turnlog.with_marks(f turnlog.frame, allowed int) RETURNS turnlog.frame
LANGUAGE plpgsql STABLE AS $$
DECLARE
    span int[];
    marked record;
BEGIN
    FOREACH span SLICE 1 IN ARRAY ARRAY[[f.first_turn, f.last_turn], [0, 0]] LOOP
        FOR marked IN
            SELECT e.turn_no, e.seq, e.marks FROM turnlog.standing_events e
            WHERE e.task_id = f.task_id AND e.turn_no BETWEEN span[1] AND span[2] AND e.marks IS NOT NULL
            ORDER BY e.turn_no DESC, e.seq DESC
        LOOP
            CONTINUE WHEN turnlog.is_summarised(f.summary, marked.turn_no);
            allowed := allowed - marked.marks;
            IF allowed < 0 THEN
                f.marks_from := turnlog.position_of(marked.turn_no, marked.seq);
                f.marks_dropped := -allowed;
                RETURN f;
            END IF;
        END LOOP;
    END LOOP;
    RETURN f;
END
$$;

-- The format of the conversation's last message, which is the default for reading it.
CREATE FUNCTION turnlog.stored_format(task text) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN coalesce((SELECT e.format FROM turnlog.trace_events e
                     WHERE e.task_id = task AND e.shape IS NOT NULL AND e.role IS NOT NULL
                     ORDER BY e.turn_no DESC, e.seq DESC LIMIT 1), 'openai_chat');
END
$$;

-- An erased task, like one that is not there, gets a frame with no task_id, which finds nothing.
CREATE FUNCTION turnlog.frame_of(head turnlog.task_heads, format text, last_turns int, max_bytes int, step int)
RETURNS turnlog.frame
LANGUAGE plpgsql STABLE AS $$
DECLARE
    task text := CASE WHEN NOT head.erased THEN head.task_id END;
    traits turnlog.format_traits;
    f turnlog.frame;
BEGIN
    format := coalesce(format, turnlog.stored_format(task));
    traits := turnlog.traits(format);
    IF traits.list_key IS NULL THEN
        PERFORM turnlog.refuse_format(format);
    END IF;
    f := turnlog.with_last_turn(
        ROW(task, format, traits, 1, NULL, false, head.summaries[1], 0, 0, NULL)::turnlog.frame, head.live_turn);
    IF head.settled_as = format THEN
        f.settled := substring(head.settled FOR turnlog.block_bit(f.last_turn) - 1);
    END IF;
    IF coalesce(last_turns, max_bytes, step) IS NOT NULL THEN
        IF least(last_turns, max_bytes, step) < 1 THEN
            PERFORM turnlog.refuse('invalid_input', 'last_turns, max_bytes and step must be at least 1');
        ELSIF max_bytes IS NOT NULL THEN
            last_turns := turnlog.turns_within(task, format, last_turns, max_bytes, step, head.tenant);
        END IF;
        f := CASE WHEN last_turns IS NULL THEN f ELSE turnlog.with_window(f, last_turns, coalesce(step, 1)) END;
    END IF;
    IF traits.max_marks IS NOT NULL THEN
        f := turnlog.with_marks(f, traits.max_marks);
    END IF;
    RETURN f;
END
$$;

-- A message's request form, less the cache marks that no longer fit.
CREATE FUNCTION turnlog.replayed(
    wire text, data json, marks int, turn_no int, seq int, marks_from bigint, marks_dropped int
) RETURNS text
LANGUAGE sql STABLE
RETURN CASE
    WHEN marks IS NULL OR turnlog.position_of(turn_no, seq) > marks_from THEN coalesce(wire, data::text)
    ELSE turnlog.strip_marks(
        wire, data, CASE WHEN turnlog.position_of(turn_no, seq) = marks_from THEN marks_dropped ELSE marks END)
END;

-- sql/context/plan.sql
CREATE TYPE turnlog.turn_plan AS (
    turn_no      int,
    action       text, -- replay (as stored), render (parse and repair) or skip
    items        int,
    last_seq     int,
    first_signed int   -- the seq of its first signed reasoning
);

-- A row that shows its message's text has that message's text_hash. Any other that is visible has no message's.
CREATE FUNCTION turnlog.shown_hash(status text, content text, message_seq int, at_position bigint, regated boolean)
RETURNS bigint
LANGUAGE sql IMMUTABLE
RETURN CASE
    WHEN status <> 'complete' AND NOT turnlog.is_visible(status) THEN NULL
    WHEN message_seq IS NULL OR regated THEN at_position
    ELSE hashtextextended(content, message_seq)
END;

-- A turn is replayed as stored if it is in the wanted format, its shape is regular, and the gated transcript says
-- exactly what its messages say. Returns the other turns and the context's last; for a format that signs, all.
CREATE FUNCTION turnlog.plan_turns(task text, wanted text, from_turn int, to_turn int, last_turn int)
RETURNS turnlog.turn_plan[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    signs boolean := (turnlog.traits(wanted)).binds_reasoning;
    first_row bigint := turnlog.position_of(from_turn);
    next_span bigint := turnlog.position_of(to_turn + 1);
    plans turnlog.turn_plan[];
BEGIN
    WITH logged AS (
        SELECT turn_no, string_agg(shape, '') AS shape, bit_xor(text_hash) AS hash, sum(items) AS items,
               max(seq) AS last_seq, min(seq) FILTER (WHERE signs AND strpos(shape, 'K') > 0) AS first_signed
        FROM (SELECT e.turn_no, e.seq, e.text_hash, CASE WHEN e.format <> wanted THEN '?' ELSE e.shape END AS shape,
                     CASE WHEN e.role IS NOT NULL THEN coalesce(e.items, 1) END AS items
              FROM turnlog.trace_events e
              WHERE e.task_id = task AND e.turn_no BETWEEN from_turn AND to_turn AND e.shape IS NOT NULL
              ORDER BY e.turn_no, e.seq) AS events
        GROUP BY turn_no
    ), shown AS (
        SELECT turn_no, bool_or(rewound) AS rewound, bit_xor(hash) AS hash
        FROM (SELECT t.turn_no, t.status = 'rewound' AS rewound, turnlog.shown_hash(
                         t.status, t.settled_content, t.message_seq, t.position, signs AND t.was_gated) AS hash
              FROM turnlog.gated_transcript t
              WHERE t.task_id = task AND t.position >= first_row AND t.position < next_span
              OFFSET 0) AS lines -- hashed here, so that no text is sorted
        GROUP BY turn_no
    ), judged AS (
        SELECT turn_no, l.items, l.last_seq, l.first_signed, CASE
                   WHEN s.rewound THEN 'skip'
                   WHEN l.hash IS NOT DISTINCT FROM s.hash AND turnlog.is_regular(l.shape)
                        AND (turn_no < last_turn OR right(l.shape, 1) <> 'w') THEN 'replay'
                   ELSE 'render'
               END AS action
        FROM logged l FULL JOIN shown s USING (turn_no) -- FULL, because that is never a nested loop
        OFFSET 0
    )
    SELECT array_agg(ROW(turn_no, action, items, last_seq, first_signed)::turnlog.turn_plan ORDER BY turn_no) INTO plans
    FROM judged WHERE action <> 'replay' OR signs OR turn_no = last_turn;
    RETURN coalesce(plans, '{}');
END
$$;

-- sql/context/settled.sql
-- Judging turns one by one costs more than sending them, so old turns are judged once, in blocks. If all of a block
-- can be replayed, a later opener is stamped with the hash of its text. The block is then settled until an event alters
-- one of its turns, and a context need only see that the gated transcript still has that hash.

CREATE FUNCTION turnlog.block_size() RETURNS int
LANGUAGE sql IMMUTABLE
RETURN 16;

CREATE FUNCTION turnlog.block_start(turn_no int) RETURNS int
LANGUAGE sql IMMUTABLE
RETURN turn_no - turn_no % turnlog.block_size();

-- The place of a turn's block in a head's bits, from 1.
CREATE FUNCTION turnlog.block_bit(turn_no int) RETURNS int
LANGUAGE sql IMMUTABLE
RETURN turn_no / turnlog.block_size() + 1;

CREATE FUNCTION turnlog.is_settled(blocks varbit, turn_no int) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN (substring(blocks FROM turnlog.block_bit(turn_no) FOR 1) = B'1') IS TRUE;

-- The turn whose opener settles a turn's block. Not the very next, which may be queued before that block is answered.
CREATE FUNCTION turnlog.settler_of(turn_no int) RETURNS int
LANGUAGE sql IMMUTABLE
RETURN turnlog.block_start(turn_no) + turnlog.block_size() + 2;

-- Of the blocks that hold these turns: the hash of what the gated transcript shows, and the one they were settled with.
CREATE FUNCTION turnlog.block_hashes(
    task text, format text, from_turn int, to_turn int, OUT shown bigint, OUT settled bigint
) LANGUAGE plpgsql STABLE AS $$
DECLARE
    signs boolean := (turnlog.traits(format)).binds_reasoning;
    next_block int := turnlog.block_start(to_turn) + turnlog.block_size();
    first_settler int := turnlog.settler_of(from_turn);
    first_row bigint := turnlog.position_of(turnlog.block_start(from_turn));
    last_row bigint := turnlog.position_of(turnlog.settler_of(to_turn));
BEGIN
    SELECT bit_xor(turnlog.shown_hash(t.status, t.settled_content, t.message_seq, t.position, signs AND t.was_gated))
               FILTER (WHERE t.turn_no < next_block),
           bit_xor(t.block_hash) FILTER (WHERE t.turn_no >= first_settler)
    INTO shown, settled FROM turnlog.gated_transcript t
    WHERE t.task_id = task AND t.position BETWEEN first_row AND last_row;
END
$$;

-- What a settler is stamped with. NULL if its block needs repair, or has an event that came after the signed reasoning
-- of a later turn. So a context that passes over a settled block has missed nothing that disturbs such reasoning.
CREATE FUNCTION turnlog.settling_hash(task text, format text, settler int) RETURNS bigint
LANGUAGE plpgsql STABLE AS $$
DECLARE
    next_block int := turnlog.block_start(settler);
    first_turn int := next_block - turnlog.block_size();
    plan turnlog.turn_plan;
    latest int;
BEGIN
    FOREACH plan IN ARRAY turnlog.plan_turns(task, format, first_turn, settler - 1, settler) LOOP
        IF plan.turn_no < next_block AND plan.action <> 'replay' OR plan.first_signed < latest THEN
            RETURN NULL;
        END IF;
        latest := greatest(latest, plan.last_seq);
    END LOOP;
    RETURN (turnlog.block_hashes(task, format, first_turn, first_turn)).shown;
END
$$;

-- A task's head with its settled blocks after one event.
CREATE FUNCTION turnlog.next_settled(head turnlog.task_heads, e turnlog.trace_events) RETURNS turnlog.task_heads
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    IF e.block_hash IS NOT NULL THEN
        head.settled := rpad(CASE WHEN head.settled_as = e.format THEN head.settled::text ELSE '' END,
                             turnlog.block_bit(e.turn_no) - 2, '0') || '1';
        head.settled_as := e.format;
    ELSIF e.event_type = 'rewound' THEN
        head.settled := substring(head.settled FOR turnlog.block_bit(e.turn_no) - 1);
    ELSIF turnlog.is_settled(head.settled, e.turn_no) AND turnlog.alters_turn(e.shape, e.row_position) THEN
        head.settled := overlay(head.settled PLACING B'0' FROM turnlog.block_bit(e.turn_no));
    END IF;
    RETURN head;
END
$$;

-- sql/context/turn_events.sql
-- The events that may be part of a turn, each with the seq that hid it and its row of the gated transcript.
CREATE VIEW turnlog.turn_events AS
SELECT e.task_id, e.turn_no, e.seq, coalesce(e.target_seq, e.seq) AS stands_at, e.event_type, e.format, e.data, e.wire,
       e.shape, e.items, e.marks, e.text_hash, e.answers, e.reused, e.clashes, e.ending, e.hidden_at,
       e.row_position IS NOT NULL OR e.ending IS NOT NULL AS has_row,
       line.visible, line.content, line.gated, line.was_gated
FROM turnlog.events_and_hiders e
LEFT JOIN LATERAL (
    SELECT turnlog.is_visible(t.status) AS visible, t.settled_content AS content, t.message_seq, t.gated, t.was_gated
    FROM turnlog.gated_transcript t
    WHERE t.task_id = e.task_id
      AND t.position = CASE WHEN e.ending IS NULL THEN e.row_position ELSE turnlog.position_of(e.turn_no, e.seq) END
    LIMIT 1) line ON true
WHERE e.shape IS NOT NULL AND e.event_type NOT IN ('retracted', 'redacted')
  AND (e.event_type <> 'delta' OR e.target_seq = e.seq AND line.message_seq IS NULL);

-- sql/context/event_parts.sql
-- Puts the transcript's text in place of a message's own: block by block if it was only sanitised, else once.
CREATE FUNCTION turnlog.with_text(parts turnlog.part[], shown text, gated boolean) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    only_sanitised boolean := turnlog.sanitised(turnlog.joined_text(parts)) = shown;
    part turnlog.part;
    result turnlog.part[] := '{}';
BEGIN
    FOREACH part IN ARRAY parts LOOP
        IF part.kind = 'text' AND only_sanitised THEN
            part.text := turnlog.sanitised(part.text);
            part.changed := true;
        ELSIF part.kind = 'text' OR part.kind = 'media' AND gated THEN
            SELECT CASE WHEN shown IS NULL THEN 'void' ELSE 'text' END, shown, NULL::json, true, NULL
            INTO part.kind, part.text, part.raw, part.changed, shown;
        END IF;
        result := result || part;
    END LOOP;
    RETURN result;
END
$$;

-- What another format can use of a part.
CREATE FUNCTION turnlog.is_portable(part turnlog.part) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN (part).kind IN ('media', 'result') OR (part).kind = 'text' AND (part).text IS NOT NULL
    OR (part).kind = 'call' AND coalesce((part).variant, 'custom') = 'custom'
    OR (part).role = 'user';

CREATE FUNCTION turnlog.wire_items(f turnlog.frame, e turnlog.turn_events) RETURNS json[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    wire text := turnlog.replayed(e.wire, e.data, e.marks, e.turn_no, e.seq, f.marks_from, f.marks_dropped);
BEGIN
    RETURN CASE WHEN e.items IS NULL THEN ARRAY[wire::json] ELSE turnlog.elements(('[' || wire || ']')::json) END;
END
$$;

-- The parts of one message event, with its stamps applied.
CREATE FUNCTION turnlog.event_parts(e turnlog.turn_events, wanted text, items json[]) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    native boolean := e.format = wanted;
    part turnlog.part;
    part_no int := 0;
    item json;
    read turnlog.part[];
    parts turnlog.part[] := '{}';
BEGIN
    FOR item_no IN 1..cardinality(items) LOOP
        item := turnlog.readable(items[item_no]);
        read := turnlog.read_item(e.format, item);
        FOREACH part IN ARRAY read LOOP
            part_no := part_no + 1;
            part.seq := e.seq;
            part.message := turnlog.part_ref(e.seq, item_no);
            part.item := CASE WHEN native THEN item_no END;
            part.siblings := cardinality(read);
            part.attaches := part.kind = 'call' AND (turnlog.traits(e.format)).results_follow = 'nothing';
            part.changed := part.mark = '!';
            IF part.kind = 'call' THEN
                part.ref := turnlog.part_ref(e.seq, part_no);
                part.renamed := part_no = ANY (CASE WHEN native THEN e.clashes ELSE e.reused END)
                    OR NOT turnlog.accepts_call_id(wanted, part.id, native);
            ELSIF part.kind = 'result' THEN
                part.ref := e.answers[part_no];
            END IF;
            IF NOT native THEN
                part.kind := CASE WHEN turnlog.is_portable(part) THEN part.kind ELSE 'void' END;
                part.raw := NULL;
                part.item_id := NULL;
            ELSIF -part_no = ANY (e.clashes) THEN
                part.kind := CASE WHEN part.kind IN ('reasoning', 'hosted_call', 'opaque') THEN 'void'
                                  ELSE part.kind END;
                part := turnlog.without_item_id(part);
            END IF;
            parts := parts || part;
        END LOOP;
    END LOOP;
    RETURN parts;
END
$$;

CREATE FUNCTION turnlog.without_item_id(part turnlog.part) RETURNS turnlog.part
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    part.item_id := NULL;
    part.changed := true;
    RETURN part;
END
$$;

-- A row that no message backs: text that was streamed, or the model's line in place of a failure notice.
CREATE FUNCTION turnlog.bare_part(e turnlog.turn_events) RETURNS turnlog.part
LANGUAGE plpgsql STABLE AS $$
DECLARE
    failure json := turnlog.readable(e.data);
    part turnlog.part := CASE
        WHEN e.ending IS NULL THEN turnlog.new_part(
            'assistant', CASE WHEN turnlog.is_blank(e.content) THEN 'void' ELSE 'text' END, 'a', NULL, e.content)
        ELSE turnlog.new_part('user', 'text', 'U', NULL, turnlog.sanitised(format(
            'Previous execution failed: step=%s; reason=%s',
            coalesce(failure ->> 'step', 'unknown'), coalesce(failure ->> 'reason', 'unknown'))))
    END;
BEGIN
    part.seq := e.seq;
    part.message := turnlog.part_ref(e.seq, 1);
    RETURN part;
END
$$;

-- sql/context/collect.sql
-- One turn as parts, and the stored items that the native ones come from.
-- Presence, order and text come from the gated transcript. The log gives the wire form, and what only the model sees.
-- disturbed rises wherever the turn is no longer what it was: signed reasoning after that point goes,
-- if its seq is lower.
CREATE FUNCTION turnlog.collect_turn(
    f turnlog.frame, in_turn int, INOUT disturbed int, OUT parts turnlog.part[], OUT originals text[]
) LANGUAGE plpgsql STABLE AS $$
DECLARE
    e turnlog.turn_events;
    items json[];
    read turnlog.part[];
    part turnlog.part;
    previous turnlog.part;
    ord int := 0;
    altered boolean;
    stranded boolean; -- the next item's id is only valid behind reasoning that is gone
BEGIN
    parts := '{}';
    originals := '{}';
    FOR e IN
        SELECT * FROM (SELECT s.* FROM turnlog.turn_events s
                       WHERE s.task_id = f.task_id AND s.turn_no BETWEEN in_turn AND in_turn
                       ORDER BY s.turn_no, s.seq) AS steps
        ORDER BY stands_at, seq
    LOOP
        IF e.visible AND e.content IS NULL THEN
            SELECT s.text INTO e.content FROM turnlog.streams s WHERE s.task_id = f.task_id AND s.seq = e.stands_at;
        END IF;
        altered := hashtextextended(e.content, e.seq) <> e.text_hash;
        IF e.hidden_at IS NOT NULL OR e.has_row AND (e.visible IS NOT TRUE OR e.content IS NULL) THEN
            disturbed := greatest(disturbed, e.hidden_at);
            stranded := e.shape ~ 'T[?!]*$';
            ord := ord + 1;
            CONTINUE;
        ELSIF e.event_type = 'message' THEN
            items := CASE WHEN e.wire IS NULL AND e.marks IS NULL THEN ARRAY[e.data] ELSE turnlog.wire_items(f, e) END;
            read := turnlog.event_parts(e, f.format, items);
            IF altered THEN
                read := turnlog.with_text(read, e.content, e.gated);
            END IF;
        ELSE
            items := '{}';
            read := ARRAY[turnlog.bare_part(e)];
        END IF;
        FOREACH part IN ARRAY read LOOP
            ord := ord + 1;
            part.ord := ord;
            part.item := part.item + cardinality(originals);
            IF stranded AND part.item_id IS NOT NULL AND part.kind IN ('text', 'call') THEN
                part := turnlog.without_item_id(part);
            END IF;
            stranded := part.kind = 'void' AND part.mark = 'T';
            CONTINUE WHEN part.kind = 'void' OR part.mark = 'K' AND part.seq < disturbed;
            IF part.attaches AND previous.role = 'assistant' AND (previous.item IS NULL) = (part.item IS NULL) THEN
                part.message := previous.message;
            END IF;
            parts := parts || part;
            previous := part;
        END LOOP;
        FOR n IN 1..cardinality(items) LOOP
            originals := originals || CASE WHEN e.format = f.format THEN items[n]::text END;
        END LOOP;
        IF altered OR e.gated OR e.was_gated THEN
            disturbed := turnlog.for_good();
        END IF;
    END LOOP;
END
$$;

-- sql/context/pair.sql
-- A call as the model sees it: under an alias, if its own id cannot be used.
CREATE FUNCTION turnlog.shown_call(call turnlog.part, renamed boolean) RETURNS turnlog.part
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF renamed THEN
        call.id := turnlog.call_alias(turnlog.id_key('call', call.id), call.ref);
        call.changed := true;
    END IF;
    RETURN call;
END
$$;

-- A result that matches its call's id and sort of tool. With no result, the fixed one.
CREATE FUNCTION turnlog.shown_result(call turnlog.part, result turnlog.part) RETURNS turnlog.part
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    IF result.kind IS NULL THEN
        result := turnlog.new_part('tool', 'result', 'r', is_error => true,
            words => 'No result was recorded for this tool call. Its outcome is unknown, and it may have run.');
        result.ref := call.ref;
    END IF;
    IF coalesce(nullif(result.variant, 'interim'), '')
       NOT IN (coalesce(call.variant, ''), coalesce(nullif(call.variant, 'tool_search'), '')) THEN
        result.raw := NULL;
        result.item := NULL;
    END IF;
    result.changed := result.changed OR result.id <> call.id;
    result.id := call.id;
    result.variant := call.variant;
    RETURN result;
END
$$;

-- True if pair_calls would change nothing: each message's few calls are plain ones, and their results come next.
CREATE FUNCTION turnlog.is_paired(parts turnlog.part[]) RETURNS boolean
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    part turnlog.part;
    previous turnlog.part;
    refs bigint[] := '{}'; -- of the calls that are open
    ids text[] := '{}';
BEGIN
    FOREACH part IN ARRAY parts LOOP
        IF part.kind = 'call' AND (refs = '{}' OR previous.kind = 'call' AND previous.message = part.message)
           AND part.renamed IS NOT TRUE AND part.variant IS NULL AND part.id <> ALL (ids) AND cardinality(ids) < 64 THEN
            refs := refs || part.ref;
            ids := ids || part.id;
        ELSIF part.kind = 'result' AND part.variant IS NULL AND part.id = ids[array_position(refs, part.ref)] THEN
            refs := array_remove(refs, part.ref);
            ids := array_remove(ids, part.id);
        ELSIF part.kind IN ('call', 'result') OR refs <> '{}' THEN
            RETURN false;
        END IF;
        previous := part;
    END LOOP;
    RETURN refs = '{}';
END
$$;

-- Gives each call exactly one result, where the format wants it, and leaves out results that have no call.
-- A history that the format accepts as it is keeps its order.
CREATE FUNCTION turnlog.pair_calls(parts turnlog.part[], results_follow text) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF turnlog.is_paired(parts) THEN
        RETURN parts;
    END IF;
    RETURN ARRAY(
        WITH numbered AS (
            SELECT p AS part, p.ord, p.ref, p.id, p.kind, p.role, p.item IS NOT NULL AS native,
                   max(p.ord) FILTER (WHERE p.role = 'assistant') OVER (PARTITION BY p.message) AS message_end,
                   count(*) FILTER (WHERE p.role <> 'assistant') OVER (ORDER BY p.ord) AS run,
                   count(*) FILTER (WHERE p.role = 'user') OVER (ORDER BY p.ord) AS users_before,
                   bool_or(p.variant = 'reference') OVER () AS refers
            FROM unnest(parts) p
        ), exchanges AS (
            SELECT ref, array_agg(part ORDER BY ord) FILTER (WHERE kind = 'result') AS results,
                   bool_and(native) AS native, min(users_before) = max(users_before) AS unbroken,
                   min(run) FILTER (WHERE kind = 'result') AS result_run,
                   (array_agg(part) FILTER (WHERE kind = 'call'))[1] AS call,
                   min(run) FILTER (WHERE kind = 'call') AS run,
                   min(message_end) FILTER (WHERE kind = 'call') AS message_end
            FROM numbered WHERE ref IS NOT NULL GROUP BY ref HAVING bool_or(kind = 'call')
        ), anchored AS (
            -- Results follow their call's message, or a whole run of messages that is answered in full and at once.
            SELECT *, CASE WHEN results_follow = 'run' AND bool_and(native AND results IS NOT NULL) OVER same_run
                                AND min(result_run) OVER same_run = run + 1
                           THEN min((results[1]).ord) OVER same_run - 1 ELSE message_end END AS anchor
            FROM exchanges WINDOW same_run AS (PARTITION BY run)
        ), named AS (
            SELECT results, native, unbroken, anchor, turnlog.shown_call(call,
                       (call).renamed OR row_number() OVER (PARTITION BY anchor, (call).id ORDER BY ref) > 1) AS call
            FROM anchored
        )
        SELECT part FROM (
            SELECT part, ord AS place, 0 AS rank, 0 AS tie FROM numbered
            -- A result with no call may answer one that the provider holds, and that the turn only refers to.
            WHERE kind NOT IN ('call', 'result') OR ref IS NULL AND native AND (part).raw IS NOT NULL AND refers
            UNION ALL
            SELECT call, (call).ord, 0, 0 FROM named
            UNION ALL
            SELECT turnlog.shown_result(call, NULL), anchor, 2, (call).ord FROM named
            WHERE results IS NULL AND NOT (native AND (call).mark = 'A') -- an async call may stay open
            UNION ALL
            -- Only a native interim result has successors. They stay where they are; another format gets the last.
            SELECT turnlog.shown_result(call, results[n]),
                   CASE WHEN native AND (results_follow = 'nothing' AND unbroken OR n > 1) THEN (results[n]).ord
                        ELSE anchor END,
                   1, (results[n]).ord
            FROM named, generate_subscripts(results, 1) AS n
            WHERE n = cardinality(results) OR native AND (results[n]).variant = 'interim'
        ) placed ORDER BY place, rank, tie);
END
$$;

-- sql/context/render_turn.sql
CREATE TYPE turnlog.rendered AS (messages text, items int, preamble text, disturbed int);

-- One message. If it is a stored item with all its parts and none changed, it is that item, byte for byte.
CREATE FUNCTION turnlog.write_message(format text, parts turnlog.part[], intact boolean, original text) RETURNS text[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    envelope json;
BEGIN
    IF intact AND cardinality(parts) = (parts[1]).siblings THEN
        RETURN ARRAY[original];
    END IF;
    envelope := turnlog.readable(original::json);
    RETURN turnlog.write_items(format, parts, envelope);
END
$$;

-- Neighbouring parts make one message if they share a native item or a foreign message, or are all foreign results.
CREATE FUNCTION turnlog.write_turn(
    format text, parts turnlog.part[], originals text[], OUT messages text[], OUT preamble text[]
)
LANGUAGE plpgsql STABLE AS $$
DECLARE
    part turnlog.part;
    first turnlog.part;
    members turnlog.part[] := '{}';
    intact boolean;
    key text;
    open_key text;
    item text;
BEGIN
    messages := '{}';
    FOREACH part IN ARRAY parts || turnlog.new_part('end', 'void', '!') LOOP
        key := CASE WHEN part.item IS NOT NULL THEN 'item ' || part.item WHEN part.kind = 'result' THEN 'results'
                    ELSE concat(part.role, part.message) END;
        IF key <> open_key THEN
            FOREACH item IN ARRAY turnlog.write_message(format, members, intact, originals[first.item]) LOOP
                IF first.role = 'preamble' THEN
                    preamble := preamble || item;
                ELSE
                    messages := messages || item;
                END IF;
            END LOOP;
            members := '{}';
        END IF;
        IF cardinality(members) = 0 THEN
            first := part;
            open_key := key;
            intact := part.item IS NOT NULL;
        END IF;
        intact := intact AND part.changed IS NOT TRUE AND part.ord = first.ord + cardinality(members);
        members := members || part;
    END LOOP;
END
$$;

-- A turn that cannot be replayed as stored. Every repair is made here, while reading, and none is stored.
CREATE FUNCTION turnlog.render_turn(f turnlog.frame, in_turn int, disturbed int) RETURNS turnlog.rendered
LANGUAGE plpgsql STABLE AS $$
DECLARE
    turn record := turnlog.collect_turn(f, in_turn, disturbed);
    parts turnlog.part[] := turnlog.pair_calls(turn.parts, (f.traits).results_follow);
    written record;
BEGIN
    parts := turnlog.arrange(f.format, parts, in_turn, in_turn <= f.first_turn, in_turn = f.last_turn);
    written := turnlog.write_turn(f.format, parts, turn.originals);
    RETURN ROW(array_to_string(written.messages, ','), cardinality(written.messages),
               CASE WHEN written.preamble IS NOT NULL THEN turnlog.write_preamble(written.preamble) END,
               turn.disturbed);
END
$$;

-- As the user's words: a summary is made of what users and tools said, so it gets no system authority.
CREATE FUNCTION turnlog.render_summary(f turnlog.frame) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    data json := (turnlog.event_at(f.task_id, (f.summary).seq)).data;
BEGIN
    RETURN (turnlog.write_items(
        f.format,
        ARRAY[turnlog.new_part('user', 'text', 'U', NULL,
            E'Summary of the earlier conversation:\n' || turnlog.sanitised(turnlog.readable(data) ->> 'summary'))],
        NULL))[1];
END
$$;

-- sql/context/outline.sql
-- A rendered turn or, with no messages, a run of turns to be read from the log as stored.
CREATE TYPE turnlog.piece AS (first_turn int, last_turn int, messages text);

-- The turns from from_turn on that are all settled, or all not: where they end, and whether they can go unjudged.
CREATE FUNCTION turnlog.next_run(
    f turnlog.frame, from_turn int, to_turn int, disturbed int, OUT last_turn int, OUT trusted boolean
) LANGUAGE plpgsql STABLE AS $$
DECLARE
    ahead varbit := substring(f.settled FROM turnlog.block_bit(from_turn)) || B'0';
    hashes record;
BEGIN
    trusted := turnlog.is_settled(f.settled, from_turn);
    last_turn := least(to_turn, turnlog.block_start(from_turn) - 1
        + (nullif(position(CASE WHEN trusted THEN B'0' ELSE B'1' END IN ahead), 0) - 1) * turnlog.block_size());
    -- What has changed before these turns since they began may have disturbed their signed reasoning.
    IF trusted AND (f.traits).binds_reasoning AND disturbed > 0 THEN
        trusted := disturbed <= coalesce((turnlog.turn_at(f.task_id, from_turn)).seq, 0);
    END IF;
    IF trusted THEN
        hashes := turnlog.block_hashes(f.task_id, f.format, from_turn, last_turn);
        trusted := (hashes.shown = hashes.settled) IS TRUE;
    END IF;
END
$$;

-- A span of turns as pieces. If it has the context's last turn, then last_items counts that turn's items, and
-- before_last is what disturbed was before it.
CREATE FUNCTION turnlog.outline(
    f turnlog.frame, from_turn int, to_turn int, INOUT disturbed int,
    OUT pieces turnlog.piece[], OUT preamble text, OUT last_items int, OUT before_last int
) LANGUAGE plpgsql STABLE AS $$
DECLARE
    unsent int := from_turn;
    run record;
    through int;
    plan turnlog.turn_plan;
    turn turnlog.rendered;
BEGIN
    WHILE from_turn <= to_turn LOOP
        through := to_turn;
        -- A few turns are judged sooner than a run is found and checked.
        IF f.settled IS NOT NULL AND to_turn - from_turn > turnlog.block_size() THEN
            run := turnlog.next_run(f, from_turn, to_turn, disturbed);
            through := run.last_turn;
            IF run.trusted THEN
                from_turn := through + 1;
                CONTINUE;
            END IF;
        END IF;
        FOREACH plan IN ARRAY turnlog.plan_turns(f.task_id, f.format, from_turn, through, f.last_turn) LOOP
            before_last := CASE WHEN plan.turn_no = f.last_turn THEN disturbed END;
            IF plan.action <> 'replay' OR plan.first_signed < disturbed THEN
                IF unsent < plan.turn_no THEN
                    pieces := pieces || ROW(unsent, plan.turn_no - 1, NULL)::turnlog.piece;
                END IF;
                unsent := plan.turn_no + 1;
                CONTINUE WHEN plan.action = 'skip';
                turn := turnlog.render_turn(f, plan.turn_no, disturbed);
                IF turn.items > 0 THEN
                    pieces := pieces || ROW(plan.turn_no, plan.turn_no, turn.messages)::turnlog.piece;
                END IF;
                plan.items := turn.items;
                preamble := coalesce(preamble, turn.preamble);
                disturbed := turn.disturbed;
            END IF;
            last_items := CASE WHEN plan.turn_no = f.last_turn THEN plan.items END;
            disturbed := greatest(disturbed, plan.last_seq);
        END LOOP;
        from_turn := through + 1;
    END LOOP;
    IF unsent <= to_turn THEN
        pieces := pieces || ROW(unsent, to_turn, NULL)::turnlog.piece;
    END IF;
END
$$;

-- sql/context/cursor.sql
-- What a caller holds. All but its last turn still stands if the frame, the gate and the log up to seq are what they
-- were, and no later event has touched an earlier turn.
CREATE TYPE turnlog.held AS (
    fingerprint bigint,
    seq         int,
    nonce       int,
    last_turn   int,
    last_items  int,
    disturbed   int
);

-- Where the log stands, and everything outside it that the context depends on.
CREATE FUNCTION turnlog.held_now(head turnlog.task_heads, f turnlog.frame) RETURNS turnlog.held
LANGUAGE plpgsql STABLE AS $$
DECLARE
    now turnlog.held;
BEGIN
    SELECT e.seq, e.nonce, f.last_turn, 0 INTO now.seq, now.nonce, now.last_turn, now.last_items
    FROM turnlog.trace_events e WHERE e.task_id = f.task_id ORDER BY e.seq DESC LIMIT 1;
    now.fingerprint := hashtextextended(
        concat_ws(' ', f.format, f.first_turn, f.marks_from, f.marks_dropped,
                  head.summaries_seq, extract(epoch FROM head.rebuilt_at), f.task_id),
        CASE WHEN head.typed THEN turnlog.gate_version() ELSE 0 END);
    RETURN now;
END
$$;

-- The cursor's state if it still stands, else NULL.
CREATE FUNCTION turnlog.still_held(task text, cursor text, now turnlog.held) RETURNS turnlog.held
LANGUAGE plpgsql STABLE AS $$
DECLARE
    held turnlog.held;
    stands boolean;
BEGIN
    IF cursor !~ '^\(-?[0-9]+(,[0-9]+){5}\)$' THEN
        PERFORM turnlog.refuse('invalid_input', 'that is not a cursor that context_since returned');
    END IF;
    held := cursor::turnlog.held;
    IF held.fingerprint <> now.fingerprint OR held.last_turn NOT BETWEEN 1 AND now.last_turn THEN
        RETURN NULL;
    END IF;
    SELECT bool_or(e.seq = held.seq AND e.nonce = held.nonce)
           AND NOT bool_or(e.seq > held.seq AND e.turn_no < held.last_turn
                           AND (turnlog.alters_turn(e.shape, e.row_position) OR e.event_type = 'rewound'))
    INTO stands FROM turnlog.trace_events e WHERE e.task_id = task AND e.seq >= held.seq;
    RETURN CASE WHEN stands THEN held END;
END
$$;

-- sql/context/context_rows.sql
-- The spans of turns to show from a turn on, in order. {-1,-1} stands for the summary.
CREATE FUNCTION turnlog.spans(f turnlog.frame, from_turn int) RETURNS int[]
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    spans int[] := CASE WHEN from_turn = 0 THEN '{{0,0}}' ELSE '{}' END::int[];
    exposed int;
BEGIN
    IF (f.summary).seq IS NOT NULL AND f.last_turn > 0 THEN
        spans := spans || CASE WHEN from_turn = 0 THEN '{{-1,-1}}'::int[] END;
        FOR exposed IN
            SELECT n FROM unnest((f.summary).exposed) n
            WHERE n BETWEEN greatest(f.first_turn, from_turn) AND f.last_turn ORDER BY n
        LOOP
            spans := spans || ARRAY[[exposed, exposed]];
        END LOOP;
        from_turn := greatest(from_turn, (f.summary).through + 1);
    ELSIF NOT f.cut THEN
        RETURN ARRAY[[from_turn, f.last_turn]];
    END IF;
    RETURN spans || ARRAY[[greatest(f.first_turn, from_turn), f.last_turn]];
END
$$;

-- The context as rows, which reach a client sooner than one large value. Each holds one or more messages, joined by
-- commas. The last has no turn_no, and holds the rest of the answer: {key, system, replaces, seq, cursor}.
CREATE FUNCTION turnlog.context_rows(
    task_id text, format text DEFAULT NULL, last_turns int DEFAULT NULL, max_bytes int DEFAULT NULL,
    step int DEFAULT NULL, cursor text DEFAULT NULL, tenant text DEFAULT NULL
) RETURNS TABLE (turn_no int, messages text)
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET work_mem = '32MB' AS $$
#variable_conflict use_variable
DECLARE
    head turnlog.task_heads := turnlog.read_head(task_id, tenant);
    f turnlog.frame := turnlog.frame_of(head, format, last_turns, max_bytes, step);
    now turnlog.held := turnlog.held_now(head, f);
    held turnlog.held;
    span int[];
    outline record;
    piece turnlog.piece;
    preamble text;
    disturbed int := 0;
BEGIN
    IF cursor IS NOT NULL THEN
        held := turnlog.still_held(f.task_id, cursor, now);
        disturbed := coalesce(held.disturbed, 0);
    END IF;
    FOREACH span SLICE 1 IN ARRAY turnlog.spans(f, coalesce(held.last_turn, 0)) LOOP
        IF span[1] < 0 THEN
            RETURN QUERY SELECT 0, turnlog.render_summary(f);
            disturbed := greatest(disturbed, head.summaries_seq);
            CONTINUE;
        END IF;
        outline := turnlog.outline(f, span[1], span[2],
            CASE WHEN f.cut AND span[1] > 0 THEN turnlog.for_good() ELSE disturbed END);
        FOREACH piece IN ARRAY coalesce(outline.pieces, '{}') LOOP
            IF piece.messages IS NOT NULL THEN
                turn_no := piece.first_turn;
                messages := piece.messages;
                RETURN NEXT;
                CONTINUE;
            END IF;
            RETURN QUERY
            SELECT e.turn_no, turnlog.replayed(e.wire, e.data, e.marks, e.turn_no, e.seq, f.marks_from, f.marks_dropped)
            FROM turnlog.trace_events e
            WHERE e.task_id = f.task_id AND e.turn_no BETWEEN piece.first_turn AND piece.last_turn
              AND e.shape IS NOT NULL AND e.role IS NOT NULL
            ORDER BY e.turn_no, e.seq;
        END LOOP;
        preamble := coalesce(preamble, outline.preamble);
        disturbed := outline.disturbed;
        IF outline.before_last IS NOT NULL THEN
            now.disturbed := outline.before_last;
            now.last_items := coalesce(outline.last_items, 0);
        END IF;
    END LOOP;

    now.disturbed := coalesce(now.disturbed, disturbed);
    turn_no := NULL;
    messages := concat(
        '{"key":"', (f.traits).list_key, '","seq":', coalesce(now.seq, 0),
        ',"system":' || preamble, ',"replaces":' || held.last_items,
        CASE WHEN now.seq IS NOT NULL THEN ',"cursor":"' || now::text || '"' END, '}');
    RETURN NEXT;
END
$$;

COMMENT ON FUNCTION turnlog.context_rows IS
    'What context and context_since are built on, as rows. The fastest way to read a long context.';

-- sql/context/budget.sql
-- The bytes of a window's context, and how many of its latest turns would fit a budget beside what every window keeps.
CREATE FUNCTION turnlog.measure(
    task text, format text, last_turns int, step int, budget int, for_tenant text, OUT size bigint, OUT fitting int
)
LANGUAGE plpgsql STABLE AS $$
BEGIN
    SELECT max(running), count(*) FILTER (WHERE running <= budget AND turn_no > 0) INTO size, fitting
    FROM (
        SELECT turn_no, sum(sum(bytes)) OVER (ORDER BY turn_no > 0, turn_no DESC) AS running
        FROM (SELECT coalesce(r.turn_no, 0) AS turn_no,
                     CASE WHEN r.turn_no IS NOT NULL THEN octet_length(r.messages) + 1
                          ELSE octet_length(concat('{:[]}', r.messages::json -> 'key',
                                                   '"system":,' || (r.messages::json -> 'system'))) - 1
                     END AS bytes
              FROM turnlog.context_rows(task, format, last_turns, NULL, step, NULL, for_tenant) r) AS measured
        GROUP BY turn_no) AS turns;
END
$$;

-- The most turns whose context fits a budget, and at least one. It renders growing windows, not all of a long task.
CREATE FUNCTION turnlog.turns_within(task text, format text, last_turns int, budget int, step int, for_tenant text)
RETURNS int
LANGUAGE plpgsql STABLE AS $$
DECLARE
    most int := greatest(least(last_turns, turnlog.last_turn_no(task)), 1);
    turns int := least(8, most);
    window_of record;
BEGIN
    LOOP
        window_of := turnlog.measure(task, format, turns, NULL, budget, for_tenant);
        EXIT WHEN window_of.size > budget;
        IF turns = most THEN
            RETURN most;
        END IF;
        turns := least(most, turns * greatest(2, 1.1 * budget / window_of.size));
    END LOOP;
    -- A cut changes what is left a little (cache marks, signed reasoning), so the choice is measured again.
    LOOP
        turns := greatest(least(window_of.fitting, turns - 1), 1);
        window_of := turnlog.measure(task, format, turns, step, budget, for_tenant);
        EXIT WHEN turns = 1 OR window_of.size <= budget;
    END LOOP;
    RETURN turns;
END
$$;

-- sql/context/context.sql
CREATE FUNCTION turnlog.context_since(
    task_id text, cursor text DEFAULT NULL, format text DEFAULT NULL,
    last_turns int DEFAULT NULL, max_bytes int DEFAULT NULL, step int DEFAULT NULL, tenant text DEFAULT NULL,
    OUT context json, OUT replaces int, OUT next_cursor text, OUT seq int
) LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    list text;
    rest json;
BEGIN
    SELECT string_agg(r.messages, ',') FILTER (WHERE r.turn_no IS NOT NULL),
           min(r.messages) FILTER (WHERE r.turn_no IS NULL)
    INTO list, rest FROM turnlog.context_rows(task_id, format, last_turns, max_bytes, step, cursor, tenant) r;
    context := concat('{', '"system":' || (rest -> 'system')::text || ',', rest -> 'key', ':[', list, ']}');
    replaces := rest ->> 'replaces';
    next_cursor := rest ->> 'cursor';
    seq := rest ->> 'seq';
END
$$;

COMMENT ON FUNCTION turnlog.context_since IS
    'For a caller that holds a context: drop its last "replaces" messages and add these. '
    'If replaces is NULL, this is all of it.';

CREATE FUNCTION turnlog.context(
    task_id text, format text DEFAULT NULL, last_turns int DEFAULT NULL, max_bytes int DEFAULT NULL,
    step int DEFAULT NULL, tenant text DEFAULT NULL
) RETURNS json
LANGUAGE sql STABLE
RETURN (turnlog.context_since(task_id, NULL, format, last_turns, max_bytes, step, tenant)).context;

COMMENT ON FUNCTION turnlog.context IS
    'What the model gets: {"messages": ...}, {"input": ...} or {"system": ..., "messages": ...}. '
    'Always a valid request.';

-- sql/context/snapshots.sql
CREATE TYPE turnlog.snapshot AS (
    name text, format text, seq int, sha256 text, created_at timestamptz,
    events_behind int, turns_behind int, context json
);

CREATE FUNCTION turnlog.snapshot_named(task text, wanted text) RETURNS turnlog.trace_events
LANGUAGE plpgsql STABLE AS $$
DECLARE
    snapshot turnlog.trace_events;
BEGIN
    SELECT e.* INTO snapshot FROM turnlog.trace_events e
    WHERE e.task_id = task AND e.name BETWEEN wanted AND wanted ORDER BY e.name;
    RETURN snapshot;
END
$$;

CREATE FUNCTION turnlog.load_snapshot(task_id text, name text DEFAULT NULL, tenant text DEFAULT NULL)
RETURNS turnlog.snapshot
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    saved turnlog.trace_events;
    data json;
    events int;
    turns int;
BEGIN
    IF name IS NOT NULL THEN
        saved := turnlog.snapshot_named(task_id, name);
    ELSE
        SELECT e.* INTO saved FROM turnlog.trace_events e
        WHERE e.task_id = task_id AND e.event_type = 'snapshot' AND e.scrubbed IS NULL ORDER BY e.seq DESC LIMIT 1;
    END IF;
    IF saved.seq IS NULL OR saved.scrubbed OR (turnlog.read_head(task_id, tenant)).erased IS NOT FALSE THEN
        PERFORM turnlog.refuse('not_found',
            format('task %s has no such snapshot, or a redaction removed it', left(task_id, 512)));
    END IF;
    SELECT count(*), count(*) FILTER (WHERE e.role = 'user') INTO events, turns
    FROM turnlog.trace_events e WHERE e.task_id = task_id AND e.seq > saved.seq;
    data := turnlog.readable(saved.data);
    RETURN ROW(saved.name, data ->> 'format', saved.seq, encode(sha256(convert_to(data ->> 'context', 'UTF8')), 'hex'),
               saved.created_at, events, turns, (data ->> 'context')::json);
END
$$;

COMMENT ON FUNCTION turnlog.load_snapshot IS 'A snapshot by name, or the latest, with how far behind the log it is.';

-- The context is stored as a JSON string, so that it can be taken out again whatever escapes it holds.
CREATE FUNCTION turnlog.snapshot(
    task_id text, name text, format text DEFAULT NULL, last_turns int DEFAULT NULL, max_bytes int DEFAULT NULL,
    step int DEFAULT NULL, tenant text DEFAULT NULL
) RETURNS turnlog.snapshot
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    tenant := turnlog.current_tenant(tenant);
    IF (turnlog.read_head(task_id, tenant)).task_id IS NULL THEN
        PERFORM turnlog.refuse('not_found', format('there is no task %s', left(task_id, 512)));
    END IF;
    PERFORM turnlog.lock_task(task_id, tenant);
    format := coalesce(format, turnlog.stored_format(task_id));
    PERFORM turnlog.append_event(task_id, 'snapshot',
        json_build_object('name', name, 'format', format,
                          'context', turnlog.context(task_id, format, last_turns, max_bytes, step, tenant)::text),
        tenant => tenant);
    RETURN turnlog.load_snapshot(task_id, name, tenant);
END
$$;

COMMENT ON FUNCTION turnlog.snapshot IS 'Keeps the context as it is now, under a name that can never hold another.';

-- sql/admin/replay.sql
-- What the projections should hold, from the log alone. These write nothing, so they also run on a standby.

-- By turn number, the rewind that hid it.
CREATE FUNCTION turnlog.first_rewinds(task text) RETURNS int[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    rewind record;
    rewinds int[] := '{}';
BEGIN
    FOR rewind IN SELECT e.seq, e.turn_no, e.last_turn FROM turnlog.trace_events e
                  WHERE e.task_id = task AND e.event_type = 'rewound' ORDER BY e.seq LOOP
        FOR turn_no IN rewind.turn_no..rewind.last_turn LOOP
            rewinds[turn_no] := coalesce(rewinds[turn_no], rewind.seq);
        END LOOP;
    END LOOP;
    RETURN rewinds;
END
$$;

-- What a message event says. NULL for any other event, and for a scrubbed one.
CREATE FUNCTION turnlog.reading_of(e turnlog.trace_events) RETURNS turnlog.reading
LANGUAGE sql STABLE
RETURN CASE WHEN (e).event_type = 'message' AND (e).scrubbed IS NULL
            THEN turnlog.read_message((e).format, (e).data, (e).wire, (e).meta) END;

-- Row by row: the events that bear on it, in order. A rewind is the last thing to change a row.
CREATE FUNCTION turnlog.replayed_transcript(task text) RETURNS SETOF turnlog.transcript
LANGUAGE plpgsql STABLE AS $$
DECLARE
    rewinds int[] := turnlog.first_rewinds(task);
    story record;
    at_seq int;
    e turnlog.trace_events;
    line turnlog.transcript;
BEGIN
    FOR story IN
        SELECT p.at, min(l.turn_no) AS turn_no, array_agg(l.seq ORDER BY l.seq) AS seqs
        FROM turnlog.trace_events l
        CROSS JOIN unnest(turnlog.touched_rows(l.turn_no, l.seq, l.row_position, l.delivery, l.ending)) AS p (at)
        WHERE l.task_id = task AND coalesce(l.row_status, l.delivery, l.ending) IS NOT NULL GROUP BY p.at
    LOOP
        line := NULL;
        FOREACH at_seq IN ARRAY array_remove(story.seqs || rewinds[story.turn_no], NULL) LOOP
            e := turnlog.event_at(task, at_seq);
            line := turnlog.next_row(line, story.at, e, turnlog.reading_of(e));
        END LOOP;
        RETURN NEXT line;
    END LOOP;
END
$$;

-- A row for each id, and one with no key for each result.
CREATE FUNCTION turnlog.id_mentions(task text) RETURNS SETOF turnlog.wire_ids
LANGUAGE plpgsql STABLE AS $$
DECLARE
    rewinds int[] := turnlog.first_rewinds(task);
    at_seq int;
    e turnlog.trace_events;
    part turnlog.part;
    part_no int;
    entry turnlog.wire_ids;
BEGIN
    FOR at_seq IN
        SELECT l.seq FROM turnlog.events_and_hiders l
        WHERE l.task_id = task AND l.event_type = 'message' AND l.hidden_at IS NULL
    LOOP
        e := turnlog.event_at(task, at_seq);
        CONTINUE WHEN rewinds[e.turn_no] IS NOT NULL;
        part_no := 0;
        FOREACH part IN ARRAY (turnlog.reading_of(e)).parts LOOP
            part_no := part_no + 1;
            IF part.kind = 'call' THEN
                RETURN NEXT turnlog.id_row(e, part, part_no, true);
            ELSIF e.answers[part_no] IS NOT NULL AND part.variant IS DISTINCT FROM 'interim' THEN
                SELECT e.answers[part_no], e.seq, part.is_error INTO entry.ref, entry.result_seq, entry.is_error;
                RETURN NEXT entry;
            END IF;
            IF part.item_id IS NOT NULL THEN
                RETURN NEXT turnlog.id_row(e, part, part_no, false);
            END IF;
        END LOOP;
    END LOOP;
END
$$;

-- The rows of wire_ids, each call with its result folded in.
CREATE FUNCTION turnlog.replayed_ids(task text) RETURNS SETOF turnlog.wire_ids
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY SELECT * FROM (
        SELECT m.task_id, m.key, m.ref, m.turn_no, max(m.result_seq) OVER same_call, bool_or(m.is_error) OVER same_call,
               m.repeats, m.name, m.format
        FROM turnlog.id_mentions(task) m
        WINDOW same_call AS (PARTITION BY m.ref, m.name IS NULL AND m.key IS NOT NULL)) AS ids
    WHERE ids.key IS NOT NULL;
END
$$;

CREATE FUNCTION turnlog.replayed_head(task text) RETURNS turnlog.task_heads
LANGUAGE plpgsql STABLE AS $$
DECLARE
    head turnlog.task_heads;
    e turnlog.trace_events;
BEGIN
    FOR e IN SELECT l.* FROM turnlog.trace_events l WHERE l.task_id = task ORDER BY l.seq LOOP
        IF head.task_id IS NULL THEN
            head := turnlog.new_head(task, e.tenant, false);
        END IF;
        head := turnlog.next_head(head, e);
    END LOOP;
    RETURN CASE WHEN head.task_id IS NOT NULL THEN turnlog.scheduled(head) END;
END
$$;

-- sql/admin/verify.sql
CREATE TYPE turnlog.difference AS (task_id text, projection text, key text, problem text, columns text[]);

CREATE FUNCTION turnlog.differing_columns(stored text, replayed text) RETURNS text[]
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN ARRAY(
        SELECT key FROM json_each(turnlog.readable(stored::json)) s
        JOIN json_each(turnlog.readable(replayed::json)) r USING (key)
        WHERE s.value::text <> r.value::text ORDER BY key);
END
$$;

-- Every row of one task's projections, as stored and as replayed.
CREATE FUNCTION turnlog.both_versions(task text) RETURNS TABLE (projection text, key text, stored text, replayed text)
LANGUAGE plpgsql STABLE AS $$
DECLARE
    head turnlog.task_heads;
    expected turnlog.task_heads := turnlog.replayed_head(task);
    line turnlog.transcript;
    entry turnlog.wire_ids;
BEGIN
    SELECT h.* INTO head FROM turnlog.task_heads h WHERE h.task_id = task;
    SELECT head.locked_by, head.locked_at, head.rebuilt_at
    INTO expected.locked_by, expected.locked_at, expected.rebuilt_at;
    RETURN QUERY SELECT 'task_heads', task, CASE WHEN head.task_id IS NOT NULL THEN to_json(head)::text END,
                        CASE WHEN expected.task_id IS NOT NULL THEN to_json(expected)::text END;
    projection := 'transcript';
    FOR line IN SELECT t.* FROM turnlog.transcript t WHERE t.task_id = task LOOP
        key := line.position;
        stored := to_json(line);
        RETURN NEXT;
    END LOOP;
    projection := 'wire_ids';
    FOR entry IN SELECT w.* FROM turnlog.wire_ids w WHERE w.task_id = task LOOP
        key := entry.key || '/' || entry.ref;
        stored := to_json(entry);
        RETURN NEXT;
    END LOOP;
    IF expected.erased IS FALSE THEN
        RETURN QUERY SELECT 'transcript', t.position::text, NULL, to_json(t)::text
        FROM turnlog.replayed_transcript(task) t;
        RETURN QUERY SELECT 'wire_ids', w.key || '/' || w.ref, NULL, to_json(w)::text
        FROM turnlog.replayed_ids(task) w;
    ELSIF expected.erased THEN
        RETURN QUERY SELECT 'trace_events', min(e.seq)::text, '{}', NULL
        FROM turnlog.trace_events e WHERE e.task_id = task AND e.event_type <> 'erased' HAVING count(*) > 0;
    END IF;
END
$$;

CREATE FUNCTION turnlog.task_ids(after_task text DEFAULT '', max_rows int DEFAULT NULL) RETURNS SETOF text
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN QUERY
    (SELECT DISTINCT e.task_id FROM turnlog.trace_events e WHERE e.task_id > after_task ORDER BY 1 LIMIT max_rows)
    UNION (SELECT DISTINCT t.task_id FROM turnlog.transcript t WHERE t.task_id > after_task ORDER BY 1 LIMIT max_rows)
    UNION (SELECT h.task_id FROM turnlog.task_heads h WHERE h.task_id > after_task ORDER BY 1 LIMIT max_rows)
    ORDER BY 1 LIMIT max_rows;
END
$$;

COMMENT ON FUNCTION turnlog.task_ids IS
    'A page of the tasks of every tenant, to verify, rebuild or prune them one by one.';

-- STABLE, so it reads one snapshot, takes no lock, and sees no writer half-way.
CREATE FUNCTION turnlog.verify(task_id text DEFAULT NULL) RETURNS SETOF turnlog.difference
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    task text;
BEGIN
    FOREACH task IN ARRAY CASE WHEN task_id IS NULL THEN ARRAY(SELECT turnlog.task_ids()) ELSE ARRAY[task_id] END LOOP
        RETURN QUERY
        WITH found AS (
            SELECT v.projection, v.key,
                   CASE WHEN max(v.stored) IS NULL THEN 'missing'
                        WHEN max(v.replayed) IS NULL THEN 'unexpected'
                        ELSE 'differs' END AS problem,
                   turnlog.differing_columns(max(v.stored), max(v.replayed)) AS columns
            FROM turnlog.both_versions(task) v
            GROUP BY v.projection, v.key HAVING max(v.stored) IS DISTINCT FROM max(v.replayed))
        -- A task's place in the queue is worked out from its transcript, so it can only be judged once that is sound.
        SELECT task, d.* FROM found d
        WHERE NOT (d.projection = 'task_heads' AND d.problem = 'differs' AND d.columns <@ '{live_turn,ready_at}'
                   AND EXISTS (SELECT FROM found t WHERE t.projection = 'transcript'))
        ORDER BY d.projection, d.key;
    END LOOP;
END
$$;

COMMENT ON FUNCTION turnlog.verify IS
    'One row for each place where a projection differs from a replay of the log; none when sound. '
    'Read-only. NULL: every task.';

-- sql/admin/rebuild.sql
CREATE FUNCTION turnlog.rebuild_head(task text) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    head turnlog.task_heads := turnlog.replayed_head(task);
BEGIN
    IF head.task_id IS NULL THEN
        DELETE FROM turnlog.task_heads h WHERE h.task_id = task;
    ELSE
        head.rebuilt_at := clock_timestamp();
        PERFORM turnlog.save_head(head);
    END IF;
END
$$;

CREATE FUNCTION turnlog.rebuild(task_id text) RETURNS int
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    task ALIAS FOR task_id;
    line turnlog.transcript;
    entry turnlog.wire_ids;
    written int := 0;
BEGIN
    PERFORM turnlog.check_id('task_id', task);
    INSERT INTO turnlog.task_heads (task_id, tenant) VALUES (task, '') ON CONFLICT DO NOTHING;
    PERFORM turnlog.lock_task(task, NULL);
    DELETE FROM turnlog.transcript t WHERE t.task_id = task;
    DELETE FROM turnlog.wire_ids w WHERE w.task_id = task;
    IF (turnlog.event_at(task, turnlog.last_seq(task))).event_type <> 'erased' THEN
        FOR line IN SELECT * FROM turnlog.replayed_transcript(task) LOOP
            INSERT INTO turnlog.transcript VALUES (line.*);
            written := written + 1;
        END LOOP;
        FOR entry IN SELECT * FROM turnlog.replayed_ids(task) LOOP
            INSERT INTO turnlog.wire_ids VALUES (entry.*);
        END LOOP;
    END IF;
    PERFORM turnlog.rebuild_head(task);
    RETURN written;
END
$$;

COMMENT ON FUNCTION turnlog.rebuild IS
    'Replaces a task''s projections with a replay of its log, and returns its transcript rows.';

-- sql/admin/fork.sql
-- An event as the fork holds it: without retry keys, claims or fences. NULL if the fork does not need it.
CREATE FUNCTION turnlog.forked_event(e turnlog.trace_events, new_task text) RETURNS turnlog.trace_events
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    IF e.event_type LIKE 'delivery\_%' THEN
        IF e.ending IS NULL AND e.row_position IS NULL THEN
            RETURN NULL;
        END IF;
        e.event_type := CASE WHEN e.ending IS NULL THEN 'stream_settled' ELSE 'turn_' || e.ending END;
        e.data := CASE WHEN e.ending IS NULL THEN '{}' ELSE e.data END;
    END IF;
    SELECT new_task, true, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL
    INTO e.task_id, e.copied,
         e.event_id, e.attempt, e.expected_seq, e.delivery, e.due_at, e.batch, e.digest, e.opener_seq;
    RETURN e;
END
$$;

-- The copies keep their seq and their stamps, so the fork's context is the original's, byte for byte.
CREATE FUNCTION turnlog.copy_events(source turnlog.task_heads, new_task text, through int) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    rewinds int[] := turnlog.first_rewinds(source.task_id);
    summaries int[] := ARRAY(SELECT s.seq FROM unnest(source.summaries) s WHERE s.through <= copy_events.through);
    e turnlog.trace_events;
BEGIN
    FOR e IN
        SELECT l.* FROM turnlog.trace_events l
        WHERE l.task_id = source.task_id AND l.event_type NOT LIKE 'trace.%' AND l.event_type <> 'snapshot'
        ORDER BY l.seq
    LOOP
        CONTINUE WHEN NOT CASE e.event_type
            WHEN 'task_described' THEN true
            WHEN 'compacted' THEN e.seq = ANY (summaries)
            ELSE e.turn_no <= through AND rewinds[e.turn_no] IS NULL END;
        e := turnlog.forked_event(e, new_task);
        CONTINUE WHEN e.seq IS NULL;
        INSERT INTO turnlog.trace_events VALUES (e.*);
    END LOOP;
END
$$;

CREATE FUNCTION turnlog.fork(task_id text, new_task_id text, through_turn text DEFAULT NULL, tenant text DEFAULT NULL)
RETURNS turnlog.receipt
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    turn turnlog.transcript;
BEGIN
    tenant := turnlog.current_tenant(tenant);
    PERFORM turnlog.check_id('task_id', task_id), turnlog.check_id('new_task_id', new_task_id);
    PERFORM turnlog.lock_task(least(task_id, new_task_id), tenant),
            turnlog.lock_task(greatest(task_id, new_task_id), tenant);
    IF turnlog.last_seq(task_id) = 0 THEN
        PERFORM turnlog.refuse('not_found', format('there is no task %s', task_id));
    ELSIF turnlog.last_seq(new_task_id) = 0 THEN
        turn := CASE WHEN through_turn IS NOT NULL THEN turnlog.required_turn(task_id, through_turn) END;
        IF turn.status = 'rewound' THEN
            PERFORM turnlog.refuse('wrong_state', format('turn %s of task %s was rewound', through_turn, task_id));
        END IF;
        PERFORM turnlog.copy_events(
            turnlog.read_head(task_id, tenant), new_task_id, coalesce(turn.turn_no, turnlog.last_turn_no(task_id)));
        IF turnlog.last_seq(new_task_id) > 0 THEN
            PERFORM turnlog.rebuild(new_task_id);
        END IF;
    ELSIF (turnlog.keyed_event(new_task_id, 'turnlog.fork', NULL)).seq IS NULL THEN
        PERFORM turnlog.refuse('key_conflict', format('task %s already exists', new_task_id));
    END IF;
    RETURN turnlog.append_event(
        new_task_id, 'trace.forked', json_build_object('from', task_id, 'through_turn', through_turn),
        event_id => 'turnlog.fork', tenant => tenant);
END
$$;

COMMENT ON FUNCTION turnlog.fork IS
    'Copies a conversation, or its turns through one, to a new task: no claims, traces or snapshots.';

-- sql/admin/scrub.sql
-- Removes payloads and keeps the events. Their stamps still replay, and their digests still answer retries.
CREATE FUNCTION turnlog.scrub(task text, seqs int[]) RETURNS int
LANGUAGE plpgsql AS $$
DECLARE
    at_seq int;
    e turnlog.trace_events;
    paid record;
    removed int := 0;
BEGIN
    FOREACH at_seq IN ARRAY seqs LOOP
        e := turnlog.event_at(task, at_seq);
        CONTINUE WHEN e.seq IS NULL OR e.scrubbed;
        e.digest := CASE WHEN coalesce(e.event_id, e.ending, e.name) IS NOT NULL OR e.role = 'user'
                         THEN turnlog.digest(e) END;
        paid := turnlog.usage_of(CASE WHEN e.wire IS NOT NULL THEN e.data END, e.meta);
        e.meta := CASE WHEN paid.usage IS NOT NULL THEN to_json(paid) END;
        UPDATE turnlog.trace_events l
        SET data = '{}', meta = e.meta, wire = NULL, marks = NULL, text_hash = NULL, digest = e.digest, scrubbed = true
        WHERE l.task_id = task AND l.seq = e.seq;
        removed := removed + 1;
    END LOOP;
    RETURN removed;
END
$$;

-- sql/admin/redact.sql
-- Where else the text of a redacted event may be: its turn's deltas, but for those that another partial reply is made
-- of, and every later snapshot and summary that could have seen it.
CREATE FUNCTION turnlog.copies_of(redaction turnlog.trace_events, target turnlog.trace_events) RETURNS int[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    since int := least(target.seq, (turnlog.row_at(redaction.task_id, redaction.row_position)).seq);
    spoken boolean := target.role = 'assistant' OR target.event_type = 'delta';
    kept bigint[] := ARRAY(
        SELECT t.position FROM turnlog.transcript t
        WHERE t.task_id = redaction.task_id AND t.turn_no = redaction.turn_no
          AND t.message_seq IS NULL AND turnlog.is_visible(t.status));
BEGIN
    RETURN ARRAY(
        SELECT e.seq FROM turnlog.trace_events e
        WHERE e.task_id = redaction.task_id AND (
            spoken AND e.event_type = 'delta' AND e.turn_no = redaction.turn_no
               AND (e.row_position = ANY (kept)) IS NOT TRUE
            OR redaction.shape IS NOT NULL AND e.seq > since
               AND (e.event_type = 'snapshot' OR e.event_type = 'compacted' AND e.last_turn >= redaction.turn_no)));
END
$$;

CREATE FUNCTION turnlog.redact(task_id text, seq int) RETURNS int
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    head turnlog.task_heads := turnlog.lock_task(task_id, NULL);
    target turnlog.trace_events := turnlog.event_at(task_id, seq);
    redaction turnlog.trace_events;
    repeated_in int;
    scrubbed int;
BEGIN
    IF target.seq IS NULL OR head.erased THEN
        PERFORM turnlog.refuse('not_found', format('task %s has no event %s', left(task_id, 512), seq));
    ELSIF target.event_type = 'delivery_claimed' THEN
        PERFORM turnlog.refuse('invalid_input', 'a claim holds only its worker and its terms, which a replay needs');
    ELSIF EXISTS (SELECT FROM turnlog.trace_events r
                  WHERE r.task_id = task_id AND r.target_seq = seq AND r.event_type = 'redacted') THEN
        RETURN 0;
    END IF;
    SELECT s.superseded_by INTO repeated_in FROM turnlog.reasoning_streams s
    WHERE s.task_id = task_id AND s.seq = target.target_seq;
    INSERT INTO turnlog.trace_events AS e (task_id, event_type, data, target_seq, tenant)
    VALUES (task_id, 'redacted', json_build_object('seq', seq), seq, head.tenant) RETURNING e.* INTO redaction;
    scrubbed := turnlog.scrub(task_id, ARRAY[seq, redaction.target_seq] || turnlog.copies_of(redaction, target));
    IF target.event_type = 'task_described' THEN
        PERFORM turnlog.rebuild_head(task_id);
    END IF;
    RETURN scrubbed + CASE WHEN repeated_in IS NULL THEN 0 ELSE turnlog.redact(task_id, repeated_in) END;
END
$$;

COMMENT ON FUNCTION turnlog.redact IS
    'Hides one event and removes its payload, with the deltas, summaries and snapshots that may hold it. '
    'Returns the events scrubbed.';

-- sql/admin/erase.sql
-- The tombstone comes first, so the task reads as empty and refuses writes while later batches are still to run.
CREATE FUNCTION turnlog.erase(task_id text, max_rows int DEFAULT NULL) RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    head turnlog.task_heads := turnlog.lock_task(task_id, NULL);
    budget bigint := coalesce(max_rows, 9223372036854775807);
    deleted bigint;
BEGIN
    IF budget < 1 THEN
        PERFORM turnlog.refuse('invalid_input', 'max_rows must be at least 1');
    ELSIF head.task_id IS NULL THEN
        PERFORM turnlog.refuse('not_found', format('there is no task %s', left(task_id, 512)));
    ELSIF NOT head.erased THEN
        INSERT INTO turnlog.trace_events (task_id, event_type, turn_id, target_seq, tenant)
        VALUES (task_id, 'erased', '~0', 0, head.tenant);
    END IF;
    DELETE FROM turnlog.trace_events e WHERE e.task_id = task_id AND e.seq <= (SELECT max(seq) FROM (
        SELECT l.seq FROM turnlog.trace_events l WHERE l.task_id = task_id AND l.event_type <> 'erased'
        ORDER BY l.seq LIMIT budget) AS batch);
    GET DIAGNOSTICS deleted = ROW_COUNT;
    budget := budget - deleted;
    DELETE FROM turnlog.transcript t WHERE t.task_id = task_id AND t.position <= (SELECT max(position) FROM (
        SELECT r.position FROM turnlog.transcript r WHERE r.task_id = task_id
        ORDER BY r.position LIMIT budget) AS batch);
    GET DIAGNOSTICS deleted = ROW_COUNT;
    budget := budget - deleted;
    DELETE FROM turnlog.wire_ids w WHERE w.task_id = task_id AND w.key <= (SELECT max(key) FROM (
        SELECT r.key FROM turnlog.wire_ids r WHERE r.task_id = task_id
        ORDER BY r.key LIMIT budget) AS batch);
    GET DIAGNOSTICS deleted = ROW_COUNT;
    RETURN deleted < budget;
END
$$;

COMMENT ON FUNCTION turnlog.erase IS
    'Deletes a task but for a tombstone. '
    'With max_rows, call it again until it returns true; without, it does all at once.';

-- sql/admin/prune.sql
-- Deltas whose text nothing shows any more, and traces from before a time.
CREATE FUNCTION turnlog.prunable(task text, traces_before timestamptz, max_rows int) RETURNS int[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    superseded int[] := ARRAY(
        SELECT s.seq FROM turnlog.reasoning_streams s WHERE s.task_id = task AND s.superseded_by IS NOT NULL);
BEGIN
    RETURN ARRAY(
        SELECT e.seq FROM turnlog.trace_events e
        WHERE e.task_id = task AND e.scrubbed IS NULL AND CASE
            WHEN e.event_type <> 'delta' THEN e.event_type LIKE 'trace.%' AND e.created_at < traces_before
            WHEN e.row_position IS NULL THEN e.target_seq IS NULL OR e.target_seq = ANY (superseded)
            ELSE (SELECT t.message_seq IS NOT NULL OR t.status IN ('discarded', 'rewound') FROM turnlog.transcript t
                  WHERE t.task_id = task AND t.position = e.row_position) END
        ORDER BY e.seq DESC LIMIT max_rows);
END
$$;

-- An event stays, without its payload, if a retry, a replay or the task's seq still needs it.
CREATE FUNCTION turnlog.prune_task(task text, traces_before timestamptz, max_rows int) RETURNS int
LANGUAGE plpgsql AS $$
DECLARE
    seqs int[];
    at_seq int;
    last int;
BEGIN
    IF cardinality(turnlog.prunable(task, traces_before, 1)) = 0 OR (turnlog.lock_task(task, NULL)).erased THEN
        RETURN 0;
    END IF;
    seqs := turnlog.prunable(task, traces_before, max_rows);
    last := turnlog.last_seq(task);
    FOREACH at_seq IN ARRAY seqs LOOP
        DELETE FROM turnlog.trace_events e
        WHERE e.task_id = task AND e.seq = at_seq AND e.seq NOT IN (1, last)
          AND coalesce(e.event_id, e.row_status) IS NULL AND (strpos(e.meta::text, '"usage"') > 0) IS NOT TRUE;
        IF NOT FOUND THEN
            PERFORM turnlog.scrub(task, ARRAY[at_seq]);
        END IF;
    END LOOP;
    RETURN cardinality(seqs);
END
$$;

CREATE FUNCTION turnlog.prune(
    task_id text DEFAULT NULL, traces_older_than interval DEFAULT NULL, max_rows int DEFAULT 10000
) RETURNS int
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    task text;
    pruned int := 0;
BEGIN
    IF coalesce(max_rows, 0) < 1 OR traces_older_than < '0' THEN
        PERFORM turnlog.refuse('invalid_input', 'max_rows must be at least 1, and traces_older_than not negative');
    END IF;
    FOREACH task IN ARRAY CASE WHEN task_id IS NULL THEN ARRAY(SELECT turnlog.task_ids()) ELSE ARRAY[task_id] END LOOP
        pruned := pruned + turnlog.prune_task(task, now() - traces_older_than, max_rows - pruned);
        EXIT WHEN pruned = max_rows;
    END LOOP;
    RETURN pruned;
END
$$;

COMMENT ON FUNCTION turnlog.prune IS
    'Reclaims completed deltas, and traces if given an age. '
    'Returns how many; call it again while that equals max_rows.';

-- sql/admin/status.sql
CREATE VIEW turnlog.backlog AS
SELECT count(*) FILTER (WHERE q.delivery_status = 'pending') AS pending,
       min(q.pending_since) AS oldest_pending_at,
       count(q.lease_until) AS leased,
       count(*) FILTER (WHERE q.lease_until <= statement_timestamp()) AS expired_leases,
       count(*) FILTER (WHERE q.delivery_status = 'waiting') AS waiting,
       count(*) FILTER (WHERE q.delivery_status = 'outcome_unknown') AS outcome_unknown
FROM turnlog.every_queue_entry q;

CREATE VIEW turnlog.status AS
SELECT (SELECT max(version_num) FROM turnlog.alembic_version) AS revision, b.*,
       pg_total_relation_size('turnlog.trace_events') AS log_bytes,
       pg_total_relation_size('turnlog.transcript') + pg_total_relation_size('turnlog.wire_ids')
           + pg_total_relation_size('turnlog.task_heads') AS projection_bytes
FROM turnlog.backlog b;

COMMENT ON VIEW turnlog.status IS
    'One row for the whole database: backlog, oldest pending turn, expired leases and sizes.';

-- sql/access/planner.sql
-- Every statement behind an entry point is a key lookup or an index range on one task. Pinning that keeps a plan that
-- was cached while the tables were empty from scanning them once they have grown. The page cost is so high that
-- one more level in an index counts for nothing, and the index that gives the wanted order always wins.
DO $$
DECLARE
    entry regprocedure;
BEGIN
    FOR entry IN
        SELECT p.oid FROM pg_proc p
        WHERE p.pronamespace = 'turnlog'::regnamespace AND (
            p.prosecdef AND p.proname NOT IN (
                'append', 'append_event', 'join_deltas', 'list_tasks', 'reasoning_text', 'require_revision', 'usage_of')
            -- append itself only inserts. These are where it looks something up.
            OR p.proname IN ('append_batch', 'receipt_of', 'repeated_event'))
        ORDER BY p.proname
    LOOP
        EXECUTE format('ALTER FUNCTION %s SET plan_cache_mode = force_generic_plan SET enable_seqscan = off '
                       'SET enable_bitmapscan = off SET jit = off SET random_page_cost = 100', entry);
    END LOOP;
END
$$;

-- sql/access/grants.sql
-- Each role is granted what the one before it has, directly, so a DBA who makes the roles need not nest them.
REVOKE ALL ON SCHEMA turnlog FROM PUBLIC;
REVOKE ALL ON ALL TABLES IN SCHEMA turnlog FROM PUBLIC;
REVOKE ALL ON ALL FUNCTIONS IN SCHEMA turnlog FROM PUBLIC;

GRANT USAGE ON SCHEMA turnlog TO turnlog_ui, turnlog_service, turnlog_admin;

GRANT SELECT ON turnlog.messages, turnlog.tasks, turnlog.tool_calls, turnlog.alembic_version
TO turnlog_ui, turnlog_service, turnlog_admin;
GRANT EXECUTE ON FUNCTION
    turnlog.changes, turnlog.list_messages, turnlog.list_tasks, turnlog.list_tool_calls, turnlog.require_revision,
    -- A view calls these with its reader's rights. None reads a table.
    turnlog.current_tenant, turnlog.is_visible, turnlog.is_summarised, turnlog.join_deltas
TO turnlog_ui, turnlog_service, turnlog_admin;

GRANT SELECT ON turnlog.trace_events, turnlog.transcript, turnlog.queue, turnlog.reasoning, turnlog.usage
TO turnlog_service, turnlog_admin;
GRANT INSERT (
    task_id, event_id, turn_id, event_type, format, data, meta, attempt, created_at, tenant, expected_seq, delivery)
ON turnlog.trace_events TO turnlog_service, turnlog_admin;
GRANT EXECUTE ON FUNCTION
    turnlog.append, turnlog.append_event, turnlog.retract, turnlog.rewind, turnlog.compact, turnlog.fork,
    turnlog.submit, turnlog.claim, turnlog.renew, turnlog.dispatch, turnlog.suspend, turnlog.requeue,
    turnlog.complete, turnlog.fail, turnlog.cancel,
    turnlog.context, turnlog.context_since, turnlog.context_rows, turnlog.snapshot, turnlog.load_snapshot,
    turnlog.history, turnlog.list_events, turnlog.list_queue, turnlog.list_reasoning, turnlog.list_usage,
    -- For the views, as above.
    turnlog.is_live, turnlog.reasoning_text, turnlog.usage_of, turnlog.token_count
TO turnlog_service, turnlog_admin;

GRANT SELECT ON turnlog.status TO turnlog_admin;
GRANT SELECT, INSERT, UPDATE, DELETE ON turnlog.allowed_types, turnlog.placeholders TO turnlog_admin;
GRANT EXECUTE ON FUNCTION
    turnlog.verify, turnlog.rebuild, turnlog.erase, turnlog.redact, turnlog.prune, turnlog.task_ids,
    -- For the check on placeholders.
    turnlog.is_blank, turnlog.whitespace
TO turnlog_admin;

-- The views and functions run with the owner's rights and filter by tenant themselves. These cover direct reads.
ALTER TABLE turnlog.trace_events ENABLE ROW LEVEL SECURITY;
ALTER TABLE turnlog.transcript ENABLE ROW LEVEL SECURITY;
CREATE POLICY own_tenant ON turnlog.trace_events USING (tenant = turnlog.current_tenant());
CREATE POLICY own_tenant ON turnlog.transcript USING (tenant = turnlog.current_tenant());
