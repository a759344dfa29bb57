-- How a reply finished. No column has a default, so no table is rewritten; rebuild fills those of the projections.
ALTER TABLE turnlog.trace_events ADD COLUMN followed boolean, ADD COLUMN no_answer text;
ALTER TABLE turnlog.transcript ADD COLUMN finish text;
ALTER TABLE turnlog.calls ADD COLUMN voided text;
