-- The tables of revision 0002. The old views and triggers are gone, and the old functions are still there.

-- What 0002.after.sql needs of the columns that go. It is kept aside, so that each event is written only once.
CREATE UNLOGGED TABLE turnlog.old_stamps (
    task_id      text COLLATE "C",
    seq          int,
    answers      bigint[], -- message: as in the new log
    reused       int[],    -- message: as in the new log
    reused_ids   text[],   -- message: its item ids that an earlier item has
    exposed      int[],    -- summary: the turns that it does not stand for
    was_in_force boolean,  -- summary: the model gets it
    withheld     boolean,  -- signed reply: the model does not get its thinking
    PRIMARY KEY (task_id, seq)
);

INSERT INTO turnlog.old_stamps (task_id, seq, exposed, was_in_force)
SELECT e.task_id, e.seq, e.exposed, e.seq = (h.summaries[1]).seq
FROM turnlog.trace_events e JOIN turnlog.task_heads h ON h.task_id = e.task_id WHERE e.event_type = 'compacted';

-- Revision 0001 counted a message's parts as its own readers did, so only they can say which call a stamp means.
-- A redacted message has no parts left. Its stamps then only say which message was answered.
DO $$
DECLARE
    e turnlog.trace_events;
    parts turnlog.part[];
    asker turnlog.trace_events;
    calls int[]; -- the numbers of the parts of asker that are calls
    ref bigint;
    part_no int;
    kept record;
BEGIN
    FOR e IN SELECT * FROM turnlog.trace_events l WHERE num_nonnulls(l.answers, l.reused, l.clashes) > 0
             ORDER BY l.task_id, l.seq LOOP
        SELECT NULL::bigint[] AS answers, NULL::int[] AS reused, NULL::text[] AS reused_ids INTO kept;
        IF e.scrubbed OR length(e.shape) = 1 AND e.answers IS NOT NULL THEN -- a shape has a letter for each part
            kept.answers := (array_remove(e.answers, NULL))[:]; -- a slice starts at 1
        ELSE
            parts := (turnlog.reading_of(e)).parts;
            SELECT array_agg(e.answers[n] ORDER BY n) FILTER (WHERE kind = 'result' AND e.answers IS NOT NULL),
                   array_agg(nth ORDER BY n) FILTER (WHERE n = ANY (e.reused)),
                   array_agg(item_id) FILTER (WHERE -n = ANY (e.clashes))
            INTO kept.answers, kept.reused, kept.reused_ids
            FROM (SELECT p.kind, p.item_id, p.ordinality AS n,
                         count(*) FILTER (WHERE p.kind = 'call') OVER (ORDER BY p.ordinality) AS nth
                  FROM unnest(parts) WITH ORDINALITY p) AS numbered;
        END IF;
        FOR nth IN 1..coalesce(cardinality(kept.answers), 0) LOOP
            ref := kept.answers[nth];
            part_no := ref & 65535;
            CONTINUE WHEN ref IS NULL OR part_no = 1;
            IF (asker.task_id, asker.seq) IS DISTINCT FROM (e.task_id, (ref >> 16)::int) THEN
                asker := turnlog.event_at(e.task_id, (ref >> 16)::int);
                calls := ARRAY(SELECT p.ordinality FROM unnest((turnlog.reading_of(asker)).parts) WITH ORDINALITY p
                               WHERE p.kind = 'call' ORDER BY 1);
            END IF;
            kept.answers[nth] := ref - part_no + coalesce(array_position(calls, part_no), part_no);
        END LOOP;
        INSERT INTO turnlog.old_stamps (task_id, seq, answers, reused, reused_ids)
        VALUES (e.task_id, e.seq, kept.answers, kept.reused, kept.reused_ids);
    END LOOP;
END
$$;

-- Revision 0001 sent no signed thinking after a row that it had cleaned up, or that the gate had ever closed on.
INSERT INTO turnlog.old_stamps (task_id, seq, withheld)
SELECT e.task_id, e.seq, true FROM turnlog.trace_events e JOIN (
    SELECT t.task_id, min(t.position) AS position
    FROM turnlog.transcript t JOIN turnlog.task_heads h ON h.task_id = t.task_id
    JOIN turnlog.trace_events m ON m.task_id = t.task_id AND m.seq = coalesce(t.message_seq, t.seq)
    LEFT JOIN turnlog.allowed_types a ON a.message_type = t.message_type
    WHERE t.status IN ('complete', 'streaming', 'interrupted')
      AND (t.turn_no BETWEEN 1 AND (h.summaries[1]).through
           AND t.turn_no <> ALL ((h.summaries[1]).exposed)) IS NOT TRUE
      AND (hashtextextended(t.content, m.seq) <> m.text_hash
           OR t.message_type IS NOT NULL AND (a.allowed_at <= t.created_at) IS NOT TRUE)
    GROUP BY t.task_id
) AS altered ON altered.task_id = e.task_id
WHERE strpos(e.shape, 'K') > 0 AND coalesce(e.row_position, (e.turn_no::bigint << 32) + e.seq) > altered.position
ON CONFLICT (task_id, seq) DO UPDATE SET withheld = true;

