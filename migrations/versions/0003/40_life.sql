-- A turn can be postponed, retried and woken, and a call handed off. No column has a default, so nothing is rewritten.
ALTER TABLE turnlog.trace_events ADD timer_at timestamptz, ADD traceparent text;
ALTER TABLE turnlog.task_heads ADD steered_turn int, ADD parent_waits boolean;
ALTER TABLE turnlog.turns ADD retried_seq int;
ALTER TABLE turnlog.calls ADD handed_seq int;
-- include sql/tables/timers.sql
