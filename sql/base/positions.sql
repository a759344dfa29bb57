-- A position is a place in a conversation: turn order, then log order. Two things have one.
--   A transcript row: that of the event that made it, or slot 0 for the message that opens the turn.
--   A step, which is one user message, or one reply with the results of its calls: that of its first event.
-- A view that callers can read spells this out, since a function in it would run with their rights.
CREATE FUNCTION turnlog._position_of(turn_no int, slot int DEFAULT 0) RETURNS bigint
LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN (turn_no::bigint << 32) + slot;

CREATE FUNCTION turnlog._turn_of(at_position bigint) RETURNS int
LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN (at_position >> 32)::int;

CREATE FUNCTION turnlog._slot_of(at_position bigint) RETURNS int
LANGUAGE sql IMMUTABLE
RETURN (at_position & 4294967295)::int;

CREATE FUNCTION turnlog._positions(first bigint, past_last bigint) RETURNS int8multirange
LANGUAGE sql IMMUTABLE
RETURN int8multirange(int8range(first, greatest(first, past_last)));

CREATE FUNCTION turnlog._whole_turns(first int, last int) RETURNS int8multirange
LANGUAGE sql IMMUTABLE
RETURN turnlog._positions(turnlog._position_of(first), turnlog._position_of(last + 1));

CREATE FUNCTION turnlog._every_position() RETURNS int8multirange
LANGUAGE sql IMMUTABLE
RETURN turnlog._whole_turns(0, 2000000000);

CREATE FUNCTION turnlog._only_step(step bigint) RETURNS int8range
LANGUAGE sql IMMUTABLE
RETURN int8range(step, step + 1);

-- Whether an event was there at some point of the log. IS TRUE hides the comparison from the planner, which could
-- otherwise scan a whole task by seq where a few of its steps are wanted.
CREATE FUNCTION turnlog._was_there(seq int, at_seq int) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN (seq <= at_seq) IS TRUE;
