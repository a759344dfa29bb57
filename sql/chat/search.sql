-- A message matches if it has every term of the query, in any case, each at the start of a word. In a script that
-- puts no spaces between words, a term may start anywhere. No dictionary or locale takes part.

-- The database's own collation may know only ASCII's cases.
DO $$
BEGIN
    EXECUTE format(
        'CREATE FUNCTION turnlog._folded(words text) RETURNS text LANGUAGE sql IMMUTABLE PARALLEL SAFE '
        'RETURN replace(lower(words COLLATE pg_catalog.%I) COLLATE "C", %L, %L)',
        (SELECT name FROM unnest('{pg_c_utf8, und-x-icu, C.utf8, default}'::text[]) WITH ORDINALITY AS best (name, rank)
         WHERE to_regcollation('pg_catalog.' || quote_ident(name)) IS NOT NULL ORDER BY rank LIMIT 1),
        U&'\03C2', U&'\03C3'); -- a final sigma is a sigma
END
$$;

-- Thai, Lao, Tibetan, Myanmar, Khmer and CJK, as the inside of a bracket expression.
CREATE FUNCTION turnlog._unspaced_scripts() RETURNS text
LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN '\u0e00-\u109f\u1100-\u11ff\u1780-\u17ff\u3040-\ud7ff\uf900-\ufaff\uff66-\uffdc\U00020000-\U0003ffff';

-- What a word of any other script is not made of: those, spaces, punctuation, symbols and emoji.
CREATE FUNCTION turnlog._word_breaks() RETURNS text
LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN '\u0001-\u002f\u003a-\u0040\u005b-\u0060\u007b-\u00bf\u05be\u060c\u061b\u061f\u06d4\u0964\u0965\u1360-\u1368'
    || '\u1680\u2000-\u2bff\u2e00-\u303f\ufe00-\ufe6f\ufeff-\uff0f\uff1a-\uff20\uff3b-\uff40\uff5b-\uff65\ufffd'
    || '\U0001f000-\U0001faff' || turnlog._unspaced_scripts();

-- The first three and the first six letters of each word, and each character of an unspaced script. So a message that
-- matches has all the keys of the query.
CREATE FUNCTION turnlog._word_keys(folded text) RETURNS int[]
LANGUAGE plpgsql IMMUTABLE PARALLEL SAFE AS $$
BEGIN
    RETURN ARRAY(
        SELECT hashtext(left(word, size))
        FROM string_to_table(regexp_replace(folded, '[' || turnlog._word_breaks() || ']+', ' ', 'g'), ' ') AS word,
             (VALUES (3), (6)) AS sizes (size)
        WHERE length(word) >= size
        UNION ALL
        SELECT hashtext(letter)
        FROM string_to_table(regexp_replace(folded, '[^' || turnlog._unspaced_scripts() || ']+', '', 'g'), NULL) letter
        WHERE octet_length(folded) > length(folded));
END
$$;

CREATE FUNCTION turnlog._scope_key(kind text, id text) RETURNS int
LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN hashtext(kind || ' ' || id);

-- What the optional index holds of a row. One that is still streaming, or very long, has a key that every search asks
-- for in place of its words, so the index bounds what an append costs and still misses nothing.
-- A DBA's index stores these and outlives an upgrade, so they must never change.
CREATE OR REPLACE FUNCTION turnlog.search_keys(tenant text, task_id text, content text) RETURNS int[]
LANGUAGE plpgsql IMMUTABLE PARALLEL SAFE COST 10000 AS $$
BEGIN
    RETURN ARRAY[turnlog._scope_key('tenant', tenant), turnlog._scope_key('task', task_id)] || CASE
        WHEN octet_length(content) <= 100000 THEN turnlog._word_keys(turnlog._folded(content))
        ELSE ARRAY[turnlog._scope_key('words', 'unknown')] END;
END
$$;

