-- How a reply's request was made, and how much of it a prompt cache could have had from the request before it.

CREATE TYPE turnlog.request_facts AS (
    exact           boolean, -- false if the reply named no request, so that all the rest is of a reconstruction
    seq             int,     -- the last event that the request reflects
    format          text,
    last_turns      int,
    max_bytes       int,
    step            int,
    max_tokens      int,
    bytes_per_token real,
    tokens          int,     -- the estimate, under max_tokens
    items           int,
    bytes           bigint,  -- of its items, its instructions and its tools
    previous_reply  int,     -- the last reply that was made before it. If there is none, the rest is NULL
    previous_exact  boolean,
    shared_items    int,     -- how many items, from the first, that reply's request had too
    shared_bytes    bigint,
    broken_by       text     -- NULL if it begins with all of that request
);

-- A request as a cache sees it: first all that stands beside the list, and then each item.
CREATE FUNCTION turnlog._cached_units(request json, list_key text) RETURNS text[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    list text := request -> list_key;
BEGIN
    RETURN left(request::text, -length(list) - 1) || turnlog._elements(list::json)::text[];
END
$$;

-- Why a request does not begin with all of an earlier one: the first difference between their frames, in the order in
-- which they bear on a request.
CREATE FUNCTION turnlog._what_broke(earlier turnlog.frame, f turnlog.frame) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN CASE
    WHEN (earlier).format <> (f).format THEN 'format'
    WHEN (earlier).configured_seq IS DISTINCT FROM (f).configured_seq THEN 'configuration'
    WHEN (earlier).changed_seq IS DISTINCT FROM (f).changed_seq THEN 'summary'
    WHEN ((earlier).asked).window_start IS DISTINCT FROM ((f).asked).window_start THEN 'window'
    WHEN (((earlier).cut).media_until, ((earlier).cut).media_dropped)
         IS DISTINCT FROM (((f).cut).media_until, ((f).cut).media_dropped) THEN 'limits'
    WHEN to_jsonb((earlier).cut) IS DISTINCT FROM to_jsonb((f).cut)
        THEN CASE WHEN coalesce(((earlier).cut).question, ((f).cut).question) IS NULL
                  THEN 'window' ELSE 'max_tokens' END
    WHEN NOT (earlier).standing <@ (f).standing THEN 'version'
    WHEN (earlier).marks IS DISTINCT FROM (f).marks THEN 'cache_marks'
    ELSE 'edit' END;

CREATE FUNCTION turnlog.explain_reply(task_id text, seq int, tenant text DEFAULT NULL)
RETURNS SETOF turnlog.request_facts
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    head turnlog.task_heads := turnlog._read_head(task_id, tenant);
    f turnlog.frame := turnlog._fitted(turnlog._frame_of(head, NULL, NULL, NULL, coalesce(seq, 0)), NULL, NULL);
    task text := f.task_id;
    units text[] := turnlog._cached_units(turnlog.seen(task_id, seq, tenant), (f.rules).list_key);
    earlier turnlog.frame;
    earlier_units text[];
    shared int;
    facts turnlog.request_facts;
BEGIN
    SELECT f.is_exact, f.seq, f.format, (f.asked).last_turns, (f.asked).max_bytes, (f.asked).step, (f.asked).max_tokens,
           (f.asked).bytes_per_token, f.tokens, count(*) - 1, sum(octet_length(unit)),
           (SELECT e.seq FROM turnlog.trace_events e
            WHERE e.task_id = task AND e.seq <= f.seq
              AND (e.role = 'assistant' OR e.seen IS NOT NULL AND e.role IS NULL)
            ORDER BY e.seq DESC LIMIT 1), NULL, NULL, NULL, NULL
    INTO facts FROM unnest(units) AS unit;
    IF facts.previous_reply IS NULL THEN
        RETURN NEXT facts;
        RETURN;
    END IF;
    earlier := turnlog._fitted(turnlog._frame_of(head, NULL, NULL, NULL, facts.previous_reply), NULL, NULL);
    earlier_units := turnlog._cached_units(
        turnlog.seen(task_id, facts.previous_reply, tenant), (earlier.rules).list_key);
    SELECT coalesce(min(u.n) - 1, cardinality(units)) INTO shared
    FROM unnest(units, earlier_units) WITH ORDINALITY AS u (now, before, n)
    WHERE u.now IS DISTINCT FROM u.before OR earlier.format <> f.format;
    facts.previous_exact := earlier.is_exact;
    facts.shared_items := greatest(shared - 1, 0);
    facts.shared_bytes := (SELECT coalesce(sum(octet_length(unit)), 0) FROM unnest(units[:shared]) AS unit);
    facts.broken_by := CASE WHEN shared < cardinality(earlier_units) THEN turnlog._what_broke(earlier, f) END;
    RETURN NEXT facts;
END
$$;

COMMENT ON FUNCTION turnlog.explain_reply IS
    'The format, window and budget of the request behind a reply, whether seen is exact for it, '
    'and how much of its prefix the request before it shared.';
