-- What images and files amount to. Neither column has a default, so no table is rewritten. Reads do without them until
-- rebuild has filled them.
ALTER TABLE turnlog.trace_events ADD COLUMN bulk jsonb;
ALTER TABLE turnlog.task_heads ADD COLUMN has_media boolean;
