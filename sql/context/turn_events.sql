-- The events that may be part of a turn, each with the seq that hid it and its row of the gated transcript.
CREATE VIEW turnlog.turn_events AS
SELECT e.task_id, e.turn_no, e.seq, coalesce(e.target_seq, e.seq) AS stands_at, e.event_type, e.format, e.data, e.wire,
       e.shape, e.items, e.marks, e.text_hash, e.answers, e.reused, e.clashes, e.ending, e.hidden_at,
       e.row_position IS NOT NULL OR e.ending IS NOT NULL AS has_row,
       line.visible, line.content, line.gated, line.was_gated
FROM turnlog.events_and_hiders e
LEFT JOIN LATERAL (
    SELECT turnlog.is_visible(t.status) AS visible, t.settled_content AS content, t.message_seq, t.gated, t.was_gated
    FROM turnlog.gated_transcript t
    WHERE t.task_id = e.task_id
      AND t.position = CASE WHEN e.ending IS NULL THEN e.row_position ELSE turnlog.position_of(e.turn_no, e.seq) END
    LIMIT 1) line ON true
WHERE e.shape IS NOT NULL AND e.event_type NOT IN ('retracted', 'redacted')
  AND (e.event_type <> 'delta' OR e.target_seq = e.seq AND line.message_seq IS NULL);
