-- The tables of revision 0002. The old views and triggers are gone.

ALTER TABLE turnlog.trace_events
    DROP opener_seq, DROP shape, DROP wire, DROP items, DROP marks, DROP text_hash, DROP clashes, DROP block_hash,
    DROP exposed;
ALTER TABLE turnlog.trace_events
    ADD step bigint, ADD continues boolean, ADD reused_items int[], ADD covers int8multirange, ADD seen json,
    ADD wire text, ADD plain boolean, ADD signed boolean, ADD bytes int, ADD media int;
ALTER TABLE turnlog.trace_events ALTER wire SET STORAGE MAIN;
DO $$
BEGIN
    IF EXISTS (SELECT FROM pg_settings WHERE name = 'default_toast_compression' AND 'lz4' = ANY (enumvals)) THEN
        ALTER TABLE turnlog.trace_events ALTER wire SET COMPRESSION lz4;
    END IF;
END
$$;
DROP INDEX turnlog.events_streamed, turnlog.events_hiding;
CREATE INDEX events_by_step ON turnlog.trace_events (task_id, step, seq) WHERE step IS NOT NULL;
CREATE INDEX events_by_target ON turnlog.trace_events (task_id, target_seq, seq) WHERE target_seq IS NOT NULL;

DROP INDEX turnlog.transcript_live_claim, turnlog.transcript_unfinished;
ALTER TABLE turnlog.transcript
    DROP turn_no, DROP due_at, DROP attempt, DROP worker, DROP claims, DROP lapses, DROP moved_seq, DROP block_hash;

CREATE TYPE turnlog.standing_summary AS (seq int, last_turn int, covers int8multirange);
ALTER TABLE turnlog.task_heads DROP typed, DROP summaries, DROP settled, DROP settled_as;
ALTER TABLE turnlog.task_heads
    ADD hidden int8multirange NOT NULL DEFAULT '{}', ADD summaries turnlog.standing_summary[], ADD reply_format text,
    ADD formats text[] NOT NULL DEFAULT '{}', ADD message_types text[] NOT NULL DEFAULT '{}',
    ADD has_streams boolean NOT NULL DEFAULT false, ADD has_signed boolean NOT NULL DEFAULT false;

DELETE FROM turnlog.wire_ids;
ALTER TABLE turnlog.wire_ids DROP ref, DROP turn_no, DROP result_seq, DROP is_error, DROP repeats, DROP name, DROP format;
ALTER TABLE turnlog.wire_ids ADD seq int NOT NULL, ADD step bigint NOT NULL;
ALTER TABLE turnlog.wire_ids ADD PRIMARY KEY (task_id, key, seq);

-- include sql/tables/turns.sql
-- include sql/tables/calls.sql
-- include sql/tables/repairs.sql

ALTER TABLE turnlog.task_heads ADD switched_seq int, ADD deleted_seq int, ADD deleted_turns int;
-- include sql/tables/retired_ids.sql