COMMENT ON FUNCTION turnlog.search_keys IS 'What the optional search index stores of a row of the transcript.';

CREATE VIEW turnlog._keyed_lines AS
SELECT task_id, position, created_at, turnlog.search_keys(tenant, task_id, content) AS keys FROM turnlog.transcript;

CREATE FUNCTION turnlog._has_search_index() RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (
        SELECT FROM pg_index i WHERE i.indrelid = 'turnlog.transcript'::regclass AND i.indisvalid
           AND pg_get_expr(i.indexprs, i.indrelid) = 'turnlog.search_keys(tenant, task_id, content)');
END
$$;

CREATE TYPE turnlog.search_terms AS (
    first    text,
    anywhere text[], -- each term as a LIKE pattern, which rules out most messages quickly
    at_start text[], -- as a regular expression, each that must start a word
    keys     int[]
);

CREATE FUNCTION turnlog._terms_of(query text) RETURNS turnlog.search_terms
LANGUAGE plpgsql STABLE AS $$
DECLARE
    folded text := turnlog._folded(turnlog._sanitised(query));
    breaks text := '[' || turnlog._word_breaks() || ']';
    first_word text := '^[^' || turnlog._word_breaks() || ']+'; -- so it holds nothing to escape
    terms turnlog.search_terms;
BEGIN
    SELECT (array_agg(term ORDER BY n))[1], array_agg('%' || regexp_replace(term, '[%_\\]', '\\\&', 'g') || '%'),
           coalesce(array_agg('(?:^|' || breaks || ')' || substring(left(term, 40) FROM first_word))
                    FILTER (WHERE left(term, 1) !~ breaks), '{}'),
           turnlog._word_keys(left(folded, 200))
    INTO terms
    FROM (SELECT term, min(n) FROM regexp_split_to_table(folded, '[' || turnlog._whitespace() || ']+')
              WITH ORDINALITY AS split (term, n) WHERE term <> '' GROUP BY term) AS distinct_terms (term, n);
    RETURN terms;
END
$$;

-- What the user can see and is not a placeholder, in the conversations of the list.
CREATE VIEW turnlog._searchable AS
SELECT t.task_id, t.position, t.seq, t.turn_id, t.role, t.content, t.created_at, h.title, h.tenant, h.owner
FROM turnlog.task_heads h JOIN turnlog._every_line t ON t.task_id = h.task_id
WHERE NOT h.erased AND h.parent_task IS NULL
  AND turnlog._is_visible(t.status) AND NOT t.position <@ h.hidden AND NOT t.gated;

CREATE FUNCTION turnlog._matches(content text, terms turnlog.search_terms) RETURNS boolean
LANGUAGE plpgsql IMMUTABLE COST 10000 AS $$
DECLARE
    folded text COLLATE "C" := turnlog._folded(content);
BEGIN
    RETURN folded LIKE ALL (terms.anywhere) AND folded ~ ALL (terms.at_start);
END
$$;

CREATE FUNCTION turnlog._matches_by_scan(terms turnlog.search_terms, of_tenant text, of_owner text, max_rows int)
RETURNS SETOF turnlog._searchable
LANGUAGE plpgsql STABLE SET plan_cache_mode = force_custom_plan AS $$
BEGIN
    RETURN QUERY SELECT s.* FROM turnlog._spans h, LATERAL (
        SELECT r.* FROM turnlog._searchable r
        WHERE r.task_id = h.task_id AND turnlog._matches(r.content, terms) OFFSET 0) s
    WHERE of_owner IS NULL AND h.tenant COLLATE "C" = of_tenant OR h.tenant = of_tenant AND h.owner = of_owner
    ORDER BY s.created_at DESC, s.task_id DESC, s.position DESC LIMIT max_rows;
END
$$;

