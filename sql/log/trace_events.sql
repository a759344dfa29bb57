-- The event adds to, or takes from, what its turn says.
CREATE FUNCTION turnlog.alters_turn(shape text, row_position bigint) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN shape IS NOT NULL OR row_position IS NOT NULL;

-- The event hides something, and so voids any summary that covers its turn.
CREATE FUNCTION turnlog.voids(event_type text, shape text) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN event_type = 'rewound' OR event_type IN ('retracted', 'redacted') AND shape IS NOT NULL;
