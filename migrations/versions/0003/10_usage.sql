-- Usage becomes a projection, which finish_upgrade fills for the tasks that are there already.
-- include sql/tables/usage_reports.sql
-- include sql/tables/kept_usage.sql
-- include sql/tables/upgrade_progress.sql

INSERT INTO turnlog.upgrade_progress (after_task, through_task)
SELECT '', h.task_id FROM turnlog.task_heads h ORDER BY h.task_id DESC LIMIT 1;