-- The keys of an owner's tasks. The tenant's serves for all owners, and for one who has too many tasks to ask for.
CREATE FUNCTION turnlog._search_scope(of_tenant text, of_owner text) RETURNS int[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    most CONSTANT int := 2000;
    keys int[] := ARRAY(
        SELECT turnlog._scope_key('task', h.task_id) FROM turnlog._spans h
        WHERE h.tenant = of_tenant AND h.owner = of_owner LIMIT most);
BEGIN
    RETURN CASE WHEN of_owner IS NULL OR cardinality(keys) = most THEN ARRAY[turnlog._scope_key('tenant', of_tenant)]
                ELSE keys END;
END
$$;

-- The index only narrows the rows down. They are then judged as in a scan, latest first, until there are enough.
CREATE FUNCTION turnlog._matches_by_index(terms turnlog.search_terms, of_tenant text, of_owner text, max_rows int)
RETURNS SETOF turnlog._searchable
LANGUAGE plpgsql STABLE SET enable_bitmapscan = on SET work_mem = '32MB' AS $$
DECLARE
    scope int[] := turnlog._search_scope(of_tenant, of_owner);
    unknown int[] := ARRAY[turnlog._scope_key('words', 'unknown')];
BEGIN
    RETURN QUERY SELECT s.* FROM (
        SELECT k.task_id, k.position, k.created_at FROM turnlog._keyed_lines k
        WHERE k.keys @> terms.keys AND k.keys && scope
        UNION
        SELECT k.task_id, k.position, k.created_at FROM turnlog._keyed_lines k
        WHERE k.keys @> unknown AND k.keys && scope
        ORDER BY created_at DESC, task_id DESC, position DESC
    ) t, LATERAL (
        SELECT r.* FROM turnlog._searchable r
        WHERE r.task_id = t.task_id AND r.position = t.position AND r.tenant = of_tenant
          AND (of_owner IS NULL OR r.owner = of_owner) AND turnlog._matches(r.content, terms) OFFSET 0) s
    ORDER BY t.created_at DESC, t.task_id DESC, t.position DESC LIMIT max_rows;
END
$$;

CREATE FUNCTION turnlog._snippet(content text, term text) RETURNS text
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    size CONSTANT int := 160;
    start int := greatest(strpos(turnlog._folded(content), term) - size / 4, 1);
BEGIN
    RETURN concat(CASE WHEN start > 1 THEN U&'\2026' END, substr(content, start, size),
                  CASE WHEN substr(content, start + size, 1) <> '' THEN U&'\2026' END);
END
$$;

CREATE TYPE turnlog.search_hit AS (
    task_id text, position bigint, snippet text, seq int, turn_id text, role text, title text, created_at timestamptz
);

CREATE FUNCTION turnlog.search(
    query text, owner text DEFAULT turnlog.all_owners(), max_rows int DEFAULT 50, tenant text DEFAULT NULL
) RETURNS SETOF turnlog.search_hit
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    terms turnlog.search_terms := turnlog._terms_of(left(query, 1000));
    indexed boolean := terms.keys <> '{}' AND turnlog._has_search_index();
BEGIN
    IF max_rows < 0 THEN
        PERFORM turnlog._refuse('invalid_input', 'max_rows must not be below 0');
    END IF;
    owner := turnlog._owner_filter(owner);
    tenant := turnlog.current_tenant(tenant);
    RETURN QUERY
    SELECT m.task_id::text, m.position, turnlog._snippet(m.content, terms.first), m.seq, m.turn_id::text, m.role,
           m.title, m.created_at
    FROM (SELECT * FROM turnlog._matches_by_index(terms, tenant, owner, max_rows) WHERE indexed
          UNION ALL
          SELECT * FROM turnlog._matches_by_scan(terms, tenant, owner, max_rows) WHERE NOT indexed) m
    WHERE terms.first IS NOT NULL;
END
$$;

COMMENT ON FUNCTION turnlog.search IS
    'The messages that an owner can see and that have every word of the query, latest first. With no owner, all.';
