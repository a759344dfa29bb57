-- What was passed in other columns gets its own, and "digest" is left to mean a provider's summary.
ALTER TABLE turnlog.trace_events ADD trusted boolean, ADD placement text, ADD batch_index int;
ALTER TABLE turnlog.trace_events RENAME digest TO checksum;
