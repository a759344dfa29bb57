COMMENT ON TABLE turnlog.trace_events IS
    'The log, and the only thing a service writes. The columns that have no comment are internal.';
COMMENT ON COLUMN turnlog.trace_events.task_id IS 'One conversation. Chosen by the caller.';
COMMENT ON COLUMN turnlog.trace_events.seq IS 'Per task, from 1, in commit order. Given by the trigger.';
COMMENT ON COLUMN turnlog.trace_events.event_id IS 'Optional retry key, unique per task.';
COMMENT ON COLUMN turnlog.trace_events.turn_id IS 'The turn. Also the retry key of its opener and of its ending.';
COMMENT ON COLUMN turnlog.trace_events.event_type IS 'message, delta, turn_completed and so on, or your own trace.*.';
COMMENT ON COLUMN turnlog.trace_events.format IS 'Of a message: whose format data is in.';
COMMENT ON COLUMN turnlog.trace_events.data IS 'The payload, kept as sent.';
COMMENT ON COLUMN turnlog.trace_events.meta IS
    'attachments, interactions, message_type, audience, model, usage, and anything of the caller''s.';
COMMENT ON COLUMN turnlog.trace_events.attempt IS 'The fencing token that claim returned.';
COMMENT ON COLUMN turnlog.trace_events.created_at IS 'The server''s clock unless given. Never decides order.';
COMMENT ON COLUMN turnlog.trace_events.tenant IS 'By default, the setting turnlog.tenant.';
COMMENT ON COLUMN turnlog.trace_events.expected_seq IS
    'If given, the event is refused unless this is the task''s last seq.';
COMMENT ON COLUMN turnlog.trace_events.delivery IS
    'Give ''pending'' to queue a user message for a worker. On other events, the turn''s new delivery status.';
COMMENT ON COLUMN turnlog.trace_events.seen IS 'With a reply, give the cursor of the context that it was made from.';

COMMENT ON TABLE turnlog.transcript IS
    'What was said, before the gate and rewound turns included. Read it through turnlog.messages.';
COMMENT ON COLUMN turnlog.transcript.seq IS 'The event that made the row: its message, or its first delta.';
COMMENT ON COLUMN turnlog.transcript.kind IS 'opener, message or notice.';
COMMENT ON COLUMN turnlog.transcript.status IS
    'Visible: complete, streaming, interrupted, notice. Hidden: blank, retracted, discarded.';
COMMENT ON COLUMN turnlog.transcript.message_seq IS 'The message event, if there is one.';
COMMENT ON COLUMN turnlog.transcript.content IS
    'Sanitised text. NULL when hidden, and while streaming, when it is joined from deltas on read.';
COMMENT ON COLUMN turnlog.transcript.delivery_status IS
    'pending, claimed, dispatched, waiting, outcome_unknown, completed, failed or cancelled. NULL if never submitted.';

COMMENT ON TABLE turnlog.task_heads IS
    'Internal. One row per task: the lock that writers take, and its place in the queue.';
COMMENT ON COLUMN turnlog.task_heads.ready_at IS
    'When its lease ends, or since when it has had a turn to claim.';
COMMENT ON TABLE turnlog.turns IS 'Internal. One row per turn, written when it opens, moves or ends.';
COMMENT ON TABLE turnlog.calls IS 'Internal. Every tool call that is not hidden, and the result that answers it.';
COMMENT ON TABLE turnlog.wire_ids IS 'Internal. The item ids in use, which a request may not repeat.';
COMMENT ON TABLE turnlog.retired_ids IS
    'Internal. Hashes of the ids that a task used before it was deleted, so that a late retry is refused.';
COMMENT ON TABLE turnlog.repairs IS 'Internal. The few steps that cannot be sent to a model as stored, and why.';
COMMENT ON TABLE turnlog.timers IS
    'Internal. What claim has to do later: postponed turns, scheduled turns and timeouts.';
COMMENT ON TABLE turnlog.usage_reports IS
    'Internal. One row per response that reports what it cost. See turnlog.usage.';
COMMENT ON TABLE turnlog.kept_usage IS
    'Internal. The token counts of deleted conversations, by tenant, day and model. No log can bring these back.';
COMMENT ON TABLE turnlog.upgrade_progress IS 'Internal. The tasks that finish_upgrade has yet to reach, if any.';

COMMENT ON TABLE turnlog.allowed_types IS
    'The gate''s allow-list. '
    'An assistant message whose meta.message_type is not here shows a placeholder, in every view.';
COMMENT ON TABLE turnlog.placeholders IS 'What the gate shows for a type, if not "This message is not available."';
