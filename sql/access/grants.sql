-- Each role is granted what the one before it has, directly, so a DBA who makes the roles need not nest them.
REVOKE ALL ON SCHEMA turnlog FROM PUBLIC;
REVOKE ALL ON ALL TABLES IN SCHEMA turnlog FROM PUBLIC;
REVOKE ALL ON ALL FUNCTIONS IN SCHEMA turnlog FROM PUBLIC;

GRANT USAGE ON SCHEMA turnlog TO turnlog_ui, turnlog_service, turnlog_admin;

GRANT SELECT ON turnlog.messages, turnlog.tasks, turnlog.tool_calls, turnlog.alembic_version
TO turnlog_ui, turnlog_service, turnlog_admin;
GRANT EXECUTE ON FUNCTION
    turnlog.changes, turnlog.list_messages, turnlog.list_tasks, turnlog.list_tool_calls, turnlog.require_revision,
    turnlog.versions, turnlog.search, turnlog.subtasks,
    turnlog.feed, turnlog.all_owners,
    -- A view calls these with its reader's rights. None reads a table.
    turnlog.current_tenant, turnlog._call_handle, turnlog._is_withdrawn,
    turnlog._is_visible, turnlog._is_said, turnlog._join_deltas
TO turnlog_ui, turnlog_service, turnlog_admin;

GRANT SELECT ON turnlog.trace_events, turnlog.transcript, turnlog.queue, turnlog.reasoning, turnlog.usage
TO turnlog_service, turnlog_admin;
GRANT INSERT (
    task_id, event_id, turn_id, event_type, format, data, meta, attempt, created_at, tenant, expected_seq, delivery,
    seen)
ON turnlog.trace_events TO turnlog_service, turnlog_admin;
GRANT EXECUTE ON FUNCTION
    turnlog.append, turnlog.append_event, turnlog.retract, turnlog.rewind, turnlog.compact, turnlog.fork,
    turnlog.submit, turnlog.claim, turnlog.renew, turnlog.dispatch, turnlog.suspend, turnlog.requeue,
    turnlog.complete, turnlog.fail, turnlog.cancel, turnlog.stop, turnlog.fail_json, turnlog.compact_json,
    turnlog.open_calls, turnlog.answer, turnlog.answer_json, turnlog.request_approval, turnlog.decide, turnlog.advance,
    turnlog.configure, turnlog.configured, turnlog.seen, turnlog.explain, turnlog.pop, turnlog.clear, turnlog.export,
    turnlog.explain_request, turnlog.explain_reply, turnlog.explain_version, turnlog.reply_outcome,
    turnlog.request_media,
    turnlog.context, turnlog.context_since, turnlog.context_rows, turnlog.snapshot, turnlog.load_snapshot,
    turnlog.history, turnlog.list_events, turnlog.list_queue, turnlog.list_reasoning, turnlog.list_usage,
    turnlog.regenerate, turnlog.switch, turnlog.delete, turnlog.delete_owner, turnlog.record_usage,
    turnlog.annotate, turnlog.spawn, turnlog.attachment, turnlog.fitting_formats,
    turnlog.proceed, turnlog.postpone, turnlog.retry, turnlog.wake, turnlog.hand_off, turnlog.beat,
    turnlog.full_feed, turnlog.append_events, turnlog.records, turnlog.nudge, turnlog.branch,
    -- For the views, as above.
    turnlog._is_live, turnlog._waits_for, turnlog._hides, turnlog._reasoning_text, turnlog._usage_of,
        turnlog._may_report,
    turnlog._mentions_usage, turnlog._counts_of, turnlog._day_of
TO turnlog_service, turnlog_admin;

GRANT SELECT ON turnlog.status, turnlog.all_queue, turnlog.all_usage TO turnlog_admin;
GRANT SELECT, INSERT, UPDATE, DELETE ON turnlog.allowed_types, turnlog.placeholders TO turnlog_admin;
GRANT EXECUTE ON FUNCTION
    turnlog.verify, turnlog.rebuild, turnlog.erase, turnlog.redact, turnlog.prune, turnlog.task_ids,
    turnlog.expire, turnlog.finish_upgrade,
    -- For the check on placeholders, and for status.
    turnlog._is_blank, turnlog._whitespace, turnlog._projections
TO turnlog_admin;

-- The views and functions run with the owner's rights and filter by tenant themselves. These cover direct reads.
CREATE POLICY own_tenant ON turnlog.trace_events USING (tenant = turnlog.current_tenant());
CREATE POLICY own_tenant ON turnlog.transcript USING (tenant = turnlog.current_tenant());