-- The projections are made again from the log, so a change to one needs no data move.
TRUNCATE turnlog.transcript, turnlog.wire_ids;

ALTER TABLE turnlog.trace_events
    DROP opener_seq, DROP shape, DROP items, DROP marks, DROP text_hash, DROP clashes, DROP block_hash, DROP exposed;
ALTER TABLE turnlog.trace_events
    ADD step bigint, ADD continues boolean, ADD reused_items int[], ADD covers int8multirange, ADD seen json,
    ADD plain boolean, ADD signed boolean, ADD bytes int, ADD media int, ADD gist text;
-- Citus cannot change a distributed column's storage. This bears only on speed.
DO $$
BEGIN
    IF NOT current_setting('turnlog_upgrade.distributed')::boolean THEN
        ALTER TABLE turnlog.trace_events
            ALTER task_id SET STORAGE MAIN, ALTER event_id SET STORAGE MAIN, ALTER turn_id SET STORAGE MAIN,
            ALTER tenant SET STORAGE MAIN, ALTER meta SET STORAGE MAIN, ALTER answers SET STORAGE MAIN,
            ALTER reused SET STORAGE MAIN, ALTER seen SET STORAGE MAIN;
    END IF;
END
$$;
DROP INDEX turnlog.events_streamed;
DROP INDEX turnlog.events_hiding;
DROP INDEX turnlog.events_by_name;
CREATE INDEX events_by_name ON turnlog.trace_events (task_id, name, seq) WHERE name IS NOT NULL;
CREATE INDEX events_by_step ON turnlog.trace_events (task_id, step, seq) WHERE step IS NOT NULL;
CREATE INDEX events_by_target ON turnlog.trace_events (task_id, target_seq, seq) WHERE target_seq IS NOT NULL;

DROP INDEX turnlog.transcript_live_claim;
DROP INDEX turnlog.transcript_unfinished;
ALTER TABLE turnlog.transcript
    DROP turn_no, DROP due_at, DROP attempt, DROP worker, DROP claims, DROP lapses, DROP moved_seq, DROP block_hash;

CREATE TYPE turnlog.standing_summary AS (seq int, last_turn int, covers int8multirange);
ALTER TABLE turnlog.task_heads DROP typed, DROP summaries, DROP settled, DROP settled_as;
ALTER TABLE turnlog.task_heads
    ADD hidden int8multirange NOT NULL DEFAULT '{}', ADD summaries turnlog.standing_summary[], ADD reply_format text,
    ADD formats text[] NOT NULL DEFAULT '{}', ADD message_types text[] NOT NULL DEFAULT '{}',
    ADD has_streams boolean NOT NULL DEFAULT false, ADD has_signed boolean NOT NULL DEFAULT false;

ALTER TABLE turnlog.wire_ids
    DROP ref, DROP turn_no, DROP result_seq, DROP is_error, DROP repeats, DROP name, DROP format;
ALTER TABLE turnlog.wire_ids ADD seq int NOT NULL, ADD step bigint NOT NULL;
ALTER TABLE turnlog.wire_ids ADD PRIMARY KEY (task_id, key, seq);

-- include sql/tables/turns.sql
-- include sql/tables/calls.sql
-- include sql/tables/repairs.sql

ALTER TABLE turnlog.task_heads ADD switched_seq int, ADD deleted_seq int, ADD deleted_turns int;
ALTER TABLE turnlog.task_heads ADD configured_seq int;
ALTER TABLE turnlog.task_heads
    ADD active tstzrange, ADD annotated_seq int,
    ADD parent_task text COLLATE "C", ADD parent_call text, ADD root_task text COLLATE "C";
DROP INDEX turnlog.heads_by_owner;
CREATE INDEX heads_by_owner ON turnlog.task_heads
    (tenant, owner, (upper(active) - lower(active)), lower(active), task_id)
    WHERE owner IS NOT NULL;
CREATE INDEX heads_by_tenant ON turnlog.task_heads
    (tenant COLLATE "C", (upper(active) - lower(active)), lower(active), task_id)
    WHERE lower(active) IS NOT NULL;
CREATE INDEX heads_by_parent ON turnlog.task_heads (parent_task, task_id) WHERE parent_task IS NOT NULL;
-- include sql/tables/retired_ids.sql
