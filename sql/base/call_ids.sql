-- Names the nth call of a message. Unlike a provider's id, it never repeats within a task.
CREATE FUNCTION turnlog._call_ref(seq int, nth int) RETURNS bigint
LANGUAGE sql IMMUTABLE
RETURN (seq::bigint << 16) + nth;

CREATE FUNCTION turnlog._ref_seq(ref bigint) RETURNS int
LANGUAGE sql IMMUTABLE
RETURN (ref >> 16)::int;

CREATE FUNCTION turnlog._ref_nth(ref bigint) RETURNS int
LANGUAGE sql IMMUTABLE
RETURN (ref & 65535)::int;

-- What an index holds in place of a provider's id. A call with no id has the key of the empty one.
CREATE FUNCTION turnlog._id_key(id text) RETURNS bigint
LANGUAGE sql IMMUTABLE
RETURN hashtextextended(coalesce(id, ''), 0);

-- The id that the context shows in place of one that the format would refuse. A result may answer to it.
CREATE FUNCTION turnlog._call_alias(id text, seq int, part_no int) RETURNS text
LANGUAGE sql STABLE
RETURN 'call_tl' || left(encode(sha256(convert_to(concat('call', id), 'UTF8')), 'hex'), 16)
    || lpad(to_hex(seq), 8, '0') || lpad(to_hex(part_no), 4, '0');

CREATE FUNCTION turnlog._is_alias(id text) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN starts_with(id, 'call_tl');

-- What callers name a call by. It is an alias whose hash is the call's key.
CREATE FUNCTION turnlog._call_handle(key bigint, seq int, part_no int) RETURNS text
LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN 'call_tl' || lpad(to_hex(key), 16, '0') || lpad(to_hex(seq), 8, '0') || lpad(to_hex(part_no), 4, '0');

-- The call that an alias names. NULLs for any other id.
CREATE FUNCTION turnlog._aliased_call(id text, OUT key bigint, OUT seq int, OUT part_no int)
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    digits text[] := regexp_match(id, '^call_tl([0-9a-f]{16})([0-9a-f]{8})([0-9a-f]{4})$');
BEGIN
    key := ('x' || digits[1])::bit(64)::bigint;
    seq := ('x' || digits[2])::bit(32)::int;
    part_no := ('x' || digits[3])::bit(16)::int;
END
$$;
