CREATE TYPE turnlog.format_traits AS (
    list_key          text,
    preamble_key      text,
    tools_key         text,
    stored_as         text,
    is_default        boolean,
    takes_plain       boolean,
    replies_are_items boolean,
    results_may_wait  boolean,
    results_together  boolean,
    alternates        boolean,
    joins_replies     boolean,
    reuses_ids        boolean,
    id_forbids        text,
    foreign_id_forbids text,
    max_id            int,
    max_foreign_id    int,
    name_forbids      text,
    max_name          int,
    max_cache_marks   int
);

-- What the rest of the schema knows of a format. Its folder's NAME_traits function returns one of these.
CREATE FUNCTION turnlog._define_format(
    list_key text DEFAULT NULL,              -- what a request calls its list. NULL if the format is only read
    preamble_key text DEFAULT NULL,          -- where turn 0's instructions go, if they do not stay where they are.
                                             -- If that is the list, they are its first message
    tools_key text DEFAULT 'tools',          -- where the tools' definitions go
    stored_as text DEFAULT NULL,             -- if it is only written: the format that its host's replies are in
    is_default boolean DEFAULT false,        -- for a message that names no format
    takes_plain boolean DEFAULT false,       -- accepts {"role": "user" or "assistant", "content": "text"}
    replies_are_items boolean DEFAULT false, -- one reply is several items, and each call is one of them
    results_may_wait boolean DEFAULT false,  -- further assistant messages may stand between a call and its result
    results_together boolean DEFAULT false,  -- the results of one reply must be in one message
    alternates boolean DEFAULT false,        -- some models refuse two messages of one side in a row
    joins_replies boolean DEFAULT false,     -- or only two of the model's, so arrange makes one of them
    reuses_ids boolean DEFAULT false,        -- accepts a call id that an earlier step used
    id_forbids text DEFAULT '\ufffd',        -- a regular expression. U+FFFD may stand for a NUL, so no id may hold it
    foreign_id_forbids text DEFAULT NULL,    -- for a call from another format, where some models are stricter
    max_id int DEFAULT NULL,
    max_foreign_id int DEFAULT NULL,         -- for a call from another format, where some models take less
    name_forbids text DEFAULT '[^a-zA-Z0-9_-]',
    max_name int DEFAULT 64,
    max_cache_marks int DEFAULT NULL
) RETURNS turnlog.format_traits
LANGUAGE sql IMMUTABLE
RETURN ROW(list_key, preamble_key, tools_key, stored_as, is_default, takes_plain, replies_are_items,
           results_may_wait, results_together, alternates, joins_replies OR alternates, reuses_ids, id_forbids,
           coalesce(foreign_id_forbids, id_forbids), max_id, coalesce(max_foreign_id, max_id), name_forbids,
           max_name, max_cache_marks)::turnlog.format_traits;

-- Whether a call's id, or its tool's name, keeps to a format's rule. A NULL has no rule to break.
CREATE FUNCTION turnlog._breaks_rule(word text, forbids text, max_length int) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN (word = '' OR length(word) > max_length OR word COLLATE "C" ~ forbids) IS TRUE;

-- A tool's name as a format accepts it. One that is too long ends in a hash of the whole, so that two stay apart.
CREATE FUNCTION turnlog._sent_name(rules turnlog.format_traits, name text) RETURNS text
LANGUAGE sql STABLE
RETURN regexp_replace(
    CASE WHEN length(name) <= (rules).max_name THEN name
         ELSE left(name, (rules).max_name - 9) || '_' || left(encode(sha256(convert_to(name, 'UTF8')), 'hex'), 8) END
    COLLATE "C", (rules).name_forbids, '_', 'g');

-- A call's id, or its alias if that breaks the rule or is not free for it.
CREATE FUNCTION turnlog._sent_id(id text, needs_alias boolean, forbids text, max_length int, seq int, part_no int)
RETURNS text
LANGUAGE sql STABLE
RETURN CASE WHEN needs_alias OR turnlog._breaks_rule(id, forbids, max_length)
            THEN turnlog._call_alias(id, seq, part_no) ELSE id END;

-- A call from another format always gets an id.
CREATE FUNCTION turnlog._foreign_id(rules turnlog.format_traits, id text, is_taken boolean, seq int, part_no int)
RETURNS text
LANGUAGE sql STABLE
RETURN turnlog._sent_id(id, is_taken OR id IS NULL, (rules).foreign_id_forbids, (rules).max_foreign_id, seq, part_no);
