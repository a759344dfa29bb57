-- What images and files amount to. Stored rows get NULL in both columns, so no table is rewritten, and reads find out
-- for themselves what those would say.
ALTER TABLE turnlog.trace_events ADD COLUMN bulk jsonb;
ALTER TABLE turnlog.task_heads ADD COLUMN has_media boolean;
ALTER TABLE turnlog.task_heads ALTER has_media SET DEFAULT false;
