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
