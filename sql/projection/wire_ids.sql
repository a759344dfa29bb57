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
