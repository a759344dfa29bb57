-- ANALYZE copies sampled values into the catalog, where no erasure reaches them. So it skips each column that can hold
-- what a user, a model or a worker wrote, or a hash of that. No plan needs them. It takes no samples of json.
ALTER TABLE turnlog.trace_events
    ALTER wire SET STATISTICS 0, ALTER gist SET STATISTICS 0, ALTER checksum SET STATISTICS 0,
    ALTER no_answer SET STATISTICS 0, ALTER traceparent SET STATISTICS 0, ALTER bulk SET STATISTICS 0;
ALTER TABLE turnlog.transcript ALTER content SET STATISTICS 0;
ALTER TABLE turnlog.task_heads ALTER title SET STATISTICS 0;
ALTER TABLE turnlog.turns ALTER worker SET STATISTICS 0;
ALTER TABLE turnlog.calls ALTER name SET STATISTICS 0, ALTER variant SET STATISTICS 0, ALTER id SET STATISTICS 0;
