DO $$
BEGIN
    PERFORM set_config('turnlog_upgrade.from', '0001', true);
    PERFORM set_config('turnlog_upgrade.names', '{PRIMARY, accepts_call_id, add_tenant, admit_and_project, admit_claim, admit_delta, admit_ending, admit_expiry, admit_hiding, admit_message, admit_move, admit_other, admit_requeue, admit_rewind, admit_snapshot, admit_summary, alembic_version, aliased_key, all_media, allowed_at, allowed_types, alters_turn, answers, anthropic_fields, anthropic_input, anthropic_instructions, anthropic_sendable, anthropic_trimmed, append, append_batch, append_event, are_plain_ids, arrange, arrange_anthropic, arrange_openai_chat, arrange_openai_responses, as_list, attachments, attachments_of, attempt, backlog, bare_part, bare_row, batch, batch_metas, block_bit, block_hash, block_hashes, block_size, block_start, block_type, both_versions, brackets, call_alias, cancel, changes, check_id, check_payload, checked, checked_terms, claim, claim_task, claims, clashes, clean_anthropic_block, clean_openai_responses, collect_turn, compact, complete, complete_stream, content, context, context_rows, context_since, copied, copies_of, copy_events, count_marks, created_at, current_tenant, data, delivery, delivery_status, delta_literal, details, difference, differing_columns, digest, dispatch, drop_stranded_reasoning, due_at, elements, end_turn, ending, erase, erased, event, event_at, event_id, event_parts, event_type, events_and_hiders, events_and_standing, events_by_name, events_by_retry_key, events_hiding, events_in_context, events_marked, events_streamed, every_line, every_message, every_queue_entry, every_queued_turn, every_reasoning, every_task, every_tool_call, every_usage, expected_seq, exposed, fail, fill_tenant, first_due, first_opener, first_rewinds, for_good, fork, forked_event, format, format_traits, forwarded_tenant, frame, frame_of, gate_version, gated_transcript, guess_format, has_any, heads_by_owner, heads_ready, heads_ready_by_tenant, held, held_now, history, id_key, id_mentions, id_row, index_id, index_ids, index_result, inline_text, interactions, is_anthropic, is_blank, is_block_list, is_error, is_json_object, is_live, is_openai_chat, is_openai_responses, is_opener, is_paired, is_plain_object, is_portable, is_regular, is_retry, is_settled, is_summarised, is_visible, items, join_deltas, join_turn, joined_text, joined_turn, key, keyed_event, kind, lapses, last_seq, last_stream, last_turn, last_turn_no, lease_end, list_events, list_messages, list_queue, list_reasoning, list_tasks, list_tool_calls, list_usage, literal_text, live_turn, load_snapshot, lock_task, locked_at, locked_by, marks, max_attempts, may_be_anthropic_dump, may_be_openai_chat_dump, may_be_openai_responses_dump, may_need_stamps, measure, media, media_type, message_row, message_seq, message_type, messages, meta, moved_seq, moved_turn, name, nests_too_deep, new_head, new_media, new_part, next_due, next_head, next_row, next_run, next_settled, next_summaries, no_text, nonce, notify, null_keys, on_event, open_call_elsewhere, open_call_in, open_turn, openai_chat_fields, openai_file_name, openai_file_url, openai_responses_fields, opener_seq, outline, own_tenant, owner, pair_calls, part, part_ref, piece, place_delta, placeholder, placeholders, placeholders_placeholder_check, plan_turns, position, position_of, previous_delta, project, project_row, prunable, prune, prune_task, queue, read_anthropic, read_anthropic_block, read_anthropic_blocks, read_anthropic_media, read_anthropic_result, read_anthropic_text, read_head, read_item, read_items, read_message, read_openai_chat, read_openai_chat_blocks, read_openai_chat_call, read_openai_chat_reply, read_openai_chat_result, read_openai_responses, read_openai_responses_blocks, read_openai_responses_message, read_openai_responses_other, read_openai_responses_reasoning, read_openai_responses_result, readable, reading, reading_of, ready_at, reasoning, reasoning_streams, reasoning_text, rebuild, rebuild_head, rebuilt_at, receipt, receipt_of, redact, ref, refuse, refuse_attempt, refuse_delivery, refuse_ended, refuse_format, refuse_many_blocks, refuse_message, render_summary, render_turn, rendered, renew, repeated_event, repeats, replayed, replayed_head, replayed_ids, replayed_transcript, requeue, require_obvious_turn, require_revision, require_same, require_writer, required_string, required_turn, result_seq, retract, reused, rewind, rewound_row, role, role_mark, row_at, row_position, row_status, sanitised, save_head, scheduled, scrub, scrubbed, seq, served_tasks, settle_stream, settled, settled_as, settler_of, settling_hash, shape, shown_call, shown_hash, shown_result, snapshot, snapshot_named, spans, stamp_message_type, stamp_wire, standing_events, status, still_held, stored_format, streams, strip_anthropic_marks, strip_marks, submit, summaries, summaries_seq, summary, suspend, tail, tail_of, target_seq, task_heads, task_id, task_ids, tasks, tenant, text_hash, text_range, title, token_count, tool_calls, touched_rows, touched_since, trace_events, traits, transcript, transcript_live_claim, transcript_turn_bounds, transcript_unfinished, turn_at, turn_events, turn_id, turn_named, turn_no, turn_plan, turns_within, typed, unindex_ids, unwrap, unwrap_anthropic, unwrap_openai_chat, unwrap_openai_responses, usage, usage_of, verify, voids, whitespace, whole_number, wire, wire_ids, wire_items, with_keys, with_last_turn, with_marks, with_meta, with_text, with_window, without_item_id, without_lone_surrogates, worker, write_anthropic, write_anthropic_media, write_anthropic_result, write_anthropic_system, write_items, write_message, write_openai_chat, write_openai_chat_call, write_openai_chat_media, write_openai_responses, write_openai_responses_item, write_openai_responses_media, write_openai_responses_result, write_preamble, write_turn}', true);
    PERFORM set_config('turnlog_upgrade.kept_types', '{claim, difference, event, receipt, snapshot}', true);
    PERFORM set_config('turnlog_upgrade.public_views', '{all_queue, all_usage, messages, queue, reasoning, status, tasks, tool_calls, usage}', true);
END
$$;

-- migrations/steps/lock.sql
-- The steps hand what they know to one another in settings named turnlog_upgrade.*, which end with the transaction.
DO $$
DECLARE
    installed text := (SELECT max(version_num) FROM turnlog.alembic_version);
    distributed boolean := false;
BEGIN
    IF installed IS DISTINCT FROM current_setting('turnlog_upgrade.from') THEN
        RAISE 'this upgrade starts from revision %, and the database is at %',
            current_setting('turnlog_upgrade.from'), installed;
    END IF;
    IF to_regclass('pg_catalog.pg_dist_partition') IS NOT NULL THEN
        distributed := EXISTS (
            SELECT FROM pg_dist_partition WHERE logicalrelid = 'turnlog.trace_events'::regclass AND partmethod = 'h');
        -- One connection to each worker, so that each step sees what the steps before it did there.
        PERFORM set_config('citus.multi_shard_modify_mode', 'sequential', true);
    END IF;
    PERFORM set_config('turnlog_upgrade.distributed', distributed::text, true),
            set_config('client_min_messages', 'warning', true);
END
$$;

-- Readers and writers take these locks in different orders. Letting go of all of them before deadlock_timeout, and
-- trying again, means that neither they nor the upgrade are cancelled as a deadlock.
DO $$
DECLARE
    patience text := current_setting('lock_timeout');
    deadline timestamptz := clock_timestamp() + patience::interval;
    relations text := (
        SELECT string_agg(oid::regclass::text, ', ' ORDER BY relname <> 'trace_events', relkind, oid) FROM pg_class
        WHERE relnamespace = 'turnlog'::regnamespace AND relkind IN ('r', 'v') AND relname <> 'alembic_version'
          AND relname = ANY (current_setting('turnlog_upgrade.names')::text[]));
BEGIN
    PERFORM set_config('lock_timeout', CASE WHEN patience::interval < '400ms' THEN patience ELSE '400ms' END, true);
    LOOP
        BEGIN
            EXECUTE 'LOCK ' || relations;
            EXIT;
        EXCEPTION WHEN lock_not_available OR deadlock_detected THEN
            IF clock_timestamp() >= deadline THEN
                RAISE;
            END IF;
        END;
    END LOOP;
    PERFORM set_config('lock_timeout', patience, true);
END
$$;

-- migrations/steps/remember.sql
-- Which objects are the old code, and what a DBA has added to the schema.
DO $$
DECLARE
    names text[] := current_setting('turnlog_upgrade.names');
    public_views text[] := current_setting('turnlog_upgrade.public_views');
    kept_types text[] := current_setting('turnlog_upgrade.kept_types');
    tables oid[] := ARRAY(
        SELECT oid FROM pg_class WHERE relnamespace = 'turnlog'::regnamespace AND relkind = 'r'
          AND relname = ANY (names) AND relname <> 'alembic_version');
    -- Columns have current_tenant as a default, so it is replaced in place. The suffixes are the Citus layer's.
    functions oid[] := ARRAY(
        SELECT oid FROM pg_proc WHERE pronamespace = 'turnlog'::regnamespace AND proname <> 'current_tenant'
          AND ARRAY[proname::text, regexp_replace(proname, '_(here|rows)$', '')] && names);
    -- Views that are not public, and composite types that change or go.
    relations oid[] := ARRAY(
        SELECT oid FROM pg_class WHERE relnamespace = 'turnlog'::regnamespace AND relkind IN ('v', 'c')
          AND relname = ANY (names) AND relname <> ALL (public_views || kept_types));
BEGIN
    PERFORM set_config('turnlog_upgrade.tables', tables::text, true),
            set_config('turnlog_upgrade.functions', functions::text, true),
            set_config('turnlog_upgrade.relations', relations::text, true);
    PERFORM set_config('turnlog_upgrade.existing', array_agg(objid)::text, true)
    FROM pg_depend WHERE refclassid = 'pg_namespace'::regclass AND refobjid = 'turnlog'::regnamespace;

    PERFORM set_config('turnlog_upgrade.triggers', coalesce(json_agg(t), '[]')::text, true) FROM (
        SELECT tgrelid::regclass AS relation, tgname AS name, tgenabled AS enabled
        FROM pg_trigger WHERE tgrelid = ANY (tables) AND NOT tgisinternal) t;

    -- turnlog's own roles get their helpers from sql/. Public functions are those with a comment.
    PERFORM set_config('turnlog_upgrade.grants', coalesce(json_agg(g), '[]')::text, true) FROM (
        SELECT p.proname AS function, a.grantee, a.is_grantable, NOT own.role AS outsider
        FROM pg_proc p, aclexplode(p.proacl) a,
             LATERAL (SELECT a.grantee::regrole::text IN ('turnlog_ui', 'turnlog_service', 'turnlog_admin')) own (role)
        WHERE p.oid = ANY (functions) AND a.grantee <> p.proowner
          AND (NOT own.role OR obj_description(p.oid, 'pg_proc') IS NOT NULL)) g;

    -- PostgreSQL drops these with a column or a table, and says nothing.
    PERFORM set_config('turnlog_upgrade.additions', coalesce(json_agg(a), '[]')::text, true) FROM (
        SELECT pg_describe_object(classid, objid, part) AS object, classid, objid, part, relation::regclass
        FROM (
            SELECT tableoid, oid, 0, tgrelid, tgname FROM pg_trigger WHERE NOT tgisinternal
            UNION ALL SELECT tableoid, oid, 0, polrelid, polname FROM pg_policy
            UNION ALL SELECT tableoid, oid, 0, conrelid, conname FROM pg_constraint WHERE contype NOT IN ('p', 'n')
            UNION ALL SELECT tableoid, oid, 0, stxrelid, stxname FROM pg_statistic_ext
            UNION ALL SELECT tableoid, oid, 0, prrelid, '' FROM pg_publication_rel
            UNION ALL SELECT c.tableoid, c.oid, 0, i.indrelid, c.relname
                      FROM pg_index i JOIN pg_class c ON c.oid = i.indexrelid WHERE NOT i.indisprimary
            UNION ALL SELECT 'pg_class'::regclass, attrelid, attnum, attrelid, attname
                      FROM pg_attribute WHERE attnum > 0 AND NOT attisdropped
        ) AS o (classid, objid, part, relation, name)
        WHERE relation = ANY (tables) AND name <> ALL (names)) a;
END
$$;

-- migrations/steps/detach.sql
-- A view that must outlive the old code gets, for now, a query of NULLs. So it keeps its identity, its grants and
-- whatever is built on it. These are the public views, and an application's views that use the old code directly.
DO $$
DECLARE
    functions oid[] := current_setting('turnlog_upgrade.functions');
    relations oid[] := current_setting('turnlog_upgrade.relations');
    on_citus boolean := to_regclass('pg_catalog.pg_dist_object') IS NOT NULL;
    kept record;
    definitions text[] := '{}';
BEGIN
    FOR kept IN
        SELECT c.oid::regclass AS name, c.reloptions, pg_get_viewdef(c.oid) AS query, own.is_public
        FROM pg_class c, LATERAL (
            SELECT c.relnamespace = 'turnlog'::regnamespace
               AND c.relname = ANY (current_setting('turnlog_upgrade.public_views')::text[])) AS own (is_public)
        WHERE c.relkind = 'v' AND c.oid <> ALL (relations) AND (own.is_public OR c.oid IN (
            SELECT r.ev_class FROM pg_rewrite r JOIN pg_depend d ON (d.classid, d.objid) = (r.tableoid, r.oid)
            WHERE d.refclassid = 'pg_proc'::regclass AND d.refobjid = ANY (functions)
               OR d.refclassid = 'pg_class'::regclass AND d.refobjid = ANY (relations)))
        ORDER BY c.oid
    LOOP
        IF NOT kept.is_public THEN
            definitions := definitions || ARRAY[[kept.name::text,
                concat('WITH (' || array_to_string(kept.reloptions, ', ') || ')', ' AS ', kept.query)]];
        END IF;
        IF on_citus THEN -- which would send the NULLs to the workers, and then refuse a query on a local table
            PERFORM set_config('citus.enable_ddl_propagation', EXISTS (
                SELECT FROM pg_dist_object WHERE classid = 'pg_class'::regclass AND objid = kept.name)::text, true);
        END IF;
        BEGIN
            EXECUTE format('CREATE OR REPLACE VIEW %s AS SELECT %s', kept.name, (
                SELECT string_agg(concat('NULL::', format_type(atttypid, atttypmod),
                    ' COLLATE ' || nullif(attcollation, 0)::regcollation, ' AS ', quote_ident(attname)),
                    ', ' ORDER BY attnum)
                FROM pg_attribute WHERE attrelid = kept.name AND attnum > 0));
        EXCEPTION WHEN insufficient_privilege THEN
            RAISE 'the upgrade must redefine view %, which uses turnlog''s code: %', kept.name, SQLERRM
                USING HINT = 'Migrate as a member of both its owner''s role and the turnlog schema''s.';
        END;
    END LOOP;
    IF on_citus THEN
        PERFORM set_config('citus.enable_ddl_propagation', 'on', true);
    END IF;
    PERFORM set_config('turnlog_upgrade.views', definitions::text, true);
END
$$;

-- turnlog's triggers, policies and checks that call functions go. A DBA's triggers sleep through the data moves.
DO $$
DECLARE
    names text[] := current_setting('turnlog_upgrade.names');
    tables oid[] := current_setting('turnlog_upgrade.tables');
    command text;
BEGIN
    FOREACH command IN ARRAY ARRAY(
        SELECT format(CASE WHEN tgname = ANY (names) THEN 'DROP TRIGGER %I ON %s'
                           ELSE 'ALTER TABLE %2$s DISABLE TRIGGER %1$I' END, tgname, tgrelid::regclass)
        FROM pg_trigger WHERE tgrelid = ANY (tables) AND NOT tgisinternal
        UNION ALL
        SELECT format('DROP POLICY %I ON %s', polname, polrelid::regclass)
        FROM pg_policy WHERE polrelid = ANY (tables) AND polname = ANY (names)
        UNION ALL
        SELECT format('ALTER TABLE %s DROP CONSTRAINT %I', c.conrelid::regclass, c.conname)
        FROM pg_constraint c WHERE c.conrelid = ANY (tables) AND c.conname = ANY (names) AND EXISTS (
            SELECT FROM pg_depend d
            WHERE (d.classid, d.objid) = (c.tableoid, c.oid) AND d.refclassid = 'pg_proc'::regclass))
    LOOP
        EXECUTE command;
    END LOOP;
END
$$;

-- migrations/steps/check_dependents.sql
-- From here on only old code may depend on old code, so dropping it takes nothing else along.
DO $$
DECLARE
    functions oid[] := current_setting('turnlog_upgrade.functions');
    relations oid[] := current_setting('turnlog_upgrade.relations');
    dependents text;
BEGIN
    WITH old (classid, objid) AS (
        SELECT tableoid, oid FROM pg_proc WHERE oid = ANY (functions)
        UNION ALL SELECT tableoid, oid FROM pg_class WHERE oid = ANY (relations)
        UNION ALL SELECT tableoid, oid FROM pg_rewrite WHERE ev_class = ANY (relations)
        UNION ALL SELECT tableoid, unnest(ARRAY[oid, typarray]) FROM pg_type WHERE typrelid = ANY (relations)
    )
    SELECT string_agg(DISTINCT format('%s (uses %s)',
        replace(pg_describe_object(d.classid, d.objid, d.objsubid), 'rule _RETURN on ', ''),
        pg_describe_object(d.refclassid, d.refobjid, 0)), ', ')
    INTO dependents FROM pg_depend d
    WHERE d.deptype = 'n' AND (d.refclassid, d.refobjid) IN (TABLE old) AND (d.classid, d.objid) NOT IN (TABLE old)
      -- turnlog's own columns are the revision's to change.
      AND NOT (d.classid = 'pg_class'::regclass AND d.objid = ANY (current_setting('turnlog_upgrade.tables')::oid[])
               AND d.refclassid = 'pg_type'::regclass);
    IF dependents IS NOT NULL THEN
        RAISE 'the upgrade replaces turnlog''s code, and cannot keep: %', dependents
            USING HINT = 'Drop each of these, migrate, and create it again.';
    END IF;
END
$$;

-- migrations/steps/drop_views.sql
-- With the views go the functions that return their rows. The others stay for the revision's data moves.
DO $$
DECLARE
    views text := (
        SELECT string_agg(oid::regclass::text, ', ') FROM pg_class
        WHERE oid = ANY (current_setting('turnlog_upgrade.relations')::oid[]) AND relkind = 'v');
BEGIN
    EXECUTE format('DROP VIEW %s CASCADE', views);
END
$$;

-- A body that was parsed when its function was made pins the columns that it names. The same body as text does not.
DO $$
DECLARE
    command text;
BEGIN
    FOREACH command IN ARRAY ARRAY(
        SELECT replace(pg_get_functiondef(p.oid), body, 'AS ' || quote_literal(
            regexp_replace(regexp_replace(body, '^RETURN', 'SELECT'), '^BEGIN ATOMIC(.*)END$', '\1')))
        FROM pg_proc p, pg_get_function_sqlbody(p.oid) AS body
        WHERE p.oid = ANY (current_setting('turnlog_upgrade.functions')::oid[]) AND p.oid IN (
            SELECT d.objid FROM pg_depend d WHERE d.classid = p.tableoid AND d.refclassid = 'pg_class'::regclass
              AND d.refobjid = ANY (current_setting('turnlog_upgrade.tables')::oid[])))
    LOOP
        EXECUTE command;
    END LOOP;
END
$$;

-- migrations/versions/0002.before.sql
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

-- sql/tables/turns.sql
CREATE TABLE turnlog.turns (
    turn_no         int NOT NULL,
    seq             int NOT NULL, -- of the message that opened it; 0 for turn 0
    follows         int,          -- the last turn up to this number is the one before it. Its versions have the same
    task_id         text COLLATE "C" NOT NULL,
    turn_id         text COLLATE "C" NOT NULL,
    ending          text,
    moved_seq       int,          -- the event that last changed delivery_status or ended the turn

    -- NULL unless the turn was submitted.
    delivery_status text,
    due_at          timestamptz,  -- when it became claimable, or when the lease ends
    attempt         int,          -- the seq of its claim
    worker          text,
    claims          int,
    lapses          int,          -- how many of its leases have expired
    PRIMARY KEY (task_id, turn_no)
);

CREATE UNIQUE INDEX turns_live ON turnlog.turns (task_id) WHERE delivery_status IN ('claimed', 'dispatched');
CREATE INDEX turns_queued ON turnlog.turns (task_id, turn_no) WHERE delivery_status IS NOT NULL AND ending IS NULL;

-- sql/tables/calls.sql
CREATE TABLE turnlog.calls (
    step       bigint NOT NULL,
    key        bigint NOT NULL, -- a hash of id, which can be kilobytes long
    seq        int NOT NULL,    -- the message that made it
    nth        int NOT NULL,    -- among that message's calls
    part_no    int NOT NULL,    -- among that message's parts
    attempt    int,
    result_seq int,
    is_error   boolean,
    pauses     boolean,         -- it was made while a tool of the provider's own was running
    reused     boolean,         -- an earlier call has its id
    task_id    text COLLATE "C" NOT NULL,
    id         text,            -- the provider's, where the format has one
    name       text NOT NULL,
    variant    text,            -- the sort of tool, unless a plain function
    arguments  int4range,       -- an excerpt of its message, if that has a gist; see formats/gist.sql
    output     int4range,       -- the same, of its result

    -- The events that have moved it; see agent/admit_call_move.sql.
    asked_seq      int,
    approved_seq   int,
    dispatched_seq int,
    PRIMARY KEY (task_id, seq, nth)
);

-- Each is partial on its own column, so that a plan made on empty statistics cannot pick it for the other's query.
CREATE INDEX calls_by_id ON turnlog.calls (task_id, key, result_seq) WHERE key IS NOT NULL;
CREATE INDEX calls_open ON turnlog.calls (task_id, step) WHERE result_seq IS NULL AND step IS NOT NULL;

-- sql/tables/repairs.sql
CREATE TABLE turnlog.repairs (
    step    bigint NOT NULL,
    seq     int NOT NULL,  -- the event concerned
    since   int NOT NULL,  -- the event that made it so
    task_id text COLLATE "C" NOT NULL,
    reason  text NOT NULL, -- see projection/repairs.sql
    marks   int[],         -- the lifetime of each of its cache marks, in seconds
    PRIMARY KEY (task_id, step, seq, reason)
);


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
-- sql/tables/retired_ids.sql
CREATE TABLE turnlog.retired_ids (
    task_id text COLLATE "C" NOT NULL,
    key     bigint NOT NULL, -- a hash of an event_id or a turn_id; see chat/delete.sql
    PRIMARY KEY (task_id, key)
);


-- migrations/steps/drop_functions.sql
-- No CASCADE: a column that still has one of these types stops the upgrade.
DO $$
BEGIN
    EXECUTE (
        SELECT 'DROP ROUTINE ' || string_agg(oid::regprocedure::text, ', ') FROM pg_proc
        WHERE oid = ANY (current_setting('turnlog_upgrade.functions')::oid[]));
    EXECUTE (
        SELECT coalesce('DROP TYPE ' || string_agg(reltype::regtype::text, ', '), '') FROM pg_class
        WHERE oid = ANY (current_setting('turnlog_upgrade.relations')::oid[]));
END
$$;

DO $citus$ BEGIN IF current_setting('turnlog_upgrade.distributed')::boolean THEN
-- Upgrades run from here, before the new code is installed,
-- Tables with a task_id are distributed, and the others copied to every node. Stored rows move with the triggers off.
DO $$
DECLARE
    local record;
    triggers name[];
    trigger name;
    definition text;
    colocated text := (SELECT logicalrelid::text FROM pg_dist_partition
                       WHERE logicalrelid = 'turnlog.trace_events'::regclass AND partmethod = 'h');
BEGIN
    LOCK turnlog.trace_events;
    FOR local IN
        SELECT c.oid::regclass AS name, a.attname IS NOT NULL AS by_task
        FROM pg_class c LEFT JOIN pg_attribute a ON a.attrelid = c.oid AND a.attname = 'task_id'
        WHERE c.relnamespace = 'turnlog'::regnamespace AND c.relkind = 'r'
          AND c.oid NOT IN (SELECT logicalrelid FROM pg_dist_partition WHERE partmethod = 'h' OR repmodel = 't')
        ORDER BY by_task, c.relname = 'trace_events', c.oid
    LOOP
        FOR definition IN SELECT pg_get_functiondef(p.oid) FROM pg_proc p
        WHERE p.pronamespace = 'turnlog'::regnamespace AND ('pg_proc'::regclass, p.oid) NOT IN (
            WITH RECURSIVE later (classid, objid) AS (
                SELECT tableoid, oid FROM pg_class
                WHERE relnamespace = 'turnlog'::regnamespace AND relkind IN ('r', 'v')
                  AND oid NOT IN (SELECT objid FROM pg_dist_object WHERE classid = 'pg_class'::regclass)
                UNION
                SELECT d.classid, d.objid
                FROM pg_depend d JOIN later l ON (d.refclassid, d.refobjid) = (l.classid, l.objid))
            SELECT * FROM later UNION SELECT classid, objid FROM pg_dist_object)
        ORDER BY p.oid LOOP
            EXECUTE definition; -- Citus sends on what is defined
        END LOOP;
        triggers := ARRAY(
            SELECT tgname FROM pg_trigger WHERE tgrelid = local.name AND tgenabled = 'O' AND NOT tgisinternal);
        FOREACH trigger IN ARRAY triggers LOOP
            EXECUTE format('ALTER TABLE %s DISABLE TRIGGER %I', local.name, trigger);
        END LOOP;
        IF local.by_task THEN
            PERFORM create_distributed_table(local.name, 'task_id', colocate_with => coalesce(colocated, 'none'));
            colocated := local.name;
        ELSE
            PERFORM create_reference_table(local.name);
        END IF;
        -- Citus leaves the old rows on the coordinator, where erase would never reach them.
        PERFORM truncate_local_data_after_distributing_table(local.name);
        -- A notification would stay on its worker.
        FOREACH trigger IN ARRAY array_remove(triggers, 'notify') LOOP
            EXECUTE format('ALTER TABLE %s ENABLE TRIGGER %I', local.name, trigger);
        END LOOP;
    END LOOP;
END
$$;
-- to here.
END IF; END $citus$;

-- sql/access/roles.sql
-- Roles span the cluster, so they may exist already: made by a DBA, or by another database's migration.
DO $$
DECLARE
    missing text;
BEGIN
    IF current_setting('server_encoding') <> 'UTF8' THEN
        RAISE EXCEPTION 'turnlog needs a UTF8 database, and this one is %', current_setting('server_encoding');
    END IF;
    FOR missing IN
        SELECT name FROM unnest(ARRAY['turnlog_ui', 'turnlog_service', 'turnlog_admin']) AS name
        WHERE to_regrole(name) IS NULL
    LOOP
        BEGIN
            EXECUTE format('CREATE ROLE %I NOLOGIN', missing);
        EXCEPTION WHEN duplicate_object OR unique_violation THEN
            NULL;
        END;
    END LOOP;
END
$$;

-- sql/base/refuse.sql
-- Every error of turnlog's own is raised here. A message may name ids and limits, never a payload.
CREATE FUNCTION turnlog.refuse(reason text, message text) RETURNS void
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RAISE EXCEPTION USING MESSAGE = message, ERRCODE = CASE reason
        WHEN 'invalid_input' THEN 'TL001'
        WHEN 'too_large' THEN 'TL002'
        WHEN 'key_conflict' THEN 'TL003'
        WHEN 'seq_mismatch' THEN 'TL004'
        WHEN 'turn_ended' THEN 'TL005'
        WHEN 'stale_attempt' THEN 'TL006'
        WHEN 'wrong_state' THEN 'TL007'
        WHEN 'not_found' THEN 'TL008'
        WHEN 'other_tenant' THEN 'TL009'
        WHEN 'task_erased' THEN 'TL010'
        WHEN 'wrong_revision' THEN 'TL011'
    END;
END
$$;

-- sql/base/current_tenant.sql
CREATE OR REPLACE FUNCTION turnlog.current_tenant(given text DEFAULT NULL) RETURNS text
LANGUAGE sql STABLE PARALLEL SAFE
RETURN coalesce(given, current_setting('turnlog.tenant', true), '');

COMMENT ON FUNCTION turnlog.current_tenant IS
    'The tenant being served: the one given, else the setting turnlog.tenant, else the default tenant ('''').';

-- sql/base/require_revision.sql
COMMENT ON TABLE turnlog.alembic_version IS 'The revision of this schema. Alembic keeps it.';

-- A schema serves older clients too, so that a fleet can be upgraded one service at a time.
CREATE FUNCTION turnlog.require_revision(expected text) RETURNS boolean
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    oldest_served constant text := '0001';
    installed text := (SELECT max(v.version_num) FROM turnlog.alembic_version v);
BEGIN
    IF (expected ~ '^[0-9]{4}$' AND expected BETWEEN oldest_served AND installed) IS NOT TRUE THEN
        PERFORM turnlog.refuse('wrong_revision', format(
            'the turnlog schema is at revision %s and this client needs %s: '
            'run "turnlog migrate" or upgrade the client',
            coalesce(installed, 'none'), expected));
    END IF;
    RETURN true;
END
$$;

COMMENT ON FUNCTION turnlog.require_revision IS 'Raises TL011 unless the schema serves clients of that revision.';

-- sql/base/text.sql
-- All but tab, LF and CR.
CREATE FUNCTION turnlog.control_characters() RETURNS text
LANGUAGE sql IMMUTABLE
RETURN '[\x01-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]';

CREATE FUNCTION turnlog.sanitised(original text) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN regexp_replace(original, turnlog.control_characters(), U&'\FFFD', 'g');

-- Spelled out, because what \s matches depends on the database's locale.
CREATE FUNCTION turnlog.whitespace() RETURNS text
LANGUAGE sql IMMUTABLE
RETURN U&' \0009\000A\000B\000C\000D\001C\001D\001E\001F\0085\00A0\1680\2000\2001\2002\2003\2004\2005\2006\2007'
    || U&'\2008\2009\200A\2028\2029\202F\205F\3000';

-- True of the empty text too.
CREATE FUNCTION turnlog.ends_in_whitespace(words text) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN words COLLATE "C" ~ ('^$|[' || turnlog.whitespace() || ']$');

CREATE FUNCTION turnlog.is_blank(words text) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN words IS NULL
    OR (strpos(turnlog.whitespace(), left(words, 1)) > 0 AND words !~ ('[^' || turnlog.whitespace() || ']'));

-- sql/base/json.sql
-- Payloads are json, never jsonb, so that they come back as sent. These work on that text.

-- Whether it has a \u. For so short a string, a search in bytes is about four times as fast as strpos.
CREATE FUNCTION turnlog.has_escapes(source text) RETURNS boolean
LANGUAGE sql STABLE
RETURN position('\x5c75'::bytea IN convert_to(source, 'UTF8')) > 0;

-- chr(1) and chr(2) cannot occur in JSON text. They stand in for an escaped backslash and for each \u of a whole pair.
CREATE FUNCTION turnlog.without_lone_surrogates(source text) RETURNS text
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    IF NOT turnlog.has_escapes(source) OR strpos(source, '\ud') = 0 AND strpos(source, '\uD') = 0 THEN
        RETURN source;
    END IF;
    source := replace(source, '\\', chr(1));
    source := regexp_replace(source, '\\u([dD][89abAB]..)\\u([dD][c-fC-F]..)', chr(2) || '\1' || chr(2) || '\2', 'g');
    source := regexp_replace(source, '\\u[dD][89a-fA-F]..', '\\ufffd', 'g');
    RETURN replace(replace(source, chr(2), '\u'), chr(1), '\\');
END
$$;

-- One NUL or lone surrogate anywhere makes every json operator fail, so all parsing is of this copy.
CREATE FUNCTION turnlog.readable(source json) RETURNS json
LANGUAGE plpgsql IMMUTABLE STRICT AS $$
BEGIN
    IF NOT turnlog.has_escapes(source::text) THEN
        RETURN source;
    END IF;
    RETURN replace(
        replace(replace(turnlog.without_lone_surrogates(source::text), '\\', chr(1)), '\u0000', '\ufffd'),
        chr(1), '\\')::json;
END
$$;

-- Counts opening brackets, those in strings too: a cheap upper bound on the depth.
CREATE FUNCTION turnlog.brackets(source text) RETURNS int
LANGUAGE sql IMMUTABLE
RETURN octet_length(source) - octet_length(replace(replace(source, '{', ''), '[', ''));

CREATE FUNCTION turnlog.nests_too_deep(source text, max_depth int DEFAULT 200) RETURNS boolean
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    before text;
BEGIN
    IF source IS NULL OR turnlog.brackets(source) <= max_depth THEN
        RETURN false;
    END IF;
    SELECT string_agg(piece, '') INTO source
    FROM string_to_table(replace(replace(source, '\\', ''), '\"', ''), '"') WITH ORDINALITY AS pieces (piece, n)
    WHERE n % 2 = 1; -- outside the strings
    source := translate(source, E'[]{},: 0123456789.-+eEtrufalsn\n\r\t', '[][]');
    -- Only the brackets are left. Filling in each valley keeps the depth, and leaves one peak.
    WHILE source IS DISTINCT FROM before AND strpos(source, repeat('[', max_depth + 1)) = 0 LOOP
        before := source;
        FOR power IN REVERSE 7..0 LOOP
            source := replace(source, repeat(']', 1 << power) || repeat('[', 1 << power), '');
        END LOOP;
    END LOOP;
    RETURN strpos(source, repeat('[', max_depth + 1)) > 0;
END
$$;

-- Sets and removes top-level keys. The others keep their order and their text. Of a repeated key, the last value wins.
CREATE FUNCTION turnlog.with_keys(original json, changes text, removed text[] DEFAULT '{}') RETURNS text
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    IF original IS NULL THEN
        RETURN changes;
    END IF;
    RETURN (
        SELECT '{' || coalesce(string_agg(to_json(key)::text || ':' || latest::text, ',' ORDER BY place), '') || '}'
        FROM (SELECT key, min(n) AS place, (array_agg(value))[count(*)] AS latest
              FROM (SELECT *, row_number() OVER () AS n
                    FROM (SELECT * FROM json_each(original)
                          UNION ALL SELECT * FROM json_each(changes::json)) AS both_sides
                    ORDER BY key, n) AS fields
              WHERE key <> ALL (removed) GROUP BY key) AS merged);
END
$$;

CREATE FUNCTION turnlog.is_json_object(source text) RETURNS boolean
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN source IS NOT NULL AND json_typeof(source::json) = 'object';
EXCEPTION WHEN invalid_text_representation THEN
    RETURN false;
END
$$;

-- Whether the text is LIKE any of these: a cheap way to rule out keys that would take parsing to find.
CREATE FUNCTION turnlog.mentions(source json, patterns text[]) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN source::text COLLATE "C" LIKE ANY (patterns);

CREATE FUNCTION turnlog.null_keys(source json) RETURNS text[]
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN ARRAY(SELECT key FROM json_each(source) WHERE json_typeof(value) = 'null');
END
$$;

CREATE FUNCTION turnlog.keys_of(source json) RETURNS text[]
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN ARRAY(SELECT json_object_keys(source));
END
$$;

-- Unlike with_keys, this takes any JSON, and keeps a NUL: its escapes are hidden from the parser meanwhile.
CREATE FUNCTION turnlog.without_keys(source json, removed text[]) RETURNS json
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    IF json_typeof(source) <> 'object' THEN
        RETURN source;
    ELSIF NOT turnlog.keys_of(turnlog.readable(source)) && removed THEN
        RETURN source;
    END IF;
    RETURN replace(
        turnlog.with_keys(replace(replace(source::text, '\\', '\u005c'), '\u', '\\u')::json, '{}', removed),
        '\\u', '\u');
END
$$;

-- One object with the last value, other than null, that any of these has for each key.
CREATE FUNCTION turnlog.last_values(objects json[]) RETURNS json
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT json_object_agg(key, value) FROM (
        SELECT DISTINCT ON (key) key, value
        FROM unnest(objects) WITH ORDINALITY AS listed (object, n), json_each(object)
        WHERE json_typeof(object) = 'object' AND json_typeof(value) <> 'null' ORDER BY key, n DESC) AS latest);
END
$$;

CREATE FUNCTION turnlog.as_list(elements text[]) RETURNS text
LANGUAGE sql STABLE
RETURN '[' || array_to_string(elements, ',') || ']';

CREATE FUNCTION turnlog.refuse_many_blocks() RETURNS void
LANGUAGE sql STABLE
RETURN turnlog.refuse('too_large', 'a message has more than 10000 blocks');

-- The elements of a list within a message; none if the value is anything else.
CREATE FUNCTION turnlog.elements(source json) RETURNS json[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    size int := CASE WHEN json_typeof(source) = 'array' THEN json_array_length(source) END;
BEGIN
    IF size = 1 THEN
        RETURN ARRAY[source -> 0]; -- the commonest list by far, and this starts no query
    ELSIF size IS NULL THEN
        RETURN '{}';
    ELSIF size > 10000 THEN
        PERFORM turnlog.refuse_many_blocks();
    END IF;
    RETURN ARRAY(SELECT json_array_elements(source));
END
$$;

CREATE FUNCTION turnlog.whole_number(source json, key text) RETURNS int
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF source ->> key !~ '^[0-9]{1,9}$' THEN
        PERFORM turnlog.refuse('invalid_input', format('"%s" must be a whole number', key));
    END IF;
    RETURN (source ->> key)::int;
END
$$;

-- A message without those blocks of one list that have this value at this path. NULL if it has none. The rest keeps
-- its text. PostgreSQL cannot parse every \u escape, so they are all spelled \/u meanwhile, and \/ is spelled \//.
CREATE FUNCTION turnlog.without_blocks(message json, list_path text[], path text[], value text) RETURNS json
LANGUAGE plpgsql STABLE AS $$
DECLARE
    shielded text := replace(replace(message::text, '\/', '\//'), '\u', '\/u');
    list json := shielded::json #> list_path;
    blocks json[] := turnlog.elements(list);
    kept text[] := ARRAY(SELECT block::text FROM unnest(blocks) AS block WHERE block #>> path IS DISTINCT FROM value);
BEGIN
    RETURN CASE WHEN cardinality(kept) < cardinality(blocks)
        THEN replace(replace(replace(shielded, list::text, turnlog.as_list(kept)), '\/u', '\u'), '\//', '\/') END;
END
$$;

-- sql/base/positions.sql
-- A position is a place in a conversation: turn order, then log order. Two things have one.
--   A transcript row: that of the event that made it, or slot 0 for the message that opens the turn.
--   A step, which is one user message, or one reply with the results of its calls: that of its first event.
-- A view that callers can read spells this out, since a function in it would run with their rights.
CREATE FUNCTION turnlog.position_of(turn_no int, slot int DEFAULT 0) RETURNS bigint
LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN (turn_no::bigint << 32) + slot;

CREATE FUNCTION turnlog.turn_of(at_position bigint) RETURNS int
LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN (at_position >> 32)::int;

CREATE FUNCTION turnlog.slot_of(at_position bigint) RETURNS int
LANGUAGE sql IMMUTABLE
RETURN (at_position & 4294967295)::int;

CREATE FUNCTION turnlog.positions(first bigint, past_last bigint) RETURNS int8multirange
LANGUAGE sql IMMUTABLE
RETURN int8multirange(int8range(first, greatest(first, past_last)));

CREATE FUNCTION turnlog.whole_turns(first int, last int) RETURNS int8multirange
LANGUAGE sql IMMUTABLE
RETURN turnlog.positions(turnlog.position_of(first), turnlog.position_of(last + 1));

CREATE FUNCTION turnlog.every_position() RETURNS int8multirange
LANGUAGE sql IMMUTABLE
RETURN turnlog.whole_turns(0, 2000000000);

CREATE FUNCTION turnlog.only_step(step bigint) RETURNS int8range
LANGUAGE sql IMMUTABLE
RETURN int8range(step, step + 1);

-- Whether an event was there at some point of the log. IS TRUE hides the comparison from the planner, which could
-- otherwise scan a whole task by seq where a few of its steps are wanted.
CREATE FUNCTION turnlog.was_there(seq int, at_seq int) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN (seq <= at_seq) IS TRUE;

-- sql/base/call_ids.sql
-- Names the nth call of a message. Unlike a provider's id, it never repeats within a task.
CREATE FUNCTION turnlog.call_ref(seq int, nth int) RETURNS bigint
LANGUAGE sql IMMUTABLE
RETURN (seq::bigint << 16) + nth;

CREATE FUNCTION turnlog.ref_seq(ref bigint) RETURNS int
LANGUAGE sql IMMUTABLE
RETURN (ref >> 16)::int;

CREATE FUNCTION turnlog.ref_nth(ref bigint) RETURNS int
LANGUAGE sql IMMUTABLE
RETURN (ref & 65535)::int;

-- What an index holds in place of a provider's id. A call with no id has the key of the empty one.
CREATE FUNCTION turnlog.id_key(id text) RETURNS bigint
LANGUAGE sql IMMUTABLE
RETURN hashtextextended(coalesce(id, ''), 0);

-- The id that the context shows in place of one that the format would refuse. A result may answer to it.
CREATE FUNCTION turnlog.call_alias(id text, seq int, part_no int) RETURNS text
LANGUAGE sql STABLE
RETURN 'call_tl' || left(encode(sha256(convert_to(concat('call', id), 'UTF8')), 'hex'), 16)
    || lpad(to_hex(seq), 8, '0') || lpad(to_hex(part_no), 4, '0');

CREATE FUNCTION turnlog.is_alias(id text) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN starts_with(id, 'call_tl');

-- What callers name a call by. It is an alias whose hash is the call's key.
CREATE FUNCTION turnlog.call_handle(key bigint, seq int, part_no int) RETURNS text
LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN 'call_tl' || lpad(to_hex(key), 16, '0') || lpad(to_hex(seq), 8, '0') || lpad(to_hex(part_no), 4, '0');

-- The call that an alias names. NULLs for any other id.
CREATE FUNCTION turnlog.aliased_call(id text, OUT key bigint, OUT seq int, OUT part_no int)
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    digits text[] := regexp_match(id, '^call_tl([0-9a-f]{16})([0-9a-f]{8})([0-9a-f]{4})$');
BEGIN
    key := ('x' || digits[1])::bit(64)::bigint;
    seq := ('x' || digits[2])::bit(32)::int;
    part_no := ('x' || digits[3])::bit(16)::int;
END
$$;

-- sql/formats/media.sql
-- What a piece of media really is. Senders mislabel them, so the bytes are believed first, then the label and the name.

CREATE TYPE turnlog.media AS (
    type       text,   -- image, file, audio or video
    url        text,   -- inline bytes are a data: URL, labelled as what they are
    file_id    text,
    provider   text,   -- whose file_id it is
    name       text,
    text       text,   -- the words of a text document, or of an inline text file
    relabelled boolean -- its block calls it something that it is not
);

-- The label of a data: URL. NULL for any other.
CREATE FUNCTION turnlog.media_type(url text) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN substring(left(url, 200) FROM '^data:([^;,]+)');

-- The base64 in a data: URL. NULL for any other.
CREATE FUNCTION turnlog.inline_base64(url text) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN CASE WHEN left(url, 200) ~ '^data:[^,]*;base64,' THEN substr(url, strpos(left(url, 200), ',') + 1) END;

-- A file's data as a URL. Bare base64 gets a label that says nothing.
CREATE FUNCTION turnlog.as_url(data text) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN CASE WHEN left(data, 20) ~ '^[a-z]+:' THEN '' ELSE 'data:application/octet-stream;base64,' END || data;

-- The patterns are magic numbers, as base64 spells them.
CREATE FUNCTION turnlog.type_by_bytes(base64 text) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN CASE
    WHEN base64 LIKE 'iVBORw%' THEN 'image/png'
    WHEN base64 LIKE '/9j/%' THEN 'image/jpeg'
    WHEN base64 LIKE 'R0lGOD%' THEN 'image/gif'
    WHEN base64 LIKE 'UklGR_______RUJQ%' THEN 'image/webp'
    WHEN base64 LIKE 'SUkqA%' OR base64 LIKE 'TU0AK%' THEN 'image/tiff'
    WHEN base64 LIKE 'JVBER%' THEN 'application/pdf'
END;

CREATE FUNCTION turnlog.type_by_name(name text) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN '{"pdf": "application/pdf", "png": "image/png", "jpg": "image/jpeg", "jpeg": "image/jpeg", "gif": "image/gif",
         "webp": "image/webp", "txt": "text/plain", "csv": "text/csv", "tsv": "text/tab-separated-values",
         "md": "text/markdown", "html": "text/html", "json": "application/json", "xml": "application/xml",
         "doc": "application/msword", "xls": "application/vnd.ms-excel",
         "docx": "application/vnd.openxmlformats-officedocument.wordprocessingml.document",
         "xlsx": "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet"}'::jsonb
       ->> lower(split_part(name, '.', -1));

CREATE FUNCTION turnlog.is_text_type(media_type text) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN media_type ~ '^text/|^application/(.*[-+])?(json|ndjson|xml|yaml|toml|sql|javascript|sh)$';

CREATE FUNCTION turnlog.is_inline(url text, words text) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN coalesce(starts_with(url, 'data:'), words IS NOT NULL);

-- Base64 in the standard alphabet, padded and on one line.
CREATE FUNCTION turnlog.standard_base64(base64 text) RETURNS text
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    space text;
BEGIN
    FOREACH space IN ARRAY ARRAY[E'\n', E'\r', E'\t', ' '] LOOP -- replace copies nothing unless it finds one
        base64 := replace(base64, space, '');
    END LOOP;
    base64 := replace(replace(base64, '-', '+'), '_', '/');
    RETURN base64 || repeat('=', -octet_length(base64) & 3);
END
$$;

-- The bytes of a data: URL. NULL if its base64 is broken.
CREATE FUNCTION turnlog.inline_content(url text) RETURNS bytea
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN coalesce(decode(turnlog.standard_base64(turnlog.inline_base64(url)), 'base64'), (
        SELECT string_agg(coalesce(decode(piece[1], 'hex'), convert_to(piece[2], 'UTF8')), '')
        FROM regexp_matches(substr(url, strpos(url, ',') + 1), '%([0-9a-fA-F]{2})|([^%]+|%)', 'g') AS piece));
EXCEPTION WHEN data_exception THEN
    RETURN NULL;
END
$$;

-- The words of an inline file. NULL if it is not text in that encoding.
CREATE FUNCTION turnlog.inline_text(url text, encoding name DEFAULT 'UTF8') RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN convert_from(turnlog.inline_content(url), encoding);
EXCEPTION WHEN data_exception THEN
    RETURN NULL;
END
$$;

-- Inline media under its true type and label, and with its words if it is a text file.
CREATE FUNCTION turnlog.identified(m turnlog.media) RETURNS turnlog.media
LANGUAGE plpgsql STABLE AS $$
DECLARE
    label text := turnlog.media_type(m.url);
    claimed text := nullif(replace(lower(label), 'image/jpg', 'image/jpeg'), 'application/octet-stream');
    named text := turnlog.type_by_name(m.name);
    actual text := turnlog.type_by_bytes(turnlog.inline_base64(left(m.url, 250)));
    type text;
BEGIN
    IF turnlog.inline_base64(left(m.url, 250)) COLLATE "C" ~ '[^-\w\s+/=]' THEN -- a placeholder, and no bytes
        RETURN ROW(m.type, NULL, m.file_id, m.provider, m.name, NULL, true)::turnlog.media;
    ELSIF actual IS NULL
          AND (turnlog.is_text_type(claimed) OR turnlog.is_text_type(named) OR coalesce(claimed, named) IS NULL) THEN
        actual := CASE WHEN turnlog.is_text_type(claimed) THEN claimed ELSE named END;
        m.text := coalesce(turnlog.inline_text(m.url),
                           CASE WHEN actual IS NOT NULL THEN turnlog.inline_text(m.url, 'WIN1252') END);
        actual := CASE WHEN m.text IS NOT NULL THEN coalesce(actual, 'text/plain') END;
    END IF;
    actual := coalesce(actual, claimed, named, 'application/octet-stream');
    type := CASE WHEN actual LIKE 'image/%' THEN 'image' WHEN m.type = 'image' THEN 'file' ELSE m.type END;
    m.relabelled := type <> m.type OR actual IS DISTINCT FROM label;
    m.type := type;
    IF actual IS DISTINCT FROM label THEN
        m.url := 'data:' || actual || substr(m.url, length(concat('data:', label)) + 1);
    END IF;
    RETURN m;
END
$$;

-- Readers make all media with this, so a writer can trust what it gets.
CREATE FUNCTION turnlog.new_media(
    type text, url text, file_id text, provider text, name text DEFAULT NULL, words text DEFAULT NULL
) RETURNS turnlog.media[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    m turnlog.media := ROW(type, url, file_id, provider, name, words, false);
BEGIN
    RETURN ARRAY[CASE WHEN starts_with(url, 'data:') THEN turnlog.identified(m) ELSE m END];
END
$$;

-- Audio as several formats have it: {"data": base64, "format": "wav"}.
CREATE FUNCTION turnlog.new_audio(audio json) RETURNS turnlog.media[]
LANGUAGE sql STABLE
RETURN turnlog.new_media('audio', 'data:audio/' || substring(lower(audio ->> 'format') FROM '^\w{1,20}$') || ';base64,'
                                  || (audio ->> 'data'), NULL, NULL);

-- image, pdf, text or other.
CREATE FUNCTION turnlog.media_kind(m turnlog.media) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN CASE
    WHEN (m).text IS NOT NULL THEN 'text'
    WHEN (m).type = 'image' THEN 'image'
    WHEN coalesce(turnlog.media_type((m).url), turnlog.type_by_name(coalesce((m).name, split_part((m).url, '?', 1))))
         = 'application/pdf' THEN 'pdf'
    ELSE 'other' END;

-- For the formats that require one.
CREATE FUNCTION turnlog.file_name(m turnlog.media) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN coalesce((m).name, 'document.' || split_part(turnlog.media_type((m).url), '/', 2));

CREATE FUNCTION turnlog.is_common_image(media_type text) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN media_type IN ('image/jpeg', 'image/png', 'image/gif', 'image/webp');

-- An image, and if it is inline, one of a sort that every model can see.
CREATE FUNCTION turnlog.is_showable(m turnlog.media) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN (m).type = 'image' AND turnlog.is_common_image(turnlog.media_type((m).url)) IS NOT FALSE;

-- sql/formats/part.sql
-- A format's reader turns its messages into parts, and its writer does the reverse. Parts are never stored.

CREATE TYPE turnlog.part AS (
    role     text,    -- system, user, assistant or tool
    kind     text,    -- text, media, call, result, reasoning, hosted_call, hosted_result, opaque, or void (never sent)
    raw      json,    -- the block as stored, if its own format can send that
    text     text,    -- the words; a call's arguments
    output   json,    -- a result's text, as a JSON string, so that translating it need not decode it.
                      -- Of a call: what stands in for its result, if more is known than that it has none
    id       text,    -- of the call. NULL where the format has none, and a result is then paired by name
    name     text,    -- of the tool
    variant  text,    -- the sort of tool, unless a plain function. Of an opaque part, see context/digests.sql
    media    turnlog.media[],
    is_error boolean,
    item_id  text,    -- what a request may hold only once
    caller   text,    -- call: the id of the hosted call that made it
    pending  boolean, -- a call that may stay unanswered, a result that leaves its call open, or unfinished text
    signed   boolean, -- reasoning that is signed over everything before it
    doubtful boolean, -- whether it can be sent depends on its neighbours
    changed  boolean, -- it cannot be sent as stored
    problem  text,    -- why admission refuses it; see refuse_message.sql. Such a part is also doubtful or changed

    -- Set while a step is rendered.
    ord      int,     -- its place in the step, in log order
    message  bigint,  -- parts that make one message share this. It is packed like a call_ref, from seq and item
    native   boolean, -- it is stored in the format being written
    turn_no  int,
    ref      bigint,  -- a call_ref: of a call, and of the results that answer it
    original json,    -- on the first part of a native message: that message as stored,
    siblings int,     -- and how many parts it has
    joins    boolean  -- whether it is of one message with the part before it, where arrange has decided that
);

CREATE FUNCTION turnlog.new_part(
    role text, kind text, raw json DEFAULT NULL, words text DEFAULT NULL, output json DEFAULT NULL,
    id text DEFAULT NULL, name text DEFAULT NULL, variant text DEFAULT NULL, media turnlog.media[] DEFAULT NULL,
    is_error boolean DEFAULT NULL, item_id text DEFAULT NULL, caller text DEFAULT NULL, pending boolean DEFAULT NULL,
    signed boolean DEFAULT NULL, doubtful boolean DEFAULT NULL, changed boolean DEFAULT NULL,
    message bigint DEFAULT NULL, problem text DEFAULT NULL
) RETURNS turnlog.part
LANGUAGE sql IMMUTABLE
RETURN ROW(role, kind, raw, words, output, id, name, variant, media, is_error, item_id, caller, pending, signed,
           doubtful, changed, problem, NULL, message, NULL, NULL, NULL, NULL, NULL, NULL)::turnlog.part;

CREATE FUNCTION turnlog.void_part(role text) RETURNS turnlog.part
LANGUAGE sql IMMUTABLE
RETURN turnlog.new_part(role, 'void', changed => true);

-- Whether another format can use a part. Of a user's message something must be left, if only to say that it was there.
CREATE FUNCTION turnlog.is_portable(part turnlog.part) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN CASE (part).kind
    WHEN 'result' THEN true
    WHEN 'call' THEN coalesce((part).variant, 'custom') = 'custom'
    WHEN 'media' THEN true
    ELSE (part).role = 'user' OR (part).kind = 'text' AND (part).text <> '' END IS TRUE;

-- For a format that takes only an object as a call's arguments. Anything else is wrapped in one.
-- The cheap tests only spare a call: 400 characters are too few to nest too deeply.
CREATE FUNCTION turnlog.arguments_object(arguments text) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF turnlog.is_blank(arguments) THEN
        RETURN '{}';
    ELSIF (length(arguments) < 400 OR NOT turnlog.nests_too_deep(arguments)) AND turnlog.is_json_object(arguments) THEN
        RETURN CASE WHEN turnlog.has_escapes(arguments) THEN turnlog.readable(arguments::json)::text ELSE arguments END;
    END IF;
    RETURN format('{"input":%s}', to_json(arguments));
END
$$;

-- Neighbouring blocks of a reply are one text, split by citations. Any others are separate lines.
CREATE FUNCTION turnlog.joined_text(parts turnlog.part[]) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    part turnlog.part;
    pieces text[];
    separator text;
BEGIN
    FOREACH part IN ARRAY parts LOOP
        IF part.kind = 'text' AND part.text <> '' THEN
            pieces := pieces || concat(separator, part.text);
            separator := CASE WHEN part.role = 'assistant' THEN '' ELSE E'\n' END;
        ELSIF pieces IS NOT NULL THEN
            separator := E'\n';
        END IF;
    END LOOP;
    RETURN array_to_string(pieces, '');
END
$$;

CREATE FUNCTION turnlog.all_media(parts turnlog.part[]) RETURNS turnlog.media[]
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    part turnlog.part;
    found_media turnlog.media[];
BEGIN
    FOREACH part IN ARRAY parts LOOP
        IF part.kind = 'media' THEN
            found_media := found_media || part.media[1];
        END IF;
    END LOOP;
    RETURN found_media;
END
$$;

-- Stands in for a message that has to be there but has nothing that the format can carry.
CREATE FUNCTION turnlog.no_text() RETURNS text
LANGUAGE sql IMMUTABLE
RETURN '(no text)';

-- Reasoning and what a provider's own tool did are nothing without their id. Any other item can be sent without it.
CREATE FUNCTION turnlog.without_item_id(part turnlog.part) RETURNS turnlog.part
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    part.kind := CASE WHEN part.kind IN ('reasoning', 'hosted_call', 'opaque') THEN 'void' ELSE part.kind END;
    part.item_id := NULL;
    part.changed := true;
    RETURN part;
END
$$;

CREATE FUNCTION turnlog.marked_changed(part turnlog.part) RETURNS turnlog.part
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    part.changed := true;
    RETURN part;
END
$$;

-- sql/formats/traits.sql
CREATE TYPE turnlog.format_traits AS (
    list_key          text,
    preamble_key      text,
    tools_key         text,
    is_default        boolean,
    takes_plain       boolean,
    replies_are_items boolean,
    results_may_wait  boolean,
    results_together  boolean,
    alternates        boolean,
    joins_replies     boolean,
    reuses_ids        boolean,
    id_forbids        text,
    foreign_id_forbids text,
    max_id            int,
    max_foreign_id    int,
    name_forbids      text,
    max_name          int,
    max_cache_marks   int
);

-- What the rest of the schema knows of a format. Its folder's NAME_traits function returns one of these.
CREATE FUNCTION turnlog.define_format(
    list_key text DEFAULT NULL,              -- what a request calls its list. NULL if the format is only read
    preamble_key text DEFAULT NULL,          -- where turn 0's instructions go, if not in the list
    tools_key text DEFAULT 'tools',          -- where the tools' definitions go
    is_default boolean DEFAULT false,        -- for a message that names no format
    takes_plain boolean DEFAULT false,       -- accepts {"role": "user" or "assistant", "content": "text"}
    replies_are_items boolean DEFAULT false, -- one reply is several items, and each call is one of them
    results_may_wait boolean DEFAULT false,  -- further assistant messages may stand between a call and its result
    results_together boolean DEFAULT false,  -- the results of one reply must be in one message
    alternates boolean DEFAULT false,        -- some models refuse two messages of one side in a row
    joins_replies boolean DEFAULT false,     -- or only two of the model's, so arrange makes one of them
    reuses_ids boolean DEFAULT false,        -- accepts a call id that an earlier step used
    id_forbids text DEFAULT '\ufffd',        -- a regular expression. U+FFFD may stand for a NUL, so no id may hold it
    foreign_id_forbids text DEFAULT NULL,    -- for a call from another format, where some models are stricter
    max_id int DEFAULT NULL,
    max_foreign_id int DEFAULT NULL,         -- for a call from another format, where some models take less
    name_forbids text DEFAULT '[^a-zA-Z0-9_-]',
    max_name int DEFAULT 64,
    max_cache_marks int DEFAULT NULL
) RETURNS turnlog.format_traits
LANGUAGE sql IMMUTABLE
RETURN ROW(list_key, preamble_key, tools_key, is_default, takes_plain, replies_are_items, results_may_wait,
           results_together, alternates, joins_replies OR alternates, reuses_ids, id_forbids,
           coalesce(foreign_id_forbids, id_forbids), max_id, coalesce(max_foreign_id, max_id), name_forbids,
           max_name, max_cache_marks)::turnlog.format_traits;

-- Whether a call's id, or its tool's name, keeps to a format's rule. A NULL has no rule to break.
CREATE FUNCTION turnlog.breaks_rule(word text, forbids text, max_length int) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN (word = '' OR length(word) > max_length OR word COLLATE "C" ~ forbids) IS TRUE;

-- A tool's name as a format accepts it. One that is too long ends in a hash of the whole, so that two stay apart.
CREATE FUNCTION turnlog.sent_name(rules turnlog.format_traits, name text) RETURNS text
LANGUAGE sql STABLE
RETURN regexp_replace(
    CASE WHEN length(name) <= (rules).max_name THEN name
         ELSE left(name, (rules).max_name - 9) || '_' || left(encode(sha256(convert_to(name, 'UTF8')), 'hex'), 8) END
    COLLATE "C", (rules).name_forbids, '_', 'g');

-- A call's id, or its alias if that breaks the rule or is not free for it.
CREATE FUNCTION turnlog.sent_id(id text, needs_alias boolean, forbids text, max_length int, seq int, part_no int)
RETURNS text
LANGUAGE sql STABLE
RETURN CASE WHEN needs_alias OR turnlog.breaks_rule(id, forbids, max_length)
            THEN turnlog.call_alias(id, seq, part_no) ELSE id END;

-- A call from another format always gets an id.
CREATE FUNCTION turnlog.foreign_id(rules turnlog.format_traits, id text, is_taken boolean, seq int, part_no int)
RETURNS text
LANGUAGE sql STABLE
RETURN turnlog.sent_id(id, is_taken OR id IS NULL, (rules).foreign_id_forbids, (rules).max_foreign_id, seq, part_no);

-- sql/formats/refuse_message.sql
-- A reader also reads what an earlier revision admitted, and must not fail on that. So it gives a part a problem, which
-- says what field is wrong and what to do. Admission refuses a message that has one; a replay pays it no heed.

CREATE FUNCTION turnlog.refuse_format(format text, to_write boolean) RETURNS void
LANGUAGE plpgsql STABLE AS $$
BEGIN
    PERFORM turnlog.refuse('invalid_input', format('unknown format "%s": use %s', left(format, 60), (
        SELECT string_agg(name, ', ') FROM unnest(turnlog.formats()) AS name
        WHERE NOT to_write OR (turnlog.traits(name)).list_key IS NOT NULL)));
END
$$;

-- A format that has a part of this message for its own, and would admit all of it. So the advice leads in no circle.
CREATE FUNCTION turnlog.fitting_format(message json) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        SELECT name FROM unnest(turnlog.formats()) AS name
        WHERE CASE WHEN EXISTS (SELECT FROM unnest(message || turnlog.elements(message -> 'content')) AS source
                                WHERE turnlog.recognises(name, source))
                   THEN (turnlog.read_message(name, message, NULL)).problem IS NULL END
        LIMIT 1);
EXCEPTION WHEN SQLSTATE 'TL001' THEN
    RETURN NULL;
END
$$;

-- batch_index counts from 0, and is NULL for a message that came alone.
CREATE FUNCTION turnlog.refuse_problem(format text, message json, problem text, batch_index int) RETURNS void
LANGUAGE plpgsql STABLE AS $$
DECLARE
    fitting text := turnlog.fitting_format(turnlog.readable(message));
BEGIN
    PERFORM turnlog.refuse('invalid_input', concat(
        'the item at index ' || batch_index || ' is ', 'not a message in format ', format, ': ', problem,
        '. It looks like ' || fitting || '; pass format ''' || fitting || ''''));
END
$$;

CREATE FUNCTION turnlog.problem_part(role text, problem text) RETURNS turnlog.part
LANGUAGE sql IMMUTABLE
RETURN turnlog.new_part(role, 'void', changed => true, problem => problem);

-- Whether a message or block is plainly another format's.
CREATE FUNCTION turnlog.is_foreign(format text, source json) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN turnlog.recognises(format, source) IS NOT TRUE
       AND EXISTS (SELECT FROM unnest(turnlog.formats()) AS name WHERE turnlog.recognises(name, source));
END
$$;

-- A type is named only if it looks like one, since an error never quotes a payload.
CREATE FUNCTION turnlog.type_problem(place text, source json) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN place || ' has '
    || coalesce('the "type" ' || substring(source ->> 'type' FROM '^[a-z][a-z_-]{0,40}$'), 'a "type"')
    || ', which this format does not have there: convert it to one that it has';

-- Providers add types all the time, so one that a reader does not know is passed on. But not if it is another
-- format's or a framework's, or has words that no view would show.
CREATE FUNCTION turnlog.unknown_type_problem(format text, place text, source json) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN CASE
        WHEN json_typeof(source -> 'type') IS DISTINCT FROM 'string' OR source ->> 'type' = ''
            THEN place || ' must be an object with a "type"'
        WHEN source ->> 'type' LIKE '%-%' OR json_typeof(source -> 'text') = 'string'
            OR turnlog.is_foreign(format, source)
            THEN turnlog.type_problem(place, source)
    END;
END
$$;

CREATE FUNCTION turnlog.unknown_block(format text, role text, block json) RETURNS turnlog.part
LANGUAGE plpgsql STABLE AS $$
DECLARE
    problem text := turnlog.unknown_type_problem(format, 'a block of "content"', block);
BEGIN
    RETURN turnlog.new_part(role, 'opaque', block, doubtful => problem IS NOT NULL, problem => problem);
END
$$;

CREATE FUNCTION turnlog.lacking(role text, what text) RETURNS turnlog.part
LANGUAGE sql IMMUTABLE
RETURN turnlog.problem_part(role, 'a block of "content" lacks its ' || what || ': add that, or leave the block out');

-- A call that a stream's accumulator began and never named is left out.
CREATE FUNCTION turnlog.nameless_call(name json) RETURNS turnlog.part
LANGUAGE sql IMMUTABLE
RETURN turnlog.problem_part('assistant', CASE WHEN name #>> '{}' <> '' THEN 'a call''s "name" must be a string' END);

-- A message's parts, with a problem if it has something to show in a field that its reader does not read.
CREATE FUNCTION turnlog.minding_strays(parts turnlog.part[], message json) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    first turnlog.part := parts[1];
BEGIN
    SELECT format('"%s" is not read: move what it holds into "content"', key), true INTO first.problem, first.doubtful
    FROM json_each(message)
    WHERE key IN ('text', 'message', 'parts', 'images', 'attachments', 'body', 'value', 'answer', 'response', 'output')
      AND value #>> '{}' NOT IN ('', '[]', '{}', coalesce(message ->> 'content', ''))
    LIMIT 1;
    RETURN CASE WHEN FOUND THEN first || parts[2:] ELSE parts END;
END
$$;

-- For a format of which nothing is stored that it would now refuse, and whose reader may therefore raise.
-- Refuses what plainly belongs to another format, and says which. With a problem, refuses it in any case.
CREATE FUNCTION turnlog.refuse_message(format text, source json, problem text DEFAULT NULL) RETURNS void
LANGUAGE plpgsql STABLE AS $$
DECLARE
    resembles text := (SELECT name FROM unnest(turnlog.formats()) AS name
                       WHERE turnlog.recognises(name, source) LIMIT 1);
BEGIN
    IF resembles <> format THEN
        problem := format('it looks like %1$s; pass format ''%1$s''', resembles);
    END IF;
    IF problem IS NOT NULL THEN
        PERFORM turnlog.refuse('invalid_input', format('not a message in format %s: %s', format, problem));
    END IF;
END
$$;

CREATE FUNCTION turnlog.required_string(format text, source json, key text) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF json_typeof(source -> key) IS DISTINCT FROM 'string' OR (key = 'name' AND source ->> key = '') THEN
        PERFORM turnlog.refuse_message(format, source, format('a block or call lacks its "%s" string', key));
    END IF;
    RETURN source ->> key;
END
$$;

-- sql/formats/usage.sql
-- What a response says of its cost, in its provider's words.
CREATE TYPE turnlog.usage_report AS (response_id text, model text, usage json);

-- The same for every provider: the input includes what was read from the cache and written to it, and the output
-- includes reasoning. A count that is not reported is NULL.
CREATE TYPE turnlog.token_counts AS (
    input_tokens bigint, output_tokens bigint, cached_tokens bigint, cache_write_tokens bigint, reasoning_tokens bigint
);

-- For a response that has "id", "model" and "usage" at its top.
CREATE FUNCTION turnlog.usual_report(payload json) RETURNS turnlog.usage_report
LANGUAGE sql IMMUTABLE
RETURN ROW(payload ->> 'id', payload ->> 'model', payload -> 'usage')::turnlog.usage_report;

-- NULL for anything but a plain count, so that a malformed report cannot break the view.
CREATE FUNCTION turnlog.token_count(reported text) RETURNS bigint
LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN substring(reported FROM '^[0-9]{1,15}$')::bigint;

-- The sum of those keys that some report has. NULL if none has any.
CREATE FUNCTION turnlog.token_sum(reports json[], VARIADIC keys text[]) RETURNS bigint
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN (SELECT least(sum(turnlog.token_count(report ->> key)), 1e18) FROM unnest(reports) report, unnest(keys) key
            HAVING count(turnlog.token_count(report ->> key)) > 0);
END
$$;

-- sql/formats/tool.sql
-- A tool's definition, as it passes from one format's read_tools to another's write_tools.
CREATE TYPE turnlog.tool AS (
    name        text,    -- NULL for what only its own format knows, such as a tool that the provider runs
    description text,
    schema      json,    -- JSON Schema of its arguments
    strict      boolean, -- as OpenAI means it
    variant     text,    -- custom: it takes free text
    raw         json     -- as given, if the format being written can send that
);

CREATE FUNCTION turnlog.refuse_tools(format text, expected text) RETURNS void
LANGUAGE sql STABLE
RETURN turnlog.refuse('invalid_input', format('not tools in format %s: %s', format, expected));

CREATE FUNCTION turnlog.listed_tools(format text, tools json) RETURNS json[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF json_typeof(tools) IS DISTINCT FROM 'array'
       OR EXISTS (SELECT FROM json_array_elements(tools) t WHERE json_typeof(t) <> 'object') THEN
        PERFORM turnlog.refuse_tools(format, 'they must be a list of objects');
    END IF;
    RETURN turnlog.elements(tools);
END
$$;

-- definition has the tool's name and description. Free text crosses as the argument "input": see arguments_object.
CREATE FUNCTION turnlog.new_tool(
    format text, raw json, definition json, schema json, strict boolean DEFAULT NULL, variant text DEFAULT NULL
) RETURNS turnlog.tool
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF ((definition -> 'name')::text LIKE '"_%"') IS NOT TRUE THEN
        PERFORM turnlog.refuse_tools(format, 'a tool has no "name" where this format has it');
    ELSIF json_typeof(schema) NOT IN ('object', 'null') THEN
        PERFORM turnlog.refuse_tools(format, 'the schema of a tool''s arguments must be an object');
    END IF;
    RETURN ROW(definition ->> 'name', nullif(definition ->> 'description', ''), CASE
        WHEN variant = 'custom' THEN '{"type":"object","properties":{"input":{"type":"string"}},"required":["input"]}'
        WHEN schema ->> 'type' IS NOT NULL THEN schema
        WHEN json_typeof(schema) = 'object' THEN turnlog.with_keys('{"type":"object"}', schema::text)::json
        ELSE '{"type":"object","properties":{}}' END, strict, variant, raw);
END
$$;

CREATE FUNCTION turnlog.unportable_tool(raw json) RETURNS turnlog.tool
LANGUAGE sql IMMUTABLE
RETURN ROW(NULL, NULL, NULL, NULL, NULL, raw)::turnlog.tool;

-- The members that every format's definition begins with.
CREATE FUNCTION turnlog.name_and_description(tool turnlog.tool) RETURNS text
LANGUAGE sql STABLE
RETURN concat('"name":', to_json((tool).name), ',"description":' || to_json((tool).description)::text);

-- sql/formats/sides.sql
-- For formats whose list has only two sides, the user's and the model's, and begins with the user's.

-- An instruction after turn 0 has no place of its own there.
CREATE FUNCTION turnlog.as_user_text(instruction turnlog.part) RETURNS turnlog.part
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    instruction.role := 'user';
    instruction.changed := true;
    RETURN instruction;
END
$$;

-- Whether two parts are pieces of one text, which another format's reply had split for its citations.
CREATE FUNCTION turnlog.continues_text(previous turnlog.part, part turnlog.part) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN (previous).kind = 'text' AND (part).kind = 'text' AND (part).role = 'assistant' AND (part).native IS NOT TRUE
   AND (part).message = (previous).message;

-- Puts a user message before a context that would begin with a reply. A greeting in the format's own words stays first.
CREATE FUNCTION turnlog.with_user_first(parts turnlog.part[]) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF (parts[1]).role <> 'assistant' OR parts[1] IS NULL THEN
        RETURN parts;
    ELSIF EXISTS (SELECT FROM unnest(parts) p WHERE p.role = 'assistant'
                  AND (p.native AND p.turn_no = 0 AND p.kind <> 'call') IS NOT TRUE) THEN
        RETURN turnlog.new_part('user', 'text') || parts;
    END IF;
    RETURN parts;
END
$$;

-- Whether a message has more than its role and its list, which is all that these providers accept.
-- bare_length is that of such a message with both taken out, and a space after each colon and comma.
CREATE FUNCTION turnlog.has_other_keys(message json, role text, list json, bare_length int) RETURNS boolean
LANGUAGE sql STABLE
RETURN octet_length(message::text) - octet_length(list::text) - octet_length(role) > bare_length
    AND cardinality(turnlog.keys_of(message)) > 2;

-- sql/formats/base64.sql
-- For formats that hold bytes as bare base64.

-- Judged by how it begins, which tells it from a URL or from the repr of bytes.
CREATE FUNCTION turnlog.is_base64(encoded json) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN (left(encoded::text, 24) COLLATE "C" ~ '^"[-\w+/\\][-\w+/\\=]*"?$') IS TRUE;

CREATE FUNCTION turnlog.data_url(media_type text, base64 text) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN 'data:' || coalesce(media_type, 'application/octet-stream') || ';base64,' || turnlog.standard_base64(base64);

-- A data: URL's bytes as such a format takes them. NULL if it has none, or they were cut off within a byte.
CREATE FUNCTION turnlog.bare_base64(url text) RETURNS text
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    base64 text := turnlog.standard_base64(turnlog.inline_base64(url));
BEGIN
    RETURN CASE WHEN base64 <> '' AND base64 NOT LIKE '%===' THEN base64 END;
END
$$;

CREATE FUNCTION turnlog.as_base64(bytes bytea) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN replace(encode(bytes, 'base64'), E'\n', '');

CREATE FUNCTION turnlog.text_as_base64(words text) RETURNS text
LANGUAGE sql STABLE
RETURN turnlog.as_base64(convert_to(words, 'UTF8'));

-- sql/formats/results.sql
-- What the formats share in reading and writing a tool's result.

-- Whether a result is a list of blocks. Anything else but a string is a return value that nobody serialised, and is
-- sent as its JSON text. Records often have a "type" too, so needs gives the path that each type of block must have.
CREATE FUNCTION turnlog.is_block_list(content json, needs jsonb) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
DECLARE
    block json;
    path text[];
BEGIN
    IF json_typeof(content) IS DISTINCT FROM 'array' THEN
        RETURN false;
    ELSIF json_array_length(content) > 10000 THEN -- too many for blocks, but not for records
        RETURN turnlog.is_block_list(json_build_array(content -> 0), needs);
    END IF;
    FOREACH block IN ARRAY turnlog.elements(content) LOOP
        path := needs ->> (block ->> 'type');
        IF block #>> path IS NULL OR path = '{text}' AND NOT turnlog.is_only_text(block) THEN
            RETURN false;
        END IF;
    END LOOP;
    RETURN true;
END
$$;

CREATE FUNCTION turnlog.is_only_text(block json) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF json_typeof(block -> 'text') <> 'string' THEN
        RETURN false;
    ELSIF octet_length(block::text) - octet_length((block -> 'text')::text) < 28 THEN -- no room for a third key
        RETURN true;
    END IF;
    RETURN NOT EXISTS (
        SELECT FROM json_each_text(block)
        WHERE value IS NOT NULL AND key !~ '^(type|text|citations|annotations|logprobs)$|cache');
END
$$;

-- A return value as a result. Another format's image or result is no record, and must not be taken for one.
CREATE FUNCTION turnlog.value_result(format text, value json, id text, variant text DEFAULT NULL) RETURNS turnlog.part
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN turnlog.new_part('tool', 'result', output => to_json(value #>> '{}'), id => id, variant => variant,
        changed => true, problem => (
            SELECT turnlog.type_problem('a block of a result', block)
            FROM json_array_elements(CASE WHEN json_typeof(value) = 'array' THEN value END) AS block
            WHERE CASE WHEN coalesce(block #>> '{source,data}', block #>> '{image_url,url}') IS NOT NULL
                       THEN turnlog.is_foreign(format, block)
                       ELSE block ->> 'type' IN ('tool-result', 'tool_result') END
            LIMIT 1));
END
$$;

CREATE FUNCTION turnlog.any_changed(parts turnlog.part[]) RETURNS boolean
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    part turnlog.part;
BEGIN
    FOREACH part IN ARRAY parts LOOP
        IF part.changed THEN
            RETURN true;
        END IF;
    END LOOP;
    RETURN false;
END
$$;

-- For a format whose results, or whose error results, hold only text: their media follow the run of results, as the
-- user's. Their variant is "moved", so that a writer that can carry none of them writes no message.
CREATE FUNCTION turnlog.with_media_moved(parts turnlog.part[], of_errors_only boolean) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    part turnlog.part;
    media turnlog.media;
    held turnlog.part[];
    arranged turnlog.part[] := '{}';
BEGIN
    FOREACH part IN ARRAY parts LOOP
        IF part.kind NOT IN ('result', 'void') THEN
            arranged := arranged || held;
            held := NULL;
        ELSIF part.kind = 'result' AND part.media IS NOT NULL AND (part.is_error OR NOT of_errors_only) THEN
            FOREACH media IN ARRAY part.media LOOP
                held := held || turnlog.new_part('user', 'media', media => ARRAY[media], variant => 'moved');
            END LOOP;
            part.media := NULL;
        END IF;
        arranged := arranged || part;
    END LOOP;
    RETURN arranged || held;
END
$$;

-- sql/formats/dumps.sql
-- An SDK's dump has keys of its own, and nulls where a request may only leave the key out. This is an object without
-- those keys, and without its nulls but for one key's.
CREATE FUNCTION turnlog.without_nulls(source json, removed text[], kept_null text) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT concat('{', string_agg(concat(to_json(key), ':', value), ','), '}') FROM json_each(source)
            WHERE key <> ALL (removed) AND (value::text <> 'null' OR key = kept_null));
END
$$;

-- For readable JSON, and far quicker than with_keys or without_keys.
CREATE FUNCTION turnlog.dropping_keys(source json, removed text[]) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT concat('{', string_agg(concat(to_json(key), ':', value), ','), '}') FROM json_each(source)
            WHERE key <> ALL (removed));
END
$$;

-- sql/formats/excerpts.sql
-- An excerpt is a range of bytes in a message's request form. It holds a JSON string, or an object or a list that
-- stands for its own text.

CREATE FUNCTION turnlog.excerpt(source bytea, bytes int4range) RETURNS text
LANGUAGE sql STABLE
RETURN convert_from(substr(source, lower(bytes), upper(bytes) - lower(bytes)), 'UTF8');

CREATE FUNCTION turnlog.unquoted(excerpt text) RETURNS text
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN CASE WHEN ascii(excerpt) = ascii('"') THEN excerpt::json #>> '{}' ELSE excerpt END;
END
$$;

-- As a JSON string. Whether its sender wrote é or \u00e9 makes no difference to it.
CREATE FUNCTION turnlog.quoted(excerpt text) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN CASE WHEN ascii(excerpt) = ascii('"') AND NOT turnlog.has_escapes(excerpt) THEN excerpt
                ELSE to_json(turnlog.unquoted(excerpt))::text END;
END
$$;

-- A result's output, just as its excerpt would give it.
CREATE FUNCTION turnlog.output_of(result turnlog.part) RETURNS text
LANGUAGE sql STABLE
RETURN turnlog.quoted(coalesce((result).output::text, '""'));

-- The first string from start on that has these words, and spells some of them with \u.
CREATE FUNCTION turnlog.find_escaped(source bytea, start int, words text) RETURNS int4range
LANGUAGE plpgsql STABLE AS $$
DECLARE
    rest text := replace(replace(convert_from(substr(source, start), 'UTF8'), '\\', '__'), '\"', '__');
BEGIN
    RETURN (
        SELECT bytes FROM (
            SELECT piece, n, start + sum(octet_length(piece) + 1) OVER (ORDER BY n)::int AS after
            FROM string_to_table(rest, '"') WITH ORDINALITY AS pieces (piece, n)) AS measured,
            int4range(after - octet_length(piece) - 2, after) AS bytes
        WHERE CASE WHEN n % 2 = 0 AND turnlog.has_escapes(piece) -- every second piece is inside a string
                   THEN turnlog.unquoted(turnlog.excerpt(source, bytes)) = words END
        LIMIT 1);
END
$$;

-- Any range with the value's bytes will do. Only the first place where its beginning stands is tried, which takes
-- linear time whatever the source repeats. NULL if that is not the value, or if there is no such place.
CREATE FUNCTION turnlog.find_verbatim(source bytea, start int, value text) RETURNS int4range
LANGUAGE plpgsql STABLE AS $$
DECLARE
    wanted bytea := convert_to(value, 'UTF8');
    first int := start - 1 + position(substr(wanted, 1, 64) IN substr(source, start));
BEGIN
    RETURN CASE WHEN substr(source, first, length(wanted)) = wanted THEN int4range(first, first + length(wanted)) END;
END
$$;

-- For words that the source does not have as to_json would write them.
CREATE FUNCTION turnlog.find_otherwise(source bytea, start int, words text) RETURNS int4range
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN coalesce(CASE WHEN left(words, 1) IN ('{', '[') THEN turnlog.find_verbatim(source, start, words) END,
                    turnlog.find_escaped(source, start, words));
END
$$;

-- sql/formats/openai_chat/traits.sql
CREATE FUNCTION turnlog.openai_chat_traits() RETURNS turnlog.format_traits
LANGUAGE sql IMMUTABLE
RETURN turnlog.define_format(
    list_key => 'messages', is_default => true, takes_plain => true,
    reuses_ids => true, max_id => 64, max_foreign_id => 40);

CREATE FUNCTION turnlog.openai_chat_recognises(source json) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN source ->> 'role' IN ('tool', 'function') OR source ->> 'type' IN ('image_url', 'file')
    OR coalesce(source ->> 'tool_calls', source ->> 'choices') IS NOT NULL;

-- sql/formats/openai_chat/unwrap.sql
CREATE FUNCTION turnlog.openai_chat_clean_call(call json) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF json_typeof(call) <> 'object' THEN
        RETURN call::text;
    ELSIF call #> '{function,parsed_arguments}' IS NOT NULL THEN
        call := turnlog.with_keys(call, '{"function":'
            || turnlog.dropping_keys(call -> 'function', '{parsed_arguments}') || '}');
    END IF;
    RETURN turnlog.dropping_keys(call, '{index}');
END
$$;

-- A refusal or an audio transcript stands in for absent content. Audio goes back by its id alone.
CREATE FUNCTION turnlog.openai_chat_clean_fields(message json) RETURNS json
LANGUAGE plpgsql STABLE AS $$
DECLARE
    calls json := message -> 'tool_calls';
    changes text := concat_ws(',',
        CASE WHEN message ->> 'content' IS NULL
            THEN '"content":' || to_json(coalesce(message ->> 'refusal', message #>> '{audio,transcript}'))::text END,
        '"audio":{"id":' || (message #> '{audio,id}')::text || '}');
BEGIN
    IF json_typeof(calls) = 'array' AND calls -> 0 IS NULL THEN
        message := turnlog.dropping_keys(message, '{tool_calls}');
    ELSIF json_typeof(calls) = 'array' AND turnlog.mentions(calls, ARRAY['%"index"%', '%"parsed_arguments"%']) THEN
        changes := concat_ws(',', nullif(changes, ''), '"tool_calls":'
            || turnlog.as_list(ARRAY(SELECT turnlog.openai_chat_clean_call(c) FROM json_array_elements(calls) c)));
    END IF;
    RETURN CASE WHEN changes = '' THEN message ELSE turnlog.with_keys(message, '{' || changes || '}')::json END;
END
$$;

-- Takes the message out of a ChatCompletion, or cleans one that an SDK dumped.
CREATE FUNCTION turnlog.openai_chat_unwrap(payload json) RETURNS text[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    message json;
BEGIN
    IF NOT turnlog.mentions(payload,
        ARRAY['%"choices"%', '%"annotations"%', '%"parsed%', '%"index"%', '%"transcript"%']) THEN
        RETURN NULL;
    END IF;
    message := payload #> '{choices,0,message}';
    IF message IS NULL THEN
        message := CASE WHEN coalesce(
            payload -> 'annotations', payload -> 'parsed', payload #> '{audio,transcript}',
            payload #> '{tool_calls,0,index}', payload #> '{tool_calls,0,function,parsed_arguments}') IS NOT NULL
            THEN payload END;
    END IF;
    IF message ->> 'role' IS DISTINCT FROM 'assistant' THEN
        RETURN NULL;
    ELSIF coalesce(message ->> 'tool_calls', message ->> 'refusal', message ->> 'audio') IS NOT NULL THEN
        message := turnlog.openai_chat_clean_fields(message);
    END IF;
    RETURN ARRAY[turnlog.without_nulls(message, '{annotations,parsed}', 'content')];
END
$$;

-- sql/formats/openai_chat/read.sql
CREATE TYPE turnlog.openai_chat_fields AS (
    role text, type text, content json, refusal text, tool_calls json, tool_call_id json,
    function_call json, audio json, reasoning_content text, reasoning text, reasoning_details json,
    text json, message json, parts json, images json, attachments json -- other shapes have these
);

CREATE TYPE turnlog.openai_chat_call_fields AS (id json, type text, function json, custom json, name json);

-- An inline file must be a PDF, and an image an image.
CREATE FUNCTION turnlog.openai_chat_read_media(role text, type text, block json) RETURNS turnlog.part
LANGUAGE plpgsql STABLE AS $$
DECLARE
    media turnlog.media[] := CASE type
        WHEN 'image_url' THEN turnlog.new_media('image',
            coalesce(block #>> '{image_url,url}', block ->> 'image_url'), NULL, NULL)
        WHEN 'file' THEN turnlog.new_media('file', turnlog.as_url(block #>> '{file,file_data}'),
            block #>> '{file,file_id}', 'openai', block #>> '{file,filename}')
        ELSE turnlog.new_audio(block -> type) END;
    m turnlog.media := media[1];
    unfit boolean := m.relabelled OR m.text IS NOT NULL
        OR type = 'file' AND starts_with(m.url, 'data:') AND NOT starts_with(m.url, 'data:application/pdf;');
BEGIN
    RETURN turnlog.new_part(role, 'media', CASE WHEN unfit IS NOT TRUE THEN block END, media => media, changed => unfit,
        doubtful => block ->> type IS NULL,
        problem => CASE WHEN block ->> type IS NULL
            THEN (turnlog.lacking(role, format('"%s" object', type))).problem END);
END
$$;

-- The words of a list of thoughts, as Mistral and OpenRouter give them.
CREATE FUNCTION turnlog.openai_chat_thoughts(thoughts json) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT string_agg(coalesce(thought ->> 'text', thought ->> 'summary'), E'\n\n')
            FROM unnest(turnlog.elements(thoughts)) AS thought);
END
$$;

CREATE FUNCTION turnlog.openai_chat_read_blocks(role text, content json) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    block json;
    type text;
    parts turnlog.part[] := '{}';
BEGIN
    FOREACH block IN ARRAY turnlog.elements(content) LOOP
        type := block ->> 'type';
        IF type IN ('text', 'refusal') THEN
            parts := parts || CASE WHEN json_typeof(block -> type) = 'string'
                THEN turnlog.new_part(role, 'text', CASE WHEN type = 'text' THEN block END, block ->> type)
                ELSE turnlog.lacking(role, format('"%s" string', type)) END;
        ELSIF role <> 'assistant' THEN
            parts := parts || CASE WHEN type IN ('image_url', 'file', 'input_audio')
                THEN turnlog.openai_chat_read_media(role, type, block)
                ELSE turnlog.unknown_block('openai_chat', role, block) END;
        ELSIF type = 'thinking' THEN
            parts := parts || turnlog.new_part(role, 'reasoning', block, CASE json_typeof(block -> type)
                WHEN 'string' THEN block ->> type ELSE turnlog.openai_chat_thoughts(block -> type) END);
        ELSE
            parts := parts || turnlog.problem_part(role, CASE WHEN type IS DISTINCT FROM 'redacted_thinking'
                THEN turnlog.type_problem('a block of a reply''s "content"', block) END);
        END IF;
    END LOOP;
    RETURN parts;
END
$$;

CREATE FUNCTION turnlog.openai_chat_read_call(call json) RETURNS turnlog.part
LANGUAGE plpgsql STABLE AS $$
DECLARE
    c turnlog.openai_chat_call_fields := json_populate_record(
        NULL::turnlog.openai_chat_call_fields, CASE WHEN json_typeof(call) = 'object' THEN call END);
    name json := CASE WHEN c.type = 'custom' THEN c.custom ELSE c.function END -> 'name';
    arguments json := CASE WHEN c.type = 'custom' THEN c.custom -> 'input' ELSE c.function -> 'arguments' END;
BEGIN
    IF name::text LIKE '"_%"' THEN
        RETURN turnlog.new_part('assistant', 'call', call, coalesce(arguments #>> '{}', '{}'),
            id => coalesce(c.id #>> '{}', ''), name => name #>> '{}',
            variant => CASE WHEN c.type = 'custom' THEN c.type END,
            changed => (json_typeof(arguments) = 'string' AND c.type IN ('function', 'custom')
                        AND json_typeof(c.id) = 'string') IS NOT TRUE);
    ELSIF c.function IS NULL AND c.custom IS NULL AND call::text ~* 'name|^[^{]' THEN
        RETURN turnlog.problem_part('assistant',
            'each of "tool_calls" must be an object with a "function" that has a "name"');
    END IF;
    RETURN turnlog.nameless_call(name);
END
$$;

-- What a reply says when its content says nothing. It always has a text part, which holds its place in the message.
CREATE FUNCTION turnlog.openai_chat_read_silence(m turnlog.openai_chat_fields, message json, parts turnlog.part[])
RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF m.refusal <> '' THEN
        RETURN ARRAY[turnlog.new_part('assistant', 'text', words => m.refusal, changed => true)];
    ELSIF cardinality(parts) > 0 THEN
        RETURN parts;
    ELSIF coalesce(m.tool_calls -> 0, m.function_call -> 'name', m.audio -> 'id') IS NULL THEN
        RETURN turnlog.minding_strays(ARRAY[turnlog.void_part('assistant')], message);
    END IF;
    RETURN ARRAY[turnlog.new_part('assistant', 'text', changed => m.content IS NOT NULL)];
END
$$;

-- Aliases are made from the numbers of a message's parts, so reasoning_details goes last, where it moves no call.
CREATE FUNCTION turnlog.openai_chat_with_reasoning(m turnlog.openai_chat_fields, parts turnlog.part[])
RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    words text := coalesce(m.reasoning_content, m.reasoning);
BEGIN
    IF words <> '' THEN
        RETURN turnlog.new_part('assistant', 'reasoning', words => words) || parts;
    END IF;
    words := turnlog.openai_chat_thoughts(m.reasoning_details);
    RETURN CASE WHEN words <> '' THEN parts || turnlog.new_part('assistant', 'reasoning', words => words)
        ELSE parts END;
END
$$;

CREATE FUNCTION turnlog.openai_chat_read_reply(m turnlog.openai_chat_fields, message json, parts turnlog.part[])
RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    call json;
BEGIN
    IF cardinality(parts) = 0 OR m.refusal <> '' AND turnlog.joined_text(parts) IS NULL THEN
        parts := turnlog.openai_chat_read_silence(m, message, parts);
    END IF;
    IF m.tool_calls -> 0 IS NOT NULL THEN
        FOREACH call IN ARRAY turnlog.elements(m.tool_calls) LOOP
            parts := parts || turnlog.openai_chat_read_call(call);
        END LOOP;
    ELSIF m.tool_calls IS NOT NULL THEN
        parts := parts || turnlog.problem_part('assistant',
            CASE WHEN json_typeof(m.tool_calls) <> 'array' THEN '"tool_calls" must be a list' END);
    END IF;
    RETURN CASE WHEN num_nonnulls(m.reasoning_content, m.reasoning, m.reasoning_details) = 0 THEN parts
                ELSE turnlog.openai_chat_with_reasoning(m, parts) END;
END
$$;

-- A result that is not a string under a string id. It is sent as stored only if it is all text.
CREATE FUNCTION turnlog.openai_chat_read_result(m turnlog.openai_chat_fields, message json) RETURNS turnlog.part
LANGUAGE plpgsql STABLE AS $$
DECLARE
    inside turnlog.part[];
    media turnlog.media[];
    id text := coalesce(m.tool_call_id #>> '{}', '');
    odd_id boolean := json_typeof(m.tool_call_id) IS DISTINCT FROM 'string';
BEGIN
    IF json_typeof(m.content) = 'string' THEN
        RETURN turnlog.new_part('tool', 'result', message, output => m.content, id => id, changed => odd_id);
    ELSIF m.content -> 0 IS NULL OR NOT turnlog.is_block_list(m.content,
        '{"text": "{text}", "image_url": "{image_url}", "file": "{file}", "input_audio": "{input_audio}"}') THEN
        RETURN turnlog.value_result('openai_chat', m.content, id);
    END IF;
    inside := turnlog.openai_chat_read_blocks('tool', m.content);
    media := turnlog.all_media(inside);
    RETURN turnlog.new_part('tool', 'result', CASE WHEN media IS NULL THEN message END,
        output => to_json(turnlog.joined_text(inside)), id => id, media => media,
        changed => odd_id OR media IS NOT NULL);
END
$$;

CREATE FUNCTION turnlog.openai_chat_problem(m turnlog.openai_chat_fields, message json) RETURNS text
LANGUAGE sql STABLE
RETURN CASE
    WHEN ((m).role IN ('user', 'assistant', 'tool', 'system', 'developer', 'function')) IS NOT TRUE
        THEN '"role" must be system, developer, user, assistant or tool'
    WHEN (m).tool_calls IS NOT NULL AND (m).role <> 'assistant' THEN 'only an assistant message may have "tool_calls"'
    WHEN (m).type IS NOT NULL AND turnlog.is_foreign('openai_chat', message)
        THEN turnlog.type_problem('the message', message)
    WHEN (m).role <> 'tool' AND coalesce(json_typeof((m).content) NOT IN ('string', 'array'),
                                         (m).role NOT IN ('assistant', 'function'))
        THEN '"content" must be a string or a list'
END;

CREATE FUNCTION turnlog.openai_chat_read_any(m turnlog.openai_chat_fields, message json) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    problem text := turnlog.openai_chat_problem(m, message);
    role text := CASE m.role WHEN 'developer' THEN 'system' ELSE m.role END;
    parts turnlog.part[];
BEGIN
    IF problem IS NOT NULL THEN
        RETURN ARRAY[turnlog.problem_part('assistant', problem)];
    ELSIF role = 'tool' THEN
        RETURN ARRAY[turnlog.openai_chat_read_result(m, message)];
    ELSIF role = 'function' THEN
        RETURN ARRAY[CASE WHEN json_typeof(m.content) = 'array'
            THEN turnlog.problem_part('tool', 'the "content" of a function message must be a string')
            ELSE turnlog.new_part('tool', 'opaque', message) END];
    END IF;
    parts := CASE WHEN json_typeof(m.content) = 'string'
        THEN ARRAY[turnlog.new_part(role, 'text', words => m.content #>> '{}')]
                  ELSE turnlog.openai_chat_read_blocks(role, m.content) END;
    RETURN CASE WHEN role = 'assistant' THEN turnlog.openai_chat_read_reply(m, message, parts)
                WHEN cardinality(parts) = 0 THEN ARRAY[turnlog.new_part(role, 'text', changed => true)] ELSE parts END;
END
$$;

-- The two commonest shapes come first: a string result, and a reply with calls.
CREATE FUNCTION turnlog.openai_chat_read(message json) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    m turnlog.openai_chat_fields := json_populate_record(NULL::turnlog.openai_chat_fields, message);
BEGIN
    IF num_nonnulls(m.text, m.message, m.parts, m.images, m.attachments, m.type) > 0 THEN
        RETURN turnlog.minding_strays(turnlog.openai_chat_read_any(m, message), message);
    ELSIF m.role = 'tool' AND json_typeof(m.content) = 'string' AND json_typeof(m.tool_call_id) = 'string'
          AND m.tool_calls IS NULL THEN
        RETURN ARRAY[turnlog.new_part('tool', 'result', message, output => m.content, id => m.tool_call_id #>> '{}')];
    ELSIF m.role = 'assistant' AND m.tool_calls -> 0 IS NOT NULL
        AND coalesce(json_typeof(m.content) = 'string', true) THEN
        RETURN turnlog.openai_chat_read_reply(m, message,
            ARRAY[turnlog.new_part('assistant', 'text', words => m.content #>> '{}')]);
    END IF;
    RETURN turnlog.openai_chat_read_any(m, message);
END
$$;

-- sql/formats/openai_chat/spell.sql
CREATE FUNCTION turnlog.openai_chat_spell_call(id text, name text, arguments text) RETURNS text
LANGUAGE sql STABLE
RETURN concat('{"id":', to_json(id), ',"type":"function","function":{"name":', to_json(name),
              ',"arguments":', to_json(arguments), '}}');

CREATE FUNCTION turnlog.openai_chat_spell_result(id text, name text, output text, is_error boolean) RETURNS text
LANGUAGE sql STABLE
RETURN concat('{"role":"tool","tool_call_id":', to_json(id), ',"content":', output, '}');

CREATE FUNCTION turnlog.openai_chat_spell_message(role text, content text, calls text) RETURNS text
LANGUAGE sql STABLE
RETURN concat('{"role":"', role, '","content":', coalesce(content, 'null'), ',"tool_calls":[' || calls || ']', '}');

CREATE FUNCTION turnlog.openai_chat_spell_step(role text, words text, calls text, results text) RETURNS text
LANGUAGE sql STABLE
RETURN concat_ws(',', turnlog.openai_chat_spell_message(role, to_json(words)::text, calls), results);

-- sql/formats/openai_chat/write.sql
-- A tool message holds only text.
CREATE FUNCTION turnlog.openai_chat_arrange(parts turnlog.part[], at_start boolean, at_end boolean)
RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    part turnlog.part;
BEGIN
    FOREACH part IN ARRAY parts LOOP
        IF part.media IS NOT NULL THEN
            RETURN turnlog.with_media_moved(parts, of_errors_only => false);
        END IF;
    END LOOP;
    RETURN parts;
END
$$;

CREATE FUNCTION turnlog.openai_chat_write_media(m turnlog.media) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN CASE
        WHEN m.text IS NOT NULL THEN format('{"type":"text","text":%s}', to_json(m.text))
        WHEN turnlog.is_showable(m) AND m.url IS NOT NULL
            THEN format('{"type":"image_url","image_url":{"url":%s}}', to_json(m.url))
        WHEN m.type <> 'file' THEN NULL
        WHEN m.provider = 'openai' AND m.file_id IS NOT NULL
            THEN format('{"type":"file","file":{"file_id":%s}}', to_json(m.file_id))
        WHEN starts_with(m.url, 'data:application/pdf;')
            THEN format('{"type":"file","file":{"filename":%s,"file_data":%s}}',
                to_json(turnlog.file_name(m)), to_json(m.url))
    END;
END
$$;

CREATE FUNCTION turnlog.openai_chat_write_call(part turnlog.part) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    call text := CASE WHEN part.variant = 'custom'
        THEN format('{"id":%s,"type":"custom","custom":{"name":%s,"input":%s}}',
            to_json(part.id), to_json(part.name), to_json(part.text))
        ELSE turnlog.openai_chat_spell_call(part.id, part.name, part.text) END;
BEGIN
    RETURN CASE WHEN part.raw IS NULL THEN call ELSE turnlog.with_keys(part.raw, call) END;
END
$$;

CREATE FUNCTION turnlog.openai_chat_write_result(part turnlog.part) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN CASE WHEN part.raw IS NULL
        THEN turnlog.openai_chat_spell_result(part.id, part.name, turnlog.output_of(part), part.is_error)
        ELSE turnlog.with_keys(part.raw, concat('{"tool_call_id":', to_json(part.id), '}')) END;
END
$$;

-- A message's content: a list only if it needs one. NULL if it has nothing to say.
CREATE FUNCTION turnlog.openai_chat_write_content(parts turnlog.part[]) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    part turnlog.part;
    block text;
    blocks text[] := '{}';
    only_text boolean := true;
    words text := turnlog.joined_text(parts);
BEGIN
    FOREACH part IN ARRAY parts LOOP
        block := CASE
            WHEN part.kind = 'text' THEN CASE WHEN part.text IS NOT NULL
                THEN turnlog.with_keys(part.raw, format('{"type":"text","text":%s}', to_json(part.text))) END
            WHEN part.raw IS NOT NULL THEN part.raw::text
            WHEN part.role = 'user' OR part.role = 'system' AND (part.media[1]).text IS NOT NULL
                THEN turnlog.openai_chat_write_media(part.media[1]) END;
        CONTINUE WHEN block IS NULL;
        blocks := blocks || block;
        only_text := only_text AND part.kind = 'text' AND part.raw IS NULL;
    END LOOP;
    RETURN CASE
        WHEN NOT only_text THEN turnlog.as_list(blocks)
        WHEN part.variant = 'moved' THEN NULL
        WHEN part.role = 'user'
            THEN to_json(coalesce(words, CASE WHEN blocks = '{}' THEN turnlog.no_text() ELSE '' END))::text
        WHEN NOT turnlog.is_blank(words) THEN to_json(words)::text
    END;
END
$$;

CREATE FUNCTION turnlog.openai_chat_write(parts turnlog.part[], original json) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    part turnlog.part;
    results text[];
    calls text[];
    said turnlog.part[];
    content text;
BEGIN
    FOREACH part IN ARRAY parts LOOP
        IF part.kind = 'result' THEN
            results := results || turnlog.openai_chat_write_result(part);
        ELSIF part.kind = 'call' THEN
            calls := calls || turnlog.openai_chat_write_call(part);
        ELSE
            said := said || part;
        END IF;
    END LOOP;
    content := CASE WHEN said IS NOT NULL THEN turnlog.openai_chat_write_content(said) END;
    IF results IS NOT NULL OR content IS NULL AND calls IS NULL THEN
        RETURN array_to_string(results, ',');
    END IF;
    content := turnlog.openai_chat_spell_message(
        coalesce(original ->> 'role', part.role), content, array_to_string(calls, ','));
    RETURN CASE WHEN original IS NULL THEN content ELSE turnlog.with_keys(original, content,
        CASE WHEN calls IS NULL THEN '{refusal,audio,tool_calls}' ELSE '{refusal,audio}' END::text[]) END;
END
$$;

-- sql/formats/openai_chat/tools.sql
CREATE FUNCTION turnlog.openai_chat_read_tools(tools json) RETURNS turnlog.tool[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(
        SELECT CASE WHEN type NOT IN ('function', 'custom') THEN turnlog.unportable_tool(t)
                    ELSE turnlog.new_tool('openai_chat', t, t -> type, t -> type -> 'parameters',
                                          t -> type ->> 'strict' = 'true', nullif(type, 'function')) END
        FROM unnest(turnlog.listed_tools('openai_chat', tools)) AS t, coalesce(t ->> 'type', 'function') AS type);
END
$$;

CREATE FUNCTION turnlog.openai_chat_write_tools(tools turnlog.tool[], original json) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN coalesce(original::text, turnlog.as_list(ARRAY(
        SELECT coalesce(t.raw::text, CASE
            WHEN t.variant = 'custom' THEN format('{"type":"custom","custom":{%s}}', turnlog.name_and_description(t))
            ELSE format('{"type":"function","function":{%s,"parameters":%s%s}}',
                        turnlog.name_and_description(t), t.schema, CASE WHEN t.strict THEN ',"strict":true' END) END)
        FROM unnest(tools) t)));
END
$$;

-- sql/formats/openai_chat/usage.sql
CREATE FUNCTION turnlog.openai_chat_report(payload json) RETURNS turnlog.usage_report
LANGUAGE sql IMMUTABLE
RETURN turnlog.usual_report(payload);

CREATE FUNCTION turnlog.openai_chat_tokens(usage json) RETURNS turnlog.token_counts
LANGUAGE sql IMMUTABLE
RETURN ROW(
    turnlog.token_count(usage ->> 'prompt_tokens'),
    turnlog.token_count(usage ->> 'completion_tokens'),
    turnlog.token_count(usage #>> '{prompt_tokens_details,cached_tokens}'),
    turnlog.token_count(usage #>> '{prompt_tokens_details,cache_write_tokens}'),
    turnlog.token_count(usage #>> '{completion_tokens_details,reasoning_tokens}')
)::turnlog.token_counts;

-- sql/formats/openai_responses/traits.sql
CREATE FUNCTION turnlog.openai_responses_traits() RETURNS turnlog.format_traits
LANGUAGE sql IMMUTABLE
RETURN turnlog.define_format(
    list_key => 'input', takes_plain => true, replies_are_items => true, results_may_wait => true,
    max_id => 64, max_name => 128);

CREATE FUNCTION turnlog.openai_responses_recognises(source json) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN source ->> 'object' IN ('response', 'response.compaction') OR source ->> 'type' ~ '_call(_output)?$'
    OR source ->> 'type' IN ('message', 'reasoning', 'input_text', 'output_text', 'input_image', 'input_file');

-- sql/formats/openai_responses/unwrap.sql
-- Most items have nothing to clean, and this tells so without parsing them.
CREATE FUNCTION turnlog.openai_responses_may_be_dump(source json) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN turnlog.mentions(source, ARRAY['%null%', '%"parsed%', '%"created_by"%', '%"async_"%']);

-- An SDK's dump has keys of its own, and nulls where a request may only leave the key out. Which nulls those are
-- is known for an item and its blocks. In what a hosted tool did or found, and in a dumped tool, it is all but a few.
CREATE FUNCTION turnlog.openai_responses_clean(source json, all_nulls boolean DEFAULT false) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    field record;
    cleaned text;
    changes text[];
    removed text[];
BEGIN
    IF json_typeof(source) NOT IN ('object', 'array') OR NOT turnlog.openai_responses_may_be_dump(source) THEN
        RETURN source::text;
    ELSIF json_typeof(source) = 'array' THEN
        SELECT CASE WHEN bool_and(clean = element::text) THEN source::text ELSE turnlog.as_list(array_agg(clean)) END
        INTO cleaned FROM json_array_elements(source) AS element,
            turnlog.openai_responses_clean(element, all_nulls) AS clean;
        RETURN cleaned;
    END IF;
    FOR field IN SELECT key, value FROM json_each(source) LOOP
        IF field.key IN ('parsed', 'parsed_arguments', 'created_by', 'async_')
           OR json_typeof(field.value) = 'null' AND (
               (all_nulls OR source -> 'async_' IS NOT NULL OR source ->> 'type' = 'video_read_call')
                   AND field.key NOT IN ('parameters', 'strict', 'keys', 'caption', 'thumbnail_url')
               OR field.key IN ('status', 'logprobs', 'namespace', 'async', 'action', 'actions', 'svg_usage')
               OR (field.key, source ->> 'type') IN (
                   ('content', 'reasoning'), ('id', 'function_call'), ('id', 'custom_tool_call'),
                   ('error', 'image_generation_call'))
        ) THEN
            removed := removed || field.key;
        ELSIF field.key IN ('content', 'action', 'results', 'tools')
           OR (field.key, source ->> 'type') IN (('output', 'shell_call_output'), ('error', 'image_generation_call'))
        THEN
            cleaned := turnlog.openai_responses_clean(field.value, field.key IN ('action', 'results', 'error'));
            changes := changes
                || CASE WHEN cleaned <> field.value::text THEN ARRAY[format('"%s":%s', field.key, cleaned)] END;
        END IF;
    END LOOP;
    RETURN CASE WHEN coalesce(changes, removed) IS NULL THEN source::text
        WHEN changes IS NULL THEN turnlog.dropping_keys(source, removed)
        ELSE turnlog.with_keys(source, format('{%s}', array_to_string(changes, ',')), coalesce(removed, '{}')) END;
END
$$;

-- Takes the output items out of a Response, and cleans a dumped item. Some endpoints refuse the status that a response
-- gives its reasoning. A CompactedResponse repeats messages that the conversation has, so those are not taken.
CREATE FUNCTION turnlog.openai_responses_unwrap(payload json) RETURNS text[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    object text := CASE WHEN turnlog.mentions(payload, ARRAY['%"response%']) THEN payload ->> 'object' END;
    item json;
    items text[] := '{}';
BEGIN
    IF (object IN ('response', 'response.compaction')) IS NOT TRUE THEN
        RETURN CASE WHEN turnlog.openai_responses_may_be_dump(payload)
                    THEN nullif(ARRAY[turnlog.openai_responses_clean(payload)], ARRAY[payload::text]) END;
    END IF;
    FOREACH item IN ARRAY turnlog.elements(payload -> 'output') LOOP
        IF json_typeof(item) <> 'object' THEN
            RETURN NULL; -- the reader then says what is wrong
        END IF;
        CONTINUE WHEN object = 'response.compaction' AND item ->> 'type' IS DISTINCT FROM 'compaction';
        IF item ->> 'type' = 'reasoning' AND item ->> 'status' IS NOT NULL THEN
            item := turnlog.dropping_keys(item, '{status}');
        END IF;
        items := items || CASE WHEN turnlog.openai_responses_may_be_dump(item) THEN turnlog.openai_responses_clean(item)
                               ELSE item::text END;
    END LOOP;
    RETURN items;
END
$$;

-- sql/formats/openai_responses/read.sql
CREATE TYPE turnlog.openai_responses_fields AS (
    type text, role text, id text, status text, content json, call_id json, arguments json, input json,
    output json, summary json, execution text, tool_calls json, stop_reason text, name json, async json, caller json,
    text json, message json, parts json, images json, attachments json -- other shapes have these
);

CREATE FUNCTION turnlog.openai_responses_read_media(role text, type text, block json) RETURNS turnlog.part
LANGUAGE plpgsql STABLE AS $$
DECLARE
    media turnlog.media[] := CASE type
        WHEN 'input_image' THEN turnlog.new_media('image', block ->> 'image_url', block ->> 'file_id', 'openai')
        WHEN 'input_file' THEN turnlog.new_media('file',
            coalesce(block ->> 'file_url', turnlog.as_url(block ->> 'file_data')),
            block ->> 'file_id', 'openai', block ->> 'filename')
        ELSE turnlog.new_audio(block -> type) END;
    unfit boolean := (media[1]).relabelled OR type = 'input_image' AND (media[1]).text IS NOT NULL;
BEGIN
    RETURN turnlog.new_part(role, 'media', CASE WHEN NOT unfit THEN block END, media => media, changed => unfit);
END
$$;

CREATE FUNCTION turnlog.openai_responses_read_blocks(role text, content json, item_id text) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    block json;
    type text;
    words json;
    part turnlog.part;
    parts turnlog.part[];
BEGIN
    FOREACH block IN ARRAY turnlog.elements(content) LOOP
        type := block ->> 'type';
        words := block -> CASE WHEN type = 'refusal' THEN type ELSE 'text' END;
        IF json_typeof(words) = 'string'
           AND type = (CASE role WHEN 'assistant' THEN 'output_text' ELSE 'input_text' END) THEN
            part := turnlog.new_part(role, 'text', block, words #>> '{}');
        ELSIF type IN ('input_text', 'output_text', 'text', 'refusal') THEN
            part := CASE WHEN json_typeof(words) = 'string'
                THEN turnlog.new_part(role, 'text', words => words #>> '{}',
                    changed => (type, role) <> ('refusal', 'assistant'))
                ELSE turnlog.lacking(role, '"text" string') END;
        ELSIF type IN ('input_image', 'input_file', 'input_audio') THEN
            part := turnlog.openai_responses_read_media(role, type, block);
        ELSE
            part := turnlog.unknown_block('openai_responses', role, block);
        END IF;
        IF parts IS NULL THEN
            part.item_id := item_id;
        END IF;
        parts := parts || part;
    END LOOP;
    RETURN coalesce(parts, '{}');
END
$$;

CREATE FUNCTION turnlog.openai_responses_read_message(m turnlog.openai_responses_fields, item json)
RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    role text := CASE m.role WHEN 'developer' THEN 'system' ELSE m.role END;
BEGIN
    IF (role IN ('user', 'assistant', 'system') AND m.tool_calls IS NULL AND m.stop_reason IS NULL) IS NOT TRUE THEN
        RETURN ARRAY[turnlog.problem_part('assistant', CASE
            WHEN m.tool_calls IS NOT NULL THEN 'a message has no "tool_calls": each call is an item of its own'
            WHEN m.output IS NOT NULL THEN 'each item of "output" must be an object'
            WHEN m.stop_reason IS NOT NULL THEN 'a message has no "stop_reason"'
            ELSE 'an item needs a "type", or a "role" of system, developer, user or assistant' END)];
    ELSIF m.content -> 0 IS NOT NULL THEN
        RETURN turnlog.openai_responses_read_blocks(role, m.content, m.id);
    ELSIF json_typeof(m.content) IN ('string', 'array') THEN
        RETURN ARRAY[turnlog.new_part(role, 'text', item_id => m.id,
            words => CASE WHEN json_typeof(m.content) = 'string' THEN m.content #>> '{}' END)];
    END IF;
    RETURN turnlog.minding_strays(ARRAY[turnlog.problem_part(role,
        CASE WHEN m.content IS NOT NULL OR role <> 'assistant' THEN '"content" must be a string or a list' END)], item);
END
$$;

CREATE FUNCTION turnlog.openai_responses_read_result(m turnlog.openai_responses_fields, item json, variant text)
RETURNS turnlog.part
LANGUAGE plpgsql STABLE AS $$
DECLARE
    result turnlog.part := turnlog.new_part('tool', 'result', item, id => coalesce(m.call_id #>> '{}', m.id),
        variant => variant, item_id => m.id, doubtful => variant IS NOT NULL);
    inside turnlog.part[];
BEGIN
    IF json_typeof(m.output) = 'string' OR variant <> 'custom' THEN
        result.output := CASE WHEN json_typeof(m.output) = 'string' THEN m.output ELSE to_json(m.output::text) END;
    ELSIF turnlog.is_block_list(m.output, '{"input_text": "{text}", "output_text": "{text}", "text": "{text}",
                                            "input_image": "{}", "input_file": "{}", "input_audio": "{}"}') THEN
        inside := turnlog.openai_responses_read_blocks('tool', m.output, NULL);
        result.output := to_json(turnlog.joined_text(inside));
        result.media := turnlog.all_media(inside);
        result.changed := turnlog.any_changed(inside);
        result.raw := CASE WHEN NOT result.changed THEN item END;
    ELSE
        result := turnlog.value_result('openai_responses', m.output, result.id, variant);
    END IF;
    result.is_error := nullif(m.status = 'failed', false);
    RETURN result;
END
$$;

CREATE FUNCTION turnlog.openai_responses_read_call(m turnlog.openai_responses_fields, item json, variant text)
RETURNS turnlog.part
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF m.name::text LIKE '"_%"' THEN
        RETURN turnlog.new_part('assistant', 'call', item, coalesce(coalesce(m.arguments, m.input) #>> '{}', '{}'),
            id => coalesce(m.call_id #>> '{}', ''), name => m.name #>> '{}', variant => variant, item_id => m.id,
            pending => m.async::text = 'true', caller => m.caller ->> 'caller_id',
            doubtful => variant IS NOT NULL OR m.caller ->> 'caller_id' IS NOT NULL,
            changed => json_typeof(CASE WHEN variant IS NULL THEN m.arguments ELSE m.input END)
                       IS DISTINCT FROM 'string');
    END IF;
    RETURN turnlog.nameless_call(m.name);
END
$$;

CREATE FUNCTION turnlog.openai_responses_read_reasoning(m turnlog.openai_responses_fields, item json)
RETURNS turnlog.part
LANGUAGE plpgsql STABLE AS $$
DECLARE
    words text := (SELECT string_agg(block ->> 'text', E'\n\n')
                   FROM unnest(turnlog.elements(m.summary) || turnlog.elements(m.content)) AS block);
BEGIN
    IF json_typeof(m.summary) IS DISTINCT FROM 'array' THEN
        RETURN turnlog.new_part('assistant', 'reasoning',
            turnlog.with_keys(item, '{"summary":[]}')::json, words, item_id => m.id, changed => true);
    END IF;
    RETURN turnlog.new_part('assistant', 'reasoning', item, words, item_id => m.id);
END
$$;

-- An item that only this format can carry.
CREATE FUNCTION turnlog.openai_responses_read_own(m turnlog.openai_responses_fields, item json) RETURNS turnlog.part
LANGUAGE plpgsql STABLE AS $$
DECLARE
    problem text := coalesce(turnlog.unknown_type_problem('openai_responses', 'the item', item), CASE
        WHEN m.role IN ('user', 'assistant', 'tool') OR json_typeof(m.content) = 'string'
            THEN turnlog.type_problem('the item', item) END);
BEGIN
    RETURN CASE
        WHEN m.type IN ('program', 'program_output') THEN turnlog.new_part('assistant',
            CASE m.type WHEN 'program' THEN 'hosted_call' ELSE 'hosted_result' END,
            item, id => m.call_id #>> '{}', item_id => m.id, doubtful => true)
        WHEN m.type = 'compaction_trigger' THEN turnlog.new_part('assistant', 'opaque', item,
            variant => 'trigger', item_id => m.id, pending => true, doubtful => true)
        WHEN m.type = 'compaction' THEN turnlog.new_part('assistant', 'opaque', item,
            variant => 'digest', item_id => m.id, doubtful => true)
        WHEN m.type = 'item_reference' THEN turnlog.new_part('assistant', 'opaque', item, variant => 'reference',
            item_id => m.id)
        WHEN m.type LIKE '%call' AND m.status IN ('in_progress', 'searching', 'interpreting', 'generating', 'calling')
            OR m.type IN ('function_call_output', 'custom_tool_call_output')
               AND (turnlog.openai_responses_read_result(m, item, NULL)).changed
            THEN turnlog.void_part('assistant')
        ELSE turnlog.new_part(
            CASE WHEN m.role IN ('system', 'developer') THEN 'system'
                 WHEN m.type ~ '_(call_output|response)$' THEN 'tool' ELSE 'assistant' END,
            'opaque', item, item_id => m.id, doubtful => problem IS NOT NULL, problem => problem)
    END;
END
$$;

-- Everything that is not a message is one part.
CREATE FUNCTION turnlog.openai_responses_read_other(m turnlog.openai_responses_fields, item json) RETURNS turnlog.part
LANGUAGE plpgsql STABLE AS $$
DECLARE
    tool text;
BEGIN
    IF m.type = 'reasoning' THEN
        RETURN turnlog.openai_responses_read_reasoning(m, item);
    ELSIF m.type IN ('function_call', 'custom_tool_call') THEN
        RETURN turnlog.openai_responses_read_call(m, item, CASE WHEN m.type = 'custom_tool_call' THEN 'custom' END);
    END IF;
    tool := CASE
        WHEN m.type = 'function_call_output' THEN 'function'
        WHEN m.type = 'custom_tool_call_output' THEN 'custom'
        WHEN m.type IN ('tool_search_call', 'tool_search_output') AND m.execution IS DISTINCT FROM 'server'
            THEN 'tool_search'
        ELSE substring(m.type FROM '^(computer|apply_patch|shell|local_shell)_call(?:_output)?$')
    END;
    IF tool IS NOT NULL AND m.type LIKE '%call' AND (m.call_id IS NOT NULL OR tool <> 'tool_search') THEN
        RETURN turnlog.new_part('assistant', 'call', item, id => coalesce(m.call_id #>> '{}', ''), name => tool,
            variant => tool, item_id => m.id, caller => m.caller ->> 'caller_id', doubtful => true);
    ELSIF tool IS NOT NULL AND (m.call_id IS NOT NULL OR tool = 'local_shell') THEN -- its SDK type has only an id
        RETURN turnlog.openai_responses_read_result(m, item, nullif(tool, 'function'));
    END IF;
    RETURN turnlog.openai_responses_read_own(m, item);
END
$$;

-- Whether the server would take this for an id of its own. Bridges from other APIs make them up.
CREATE FUNCTION turnlog.openai_responses_is_item_id(id text, type text) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN length(id) BETWEEN 1 AND 64 AND id <> '__fake_id__' AND NOT starts_with(id, 'chatcmpl') AND starts_with(id,
    CASE type WHEN 'message' THEN 'msg' WHEN 'function_call' THEN 'fc' WHEN 'custom_tool_call' THEN 'ctc' ELSE '' END);

-- Reasoning can do without an id if it brings its own content. If not, arrange leaves it out.
CREATE FUNCTION turnlog.openai_responses_without_id(parts turnlog.part[]) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    first turnlog.part := turnlog.without_item_id(parts[1]);
BEGIN
    IF (parts[1]).kind = 'reasoning' THEN
        first.kind := 'reasoning';
        first.raw := CASE WHEN first.raw ->> 'encrypted_content' <> '' THEN first.raw END;
    END IF;
    RETURN first || parts[2:];
END
$$;

CREATE FUNCTION turnlog.openai_responses_read(item json) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    m turnlog.openai_responses_fields := json_populate_record(NULL::turnlog.openai_responses_fields, item);
    parts turnlog.part[];
BEGIN
    IF m.type = 'function_call_output' AND json_typeof(m.output) = 'string' AND json_typeof(m.call_id) = 'string' THEN
        parts := ARRAY[turnlog.new_part('tool', 'result', item, output => m.output, id => m.call_id #>> '{}',
            item_id => m.id, is_error => nullif(m.status = 'failed', false))];
    ELSIF m.type <> 'message' AND m.type <> '' THEN
        parts := ARRAY[CASE WHEN json_typeof(m.call_id) <> 'string'
            THEN turnlog.problem_part('assistant', '"call_id" must be a string')
            WHEN m.type = 'function_call' THEN turnlog.openai_responses_read_call(m, item, NULL)
            ELSE turnlog.openai_responses_read_other(m, item) END];
    ELSIF m.role IS NULL AND m.id <> '' AND item::text ~ '^\s*\{\s*"id"\s*:\s*"[^"]*"\s*\}\s*$' THEN
        m.type := 'item_reference';
        parts := ARRAY[turnlog.openai_responses_read_own(m, item)];
    ELSIF m.role IS NULL AND item ->> '__enc__' IS NOT NULL THEN -- the Agents SDK has encrypted it, so no view has it
        RETURN ARRAY[turnlog.void_part('system')];
    ELSE
        m.type := 'message';
        parts := turnlog.openai_responses_read_message(m, item);
        IF num_nonnulls(m.text, m.message, m.parts, m.images, m.attachments) > 0 THEN
            parts := turnlog.minding_strays(parts, item);
        END IF;
    END IF;
    RETURN CASE WHEN NOT turnlog.openai_responses_is_item_id(m.id, m.type)
        THEN turnlog.openai_responses_without_id(parts) ELSE parts END;
END
$$;

-- sql/formats/openai_responses/arrange.sql
-- Reasoning with an id needs the very item that was made after it, under that item's id. Any needs some output next.
CREATE FUNCTION turnlog.openai_responses_is_followed(reasoning turnlog.part, next turnlog.part) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN ((next).role = 'assistant' AND (next).native AND (next).kind <> 'void' AND (
    (reasoning).item_id IS NULL
    OR (next).item_id IS NOT NULL
    OR (next).kind NOT IN ('text', 'media') AND (next).changed IS NOT TRUE)) IS TRUE;

-- Voids reasoning that has lost its output, and a computer call with no screenshot, which nothing else can answer.
CREATE FUNCTION turnlog.openai_responses_void_stranded(parts turnlog.part[]) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    part turnlog.part;
    next turnlog.part;
    unanswerable bigint[];
BEGIN
    FOR n IN REVERSE cardinality(parts)..1 LOOP
        part := parts[n];
        IF part.kind = 'result' AND part.variant = 'computer' AND part.raw IS NULL THEN
            unanswerable := unanswerable || part.ref;
        END IF;
        IF part.ref = ANY (unanswerable)
           OR part.kind = 'reasoning'
              AND (part.raw IS NULL OR NOT turnlog.openai_responses_is_followed(part, next)) THEN
            part.kind := 'void';
            parts[n] := part;
        END IF;
        next := part;
    END LOOP;
    RETURN parts;
END
$$;

-- A program stays if it has its output or, at the end, results to resume from. The calls that it made go with it.
-- A compaction trigger stays only as the last item.
CREATE FUNCTION turnlog.openai_responses_without_abandoned(parts turnlog.part[], at_end boolean) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(
        WITH numbered AS (
            SELECT p AS part, p.kind, p.id, p.caller, p.ref, p.variant, row_number() OVER () AS n FROM unnest(parts) p
        ), programs AS (
            SELECT id FROM numbered WHERE kind = 'hosted_call' AND (
                id IN (SELECT id FROM numbered WHERE kind = 'hosted_result')
                OR at_end AND id IN (SELECT caller FROM numbered WHERE caller IS NOT NULL))
        )
        SELECT CASE WHEN kind LIKE 'hosted%' AND (id IN (SELECT id FROM programs)) IS NOT TRUE
                      OR ref IN (SELECT ref FROM numbered
                                 WHERE caller IS NOT NULL AND caller NOT IN (SELECT id FROM programs))
                    THEN turnlog.void_part((part).role) ELSE part END
        FROM numbered WHERE variant IS DISTINCT FROM 'trigger' OR at_end AND n = cardinality(parts)
        ORDER BY n);
END
$$;

-- An item's id is valid only behind the reasoning that it was made with. So after a gap in a reply, none is kept
-- until there is reasoning again.
CREATE FUNCTION turnlog.openai_responses_without_loose_ids(parts turnlog.part[]) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    part turnlog.part;
    after_gap boolean;
    kept turnlog.part[] := '{}';
BEGIN
    FOREACH part IN ARRAY parts LOOP
        IF part.role <> 'assistant' OR part.kind = 'reasoning' THEN
            after_gap := false;
        ELSIF part.kind = 'void' THEN
            after_gap := true;
        ELSIF after_gap AND part.item_id IS NOT NULL THEN
            part := turnlog.without_item_id(part);
        END IF;
        kept := kept || part;
    END LOOP;
    RETURN kept;
END
$$;

-- Only this format's own items have rules to keep.
CREATE FUNCTION turnlog.openai_responses_arrange(parts turnlog.part[], at_start boolean, at_end boolean)
RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    part turnlog.part;
    has_own boolean;
BEGIN
    FOREACH part IN ARRAY parts LOOP
        CONTINUE WHEN part.native IS NOT TRUE;
        has_own := true;
        IF part.kind LIKE 'hosted%' OR part.caller IS NOT NULL OR part.variant = 'trigger' THEN
            parts := turnlog.openai_responses_without_abandoned(parts, at_end);
            EXIT;
        END IF;
    END LOOP;
    RETURN CASE WHEN has_own AND cardinality(parts) > 0
        THEN turnlog.openai_responses_without_loose_ids(turnlog.openai_responses_void_stranded(parts)) ELSE parts END;
END
$$;

-- sql/formats/openai_responses/spell.sql
CREATE FUNCTION turnlog.openai_responses_spell_call(id text, name text, arguments text) RETURNS text
LANGUAGE sql STABLE
RETURN concat('{"type":"function_call","call_id":', to_json(id), ',"name":', to_json(name),
              ',"arguments":', to_json(arguments), '}');

CREATE FUNCTION turnlog.openai_responses_spell_result(id text, name text, output text, is_error boolean) RETURNS text
LANGUAGE sql STABLE
RETURN concat('{"type":"function_call_output","call_id":', to_json(id), ',"output":', output, '}');

-- NULL if it has no content.
CREATE FUNCTION turnlog.openai_responses_spell_message(role text, content text) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN '{"role":"' || role || '","content":' || content || '}';

CREATE FUNCTION turnlog.openai_responses_spell_step(role text, words text, calls text, results text) RETURNS text
LANGUAGE sql STABLE
RETURN concat_ws(',', turnlog.openai_responses_spell_message(role, to_json(words)::text), calls, results);

-- sql/formats/openai_responses/write.sql
CREATE FUNCTION turnlog.openai_responses_write_media(m turnlog.media) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    source text := CASE
        WHEN m.provider = 'openai' AND m.file_id IS NOT NULL THEN '"file_id":' || to_json(m.file_id)::text
        WHEN m.type = 'image' THEN '"image_url":' || to_json(m.url)::text
        WHEN turnlog.media_type(m.url) IS NULL THEN '"file_url":' || to_json(m.url)::text
        ELSE format('"filename":%s,"file_data":%s', to_json(turnlog.file_name(m)), to_json(m.url))
    END;
BEGIN
    RETURN CASE
        WHEN m.text IS NOT NULL THEN format('{"type":"input_text","text":%s}', to_json(m.text))
        WHEN turnlog.is_showable(m) THEN '{"type":"input_image",' || source || ',"detail":"auto"}'
        WHEN m.type = 'file' AND turnlog.media_type(m.url) IS DISTINCT FROM 'application/octet-stream'
            THEN '{"type":"input_file",' || source || '}'
    END;
END
$$;

CREATE FUNCTION turnlog.openai_responses_write_result(part turnlog.part) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    words text := turnlog.output_of(part);
    output text := words;
    blocks text[];
BEGIN
    IF part.media IS NOT NULL THEN
        blocks := array_remove(ARRAY(SELECT turnlog.openai_responses_write_media(m) FROM unnest(part.media) m), NULL);
        output := CASE WHEN blocks = '{}' THEN words
            ELSE turnlog.as_list(('{"type":"input_text","text":' || nullif(words, '""') || '}') || blocks) END;
    END IF;
    RETURN CASE part.variant
        WHEN 'custom' THEN format('{"type":"custom_tool_call_output","call_id":%s,"output":%s}',
            to_json(part.id), output)
        WHEN 'apply_patch' THEN format('{"type":"apply_patch_call_output","call_id":%s,"status":"failed","output":%s}',
            to_json(part.id), words)
        WHEN 'local_shell' THEN format('{"type":"local_shell_call_output","call_id":%s,"output":%s}',
            to_json(part.id), words)
        WHEN 'shell' THEN format('{"type":"shell_call_output","call_id":%s,'
            '"output":[{"stdout":"","stderr":%s,"outcome":{"type":"timeout"}}]}', to_json(part.id), words)
        ELSE turnlog.openai_responses_spell_result(part.id, part.name, output, part.is_error) END;
END
$$;

-- Any part that is an item of its own.
CREATE FUNCTION turnlog.openai_responses_write_item(part turnlog.part) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    fields text;
BEGIN
    IF part.kind = 'result' AND part.raw IS NULL THEN
        RETURN turnlog.openai_responses_write_result(part);
    END IF;
    fields := CASE
        WHEN part.id IS NULL THEN '{}'
        WHEN part.kind <> 'call' OR part.text IS NULL THEN concat('{"call_id":', to_json(part.id), '}')
        WHEN part.variant = 'custom' THEN format('{"type":"custom_tool_call","call_id":%s,"name":%s,"input":%s}',
            to_json(part.id), to_json(part.name), to_json(part.text))
        ELSE turnlog.openai_responses_spell_call(part.id, part.name, part.text) END;
    RETURN CASE WHEN part.raw IS NULL THEN fields
        ELSE turnlog.with_keys(part.raw, fields, CASE WHEN part.item_id IS NULL THEN '{id}' ELSE '{}' END::text[]) END;
END
$$;

-- NULL if it has nothing to say.
CREATE FUNCTION turnlog.openai_responses_write_message(parts turnlog.part[], original json) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    part turnlog.part;
    blocks text[] := '{}';
    words text := turnlog.joined_text(parts);
    only_text boolean := json_typeof(original -> 'content') IS DISTINCT FROM 'array';
    content text;
BEGIN
    FOREACH part IN ARRAY parts LOOP
        IF part.kind = 'text' THEN
            blocks := blocks || turnlog.with_keys(part.raw, format(CASE
                WHEN part.role <> 'assistant' THEN '{"type":"input_text","text":%s}'
                WHEN part.raw IS NULL THEN '{"type":"output_text","text":%s,"annotations":[]}'
                ELSE '{"text":%s}' END, to_json(coalesce(part.text, ''))));
        ELSE
            content := coalesce(part.raw::text,
                CASE WHEN part.role <> 'assistant' THEN turnlog.openai_responses_write_media(part.media[1]) END);
            blocks := blocks || array_remove(ARRAY[content], NULL);
            only_text := only_text AND content IS NULL;
        END IF;
    END LOOP;
    content := CASE
        WHEN blocks = '{}' THEN CASE WHEN part.role = 'user' THEN to_json(turnlog.no_text())::text END
        WHEN NOT only_text THEN turnlog.as_list(blocks)
        WHEN part.role = 'user' OR original IS NOT NULL OR NOT turnlog.is_blank(words)
            THEN to_json(coalesce(words, ''))::text
    END;
    RETURN CASE WHEN content IS NOT NULL THEN turnlog.with_keys(original,
        turnlog.openai_responses_spell_message(coalesce(original ->> 'role', part.role), content),
        CASE WHEN (parts[1]).item_id IS NULL THEN '{id}' ELSE '{}' END::text[]) END;
END
$$;

CREATE FUNCTION turnlog.openai_responses_write(parts turnlog.part[], original json) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    part turnlog.part;
    items text[];
    said turnlog.part[];
BEGIN
    FOREACH part IN ARRAY parts LOOP
        IF part.kind IN ('call', 'result', 'reasoning') OR part.variant = 'reference'
           OR original ->> 'type' NOT IN ('message', '') THEN
            items := items || turnlog.openai_responses_write_item(part);
        ELSE
            said := said || part;
        END IF;
    END LOOP;
    RETURN nullif(array_to_string(CASE WHEN said IS NULL THEN items
        ELSE turnlog.openai_responses_write_message(said, original) || items END, ','), '');
END
$$;

-- sql/formats/openai_responses/tools.sql
CREATE FUNCTION turnlog.openai_responses_read_tools(tools json) RETURNS turnlog.tool[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(
        SELECT CASE WHEN t ->> 'type' NOT IN ('function', 'custom') THEN turnlog.unportable_tool(t)
                    ELSE turnlog.new_tool('openai_responses', t, CASE WHEN t ->> 'type' IS NOT NULL THEN t END,
                             t -> 'parameters', t ->> 'strict' = 'true', nullif(t ->> 'type', 'function')) END
        FROM unnest(turnlog.listed_tools('openai_responses', tools)) AS t);
END
$$;

-- A function is strict here unless it says otherwise.
CREATE FUNCTION turnlog.openai_responses_write_tools(tools turnlog.tool[], original json) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN coalesce(original::text, turnlog.as_list(ARRAY(
        SELECT coalesce(t.raw::text, CASE
            WHEN t.variant = 'custom' THEN format('{"type":"custom",%s}', turnlog.name_and_description(t))
            ELSE format('{"type":"function",%s,"parameters":%s,"strict":%s}',
                        turnlog.name_and_description(t), t.schema, to_json(t.strict IS TRUE)) END)
        FROM unnest(tools) t)));
END
$$;

-- sql/formats/openai_responses/usage.sql
CREATE FUNCTION turnlog.openai_responses_report(payload json) RETURNS turnlog.usage_report
LANGUAGE sql IMMUTABLE
RETURN turnlog.usual_report(payload);

CREATE FUNCTION turnlog.openai_responses_tokens(usage json) RETURNS turnlog.token_counts
LANGUAGE sql IMMUTABLE
RETURN ROW(
    turnlog.token_count(usage ->> 'input_tokens'),
    turnlog.token_count(usage ->> 'output_tokens'),
    turnlog.token_count(usage #>> '{input_tokens_details,cached_tokens}'),
    turnlog.token_count(usage #>> '{input_tokens_details,cache_write_tokens}'),
    turnlog.token_count(usage #>> '{output_tokens_details,reasoning_tokens}')
)::turnlog.token_counts;

-- sql/formats/openai_responses/digests.sql
-- Of a compaction item, or of a CompactedResponse with the messages that it repeats, a response with no output is left.
CREATE FUNCTION turnlog.openai_responses_without_digests(payload json) RETURNS json
LANGUAGE sql STABLE
RETURN CASE
    WHEN NOT turnlog.mentions(payload, ARRAY['%"compaction"%']) THEN NULL
    WHEN turnlog.readable(payload) ->> 'type' = 'compaction' THEN '{"object":"response","output":[]}'
    WHEN turnlog.readable(payload) ->> 'object' = 'response.compaction'
        THEN turnlog.with_keys(turnlog.readable(payload), '{"output":[]}')::json
    WHEN turnlog.readable(payload) ->> 'object' = 'response'
        THEN turnlog.without_blocks(payload, '{output}', '{type}', 'compaction') END;

-- sql/formats/anthropic/traits.sql
CREATE FUNCTION turnlog.anthropic_traits() RETURNS turnlog.format_traits
LANGUAGE sql IMMUTABLE
RETURN turnlog.define_format(
    list_key => 'messages', preamble_key => 'system', takes_plain => true, results_may_wait => true,
    id_forbids => '[^a-zA-Z0-9_-]', max_name => 200, max_cache_marks => 4);

CREATE FUNCTION turnlog.anthropic_recognises(source json) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN source -> 'stop_reason' IS NOT NULL OR source ->> 'type' IN (
    'tool_use', 'tool_result', 'server_tool_use', 'thinking', 'redacted_thinking', 'image', 'document');

-- sql/formats/anthropic/unwrap.sql
CREATE FUNCTION turnlog.anthropic_clean_block(block json) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF json_typeof(block) <> 'object' THEN
        RETURN block::text;
    ELSIF block #> '{citations,0}' IS NOT NULL THEN
        block := turnlog.with_keys(block, format('{"citations":%s}', turnlog.as_list(ARRAY(
            SELECT CASE WHEN json_typeof(c) = 'object' THEN turnlog.dropping_keys(c, '{file_id}') ELSE c::text END
            FROM unnest(turnlog.elements(block -> 'citations')) c))));
    END IF;
    RETURN turnlog.without_nulls(block, '{parsed_output}', 'content');
END
$$;

CREATE FUNCTION turnlog.anthropic_has_dumped_block(content json) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (
        SELECT FROM unnest(turnlog.elements(content)) b
        WHERE json_typeof(b -> 'caller') = 'null' OR b -> 'parsed_output' IS NOT NULL
           OR strpos(b ->> 'citations', '"file_id"') > 0);
END
$$;

CREATE TYPE turnlog.anthropic_response_fields AS (
    role text, content json, tool_calls json, type json, stop_reason json, usage json, model json
);

-- Reduces a Message, or a message made of dumped blocks, to its role and content.
CREATE FUNCTION turnlog.anthropic_unwrap(payload json) RETURNS text[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    r turnlog.anthropic_response_fields;
    block json;
    blocks text[];
BEGIN
    IF NOT turnlog.mentions(payload, ARRAY[
        '%"message"%', '%"stop_reason"%', '%"usage"%', '%"model"%', '%"caller"%', '%"parsed_output"%', '%"file_id"%'])
    THEN
        RETURN NULL;
    END IF;
    r := json_populate_record(r, payload);
    IF (r.role = 'assistant' AND r.tool_calls IS NULL AND json_typeof(r.content) IN ('array', 'string')
        AND (num_nonnulls(r.type, r.stop_reason, r.usage, r.model) > 0 OR payload -> 'stop_reason' IS NOT NULL
             OR turnlog.anthropic_has_dumped_block(r.content))) IS NOT TRUE THEN
        RETURN NULL;
    ELSIF turnlog.mentions(r.content, ARRAY['[%null%', '[%"parsed_output"%', '[%"file_id"%']) THEN
        FOREACH block IN ARRAY turnlog.elements(r.content) LOOP
            blocks := blocks || turnlog.anthropic_clean_block(block);
        END LOOP;
        r.content := turnlog.as_list(blocks);
    END IF;
    RETURN ARRAY['{"role":"assistant","content":' || r.content::text || '}'];
END
$$;

-- sql/formats/anthropic/read_result.sql
CREATE TYPE turnlog.anthropic_fields AS (
    type text, content json, text json, id json, name json, input json, caller json, toolset_name json,
    tool_use_id json, is_error json, status text, thinking json, signature json, data json
);

-- Its title, its source and its passages, a line for each.
CREATE FUNCTION turnlog.anthropic_search_text(block json) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN concat_ws(E'\n', block ->> 'title', block ->> 'source', (
        SELECT string_agg(passage ->> 'text', E'\n') FROM unnest(turnlog.elements(block -> 'content')) AS passage));
END
$$;

-- Gives a result its output and media, and returns it with its content in raw, as that can be sent. An error holds
-- only text; arrange moves its media.
CREATE FUNCTION turnlog.anthropic_with_blocks(result turnlog.part, content json) RETURNS turnlog.part
LANGUAGE plpgsql STABLE AS $$
DECLARE
    inside turnlog.part[] := turnlog.anthropic_read_blocks('tool', content);
BEGIN
    result.output := to_json(turnlog.joined_text(inside));
    result.media := turnlog.all_media(inside);
    result.raw := content;
    IF result.is_error OR turnlog.any_changed(inside) THEN
        SELECT CASE WHEN result.is_error AND bool_or(p.raw ->> 'type' IS DISTINCT FROM 'text')
            THEN coalesce(result.output, '""')
                    WHEN bool_or(p.changed) THEN turnlog.as_list(
                        coalesce(array_agg(p.raw::text) FILTER (WHERE p.text IS DISTINCT FROM ''), '{}'))::json
                    ELSE content END
        INTO result.raw FROM unnest(inside) p;
    END IF;
    RETURN result;
END
$$;

-- Any result but a string under a string id that reports no error.
CREATE FUNCTION turnlog.anthropic_read_result(b turnlog.anthropic_fields, block json) RETURNS turnlog.part
LANGUAGE plpgsql STABLE AS $$
DECLARE
    result turnlog.part := turnlog.new_part('tool', 'result', id => coalesce(b.tool_use_id #>> '{}', ''),
        is_error => b.is_error::text = 'true' OR nullif(b.status = 'failed', false), pending => b.status = 'running',
        doubtful => b.status = 'running' OR b.toolset_name IS NOT NULL);
    content text;
    -- A result may not have both.
    surplus text := CASE WHEN b.is_error IS NULL OR b.status IS NULL THEN NULL
                         WHEN b.is_error::text = 'true' AND b.status <> 'running' THEN 'status' ELSE 'is_error' END;
BEGIN
    IF turnlog.is_block_list(b.content, '{"text": "{text}", "image": "{source,type}", "document": "{source,type}",
        "search_result": "{content}", "tool_reference": "{tool_name}", "browser_state": "{}"}') THEN
        result := turnlog.anthropic_with_blocks(result, b.content);
        content := result.raw;
    ELSIF json_typeof(b.content) = 'string' THEN
        result.output := b.content;
    ELSE
        result.output := to_json(coalesce(b.content::text, ''));
        result.problem := (turnlog.value_result('anthropic', b.content, NULL)).problem;
    END IF;
    content := coalesce(content, result.output::text);
    IF result.is_error AND content ~ '^(""|\[\s*\])$' THEN
        content := to_json(turnlog.no_text());
    END IF;
    result.changed := content <> coalesce((block -> 'content')::text, '""') OR surplus IS NOT NULL
        OR json_typeof(b.tool_use_id) IS DISTINCT FROM 'string';
    result.raw := CASE WHEN result.changed
        THEN turnlog.with_keys(block, format('{"content":%s}', content), ARRAY[coalesce(surplus, '')])::json
            ELSE block END;
    RETURN result;
END
$$;

-- sql/formats/anthropic/read.sql
CREATE TYPE turnlog.anthropic_message_fields AS (
    role text, content json, tool_calls json, output_config json,
    text json, message json, parts json, images json, attachments json -- other shapes have these
);

-- Inline bytes that are not what their block says, or that no such block can hold, are written anew.
CREATE FUNCTION turnlog.anthropic_read_media(role text, type text, block json) RETURNS turnlog.part
LANGUAGE plpgsql STABLE AS $$
DECLARE
    source json := block -> 'source';
    sort text := source ->> 'type';
    media turnlog.media[] := turnlog.new_media(CASE WHEN type = 'image' THEN 'image' ELSE 'file' END,
        CASE WHEN sort = 'base64' THEN format('data:%s;base64,%s', source ->> 'media_type', source ->> 'data')
             ELSE source ->> 'url' END,
        coalesce(source ->> 'file_id', block ->> 'file_id'), 'anthropic', block ->> 'title',
        CASE sort
            WHEN 'text' THEN source ->> 'data'
            WHEN 'content' THEN turnlog.joined_text(turnlog.anthropic_read_blocks('user', source -> 'content'))
        END);
    part turnlog.part := turnlog.new_part(role, 'media', block, media => media);
BEGIN
    IF sort = 'base64' AND ((media[1]).relabelled OR (turnlog.is_common_image(source ->> 'media_type')
                                                      OR source ->> 'media_type' = 'application/pdf') IS NOT TRUE) THEN
        part.raw := turnlog.anthropic_write_media(media[1]);
        part.changed := true;
    ELSIF sort IS NULL AND type <> 'container_upload' THEN
        part.problem := (turnlog.lacking(role, '"source" object')).problem;
        part.doubtful := true;
    END IF;
    RETURN part;
END
$$;

-- Any block but text, a call, a result or thinking in its place. role is "tool" inside a result.
CREATE FUNCTION turnlog.anthropic_read_other(role text, b turnlog.anthropic_fields, block json) RETURNS turnlog.part
LANGUAGE plpgsql STABLE AS $$
DECLARE
    id text := CASE WHEN json_typeof(coalesce(b.tool_use_id, b.id)) = 'string'
        THEN coalesce(b.tool_use_id, b.id) #>> '{}' END;
BEGIN
    RETURN CASE
        WHEN b.type IN ('image', 'document', 'container_upload') THEN turnlog.anthropic_read_media(role, b.type, block)
        WHEN role = 'tool' THEN turnlog.new_part(role, 'text', block,
            CASE WHEN b.type = 'search_result' THEN turnlog.anthropic_search_text(block) ELSE block::text END)
        WHEN b.type = 'search_result' THEN turnlog.new_part(role, 'opaque', block,
            media => turnlog.new_media('file', NULL, NULL, NULL, NULL, turnlog.anthropic_search_text(block)))
        WHEN b.type = 'text' THEN turnlog.lacking(role, '"text" string')
        WHEN b.type IN ('tool_result', 'tool_use', 'thinking', 'redacted_thinking')
            THEN turnlog.problem_part(role,
                format('a %s message cannot hold a %s block: check its "role"', role, b.type))
        WHEN b.type IN ('server_tool_use', 'mcp_tool_use') THEN turnlog.new_part(role,
            CASE WHEN role = 'assistant' AND id ~ '^[a-zA-Z0-9_-]+$' AND b.tool_use_id IS NULL
                THEN 'hosted_call' ELSE 'void' END,
            block, id => id, item_id => id, doubtful => true)
        WHEN b.type LIKE '%\_tool\_result' THEN turnlog.new_part(role,
            CASE WHEN role = 'assistant' AND b.tool_use_id IS NOT NULL THEN 'hosted_result' ELSE 'void' END,
            block, id => id, doubtful => true)
        WHEN b.type = 'compaction' AND role = 'system' THEN turnlog.void_part(role)
        WHEN b.type = 'compaction' THEN turnlog.new_part(role, 'opaque', block, doubtful => true, variant => CASE
            WHEN b.signature::text <> '""' THEN 'restart' WHEN b.content::text <> '""' THEN 'digest' END)
        WHEN b.type = 'fallback' THEN turnlog.new_part(role, 'opaque', block, variant => 'fallback')
        ELSE turnlog.unknown_block('anthropic', role, block)
    END;
END
$$;

CREATE FUNCTION turnlog.anthropic_read_block(role text, block json) RETURNS turnlog.part
LANGUAGE plpgsql STABLE AS $$
DECLARE
    b turnlog.anthropic_fields := json_populate_record(
        NULL::turnlog.anthropic_fields, CASE WHEN json_typeof(block) = 'object' THEN block END);
    signed boolean;
BEGIN
    IF b.type = 'text' AND json_typeof(b.text) = 'string' THEN
        RETURN turnlog.new_part(role, 'text', block, b.text #>> '{}', changed => b.text::text = '""');
    ELSIF b.type = 'tool_result' AND role = 'user' THEN
        IF json_typeof(b.content) = 'string' AND json_typeof(b.tool_use_id) = 'string'
           AND b.status IS NULL AND b.toolset_name IS NULL AND coalesce(b.is_error::text = 'false', true) THEN
            RETURN turnlog.new_part('tool', 'result', block, output => b.content, id => b.tool_use_id #>> '{}',
                is_error => b.is_error::text = 'true');
        END IF;
        RETURN turnlog.anthropic_read_result(b, block);
    ELSIF b.type = 'tool_use' AND role = 'assistant' THEN
        IF b.name::text LIKE '"_%"' THEN
            RETURN turnlog.new_part(role, 'call', block, coalesce(b.input #>> '{}', '{}'),
                id => coalesce(b.id #>> '{}', ''), name => b.name #>> '{}', caller => b.caller ->> 'tool_id',
                doubtful => b.caller ->> 'tool_id' IS NOT NULL OR b.toolset_name IS NOT NULL,
                changed => (json_typeof(b.input) = 'object' AND json_typeof(b.id) = 'string') IS NOT TRUE);
        END IF;
        RETURN turnlog.nameless_call(b.name);
    ELSIF b.type IN ('thinking', 'redacted_thinking') AND role = 'assistant' THEN
        signed := CASE WHEN b.type = 'thinking'
            THEN b.signature::text LIKE '"_%"' AND json_typeof(b.thinking) = 'string'
                       ELSE b.data::text LIKE '"_%"' END IS TRUE;
        RETURN turnlog.new_part(role, 'reasoning', block, b.thinking #>> '{}', signed => signed, changed => NOT signed);
    END IF;
    RETURN turnlog.anthropic_read_other(role, b, block);
END
$$;

-- What comes before a fallback block is from a model that then declined. Its calls were never made, and its thinking
-- is not for the model that took over.
CREATE FUNCTION turnlog.anthropic_declined(part turnlog.part) RETURNS turnlog.part
LANGUAGE sql IMMUTABLE AS $$ -- a string, or Citus would see a cycle
    SELECT CASE (part).kind
        WHEN 'call' THEN turnlog.void_part('assistant')
        WHEN 'reasoning' THEN turnlog.new_part('assistant', 'reasoning', (part).raw, (part).text, signed => false,
            changed => true)
        ELSE part END
$$;

CREATE FUNCTION turnlog.anthropic_read_blocks(role text, content json) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    block json;
    part turnlog.part;
    previous turnlog.part;
    settled int := 0; -- the parts up to the last fallback block
    parts turnlog.part[] := '{}';
BEGIN
    IF json_typeof(content) = 'string' THEN
        RETURN ARRAY[turnlog.new_part(role, 'text', words => content #>> '{}', changed => content::text = '""')];
    END IF;
    FOREACH block IN ARRAY turnlog.elements(content) LOOP
        part := turnlog.anthropic_read_block(role, block);
        IF part.kind = 'hosted_result' OR part.variant = 'fallback' THEN
            previous := parts[cardinality(parts)];
            IF part.variant = 'fallback' THEN
                FOR n IN settled + 1..cardinality(parts) LOOP
                    parts[n] := turnlog.anthropic_declined(parts[n]);
                END LOOP;
                settled := cardinality(parts);
            ELSIF previous.kind = 'hosted_call' AND previous.id = part.id THEN -- a pair like this needs no repair
                previous.doubtful := false;
                part.doubtful := false;
                parts[cardinality(parts)] := previous;
            END IF;
        END IF;
        parts := parts || part;
    END LOOP;
    RETURN parts;
END
$$;

-- Marks a message that is blank, that is an instruction, or that could not end a context.
CREATE FUNCTION turnlog.anthropic_judged(role text, parts turnlog.part[]) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    first turnlog.part := coalesce(parts[1], turnlog.new_part(role, 'text'));
BEGIN
    IF NOT EXISTS (SELECT FROM unnest(parts) p WHERE p.kind <> 'text' OR NOT turnlog.is_blank(p.text)) THEN
        first.changed := true;
    ELSIF role <> 'user' THEN
        first.doubtful := true;
    END IF;
    RETURN first || parts[2:];
END
$$;

CREATE FUNCTION turnlog.anthropic_read(message json) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    m turnlog.anthropic_message_fields := json_populate_record(NULL::turnlog.anthropic_message_fields, message);
    parts turnlog.part[];
BEGIN
    IF m.role = 'system' AND m.output_config::text ~ '^\{\s*"' AND coalesce(m.content::text, '""') IN ('""', '[]') THEN
        RETURN ARRAY[turnlog.new_part('system', 'opaque', doubtful => true)];
    ELSIF (m.role IN ('user', 'assistant', 'system') AND m.tool_calls IS NULL
           AND json_typeof(m.content) IN ('string', 'array')) IS NOT TRUE THEN
        RETURN ARRAY[turnlog.problem_part('assistant', CASE
            WHEN (m.role IN ('user', 'assistant', 'system')) IS NOT TRUE THEN '"role" must be system, user or assistant'
            WHEN m.tool_calls IS NOT NULL THEN 'a message has no "tool_calls": put tool_use blocks in "content"'
            ELSE '"content" must be a string or a list' END)];
    END IF;
    parts := turnlog.anthropic_read_blocks(m.role, m.content);
    IF m.role = 'system' OR cardinality(parts) = 0
       OR turnlog.ends_in_whitespace((parts[cardinality(parts)]).text) THEN
        parts := turnlog.anthropic_judged(m.role, parts);
    END IF;
    RETURN CASE WHEN num_nonnulls(m.text, m.message, m.parts, m.images, m.attachments) = 0 THEN parts
                ELSE turnlog.minding_strays(parts, message) END;
END
$$;

-- sql/formats/anthropic/marks.sql
-- The lifetime in seconds of each cache mark of a message or block, those inside a tool result first.
CREATE FUNCTION turnlog.anthropic_marks(source json) RETURNS int[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    block json;
    lifetimes int[];
BEGIN
    IF strpos(source::text, '"cache_control"') = 0 THEN
        RETURN NULL;
    END IF;
    FOREACH block IN ARRAY turnlog.elements(source -> 'content') LOOP
        lifetimes := lifetimes || turnlog.anthropic_marks(block);
    END LOOP;
    IF source ->> 'cache_control' IS NOT NULL THEN
        lifetimes := lifetimes || CASE WHEN source #>> '{cache_control,ttl}' = '1h' THEN 3600 ELSE 300 END;
    END IF;
    RETURN lifetimes;
END
$$;

CREATE FUNCTION turnlog.anthropic_with_marks(source json, lifetimes int[]) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    own int[] := turnlog.anthropic_marks(source);
    block json;
    blocks text[];
    passed int := 0;
BEGIN
    IF own IS NULL OR own = lifetimes[1:cardinality(own)] THEN
        RETURN source::text;
    END IF;
    FOREACH block IN ARRAY turnlog.elements(source -> 'content') LOOP
        blocks := blocks || turnlog.anthropic_with_marks(block, lifetimes[passed + 1:]);
        passed := passed + coalesce(cardinality(turnlog.anthropic_marks(block)), 0);
    END LOOP;
    RETURN turnlog.with_keys(source,
        '{' || concat_ws(',',
            CASE WHEN passed > 0 THEN '"content":' || turnlog.as_list(blocks) END,
            CASE WHEN lifetimes[passed + 1] < own[passed + 1] THEN '"cache_control":{"type":"ephemeral"}' END) || '}',
        CASE WHEN lifetimes[passed + 1] IS NULL THEN '{cache_control}' ELSE '{}' END::text[]);
END
$$;

-- sql/formats/anthropic/arrange.sql
-- Leaves out empty blocks, blank replies, thinking that is unsigned or that no output follows, and hosted calls that
-- can no longer get their result, with the calls that they made.
CREATE FUNCTION turnlog.anthropic_sendable(parts turnlog.part[], at_end boolean) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(
        WITH numbered AS (
            SELECT p AS part, p.role, p.kind, p.id, p.text, p.signed, p.message, p.ref, p.caller,
                   row_number() OVER in_order AS n,
                   -- A hosted call may stay open only while the user sends nothing but results.
                   count(*) FILTER (WHERE p.role IN ('user', 'system')) OVER in_order AS stretch
            FROM unnest(parts) p
            WHERE p.kind <> 'void' AND (p.role, p.kind, p.raw IS NULL) <> ('assistant', 'media', true)
            WINDOW in_order AS (ROWS UNBOUNDED PRECEDING)
        ), paired AS (
            SELECT * FROM (
                SELECT *, max(stretch) OVER () AS last_stretch,
                       min(n) FILTER (WHERE kind = 'hosted_call') OVER exchange AS call_n,
                       min(n) FILTER (WHERE kind = 'hosted_result') OVER exchange AS result_n
                FROM numbered WINDOW exchange AS (PARTITION BY stretch, id)) AS judged
            WHERE CASE kind
                WHEN 'hosted_call' THEN n = call_n AND coalesce(result_n > n, at_end AND stretch = last_stretch)
                WHEN 'hosted_result' THEN n = result_n AND call_n < n
                WHEN 'reasoning' THEN signed
                ELSE true END
        ), kept AS (
            SELECT *, bool_or(kind NOT IN ('text', 'reasoning') OR kind = 'text' AND NOT turnlog.is_blank(text))
                          OVER (PARTITION BY message, role) AS has_substance
            FROM paired
            WHERE ref IS NULL OR ref NOT IN (
                SELECT ref FROM paired
                WHERE kind = 'call' AND caller NOT IN (SELECT id FROM paired WHERE kind = 'hosted_call')
                  AND caller IS NOT NULL)
        )
        SELECT CASE WHEN has_substance OR kind <> 'text' THEN part ELSE turnlog.marked_changed(part) END FROM kept
        WHERE kind <> 'text' OR (has_substance AND text <> '') OR (role = 'user' AND NOT has_substance)
        ORDER BY n);
END
$$;

-- Thinking stays only before output of the same reply.
CREATE FUNCTION turnlog.anthropic_without_stranded(parts turnlog.part[]) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    part turnlog.part;
    followed boolean;
BEGIN
    FOR n IN REVERSE cardinality(parts)..1 LOOP
        part := parts[n];
        IF part.kind <> 'reasoning' THEN
            followed := part.role = 'assistant' AND part.native;
        ELSIF followed IS NOT TRUE THEN
            parts[n] := NULL;
        END IF;
    END LOOP;
    RETURN ARRAY(SELECT parts[n] FROM generate_subscripts(parts, 1) AS n WHERE (parts[n]).kind IS NOT NULL);
END
$$;

-- An instruction stays inline only between a user's message and a reply or the end, and only if it is Anthropic's own.
-- Anywhere else it is sent as user text.
CREATE FUNCTION turnlog.anthropic_instructions(parts turnlog.part[], at_end boolean) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    part turnlog.part;
    instruction turnlog.part;
    run turnlog.part[] := '{}';
    may_stay boolean := false;
    placed turnlog.part[] := '{}';
BEGIN
    FOREACH part IN ARRAY parts || turnlog.void_part(CASE WHEN at_end THEN 'assistant' ELSE 'user' END) LOOP
        IF part.role = 'system' THEN
            run := run || part;
            may_stay := may_stay AND part.native;
            CONTINUE;
        END IF;
        FOREACH instruction IN ARRAY run LOOP
            -- One with no content only sets options, and may stand anywhere.
            IF (may_stay AND part.role = 'assistant' OR instruction.kind = 'opaque' AND instruction.raw IS NULL)
               IS NOT TRUE THEN
                CONTINUE WHEN instruction.kind NOT IN ('text', 'media');
                instruction.role := 'user';
                instruction.changed := true;
            END IF;
            placed := placed || instruction;
        END LOOP;
        run := '{}';
        may_stay := part.role IN ('user', 'tool') OR part.kind = 'hosted_result';
        placed := placed || part;
    END LOOP;
    RETURN trim_array(placed, 1);
END
$$;

-- A context that ends in a reply may not end in whitespace.
CREATE FUNCTION turnlog.anthropic_trimmed(parts turnlog.part[]) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    last turnlog.part := parts[cardinality(parts)];
BEGIN
    IF last.role = 'assistant' AND last.kind = 'text' AND turnlog.ends_in_whitespace(last.text) THEN
        last.text := rtrim(last.text, turnlog.whitespace());
        last.changed := true;
        RETURN CASE WHEN last.text = ''
            THEN turnlog.anthropic_trimmed(trim_array(parts, 1))
            ELSE trim_array(parts, 1) || last END;
    END IF;
    RETURN parts;
END
$$;

-- A signed compaction block replaces all before it, and no other may follow it.
CREATE FUNCTION turnlog.anthropic_from_restart(parts turnlog.part[]) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    parts := parts[(SELECT max(p.ordinality) FROM unnest(parts) WITH ORDINALITY p WHERE p.variant = 'restart'):];
    RETURN ARRAY(
        SELECT p FROM unnest(parts) p
        WHERE p.variant IS DISTINCT FROM 'digest'
          AND (p.kind <> 'result' OR p.ref IN (SELECT c.ref FROM unnest(parts) c WHERE c.kind = 'call')));
END
$$;

-- A result has the toolset_name of its call, or none.
CREATE FUNCTION turnlog.anthropic_with_toolsets(parts turnlog.part[]) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    toolsets jsonb := (SELECT jsonb_object_agg(p.ref, (p.raw -> 'toolset_name')::text) FROM unnest(parts) p
                       WHERE p.kind = 'call' AND p.raw ->> 'toolset_name' IS NOT NULL);
    part turnlog.part;
    toolset json;
    named turnlog.part[] := '{}';
BEGIN
    FOREACH part IN ARRAY parts LOOP
        toolset := toolsets ->> part.ref::text;
        IF part.kind = 'result' AND part.raw ->> 'toolset_name' IS DISTINCT FROM toolset #>> '{}' THEN
            part.raw := turnlog.with_keys(turnlog.anthropic_write_result(part)::json,
                format('{"toolset_name":%s}', coalesce(toolset, 'null')),
                CASE WHEN toolset IS NULL THEN '{toolset_name}' ELSE '{}' END::text[]);
            part.changed := true;
        END IF;
        named := named || part;
    END LOOP;
    RETURN named;
END
$$;

-- Which of the rules above a part may call for.
CREATE FUNCTION turnlog.anthropic_concern(part turnlog.part) RETURNS text
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN CASE
        WHEN part.role = 'system' THEN 'instruction'
        WHEN part.variant = 'restart' AND part.native THEN 'restart'
        WHEN part.kind IN ('call', 'result') THEN 'exchange'
        ELSE 'other' END;
END
$$;

CREATE FUNCTION turnlog.anthropic_arrange(parts turnlog.part[], at_start boolean, at_end boolean)
RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    part turnlog.part;
    concerns text[];
BEGIN
    FOREACH part IN ARRAY parts LOOP
        IF part.role = 'system' OR part.doubtful OR part.media IS NOT NULL AND part.is_error
           OR part.kind NOT IN ('call', 'result') AND (part.kind <> 'text' OR turnlog.is_blank(part.text)) THEN
            concerns := turnlog.with_new(coalesce(concerns, '{}'), turnlog.anthropic_concern(part));
        END IF;
    END LOOP;
    IF concerns IS NOT NULL THEN
        parts := CASE WHEN 'restart' = ANY (concerns) THEN turnlog.anthropic_from_restart(parts) ELSE parts END;
        IF 'exchange' = ANY (concerns) THEN
            parts := turnlog.anthropic_with_toolsets(turnlog.with_media_moved(parts, of_errors_only => true));
        END IF;
        parts := turnlog.anthropic_without_stranded(turnlog.anthropic_sendable(parts, at_end));
        parts := CASE WHEN 'instruction' = ANY (concerns)
            THEN turnlog.anthropic_instructions(parts, at_end) ELSE parts END;
    END IF;
    -- Some hosts need a user message first. A greeting in Anthropic's own format is left as it is, and so is a digest.
    IF at_start AND (parts[1]).role = 'assistant' AND ((parts[1]).native IS NOT TRUE OR (parts[1]).turn_no > 0)
       AND ((parts[1]).variant IN ('digest', 'restart')) IS NOT TRUE THEN
        parts := turnlog.new_part('user', 'text') || parts;
    END IF;
    RETURN CASE WHEN at_end THEN turnlog.anthropic_trimmed(parts) ELSE parts END;
END
$$;

-- sql/formats/anthropic/spell.sql
-- NULL if there are no words.
CREATE FUNCTION turnlog.anthropic_text(words text) RETURNS text
LANGUAGE sql STABLE
RETURN '{"type":"text","text":' || to_json(words)::text || '}';

CREATE FUNCTION turnlog.anthropic_spell_call(id text, name text, arguments text) RETURNS text
LANGUAGE sql STABLE
RETURN concat('{"type":"tool_use","id":', to_json(id), ',"name":', to_json(name),
              ',"input":', turnlog.arguments_object(arguments), '}');

-- An error may not be empty.
CREATE FUNCTION turnlog.anthropic_spell_result(id text, name text, output text, is_error boolean) RETURNS text
LANGUAGE sql STABLE
RETURN concat('{"type":"tool_result","tool_use_id":', to_json(id), ',"content":',
    CASE WHEN is_error AND output = '""' THEN to_json(turnlog.no_text())::text ELSE output END,
    CASE WHEN is_error THEN ',"is_error":true' END, '}');

-- NULL if it has no content.
CREATE FUNCTION turnlog.anthropic_spell_message(role text, content text) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN '{"role":"' || role || '","content":' || content || '}';

CREATE FUNCTION turnlog.anthropic_spell_step(role text, words text, calls text, results text) RETURNS text
LANGUAGE sql STABLE
RETURN CASE WHEN calls IS NULL THEN turnlog.anthropic_spell_message(role, to_json(words)::text)
    ELSE concat_ws(',',
        turnlog.anthropic_spell_message(role, concat('[', turnlog.anthropic_text(words) || ',', calls, ']')),
        turnlog.anthropic_spell_message('user', concat('[', results, ']'))) END;

-- sql/formats/anthropic/write.sql
CREATE FUNCTION turnlog.anthropic_write_media(m turnlog.media) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    media_type text := turnlog.media_type(m.url);
    source text := CASE
        WHEN m.text IS NOT NULL THEN format('{"type":"text","media_type":"text/plain","data":%s}', to_json(m.text))
        WHEN m.provider = 'anthropic' AND m.file_id IS NOT NULL
            THEN format('{"type":"file","file_id":%s}', to_json(m.file_id))
        WHEN media_type IS NULL THEN '{"type":"url","url":' || to_json(m.url)::text || '}'
        WHEN turnlog.is_common_image(media_type) OR media_type = 'application/pdf'
            THEN '{"type":"base64","media_type":"' || media_type || '","data":'
                || to_json(turnlog.bare_base64(m.url))::text || '}'
    END;
BEGIN
    RETURN CASE
        WHEN turnlog.media_kind(m) = 'image' THEN '{"type":"image","source":' || source || '}'
        WHEN m.type IN ('file', 'image')
            THEN '{"type":"document","source":' || source || coalesce(',"title":' || to_json(m.name)::text, '') || '}'
    END;
END
$$;

CREATE FUNCTION turnlog.anthropic_write_result(part turnlog.part) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    output text := turnlog.output_of(part);
    blocks text[];
BEGIN
    IF part.raw IS NOT NULL THEN
        RETURN turnlog.with_keys(part.raw, format('{"tool_use_id":%s}', to_json(part.id)));
    ELSIF part.media IS NOT NULL THEN
        blocks := array_remove(ARRAY(SELECT turnlog.anthropic_write_media(m) FROM unnest(part.media) m), NULL);
        output := CASE WHEN blocks = '{}' THEN output
            ELSE turnlog.as_list(turnlog.anthropic_text(nullif(part.output #>> '{}', '')) || blocks) END;
    END IF;
    RETURN turnlog.anthropic_spell_result(part.id, part.name, output, part.is_error);
END
$$;

-- NULL if the part has nothing that can be sent.
CREATE FUNCTION turnlog.anthropic_write_block(part turnlog.part) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    block text;
BEGIN
    IF part.raw IS NOT NULL AND (part.changed IS NOT TRUE OR part.kind NOT IN ('text', 'call', 'result')) THEN
        RETURN part.raw;
    ELSIF part.kind = 'call' THEN
        block := turnlog.anthropic_spell_call(part.id, part.name, part.text);
    ELSIF part.kind = 'result' THEN
        RETURN turnlog.anthropic_write_result(part);
    ELSIF part.kind = 'text' AND part.text <> '' THEN
        block := turnlog.anthropic_text(part.text);
    ELSE
        RETURN CASE WHEN part.role = 'user' THEN turnlog.anthropic_write_media(part.media[1]) END;
    END IF;
    RETURN CASE WHEN part.raw IS NULL THEN block ELSE turnlog.with_keys(part.raw, block) END;
END
$$;

CREATE FUNCTION turnlog.anthropic_write(parts turnlog.part[], original json) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    part turnlog.part;
    block text;
    blocks text[];
    has_substance boolean := false;
    words text; -- of the last block, if that came as a string
    message text;
BEGIN
    FOREACH part IN ARRAY parts LOOP
        CONTINUE WHEN part.kind = 'text' AND part.text IS NULL;
        block := turnlog.anthropic_write_block(part);
        CONTINUE WHEN block IS NULL;
        blocks := blocks || block;
        has_substance := has_substance OR part.kind <> 'text' OR NOT turnlog.is_blank(part.text);
        words := CASE WHEN part.kind = 'text' AND part.raw IS NULL THEN part.text END;
    END LOOP;
    IF NOT has_substance AND (part.role <> 'user' OR part.variant = 'moved') THEN
        RETURN NULL;
    END IF;
    message := turnlog.anthropic_spell_message(CASE part.role WHEN 'tool' THEN 'user' ELSE part.role END, CASE
        WHEN NOT has_substance THEN to_json(turnlog.no_text())::text
        WHEN words IS NOT NULL AND cardinality(blocks) = 1 THEN to_json(words)::text
        ELSE turnlog.as_list(blocks) END);
    RETURN CASE WHEN original IS NULL THEN message ELSE turnlog.with_keys(original, message) END;
END
$$;

-- One system message gives its content as it is. Several are joined as blocks.
CREATE FUNCTION turnlog.anthropic_write_preamble(messages json[]) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    contents json[] := ARRAY(SELECT turnlog.readable(message) -> 'content' FROM unnest(messages) AS message);
BEGIN
    IF cardinality(messages) = 1 THEN
        RETURN contents[1]::text;
    END IF;
    RETURN turnlog.as_list(ARRAY(
        SELECT unnest(CASE WHEN json_typeof(content) = 'string' THEN ARRAY[format('{"type":"text","text":%s}', content)]
                           ELSE turnlog.elements(content)::text[] END)
        FROM unnest(contents) AS content));
END
$$;

-- sql/formats/anthropic/tools.sql
-- A tool with a type of its own is one whose schema only Anthropic knows.
CREATE FUNCTION turnlog.anthropic_read_tools(tools json) RETURNS turnlog.tool[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    tool json;
    read turnlog.tool[];
BEGIN
    FOREACH tool IN ARRAY turnlog.listed_tools('anthropic', tools) LOOP
        IF tool ->> 'type' NOT IN ('custom', 'function') THEN
            read := read || turnlog.unportable_tool(tool);
        ELSIF tool ->> 'input_schema' IS NULL OR tool ->> 'type' = 'function' THEN
            PERFORM turnlog.refuse_tools('anthropic', 'each needs a "name" and an "input_schema"');
        ELSE
            read := read || turnlog.new_tool('anthropic', tool, tool, tool -> 'input_schema');
        END IF;
    END LOOP;
    RETURN read;
END
$$;

CREATE FUNCTION turnlog.anthropic_write_tools(tools turnlog.tool[], original json) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN coalesce(original::text, turnlog.as_list(ARRAY(
        SELECT coalesce(t.raw::text, format('{%s,"input_schema":%s}', turnlog.name_and_description(t), t.schema))
        FROM unnest(tools) t)));
END
$$;

-- sql/formats/anthropic/usage.sql
CREATE FUNCTION turnlog.anthropic_report(payload json) RETURNS turnlog.usage_report
LANGUAGE sql IMMUTABLE
RETURN turnlog.usual_report(payload);

-- input_tokens leaves the cache out, and what compaction cost is only in "iterations".
CREATE FUNCTION turnlog.anthropic_tokens(usage json) RETURNS turnlog.token_counts
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    paid json[] := ARRAY[usage];
BEGIN
    IF json_typeof(usage -> 'iterations') = 'array' THEN
        paid := paid || ARRAY(
            SELECT i FROM json_array_elements(usage -> 'iterations') i WHERE i ->> 'type' = 'compaction');
    END IF;
    RETURN ROW(
        turnlog.token_sum(paid, 'input_tokens', 'cache_read_input_tokens', 'cache_creation_input_tokens'),
        turnlog.token_sum(paid, 'output_tokens'),
        turnlog.token_sum(paid, 'cache_read_input_tokens'),
        turnlog.token_sum(paid, 'cache_creation_input_tokens'),
        turnlog.token_count(usage #>> '{output_tokens_details,thinking_tokens}'));
END
$$;

-- sql/formats/anthropic/digests.sql
CREATE FUNCTION turnlog.anthropic_without_digests(payload json) RETURNS json
LANGUAGE sql STABLE
RETURN CASE WHEN turnlog.mentions(payload, ARRAY['%"compaction"%'])
            THEN turnlog.without_blocks(payload, '{content}', '{type}', 'compaction') END;

-- sql/formats/langchain/traits.sql
-- LangChain's messages: as model_dump, message_to_dict or dumpd gives them. The format is only read.
CREATE FUNCTION turnlog.langchain_traits() RETURNS turnlog.format_traits
LANGUAGE sql IMMUTABLE
RETURN turnlog.define_format();

-- message_to_dict has a message's fields under "data", and dumpd under "kwargs". NULL if they are at its top.
CREATE FUNCTION turnlog.langchain_fields_key(message json) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN CASE WHEN message -> 'content' IS NOT NULL THEN NULL
            WHEN json_typeof(message -> 'data') = 'object' THEN 'data'
            WHEN json_typeof(message -> 'kwargs') = 'object' THEN 'kwargs' END;

CREATE FUNCTION turnlog.langchain_fields_of(message json) RETURNS json
LANGUAGE sql IMMUTABLE
RETURN coalesce(message -> turnlog.langchain_fields_key(message), message);

-- sql/formats/langchain/read.sql
CREATE TYPE turnlog.langchain_fields AS (
    type text, role text, content json, tool_calls json, invalid_tool_calls json, tool_call_id text, status text
);

-- LangChain's own blocks, and the providers' that it passes on.
CREATE FUNCTION turnlog.langchain_media(type text, block json) RETURNS turnlog.media[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    label text := coalesce(block ->> 'mime_type', block #>> '{source,media_type}', 'application/octet-stream');
    words text := CASE WHEN type = 'text-plain' THEN block ->> 'text'
                       WHEN block #>> '{source,type}' = 'text' THEN block #>> '{source,data}' END;
    base64 text := coalesce(block ->> 'base64', block ->> 'data', block #>> '{source,data}');
BEGIN
    IF type = 'input_audio' THEN
        RETURN turnlog.new_audio(block -> type);
    END IF;
    RETURN turnlog.new_media(
        CASE WHEN type IN ('image', 'image_url') THEN 'image' WHEN type = 'audio' THEN 'audio' ELSE 'file' END,
        CASE WHEN words IS NULL THEN coalesce(
            'data:' || label || ';base64,' || base64, block ->> 'url', block #>> '{source,url}',
            block #>> '{image_url,url}', block ->> 'image_url', turnlog.as_url(block #>> '{file,file_data}')) END,
        coalesce(block ->> 'file_id', block #>> '{file,file_id}'), NULL,
        coalesce(block ->> 'filename', block #>> '{extras,filename}', block #>> '{file,filename}', block ->> 'title'),
        words);
END
$$;

-- Any other block is one provider's alone, or repeats what tool_calls has.
CREATE FUNCTION turnlog.langchain_read_content(role text, content json) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    block json;
    type text;
    parts turnlog.part[] := '{}';
BEGIN
    FOREACH block IN ARRAY CASE json_typeof(content) WHEN 'string' THEN ARRAY[content] ELSE turnlog.elements(content) END
    LOOP
        type := CASE WHEN json_typeof(block) = 'string' THEN 'string' ELSE block ->> 'type' END;
        IF type IN ('string', 'text', 'input_text', 'output_text', 'refusal') THEN
            parts := parts || turnlog.new_part(role, 'text', words =>
                CASE type WHEN 'string' THEN block #>> '{}' ELSE coalesce(block ->> 'text', block ->> 'refusal') END);
        ELSIF type IN ('reasoning', 'thinking') AND role = 'assistant' THEN
            parts := parts || turnlog.new_part(role, 'reasoning',
                words => coalesce(block ->> type, block #>> '{summary,0,text}'));
        ELSIF type IN ('image', 'image_url', 'file', 'document', 'text-plain', 'audio', 'input_audio', 'video') THEN
            parts := parts || turnlog.new_part(role, 'media', media => turnlog.langchain_media(type, block));
        ELSIF role = 'assistant' AND 'compaction' IN (type, block #>> '{value,type}') THEN
            parts := parts || turnlog.new_part(role, 'opaque', variant => 'digest', doubtful => true);
        END IF;
    END LOOP;
    RETURN parts;
END
$$;

-- A list with anything but blocks in it is a return value, and is sent as its JSON text.
CREATE FUNCTION turnlog.langchain_read_result(m turnlog.langchain_fields) RETURNS turnlog.part
LANGUAGE plpgsql STABLE AS $$
DECLARE
    inside turnlog.part[];
    output json := m.content;
BEGIN
    IF json_typeof(m.content) = 'array' THEN
        inside := CASE WHEN json_array_length(m.content) <= 10000
                       THEN turnlog.langchain_read_content('tool', m.content) END;
        output := to_json(CASE WHEN cardinality(inside) = json_array_length(m.content)
                               THEN coalesce(turnlog.joined_text(inside), '') ELSE m.content::text END);
    END IF;
    RETURN turnlog.new_part('tool', 'result', output => output, id => coalesce(m.tool_call_id, ''),
        media => turnlog.all_media(coalesce(inside, '{}')), is_error => nullif(m.status = 'error', false));
END
$$;

CREATE FUNCTION turnlog.langchain_read(message json) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    m turnlog.langchain_fields := json_populate_record(NULL::turnlog.langchain_fields, turnlog.langchain_fields_of(message));
    kind text := lower(replace(coalesce(m.type, message ->> 'type'), 'MessageChunk', ''));
    role text := CASE
        WHEN kind = 'human' OR kind = 'chat' AND m.role IN ('user', 'human') THEN 'user'
        WHEN kind = 'system' OR kind = 'chat' AND m.role IN ('system', 'developer') THEN 'system'
        WHEN kind IN ('tool', 'function') THEN 'tool'
        WHEN kind <> 'remove' THEN 'assistant' END; -- a subclass may have any type
    call json;
    parts turnlog.part[];
BEGIN
    IF role IS NULL OR (json_typeof(m.content) IN ('string', 'array')) IS NOT TRUE THEN
        RETURN ARRAY[turnlog.problem_part('assistant',
            'it needs a "type" such as human, ai, system or tool, and a "content" that is a string or a list')];
    ELSIF role = 'tool' THEN
        RETURN ARRAY[turnlog.langchain_read_result(m)];
    END IF;
    parts := turnlog.langchain_read_content(role, m.content);
    IF role = 'assistant' AND coalesce(m.tool_calls, m.invalid_tool_calls) IS NOT NULL THEN
        FOREACH call IN ARRAY turnlog.elements(m.tool_calls) || turnlog.elements(m.invalid_tool_calls) LOOP
            parts := parts || CASE WHEN (call -> 'name')::text LIKE '"_%"'
                THEN turnlog.new_part(role, 'call', words => coalesce(call ->> 'args', '{}'),
                                      id => coalesce(call ->> 'id', ''), name => call ->> 'name')
                ELSE turnlog.nameless_call(call -> 'name') END;
        END LOOP;
    END IF;
    RETURN CASE WHEN cardinality(parts) > 0 THEN parts ELSE ARRAY[turnlog.new_part(role, 'text')] END;
END
$$;

-- sql/formats/langchain/usage.sql
CREATE FUNCTION turnlog.langchain_report(payload json) RETURNS turnlog.usage_report
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    fields json := turnlog.langchain_fields_of(payload);
BEGIN
    RETURN ROW(fields ->> 'id',
               coalesce(fields #>> '{response_metadata,model_name}', fields #>> '{response_metadata,model}'),
               fields -> 'usage_metadata')::turnlog.usage_report;
END
$$;

CREATE FUNCTION turnlog.langchain_tokens(usage json) RETURNS turnlog.token_counts
LANGUAGE sql IMMUTABLE
RETURN ROW(
    turnlog.token_count(usage ->> 'input_tokens'),
    turnlog.token_count(usage ->> 'output_tokens'),
    turnlog.token_count(usage #>> '{input_token_details,cache_read}'),
    turnlog.token_count(usage #>> '{input_token_details,cache_creation}'),
    turnlog.token_count(usage #>> '{output_token_details,reasoning}')
)::turnlog.token_counts;

-- sql/formats/langchain/digests.sql
-- A provider's block is in the content as it came or, among LangChain's standard blocks, as the value of one.
CREATE FUNCTION turnlog.langchain_without_digests(payload json) RETURNS json
LANGUAGE plpgsql STABLE AS $$
DECLARE
    content text[];
    rest json;
BEGIN
    IF turnlog.mentions(payload, ARRAY['%"compaction"%']) THEN
        content := array_remove(ARRAY[turnlog.langchain_fields_key(turnlog.readable(payload)), 'content'], NULL);
        rest := turnlog.without_blocks(payload, content, '{type}', 'compaction');
        rest := coalesce(turnlog.without_blocks(coalesce(rest, payload), content, '{value,type}', 'compaction'), rest);
    END IF;
    RETURN rest;
END
$$;

-- sql/formats/neutral/traits.sql
-- A result in no provider's format: {"call": handle, "output": any JSON, "is_error": boolean}. It is only read.
CREATE FUNCTION turnlog.neutral_traits() RETURNS turnlog.format_traits
LANGUAGE sql IMMUTABLE
RETURN turnlog.define_format();

-- sql/formats/neutral/read.sql
-- An output that is no string is sent as its JSON text.
CREATE FUNCTION turnlog.neutral_read(item json) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    output json := item -> 'output';
BEGIN
    RETURN ARRAY[turnlog.new_part('tool', 'result', id => turnlog.required_string('neutral', item, 'call'),
        output => CASE WHEN json_typeof(output) = 'string' THEN output ELSE to_json(coalesce(output #>> '{}', '')) END,
        is_error => nullif(item ->> 'is_error' = 'true', false))];
END
$$;

-- sql/formats/gemini/traits.sql
CREATE FUNCTION turnlog.gemini_traits() RETURNS turnlog.format_traits
LANGUAGE sql IMMUTABLE
RETURN turnlog.define_format(
    list_key => 'contents', preamble_key => 'systemInstruction', results_may_wait => true, results_together => true,
    joins_replies => true, reuses_ids => true, foreign_id_forbids => '[^a-zA-Z0-9_-]', max_foreign_id => 64,
    name_forbids => '[^a-zA-Z0-9_.:-]|^[^a-zA-Z_]', max_name => 128);

CREATE FUNCTION turnlog.gemini_recognises(source json) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN source ->> 'type' IS NULL AND coalesce(
    source ->> 'parts', source ->> 'candidates', source ->> 'promptFeedback', source ->> 'prompt_feedback') IS NOT NULL;

-- sql/formats/gemini/unwrap.sql
-- Gemini reads every field in camelCase and in snake_case, and its SDK dumps either. NULL for a JSON null too.
CREATE FUNCTION turnlog.gemini_field(source json, camel text, snake text) RETURNS json
LANGUAGE sql IMMUTABLE
RETURN CASE WHEN source ->> camel IS NOT NULL THEN source -> camel
            WHEN source ->> snake IS NOT NULL THEN source -> snake END;

-- A whole response, or a chunk of one.
CREATE FUNCTION turnlog.gemini_is_response(payload json) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN coalesce(payload -> 'candidates', payload -> 'usageMetadata', payload -> 'usage_metadata',
                payload -> 'promptFeedback', payload -> 'prompt_feedback') IS NOT NULL;

-- Without the fields that a dump has as null. What a tool was given or has returned is not Gemini's, and stays whole.
CREATE FUNCTION turnlog.gemini_without_nulls(source json) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF json_typeof(source) NOT IN ('object', 'array') OR source::text COLLATE "C" !~ ':\s*null' THEN
        RETURN source::text;
    ELSIF json_typeof(source) = 'array' THEN
        RETURN (SELECT CASE WHEN bool_and(clean = element::text) THEN source::text
                            ELSE turnlog.as_list(array_agg(clean)) END
                FROM json_array_elements(source) AS element, turnlog.gemini_without_nulls(element) AS clean);
    END IF;
    RETURN (
        SELECT CASE WHEN bool_and(clean = value::text AND clean <> 'null') THEN source::text ELSE concat(
            '{', string_agg(to_json(key)::text || ':' || clean, ',') FILTER (WHERE clean <> 'null'), '}') END
        FROM (SELECT key, value, CASE WHEN key IN ('args', 'response', 'partMetadata', 'part_metadata') THEN value::text
                                      ELSE turnlog.gemini_without_nulls(value) END AS clean
              FROM json_each(source) OFFSET 0) AS fields);
END
$$;

-- The first candidate's content out of a response, or a dumped content without its nulls.
-- A reply that was blocked or cut short may have no content, and then has no item.
CREATE FUNCTION turnlog.gemini_unwrap(payload json) RETURNS text[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    content json;
    clean text;
BEGIN
    IF NOT turnlog.mentions(payload, ARRAY['%null%', '%"candidates"%', '%etadata"%', '%eedback"%', '%"content"%']) THEN
        RETURN NULL;
    ELSIF turnlog.gemini_is_response(payload) THEN
        content := payload #> '{candidates,0,content}';
    ELSIF payload -> 'role' IS NULL AND payload #> '{content,parts}' IS NOT NULL THEN
        content := payload -> 'content'; -- a candidate
    ELSE
        clean := turnlog.gemini_without_nulls(payload);
        RETURN CASE WHEN clean <> payload::text THEN ARRAY[clean] END;
    END IF;
    IF content #> '{parts,0}' IS NULL THEN
        RETURN '{}';
    END IF;
    RETURN ARRAY['{"role":"model","parts":' || turnlog.gemini_without_nulls(content -> 'parts') || '}'];
END
$$;

-- sql/formats/gemini/receive.sql
-- The SDK adds the HTTP headers, which may hold secrets, and a copy of earlier turns, which no redaction would reach.
CREATE FUNCTION turnlog.gemini_without_extras(response json) RETURNS json
LANGUAGE sql STABLE
RETURN turnlog.without_keys(response,
    '{sdkHttpResponse, sdk_http_response, automaticFunctionCallingHistory, automatic_function_calling_history}');

-- The parts of a stream. Pieces of one text are joined, but a part that has anything more, such as a signature, is not.
CREATE FUNCTION turnlog.gemini_streamed_parts(chunks json[]) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        WITH streamed AS (
            SELECT part, row_number() OVER () AS n, CASE
                       WHEN json_typeof(part -> 'text') = 'string' AND turnlog.keys_of(part) <@ '{text,thought}'
                       THEN part ->> 'thought' IS NOT DISTINCT FROM 'true' END AS is_thought
            FROM (SELECT turnlog.gemini_without_nulls(element)::json AS part
                  FROM unnest(chunks) AS chunk,
                       unnest(turnlog.elements(chunk #> '{candidates,0,content,parts}')) AS element
                  WHERE coalesce(chunk #>> '{candidates,0,index}', '0') = '0' OFFSET 0) AS elements
        ), marked AS (
            SELECT *, (is_thought = lag(is_thought) OVER (ORDER BY n)) IS NOT TRUE AS begins FROM streamed
            WHERE is_thought IS NULL OR part ->> 'text' <> ''
        ), joined AS (
            SELECT run, CASE WHEN is_thought IS NULL THEN min(part::text) ELSE concat(
                       '{"text":', to_json(string_agg(part ->> 'text', '' ORDER BY n)),
                       CASE WHEN is_thought THEN ',"thought":true' END, '}') END AS part
            FROM (SELECT *, count(*) FILTER (WHERE begins) OVER (ORDER BY n) AS run FROM marked) AS runs
            GROUP BY run, is_thought
        )
        SELECT concat('[', string_agg(part, ',' ORDER BY run), ']') FROM joined);
END
$$;

-- The response that these chunks add up to. Of any field but the parts, the last value counts: usage is cumulative.
CREATE FUNCTION turnlog.gemini_assembled(chunks json[]) RETURNS json
LANGUAGE plpgsql STABLE AS $$
DECLARE
    candidate json := turnlog.last_values(ARRAY(
        SELECT chunk #> '{candidates,0}' FROM unnest(chunks) AS chunk
        WHERE coalesce(chunk #>> '{candidates,0,index}', '0') = '0'));
BEGIN
    RETURN turnlog.with_keys(turnlog.last_values(chunks), format('{"candidates":[%s]}', turnlog.with_keys(
        candidate, format('{"content":{"role":"model","parts":%s}}', turnlog.gemini_streamed_parts(chunks)))));
END
$$;

-- A list is one stream if it has only responses, and they share an id or at most one of them is finished.
CREATE FUNCTION turnlog.gemini_receive(payload json) RETURNS json
LANGUAGE plpgsql STABLE AS $$
DECLARE
    chunks json[];
BEGIN
    IF NOT turnlog.mentions(payload, ARRAY['%"candidates"%', '%"sdk%']) THEN
        RETURN payload;
    ELSIF json_typeof(payload) <> 'array' THEN
        RETURN turnlog.gemini_without_extras(payload);
    END IF;
    chunks := ARRAY(SELECT json_array_elements(turnlog.readable(payload)));
    IF (SELECT count(*) > 1 AND bool_and(turnlog.gemini_is_response(c)) AND CASE
                   count(DISTINCT turnlog.gemini_field(c, 'responseId', 'response_id')::text)
               WHEN 0 THEN count(turnlog.gemini_field(c #> '{candidates,0}', 'finishReason', 'finish_reason')) <= 1
               WHEN 1 THEN true END
        FROM unnest(chunks) AS c) THEN
        RETURN turnlog.gemini_without_extras(turnlog.gemini_assembled(chunks));
    END IF;
    RETURN turnlog.as_list(ARRAY(SELECT turnlog.gemini_without_extras(m)::text FROM json_array_elements(payload) AS m));
END
$$;

-- sql/formats/gemini/read.sql
CREATE TYPE turnlog.gemini_content AS (role text, parts json, content json);

CREATE TYPE turnlog.gemini_part AS (
    text json, thought text, type json, "thoughtSignature" json, thought_signature json,
    "functionCall" json, function_call json, "functionResponse" json, function_response json,
    "inlineData" json, inline_data json, "fileData" json, file_data json
);

-- A functionCall or a functionResponse.
CREATE TYPE turnlog.gemini_exchange AS (
    id json, name json, args json, response json, parts json, "partialArgs" json, partial_args json
);

-- Only Gemini can fetch from its Files API, from Cloud Storage and from YouTube.
CREATE FUNCTION turnlog.gemini_read_media(role text, raw json) RETURNS turnlog.part
LANGUAGE plpgsql STABLE AS $$
DECLARE
    inline json := turnlog.gemini_field(raw, 'inlineData', 'inline_data');
    source json := coalesce(inline, turnlog.gemini_field(raw, 'fileData', 'file_data'));
    media_type text := turnlog.gemini_field(source, 'mimeType', 'mime_type') #>> '{}';
    url text := turnlog.gemini_field(source, 'fileUri', 'file_uri') #>> '{}';
    is_private boolean := url !~ '^https?:' OR url ~ '^https?://(\w+\.)?(generativelanguage\.|youtube\.com|youtu\.be)';
    type text := substring(coalesce(media_type, turnlog.type_by_name(url)) FROM '^(image|audio|video)/');
BEGIN
    IF inline IS NULL AND coalesce(url, '') = '' THEN
        RETURN turnlog.problem_part(role, 'media needs "inlineData", or "fileData" with a "fileUri"');
    ELSIF inline IS NOT NULL AND (media_type <> '' AND turnlog.is_base64(inline -> 'data')) IS NOT TRUE THEN
        RETURN turnlog.problem_part(role, '"inlineData" needs a "mimeType", and its "data" in base64');
    END IF;
    RETURN turnlog.new_part(role, 'media', raw, media => turnlog.new_media(coalesce(type, 'file'),
        coalesce(turnlog.data_url(media_type, inline ->> 'data'), CASE WHEN NOT is_private THEN url END),
        CASE WHEN is_private THEN url END, 'gemini',
        turnlog.gemini_field(source, 'displayName', 'display_name') #>> '{}'));
END
$$;

-- A response that only wraps a text is that text in other formats. Any other is its JSON.
CREATE FUNCTION turnlog.gemini_read_result(raw json, x turnlog.gemini_exchange) RETURNS turnlog.part
LANGUAGE plpgsql STABLE AS $$
DECLARE
    key text := split_part(left(x.response::text, 30), '"', 2);
    output json := CASE WHEN key IN ('output', 'result', 'content', 'error') THEN x.response -> key END;
    result turnlog.part;
BEGIN
    IF json_typeof(x.response) IS DISTINCT FROM 'object' THEN
        output := to_json(coalesce(x.response #>> '{}', ''));
        raw := NULL;
    ELSIF (json_typeof(output) = 'string' AND CASE
              WHEN octet_length(x.response::text) - octet_length(output::text) - length(key) <= length('{"": }')
              THEN true
              ELSE turnlog.keys_of(x.response) = ARRAY[key] END) IS NOT TRUE THEN
        key := CASE WHEN x.response ->> 'error' NOT IN ('false', '') THEN 'error' END;
        output := to_json(x.response::text);
    END IF;
    result := turnlog.new_part('tool', 'result', raw, output => output, id => nullif(x.id #>> '{}', ''),
        name => x.name #>> '{}', is_error => nullif(key = 'error', false),
        changed => raw IS NULL OR json_typeof(x.id) <> 'string');
    IF x.parts IS NOT NULL THEN
        SELECT array_agg(m.media[1]), min(m.problem), bool_or(m.changed)
        INTO result.media, result.problem, result.doubtful
        FROM unnest(turnlog.elements(x.parts)) AS p, turnlog.gemini_read_media('tool', p) AS m;
    END IF;
    RETURN result;
END
$$;

CREATE FUNCTION turnlog.gemini_read_exchange(role text, raw json, call json, response json) RETURNS turnlog.part
LANGUAGE plpgsql STABLE AS $$
DECLARE
    body json := coalesce(call, response);
    x turnlog.gemini_exchange := json_populate_record(
        NULL::turnlog.gemini_exchange, CASE WHEN json_typeof(body) = 'object' THEN body END);
BEGIN
    IF call IS NOT NULL AND role = 'assistant' AND (x.name::text LIKE '"_%"') IS NOT TRUE THEN
        RETURN turnlog.nameless_call(call -> 'name');
    ELSIF (x.name::text LIKE '"_%"' AND role = CASE WHEN call IS NULL THEN 'user' ELSE 'assistant' END) IS NOT TRUE THEN
        RETURN turnlog.problem_part(role, CASE
            WHEN call IS NULL THEN 'a functionResponse needs a "name", and belongs in a user content'
            ELSE 'a functionCall belongs in a model content' END);
    ELSIF call IS NULL THEN
        RETURN turnlog.gemini_read_result(raw, x);
    ELSIF coalesce(x."partialArgs", x.partial_args) IS NOT NULL THEN
        RETURN turnlog.problem_part(role, 'a functionCall has "partialArgs": join them into "args" first');
    END IF;
    RETURN turnlog.new_part(role, 'call', raw, coalesce(x.args #>> '{}', '{}'), id => nullif(x.id #>> '{}', ''),
        name => x.name #>> '{}', changed => json_typeof(x.args) <> 'object' OR json_typeof(x.id) <> 'string');
END
$$;

CREATE FUNCTION turnlog.gemini_read_part(role text, raw json) RETURNS turnlog.part
LANGUAGE plpgsql STABLE AS $$
DECLARE
    p turnlog.gemini_part := json_populate_record(
        NULL::turnlog.gemini_part, CASE WHEN json_typeof(raw) = 'object' THEN raw END);
    call json := coalesce(p."functionCall", p.function_call);
    response json := coalesce(p."functionResponse", p.function_response);
    kinds int := num_nonnulls(p.text, call, response, p."inlineData", p.inline_data, p."fileData", p.file_data);
    signature json := coalesce(p."thoughtSignature", p.thought_signature);
BEGIN
    IF signature::text <> '""' AND NOT turnlog.is_base64(signature) THEN
        RETURN turnlog.problem_part(role, 'a "thoughtSignature" must be a string of base64');
    ELSIF kinds > 1 OR p.type IS NOT NULL OR json_typeof(raw) <> 'object' OR json_typeof(p.text) <> 'string' THEN
        RETURN turnlog.problem_part(role,
            'each part must be an object with one kind of data, such as a "text" string, and no "type"');
    ELSIF coalesce(call, response) IS NOT NULL THEN
        RETURN turnlog.gemini_read_exchange(role, raw, call, response);
    ELSIF p.text IS NOT NULL THEN
        RETURN turnlog.new_part(role,
            CASE WHEN p.thought = 'true' AND role = 'assistant' THEN 'reasoning' ELSE 'text' END, raw, p.text #>> '{}');
    ELSIF role = 'system' THEN
        RETURN turnlog.problem_part(role, 'a system prompt holds only text parts');
    ELSIF kinds = 1 THEN
        RETURN turnlog.gemini_read_media(role, raw);
    ELSIF turnlog.keys_of(raw) <@ '{thought}' THEN
        RETURN turnlog.void_part(role);
    END IF;
    RETURN turnlog.new_part(role, 'opaque', raw); -- a signature by itself, or what a tool of Google's own did
END
$$;

-- A system message has "parts", or as its "content" a string, a list of parts or a whole systemInstruction.
CREATE FUNCTION turnlog.gemini_prompt_parts(message json) RETURNS json
LANGUAGE sql IMMUTABLE
RETURN coalesce(message -> 'parts', message #> '{content,parts}', CASE json_typeof(message -> 'content')
    WHEN 'string' THEN ('[{"text":' || (message -> 'content')::text || '}]')::json ELSE message -> 'content' END);

CREATE FUNCTION turnlog.gemini_read(content json) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    c turnlog.gemini_content := json_populate_record(NULL::turnlog.gemini_content, content);
    role text := CASE WHEN c.role = 'model' THEN 'assistant' WHEN c.role = 'system' THEN c.role
                      WHEN c.role IS NULL OR c.role IN ('user', 'function', '') THEN 'user' END;
    raw json;
    parts turnlog.part[];
BEGIN
    IF role = 'system' THEN
        c.parts := turnlog.gemini_prompt_parts(content);
    END IF;
    IF role IS NULL OR json_typeof(c.parts) IS DISTINCT FROM 'array' THEN
        RETURN ARRAY[turnlog.problem_part('user',
            'a content needs a list of "parts", and its "role" must be system, user or model')];
    END IF;
    FOREACH raw IN ARRAY turnlog.elements(c.parts) LOOP
        parts := parts || turnlog.gemini_read_part(role, raw);
    END LOOP;
    IF parts IS NULL THEN
        RETURN ARRAY[turnlog.new_part(role, 'text', changed => true)];
    ELSIF role = 'system' THEN
        parts[1].doubtful := true;
    ELSIF c.role IS NULL AND turnlog.keys_of(content) <> '{parts}'
          OR turnlog.has_other_keys(content, c.role, c.parts, length('{"role": "", "parts": }')) THEN
        parts[1].changed := true;
        parts[1].problem := coalesce((parts[1]).problem,
            CASE WHEN coalesce(content ->> 'content', content ->> 'text') <> ''
                 THEN 'only "parts" is read: move all there' END);
    END IF;
    RETURN parts;
END
$$;

-- sql/formats/gemini/arrange.sql
-- All results of a step make one content. So do the model's messages in a row, unless they are Gemini's own and
-- nothing then stands between a call and its result.
CREATE FUNCTION turnlog.gemini_arrange(parts turnlog.part[], at_start boolean, at_end boolean) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    part turnlog.part;
    previous turnlog.part;
    is_calling boolean;
    arranged turnlog.part[] := '{}';
BEGIN
    FOREACH part IN ARRAY parts LOOP
        CONTINUE WHEN part.kind = 'void';
        IF part.role = 'system' THEN
            part := turnlog.as_user_text(part);
        ELSIF part.role = previous.role AND part.role <> 'user' THEN
            part.joins := part.role = 'tool' OR part.message = previous.message OR is_calling AND part.kind <> 'call'
                OR (part.native AND previous.native) IS NOT TRUE;
        END IF;
        is_calling := part.kind = 'call' OR is_calling IS TRUE AND part.role = 'assistant';
        arranged := arranged || part;
        previous := part;
    END LOOP;
    RETURN CASE WHEN at_start THEN turnlog.with_user_first(arranged) ELSE arranged END;
END
$$;

-- sql/formats/gemini/spell.sql
-- NULL if there are no words.
CREATE FUNCTION turnlog.gemini_text(words text) RETURNS text
LANGUAGE sql STABLE
RETURN '{"text":' || to_json(words)::text || '}';

CREATE FUNCTION turnlog.gemini_spell_call(id text, name text, arguments text) RETURNS text
LANGUAGE sql STABLE
RETURN concat('{"functionCall":{', '"id":' || to_json(id)::text || ',', '"name":', to_json(name),
              ',"args":', turnlog.arguments_object(arguments), '}}');

-- Gemini 3 wants a signature on a reply's first call, and documents this stand-in for the calls of other models.
CREATE FUNCTION turnlog.gemini_signed(calls text) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN '{"thoughtSignature":"skip_thought_signature_validator",' || substr(calls, 2);

CREATE FUNCTION turnlog.gemini_spell_result(id text, name text, output text, is_error boolean) RETURNS text
LANGUAGE sql STABLE
RETURN concat('{"functionResponse":{', '"id":' || to_json(id)::text || ',', '"name":', to_json(name),
              ',"response":{"', CASE WHEN is_error THEN 'error' ELSE 'output' END, '":', output, '}}}');

-- NULL if it has no parts.
CREATE FUNCTION turnlog.gemini_spell_message(role text, parts text) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN '{"role":"' || CASE role WHEN 'assistant' THEN 'model' WHEN 'tool' THEN 'user' ELSE role END
    || '","parts":[' || parts || ']}';

CREATE FUNCTION turnlog.gemini_spell_step(role text, words text, calls text, results text) RETURNS text
LANGUAGE sql STABLE
RETURN concat_ws(',',
    turnlog.gemini_spell_message(role, concat_ws(',', turnlog.gemini_text(words), turnlog.gemini_signed(calls))),
    turnlog.gemini_spell_message('tool', results));

-- sql/formats/gemini/write.sql
-- Another provider's file id means nothing here, and Gemini reads no Office document and no GIF.
CREATE FUNCTION turnlog.gemini_write_media(m turnlog.media) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    media_type text := turnlog.media_type(m.url);
BEGIN
    RETURN CASE
        WHEN m.text IS NOT NULL THEN '{"inlineData":{"mimeType":"text/plain","data":"'
            || nullif(turnlog.text_as_base64(m.text), '') || '"}}'
        WHEN media_type ~ ('^(image/(png|jpeg|webp|hei[cf])|video/.*|application/pdf'
                           '|audio/(wav|mp3|mpeg|aiff|aac|ogg|flac|m4a|mp4|opus|webm|l16|alaw|mulaw))$')
            THEN format('{"inlineData":{"mimeType":%s,"data":', to_json(media_type))
                || to_json(turnlog.bare_base64(m.url))::text || '}}'
        WHEN m.url ~ '^https?:' OR m.provider = 'gemini' AND m.file_id IS NOT NULL
            THEN format('{"fileData":{"mimeType":%s,"fileUri":%s}}', to_json(coalesce(
                turnlog.type_by_name(m.name), turnlog.type_by_name(split_part(coalesce(m.url, m.file_id), '?', 1)),
                CASE m.type WHEN 'image' THEN 'image/jpeg' WHEN 'audio' THEN 'audio/mpeg' WHEN 'video' THEN 'video/mp4'
                            ELSE 'application/pdf' END)), to_json(coalesce(m.url, m.file_id)))
    END;
END
$$;

-- One of Gemini's own calls or results under another id or name. All else in it stays, its signature too.
CREATE FUNCTION turnlog.gemini_mended(part turnlog.part, camel text, snake text) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN turnlog.with_keys(part.raw, format('{"%s":%s}', camel, turnlog.with_keys(
        turnlog.gemini_field(part.raw, camel, snake),
        concat('{"name":', to_json(part.name), ',"id":' || to_json(part.id)::text,
               CASE WHEN part.kind = 'call' THEN ',"args":' || turnlog.arguments_object(part.text) END, '}'),
        CASE WHEN part.id IS NULL THEN '{id}' ELSE '{}' END::text[])), ARRAY[snake]);
END
$$;

-- Any part but a call or a result.
CREATE FUNCTION turnlog.gemini_write_other(part turnlog.part) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN CASE
        WHEN part.kind <> 'text' THEN coalesce(part.raw::text, turnlog.gemini_write_media(part.media[1]))
        WHEN part.raw IS NOT NULL THEN turnlog.with_keys(part.raw, turnlog.gemini_text(part.text))
        WHEN part.text <> '' THEN turnlog.gemini_text(part.text)
    END;
END
$$;

-- Newer models refuse anything beside results, and older ones media inside them: both follow in a content of their own.
CREATE FUNCTION turnlog.gemini_write(parts turnlog.part[], original json) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    part turnlog.part;
    previous turnlog.part;
    results text[];
    others text[];
    is_blank boolean := true;
    call text;
    has_called boolean := false;
BEGIN
    FOREACH part IN ARRAY parts LOOP
        CONTINUE WHEN part.kind = 'media' AND part.role = 'system' AND part.raw IS NULL; -- a prompt takes only text
        IF part.raw IS NULL AND part.kind = 'call' THEN
            call := turnlog.gemini_spell_call(part.id, part.name, part.text);
            others := others || CASE WHEN has_called THEN call ELSE turnlog.gemini_signed(call) END;
            has_called := true;
        ELSIF part.raw IS NULL AND part.kind = 'result' THEN
            results := results
                || turnlog.gemini_spell_result(part.id, part.name, turnlog.output_of(part), part.is_error);
            IF part.media IS NOT NULL THEN
                others := others || ARRAY(SELECT turnlog.gemini_write_media(m) FROM unnest(part.media) m);
            END IF;
        ELSIF part.kind = 'result' THEN
            results := results || CASE WHEN part.changed
                THEN turnlog.gemini_mended(part, 'functionResponse', 'function_response') ELSE part.raw::text END;
        ELSIF part.kind = 'call' THEN
            others := others || CASE WHEN part.changed
                THEN turnlog.gemini_mended(part, 'functionCall', 'function_call') ELSE part.raw::text END;
            has_called := true;
        ELSIF turnlog.continues_text(previous, part) THEN
            part.text := previous.text || part.text;
            others[cardinality(others)] := turnlog.gemini_write_other(part);
        ELSE
            others := others || CASE WHEN part.raw IS NULL OR part.changed THEN turnlog.gemini_write_other(part)
                                     ELSE part.raw::text END;
        END IF;
        is_blank := is_blank AND part.kind = 'text' AND part.raw IS NULL AND turnlog.is_blank(part.text);
        previous := part;
    END LOOP;
    IF is_blank THEN
        others := NULL;
    END IF;
    RETURN nullif(concat_ws(',', turnlog.gemini_spell_message('tool', array_to_string(results, ',')),
        turnlog.gemini_spell_message(part.role, coalesce(nullif(array_to_string(others, ','), ''),
            CASE WHEN part.role = 'user' AND results IS NULL THEN turnlog.gemini_text(turnlog.no_text()) END))), '');
END
$$;

-- A whole systemInstruction comes back as it was given. Anything else is joined into one.
CREATE FUNCTION turnlog.gemini_write_preamble(messages json[]) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    first json := turnlog.readable(messages[1]);
BEGIN
    IF cardinality(messages) = 1 THEN
        RETURN CASE WHEN json_typeof(first -> 'content') = 'object' THEN (first -> 'content')::text
                    ELSE '{"parts":' || turnlog.gemini_prompt_parts(first)::text || '}' END;
    END IF;
    RETURN '{"parts":' || turnlog.as_list(ARRAY(
        SELECT json_array_elements(turnlog.gemini_prompt_parts(turnlog.readable(m)))::text
        FROM unnest(messages) m)) || '}';
END
$$;

-- sql/formats/gemini/tools.sql
-- Gemini's own Schema as JSON Schema. It has types in capitals, "nullable", counts as strings, and either case of key.
CREATE FUNCTION turnlog.gemini_json_schema(schema json) RETURNS json
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF json_typeof(schema) IS DISTINCT FROM 'object' THEN
        RETURN schema;
    END IF;
    RETURN (
        SELECT coalesce(json_object_agg(CASE WHEN name IN ('ref', 'defs') THEN '$' || name ELSE name END, CASE
            WHEN name = 'type' AND json_typeof(value) = 'string' THEN CASE WHEN schema ->> 'nullable' = 'true'
                THEN json_build_array(lower(value #>> '{}'), 'null') ELSE lower(value::text)::json END
            WHEN name = 'ref' THEN replace(value::text, '#/defs/', '#/$defs/')::json
            WHEN name IN ('items', 'additionalProperties') THEN turnlog.gemini_json_schema(value)
            WHEN name = 'anyOf'
                THEN to_json(ARRAY(SELECT turnlog.gemini_json_schema(s) FROM unnest(turnlog.elements(value)) s))
            WHEN name IN ('properties', 'defs') AND json_typeof(value) = 'object'
                THEN (SELECT coalesce(json_object_agg(p.key, turnlog.gemini_json_schema(p.value)), '{}')
                      FROM json_each(field.value) p)
            WHEN name ~ '^(min|max)' AND value::text ~ '^"(0|[1-9][0-9]*)"$' THEN (value #>> '{}')::json
            ELSE value END), '{}')
        FROM json_each(schema) AS field,
             concat(split_part(key, '_', 1), initcap(split_part(key, '_', 2) COLLATE "C")) AS name
        WHERE json_typeof(value) <> 'null' AND name NOT IN ('nullable', 'propertyOrdering'));
END
$$;

-- Each entry of the list may declare functions, and may switch on tools of Google's own.
CREATE FUNCTION turnlog.gemini_read_tools(tools json) RETURNS turnlog.tool[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    entry json;
    declarations json;
    read turnlog.tool[];
BEGIN
    FOREACH entry IN ARRAY turnlog.listed_tools('gemini', tools) LOOP
        IF turnlog.keys_of(entry) && '{name, type, function, toolSpec}' THEN
            PERFORM turnlog.refuse_tools('gemini', 'functions go in [{"functionDeclarations": [...]}]');
        END IF;
        declarations := turnlog.gemini_field(entry, 'functionDeclarations', 'function_declarations');
        read := read || ARRAY(
            SELECT turnlog.new_tool('gemini', d, d, coalesce(
                turnlog.gemini_field(d, 'parametersJsonSchema', 'parameters_json_schema'),
                turnlog.gemini_json_schema(d -> 'parameters')))
            FROM unnest(turnlog.listed_tools('gemini', coalesce(declarations, '[]'))) d);
        entry := turnlog.with_keys(entry, '{}',
            turnlog.null_keys(entry) || '{functionDeclarations, function_declarations}');
        IF entry::text <> '{}' THEN
            read := read || turnlog.unportable_tool(entry);
        END IF;
    END LOOP;
    RETURN read;
END
$$;

CREATE FUNCTION turnlog.gemini_write_tools(tools turnlog.tool[], original json) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN coalesce(original::text, (
        SELECT '[' || concat_ws(',',
            '{"functionDeclarations":[' || string_agg(coalesce(t.raw::text, format(
                '{%s,"parametersJsonSchema":%s}', turnlog.name_and_description(t), t.schema)), ',')
                FILTER (WHERE t.name IS NOT NULL) || ']}',
            string_agg(t.raw::text, ',') FILTER (WHERE t.name IS NULL)) || ']'
        FROM unnest(tools) t));
END
$$;

-- sql/formats/gemini/usage.sql
-- The API spells keys in camelCase, and the SDK's dump in snake_case.
CREATE FUNCTION turnlog.gemini_report(payload json) RETURNS turnlog.usage_report
LANGUAGE sql IMMUTABLE
RETURN ROW(
    coalesce(payload ->> 'responseId', payload ->> 'response_id'),
    coalesce(payload ->> 'modelVersion', payload ->> 'model_version'),
    coalesce(payload -> 'usageMetadata', payload -> 'usage_metadata')
)::turnlog.usage_report;

-- The prompt includes the cache, but not what the provider's own tools added. The candidates leave thoughts out.
CREATE FUNCTION turnlog.gemini_tokens(usage json) RETURNS turnlog.token_counts
LANGUAGE sql IMMUTABLE
RETURN ROW(
    turnlog.token_sum(ARRAY[usage],
        'promptTokenCount', 'prompt_token_count', 'toolUsePromptTokenCount', 'tool_use_prompt_token_count'),
    turnlog.token_sum(ARRAY[usage],
        'candidatesTokenCount', 'candidates_token_count', 'thoughtsTokenCount', 'thoughts_token_count'),
    turnlog.token_sum(ARRAY[usage], 'cachedContentTokenCount', 'cached_content_token_count'),
    NULL,
    turnlog.token_sum(ARRAY[usage], 'thoughtsTokenCount', 'thoughts_token_count')
)::turnlog.token_counts;

-- sql/formats/bedrock/traits.sql
CREATE FUNCTION turnlog.bedrock_traits() RETURNS turnlog.format_traits
LANGUAGE sql IMMUTABLE
RETURN turnlog.define_format(
    list_key => 'messages', preamble_key => 'system', tools_key => 'toolConfig',
    results_together => true, alternates => true, reuses_ids => true,
    id_forbids => '[^a-zA-Z0-9_.:-]', foreign_id_forbids => '[^a-zA-Z0-9_-]', max_id => 64, max_cache_marks => 4);

CREATE FUNCTION turnlog.bedrock_recognises(source json) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN source -> 'type' IS NULL AND coalesce(
    source #> '{output,message}', source -> 'toolUse', source -> 'toolResult', source -> 'reasoningContent',
    source -> 'cachePoint', source #> '{image,source}', source #> '{document,source}') IS NOT NULL;

-- sql/formats/bedrock/unwrap.sql
-- A response marks a call with a "type" that requests do not know. boto3 will not send a block that it could not read.
CREATE FUNCTION turnlog.bedrock_clean_block(block json) RETURNS text
LANGUAGE sql STABLE
RETURN CASE
    WHEN block #>> '{toolUse,type}' = 'tool_use'
        THEN '{"toolUse":' || turnlog.with_keys(block -> 'toolUse', '{}', '{type}') || '}'
    WHEN block -> 'SDK_UNKNOWN_MEMBER' IS NULL THEN block::text END;

-- The message in a Converse response.
CREATE FUNCTION turnlog.bedrock_unwrap(payload json) RETURNS text[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    message json := CASE WHEN turnlog.mentions(payload, ARRAY['%"output"%']) THEN payload #> '{output,message}' END;
BEGIN
    IF json_typeof(message) IS DISTINCT FROM 'object' THEN
        RETURN NULL;
    ELSIF turnlog.mentions(message, ARRAY['%"tool_use"%', '%"SDK_UNKNOWN_MEMBER"%']) THEN
        RETURN ARRAY['{"role":"assistant","content":' || turnlog.as_list(ARRAY(
            SELECT turnlog.bedrock_clean_block(b) FROM unnest(turnlog.elements(message -> 'content')) b)) || '}'];
    END IF;
    RETURN ARRAY[message::text];
END
$$;

-- sql/formats/bedrock/marks.sql
-- A cache mark is a block of its own.
CREATE FUNCTION turnlog.bedrock_lifetime(block json) RETURNS int
LANGUAGE sql IMMUTABLE
RETURN CASE WHEN block #>> '{cachePoint,ttl}' = '1h' THEN 3600 WHEN block -> 'cachePoint' IS NOT NULL THEN 300 END;

-- A toolConfig has marks too.
CREATE FUNCTION turnlog.bedrock_list_key(message json) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN CASE WHEN message -> 'content' IS NULL THEN 'tools' ELSE 'content' END;

CREATE FUNCTION turnlog.bedrock_marks(message json) RETURNS int[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF (strpos(message::text, '"cachePoint"') > 0) IS NOT TRUE THEN
        RETURN NULL;
    END IF;
    RETURN nullif(array_remove(ARRAY(
        SELECT turnlog.bedrock_lifetime(b)
        FROM unnest(turnlog.elements(message -> turnlog.bedrock_list_key(message))) b), NULL), '{}');
END
$$;

CREATE FUNCTION turnlog.bedrock_with_marks(message json, lifetimes int[]) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    block json;
    blocks text[] := '{}';
    nth int := 0;
BEGIN
    IF coalesce(turnlog.bedrock_marks(message) = lifetimes, true) THEN
        RETURN message::text;
    END IF;
    FOREACH block IN ARRAY turnlog.elements(message -> turnlog.bedrock_list_key(message)) LOOP
        nth := nth + (block -> 'cachePoint' IS NOT NULL)::int;
        blocks := blocks || CASE
            WHEN block -> 'cachePoint' IS NULL OR lifetimes[nth] >= turnlog.bedrock_lifetime(block) THEN block::text
            WHEN lifetimes[nth] IS NOT NULL THEN '{"cachePoint":{"type":"default"}}' END;
    END LOOP;
    RETURN turnlog.with_keys(message, format('{"%s":%s}', turnlog.bedrock_list_key(message), turnlog.as_list(blocks)));
END
$$;

-- sql/formats/bedrock/media.sql
-- Converse names a format where others name a media type.
CREATE FUNCTION turnlog.bedrock_formats() RETURNS TABLE (kind text, format text, media_type text)
LANGUAGE sql IMMUTABLE
BEGIN ATOMIC
    SELECT 'image', name, turnlog.type_by_name(name) FROM unnest('{png,jpeg,gif,webp}'::text[]) AS name
    UNION ALL
    SELECT 'document', name, turnlog.type_by_name(name)
    FROM unnest('{pdf,csv,doc,docx,xls,xlsx,html,txt,md}'::text[]) AS name
    UNION ALL
    VALUES ('video', 'mp4', 'video/mp4'), ('video', 'webm', 'video/webm'), ('video', 'mpeg', 'video/mpeg'),
           ('video', 'mpg', 'video/mpeg'), ('video', 'mov', 'video/quicktime'), ('video', 'mkv', 'video/x-matroska'),
           ('video', 'flv', 'video/x-flv'), ('video', 'wmv', 'video/x-ms-wmv'), ('video', 'three_gp', 'video/3gpp');
END;

-- A block's one key.
CREATE FUNCTION turnlog.bedrock_key(block text) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN split_part(left(block, 80), '"', 2);

-- An opaque part if the block is not media.
CREATE FUNCTION turnlog.bedrock_read_media(role text, block json) RETURNS turnlog.part
LANGUAGE plpgsql STABLE AS $$
DECLARE
    sort text := turnlog.bedrock_key(block::text);
    body json := block -> sort;
    source json := body -> 'source';
    label text := CASE WHEN sort = 'audio' THEN 'audio/' || (body ->> 'format') ELSE (
        SELECT f.media_type FROM turnlog.bedrock_formats() f WHERE (f.kind, f.format) = (sort, body ->> 'format')) END;
BEGIN
    IF sort NOT IN ('image', 'document', 'video', 'audio') THEN
        RETURN turnlog.new_part(role, 'opaque', block);
    ELSIF label IS NULL AND (sort <> 'document' OR body -> 'format' IS NOT NULL) THEN
        RETURN turnlog.problem_part(role, format('the %s needs a "format" that Converse knows', sort));
    ELSIF num_nonnulls(source -> 'bytes', source -> 's3Location', source -> 'text', source -> 'content') <> 1
          OR source -> 'bytes' IS NOT NULL AND NOT turnlog.is_base64(source -> 'bytes') THEN
        RETURN turnlog.problem_part(role, format('the %s needs one "source": base64 "bytes" or "s3Location"', sort));
    END IF;
    RETURN turnlog.new_part(role, 'media', block, media => turnlog.new_media(
        replace(sort, 'document', 'file'), turnlog.data_url(label, source ->> 'bytes'),
        source #>> '{s3Location,uri}', 'bedrock', body ->> 'name', coalesce(source ->> 'text', (
            SELECT string_agg(b ->> 'text', E'\n') FROM unnest(turnlog.elements(source -> 'content')) b))));
END
$$;

CREATE FUNCTION turnlog.bedrock_is_misnamed(m turnlog.media) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN (m).type = 'file' AND ((m).name COLLATE "C" ~ '^[][\w() -]{1,200}$' AND strpos((m).name, '  ') = 0) IS NOT TRUE;

-- A document's name may be in a request only once. Its place in the log makes it so, and never changes.
CREATE FUNCTION turnlog.bedrock_document_name(name text, part turnlog.part, nth bigint) RETURNS text
LANGUAGE sql STABLE
RETURN concat(
    coalesce(nullif(trim(left(regexp_replace(name COLLATE "C", '[^][\w()-]+', ' ', 'g'), 150)), ''), 'document'),
    ' (', concat_ws('-', turnlog.ref_seq((part).message), (part).ord, nth), ')');

-- One of Bedrock's own blocks, under a name that is free if it is a document.
CREATE FUNCTION turnlog.bedrock_renamed(block json, part turnlog.part, nth bigint) RETURNS text
LANGUAGE sql STABLE AS $$ -- a string, or Citus would see a cycle
    SELECT CASE WHEN block -> 'document' IS NULL OR (part).item_id IS NOT NULL THEN block::text
                ELSE '{"document":' || turnlog.with_keys(block -> 'document', json_build_object(
                    'name', turnlog.bedrock_document_name(block #>> '{document,name}', part, nth))::text) || '}' END
$$;

-- Converse fetches nothing by URL. nth is the place among a result's media.
CREATE FUNCTION turnlog.bedrock_write_media(m turnlog.media, part turnlog.part, nth bigint) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    bytes text := nullif(coalesce(turnlog.text_as_base64(m.text), turnlog.bare_base64(m.url)), '');
    known record;
BEGIN
    SELECT f.kind, f.format INTO known FROM turnlog.bedrock_formats() f
    WHERE f.media_type = turnlog.media_type(m.url) OR f.format = 'txt' AND m.text IS NOT NULL
    ORDER BY f.format = 'txt', f.format LIMIT 1;
    RETURN '{"' || known.kind || '":{"format":"' || known.format || '",'
        || CASE WHEN known.kind = 'document'
                THEN '"name":' || to_json(turnlog.bedrock_document_name(m.name, part, nth))::text || ',' ELSE '' END
        || '"source":{"bytes":' || to_json(bytes)::text || '}}}';
END
$$;

-- sql/formats/bedrock/receive.sql
-- The block that one start and its deltas add up to. A call's input that was cut short stays a string.
CREATE FUNCTION turnlog.bedrock_streamed_block(start json, deltas json[]) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    d record;
BEGIN
    SELECT string_agg(delta ->> 'text', '') AS words, string_agg(delta #>> '{toolUse,input}', '') AS input,
           string_agg(delta #>> '{reasoningContent,text}', '') AS thought,
           string_agg(delta #>> '{reasoningContent,signature}', '') AS signature,
           string_agg(decode(delta #>> '{reasoningContent,redactedContent}', 'base64'), '') AS redacted,
           string_agg(decode(delta #>> '{image,source,bytes}', 'base64'), '') AS image,
           string_agg(delta ->> 'citation', ',') AS citations,
           string_agg(nullif(array_to_string(turnlog.elements(delta -> 'toolResult'), ','), ''), ',') AS output
    INTO d FROM unnest(deltas) AS delta;
    RETURN CASE
        WHEN start -> 'toolUse' IS NOT NULL THEN format('{"toolUse":%s}',
            turnlog.with_keys(start -> 'toolUse', '{"input":' || turnlog.arguments_object(d.input) || '}'))
        WHEN start -> 'toolResult' IS NOT NULL
            THEN format('{"toolResult":%s}',
                turnlog.with_keys(start -> 'toolResult', format('{"content":[%s]}', d.output)))
        WHEN d.image IS NOT NULL THEN format('{"image":%s}',
            turnlog.with_keys(start -> 'image', format('{"source":{"bytes":"%s"}}', turnlog.as_base64(d.image))))
        WHEN d.redacted IS NOT NULL
            THEN format('{"reasoningContent":{"redactedContent":"%s"}}', turnlog.as_base64(d.redacted))
        WHEN coalesce(d.thought, d.signature) IS NOT NULL
            THEN format('{"reasoningContent":{"reasoningText":{"text":%s%s}}}',
                to_json(coalesce(d.thought, '')), ',"signature":' || to_json(d.signature)::text)
        WHEN d.citations IS NOT NULL THEN format('{"citationsContent":{"content":[{"text":%s}],"citations":[%s]}}',
            to_json(coalesce(d.words, '')), d.citations)
        WHEN d.words <> '' THEN format('{"text":%s}', to_json(d.words))
    END;
END
$$;

-- The response that the events of a ConverseStream add up to.
CREATE FUNCTION turnlog.bedrock_assembled(events json[]) RETURNS json
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF (SELECT count(e -> 'messageStart') > 1
               OR bool_or(turnlog.bedrock_key(e::text) !~ '^(message|contentBlock|metadata)')
        FROM unnest(events) AS e) THEN
        PERFORM turnlog.refuse('invalid_input', 'a list of stream events must hold only those of one reply');
    END IF;
    RETURN turnlog.with_keys(
        turnlog.last_values(ARRAY(SELECT coalesce(e -> 'messageStop', e -> 'metadata') FROM unnest(events) AS e)),
        format('{"output":{"message":{"role":"assistant","content":%s}}}', turnlog.as_list(ARRAY(
            SELECT turnlog.bedrock_streamed_block(min(body ->> 'start')::json, array_agg(body -> 'delta' ORDER BY n))
            FROM unnest(events) WITH ORDINALITY AS event (e, n),
                 coalesce(e -> 'contentBlockStart', e -> 'contentBlockDelta') AS body
            WHERE body IS NOT NULL GROUP BY body ->> 'contentBlockIndex' ORDER BY min(n)))));
END
$$;

-- boto3 adds ResponseMetadata, whose HTTP headers may hold secrets.
CREATE FUNCTION turnlog.bedrock_receive(payload json) RETURNS json
LANGUAGE plpgsql STABLE AS $$
DECLARE
    events json;
BEGIN
    IF NOT turnlog.mentions(payload, ARRAY['%"messageStart"%', '%"ResponseMetadata"%']) THEN
        RETURN payload;
    END IF;
    events := coalesce(turnlog.readable(payload) -> 'stream', turnlog.readable(payload));
    IF events #> '{0,messageStart}' IS NOT NULL THEN
        RETURN turnlog.bedrock_assembled(ARRAY(SELECT json_array_elements(events)));
    ELSIF json_typeof(payload) = 'array' THEN
        RETURN turnlog.as_list(ARRAY(
            SELECT turnlog.without_keys(m, '{ResponseMetadata}')::text FROM json_array_elements(payload) AS m));
    END IF;
    RETURN turnlog.without_keys(payload, '{ResponseMetadata}');
END
$$;

-- sql/formats/bedrock/read.sql
CREATE TYPE turnlog.bedrock_message AS (role text, content json);

CREATE TYPE turnlog.bedrock_block AS (
    text json, "toolUse" json, "toolResult" json, "reasoningContent" json, "citationsContent" json, "cachePoint" json,
    type json
);

-- A toolUse or a toolResult.
CREATE TYPE turnlog.bedrock_exchange AS ("toolUseId" json, name json, input json, content json, status text, type text);

-- The name of the one document in a block, which a request may hold only once. NULL if it must get another anyway.
CREATE FUNCTION turnlog.bedrock_item_id(media turnlog.media[]) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT CASE WHEN count(DISTINCT m.name) = count(*) AND NOT bool_or(turnlog.bedrock_is_misnamed(m))
                        THEN 'document ' || min(m.name) END
            FROM unnest(media) m WHERE m.type = 'file');
END
$$;

-- Any other content of a result is a return value that nobody serialised, and is sent as its JSON text.
CREATE FUNCTION turnlog.bedrock_is_block_list(content json) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF json_typeof(content) IS DISTINCT FROM 'array' THEN
        RETURN false;
    END IF;
    RETURN NOT EXISTS (
        SELECT FROM json_array_elements(content) AS block
        WHERE json_typeof(block) <> 'object'
           OR array_to_string(turnlog.keys_of(block), ' ') !~ '^(text|json|image|document|video|searchResult)$');
END
$$;

-- A result that is more than one text. What Converse would refuse in it is mended here.
CREATE FUNCTION turnlog.bedrock_read_output(result turnlog.part, content json) RETURNS turnlog.part
LANGUAGE plpgsql STABLE AS $$
DECLARE
    block json;
    inner_part turnlog.part;
    lines text[];
    blocks text[] := '{}';
BEGIN
    IF NOT turnlog.bedrock_is_block_list(content) THEN
        RETURN turnlog.new_part('tool', 'result', output => to_json(coalesce(content #>> '{}', '')), id => result.id,
            is_error => result.is_error, changed => true);
    END IF;
    FOREACH block IN ARRAY turnlog.elements(content) LOOP
        inner_part := CASE WHEN coalesce(block -> 'text', block -> 'json') IS NULL
                           THEN turnlog.bedrock_read_media('tool', block) END;
        result.media := result.media || inner_part.media;
        result.problem := coalesce(result.problem, inner_part.problem);
        IF inner_part.media IS NULL THEN
            lines := lines || nullif(coalesce(block ->> 'text', block ->> 'json', block #>> '{}'), '');
        END IF;
        IF inner_part.media IS NOT NULL OR block -> 'searchResult' IS NOT NULL
           OR json_typeof(block -> 'json') = 'object' OR (block -> 'text')::text LIKE '"_%"' THEN
            blocks := blocks || block::text;
        ELSE
            blocks := blocks || ('{"text":' || to_json(lines[cardinality(lines)])::text || '}');
            result.changed := true;
        END IF;
    END LOOP;
    result.output := to_json(coalesce(array_to_string(lines, E'\n'), ''));
    IF result.is_error AND array_remove(blocks, NULL) = '{}' THEN
        result.raw := NULL;
        result.changed := true;
    ELSIF result.changed THEN
        result.raw := format('{"toolResult":%s}',
            turnlog.with_keys(result.raw -> 'toolResult', '{"content":' || turnlog.as_list(blocks) || '}'));
    END IF;
    IF result.media IS NOT NULL THEN
        result.item_id := turnlog.bedrock_item_id(result.media);
        result.changed := result.changed
            OR result.item_id IS NULL AND EXISTS (SELECT FROM unnest(result.media) m WHERE m.type = 'file');
    END IF;
    RETURN result;
END
$$;

CREATE FUNCTION turnlog.bedrock_read_exchange(role text, block json, call json, body json) RETURNS turnlog.part
LANGUAGE plpgsql STABLE AS $$
DECLARE
    x turnlog.bedrock_exchange := json_populate_record(
        NULL::turnlog.bedrock_exchange, CASE WHEN json_typeof(body) = 'object' THEN body END);
    id text := coalesce(x."toolUseId" #>> '{}', '');
    lacks_id boolean := json_typeof(x."toolUseId") IS DISTINCT FROM 'string';
    words json;
    result turnlog.part;
BEGIN
    IF call IS NOT NULL AND role = 'assistant' AND x.name::text LIKE '"_%"' THEN
        RETURN turnlog.new_part(role, CASE WHEN x.type = 'server_tool_use' THEN 'opaque' ELSE 'call' END, block,
            coalesce(x.input #>> '{}', '{}'), id => id, name => x.name #>> '{}',
            changed => lacks_id OR json_typeof(x.input) IS DISTINCT FROM 'object');
    ELSIF call IS NOT NULL THEN
        RETURN CASE WHEN role = 'assistant' THEN turnlog.nameless_call(call -> 'name')
                    ELSE turnlog.problem_part(role, 'a toolUse belongs in an assistant message') END;
    ELSIF role = 'system' OR json_typeof(body) <> 'object' OR x.status NOT IN ('success', 'error') THEN
        RETURN turnlog.problem_part(role,
            'a toolResult belongs in a user message, and its "status" is success or error');
    ELSIF role = 'assistant' THEN
        RETURN turnlog.new_part(role, 'hosted_result', block, id => id);
    END IF;
    words := x.content #> '{0,text}';
    result := turnlog.new_part('tool', 'result', block, output => words, id => id,
        is_error => nullif(x.status = 'error', false), changed => lacks_id);
    RETURN CASE WHEN words::text LIKE '"_%"'
                 AND octet_length(x.content::text) - octet_length(words::text) <= length('[{"text": }]')
        THEN result ELSE turnlog.bedrock_read_output(result, x.content) END;
END
$$;

CREATE FUNCTION turnlog.bedrock_read_other(role text, block json, b turnlog.bedrock_block) RETURNS turnlog.part
LANGUAGE plpgsql STABLE AS $$
DECLARE
    thought json := b."reasoningContent";
    part turnlog.part;
BEGIN
    IF thought IS NOT NULL THEN
        IF role <> 'assistant'
           OR num_nonnulls(thought #>> '{reasoningText,text}', thought ->> 'redactedContent') <> 1 THEN
            RETURN turnlog.problem_part(role,
                'reasoningContent belongs in an assistant message, and has "reasoningText" or "redactedContent"');
        END IF;
        RETURN turnlog.new_part(role, 'reasoning', block, thought #>> '{reasoningText,text}',
            signed => coalesce(thought #>> '{reasoningText,signature}', thought ->> 'redactedContent') <> '');
    ELSIF b."citationsContent" IS NOT NULL THEN
        RETURN turnlog.new_part(role, 'text', block, (
            SELECT string_agg(c ->> 'text', '') FROM unnest(turnlog.elements(b."citationsContent" -> 'content')) c));
    ELSIF b."cachePoint" IS NOT NULL THEN
        RETURN turnlog.new_part(role, 'opaque', block, variant => 'cache point');
    ELSIF role = 'system' AND block -> 'guardContent' IS NULL THEN
        RETURN turnlog.problem_part(role, 'a system prompt holds only text, guardContent and cachePoint');
    ELSIF block #>> '{guardContent,text,text}' IS NOT NULL THEN
        RETURN turnlog.new_part(role, 'text', block, block #>> '{guardContent,text,text}');
    END IF;
    part := turnlog.bedrock_read_media(role, block);
    IF part.kind = 'media' THEN
        part.item_id := turnlog.bedrock_item_id(part.media);
        part.changed := role <> 'user' OR (part.media[1]).type = 'file' AND part.item_id IS NULL;
    END IF;
    RETURN part;
END
$$;

CREATE FUNCTION turnlog.bedrock_read_block(role text, block json) RETURNS turnlog.part
LANGUAGE plpgsql STABLE AS $$
DECLARE
    b turnlog.bedrock_block := json_populate_record(
        NULL::turnlog.bedrock_block, CASE WHEN json_typeof(block) = 'object' THEN block END);
    body json := coalesce(b.text, b."toolUse", b."toolResult");
BEGIN
    -- Only a block that is longer than its one known key allows has its keys counted.
    IF (octet_length(block::text) - octet_length(body::text)
        <= CASE WHEN b.text IS NULL THEN length('{"toolResult": }') ELSE length('{"text": }') END) IS NOT TRUE THEN
        IF json_typeof(block) <> 'object' OR b.type IS NOT NULL OR cardinality(turnlog.keys_of(block)) <> 1
           OR turnlog.null_keys(block) <> '{}' THEN
            RETURN turnlog.problem_part(role,
                'each block of content must be an object with one key, such as "text", and no "type"');
        END IF;
    END IF;
    IF b.text IS NULL THEN
        RETURN CASE WHEN body IS NULL THEN turnlog.bedrock_read_other(role, block, b)
                    ELSE turnlog.bedrock_read_exchange(role, block, b."toolUse", body) END;
    ELSIF json_typeof(b.text) <> 'string' THEN
        RETURN turnlog.problem_part(role, 'a block''s "text" must be a string');
    END IF;
    RETURN turnlog.new_part(role, 'text', block, b.text #>> '{}', changed => b.text::text = '""');
END
$$;

-- Marks the blocks that Converse refuses for what stands, or does not stand, beside them.
CREATE FUNCTION turnlog.bedrock_in_company(parts turnlog.part[]) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(
        SELECT CASE
            WHEN p.kind = 'hosted_result' AND first_value(p.kind) OVER (PARTITION BY p.id ORDER BY n) <> 'opaque'
                THEN turnlog.void_part(p.role)
            WHEN p.variant = 'cache point' AND coalesce(lag(p.kind) OVER (ORDER BY n), 'reasoning') = 'reasoning'
              OR p.kind = 'reasoning' AND n = cardinality(parts)
              OR p.kind = 'media' AND (p.media[1]).type = 'file' AND NOT bool_or(p.raw -> 'text' IS NOT NULL) OVER ()
              OR bool_and(p.variant IS NOT NULL OR p.kind = 'text' AND turnlog.is_blank(p.text)) OVER ()
                THEN turnlog.marked_changed(parts[n])
            ELSE parts[n] END
        FROM generate_subscripts(parts, 1) AS n, unnest(parts[n:n]) AS p ORDER BY n);
END
$$;

CREATE FUNCTION turnlog.bedrock_read(message json) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    m turnlog.bedrock_message := json_populate_record(NULL::turnlog.bedrock_message, message);
    block json;
    part turnlog.part;
    is_simple boolean := true;
    parts turnlog.part[];
BEGIN
    IF m.role = 'system' AND json_typeof(m.content) = 'string' THEN
        RETURN ARRAY[turnlog.new_part(m.role, 'text', words => m.content #>> '{}', changed => true)];
    ELSIF (m.role IN ('user', 'assistant', 'system') AND json_typeof(m.content) = 'array') IS NOT TRUE THEN
        RETURN ARRAY[turnlog.problem_part('user',
            '"role" must be system, user or assistant, and "content" a list of blocks')];
    END IF;
    FOREACH block IN ARRAY turnlog.elements(m.content) LOOP
        part := turnlog.bedrock_read_block(m.role, block);
        is_simple := is_simple
            AND (part.kind IN ('call', 'result') OR part.kind = 'text' AND NOT turnlog.is_blank(part.text));
        parts := parts || part;
    END LOOP;
    IF parts IS NULL THEN
        RETURN ARRAY[turnlog.new_part(m.role, 'text', changed => true)];
    ELSIF NOT is_simple THEN
        parts := turnlog.bedrock_in_company(parts);
    END IF;
    IF m.role = 'system' THEN
        parts[1].doubtful := true;
    ELSIF turnlog.has_other_keys(message, m.role, m.content, length('{"role": "", "content": }')) THEN
        parts[1].changed := true;
        RETURN CASE WHEN turnlog.is_foreign('bedrock', message)
            THEN ARRAY[turnlog.problem_part(m.role, 'a message has only "role" and "content"')]
            ELSE turnlog.minding_strays(parts, message) END;
    END IF;
    RETURN parts;
END
$$;

-- sql/formats/bedrock/arrange.sql
-- Neighbours of one side become one message. Two of Bedrock's own stay apart, as some models allow, unless that would
-- part a call from its results, or those from each other.
CREATE FUNCTION turnlog.bedrock_arrange(parts turnlog.part[], at_start boolean, at_end boolean) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    part turnlog.part;
    previous turnlog.part;
    is_calling boolean;
    arranged turnlog.part[] := '{}';
BEGIN
    FOREACH part IN ARRAY parts LOOP
        CONTINUE WHEN part.kind = 'void';
        IF part.role = 'system' THEN
            part := turnlog.as_user_text(part);
            part.native := false;
        END IF;
        IF (part.role = 'assistant') = (previous.role = 'assistant') THEN
            part.joins := part.message = previous.message OR is_calling OR part.kind = 'result'
                OR (part.native AND previous.native) IS NOT TRUE;
        END IF;
        is_calling := part.kind = 'call' OR is_calling IS TRUE AND part.role = 'assistant';
        arranged := arranged || part;
        previous := part;
    END LOOP;
    RETURN CASE WHEN at_start THEN turnlog.with_user_first(arranged) ELSE arranged END;
END
$$;

-- sql/formats/bedrock/spell.sql
-- NULL if there are no words.
CREATE FUNCTION turnlog.bedrock_text(words text) RETURNS text
LANGUAGE sql STABLE
RETURN '{"text":' || to_json(words)::text || '}';

CREATE FUNCTION turnlog.bedrock_spell_call(id text, name text, arguments text) RETURNS text
LANGUAGE sql STABLE
RETURN concat('{"toolUse":{"toolUseId":', to_json(id), ',"name":', to_json(name),
              ',"input":', turnlog.arguments_object(arguments), '}}');

-- No text may be blank, and an error may not be empty. An output that plainly has a word is not decoded to tell.
CREATE FUNCTION turnlog.bedrock_result(id text, output text, is_error boolean, media text) RETURNS text
LANGUAGE sql STABLE
RETURN concat('{"toolResult":{"toolUseId":', to_json(id), ',"content":[', concat_ws(',', CASE
        WHEN ascii(substr(output, 2, 1)) BETWEEN ascii('#') AND ascii('~') AND NOT starts_with(output, '"\')
             OR NOT turnlog.is_blank(output::json #>> '{}') THEN concat('{"text":', output, '}')
        WHEN is_error THEN turnlog.bedrock_text(turnlog.no_text()) END, media),
    ']', CASE WHEN is_error THEN ',"status":"error"' END, '}}');

CREATE FUNCTION turnlog.bedrock_spell_result(id text, name text, output text, is_error boolean) RETURNS text
LANGUAGE sql STABLE
RETURN turnlog.bedrock_result(id, output, is_error, NULL);

-- NULL if it has no blocks.
CREATE FUNCTION turnlog.bedrock_spell_message(role text, blocks text) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN '{"role":"' || replace(role, 'tool', 'user') || '","content":[' || blocks || ']}';

CREATE FUNCTION turnlog.bedrock_spell_step(role text, words text, calls text, results text) RETURNS text
LANGUAGE sql STABLE
RETURN concat_ws(',', turnlog.bedrock_spell_message(role, concat_ws(',', turnlog.bedrock_text(words), calls)),
                 turnlog.bedrock_spell_message('tool', results));

-- sql/formats/bedrock/write.sql
CREATE FUNCTION turnlog.bedrock_write_result(part turnlog.part) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    output text := turnlog.output_of(part);
    blocks text[];
BEGIN
    IF part.raw IS NOT NULL THEN
        RETURN format('{"toolResult":%s}', turnlog.with_keys(part.raw -> 'toolResult', format(
            '{"toolUseId":%s,"content":%s}', to_json(part.id), turnlog.as_list(ARRAY(
                SELECT turnlog.bedrock_renamed(b, part, n)
                FROM json_array_elements(part.raw #> '{toolResult,content}') WITH ORDINALITY AS content (b, n))))));
    ELSIF part.media IS NOT NULL THEN
        blocks := ARRAY(SELECT turnlog.bedrock_write_media(part.media[n], part, n)
                        FROM generate_subscripts(part.media, 1) n);
    END IF;
    RETURN turnlog.bedrock_result(part.id, output, part.is_error, nullif(array_to_string(blocks, ','), ''));
END
$$;

-- Any block that is not sent as stored. NULL if it cannot be sent at all.
CREATE FUNCTION turnlog.bedrock_write_block(part turnlog.part) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF part.kind = 'result' THEN
        RETURN turnlog.bedrock_write_result(part);
    ELSIF part.kind = 'call' THEN
        RETURN turnlog.bedrock_spell_call(part.id, part.name, part.text);
    ELSIF part.kind = 'text' THEN
        RETURN CASE WHEN NOT turnlog.is_blank(part.text) THEN turnlog.bedrock_text(part.text) END;
    ELSIF part.kind = 'media' THEN
        RETURN CASE WHEN part.role = 'user' THEN coalesce(
            turnlog.bedrock_renamed(part.raw, part, NULL), turnlog.bedrock_write_media(part.media[1], part, NULL)) END;
    END IF;
    RETURN part.raw::text;
END
$$;

-- A cache point needs a block before it that is not reasoning, reasoning needs output after it, and a document a text.
CREATE FUNCTION turnlog.bedrock_sendable(blocks text[]) RETURNS text[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    block text;
    keys text[] := '{}';
    kept text[] := '{}';
    through int := 0; -- the last block that is not reasoning
BEGIN
    FOREACH block IN ARRAY blocks LOOP
        CONTINUE WHEN turnlog.bedrock_key(block) = 'cachePoint' AND (keys = '{}' OR through < cardinality(kept));
        keys := keys || turnlog.bedrock_key(block);
        kept := kept || block;
        through := CASE WHEN turnlog.bedrock_key(block) = 'reasoningContent' THEN through ELSE cardinality(kept) END;
    END LOOP;
    RETURN kept[:through] || CASE WHEN 'document' = ANY (keys) AND 'text' <> ALL (keys)
                                  THEN ARRAY[turnlog.bedrock_text(turnlog.no_text())] END;
END
$$;

-- The pieces of another format's reply are one text, because a blank block between two would be refused.
CREATE FUNCTION turnlog.bedrock_write(parts turnlog.part[], original json) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    part turnlog.part;
    previous turnlog.part;
    blocks text[] := '{}';
    is_simple boolean := true;
BEGIN
    FOREACH part IN ARRAY parts LOOP
        IF turnlog.continues_text(previous, part) THEN
            part.text := previous.text || part.text;
            blocks := trim_array(blocks, 1);
        END IF;
        blocks := blocks || CASE
            WHEN part.raw IS NULL OR part.changed OR part.kind = 'text' AND turnlog.is_blank(part.text)
            THEN turnlog.bedrock_write_block(part) ELSE part.raw::text END;
        is_simple := is_simple AND part.kind IN ('text', 'call', 'result');
        previous := part;
    END LOOP;
    IF NOT is_simple THEN
        blocks := turnlog.bedrock_sendable(array_remove(blocks, NULL));
    END IF;
    RETURN turnlog.bedrock_spell_message(part.role, coalesce(nullif(array_to_string(blocks, ','), ''),
        CASE WHEN part.role = 'user' THEN turnlog.bedrock_text(turnlog.no_text()) END));
END
$$;

CREATE FUNCTION turnlog.bedrock_write_preamble(messages json[]) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF cardinality(messages) = 1 THEN
        RETURN turnlog.readable(messages[1]) ->> 'content';
    END IF;
    RETURN turnlog.as_list(ARRAY(
        SELECT json_array_elements(turnlog.readable(m) -> 'content')::text FROM unnest(messages) m));
END
$$;

-- sql/formats/bedrock/tools.sql
-- A whole toolConfig, or only its list.
CREATE FUNCTION turnlog.bedrock_read_tools(tools json) RETURNS turnlog.tool[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(
        SELECT CASE WHEN coalesce(t -> 'systemTool', t -> 'cachePoint') IS NOT NULL THEN turnlog.unportable_tool(t)
                    ELSE turnlog.new_tool('bedrock', t, t -> 'toolSpec', t #> '{toolSpec,inputSchema,json}') END
        FROM unnest(turnlog.listed_tools('bedrock', coalesce(tools -> 'tools', tools))) AS t);
END
$$;

CREATE FUNCTION turnlog.bedrock_write_tools(tools turnlog.tool[], original json) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF json_typeof(original) = 'object' THEN
        RETURN original::text;
    END IF;
    RETURN '{"tools":' || coalesce(original::text, turnlog.as_list(ARRAY(
        SELECT coalesce(t.raw::text,
            format('{"toolSpec":{%s,"inputSchema":{"json":%s}}}', turnlog.name_and_description(t), t.schema))
        FROM unnest(tools) t))) || '}';
END
$$;

-- sql/formats/bedrock/usage.sql
-- A response does not name its model, and has no id. boto3 adds that of its request, which append does not keep.
CREATE FUNCTION turnlog.bedrock_report(payload json) RETURNS turnlog.usage_report
LANGUAGE sql IMMUTABLE
RETURN ROW(payload #>> '{ResponseMetadata,RequestId}', NULL, payload -> 'usage')::turnlog.usage_report;

-- inputTokens leaves the cache out.
CREATE FUNCTION turnlog.bedrock_tokens(usage json) RETURNS turnlog.token_counts
LANGUAGE sql IMMUTABLE
RETURN ROW(
    turnlog.token_sum(ARRAY[usage], 'inputTokens', 'cacheReadInputTokens', 'cacheWriteInputTokens'),
    turnlog.token_count(usage ->> 'outputTokens'),
    turnlog.token_count(usage ->> 'cacheReadInputTokens'),
    turnlog.token_count(usage ->> 'cacheWriteInputTokens'),
    NULL
)::turnlog.token_counts;

-- sql/formats/pydantic_ai/traits.sql
-- A ModelRequest or a ModelResponse, as Pydantic AI's ModelMessagesTypeAdapter dumps it. It is only read.
CREATE FUNCTION turnlog.pydantic_ai_traits() RETURNS turnlog.format_traits
LANGUAGE sql IMMUTABLE
RETURN turnlog.define_format();

CREATE FUNCTION turnlog.pydantic_ai_recognises(source json) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN (source ->> 'kind' IN ('request', 'response') AND json_typeof(source -> 'parts') = 'array') IS TRUE;

-- sql/formats/pydantic_ai/read.sql
CREATE TYPE turnlog.pydantic_ai_message AS (kind text, parts json);

CREATE TYPE turnlog.pydantic_ai_fields AS (
    part_kind text, content json, tool_name text, tool_call_id text, args json, outcome text, transcript text
);

-- NULL if the value is no image or file. Inline bytes are in base64's URL alphabet, which no provider takes.
CREATE FUNCTION turnlog.pydantic_ai_media(value json) RETURNS turnlog.media[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    kind text := value ->> 'kind';
    type text := substring(concat(kind, ' ', value ->> 'media_type') FROM '\m(image|audio)[-/]');
BEGIN
    RETURN CASE
        WHEN kind IN ('image-url', 'audio-url', 'video-url', 'document-url') AND value ->> 'url' IS NOT NULL
            THEN turnlog.new_media(coalesce(type, 'file'), value ->> 'url', NULL, NULL)
        WHEN kind = 'binary' AND value ->> 'data' IS NOT NULL THEN turnlog.new_media(coalesce(type, 'file'),
            concat('data:', value ->> 'media_type', ';base64,', replace(replace(value ->> 'data', '-', '+'), '_', '/')),
            NULL, NULL)
        WHEN kind = 'uploaded-file' AND value ->> 'file_id' IS NOT NULL
            THEN turnlog.new_media(coalesce(type, 'file'), NULL, value ->> 'file_id', value ->> 'provider_name')
    END;
END
$$;

-- A string, a file, or a list of either.
CREATE FUNCTION turnlog.pydantic_ai_read_content(role text, content json) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    value json;
    media turnlog.media[];
    parts turnlog.part[];
BEGIN
    IF json_typeof(content) = 'string' THEN
        RETURN ARRAY[turnlog.new_part(role, 'text', words => content #>> '{}')];
    ELSIF coalesce(json_typeof(content), '') NOT IN ('array', 'object') THEN
        RETURN ARRAY[turnlog.problem_part(role, 'a part''s "content" must be a string or a list')];
    END IF;
    FOREACH value IN ARRAY CASE json_typeof(content) WHEN 'array' THEN turnlog.elements(content) ELSE ARRAY[content] END
    LOOP
        media := turnlog.pydantic_ai_media(value);
        IF media IS NOT NULL THEN
            parts := parts || turnlog.new_part(role, 'media', media => media);
        ELSIF json_typeof(coalesce(value -> 'content', value)) = 'string' THEN
            parts := parts || turnlog.new_part(role, 'text', words => coalesce(value -> 'content', value) #>> '{}');
        END IF;
    END LOOP;
    RETURN parts;
END
$$;

-- Files are taken out of a return value. What is left is sent as its JSON text, unless it is one string.
CREATE FUNCTION turnlog.pydantic_ai_read_result(p turnlog.pydantic_ai_fields) RETURNS turnlog.part
LANGUAGE plpgsql STABLE AS $$
DECLARE
    result turnlog.part := turnlog.new_part('tool', 'result', output => p.content, id => p.tool_call_id,
        name => p.tool_name, is_error => nullif(p.part_kind = 'retry-prompt' OR p.outcome <> 'success', false));
    value json;
    media turnlog.media[];
    rest text[];
BEGIN
    IF json_typeof(p.content) = 'string' THEN
        RETURN result;
    ELSIF turnlog.mentions(p.content, '{%media_type%}') THEN
        FOR value IN SELECT json_array_elements(
            CASE json_typeof(p.content) WHEN 'array' THEN p.content ELSE json_build_array(p.content) END)
        LOOP
            media := turnlog.pydantic_ai_media(value);
            result.media := result.media || media;
            rest := rest || CASE WHEN media IS NULL THEN ARRAY[value::text] END;
        END LOOP;
    END IF;
    IF result.media IS NOT NULL THEN
        p.content := CASE WHEN cardinality(rest) > 1 THEN turnlog.as_list(rest) ELSE rest[1] END;
    END IF;
    result.output := to_json(coalesce(p.content #>> '{}', ''));
    RETURN result;
END
$$;

-- Only Pydantic AI can use what is left out: a provider's own tools.
CREATE FUNCTION turnlog.pydantic_ai_read_response(sources turnlog.pydantic_ai_fields[]) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    p turnlog.pydantic_ai_fields;
    parts turnlog.part[];
BEGIN
    FOREACH p IN ARRAY sources LOOP
        IF p.part_kind = 'tool-call' THEN
            parts := parts || CASE WHEN p.tool_name <> '' THEN turnlog.new_part('assistant', 'call',
                    words => coalesce(nullif(p.args #>> '{}', ''), '{}'), id => p.tool_call_id, name => p.tool_name)
                ELSE turnlog.void_part('assistant') END;
        ELSIF p.part_kind IN ('text', 'file') THEN
            parts := parts || turnlog.pydantic_ai_read_content('assistant', p.content);
        ELSIF p.part_kind = 'thinking' THEN
            parts := parts || turnlog.new_part('assistant', 'reasoning', words => p.content #>> '{}');
        ELSIF p.part_kind = 'speech' THEN
            parts := parts || turnlog.new_part('assistant', 'text', words => p.transcript);
        ELSIF p.part_kind = 'compaction' THEN
            parts := parts || turnlog.new_part('assistant', 'opaque', variant => 'digest', doubtful => true);
        END IF;
    END LOOP;
    RETURN coalesce(parts, ARRAY[turnlog.void_part('assistant')]);
END
$$;

-- A message has one role. So what is for the model alone is read only from a request that has no question or result.
-- Feedback on a reply may quote that reply, so it has a user's authority, though no user sees it.
CREATE FUNCTION turnlog.pydantic_ai_read_request(sources turnlog.pydantic_ai_fields[]) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    p turnlog.pydantic_ai_fields;
    results turnlog.part[];
    asked turnlog.part[];
    unseen turnlog.part[] := ARRAY[turnlog.void_part('system')];
BEGIN
    FOREACH p IN ARRAY sources LOOP
        IF p.part_kind = 'user-prompt' THEN
            asked := asked || coalesce(turnlog.pydantic_ai_read_content('user', p.content),
                                       ARRAY[turnlog.new_part('user', 'text')]);
        ELSIF p.part_kind = 'tool-return' OR p.part_kind = 'retry-prompt' AND p.tool_name IS NOT NULL THEN
            results := results || turnlog.pydantic_ai_read_result(p);
        ELSIF p.part_kind = 'speech' THEN
            asked := asked || turnlog.new_part('user', 'text', words => p.transcript);
        ELSIF p.part_kind = 'system-prompt' THEN
            unseen := unseen || turnlog.pydantic_ai_read_content('system', p.content);
        ELSIF p.part_kind IN ('retry-prompt', 'retry-feedback') THEN
            unseen := unseen || turnlog.new_part('user', 'text', words => p.content #>> '{}');
        END IF;
    END LOOP;
    RETURN coalesce(results || asked, unseen);
END
$$;

CREATE FUNCTION turnlog.pydantic_ai_read(item json) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    m turnlog.pydantic_ai_message := json_populate_record(NULL::turnlog.pydantic_ai_message, item);
    source json;
    p turnlog.pydantic_ai_fields;
    sources turnlog.pydantic_ai_fields[] := '{}';
BEGIN
    IF (m.kind IN ('request', 'response') AND json_typeof(m.parts) = 'array') IS NOT TRUE THEN
        RETURN ARRAY[turnlog.problem_part('assistant', 'it needs a "kind" of request or response, and "parts"')];
    END IF;
    FOREACH source IN ARRAY turnlog.elements(m.parts) LOOP
        p := CASE WHEN json_typeof(source) = 'object'
                  THEN json_populate_record(NULL::turnlog.pydantic_ai_fields, source) END;
        IF p.part_kind IS NULL THEN
            RETURN ARRAY[turnlog.problem_part('assistant', 'each of "parts" must be an object with a "part_kind"')];
        END IF;
        sources := sources || p;
    END LOOP;
    RETURN CASE m.kind WHEN 'request' THEN turnlog.pydantic_ai_read_request(sources)
                       ELSE turnlog.pydantic_ai_read_response(sources) END;
END
$$;

-- sql/formats/pydantic_ai/usage.sql
CREATE FUNCTION turnlog.pydantic_ai_report(payload json) RETURNS turnlog.usage_report
LANGUAGE sql IMMUTABLE
RETURN ROW(payload ->> 'provider_response_id', payload ->> 'model_name', payload -> 'usage')::turnlog.usage_report;

CREATE FUNCTION turnlog.pydantic_ai_tokens(usage json) RETURNS turnlog.token_counts
LANGUAGE sql IMMUTABLE
RETURN ROW(
    turnlog.token_count(usage ->> 'input_tokens'),
    turnlog.token_count(usage ->> 'output_tokens'),
    turnlog.token_count(usage ->> 'cache_read_tokens'),
    turnlog.token_count(usage ->> 'cache_write_tokens'),
    turnlog.token_count(usage ->> 'output_reasoning_tokens')
)::turnlog.token_counts;

-- sql/formats/pydantic_ai/digests.sql
CREATE FUNCTION turnlog.pydantic_ai_without_digests(payload json) RETURNS json
LANGUAGE sql STABLE
RETURN CASE WHEN turnlog.mentions(payload, ARRAY['%"compaction"%'])
            THEN turnlog.without_blocks(payload, '{parts}', '{part_kind}', 'compaction') END;

-- sql/formats/dispatch.sql
-- The only place where the rest of the schema meets a format. A format is a folder with a function NAME_traits.
-- For each hook below, this makes turnlog.HOOK(format, ...), which calls NAME_HOOK(...) if the folder has one.
DO $$
DECLARE
    formats text[] := ARRAY(
        SELECT left(p.proname, -length('_traits')) FROM pg_proc p
        WHERE p.pronamespace = 'turnlog'::regnamespace AND p.proname LIKE '%\_traits' ORDER BY p.proname);
    hook record;
BEGIN
    FOR hook IN
        SELECT * FROM (VALUES
            -- See traits.sql.
            ('traits', '', 'turnlog.format_traits', 'IMMUTABLE', 'NULL'),
            -- Whether this message or block is plainly the format's, to tell a caller who named another.
            ('recognises', 'source json', 'boolean', 'STABLE', 'false'),
            -- What append stores: one response for the chunks of a stream, and nothing of the HTTP exchange.
            ('receive', 'payload json', 'json', 'STABLE', 'payload'),
            -- The request items inside an SDK's response. NULL if the payload is a request item already.
            ('unwrap', 'payload json', 'text[]', 'STABLE', 'NULL'),
            -- One item as parts: at least one.
            ('read', 'item json', 'turnlog.part[]', 'STABLE', 'NULL'),
            -- The format's own rules, for neighbouring steps whose calls all have their results.
            ('arrange', 'parts turnlog.part[], at_start boolean, at_end boolean', 'turnlog.part[]', 'STABLE', 'parts'),
            -- The parts of one message as items joined by commas, or NULL. original is as in turnlog.part.
            ('write', 'parts turnlog.part[], original json', 'text', 'STABLE', 'NULL'),
            -- Another format's call; its result, whose output is a JSON string; and a whole step, from its words and
            -- its spelled calls and results, each joined by commas or NULL. These are single expressions, which
            -- context/translate.sql inlines. write is built on them.
            ('spell_call', 'id text, name text, arguments text', 'text', 'STABLE', 'NULL'),
            ('spell_result', 'id text, name text, output text, is_error boolean', 'text', 'STABLE', 'NULL'),
            ('spell_step', 'role text, words text, calls text, results text', 'text', 'STABLE', 'NULL'),
            -- The value under preamble_key, from the system messages that write has made.
            ('write_preamble', 'messages json[]', 'text', 'STABLE', 'NULL'),
            -- What a whole response says of its cost, and the counts in that report's usage. See usage.sql.
            ('report', 'payload json', 'turnlog.usage_report', 'STABLE', 'NULL'),
            ('tokens', 'usage json', 'turnlog.token_counts', 'STABLE', 'NULL'),
            -- Tool definitions as a request has them, and back. original is what was read, if it can be sent as it is.
            ('read_tools', 'tools json', 'turnlog.tool[]', 'STABLE', 'NULL'),
            ('write_tools', 'tools turnlog.tool[], original json', 'text', 'STABLE', 'NULL'),
            -- The payload without the provider's own summaries, or NULL if it has none. See context/digests.sql.
            ('without_digests', 'payload json', 'json', 'STABLE', 'NULL'),
            -- The lifetime in seconds of each cache mark in an item, or NULL.
            ('marks', 'item json', 'int[]', 'STABLE', 'NULL'),
            -- The item with its nth cache mark at the nth lifetime, and without it where that is NULL.
            ('with_marks', 'item json, lifetimes int[]', 'text', 'STABLE', 'NULL')
        ) AS hooks (name, parameters, result, volatility, fallback)
    LOOP
        EXECUTE format(
            'CREATE FUNCTION turnlog.%s(%s) RETURNS %s LANGUAGE sql %s RETURN CASE format %s ELSE %s END',
            hook.name, concat_ws(', ', 'format text', nullif(hook.parameters, '')), hook.result, hook.volatility,
            (SELECT string_agg(format('WHEN %L THEN turnlog.%I(%s)', name, name || '_' || hook.name,
                                      regexp_replace(hook.parameters, '(\w+) [^,]+', '\1', 'g')), ' ')
             FROM unnest(formats) AS name WHERE to_regproc(format('turnlog.%s_%s', name, hook.name)) IS NOT NULL),
            hook.fallback);
    END LOOP;
    EXECUTE format('CREATE FUNCTION turnlog.formats() RETURNS text[] LANGUAGE sql IMMUTABLE RETURN %L::text[]',
        formats);
    EXECUTE format('CREATE FUNCTION turnlog.default_format() RETURNS text LANGUAGE sql IMMUTABLE RETURN %L',
        (SELECT name FROM unnest(formats) AS name WHERE (turnlog.traits(name)).is_default));
END
$$;

-- sql/formats/read_message.sql
-- What admission and projection need to know of one message event. All of it can be computed again.
-- A flag is true or NULL, because the log keeps some as they are, and project_message counts others with num_nonnulls.
CREATE TYPE turnlog.reading AS (
    role         text,
    text         text,    -- sanitised. NULL if the message makes no transcript row
    plain        boolean,
    flawed       boolean, -- even its own format may not be able to take it as stored
    wire         text,
    parts        turnlog.part[],
    has_calls    boolean,
    has_results  boolean,
    has_item_ids boolean,
    signed       boolean,
    pauses       boolean, -- a tool of the provider's own is still running
    stranded     boolean, -- it ends in reasoning, which needs the output that comes next
    marks        int[],
    gist         text,    -- see gist.sql. A plain message needs none
    excerpts     int4range[],
    media        int,     -- images and files
    inline_bytes int,     -- their base64
    attachments  json,
    interactions json,
    problem      text,    -- the first that any part has
    digest       text     -- of a provider's own summary: 'digest' or 'restart'. See context/digests.sql
);

-- Of a plain message, which has a user's or an assistant's string and nothing else: its role. Else NULL.
-- It compares what is left of the text without that string, which is under 50 bytes even with some spacing.
CREATE FUNCTION turnlog.plain_role(message json, content json) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN CASE CASE WHEN json_typeof(content) = 'string' AND octet_length(message::text) - octet_length(content::text) < 50
                 THEN translate(replace(message::text, content::text, ''), E' \n\t\r', '') END
    WHEN '{"role":"user","content":}' THEN 'user'
    WHEN '{"role":"assistant","content":}' THEN 'assistant'
    WHEN '{"content":,"role":"user"}' THEN 'user'
    WHEN '{"content":,"role":"assistant"}' THEN 'assistant'
END;

-- The items of a stored message: its wire if it has one, else its data.
CREATE FUNCTION turnlog.items_of(data json, wire text) RETURNS json[]
LANGUAGE sql STABLE
RETURN CASE WHEN wire IS NULL THEN ARRAY[data] ELSE turnlog.elements(('[' || wire || ']')::json) END;

CREATE FUNCTION turnlog.read_items(format text, items json[]) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF cardinality(items) = 0 THEN
        RETURN ARRAY[turnlog.void_part('assistant')];
    END IF;
    RETURN ARRAY(SELECT unnest(turnlog.read(format, item)) FROM unnest(items) AS item);
END
$$;

-- Once the message has a seq, what it holds inline has a handle for turnlog.attachment.
CREATE FUNCTION turnlog.attachments_of(parts turnlog.part[], seq int DEFAULT NULL) RETURNS json
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        SELECT json_strip_nulls(json_agg(json_build_object(
            'type', m.type, 'name', m.name, 'media_type', turnlog.media_type(m.url), 'file_id', m.file_id,
            'url', CASE WHEN NOT starts_with(lower(left(m.url, 5)), 'data:') THEN m.url END,
            'handle', CASE WHEN turnlog.is_inline(m.url, m.text) THEN seq || '.' || m.ordinality END)))
        FROM unnest(turnlog.all_media(parts)) WITH ORDINALITY m);
END
$$;

-- A list that meta gave is the caller's, and stays as it is.
CREATE FUNCTION turnlog.with_handles(said turnlog.reading, seq int) RETURNS json
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF said.parts IS NULL OR said.attachments::text IS DISTINCT FROM turnlog.attachments_of(said.parts)::text THEN
        RETURN said.attachments;
    END IF;
    RETURN turnlog.attachments_of(said.parts, seq);
END
$$;

-- The length of the base64 in these media. Given a text, only of those that it holds, in either alphabet.
CREATE FUNCTION turnlog.inline_bytes(media turnlog.media[], within text) RETURNS int
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN (SELECT coalesce(sum(octet_length(m.url) - comma), 0)
            FROM unnest(media) m, strpos(left(m.url, 200), ',') AS comma,
                 substr(m.url, comma + 1, 60) AS beginning -- less than a line
            WHERE starts_with(m.url, 'data:')
              AND (within IS NULL OR strpos(within, beginning) > 0
                   OR strpos(within, turnlog.standard_base64(beginning)) > 0));
END
$$;

-- What trace_events.bytes holds.
CREATE FUNCTION turnlog.message_bytes(data json, wire text, inline_bytes int) RETURNS int
LANGUAGE sql IMMUTABLE
RETURN octet_length(coalesce(wire, data::text)) - coalesce(inline_bytes, 0);

-- What a message's parts add up to.
CREATE FUNCTION turnlog.read_parts(format text, parts turnlog.part[]) RETURNS turnlog.reading
LANGUAGE plpgsql STABLE AS $$
DECLARE
    said turnlog.reading;
    part turnlog.part;
    speaks boolean;
BEGIN
    IF cardinality(parts) > 10001 THEN -- a reply may have one for its text besides its calls
        PERFORM turnlog.refuse_many_blocks();
    END IF;
    said.parts := parts;
    FOREACH part IN ARRAY parts LOOP
        IF said.role IS NULL OR said.role = 'user' THEN -- results make a message a tool's, whatever else it has
            said.role := part.role;
        END IF;
        IF part.changed OR part.doubtful THEN
            said.flawed := true;
            said.pauses := said.pauses OR part.kind = 'hosted_call' OR part.caller IS NOT NULL;
            said.problem := coalesce(said.problem, part.problem);
            IF part.variant IN ('digest', 'restart') THEN
                said.digest := greatest(said.digest, part.variant);
                said.signed := true;
            END IF;
        END IF;
        IF part.item_id IS NOT NULL THEN
            said.has_item_ids := true;
        END IF;
        IF part.media IS NOT NULL THEN
            said.media := coalesce(said.media, 0) + cardinality(part.media);
            said.inline_bytes := coalesce(said.inline_bytes, 0) + turnlog.inline_bytes(part.media, NULL);
        END IF;
        IF part.kind = 'result' THEN
            said.has_results := true;
            IF turnlog.is_alias(part.id) THEN
                said.flawed := true;
            END IF;
        ELSIF part.kind = 'call' THEN
            said.has_calls := true;
            IF turnlog.is_misnamed(part.id, part.name, turnlog.traits(format)) THEN
                said.flawed := true;
            END IF;
        ELSIF part.text IS NOT NULL AND part.kind = 'text' OR part.kind = 'media' THEN
            speaks := true;
        ELSIF part.signed THEN
            said.signed := true;
        END IF;
    END LOOP;
    IF part.kind = 'reasoning' AND part.raw IS NOT NULL THEN
        said.stranded := true;
    END IF;
    IF speaks AND said.role <> 'system' OR said.role = 'user' THEN
        said.text := coalesce(turnlog.joined_text(parts), '');
        said.attachments := CASE WHEN said.media IS NOT NULL THEN turnlog.attachments_of(parts) END;
        said.flawed := said.flawed OR nullif(said.role = 'tool', false);
    END IF;
    RETURN said;
END
$$;

CREATE FUNCTION turnlog.is_misnamed(id text, name text, rules turnlog.format_traits) RETURNS boolean
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN turnlog.breaks_rule(id, rules.id_forbids, rules.max_id)
        OR turnlog.breaks_rule(name, rules.name_forbids, rules.max_name);
END
$$;

-- Text that the transcript will not hold as it is, or that some format refuses: blank, or ending in whitespace.
CREATE FUNCTION turnlog.is_untidy(words text) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN words COLLATE "C" ~ ('^$|[' || turnlog.whitespace() || ']$|' || turnlog.control_characters());

-- Applies meta's audience, attachments and interactions. A message for the model alone makes no transcript row.
CREATE FUNCTION turnlog.with_meta(said turnlog.reading, meta json) RETURNS turnlog.reading
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    IF meta ->> 'audience' = 'model' THEN
        -- A reply may be what a context begins with.
        said.flawed := nullif(
            said.flawed OR said.role = 'assistant' OR said.plain AND turnlog.is_untidy(said.text), false);
        said.role := CASE WHEN said.role = 'tool' THEN 'tool' ELSE 'system' END;
        said.text := NULL;
    ELSIF said.text IS NOT NULL THEN
        said.attachments := coalesce(
            CASE WHEN meta ->> 'attachments' <> '[]' THEN meta -> 'attachments' END, said.attachments);
        said.interactions := CASE WHEN meta ->> 'interactions' <> '[]' THEN meta -> 'interactions' END;
    END IF;
    RETURN said;
END
$$;

-- was_unreadable: the payload has a NUL or a lone surrogate. Only a user makes a row of a blank message.
CREATE FUNCTION turnlog.tidied(said turnlog.reading, was_unreadable boolean) RETURNS turnlog.reading
LANGUAGE plpgsql STABLE AS $$
DECLARE
    shown text := turnlog.sanitised(said.text);
BEGIN
    said.flawed := nullif(said.flawed OR was_unreadable OR shown <> said.text
        OR said.plain AND (said.role = 'assistant' OR turnlog.is_blank(shown)), false);
    said.text := CASE
        WHEN said.role = 'user' OR NOT turnlog.is_blank(shown) THEN shown
        WHEN coalesce(said.attachments, said.interactions) IS NOT NULL THEN shown END;
    RETURN said;
END
$$;

-- A plain message as a reading, which needs no format. NULL for any other.
CREATE FUNCTION turnlog.read_plain(message json) RETURNS turnlog.reading
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    content json := message -> 'content';
    said turnlog.reading;
BEGIN
    said.role := turnlog.plain_role(message, content);
    IF said.role IS NULL THEN
        RETURN NULL;
    END IF;
    said.plain := true;
    said.text := content #>> '{}';
    RETURN said;
END
$$;

-- Reasoning with an id needs the id of the item after it. For items that come one by one, is_misplaced sees to that.
CREATE FUNCTION turnlog.strands_reasoning(parts turnlog.part[]) RETURNS boolean
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    part turnlog.part;
    needs_id boolean;
BEGIN
    FOREACH part IN ARRAY parts LOOP
        IF needs_id AND part.item_id IS NULL THEN
            RETURN true;
        END IF;
        needs_id := part.kind = 'reasoning' AND part.item_id IS NOT NULL;
    END LOOP;
    RETURN NULL;
END
$$;

-- Reads a message by its format's rules. Its wire is what an SDK's response holds, less any cache marks.
CREATE FUNCTION turnlog.read_in_format(format text, readable json) RETURNS turnlog.reading
LANGUAGE plpgsql STABLE AS $$
DECLARE
    items json[] := turnlog.unwrap(format, readable)::json[];
    marks int[] := turnlog.marks(format, readable);
    said turnlog.reading;
BEGIN
    IF marks IS NOT NULL THEN
        items := ARRAY[turnlog.with_marks(format, coalesce(items[1], readable), '{}')::json];
    ELSIF items IS NULL THEN
        RETURN turnlog.read_parts(format, turnlog.read(format, readable));
    END IF;
    IF cardinality(items) = 1 THEN
        said := coalesce(turnlog.read_plain(items[1]), turnlog.read_parts(format, turnlog.read(format, items[1])));
    ELSE
        said := turnlog.read_parts(format, turnlog.read_items(format, items));
        said.flawed := said.flawed OR turnlog.strands_reasoning(said.parts);
    END IF;
    said.wire := array_to_string(items, ',');
    said.marks := marks;
    RETURN said;
END
$$;

CREATE FUNCTION turnlog.read_message(format text, data json, meta json) RETURNS turnlog.reading
LANGUAGE plpgsql STABLE AS $$
DECLARE
    is_unreadable boolean;
    said turnlog.reading;
BEGIN
    IF turnlog.has_escapes(data::text) THEN
        is_unreadable := turnlog.readable(data)::text <> data::text;
        data := turnlog.readable(data);
    END IF;
    said := coalesce(turnlog.read_plain(data), turnlog.read_in_format(format, data));
    IF meta IS NOT NULL THEN
        said := turnlog.with_meta(said, turnlog.readable(meta));
    END IF;
    IF is_unreadable OR turnlog.is_untidy(said.text) THEN
        said := turnlog.tidied(said, is_unreadable);
    END IF;
    IF said.plain IS NULL THEN
        RETURN turnlog.with_gist(said, coalesce(said.wire, data::text));
    END IF;
    RETURN said;
END
$$;

-- sql/formats/gist.sql
-- What another format gets of a message is noted while it is read for admission, so that translating it parses nothing.
-- Its gist is one of these, or NULL if there is more to it, such as an image or a second text:
--
--   text             one text, which the transcript has
--   text and calls   that, and then calls
--   exchange         only calls, or only results
--   nothing          a reply that has only what stays in its own format, such as reasoning
--
-- Its excerpts say where its request form spells each call's arguments, or each result's output.
-- turnlog.calls keeps them.

-- Each search goes through the rest of the message, so one that is both wide and large gets no gist.
CREATE FUNCTION turnlog.is_cheap_to_search(parts int, bytes int) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN (parts - 1)::bigint * bytes < 20000000;

-- The reading with its gist and its excerpts, or unchanged if any part does not fit a gist.
CREATE FUNCTION turnlog.with_gist(said turnlog.reading, request_form text) RETURNS turnlog.reading
LANGUAGE plpgsql STABLE AS $$
DECLARE
    source bytea := convert_to(request_form, 'UTF8');
    part turnlog.part;
    found_at int4range := '[0,1)';
    excerpts int4range[];
    has_text boolean := false;
BEGIN
    FOREACH part IN ARRAY said.parts LOOP
        IF part.kind = (CASE said.role WHEN 'assistant' THEN 'call' ELSE 'result' END)
           AND part.variant IS NULL AND part.media IS NULL
           AND turnlog.is_cheap_to_search(cardinality(said.parts), length(source)) THEN
            found_at := coalesce(
                turnlog.find_verbatim(source, upper(found_at), coalesce(part.output, to_json(part.text))::text),
                turnlog.find_otherwise(source, upper(found_at), coalesce(part.output #>> '{}', part.text)));
            IF found_at IS NULL THEN
                RETURN said;
            END IF;
            excerpts := excerpts || found_at;
        ELSIF part.kind = 'text' AND part.role = said.role AND said.role IN ('user', 'assistant')
              AND NOT has_text AND excerpts IS NULL AND NOT turnlog.is_blank(part.text) THEN
            has_text := true;
        ELSIF said.role <> 'assistant' OR part.kind = 'call' OR turnlog.is_portable(part) THEN
            RETURN said;
        END IF;
    END LOOP;
    said.gist := CASE WHEN excerpts IS NULL THEN CASE WHEN has_text THEN 'text' ELSE 'nothing' END
                      WHEN has_text THEN 'text and calls' ELSE 'exchange' END;
    said.excerpts := excerpts;
    RETURN said;
END
$$;

-- sql/projection/lines.sql
-- How events make the transcript. The trigger, rebuild and verify all fold next_line over the log.

-- The transcript's own columns, to which a DBA may have added others.
CREATE VIEW turnlog.lines AS
SELECT task_id, position, seq, turn_id, tenant, kind, role, status, created_at,
       message_seq, message_type, content, attachments, interactions, delivery_status, ending
FROM turnlog.transcript;

CREATE FUNCTION turnlog.is_visible(status text) RETURNS boolean
LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN status IN ('complete', 'streaming', 'interrupted', 'notice');

-- Where a message's text goes: first in the turn that it opens, else in the row that it takes over, else in a new one.
CREATE FUNCTION turnlog.own_position(role text, turn_no int, seq int, row_position bigint) RETURNS bigint
LANGUAGE sql IMMUTABLE
RETURN CASE WHEN role = 'user' THEN turnlog.position_of(turn_no)
            ELSE coalesce(row_position, turnlog.position_of(turn_no, seq)) END;

-- The rows that an event may make or change: a message's own, a failure's notice, and the one that it was stamped with.
CREATE FUNCTION turnlog.touched_rows(role text, turn_no int, seq int, row_position bigint, ending text)
RETURNS bigint[]
LANGUAGE sql IMMUTABLE
RETURN array_remove(ARRAY[row_position, nullif(
    CASE WHEN role IS NOT NULL OR ending = 'failed'
         THEN turnlog.own_position(role, turn_no, seq, CASE WHEN role IS NOT NULL THEN row_position END) END,
    row_position)], NULL);

CREATE FUNCTION turnlog.message_line(e turnlog.trace_events, said turnlog.reading) RETURNS turnlog.lines
LANGUAGE sql STABLE AS $$ -- a string, or Citus would see a cycle
SELECT ROW(
    (e).task_id, turnlog.own_position((e).role, (e).turn_no, (e).seq, (e).row_position), (e).seq,
    (e).turn_id, (e).tenant,
    CASE WHEN (e).role = 'user' THEN 'opener' ELSE 'message' END,
    CASE WHEN (e).role = 'assistant' THEN 'assistant' ELSE 'user' END,
    'complete', (e).created_at, (e).seq, (e).message_type, (said).text,
    CASE WHEN (said).attachments IS NOT NULL THEN turnlog.with_handles(said, (e).seq) END, (said).interactions,
    CASE WHEN (e).role = 'user' THEN (e).delivery END, NULL
)::turnlog.lines
$$;

-- A row that no message makes: a stream, or a failure's notice.
CREATE FUNCTION turnlog.bare_line(e turnlog.trace_events, at_position bigint) RETURNS turnlog.lines
LANGUAGE sql IMMUTABLE
RETURN ROW(
    (e).task_id, at_position, (e).seq, (e).turn_id, (e).tenant,
    CASE WHEN (e).ending = 'failed' THEN 'notice' ELSE 'message' END, 'assistant',
    CASE WHEN (e).ending = 'failed' THEN 'notice' ELSE 'streaming' END, (e).created_at, NULL, NULL,
    CASE WHEN (e).ending = 'failed' THEN 'Task execution failed.' END, NULL, NULL, NULL, NULL
)::turnlog.lines;

-- A row after an event has given it a new status. A stream that has stopped holds its text, joined once and for all.
CREATE FUNCTION turnlog.with_status(line turnlog.lines, e turnlog.trace_events) RETURNS turnlog.lines
LANGUAGE plpgsql STABLE AS $$
BEGIN
    line.status := e.row_status;
    line.message_type := coalesce(e.message_type, line.message_type);
    IF line.status = 'streaming' OR NOT turnlog.is_visible(line.status) THEN
        line.content := NULL;
        line.attachments := NULL;
        line.interactions := NULL;
    ELSIF line.message_seq IS NULL THEN
        line.content := turnlog.stream_text(e.task_id, line.seq, e.seq);
    END IF;
    RETURN line;
END
$$;

-- One of its touched_rows after one event. line is NULL if there is no such row yet, and so may the result be.
CREATE FUNCTION turnlog.next_line(line turnlog.lines, at_position bigint, e turnlog.trace_events, said turnlog.reading)
RETURNS turnlog.lines
LANGUAGE plpgsql STABLE AS $$
DECLARE
    stream turnlog.lines := line; -- a message that completes one keeps its seq and its time
BEGIN
    IF e.role IS NULL THEN
        line := CASE WHEN line.position IS NULL THEN turnlog.bare_line(e, at_position) ELSE line END;
    ELSIF at_position = turnlog.own_position(e.role, e.turn_no, e.seq, e.row_position)
          AND (said.text IS NOT NULL OR e.role = 'user' OR e.row_position IS NOT NULL) THEN
        line := turnlog.message_line(e, said);
        line.seq := coalesce(stream.seq, line.seq);
        line.created_at := coalesce(stream.created_at, line.created_at);
    END IF;
    IF at_position = e.row_position AND e.row_status IS NOT NULL THEN
        line := turnlog.with_status(line, e);
    END IF;
    RETURN line;
END
$$;

CREATE FUNCTION turnlog.add_line(line turnlog.lines) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO turnlog.transcript
        (task_id, position, seq, turn_id, tenant, kind, role, status, created_at,
         message_seq, message_type, content, attachments, interactions, delivery_status, ending)
    VALUES (line.*);
    RETURN true;
END
$$;

CREATE FUNCTION turnlog.project_lines(e turnlog.trace_events, said turnlog.reading) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    at_position bigint;
    before turnlog.lines;
    line turnlog.lines;
BEGIN
    FOREACH at_position IN ARRAY turnlog.touched_rows(e.role, e.turn_no, e.seq, e.row_position, e.ending) LOOP
        before := turnlog.line_at(e.task_id, at_position);
        line := turnlog.next_line(before, at_position, e, said);
        IF before.position IS NULL THEN
            PERFORM turnlog.add_line(line);
        ELSE
            UPDATE turnlog.transcript t
            SET (status, message_seq, message_type, content, attachments, interactions) =
                (line.status, line.message_seq, line.message_type, line.content, line.attachments, line.interactions)
            WHERE t.task_id = e.task_id AND t.position = at_position;
        END IF;
    END LOOP;
    RETURN true;
END
$$;

-- sql/admission/lookups.sql
CREATE FUNCTION turnlog.event_at(task text, at_seq int) RETURNS turnlog.trace_events
LANGUAGE plpgsql STABLE AS $$
DECLARE
    event turnlog.trace_events;
BEGIN
    SELECT e.* INTO event FROM turnlog.trace_events e WHERE e.task_id = task AND e.seq = at_seq;
    RETURN event;
END
$$;

CREATE FUNCTION turnlog.last_seq(task text) RETURNS int
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN coalesce((SELECT e.seq FROM turnlog.trace_events e WHERE e.task_id = task ORDER BY e.seq DESC LIMIT 1), 0);
END
$$;

-- What placing a message needs to know of an earlier event.
CREATE TYPE turnlog.neighbour AS (seq int, step bigint, role text, continues boolean);

-- The message that a turn ends with, in the order in which the model reads it.
CREATE FUNCTION turnlog.last_message(task text, in_turn int) RETURNS turnlog.neighbour
LANGUAGE plpgsql STABLE AS $$
DECLARE
    last turnlog.neighbour;
BEGIN
    SELECT e.seq, e.step, e.role, e.continues INTO last FROM turnlog.trace_events e
    WHERE e.task_id = task AND e.step >= turnlog.position_of(in_turn) AND e.step < turnlog.position_of(in_turn + 1)
      AND e.role IS NOT NULL
    ORDER BY e.step DESC, e.seq DESC LIMIT 1;
    RETURN last;
END
$$;

CREATE FUNCTION turnlog.line_at(task text, at_position bigint) RETURNS turnlog.lines
LANGUAGE plpgsql STABLE AS $$
DECLARE
    line turnlog.lines;
BEGIN
    SELECT t.* INTO line FROM turnlog.lines t WHERE t.task_id = task AND t.position = at_position;
    RETURN line;
END
$$;

-- The turn's last assistant row, if it is a stream that no message has completed.
CREATE FUNCTION turnlog.last_stream(task text, in_turn int) RETURNS turnlog.lines
LANGUAGE plpgsql STABLE AS $$
DECLARE
    line turnlog.lines;
BEGIN
    SELECT t.* INTO line FROM turnlog.lines t
    WHERE t.task_id = task
      AND t.position > turnlog.position_of(in_turn) AND t.position < turnlog.position_of(in_turn + 1)
      AND t.role = 'assistant'
    ORDER BY t.position DESC LIMIT 1;
    RETURN CASE WHEN line.message_seq IS NULL AND line.kind = 'message' THEN line END;
END
$$;

-- sql/admission/find_turn.sql
-- The turn with this number. With NULL, the task's latest, even if that has been rewound.
CREATE FUNCTION turnlog.turn_at(task text, number int) RETURNS turnlog.turns
LANGUAGE plpgsql STABLE AS $$
DECLARE
    turn turnlog.turns;
BEGIN
    SELECT t.* INTO turn FROM turnlog.turns t
    WHERE t.task_id = task AND t.turn_no <= coalesce(number, 2147483647) ORDER BY t.turn_no DESC LIMIT 1;
    RETURN turn;
END
$$;

-- NULL if there is none. A turn is found through its opener's row, and turn 0, which has none, is always "~0".
CREATE FUNCTION turnlog.turn_named(task text, name text) RETURNS turnlog.turns
LANGUAGE plpgsql STABLE AS $$
DECLARE
    opener bigint := 0;
BEGIN
    IF name <> '~0' THEN
        SELECT t.position INTO opener FROM turnlog.transcript t
        WHERE t.task_id = task AND t.role = 'user' AND t.turn_id BETWEEN name AND name AND t.kind <> 'message'
        ORDER BY t.turn_id;
    END IF;
    RETURN CASE WHEN name IS NOT NULL AND opener IS NOT NULL THEN turnlog.turn_at(task, turnlog.turn_of(opener)) END;
END
$$;

CREATE FUNCTION turnlog.required_turn(task text, name text) RETURNS turnlog.turns
LANGUAGE plpgsql STABLE AS $$
DECLARE
    turn turnlog.turns := turnlog.turn_named(task, name);
BEGIN
    IF name IS NULL THEN
        PERFORM turnlog.refuse('invalid_input', 'this event must name its turn');
    ELSIF turn.task_id IS NULL THEN
        PERFORM turnlog.refuse('not_found', format('task %s has no turn %s', task, left(name, 512)));
    END IF;
    RETURN turn;
END
$$;

CREATE FUNCTION turnlog.is_rewound(turn_no int, hidden int8multirange) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN turnlog.position_of(turn_no) <@ hidden;

-- Whether an event changes which line of turns is shown; see chat/versions.sql. This is no line of the transcript.
CREATE FUNCTION turnlog.changes_line(event_type text) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN event_type IN ('rewound', 'switched');

-- What is hidden after such an event: of the positions that it covers, the shown are hidden and the hidden are shown.
CREATE FUNCTION turnlog.flipped(hidden int8multirange, covers int8multirange) RETURNS int8multirange
LANGUAGE sql IMMUTABLE
RETURN (hidden - covers) + (covers - hidden);

-- The number of the last turn, up to this one, that has not been rewound.
CREATE FUNCTION turnlog.last_standing(turn_no int, hidden int8multirange) RETURNS int
LANGUAGE sql IMMUTABLE
RETURN turnlog.turn_of(upper(turnlog.whole_turns(0, turn_no) - hidden) - 1);

-- The turn that an event is meant for: the one it names, else its attempt's, else the claimed one, else the latest.
CREATE FUNCTION turnlog.meant_turn(task text, name text, attempt int, live_turn int) RETURNS turnlog.turns
LANGUAGE plpgsql STABLE AS $$
DECLARE
    turn turnlog.turns := turnlog.turn_at(task, live_turn);
BEGIN
    IF name <> turn.turn_id THEN
        RETURN turnlog.required_turn(task, name);
    ELSIF name IS NULL AND attempt <> coalesce(turn.attempt, 0) THEN
        RETURN turnlog.turn_at(task, coalesce((turnlog.event_at(task, attempt)).turn_no, turn.turn_no));
    END IF;
    RETURN turn;
END
$$;

-- The same for an event that is no reply. If it names no turn, it passes over those that have been rewound.
CREATE FUNCTION turnlog.standing_turn(task text, name text, attempt int, head turnlog.task_heads) RETURNS turnlog.turns
LANGUAGE plpgsql STABLE AS $$
DECLARE
    turn turnlog.turns := turnlog.meant_turn(task, name, attempt, head.live_turn);
BEGIN
    IF name IS NULL AND attempt IS NULL AND turnlog.is_rewound(turn.turn_no, head.hidden) THEN
        RETURN turnlog.turn_at(task, turnlog.last_standing(turn.turn_no, head.hidden));
    END IF;
    RETURN turn;
END
$$;

-- The same for a reply or a delta. After a rewind, one that names no turn is late, and stays with the rewound turn,
-- which refuses it. After a switch, the line that is shown goes on.
CREATE FUNCTION turnlog.replied_turn(task text, name text, attempt int, head turnlog.task_heads) RETURNS turnlog.turns
LANGUAGE sql STABLE AS $$ -- a string, or Citus would see a cycle
    SELECT CASE WHEN (head).switched_seq IS NULL THEN turnlog.meant_turn(task, name, attempt, (head).live_turn)
                ELSE turnlog.standing_turn(task, name, attempt, head) END
$$;

-- The same for an ending or a move. If it names no turn, it also passes over those that no worker has begun.
CREATE FUNCTION turnlog.begun_turn(task text, name text, attempt int, head turnlog.task_heads) RETURNS turnlog.turns
LANGUAGE plpgsql STABLE AS $$
DECLARE
    turn turnlog.turns := turnlog.standing_turn(task, name, attempt, head);
BEGIN
    WHILE name IS NULL AND attempt IS NULL AND turn.delivery_status = 'pending' LOOP
        turn := turnlog.turn_at(task, turn.follows);
        IF turn.turn_no = 0 THEN
            PERFORM turnlog.refuse('wrong_state',
                format('no turn of task %s has begun: name the pending one by its turn_id', task));
        END IF;
    END LOOP;
    RETURN turn;
END
$$;

-- sql/projection/turns.sql
-- How events make and move turns. The trigger, rebuild and verify all fold these over the log.

CREATE FUNCTION turnlog.turn_zero(task text) RETURNS turnlog.turns
LANGUAGE sql IMMUTABLE
RETURN ROW(0, 0, NULL, task, '~0', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL)::turnlog.turns;

CREATE FUNCTION turnlog.opened_turn(e turnlog.trace_events, hidden int8multirange) RETURNS turnlog.turns
LANGUAGE sql IMMUTABLE
RETURN ROW((e).turn_no, (e).seq, turnlog.last_standing((e).turn_no - 1, hidden), (e).task_id, (e).turn_id, NULL, NULL,
           (e).delivery, (e).due_at, NULL, NULL, NULL, NULL)::turnlog.turns;

-- A turn after an event that moves its delivery or ends it. A rewind cancels a turn that a worker is still to finish.
CREATE FUNCTION turnlog.moved_turn(turn turnlog.turns, e turnlog.trace_events) RETURNS turnlog.turns
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    IF turnlog.changes_line(e.event_type) THEN
        e.delivery := 'cancelled';
        e.ending := 'cancelled';
    ELSIF e.event_type = 'delivery_claimed' THEN
        turn.attempt := e.seq;
        turn.worker := turnlog.sanitised(turnlog.readable(e.data) ->> 'worker');
        turn.claims := coalesce(turn.claims, 0) + 1;
        turn.lapses := coalesce(turn.lapses, 0);
    ELSIF e.event_type = 'delivery_expired' THEN
        turn.lapses := turn.lapses + 1;
    END IF;
    IF e.delivery = 'pending' OR e.event_type = 'delivery_expired' AND e.ending IS NOT NULL THEN
        turn.attempt := NULL;
        turn.worker := NULL;
    END IF;
    turn.moved_seq := CASE WHEN e.event_type = 'delivery_renewed' THEN turn.moved_seq ELSE e.seq END;
    turn.delivery_status := e.delivery;
    turn.due_at := e.due_at;
    turn.ending := e.ending;
    RETURN turn;
END
$$;

CREATE FUNCTION turnlog.add_turn(turn turnlog.turns) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO turnlog.turns VALUES (turn.*);
    RETURN true;
END
$$;

-- Moves a turn, and shows that on the message that opened it.
CREATE FUNCTION turnlog.move_turn(before turnlog.turns, e turnlog.trace_events) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    turn turnlog.turns := turnlog.moved_turn(before, e);
BEGIN
    UPDATE turnlog.turns t
    SET (ending, moved_seq, delivery_status, due_at, attempt, worker, claims, lapses) =
        (turn.ending, turn.moved_seq, turn.delivery_status, turn.due_at, turn.attempt, turn.worker, turn.claims,
         turn.lapses)
    WHERE t.task_id = turn.task_id AND t.turn_no = turn.turn_no;
    IF turn.moved_seq = e.seq THEN
        UPDATE turnlog.transcript t SET delivery_status = turn.delivery_status, ending = turn.ending
        WHERE t.task_id = turn.task_id AND t.position = turnlog.position_of(turn.turn_no);
    END IF;
    RETURN true;
END
$$;

-- sql/projection/calls.sql
-- What a message adds to turnlog.calls and turnlog.wire_ids. The trigger, rebuild and verify share these.

CREATE FUNCTION turnlog.calls_of(e turnlog.trace_events, said turnlog.reading) RETURNS turnlog.calls[]
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    part turnlog.part;
    part_no int := 0;
    calls turnlog.calls[] := '{}';
BEGIN
    FOREACH part IN ARRAY said.parts LOOP
        part_no := part_no + 1;
        CONTINUE WHEN part.kind <> 'call';
        calls := calls || ROW(e.step, turnlog.id_key(part.id), e.seq, cardinality(calls) + 1, part_no, e.attempt,
            NULL, NULL, said.pauses, cardinality(calls) + 1 = ANY (e.reused), e.task_id, part.id,
            left(turnlog.sanitised(part.name), 256), part.variant, said.excerpts[cardinality(calls) + 1], NULL,
            NULL, NULL, NULL)::turnlog.calls;
    END LOOP;
    RETURN calls;
END
$$;

CREATE TYPE turnlog.answer AS (ref bigint, is_error boolean, output int4range);

-- The calls that a message closes.
CREATE FUNCTION turnlog.answers_of(answers bigint[], said turnlog.reading) RETURNS turnlog.answer[]
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    part turnlog.part;
    nth int := 0;
    closed turnlog.answer[] := '{}';
BEGIN
    FOREACH part IN ARRAY said.parts LOOP
        CONTINUE WHEN part.kind <> 'result';
        nth := nth + 1;
        IF answers[nth] IS NOT NULL AND part.pending IS NOT TRUE THEN
            closed := closed || ROW(answers[nth], part.is_error, said.excerpts[nth])::turnlog.answer;
        END IF;
    END LOOP;
    RETURN closed;
END
$$;

CREATE FUNCTION turnlog.ids_of(e turnlog.trace_events, parts turnlog.part[]) RETURNS turnlog.wire_ids[]
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    part turnlog.part;
    ids turnlog.wire_ids[] := '{}';
BEGIN
    FOREACH part IN ARRAY parts LOOP
        IF part.item_id IS NOT NULL THEN
            ids := ids || ROW(e.task_id, turnlog.id_key(part.item_id), e.seq, e.step)::turnlog.wire_ids;
        END IF;
    END LOOP;
    RETURN ids;
END
$$;

CREATE FUNCTION turnlog.project_calls(e turnlog.trace_events, said turnlog.reading) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    call turnlog.calls;
    answer turnlog.answer;
    item turnlog.wire_ids;
BEGIN
    IF said.has_calls THEN
        FOREACH call IN ARRAY turnlog.calls_of(e, said) LOOP
            INSERT INTO turnlog.calls VALUES (call.*);
        END LOOP;
    END IF;
    IF e.answers IS NOT NULL THEN
        FOREACH answer IN ARRAY turnlog.answers_of(e.answers, said) LOOP
            UPDATE turnlog.calls c SET result_seq = e.seq, is_error = answer.is_error, output = answer.output
            WHERE c.task_id = e.task_id AND c.seq = turnlog.ref_seq(answer.ref) AND c.nth = turnlog.ref_nth(answer.ref);
        END LOOP;
    END IF;
    IF said.has_item_ids THEN
        FOREACH item IN ARRAY turnlog.ids_of(e, said.parts) LOOP
            INSERT INTO turnlog.wire_ids VALUES (item.*) ON CONFLICT DO NOTHING;
        END LOOP;
    END IF;
    RETURN true;
END
$$;

-- What the events that move calls have made of each. The trigger asks it of one event, and a replay of them all.
CREATE FUNCTION turnlog.call_moves(events turnlog.trace_events[])
RETURNS TABLE (ref bigint, asked_seq int, approved_seq int, dispatched_seq int)
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN QUERY
    SELECT moved, max(e.seq) FILTER (WHERE e.event_type = 'approval_requested'),
           max(e.seq) FILTER (WHERE e.event_type = 'call_approved'),
           max(e.seq) FILTER (WHERE e.event_type IN ('call_dispatched', 'delivery_dispatched'))
    FROM unnest(events) e, unnest(e.answers) AS moved GROUP BY moved;
END
$$;

CREATE FUNCTION turnlog.move_calls(e turnlog.trace_events) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    move record;
BEGIN
    FOR move IN SELECT * FROM turnlog.call_moves(ARRAY[e]) LOOP
        UPDATE turnlog.calls c
        SET asked_seq = coalesce(move.asked_seq, c.asked_seq),
            approved_seq = coalesce(move.approved_seq, c.approved_seq),
            dispatched_seq = coalesce(move.dispatched_seq, c.dispatched_seq)
        WHERE c.task_id = e.task_id AND c.seq = turnlog.ref_seq(move.ref) AND c.nth = turnlog.ref_nth(move.ref);
    END LOOP;
END
$$;

-- A hidden message's ids are free again, and the calls that it answered are open again.
CREATE FUNCTION turnlog.forget_calls(hidden turnlog.trace_events) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    one bigint;
    item turnlog.wire_ids;
BEGIN
    DELETE FROM turnlog.calls c WHERE c.task_id = hidden.task_id AND c.seq = hidden.seq;
    FOREACH one IN ARRAY coalesce(hidden.answers, '{}') LOOP
        UPDATE turnlog.calls c SET result_seq = NULL, is_error = NULL, output = NULL
        WHERE c.task_id = hidden.task_id AND c.seq = turnlog.ref_seq(one) AND c.nth = turnlog.ref_nth(one)
          AND c.result_seq = hidden.seq;
    END LOOP;
    FOREACH item IN ARRAY turnlog.ids_of(hidden, coalesce((turnlog.reading_of(hidden)).parts, '{}')) LOOP
        DELETE FROM turnlog.wire_ids w WHERE w.task_id = hidden.task_id AND w.key = item.key AND w.seq = hidden.seq;
    END LOOP;
END
$$;

-- sql/projection/repairs.sql
-- Why a step cannot simply be sent as stored. A step with an open call has no row here: turnlog.calls says so.
--
--   flawed     a message that its own format may refuse, alone or beside its neighbours
--   instruction  the same, of a message for the model alone
--   stranded   a message that ends in reasoning, until the output that it led to arrives
--   guest      a result for this step stands in a later one; see pair_results
--   stream     streamed text, until a message completes it
--   failure    the model gets a line in place of the user's notice
--   marks      a message with cache marks, which only the newest few keep
--   digest, restart   a provider's own summary of all before it; see context/digests.sql
--   retracted, redacted, discarded   the message, stream or notice is hidden

CREATE FUNCTION turnlog.hides(reason text) RETURNS boolean
LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN reason IN ('retracted', 'redacted', 'discarded');

-- The cheap test before is_misplaced. It passes over the two commonest messages: one that begins a step after turn 0,
-- and a lone result for the first call of the message that began its step.
CREATE FUNCTION turnlog.may_be_misplaced(step bigint, seq int, answers bigint[], has_results boolean) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN CASE WHEN has_results THEN answers IS DISTINCT FROM ARRAY[turnlog.call_ref(turnlog.slot_of(step), 1)]
            ELSE step < turnlog.position_of(1) OR turnlog.slot_of(step) <> seq END;

-- Whether a message that is sound in itself is out of place where admission has put it.
CREATE FUNCTION turnlog.is_misplaced(e turnlog.trace_events, said turnlog.reading) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
DECLARE
    rules turnlog.format_traits := turnlog.traits(e.format);
    first turnlog.part := said.parts[1];
    joins boolean := e.step <> turnlog.position_of(e.turn_no, e.seq);
BEGIN
    IF e.reused_items IS NOT NULL THEN
        RETURN true;
    ELSIF said.has_results THEN
        RETURN e.answers IS NULL OR array_position(e.answers, NULL) IS NOT NULL OR NOT joins
            OR rules.results_together AND turnlog.ref_nth(e.answers[1]) > 1;
    ELSIF e.role = 'assistant' THEN
        RETURN e.turn_no = 0 -- it may be what a context begins with
            OR e.reused IS NOT NULL AND (joins OR NOT rules.reuses_ids OR e.reused <> '{1}')
            OR joins AND (NOT rules.replies_are_items OR first.item_id IS NULL AND first.kind IS DISTINCT FROM 'call');
    END IF;
    RETURN false;
END
$$;

CREATE FUNCTION turnlog.repair(e turnlog.trace_events, reason text, step bigint, seq int, marks int[] DEFAULT NULL)
RETURNS turnlog.repairs
LANGUAGE sql IMMUTABLE
RETURN ROW(step, seq, (e).seq, (e).task_id, reason, marks)::turnlog.repairs;

-- The rows that an event adds.
CREATE FUNCTION turnlog.repairs_of(e turnlog.trace_events, said turnlog.reading) RETURNS turnlog.repairs[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    needed turnlog.repairs[] := '{}';
BEGIN
    IF e.event_type IN ('retracted', 'redacted') AND e.step IS NOT NULL THEN
        RETURN ARRAY[turnlog.repair(e, e.event_type, e.step, e.target_seq)];
    ELSIF e.row_status = 'discarded' THEN
        RETURN ARRAY[turnlog.repair(e, 'discarded', e.row_position, turnlog.slot_of(e.row_position))];
    ELSIF e.role IS NULL AND e.step IS NOT NULL AND e.answers IS NULL THEN
        RETURN ARRAY[turnlog.repair(e, CASE WHEN e.ending IS NULL THEN 'stream' ELSE 'failure' END, e.step, e.seq)];
    ELSIF e.role IS NOT NULL AND e.row_status = 'retracted' THEN
        RETURN ARRAY[turnlog.repair(e, 'retracted', e.step, e.seq)];
    ELSIF said.role IS NULL THEN
        RETURN needed;
    END IF;
    IF said.flawed OR turnlog.is_misplaced(e, said) THEN
        needed := needed || turnlog.repair(e, CASE WHEN e.role = 'system' THEN 'instruction' ELSE 'flawed' END,
                                           e.step, e.seq);
    END IF;
    IF said.digest IS NOT NULL THEN
        needed := needed || turnlog.repair(e, said.digest, e.step, e.seq);
    END IF;
    IF said.stranded THEN
        needed := needed || turnlog.repair(e, 'stranded', e.step, e.seq);
    END IF;
    IF said.marks IS NOT NULL THEN
        needed := needed || turnlog.repair(e, 'marks', e.step, e.seq, said.marks);
    END IF;
    IF e.answers IS NOT NULL AND e.role <> 'assistant' AND e.step = turnlog.position_of(e.turn_no, e.seq) THEN
        needed := needed || ARRAY(
            SELECT DISTINCT turnlog.repair(e, 'guest', (turnlog.event_at(e.task_id, turnlog.ref_seq(ref))).step, e.seq)
            FROM unnest(e.answers) AS ref WHERE ref IS NOT NULL);
    END IF;
    RETURN needed;
END
$$;

-- The repairs that a reply makes needless, by step and reason: the stream that it completes, and reasoning that was
-- stranded before it in its step.
CREATE FUNCTION turnlog.mended_by(e turnlog.trace_events) RETURNS turnlog.repairs[]
LANGUAGE sql IMMUTABLE AS $$ -- a string, or Citus would see a cycle
    SELECT CASE WHEN (e).role = 'assistant' THEN
        CASE WHEN (e).row_status IS NOT NULL THEN ARRAY[turnlog.repair(e, 'stream', (e).row_position, NULL)] END
        || CASE WHEN turnlog.slot_of((e).step) <> (e).seq THEN ARRAY[turnlog.repair(e, 'stranded', (e).step, NULL)] END
    END
$$;

CREATE FUNCTION turnlog.project_repairs(e turnlog.trace_events, said turnlog.reading) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    repair turnlog.repairs;
BEGIN
    FOREACH repair IN ARRAY coalesce(turnlog.mended_by(e), '{}') LOOP
        DELETE FROM turnlog.repairs r WHERE r.task_id = e.task_id AND r.step = repair.step AND r.reason = repair.reason;
    END LOOP;
    IF e.event_type = 'redacted' THEN -- what was read from its payload goes with that
        DELETE FROM turnlog.repairs r
        WHERE r.task_id = e.task_id AND r.seq = e.target_seq
          AND r.reason IN ('flawed', 'instruction', 'stranded', 'marks', 'guest', 'digest', 'restart')
          AND r.step BETWEEN turnlog.position_of(e.turn_no) AND e.step;
    END IF;
    FOREACH repair IN ARRAY turnlog.repairs_of(e, said) LOOP
        INSERT INTO turnlog.repairs VALUES (repair.*) ON CONFLICT DO NOTHING;
    END LOOP;
    RETURN true;
END
$$;

-- sql/projection/activity.sql
-- The conversation list is ordered by when something was last said. An index on that time would cost every message
-- a new index entry, so task_heads.active is a span that holds it, and moves only when a message falls outside.
-- Each span is longer than the one before, up to a limit: a task that was written at once stays sharply placed.

-- Not a trace, an instruction, a title or a lease.
CREATE FUNCTION turnlog.is_said(event_type text, role text, ending text) RETURNS boolean
LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN role <> 'system' OR event_type = 'delta' OR ending = 'failed';

-- There are few lengths, so that list_tasks can read one index range for each.
CREATE FUNCTION turnlog.span_lengths() RETURNS interval[]
LANGUAGE sql IMMUTABLE
RETURN '{0, 4 ms, 100 ms, 2.5 s, 1 minute}'::interval[];

-- The span for a time that is outside the present one, if there is one: the shortest that is twice the gap.
CREATE FUNCTION turnlog.next_span(active tstzrange, at timestamptz) RETURNS tstzrange
LANGUAGE plpgsql STABLE AS $$
DECLARE
    length interval;
BEGIN
    FOREACH length IN ARRAY turnlog.span_lengths() LOOP
        EXIT WHEN active IS NULL OR length >= 2 * (at - lower(active));
    END LOOP;
    RETURN tstzrange(at, at + length, '[]');
END
$$;

-- Which span a task has depends on deltas that prune may since have removed. Any that holds the time is right.
CREATE FUNCTION turnlog.is_span_for(active tstzrange, at timestamptz) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN at <@ active AND upper(active) - lower(active) = ANY (turnlog.span_lengths());

-- sql/projection/heads.sql
-- How events change a task's head. The trigger, rebuild, verify and a read of the past all fold next_head over the log.

CREATE FUNCTION turnlog.new_head(task text, tenant text, erased boolean) RETURNS turnlog.task_heads
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    head turnlog.task_heads;
BEGIN
    SELECT task, tenant, erased, '{}', '{}', '{}', false, false
    INTO head.task_id, head.tenant, head.erased, head.hidden, head.formats, head.message_types,
         head.has_streams, head.has_signed;
    RETURN head;
END
$$;

-- The event hides a message, or turns.
CREATE FUNCTION turnlog.takes_away(event_type text, step bigint) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN turnlog.changes_line(event_type) OR event_type IN ('retracted', 'redacted') AND step IS NOT NULL;

-- The earliest place at which an event changes what the model reads, if it does. Marking a stream changes no text.
CREATE FUNCTION turnlog.touched_position(step bigint, row_position bigint, event_type text) RETURNS bigint
LANGUAGE sql IMMUTABLE
RETURN least(step, CASE WHEN event_type IN ('delta', 'delivery_claimed') THEN row_position END);

-- A step's positions, which are also those of its rows in the transcript.
CREATE FUNCTION turnlog.step_span(task text, of_step bigint) RETURNS int8multirange
LANGUAGE plpgsql STABLE AS $$
DECLARE
    next_turn bigint := turnlog.position_of(turnlog.turn_of(of_step) + 1);
BEGIN
    RETURN turnlog.positions(of_step, coalesce((
        SELECT e.step FROM turnlog.trace_events e
        WHERE e.task_id = task AND e.step > of_step AND e.step < next_turn ORDER BY e.step LIMIT 1), next_turn));
END
$$;

-- The newest four summaries are kept. Hiding what one has seen voids it; adding to a turn takes that turn from it
-- or, in the turn that was running, that step.
CREATE FUNCTION turnlog.next_summaries(summaries turnlog.standing_summary[], e turnlog.trace_events)
RETURNS turnlog.standing_summary[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    summary turnlog.standing_summary;
    standing turnlog.standing_summary[];
    touched bigint := turnlog.touched_position(e.step, e.row_position, e.event_type);
BEGIN
    IF e.event_type = 'compacted' AND e.scrubbed IS NULL THEN
        RETURN ROW(e.seq, e.last_turn, e.covers)::turnlog.standing_summary || summaries[1:3];
    END IF;
    FOREACH summary IN ARRAY coalesce(summaries, '{}') LOOP
        CONTINUE WHEN turnlog.takes_away(e.event_type, e.step) AND e.turn_no <= summary.last_turn
            AND (e.target_seq IS NULL OR least(e.target_seq, turnlog.slot_of(e.row_position)) < summary.seq);
        IF (touched IS NOT NULL OR e.delivery = 'pending') AND turnlog.position_of(e.turn_no) <@ summary.covers THEN
            summary.covers := summary.covers - turnlog.whole_turns(e.turn_no, e.turn_no);
        ELSIF touched <@ summary.covers THEN
            summary.covers := summary.covers - turnlog.step_span(e.task_id, touched);
        END IF;
        standing := standing || summary;
    END LOOP;
    RETURN standing;
END
$$;

CREATE FUNCTION turnlog.merged_details(details json, data json) RETURNS json
LANGUAGE sql STABLE
RETURN turnlog.with_keys(coalesce(details, '{}'), turnlog.readable(data)::text)::json;

-- How a message counts among a head's formats.
CREATE FUNCTION turnlog.counted_format(format text, plain boolean) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN CASE WHEN plain THEN 'plain' ELSE format END;

CREATE FUNCTION turnlog.with_new(list text[], entry text) RETURNS text[]
LANGUAGE sql IMMUTABLE
RETURN CASE WHEN entry <> ALL (list) AND entry IS NOT NULL THEN list || entry ELSE list END;

-- A task's head after one event, but for ready_at.
CREATE FUNCTION turnlog.next_head(head turnlog.task_heads, e turnlog.trace_events) RETURNS turnlog.task_heads
LANGUAGE plpgsql STABLE AS $$
DECLARE
    summaries turnlog.standing_summary[];
BEGIN
    IF head.active IS NULL OR turnlog.is_said(e.event_type, e.role, e.ending) AND NOT e.created_at <@ head.active THEN
        head.active := turnlog.next_span(head.active, e.created_at);
    END IF;
    IF e.role IS NOT NULL THEN
        head.formats := turnlog.with_new(head.formats, turnlog.counted_format(e.format, e.plain));
        head.reply_format := CASE WHEN e.role = 'assistant' THEN e.format ELSE head.reply_format END;
        head.has_signed := head.has_signed OR e.signed IS TRUE;
    ELSIF e.event_type = 'delta' THEN
        head.has_streams := head.has_streams OR e.row_position IS NOT NULL; -- prune may delete any other
    ELSIF e.event_type = 'erased' THEN
        head := turnlog.new_head(e.task_id, e.tenant, true);
        head.parent_task := e.data ->> 'parent';
    ELSIF e.event_type = 'spawned' THEN
        head.parent_task := e.data ->> 'parent';
        head.parent_call := e.data ->> 'call';
        head.root_task := e.data ->> 'root';
    ELSIF e.event_type = 'annotated' THEN
        head.annotated_seq := e.seq;
    ELSIF e.event_type = 'configured' OR e.event_type = 'redacted' AND e.target_seq = head.configured_seq THEN
        head.configured_seq := e.seq;
    ELSIF e.event_type = 'task_described' THEN
        head.details := turnlog.merged_details(head.details, e.data);
        head.owner := head.details ->> 'owner';
        head.title := turnlog.sanitised(head.details ->> 'title');
    ELSIF e.event_type = 'deleted' THEN
        head := turnlog.new_head(e.task_id, e.tenant, false);
        head.deleted_seq := e.seq;
        head.deleted_turns := e.last_turn;
    ELSIF turnlog.changes_line(e.event_type) THEN
        head.hidden := turnlog.flipped(head.hidden, e.covers);
        head.switched_seq := CASE WHEN e.event_type = 'switched' THEN e.seq END;
        head.live_turn := CASE WHEN head.live_turn < e.turn_no THEN head.live_turn END;
    ELSIF turnlog.is_live(e.delivery) THEN
        head.live_turn := e.turn_no;
    ELSIF e.delivery IS NOT NULL THEN
        head.live_turn := nullif(head.live_turn, e.turn_no);
    END IF;
    IF e.message_type IS NOT NULL THEN
        head.message_types := turnlog.with_new(head.message_types, e.message_type);
    END IF;
    IF head.summaries IS NOT NULL OR e.covers IS NOT NULL THEN
        summaries := turnlog.next_summaries(head.summaries, e);
        -- A redaction has covers if it removed a summary, of which a replay then finds no trace.
        IF summaries IS DISTINCT FROM head.summaries OR e.event_type = 'redacted' AND e.covers IS NOT NULL THEN
            head.summaries := summaries;
            head.summaries_seq := e.seq;
        END IF;
    END IF;
    RETURN head;
END
$$;

-- A task is due when its live claim's lease ends or, with none, when its first pending turn became claimable.
CREATE FUNCTION turnlog.task_ready_at(task text) RETURNS timestamptz
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (turnlog.first_due(task)).due_at;
END
$$;

CREATE FUNCTION turnlog.save_head(head turnlog.task_heads) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    UPDATE turnlog.task_heads h
    SET (tenant, erased, live_turn, ready_at, summaries_seq, owner, title, details, rebuilt_at, hidden, summaries,
         reply_format, formats, message_types, has_streams, has_signed,
         configured_seq, switched_seq, deleted_seq, deleted_turns, active, annotated_seq,
         parent_task, parent_call, root_task) =
        (head.tenant, head.erased, head.live_turn, head.ready_at, head.summaries_seq, head.owner, head.title,
         head.details, head.rebuilt_at, head.hidden, head.summaries,
         head.reply_format, head.formats, head.message_types, head.has_streams, head.has_signed,
         head.configured_seq, head.switched_seq, head.deleted_seq, head.deleted_turns, head.active, head.annotated_seq,
         head.parent_task, head.parent_call, head.root_task)
    WHERE h.task_id = head.task_id;
    RETURN true;
END
$$;

-- sql/projection/project.sql
-- project_message and project_other write all that follows from an admitted event, and return the row for the log.
-- "done" is never read. The writers return a boolean only because an assignment is cheaper than PERFORM.

CREATE FUNCTION turnlog.project_head(e turnlog.trace_events, head turnlog.task_heads) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    after turnlog.task_heads := turnlog.next_head(head, e);
BEGIN
    IF e.delivery IS NOT NULL OR turnlog.changes_line(e.event_type) THEN
        after.ready_at := turnlog.task_ready_at(e.task_id);
    END IF;
    RETURN after *<> head AND turnlog.save_head(after); -- *<> compares bytes, since json has no equality
END
$$;

-- Most messages need no repair and leave the head as it is. The last two tests here rule that out cheaply, and the
-- functions behind them decide. So whatever repairs_of or next_head learns to do for a message needs a term there too.
CREATE FUNCTION turnlog.project_message(e turnlog.trace_events, said turnlog.reading, head turnlog.task_heads)
RETURNS turnlog.trace_events
LANGUAGE plpgsql AS $$
DECLARE
    done boolean;
BEGIN
    e.wire := said.wire;
    e.bytes := turnlog.message_bytes(e.data, said.wire, said.inline_bytes);
    IF said.plain THEN
        e.plain := true;
    ELSE
        e.signed := said.signed;
        e.media := said.media;
        e.gist := said.gist;
        done := e.row_status IS DISTINCT FROM 'retracted' AND turnlog.project_calls(e, said);
    END IF;
    IF e.row_status IS NOT NULL THEN
        done := turnlog.project_lines(e, said);
    ELSIF said.text IS NOT NULL THEN
        done := turnlog.add_line(turnlog.message_line(e, said));
    END IF;
    IF e.role = 'user' THEN
        done := turnlog.add_turn(turnlog.opened_turn(e, head.hidden));
    ELSIF e.delivery IS NOT NULL THEN -- a denial that requeues its turn
        done := turnlog.move_turn(turnlog.turn_at(e.task_id, e.turn_no), e);
    END IF;
    IF num_nonnulls(said.flawed, said.stranded, said.marks, e.reused, e.reused_items, e.row_status) > 0
       OR turnlog.may_be_misplaced(e.step, e.seq, e.answers, said.has_results) THEN
        done := turnlog.project_repairs(e, said);
    END IF;
    IF num_nonnulls(e.delivery, e.message_type, e.signed, head.summaries) > 0
       OR turnlog.counted_format(e.format, e.plain) <> ALL (head.formats) OR NOT e.created_at <@ head.active
       OR e.format IS DISTINCT FROM head.reply_format AND e.role = 'assistant' THEN
        done := turnlog.project_head(e, head);
    END IF;
    RETURN e;
END
$$;

-- A delta that only extends its row writes nothing: text is joined on read.
CREATE FUNCTION turnlog.project_other(e turnlog.trace_events, head turnlog.task_heads) RETURNS turnlog.trace_events
LANGUAGE plpgsql AS $$
DECLARE
    turn turnlog.turns;
    done boolean;
BEGIN
    IF e.row_status IS NOT NULL OR e.ending = 'failed' THEN
        done := turnlog.project_lines(e, NULL);
    END IF;
    IF e.step IS NOT NULL OR e.row_status = 'discarded' THEN
        done := turnlog.project_repairs(e, NULL);
    END IF;
    IF coalesce(e.delivery, e.ending) IS NOT NULL THEN
        done := turnlog.move_turn(turnlog.turn_at(e.task_id, e.turn_no), e);
    END IF;
    IF turnlog.changes_line(e.event_type) THEN
        FOR turn IN SELECT q.* FROM turnlog.queued_turns q WHERE q.task_id = e.task_id AND q.turn_no >= e.turn_no LOOP
            done := turnlog.move_turn(turn, e);
        END LOOP;
    ELSIF turnlog.takes_away(e.event_type, e.step) THEN
        PERFORM turnlog.forget_calls(turnlog.event_at(e.task_id, e.target_seq));
    ELSIF e.answers IS NOT NULL THEN
        PERFORM turnlog.move_calls(e);
    END IF;
    done := turnlog.project_head(e, head);
    RETURN e;
END
$$;

-- sql/admission/on_event.sql
-- The one write path: check and read the event, take the task's lock, admit it, project it.
-- It runs BEFORE each row, so that row two of an INSERT sees what row one did. A retry inserts nothing.
--
-- PL/pgSQL prepares each expression that it reaches anew in every transaction. So here, and in all that this calls,
-- a cheap test stands before whatever is seldom needed, and a result is assigned rather than PERFORMed away.
CREATE FUNCTION turnlog.on_event() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    e turnlog.trace_events := NEW; -- on Citus, NEW has a shard's row type
    head turnlog.task_heads;
    last turnlog.neighbour;
    said turnlog.reading;
BEGIN
    -- A fork's copy has a seq, so it always comes this way. No caller is granted the column copied.
    IF (turnlog.are_short_ids(e.task_id, e.event_type, e.tenant, e.event_id, e.turn_id)
        AND turnlog.is_small_object(e.data) AND num_nonnulls(e.seq, e.meta, e.created_at) = 0) IS NOT TRUE THEN
        IF e.copied THEN
            RETURN e; -- fork's copies were admitted once already
        END IF;
        e := turnlog.checked_event(e);
    END IF;
    IF e.event_type = 'message' THEN
        e.format := turnlog.known_format(e.format);
        said := turnlog.read_message(e.format, e.data, e.meta);
        IF said.problem IS NOT NULL THEN -- append_batch passes the message's index in nonce, for this error
            PERFORM turnlog.refuse_problem(e.format, e.data, said.problem, e.nonce);
        END IF;
    END IF;

    head := turnlog.lock_task(e.task_id, e.tenant);
    IF head.deleted_seq IS NOT NULL THEN
        e := turnlog.admit_after_deletion(e, said.role, head);
    END IF;
    IF coalesce(e.event_id, e.turn_id) IS NOT NULL THEN
        IF turnlog.is_retry(e, said.role = 'user', head.hidden) THEN
            RETURN NULL;
        END IF;
    END IF;
    SELECT l.seq, l.step, l.role, l.continues INTO last
    FROM turnlog.trace_events l WHERE l.task_id = e.task_id ORDER BY l.seq DESC LIMIT 1;
    e.seq := coalesce(last.seq + 1, 1);
    e.nonce := random() * 2e9;
    e.created_at := coalesce(e.created_at, clock_timestamp());

    IF said.role IS NULL THEN -- not a message
        e := turnlog.admit_other(e, head);
        IF e.seq IS NULL THEN -- it repeats what the log already says
            RETURN NULL;
        END IF;
    ELSE
        e := turnlog.admit_message(e, said, head, last);
        IF said.digest IS NOT NULL THEN
            IF turnlog.missed_redaction(e) THEN
                e := turnlog.with_digests_cut(e);
                said := turnlog.read_message(e.format, e.data, e.meta);
            END IF;
        END IF;
    END IF;
    IF e.expected_seq <> e.seq - 1 THEN
        PERFORM turnlog.refuse('seq_mismatch',
            format('task %s is at seq %s, not %s', e.task_id, e.seq - 1, e.expected_seq));
    END IF;

    IF said.role IS NULL THEN
        RETURN turnlog.project_other(e, head);
    END IF;
    RETURN turnlog.project_message(e, said, head);
END
$$;

CREATE TRIGGER admit_and_project BEFORE INSERT ON turnlog.trace_events
    FOR EACH ROW EXECUTE FUNCTION turnlog.on_event();

COMMENT ON TRIGGER admit_and_project ON turnlog.trace_events IS
    'Holds every rule. Do not ENABLE ALWAYS: a replica receives the projections ready-made.';

-- sql/admission/check_event.sql
CREATE FUNCTION turnlog.check_id(name text, id text) RETURNS void
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF coalesce(id, '') = '' THEN
        PERFORM turnlog.refuse('invalid_input', format('%s must not be empty', name));
    ELSIF octet_length(id) > 512 THEN
        PERFORM turnlog.refuse('too_large', format('%s is longer than 512 bytes', name));
    END IF;
END
$$;

CREATE FUNCTION turnlog.max_payload() RETURNS int
LANGUAGE sql IMMUTABLE
RETURN 64 * 1024 * 1024;

-- Unlike a cast to text, this makes no copy. It may miss a value that is stored compressed.
CREATE FUNCTION turnlog.is_plainly_too_large(payload json) RETURNS boolean
LANGUAGE sql STABLE
RETURN pg_column_size(payload) > turnlog.max_payload() + 4;

CREATE FUNCTION turnlog.check_payload(name text, payload json, any_json boolean) RETURNS void
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF turnlog.is_plainly_too_large(payload) OR octet_length(payload::text) > turnlog.max_payload() THEN
        PERFORM turnlog.refuse('too_large', format('%s is larger than 64 MiB', name));
    ELSIF NOT any_json AND json_typeof(payload) <> 'object' THEN
        PERFORM turnlog.refuse('invalid_input', format('%s must be a JSON object, not %s', name, json_typeof(payload)));
    ELSIF turnlog.nests_too_deep(payload::text) THEN
        PERFORM turnlog.refuse('too_large', format('%s nests more than 200 levels deep', name));
    END IF;
END
$$;

-- Clients' libraries have no place for any other time.
CREATE FUNCTION turnlog.check_time(name text, at timestamptz) RETURNS void
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF at < '0001-01-01 00:00Z' OR at >= '10000-01-01 00:00Z' THEN
        PERFORM turnlog.refuse('invalid_input',
            format('%s must be in the years 1 to 9999; was a time in milliseconds taken for seconds?', name));
    END IF;
END
$$;

CREATE FUNCTION turnlog.known_format(format text) RETURNS text
LANGUAGE sql STABLE
RETURN CASE WHEN format IS NULL THEN turnlog.default_format() WHEN format = ANY (turnlog.formats()) THEN format
            ELSE turnlog.refuse_format(format, false)::text END;

-- Fills in defaults, and refuses what can be refused before the task's lock is taken.
CREATE FUNCTION turnlog.checked_event(e turnlog.trace_events) RETURNS turnlog.trace_events
LANGUAGE plpgsql STABLE AS $$
BEGIN
    e.tenant := turnlog.current_tenant(e.tenant);
    e.data := coalesce(e.data, '{}');
    IF turnlog.are_short_ids(e.task_id, e.event_type, e.tenant, e.event_id, e.turn_id) IS NOT TRUE THEN
        PERFORM turnlog.check_id(name, id) FROM (VALUES
            ('task_id', coalesce(e.task_id, '')), ('event_type', coalesce(e.event_type, '')),
            ('tenant', nullif(e.tenant, '')), ('event_id', e.event_id), ('turn_id', e.turn_id)
        ) AS ids (name, id) WHERE id IS NOT NULL;
    END IF;
    IF NOT turnlog.is_small_object(e.data) THEN
        PERFORM turnlog.check_payload(
            CASE e.event_type WHEN 'message' THEN 'a message' ELSE 'data' END, e.data, e.event_type LIKE 'trace.%');
    END IF;
    IF NOT turnlog.is_small_object(e.meta) THEN
        e.meta := CASE WHEN json_typeof(e.meta) <> 'null' THEN e.meta END;
        PERFORM turnlog.check_payload('meta', e.meta, false);
    END IF;
    IF e.created_at IS NOT NULL THEN
        PERFORM turnlog.check_time('created_at', e.created_at);
    END IF;
    IF e.seq IS NOT NULL THEN
        PERFORM turnlog.refuse('invalid_input',
            'seq is given by turnlog; to restore data, load it with triggers disabled');
    END IF;
    RETURN e;
END
$$;

-- Cheap tests that nearly every event passes. If it does, the checks above would find nothing.
CREATE FUNCTION turnlog.is_small_object(payload json) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN octet_length(payload::text) < 1000000 AND ascii(payload::text) = ascii('{')
    AND turnlog.brackets(payload::text) < 200;

CREATE FUNCTION turnlog.are_short_ids(task_id text, event_type text, tenant text, event_id text, turn_id text)
RETURNS boolean
LANGUAGE sql STABLE
RETURN num_nulls(task_id, event_type, tenant) = 0
   AND array_position(ARRAY[task_id, event_type, event_id, turn_id], '') IS NULL
   AND octet_length(concat(task_id, event_type, tenant, event_id, turn_id)) <= 512;

-- sql/admission/lock_task.sql
-- Creates a task's head and its turn 0. NULL if another transaction has just done so.
CREATE FUNCTION turnlog.create_task(task text, for_tenant text, xact xid8, began timestamptz)
RETURNS turnlog.task_heads
LANGUAGE plpgsql AS $$
DECLARE
    head turnlog.task_heads;
BEGIN
    INSERT INTO turnlog.task_heads AS h (task_id, tenant, locked_by, locked_at) VALUES (task, for_tenant, xact, began)
    ON CONFLICT DO NOTHING RETURNING h.* INTO head;
    IF FOUND THEN
        PERFORM turnlog.add_turn(turnlog.turn_zero(task));
    END IF;
    RETURN head;
END
$$;

-- Lock order: a task's head, then its other rows. Of several tasks, a parent comes before its children, and others
-- go by id: see lock_family and fork.
--
-- The head is updated, not just locked, so that a REPEATABLE READ caller who lost the race gets 40001. That happens
-- once a transaction, because each further version of the row would slow the next event down.
-- A NULL tenant is for the admin functions, which cross tenants and create nothing.
CREATE FUNCTION turnlog.lock_task(task text, for_tenant text) RETURNS turnlog.task_heads
LANGUAGE plpgsql SET lock_timeout = '3s' AS $$
DECLARE
    head turnlog.task_heads;
    has_written boolean := pg_current_xact_id_if_assigned() IS NOT NULL; -- before the next line assigns one
    xact xid8 := pg_current_xact_id();
    began timestamptz := now();
BEGIN
    IF has_written THEN
        SELECT h.* INTO head FROM turnlog.task_heads h
        WHERE h.task_id = task AND h.locked_by = xact AND h.locked_at = began;
    END IF;
    WHILE head.task_id IS NULL LOOP
        UPDATE turnlog.task_heads h SET locked_by = xact, locked_at = began WHERE h.task_id = task
        RETURNING h.* INTO head;
        EXIT WHEN FOUND OR for_tenant IS NULL;
        head := turnlog.create_task(task, for_tenant, xact, began);
    END LOOP;
    IF head.tenant <> for_tenant THEN
        PERFORM turnlog.refuse('other_tenant', format('task %s belongs to another tenant', task));
    ELSIF head.erased AND for_tenant IS NOT NULL THEN
        PERFORM turnlog.refuse('task_erased', format('task %s was erased', task));
    END IF;
    RETURN head;
END
$$;

-- For a function that works on what a task already holds.
CREATE FUNCTION turnlog.lock_existing(task text, given_tenant text) RETURNS turnlog.task_heads
LANGUAGE plpgsql AS $$
BEGIN
    IF (turnlog.read_head(task, given_tenant)).task_id IS NULL THEN
        PERFORM turnlog.refuse('not_found', format('there is no task %s', left(task, 512)));
    END IF;
    RETURN turnlog.lock_task(task, turnlog.current_tenant(given_tenant));
END
$$;

-- sql/admission/retries.sql
-- In this file and elsewhere, "first" is the stored event that a retry repeats.

-- Spacing and key order are not content, so a retry may come from another serialiser. jsonb cannot hold a NUL, so the
-- last element tells one from U+FFFD; nor every number, and then the text has to do.
CREATE FUNCTION turnlog.digest(event_type text, format text, data json, meta json) RETURNS bytea
LANGUAGE plpgsql STABLE AS $$
DECLARE
    content json := json_build_array(event_type, format, data, meta, strpos(concat(data, meta), '\u0000') > 0);
BEGIN
    RETURN sha256(convert_to(turnlog.readable(content)::jsonb::text, 'UTF8'));
EXCEPTION WHEN numeric_value_out_of_range THEN
    RETURN sha256(convert_to(content::text, 'UTF8'));
END
$$;

-- Whether a stored event has this content. Of a redacted one nothing is left to compare, so any content will do.
CREATE FUNCTION turnlog.has_content(e turnlog.trace_events, event_type text, format text, data json, meta json)
RETURNS boolean
LANGUAGE sql STABLE
RETURN (e).event_type = event_type AND CASE
    WHEN (e).scrubbed THEN coalesce((e).digest = turnlog.digest(event_type, format, data, meta), true)
    WHEN ((e).format, (e).data::text, (e).meta::text) IS NOT DISTINCT FROM (format, data::text, meta::text) THEN true
    WHEN (e).digest IS NOT NULL -- a redaction has cut a provider's summary out of it
        THEN (e).digest = turnlog.digest(event_type, format, turnlog.without_digests(format, data), meta)
    ELSE turnlog.digest(event_type, (e).format, (e).data, (e).meta) = turnlog.digest(event_type, format, data, meta)
END;

-- The stored event that holds a retry key: the event_id if that is taken, else the opener of the turn.
CREATE FUNCTION turnlog.keyed_event(task text, retry_key text, opened_turn text) RETURNS turnlog.trace_events
LANGUAGE plpgsql STABLE AS $$
DECLARE
    first turnlog.trace_events;
BEGIN
    IF retry_key IS NOT NULL THEN
        SELECT e.* INTO first FROM turnlog.trace_events e
        WHERE e.task_id = task AND e.event_id BETWEEN retry_key AND retry_key ORDER BY e.event_id;
    END IF;
    IF first.seq IS NULL AND opened_turn IS NOT NULL THEN
        first := turnlog.event_at(task, (turnlog.turn_named(task, opened_turn)).seq);
    END IF;
    RETURN first;
END
$$;

-- A result and an edit go to the turn that they bear on, whichever they named.
CREATE FUNCTION turnlog.may_have_named(first turnlog.trace_events, turn_id text) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN turn_id IS NULL OR turn_id = (first).turn_id
    OR (first).answers IS NOT NULL OR (first).event_type IN ('retracted', 'rewound', 'switched', 'annotated');

CREATE FUNCTION turnlog.refuse_key(first turnlog.trace_events) RETURNS void
LANGUAGE sql STABLE
RETURN turnlog.refuse('key_conflict', format(
    'this event_id or turn_id was already used for other content, at seq %s of task %s', (first).seq, (first).task_id));

CREATE FUNCTION turnlog.require_same(first turnlog.trace_events, e turnlog.trace_events) RETURNS void
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF first.batch IS NOT NULL OR NOT turnlog.may_have_named(first, e.turn_id)
       OR NOT turnlog.has_content(first, e.event_type, e.format, e.data, e.meta) THEN
        PERFORM turnlog.refuse_key(first);
    END IF;
END
$$;

-- A repeated submit gets its first receipt, unless that would promise an answer that will never come.
CREATE FUNCTION turnlog.require_answerable(question turnlog.trace_events, hidden int8multirange) RETURNS void
LANGUAGE plpgsql STABLE AS $$
DECLARE
    task text := question.task_id;
BEGIN
    IF turnlog.is_rewound(question.turn_no, hidden) THEN
        PERFORM FROM turnlog.trace_events again
        WHERE again.task_id = task AND again.seq > question.seq AND again.role = 'user'
          AND NOT again.step <@ hidden AND again.data::text = question.data::text LIMIT 1;
        IF NOT FOUND THEN
            PERFORM turnlog.refuse('wrong_state', format(
                'turn %s of task %s was rewound: submit its replacement under a new turn_id and event_id',
                question.turn_id, task));
        END IF;
    ELSIF question.delivery IS NULL AND (turnlog.turn_at(task, question.turn_no)).ending IS NULL
          AND (turnlog.last_message(task, question.turn_no)).role = 'user' THEN
        PERFORM turnlog.refuse('key_conflict', format(
            'turn %s of task %s was appended and no worker will get it: submit under a new turn_id and event_id',
            question.turn_id, task));
    END IF;
END
$$;

CREATE FUNCTION turnlog.is_retry(e turnlog.trace_events, opens_turn boolean, hidden int8multirange) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
DECLARE
    first turnlog.trace_events := turnlog.keyed_event(e.task_id, e.event_id, CASE WHEN opens_turn THEN e.turn_id END);
BEGIN
    IF first.seq IS NULL THEN
        RETURN false;
    ELSIF e.delivery = 'pending' AND first.role = 'user' THEN
        PERFORM turnlog.require_answerable(first, hidden);
    END IF;
    e.format := CASE WHEN e.event_type = 'message' THEN e.format END;
    PERFORM turnlog.require_same(first, e);
    RETURN true;
END
$$;

-- sql/admission/admit_message.sql
CREATE FUNCTION turnlog.refuse_delivery() RETURNS void
LANGUAGE sql STABLE
RETURN turnlog.refuse('invalid_input',
    'only a user message that opens a turn can be submitted, with delivery ''pending''');

CREATE FUNCTION turnlog.message_type_of(meta json) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    message_type text := turnlog.readable(meta) ->> 'message_type';
BEGIN
    IF octet_length(message_type) > 512 THEN
        PERFORM turnlog.check_id('message_type', message_type);
    END IF;
    RETURN message_type;
END
$$;

-- A user's message, or what its batch has for the model alone just before it, begins a step of the next turn.
CREATE FUNCTION turnlog.place_in_new_turn(e turnlog.trace_events, head turnlog.task_heads) RETURNS turnlog.trace_events
LANGUAGE plpgsql AS $$
DECLARE
    latest turnlog.turns := turnlog.turn_at(e.task_id, NULL);
BEGIN
    e.turn_no := greatest(latest.turn_no, head.deleted_turns) + 1;
    e.step := turnlog.position_of(e.turn_no, e.seq);
    IF e.turn_id IS NULL THEN
        e.turn_id := '~' || e.turn_no;
    ELSIF e.turn_id ~ '^~[0-9]+$' AND e.turn_id <> '~' || e.turn_no THEN
        PERFORM turnlog.refuse('invalid_input',
            'a turn_id made of ~ and digits is one that turnlog gives; choose another');
    END IF;
    IF e.delivery = 'pending' THEN
        e.due_at := clock_timestamp();
    ELSIF e.delivery IS NOT NULL THEN
        PERFORM turnlog.refuse_delivery();
    END IF;
    -- With no lease to lapse, this is the only sign that the turn before has lost its worker.
    IF head.has_streams AND e.role = 'user' THEN
        IF head.switched_seq IS NOT NULL THEN
            latest := turnlog.turn_at(e.task_id, turnlog.last_standing(latest.turn_no, head.hidden));
        END IF;
        IF latest.delivery_status IS NULL THEN
            e := turnlog.settle_stream(e, latest.turn_no, 'streaming', 'interrupted');
        END IF;
    END IF;
    RETURN e;
END
$$;

-- Assistant messages in a row are one reply, and so one step.
CREATE FUNCTION turnlog.place_reply(
    e turnlog.trace_events, said turnlog.reading, head turnlog.task_heads, last turnlog.neighbour
) RETURNS turnlog.trace_events
LANGUAGE plpgsql AS $$
DECLARE
    turn turnlog.turns := turnlog.meant_turn(e.task_id, e.turn_id, e.attempt, head.live_turn);
BEGIN
    IF e.meta IS NOT NULL AND said.text IS NOT NULL THEN
        e.message_type := turnlog.message_type_of(e.meta);
    END IF;
    IF turnlog.is_closed_to(e.attempt, turn.attempt, turn.delivery_status, turn.due_at, turn.ending)
       OR turnlog.is_rewound(turn.turn_no, head.hidden) THEN
        -- A writer that gives expected_seq knows of every rewind, so its reply is not late.
        turn := CASE WHEN e.expected_seq IS NULL THEN turnlog.replied_turn(e.task_id, e.turn_id, e.attempt, head)
                     ELSE turnlog.standing_turn(e.task_id, e.turn_id, e.attempt, head) END;
        PERFORM turnlog.require_writer(turn, e.attempt, head.hidden);
    END IF;
    e.turn_no := turn.turn_no;
    e.turn_id := turn.turn_id;
    IF last.role IS NULL OR turnlog.turn_of(last.step) <> e.turn_no OR said.signed THEN
        last := turnlog.last_message(e.task_id, e.turn_no);
    END IF;
    e.step := CASE WHEN last.role = 'assistant' OR last.continues THEN last.step
                   ELSE turnlog.position_of(e.turn_no, e.seq) END;
    IF said.signed OR e.seen IS NOT NULL THEN
        e.seen := turnlog.what_was_seen(e, head, greatest(last.seq, e.attempt));
    END IF;
    IF said.text IS NOT NULL AND head.has_streams THEN
        e := turnlog.complete_stream(e, turnlog.last_stream(e.task_id, e.turn_no), said.text);
    END IF;
    RETURN e;
END
$$;

-- A result goes to its call's step, however late it comes, and needs no lease, because its effect happened.
-- Anything else for the model alone is a step of its own, and is fenced only against another worker's turn.
CREATE FUNCTION turnlog.place_input(e turnlog.trace_events, said turnlog.reading, head turnlog.task_heads)
RETURNS turnlog.trace_events
LANGUAGE plpgsql AS $$
DECLARE
    turn turnlog.turns := turnlog.standing_turn(e.task_id, e.turn_id, e.attempt, head);
BEGIN
    e.turn_no := turn.turn_no;
    IF said.has_results THEN
        e := turnlog.pair_results(e, said, head.hidden);
    END IF;
    IF e.step IS NOT NULL THEN
        e.turn_id := CASE WHEN e.turn_no = turn.turn_no THEN turn.turn_id
                          ELSE (turnlog.turn_at(e.task_id, e.turn_no)).turn_id END;
        RETURN e;
    ELSIF e.role = 'system' AND e.attempt <> coalesce(turn.attempt, 0)
          OR turn.ending IS NULL AND (e.attempt IS NOT NULL OR turnlog.is_live(turn.delivery_status)) THEN
        PERFORM turnlog.require_writer(turn, e.attempt, '{}');
    END IF;
    e.turn_id := turn.turn_id;
    -- What answers nothing that turnlog knows may still answer something in the reply before it.
    e.step := coalesce(
        (SELECT l.step FROM turnlog.last_message(e.task_id, e.turn_no) l
         WHERE e.role = 'tool' AND said.text IS NULL AND l.role IN ('assistant', 'tool')),
        turnlog.position_of(e.turn_no, e.seq));
    RETURN e;
END
$$;

-- Decides a message's turn and step. last is the event before it in the log.
CREATE FUNCTION turnlog.admit_message(
    e turnlog.trace_events, said turnlog.reading, head turnlog.task_heads, last turnlog.neighbour
) RETURNS turnlog.trace_events
LANGUAGE plpgsql AS $$
DECLARE
    leads_in boolean := e.role = 'system'; -- no caller can give a role: append_batch and regenerate mark lead-ins so
BEGIN
    e.role := said.role;
    IF e.role = 'user' OR leads_in THEN
        e := turnlog.place_in_new_turn(e, head);
    ELSIF e.delivery IS NOT NULL THEN
        PERFORM turnlog.refuse_delivery();
    ELSIF e.role = 'assistant' THEN
        e := turnlog.place_reply(e, said, head, last);
    ELSE
        e := turnlog.place_input(e, said, head);
    END IF;
    IF said.has_calls OR said.has_item_ids THEN
        e := turnlog.note_reused_ids(e, said.parts, head.hidden);
        IF said.has_results AND e.role = 'assistant' THEN
            e.answers := turnlog.own_answers(e.seq, said.parts);
        END IF;
    END IF;
    IF e.role <> 'assistant' AND (e.seen IS NOT NULL OR said.signed) THEN -- a reply for the model alone is signed too
        e.seen := CASE WHEN said.signed THEN turnlog.what_was_seen(
            e, head, greatest(coalesce((turnlog.last_message(e.task_id, e.turn_no)).seq, last.seq), e.attempt)) END;
    END IF;
    RETURN e;
END
$$;

-- sql/admission/pair_results.sql
-- The open call that a result answers. Its own turn's and attempt's calls come first, then the latest reply's.
-- Within a reply, calls that share an id are answered in order. taken holds those that its message has answered.
CREATE FUNCTION turnlog.call_with_id(e turnlog.trace_events, id text, hidden int8multirange, taken bigint[])
RETURNS turnlog.calls
LANGUAGE plpgsql STABLE AS $$
DECLARE
    wanted bigint := turnlog.id_key(id);
    call turnlog.calls;
    best turnlog.calls;
BEGIN
    FOR call IN SELECT c.* FROM turnlog.calls c WHERE c.task_id = e.task_id AND c.key = wanted AND c.result_seq IS NULL
                ORDER BY c.result_seq -- picks calls_by_id, whatever the statistics
    LOOP
        CONTINUE WHEN call.step <@ hidden AND turnlog.turn_of(call.step) <> e.turn_no -- a switch may show it again
            OR turnlog.call_ref(call.seq, call.nth) = ANY (taken);
        IF best.seq IS NULL THEN
            best := call;
        ELSIF turnlog.call_precedence(e, call) > turnlog.call_precedence(e, best) THEN
            best := call;
        END IF;
    END LOOP;
    RETURN best;
END
$$;

CREATE FUNCTION turnlog.call_precedence(e turnlog.trace_events, call turnlog.calls) RETURNS bigint[]
LANGUAGE sql STABLE AS $$ -- a string, or Citus would see a cycle
    SELECT ARRAY[
        (turnlog.turn_of((call).step) = (e).turn_no)::int,
        ((call).attempt IS NOT DISTINCT FROM (e).attempt AND (e).attempt IS NOT NULL)::int,
        (call).step,
        CASE WHEN (turnlog.traits((e).format)).replies_are_items THEN -(call).seq ELSE (call).seq END,
        -(call).nth]
$$;

-- For a result that its id does not pair: the call that it names by alias or, where ids are optional, the first open
-- one of its name in the turn's latest reply, else the first there.
CREATE FUNCTION turnlog.call_without_id(
    e turnlog.trace_events, result turnlog.part, hidden int8multirange, taken bigint[]
) RETURNS turnlog.calls
LANGUAGE plpgsql STABLE AS $$
DECLARE
    aliased record := turnlog.aliased_call(result.id);
    call turnlog.calls;
BEGIN
    IF aliased.seq IS NOT NULL THEN
        -- A handle still has its call's key after an export and import, which changes every seq.
        SELECT c.* INTO call FROM turnlog.calls c
        WHERE c.task_id = e.task_id AND c.key = aliased.key AND c.result_seq IS NULL AND NOT c.step <@ hidden
          AND (turnlog.call_ref(c.seq, c.nth) = ANY (taken)) IS NOT TRUE
        ORDER BY c.seq = aliased.seq DESC, c.step DESC, c.part_no = aliased.part_no DESC, c.seq, c.nth LIMIT 1;
        IF FOUND THEN
            RETURN call;
        END IF;
        SELECT c.* INTO call FROM turnlog.calls c
        WHERE c.task_id = e.task_id AND c.seq = aliased.seq AND c.part_no = aliased.part_no AND c.result_seq IS NULL
          AND NOT c.step <@ hidden AND (turnlog.call_ref(c.seq, c.nth) = ANY (taken)) IS NOT TRUE;
    ELSIF result.name IS NOT NULL THEN
        SELECT c.* INTO call FROM turnlog.calls c
        WHERE c.task_id = e.task_id AND c.step >= 0 AND c.result_seq IS NULL AND NOT c.step <@ hidden
          AND (result.id IS NULL OR c.key = turnlog.id_key(NULL))
          AND (c.name = result.name OR turnlog.turn_of(c.step) = e.turn_no)
          AND (turnlog.call_ref(c.seq, c.nth) = ANY (taken)) IS NOT TRUE
        ORDER BY c.name = result.name DESC, turnlog.turn_of(c.step) = e.turn_no DESC, c.step DESC, c.seq, c.nth LIMIT 1;
    END IF;
    RETURN call;
END
$$;

-- A result for another turn's call takes its message there, which the message's other results must agree with.
-- But one that names its turn or attempt, and repeats a result there, answers nothing.
CREATE FUNCTION turnlog.may_move(e turnlog.trace_events, call turnlog.calls, has_paired boolean) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF (e.turn_id IS NOT NULL OR e.attempt IS NOT NULL) AND EXISTS (
        SELECT FROM turnlog.calls c
        WHERE c.task_id = e.task_id AND c.key = call.key AND turnlog.turn_of(c.step) = e.turn_no
    ) THEN
        RETURN false;
    ELSIF has_paired OR e.role <> 'tool' THEN
        PERFORM turnlog.refuse('invalid_input',
            'the results in one message answer calls of different turns: append them separately');
    END IF;
    RETURN true;
END
$$;

-- Stamps the call that each result answers, and gives the message its calls' step. A message cannot go there if its
-- calls are of two steps, or if it has words of the user's that would then come before what the user saw first.
-- It is then a guest: a step of its own, whose results are moved while reading.
CREATE FUNCTION turnlog.pair_results(e turnlog.trace_events, said turnlog.reading, hidden int8multirange)
RETURNS turnlog.trace_events
LANGUAGE plpgsql STABLE AS $$
DECLARE
    part turnlog.part;
    call turnlog.calls;
    answers bigint[];
    is_guest boolean;
    is_awaited boolean;
BEGIN
    FOREACH part IN ARRAY said.parts LOOP
        CONTINUE WHEN part.kind <> 'result';
        call := CASE WHEN part.id IS NOT NULL THEN turnlog.call_with_id(e, part.id, hidden, answers) END;
        IF call.seq IS NULL THEN
            call := turnlog.call_without_id(e, part, hidden, answers);
        END IF;
        IF turnlog.turn_of(call.step) <> e.turn_no THEN
            call := CASE WHEN turnlog.may_move(e, call, e.step IS NOT NULL) THEN call END;
            e.turn_no := coalesce(turnlog.turn_of(call.step), e.turn_no);
        END IF;
        answers := answers || turnlog.call_ref(call.seq, call.nth);
        is_guest := is_guest OR e.step <> call.step;
        e.step := coalesce(call.step, e.step);
        IF part.pending OR call.pauses THEN
            e.continues := true;
        END IF;
        is_awaited := is_awaited OR coalesce(call.asked_seq, call.dispatched_seq) IS NOT NULL;
    END LOOP;
    e.answers := CASE WHEN e.step IS NOT NULL THEN answers END;
    IF said.text IS NOT NULL AND is_guest IS NOT TRUE AND e.step IS NOT NULL THEN
        is_guest := upper(turnlog.step_span(e.task_id, e.step)) < turnlog.position_of(e.turn_no + 1);
    END IF;
    IF is_guest THEN
        e.step := turnlog.position_of(e.turn_no, e.seq);
    END IF;
    IF is_awaited THEN
        RETURN turnlog.requeued_if_settled(
            e, ARRAY(SELECT ref FROM unnest(turnlog.answers_of(answers, said))), hidden);
    END IF;
    RETURN e;
END
$$;

-- A response has the results of the calls that its provider ran itself. This is the call that each answers.
CREATE FUNCTION turnlog.own_answers(seq int, parts turnlog.part[]) RETURNS bigint[]
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    part turnlog.part;
    open_ids text[] := '{}';
    nth int;
    answers bigint[];
BEGIN
    FOREACH part IN ARRAY parts LOOP
        IF part.kind = 'call' THEN
            open_ids := open_ids || part.id;
        ELSIF part.kind = 'result' THEN
            nth := array_position(open_ids, coalesce(part.id, ''));
            answers := answers || turnlog.call_ref(seq, nth);
            IF nth IS NOT NULL THEN
                open_ids[nth] := NULL;
            END IF;
        END IF;
    END LOOP;
    RETURN answers;
END
$$;

-- Stamps the calls and the item ids that repeat one which the conversation, or this very message, already has.
-- A hidden turn after its own counts, because a switch may show the two together.
CREATE FUNCTION turnlog.note_reused_ids(e turnlog.trace_events, parts turnlog.part[], hidden int8multirange)
RETURNS turnlog.trace_events
LANGUAGE plpgsql STABLE AS $$
DECLARE
    part turnlog.part;
    wanted bigint;
    calls bigint[] := '{}';
    items bigint[] := '{}';
BEGIN
    FOREACH part IN ARRAY parts LOOP
        IF part.kind = 'call' THEN
            wanted := turnlog.id_key(part.id);
            PERFORM FROM turnlog.calls c
            WHERE c.task_id = e.task_id AND c.key = wanted AND (NOT c.step <@ hidden OR c.step > e.step)
            ORDER BY c.result_seq LIMIT 1;
            IF (FOUND OR wanted = ANY (calls)) AND part.id IS NOT NULL THEN
                e.reused := e.reused || cardinality(calls) + 1;
            END IF;
            calls := calls || wanted;
        END IF;
        IF part.item_id IS NOT NULL THEN
            wanted := turnlog.id_key(part.item_id);
            PERFORM FROM turnlog.wire_ids w
            WHERE w.task_id = e.task_id AND w.key = wanted AND (NOT w.step <@ hidden OR w.step > e.step) LIMIT 1;
            IF FOUND OR wanted = ANY (items) THEN
                e.reused_items := e.reused_items || cardinality(items) + 1;
            END IF;
            items := items || wanted;
        END IF;
    END LOOP;
    RETURN e;
END
$$;

-- sql/admission/admit_other.sql
CREATE FUNCTION turnlog.in_turn(e turnlog.trace_events, turn turnlog.turns) RETURNS turnlog.trace_events
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    e.turn_no := turn.turn_no;
    e.turn_id := turn.turn_id;
    RETURN e;
END
$$;

-- Everything but a message. Returns NULL if the event repeats what the log already says.
CREATE FUNCTION turnlog.admit_other(e turnlog.trace_events, head turnlog.task_heads) RETURNS turnlog.trace_events
LANGUAGE plpgsql AS $$
DECLARE
    turn turnlog.turns;
BEGIN
    IF e.delivery IS NOT NULL THEN
        PERFORM turnlog.refuse_delivery();
    END IF;
    e.format := NULL;
    e.seen := NULL;
    CASE
        WHEN e.event_type = 'delta' THEN
            RETURN turnlog.admit_delta(e, turnlog.replied_turn(e.task_id, e.turn_id, e.attempt, head), head.hidden);
        WHEN e.event_type = 'record' THEN
            e.turn_no := 0; -- it is the task's, whichever turns are shown
            e.turn_id := '~0';
            RETURN turnlog.admit_record(e);
        WHEN e.event_type = 'delivery_claimed' THEN
            RETURN turnlog.admit_claim(e);
        WHEN e.event_type IN ('turn_completed', 'turn_failed', 'turn_cancelled') THEN
            turn := turnlog.begun_turn(e.task_id, e.turn_id, e.attempt, head);
            RETURN turnlog.admit_ending(turnlog.in_turn(e, turn), turn, head.hidden);
        WHEN e.event_type IN ('delivery_renewed', 'delivery_dispatched', 'delivery_suspended',
                              'delivery_expired', 'delivery_requeued', 'delivery_steered') THEN
            turn := turnlog.begun_turn(e.task_id, e.turn_id, e.attempt, head);
            RETURN turnlog.admit_move(turnlog.in_turn(e, turn), turn, head.hidden);
        WHEN e.event_type IN ('approval_requested', 'call_approved', 'call_dispatched') THEN
            RETURN turnlog.admit_call_move(e, head);
        WHEN e.event_type LIKE 'trace._%' THEN
            -- A trace may name a turn that does not exist yet.
            turn := turnlog.standing_turn(e.task_id, NULL, e.attempt, head);
            e.turn_no := turn.turn_no;
            e.turn_id := coalesce(e.turn_id, turn.turn_id);
            RETURN e;
        WHEN e.event_type IN ('retracted', 'rewound', 'switched', 'annotated', 'compacted', 'snapshot',
                              'task_described', 'configured')
             -- Only turnlog's own functions may write these. They set target_seq, if only to 0, which no caller can.
             OR e.event_type IN ('redacted', 'erased', 'deleted', 'spawned') AND e.target_seq IS NOT NULL THEN
            RETURN turnlog.admit_edit(e, head);
        ELSE
            PERFORM turnlog.refuse('invalid_input',
                format('unknown event_type "%s"; your own must start with "trace."', left(e.event_type, 60)));
    END CASE;
    RETURN NULL;
END
$$;

-- sql/admission/admit_configuration.sql
-- What a configured event says. Any other event, and a scrubbed one, says that there is nothing.
CREATE TYPE turnlog.configuration AS (
    format text,
    prompt json, -- the instructions, as a system message
    tools  json
);

CREATE FUNCTION turnlog.configuration_of(data json) RETURNS turnlog.configuration
LANGUAGE plpgsql STABLE AS $$
DECLARE
    readable json := turnlog.readable(data);
    system json := readable -> 'system';
    tools json := readable -> 'tools';
BEGIN
    RETURN ROW(
        turnlog.known_format(readable ->> 'format'),
        CASE WHEN NOT turnlog.is_blank(system #>> '{}') AND system::text !~ '^\[\s*\]$'
             THEN ('{"role":"system","content":' || system::text || '}')::json END,
        CASE WHEN tools::text !~ '^(null|\[\s*\])$' THEN tools END);
END
$$;

-- No provider takes two tools of one name, so their names must differ however a format mends them.
CREATE FUNCTION turnlog.check_tool_names(tools turnlog.tool[]) RETURNS void
LANGUAGE plpgsql STABLE AS $$
DECLARE
    alike text := (
        SELECT string_agg(to_json(left(t.name, 80))::text, ' and ')
        FROM unnest(tools) t, unnest(turnlog.formats()) AS format, turnlog.traits(format) AS rules
        WHERE t.name IS NOT NULL AND rules.list_key IS NOT NULL
        GROUP BY format, turnlog.sent_name(rules, t.name) HAVING count(*) > 1 LIMIT 1);
BEGIN
    IF alike IS NOT NULL THEN
        PERFORM turnlog.refuse('invalid_input',
            format('the tools %s would have one name: rename one', left(alike, 200)));
    END IF;
END
$$;

-- NULL if the task is configured just so already.
CREATE FUNCTION turnlog.admit_configuration(e turnlog.trace_events, configured_seq int) RETURNS turnlog.trace_events
LANGUAGE plpgsql STABLE AS $$
DECLARE
    in_force turnlog.trace_events := turnlog.event_at(e.task_id, configured_seq);
    given turnlog.configuration;
BEGIN
    IF in_force.scrubbed IS NULL AND turnlog.has_content(in_force, e.event_type, NULL, e.data, e.meta) THEN
        RETURN NULL;
    END IF;
    given := turnlog.configuration_of(e.data);
    IF (turnlog.traits(given.format)).list_key IS NULL THEN
        PERFORM turnlog.refuse_format(given.format, true);
    END IF;
    IF given.prompt IS NOT NULL THEN
        IF EXISTS (SELECT FROM unnest(turnlog.read(given.format, given.prompt)) p
                   WHERE p.kind NOT IN ('text', 'opaque') OR p.problem IS NOT NULL) THEN
            PERFORM turnlog.refuse('invalid_input', 'system must be a text, or the format''s own blocks of text');
        END IF;
    END IF;
    IF given.tools IS NOT NULL THEN
        PERFORM turnlog.check_tool_names(turnlog.read_tools(given.format, given.tools));
    END IF;
    RETURN e;
END
$$;

-- sql/admission/streams.sql
-- A stream is a transcript row that deltas make. It is a step of its own until a message completes it.

-- Gives a turn's stream a new status, if it has the one expected.
CREATE FUNCTION turnlog.settle_stream(e turnlog.trace_events, in_turn int, was text, becomes text)
RETURNS turnlog.trace_events
LANGUAGE plpgsql STABLE AS $$
DECLARE
    stream turnlog.lines := turnlog.last_stream(e.task_id, in_turn);
BEGIN
    IF stream.status = was THEN
        e.row_position := stream.position;
        e.row_status := becomes;
    END IF;
    RETURN e;
END
$$;

-- Whether a reply goes on from a stream that was hidden. A redacted one has left only its length to go by.
CREATE FUNCTION turnlog.resumes_hidden(task text, stream_seq int, words text) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
DECLARE
    hider turnlog.trace_events := turnlog.event_at(task, (
        SELECT min(r.since) FROM turnlog.repairs r
        WHERE r.task_id = task AND r.step = (turnlog.event_at(task, stream_seq)).step AND turnlog.hides(r.reason)));
    begun int := nullif(hider.text_range[2], 0);
BEGIN
    words := ltrim(words, turnlog.whitespace());
    IF (turnlog.event_at(task, stream_seq)).scrubbed AND length(words) >= begun THEN
        PERFORM turnlog.refuse('wrong_state',
            'this reply was redacted while it was streaming: end the turn, or stream another from offset 0');
    END IF;
    RETURN (left(words, begun) = turnlog.streamed_prefix(task, stream_seq, hider.seq)) IS TRUE;
END
$$;

-- What a stream had said by an event, as a finished reply would begin. Its last character may be half a pair.
CREATE FUNCTION turnlog.streamed_prefix(task text, stream_seq int, up_to int) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN rtrim(ltrim(turnlog.stream_text(task, stream_seq, up_to), turnlog.whitespace()),
                 turnlog.whitespace() || U&'\FFFD');
END
$$;

-- A reply's text takes over the turn's stream: its row, its type, and its step if the user has spoken meanwhile.
-- After a guardrail has retracted the stream, the reply that it began stays hidden, and any other text is a new row.
CREATE FUNCTION turnlog.complete_stream(e turnlog.trace_events, stream turnlog.lines, words text)
RETURNS turnlog.trace_events
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF stream.status IN ('streaming', 'interrupted') THEN
        e.row_status := 'complete';
        PERFORM FROM turnlog.transcript t
        WHERE t.task_id = e.task_id AND t.position > stream.position AND t.position < turnlog.position_of(e.turn_no + 1)
        LIMIT 1;
        e.step := CASE WHEN FOUND THEN stream.position ELSE e.step END;
    ELSIF stream.status = 'retracted' AND turnlog.resumes_hidden(e.task_id, stream.seq, words) THEN
        e.row_status := 'retracted';
    ELSE
        RETURN e;
    END IF;
    e.row_position := stream.position;
    e.message_type := coalesce(e.message_type, stream.message_type);
    RETURN e;
END
$$;

-- The delta that a new one continues, if any. Each attempt starts afresh. After a message, so do reasoning and
-- a stream that has only been blank.
CREATE FUNCTION turnlog.previous_delta(turn turnlog.turns, stream turnlog.lines, of_text boolean)
RETURNS turnlog.trace_events
LANGUAGE plpgsql STABLE AS $$
DECLARE
    since int := greatest(turn.attempt, turn.seq);
    delta turnlog.trace_events;
BEGIN
    IF NOT of_text OR stream.status = 'blank' THEN
        since := greatest(since, (turnlog.last_message(turn.task_id, turn.turn_no)).seq);
    END IF;
    IF of_text THEN
        SELECT d.* INTO delta FROM turnlog.trace_events d
        WHERE d.task_id = turn.task_id AND d.target_seq BETWEEN stream.seq AND stream.seq AND d.event_type = 'delta'
        ORDER BY d.target_seq DESC, d.seq DESC LIMIT 1;
    ELSE
        SELECT d.* INTO delta FROM turnlog.trace_events d
        WHERE d.task_id = turn.task_id AND d.seq > since AND d.turn_no = turn.turn_no AND d.event_type = 'delta'
          AND d.text_range IS NOT NULL AND d.row_position IS NULL
        ORDER BY d.seq DESC LIMIT 1;
    END IF;
    RETURN CASE WHEN delta.seq > since THEN delta END;
END
$$;

-- Stamps the stream that a delta belongs to, its range there, and any change to the stream's row.
CREATE FUNCTION turnlog.place_delta(e turnlog.trace_events, turn turnlog.turns, of_text boolean, start int, words text)
RETURNS turnlog.trace_events
LANGUAGE plpgsql STABLE AS $$
DECLARE
    stream turnlog.lines := CASE WHEN of_text THEN turnlog.last_stream(e.task_id, e.turn_no) END;
    previous turnlog.trace_events;
    streamed int;
    status text;
BEGIN
    -- What follows a retracted stream stays hidden with it, unless it starts over.
    IF NOT of_text OR stream.status IN ('streaming', 'interrupted', 'blank')
       OR stream.status = 'retracted' AND start IS DISTINCT FROM 0 THEN
        previous := turnlog.previous_delta(turn, stream, of_text);
    END IF;
    streamed := coalesce(previous.text_range[2], 0);
    IF start > streamed THEN
        PERFORM turnlog.refuse('wrong_state',
            format('a delta at offset %s leaves a gap: %s characters have been streamed', start, streamed));
    ELSIF previous.seq IS NULL AND words = '' THEN
        RETURN e;
    END IF;
    e.target_seq := coalesce(previous.target_seq, e.seq);
    e.text_range := ARRAY[coalesce(start, streamed), coalesce(start, streamed) + length(words)];
    IF of_text THEN
        e.row_position := turnlog.position_of(e.turn_no, e.target_seq);
        e.step := CASE WHEN previous.seq IS NULL THEN e.row_position END;
        status := CASE
            WHEN previous.seq IS NOT NULL AND stream.status = 'retracted' THEN 'retracted'
            WHEN e.text_range[1] > 0 AND stream.status <> 'blank' THEN 'streaming'
            WHEN turnlog.is_blank(words) THEN 'blank' -- the row is shown once it has more than whitespace
            ELSE 'streaming' END;
        IF previous.seq IS NULL OR status <> stream.status OR e.message_type <> coalesce(stream.message_type, '') THEN
            e.row_status := status;
        END IF;
    END IF;
    IF previous.scrubbed AND (NOT of_text OR status = 'retracted') THEN -- it goes on from what was redacted
        RETURN turnlog.scrubbed(e, keep_digest => false);
    END IF;
    RETURN e;
END
$$;

CREATE FUNCTION turnlog.admit_delta(e turnlog.trace_events, turn turnlog.turns, hidden int8multirange)
RETURNS turnlog.trace_events
LANGUAGE plpgsql AS $$
DECLARE
    data json := turnlog.readable(e.data);
    kind text := coalesce(data ->> 'kind', 'text');
BEGIN
    IF json_typeof(data -> 'text') IS DISTINCT FROM 'string' OR kind NOT IN ('text', 'reasoning') THEN
        PERFORM turnlog.refuse('invalid_input', 'a delta needs a "text" string, and its "kind" is text or reasoning');
    END IF;
    PERFORM turnlog.require_writer(turn, e.attempt, hidden);
    e.turn_no := turn.turn_no;
    e.turn_id := turn.turn_id;
    IF e.meta IS NOT NULL AND kind = 'text' THEN
        e.message_type := turnlog.message_type_of(e.meta);
    END IF;
    RETURN turnlog.place_delta(e, turn, kind = 'text', turnlog.whole_number(data, 'offset'), data ->> 'text');
END
$$;

-- sql/admission/admit_ending.sql
-- When a worker stops, what it streamed stays, marked. A failure is a step, for the model's line about it.
CREATE FUNCTION turnlog.end_turn(e turnlog.trace_events, turn turnlog.turns, ending text) RETURNS turnlog.trace_events
LANGUAGE plpgsql STABLE AS $$
BEGIN
    e.ending := ending;
    e.delivery := CASE WHEN turn.delivery_status IS NOT NULL THEN ending END;
    e.step := CASE WHEN ending = 'failed' THEN turnlog.position_of(e.turn_no, e.seq) END;
    RETURN turnlog.settle_stream(
        e, e.turn_no, 'streaming', CASE WHEN ending = 'completed' THEN 'complete' ELSE 'interrupted' END);
END
$$;

-- Returns NULL for a retry. A cancel needs no attempt, and neither does the ending of a turn that nobody holds.
-- Only a dispatched turn may be ended after its lease, since nobody else will have been given it.
CREATE FUNCTION turnlog.admit_ending(e turnlog.trace_events, turn turnlog.turns, hidden int8multirange)
RETURNS turnlog.trace_events
LANGUAGE plpgsql AS $$
DECLARE
    ending text := substr(e.event_type, length('turn_') + 1);
    first turnlog.trace_events;
BEGIN
    IF e.attempt <> coalesce(turn.attempt, 0) AND turn.ending IS DISTINCT FROM 'cancelled' THEN
        PERFORM turnlog.refuse_attempt(turn, e.attempt);
    ELSIF turn.ending IS NOT NULL THEN
        first := turnlog.event_at(e.task_id, turn.moved_seq);
        IF first.event_type <> e.event_type THEN
            PERFORM turnlog.refuse_ended(turn);
        END IF;
        PERFORM turnlog.require_same(first, e);
        RETURN NULL;
    ELSIF turnlog.is_rewound(turn.turn_no, hidden)
          OR ending <> 'cancelled'
             AND (turn.delivery_status = 'claimed' OR turn.delivery_status = 'dispatched' AND e.attempt IS NULL) THEN
        PERFORM turnlog.require_writer(turn, e.attempt, hidden);
    END IF;
    RETURN turnlog.end_turn(e, turn, ending);
END
$$;

-- sql/admission/admit_edit.sql
-- The transcript row that an event made or wrote to, if any.
CREATE FUNCTION turnlog.line_of(e turnlog.trace_events) RETURNS turnlog.lines
LANGUAGE sql STABLE
RETURN turnlog.line_at((e).task_id, CASE
    WHEN (e).ending = 'failed' THEN (e).step
    WHEN (e).event_type = 'delta' THEN (e).row_position
    WHEN (e).role IS NOT NULL THEN turnlog.own_position((e).role, (e).turn_no, (e).seq, (e).row_position) END);

-- retracted and redacted: the event moves to the turn and step of what it hides. Any event of a row names that row.
CREATE FUNCTION turnlog.admit_hiding(e turnlog.trace_events) RETURNS turnlog.trace_events
LANGUAGE plpgsql STABLE AS $$
DECLARE
    target turnlog.trace_events := turnlog.event_at(e.task_id, turnlog.whole_number(turnlog.readable(e.data), 'seq'));
    line turnlog.lines := turnlog.line_of(target);
    turn turnlog.turns := turnlog.turn_at(e.task_id, target.turn_no);
BEGIN
    IF target.seq IS NULL OR e.event_type = 'retracted' AND target.role IS NULL AND line.position IS NULL THEN
        PERFORM turnlog.refuse('not_found', format('"seq" names no message of task %s', e.task_id));
    END IF;
    e := turnlog.in_turn(e, turn);
    e.target_seq := coalesce(line.message_seq, line.seq, target.seq);
    e.step := CASE WHEN target.role IS NOT NULL OR line.position IS NOT NULL
                   THEN (turnlog.event_at(e.task_id, e.target_seq)).step END;
    e.row_position := line.position;
    e.row_status := CASE WHEN line.status = 'discarded' THEN 'discarded'
                         WHEN line.status IS NOT NULL THEN 'retracted' END;
    IF line.status IN ('streaming', 'interrupted') THEN
        e.text_range := ARRAY[0, length(turnlog.streamed_prefix(e.task_id, line.seq, e.seq))];
    END IF;
    -- No worker is handed a question that is gone.
    IF line.delivery_status IN ('pending', 'waiting', 'outcome_unknown') THEN
        e.ending := 'cancelled';
        e.delivery := 'cancelled';
    END IF;
    RETURN e;
END
$$;

-- Marks the stream that is running in the turns that an event hides: those shown from its own on.
CREATE FUNCTION turnlog.interrupt_hidden(e turnlog.trace_events, head turnlog.task_heads) RETURNS turnlog.trace_events
LANGUAGE plpgsql STABLE AS $$
DECLARE
    running int := CASE WHEN head.live_turn >= e.turn_no THEN head.live_turn
                        ELSE turnlog.last_standing((turnlog.turn_at(e.task_id, NULL)).turn_no, head.hidden) END;
BEGIN
    RETURN CASE WHEN running >= e.turn_no THEN turnlog.settle_stream(e, running, 'streaming', 'interrupted') ELSE e END;
END
$$;

-- Returns NULL for a retry, which must not hide the turns that have replaced these.
CREATE FUNCTION turnlog.admit_rewind(e turnlog.trace_events, head turnlog.task_heads) RETURNS turnlog.trace_events
LANGUAGE plpgsql STABLE AS $$
DECLARE
    turn turnlog.turns := turnlog.required_turn(e.task_id, coalesce(turnlog.readable(e.data) ->> 'turn_id', e.turn_id));
    latest int := (turnlog.turn_at(e.task_id, NULL)).turn_no;
BEGIN
    IF turn.turn_no = 0 THEN
        PERFORM turnlog.refuse('invalid_input', 'turn 0 cannot be rewound: retract its messages');
    ELSIF turnlog.is_rewound(turn.turn_no, head.hidden) THEN
        RETURN NULL;
    END IF;
    e.covers := turnlog.whole_turns(turn.turn_no, latest) - head.hidden;
    RETURN turnlog.interrupt_hidden(turnlog.in_turn(e, turn), head);
END
$$;

-- An attempt is not needed for an edit, but one that is given must be current.
CREATE FUNCTION turnlog.check_attempt(e turnlog.trace_events, live_turn int) RETURNS void
LANGUAGE plpgsql STABLE AS $$
DECLARE
    turn turnlog.turns := turnlog.meant_turn(e.task_id, NULL, e.attempt, live_turn);
BEGIN
    IF e.attempt <> coalesce(turn.attempt, 0) THEN
        PERFORM turnlog.refuse_attempt(turn, e.attempt);
    END IF;
END
$$;

-- What changes the conversation or speaks of it, rather than adding to a turn.
CREATE FUNCTION turnlog.admit_edit(e turnlog.trace_events, head turnlog.task_heads) RETURNS turnlog.trace_events
LANGUAGE plpgsql AS $$
BEGIN
    IF e.attempt IS NOT NULL THEN
        PERFORM turnlog.check_attempt(e, head.live_turn);
    END IF;
    IF e.event_type IN ('retracted', 'redacted') THEN
        RETURN turnlog.admit_hiding(e);
    ELSIF e.event_type = 'rewound' THEN
        RETURN turnlog.admit_rewind(e, head);
    ELSIF e.event_type = 'switched' THEN
        RETURN turnlog.admit_switch(e, head);
    ELSIF e.event_type = 'annotated' THEN
        RETURN turnlog.admit_annotation(e, head.hidden);
    END IF;
    e := turnlog.in_turn(e, turnlog.standing_turn(e.task_id, e.turn_id, e.attempt, head));
    IF e.event_type = 'compacted' THEN
        RETURN turnlog.admit_summary(e, head);
    ELSIF e.event_type = 'snapshot' THEN
        RETURN turnlog.admit_snapshot(e);
    ELSIF e.event_type = 'configured' THEN
        RETURN turnlog.admit_configuration(e, head.configured_seq);
    ELSIF e.event_type = 'task_described' THEN
        PERFORM turnlog.check_id('owner', coalesce(turnlog.readable(e.data) ->> 'owner', 'nobody')),
                turnlog.check_payload('details', turnlog.merged_details(head.details, e.data), false);
    END IF;
    RETURN e;
END
$$;

-- sql/admission/admit_summary.sql
-- compacted: which positions the summary stands for. seen_seq is the last event that its writer saw.

-- Whole turns, but not one that has gained something since, or is still to be answered.
CREATE FUNCTION turnlog.summarised_turns(task text, last_turn int, seen_seq int) RETURNS int8multirange
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        SELECT turnlog.whole_turns(1, last_turn) - coalesce(range_agg(turnlog.whole_turns(turn_no, turn_no)), '{}')
        FROM (SELECT turnlog.turn_of(turnlog.touched_position(l.step, l.row_position, l.event_type))
              FROM turnlog.trace_events l WHERE l.task_id = task AND l.seq > seen_seq
              UNION
              SELECT q.turn_no FROM turnlog.queued_turns q
              WHERE q.task_id = task AND q.turn_no <= last_turn AND q.delivery_status <> 'outcome_unknown'
        ) AS exposed (turn_no) WHERE turn_no <= last_turn);
END
$$;

-- The steps after a running turn's question, but not one that has gained something since, or is unfinished.
CREATE FUNCTION turnlog.summarised_steps(task text, turn_no int, seen_seq int) RETURNS int8multirange
LANGUAGE plpgsql STABLE AS $$
DECLARE
    question bigint := turnlog.position_of(turn_no, (turnlog.turn_at(task, turn_no)).seq);
    until bigint := turnlog.position_of(turn_no, seen_seq + 1);
BEGIN
    RETURN (
        SELECT turnlog.positions(question + 1, until) - coalesce(range_agg(turnlog.step_span(task, step)), '{}')
        FROM (SELECT turnlog.touched_position(l.step, l.row_position, l.event_type)
              FROM turnlog.trace_events l WHERE l.task_id = task AND l.seq > seen_seq
              UNION
              SELECT r.step FROM turnlog.recorded_repairs r
              WHERE r.task_id = task AND r.step > question AND r.step < until
                AND (r.reason IN ('open call', 'stream') OR r.since > seen_seq)
        ) AS exposed (step) WHERE step > question AND step < until);
END
$$;

-- Whether more is to come of a turn: it has gone on, a worker has it or will, or the model has the next word.
CREATE FUNCTION turnlog.is_running(task text, last_turn int, seen_seq int) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
DECLARE
    ending record := turnlog.last_stored(task, turnlog.whole_turns(last_turn, last_turn));
BEGIN
    RETURN ending.awaits_reply IS TRUE
        OR NOT turnlog.position_of(last_turn) <@ turnlog.summarised_turns(task, last_turn, seen_seq)
        OR EXISTS (SELECT FROM turnlog.recorded_repairs r
                   WHERE r.task_id = task AND r.step = ending.resume AND r.reason IN ('open call', 'stream'));
END
$$;

-- A summary is refused if it may repeat what has been hidden since it was written.
CREATE FUNCTION turnlog.admit_summary(e turnlog.trace_events, head turnlog.task_heads) RETURNS turnlog.trace_events
LANGUAGE plpgsql STABLE AS $$
DECLARE
    data json := turnlog.readable(e.data);
    through_turn text := data ->> 'through_turn';
    seen_seq int := least(turnlog.whole_number(data, 'through_seq'), e.seq); -- if none is given, it saw all
BEGIN
    IF json_typeof(data -> 'summary') IS DISTINCT FROM 'string' OR turnlog.is_blank(data ->> 'summary')
       OR coalesce(through_turn, data ->> 'through_seq', '~0') = '~0' THEN -- neither, or turn 0
        PERFORM turnlog.refuse('invalid_input',
            'a compaction needs a "summary" text, and the turn_id of a "through_turn" or a "through_seq"');
    END IF;
    e.last_turn := CASE
        WHEN through_turn IS NOT NULL THEN (turnlog.required_turn(e.task_id, through_turn)).turn_no
        ELSE turnlog.last_spoken_turn(turnlog.whole_frame(head, turnlog.default_format(), seen_seq)) END;
    IF e.last_turn = 0 THEN
        PERFORM turnlog.refuse('invalid_input',
            format('task %s had no turn to summarise at seq %s', e.task_id, seen_seq));
    ELSIF turnlog.is_rewound(e.last_turn, head.hidden) OR EXISTS (
        SELECT FROM turnlog.trace_events l
        WHERE l.task_id = e.task_id AND l.seq > seen_seq AND turnlog.takes_away(l.event_type, l.step)
          AND (l.turn_no <= e.last_turn OR l.event_type = 'redacted')
    ) THEN
        PERFORM turnlog.refuse('wrong_state',
            'the summary covers something that has since been hidden: summarise again');
    END IF;
    e.covers := CASE WHEN through_turn IS NULL AND turnlog.is_running(e.task_id, e.last_turn, seen_seq)
                     THEN turnlog.summarised_turns(e.task_id, e.last_turn - 1, seen_seq)
                        + turnlog.summarised_steps(e.task_id, e.last_turn, seen_seq)
                     ELSE turnlog.summarised_turns(e.task_id, e.last_turn, seen_seq) END;
    RETURN e;
END
$$;

-- sql/admission/admit_snapshot.sql
-- Returns NULL for a retry: the name is the snapshot's key.
CREATE FUNCTION turnlog.admit_snapshot(e turnlog.trace_events) RETURNS turnlog.trace_events
LANGUAGE plpgsql STABLE AS $$
DECLARE
    data json := turnlog.readable(e.data);
    first turnlog.trace_events;
BEGIN
    PERFORM turnlog.check_id('a snapshot''s name', data ->> 'name');
    IF NOT turnlog.is_json_object(data ->> 'context') THEN
        PERFORM turnlog.refuse('invalid_input', 'a snapshot needs a "context"');
    ELSIF turnlog.nests_too_deep(data ->> 'context', 210) THEN -- a message's 200, within a request
        PERFORM turnlog.refuse('too_large', 'a snapshot''s context nests too deeply');
    END IF;
    e.name := data ->> 'name';
    first := turnlog.snapshot_named(e.task_id, e.name);
    IF first.seq IS NULL THEN
        RETURN e;
    ELSIF first.scrubbed OR NOT turnlog.has_content(first, e.event_type, NULL, e.data, e.meta) THEN
        PERFORM turnlog.refuse('key_conflict',
            format('task %s already has, or had, another snapshot named %s', e.task_id, e.name));
    END IF;
    RETURN NULL;
END
$$;

-- sql/delivery/fence.sql
CREATE FUNCTION turnlog.is_live(delivery_status text) RETURNS boolean
LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN delivery_status IN ('claimed', 'dispatched');

CREATE FUNCTION turnlog.refuse_attempt(turn turnlog.turns, attempt int) RETURNS void
LANGUAGE plpgsql STABLE AS $$
BEGIN
    PERFORM turnlog.refuse('stale_attempt', format('turn %s of task %s %s', turn.turn_id, turn.task_id, CASE
        WHEN attempt IS NULL THEN 'was submitted: claim it, and pass the attempt that claim returns'
        WHEN attempt = turn.attempt
            THEN format('is %s, and the lease of attempt %s is over', turn.delivery_status, attempt)
        ELSE format('is not held by attempt %s', attempt) END));
END
$$;

CREATE FUNCTION turnlog.refuse_ended(turn turnlog.turns) RETURNS void
LANGUAGE sql STABLE
RETURN turnlog.refuse('turn_ended', format(
    'turn %s of task %s has ended: %s', (turn).turn_id, (turn).task_id, coalesce((turn).ending, 'it was rewound')));

CREATE FUNCTION turnlog.require_submitted(turn turnlog.turns) RETURNS void
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF turn.delivery_status IS NULL THEN
        PERFORM turnlog.refuse('wrong_state',
            format('turn %s of task %s was not submitted', turn.turn_id, turn.task_id));
    END IF;
END
$$;

-- A worker may write to a turn that has not ended. If the turn was submitted, it must hold the lease.
CREATE FUNCTION turnlog.is_closed_to(attempt int, holder int, delivery_status text, due_at timestamptz, ending text)
RETURNS boolean
LANGUAGE sql
RETURN ending IS NOT NULL OR attempt IS DISTINCT FROM holder
    OR delivery_status IS NOT NULL AND NOT (turnlog.is_live(delivery_status) AND due_at > clock_timestamp());

CREATE FUNCTION turnlog.require_writer(turn turnlog.turns, attempt int, hidden int8multirange) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF turnlog.is_rewound(turn.turn_no, hidden)
       OR turn.ending IS NOT NULL AND (attempt IS NULL OR attempt = turn.attempt OR turn.ending = 'cancelled') THEN
        PERFORM turnlog.refuse_ended(turn);
    ELSIF turnlog.is_closed_to(attempt, turn.attempt, turn.delivery_status, turn.due_at, turn.ending) THEN
        PERFORM turnlog.refuse_attempt(turn, attempt);
    END IF;
END
$$;

-- sql/delivery/admit_move.sql
CREATE FUNCTION turnlog.lease_end(data json) RETURNS timestamptz
LANGUAGE plpgsql AS $$
DECLARE
    given text := turnlog.readable(data) ->> 'lease';
    lease interval := substring(given FROM '^[0-9]{1,9}(?:\.[0-9]+)?(?: ?(?:ms|s|(?:second|minute|hour|day)s?))?$');
BEGIN
    IF lease IS NULL OR lease <= '0' THEN
        PERFORM turnlog.refuse('invalid_input',
            'a "lease" must be a positive number of seconds, or a text such as "5 minutes"');
    END IF;
    PERFORM turnlog.check_time('the end of a lease', clock_timestamp() + least(lease, '10000 years'));
    RETURN clock_timestamp() + lease;
END
$$;

CREATE FUNCTION turnlog.max_attempts(data json) RETURNS int
LANGUAGE sql STABLE
RETURN coalesce(turnlog.whole_number(turnlog.readable(data), 'max_attempts'), 5);

-- Checks a claim's worker, lease and max_attempts, and returns when that lease would end.
CREATE FUNCTION turnlog.checked_terms(terms json) RETURNS timestamptz
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM turnlog.check_id('worker', turnlog.readable(terms) ->> 'worker');
    IF turnlog.max_attempts(terms) < 1 THEN
        PERFORM turnlog.refuse('invalid_input', '"max_attempts" must be at least 1');
    END IF;
    RETURN turnlog.lease_end(terms);
END
$$;

-- Turns are claimed in order, so this is the live claim if there is one, and else the first pending turn.
CREATE FUNCTION turnlog.first_due(task text) RETURNS turnlog.turns
LANGUAGE plpgsql STABLE AS $$
DECLARE
    turn turnlog.turns;
BEGIN
    SELECT q.* INTO turn FROM turnlog.queued_turns q
    WHERE q.task_id = task AND q.due_at IS NOT NULL ORDER BY q.turn_no LIMIT 1;
    RETURN turn;
END
$$;

-- The claim's own seq is the attempt: unique within the task, so a zombie of one turn cannot write into the next.
CREATE FUNCTION turnlog.admit_claim(e turnlog.trace_events) RETURNS turnlog.trace_events
LANGUAGE plpgsql AS $$
DECLARE
    turn turnlog.turns := turnlog.first_due(e.task_id);
BEGIN
    e.due_at := turnlog.checked_terms(e.data);
    IF turn.delivery_status IS DISTINCT FROM 'pending' OR e.turn_id <> turn.turn_id THEN
        PERFORM turnlog.refuse('wrong_state',
            format('task %s has a live claim, or this is not its first pending turn', e.task_id));
    ELSIF EXISTS (SELECT FROM turnlog.overtaken_by(turn)) THEN
        PERFORM turnlog.refuse('wrong_state',
            format('an earlier turn of task %s waits for approval: cancel it first, as claim does', e.task_id));
    END IF;
    e.attempt := e.seq;
    e.delivery := 'claimed';
    RETURN turnlog.settle_stream(turnlog.in_turn(e, turn), turn.turn_no, 'interrupted', 'discarded');
END
$$;

CREATE FUNCTION turnlog.lacks_question(turn turnlog.turns) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (turnlog.line_at(turn.task_id, turnlog.position_of(turn.turn_no))).status = 'retracted';
END
$$;

-- Anyone may record that a lease is over. Its holder may give it up early.
CREATE FUNCTION turnlog.admit_expiry(e turnlog.trace_events, turn turnlog.turns) RETURNS turnlog.trace_events
LANGUAGE plpgsql AS $$
BEGIN
    IF e.attempt <> coalesce(turn.attempt, 0) THEN
        PERFORM turnlog.refuse_attempt(turn, e.attempt);
    ELSIF turnlog.is_live(turn.delivery_status) IS NOT TRUE
          OR e.attempt IS NULL AND turn.due_at > clock_timestamp() THEN
        PERFORM turnlog.refuse('wrong_state',
            format('turn %s of task %s has no lease that is over', turn.turn_id, e.task_id));
    ELSIF turn.delivery_status = 'dispatched' OR turnlog.has_call_in_flight(turn) THEN
        e.delivery := 'outcome_unknown';
    ELSIF turnlog.lacks_question(turn) THEN
        RETURN turnlog.end_turn(e, turn, 'cancelled');
    ELSIF turn.lapses + 1 >= turnlog.max_attempts((turnlog.event_at(e.task_id, turn.attempt)).data) THEN
        RETURN turnlog.end_turn(e, turn, 'failed');
    ELSE
        e.delivery := 'pending';
        e.due_at := least(turn.due_at, clock_timestamp());
    END IF;
    RETURN turnlog.settle_stream(e, e.turn_no, 'streaming', 'interrupted');
END
$$;

-- Whether a later turn has been claimed.
CREATE FUNCTION turnlog.is_overtaken(turn turnlog.turns, hidden int8multirange) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
DECLARE
    task text := turn.task_id;
BEGIN
    RETURN EXISTS (
        SELECT FROM turnlog.turns t
        WHERE t.task_id = task AND t.turn_no > turn.turn_no AND t.claims > 0
          AND NOT turnlog.is_rewound(t.turn_no, hidden));
END
$$;

CREATE FUNCTION turnlog.admit_requeue(e turnlog.trace_events, turn turnlog.turns, hidden int8multirange)
RETURNS turnlog.trace_events
LANGUAGE plpgsql AS $$
BEGIN
    IF turn.ending IS NOT NULL THEN
        PERFORM turnlog.refuse_ended(turn);
    ELSIF turn.delivery_status = 'pending' THEN
        RETURN NULL;
    ELSIF e.attempt <> turn.attempt THEN
        PERFORM turnlog.refuse_attempt(turn, e.attempt);
    ELSIF turnlog.is_live(turn.delivery_status) THEN
        PERFORM turnlog.refuse('wrong_state',
            format('turn %s of task %s is %s, not waiting', turn.turn_id, e.task_id, turn.delivery_status));
    ELSIF turnlog.lacks_question(turn) THEN
        RETURN turnlog.end_turn(e, turn, 'cancelled');
    ELSIF turnlog.is_overtaken(turn, hidden) THEN
        PERFORM turnlog.refuse('wrong_state',
            format('a turn of task %s after %s has been claimed', e.task_id, turn.turn_id));
    END IF;
    e.delivery := 'pending';
    e.due_at := clock_timestamp();
    RETURN e;
END
$$;

-- The turn stays pending, in its place. See agent/steering.sql.
CREATE FUNCTION turnlog.admit_steering(e turnlog.trace_events, turn turnlog.turns) RETURNS turnlog.trace_events
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF turnlog.last_move(turn) = 'delivery_steered' THEN
        RETURN NULL;
    ELSIF turn.moved_seq IS NOT NULL THEN
        PERFORM turnlog.refuse('wrong_state',
            format('turn %s of task %s has begun or ended, so it cannot steer', turn.turn_id, e.task_id));
    END IF;
    e.delivery := turn.delivery_status;
    e.due_at := turn.due_at;
    RETURN e;
END
$$;

-- Returns NULL for a move that has been made already.
CREATE FUNCTION turnlog.admit_move(e turnlog.trace_events, turn turnlog.turns, hidden int8multirange)
RETURNS turnlog.trace_events
LANGUAGE plpgsql AS $$
BEGIN
    IF turn.delivery_status IS NULL THEN
        PERFORM turnlog.require_submitted(turn);
    ELSIF e.event_type = 'delivery_steered' THEN
        RETURN turnlog.admit_steering(e, turn);
    ELSIF e.event_type = 'delivery_expired' THEN
        RETURN turnlog.admit_expiry(e, turn);
    ELSIF e.event_type = 'delivery_requeued' THEN
        RETURN turnlog.admit_requeue(e, turn, hidden);
    ELSIF e.event_type = 'delivery_suspended' AND turn.delivery_status = 'waiting' AND e.attempt = turn.attempt THEN
        RETURN NULL;
    END IF;
    PERFORM turnlog.require_writer(turn, e.attempt, hidden);
    IF e.event_type = 'delivery_suspended' THEN
        e.delivery := 'waiting';
        RETURN turnlog.settle_stream(e, e.turn_no, 'streaming', 'interrupted');
    ELSIF e.event_type = 'delivery_renewed' THEN
        e.delivery := turn.delivery_status;
        e.due_at := turnlog.lease_end(CASE WHEN turnlog.readable(e.data) ->> 'lease' IS NULL
            THEN (turnlog.event_at(e.task_id, turn.attempt)).data ELSE e.data END);
    ELSIF turn.delivery_status = 'dispatched' THEN
        RETURN NULL;
    ELSE
        e := turnlog.with_approved_calls(e, turn);
        e.delivery := 'dispatched';
        e.due_at := turn.due_at;
    END IF;
    RETURN e;
END
$$;

-- sql/log/notify.sql
CREATE FUNCTION turnlog.notify() RETURNS trigger
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM pg_notify('turnlog', NEW.task_id);
    RETURN NULL;
END
$$;

CREATE TRIGGER notify AFTER INSERT ON turnlog.trace_events FOR EACH ROW EXECUTE FUNCTION turnlog.notify();
ALTER TABLE turnlog.trace_events DISABLE TRIGGER notify;

COMMENT ON TRIGGER notify ON turnlog.trace_events IS
    'Sends the task_id on channel "turnlog". Off unless you enable it: a notifying commit takes a cluster-wide lock.';

-- sql/log/append_event.sql
DO $$ BEGIN IF to_regtype('turnlog.receipt') IS NULL THEN CREATE TYPE turnlog.receipt AS (task_id text, turn_id text, first_seq int, seq int); END IF; END $$;

COMMENT ON TYPE turnlog.receipt IS 'The seq of the first and of the last event stored, and the turn of the last.';

CREATE FUNCTION turnlog.receipt_of(e turnlog.trace_events) RETURNS turnlog.receipt
LANGUAGE plpgsql STABLE AS $$
DECLARE
    last int := e.seq + coalesce(e.batch[2], 0);
BEGIN
    RETURN ROW(e.task_id::text, (turnlog.event_at(e.task_id, last)).turn_id::text,
               e.seq - coalesce(e.batch[1], 0), last);
END
$$;

-- The event that a retry repeated: the one with its key, else the one that put its turn in the state it asked for.
CREATE FUNCTION turnlog.repeated_event(task text, event_type text, data json, turn_id text, event_id text, attempt int)
RETURNS turnlog.trace_events
LANGUAGE plpgsql STABLE AS $$
DECLARE
    first turnlog.trace_events :=
        turnlog.keyed_event(task, event_id, CASE WHEN event_type = 'message' THEN turn_id END);
    turn turnlog.turns;
    head turnlog.task_heads;
BEGIN
    IF first.seq IS NOT NULL THEN
        RETURN first;
    ELSIF event_type = 'snapshot' THEN
        RETURN turnlog.snapshot_named(task, turnlog.readable(data) ->> 'name');
    END IF;
    IF turnlog.changes_line(event_type) THEN
        turn := turnlog.turn_named(task, coalesce(turnlog.readable(data) ->> 'turn_id', turn_id));
        first := turnlog.last_flip(task, turn.turn_no);
        IF first.seq IS NULL OR event_type = 'switched' AND first.turn_id <> turn.turn_id THEN
            RETURN turnlog.event_at(task, greatest(turn.seq, 1)); -- no event opens turn 0
        END IF;
        RETURN first;
    END IF;
    SELECT h.* INTO head FROM turnlog.task_heads h WHERE h.task_id = task;
    IF event_type = 'configured' THEN
        RETURN turnlog.event_at(task, head.configured_seq);
    END IF;
    turn := turnlog.begun_turn(task, turn_id, attempt, head);
    RETURN turnlog.event_at(task, coalesce(turn.moved_seq, turn.seq));
END
$$;

CREATE FUNCTION turnlog.append_event(
    task_id text, event_type text, data json DEFAULT '{}', turn_id text DEFAULT NULL, event_id text DEFAULT NULL,
    attempt int DEFAULT NULL, meta json DEFAULT NULL, expected_seq int DEFAULT NULL,
    created_at timestamptz DEFAULT NULL, format text DEFAULT NULL, delivery text DEFAULT NULL, tenant text DEFAULT NULL,
    seen text DEFAULT NULL
) RETURNS turnlog.receipt
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    receipt turnlog.receipt;
BEGIN
    tenant := turnlog.current_tenant(tenant);
    -- Citus would refuse a NULL task_id before the trigger could.
    INSERT INTO turnlog.trace_events AS e
           (task_id, event_type, data, turn_id, event_id, attempt, meta,
            expected_seq, created_at, format, delivery, tenant, seen)
    VALUES (coalesce(task_id, ''), event_type, data, turn_id, event_id, attempt, meta,
            expected_seq, created_at, format, delivery, tenant, seen::json)
    RETURNING e.task_id, e.turn_id, e.seq, e.seq INTO receipt;
    IF NOT FOUND THEN
        RETURN turnlog.receipt_of(turnlog.repeated_event(task_id, event_type, data, turn_id, event_id, attempt));
    ELSIF event_type IN ('turn_cancelled', 'rewound', 'switched') THEN
        PERFORM turnlog.cancel_subtasks(task_id, receipt.seq);
    END IF;
    RETURN receipt;
END
$$;

COMMENT ON FUNCTION turnlog.append_event IS
    'Appends one event of any type and returns its receipt. A retry returns the first receipt.';

-- sql/log/append.sql
CREATE FUNCTION turnlog.role_of(format text, message json, meta json) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    PERFORM turnlog.check_payload('a message', message, false), turnlog.check_payload('meta', meta, false);
    RETURN (turnlog.read_message(format, message, meta)).role;
END
$$;

-- The index of the first message in a batch, from some index on, whose role is not one of these. NULL if none is.
CREATE FUNCTION turnlog.first_not_in(format text, messages json[], metas json[], start int, roles text[]) RETURNS int
LANGUAGE plpgsql STABLE AS $$
BEGIN
    FOR n IN start..cardinality(messages) LOOP
        IF turnlog.role_of(format, messages[n], metas[n]) <> ALL (roles) THEN
            RETURN n;
        END IF;
    END LOOP;
    RETURN NULL;
END
$$;

-- The indexes of the messages for the model alone that a question follows directly. They belong to its turn, but for
-- the instructions that a conversation begins with, which are turn 0's.
CREATE FUNCTION turnlog.lead_ins(task text, format text, messages json[], metas json[]) RETURNS int4multirange
LANGUAGE plpgsql STABLE AS $$
DECLARE
    n int := 1;
    next int;
    leading_in int4multirange := '{}';
    opener int; -- the index of the conversation's first question; 0 if that is stored already
BEGIN
    WHILE n < cardinality(messages) LOOP
        next := n + 1;
        IF turnlog.mentions(metas[n], '{%audience%}') OR turnlog.mentions(messages[n], '{%system%, %developer%}') THEN
            opener := coalesce(opener, CASE WHEN (turnlog.turn_at(task, NULL)).turn_no > 0 THEN 0 END,
                               turnlog.first_not_in(format, messages, metas, 1, '{system, assistant, tool}'), n);
            IF n > opener OR turnlog.readable(metas[n]) ->> 'audience' = 'model' THEN
                next := coalesce(turnlog.first_not_in(format, messages, metas, n, '{system}'), cardinality(messages));
                IF next > n AND turnlog.role_of(format, messages[next], metas[next]) = 'user' THEN
                    leading_in := leading_in + int4multirange(int4range(n, next));
                END IF;
            END IF;
        END IF;
        n := greatest(next, n + 1);
    END LOOP;
    RETURN leading_in;
END
$$;

-- meta is a list with one entry for each message, or one object for all. Then only the last has its usage.
CREATE FUNCTION turnlog.batch_metas(meta json, size int) RETURNS json[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    shared json := meta;
BEGIN
    IF json_typeof(meta) = 'array' THEN
        IF json_array_length(meta) <> size THEN
            PERFORM turnlog.refuse('invalid_input', 'a list given as meta must have one entry for each message');
        END IF;
        RETURN ARRAY(SELECT CASE WHEN json_typeof(m) <> 'null' THEN m END FROM json_array_elements(meta) m);
    ELSIF json_typeof(meta) = 'null' THEN
        RETURN NULL;
    ELSIF turnlog.readable(meta) -> 'usage' IS NOT NULL THEN
        shared := turnlog.without_keys(meta, '{usage}');
    END IF;
    RETURN array_fill(shared, ARRAY[size - 1]) || meta;
END
$$;

-- A retry key covers the whole batch, and the turn that it names.
CREATE FUNCTION turnlog.require_same_batch(
    first turnlog.trace_events, messages json[], metas json[], format text, named_turn text, opener int
) RETURNS void
LANGUAGE plpgsql STABLE AS $$
DECLARE
    stored turnlog.trace_events;
BEGIN
    IF (first.batch[1] + 1 + first.batch[2]) IS DISTINCT FROM cardinality(messages) THEN
        PERFORM turnlog.refuse_key(first);
    END IF;
    PERFORM turnlog.check_payload('a message', message, false) FROM unnest(messages) AS message;
    FOR n IN 1..cardinality(messages) LOOP
        stored := turnlog.event_at(first.task_id, first.seq - first.batch[1] + n - 1);
        IF turnlog.has_content(stored, 'message', format, messages[n], metas[n]) IS NOT TRUE
           OR n = coalesce(opener, 1) AND NOT turnlog.may_have_named(stored, named_turn) THEN
            PERFORM turnlog.refuse_key(first);
        END IF;
    END LOOP;
END
$$;

-- turn_id goes to the first opener, to what leads in to it and to what follows it; with no opener, to all.
CREATE FUNCTION turnlog.append_batch(
    task text, messages json[], metas json[], in_format text, named_turn text, retry_key text, fence int,
    expected int, at timestamptz, for_tenant text, cursor json
) RETURNS turnlog.receipt
LANGUAGE plpgsql AS $$
DECLARE
    size int := cardinality(messages);
    opener int := CASE WHEN named_turn IS NOT NULL
                       THEN turnlog.first_not_in(in_format, messages, metas, 1, '{system, assistant, tool}') END;
    leading_in int4multirange := turnlog.lead_ins(task, in_format, messages, metas);
    first turnlog.trace_events;
    next turnlog.trace_events;
    receipt turnlog.receipt;
BEGIN
    IF retry_key IS NOT NULL OR opener IS NOT NULL THEN
        PERFORM turnlog.check_id('task_id', task),
                turnlog.check_id('tenant', coalesce(nullif(for_tenant, ''), 'default')),
                turnlog.lock_task(task, for_tenant);
        first := turnlog.keyed_event(task, retry_key, CASE WHEN opener IS NOT NULL THEN named_turn END);
        IF first.seq IS NOT NULL THEN
            PERFORM turnlog.require_same_batch(first, messages, metas, in_format, named_turn, opener);
            RETURN turnlog.receipt_of(first);
        END IF;
    END IF;
    FOR n IN 1..size LOOP
        next.batch := CASE WHEN n = opener OR n = 1 AND retry_key IS NOT NULL THEN ARRAY[n - 1, size - n] END;
        next.role := CASE WHEN n <@ leading_in THEN 'system' END; -- tells admit_message that it leads in
        next.turn_id := CASE WHEN n >= coalesce(opener, 1) OR int4range(n, opener) <@ leading_in THEN named_turn END;
        next.data := messages[n];
        next.meta := metas[n];
        next.nonce := n - 1; -- for an error to name the message by. The trigger then draws the real one
        INSERT INTO turnlog.trace_events AS e
               (task_id, event_type, data, turn_id, event_id, attempt, meta,
                expected_seq, created_at, format, tenant, seen, batch, role, nonce)
        VALUES (coalesce(task, ''), 'message', next.data, next.turn_id, retry_key, fence, next.meta,
                expected, at, in_format, for_tenant, cursor, next.batch, next.role, next.nonce)
        RETURNING e.task_id, e.turn_id, e.seq - size + 1, e.seq INTO receipt;
        retry_key := NULL;
        expected := CASE WHEN expected IS NOT NULL THEN receipt.seq END;
    END LOOP;
    RETURN receipt;
END
$$;

-- For what is larger than one message may be. A custom plan would copy it.
CREATE FUNCTION turnlog.is_batch_of_smaller(messages json) RETURNS boolean
LANGUAGE plpgsql STABLE SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    IF json_typeof(messages) <> 'array' THEN
        RETURN false;
    END IF;
    RETURN NOT EXISTS (SELECT FROM json_array_elements(messages) m WHERE turnlog.is_plainly_too_large(m));
END
$$;

CREATE FUNCTION turnlog.append(
    task_id text, messages json, format text DEFAULT NULL, turn_id text DEFAULT NULL,
    event_id text DEFAULT NULL, attempt int DEFAULT NULL, meta json DEFAULT NULL, expected_seq int DEFAULT NULL,
    created_at timestamptz DEFAULT NULL, tenant text DEFAULT NULL, seen text DEFAULT NULL
) RETURNS turnlog.receipt
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    batch json[];
    metas json[];
BEGIN
    IF turnlog.is_plainly_too_large(messages) AND NOT turnlog.is_batch_of_smaller(messages) THEN
        PERFORM turnlog.refuse('too_large', 'a message is larger than 64 MiB'); -- before storing it makes copies
    END IF;
    messages := turnlog.receive(format, messages);
    IF json_typeof(messages) = 'array' THEN
        batch := ARRAY(SELECT json_array_elements(messages));
        IF cardinality(batch) = 0 THEN
            PERFORM turnlog.refuse('invalid_input', 'there are no messages to append');
        ELSIF cardinality(batch) > 100000 THEN
            PERFORM turnlog.refuse('too_large', 'a batch has more than 100000 messages');
        ELSIF meta IS NOT NULL THEN
            metas := turnlog.batch_metas(meta, cardinality(batch));
        END IF;
        IF cardinality(batch) > 1 THEN
            RETURN turnlog.append_batch(task_id, batch, metas, turnlog.known_format(format), turn_id, event_id,
                attempt, expected_seq, created_at, turnlog.current_tenant(tenant), seen::json);
        END IF;
        messages := batch[1];
        meta := metas[1];
    END IF;
    RETURN turnlog.append_event(task_id, 'message', messages, turn_id, event_id, attempt, meta,
        expected_seq, created_at, format, NULL, tenant, seen);
END
$$;

COMMENT ON FUNCTION turnlog.append IS
    'Appends one message or an array of them, atomically, and returns the receipt. A retry returns the first receipt.';

-- sql/log/edits.sql
-- Each of these appends one event, and holds no rule of its own.

CREATE FUNCTION turnlog.retract(
    task_id text, seq int, tenant text DEFAULT NULL
) RETURNS turnlog.receipt
LANGUAGE sql
RETURN turnlog.append_event(task_id, 'retracted', json_build_object('seq', seq), tenant => tenant);

COMMENT ON FUNCTION turnlog.retract IS 'Hides one message from the user and the model.';

CREATE FUNCTION turnlog.rewind(
    task_id text, turn_id text DEFAULT NULL, tenant text DEFAULT NULL
) RETURNS turnlog.receipt
LANGUAGE sql
RETURN turnlog.append_event(task_id, 'rewound', json_build_object('turn_id', turn_id), tenant => tenant);

COMMENT ON FUNCTION turnlog.rewind IS 'Hides that turn and all later ones, and cancels those unfinished.';

CREATE FUNCTION turnlog.compact_json(
    task_id text, summary json, through_turn text DEFAULT NULL, through_seq int DEFAULT NULL,
    event_id text DEFAULT NULL, tenant text DEFAULT NULL
) RETURNS turnlog.receipt
LANGUAGE sql
RETURN turnlog.append_event(task_id, 'compacted',
    json_build_object('summary', summary, 'through_turn', through_turn, 'through_seq', through_seq),
    event_id => event_id, tenant => tenant);

COMMENT ON FUNCTION turnlog.compact_json IS 'compact, with the summary as a JSON string, which can hold any character.';

CREATE FUNCTION turnlog.compact(
    task_id text, summary text, through_turn text DEFAULT NULL, through_seq int DEFAULT NULL,
    event_id text DEFAULT NULL, tenant text DEFAULT NULL
) RETURNS turnlog.receipt
LANGUAGE sql
RETURN turnlog.compact_json(task_id, to_json(summary), through_turn, through_seq, event_id, tenant);

COMMENT ON FUNCTION turnlog.compact IS
    'Gives the model a summary in place of those turns. through_seq is the last event that the summariser saw. '
    'With only that, it also stands for the running turn''s steps so far.';

-- sql/log/configure.sql
CREATE FUNCTION turnlog.configure(
    task_id text, system json DEFAULT NULL, tools json DEFAULT NULL, format text DEFAULT NULL, tenant text DEFAULT NULL
) RETURNS turnlog.receipt
LANGUAGE sql
RETURN turnlog.append_event(task_id, 'configured',
    json_build_object('format', format, 'system', system, 'tools', tools), tenant => tenant);

COMMENT ON FUNCTION turnlog.configure IS
    'Sets the instructions and the tool definitions that every context has from now on. A repeat stores nothing.';

-- sql/delivery/submit.sql
-- What a new message does about the turn that was claimed or pending when it came.
CREATE FUNCTION turnlog.meet_busy_turn(busy turnlog.turns, if_busy text, new_turn text, for_tenant text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF if_busy = 'reject' THEN
        PERFORM turnlog.refuse('wrong_state',
            format('task %s is busy: turn %s is %s', busy.task_id, busy.turn_id, busy.delivery_status));
    ELSIF if_busy = 'steer' THEN
        PERFORM turnlog.append_event(busy.task_id, 'delivery_steered', '{}', new_turn, tenant => for_tenant);
    ELSIF busy.claims > 0 THEN
        PERFORM turnlog.cancel(busy.task_id, busy.turn_id, tenant => for_tenant);
    END IF;
END
$$;

-- The message goes first, because only its admission can tell a retry, which must reject or interrupt nothing.
CREATE FUNCTION turnlog.submit(
    task_id text, message json, turn_id text DEFAULT NULL, format text DEFAULT NULL,
    event_id text DEFAULT NULL, meta json DEFAULT NULL, expected_seq int DEFAULT NULL, tenant text DEFAULT NULL,
    if_busy text DEFAULT 'queue'
) RETURNS turnlog.receipt
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    receipt turnlog.receipt;
    busy turnlog.turns;
    last_seq int;
BEGIN
    IF if_busy <> 'queue' THEN
        IF if_busy NOT IN ('reject', 'interrupt', 'steer') THEN
            PERFORM turnlog.refuse('invalid_input', 'if_busy must be queue, reject, interrupt or steer');
        END IF;
        PERFORM turnlog.check_id('task_id', task_id), turnlog.lock_task(task_id, turnlog.current_tenant(tenant));
        busy := turnlog.first_due(task_id);
        last_seq := CASE WHEN busy.task_id IS NOT NULL THEN turnlog.last_seq(task_id) END;
    END IF;
    receipt := turnlog.append_event(task_id, 'message', message, turn_id, event_id, NULL, meta, expected_seq,
        format => format, delivery => 'pending', tenant => tenant);
    IF receipt.seq > last_seq THEN
        PERFORM turnlog.meet_busy_turn(busy, if_busy, receipt.turn_id, tenant);
    END IF;
    RETURN receipt;
END
$$;

COMMENT ON FUNCTION turnlog.submit IS
    'Appends a user message and queues its turn for a worker. if_busy: queue, reject, interrupt or steer.';

-- sql/delivery/moves.sql
-- Each of these appends one event, and holds no rule of its own.

CREATE FUNCTION turnlog.renew(
    task_id text, turn_id text DEFAULT NULL, attempt int DEFAULT NULL,
    lease interval DEFAULT NULL, tenant text DEFAULT NULL
) RETURNS turnlog.receipt
LANGUAGE sql
RETURN turnlog.append_event(task_id, 'delivery_renewed', json_build_object('lease', extract(epoch FROM lease)), turn_id,
    attempt => attempt, tenant => tenant);

COMMENT ON FUNCTION turnlog.renew IS 'Restarts the lease, for as long as the claim asked unless told otherwise.';

CREATE FUNCTION turnlog.dispatch(
    task_id text, turn_id text DEFAULT NULL, attempt int DEFAULT NULL, tenant text DEFAULT NULL, call text DEFAULT NULL
) RETURNS turnlog.receipt
LANGUAGE sql
RETURN CASE WHEN call IS NULL
    THEN turnlog.append_event(task_id, 'delivery_dispatched', '{}', turn_id, attempt => attempt, tenant => tenant)
    ELSE turnlog.append_event(task_id, 'call_dispatched', json_build_object('call', call), turn_id,
        'turnlog.dispatch:' || attempt::text || ':' || call, attempt, tenant => tenant) END;

COMMENT ON FUNCTION turnlog.dispatch IS
    'Commit this before a side effect. The turn is then not redelivered by itself: '
    'given a call, until that has its result; else never.';

CREATE FUNCTION turnlog.suspend(
    task_id text, turn_id text DEFAULT NULL, attempt int DEFAULT NULL, tenant text DEFAULT NULL
) RETURNS turnlog.receipt
LANGUAGE sql
RETURN turnlog.append_event(task_id, 'delivery_suspended', '{}', turn_id, attempt => attempt, tenant => tenant);

COMMENT ON FUNCTION turnlog.suspend IS 'Parks the turn, with no lease, until it is requeued.';

CREATE FUNCTION turnlog.requeue(
    task_id text, turn_id text DEFAULT NULL, attempt int DEFAULT NULL, tenant text DEFAULT NULL
) RETURNS turnlog.receipt
LANGUAGE sql
RETURN turnlog.append_event(task_id, 'delivery_requeued', '{}', turn_id, attempt => attempt, tenant => tenant);

COMMENT ON FUNCTION turnlog.requeue IS 'Makes a waiting or outcome_unknown turn pending again.';

CREATE FUNCTION turnlog.complete(
    task_id text, turn_id text DEFAULT NULL, attempt int DEFAULT NULL, tenant text DEFAULT NULL
) RETURNS turnlog.receipt
LANGUAGE sql
RETURN turnlog.append_event(task_id, 'turn_completed', '{}', turn_id, attempt => attempt, tenant => tenant);

COMMENT ON FUNCTION turnlog.complete IS 'Ends the turn well.';

-- A text argument cannot hold a NUL or half a surrogate pair, and a JSON string can.
CREATE FUNCTION turnlog.fail_json(
    task_id text, turn_id text DEFAULT NULL, attempt int DEFAULT NULL, step json DEFAULT NULL, reason json DEFAULT NULL,
    detail json DEFAULT NULL, tenant text DEFAULT NULL
) RETURNS turnlog.receipt
LANGUAGE sql
RETURN turnlog.append_event(task_id, 'turn_failed', json_build_object('step', step, 'reason', reason, 'detail', detail),
    turn_id, attempt => attempt, tenant => tenant);

COMMENT ON FUNCTION turnlog.fail_json IS 'fail, with step and reason as JSON strings, which can hold any character.';

CREATE FUNCTION turnlog.fail(
    task_id text, turn_id text DEFAULT NULL, attempt int DEFAULT NULL, step text DEFAULT NULL, reason text DEFAULT NULL,
    detail json DEFAULT NULL, tenant text DEFAULT NULL
) RETURNS turnlog.receipt
LANGUAGE sql
RETURN turnlog.fail_json(task_id, turn_id, attempt, to_json(step), to_json(reason), detail, tenant);

COMMENT ON FUNCTION turnlog.fail IS
    'Ends the turn. The user gets a fixed notice, the model step and reason, neither the detail.';

CREATE FUNCTION turnlog.cancel(
    task_id text, turn_id text DEFAULT NULL, attempt int DEFAULT NULL, tenant text DEFAULT NULL
) RETURNS turnlog.receipt
LANGUAGE sql
RETURN turnlog.append_event(task_id, 'turn_cancelled', '{}', turn_id, attempt => attempt, tenant => tenant);

COMMENT ON FUNCTION turnlog.cancel IS 'Ends the turn and adds no message. Its worker learns of it at its next write.';

-- sql/delivery/claim.sql
DO $$ BEGIN IF to_regtype('turnlog.claim') IS NULL THEN CREATE TYPE turnlog.claim AS (
    task_id text, turn_id text, attempt int, tenant text, claims int, lease_until timestamptz
); END IF; END $$;

-- The next due task after a given one, straight from an index that holds only tasks with work.
CREATE FUNCTION turnlog.next_due(
    for_tenant text, only_task text, due timestamptz, after_at timestamptz, after_task text
) RETURNS turnlog.task_heads
LANGUAGE plpgsql STABLE AS $$
DECLARE
    head turnlog.task_heads;
BEGIN
    IF only_task IS NOT NULL THEN
        SELECT h.* INTO head FROM turnlog.task_heads h WHERE h.task_id = only_task AND after_task = '';
    ELSIF for_tenant IS NULL THEN
        SELECT h.* INTO head FROM turnlog.task_heads h
        WHERE h.ready_at <= due AND (h.ready_at, h.task_id) > (after_at, after_task)
        ORDER BY h.ready_at, h.task_id LIMIT 1;
    ELSE
        -- Not "tenant = for_tenant", which a plan could serve by filtering every tenant's backlog.
        SELECT h.* INTO head FROM turnlog.task_heads h
        WHERE h.ready_at IS NOT NULL
          AND (h.tenant COLLATE "C", h.ready_at, h.task_id) > (for_tenant, after_at, after_task)
        ORDER BY h.tenant COLLATE "C", h.ready_at, h.task_id LIMIT 1;
    END IF;
    RETURN CASE WHEN head.ready_at <= due AND head.tenant = coalesce(for_tenant, head.tenant) THEN head END;
END
$$;

-- Records the task's lapsed lease, if any, and claims its first pending turn. NULL if it is locked or has none.
CREATE FUNCTION turnlog.claim_task(task text, due timestamptz, terms json) RETURNS turnlog.claim
LANGUAGE plpgsql AS $$
DECLARE
    head turnlog.task_heads;
    turn turnlog.turns;
BEGIN
    SELECT h.* INTO head FROM turnlog.task_heads h WHERE h.task_id = task FOR NO KEY UPDATE SKIP LOCKED;
    IF (head.ready_at <= due) IS NOT TRUE THEN
        RETURN NULL;
    ELSIF head.live_turn IS NOT NULL THEN
        INSERT INTO turnlog.trace_events (task_id, event_type, data, tenant)
        VALUES (task, 'delivery_expired', '{"step":"delivery","reason":"lease expired"}', head.tenant);
    END IF;
    turn := turnlog.first_due(task);
    IF turn.task_id IS NULL THEN
        RETURN NULL;
    END IF;
    PERFORM turnlog.cancel(task, waiting, tenant => head.tenant) FROM turnlog.overtaken_by(turn) AS waiting;
    INSERT INTO turnlog.trace_events AS e (task_id, event_type, data, tenant)
    VALUES (task, 'delivery_claimed', terms, head.tenant)
    RETURNING e.attempt, e.due_at INTO turn.attempt, turn.due_at;
    RETURN ROW(task, turn.turn_id::text, turn.attempt, head.tenant, coalesce(turn.claims, 0) + 1, turn.due_at);
END
$$;

-- Finding and locking are separate statements, each on one task, so that this also runs on Citus.
CREATE FUNCTION turnlog.claim(
    worker text, lease interval DEFAULT '1 minute', max_attempts int DEFAULT NULL, task_id text DEFAULT NULL,
    any_tenant boolean DEFAULT false, tenant text DEFAULT NULL
) RETURNS SETOF turnlog.claim
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp ROWS 1 AS $$
DECLARE
    terms json := json_build_object('worker', worker, 'lease', extract(epoch FROM lease), 'max_attempts', max_attempts);
    due timestamptz := clock_timestamp();
    head turnlog.task_heads;
    taken turnlog.claim;
BEGIN
    tenant := CASE WHEN any_tenant THEN NULL ELSE turnlog.current_tenant(tenant) END;
    LOOP
        head := turnlog.next_due(tenant, task_id, due,
            coalesce(head.ready_at, '-infinity'), coalesce(head.task_id, ''));
        EXIT WHEN head.task_id IS NULL;
        taken := turnlog.claim_task(head.task_id, due, terms);
        IF taken.task_id IS NOT NULL THEN
            RETURN NEXT taken;
            RETURN;
        END IF;
    END LOOP;
    PERFORM turnlog.checked_terms(terms); -- so that a misconfigured worker learns of it before there is work
END
$$;

COMMENT ON FUNCTION turnlog.claim IS
    'Takes the turn that has waited longest, under a lease, and records the expiries it finds. '
    'No row if there is no work.';

-- sql/delivery/queue.sql
CREATE VIEW turnlog.queued_turns AS
SELECT t.* FROM turnlog.turns t WHERE t.delivery_status IS NOT NULL AND t.ending IS NULL;

CREATE VIEW turnlog.every_queue_entry AS
SELECT q.task_id, q.turn_id, q.turn_no::bigint << 32 AS position, q.delivery_status, q.worker, q.attempt,
       coalesce(q.claims, 0) AS claims,
       CASE WHEN q.delivery_status = 'pending' THEN q.due_at END AS pending_since,
       CASE WHEN turnlog.is_live(q.delivery_status) THEN q.due_at END AS lease_until, h.tenant,
       (SELECT e.created_at FROM turnlog.trace_events e
        WHERE e.task_id = q.task_id AND e.seq = coalesce(q.moved_seq, q.seq)) AS since
FROM turnlog.queued_turns q JOIN turnlog.task_heads h ON h.task_id = q.task_id AND NOT h.erased;

CREATE OR REPLACE VIEW turnlog.all_queue AS
SELECT * FROM turnlog.every_queue_entry;

COMMENT ON VIEW turnlog.all_queue IS 'turnlog.queue of every tenant, for turnlog_admin.';

CREATE OR REPLACE VIEW turnlog.queue WITH (security_barrier) AS
SELECT * FROM turnlog.every_queue_entry WHERE tenant = turnlog.current_tenant();

COMMENT ON VIEW turnlog.queue IS 'Submitted turns that have not ended: the backlog and the leases.';

CREATE FUNCTION turnlog.list_queue(task_id text DEFAULT NULL, max_rows int DEFAULT NULL, tenant text DEFAULT NULL)
RETURNS SETOF turnlog.every_queue_entry
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
BEGIN
    tenant := turnlog.current_tenant(tenant);
    IF task_id IS NULL THEN
        RETURN QUERY SELECT q.* FROM turnlog.every_queue_entry q
        WHERE q.tenant = tenant ORDER BY q.task_id, q.position LIMIT max_rows;
    ELSE
        RETURN QUERY SELECT q.* FROM turnlog.every_queue_entry q
        WHERE q.tenant = tenant AND q.task_id = task_id ORDER BY q.position LIMIT max_rows;
    END IF;
END
$$;

COMMENT ON FUNCTION turnlog.list_queue IS 'turnlog.queue, for a tenant that may be given.';

-- sql/agent/find_call.sql
-- The call that a handle names. A call that has been hidden is not found.
CREATE FUNCTION turnlog.required_call(head turnlog.task_heads, handle text) RETURNS turnlog.calls
LANGUAGE plpgsql STABLE AS $$
DECLARE
    task text := head.task_id;
    named record := turnlog.aliased_call(handle);
    call turnlog.calls;
BEGIN
    SELECT c.* INTO call FROM turnlog.calls c
    WHERE c.task_id = task AND c.seq = named.seq AND c.part_no = named.part_no;
    IF (call.key = named.key AND NOT call.step <@ head.hidden) IS NOT TRUE THEN
        PERFORM turnlog.refuse('not_found', format(
            'task %s has no call "%s": pass the "call" that open_calls or tool_calls gives', task, left(handle, 60)));
    END IF;
    RETURN call;
END
$$;

CREATE FUNCTION turnlog.refuse_call(call turnlog.calls, reason text, problem text) RETURNS void
LANGUAGE sql STABLE
RETURN turnlog.refuse(reason, format('call %s of task %s %s',
    turnlog.call_handle((call).key, (call).seq, (call).part_no), (call).task_id, problem));

CREATE FUNCTION turnlog.unanswered_calls(task text, steps int8range) RETURNS SETOF turnlog.calls
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY SELECT c.* FROM turnlog.calls c
    WHERE c.task_id = task AND c.result_seq IS NULL AND c.step >= lower(steps) AND c.step < upper(steps)
    ORDER BY c.step;
END
$$;

CREATE FUNCTION turnlog.unanswered_calls(turn turnlog.turns) RETURNS SETOF turnlog.calls
LANGUAGE sql STABLE AS $$ -- a string, or Citus would see a cycle
    SELECT * FROM turnlog.unanswered_calls(
        (turn).task_id, range_merge(turnlog.whole_turns((turn).turn_no, (turn).turn_no)))
$$;

-- sql/agent/admit_call_move.sql
-- Between a call and its result, three events can move it: approval_requested, call_approved and call_dispatched.
-- Each is stamped with its calls, in answers, and with their step, because it changes what the model is told there.

CREATE FUNCTION turnlog.with_call(e turnlog.trace_events, call turnlog.calls) RETURNS turnlog.trace_events
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF turnlog.turn_of(call.step) <> e.turn_no THEN
        PERFORM turnlog.refuse_call(call, 'invalid_input', format('was not made in turn %s', e.turn_id));
    ELSIF call.step <> e.step THEN
        PERFORM turnlog.refuse_call(call, 'invalid_input', 'is of another reply than the calls named before it');
    ELSIF call.result_seq IS NOT NULL THEN
        PERFORM turnlog.refuse_call(call, 'wrong_state', 'has been answered');
    ELSIF call.dispatched_seq IS NOT NULL THEN
        PERFORM turnlog.refuse_call(call, 'wrong_state', 'has been dispatched, and may have run: answer it');
    END IF;
    e.step := call.step;
    e.answers := e.answers || turnlog.call_ref(call.seq, call.nth);
    RETURN e;
END
$$;

CREATE FUNCTION turnlog.is_undecided(call turnlog.calls) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN (call).asked_seq IS NOT NULL AND coalesce((call).approved_seq, (call).result_seq) IS NULL;

CREATE FUNCTION turnlog.require_undecided(call turnlog.calls, turn turnlog.turns) RETURNS void
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF NOT turnlog.is_undecided(call) THEN
        PERFORM turnlog.refuse_call(call, 'wrong_state', 'is not waiting for a decision');
    ELSIF turn.ending IS NOT NULL THEN
        PERFORM turnlog.refuse_call(call, 'wrong_state',
            format('is not waiting for a decision: its turn has ended, as %s', turn.ending));
    END IF;
END
$$;

CREATE FUNCTION turnlog.admit_approval_request(e turnlog.trace_events, head turnlog.task_heads)
RETURNS turnlog.trace_events
LANGUAGE plpgsql STABLE AS $$
DECLARE
    handle json;
    call turnlog.calls;
BEGIN
    FOREACH handle IN ARRAY turnlog.elements(turnlog.readable(e.data) -> 'calls') LOOP
        call := turnlog.required_call(head, handle #>> '{}');
        e := turnlog.with_call(e, call);
        IF call.approved_seq IS NOT NULL THEN
            PERFORM turnlog.refuse_call(call, 'wrong_state', 'has been approved');
        END IF;
    END LOOP;
    IF e.answers IS NULL THEN
        PERFORM turnlog.refuse('invalid_input', 'a request for approval needs a list of "calls", with at least one');
    END IF;
    e.delivery := 'waiting';
    RETURN turnlog.settle_stream(e, e.turn_no, 'streaming', 'interrupted');
END
$$;

CREATE FUNCTION turnlog.admit_call_move(e turnlog.trace_events, head turnlog.task_heads) RETURNS turnlog.trace_events
LANGUAGE plpgsql AS $$
DECLARE
    call turnlog.calls;
    turn turnlog.turns;
BEGIN
    IF e.event_type = 'call_approved' THEN
        call := turnlog.required_call(head, turnlog.readable(e.data) ->> 'call');
        turn := turnlog.turn_at(e.task_id, turnlog.turn_of(call.step));
        PERFORM turnlog.require_undecided(call, turn);
        e := turnlog.with_call(turnlog.in_turn(e, turn), call);
        RETURN turnlog.requeued_if_settled(e, e.answers, head.hidden);
    END IF;
    turn := turnlog.begun_turn(e.task_id, e.turn_id, e.attempt, head);
    PERFORM turnlog.require_submitted(turn), turnlog.require_writer(turn, e.attempt, head.hidden);
    e := turnlog.in_turn(e, turn);
    IF e.event_type = 'approval_requested' THEN
        RETURN turnlog.admit_approval_request(e, head);
    END IF;
    call := turnlog.required_call(head, turnlog.readable(e.data) ->> 'call');
    IF turnlog.is_undecided(call) THEN
        PERFORM turnlog.refuse_call(call, 'wrong_state', 'is waiting for a decision');
    END IF;
    RETURN turnlog.with_call(e, call);
END
$$;

-- To dispatch a whole turn is also to dispatch the calls that were last approved in it.
CREATE FUNCTION turnlog.with_approved_calls(e turnlog.trace_events, turn turnlog.turns) RETURNS turnlog.trace_events
LANGUAGE plpgsql STABLE AS $$
DECLARE
    call turnlog.calls;
BEGIN
    FOR call IN
        SELECT * FROM turnlog.unanswered_calls(turn) c WHERE c.approved_seq IS NOT NULL AND c.dispatched_seq IS NULL
        ORDER BY c.step DESC FETCH FIRST ROW WITH TIES
    LOOP
        e := turnlog.with_call(e, call);
    END LOOP;
    RETURN e;
END
$$;

-- sql/agent/waiting.sql
-- A turn can wait for its calls in two ways: for decisions, or for the results of calls that a lost worker dispatched.

CREATE FUNCTION turnlog.last_move(turn turnlog.turns) RETURNS text
LANGUAGE sql STABLE AS $$ -- a string, or Citus would see a cycle
    SELECT (turnlog.event_at((turn).task_id, (turn).moved_seq)).event_type
$$;

-- Whether the turn's present attempt has dispatched a call that has no result, other than these.
CREATE FUNCTION turnlog.has_call_in_flight(turn turnlog.turns, settled bigint[] DEFAULT '{}') RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (SELECT FROM turnlog.unanswered_calls(turn) c
                   WHERE c.dispatched_seq > turn.attempt AND turnlog.call_ref(c.seq, c.nth) <> ALL (settled));
END
$$;

-- Whether these calls are the last that a turn was waiting for.
CREATE FUNCTION turnlog.waits_only_for(turn turnlog.turns, settled bigint[]) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
DECLARE
    task text := turn.task_id;
BEGIN
    IF turn.delivery_status = 'waiting' THEN
        RETURN turnlog.last_move(turn) = 'approval_requested' AND NOT EXISTS (
            SELECT FROM turnlog.unanswered_calls(turn) c
            WHERE turnlog.is_undecided(c) AND turnlog.call_ref(c.seq, c.nth) <> ALL (settled));
    ELSIF turn.delivery_status = 'outcome_unknown' THEN
        RETURN NOT turnlog.has_call_in_flight(turn, settled) AND NOT EXISTS (
            SELECT FROM turnlog.trace_events e
            WHERE e.task_id = task AND e.seq BETWEEN turn.attempt AND turn.moved_seq
              AND e.event_type = 'delivery_dispatched');
    END IF;
    RETURN false;
END
$$;

-- An approval or a result requeues its turn if it settles the last such call, and requeue would be allowed.
CREATE FUNCTION turnlog.requeued_if_settled(e turnlog.trace_events, settled bigint[], hidden int8multirange)
RETURNS turnlog.trace_events
LANGUAGE plpgsql AS $$
DECLARE
    turn turnlog.turns := turnlog.turn_at(e.task_id, e.turn_no);
BEGIN
    IF turnlog.waits_only_for(turn, settled) THEN
        IF NOT turnlog.lacks_question(turn) AND NOT turnlog.is_overtaken(turn, hidden) THEN
            e.delivery := 'pending';
            e.due_at := clock_timestamp();
        END IF;
    END IF;
    RETURN e;
END
$$;

-- The earlier turns that wait for approval. The user has moved on from them, so they are cancelled before this one
-- is claimed.
CREATE FUNCTION turnlog.overtaken_by(next turnlog.turns) RETURNS SETOF text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    task text := next.task_id;
    turn turnlog.turns;
BEGIN
    FOR turn IN SELECT q.* FROM turnlog.queued_turns q
                WHERE q.task_id = task AND q.turn_no < next.turn_no AND q.delivery_status = 'waiting' LOOP
        IF turnlog.last_move(turn) = 'approval_requested' THEN
            RETURN NEXT turn.turn_id;
        END IF;
    END LOOP;
END
$$;

-- sql/agent/open_calls.sql
CREATE TYPE turnlog.open_call AS (
    call text, turn_id text, name text, arguments json, approval text, dispatched boolean, provider_id text
);

COMMENT ON TYPE turnlog.open_call IS 'A call with no result. approval is NULL, asked or approved.';

-- A JSON object. What a model wrote that is not one, as for a custom tool, is given as a JSON string.
CREATE FUNCTION turnlog.call_arguments(written text) RETURNS json
LANGUAGE sql STABLE
RETURN CASE WHEN turnlog.is_blank(written) THEN '{}'::json
            WHEN NOT turnlog.nests_too_deep(written) AND turnlog.is_json_object(written) THEN written::json
            ELSE to_json(written) END;

CREATE FUNCTION turnlog.open_calls(task_id text, turn_id text DEFAULT NULL, tenant text DEFAULT NULL)
RETURNS SETOF turnlog.open_call
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    head turnlog.task_heads := turnlog.read_head(task_id, tenant);
    turn_no int;
    steps int8multirange := turnlog.every_position();
    call turnlog.calls;
    reply turnlog.trace_events;
    parts turnlog.part[];
    part turnlog.part;
BEGIN
    IF head.erased IS NOT FALSE THEN
        RETURN;
    ELSIF turn_id IS NOT NULL THEN
        turn_no := (turnlog.required_turn(task_id, turn_id)).turn_no;
        steps := turnlog.whole_turns(turn_no, turn_no);
    END IF;
    FOR call IN SELECT * FROM turnlog.unanswered_calls(task_id, range_merge(steps)) c
                WHERE NOT c.step <@ head.hidden ORDER BY c.step, c.seq, c.nth LOOP
        IF reply.seq IS DISTINCT FROM call.seq THEN
            reply := turnlog.event_at(task_id, call.seq);
            parts := (turnlog.reading_of(reply)).parts;
        END IF;
        part := parts[call.part_no];
        RETURN NEXT ROW(
            turnlog.call_handle(call.key, call.seq, call.part_no), reply.turn_id, part.name,
            turnlog.call_arguments(part.text),
            CASE WHEN call.approved_seq IS NOT NULL THEN 'approved' WHEN call.asked_seq IS NOT NULL THEN 'asked' END,
            call.dispatched_seq IS NOT NULL, part.id)::turnlog.open_call;
    END LOOP;
END
$$;

COMMENT ON FUNCTION turnlog.open_calls IS 'The calls that have no result, in order: of every turn, or of one.';

-- sql/agent/answer.sql
-- Takes the task's lock, so that the call stays as it is returned.
CREATE FUNCTION turnlog.locked_call(task text, handle text, for_tenant text) RETURNS turnlog.calls
LANGUAGE plpgsql AS $$
DECLARE
    head turnlog.task_heads;
BEGIN
    PERFORM turnlog.check_id('task_id', task);
    head := turnlog.lock_task(task, turnlog.current_tenant(for_tenant));
    RETURN turnlog.required_call(head, handle); -- a statement of its own, to see what the lock's last holder wrote
END
$$;

-- A call is the retry key of its answer and of its decision. first_seq is the one that it already has.
CREATE FUNCTION turnlog.repeated_for(
    call turnlog.calls, first_seq int, event_type text, format text, data json, problem text
) RETURNS turnlog.receipt
LANGUAGE plpgsql STABLE AS $$
DECLARE
    first turnlog.trace_events := turnlog.event_at(call.task_id, first_seq);
BEGIN
    IF NOT turnlog.has_content(first, event_type, format, data, NULL) THEN
        PERFORM turnlog.refuse_call(call, 'key_conflict', format('%s, at seq %s', problem, first_seq));
    END IF;
    RETURN turnlog.receipt_of(first);
END
$$;

CREATE FUNCTION turnlog.neutral_result(handle text, output json, is_error boolean) RETURNS json
LANGUAGE sql STABLE
RETURN json_build_object('call', handle, 'output', output, 'is_error', is_error IS TRUE);

-- A neutral result as a message in its call's format, which a context in that format can send as it is stored.
-- NULL if that would lose anything.
CREATE FUNCTION turnlog.in_format_of(format text, call turnlog.calls, neutral json) RETURNS json
LANGUAGE plpgsql STABLE AS $$
DECLARE
    result turnlog.part;
    message json;
    read_back turnlog.part[];
BEGIN
    IF (turnlog.traits(format)).list_key IS NULL OR call.id IS NULL OR call.variant IS NOT NULL
       OR turnlog.readable(neutral)::text <> neutral::text THEN
        RETURN NULL;
    END IF;
    result := (turnlog.neutral_read(neutral))[1];
    result.id := call.id;
    result.name := call.name;
    message := turnlog.write(format, ARRAY[result], NULL);
    read_back := turnlog.read(format, message);
    RETURN CASE WHEN cardinality(read_back) = 1 AND (read_back[1]).output #>> '{}' = result.output #>> '{}'
                     AND ((read_back[1]).is_error IS TRUE) = (result.is_error IS TRUE) THEN message END;
END
$$;

-- Whether the provider's id is enough to tell which call a result answers.
CREATE FUNCTION turnlog.has_own_id(call turnlog.calls) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
DECLARE
    task text := call.task_id;
BEGIN
    RETURN NOT EXISTS (SELECT FROM turnlog.calls c WHERE c.task_id = task AND c.key = call.key AND c.result_seq IS NULL
                                                     AND (c.seq, c.nth) <> (call.seq, call.nth));
END
$$;

-- Stores a call's result, or returns the first receipt. problem is the error if the call has another.
CREATE FUNCTION turnlog.store_result(made turnlog.calls, neutral json, problem text, tenant text)
RETURNS turnlog.receipt
LANGUAGE plpgsql AS $$
DECLARE
    reply turnlog.trace_events := turnlog.event_at(made.task_id, made.seq);
    message json := turnlog.in_format_of(reply.format, made, neutral);
    format text := CASE
        WHEN made.result_seq IS NOT NULL THEN (turnlog.event_at(made.task_id, made.result_seq)).format
        WHEN message IS NOT NULL AND turnlog.has_own_id(made) THEN reply.format
        ELSE 'neutral' END;
BEGIN
    message := CASE WHEN format = 'neutral' THEN neutral ELSE coalesce(message, neutral) END;
    IF made.result_seq IS NOT NULL THEN
        RETURN turnlog.repeated_for(made, made.result_seq, 'message', format, message, problem);
    END IF;
    RETURN turnlog.append_event(made.task_id, 'message', message, reply.turn_id, format => format, tenant => tenant);
END
$$;

-- A text argument cannot hold a NUL or half a surrogate pair, and a JSON string can.
CREATE FUNCTION turnlog.answer_json(
    task_id text, call text, output json, is_error boolean DEFAULT false, tenant text DEFAULT NULL
) RETURNS turnlog.receipt
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN turnlog.store_result(turnlog.locked_call(task_id, call, tenant),
        turnlog.neutral_result(call, output, is_error), 'already has another result', tenant);
END
$$;

COMMENT ON FUNCTION turnlog.answer_json IS
    'answer, with the output as JSON: a string, which can hold any character, or a value to send as its JSON text.';

CREATE FUNCTION turnlog.answer(
    task_id text, call text, output text, is_error boolean DEFAULT false, tenant text DEFAULT NULL
) RETURNS turnlog.receipt
LANGUAGE sql
RETURN turnlog.answer_json(task_id, call, to_json(output), is_error, tenant);

COMMENT ON FUNCTION turnlog.answer IS
    'Stores a call''s result, which a context has in whichever format is asked for. It needs no lease.';

-- sql/agent/approvals.sql
-- An attempt ends with its request, so the attempt is the retry key.
CREATE FUNCTION turnlog.request_approval(
    task_id text, turn_id text, attempt int, calls text[], tenant text DEFAULT NULL
) RETURNS turnlog.receipt
LANGUAGE sql
RETURN turnlog.append_event(task_id, 'approval_requested', json_build_object('calls', calls), turn_id,
    'turnlog.request_approval:' || attempt::text, attempt, tenant => tenant);

COMMENT ON FUNCTION turnlog.request_approval IS
    'Parks the turn until each of these calls, all of one reply, has been decided. A later turn''s claim cancels it.';

-- An approval is an event of its own. A denial is the call's result.
CREATE FUNCTION turnlog.decide(
    task_id text, call text, approved boolean, reason text DEFAULT NULL, tenant text DEFAULT NULL
) RETURNS turnlog.receipt
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    made turnlog.calls := turnlog.locked_call(task_id, call, tenant);
    decided_seq int := CASE WHEN made.asked_seq IS NOT NULL THEN coalesce(made.approved_seq, made.result_seq) END;
    denial json := to_json(concat('This tool call was denied, and has not run.', ' Reason: ' || nullif(reason, '')));
    approval json := json_build_object('call', call, 'reason', reason);
    problem text := 'has already been decided otherwise';
BEGIN
    IF approved IS NULL THEN
        PERFORM turnlog.refuse('invalid_input', 'approved must be true or false');
    ELSIF decided_seq IS NOT NULL AND approved THEN
        RETURN turnlog.repeated_for(made, decided_seq, 'call_approved', NULL, approval, problem);
    ELSIF made.approved_seq IS NOT NULL THEN
        PERFORM turnlog.refuse_call(made, 'key_conflict', format('%s, at seq %s', problem, decided_seq));
    ELSIF approved THEN
        RETURN turnlog.append_event(task_id, 'call_approved', approval, tenant => tenant);
    ELSIF decided_seq IS NULL THEN
        PERFORM turnlog.require_undecided(made, turnlog.turn_at(task_id, turnlog.turn_of(made.step)));
    END IF;
    RETURN turnlog.store_result(made, turnlog.neutral_result(call, denial, true), problem, tenant);
END
$$;

COMMENT ON FUNCTION turnlog.decide IS
    'Approves a waiting call, or denies it and answers it with the reason. The last decision requeues the turn.';

-- sql/agent/steering.sql
-- A steering message is a pending turn whose last move is delivery_steered.

-- The number of the last one, or NULL.
CREATE FUNCTION turnlog.steering_turn(task text) RETURNS int
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT max(q.turn_no) FROM turnlog.queued_turns q
            JOIN turnlog.trace_events e ON e.task_id = q.task_id AND e.seq = q.moved_seq
            WHERE q.task_id = task AND q.delivery_status = 'pending' AND e.event_type = 'delivery_steered');
END
$$;

CREATE FUNCTION turnlog.is_between_steps(turn turnlog.turns) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
DECLARE
    last_step bigint := (turnlog.last_message(turn.task_id, turn.turn_no)).step;
BEGIN
    RETURN NOT EXISTS (SELECT FROM turnlog.unanswered_calls(turn.task_id, turnlog.only_step(last_step)));
END
$$;

-- Turns are claimed in order, so those before the steering message are completed too: its context has them all.
CREATE FUNCTION turnlog.hand_over(turn turnlog.turns, steering int, retry_key text, for_tenant text)
RETURNS turnlog.trace_events
LANGUAGE plpgsql AS $$
DECLARE
    task text := turn.task_id;
    terms json := (turnlog.event_at(task, turn.attempt)).data;
    receipt turnlog.receipt;
BEGIN
    WHILE turn.turn_no < steering LOOP
        PERFORM turnlog.complete(task, turn.turn_id, turn.attempt, for_tenant);
        turn := turnlog.first_due(task);
    END LOOP;
    receipt := turnlog.append_event(task, 'delivery_claimed', terms, event_id => retry_key, tenant => for_tenant);
    RETURN turnlog.event_at(task, receipt.seq);
END
$$;

-- With no steering message it takes no lock and writes nothing.
CREATE FUNCTION turnlog.advance(task_id text, turn_id text, attempt int, tenant text DEFAULT NULL)
RETURNS turnlog.claim
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    head turnlog.task_heads := turnlog.read_head(task_id, tenant);
    retry_key text := 'turnlog.advance:' || attempt;
    steering int;
    claimed turnlog.trace_events;
    turn turnlog.turns;
BEGIN
    IF head.erased IS NOT FALSE OR turnlog.steering_turn(task_id) IS NOT NULL THEN
        PERFORM turnlog.check_id('task_id', task_id);
        head := turnlog.lock_task(task_id, turnlog.current_tenant(tenant));
        steering := turnlog.steering_turn(task_id);
    END IF;
    claimed := turnlog.keyed_event(task_id, retry_key, NULL);
    IF claimed.seq IS NULL THEN
        turn := turnlog.required_turn(task_id, turn_id);
        PERFORM turnlog.require_submitted(turn), turnlog.require_writer(turn, attempt, head.hidden);
        IF steering IS NULL OR NOT turnlog.is_between_steps(turn) THEN
            RETURN ROW(task_id, turn_id, attempt, head.tenant, turn.claims, turn.due_at);
        END IF;
        claimed := turnlog.hand_over(turn, steering, retry_key, head.tenant);
    END IF;
    RETURN ROW(task_id, claimed.turn_id::text, claimed.attempt, head.tenant, 1, claimed.due_at);
END
$$;

COMMENT ON FUNCTION turnlog.advance IS
    'Between steps: if a steering message waits, completes this turn and returns a claim on that one. '
    'Else returns the same claim.';

-- sql/reading/read_head.sql
-- How every reading function checks its tenant. Another tenant's task reads like one that does not exist.
CREATE FUNCTION turnlog.read_head(task text, for_tenant text) RETURNS turnlog.task_heads
LANGUAGE plpgsql STABLE AS $$
DECLARE
    head turnlog.task_heads;
BEGIN
    SELECT h.* INTO head FROM turnlog.task_heads h WHERE h.task_id = task;
    RETURN CASE WHEN head.tenant = turnlog.current_tenant(for_tenant) THEN head END;
END
$$;

-- sql/reading/join_deltas.sql
-- A delta's text with its escapes left in, so that the halves of a surrogate pair are joined before they are read.
CREATE FUNCTION turnlog.delta_literal(data json) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN replace(replace(replace(data::text, '\\', '\u005c'), '\"', '\u0022'), '\', '\\')::json ->> 'text';

-- What a user is shown of a JSON string, given without its quotes.
CREATE FUNCTION turnlog.shown_text(literal text) RETURNS text
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    quoted json := '"' || literal || '"';
BEGIN
    RETURN turnlog.sanitised(turnlog.readable(quoted) #>> '{}');
END
$$;

-- The text of a stream. A delta survives up to the lowest offset at which a later one starts.
-- A definer only so that the readers of a view need no rights on its helpers: it reads no table.
CREATE FUNCTION turnlog.join_deltas(newest_first json[], starts int[], ends int[]) RETURNS text
LANGUAGE plpgsql IMMUTABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN turnlog.shown_text((
        SELECT coalesce(string_agg(
            CASE WHEN stop <= limit_at THEN turnlog.delta_literal(data)
                 ELSE turnlog.delta_literal(
                     json_build_object('text', left(turnlog.readable(data) ->> 'text', limit_at - start)))
            END,
            '' ORDER BY age DESC), '')
        FROM (SELECT *, coalesce(min(start) OVER (ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING), stop) AS limit_at
              FROM unnest(newest_first, starts, ends) WITH ORDINALITY AS d (data, start, stop, age)) AS delta
        WHERE start < limit_at));
END
$$;

-- Each stream of text or reasoning, under the seq of its first delta.
CREATE VIEW turnlog.streams AS
SELECT s.task_id, s.seq, (
           SELECT turnlog.join_deltas(array_agg(d.data), array_agg(d.text_range[1]), array_agg(d.text_range[2]))
           FROM (SELECT d.data, d.text_range FROM turnlog.trace_events d
                 WHERE d.task_id = s.task_id AND d.target_seq BETWEEN s.seq AND s.seq AND d.event_type = 'delta'
                 ORDER BY d.target_seq DESC, d.seq DESC) d) AS text
FROM turnlog.trace_events s;

-- The text of a stream as it stood after some event.
CREATE FUNCTION turnlog.stream_text(task text, stream_seq int, up_to int) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT turnlog.join_deltas(array_agg(d.data), array_agg(d.text_range[1]), array_agg(d.text_range[2]))
            FROM (SELECT d.data, d.text_range FROM turnlog.trace_events d
                  WHERE d.task_id = task AND d.target_seq BETWEEN stream_seq AND stream_seq AND d.seq <= up_to
                    AND d.event_type = 'delta'
                  ORDER BY d.target_seq DESC, d.seq DESC) d);
END
$$;

-- What the deltas after some event add to a stream: {"text": ...}. NULL if they go back over what it had said.
-- If it had ended in half a surrogate pair, which showed as U+FFFD, then "drop": 1 takes that character back first.
CREATE FUNCTION turnlog.text_added(task text, stream_seq int, since int) RETURNS json
LANGUAGE plpgsql STABLE AS $$
DECLARE
    last_said turnlog.trace_events;
    before text;
    after text;
BEGIN
    SELECT d.* INTO last_said FROM turnlog.trace_events d
    WHERE d.task_id = task AND d.target_seq BETWEEN stream_seq AND stream_seq AND d.seq <= since
      AND d.event_type = 'delta' AND d.text_range[1] < d.text_range[2]
    ORDER BY d.target_seq DESC, d.seq DESC LIMIT 1;
    SELECT CASE WHEN bool_and(d.start = d.previous_end) THEN turnlog.shown_text(string_agg(d.literal, '')) END
    INTO after FROM (
        SELECT turnlog.delta_literal(d.data) AS literal, d.text_range[1] AS start,
               lag(d.text_range[2], 1, d.text_range[1]) OVER (ORDER BY d.target_seq, d.seq) AS previous_end
        FROM turnlog.trace_events d
        WHERE d.task_id = task AND d.target_seq = stream_seq AND d.seq >= last_said.seq AND d.event_type = 'delta'
        ORDER BY d.target_seq, d.seq) d;
    before := turnlog.shown_text(turnlog.delta_literal(last_said.data));
    RETURN CASE WHEN starts_with(after, before) THEN json_build_object('text', substr(after, length(before) + 1))
                WHEN after IS NOT NULL THEN json_build_object('drop', 1, 'text', substr(after, length(before))) END;
END
$$;

-- sql/reading/gate.sql
ALTER TABLE turnlog.placeholders ADD CONSTRAINT placeholders_placeholder_check
    CHECK (NOT turnlog.is_blank(placeholder));

-- 0 for an empty gate, and another number after any edit.
CREATE FUNCTION turnlog.gate_version() RETURNS bigint
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN coalesce((SELECT bit_xor(hashtextextended(a.message_type, (extract(epoch FROM a.allowed_at) * 1e6)::bigint))
                     FROM turnlog.allowed_types a), 0)
         # coalesce((SELECT bit_xor(hashtextextended(p.placeholder, hashtext(p.message_type)))
                     FROM turnlog.placeholders p), 0);
END
$$;

-- The one gate. The UI, the live feed and the model's context all read the transcript through it.
CREATE VIEW turnlog.gated_transcript AS
SELECT t.task_id, t.position, t.seq, t.turn_id, t.tenant, t.role, t.status, t.created_at,
       t.message_seq, t.delivery_status, t.ending, t.gated,
       CASE WHEN NOT t.gated THEN t.message_type END AS message_type,
       CASE WHEN NOT t.gated THEN t.attachments END AS attachments,
       CASE WHEN NOT t.gated THEN t.interactions END AS interactions,
       CASE
           WHEN t.gated THEN coalesce(
               (SELECT p.placeholder FROM turnlog.placeholders p WHERE p.message_type = t.message_type),
               'This message is not available.')
           ELSE t.content
       END AS settled_content
FROM (SELECT r.*, r.message_type IS NOT NULL
                  AND r.message_type NOT IN (SELECT a.message_type FROM turnlog.allowed_types a) AS gated
      FROM turnlog.lines r) t;

-- The same, with the text of each stream that is still running.
CREATE VIEW turnlog.every_line AS
SELECT t.*, CASE WHEN turnlog.is_visible(t.status) THEN coalesce(t.settled_content, (
           SELECT s.text FROM turnlog.streams s WHERE s.task_id = t.task_id AND s.seq = t.seq)) END AS content
FROM turnlog.gated_transcript t;

-- A number for how the gate treats none of these types, the first, the first two and so on. A task's types only grow,
-- so the gate is as it was for everything said until then if the last number of that time is still among these.
CREATE FUNCTION turnlog.gate_states(types text[]) RETURNS bigint[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF types = '{}' THEN
        RETURN '{0}';
    END IF;
    RETURN 0::bigint || ARRAY(
        SELECT bit_xor(hashtextextended(CASE WHEN a.message_type IS NULL THEN concat('gated ', p.placeholder)
                                             ELSE 'allowed' END, t.n)) OVER (ORDER BY t.n)
        FROM unnest(types) WITH ORDINALITY AS t (message_type, n)
        LEFT JOIN turnlog.allowed_types a USING (message_type) LEFT JOIN turnlog.placeholders p USING (message_type));
END
$$;

-- sql/reading/messages.sql
CREATE VIEW turnlog.every_message AS
SELECT t.task_id, t.position, t.seq, t.turn_id, t.role, t.content, t.status, t.delivery_status, t.ending AS turn_ending,
       t.attachments, t.interactions, t.message_type, t.gated,
       (t.position <@ (h.summaries[1]).covers) IS TRUE AS summarised, t.created_at, t.tenant,
       CASE WHEN h.annotated_seq > t.seq AND NOT t.gated THEN (
           SELECT json_agg(a.data ORDER BY a.seq) FROM turnlog.trace_events a
           WHERE a.task_id = t.task_id AND a.target_seq BETWEEN t.seq AND t.seq AND a.event_type = 'annotated'
             AND a.scrubbed IS NULL) END AS annotations
FROM turnlog.every_line t JOIN turnlog.task_heads h ON h.task_id = t.task_id AND NOT h.erased
WHERE turnlog.is_visible(t.status) AND NOT t.position <@ h.hidden;

-- A security barrier would keep ORDER BY position from using the index. Written like this, the tenant test is the
-- cheapest filter there can be and comes first, so a reader's own filter never runs on another tenant's row.
CREATE OR REPLACE VIEW turnlog.messages AS
SELECT * FROM turnlog.every_message WHERE (tenant = (SELECT turnlog.current_tenant())) IS TRUE;

COMMENT ON VIEW turnlog.messages IS 'What the user sees, gated. Order and page it by position.';
COMMENT ON COLUMN turnlog.messages.position IS
    'Turn order, then log order. Never changes, and identifies the row within its task.';
COMMENT ON COLUMN turnlog.messages.status IS
    'complete, streaming, interrupted (a partial reply) or notice (of a failure).';
COMMENT ON COLUMN turnlog.messages.turn_ending IS 'On the message that opens a turn: completed, failed or cancelled.';
COMMENT ON COLUMN turnlog.messages.summarised IS 'The model has this message only in summary.';
COMMENT ON COLUMN turnlog.messages.annotations IS 'What annotate has added, as a list, oldest first.';

CREATE FUNCTION turnlog.list_messages(
    task_id text, after bigint DEFAULT NULL, before bigint DEFAULT NULL, first int DEFAULT NULL, last int DEFAULT NULL,
    tenant text DEFAULT NULL
) RETURNS SETOF turnlog.every_message
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
BEGIN
    tenant := turnlog.current_tenant(tenant);
    after := coalesce(after, 0);
    before := coalesce(before, 9223372036854775807);
    IF first < 0 OR last < 0 OR first IS NOT NULL AND last IS NOT NULL THEN
        PERFORM turnlog.refuse('invalid_input', 'give either first or last, and not below 0');
    ELSIF last IS NULL THEN
        RETURN QUERY SELECT m.* FROM turnlog.every_message m
        WHERE m.task_id = task_id AND m.tenant = tenant AND m.position > after AND m.position < before
        ORDER BY m.position LIMIT first;
    ELSE
        RETURN QUERY SELECT page.* FROM (
            SELECT m.* FROM turnlog.every_message m
            WHERE m.task_id = task_id AND m.tenant = tenant AND m.position > after AND m.position < before
            ORDER BY m.position DESC LIMIT last
        ) page ORDER BY page.position;
    END IF;
END
$$;

COMMENT ON FUNCTION turnlog.list_messages IS
    'A page of turnlog.messages, oldest first: the first or last so many between two positions.';

-- sql/reading/changes.sql
-- What has happened since a cursor, read from the log. changes and feed both start from this.
CREATE TYPE turnlog.news AS (
    since     int,            -- the last event that the reader has had
    next_seq  bigint,         -- its next cursor
    added     int8multirange, -- positions that were empty at the cursor
    swept     int8multirange, -- positions at which anything may have been hidden, or shown again
    moved     int8multirange, -- positions of the openers of turns that have moved or ended
    lines     int8multirange, -- positions of all the rows to redraw, the above among them
    streams   bigint[],       -- positions of the rows that have had deltas
    reasoning int[],          -- the first seq of each stream of reasoning that has had deltas
    calls     bigint[],       -- the call_refs that have been answered, moved or opened again
    replied   int[]           -- the turns with a new reply that may hold reasoning
);

-- All that an event may have added. What follows it in its turn is newer still, so a turn's news is one range.
CREATE FUNCTION turnlog.added_positions(role text, turn_no int, seq int) RETURNS int8range
LANGUAGE sql IMMUTABLE
RETURN int8range(turnlog.position_of(turn_no, CASE WHEN role = 'user' THEN 0 ELSE seq END),
                 turnlog.position_of(turn_no + 1));

-- Redacting a reply also removes the reasoning that was streamed in its turn.
CREATE FUNCTION turnlog.swept_positions(event_type text, turn_no int, target_seq int, covers int8multirange)
RETURNS int8multirange
LANGUAGE sql IMMUTABLE
RETURN CASE event_type
    WHEN 'retracted' THEN int8multirange(turnlog.only_step(turnlog.position_of(turn_no, target_seq)))
    WHEN 'redacted' THEN turnlog.whole_turns(turn_no, turn_no)
    WHEN 'compacted' THEN NULL
    ELSE covers END;

CREATE FUNCTION turnlog.touched_since(task text, since int) RETURNS turnlog.news
LANGUAGE plpgsql STABLE AS $$
DECLARE
    news turnlog.news;
BEGIN
    SELECT coalesce(range_agg(turnlog.added_positions(e.role, e.turn_no, e.seq))
                        FILTER (WHERE e.event_type <> 'delta' AND e.step IS NOT NULL OR e.target_seq = e.seq), '{}'),
           coalesce(range_agg(turnlog.swept_positions(e.event_type, e.turn_no, e.target_seq, e.covers)), '{}'),
           coalesce(range_agg(turnlog.only_step(turnlog.position_of(e.turn_no)))
                        FILTER (WHERE coalesce(e.delivery, e.ending) IS NOT NULL
                                  AND e.event_type <> 'delivery_renewed'), '{}'),
           coalesce(range_agg(turnlog.only_step(e.row_position))
                        FILTER (WHERE e.row_position IS NOT NULL
                                  AND (e.event_type <> 'delta' OR e.row_status IS NOT NULL)), '{}'),
           array_agg(DISTINCT e.row_position) FILTER (WHERE e.event_type = 'delta' AND e.row_position IS NOT NULL),
           array_agg(DISTINCT e.target_seq)
               FILTER (WHERE e.event_type = 'delta' AND e.row_position IS NULL AND e.target_seq <= since),
           array_agg(c.ref) FILTER (WHERE c.ref IS NOT NULL),
           array_agg(DISTINCT e.turn_no) FILTER (WHERE e.role = 'assistant' AND e.plain IS NULL)
    INTO news.added, news.swept, news.moved, news.lines, news.streams, news.reasoning, news.calls, news.replied
    FROM turnlog.trace_events e
    LEFT JOIN LATERAL unnest(CASE WHEN e.event_type IN ('retracted', 'redacted')
                                  THEN (turnlog.event_at(task, e.target_seq)).answers
                                  ELSE e.answers END) AS c (ref) ON true
    WHERE e.task_id = task AND e.seq > since;
    news.lines := news.lines + news.added + news.swept + news.moved;
    RETURN news;
END
$$;

-- The cursor is the last seq. For a task that the gate applies to, its high bits also name the state of the gate,
-- so that an edit to the allow-list reaches a live UI too. That edit, like a change of summary, redraws every row.
-- The seq is in the low 31 bits. The gate has 20 bits from bit 32 on, so that a JavaScript number can hold the whole.
-- NULL if nothing has happened.
CREATE FUNCTION turnlog.news_since(task text, after_seq bigint, for_tenant text) RETURNS turnlog.news
LANGUAGE plpgsql STABLE AS $$
DECLARE
    head turnlog.task_heads := turnlog.read_head(task, for_tenant);
    gate bigint := CASE WHEN head.message_types <> '{}' THEN turnlog.gate_version() & 1048575 ELSE 0 END;
    since int := greatest(after_seq, 0) & 2147483647;
    last int := turnlog.last_seq(task);
    regated boolean := gate <> greatest(after_seq, 0) >> 32;
    news turnlog.news;
BEGIN
    IF head.erased THEN
        PERFORM turnlog.refuse('task_erased', format('task %s was erased', task));
    ELSIF since > 0 AND since < head.deleted_seq THEN
        PERFORM turnlog.refuse('task_erased',
            format('task %s was deleted: drop its rows, and start again without a cursor', task));
    ELSIF head.task_id IS NULL OR last <= since AND NOT regated THEN
        RETURN NULL;
    END IF;
    news := turnlog.touched_since(task, CASE WHEN since = 0 THEN last ELSE since END);
    IF since = 0 THEN
        news.added := turnlog.every_position();
    END IF;
    IF since = 0 OR regated OR head.summaries_seq > since THEN
        news.lines := turnlog.every_position();
    END IF;
    news.since := since;
    news.next_seq := (gate << 32) + last;
    RETURN news;
END
$$;

-- The rows at some positions, in order. shown is NULL for one that the reader may hold and must remove.
-- One index range for each run: Citus cannot join a list of positions to the transcript.
CREATE FUNCTION turnlog.redrawn_lines(task text, wanted int8multirange, since int)
RETURNS TABLE (line turnlog.lines, shown turnlog.every_message)
LANGUAGE plpgsql STABLE AS $$
DECLARE
    span int8range;
BEGIN
    FOR span IN SELECT unnest(wanted) LOOP
        RETURN QUERY
        SELECT ROW(t.*)::turnlog.lines, m.shown FROM turnlog.lines t
        LEFT JOIN LATERAL (
            SELECT ROW(v.*)::turnlog.every_message AS shown, v.position FROM turnlog.every_message v
            WHERE v.task_id = t.task_id AND v.position = t.position LIMIT 1
        ) m ON true
        WHERE t.task_id = task AND t.position >= lower(span) AND t.position < upper(span)
          AND (m.position IS NOT NULL OR t.seq <= since)
        ORDER BY t.position;
    END LOOP;
END
$$;

CREATE FUNCTION turnlog.changes(task_id text, after_seq bigint DEFAULT 0, tenant text DEFAULT NULL)
RETURNS TABLE (
    next_seq bigint, removed boolean, "position" bigint, seq int, turn_id text, role text, content text, status text,
    delivery_status text, turn_ending text, attachments json, interactions json, message_type text, gated boolean,
    summarised boolean, created_at timestamptz, annotations json
)
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    news turnlog.news := turnlog.news_since(task_id, after_seq, tenant);
    wanted int8multirange;
BEGIN
    IF news.next_seq IS NULL THEN
        RETURN;
    END IF;
    SELECT news.lines + coalesce(range_agg(turnlog.only_step(at)), '{}') INTO wanted FROM unnest(news.streams) AS at;
    RETURN QUERY
    SELECT news.next_seq, m.position IS NULL, t.position, t.seq, t.turn_id::text COLLATE "default", t.role,
           m.content, t.status, m.delivery_status, m.turn_ending, m.attachments, m.interactions, m.message_type,
           m.gated, m.summarised, t.created_at, m.annotations
    FROM turnlog.redrawn_lines(task_id, wanted, news.since) r,
         LATERAL (SELECT (r.line).*) t, LATERAL (SELECT (r.shown).*) m;
END
$$;

COMMENT ON FUNCTION turnlog.changes IS
    'The rows of turnlog.messages to redraw or remove since a cursor. '
    'Pass back next_seq; with no rows, keep the cursor.';

-- sql/reading/tasks.sql
-- updated_at is when something was last said. A task that has been deleted has no row until it starts again.
CREATE VIEW turnlog.dated_heads AS
SELECT h.task_id, h.owner, h.title, h.details, h.tenant, h.hidden, h.parent_task, h.active,
       (SELECT e.created_at FROM turnlog.trace_events e
        WHERE e.task_id = h.task_id AND e.seq > coalesce(h.deleted_seq, 0) ORDER BY e.seq LIMIT 1) AS created_at,
       (SELECT e.created_at FROM turnlog.trace_events e
        WHERE e.task_id = h.task_id AND turnlog.is_said(e.event_type, e.role, e.ending)
        ORDER BY e.seq DESC LIMIT 1) AS said_at
FROM turnlog.task_heads h WHERE h.active IS NOT NULL;

CREATE FUNCTION turnlog.updated_at(task text) RETURNS timestamptz
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT coalesce(h.said_at, h.created_at) FROM turnlog.dated_heads h WHERE h.task_id = task);
END
$$;

CREATE VIEW turnlog.every_task AS
SELECT h.task_id, h.owner, h.title, h.details, h.created_at, coalesce(h.said_at, h.created_at) AS updated_at,
       (SELECT e.seq FROM turnlog.trace_events e WHERE e.task_id = h.task_id ORDER BY e.seq DESC LIMIT 1) AS last_seq,
       (SELECT left(t.content, 200) FROM turnlog.every_line t
        WHERE t.task_id = h.task_id AND turnlog.is_visible(t.status) AND NOT t.position <@ h.hidden
        ORDER BY t.position DESC LIMIT 1) AS preview,
       h.tenant
FROM turnlog.dated_heads h WHERE h.parent_task IS NULL;

-- No barrier, so that a join finds its tasks by key. The tenant test is written as in turnlog.messages.
CREATE OR REPLACE VIEW turnlog.tasks AS
SELECT * FROM turnlog.every_task
WHERE (tenant = (SELECT turnlog.current_tenant())) IS TRUE AND tenant = turnlog.current_tenant();

COMMENT ON VIEW turnlog.tasks IS
    'The conversation list, without sub-agents. owner, title and details come from task_described events.';

-- Whether each key has the wanted value. A key that was never set counts as null, and as false.
CREATE FUNCTION turnlog.has_details(details json, wanted json) RETURNS boolean
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN NOT EXISTS (
        SELECT FROM json_each_text(wanted) w
        WHERE nullif(details ->> w.key, 'false') IS DISTINCT FROM nullif(w.value, 'false'));
END
$$;

-- A place in the list, which goes from the highest down.
CREATE TYPE turnlog.list_place AS (at timestamptz, task_id text COLLATE "C");

CREATE TYPE turnlog.list_filter AS (tenant text, owner text, details json);

CREATE VIEW turnlog.spans AS
SELECT task_id, tenant, owner, details, upper(active) - lower(active) AS length, lower(active) AS start
FROM turnlog.task_heads WHERE lower(active) IS NOT NULL AND parent_task IS NULL;

-- Where the spans of one length start, from before one place down to another. Each branch has an index of its own.
CREATE FUNCTION turnlog.span_starts(
    wanted turnlog.list_filter, of_length interval, before turnlog.list_place, down_to turnlog.list_place, max_rows int
) RETURNS turnlog.list_place[]
LANGUAGE plpgsql STABLE SET enable_sort = off AS $$
DECLARE
    starts turnlog.list_place[];
BEGIN
    IF wanted.owner IS NULL THEN
        SELECT array_agg(ROW(page.*)::turnlog.list_place) INTO starts FROM (
            SELECT s.start, s.task_id FROM turnlog.spans s
            WHERE s.tenant COLLATE "C" = wanted.tenant AND s.length = of_length
              AND (s.start, s.task_id) < (before.at, before.task_id)
              AND (s.start, s.task_id) >= (down_to.at, down_to.task_id)
              AND (wanted.details IS NULL OR turnlog.has_details(s.details, wanted.details))
            ORDER BY s.start DESC, s.task_id DESC LIMIT max_rows) page;
    ELSE
        SELECT array_agg(ROW(page.*)::turnlog.list_place) INTO starts FROM (
            SELECT s.start, s.task_id FROM turnlog.spans s
            WHERE s.tenant = wanted.tenant AND s.owner = wanted.owner AND s.length = of_length
              AND (s.start, s.task_id) < (before.at, before.task_id)
              AND (s.start, s.task_id) >= (down_to.at, down_to.task_id)
              AND (wanted.details IS NULL OR turnlog.has_details(s.details, wanted.details))
            ORDER BY s.start DESC, s.task_id DESC LIMIT max_rows) page;
    END IF;
    RETURN starts;
END
$$;

-- The tasks that can be in a page. A page's worth of spans that end before it begins shows how far down it can reach,
-- and every span that overlaps that stretch is a candidate.
CREATE FUNCTION turnlog.page_candidates(wanted turnlog.list_filter, before turnlog.list_place, max_rows int)
RETURNS text[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    reach turnlog.list_place := ROW('-infinity'::timestamptz, '');
    length interval;
    certain turnlog.list_place[];
    possible turnlog.list_place[];
BEGIN
    FOREACH length IN ARRAY turnlog.span_lengths() LOOP
        EXIT WHEN max_rows IS NULL;
        certain := certain
            || turnlog.span_starts(wanted, length, (before.at - length, before.task_id), reach, max_rows);
        IF cardinality(certain) >= max_rows THEN
            SELECT c.* INTO reach FROM unnest(certain) c ORDER BY c.at DESC, c.task_id DESC OFFSET max_rows - 1 LIMIT 1;
        END IF;
    END LOOP;
    FOREACH length IN ARRAY turnlog.span_lengths() LOOP
        possible := possible || turnlog.span_starts(wanted, length, before, (reach.at - length, reach.task_id), NULL);
    END LOOP;
    RETURN ARRAY(SELECT p.task_id FROM unnest(possible) p);
END
$$;

CREATE FUNCTION turnlog.list_tasks(
    owner text DEFAULT NULL, before_at timestamptz DEFAULT NULL, before_task text DEFAULT NULL,
    max_rows int DEFAULT NULL, tenant text DEFAULT NULL, details json DEFAULT NULL
) RETURNS SETOF turnlog.every_task
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    page text[];
BEGIN
    PERFORM turnlog.check_payload('details', details, false);
    IF max_rows < 0 THEN
        PERFORM turnlog.refuse('invalid_input', 'max_rows must not be below 0');
    END IF;
    before_at := coalesce(before_at, 'infinity');
    before_task := coalesce(before_task, '');
    page := turnlog.page_candidates(
        (turnlog.current_tenant(tenant), owner, turnlog.readable(details)), (before_at, before_task), max_rows);
    page := ARRAY(
        SELECT t.task_id FROM turnlog.every_task t
        WHERE t.task_id = ANY (page) AND (t.updated_at, t.task_id) < (before_at, before_task)
        ORDER BY t.updated_at DESC, t.task_id DESC LIMIT max_rows);
    RETURN QUERY SELECT t.* FROM turnlog.every_task t WHERE t.task_id = ANY (page)
    ORDER BY t.updated_at DESC, t.task_id DESC;
END
$$;

COMMENT ON FUNCTION turnlog.list_tasks IS
    'A page of turnlog.tasks, latest first: those with these details. '
    'Pass the last row''s updated_at and task_id for the next.';

-- sql/reading/tool_calls.sql
CREATE VIEW turnlog.every_tool_call AS
SELECT c.task_id, c.seq, c.part_no, e.turn_id, c.name,
       CASE WHEN c.is_error THEN 'error' WHEN c.result_seq IS NULL THEN 'open' ELSE 'answered' END AS state,
       c.result_seq, (e.turn_no::bigint << 32) + e.seq AS position, e.created_at, e.tenant,
       turnlog.call_handle(c.key, c.seq, c.part_no) AS call,
       CASE WHEN c.approved_seq IS NOT NULL THEN 'approved' WHEN c.asked_seq IS NULL THEN NULL
            WHEN c.is_error THEN 'denied' ELSE 'asked' END AS approval,
       c.dispatched_seq IS NOT NULL AS dispatched
FROM turnlog.calls c
JOIN turnlog.trace_events e ON e.task_id = c.task_id AND e.seq = c.seq
JOIN turnlog.task_heads h ON h.task_id = c.task_id AND NOT h.erased
WHERE NOT c.step <@ h.hidden;

CREATE OR REPLACE VIEW turnlog.tool_calls WITH (security_barrier) AS
SELECT * FROM turnlog.every_tool_call WHERE tenant = turnlog.current_tenant();

COMMENT ON VIEW turnlog.tool_calls IS
    'Each call''s name, state (open, answered or error) and approval (asked, approved or denied), without payload. '
    'position sorts it among turnlog.messages.';

CREATE FUNCTION turnlog.list_tool_calls(task_id text, tenant text DEFAULT NULL) RETURNS SETOF turnlog.every_tool_call
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
BEGIN
    tenant := turnlog.current_tenant(tenant);
    RETURN QUERY SELECT c.* FROM turnlog.every_tool_call c
    WHERE c.task_id = task_id AND c.tenant = tenant ORDER BY c.position, c.part_no;
END
$$;

COMMENT ON FUNCTION turnlog.list_tool_calls IS 'turnlog.tool_calls of one task, in order.';

-- sql/reading/history.sql
-- The events that nothing has hidden: not they themselves, nor their turn, nor their task.
CREATE VIEW turnlog.standing_events AS
SELECT e.task_id, e.seq, e.event_id, e.turn_id, e.event_type, e.format, e.data, e.meta, e.attempt, e.created_at,
       e.tenant, e.turn_no, e.step, e.role, e.message_type, e.wire, e.plain, e.row_position, e.target_seq, e.scrubbed
FROM turnlog.trace_events e JOIN turnlog.task_heads h ON h.task_id = e.task_id AND NOT h.erased
WHERE NOT (e.turn_no::bigint << 32) <@ h.hidden AND NOT EXISTS (
    SELECT FROM turnlog.repairs r
    WHERE r.task_id = e.task_id AND r.step = e.step AND r.seq = e.seq AND turnlog.hides(r.reason) OFFSET 0);

DO $$ BEGIN IF to_regtype('turnlog.event') IS NULL THEN CREATE TYPE turnlog.event AS (
    seq int, event_id text, turn_id text, event_type text, format text,
    data json, meta json, attempt int, created_at timestamptz
); END IF; END $$;

CREATE FUNCTION turnlog.history(task_id text, last int DEFAULT NULL, tenant text DEFAULT NULL)
RETURNS SETOF turnlog.event
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
BEGIN
    tenant := turnlog.current_tenant(tenant);
    RETURN QUERY SELECT page.* FROM (
        SELECT e.seq, e.event_id, e.turn_id, e.event_type, e.format, e.data, e.meta, e.attempt, e.created_at
        FROM turnlog.standing_events e WHERE e.task_id = task_id AND e.tenant = tenant AND e.role IS NOT NULL
        ORDER BY e.seq DESC LIMIT last
    ) page ORDER BY page.seq;
END
$$;

COMMENT ON FUNCTION turnlog.history IS
    'The messages that are not hidden, as appended and in log order: no gate, no repair.';

CREATE FUNCTION turnlog.configured(task_id text, tenant text DEFAULT NULL) RETURNS json
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    head turnlog.task_heads := turnlog.read_head(task_id, tenant);
    e turnlog.trace_events := turnlog.event_at(CASE WHEN NOT head.erased THEN head.task_id END, head.configured_seq);
    given turnlog.configuration := turnlog.configuration_of(e.data);
BEGIN
    RETURN CASE WHEN coalesce(given.prompt, given.tools) IS NOT NULL THEN e.data END;
END
$$;

COMMENT ON FUNCTION turnlog.configured IS
    'What configure was last given, as {"format", "system", "tools"}. NULL if nothing is in force.';

-- A reply may have its type from the deltas before it, and those are not exported.
CREATE FUNCTION turnlog.export(task_id text, tenant text DEFAULT NULL) RETURNS TABLE (format text, data json, meta json)
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    seq int;
BEGIN
    tenant := turnlog.current_tenant(tenant);
    FOR seq, format, data, meta IN
        SELECT e.seq, e.format, e.data, CASE
                   WHEN e.message_type IS NULL OR turnlog.readable(e.meta) ->> 'message_type' IS NOT NULL THEN e.meta
                   ELSE turnlog.with_keys(turnlog.readable(e.meta),
                                          json_build_object('message_type', e.message_type)::text)::json
               END
        FROM turnlog.standing_events e WHERE e.task_id = task_id AND e.tenant = tenant AND e.role IS NOT NULL
        ORDER BY e.turn_no, e.seq
    LOOP
        IF turnlog.without_digests(format, data) IS NOT NULL THEN -- the others need no second lookup
            data := turnlog.sound_data(turnlog.event_at(task_id, seq));
        END IF;
        RETURN NEXT;
    END LOOP;
END
$$;

COMMENT ON FUNCTION turnlog.export IS
    'The messages that are not hidden, as appended and in conversation order: what an import needs to make it again.';

CREATE FUNCTION turnlog.list_events(
    task_id text, after_seq bigint DEFAULT 0, max_rows int DEFAULT NULL, tenant text DEFAULT NULL
) RETURNS SETOF turnlog.event
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
BEGIN
    IF NOT (turnlog.read_head(task_id, tenant)).erased THEN
        RETURN QUERY
        SELECT e.seq, e.event_id, e.turn_id, e.event_type, e.format, e.data, e.meta, e.attempt, e.created_at
        FROM turnlog.trace_events e WHERE e.task_id = task_id AND e.seq > after_seq AND e.event_type <> 'deleted'
        ORDER BY e.seq LIMIT max_rows;
    END IF;
END
$$;

COMMENT ON FUNCTION turnlog.list_events IS 'A page of one task''s log.';

-- sql/reading/reasoning.sql
-- The readable reasoning of a message; NULL if it has no reasoning at all.
-- A definer only so that the readers of a view need no rights on its helpers: it reads no table.
CREATE FUNCTION turnlog.reasoning_text(format text, data json, wire text) RETURNS text
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN (SELECT turnlog.sanitised(coalesce(string_agg(nullif(p.text, ''), E'\n\n'), ''))
            FROM unnest(turnlog.read_items(format, turnlog.items_of(turnlog.readable(data), wire))) p
            WHERE p.kind = 'reasoning' HAVING count(*) > 0);
END
$$;

CREATE VIEW turnlog.reasoned_messages AS
SELECT e.task_id, e.seq, e.turn_no, e.role,
       CASE WHEN e.role = 'assistant' AND coalesce(e.plain, e.scrubbed) IS NULL
            THEN turnlog.reasoning_text(e.format, e.data, e.wire) END AS content
FROM turnlog.trace_events e;

-- From each event on (always name from_seq): the replies and the streams that may hold reasoning, found in one pass.
-- Streamed reasoning stands until the next message of its turn, if that one holds the reasoning itself.
CREATE VIEW turnlog.reasoning_sources AS
SELECT f.task_id, f.seq AS from_seq, s.seq, s.turn_id, s.role IS NULL AS streamed,
       (s.turn_no::bigint << 32) + s.seq AS position, s.created_at,
       (SELECT m.seq FROM turnlog.reasoned_messages m
        WHERE m.task_id = f.task_id AND m.seq = s.next_message AND s.role IS NULL AND m.content IS NOT NULL
       ) AS superseded_by
FROM turnlog.trace_events f, LATERAL (
    SELECT e.seq, e.turn_id, e.turn_no, e.role, e.plain, e.created_at,
           min(e.seq) FILTER (WHERE e.role IS NOT NULL)
               OVER (PARTITION BY e.turn_no ORDER BY e.seq DESC) AS next_message
    FROM turnlog.trace_events e
    WHERE e.task_id = f.task_id AND e.seq >= f.seq
      AND (e.role IS NOT NULL
           OR e.event_type = 'delta' AND e.row_position IS NULL AND e.target_seq = e.seq AND e.scrubbed IS NULL)
) s
WHERE (s.role IS NULL OR s.role = 'assistant' AND s.plain IS NULL)
  AND EXISTS (SELECT FROM turnlog.standing_events e WHERE e.task_id = f.task_id AND e.seq = s.seq OFFSET 0);

-- The same, with the text of those that stand.
CREATE VIEW turnlog.reasoning_onwards AS
SELECT s.*, CASE
           WHEN NOT s.streamed THEN (
               SELECT m.content FROM turnlog.reasoned_messages m WHERE m.task_id = s.task_id AND m.seq = s.seq)
           WHEN s.superseded_by IS NULL THEN (
               SELECT j.text FROM turnlog.streams j WHERE j.task_id = s.task_id AND j.seq = s.seq)
       END AS content
FROM turnlog.reasoning_sources s;

CREATE VIEW turnlog.first_events AS
SELECT h.task_id, h.tenant,
       (SELECT e.seq FROM turnlog.trace_events e WHERE e.task_id = h.task_id ORDER BY e.seq LIMIT 1) AS seq
FROM turnlog.task_heads h;

CREATE VIEW turnlog.reasoning_streams AS
SELECT f.task_id, s.seq, s.superseded_by FROM turnlog.first_events f, LATERAL (
    SELECT s.seq, s.superseded_by FROM turnlog.reasoning_sources s
    WHERE s.task_id = f.task_id AND s.from_seq = f.seq AND s.streamed OFFSET 0) s;

CREATE VIEW turnlog.every_reasoning AS
SELECT f.task_id, r.seq, r.turn_id, r.content, r.streamed, r.position, r.created_at, f.tenant
FROM turnlog.first_events f, LATERAL (
    SELECT r.seq, r.turn_id, r.content, r.streamed, r.position, r.created_at FROM turnlog.reasoning_onwards r
    WHERE r.task_id = f.task_id AND r.from_seq = f.seq OFFSET 0) r
WHERE r.content <> '';

CREATE OR REPLACE VIEW turnlog.reasoning WITH (security_barrier) AS
SELECT * FROM turnlog.every_reasoning WHERE tenant = turnlog.current_tenant();

COMMENT ON VIEW turnlog.reasoning IS 'Readable reasoning, from messages and from deltas. Not granted to turnlog_ui.';

CREATE FUNCTION turnlog.list_reasoning(task_id text, tenant text DEFAULT NULL) RETURNS SETOF turnlog.every_reasoning
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
BEGIN
    tenant := turnlog.current_tenant(tenant);
    RETURN QUERY SELECT r.* FROM turnlog.every_reasoning r
    WHERE r.task_id = task_id AND r.tenant = tenant ORDER BY r.position;
END
$$;

COMMENT ON FUNCTION turnlog.list_reasoning IS 'turnlog.reasoning of one task, in order.';

-- sql/reading/feed.sql
-- A reader holds rows of four kinds (message, call, reasoning, turn), and applies the parts in order:
--   replaced   data is the row that is now at this position. The calls of one reply share theirs, and differ in "call"
--   extended   add data.text to the row's content; see text_added
--   removed    drop the rows of this kind from this position through data.through
CREATE TYPE turnlog.feed_part AS (kind text, change text, "position" bigint, data json);

CREATE FUNCTION turnlog.removals(kind text, gone int8multirange) RETURNS SETOF turnlog.feed_part
LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT kind, 'removed', lower(span), json_build_object('through', upper(span) - 1) FROM unnest(gone) AS span;
END;

-- No event before this one has made anything at a position or after it.
CREATE FUNCTION turnlog.earliest_seq(task text, at_position bigint) RETURNS int
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN coalesce(
        nullif(turnlog.slot_of(at_position), 0), (turnlog.turn_at(task, turnlog.turn_of(at_position))).seq, 0);
END
$$;

CREATE FUNCTION turnlog.feed_messages(task text, news turnlog.news) RETURNS SETOF turnlog.feed_part
LANGUAGE plpgsql STABLE AS $$
DECLARE
    stream bigint;
    added json;
BEGIN
    FOREACH stream IN ARRAY coalesce(news.streams, '{}') LOOP
        CONTINUE WHEN stream <@ news.lines OR NOT EXISTS (
            SELECT FROM turnlog.every_message m WHERE m.task_id = task AND m.position = stream AND NOT m.gated);
        added := turnlog.text_added(task, turnlog.slot_of(stream), news.since);
        IF added IS NULL THEN
            news.lines := news.lines + int8multirange(turnlog.only_step(stream));
        ELSE
            RETURN NEXT ('message'::text, 'extended'::text, stream, added);
        END IF;
    END LOOP;
    RETURN QUERY
    SELECT 'message', CASE WHEN (r.shown).position IS NULL THEN 'removed' ELSE 'replaced' END, (r.line).position,
           coalesce(to_json(r.shown), json_build_object('through', (r.line).position))
    FROM turnlog.redrawn_lines(task, news.lines, news.since) r;
END
$$;

CREATE FUNCTION turnlog.feed_turns(task text, news turnlog.news) RETURNS SETOF turnlog.feed_part
LANGUAGE plpgsql STABLE AS $$
DECLARE
    span int8range;
BEGIN
    RETURN QUERY SELECT * FROM turnlog.removals('turn', news.swept);
    FOR span IN SELECT unnest(news.added + news.swept + news.moved) LOOP
        RETURN QUERY
        SELECT 'turn', 'replaced', turnlog.position_of(t.turn_no), json_build_object(
                   'turn_id', t.turn_id, 'delivery_status', t.delivery_status, 'ending', t.ending)
        FROM turnlog.turns t JOIN turnlog.task_heads h ON h.task_id = t.task_id
        WHERE t.task_id = task AND t.turn_no > 0
          AND t.turn_no BETWEEN turnlog.turn_of(lower(span)) AND turnlog.turn_of(upper(span) - 1)
          AND turnlog.position_of(t.turn_no) <@ span AND NOT turnlog.is_rewound(t.turn_no, h.hidden)
        ORDER BY t.turn_no;
    END LOOP;
END
$$;

-- The calls to send, each with its call_ref, by reply.
CREATE FUNCTION turnlog.touched_calls(task text, news turnlog.news)
RETURNS TABLE (ref bigint, shown turnlog.every_tool_call)
LANGUAGE plpgsql STABLE AS $$
DECLARE
    wanted int8multirange := news.added + news.swept;
    refs int8multirange := (SELECT range_agg(int8range(one, one + 1)) FROM unnest(news.calls) AS one);
    seqs int4range;
BEGIN
    FOR seqs IN SELECT unnest(range_agg(made)) FROM (
        SELECT int4range(news.since + 1, NULL)
        UNION ALL
        SELECT int4range(turnlog.earliest_seq(task, lower(span)), nullif(turnlog.slot_of(upper(span)), 0))
        FROM unnest(news.swept) AS span
        UNION ALL
        SELECT int4range(turnlog.ref_seq(one), turnlog.ref_seq(one) + 1) FROM unnest(news.calls) AS one
    ) AS touched (made) LOOP
        RETURN QUERY
        SELECT c.ref, c.shown FROM (
            SELECT DISTINCT c.seq FROM turnlog.calls c
            WHERE c.task_id = task AND c.seq >= lower(seqs) AND c.seq < coalesce(upper(seqs), 2147483647)
        ) reply, LATERAL (
            SELECT turnlog.call_ref(v.seq, (row_number() OVER (ORDER BY v.part_no))::int) AS ref,
                   ROW(v.*)::turnlog.every_tool_call AS shown, v.position
            FROM turnlog.every_tool_call v WHERE v.task_id = task AND v.seq = reply.seq
        ) c
        WHERE c.position <@ wanted OR c.ref <@ refs ORDER BY c.ref;
    END LOOP;
END
$$;

-- Whoever is asked to approve a call must see its arguments. Any other payload is sent only with payloads.
CREATE FUNCTION turnlog.feed_calls(task text, news turnlog.news, payloads boolean) RETURNS SETOF turnlog.feed_part
LANGUAGE plpgsql STABLE AS $$
DECLARE
    touched record;
    call turnlog.every_tool_call;
    read_seq int;
    parts turnlog.part[];
    arguments json;
    result turnlog.trace_events;
    outputs json[];
    output json;
BEGIN
    RETURN QUERY SELECT * FROM turnlog.removals('call', news.swept);
    FOR touched IN SELECT * FROM turnlog.touched_calls(task, news) LOOP
        call := touched.shown;
        arguments := NULL;
        IF payloads OR call.approval = 'asked' AND call.state = 'open' THEN
            IF read_seq IS DISTINCT FROM call.seq THEN
                read_seq := call.seq;
                parts := (turnlog.reading_of(turnlog.event_at(task, call.seq))).parts;
            END IF;
            arguments := turnlog.call_arguments((parts[call.part_no]).text);
        END IF;
        IF payloads AND result.seq IS DISTINCT FROM call.result_seq THEN
            result := turnlog.event_at(task, call.result_seq);
            outputs := ARRAY(SELECT p.output FROM unnest((turnlog.reading_of(result)).parts) p WHERE p.kind = 'result');
        END IF;
        output := outputs[array_position(result.answers, touched.ref)];
        RETURN NEXT ('call'::text, 'replaced'::text, call.position,
                     (SELECT to_json(whole) FROM (SELECT call.*, arguments, output) AS whole));
    END LOOP;
END
$$;

-- Where the reader may hold streamed reasoning that a new reply has superseded: after the turn's last message then.
CREATE FUNCTION turnlog.superseded_positions(task text, news turnlog.news) RETURNS int8multirange
LANGUAGE plpgsql STABLE AS $$
DECLARE
    turn int;
    last_message int;
    superseded int8multirange := '{}';
BEGIN
    FOREACH turn IN ARRAY coalesce(news.replied, '{}') LOOP
        CONTINUE WHEN turnlog.position_of(turn) <@ news.added;
        SELECT e.seq INTO last_message FROM turnlog.trace_events e
        WHERE e.task_id = task AND e.seq <= news.since AND e.turn_no = turn AND e.role IS NOT NULL
        ORDER BY e.seq DESC LIMIT 1;
        superseded := superseded + turnlog.positions(
            turnlog.position_of(turn, coalesce(last_message, 0) + 1), turnlog.position_of(turn, news.since + 1));
    END LOOP;
    RETURN superseded;
END
$$;

CREATE FUNCTION turnlog.feed_reasoning(task text, news turnlog.news) RETURNS SETOF turnlog.feed_part
LANGUAGE plpgsql STABLE AS $$
DECLARE
    gone int8multirange := news.swept + turnlog.superseded_positions(task, news);
    stream_seq int;
    stream bigint;
    added json;
    first_seq int;
BEGIN
    FOREACH stream_seq IN ARRAY coalesce(news.reasoning, '{}') LOOP
        SELECT turnlog.position_of(e.turn_no, e.seq) INTO stream FROM turnlog.standing_events e
        WHERE e.task_id = task AND e.seq = stream_seq AND e.scrubbed IS NULL;
        CONTINUE WHEN stream IS NULL OR stream <@ gone;
        added := turnlog.text_added(task, stream_seq, news.since);
        IF added IS NULL THEN
            gone := gone + int8multirange(turnlog.only_step(stream));
        ELSE
            RETURN NEXT ('reasoning'::text, 'extended'::text, stream, added);
        END IF;
    END LOOP;
    RETURN QUERY SELECT * FROM turnlog.removals('reasoning', gone);
    SELECT least(news.since + 1, min(turnlog.earliest_seq(task, lower(span)))) INTO first_seq FROM unnest(gone) AS span;
    -- from_seq must name an event that is there, and prune leaves gaps.
    SELECT e.seq INTO first_seq FROM turnlog.trace_events e
    WHERE e.task_id = task AND e.seq >= first_seq ORDER BY e.seq LIMIT 1;
    RETURN QUERY
    SELECT 'reasoning', 'replaced', r.position, to_json(r) FROM (
        SELECT o.seq, o.turn_id, o.content, o.streamed, o.position, o.created_at FROM turnlog.reasoning_onwards o
        WHERE o.task_id = task AND o.from_seq = first_seq AND o.position <@ (gone + news.added) ORDER BY o.position
        OFFSET 0) r
    WHERE r.content <> '';
END
$$;

-- A turn's state comes last, so that a reader who stops at its ending has had all of it.
CREATE FUNCTION turnlog.feed_parts(task text, news turnlog.news, reasoning boolean, payloads boolean)
RETURNS SETOF turnlog.feed_part
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF reasoning THEN
        RETURN QUERY SELECT * FROM turnlog.feed_reasoning(task, news);
    END IF;
    RETURN QUERY SELECT * FROM turnlog.feed_messages(task, news);
    IF NOT isempty(news.added + news.swept + news.moved) OR news.calls IS NOT NULL THEN
        RETURN QUERY SELECT * FROM turnlog.feed_calls(task, news, payloads);
        RETURN QUERY SELECT * FROM turnlog.feed_turns(task, news);
    END IF;
END
$$;

CREATE FUNCTION turnlog.full_feed(
    task_id text, after_seq bigint DEFAULT 0, reasoning boolean DEFAULT true, payloads boolean DEFAULT true,
    tenant text DEFAULT NULL
) RETURNS TABLE (next_seq bigint, kind text, change text, "position" bigint, data json)
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    news turnlog.news := turnlog.news_since(task_id, after_seq, tenant);
BEGIN
    IF news.next_seq IS NULL THEN
        RETURN;
    END IF;
    RETURN QUERY SELECT news.next_seq, p.* FROM turnlog.feed_parts(task_id, news, reasoning, payloads) p;
    IF NOT FOUND THEN
        -- Or every later poll would read the same unseen events again.
        RETURN QUERY SELECT news.next_seq, 'cursor', NULL::text, NULL::bigint, NULL::json;
    END IF;
END
$$;

COMMENT ON FUNCTION turnlog.full_feed IS 'feed, with reasoning and with tool payloads. Not granted to turnlog_ui.';

CREATE FUNCTION turnlog.feed(task_id text, after_seq bigint DEFAULT 0, tenant text DEFAULT NULL)
RETURNS TABLE (next_seq bigint, kind text, change text, "position" bigint, data json)
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN QUERY SELECT * FROM turnlog.full_feed(task_id, after_seq, false, false, tenant);
END
$$;

COMMENT ON FUNCTION turnlog.feed IS
    'What is new since a cursor: messages, calls and turns that were replaced, extended or removed. '
    'Pass back next_seq; with no rows, keep the cursor.';

-- sql/reading/usage.sql
-- What an event says of its cost. Where both have a value, meta wins over the response.
CREATE FUNCTION turnlog.report_of(format text, response json, meta json) RETURNS turnlog.usage_report
LANGUAGE plpgsql STABLE AS $$
DECLARE
    own turnlog.usage_report := turnlog.report(format, turnlog.readable(response));
BEGIN
    meta := turnlog.readable(meta);
    IF meta ->> 'repeated' = 'true' THEN -- it was paid for once
        RETURN NULL;
    END IF;
    RETURN ROW(coalesce(meta ->> 'response_id', nullif(own.response_id, '')), coalesce(meta ->> 'model', own.model),
               CASE 'object' WHEN json_typeof(meta -> 'usage') THEN meta -> 'usage'
                             WHEN json_typeof(own.usage) THEN own.usage END);
END
$$;

-- A report in meta need not be in its message's format, so the format that reads the most of it counts it.
CREATE FUNCTION turnlog.best_counts(usage json, preferred text) RETURNS turnlog.token_counts
LANGUAGE plpgsql STABLE AS $$
DECLARE
    best turnlog.token_counts;
BEGIN
    SELECT t.* INTO best FROM unnest(turnlog.formats()) AS name, turnlog.tokens(name, usage) t
    ORDER BY num_nulls(t.input_tokens, t.output_tokens, t.cached_tokens, t.cache_write_tokens, t.reasoning_tokens),
             name IS DISTINCT FROM preferred, t.input_tokens DESC LIMIT 1;
    RETURN best;
END
$$;

-- A definer only so that the readers of a view need no rights on its helpers: it reads no table.
-- It spells its columns out, because Citus takes a view that reads them from those two types for a cycle.
CREATE FUNCTION turnlog.usage_of(
    format text, response json, meta json, OUT response_id text, OUT model text, OUT usage json,
    OUT input_tokens bigint, OUT output_tokens bigint, OUT cached_tokens bigint, OUT cache_write_tokens bigint,
    OUT reasoning_tokens bigint
) LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    report turnlog.usage_report := turnlog.report_of(format, response, meta);
    counts turnlog.token_counts;
BEGIN
    IF report.usage IS NOT NULL AND meta IS NULL THEN
        counts := turnlog.tokens(format, report.usage);
    END IF;
    IF report.usage IS NOT NULL AND counts.input_tokens IS NULL THEN
        counts := turnlog.best_counts(report.usage, coalesce(format, turnlog.readable(meta) ->> 'format'));
    END IF;
    SELECT report.*, counts.*
    INTO response_id, model, usage, input_tokens, output_tokens, cached_tokens, cache_write_tokens, reasoning_tokens;
END
$$;

-- Whether a message may be a provider's whole response.
CREATE FUNCTION turnlog.may_report(role text, plain boolean, wire text) RETURNS boolean
LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN wire IS NOT NULL OR role = 'assistant' AND plain IS NULL;

-- Hidden messages count, because they were paid for. A fork's copies do not. Of the events of a task that report one
-- response, the last counts. The window is also by what a reader filters on, so that the filter comes first.
CREATE VIEW turnlog.every_usage AS
SELECT task_id, seq, turn_id, model, input_tokens, output_tokens, usage, created_at,
       tenant, cached_tokens, cache_write_tokens, reasoning_tokens, owner,
       (created_at AT TIME ZONE 'UTC')::date AS day, root_task_id
FROM (
    SELECT e.task_id, e.seq, e.turn_id, e.created_at, h.tenant, h.owner, u.*,
           coalesce(h.root_task, h.task_id) AS root_task_id,
           max(e.seq) OVER (PARTITION BY e.task_id, h.tenant, h.owner, coalesce(h.root_task, h.task_id),
                                         u.response_id) AS last_report
    FROM turnlog.trace_events e
    JOIN turnlog.task_heads h ON h.task_id = e.task_id AND NOT h.erased
    CROSS JOIN LATERAL turnlog.usage_of(
        e.format, CASE WHEN turnlog.may_report(e.role, e.plain, e.wire) THEN e.data END, e.meta) u
    WHERE e.copied IS NULL AND (turnlog.may_report(e.role, e.plain, e.wire) OR e.meta IS NOT NULL)
      AND u.usage IS NOT NULL
) reported
WHERE response_id IS NULL OR seq = last_report;

CREATE OR REPLACE VIEW turnlog.usage WITH (security_barrier) AS
SELECT * FROM turnlog.every_usage WHERE tenant = turnlog.current_tenant();

COMMENT ON VIEW turnlog.usage IS
    'Model and tokens of each response, whole or reported in meta. Sum it by owner, model or day (UTC).';
COMMENT ON COLUMN turnlog.usage.input_tokens IS
    'All of the prompt: cached_tokens and cache_write_tokens are part of it.';
COMMENT ON COLUMN turnlog.usage.output_tokens IS 'All of the reply: reasoning_tokens are part of it.';
COMMENT ON COLUMN turnlog.usage.root_task_id IS 'The conversation that a sub-agent works for; else task_id.';

CREATE OR REPLACE VIEW turnlog.all_usage AS
SELECT * FROM turnlog.every_usage;

COMMENT ON VIEW turnlog.all_usage IS 'turnlog.usage of every tenant, for turnlog_admin.';

CREATE FUNCTION turnlog.list_usage(task_id text, tenant text DEFAULT NULL) RETURNS SETOF turnlog.every_usage
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    task text;
BEGIN
    tenant := turnlog.current_tenant(tenant);
    FOREACH task IN ARRAY turnlog.family(task_id) LOOP
        RETURN QUERY SELECT u.* FROM turnlog.every_usage u WHERE u.task_id = task AND u.tenant = tenant ORDER BY u.seq;
    END LOOP;
END
$$;

COMMENT ON FUNCTION turnlog.list_usage IS 'turnlog.usage of one task in order, and then of its sub-agents.';

-- A trace, so it needs no lease and no open turn. A response that has an id is its own retry key.
CREATE FUNCTION turnlog.record_usage(
    task_id text, response json, format text DEFAULT NULL, turn_id text DEFAULT NULL, event_id text DEFAULT NULL,
    meta json DEFAULT NULL, tenant text DEFAULT NULL
) RETURNS turnlog.receipt
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    report turnlog.usage_report;
BEGIN
    format := turnlog.known_format(format);
    IF json_typeof(response) = 'array' THEN -- the chunks of a stream
        response := turnlog.receive(format, response);
    END IF;
    PERFORM turnlog.check_payload('a response', response, false), turnlog.check_payload('meta', meta, false);
    report := turnlog.report_of(format, response, meta);
    IF report.usage IS NULL THEN
        PERFORM turnlog.refuse('invalid_input', format('this is no whole %s response: it reports no usage', format));
    END IF;
    meta := turnlog.with_keys(to_json(report), json_build_object('format', format)::text);
    IF event_id IS NULL AND report.response_id IS NOT NULL THEN
        event_id := 'turnlog.usage:' || encode(turnlog.digest('trace.usage', turn_id, '{}', meta), 'hex');
    END IF;
    RETURN turnlog.append_event(task_id, 'trace.usage', '{}', turn_id, event_id, meta => meta, tenant => tenant);
END
$$;

COMMENT ON FUNCTION turnlog.record_usage IS
    'Keeps what a response cost and none of its text, for a reply that was refused or is not to be stored.';

-- sql/log/session.sql
-- For frameworks that treat a conversation as a list. Each hides under the task's lock, so two callers never race.

CREATE FUNCTION turnlog.pop(task_id text, tenant text DEFAULT NULL) RETURNS SETOF turnlog.event
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp ROWS 1 AS $$
DECLARE
    last turnlog.event;
BEGIN
    IF (turnlog.read_head(task_id, tenant)).erased IS FALSE THEN
        PERFORM turnlog.lock_task(task_id, turnlog.current_tenant(tenant));
        FOR last IN SELECT * FROM turnlog.history(task_id, 1, tenant) LOOP
            PERFORM turnlog.retract(task_id, last.seq, tenant);
            RETURN NEXT last;
        END LOOP;
    END IF;
END
$$;

COMMENT ON FUNCTION turnlog.pop IS 'Retracts the last message of history and returns it. No row if there is none.';

-- Turn 0 cannot be rewound, so its messages are retracted. One rewind covers the other turns.
CREATE FUNCTION turnlog.clear(task_id text, tenant text DEFAULT NULL) RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    head turnlog.task_heads := turnlog.read_head(task_id, tenant);
    first_turn text;
    seqs int[];
BEGIN
    IF head.erased IS NOT FALSE THEN
        RETURN false;
    END IF;
    head := turnlog.lock_task(task_id, head.tenant);
    seqs := ARRAY(SELECT e.seq FROM turnlog.standing_events e
                  WHERE e.task_id = task_id AND e.step < turnlog.position_of(1) AND e.role IS NOT NULL ORDER BY e.seq);
    PERFORM turnlog.retract(task_id, seq, tenant) FROM unnest(seqs) AS seq;
    SELECT t.turn_id INTO first_turn FROM turnlog.turns t
    WHERE t.task_id = task_id AND t.turn_no > 0 AND NOT turnlog.is_rewound(t.turn_no, head.hidden)
    ORDER BY t.turn_no LIMIT 1;
    IF FOUND THEN
        PERFORM turnlog.rewind(task_id, first_turn, tenant);
    END IF;
    RETURN first_turn IS NOT NULL OR seqs <> '{}';
END
$$;

COMMENT ON FUNCTION turnlog.clear IS 'Hides every message, and returns whether there was any. The log keeps them.';

-- sql/context/cut.sql
-- What a window or a budget leaves out. Turn 0 and the summary are never part of it. A window sets only first_step.
-- Replies keep a cut as JSON in trace_events.seen, so the names of these fields must not change.
CREATE TYPE turnlog.cut AS (
    first_step    bigint, -- the steps before this one are left out,
    cleared_until bigint, -- and the results and media of those before this one give way,
    question      bigint, -- but for this step and what leads in to it
    large_step    bigint, -- the results of this step give way too, if they have more bytes than max_result
    max_result    int
);

-- Whether a reply in this step, made under one cut, has the same before it under another. They must begin at the same
-- step. In what they clear, and in their large results, they must agree or else differ only from this step on.
CREATE FUNCTION turnlog.cut_alike(step bigint, one turnlog.cut, other turnlog.cut) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN (one).first_step IS NOT DISTINCT FROM (other).first_step
   AND (((one).cleared_until, (one).question) IS NOT DISTINCT FROM ((other).cleared_until, (other).question)
        OR step <= least((one).cleared_until, (other).cleared_until, (one).question, (other).question)
           AND num_nulls((one).cleared_until, (other).cleared_until) = 0)
   AND (((one).large_step, (one).max_result) IS NOT DISTINCT FROM ((other).large_step, (other).max_result)
        OR step <= least((one).large_step, (other).large_step));

-- How a budget was last fitted; see budget.sql. A cursor carries it, so that a held read need not work it out again.
CREATE TYPE turnlog.plan AS (
    base        bigint, -- the bytes of turn 0, the summary and all that is outside the list
    anchor      bigint, -- the step at which the cut was made
    weight      bigint, -- the stored bytes from turn 1 through the anchor, which decide where the next one is
    whole_bytes bigint, -- of the context through the anchor, with no cut; any number above the budget if it is more
    cut         turnlog.cut, -- NULL if the whole leaves room for the steps up to the next anchor
    cut_bytes   bigint  -- of the context through the anchor, with that cut
);

-- A question's step, and those that lead in to it: what its turn has for the model alone before it.
CREATE FUNCTION turnlog.question_steps(question bigint) RETURNS int8multirange
LANGUAGE sql IMMUTABLE
RETURN CASE WHEN question IS NULL THEN '{}'
            ELSE turnlog.positions(turnlog.position_of(turnlog.turn_of(question)), question + 1) END;

-- sql/context/frame.sql
-- A message whose digest no longer holds, and the event that made it so.
CREATE TYPE turnlog.outdated_digest AS (step bigint, seq int, since int);

-- What one request reads.
CREATE TYPE turnlog.frame AS (
    task_id      text,           -- NULL for a task that is erased or not there, which finds nothing
    format       text,
    rules        turnlog.format_traits,
    seq          int,            -- the log up to this event
    nonce        int,            -- of the log's last event
    is_past      boolean,        -- the log has gone on since
    standing     int8multirange, -- the positions of the turns that were not rewound, up to the claimed one
    summarised   int8multirange, -- the positions that a summary stands for
    shown        int8multirange, -- the positions whose steps are read
    cut          turnlog.cut,    -- NULL if nothing has been cut
    cleared      int8multirange, -- the positions whose results and media give way
    holds_from   bigint,         -- every read since this step was the last has had the same cut. 0 with no cut
    media_cost   int,            -- under a budget: the bytes that an image or a file counts as
    plan         turnlog.plan,   -- under a budget: what the next read may start from
    summary_seq  int,            -- the event whose summary is sent
    configured_seq int,          -- the event whose instructions and tools are sent
    changed_seq  int,            -- the event that last changed what comes before the turns
    marks        jsonb,          -- by seq, the lifetimes of the cache marks that a message keeps
    gates        bigint[],       -- see gate_states
    is_mixed     boolean,        -- the task has messages that this format cannot take as stored
    has_signed   boolean,        -- the task has signed reasoning or a digest; see signed_reasoning.sql
    outdated     turnlog.outdated_digest[], -- see digests.sql
    at_start     boolean,        -- nothing comes before shown: not in what the caller holds, nor in what is measured
    at_end       boolean         -- nothing comes after it
);

-- The summary stands between turn 0 and turn 1.
CREATE FUNCTION turnlog.summary_step() RETURNS bigint
LANGUAGE sql IMMUTABLE
RETURN turnlog.position_of(1) - 1;

-- The default for reading: the format of the last reply or, before there is one, of the last message.
CREATE FUNCTION turnlog.usual_format(head turnlog.task_heads) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    format text := head.reply_format;
BEGIN
    IF format IS NULL THEN
        SELECT e.format INTO format FROM turnlog.trace_events e
        WHERE e.task_id = head.task_id AND e.role IS NOT NULL ORDER BY e.seq DESC LIMIT 1;
    END IF;
    RETURN CASE WHEN (turnlog.traits(format)).list_key IS NULL THEN turnlog.default_format() ELSE format END;
END
$$;

-- All of a conversation: up to the claimed turn, less what is rewound or summarised.
CREATE FUNCTION turnlog.whole_frame(head turnlog.task_heads, format text, at_seq int) RETURNS turnlog.frame
LANGUAGE plpgsql STABLE AS $$
DECLARE
    f turnlog.frame;
    last record;
BEGIN
    f.task_id := CASE WHEN NOT head.erased THEN head.task_id END;
    SELECT e.seq, e.nonce INTO last FROM turnlog.trace_events e WHERE e.task_id = f.task_id ORDER BY e.seq DESC LIMIT 1;
    f.seq := coalesce(least(at_seq, last.seq), 0);
    f.nonce := last.nonce;
    f.is_past := (at_seq < last.seq) IS TRUE;
    IF f.is_past THEN
        head := turnlog.head_at(head, at_seq);
        -- With no claim then, the frame ends with the last turn that had been opened.
        head.live_turn := coalesce(head.live_turn, (
            SELECT max(t.turn_no) FROM turnlog.turns t WHERE t.task_id = f.task_id AND t.seq <= at_seq));
    END IF;
    f.format := coalesce(format, turnlog.usual_format(head));
    f.rules := turnlog.traits(f.format);
    IF (f.rules).list_key IS NULL THEN
        PERFORM turnlog.refuse_format(f.format, to_write => true);
    END IF;
    f.standing := CASE WHEN head.live_turn IS NULL THEN turnlog.every_position()
                       ELSE turnlog.whole_turns(0, head.live_turn) END - coalesce(head.hidden, '{}');
    f.summarised := coalesce((head.summaries[1]).covers, '{}');
    f.shown := f.standing - f.summarised;
    f.holds_from := 0;
    f.summary_seq := (head.summaries[1]).seq;
    f.configured_seq := head.configured_seq;
    f.changed_seq := greatest(head.summaries_seq, head.configured_seq);
    f.gates := turnlog.gate_states(coalesce(head.message_types, '{}'));
    f.is_mixed := NOT head.formats <@ ARRAY[f.format, CASE WHEN (f.rules).takes_plain THEN 'plain' END];
    f.has_signed := head.has_signed;
    f.at_start := true;
    f.at_end := true;
    RETURN f;
END
$$;

-- Applies a cut. A budget's cut comes on top of a window's, so it never begins earlier than that.
CREATE FUNCTION turnlog.with_cut(f turnlog.frame, cut turnlog.cut) RETURNS turnlog.frame
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    question int8multirange := turnlog.question_steps(cut.question);
BEGIN
    cut.first_step := greatest(cut.first_step, (f.cut).first_step);
    f.shown := f.shown - (turnlog.positions(turnlog.position_of(1), coalesce(cut.first_step, 0)) - question);
    f.cleared := turnlog.positions(turnlog.position_of(1), coalesce(cut.cleared_until, 0)) - question;
    f.cut := cut;
    RETURN f;
END
$$;

-- The summary's step, if a frame has it.
CREATE FUNCTION turnlog.summary_span(f turnlog.frame) RETURNS int8multirange
LANGUAGE sql IMMUTABLE
RETURN CASE WHEN (f).at_start AND (f).summary_seq IS NOT NULL
            THEN turnlog.positions(turnlog.summary_step(), turnlog.summary_step() + 1) ELSE '{}' END;

-- sql/context/configuration.sql
-- The configured instructions and tools, in the format being written. They come before all else in a request.

-- Where they stand among the steps. No event has slot 0 of turn 0.
CREATE FUNCTION turnlog.configuration_step() RETURNS bigint
LANGUAGE sql IMMUTABLE
RETURN turnlog.position_of(0);

CREATE FUNCTION turnlog.stored_configuration(f turnlog.frame) RETURNS turnlog.configuration
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN turnlog.configuration_of((turnlog.event_at(f.task_id, f.configured_seq)).data);
END
$$;

-- A list of tools has its cache marks where a message's list of blocks has them.
CREATE FUNCTION turnlog.tools_as_item(tools json) RETURNS json
LANGUAGE sql IMMUTABLE
RETURN CASE WHEN json_typeof(tools) = 'array' THEN ('{"content":' || tools::text || '}')::json ELSE tools END;

-- Its cache marks, as kept_marks takes a message's: those of the tools first. NULL if it has none for this format.
CREATE FUNCTION turnlog.marked_configuration(f turnlog.frame) RETURNS turnlog.repairs[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    given turnlog.configuration := turnlog.stored_configuration(f);
    marked turnlog.repairs;
BEGIN
    marked.step := turnlog.configuration_step();
    marked.seq := f.configured_seq;
    marked.marks := CASE WHEN given.format = f.format THEN
        turnlog.marks(f.format, turnlog.tools_as_item(given.tools)) || turnlog.marks(f.format, given.prompt) END;
    RETURN CASE WHEN marked.marks IS NOT NULL THEN ARRAY[marked] END;
END
$$;

CREATE FUNCTION turnlog.with_kept_marks(given turnlog.configuration, lifetimes int[]) RETURNS turnlog.configuration
LANGUAGE plpgsql STABLE AS $$
DECLARE
    item json := turnlog.tools_as_item(given.tools);
    on_tools int := coalesce(cardinality(turnlog.marks(given.format, item)), 0);
BEGIN
    item := turnlog.with_marks(given.format, item, lifetimes[:on_tools]);
    given.tools := CASE WHEN json_typeof(given.tools) = 'array' THEN item -> 'content' ELSE item END;
    given.prompt := turnlog.with_marks(given.format, given.prompt, lifetimes[on_tools + 1:]);
    RETURN given;
END
$$;

-- As a system message. NULL if there are none.
CREATE FUNCTION turnlog.written_prompt(given turnlog.configuration, format text) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    parts turnlog.part[] := turnlog.read(given.format, given.prompt);
BEGIN
    IF given.format <> format THEN
        parts := ARRAY(SELECT turnlog.new_part('system', 'text', words => p.text)
                       FROM unnest(parts) p WHERE p.kind = 'text');
    ELSIF NOT EXISTS (SELECT FROM unnest(parts) p WHERE p.changed) THEN
        RETURN given.prompt::text;
    END IF;
    RETURN turnlog.write_parts(format, turnlog.traits(format), parts);
END
$$;

-- A tool's name is mended just as the name in a call of it is. NULL if the format can take none of them.
CREATE FUNCTION turnlog.written_tools(given turnlog.configuration, format text) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    rules turnlog.format_traits := turnlog.traits(format);
    original json := CASE WHEN given.format = format THEN given.tools END;
    tool turnlog.tool;
    tools turnlog.tool[];
BEGIN
    FOREACH tool IN ARRAY coalesce(turnlog.read_tools(given.format, given.tools), '{}') LOOP
        IF given.format <> format THEN
            CONTINUE WHEN tool.name IS NULL;
            tool.raw := NULL;
        END IF;
        IF turnlog.breaks_rule(tool.name, rules.name_forbids, rules.max_name) THEN
            tool.name := turnlog.sent_name(rules, tool.name);
            tool.raw := NULL;
            original := NULL;
        END IF;
        tools := tools || tool;
    END LOOP;
    RETURN CASE WHEN tools IS NOT NULL THEN turnlog.write_tools(format, tools, original) END;
END
$$;

CREATE FUNCTION turnlog.written_configuration(f turnlog.frame, OUT prompt text, OUT tools text)
LANGUAGE plpgsql STABLE AS $$
DECLARE
    given turnlog.configuration := turnlog.stored_configuration(f);
BEGIN
    IF given.format = f.format AND f.marks IS NOT NULL THEN
        given := turnlog.with_kept_marks(given, coalesce(f.marks ->> f.configured_seq::text, '{}')::int[]);
    END IF;
    prompt := CASE WHEN given.prompt IS NOT NULL THEN turnlog.written_prompt(given, f.format) END;
    tools := CASE WHEN given.tools IS NOT NULL THEN turnlog.written_tools(given, f.format) END;
END
$$;

-- sql/context/marks.sql
-- A message's wire has no cache marks. The few messages that keep theirs are rendered from their data.

-- The latest marked messages in a span that can be sent with their marks, oldest first.
CREATE FUNCTION turnlog.latest_marked(f turnlog.frame, span int8multirange) RETURNS turnlog.repairs[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    task text := f.task_id;
    marked turnlog.repairs;
    latest turnlog.repairs[];
BEGIN
    FOR marked IN
        SELECT r.* FROM turnlog.repairs r
        WHERE r.task_id = task AND r.step >= lower(span) AND r.step < upper(span) AND r.reason = 'marks'
          AND r.step <@ span AND r.seq <= f.seq
        ORDER BY r.step DESC, r.seq DESC
    LOOP
        CONTINUE WHEN (turnlog.event_at(task, marked.seq)).format <> f.format
            OR turnlog.is_hidden(task, marked.step, marked.seq, f.seq);
        latest := marked || latest;
        EXIT WHEN cardinality(latest) = (f.rules).max_cache_marks;
    END LOOP;
    RETURN latest;
END
$$;

-- Chooses the cache marks that stay: those of the configuration and of turn 0, then the newest.
-- None may outlive one before it in the request, where turn 0's instructions come first.
CREATE FUNCTION turnlog.kept_marks(f turnlog.frame) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
DECLARE
    later turnlog.repairs[] := turnlog.latest_marked(f, f.shown);
BEGIN
    IF f.configured_seq IS NOT NULL THEN
        later := later || turnlog.marked_configuration(f);
    END IF;
    IF later IS NULL THEN
        RETURN NULL;
    END IF;
    RETURN (
        WITH marks AS (
            SELECT m.step, m.seq, mark.n, mark.lifetime,
                   turnlog.turn_of(m.step) > 0 OR EXISTS (
                       SELECT FROM turnlog.event_at(f.task_id, m.seq) e WHERE e.role <> 'system') AS is_in_list,
                   row_number() OVER (
                       ORDER BY turnlog.turn_of(m.step) = 0 DESC, m.step DESC, m.seq DESC, mark.n DESC
                   ) <= (f.rules).max_cache_marks AS stays
            FROM (SELECT DISTINCT * FROM unnest(turnlog.latest_marked(f, turnlog.whole_turns(0, 0)) || later)) AS m,
                 unnest(m.marks) WITH ORDINALITY AS mark (lifetime, n)
        ), shortened AS (
            SELECT seq, n,
                   CASE WHEN stays THEN min(lifetime) FILTER (WHERE stays) OVER as_sent END AS lifetime
            FROM marks WINDOW as_sent AS (ORDER BY is_in_list, step, seq, n)
        )
        SELECT jsonb_object_agg(seq, lifetimes) FROM (
            SELECT seq, array_agg(lifetime ORDER BY n)::text AS lifetimes FROM shortened
            GROUP BY seq HAVING count(lifetime) > 0) AS by_message);
END
$$;

-- sql/context/digests.sql
-- A digest is a provider's own summary of all that came before it, which only its format can read. One that must be
-- the first thing in a request is a restart. A reader gives such a part the variant "digest" or "restart".
--
-- When something that a digest may hold is taken back, the digest goes, and the rest of its message stays. A redaction
-- cuts it out of the log. After a retraction it is outdated: it stays in the log, and is sent to nobody.

-- A message as the log keeps it after a redaction. Its hash is of what is left, so that a retry can still be known.
CREATE FUNCTION turnlog.with_digests_cut(e turnlog.trace_events) RETURNS turnlog.trace_events
LANGUAGE plpgsql STABLE AS $$
BEGIN
    e.data := turnlog.without_digests(e.format, e.data);
    e.digest := turnlog.digest(e.event_type, e.format, e.data, e.meta);
    RETURN e;
END
$$;

-- Whether something was redacted while this reply was on its way.
CREATE FUNCTION turnlog.missed_redaction(e turnlog.trace_events) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
DECLARE
    task text := e.task_id;
    made_at int := e.seen ->> 'seq';
BEGIN
    RETURN EXISTS (SELECT FROM turnlog.trace_events r
                   WHERE r.task_id = task AND r.seq > made_at AND r.event_type = 'redacted');
END
$$;

-- The retraction that outdated any digest in this message, in a read up to some event. NULL if there is none.
CREATE FUNCTION turnlog.outdated_since(e turnlog.trace_events, up_to int) RETURNS int
LANGUAGE plpgsql STABLE AS $$
DECLARE
    task text := e.task_id;
    made_at int := coalesce((e.seen ->> 'seq')::int, e.seq);
BEGIN
    RETURN (SELECT min(r.since) FROM turnlog.repairs r
            WHERE r.task_id = task AND r.reason = 'retracted' AND r.seq < e.seq
              AND r.since > made_at AND r.since <= up_to);
END
$$;

-- An event's data, less any outdated digest: for whoever takes messages as stored, and may send them to a model.
CREATE FUNCTION turnlog.sound_data(e turnlog.trace_events) RETURNS json
LANGUAGE plpgsql STABLE AS $$
DECLARE
    rest json := CASE WHEN e.role IS NOT NULL THEN turnlog.without_digests(e.format, e.data) END;
BEGIN
    RETURN CASE WHEN rest IS NULL THEN e.data
                WHEN turnlog.outdated_since(e, turnlog.last_seq(e.task_id)) IS NULL THEN e.data ELSE rest END;
END
$$;

-- Notes which of a frame's digests are outdated. If the others include a restart, the frame begins at the latest of
-- them, of either sort. Turn 0's instructions stay. The format's arrange leaves out what comes earlier in that step.
CREATE FUNCTION turnlog.with_digests(f turnlog.frame) RETURNS turnlog.frame
LANGUAGE plpgsql STABLE AS $$
DECLARE
    task text := f.task_id;
    digest record;
    message turnlog.trace_events;
    since int;
    latest_step bigint;
    latest_seq int;
BEGIN
    FOR digest IN
        SELECT d.* FROM (
            -- With no restart and no retraction, digests change nothing, however many they are.
            SELECT r.step, r.seq, r.reason, bool_or(r.reason <> 'digest') OVER () AS matters
            FROM turnlog.repairs r
            WHERE r.task_id = task AND r.reason IN ('digest', 'restart', 'retracted')) d
        WHERE d.matters AND d.reason <> 'retracted' AND d.step <@ f.standing AND d.seq <= f.seq
        ORDER BY d.step DESC, d.seq DESC
    LOOP
        CONTINUE WHEN turnlog.is_hidden(task, digest.step, digest.seq, f.seq);
        message := turnlog.event_at(task, digest.seq);
        since := turnlog.outdated_since(message, f.seq);
        IF since IS NOT NULL THEN
            f.outdated := f.outdated || ROW(digest.step, digest.seq, since)::turnlog.outdated_digest;
        END IF;
        CONTINUE WHEN since IS NOT NULL OR message.format <> f.format;
        latest_step := coalesce(latest_step, digest.step);
        latest_seq := coalesce(latest_seq, digest.seq);
        CONTINUE WHEN digest.reason = 'digest' OR NOT digest.step <@ f.shown; -- a summary has replaced that restart
        f.shown := f.standing - turnlog.positions(0, latest_step) + coalesce((
            SELECT range_agg(turnlog.only_step(e.step)) FROM turnlog.trace_events e
            WHERE e.task_id = task AND e.step >= 0 AND e.step < least(latest_step, turnlog.position_of(1))
              AND e.role = 'system' AND (e.meta IS NULL -- else it may be anyone's message, for the model alone
                  OR (turnlog.read_message(e.format, e.data, NULL)).role = 'system')), '{}');
        f.summarised := f.standing - f.shown;
        f.summary_seq := NULL;
        f.changed_seq := greatest(f.changed_seq, latest_seq);
        EXIT;
    END LOOP;
    RETURN f;
END
$$;

-- sql/context/cursor.sql
-- A cursor says which context a caller has. It is this type as JSON text, without its nulls.
CREATE TYPE turnlog.cursor AS (
    -- What the model saw, as its frame had it. Replies keep these in trace_events.seen, so the names must not change.
    seq         int,
    format      text,
    gate        bigint, -- the last of the frame's gates
    cut         turnlog.cut,
    holds_from  bigint, -- NULL with no cut
    media_cost  int,

    -- What a later read needs to send only what is new.
    nonce       int,
    task        int,    -- a hash of the task's id
    fingerprint bigint,
    plan        turnlog.plan,
    resume      bigint, -- the step from which a later read starts again,
    items       int     -- and how many of the context's items came from there on
);

-- A hash of the arguments, and of all else outside the turns that a context depends on. f has no budget's cut yet.
CREATE FUNCTION turnlog.fingerprint_of(f turnlog.frame, rebuilt_at timestamptz, max_tokens int, bytes_per_token real)
RETURNS bigint
LANGUAGE sql STABLE
RETURN hashtextextended(ROW(
    (f).format, (f).gates, (f).cut, (f).changed_seq, (f).marks, extract(epoch FROM rebuilt_at),
    max_tokens, bytes_per_token
)::text, 0);

-- All but resume and items, which are known only once the context has been written.
CREATE FUNCTION turnlog.cursor_of(f turnlog.frame, fingerprint bigint) RETURNS turnlog.cursor
LANGUAGE sql IMMUTABLE
RETURN ROW((f).seq, (f).format, (f).gates[cardinality((f).gates)], (f).cut, nullif((f).holds_from, 0), (f).media_cost,
           (f).nonce, hashtext((f).task_id), fingerprint, (f).plan, NULL, NULL)::turnlog.cursor;

CREATE FUNCTION turnlog.parsed_cursor(cursor json) RETURNS turnlog.cursor
LANGUAGE plpgsql STABLE AS $$
DECLARE
    parsed turnlog.cursor;
BEGIN
    IF json_typeof(cursor) = 'object' THEN
        parsed := json_populate_record(NULL::turnlog.cursor, cursor);
    END IF;
    IF num_nulls(parsed.seq, parsed.format, parsed.gate, parsed.task) > 0 THEN
        PERFORM turnlog.refuse('invalid_input', 'that is not a cursor that context_since returned');
    END IF;
    RETURN parsed;
END
$$;

-- The caller's cursor, if all that it has before resume still stands. Else NULL. That is so if the frame is the same,
-- and the events since have only added to resume or to later steps.
CREATE FUNCTION turnlog.still_held(f turnlog.frame, cursor text, fingerprint bigint) RETURNS turnlog.cursor
LANGUAGE plpgsql STABLE AS $$
DECLARE
    task text := f.task_id;
    held turnlog.cursor;
    stands boolean;
BEGIN
    IF cursor ~ '^\([-0-9,]+\)$' THEN
        RETURN NULL; -- a cursor of revision 0001, which a caller may hold across the upgrade
    END IF;
    held := turnlog.parsed_cursor(CASE WHEN starts_with(cursor, '{') THEN cursor::json END);
    IF (held.task = hashtext(task) AND held.fingerprint = fingerprint
        AND held.resume > turnlog.summary_step() AND held.resume <@ f.shown AND NOT f.is_past) IS NOT TRUE THEN
        RETURN NULL;
    END IF;
    -- The event that the cursor was made at must not have been rolled back, and no later one may
    SELECT bool_or(e.seq = held.seq AND e.nonce = held.nonce) AND bool_and(e.seq = held.seq OR (
               -- add to an earlier step,
               turnlog.touched_position(e.step, e.row_position, e.event_type) < held.resume
               -- hide or summarise anything,
               OR turnlog.takes_away(e.event_type, e.step) OR e.covers IS NOT NULL
               -- complete a stream or hide a row up to resume, so that what follows may join what came before,
               OR e.row_position <= held.resume AND (e.role = 'assistant' OR NOT turnlog.is_visible(e.row_status))
               -- or be a guest, whose results belong to an earlier step.
               OR e.answers IS NOT NULL AND turnlog.slot_of(e.step) = e.seq) IS NOT TRUE)
    INTO stands FROM turnlog.trace_events e WHERE e.task_id = task AND e.seq >= held.seq;
    RETURN CASE WHEN stands THEN held END;
END
$$;

-- sql/context/seen.sql
-- trace_events.seen: which context a reply was made from. Admission stamps it, and reads of the past go by it.

-- What a reply was made from: what its cursor says or, with none, the log as it stood at the reply's last input.
CREATE FUNCTION turnlog.what_was_seen(e turnlog.trace_events, head turnlog.task_heads, last_input int) RETURNS json
LANGUAGE plpgsql STABLE AS $$
DECLARE
    seen turnlog.cursor;
    gates bigint[];
BEGIN
    IF e.seen IS NULL THEN
        gates := turnlog.gate_states(head.message_types);
        RETURN format('{"seq":%s,"gate":%s}', coalesce(last_input, 0), gates[cardinality(gates)]);
    END IF;
    seen := turnlog.parsed_cursor(e.seen);
    IF seen.task <> hashtext(e.task_id) OR seen.seq >= e.seq THEN
        PERFORM turnlog.refuse('invalid_input', format('seen is not the cursor of a context of task %s', e.task_id));
    ELSIF seen.seq < head.switched_seq THEN
        PERFORM turnlog.require_same_line(e, head.switched_seq);
    END IF;
    -- Only what the model saw is kept. The other fields serve held reads.
    RETURN json_strip_nulls(to_json(ROW(
        seen.seq, seen.format, seen.gate, seen.cut, seen.holds_from, seen.media_cost, NULL, NULL, NULL, NULL, NULL, NULL
    )::turnlog.cursor));
END
$$;

-- The seq of the message, other than an assistant's, that came last before a reply in its turn, in the model's order.
CREATE FUNCTION turnlog.last_input_before(task text, reply turnlog.trace_events) RETURNS int
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT m.seq FROM turnlog.trace_events m
            WHERE m.task_id = task AND m.step >= turnlog.position_of(reply.turn_no)
              AND m.step < turnlog.position_of(reply.turn_no, reply.seq)
              AND m.role <> 'assistant' AND turnlog.was_there(m.seq, reply.seq)
            ORDER BY m.step DESC, m.seq DESC LIMIT 1);
END
$$;

-- What a stored reply was made from. at_seq may name it by its message or by any of its deltas.
CREATE FUNCTION turnlog.made_from(head turnlog.task_heads, at_seq int) RETURNS turnlog.cursor
LANGUAGE plpgsql STABLE AS $$
DECLARE
    task text := CASE WHEN NOT head.erased THEN head.task_id END;
    reply turnlog.trace_events := turnlog.event_at(task, at_seq);
    line turnlog.lines;
    seen turnlog.cursor;
BEGIN
    IF reply.event_type = 'delta' THEN
        line := turnlog.line_of(reply);
        reply := turnlog.event_at(task, coalesce(line.message_seq, line.seq, at_seq));
    ELSIF reply.role IS DISTINCT FROM 'assistant' THEN
        PERFORM turnlog.refuse('not_found', format('there is no reply at seq %s of this task', at_seq));
    END IF;
    seen := json_populate_record(NULL::turnlog.cursor, coalesce(reply.seen, '{}'));
    IF seen.format IS NULL THEN -- it named no cursor
        seen.format := CASE WHEN (turnlog.traits(reply.format)).list_key IS NOT NULL THEN reply.format END;
        seen.seq := greatest(turnlog.last_input_before(task, reply), reply.attempt, 0);
    END IF;
    RETURN seen;
END
$$;

-- sql/context/frame_of.sql
-- The frame for a reader's arguments, but for max_tokens. With seen_by, the one that a reply was made from.
CREATE FUNCTION turnlog.frame_of(
    head turnlog.task_heads, format text, last_turns int, max_bytes int, step int, at_seq int, seen_by int
) RETURNS turnlog.frame
LANGUAGE plpgsql STABLE AS $$
DECLARE
    seen turnlog.cursor;
    f turnlog.frame;
BEGIN
    IF least(last_turns, max_bytes, step, at_seq + 1) < 1 THEN
        PERFORM turnlog.refuse('invalid_input',
            'last_turns, max_bytes and step must be at least 1, and at_seq at least 0');
    ELSIF seen_by IS NOT NULL THEN
        seen := turnlog.made_from(head, seen_by);
    END IF;
    f := turnlog.whole_frame(head, coalesce(format, seen.format), coalesce(seen.seq, at_seq));
    IF f.has_signed THEN
        f := turnlog.with_digests(f);
    END IF;
    IF (f.rules).max_cache_marks IS NOT NULL THEN
        f.marks := turnlog.kept_marks(f);
    END IF;
    IF coalesce(last_turns, max_bytes) IS NOT NULL THEN
        RETURN turnlog.with_window(f, last_turns, max_bytes, coalesce(step, 1));
    ELSIF seen.holds_from IS NOT NULL THEN -- the reply was made under a window or a budget
        f.holds_from := seen.holds_from;
        f.media_cost := seen.media_cost;
        RETURN turnlog.with_cut(f, seen.cut);
    END IF;
    RETURN f;
END
$$;

-- sql/context/stored.sql
-- The messages of the log in their request form, the first and last steps that have one, and a read's row types.

CREATE VIEW turnlog.stored_messages AS
SELECT e.task_id, e.step, e.seq, e.role, e.wire, e.bytes, e.media, coalesce(e.wire, e.data::text) AS text
FROM turnlog.trace_events e WHERE e.step IS NOT NULL AND e.role IS NOT NULL;

-- How a context ends, and what it has outside its list.
CREATE TYPE turnlog.context_end AS (
    resume       bigint, -- its last step, or the first of the last few if they were written together
    items        int,    -- from there on
    awaits_reply boolean, -- NULL if it is empty
    preamble     text,
    tools        text
);

-- A piece of a context (pieces.sql) is one of three things. The fields of the other two are NULL.
CREATE TYPE turnlog.piece AS (
    step         bigint, -- where it begins
    stored_until bigint, -- stored: the position after its last
    messages     text,   -- translated or rendered: its items, joined by commas,
    media_bytes  bigint, -- and what a budget adds to their length for media
    ending       turnlog.context_end -- the last piece has only this
);

CREATE FUNCTION turnlog.count_items(messages text) RETURNS int
LANGUAGE sql IMMUTABLE
RETURN json_array_length(('[' || messages || ']')::json);

-- The first step with a message among these positions. It leaps from range to range, and reads nothing in between.
CREATE FUNCTION turnlog.first_stored(task text, within int8multirange, OUT step bigint, OUT role text)
LANGUAGE plpgsql STABLE AS $$
BEGIN
    WHILE NOT isempty(within) LOOP
        SELECT m.step, m.role INTO step, role FROM turnlog.stored_messages m
        WHERE m.task_id = task AND m.step >= lower(within) AND m.step < upper(within) ORDER BY m.step, m.seq LIMIT 1;
        IF step IS NULL OR step <@ within THEN
            RETURN;
        END IF;
        within := within - turnlog.positions(0, step);
    END LOOP;
    step := NULL;
END
$$;

-- The last step with a message among these positions, as the ending of a context that sends it as stored.
CREATE FUNCTION turnlog.last_stored(task text, within int8multirange) RETURNS turnlog.context_end
LANGUAGE plpgsql STABLE AS $$
DECLARE
    ending turnlog.context_end;
BEGIN
    WHILE NOT isempty(within) LOOP
        SELECT m.step, sum(coalesce(turnlog.count_items(m.wire), 1)), bool_or(m.role <> 'assistant'), NULL, NULL
        INTO ending
        FROM turnlog.stored_messages m WHERE m.task_id = task AND m.step >= lower(within) AND m.step < upper(within)
        GROUP BY m.step ORDER BY m.step DESC LIMIT 1;
        IF ending.resume IS NULL OR ending.resume <@ within THEN
            RETURN ending;
        END IF;
        within := within * turnlog.positions(0, ending.resume);
    END LOOP;
    RETURN NULL;
END
$$;

-- sql/context/signed_reasoning.sql
-- Signed reasoning holds only if all before it is what its model saw: the same window, summary and gate, and no event
-- that came later. A provider refuses any other, so it is stale, and is left out.

-- latest is the last event that has changed anything before the reply's step.
-- A reply that named no cursor is taken to have been read with the present arguments.
CREATE FUNCTION turnlog.saw_the_same(
    seen turnlog.cursor, step bigint, latest int, format text, cut turnlog.cut, holds_from bigint, gates bigint[]
) RETURNS boolean
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN seen.seq >= latest AND seen.gate = ANY (gates)
       AND CASE WHEN seen.format IS NULL THEN step > holds_from
                ELSE seen.format = format AND turnlog.cut_alike(step, seen.cut, cut) END;
END
$$;

-- The streams that are a step of the context, with no message there. One that is blank sends nothing.
CREATE VIEW turnlog.unfinished_streams AS
SELECT t.task_id, t.position AS step FROM turnlog.transcript t WHERE t.message_seq IS NULL AND t.status <> 'blank';

-- The replies in a frame whose reasoning is stale. whole is as for survey.
CREATE FUNCTION turnlog.stale_replies(
    f turnlog.frame, whole int8multirange, OUT steps int8multirange, OUT seqs int4multirange
) LANGUAGE plpgsql STABLE AS $$
DECLARE
    task text := f.task_id;
    earlier int := 0; -- the latest event in what the caller holds, as far as it can matter
BEGIN
    IF NOT f.at_start THEN
        SELECT max(e.seq) INTO earlier FROM turnlog.trace_events e
        WHERE e.task_id = task AND e.step < lower(f.shown) AND e.step <@ whole
          AND (e.event_type <> 'delta'
               OR (SELECT true FROM turnlog.unfinished_streams u WHERE u.task_id = task AND u.step = e.step))
          AND e.seq > (SELECT min((seen ->> 'seq')::int) FROM (
                  SELECT s.seen FROM turnlog.trace_events s
                  WHERE s.task_id = task AND s.step >= lower(f.shown) AND s.step < upper(f.shown) AND s.signed
                  ORDER BY s.step) AS replies);
    END IF;
    WITH changes AS (
        SELECT events.* FROM unnest(f.shown) AS span, LATERAL (
            (SELECT e.step, e.seq, CASE WHEN e.signed AND e.format = f.format THEN e.seen END AS seen
             FROM turnlog.trace_events e
             WHERE e.task_id = task AND e.step >= lower(span) AND e.step < upper(span) AND e.event_type <> 'delta'
               AND (e.seq <= f.seq OR e.event_type = 'redacted') ORDER BY e.step)
            UNION ALL -- a guest's results change their call's step
            SELECT r.step, r.since, NULL FROM turnlog.repairs r
            WHERE r.task_id = task AND r.step >= lower(span) AND r.step < upper(span) AND r.since <= f.seq
              AND (r.reason = 'guest' OR r.reason = 'stream'
                   AND (SELECT true FROM turnlog.unfinished_streams u WHERE u.task_id = task AND u.step = r.step))
        ) AS events
        UNION ALL -- an outdated digest came before the reasoning of its own step too
        SELECT d.step - 1, d.since, NULL FROM unnest(f.outdated) d WHERE d.step <@ whole
    )
    SELECT range_agg(turnlog.only_step(step)), range_agg(int4range(seq, seq + 1)) INTO steps, seqs
    FROM (SELECT *, max(seq) OVER (ORDER BY step RANGE BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING) AS latest
          FROM changes) AS placed
    WHERE seen IS NOT NULL AND NOT turnlog.saw_the_same(
        json_populate_record(NULL::turnlog.cursor, seen), step, greatest(latest, earlier, f.changed_seq, 0),
        f.format, f.cut, f.holds_from, f.gates);
END
$$;

-- The same within these steps. Replies in a row share one, as when a model goes on after a pause or a crash.
CREATE FUNCTION turnlog.stale_within(f turnlog.frame, steps int8multirange) RETURNS int4multirange
LANGUAGE plpgsql STABLE AS $$
DECLARE
    task text := f.task_id;
BEGIN
    RETURN (
        SELECT range_agg(int4range(stale.seq, stale.seq + 1)) FROM unnest(steps) AS span, LATERAL (
            SELECT r.step, r.seq, (r.seen ->> 'seq')::int AS made_at, r.seen ->> 'format' IS NOT NULL AS named_cursor
            FROM turnlog.trace_events r
            WHERE r.task_id = task AND r.step >= lower(span) AND r.step < upper(span) AND r.signed
              AND r.seq <> turnlog.slot_of(r.step) AND r.seq <= f.seq
            ORDER BY r.step) AS reply, LATERAL (
            SELECT CASE WHEN e.role = 'assistant' THEN e.seq ELSE reply.seq END AS seq FROM turnlog.trace_events e
            WHERE e.task_id = task AND e.step BETWEEN reply.step AND reply.step AND CASE
                -- A reply of nothing but reasoning was not in its request, and must not come back before it.
                WHEN e.role = 'assistant' THEN reply.named_cursor AND e.seq <= reply.made_at AND e.signed
                    AND e.gist = 'nothing' AND e.seq = turnlog.slot_of(e.step)
                -- Or a message that it saw has since been hidden, or has got a result.
                ELSE e.seq > reply.made_at AND (e.seq <= f.seq OR e.event_type = 'redacted') AND reply.made_at >= CASE
                    WHEN turnlog.takes_away(e.event_type, e.step) THEN e.target_seq
                    WHEN e.role = 'tool' THEN turnlog.ref_seq(e.answers[1]) END END
            ORDER BY e.step) AS stale);
END
$$;

-- sql/context/foreign_steps.sql
-- The survey of a task that has messages in other formats: which of their steps must be rendered, and not translated.

-- Whether a step must be arranged together with the one before it, going by the roles that meet there.
CREATE FUNCTION turnlog.runs_on(last_role text, next_role text, rules turnlog.format_traits) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN CASE
    WHEN 'system' IN (last_role, next_role) THEN (rules).preamble_key IS NOT NULL
    WHEN last_role = 'assistant' THEN next_role = 'assistant'
    ELSE (rules).alternates AND next_role <> 'assistant' END;

-- How a format takes a message: 'stored' if it is its own, 'plain' if it takes that as stored too, else by its gist,
-- or 'parsed' if it has none. The gist of a plain message is 'text'.
CREATE FUNCTION turnlog.taken_as(format text, plain boolean, gist text, wanted text, takes_plain boolean) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN CASE
    WHEN plain AND NOT takes_plain THEN 'text'
    WHEN format = wanted THEN 'stored'
    WHEN plain THEN 'plain'
    ELSE coalesce(gist, 'parsed') END;

-- Whether two neighbouring messages of a step can be sent without rendering it. Either all of its messages are stored
-- ones, or none is. And a translated reply is written as one text and then its calls, so no text may come later.
CREATE FUNCTION turnlog.go_together(taken_as text, is_first boolean, next_taken_as text) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN CASE
    WHEN taken_as = 'stored' THEN next_taken_as = 'stored'
    WHEN next_taken_as IN ('text', 'text and calls') THEN taken_as = 'nothing' AND is_first
    ELSE next_taken_as IN ('exchange', 'nothing') END;

-- What a frame's messages in other formats need:
--   own              steps to render, which may then end in another role, or come to nothing
--   need_neighbours  the instructions and the steps of turn 0 among those
--   also             steps to render whose roles are certain, so that they need no neighbours for that reason:
--                    a user's message, and two steps that must be written as one message
--   translated       a range that holds all the rest
CREATE FUNCTION turnlog.foreign_steps(
    f turnlog.frame, OUT own int8multirange, OUT need_neighbours int8multirange, OUT also int8multirange,
    OUT translated int8multirange
) LANGUAGE plpgsql STABLE AS $$
DECLARE
    task text := f.task_id;
    wanted text := f.format;
    rules turnlog.format_traits := f.rules;
    takes_plain boolean := rules.takes_plain;
    joins_replies boolean := rules.joins_replies;
    alternates boolean := rules.alternates;
    up_to int := f.seq;
BEGIN
    SELECT coalesce(range_agg(turnlog.only_step(step)) FILTER (WHERE need IN ('own', 'need_neighbours')), '{}'),
           coalesce(range_agg(turnlog.only_step(step)) FILTER (WHERE need = 'need_neighbours'), '{}'),
           coalesce(range_agg(turnlog.only_step(step)) FILTER (WHERE need = 'also'), '{}')
               + coalesce(range_agg(int8range(step, next_step, '[]')) FILTER (WHERE joins_next), '{}') * f.shown,
           turnlog.positions(coalesce(min(step) FILTER (WHERE need IS NULL), 0),
                             coalesce(max(step) FILTER (WHERE need IS NULL) + 1, 0)) * f.shown
    INTO own, need_neighbours, also, translated
    FROM (
        SELECT step, next_step, is_foreign, CASE
                   WHEN is_foreign AND (role = 'system' OR step < turnlog.position_of(1)) THEN 'need_neighbours'
                   WHEN taken_as = 'parsed' THEN CASE WHEN role = 'user' THEN 'also' ELSE 'own' END
                   WHEN next_step = step THEN CASE
                       WHEN NOT turnlog.go_together(taken_as, turnlog.slot_of(step) = seq, next_taken_as) THEN 'own' END
                   WHEN taken_as = 'nothing' THEN 'own' END AS need,
               joins_replies AND next_step > step AND (is_foreign OR next_taken_as <> 'stored')
                   AND CASE WHEN alternates THEN turnlog.runs_on(role, next_role, rules)
                            ELSE role = 'assistant' AND next_role = 'assistant' END AS joins_next
        FROM (
            -- A lateral join is a nested loop, so the window has the messages in order.
            SELECT e.*, taken_as NOT IN ('stored', 'plain') AS is_foreign, lead(step) OVER () AS next_step,
                   lead(role) OVER () AS next_role, lead(taken_as) OVER () AS next_taken_as
            FROM unnest(f.shown) AS span, LATERAL (
                SELECT l.step, l.seq, l.role,
                       turnlog.taken_as(l.format, l.plain, l.gist, wanted, takes_plain) AS taken_as
                FROM turnlog.trace_events l
                WHERE l.task_id = task AND l.step >= lower(span) AND l.step < upper(span) AND l.role IS NOT NULL
                  AND turnlog.was_there(l.seq, up_to)
                ORDER BY l.step, l.seq) e) AS messages
        OFFSET 0) AS judged
    WHERE is_foreign OR need IS NOT NULL OR joins_next;
END
$$;

-- sql/context/survey.sql
-- Which steps of a frame must be rendered, and what that needs to know. The others are translated, or sent as stored.
CREATE TYPE turnlog.survey AS (
    steps      int8multirange, -- all that are rendered
    own        int8multirange, -- those of them that need it themselves, and not just as another's neighbours
    translated int8multirange, -- the others in this range go through translate
    hidden     int4multirange, -- seqs of the messages, streams and failures that are hidden
    stale      int4multirange, -- seqs of replies whose signed reasoning no longer holds
    hosts      int8multirange  -- steps that have a guest
);

-- Whether a repair counts in a read up to some event. What was redacted is hidden in a read of the past too.
CREATE FUNCTION turnlog.repair_applies(reason text, since int, up_to int) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN turnlog.was_there(since, up_to) OR reason = 'redacted';

-- Whether the event at at_seq had been retracted, redacted or discarded by up_to. A rewind does not count.
CREATE FUNCTION turnlog.is_hidden(task text, in_step bigint, at_seq int, up_to int) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (SELECT FROM turnlog.repairs r
                   WHERE r.task_id = task AND r.step = in_step AND r.seq = at_seq
                     AND turnlog.hides(r.reason) AND turnlog.repair_applies(r.reason, r.since, up_to));
END
$$;

-- What the projections record of a step, whatever the reader asks for.
CREATE VIEW turnlog.recorded_repairs AS
SELECT task_id, step, seq, since, reason FROM turnlog.repairs
UNION ALL
(SELECT task_id, step, seq, seq, 'open call' FROM turnlog.calls WHERE result_seq IS NULL ORDER BY task_id, step);

-- The steps that this frame cannot send as stored, though another could: they have gained a message since the
-- time being read, or have something that gives way. Instructions and turn 0 need their neighbours.
CREATE FUNCTION turnlog.steps_to_adapt(
    f turnlog.frame, OUT steps int8multirange, OUT need_neighbours int8multirange
) LANGUAGE plpgsql STABLE AS $$
DECLARE
    task text := f.task_id;
    up_to int := f.seq;
    cleared int8multirange := f.cleared;
BEGIN
    -- A range reaches to the next step, so that steps in a row make one. A later message that completed a stream
    -- brings that stream's step back.
    SELECT range_agg(int8range(step, greatest(next_step, step + 1)))
               + coalesce(range_agg(turnlog.only_step(row_position)) FILTER (WHERE seq > up_to), '{}') * f.shown,
           range_agg(turnlog.only_step(step)) FILTER (WHERE role = 'system' OR step < turnlog.position_of(1))
    INTO steps, need_neighbours
    FROM unnest(f.shown) AS span, LATERAL (
        SELECT l.step, l.seq, l.role, l.event_type, coalesce(l.row_position, l.step) AS row_position,
               lead(l.step) OVER (ORDER BY l.step, l.seq) AS next_step,
               l.seq > up_to OR (l.role = 'tool' OR l.media > 0) AND l.step <@ cleared AS must_adapt
        FROM turnlog.trace_events l WHERE l.task_id = task AND l.step >= lower(span) AND l.step < upper(span)) e
    -- A later retraction has removed the line and the calls that translating would read.
    WHERE must_adapt AND (role IS NOT NULL OR event_type = 'retracted');
END
$$;

-- The steps with a message that the gate replaces by a placeholder.
CREATE FUNCTION turnlog.gated_steps(f turnlog.frame) RETURNS int8multirange
LANGUAGE plpgsql STABLE AS $$
DECLARE
    task text := f.task_id;
BEGIN
    RETURN (
        SELECT range_agg(turnlog.only_step(gated.step)) FROM unnest(f.shown) AS span, LATERAL (
            SELECT e.step FROM turnlog.trace_events e
            WHERE e.task_id = task AND e.step >= lower(span) AND e.step < upper(span)
              AND e.message_type IS NOT NULL AND e.role IS NOT NULL
              AND (SELECT t.gated FROM turnlog.gated_transcript t
                   WHERE t.task_id = task
                     AND t.position = turnlog.own_position(e.role, e.turn_no, e.seq, e.row_position))
            ORDER BY e.step) AS gated);
END
$$;

-- These steps with the one before and the one after each run of them, for the rules that look across steps.
-- Neighbours are chosen among the candidates, and all in between comes too. only_replies: a neighbour itself comes
-- only if it has a reply on that side.
CREATE FUNCTION turnlog.with_neighbours(
    task text, steps int8multirange, candidates int8multirange, only_replies boolean
) RETURNS int8multirange
LANGUAGE plpgsql STABLE AS $$
DECLARE
    run int8range;
    before turnlog.context_end;
    after record;
    reach int8range[];
BEGIN
    FOR run IN SELECT unnest(steps) LOOP
        before := turnlog.last_stored(task, candidates * turnlog.positions(0, lower(run)));
        after := turnlog.first_stored(task, candidates - turnlog.positions(0, upper(run)));
        -- Where there is no neighbour, the bound is NULL, and the range is open on that side.
        reach := reach || int8range(before.resume + (only_replies AND before.awaits_reply)::int,
                                    after.step + (NOT only_replies OR after.role = 'assistant')::int);
    END LOOP;
    RETURN (SELECT range_agg(span) FROM unnest(reach) AS span);
END
$$;

-- whole is what the request shows, of which the caller may hold all before f.shown.
CREATE FUNCTION turnlog.survey(f turnlog.frame, whole int8multirange) RETURNS turnlog.survey
LANGUAGE plpgsql STABLE AS $$
DECLARE
    task text := f.task_id;
    shown int8multirange := f.shown;
    needs turnlog.survey;
    need_neighbours int8multirange;
    more record;
BEGIN
    SELECT coalesce(range_agg(turnlog.only_step(r.step)), '{}'),
           range_agg(int4range(r.seq, r.seq + 1)) FILTER (WHERE turnlog.hides(r.reason)),
           range_agg(turnlog.only_step(r.step)) FILTER (WHERE r.reason = 'guest'),
           coalesce(range_agg(turnlog.only_step(r.step)) FILTER (
               WHERE r.reason IN ('instruction', 'retracted', 'redacted') OR r.step < turnlog.position_of(1)), '{}')
    INTO needs.own, needs.hidden, needs.hosts, need_neighbours
    FROM turnlog.recorded_repairs r
    WHERE r.task_id = task AND r.step >= lower(shown) AND r.step < upper(shown) AND r.step <@ shown
      AND turnlog.repair_applies(r.reason, r.since, f.seq) AND (r.reason <> 'marks' OR f.marks ? r.seq::text);
    IF f.is_past OR f.cleared && shown THEN
        more := turnlog.steps_to_adapt(f);
        needs.own := needs.own + coalesce(more.steps, '{}');
        need_neighbours := need_neighbours + coalesce(more.need_neighbours, '{}');
    END IF;
    IF (f.cut).large_step <@ shown THEN
        needs.own := needs.own + int8multirange(turnlog.only_step((f.cut).large_step));
    END IF;
    IF cardinality(f.gates) > 1 THEN -- the task has messages with a type
        needs.own := needs.own + coalesce(turnlog.gated_steps(f), '{}');
    END IF;
    IF f.has_signed THEN
        more := turnlog.stale_replies(f, whole);
        needs.stale := coalesce(more.seqs, '{}');
        IF NOT isempty(needs.own) THEN -- every step with two replies is among these
            needs.stale := needs.stale + coalesce(turnlog.stale_within(f, needs.own), '{}');
        END IF;
        needs.own := needs.own + coalesce(more.steps, '{}');
    END IF;
    needs.translated := '{}';
    needs.steps := '{}';
    IF f.is_mixed THEN
        more := turnlog.foreign_steps(f);
        needs.own := needs.own + more.own;
        need_neighbours := need_neighbours + more.need_neighbours;
        needs.steps := more.also;
        needs.translated := more.translated;
    END IF;
    needs.steps := needs.steps + needs.own;
    IF (f.rules).alternates THEN -- any of them may have to join a message of the same side next to it
        need_neighbours := needs.own + turnlog.summary_span(f);
    ELSIF (f.rules).joins_replies AND NOT isempty(needs.own) THEN
        needs.steps := needs.steps + shown * turnlog.with_neighbours(task, needs.own, shown, only_replies => true);
    END IF;
    IF NOT isempty(need_neighbours) THEN
        -- A rendered step may come to nothing, so it is no neighbour, unless it gets neighbours of its own.
        needs.steps := needs.steps + shown * turnlog.with_neighbours(
            task, need_neighbours, shown - (needs.own - need_neighbours), only_replies => false);
    END IF;
    RETURN needs;
END
$$;

-- sql/context/translate.sql
-- Steps in another format that need no repair. Their text is in the transcript, and turnlog.calls has their calls, with
-- the excerpts that are their arguments and outputs. So one statement spells them all, and parses no message.
-- Such a step is rendered instead when a neighbour needs that, so the two must give the same bytes.
-- Nothing here looks at the gate, at what is hidden or at the time being read: the survey renders all such steps.

-- What translating needs of a message. line is where the transcript has its text, if it has one.
CREATE VIEW turnlog.translatable_messages AS
SELECT e.task_id, e.step, e.seq, e.role, e.format, e.plain, e.gist IN ('exchange', 'text and calls') AS has_excerpts,
       coalesce(e.wire, e.data::text) AS request_form,
       CASE WHEN e.plain OR e.gist IN ('text', 'text and calls')
            THEN turnlog.own_position(e.role, e.turn_no, e.seq, e.row_position) END AS line
FROM turnlog.trace_events e WHERE e.step IS NOT NULL AND e.role IS NOT NULL;

-- Not every format lets a context end in whitespace, so such a reply is rendered if it may be the last.
CREATE FUNCTION turnlog.reply_ends_in_whitespace(task text, of_step bigint) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT turnlog.ends_in_whitespace(t.content) FROM turnlog.transcript t
            WHERE t.task_id = task AND t.position = (
                SELECT m.line FROM turnlog.translatable_messages m
                WHERE m.task_id = task AND m.step BETWEEN of_step AND of_step AND m.line IS NOT NULL
                ORDER BY m.step, m.seq LIMIT 1));
END
$$;

-- A piece for each step in these ranges, none of which needs rendering. One that the format takes is left as stored.
CREATE FUNCTION turnlog.translate(f turnlog.frame, spans int8multirange) RETURNS SETOF turnlog.piece
LANGUAGE plpgsql STABLE AS $$
DECLARE
    task text := f.task_id;
    wanted text := f.format;
    rules turnlog.format_traits := f.rules;
    takes_plain boolean := rules.takes_plain;
    in_call_order boolean := rules.results_together;
BEGIN
    RETURN QUERY
    WITH steps AS (
        -- sources are the messages that have excerpts, and seqs says which those are.
        SELECT grouped.* FROM unnest(spans) AS span, LATERAL (
            SELECT m.step, bool_and(CASE WHEN m.plain THEN takes_plain ELSE m.format = wanted END) AS is_stored,
                   min(m.line) AS line, max(m.seq) FILTER (WHERE m.role = 'assistant') AS last_reply,
                   array_agg(m.seq) FILTER (WHERE m.has_excerpts AND m.format <> wanted) AS seqs,
                   array_agg(convert_to(m.request_form, 'UTF8'))
                       FILTER (WHERE m.has_excerpts AND m.format <> wanted) AS sources
            FROM turnlog.translatable_messages m
            WHERE m.task_id = task AND m.step >= lower(span) AND m.step < upper(span)
            GROUP BY m.step ORDER BY m.step) AS grouped
    ), worded AS (
        SELECT s.*, CASE WHEN s.last_reply IS NULL THEN 'user' ELSE 'assistant' END AS role,
               CASE WHEN s.line IS NOT NULL AND NOT s.is_stored THEN (
                   SELECT t.content FROM turnlog.transcript t WHERE t.task_id = task AND t.position = s.line
               ) END AS words
        FROM steps s OFFSET 0
    )
    SELECT s.step, CASE WHEN s.is_stored THEN s.step + 1 END, CASE
        WHEN s.is_stored THEN NULL
        WHEN s.seqs IS NULL THEN turnlog.spell_step(wanted, s.role, s.words, NULL, NULL)
        ELSE (
            WITH exchanges AS (
                SELECT c.seq, c.nth, turnlog.foreign_id(rules, c.id, c.reused, c.seq, c.part_no) AS id,
                       turnlog.sent_name(rules, c.name) AS name, c.is_error,
                       turnlog.unquoted(turnlog.excerpt(s.sources[array_position(s.seqs, c.seq)], c.arguments))
                           AS arguments,
                       turnlog.quoted(turnlog.excerpt(s.sources[array_position(s.seqs, c.result_seq)], c.output))
                           AS output,
                       -- Results go in the order of their calls, or else as stored: by message, and then within it.
                       CASE WHEN in_call_order THEN turnlog.call_ref(c.seq, c.nth)
                            ELSE (c.result_seq::bigint << 32) + lower(c.output) END AS place
                FROM turnlog.calls c
                WHERE c.task_id = task AND c.seq BETWEEN turnlog.slot_of(s.step) AND s.last_reply AND c.step = s.step
                ORDER BY c.seq, c.nth OFFSET 0
            )
            SELECT turnlog.spell_step(wanted, s.role, s.words,
                string_agg(turnlog.spell_call(wanted, x.id, x.name, x.arguments), ',' ORDER BY x.seq, x.nth),
                string_agg(turnlog.spell_result(wanted, x.id, x.name, x.output, x.is_error), ',' ORDER BY x.place))
            FROM exchanges x) END,
        NULL::bigint, NULL::turnlog.context_end
    FROM worded s;
END
$$;

-- sql/context/read_step.sql
-- Rendering, stage 1: the events of one step as parts.

-- What rendering needs of an event.
CREATE TYPE turnlog.step_event AS (
    seq int, turn_no int, role text, format text, data json, wire text, plain boolean, message_type text,
    row_position bigint, ending text, answers bigint[], reused int[], reused_items int[], event_type text
);

-- The events that put something in a context: messages, the first delta of each stream, failures, and calls' moves.
CREATE VIEW turnlog.step_events AS
SELECT e.task_id, e.step, e.seq, e.role IS NOT NULL AS is_message,
       ROW(e.seq, e.turn_no, e.role, e.format, e.data, e.wire, e.plain, e.message_type,
           e.row_position, e.ending, e.answers, e.reused, e.reused_items, e.event_type)::turnlog.step_event AS event
FROM turnlog.trace_events e WHERE e.step IS NOT NULL AND e.event_type NOT IN ('retracted', 'redacted');

-- The event, less any digest that is outdated in this frame.
CREATE FUNCTION turnlog.sound_event(f turnlog.frame, e turnlog.step_event) RETURNS turnlog.step_event
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF e.seq IN (SELECT d.seq FROM unnest(f.outdated) d) THEN
        e.data := turnlog.without_digests(e.format, e.data);
        e.wire := (turnlog.read_message(e.format, e.data, NULL)).wire;
    END IF;
    RETURN e;
END
$$;

-- What no message holds: text that was streamed, or the model's line in place of a failure's notice.
CREATE FUNCTION turnlog.bare_parts(f turnlog.frame, e turnlog.step_event) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    task text := f.task_id;
    failure json;
    line record;
BEGIN
    IF e.ending IS NOT NULL THEN
        failure := turnlog.readable(e.data);
        RETURN ARRAY[turnlog.new_part('user', 'text', message => turnlog.call_ref(e.seq, 1),
            words => turnlog.sanitised(format('Previous execution failed: step=%s; reason=%s',
                coalesce(failure ->> 'step', 'unknown'), coalesce(failure ->> 'reason', 'unknown'))))];
    END IF;
    SELECT t.settled_content AS text, t.gated, t.message_seq, t.status INTO line
    FROM turnlog.gated_transcript t WHERE t.task_id = task AND t.position = e.row_position;
    IF line.message_seq <= f.seq OR line.status = 'blank' AND NOT f.is_past THEN
        RETURN '{}';
    ELSIF line.text IS NULL OR f.is_past AND NOT line.gated THEN
        line.text := turnlog.stream_text(task, e.seq, f.seq);
    END IF;
    RETURN CASE WHEN turnlog.is_blank(line.text) THEN '{}' ELSE ARRAY[turnlog.new_part(
        'assistant', 'text', words => line.text, pending => true, message => turnlog.call_ref(e.seq, 1))] END;
END
$$;

-- If the gate has closed on a reply, its placeholder stands once for all of its text and media.
CREATE FUNCTION turnlog.through_gate(task text, e turnlog.step_event, parts turnlog.part[]) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    placeholder text;
    part turnlog.part;
    passed turnlog.part[] := '{}';
BEGIN
    SELECT t.settled_content INTO placeholder FROM turnlog.gated_transcript t
    WHERE t.task_id = task AND t.position = turnlog.own_position(e.role, e.turn_no, e.seq, e.row_position) AND t.gated;
    IF NOT FOUND THEN
        RETURN parts;
    END IF;
    FOREACH part IN ARRAY parts LOOP
        IF part.kind IN ('text', 'media') THEN -- the first takes the placeholder, and leaves none for the others
            SELECT CASE WHEN placeholder IS NULL THEN 'void' ELSE 'text' END, placeholder, NULL::json, true, NULL
            INTO part.kind, part.text, part.raw, part.changed, placeholder;
        END IF;
        passed := passed || part;
    END LOOP;
    RETURN passed;
END
$$;

-- A message's parts as its reader gives them. If the format being written can take an item as stored, the item's
-- first part carries it.
CREATE FUNCTION turnlog.stored_parts(f turnlog.frame, e turnlog.step_event) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    sendable boolean := CASE WHEN e.plain THEN (f.rules).takes_plain ELSE e.format = f.format END;
    items json[] := turnlog.items_of(e.data, e.wire);
    item json;
    readable json;
    item_no int := 0;
    read turnlog.part[];
    part turnlog.part;
    parts turnlog.part[] := '{}';
BEGIN
    IF f.marks ? e.seq::text THEN
        item := turnlog.readable(e.data);
        items := ARRAY[turnlog.with_marks(
            e.format, coalesce((turnlog.unwrap(e.format, item))[1]::json, item), (f.marks ->> e.seq::text)::int[])];
    END IF;
    FOREACH item IN ARRAY items LOOP
        item_no := item_no + 1;
        readable := turnlog.readable(item);
        read := CASE WHEN e.plain THEN turnlog.plain_parts(readable) ELSE turnlog.read(e.format, readable) END;
        IF NOT sendable AND cardinality(items) = 1 THEN
            RETURN read;
        END IF;
        FOR n IN 1..cardinality(read) LOOP
            part := read[n];
            part.message := item_no;
            IF sendable AND n = 1 AND (e.format = f.format OR NOT turnlog.is_blank(part.text)) THEN
                part.original := turnlog.without_lone_surrogates(item::text);
                part.siblings := cardinality(read);
            END IF;
            parts := parts || part;
        END LOOP;
    END LOOP;
    RETURN parts;
END
$$;

CREATE FUNCTION turnlog.plain_parts(message json) RETURNS turnlog.part[]
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN ARRAY[turnlog.new_part(message ->> 'role', 'text', words => message ->> 'content')];
END
$$;

-- A call under an id and a name that the format accepts. is_taken: the id is not free for it.
CREATE FUNCTION turnlog.named_call(
    call turnlog.part, rules turnlog.format_traits, is_taken boolean, seq int, part_no int
) RETURNS turnlog.part
LANGUAGE plpgsql STABLE AS $$
DECLARE
    id text := CASE WHEN call.native
        THEN turnlog.sent_id(call.id, is_taken, rules.id_forbids, rules.max_id, seq, part_no)
        ELSE turnlog.foreign_id(rules, call.id, is_taken, seq, part_no) END;
    name text := turnlog.sent_name(rules, call.name);
BEGIN
    IF (id, name) IS DISTINCT FROM (call.id, call.name) THEN
        call.id := id;
        call.name := name;
        call.changed := true;
    END IF;
    RETURN call;
END
$$;

-- One message's parts, with what admission decided about it, less what the format being written cannot use.
-- is_stale: its signed reasoning no longer holds. follows_reply: it is not the first message of its step.
CREATE FUNCTION turnlog.message_parts(f turnlog.frame, e turnlog.step_event, is_stale boolean, follows_reply boolean)
RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    native boolean := e.format = f.format AND (e.plain IS NULL OR (f.rules).takes_plain);
    read turnlog.part[] := turnlog.stored_parts(f, e);
    part turnlog.part;
    part_no int := 0;
    ids text[] := '{}';
    results int := 0;
    item_ids int := 0;
    parts turnlog.part[] := '{}';
BEGIN
    IF e.message_type IS NOT NULL THEN
        read := turnlog.through_gate(f.task_id, e, read);
    END IF;
    FOREACH part IN ARRAY read LOOP
        part_no := part_no + 1;
        part.native := native;
        part.message := turnlog.call_ref(e.seq, coalesce(part.message, 1)::int);
        IF part.kind = 'call' THEN
            part.ref := turnlog.call_ref(e.seq, cardinality(ids) + 1);
            ids := ids || part.id;
            part := turnlog.named_call(part, f.rules,
                cardinality(ids) = ANY (e.reused) AND (NOT (native AND (f.rules).reuses_ids) OR follows_reply
                                                       OR array_position(ids, part.id) < cardinality(ids)),
                e.seq, part_no);
        ELSIF part.kind = 'result' THEN
            results := results + 1;
            part.ref := e.answers[results];
        ELSIF part.kind = 'text' AND e.role <> 'system' THEN
            -- The reader has U+FFFD where the payload has a NUL.
            IF part.text COLLATE "C" ~ turnlog.control_characters()
               OR strpos(part.text, U&'\FFFD') > 0 AND strpos(e.data::text, '\u0000') > 0 THEN
                part.text := turnlog.sanitised(part.text);
                part.changed := true;
            END IF;
        END IF;
        IF native THEN
            part.turn_no := e.turn_no;
            item_ids := item_ids + (part.item_id IS NOT NULL)::int;
            IF part.item_id IS NOT NULL AND item_ids = ANY (e.reused_items) THEN
                part := turnlog.without_item_id(part);
            ELSIF part.signed AND is_stale THEN
                part.kind := 'void';
            END IF;
        ELSIF turnlog.is_portable(part) THEN
            part.raw := NULL;
            part.item_id := NULL;
            part.caller := NULL;
        ELSE
            CONTINUE;
        END IF;
        parts := parts || part;
    END LOOP;
    RETURN parts;
END
$$;

-- The results that guests in later steps have brought.
CREATE FUNCTION turnlog.guest_results(f turnlog.frame, host bigint, hidden int4multirange) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    task text := f.task_id;
    guest turnlog.step_event;
    results turnlog.part[] := '{}';
BEGIN
    FOR guest IN
        SELECT (e.event).* FROM turnlog.repairs r JOIN turnlog.step_events e ON e.task_id = r.task_id AND e.seq = r.seq
        WHERE r.task_id = task AND r.step = host AND r.reason = 'guest' AND r.seq <= f.seq
          AND (r.seq <@ hidden) IS NOT TRUE
        ORDER BY r.seq
    LOOP
        results := results || ARRAY(
            SELECT p FROM unnest(turnlog.message_parts(f, guest, false, false)) p WHERE p.kind = 'result');
    END LOOP;
    RETURN results;
END
$$;

-- A hidden part of a reply leaves a void, because what is left of that reply may depend on it.
CREATE FUNCTION turnlog.read_step(f turnlog.frame, survey turnlog.survey, step bigint, events turnlog.step_event[])
RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    e turnlog.step_event;
    part turnlog.part;
    previous turnlog.part;
    parts turnlog.part[] := '{}';
BEGIN
    FOREACH e IN ARRAY events LOOP
        IF e.role IS NULL AND e.answers IS NOT NULL THEN -- an event that moves calls
            parts := turnlog.with_stand_ins(parts, e.answers, e.event_type);
            CONTINUE;
        ELSIF f.outdated IS NOT NULL THEN
            e := turnlog.sound_event(f, e);
        END IF;
        FOREACH part IN ARRAY CASE
            WHEN e.seq <@ survey.hidden THEN ARRAY[turnlog.void_part(coalesce(e.role, 'assistant'))]
            WHEN e.role IS NULL THEN turnlog.bare_parts(f, e)
            ELSE turnlog.message_parts(f, e, e.seq <@ survey.stale, previous.role IS NOT NULL) END
        LOOP
            -- A call that is an item of its own belongs to the message before it.
            IF part.kind = 'call' AND previous.role = 'assistant' AND previous.kind <> 'void'
               AND previous.native = part.native AND (turnlog.traits(e.format)).replies_are_items THEN
                part.message := previous.message;
            END IF;
            parts := parts || part;
            previous := part;
        END LOOP;
    END LOOP;
    IF step <@ survey.hosts THEN
        parts := parts || turnlog.guest_results(f, step, survey.hidden);
    END IF;
    RETURN CASE WHEN step <@ f.cleared THEN turnlog.given_way(parts, 0, true, f.media_cost)
                WHEN step = (f.cut).large_step THEN turnlog.given_way(parts, (f.cut).max_result, false, f.media_cost)
                ELSE parts END;
END
$$;

-- As the user's words: a summary is made of what users and tools said, so it gets no system authority.
CREATE FUNCTION turnlog.summary_parts(task text, summary_seq int) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY[turnlog.new_part('user', 'text', message => turnlog.call_ref(summary_seq, 1),
        words => E'Summary of the earlier conversation:\n'
            || turnlog.sanitised(turnlog.readable((turnlog.event_at(task, summary_seq)).data) ->> 'summary'))];
END
$$;

-- sql/context/give_way.sql
-- What a cut does to the parts of a step.

CREATE FUNCTION turnlog.result_left_out() RETURNS json
LANGUAGE sql IMMUTABLE
RETURN '"[This result was left out to save space.]"'::json;

-- Replaces each result that has more bytes than max_result and, if asked, each image or file, by a line that says so.
-- A result that is no longer than that line stays.
CREATE FUNCTION turnlog.given_way(parts turnlog.part[], max_result int, media_too boolean, media_cost int)
RETURNS turnlog.part[]
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    part turnlog.part;
    sent turnlog.part[] := '{}';
BEGIN
    max_result := greatest(max_result, octet_length(turnlog.result_left_out()::text));
    FOREACH part IN ARRAY parts LOOP
        IF part.kind = 'result' AND turnlog.result_bytes(part, media_cost) > max_result THEN
            part.output := turnlog.result_left_out();
        ELSIF part.kind = 'media' AND media_too THEN
            part.kind := 'text';
            part.text := '[An image or file was left out to save space.]';
        ELSE
            sent := sent || part;
            CONTINUE;
        END IF;
        part.media := NULL;
        part.raw := NULL;
        part.changed := true;
        sent := sent || part;
    END LOOP;
    RETURN sent;
END
$$;

-- What a result takes of a budget: its text, and its media or the blocks that are not text.
CREATE FUNCTION turnlog.result_bytes(result turnlog.part, media_cost int) RETURNS bigint
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    envelope CONSTANT int := 200; -- a stored result has more than this beside its text only if it holds other blocks
BEGIN
    IF result.media IS NULL THEN
        RETURN greatest(octet_length(result.output::text), octet_length(result.raw::text) - envelope);
    END IF;
    RETURN coalesce(octet_length(result.output::text), 0)
        + (SELECT sum(media_cost + coalesce(octet_length(m.text), 0)) FROM unnest(result.media) m);
END
$$;

-- What the images and files in rendered messages add to their bytes, counted at a fixed cost and not as base64.
CREATE FUNCTION turnlog.media_bytes(parts turnlog.part[], messages text, media_cost int) RETURNS bigint
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    part turnlog.part;
    bytes bigint := 0;
BEGIN
    FOREACH part IN ARRAY parts LOOP
        IF part.media IS NOT NULL AND part.kind <> 'void' THEN
            bytes := bytes + cardinality(part.media) * media_cost - turnlog.inline_bytes(part.media, messages);
        END IF;
    END LOOP;
    RETURN bytes;
END
$$;

-- sql/context/pair_calls.sql
-- Rendering, stage 2: each call of a step gets exactly one result, where the format wants it.

-- A result that matches its call's id, name and sort of tool.
CREATE FUNCTION turnlog.answering(call turnlog.part, result turnlog.part) RETURNS turnlog.part
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    IF result.native THEN
        -- A plain function's result can answer a search for tools too.
        IF result.variant IS DISTINCT FROM call.variant
           AND (result.variant, call.variant) IS DISTINCT FROM (NULL, 'tool_search') THEN
            result.raw := NULL;
            result.original := NULL;
            result.native := false;
        END IF;
        result.changed := result.changed OR result.id <> call.id OR turnlog.is_alias(result.id) AND call.id IS NULL
            OR (call.changed OR NOT call.native) AND (result.id IS DISTINCT FROM call.id OR result.name <> call.name);
    END IF;
    result.id := call.id;
    result.name := call.name;
    result.variant := call.variant;
    RETURN result;
END
$$;

-- A step's parts after an event has moved some of its calls. From the request for approval until it is dispatched,
-- a call is known not to have run.
CREATE FUNCTION turnlog.with_stand_ins(parts turnlog.part[], moved bigint[], event_type text) RETURNS turnlog.part[]
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    part turnlog.part;
BEGIN
    FOR n IN 1..cardinality(parts) LOOP
        part := parts[n];
        CONTINUE WHEN (part.kind = 'call' AND part.ref = ANY (moved)) IS NOT TRUE;
        part.output := CASE event_type
            WHEN 'approval_requested' THEN '"This tool call has not run. It needs approval, which has not been given."'
            WHEN 'call_approved' THEN '"This tool call has not run. It was approved, but has not been started."' END;
        parts[n] := part;
    END LOOP;
    RETURN parts;
END
$$;

CREATE FUNCTION turnlog.stand_in(call turnlog.part) RETURNS turnlog.part
LANGUAGE plpgsql STABLE AS $$
DECLARE
    result turnlog.part := turnlog.new_part('tool', 'result', is_error => true, output => coalesce(
        call.output, '"No result was recorded for this tool call. Its outcome is unknown, and it may have run."'));
BEGIN
    result.ref := call.ref;
    RETURN turnlog.answering(call, result);
END
$$;

-- Puts each result after its call's message, and a fixed one where there is none. Results that the format accepts
-- where they are stay there. Only those can have interim results before the last.
CREATE FUNCTION turnlog.in_call_order(parts turnlog.part[], rules turnlog.format_traits) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(
        WITH counted AS (
            SELECT p AS part, p.ord, p.ref, p.kind, p.role, p.native IS TRUE AS native, p.pending,
                   max(p.ord) FILTER (WHERE p.role = 'assistant') OVER (PARTITION BY p.message) AS message_end,
                   count(*) FILTER (WHERE p.role <> 'assistant' AND p.kind <> 'void') OVER (ORDER BY p.ord) AS inputs,
                   count(*) FILTER (WHERE p.role = 'user') OVER (ORDER BY p.ord) AS user_parts
            FROM unnest(parts) p
        ), numbered AS (
            -- The assistant's parts in a row, and the inputs that come next, are one round.
            SELECT *, max(inputs) FILTER (WHERE role = 'assistant') OVER (ORDER BY ord) AS round FROM counted
        ), exchanges AS (
            -- A row for each call. is_own: it and its results are native, and no user has spoken before them.
            -- is_prompt: its first result came in its own round.
            SELECT ref, (array_agg(part) FILTER (WHERE kind = 'call'))[1] AS call,
                   min(message_end) FILTER (WHERE kind = 'call') AS message_end,
                   max(ord) FILTER (WHERE kind = 'result') AS last_result,
                   bool_and(native AND user_parts = 0) AS is_own,
                   min(round) FILTER (WHERE kind = 'result') = min(round) FILTER (WHERE kind = 'call') AS is_prompt
            FROM numbered WHERE ref IS NOT NULL GROUP BY ref
        ), judged AS (
            -- stays: its results remain where they were stored.
            SELECT *, rules.results_may_wait AND CASE WHEN rules.replies_are_items THEN is_own
                                                      ELSE bool_and((is_own AND is_prompt) IS TRUE) OVER () END AS stays
            FROM exchanges
        )
        SELECT part FROM (
            -- At one place, rank puts the message's own part first, then its results, then any stand-ins.
            SELECT n.part,
                   CASE WHEN n.kind <> 'result' OR j.stays IS NOT FALSE THEN n.ord ELSE j.message_end END AS place,
                   (n.kind = 'result')::int AS rank, n.ref, n.ord
            FROM numbered n LEFT JOIN judged j USING (ref)
            WHERE n.kind <> 'result' OR j.stays IS NOT FALSE OR n.ord = j.last_result
            UNION ALL
            SELECT turnlog.stand_in(call), message_end, CASE WHEN rules.results_together THEN 1 ELSE 2 END, ref, 0
            FROM judged WHERE last_result IS NULL AND ((call).native AND (call).pending) IS NOT TRUE
        ) AS placed
        ORDER BY place, rank, CASE WHEN rules.results_together THEN ref END, ord, ref);
END
$$;

-- Whether the first input of a step is one of the format's own messages, and has all the results, under their own ids.
CREATE FUNCTION turnlog.is_answered_at_once(parts turnlog.part[]) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        SELECT bool_and((p.native AND p.changed IS NOT TRUE AND p.message = first_input) IS TRUE)
        FROM unnest(parts) p,
             (SELECT i.message AS first_input FROM unnest(parts) i WHERE i.role <> 'assistant' ORDER BY i.ord LIMIT 1) i
        WHERE p.kind = 'result');
END
$$;

-- Whether a part would keep two messages of the user's apart, were it all that a reply has.
CREATE FUNCTION turnlog.takes_a_turn(part turnlog.part) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN (part).role <> 'assistant' OR (part).kind NOT IN ('text', 'reasoning', 'media')
    OR (part).kind = 'text' AND NOT turnlog.is_blank((part).text);

-- Matches each result to its call and leaves out those that have none, unless the step refers to items that only
-- the provider holds. The step is put in order if anything stands between a call and its result, or one is missing.
-- Returns NULL if nothing is left of it.
CREATE FUNCTION turnlog.pair_calls(parts turnlog.part[], rules turnlog.format_traits) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    part turnlog.part;
    calls turnlog.part[] := '{}';
    refs bigint[] := '{}';
    asking bigint; -- the message whose calls are waiting
    waiting int := 0;
    answered bigint; -- the call that the latest result answered
    is_disordered boolean;
    refers boolean; -- to an item that only the provider holds, which may be the call of a result here
    has_content boolean;
    paired turnlog.part[] := '{}';
BEGIN
    FOREACH part IN ARRAY parts LOOP
        IF part.kind = 'result' THEN
            IF part.ref = ANY (refs) THEN
                part := turnlog.answering(calls[array_position(refs, part.ref)], part);
                waiting := waiting - (part.pending IS NOT TRUE)::int;
                is_disordered := is_disordered OR part.pending
                    OR rules.results_together AND part.ref < answered;
                answered := part.ref;
            ELSE
                CONTINUE WHEN (refers AND part.ref IS NULL AND part.raw IS NOT NULL) IS NOT TRUE;
            END IF;
        ELSIF part.kind <> 'void' THEN
            is_disordered := is_disordered OR waiting > 0 AND part.message <> asking;
            refers := refers OR part.variant = 'reference';
            IF part.kind = 'call' THEN
                calls := calls || part;
                refs := refs || part.ref;
                waiting := waiting + 1;
                asking := part.message;
            END IF;
        END IF;
        has_content := has_content OR part.kind <> 'void'
            AND (NOT rules.alternates OR turnlog.takes_a_turn(part));
        part.ord := cardinality(paired) + 1;
        paired := paired || part;
    END LOOP;
    RETURN CASE
        WHEN waiting > 0 OR is_disordered AND NOT (rules.results_together AND turnlog.is_answered_at_once(paired))
            THEN turnlog.in_call_order(paired, rules)
        WHEN has_content THEN paired END;
END
$$;

-- sql/context/write_parts.sql
-- Rendering, stage 3: parts as the items of a request, joined by commas.

-- One message. If it is a stored item with all its parts in order and none changed, it is that item, byte for byte.
CREATE FUNCTION turnlog.write_message(format text, parts turnlog.part[]) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    part turnlog.part;
    original json;
    first_ord int;   -- where the stored item began, if all of its parts are here
    is_native boolean;
    intact int := 0; -- how many have come in their stored order, unchanged
BEGIN
    FOREACH part IN ARRAY parts LOOP
        IF part.original IS NOT NULL AND original IS NULL THEN
            original := part.original;
            is_native := part.native;
            first_ord := CASE WHEN part.siblings = cardinality(parts) THEN part.ord END;
        END IF;
        intact := intact + ((part.ord = first_ord + intact AND part.changed IS NOT TRUE) IS TRUE)::int;
    END LOOP;
    IF intact = cardinality(parts) THEN
        RETURN original::text;
    END IF;
    -- A plain message that other parts have joined is written anew, as translate writes it.
    original := CASE WHEN is_native OR first_ord IS NOT NULL THEN turnlog.readable(original) END;
    RETURN turnlog.write(format, parts, original);
END
$$;

-- Whether two neighbouring parts are of one message. Results from another format all are, for the writer to split.
CREATE FUNCTION turnlog.share_a_message(first turnlog.part, next turnlog.part, are_items boolean) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN CASE
    WHEN (next).joins IS NOT NULL THEN (next).joins
    WHEN ((first).native IS TRUE) <> ((next).native IS TRUE) THEN false
    WHEN (next).native THEN (next).message = (first).message AND NOT (are_items AND (next).original IS NOT NULL)
    ELSE (next).role = (first).role AND ((next).kind = 'result' OR (next).message IS NOT DISTINCT FROM (first).message)
END;

CREATE FUNCTION turnlog.write_parts(format text, rules turnlog.format_traits, parts turnlog.part[]) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    part turnlog.part;
    previous turnlog.part;
    members turnlog.part[];
    messages text[];
BEGIN
    FOREACH part IN ARRAY parts LOOP
        CONTINUE WHEN part.kind = 'void';
        IF members IS NOT NULL AND NOT turnlog.share_a_message(previous, part, rules.replies_are_items) THEN
            messages := messages || turnlog.write_message(format, members);
            members := NULL;
        END IF;
        members := members || part;
        previous := part;
    END LOOP;
    RETURN CASE WHEN members IS NOT NULL
        THEN nullif(array_to_string(messages || turnlog.write_message(format, members), ','), '') END;
END
$$;

-- sql/context/pieces.sql
-- A context is made of pieces: runs of steps that are sent as stored, and between them those that were translated or
-- rendered.

-- Turn 0's instructions stand outside the list, in a format that has a place for them.
CREATE FUNCTION turnlog.is_preamble(first turnlog.part, rules turnlog.format_traits) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN (first).role = 'system' AND (rules).preamble_key IS NOT NULL
    AND ((first).kind = 'text' OR (first).raw IS NOT NULL);

CREATE FUNCTION turnlog.first_role(parts turnlog.part[]) RETURNS text
LANGUAGE plpgsql IMMUTABLE STRICT AS $$
DECLARE
    part turnlog.part;
BEGIN
    FOREACH part IN ARRAY parts LOOP
        EXIT WHEN part.kind <> 'void';
    END LOOP;
    RETURN part.role;
END
$$;

-- Whether the last of these parts leaves the model something to do.
CREATE FUNCTION turnlog.awaits_reply(parts turnlog.part[]) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT p.role <> 'assistant' OR p.pending IS TRUE OR p.kind = 'hosted_call'
            FROM unnest(parts) WITH ORDINALITY p WHERE p.kind <> 'void' ORDER BY p.ordinality DESC LIMIT 1);
END
$$;

-- A frame in order, as rows of three kinds:
--   stored     from step on, all is sent as stored or translated
--   rendered   one step, as parts with their calls paired. parts is NULL if nothing is left of it
--   end        the last row
CREATE FUNCTION turnlog.outline(f turnlog.frame, survey turnlog.survey)
RETURNS TABLE (kind text, step bigint, parts turnlog.part[])
LANGUAGE plpgsql STABLE AS $$
DECLARE
    task text := f.task_id;
    rules turnlog.format_traits := f.rules;
    summary int8multirange := turnlog.summary_span(f);
    stored int8multirange := f.shown - survey.steps - summary;
    rendered int8multirange := survey.steps - summary;
    own int8multirange := survey.own;
    up_to int := f.seq;
BEGIN
    -- The survey is copied for each step that is read, and these can be large.
    survey.steps := NULL;
    survey.own := NULL;
    survey.translated := NULL;
    RETURN QUERY
    SELECT spans.kind, coalesce(steps.step, lower(spans.span)), CASE
               WHEN steps.step IS NOT NULL
                   THEN turnlog.pair_calls(turnlog.read_step(f, survey, steps.step, steps.events), rules)
               WHEN lower(spans.span) <@ summary THEN turnlog.summary_parts(task, f.summary_seq) END
    FROM (SELECT unnest(stored), 'stored' UNION ALL SELECT unnest(rendered), 'rendered'
          UNION ALL SELECT unnest(summary), 'rendered' UNION ALL SELECT int8range(upper(f.shown), NULL), 'end'
          ORDER BY 1) AS spans (span, kind)
    LEFT JOIN LATERAL (
        SELECT e.step, array_agg(e.event) AS events FROM (
            SELECT s.step, s.event FROM turnlog.step_events s
            WHERE spans.kind = 'rendered' AND s.task_id = task
              AND s.step >= lower(spans.span) AND s.step < upper(spans.span) AND turnlog.was_there(s.seq, up_to)
              AND (s.is_message OR s.step <@ own) -- in a mere neighbour, only the messages count
            ORDER BY s.step, s.seq) e
        GROUP BY e.step ORDER BY e.step) steps ON true;
END
$$;

-- A frame's rendered pieces, and its ending. Each step is arranged and written by itself, unless it runs on from the
-- one before. ending is that of the last step that is not rendered, and stands unless a rendered piece comes after it.
CREATE FUNCTION turnlog.written_pieces(f turnlog.frame, survey turnlog.survey, ending turnlog.context_end)
RETURNS SETOF turnlog.piece
LANGUAGE plpgsql STABLE AS $$
DECLARE
    next record;
    next_role text;
    part turnlog.part;
    waiting turnlog.part[];    -- the parts that are still to be written,
    last_role text;            -- the role that they end in,
    piece turnlog.piece;       -- and the piece that they will make
    last turnlog.piece;        -- the latest piece written after the last stored step,
    last_parts turnlog.part[]; -- and its parts
    prompt text;
    tools text;
    preamble text[];
BEGIN
    IF f.configured_seq IS NOT NULL AND f.at_start THEN
        SELECT c.prompt, c.tools INTO prompt, tools FROM turnlog.written_configuration(f) c;
        IF (f.rules).preamble_key IS NOT NULL THEN
            preamble := array_remove(ARRAY[prompt], NULL);
        ELSIF prompt IS NOT NULL THEN
            RETURN NEXT ROW(turnlog.configuration_step(), NULL, prompt, NULL, NULL)::turnlog.piece;
        END IF;
    END IF;
    FOR next IN SELECT * FROM turnlog.outline(f, survey) o WHERE o.parts IS NOT NULL OR o.kind <> 'rendered' LOOP
        next_role := turnlog.first_role(next.parts);
        -- First, write what is waiting, unless this row belongs outside the list or runs on from it.
        IF next.step < turnlog.summary_step() AND turnlog.is_preamble(next.parts[1], f.rules) THEN
            preamble := array_remove(preamble || turnlog.write_parts(f.format, f.rules, next.parts), NULL);
            CONTINUE;
        ELSIF waiting IS NOT NULL AND (next.parts IS NULL OR NOT turnlog.runs_on(last_role, next_role, f.rules)) THEN
            waiting := turnlog.arrange(f.format, waiting, f.at_start, next.kind = 'end' AND f.at_end);
            piece.messages := turnlog.write_parts(f.format, f.rules, waiting);
            IF piece.messages IS NOT NULL THEN
                piece.media_bytes := CASE WHEN f.media_cost IS NOT NULL
                                          THEN turnlog.media_bytes(waiting, piece.messages, f.media_cost) END;
                RETURN NEXT piece;
                f.at_start := false;
                IF (piece.step > ending.resume) IS NOT FALSE THEN
                    last := piece;
                    last_parts := waiting;
                END IF;
            END IF;
            waiting := NULL;
        END IF;
        -- Then let this row's parts wait.
        IF next.kind = 'stored' THEN
            f.at_start := false;
        ELSIF next.kind = 'rendered' THEN
            piece.step := CASE WHEN waiting IS NULL THEN next.step ELSE piece.step END;
            FOREACH part IN ARRAY next.parts LOOP
                waiting := waiting || part;
                last_role := CASE WHEN part.kind = 'void' THEN last_role ELSE part.role END;
            END LOOP;
        END IF;
    END LOOP;
    IF last.step IS NOT NULL THEN
        -- A later read cannot resume at a piece that begins with a message which only the start of a context gets.
        ending := ROW(CASE WHEN (last_parts[1]).message IS NOT NULL THEN last.step END,
                      turnlog.count_items(last.messages), turnlog.awaits_reply(last_parts), NULL, NULL);
    ELSIF ending.resume <@ survey.translated THEN
        ending.items := (SELECT coalesce(turnlog.count_items(t.messages), ending.items)
                         FROM turnlog.translate(f, int8multirange(turnlog.only_step(ending.resume))) t);
    END IF;
    ending.tools := tools;
    ending.preamble := CASE WHEN preamble <> '{}' THEN turnlog.write_preamble(f.format, preamble::json[]) END;
    RETURN NEXT ROW(NULL, NULL, NULL, NULL, ending)::turnlog.piece;
END
$$;

-- The pieces of a frame in order, and last one that has only the ending. whole is as for survey.
CREATE FUNCTION turnlog.pieces(f turnlog.frame, whole int8multirange DEFAULT NULL) RETURNS SETOF turnlog.piece
LANGUAGE plpgsql STABLE AS $$
DECLARE
    survey turnlog.survey := turnlog.survey(f, whole);
    ending turnlog.context_end := turnlog.last_stored(f.task_id, f.shown - survey.steps);
BEGIN
    IF isempty(survey.steps + survey.translated)
       AND (coalesce(f.summary_seq, f.configured_seq) IS NULL OR NOT f.at_start) THEN
        RETURN QUERY -- nothing to render
        SELECT lower(span), upper(span), NULL, NULL::bigint, NULL::turnlog.context_end FROM unnest(f.shown) AS span
        UNION ALL SELECT NULL, NULL, NULL, NULL, ending;
        RETURN;
    END IF;
    IF ending.resume <@ survey.translated AND NOT ending.awaits_reply
       AND turnlog.reply_ends_in_whitespace(f.task_id, ending.resume) THEN
        survey.steps := survey.steps + int8multirange(turnlog.only_step(ending.resume));
        ending := turnlog.last_stored(f.task_id, f.shown - survey.steps);
    END IF;
    -- All that follows the last unrendered step is rendered or empty. As one range, it shows which piece is the last.
    survey.steps := survey.steps + (f.shown - turnlog.positions(0, coalesce(ending.resume + 1, 0)));
    survey.translated := survey.translated - survey.steps;
    RETURN QUERY
    SELECT * FROM turnlog.written_pieces(f, survey, ending)
    UNION ALL SELECT * FROM turnlog.translate(f, survey.translated) WHERE NOT isempty(survey.translated)
    UNION ALL SELECT lower(span), upper(span), NULL, NULL, NULL
              FROM unnest(f.shown - survey.steps - survey.translated - turnlog.summary_span(f)) AS span
    ORDER BY step, stored_until NULLS FIRST;
END
$$;

-- sql/context/sizes.sql
-- How many bytes of JSON a frame would make, for windows and budgets.

-- A row for each stored message and each rendered piece, so a step may have several. Each counts with its comma, and
-- what stands outside the list counts at step 0. Given a media_cost, an image or a file counts as that and not as its
-- base64.
CREATE FUNCTION turnlog.step_sizes(f turnlog.frame) RETURNS TABLE (step bigint, bytes bigint)
LANGUAGE plpgsql STABLE AS $$
DECLARE
    task text := f.task_id;
    media_cost int := f.media_cost;
BEGIN
    f.has_signed := false; -- so all signed reasoning counts: what stays of it depends on the cut that is being chosen
    RETURN QUERY
    SELECT * FROM (
        SELECT coalesce(m.step, p.step, 0), CASE
                   WHEN p.step IS NULL THEN CASE WHEN f.at_start THEN turnlog.bytes_outside(f, p.ending) END
                   WHEN p.messages IS NOT NULL THEN octet_length(p.messages) + 1 + coalesce(p.media_bytes, 0)
                   WHEN m.media IS NULL OR media_cost IS NOT NULL
                       THEN m.bytes + 1 + coalesce(m.media::bigint * media_cost, 0)
                   ELSE octet_length(m.text) + 1 END::bigint AS size
        FROM turnlog.pieces(f) p
        LEFT JOIN LATERAL (
            SELECT s.step, s.bytes, s.media,
                   CASE WHEN s.media IS NOT NULL AND media_cost IS NULL THEN s.text END AS text
            FROM turnlog.stored_messages s
            WHERE s.task_id = task AND s.step >= p.step AND s.step < p.stored_until ORDER BY s.step) m ON true) AS sizes
    WHERE size IS NOT NULL;
END
$$;

-- Less one, because each item is counted with a comma.
CREATE FUNCTION turnlog.bytes_outside(f turnlog.frame, ending turnlog.context_end) RETURNS int
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN octet_length(turnlog.fragment(
        (f.rules).list_key, (f.rules).preamble_key, ending.preamble, (f.rules).tools_key, ending.tools, '')) - 1;
END
$$;

-- A frame that reads only these positions, as they would stand within the whole.
CREATE FUNCTION turnlog.narrowed(f turnlog.frame, span int8multirange) RETURNS turnlog.frame
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    f.at_start := f.at_start AND 0::bigint <@ span;
    f.at_end := f.at_end AND upper(span) >= upper(f.shown);
    f.shown := f.shown * span;
    RETURN f;
END
$$;

CREATE FUNCTION turnlog.size_of(f turnlog.frame, span int8multirange) RETURNS bigint
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN CASE WHEN f.shown && span
        THEN (SELECT coalesce(sum(s.bytes), 0) FROM turnlog.step_sizes(turnlog.narrowed(f, span)) s) ELSE 0 END;
END
$$;

-- The step_sizes of a span's last steps: all of them, or as many as have more than enough bytes. It measures backwards
-- in batches, so that the cost follows the budget and not the length of the task.
CREATE FUNCTION turnlog.last_sizes(f turnlog.frame, span int8multirange, enough bigint)
RETURNS TABLE (step bigint, bytes bigint)
LANGUAGE plpgsql STABLE AS $$
DECLARE
    task text := f.task_id;
    batch int := 32; -- messages
    start bigint;
    measured bigint := 0;
    counted int := 0;
BEGIN
    span := span * f.shown;
    WHILE NOT isempty(span) AND measured <= enough LOOP
        SELECT m.step INTO start FROM turnlog.stored_messages m
        WHERE m.task_id = task AND m.step >= lower(span) AND m.step < upper(span)
        ORDER BY m.step DESC OFFSET batch LIMIT 1;
        start := coalesce(start, lower(span));
        FOR step, bytes IN SELECT * FROM turnlog.step_sizes(turnlog.narrowed(f, span - turnlog.positions(0, start)))
        LOOP
            measured := measured + bytes;
            RETURN NEXT;
        END LOOP;
        span := span * turnlog.positions(0, start);
        counted := counted + batch;
        -- A few more than should make up the rest at the average size so far.
        batch := least(8 + counted * greatest(enough - measured, 0) / greatest(measured, 1), 4 * counted);
    END LOOP;
END
$$;

-- sql/context/window.sql
-- last_turns and max_bytes cut between whole turns. With a stride, the cut moves only to turns 1 + n * stride.
-- The stride is the argument that callers know as "step". It counts turns, and has nothing to do with a step of a turn.

-- The last turn that has anything to say.
CREATE FUNCTION turnlog.last_spoken_turn(f turnlog.frame) RETURNS int
LANGUAGE plpgsql STABLE AS $$
DECLARE
    task text := f.task_id;
    said record;
BEGIN
    FOR said IN
        SELECT e.turn_no, e.step, e.seq FROM turnlog.trace_events e
        WHERE e.task_id = task AND e.step >= 0 AND e.step < upper(f.standing) AND e.step <@ f.standing
          AND turnlog.was_there(e.seq, f.seq) AND (e.role IN ('user', 'assistant') OR e.ending = 'failed')
        ORDER BY e.step DESC, e.seq DESC
    LOOP
        IF NOT turnlog.is_hidden(task, said.step, said.seq, f.seq) THEN
            RETURN said.turn_no;
        END IF;
    END LOOP;
    RETURN 0;
END
$$;

-- The turn that is so many standing turns before, or after, another. NULL if there is none. With a count of 0, that
-- turn itself if it stands, and else the nearest that does.
CREATE FUNCTION turnlog.turn_before(f turnlog.frame, from_turn int, count int) RETURNS int
LANGUAGE plpgsql STABLE AS $$
DECLARE
    task text := f.task_id;
BEGIN
    RETURN (SELECT t.turn_no FROM turnlog.turns t
            WHERE t.task_id = task AND t.turn_no BETWEEN 1 AND from_turn
              AND turnlog.position_of(t.turn_no) <@ f.standing
            ORDER BY t.turn_no DESC OFFSET count LIMIT 1);
END
$$;

CREATE FUNCTION turnlog.turn_after(f turnlog.frame, from_turn int, count int) RETURNS int
LANGUAGE plpgsql STABLE AS $$
DECLARE
    task text := f.task_id;
BEGIN
    RETURN (SELECT t.turn_no FROM turnlog.turns t
            WHERE t.task_id = task AND t.turn_no >= from_turn AND turnlog.position_of(t.turn_no) <@ f.standing
            ORDER BY t.turn_no OFFSET count LIMIT 1);
END
$$;

-- Leaves out the turns between turn 0 and this one.
CREATE FUNCTION turnlog.cut_at(f turnlog.frame, first_turn int) RETURNS turnlog.frame
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN CASE WHEN f.shown && turnlog.whole_turns(1, first_turn - 1)
        THEN turnlog.with_cut(f, ROW(turnlog.position_of(first_turn), NULL, NULL, NULL, NULL)::turnlog.cut) ELSE f END;
END
$$;

-- Keeps at most so many turns, up to last_turn. The stride gives way if it would leave none.
CREATE FUNCTION turnlog.with_last_turns(f turnlog.frame, last_turn int, turns int, stride int)
RETURNS turnlog.frame
LANGUAGE plpgsql STABLE AS $$
DECLARE
    edge int := turnlog.turn_before(f, last_turn, turns - 1); -- the earliest turn that may stay
    on_stride bigint := (edge + stride::bigint - 2) / stride * stride + 1; -- edge, rounded up to 1 + n * stride
BEGIN
    IF turnlog.turn_before(f, edge - 1, 0) IS NULL OR NOT f.shown && turnlog.whole_turns(1, edge - 1) THEN
        RETURN f; -- all fits, but for what the summary stands for
    END IF;
    RETURN turnlog.cut_at(f, CASE WHEN on_stride <= last_turn THEN on_stride::int ELSE edge END);
END
$$;

-- The size of a frame, and how many of its latest turns would fit a budget beside what every window keeps.
CREATE FUNCTION turnlog.measure(f turnlog.frame, budget int, OUT size bigint, OUT fitting int)
LANGUAGE plpgsql STABLE AS $$
BEGIN
    SELECT max(running), count(*) FILTER (WHERE running <= budget AND turn_no > 0) INTO size, fitting
    FROM (SELECT turn_no, sum(sum(bytes)) OVER (ORDER BY turn_no > 0, turn_no DESC) AS running
          FROM (SELECT turnlog.turn_of(s.step) AS turn_no, s.bytes FROM turnlog.step_sizes(f) s) AS sizes
          GROUP BY turn_no) AS turns;
END
$$;

-- The most turns that fit a budget, and at least one. It measures growing windows, not all of a long task.
CREATE FUNCTION turnlog.turns_within(f turnlog.frame, last_turn int, most int, budget int, stride int) RETURNS int
LANGUAGE plpgsql STABLE AS $$
DECLARE
    turns int := least(8, most);
    measured record;
BEGIN
    LOOP
        measured := turnlog.measure(turnlog.with_last_turns(f, last_turn, turns, 1), budget);
        EXIT WHEN measured.size > budget;
        IF turns = most THEN
            RETURN most;
        END IF;
        turns := least(most, turns * greatest(2, 1.1 * budget / measured.size));
    END LOOP;
    -- Steps that are written together count in the first one's turn, and a cut can change how what is left begins.
    -- So the choice is measured again, from one turn more.
    LOOP
        turns := greatest(least(measured.fitting + 1, turns - 1), 1);
        measured := turnlog.measure(turnlog.with_last_turns(f, last_turn, turns, stride), budget);
        EXIT WHEN turns = 1 OR measured.size <= budget;
    END LOOP;
    RETURN turns;
END
$$;

-- The step with which the window before this one became too long. Until then, a read got that window or an earlier one.
-- whole is the frame with no cut, and first_turn is where this window begins.
CREATE FUNCTION turnlog.outgrown_at(whole turnlog.frame, first_turn int, last_turns int, max_bytes int, stride int)
RETURNS bigint
LANGUAGE plpgsql STABLE AS $$
DECLARE
    previous int := turnlog.turn_before(whole, first_turn - 1, 0); -- where the window before this one began
    outgrown bigint;
BEGIN
    previous := CASE WHEN (first_turn - 1) % stride = 0 THEN previous - (previous - 1) % stride ELSE previous END;
    previous := greatest(previous, turnlog.turn_of(lower(whole.shown * turnlog.whole_turns(1, first_turn - 1))));
    IF max_bytes IS NOT NULL THEN
        SELECT min(sizes.step) INTO outgrown FROM (
            SELECT s.step, sum(s.bytes) OVER (ORDER BY s.step) AS running
            FROM turnlog.step_sizes(turnlog.cut_at(whole, previous)) s) AS sizes
        WHERE running > max_bytes;
    END IF;
    RETURN least(outgrown, CASE WHEN last_turns IS NOT NULL
                                THEN turnlog.position_of(turnlog.turn_after(whole, previous, last_turns)) END);
END
$$;

CREATE FUNCTION turnlog.with_window(whole turnlog.frame, last_turns int, max_bytes int, stride int)
RETURNS turnlog.frame
LANGUAGE plpgsql STABLE AS $$
DECLARE
    last_turn int := turnlog.last_spoken_turn(whole);
    turns int := greatest(least(last_turns, last_turn), 1);
    f turnlog.frame;
BEGIN
    IF max_bytes IS NOT NULL THEN
        turns := turnlog.turns_within(whole, last_turn, turns, max_bytes, stride);
    END IF;
    f := turnlog.with_last_turns(whole, last_turn, turns, stride);
    IF (f.cut).first_step IS NOT NULL THEN
        -- Only signed reasoning needs the true step, which takes measuring. See holds_from in frame.sql.
        f.holds_from := CASE WHEN NOT f.has_signed THEN (f.cut).first_step ELSE coalesce(
            turnlog.outgrown_at(whole, turnlog.turn_of((f.cut).first_step), last_turns, max_bytes, stride),
            turnlog.position_of(last_turn)) END;
    END IF;
    RETURN f;
END
$$;

-- sql/context/budget.sql
-- max_tokens. The oldest results and media give way first, then old turns, then old steps of the last turn.
--
-- So that the cut holds while a conversation grows, it is made only at an anchor: a step with which the conversation's
-- stored size passes another quarter of the budget. It leaves that quarter free for the steps that follow, which are
-- sent whole. Anchors depend on the log alone, so every reader makes the same cut.
--
--   | turn 0, summary | earlier steps | question | earlier steps | anchor | later steps |
--     always stay       may give way    stays      may give way    stays    sent whole
--
-- The question is the one that opens the anchor's turn. Every budget, room and size here is in bytes.
-- This file reads best from within_tokens, at its end, upwards.

CREATE FUNCTION turnlog.tokens_for_media() RETURNS int
LANGUAGE sql IMMUTABLE
RETURN 1600;

-- Steps that are measured apart may be written a little differently when they are together. This allows for one seam.
CREATE FUNCTION turnlog.seam_bytes() RETURNS int
LANGUAGE sql IMMUTABLE
RETURN 64;

CREATE FUNCTION turnlog.anchor_spacing(budget bigint, base bigint) RETURNS bigint
LANGUAGE sql IMMUTABLE
RETURN greatest((budget - base) / 4, 1);

-- The cut that lets the anchor's own results give way, from the largest down, until a span fits or none is left.
CREATE FUNCTION turnlog.without_large_results(
    f turnlog.frame, cut turnlog.cut, anchor bigint, span int8multirange, room bigint
) RETURNS turnlog.cut
LANGUAGE plpgsql STABLE AS $$
BEGIN
    cut.large_step := anchor;
    cut.max_result := least(greatest(room, 0), turnlog.max_payload());
    WHILE cut.max_result > 0 AND turnlog.size_of(turnlog.with_cut(f, cut), span) > room LOOP
        cut.max_result := cut.max_result / 2;
    END LOOP;
    RETURN cut;
END
$$;

-- Where the latest of these steps that fit the room begin, and what they take. NULLs if none does.
-- A turn before the anchor's stays or goes whole, and the anchor's own step by step.
CREATE FUNCTION turnlog.latest_that_fit(
    steps bigint[], sizes bigint[], anchor_turn int, room bigint, OUT first_step bigint, OUT bytes bigint
) LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    WITH units AS (
        SELECT CASE WHEN turnlog.turn_of(step) < anchor_turn THEN turnlog.position_of(turnlog.turn_of(step))
                    ELSE step END AS start, size
        FROM unnest(steps, sizes) AS measured (step, size)
    ), tails AS (
        SELECT start, sum(sum(size)) OVER (ORDER BY start DESC) AS from_here_on FROM units GROUP BY start
    )
    SELECT min(start), max(from_here_on) INTO first_step, bytes FROM tails WHERE from_here_on <= room;
END
$$;

-- The step from which on results and media can stay, if they may add spare bytes, and how many they add.
-- NULLs if not even the last step's can. steps and sizes are of the earlier steps with all of those given way.
CREATE FUNCTION turnlog.latest_kept_whole(
    f turnlog.frame, earlier int8multirange, room bigint, steps bigint[], sizes bigint[], spare bigint,
    OUT first_step bigint, OUT added_bytes bigint
) LANGUAGE plpgsql STABLE AS $$
BEGIN
    WITH both_ways (step, size, is_whole) AS (
        SELECT whole.step, whole.bytes, true FROM turnlog.last_sizes(f, earlier, room) whole
        UNION ALL
        SELECT cleared.step, -cleared.size, false FROM unnest(steps, sizes) AS cleared (step, size)
    ), tails AS (
        SELECT step, sum(sum(size)) OVER (ORDER BY step DESC) AS added, bool_or(is_whole) AS was_measured_whole
        FROM both_ways GROUP BY step
    )
    SELECT step, added INTO first_step, added_bytes FROM tails
    WHERE was_measured_whole AND added <= spare ORDER BY step LIMIT 1;
END
$$;

-- Adds to a cut whatever must give way in the earlier steps for them to fit the room, and says what they then take.
CREATE FUNCTION turnlog.fit_earlier_steps(
    f turnlog.frame, INOUT cut turnlog.cut, anchor bigint, earlier int8multirange, room bigint, OUT bytes bigint
) LANGUAGE plpgsql STABLE AS $$
DECLARE
    anchor_turn int := turnlog.turn_of(anchor);
    steps bigint[];
    sizes bigint[];
    kept record;
BEGIN
    cut.cleared_until := anchor;
    SELECT array_agg(s.step), array_agg(s.bytes), coalesce(sum(s.bytes), 0) INTO steps, sizes, bytes
    FROM turnlog.last_sizes(turnlog.with_cut(f, cut), earlier, room) s;
    IF bytes > room THEN -- even with no results and no media
        kept := turnlog.latest_that_fit(steps, sizes, anchor_turn, room);
        cut.first_step := coalesce(
            kept.first_step, CASE WHEN anchor > cut.question THEN anchor ELSE turnlog.position_of(anchor_turn) END);
        bytes := coalesce(kept.bytes, 0);
    ELSE
        kept := turnlog.latest_kept_whole(f, earlier, room, steps, sizes, room - bytes);
        cut.cleared_until := coalesce(kept.first_step, anchor);
        bytes := bytes + coalesce(kept.added_bytes, 0);
    END IF;
END
$$;

-- The plan of a conversation that has no anchor yet: only what stands before turn 1 has been measured.
CREATE FUNCTION turnlog.first_plan(f turnlog.frame) RETURNS turnlog.plan
LANGUAGE plpgsql STABLE AS $$
DECLARE
    plan turnlog.plan;
BEGIN
    plan.base := turnlog.size_of(f, turnlog.whole_turns(0, 0));
    plan.anchor := turnlog.summary_step();
    plan.weight := 0;
    plan.whole_bytes := plan.base;
    plan.cut_bytes := plan.base;
    RETURN plan;
END
$$;

-- Makes the cut for a plan's anchor, and measures the context through it with and without that cut.
-- is_last: no later step has a message. A stream or a failure after the anchor then counts with it, and the two may
-- take all of the budget.
CREATE FUNCTION turnlog.plan_at_anchor(f turnlog.frame, plan turnlog.plan, budget bigint, is_last boolean)
RETURNS turnlog.plan
LANGUAGE plpgsql STABLE AS $$
DECLARE
    spacing bigint := turnlog.anchor_spacing(budget, plan.base);
    turn turnlog.turns := turnlog.turn_at(f.task_id, turnlog.turn_of(plan.anchor));
    question bigint := turnlog.position_of(turn.turn_no, turn.seq);
    staying int8multirange := turnlog.question_steps(question)
        + turnlog.positions(plan.anchor, CASE WHEN is_last THEN upper(f.shown) ELSE plan.anchor + 1 END);
    earlier int8multirange := turnlog.positions(turnlog.position_of(1), plan.anchor) - staying;
    staying_bytes bigint := plan.base + turnlog.size_of(f, staying);
    max_staying bigint := budget - CASE WHEN is_last THEN 0 ELSE spacing END;
    cut turnlog.cut;
    room bigint;
    fit record;
BEGIN
    SELECT staying_bytes + coalesce(sum(s.bytes), 0) INTO plan.whole_bytes
    FROM turnlog.last_sizes(f, earlier, budget - staying_bytes) s;
    IF plan.whole_bytes <= budget - spacing THEN
        plan.cut := NULL;
        plan.cut_bytes := plan.whole_bytes;
        RETURN plan;
    END IF;
    cut.question := question;
    IF staying_bytes > max_staying THEN
        cut := turnlog.without_large_results(f, cut, plan.anchor, staying, max_staying - plan.base);
        staying_bytes := plan.base + turnlog.size_of(turnlog.with_cut(f, cut), staying);
    END IF;
    room := budget - staying_bytes;
    room := room - least(spacing, room / 2); -- the later steps get their quarter, but no more than half of what is left
    fit := turnlog.fit_earlier_steps(f, cut, plan.anchor, earlier, room);
    plan.cut := fit.cut;
    plan.cut_bytes := staying_bytes + fit.bytes;
    RETURN plan;
END
$$;

-- Moves a plan's anchor and weight on to the latest anchor; the rest of the plan is then out of date. last_step is the
-- last that has a message, or NULL if none after the old anchor does. This reads no payload.
CREATE FUNCTION turnlog.next_anchor(f turnlog.frame, INOUT plan turnlog.plan, spacing bigint, OUT last_step bigint)
LANGUAGE plpgsql STABLE AS $$
DECLARE
    task text := f.task_id;
    before bigint := plan.weight;
    latest bigint[]; -- {anchor, weight}, so that one max finds both
BEGIN
    SELECT max(ARRAY[step, running]) FILTER (WHERE running / spacing > (running - weight) / spacing), max(step)
    INTO latest, last_step
    FROM (SELECT m.step, m.weight, (before + sum(m.weight) OVER (ORDER BY m.step))::bigint AS running
          FROM unnest(f.shown - turnlog.positions(0, plan.anchor + 1)) AS span, LATERAL (
              SELECT s.step, coalesce(sum(s.bytes + coalesce(s.media::bigint * f.media_cost, 0)), 0)::bigint AS weight
              FROM turnlog.stored_messages s
              WHERE s.task_id = task AND s.step >= lower(span) AND s.step < upper(span)
                AND turnlog.was_there(s.seq, f.seq)
              GROUP BY s.step) m) AS weighed;
    plan.anchor := coalesce(latest[1], plan.anchor);
    plan.weight := coalesce(latest[2], plan.weight);
END
$$;

-- Whether a frame fits with no cut. The sum of its parts decides, unless a few seams could tip the balance.
CREATE FUNCTION turnlog.fits_whole(f turnlog.frame, measured_apart bigint, budget bigint) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN CASE WHEN abs(measured_apart - budget) > 8 * turnlog.seam_bytes() THEN measured_apart < budget
                ELSE turnlog.size_of(f, f.shown) <= budget END;
END
$$;

-- Cuts a frame to a budget. held is NULL, or a plan made earlier for an anchor up to which nothing has changed.
CREATE FUNCTION turnlog.within_budget(f turnlog.frame, budget bigint, held turnlog.plan) RETURNS turnlog.frame
LANGUAGE plpgsql STABLE AS $$
DECLARE
    plan turnlog.plan := CASE WHEN held.base IS NULL THEN turnlog.first_plan(f) ELSE held END;
    next record := turnlog.next_anchor(f, plan, turnlog.anchor_spacing(budget, plan.base));
    later_bytes bigint := 0; -- of the steps after the anchor
    outgrown bigint;         -- the one of those with which the whole no longer fitted
BEGIN
    f.plan := plan;
    IF (next.plan).anchor = next.last_step THEN
        -- This plan is not the one that a later read makes for the same anchor, so no cursor may carry it.
        plan := turnlog.plan_at_anchor(f, next.plan, budget, is_last => true);
    ELSIF (next.plan).anchor > plan.anchor THEN
        plan := turnlog.plan_at_anchor(f, next.plan, budget, is_last => false);
        f.plan := plan;
    END IF;
    IF plan.anchor IS DISTINCT FROM next.last_step THEN
        SELECT coalesce(max(running), 0), min(step) FILTER (WHERE plan.whole_bytes + running > budget)
        INTO later_bytes, outgrown
        FROM (SELECT s.step, sum(s.bytes) OVER (ORDER BY s.step) AS running
              FROM turnlog.step_sizes(turnlog.narrowed(f, f.shown - turnlog.positions(0, plan.anchor + 1))) s) AS later;
    END IF;
    IF turnlog.fits_whole(f, plan.whole_bytes + later_bytes, budget) THEN
        RETURN f;
    ELSIF plan.cut_bytes + later_bytes + turnlog.seam_bytes() > budget AND next.last_step > plan.anchor THEN
        -- The later steps take more room in this format than they do as stored, so this read cuts at the last one.
        plan.anchor := next.last_step;
        plan := turnlog.plan_at_anchor(f, plan, budget, is_last => true);
        later_bytes := 0;
    END IF;
    IF plan.cut_bytes + later_bytes > budget OR plan.cut IS NULL THEN
        PERFORM turnlog.refuse('invalid_input', format(
            'max_tokens is too small: the instructions, the summary, the question and the last step take %s%% of it',
            ceil(100.0 * (plan.cut_bytes + later_bytes) / budget)));
    END IF;
    f.holds_from := greatest(f.holds_from, plan.anchor, CASE WHEN plan.whole_bytes <= budget THEN outgrown END);
    RETURN turnlog.with_cut(f, plan.cut);
END
$$;

CREATE FUNCTION turnlog.within_tokens(f turnlog.frame, max_tokens int, bytes_per_token real, held turnlog.plan)
RETURNS turnlog.frame
LANGUAGE plpgsql STABLE AS $$
BEGIN
    bytes_per_token := coalesce(bytes_per_token, 3);
    IF max_tokens < 1 OR bytes_per_token NOT BETWEEN 0.1 AND 1000 THEN
        PERFORM turnlog.refuse('invalid_input', 'max_tokens must be at least 1, and bytes_per_token from 0.1 to 1000');
    END IF;
    f.media_cost := turnlog.tokens_for_media() * bytes_per_token;
    RETURN turnlog.within_budget(f, greatest(floor(max_tokens * bytes_per_token::numeric), 1)::bigint, held);
END
$$;

-- sql/context/context.sql
-- A request fragment from its preamble and its tools, if any, and its items joined by commas.
CREATE FUNCTION turnlog.fragment(
    list_key text, preamble_key text, preamble text, tools_key text, tools text, items text
) RETURNS text
LANGUAGE sql STABLE
RETURN concat('{', '"' || preamble_key || '":' || preamble || ',', '"' || tools_key || '":' || tools || ',',
              '"', list_key, '":[', items, ']}');

-- All that an answer has beside its items, as JSON.
CREATE FUNCTION turnlog.trailer(
    rules turnlog.format_traits, now turnlog.cursor, ending turnlog.context_end, replaces int
) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    now.resume := ending.resume;
    now.items := ending.items;
    RETURN concat(
        '{"key":"', rules.list_key, '","seq":', now.seq, ',"awaits_reply":', (ending.awaits_reply IS NOT FALSE)::text,
        ',"system":' || ending.preamble || ',"system_key":"' || rules.preamble_key || '"', ',"replaces":' || replaces,
        ',"tools":' || ending.tools || ',"tools_key":"' || rules.tools_key || '"',
        CASE WHEN now.task IS NOT NULL THEN ',"cursor":' || to_json(json_strip_nulls(to_json(now))::text)::text END,
        '}');
END
$$;

-- The context as rows, which reach a client sooner than one large value. Each holds one or more messages, joined by
-- commas. The last has no turn_no, and holds the trailer.
CREATE FUNCTION turnlog.context_rows(
    task_id text, format text DEFAULT NULL, last_turns int DEFAULT NULL, max_bytes int DEFAULT NULL,
    step int DEFAULT NULL, cursor text DEFAULT NULL, tenant text DEFAULT NULL, at_seq int DEFAULT NULL,
    max_tokens int DEFAULT NULL, bytes_per_token real DEFAULT NULL, seen_by int DEFAULT NULL
) RETURNS TABLE (turn_no int, messages text)
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET work_mem = '32MB' AS $$
#variable_conflict use_variable
DECLARE
    head turnlog.task_heads := turnlog.read_head(task_id, tenant);
    f turnlog.frame := turnlog.frame_of(head, format, last_turns, max_bytes, step, at_seq, seen_by);
    task text := f.task_id;
    fingerprint bigint := turnlog.fingerprint_of(f, head.rebuilt_at, max_tokens, bytes_per_token);
    held turnlog.cursor := CASE WHEN cursor IS NOT NULL THEN turnlog.still_held(f, cursor, fingerprint) END;
    whole int8multirange; -- what the request shows, with what the caller holds
    now turnlog.cursor;
BEGIN
    IF max_tokens IS NOT NULL THEN
        f := turnlog.within_tokens(f, max_tokens, bytes_per_token,
            CASE WHEN (held.plan).anchor < held.resume THEN held.plan END);
    END IF;
    now := turnlog.cursor_of(f, fingerprint);
    whole := f.shown;
    IF held.resume IS NOT NULL AND (held.cut, held.holds_from) IS NOT DISTINCT FROM (now.cut, now.holds_from) THEN
        f.shown := f.shown - turnlog.positions(0, held.resume);
        f.at_start := false;
    ELSE
        held.items := NULL; -- so that replaces is NULL: this is the whole context
    END IF;
    -- A lateral join is a nested loop, so the rows come in the order of the pieces, and within one in the index's.
    RETURN QUERY
    SELECT turnlog.turn_of(coalesce(m.step, p.step)),
           coalesce(m.text, p.messages, turnlog.trailer(f.rules, now, p.ending, held.items))
    FROM turnlog.pieces(f, whole) p
    LEFT JOIN LATERAL (SELECT s.step, s.text FROM turnlog.stored_messages s
                       WHERE s.task_id = task AND s.step >= p.step AND s.step < p.stored_until
                       ORDER BY s.step, s.seq) m ON true
    WHERE m.step IS NOT NULL OR p.stored_until IS NULL;
END
$$;

COMMENT ON FUNCTION turnlog.context_rows IS
    'What context and context_since are built on, as rows. The fastest way to read a long context.';

CREATE FUNCTION turnlog.context_since(
    task_id text, cursor text DEFAULT NULL, format text DEFAULT NULL, last_turns int DEFAULT NULL,
    max_bytes int DEFAULT NULL, step int DEFAULT NULL, tenant text DEFAULT NULL, at_seq int DEFAULT NULL,
    max_tokens int DEFAULT NULL, bytes_per_token real DEFAULT NULL, seen_by int DEFAULT NULL,
    OUT context json, OUT replaces int, OUT next_cursor text, OUT seq int, OUT awaits_reply boolean
) LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    list text;
    trailer json;
BEGIN
    SELECT string_agg(r.messages, ',') FILTER (WHERE r.turn_no IS NOT NULL),
           min(r.messages) FILTER (WHERE r.turn_no IS NULL)
    INTO list, trailer FROM turnlog.context_rows(
        task_id, format, last_turns, max_bytes, step, cursor, tenant, at_seq, max_tokens, bytes_per_token, seen_by) r;
    context := turnlog.fragment(trailer ->> 'key', trailer ->> 'system_key', (trailer -> 'system')::text,
                                trailer ->> 'tools_key', (trailer -> 'tools')::text, list);
    replaces := trailer ->> 'replaces';
    next_cursor := trailer ->> 'cursor';
    seq := trailer ->> 'seq';
    awaits_reply := trailer ->> 'awaits_reply';
END
$$;

COMMENT ON FUNCTION turnlog.context_since IS
    'For a caller that holds a context: drop its last "replaces" messages and add these. '
    'If replaces is NULL, this is all of it.';

CREATE FUNCTION turnlog.context(
    task_id text, format text DEFAULT NULL, last_turns int DEFAULT NULL, max_bytes int DEFAULT NULL,
    step int DEFAULT NULL, tenant text DEFAULT NULL, at_seq int DEFAULT NULL,
    max_tokens int DEFAULT NULL, bytes_per_token real DEFAULT NULL
) RETURNS json
LANGUAGE sql STABLE
RETURN (turnlog.context_since(
    task_id, NULL, format, last_turns, max_bytes, step, tenant, at_seq, max_tokens, bytes_per_token)).context;

COMMENT ON FUNCTION turnlog.context IS
    'What the model gets: {"messages": ...}, {"input": ...} or {"system": ..., "messages": ...}. '
    'Always a valid request.';

CREATE FUNCTION turnlog.seen(task_id text, seq int, tenant text DEFAULT NULL) RETURNS json
LANGUAGE sql STABLE
RETURN (turnlog.context_since(task_id, tenant => tenant, seen_by => coalesce(seq, 0))).context;

COMMENT ON FUNCTION turnlog.seen IS
    'The request that a reply was made from, through today''s gate and without what has since been redacted.';

-- sql/context/explain.sql
-- Why a row of the transcript is not in a frame; NULL if it is. windowed is what it showed before any budget.
CREATE FUNCTION turnlog.left_out_because(seq int, step bigint, f turnlog.frame, windowed int8multirange)
RETURNS text
LANGUAGE sql IMMUTABLE
RETURN CASE
    WHEN seq > (f).seq THEN 'later'
    WHEN step <@ (f).shown THEN NULL
    WHEN step <@ (f).summarised THEN 'summarised'
    WHEN NOT step <@ (f).standing THEN CASE WHEN step >= upper((f).standing) THEN 'queued' ELSE 'other_version' END
    WHEN NOT step <@ windowed THEN 'window'
    ELSE 'max_tokens' END;

CREATE FUNCTION turnlog.explanation(reason text) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN CASE reason
    WHEN 'later' THEN 'It was said after this point.'
    WHEN 'summarised' THEN 'The model gets a summary in its place.'
    WHEN 'queued' THEN 'Its turn waits behind the one being answered.'
    WHEN 'other_version' THEN 'Another version of its turn was shown at this point.'
    WHEN 'window' THEN 'It is before the window.'
    WHEN 'max_tokens' THEN 'It gave way to fit max_tokens.'
    WHEN 'gated' THEN 'The model gets the same placeholder as the user.'
    WHEN 'failure' THEN 'The model gets the step and the reason in place of this notice.'
    WHEN 'media_left_out' THEN 'Its images and files gave way to fit max_tokens.'
    WHEN 'media_not_carried' THEN 'It has an attachment that this format cannot carry. The model gets the rest.'
END;

-- Whether a message has an attachment of which the format writes no more than of one that has no source.
CREATE FUNCTION turnlog.loses_media(stored_format text, data json, format text) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
DECLARE
    part turnlog.part;
    media turnlog.media;
    role text;
BEGIN
    FOREACH part IN ARRAY (turnlog.read_message(stored_format, data, NULL)).parts LOOP
        role := CASE part.role WHEN 'assistant' THEN 'assistant' ELSE 'user' END;
        FOREACH media IN ARRAY coalesce(part.media, '{}') LOOP
            IF turnlog.write(format, ARRAY[turnlog.new_part(role, 'media', media => ARRAY[media])], NULL)
               IS NOT DISTINCT FROM turnlog.write(format, ARRAY[turnlog.new_part(role, 'media')], NULL) THEN
                RETURN true;
            END IF;
        END LOOP;
    END LOOP;
    RETURN false;
END
$$;

CREATE FUNCTION turnlog.explain(
    task_id text, format text DEFAULT NULL, last_turns int DEFAULT NULL, max_bytes int DEFAULT NULL,
    step int DEFAULT NULL, tenant text DEFAULT NULL, at_seq int DEFAULT NULL, max_tokens int DEFAULT NULL,
    bytes_per_token real DEFAULT NULL, seen_by int DEFAULT NULL
) RETURNS TABLE ("position" bigint, seq int, turn_id text, role text, sent boolean, reason text, explanation text)
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    head turnlog.task_heads := turnlog.read_head(task_id, tenant);
    f turnlog.frame := turnlog.frame_of(head, format, last_turns, max_bytes, step, at_seq, seen_by);
    task text := f.task_id;
    wanted text := f.format;
    -- With seen_by, the frame has its reply's cut already. A cut with a question is a budget's.
    windowed int8multirange := CASE WHEN (f.cut).question IS NULL THEN f.shown ELSE f.standing END;
BEGIN
    IF max_tokens IS NOT NULL THEN
        f := turnlog.within_tokens(f, max_tokens, bytes_per_token, NULL);
    END IF;
    RETURN QUERY
    SELECT r.position, r.seq, r.turn_id, r.role, r.because IS NULL, coalesce(r.because, r.difference),
           turnlog.explanation(coalesce(r.because, r.difference))
    FROM (SELECT t.position, t.seq, t.turn_id::text COLLATE "default" AS turn_id, t.role,
                 turnlog.left_out_because(t.seq, e.step, f, windowed) AS because,
                 CASE WHEN t.gated THEN 'gated' WHEN t.status = 'notice' THEN 'failure'
                      WHEN e.media > 0 AND e.step <@ f.cleared THEN 'media_left_out'
                      WHEN e.media IS NULL OR e.format = wanted THEN NULL
                      WHEN turnlog.loses_media(e.format, e.data, wanted) THEN 'media_not_carried' END AS difference
          FROM turnlog.gated_transcript t, LATERAL (
              SELECT l.step, l.media, l.format, l.data FROM turnlog.trace_events l
              WHERE l.task_id = task AND l.seq = coalesce(t.message_seq, t.seq) OFFSET 0) e
          WHERE t.task_id = task AND turnlog.is_visible(t.status) AND NOT t.position <@ head.hidden) r
    ORDER BY r.position;
END
$$;

COMMENT ON FUNCTION turnlog.explain IS
    'For each row of turnlog.messages, under context''s arguments: whether the model gets it and, if not, why.';

-- sql/context/snapshots.sql
DO $$ BEGIN IF to_regtype('turnlog.snapshot') IS NULL THEN CREATE TYPE turnlog.snapshot AS (
    name text, format text, seq int, sha256 text, created_at timestamptz,
    events_behind int, turns_behind int, context json
); END IF; END $$;

CREATE FUNCTION turnlog.snapshot_named(task text, wanted text) RETURNS turnlog.trace_events
LANGUAGE plpgsql STABLE AS $$
DECLARE
    snapshot turnlog.trace_events;
BEGIN
    SELECT e.* INTO snapshot FROM turnlog.trace_events e
    WHERE e.task_id = task AND e.name BETWEEN wanted AND wanted AND e.event_type = 'snapshot' ORDER BY e.name;
    RETURN snapshot;
END
$$;

CREATE FUNCTION turnlog.load_snapshot(task_id text, name text DEFAULT NULL, tenant text DEFAULT NULL)
RETURNS turnlog.snapshot
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    saved turnlog.trace_events;
    data json;
    events int;
    turns int;
BEGIN
    IF name IS NOT NULL THEN
        saved := turnlog.snapshot_named(task_id, name);
    ELSE
        SELECT e.* INTO saved FROM turnlog.trace_events e
        WHERE e.task_id = task_id AND e.event_type = 'snapshot' AND e.scrubbed IS NULL ORDER BY e.seq DESC LIMIT 1;
    END IF;
    IF saved.seq IS NULL OR saved.scrubbed OR (turnlog.read_head(task_id, tenant)).erased IS NOT FALSE THEN
        PERFORM turnlog.refuse('not_found',
            format('task %s has no such snapshot, or a redaction removed it', left(task_id, 512)));
    END IF;
    SELECT count(*), count(*) FILTER (WHERE e.role = 'user') INTO events, turns
    FROM turnlog.trace_events e WHERE e.task_id = task_id AND e.seq > saved.seq;
    data := turnlog.readable(saved.data);
    RETURN ROW(saved.name, data ->> 'format', saved.seq, encode(sha256(convert_to(data ->> 'context', 'UTF8')), 'hex'),
               saved.created_at, events, turns, (data ->> 'context')::json);
END
$$;

COMMENT ON FUNCTION turnlog.load_snapshot IS 'A snapshot by name, or the latest, with how far behind the log it is.';

-- The context is stored as a JSON string, so that it can be taken out again whatever escapes it holds.
CREATE FUNCTION turnlog.snapshot(
    task_id text, name text, format text DEFAULT NULL, last_turns int DEFAULT NULL, max_bytes int DEFAULT NULL,
    step int DEFAULT NULL, tenant text DEFAULT NULL, max_tokens int DEFAULT NULL, bytes_per_token real DEFAULT NULL
) RETURNS turnlog.snapshot
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    tenant := turnlog.current_tenant(tenant);
    PERFORM turnlog.lock_existing(task_id, tenant);
    format := coalesce(format, turnlog.usual_format(turnlog.read_head(task_id, tenant)));
    IF (SELECT sum(octet_length(r.messages)) > turnlog.max_payload()
        FROM turnlog.context_rows(
            task_id, format, last_turns, max_bytes, step, NULL, tenant, NULL, max_tokens, bytes_per_token) r) THEN
        PERFORM turnlog.refuse('too_large', 'a snapshot''s context is larger than 64 MiB: give it a window');
    END IF;
    PERFORM turnlog.append_event(task_id, 'snapshot',
        json_build_object('name', name, 'format', format, 'context', turnlog.context(
            task_id, format, last_turns, max_bytes, step, tenant, NULL, max_tokens, bytes_per_token)::text),
        tenant => tenant);
    RETURN turnlog.load_snapshot(task_id, name, tenant);
END
$$;

COMMENT ON FUNCTION turnlog.snapshot IS 'Keeps the context as it is now, under a name that can never hold another.';

-- sql/records/admit_record.sql
-- A record is what a framework keeps beside the messages. Its meta has the key, and whatever ids and seqs tie it to
-- other events. Its data has the values, which may repeat what someone said. No projection reads it.

CREATE FUNCTION turnlog.admit_record(e turnlog.trace_events) RETURNS turnlog.trace_events
LANGUAGE plpgsql AS $$
DECLARE
    task text := e.task_id;
    meta json := turnlog.readable(e.meta);
    key text := meta ->> 'key';
BEGIN
    IF octet_length(key) BETWEEN 1 AND 512 IS NOT TRUE THEN
        PERFORM turnlog.check_id('a record''s meta.key', key);
    END IF;
    IF meta ->> 'replace' = 'true' THEN
        UPDATE turnlog.trace_events l SET data = '{}', meta = NULL, name = NULL, scrubbed = true
        WHERE l.task_id = task AND l.name BETWEEN key AND key AND l.event_type = 'record';
    END IF;
    e.name := key;
    RETURN e;
END
$$;

-- Every string in a JSON text that is not a key.
CREATE FUNCTION turnlog.strings_in(source text) RETURNS text[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(
        SELECT token[1]::json #>> '{}' FROM regexp_matches(source, '("(?:[^"\\]|\\.)*")(\s*:)?', 'g') AS token
        WHERE token[2] IS NULL);
END
$$;

-- JSON text in which each character is escaped as to_json would do it.
CREATE FUNCTION turnlog.one_spelling(source json) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN CASE WHEN turnlog.has_escapes(source::text) THEN turnlog.readable(source)::jsonb::text ELSE source::text END;
EXCEPTION WHEN numeric_value_out_of_range THEN
    RETURN source::text;
END
$$;

-- The records whose data repeats a message's words, a result, the arguments of a call, or an image or file.
-- Anything short must be a whole string there, or "no" would take every record with a "note".
CREATE FUNCTION turnlog.records_quoting(message turnlog.trace_events) RETURNS int[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    task text := message.task_id;
    said turnlog.reading := turnlog.reading_of(message);
    data json := turnlog.readable(message.data);
    words text[] := ARRAY[said.text, CASE WHEN said.plain THEN data ->> 'content' END, data ->> 'summary'];
    part turnlog.part;
    quotes text[];
BEGIN
    FOREACH part IN ARRAY coalesce(said.parts, '{}') LOOP
        words := words || ARRAY[part.text, part.output #>> '{}'] || ARRAY(
            SELECT regexp_replace(left(coalesce(m.url, m.text), 1000), '^data:[^,]*,', '') FROM unnest(part.media) m);
        IF part.kind = 'call' THEN
            words := words || turnlog.strings_in(turnlog.arguments_object(part.text));
        END IF;
    END LOOP;
    quotes := ARRAY(
        SELECT DISTINCT CASE WHEN length(word) < 8 THEN quoted ELSE substr(quoted, 2, length(quoted) - 2) END
        FROM unnest(words) AS word, CAST(to_json(word) AS text) AS quoted WHERE word <> '');
    RETURN ARRAY(
        SELECT e.seq FROM turnlog.trace_events e
        WHERE e.task_id = task AND e.name IS NOT NULL AND e.event_type = 'record' AND e.scrubbed IS NULL AND EXISTS (
            SELECT FROM unnest(quotes) AS quote WHERE strpos(turnlog.one_spelling(e.data), quote) > 0));
END
$$;

-- sql/records/append_events.sql
-- A NUL or a lone surrogate would stop the parser that takes the list apart, so each \u is hidden from it meanwhile.
-- An escaped backslash becomes \u005c, which is then the only \u that there is.
CREATE FUNCTION turnlog.escapes_hidden(source json) RETURNS json
LANGUAGE sql IMMUTABLE
RETURN replace(replace(replace(source::text, '\\', chr(1)), '\u', '\\u'), chr(1), '\u005c')::json;

CREATE FUNCTION turnlog.escapes_shown(source json) RETURNS json
LANGUAGE sql IMMUTABLE
RETURN replace(replace(replace(source::text, '\\u', chr(1)), '\u005c', '\\'), chr(1), '\u')::json;

-- Admission looks at expected_seq last. A list that was made for an older log must fail for that reason and no other.
CREATE FUNCTION turnlog.require_seq(task text, expected int, for_tenant text) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    head turnlog.task_heads;
    last int;
BEGIN
    PERFORM turnlog.check_id('task_id', task), turnlog.check_id('tenant', coalesce(nullif(for_tenant, ''), 'default'));
    head := turnlog.lock_task(task, for_tenant);
    last := turnlog.last_seq(task);
    IF expected <> last AND (expected = 0 AND last = head.deleted_seq) IS NOT TRUE THEN
        PERFORM turnlog.refuse('seq_mismatch', format('task %s is at seq %s, not %s', task, last, expected));
    END IF;
END
$$;

CREATE TYPE turnlog.listed_event AS (event_type text, data json, meta json, format text, turn_id text, event_id text);

CREATE FUNCTION turnlog.append_events(task_id text, events json, expected_seq int DEFAULT NULL, tenant text DEFAULT NULL)
RETURNS int[]
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    escaped boolean;
    event json;
    e turnlog.listed_event;
    seq int;
    seqs int[] := '{}';
BEGIN
    IF json_typeof(events) IS DISTINCT FROM 'array' THEN
        PERFORM turnlog.refuse('invalid_input', 'events must be a JSON list of objects');
    END IF;
    escaped := turnlog.has_escapes(events::text);
    IF escaped THEN
        events := turnlog.escapes_hidden(events);
    END IF;
    FOR event IN SELECT json_array_elements(events) LOOP
        IF json_typeof(event) <> 'object' THEN
            PERFORM turnlog.refuse('invalid_input', 'events must be a JSON list of objects');
        END IF;
        e := json_populate_record(NULL::turnlog.listed_event, event);
        IF escaped THEN
            e.data := turnlog.escapes_shown(e.data);
            e.meta := turnlog.escapes_shown(e.meta);
            e.turn_id := turnlog.readable(turnlog.escapes_shown(event -> 'turn_id')) #>> '{}';
            e.event_id := turnlog.readable(turnlog.escapes_shown(event -> 'event_id')) #>> '{}';
        END IF;
        IF seq IS NULL AND expected_seq IS NOT NULL AND e.event_type <> 'record' THEN
            PERFORM turnlog.require_seq(task_id, expected_seq, turnlog.current_tenant(tenant));
        END IF;
        seq := (turnlog.append_event(task_id, e.event_type, coalesce(e.data, '{}'), e.turn_id, e.event_id, NULL, e.meta,
                                     expected_seq, NULL, e.format, NULL, tenant)).seq;
        IF seq <= expected_seq OR seq <> expected_seq + 1 AND expected_seq > 0 THEN
            PERFORM turnlog.refuse('seq_mismatch',
                format('event %s of the list repeats seq %s of task %s', cardinality(seqs) + 1, seq, task_id));
        END IF;
        expected_seq := CASE WHEN expected_seq IS NOT NULL THEN seq END;
        seqs := seqs || seq;
    END LOOP;
    RETURN seqs;
END
$$;

COMMENT ON FUNCTION turnlog.append_events IS
    'Appends a list of events of any types, atomically, and returns the seq of each.';

-- sql/records/records.sql
CREATE TYPE turnlog.stored AS (
    seq int, turn_id text, event_type text, key text, format text, data json, meta json,
    rewound boolean, retraction json, placeholder text
);

CREATE TYPE turnlog.found_records AS (seq int, cursor text, stale boolean, records json, events json);

-- An event as a framework may load it: through the gate, and with word of what hides it.
CREATE FUNCTION turnlog.loadable(e turnlog.trace_events, hidden int8multirange) RETURNS turnlog.stored
LANGUAGE plpgsql STABLE AS $$
DECLARE
    task text := e.task_id;
    at_seq int := e.seq;
    place bigint;
    loaded turnlog.stored := ROW(e.seq, e.turn_id::text, e.event_type, e.name::text, e.format,
        CASE WHEN e.scrubbed IS NULL THEN e.data END, e.meta, turnlog.is_rewound(e.turn_no, hidden),
        NULL::json, NULL::text);
BEGIN
    IF e.role IS NOT NULL THEN
        loaded.data := CASE WHEN e.scrubbed IS NULL THEN turnlog.sound_data(e) END;
        SELECT r.data INTO loaded.retraction FROM turnlog.trace_events r
        WHERE r.task_id = task AND r.target_seq BETWEEN at_seq AND at_seq AND r.event_type = 'retracted'
        ORDER BY r.target_seq DESC, r.seq DESC LIMIT 1;
    END IF;
    IF e.message_type IS NOT NULL AND e.scrubbed IS NULL THEN
        place := (turnlog.line_of(e)).position;
        SELECT t.settled_content INTO loaded.placeholder FROM turnlog.gated_transcript t
        WHERE t.task_id = task AND t.position = place AND t.gated;
        IF FOUND THEN
            loaded.data := NULL;
            loaded.meta := NULL;
        END IF;
    END IF;
    RETURN loaded;
END
$$;

CREATE FUNCTION turnlog.records_between(task text, first_key text, last_key text, max_keys int) RETURNS json
LANGUAGE plpgsql STABLE AS $$
DECLARE
    kept turnlog.trace_events;
    loaded turnlog.stored[] := '{}';
BEGIN
    IF max_keys IS NOT NULL THEN
        first_key := (SELECT min(k.name) FROM (
            SELECT DISTINCT e.name FROM turnlog.trace_events e
            WHERE e.task_id = task AND e.name BETWEEN first_key AND last_key AND e.event_type = 'record'
            ORDER BY e.name DESC LIMIT max_keys) k);
    END IF;
    FOR kept IN
        SELECT e.* FROM turnlog.trace_events e
        WHERE e.task_id = task AND e.name BETWEEN first_key AND last_key AND e.event_type = 'record'
        ORDER BY e.name DESC, e.seq
    LOOP
        loaded := loaded || turnlog.loadable(kept, '{}');
    END LOOP;
    RETURN array_to_json(loaded);
END
$$;

CREATE FUNCTION turnlog.events_in(task text, seqs json, hidden int8multirange) RETURNS json
LANGUAGE plpgsql STABLE AS $$
DECLARE
    span json;
    first int;
    last int;
    event turnlog.trace_events;
    loaded turnlog.stored[] := '{}';
BEGIN
    IF seqs::text !~ '^\s*\[(\s*,?\s*\[\s*[0-9]{1,9}\s*,\s*[0-9]{1,9}\s*\])*\s*\]\s*$' THEN
        PERFORM turnlog.refuse('invalid_input', 'seqs must be a JSON list of [first, last]');
    END IF;
    FOR span IN SELECT json_array_elements(seqs) LOOP
        first := (span ->> 0)::int;
        last := (span ->> 1)::int;
        FOR event IN
            SELECT e.* FROM turnlog.trace_events e
            WHERE e.task_id = task AND e.seq BETWEEN first AND last AND (e.role IS NOT NULL OR first = last)
        LOOP
            loaded := loaded || turnlog.loadable(event, hidden);
        END LOOP;
    END LOOP;
    RETURN array_to_json(ARRAY(SELECT l FROM unnest(loaded) l ORDER BY l.seq));
END
$$;

-- Names the log as far as one event, which a rollback or a delete takes away, and the gate as it is now.
CREATE FUNCTION turnlog.records_cursor(seq int, nonce int, message_types text[]) RETURNS text
LANGUAGE sql STABLE
RETURN concat_ws('.', seq, nonce, CASE WHEN message_types <> '{}' THEN turnlog.gate_version() END);

CREATE FUNCTION turnlog.is_stale(head turnlog.task_heads, cursor text) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
DECLARE
    task text := head.task_id;
    since int := substring(cursor FROM '^[0-9]{1,9}')::int;
    its_nonce int;
    has_hidden boolean;
BEGIN
    SELECT min(e.nonce) FILTER (WHERE e.seq = since),
           bool_or(e.seq > since AND (e.event_type IN ('retracted', 'redacted') OR turnlog.changes_line(e.event_type)))
    INTO its_nonce, has_hidden FROM turnlog.trace_events e WHERE e.task_id = task AND e.seq >= since;
    RETURN its_nonce IS NULL OR has_hidden OR turnlog.records_cursor(since, its_nonce, head.message_types) <> cursor;
END
$$;

CREATE FUNCTION turnlog.records(
    task_id text, first_key text DEFAULT NULL, last_key text DEFAULT NULL, max_keys int DEFAULT NULL,
    seqs json DEFAULT NULL, cursor text DEFAULT NULL, tenant text DEFAULT NULL
) RETURNS turnlog.found_records
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    head turnlog.task_heads := turnlog.read_head(task_id, tenant);
    result turnlog.found_records := ROW(0, NULL::text, true, '[]'::json, '[]'::json);
    last record;
BEGIN
    IF max_keys < 0 THEN
        PERFORM turnlog.refuse('invalid_input', 'max_keys must not be negative');
    ELSIF head.erased IS NOT FALSE THEN
        RETURN result;
    END IF;
    SELECT e.seq, e.nonce INTO last FROM turnlog.trace_events e WHERE e.task_id = task_id ORDER BY e.seq DESC LIMIT 1;
    result.cursor := CASE WHEN FOUND THEN turnlog.records_cursor(last.seq, last.nonce, head.message_types) END;
    result.seq := coalesce(last.seq, 0);
    result.stale := cursor IS NULL OR turnlog.is_stale(head, cursor);
    IF first_key IS NOT NULL THEN
        result.records := turnlog.records_between(task_id, first_key, coalesce(last_key, first_key), max_keys);
    END IF;
    IF seqs IS NOT NULL THEN
        result.events := turnlog.events_in(task_id, seqs, head.hidden);
    END IF;
    RETURN result;
END
$$;

COMMENT ON FUNCTION turnlog.records IS
    'Records by key and events by seq, through the gate, and whether what was read up to the cursor still holds.';

-- sql/chat/versions.sql
-- Turns that follow the same turn are versions of each other, so a task's turns are a tree, of which one line is shown.
-- The rest is task_heads.hidden. A rewind cuts the line, and a switch moves it; neither touches a row.

-- The rewind or switch that last hid a turn, or showed it again.
CREATE FUNCTION turnlog.last_flip(task text, of_turn int) RETURNS turnlog.trace_events
LANGUAGE plpgsql STABLE AS $$
DECLARE
    flip turnlog.trace_events;
BEGIN
    SELECT e.* INTO flip FROM turnlog.trace_events e
    WHERE e.task_id = task AND turnlog.changes_line(e.event_type) AND turnlog.position_of(of_turn) <@ e.covers
    ORDER BY e.seq DESC LIMIT 1;
    RETURN flip;
END
$$;

-- The turn that ended the line when this one was last on it.
CREATE FUNCTION turnlog.last_follower(turn turnlog.turns) RETURNS turnlog.turns
LANGUAGE plpgsql STABLE AS $$
DECLARE
    task text := turn.task_id;
    first int := turn.turn_no;
    flipped int8multirange := (turnlog.last_flip(task, first)).covers;
    later turnlog.turns;
BEGIN
    FOR later IN
        SELECT t.* FROM turnlog.turns t
        WHERE t.task_id = task AND t.turn_no > first AND turnlog.position_of(t.turn_no) <@ flipped ORDER BY t.turn_no
    LOOP
        IF (turnlog.turn_at(task, later.follows)).turn_no = turn.turn_no THEN
            turn := later;
        END IF;
    END LOOP;
    RETURN turn;
END
$$;

-- What is hidden while the line ends in this turn.
CREATE FUNCTION turnlog.off_the_line(turn turnlog.turns) RETURNS int8multirange
LANGUAGE plpgsql STABLE AS $$
DECLARE
    hidden int8multirange := turnlog.whole_turns(turn.turn_no + 1, (turnlog.turn_at(turn.task_id, NULL)).turn_no);
BEGIN
    WHILE turn.turn_no > 0 LOOP
        hidden := hidden + turnlog.whole_turns(turn.follows + 1, turn.turn_no - 1);
        turn := turnlog.turn_at(turn.task_id, turn.follows);
    END LOOP;
    RETURN hidden;
END
$$;

-- Returns NULL if the turn is shown already. The event's turn_no is where the two lines part, as a rewind's is.
CREATE FUNCTION turnlog.admit_switch(e turnlog.trace_events, head turnlog.task_heads) RETURNS turnlog.trace_events
LANGUAGE plpgsql STABLE AS $$
DECLARE
    turn turnlog.turns := turnlog.required_turn(e.task_id, coalesce(turnlog.readable(e.data) ->> 'turn_id', e.turn_id));
BEGIN
    IF NOT turnlog.is_rewound(turn.turn_no, head.hidden) THEN
        RETURN NULL;
    END IF;
    e.covers := turnlog.flipped(head.hidden, turnlog.off_the_line(turnlog.last_follower(turn)));
    e.turn_no := turnlog.turn_of(lower(e.covers));
    e.turn_id := turn.turn_id;
    RETURN turnlog.interrupt_hidden(e, head);
END
$$;

-- A reply that was made from another line must not join this one.
CREATE FUNCTION turnlog.require_same_line(e turnlog.trace_events, switched_seq int) RETURNS void
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF e.turn_no >= (turnlog.event_at(e.task_id, switched_seq)).turn_no THEN
        PERFORM turnlog.refuse('turn_ended',
            format('task %s has been switched to another version since this reply''s context was read', e.task_id));
    END IF;
END
$$;

CREATE FUNCTION turnlog.switch(task_id text, turn_id text, event_id text DEFAULT NULL, tenant text DEFAULT NULL)
RETURNS turnlog.receipt
LANGUAGE sql
RETURN turnlog.append_event(task_id, 'switched', json_build_object('turn_id', turn_id),
    event_id => event_id, tenant => tenant);

COMMENT ON FUNCTION turnlog.switch IS
    'Shows that version again, with the turns that followed it. Cancels the unfinished turns that it hides.';

CREATE TYPE turnlog.turn_version AS (turn_id text, current boolean);

CREATE FUNCTION turnlog.versions(task_id text, turn_id text, tenant text DEFAULT NULL)
RETURNS SETOF turnlog.turn_version
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    head turnlog.task_heads := turnlog.read_head(task_id, tenant);
    turn turnlog.turns;
BEGIN
    IF head.erased IS NOT FALSE THEN
        PERFORM turnlog.refuse('not_found', format('there is no task %s', left(task_id, 512)));
    END IF;
    turn := turnlog.required_turn(task_id, turn_id);
    RETURN QUERY SELECT t.turn_id::text, NOT turnlog.is_rewound(t.turn_no, head.hidden) FROM turnlog.turns t
    WHERE t.task_id = task_id AND t.turn_no >= coalesce(turn.follows, 0) AND t.follows IS NOT DISTINCT FROM turn.follows
    ORDER BY t.turn_no;
END
$$;

COMMENT ON FUNCTION turnlog.versions IS 'The versions of a turn, oldest first, and which of them is shown.';

-- sql/chat/regenerate.sql
-- The question that replaced a turn's, if the turn is hidden because of it: the opener that follows its rewind.
CREATE FUNCTION turnlog.replacement_of(turn turnlog.turns) RETURNS turnlog.trace_events
LANGUAGE plpgsql STABLE AS $$
DECLARE
    flip turnlog.trace_events := turnlog.last_flip(turn.task_id, turn.turn_no);
    next turnlog.trace_events;
BEGIN
    IF flip.event_type = 'rewound' AND flip.turn_no = turn.turn_no THEN
        SELECT e.* INTO next FROM turnlog.trace_events e
        WHERE e.task_id = flip.task_id AND e.seq > flip.seq AND e.role IS DISTINCT FROM 'system' ORDER BY e.seq LIMIT 1;
    END IF;
    RETURN CASE WHEN next.role = 'user' THEN next END;
END
$$;

-- The question that an earlier call stored, if this one repeats it. With no key, the old turn's id is the key.
CREATE FUNCTION turnlog.regenerated_already(old turnlog.turns, question turnlog.trace_events, hidden int8multirange)
RETURNS turnlog.trace_events
LANGUAGE plpgsql STABLE AS $$
DECLARE
    first turnlog.trace_events := turnlog.keyed_event(old.task_id, question.event_id, question.turn_id);
    is_keyed boolean := coalesce(question.event_id, question.turn_id) IS NOT NULL;
BEGIN
    IF NOT is_keyed AND turnlog.is_rewound(old.turn_no, hidden) THEN
        first := turnlog.replacement_of(old);
    END IF;
    IF first.seq IS NULL THEN
        RETURN NULL;
    ELSIF first.role = 'user' AND first.turn_no > old.turn_no AND turnlog.may_have_named(first, question.turn_id)
          AND (turnlog.turn_at(old.task_id, first.turn_no)).follows = old.follows
          AND (question.scrubbed
               OR turnlog.has_content(first, 'message', question.format, question.data, question.meta)) THEN
        RETURN first;
    ELSIF is_keyed THEN
        PERFORM turnlog.refuse_key(first);
    END IF;
    RETURN NULL;
END
$$;

-- What a turn had for the model alone before its question goes before the same question again.
CREATE FUNCTION turnlog.repeat_lead_ins(old turnlog.turns, new_turn text) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    e turnlog.trace_events;
BEGIN
    FOR e IN
        SELECT l.* FROM turnlog.trace_events l
        WHERE l.task_id = old.task_id AND l.role = 'system'
          AND l.step >= turnlog.position_of(old.turn_no) AND l.step < turnlog.position_of(old.turn_no, old.seq)
        ORDER BY l.step, l.seq
    LOOP
        CONTINUE WHEN turnlog.is_hidden(e.task_id, e.step, e.seq, turnlog.last_seq(e.task_id));
        INSERT INTO turnlog.trace_events (task_id, event_type, data, turn_id, meta, format, tenant, role)
        VALUES (e.task_id, 'message', e.data, new_turn, e.meta, e.format, e.tenant, 'system');
    END LOOP;
END
$$;

CREATE FUNCTION turnlog.regenerate(
    task_id text, turn_id text, message json DEFAULT NULL, new_turn_id text DEFAULT NULL, format text DEFAULT NULL,
    event_id text DEFAULT NULL, meta json DEFAULT NULL, tenant text DEFAULT NULL
) RETURNS turnlog.receipt
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    head turnlog.task_heads := turnlog.lock_existing(task_id, tenant);
    old turnlog.turns := turnlog.required_turn(task_id, turn_id);
    question turnlog.trace_events := turnlog.event_at(task_id, old.seq);
    first turnlog.trace_events;
BEGIN
    question.format := turnlog.known_format(coalesce(format, question.format));
    question.meta := coalesce(meta, CASE WHEN message IS NULL THEN question.meta END);
    question.scrubbed := question.scrubbed AND message IS NULL;
    question.data := coalesce(message, question.data);
    question.turn_id := new_turn_id;
    question.event_id := event_id;
    IF old.turn_no = 0 THEN
        PERFORM turnlog.refuse('invalid_input', 'turn 0 has no question, and so no versions');
    ELSIF message IS NOT NULL AND turnlog.role_of(question.format, message, meta) <> 'user' THEN
        PERFORM turnlog.refuse('invalid_input', 'a new version of a turn begins with a user message');
    END IF;
    first := turnlog.regenerated_already(old, question, head.hidden);
    IF first.seq IS NOT NULL THEN
        RETURN turnlog.receipt_of(first);
    ELSIF message IS NULL AND turnlog.lacks_question(old) THEN
        PERFORM turnlog.refuse('wrong_state',
            format('the question of turn %s of task %s was removed: give a message', turn_id, task_id));
    END IF;
    PERFORM turnlog.switch(task_id, turn_id, NULL, head.tenant);
    PERFORM turnlog.rewind(task_id, turn_id, head.tenant);
    IF message IS NULL THEN
        PERFORM turnlog.repeat_lead_ins(old, new_turn_id);
    END IF;
    RETURN turnlog.append_event(task_id, 'message', question.data, new_turn_id, event_id, NULL, question.meta,
        format => question.format, delivery => CASE WHEN old.delivery_status IS NOT NULL THEN 'pending' END,
        tenant => head.tenant);
END
$$;

COMMENT ON FUNCTION turnlog.regenerate IS
    'Opens a new version of a turn, with the same question or this one, queued if the old one was. '
    'A retry returns the first receipt.';

-- The same message in the other versions of its turn: a question that was asked again, or what led in to it.
-- And anywhere in the task, if the meta of either says that it is repeated.
CREATE FUNCTION turnlog.repeats_of(message turnlog.trace_events) RETURNS int[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    task text := message.task_id;
    place int := (turnlog.turn_at(task, message.turn_no)).follows;
BEGIN
    RETURN ARRAY(
        SELECT e.seq FROM turnlog.turns t JOIN turnlog.trace_events e
            ON e.task_id = t.task_id AND e.step BETWEEN turnlog.position_of(t.turn_no)
                                                    AND turnlog.position_of(t.turn_no, t.seq)
        WHERE t.task_id = task AND t.follows = place AND t.turn_no <> message.turn_no
          AND e.role = message.role AND e.scrubbed IS NULL AND e.data::text = message.data::text
        UNION
        SELECT e.seq FROM turnlog.trace_events e
        WHERE e.task_id = task AND e.seq <> message.seq AND e.role = message.role AND e.scrubbed IS NULL
          AND 'true' IN (turnlog.readable(e.meta) ->> 'repeated', turnlog.readable(message.meta) ->> 'repeated')
          AND e.data::text = message.data::text);
END
$$;

-- sql/chat/subtasks.sql
-- A sub-agent's task names its parent and the call in its own log and head. The parent's log says nothing of it.
-- Lock order: a parent, then its children by id. These functions reach several tasks, so no trigger may call them.

CREATE FUNCTION turnlog.children_of(task text) RETURNS SETOF turnlog.task_heads
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY SELECT h.* FROM turnlog.task_heads h WHERE h.parent_task = task ORDER BY h.parent_task, h.task_id;
END
$$;

-- A task and all below it, parents first.
CREATE FUNCTION turnlog.family(task text) RETURNS text[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    tasks text[] := ARRAY[task];
    done int := 0;
BEGIN
    WHILE done < cardinality(tasks) LOOP
        done := done + 1;
        tasks := tasks || ARRAY(SELECT c.task_id FROM turnlog.children_of(tasks[done]) c);
    END LOOP;
    RETURN tasks;
END
$$;

-- The same as heads. Each is locked before its children are looked for, so that none can be spawned unnoticed.
CREATE FUNCTION turnlog.lock_family(task text) RETURNS turnlog.task_heads[]
LANGUAGE plpgsql AS $$
DECLARE
    heads turnlog.task_heads[] := ARRAY[turnlog.lock_task(task, NULL)];
    parent text;
    child turnlog.task_heads;
    done int := 0;
BEGIN
    WHILE done < cardinality(heads) LOOP
        done := done + 1;
        parent := heads[done].task_id;
        FOR child IN SELECT * FROM turnlog.children_of(parent) LOOP
            child := turnlog.lock_task(child.task_id, NULL);
            IF child.parent_task = parent THEN -- or it was deleted meanwhile
                heads := heads || child;
            END IF;
        END LOOP;
    END LOOP;
    RETURN heads;
END
$$;

-- Cancels what is queued or running in a task: its submitted turns and its last, unless they have ended.
CREATE FUNCTION turnlog.cancel_unfinished(head turnlog.task_heads) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    task text := head.task_id;
    last int := turnlog.last_standing((turnlog.turn_at(task, NULL)).turn_no, head.hidden);
    turn text;
BEGIN
    FOR turn IN
        SELECT t.turn_id FROM turnlog.turns t
        WHERE t.task_id = task AND t.turn_no > 0 AND t.ending IS NULL AND NOT head.erased
          AND (t.delivery_status IS NOT NULL OR t.turn_no = last)
        ORDER BY t.turn_no
    LOOP
        INSERT INTO turnlog.trace_events (task_id, event_type, turn_id, tenant)
        VALUES (task, 'turn_cancelled', turn, head.tenant);
    END LOOP;
END
$$;

-- After an event that cancelled or hid turns: the same for all that their calls have spawned.
CREATE FUNCTION turnlog.cancel_subtasks(task text, at_seq int) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    e turnlog.trace_events;
    child turnlog.task_heads;
    call_turn int;
BEGIN
    FOR child IN SELECT * FROM turnlog.children_of(task) c WHERE NOT c.erased LOOP
        e := CASE WHEN e.seq IS NULL THEN turnlog.event_at(task, at_seq) ELSE e END;
        call_turn := (turnlog.event_at(task, (turnlog.aliased_call(child.parent_call)).seq)).turn_no;
        IF coalesce(turnlog.position_of(call_turn) <@ e.covers, call_turn = e.turn_no) THEN
            PERFORM turnlog.cancel_unfinished(head) FROM unnest(turnlog.lock_family(child.task_id)) AS head;
        END IF;
    END LOOP;
END
$$;

-- Makes a task that has no messages a child.
CREATE FUNCTION turnlog.adopt_child(parent turnlog.task_heads, call turnlog.calls, child turnlog.task_heads)
RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    turn turnlog.turns := turnlog.turn_at(parent.task_id, turnlog.turn_of(call.step));
    link json := json_build_object('parent', parent.task_id, 'root', coalesce(parent.root_task, parent.task_id),
                                   'call', turnlog.call_handle(call.key, call.seq, call.part_no));
BEGIN
    IF child.formats <> '{}' OR child.parent_task IS NOT NULL THEN
        PERFORM turnlog.refuse('key_conflict', format('task %s already exists', child.task_id));
    ELSIF turn.ending = 'cancelled' THEN
        PERFORM turnlog.refuse_ended(turn);
    END IF;
    INSERT INTO turnlog.trace_events (task_id, event_type, data, target_seq, tenant)
    VALUES (child.task_id, 'spawned', link, 0, child.tenant);
    IF child.owner IS NULL AND parent.owner IS NOT NULL THEN
        PERFORM turnlog.append_event(child.task_id, 'task_described', json_build_object('owner', parent.owner),
            tenant => child.tenant);
    END IF;
END
$$;

CREATE FUNCTION turnlog.spawn(
    task_id text, call text, child_task_id text, message json, format text DEFAULT NULL, meta json DEFAULT NULL,
    queued boolean DEFAULT true, tenant text DEFAULT NULL
) RETURNS turnlog.receipt
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    parent turnlog.task_heads := turnlog.lock_existing(task_id, tenant);
    made turnlog.calls := turnlog.required_call(parent, call);
    child turnlog.task_heads;
BEGIN
    PERFORM turnlog.check_id('child_task_id', child_task_id);
    IF turnlog.role_of(turnlog.known_format(format), coalesce(message, 'null'), meta) <> 'user' THEN
        PERFORM turnlog.refuse('invalid_input', 'a sub-agent''s task begins with a user message');
    END IF;
    child := turnlog.lock_task(child_task_id, parent.tenant);
    IF (child.parent_task, child.parent_call) IS DISTINCT FROM (task_id, call) THEN
        PERFORM turnlog.adopt_child(parent, made, child);
    END IF;
    RETURN turnlog.append_event(child_task_id, 'message', message,
        event_id => 'turnlog.spawn:' || call || hashtext(task_id), meta => meta, format => format,
        delivery => CASE WHEN queued THEN 'pending' END, tenant => parent.tenant);
END
$$;

COMMENT ON FUNCTION turnlog.spawn IS
    'Starts a sub-agent''s task under a call, and returns the receipt of its message. A retry returns the first.';

CREATE TYPE turnlog.subtask AS (task_id text, call text, turn_id text, position bigint, title text);

CREATE FUNCTION turnlog.subtasks(task_id text, tenant text DEFAULT NULL) RETURNS SETOF turnlog.subtask
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    child turnlog.task_heads;
    named record;
BEGIN
    tenant := turnlog.current_tenant(tenant);
    FOR child IN SELECT c.* FROM turnlog.children_of(task_id) c, turnlog.aliased_call(c.parent_call) a
                 WHERE c.tenant = tenant AND NOT c.erased ORDER BY a.seq, a.part_no, c.task_id LOOP
        named := turnlog.aliased_call(child.parent_call);
        RETURN QUERY SELECT child.task_id::text, child.parent_call, c.turn_id::text, c.position, child.title
        FROM turnlog.every_tool_call c WHERE c.task_id = task_id AND c.seq = named.seq AND c.part_no = named.part_no;
    END LOOP;
END
$$;

COMMENT ON FUNCTION turnlog.subtasks IS 'The tasks that a task''s calls have spawned, each with its row of tool_calls.';

-- sql/chat/delete.sql
-- A deleted task keeps one event, so that its seqs, and with them its attempts and cursors, and its turns' numbers
-- go on and never repeat. Of the ids that callers chose it keeps hashes. Nothing else is left.

CREATE FUNCTION turnlog.retired_key(kind text, id text) RETURNS bigint
LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN hashtextextended(kind || ' ' || id, 0);

CREATE FUNCTION turnlog.is_retired(task text, kind text, id text) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
DECLARE
    wanted bigint := turnlog.retired_key(kind, id);
BEGIN
    RETURN id IS NOT NULL AND EXISTS (SELECT FROM turnlog.retired_ids r WHERE r.task_id = task AND r.key = wanted);
END
$$;

-- Whether an event makes sense only after some message.
CREATE FUNCTION turnlog.is_sequel(event_type text, role text) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN role IN ('assistant', 'tool') OR event_type IN ('delta', 'snapshot', 'trace.usage')
    OR starts_with(event_type, 'turn_');

-- Refuses an event that was meant for the conversation that has been deleted. role is a message's.
CREATE FUNCTION turnlog.admit_after_deletion(e turnlog.trace_events, role text, head turnlog.task_heads)
RETURNS turnlog.trace_events
LANGUAGE plpgsql STABLE AS $$
DECLARE
    old_turn boolean := turnlog.is_retired(e.task_id, 'turn', e.turn_id);
    made_at int := CASE
        WHEN e.seen IS NOT NULL THEN (turnlog.parsed_cursor(e.seen)).seq
        WHEN e.event_type = 'compacted' THEN turnlog.whole_number(turnlog.readable(e.data), 'through_seq') END;
BEGIN
    IF least(e.attempt, made_at) < head.deleted_seq OR old_turn AND role IS DISTINCT FROM 'user' THEN
        PERFORM turnlog.refuse('turn_ended', format('that turn of task %s has been deleted', e.task_id));
    ELSIF old_turn OR turnlog.is_retired(e.task_id, 'event', e.event_id) THEN
        PERFORM turnlog.refuse('key_conflict',
            format('this event_id or turn_id was used before task %s was deleted: choose another', e.task_id));
    ELSIF head.formats = '{}' AND turnlog.is_sequel(e.event_type, role)
          AND num_nonnulls(e.turn_id, e.expected_seq, e.seen) = 0 THEN
        PERFORM turnlog.refuse('turn_ended', format(
            'task %s has been deleted: start it again with a user or system message, or give expected_seq', e.task_id));
    END IF;
    IF e.expected_seq = 0 THEN -- as for a new task
        e.expected_seq := head.deleted_seq;
    END IF;
    RETURN e;
END
$$;

CREATE FUNCTION turnlog.retire_ids(task text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO turnlog.retired_ids (task_id, key)
    SELECT e.task_id, turnlog.retired_key('event', e.event_id) FROM turnlog.trace_events e
    WHERE e.task_id = task AND e.event_id IS NOT NULL ON CONFLICT DO NOTHING;
    INSERT INTO turnlog.retired_ids (task_id, key)
    SELECT t.task_id, turnlog.retired_key('turn', t.turn_id) FROM turnlog.turns t
    WHERE t.task_id = task AND t.turn_no > 0 ON CONFLICT DO NOTHING;
END
$$;

-- Returns whether the task held anything.
CREATE FUNCTION turnlog.delete_one(head turnlog.task_heads) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    task text := head.task_id;
    latest int := greatest((turnlog.turn_at(task, NULL)).turn_no, head.deleted_turns);
    tombstone int;
BEGIN
    IF head.erased OR turnlog.last_seq(task) = head.deleted_seq THEN
        RETURN false;
    END IF;
    PERFORM turnlog.retire_ids(task);
    INSERT INTO turnlog.trace_events AS e (task_id, event_type, turn_id, target_seq, last_turn, tenant)
    VALUES (task, 'deleted', '~0', 0, latest, head.tenant) RETURNING e.seq INTO tombstone;
    DELETE FROM turnlog.trace_events e WHERE e.task_id = task AND e.seq < tombstone;
    PERFORM turnlog.delete_projections(task, NULL);
    PERFORM turnlog.add_turn(turnlog.turn_zero(task));
    RETURN true;
END
$$;

CREATE FUNCTION turnlog.delete(task_id text, tenant text DEFAULT NULL) RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    head turnlog.task_heads;
    deleted boolean := false;
BEGIN
    IF (turnlog.read_head(task_id, tenant)).erased IS FALSE THEN
        FOREACH head IN ARRAY turnlog.lock_family(task_id) LOOP
            deleted := turnlog.delete_one(head) OR deleted;
        END LOOP;
    END IF;
    RETURN deleted;
END
$$;

COMMENT ON FUNCTION turnlog.delete IS
    'Removes a conversation and its sub-agents for good, and returns whether there was one. Its id can start again.';

-- sql/chat/annotate.sql
-- An annotation is an event whose data is the caller's, and whose meta names the message. It is stamped with that
-- message's row, which changes then redraws, and has no step, so no context reads it.
CREATE FUNCTION turnlog.admit_annotation(e turnlog.trace_events, hidden int8multirange) RETURNS turnlog.trace_events
LANGUAGE plpgsql STABLE AS $$
DECLARE
    target turnlog.trace_events := turnlog.event_at(e.task_id, turnlog.whole_number(turnlog.readable(e.meta), 'seq'));
    line turnlog.lines := turnlog.line_of(target);
BEGIN
    IF octet_length(e.data::text) > 64 * 1024 THEN -- every read of its message carries it
        PERFORM turnlog.refuse('too_large', 'an annotation is larger than 64 KiB');
    ELSIF (turnlog.is_visible(line.status) AND NOT line.position <@ hidden) IS NOT TRUE THEN
        PERFORM turnlog.refuse('not_found', format('"seq" names no message of task %s that is shown', e.task_id));
    END IF;
    e.target_seq := line.seq;
    e.row_position := line.position;
    RETURN turnlog.in_turn(e, turnlog.turn_at(e.task_id, turnlog.turn_of(line.position)));
END
$$;

CREATE FUNCTION turnlog.annotate(task_id text, seq int, data json, event_id text DEFAULT NULL, tenant text DEFAULT NULL)
RETURNS turnlog.receipt
LANGUAGE sql
RETURN turnlog.append_event(task_id, 'annotated', coalesce(data, 'null'),
    event_id => event_id, meta => json_build_object('seq', seq), tenant => tenant);

COMMENT ON FUNCTION turnlog.annotate IS 'Adds feedback to messages.annotations. The model never gets it.';

-- sql/chat/attachments.sql
CREATE TYPE turnlog.attachment AS (name text, media_type text, content bytea);

COMMENT ON TYPE turnlog.attachment IS 'An image or file that came inside a message.';

-- A handle is the message's seq, a full stop, and the place among its media. See attachments_of.
CREATE FUNCTION turnlog.attachment(task_id text, handle text, tenant text DEFAULT NULL) RETURNS turnlog.attachment
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    named int[] := regexp_match(handle, '^([0-9]{1,9})\.([0-9]{1,9})$')::int[];
    message turnlog.trace_events := turnlog.event_at(task_id, named[1]);
    at_position bigint := (turnlog.line_of(message)).position;
    m turnlog.media;
    content bytea;
BEGIN
    tenant := turnlog.current_tenant(tenant);
    PERFORM FROM turnlog.every_message v
    WHERE v.task_id = task_id AND v.tenant = tenant AND v.position = at_position AND v.attachments IS NOT NULL;
    IF FOUND THEN
        m := (turnlog.all_media(coalesce((turnlog.reading_of(message)).parts, '{}')))[named[2]];
    END IF;
    IF turnlog.is_inline(m.url, m.text) IS NOT TRUE THEN
        PERFORM turnlog.refuse('not_found',
            format('task %s shows no attachment with the handle "%s"', left(task_id, 512), left(handle, 60)));
    END IF;
    content := CASE WHEN m.url IS NULL THEN convert_to(m.text, 'UTF8') ELSE turnlog.inline_content(m.url) END;
    IF content IS NULL THEN
        PERFORM turnlog.refuse('invalid_input',
            format('attachment %s of task %s is not valid base64', handle, task_id));
    END IF;
    RETURN ROW(m.name, coalesce(turnlog.media_type(m.url), 'text/plain'), content);
END
$$;

COMMENT ON FUNCTION turnlog.attachment IS 'The bytes behind a "handle" in messages.attachments, while that is shown.';

-- sql/chat/search.sql
-- A message matches if it has every term of the query, in any case, each at the start of a word. In a script that
-- puts no spaces between words, a term may start anywhere. No dictionary or locale takes part.

-- The database's own collation may know only ASCII's cases.
DO $$
BEGIN
    EXECUTE format(
        'CREATE FUNCTION turnlog.folded(words text) RETURNS text LANGUAGE sql IMMUTABLE PARALLEL SAFE '
        'RETURN replace(lower(words COLLATE pg_catalog.%I) COLLATE "C", %L, %L)',
        (SELECT name FROM unnest('{pg_c_utf8, und-x-icu, C.utf8, default}'::text[]) WITH ORDINALITY AS best (name, rank)
         WHERE to_regcollation('pg_catalog.' || quote_ident(name)) IS NOT NULL ORDER BY rank LIMIT 1),
        U&'\03C2', U&'\03C3'); -- a final sigma is a sigma
END
$$;

-- Thai, Lao, Tibetan, Myanmar, Khmer and CJK, as the inside of a bracket expression.
CREATE FUNCTION turnlog.unspaced_scripts() RETURNS text
LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN '\u0e00-\u109f\u1100-\u11ff\u1780-\u17ff\u3040-\ud7ff\uf900-\ufaff\uff66-\uffdc\U00020000-\U0003ffff';

-- What a word of any other script is not made of: those, spaces, punctuation, symbols and emoji.
CREATE FUNCTION turnlog.word_breaks() RETURNS text
LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN '\u0001-\u002f\u003a-\u0040\u005b-\u0060\u007b-\u00bf\u05be\u060c\u061b\u061f\u06d4\u0964\u0965\u1360-\u1368'
    || '\u1680\u2000-\u2bff\u2e00-\u303f\ufe00-\ufe6f\ufeff-\uff0f\uff1a-\uff20\uff3b-\uff40\uff5b-\uff65\ufffd'
    || '\U0001f000-\U0001faff' || turnlog.unspaced_scripts();

-- The first three and the first six letters of each word, and each character of an unspaced script. So a message that
-- matches has all the keys of the query.
CREATE FUNCTION turnlog.word_keys(folded text) RETURNS int[]
LANGUAGE plpgsql IMMUTABLE PARALLEL SAFE AS $$
BEGIN
    RETURN ARRAY(
        SELECT hashtext(left(word, size))
        FROM string_to_table(regexp_replace(folded, '[' || turnlog.word_breaks() || ']+', ' ', 'g'), ' ') AS word,
             (VALUES (3), (6)) AS sizes (size)
        WHERE length(word) >= size
        UNION ALL
        SELECT hashtext(letter)
        FROM string_to_table(regexp_replace(folded, '[^' || turnlog.unspaced_scripts() || ']+', '', 'g'), NULL) letter
        WHERE octet_length(folded) > length(folded));
END
$$;

CREATE FUNCTION turnlog.scope_key(kind text, id text) RETURNS int
LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN hashtext(kind || ' ' || id);

-- What the optional index holds of a row. One that is still streaming, or very long, has a key that every search asks
-- for in place of its words, so the index bounds what an append costs and still misses nothing.
-- A DBA's index stores these: whoever changes them must rebuild it in the revision.
CREATE FUNCTION turnlog.search_keys(tenant text, task_id text, content text) RETURNS int[]
LANGUAGE plpgsql IMMUTABLE PARALLEL SAFE COST 10000 AS $$
BEGIN
    RETURN ARRAY[turnlog.scope_key('tenant', tenant), turnlog.scope_key('task', task_id)] || CASE
        WHEN octet_length(content) <= 100000 THEN turnlog.word_keys(turnlog.folded(content))
        ELSE ARRAY[turnlog.scope_key('words', 'unknown')] END;
END
$$;

CREATE VIEW turnlog.keyed_lines AS
SELECT task_id, position, created_at, turnlog.search_keys(tenant, task_id, content) AS keys FROM turnlog.transcript;

CREATE FUNCTION turnlog.has_search_index() RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (
        SELECT FROM pg_index i WHERE i.indrelid = 'turnlog.transcript'::regclass AND i.indisvalid
           AND pg_get_expr(i.indexprs, i.indrelid) = 'turnlog.search_keys(tenant, task_id, content)');
END
$$;

CREATE TYPE turnlog.search_terms AS (
    first    text,
    anywhere text[], -- each term as a LIKE pattern, which rules out most messages quickly
    at_start text[], -- as a regular expression, each that must start a word
    keys     int[]
);

CREATE FUNCTION turnlog.terms_of(query text) RETURNS turnlog.search_terms
LANGUAGE plpgsql STABLE AS $$
DECLARE
    folded text := turnlog.folded(turnlog.sanitised(query));
    breaks text := '[' || turnlog.word_breaks() || ']';
    first_word text := '^[^' || turnlog.word_breaks() || ']+'; -- so it holds nothing to escape
    terms turnlog.search_terms;
BEGIN
    SELECT (array_agg(term ORDER BY n))[1], array_agg('%' || regexp_replace(term, '[%_\\]', '\\\&', 'g') || '%'),
           coalesce(array_agg('(?:^|' || breaks || ')' || substring(left(term, 40) FROM first_word))
                    FILTER (WHERE left(term, 1) !~ breaks), '{}'),
           turnlog.word_keys(left(folded, 200))
    INTO terms
    FROM (SELECT term, min(n) FROM regexp_split_to_table(folded, '[' || turnlog.whitespace() || ']+')
              WITH ORDINALITY AS split (term, n) WHERE term <> '' GROUP BY term) AS distinct_terms (term, n);
    RETURN terms;
END
$$;

-- What the user can see and is not a placeholder, in the conversations of the list.
CREATE VIEW turnlog.searchable AS
SELECT t.task_id, t.position, t.seq, t.turn_id, t.role, t.content, t.created_at, h.title, h.tenant, h.owner
FROM turnlog.task_heads h JOIN turnlog.every_line t ON t.task_id = h.task_id
WHERE NOT h.erased AND h.parent_task IS NULL
  AND turnlog.is_visible(t.status) AND NOT t.position <@ h.hidden AND NOT t.gated;

CREATE FUNCTION turnlog.matches(content text, terms turnlog.search_terms) RETURNS boolean
LANGUAGE plpgsql IMMUTABLE COST 10000 AS $$
DECLARE
    folded text COLLATE "C" := turnlog.folded(content);
BEGIN
    RETURN folded LIKE ALL (terms.anywhere) AND folded ~ ALL (terms.at_start);
END
$$;

CREATE FUNCTION turnlog.matches_by_scan(terms turnlog.search_terms, of_tenant text, of_owner text, max_rows int)
RETURNS SETOF turnlog.searchable
LANGUAGE plpgsql STABLE SET plan_cache_mode = force_custom_plan AS $$
BEGIN
    RETURN QUERY SELECT s.* FROM turnlog.spans h, LATERAL (
        SELECT r.* FROM turnlog.searchable r
        WHERE r.task_id = h.task_id AND turnlog.matches(r.content, terms) OFFSET 0) s
    WHERE of_owner IS NULL AND h.tenant COLLATE "C" = of_tenant OR h.tenant = of_tenant AND h.owner = of_owner
    ORDER BY s.created_at DESC, s.task_id DESC, s.position DESC LIMIT max_rows;
END
$$;

-- The keys of an owner's tasks. The tenant's serves for all owners, and for one who has too many tasks to ask for.
CREATE FUNCTION turnlog.search_scope(of_tenant text, of_owner text) RETURNS int[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    most CONSTANT int := 2000;
    keys int[] := ARRAY(
        SELECT turnlog.scope_key('task', h.task_id) FROM turnlog.spans h
        WHERE h.tenant = of_tenant AND h.owner = of_owner LIMIT most);
BEGIN
    RETURN CASE WHEN of_owner IS NULL OR cardinality(keys) = most THEN ARRAY[turnlog.scope_key('tenant', of_tenant)]
                ELSE keys END;
END
$$;

-- The index only narrows the rows down. They are then judged as in a scan, latest first, until there are enough.
CREATE FUNCTION turnlog.matches_by_index(terms turnlog.search_terms, of_tenant text, of_owner text, max_rows int)
RETURNS SETOF turnlog.searchable
LANGUAGE plpgsql STABLE SET enable_bitmapscan = on SET work_mem = '32MB' AS $$
DECLARE
    scope int[] := turnlog.search_scope(of_tenant, of_owner);
    unknown int[] := ARRAY[turnlog.scope_key('words', 'unknown')];
BEGIN
    RETURN QUERY SELECT s.* FROM (
        SELECT k.task_id, k.position, k.created_at FROM turnlog.keyed_lines k
        WHERE k.keys @> terms.keys AND k.keys && scope
        UNION
        SELECT k.task_id, k.position, k.created_at FROM turnlog.keyed_lines k
        WHERE k.keys @> unknown AND k.keys && scope
        ORDER BY created_at DESC, task_id DESC, position DESC
    ) t, LATERAL (
        SELECT r.* FROM turnlog.searchable r
        WHERE r.task_id = t.task_id AND r.position = t.position AND r.tenant = of_tenant
          AND (of_owner IS NULL OR r.owner = of_owner) AND turnlog.matches(r.content, terms) OFFSET 0) s
    ORDER BY t.created_at DESC, t.task_id DESC, t.position DESC LIMIT max_rows;
END
$$;

CREATE FUNCTION turnlog.snippet(content text, term text) RETURNS text
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    size CONSTANT int := 160;
    start int := greatest(strpos(turnlog.folded(content), term) - size / 4, 1);
BEGIN
    RETURN concat(CASE WHEN start > 1 THEN U&'\2026' END, substr(content, start, size),
                  CASE WHEN substr(content, start + size, 1) <> '' THEN U&'\2026' END);
END
$$;

CREATE TYPE turnlog.search_hit AS (
    task_id text, position bigint, snippet text, seq int, turn_id text, role text, title text, created_at timestamptz
);

CREATE FUNCTION turnlog.search(query text, owner text DEFAULT NULL, max_rows int DEFAULT 50, tenant text DEFAULT NULL)
RETURNS SETOF turnlog.search_hit
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    terms turnlog.search_terms := turnlog.terms_of(left(query, 1000));
    indexed boolean := terms.keys <> '{}' AND turnlog.has_search_index();
BEGIN
    IF max_rows < 0 THEN
        PERFORM turnlog.refuse('invalid_input', 'max_rows must not be below 0');
    END IF;
    tenant := turnlog.current_tenant(tenant);
    RETURN QUERY
    SELECT m.task_id::text, m.position, turnlog.snippet(m.content, terms.first), m.seq, m.turn_id::text, m.role,
           m.title, m.created_at
    FROM (SELECT * FROM turnlog.matches_by_index(terms, tenant, owner, max_rows) WHERE indexed
          UNION ALL
          SELECT * FROM turnlog.matches_by_scan(terms, tenant, owner, max_rows) WHERE NOT indexed) m
    WHERE terms.first IS NOT NULL;
END
$$;

COMMENT ON FUNCTION turnlog.search IS
    'The messages that an owner can see and that have every word of the query, latest first. NULL: every owner''s.';

-- sql/admin/replay.sql
-- What the projections should hold, from the log alone. These write nothing, so they also run on a standby.

CREATE FUNCTION turnlog.projections() RETURNS text[]
LANGUAGE sql IMMUTABLE
RETURN ARRAY['turnlog.transcript', 'turnlog.turns', 'turnlog.calls', 'turnlog.wire_ids', 'turnlog.repairs',
             'turnlog.task_heads'];

-- What a message event says. NULL for any other event, and for a scrubbed one.
CREATE FUNCTION turnlog.reading_of(e turnlog.trace_events) RETURNS turnlog.reading
LANGUAGE sql STABLE
RETURN CASE WHEN (e).event_type = 'message' AND (e).scrubbed IS NULL
            THEN turnlog.read_message((e).format, (e).data, (e).meta) END;

-- A turn that is still to be finished is cancelled by the first rewind or switch, from the nth on, that reaches it.
CREATE FUNCTION turnlog.after_changes(turn turnlog.turns, changes turnlog.trace_events[], nth int)
RETURNS turnlog.turns
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    WHILE turn.delivery_status IS NOT NULL AND turn.ending IS NULL AND nth <= cardinality(changes) LOOP
        turn := CASE WHEN (changes[nth]).turn_no <= turn.turn_no
                     THEN turnlog.moved_turn(turn, changes[nth]) ELSE turn END;
        nth := nth + 1;
    END LOOP;
    RETURN turn;
END
$$;

-- A task's turns, in order. One is folded at a time, so that a long task takes no more memory than a short one.
CREATE FUNCTION turnlog.replayed_turns(task text) RETURNS SETOF turnlog.turns
LANGUAGE plpgsql STABLE AS $$
DECLARE
    turn turnlog.turns := turnlog.turn_zero(task);
    e turnlog.trace_events;
    changes turnlog.trace_events[] := '{}';
    next_change int := 1; -- the first that came after the turn was opened
    hidden int8multirange := '{}';
BEGIN
    FOR e IN SELECT l.* FROM turnlog.trace_events l
             WHERE l.task_id = task AND turnlog.changes_line(l.event_type) ORDER BY l.seq LOOP
        changes := changes || e;
    END LOOP;
    FOR e IN
        SELECT l.* FROM turnlog.trace_events l
        WHERE l.task_id = task AND (l.role = 'user' OR coalesce(l.delivery, l.ending) IS NOT NULL)
        ORDER BY l.turn_no, l.seq
    LOOP
        IF e.role = 'user' THEN
            RETURN NEXT turnlog.after_changes(turn, changes, next_change);
            WHILE (changes[next_change]).seq < e.seq LOOP
                hidden := turnlog.flipped(hidden, (changes[next_change]).covers);
                next_change := next_change + 1;
            END LOOP;
            turn := turnlog.opened_turn(e, hidden);
        ELSIF e.turn_no = turn.turn_no THEN
            turn := turnlog.moved_turn(turn, e);
        END IF;
    END LOOP;
    RETURN NEXT turnlog.after_changes(turn, changes, next_change);
END
$$;

-- Row by row: the events that bear on it, in order. An opener then shows its turn's state.
CREATE FUNCTION turnlog.replayed_lines(task text) RETURNS SETOF turnlog.lines
LANGUAGE plpgsql STABLE AS $$
DECLARE
    turns refcursor;
    turn turnlog.turns;
    story record;
    at_seq int;
    e turnlog.trace_events;
    line turnlog.lines;
BEGIN
    OPEN turns FOR SELECT * FROM turnlog.replayed_turns(task);
    FOR story IN
        SELECT p.at, array_agg(l.seq ORDER BY l.seq) AS seqs FROM turnlog.trace_events l
        CROSS JOIN unnest(turnlog.touched_rows(l.role, l.turn_no, l.seq, l.row_position, l.ending)) AS p (at)
        WHERE l.task_id = task AND (l.event_type <> 'delta' OR l.row_status IS NOT NULL) GROUP BY p.at ORDER BY p.at
    LOOP
        line := NULL;
        FOREACH at_seq IN ARRAY story.seqs LOOP
            e := turnlog.event_at(task, at_seq);
            line := turnlog.next_line(line, story.at, e, turnlog.reading_of(e));
        END LOOP;
        CONTINUE WHEN line.position IS NULL;
        IF line.kind = 'opener' THEN
            LOOP
                FETCH turns INTO turn;
                EXIT WHEN NOT FOUND OR turn.turn_no = turnlog.turn_of(line.position);
            END LOOP;
            line.delivery_status := turn.delivery_status;
            line.ending := turn.ending;
        END IF;
        RETURN NEXT line;
    END LOOP;
    CLOSE turns;
END
$$;

-- One row for each event that is in a step or hides a stream, with what it adds to the other projections.
CREATE FUNCTION turnlog.replayed_steps(task text) RETURNS TABLE (
    seq int, calls turnlog.calls[], answers turnlog.answer[], items turnlog.wire_ids[], repairs turnlog.repairs[],
    mends turnlog.repairs[]
) LANGUAGE plpgsql STABLE AS $$
DECLARE
    e turnlog.trace_events;
    said turnlog.reading;
BEGIN
    FOR e IN SELECT l.* FROM turnlog.trace_events l
             WHERE l.task_id = task AND (l.step IS NOT NULL OR l.row_status = 'discarded') ORDER BY l.seq LOOP
        said := turnlog.reading_of(e);
        said.parts := coalesce(said.parts, '{}');
        seq := e.seq;
        calls := turnlog.calls_of(e, said);
        answers := turnlog.answers_of(e.answers, said);
        items := turnlog.ids_of(e, said.parts);
        repairs := turnlog.repairs_of(e, said);
        mends := turnlog.mended_by(e);
        RETURN NEXT;
    END LOOP;
END
$$;

-- The rows of calls, wire_ids and repairs. Each row of the result has one of them.
CREATE FUNCTION turnlog.replayed_rows(task text)
RETURNS TABLE (call turnlog.calls, item turnlog.wire_ids, repair turnlog.repairs)
LANGUAGE plpgsql STABLE SET enable_nestloop = off AS $$
DECLARE
    move turnlog.trace_events;
    moves turnlog.trace_events[];
BEGIN
    FOR move IN SELECT l.* FROM turnlog.trace_events l
             WHERE l.task_id = task AND l.role IS NULL AND l.answers IS NOT NULL LOOP
        moves := moves || move;
    END LOOP;
    RETURN QUERY
    WITH events AS MATERIALIZED (
        SELECT * FROM turnlog.replayed_steps(task)
    ), added AS (
        SELECT DISTINCT ON (r.step, r.seq, r.reason) r.* FROM (SELECT (unnest(e.repairs)).* FROM events e) r
        ORDER BY r.step, r.seq, r.reason, r.since
    ), mended AS (
        SELECT m.step, m.reason, max(m.since) AS since FROM (SELECT (unnest(e.mends)).* FROM events e) m GROUP BY 1, 2
    ), standing AS (
        SELECT e.* FROM events e WHERE NOT EXISTS (SELECT FROM added a WHERE a.seq = e.seq AND turnlog.hides(a.reason))
    )
    SELECT turnlog.replayed_call(c.call, a.seq, a.answer, m.asked_seq, m.approved_seq, m.dispatched_seq),
           NULL::turnlog.wire_ids, NULL::turnlog.repairs
    FROM (SELECT unnest(s.calls) AS call FROM standing s) c
    LEFT JOIN (SELECT s.seq, unnest(s.answers) AS answer FROM standing s) a
        ON (a.answer).ref = turnlog.call_ref((c.call).seq, (c.call).nth)
    LEFT JOIN turnlog.call_moves(moves) m ON m.ref = turnlog.call_ref((c.call).seq, (c.call).nth)
    UNION ALL
    SELECT DISTINCT NULL::turnlog.calls, unnest(s.items), NULL::turnlog.repairs FROM standing s
    UNION ALL
    SELECT NULL, NULL, ROW(a.*)::turnlog.repairs FROM added a LEFT JOIN mended m USING (step, reason)
    WHERE (m.since > a.since) IS NOT TRUE;
END
$$;

CREATE FUNCTION turnlog.replayed_call(
    call turnlog.calls, result_seq int, answer turnlog.answer, asked_seq int, approved_seq int, dispatched_seq int
) RETURNS turnlog.calls
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    call.result_seq := result_seq;
    call.is_error := answer.is_error;
    call.output := answer.output;
    call.asked_seq := asked_seq;
    call.approved_seq := approved_seq;
    call.dispatched_seq := dispatched_seq;
    RETURN call;
END
$$;

-- A task's head. NULL if it has no events.
CREATE FUNCTION turnlog.replayed_head(task text) RETURNS turnlog.task_heads
LANGUAGE plpgsql STABLE AS $$
DECLARE
    head turnlog.task_heads;
    e turnlog.trace_events;
BEGIN
    FOR e IN SELECT l.* FROM turnlog.trace_events l WHERE l.task_id = task ORDER BY l.seq LOOP
        head := turnlog.next_head(
            CASE WHEN head.task_id IS NULL THEN turnlog.new_head(task, e.tenant, false) ELSE head END, e);
    END LOOP;
    IF NOT head.erased THEN
        head.ready_at := turnlog.task_ready_at(task);
    END IF;
    RETURN CASE WHEN head.task_id IS NOT NULL THEN head END;
END
$$;

-- A task's head as it was at some event, as far as a context needs it. What it has ever held stays as it is today.
CREATE FUNCTION turnlog.head_at(today turnlog.task_heads, at_seq int) RETURNS turnlog.task_heads
LANGUAGE plpgsql STABLE AS $$
DECLARE
    task text := today.task_id;
    head turnlog.task_heads := today;
    last_claim int;
    e turnlog.trace_events;
BEGIN
    SELECT max(l.seq) FILTER (WHERE l.event_type = 'delivery_claimed'),
           (array_agg(l.format ORDER BY l.seq DESC) FILTER (WHERE l.role = 'assistant'))[1]
    INTO last_claim, head.reply_format
    FROM turnlog.trace_events l WHERE l.task_id = task AND l.seq <= at_seq;
    -- These start afresh, and only the events that bear on them are folded. Any event can bear on a summary.
    head.live_turn := NULL;
    head.hidden := '{}';
    head.summaries := NULL;
    head.summaries_seq := NULL;
    head.configured_seq := NULL;
    FOR e IN
        SELECT l.* FROM turnlog.trace_events l
        WHERE l.task_id = task AND l.seq <= at_seq
          AND (l.covers IS NOT NULL OR l.seq >= last_claim AND l.delivery IS NOT NULL OR today.summaries_seq IS NOT NULL
               OR l.event_type IN ('configured', 'redacted'))
        ORDER BY l.seq
    LOOP
        head := turnlog.next_head(head, e);
    END LOOP;
    RETURN head;
END
$$;

-- sql/admin/verify.sql
DO $$ BEGIN IF to_regtype('turnlog.difference') IS NULL THEN CREATE TYPE turnlog.difference AS (task_id text, projection text, key text, problem text, columns text[]); END IF; END $$;

CREATE FUNCTION turnlog.differing_columns(stored text, replayed text) RETURNS text[]
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN ARRAY(
        SELECT key FROM json_each(turnlog.readable(stored::json)) s
        JOIN json_each(turnlog.readable(replayed::json)) r USING (key)
        WHERE s.value::text <> r.value::text ORDER BY key);
END
$$;

-- The columns of the log that a message's reader fills.
CREATE TYPE turnlog.kept_reading AS (wire text, plain boolean, signed boolean, bytes int, media int, gist text);

-- Those columns as the log has them and as they would be now, where the two differ.
CREATE FUNCTION turnlog.outdated_readings(task text)
RETURNS TABLE (seq int, stored turnlog.kept_reading, current turnlog.kept_reading)
LANGUAGE plpgsql STABLE AS $$
DECLARE
    e turnlog.trace_events;
    said turnlog.reading;
BEGIN
    FOR e IN SELECT l.* FROM turnlog.trace_events l WHERE l.task_id = task AND l.role IS NOT NULL AND l.scrubbed IS NULL
    LOOP
        said := turnlog.reading_of(e);
        seq := e.seq;
        stored := ROW(e.wire, e.plain, e.signed, e.bytes, e.media, e.gist);
        current := ROW(said.wire, said.plain, said.signed, turnlog.message_bytes(e.data, said.wire, said.inline_bytes),
                       said.media, said.gist);
        IF stored IS DISTINCT FROM current THEN
            RETURN NEXT;
        END IF;
    END LOOP;
END
$$;

-- A row of a projection, as verify compares it.
CREATE TYPE turnlog.keyed_row AS (projection text, key text, fields text);

CREATE FUNCTION turnlog.keyed(line turnlog.lines) RETURNS turnlog.keyed_row
LANGUAGE sql STABLE
RETURN ROW('transcript', (line).position, to_json(line))::turnlog.keyed_row;

CREATE FUNCTION turnlog.keyed(turn turnlog.turns) RETURNS turnlog.keyed_row
LANGUAGE sql STABLE
RETURN ROW('turns', (turn).turn_no, to_json(turn))::turnlog.keyed_row;

CREATE FUNCTION turnlog.keyed(call turnlog.calls) RETURNS turnlog.keyed_row
LANGUAGE sql STABLE
RETURN ROW('calls', (call).seq || '/' || (call).nth, to_json(call))::turnlog.keyed_row;

CREATE FUNCTION turnlog.keyed(item turnlog.wire_ids) RETURNS turnlog.keyed_row
LANGUAGE sql STABLE
RETURN ROW('wire_ids', (item).seq || '/' || (item).key, to_json(item))::turnlog.keyed_row;

CREATE FUNCTION turnlog.keyed(repair turnlog.repairs) RETURNS turnlog.keyed_row
LANGUAGE sql STABLE
RETURN ROW('repairs', (repair).seq || '/' || (repair).reason || '/' || (repair).step,
           to_json(repair))::turnlog.keyed_row;

CREATE FUNCTION turnlog.stored_rows(task text) RETURNS SETOF turnlog.keyed_row
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY
    SELECT k.* FROM turnlog.lines t, turnlog.keyed(ROW(t.*)::turnlog.lines) k WHERE t.task_id = task
    UNION ALL SELECT k.* FROM turnlog.turns t, turnlog.keyed(ROW(t.*)::turnlog.turns) k WHERE t.task_id = task
    UNION ALL SELECT k.* FROM turnlog.calls t, turnlog.keyed(ROW(t.*)::turnlog.calls) k WHERE t.task_id = task
    UNION ALL SELECT k.* FROM turnlog.wire_ids t, turnlog.keyed(ROW(t.*)::turnlog.wire_ids) k WHERE t.task_id = task
    UNION ALL SELECT k.* FROM turnlog.repairs t, turnlog.keyed(ROW(t.*)::turnlog.repairs) k WHERE t.task_id = task;
END
$$;

-- Every row of one task's projections, as stored and as replayed.
CREATE FUNCTION turnlog.both_versions(task text) RETURNS TABLE (projection text, key text, stored text, replayed text)
LANGUAGE plpgsql STABLE AS $$
DECLARE
    head turnlog.task_heads;
    expected turnlog.task_heads := turnlog.replayed_head(task);
BEGIN
    SELECT h.* INTO head FROM turnlog.task_heads h WHERE h.task_id = task;
    SELECT head.locked_by, head.locked_at, head.rebuilt_at
    INTO expected.locked_by, expected.locked_at, expected.rebuilt_at;
    IF expected.active IS NOT NULL AND turnlog.is_span_for(head.active, turnlog.updated_at(task)) THEN
        expected.active := head.active;
    END IF;
    RETURN QUERY SELECT 'task_heads', task, CASE WHEN head.task_id IS NOT NULL THEN to_json(head)::text END,
                        CASE WHEN expected.task_id IS NOT NULL THEN to_json(expected)::text END;
    RETURN QUERY SELECT k.projection, k.key, k.fields, NULL FROM turnlog.stored_rows(task) k;
    IF expected.erased IS FALSE THEN
        RETURN QUERY
        SELECT (k).projection, (k).key, NULL::text, (k).fields FROM (
            SELECT turnlog.keyed(t) FROM turnlog.replayed_lines(task) t
            UNION ALL SELECT turnlog.keyed(t) FROM turnlog.replayed_turns(task) t
            UNION ALL SELECT unnest(ARRAY[turnlog.keyed(r.call), turnlog.keyed(r.item), turnlog.keyed(r.repair)])
                      FROM turnlog.replayed_rows(task) r) AS replayed_rows (k)
        WHERE (k).key IS NOT NULL
        UNION ALL
        SELECT 'trace_events', o.seq::text, to_json(o.stored)::text, to_json(o.current)::text
        FROM turnlog.outdated_readings(task) o;
    ELSIF expected.erased THEN
        RETURN QUERY SELECT 'trace_events', min(e.seq)::text, '{}', NULL
        FROM turnlog.trace_events e WHERE e.task_id = task AND e.event_type <> 'erased' HAVING count(*) > 0;
    END IF;
END
$$;

CREATE FUNCTION turnlog.task_ids(after_task text DEFAULT '', max_rows int DEFAULT NULL) RETURNS SETOF text
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN QUERY
    (SELECT DISTINCT e.task_id FROM turnlog.trace_events e WHERE e.task_id > after_task ORDER BY 1 LIMIT max_rows)
    UNION (SELECT DISTINCT t.task_id FROM turnlog.transcript t WHERE t.task_id > after_task ORDER BY 1 LIMIT max_rows)
    UNION (SELECT h.task_id FROM turnlog.task_heads h WHERE h.task_id > after_task ORDER BY 1 LIMIT max_rows)
    ORDER BY 1 LIMIT max_rows;
END
$$;

COMMENT ON FUNCTION turnlog.task_ids IS
    'A page of the tasks of every tenant, to verify, rebuild or prune them one by one.';

-- STABLE, so it reads one snapshot, takes no lock, and sees no writer half-way.
CREATE FUNCTION turnlog.verify(task_id text DEFAULT NULL) RETURNS SETOF turnlog.difference
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    task text;
BEGIN
    FOREACH task IN ARRAY CASE WHEN task_id IS NULL THEN ARRAY(SELECT turnlog.task_ids()) ELSE ARRAY[task_id] END LOOP
        RETURN QUERY
        WITH found AS (
            SELECT v.projection, v.key,
                   CASE WHEN max(v.stored) IS NULL THEN 'missing'
                        WHEN max(v.replayed) IS NULL THEN 'unexpected'
                        ELSE 'differs' END AS problem,
                   turnlog.differing_columns(max(v.stored), max(v.replayed)) AS columns
            FROM turnlog.both_versions(task) v
            GROUP BY v.projection, v.key HAVING max(v.stored) IS DISTINCT FROM max(v.replayed))
        -- A task's place in the queue is worked out from its turns, so it can only be judged once those are sound.
        SELECT task, d.* FROM found d
        WHERE NOT (d.projection = 'task_heads' AND d.problem = 'differs' AND d.columns = '{ready_at}'
                   AND EXISTS (SELECT FROM found t WHERE t.projection = 'turns'))
        ORDER BY d.projection, d.key;
    END LOOP;
END
$$;

COMMENT ON FUNCTION turnlog.verify IS
    'One row for each place where a projection differs from a replay of the log; none when sound. '
    'Read-only. NULL: every task.';

-- sql/admin/rebuild.sql
CREATE FUNCTION turnlog.rebuild_head(task text) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    head turnlog.task_heads := turnlog.replayed_head(task);
BEGIN
    IF head.task_id IS NULL THEN
        DELETE FROM turnlog.task_heads h WHERE h.task_id = task;
    ELSE
        head.rebuilt_at := clock_timestamp();
        PERFORM turnlog.save_head(head);
    END IF;
END
$$;

-- Deletes up to so many rows of a task's projections, but for its head, and returns how many that was.
CREATE FUNCTION turnlog.delete_projections(task text, max_rows bigint) RETURNS bigint
LANGUAGE plpgsql AS $$
DECLARE
    deleted bigint;
    total bigint := 0;
BEGIN
    DELETE FROM turnlog.transcript t WHERE t.task_id = task AND t.position = ANY (ARRAY(
        SELECT r.position FROM turnlog.transcript r WHERE r.task_id = task LIMIT max_rows));
    GET DIAGNOSTICS total = ROW_COUNT;
    DELETE FROM turnlog.turns t WHERE t.task_id = task AND t.turn_no = ANY (ARRAY(
        SELECT r.turn_no FROM turnlog.turns r WHERE r.task_id = task LIMIT max_rows - total));
    GET DIAGNOSTICS deleted = ROW_COUNT;
    total := total + deleted;
    DELETE FROM turnlog.calls c WHERE c.task_id = task AND (c.seq, c.nth) <= (SELECT * FROM (
        SELECT r.seq, r.nth FROM turnlog.calls r WHERE r.task_id = task ORDER BY 1, 2 LIMIT max_rows - total
    ) AS batch ORDER BY 1 DESC, 2 DESC LIMIT 1);
    GET DIAGNOSTICS deleted = ROW_COUNT;
    total := total + deleted;
    DELETE FROM turnlog.wire_ids w WHERE w.task_id = task AND (w.key, w.seq) <= (SELECT * FROM (
        SELECT r.key, r.seq FROM turnlog.wire_ids r WHERE r.task_id = task ORDER BY 1, 2 LIMIT max_rows - total
    ) AS batch ORDER BY 1 DESC, 2 DESC LIMIT 1);
    GET DIAGNOSTICS deleted = ROW_COUNT;
    total := total + deleted;
    DELETE FROM turnlog.repairs p WHERE p.task_id = task AND (p.step, p.seq, p.reason) <= (SELECT * FROM (
        SELECT r.step, r.seq, r.reason FROM turnlog.repairs r WHERE r.task_id = task
        ORDER BY 1, 2, 3 LIMIT max_rows - total
    ) AS batch ORDER BY 1 DESC, 2 DESC, 3 DESC LIMIT 1);
    GET DIAGNOSTICS deleted = ROW_COUNT;
    RETURN total + deleted;
END
$$;

-- Projects a task's whole log, and returns the transcript's rows.
CREATE FUNCTION turnlog.project_again(task text) RETURNS int
LANGUAGE plpgsql AS $$
DECLARE
    outdated record;
    kept turnlog.kept_reading;
    line turnlog.lines;
    replayed record;
    written int := 0;
BEGIN
    FOR outdated IN SELECT * FROM turnlog.outdated_readings(task) LOOP
        kept := outdated.current;
        UPDATE turnlog.trace_events e
        SET (wire, plain, signed, bytes, media, gist) =
            (kept.wire, kept.plain, kept.signed, kept.bytes, kept.media, kept.gist)
        WHERE e.task_id = task AND e.seq = outdated.seq;
    END LOOP;
    PERFORM turnlog.add_turn(t) FROM turnlog.replayed_turns(task) t;
    FOR line IN SELECT * FROM turnlog.replayed_lines(task) LOOP
        written := written + turnlog.add_line(line)::int;
    END LOOP;
    FOR replayed IN SELECT * FROM turnlog.replayed_rows(task) LOOP
        IF (replayed.call).seq IS NOT NULL THEN
            INSERT INTO turnlog.calls VALUES ((replayed.call).*);
        ELSIF (replayed.item).seq IS NOT NULL THEN
            INSERT INTO turnlog.wire_ids VALUES ((replayed.item).*);
        ELSE
            INSERT INTO turnlog.repairs VALUES ((replayed.repair).*);
        END IF;
    END LOOP;
    RETURN written;
END
$$;

CREATE FUNCTION turnlog.rebuild(task_id text) RETURNS int
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    task ALIAS FOR task_id;
    written int := 0;
BEGIN
    PERFORM turnlog.check_id('task_id', task);
    -- If the head is lost, this gives a row to lock. rebuild_head then fills it in, or deletes it.
    INSERT INTO turnlog.task_heads (task_id, tenant) VALUES (task, '') ON CONFLICT DO NOTHING;
    PERFORM turnlog.lock_task(task, NULL);
    PERFORM turnlog.delete_projections(task, NULL);
    IF (turnlog.event_at(task, turnlog.last_seq(task))).event_type <> 'erased' THEN
        written := turnlog.project_again(task);
    END IF;
    PERFORM turnlog.rebuild_head(task);
    RETURN written;
END
$$;

COMMENT ON FUNCTION turnlog.rebuild IS
    'Replaces a task''s projections with a replay of its log, and returns its transcript rows.';

-- sql/admin/scrub.sql
-- An event without its payload. Its stamps still replay, and it keeps what it cost and whether it made a row.
-- A record keeps its meta, which holds no text.
-- A digest lets a retry be compared with it, and would let anyone test a guess at the text.
CREATE FUNCTION turnlog.scrubbed(e turnlog.trace_events, keep_digest boolean) RETURNS turnlog.trace_events
LANGUAGE plpgsql STABLE AS $$
DECLARE
    paid turnlog.usage_report := turnlog.report_of(
        e.format, CASE WHEN turnlog.may_report(e.role, e.plain, e.wire) THEN e.data END, e.meta);
BEGIN
    IF e.role <> 'user' THEN
        e.row_position := (turnlog.line_of(e)).position;
    END IF;
    e.digest := CASE WHEN keep_digest AND e.event_id IS NOT NULL
                     THEN turnlog.digest(e.event_type, e.format, e.data, e.meta) END;
    e.data := '{}';
    e.meta := CASE WHEN e.event_type = 'record' THEN e.meta WHEN paid.usage IS NOT NULL THEN to_json(paid) END;
    e.wire := NULL;
    e.bytes := NULL;
    e.gist := NULL;
    e.scrubbed := true;
    RETURN e;
END
$$;

-- Scrubs these events, and returns how many of them still had a payload.
CREATE FUNCTION turnlog.scrub(task text, seqs int[], keep_digest boolean) RETURNS int
LANGUAGE plpgsql AS $$
DECLARE
    at_seq int;
    e turnlog.trace_events;
    removed int := 0;
BEGIN
    FOREACH at_seq IN ARRAY seqs LOOP
        e := turnlog.event_at(task, at_seq);
        CONTINUE WHEN e.seq IS NULL OR e.scrubbed AND (keep_digest OR e.digest IS NULL);
        removed := removed + (e.scrubbed IS NULL)::int;
        e := turnlog.scrubbed(e, keep_digest);
        UPDATE turnlog.trace_events l
        SET (data, meta, wire, bytes, gist, digest, row_position, scrubbed) =
            (e.data, e.meta, e.wire, e.bytes, e.gist, e.digest, e.row_position, true)
        WHERE l.task_id = task AND l.seq = e.seq;
    END LOOP;
    RETURN removed;
END
$$;

-- sql/admin/fork.sql
-- A fork has no claims, so it keeps of a claim's move only what it did to the turn, its calls or its stream.
-- It has one line of turns, so the same goes for a rewind or a switch. NULL if the fork does not need it.
CREATE FUNCTION turnlog.forked_event(e turnlog.trace_events, new_task text) RETURNS turnlog.trace_events
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    IF turnlog.changes_line(e.event_type) THEN
        e.turn_no := turnlog.turn_of(e.row_position);
        e.covers := NULL;
    END IF;
    IF e.event_type = 'delivery_dispatched' AND e.answers IS NOT NULL THEN
        e.event_type := 'call_dispatched';
    ELSIF e.event_type LIKE 'delivery\_%' OR turnlog.changes_line(e.event_type) THEN
        IF e.ending IS NULL AND e.row_position IS NULL THEN
            RETURN NULL;
        END IF;
        e.event_type := CASE WHEN e.ending IS NULL THEN 'stream_settled' ELSE 'turn_' || e.ending END;
        e.data := CASE WHEN e.ending IS NULL THEN '{}' ELSE e.data END;
    END IF;
    e.task_id := new_task;
    RETURN e;
END
$$;

-- The events whose payload no view shows: hidden messages with their annotations, hidden failures, and deltas that are
-- hidden or replaced.
CREATE FUNCTION turnlog.unseen_events(task text) RETURNS int4multirange
LANGUAGE plpgsql STABLE AS $$
DECLARE
    hidden int[] := ARRAY(SELECT r.seq FROM turnlog.repairs r WHERE r.task_id = task AND turnlog.hides(r.reason));
BEGIN
    hidden := hidden || ARRAY(
        SELECT e.seq FROM turnlog.trace_events e
        JOIN turnlog.transcript t ON t.task_id = e.task_id AND t.position = e.row_position
        WHERE e.task_id = task AND e.event_type IN ('delta', 'annotated') AND NOT turnlog.is_visible(t.status));
    RETURN (SELECT range_agg(int4range(seq, seq + 1)) FROM unnest(hidden || turnlog.prunable(task, NULL, NULL)) AS seq);
END
$$;

-- Whether a message has nothing but results for calls that are hidden, and so is in no view.
CREATE FUNCTION turnlog.answers_only_hidden(e turnlog.trace_events, unseen int4multirange) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN e.role = 'tool' AND (SELECT bool_and(turnlog.ref_seq(ref) <@ unseen) FROM unnest(e.answers) AS ref)
       AND (turnlog.line_of(e)).position IS NULL;
END
$$;

-- The copies have no retry keys or fences. They keep their seq and their other stamps, so the fork's
-- context is the original's, byte for byte. What is unseen there keeps only its place, with no payload.
CREATE FUNCTION turnlog.copy_events(source turnlog.task_heads, new_task text, through int) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    task text := source.task_id;
    summaries int[] := ARRAY(SELECT s.seq FROM unnest(source.summaries) s WHERE s.last_turn <= copy_events.through);
    unseen int4multirange := turnlog.unseen_events(task);
    e turnlog.trace_events;
    is_copied boolean;
BEGIN
    FOR e IN
        SELECT l.* FROM turnlog.trace_events l
        WHERE l.task_id = task AND l.event_type NOT LIKE 'trace.%'
          AND l.event_type NOT IN ('snapshot', 'record', 'deleted', 'spawned')
        ORDER BY l.seq
    LOOP
        CONTINUE WHEN e.answers IS NOT NULL AND unseen IS NOT NULL AND turnlog.answers_only_hidden(e, unseen);
        e.data := CASE WHEN unseen IS NULL THEN e.data ELSE turnlog.sound_data(e) END;
        e := turnlog.forked_event(CASE WHEN e.seq <@ unseen THEN turnlog.scrubbed(e, false) ELSE e END, new_task);
        is_copied := CASE e.event_type
            WHEN 'task_described' THEN true
            WHEN 'configured' THEN true
            WHEN 'compacted' THEN e.seq = ANY (summaries)
            ELSE e.turn_no <= through AND NOT turnlog.is_rewound(e.turn_no, source.hidden) END;
        IF NOT is_copied AND e.event_type = 'redacted' AND e.covers IS NOT NULL THEN
            -- Its turn is not copied, but the thinking over a summary that it removed is stale in the fork too.
            SELECT 0, '~0', NULL, NULL, NULL, NULL
            INTO e.turn_no, e.turn_id, e.step, e.row_position, e.row_status, e.ending;
            is_copied := true;
        END IF;
        CONTINUE WHEN is_copied IS NOT TRUE;
        INSERT INTO turnlog.trace_events (
            task_id, seq, turn_id, event_type, format, data, meta, created_at, tenant, turn_no, nonce, role,
            message_type, answers, reused, row_position, row_status, ending, target_seq, text_range, last_turn,
            copied, scrubbed, step, continues, reused_items, covers, seen, wire, plain, signed, bytes, media,
            gist)
        VALUES (
            e.task_id, e.seq, e.turn_id, e.event_type, e.format, e.data, e.meta, e.created_at, e.tenant, e.turn_no,
            e.nonce, e.role, e.message_type, e.answers, e.reused, e.row_position, e.row_status, e.ending, e.target_seq,
            e.text_range, e.last_turn, true, e.scrubbed, e.step, e.continues, e.reused_items, e.covers, e.seen,
            e.wire, e.plain, e.signed, e.bytes, e.media, e.gist);
    END LOOP;
END
$$;

CREATE FUNCTION turnlog.fork(task_id text, new_task_id text, through_turn text DEFAULT NULL, tenant text DEFAULT NULL)
RETURNS turnlog.receipt
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    turn turnlog.turns;
    source turnlog.task_heads;
BEGIN
    tenant := turnlog.current_tenant(tenant);
    PERFORM turnlog.check_id('task_id', task_id), turnlog.check_id('new_task_id', new_task_id);
    PERFORM turnlog.lock_task(least(task_id, new_task_id), tenant),
            turnlog.lock_task(greatest(task_id, new_task_id), tenant);
    source := turnlog.read_head(task_id, tenant);
    IF turnlog.last_seq(task_id) = coalesce(source.deleted_seq, 0) THEN
        PERFORM turnlog.refuse('not_found', format('there is no task %s', task_id));
    ELSIF turnlog.last_seq(new_task_id) = 0 THEN
        turn := CASE WHEN through_turn IS NOT NULL THEN turnlog.required_turn(task_id, through_turn) END;
        IF turnlog.is_rewound(turn.turn_no, source.hidden) THEN
            PERFORM turnlog.refuse('wrong_state', format('turn %s of task %s was rewound', through_turn, task_id));
        END IF;
        PERFORM turnlog.copy_events(source, new_task_id, (turnlog.turn_at(task_id, turn.turn_no)).turn_no);
        IF turnlog.last_seq(new_task_id) > 0 THEN
            PERFORM turnlog.rebuild(new_task_id);
        END IF;
    ELSIF (turnlog.keyed_event(new_task_id, 'turnlog.fork', NULL)).seq IS NULL THEN
        PERFORM turnlog.refuse('key_conflict', format('task %s exists, or did', new_task_id));
    END IF;
    RETURN turnlog.append_event(
        new_task_id, 'trace.forked', json_build_object('from', task_id, 'through_turn', through_turn),
        event_id => 'turnlog.fork', tenant => tenant);
END
$$;

COMMENT ON FUNCTION turnlog.fork IS
    'Copies a conversation, or its turns through one, to a new task: no claims, traces or snapshots.';

-- sql/admin/redact.sql
-- Where else the text of an event may be. A reply's: in its turn's deltas, but for those that another partial reply
-- is made of. Any message's: in an adopted turn's source rows, in a trace or record that quotes it, in its
-- annotations, and in every summary and snapshot that was saved after the first of these.
-- digests are the messages that have a provider's own summary from the time when it was first shown.
CREATE FUNCTION turnlog.copies_of(target turnlog.trace_events, OUT copies int[], OUT digests int[])
LANGUAGE plpgsql STABLE AS $$
DECLARE
    task text := target.task_id;
    line turnlog.lines := turnlog.line_of(target);
    message turnlog.trace_events := turnlog.event_at(task, coalesce(line.message_seq, target.seq));
    quoted text := to_json(nullif((turnlog.reading_of(message)).text, ''));
    spoken boolean := message.role = 'assistant' OR target.event_type = 'delta';
    kept bigint[] := ARRAY(
        SELECT t.position FROM turnlog.transcript t
        WHERE t.task_id = task AND t.position <@ turnlog.whole_turns(target.turn_no, target.turn_no)
          AND t.message_seq IS NULL AND turnlog.is_visible(t.status) AND t.position IS DISTINCT FROM line.position);
    since int;
BEGIN
    copies := ARRAY[target.seq, message.seq] || ARRAY(
        SELECT e.seq FROM turnlog.trace_events e
        WHERE e.task_id = task AND CASE
            WHEN e.event_type = 'delta'
                THEN spoken AND e.turn_no = target.turn_no AND (e.row_position = ANY (kept)) IS NOT TRUE
            WHEN e.event_type = 'annotated' THEN e.row_position = line.position
            WHEN e.event_type LIKE 'trace.%' AND coalesce(message.step, line.position) IS NOT NULL
                THEN e.event_type LIKE 'trace.xagent.%' AND e.turn_id = target.turn_id
                     OR strpos(e.data::text, quoted) > 0 END);
    digests := '{}';
    IF coalesce(message.step, line.position) IS NULL AND target.event_type NOT IN ('compacted', 'configured') THEN
        RETURN; -- no context has held it
    END IF;
    since := (SELECT min(e.seq) FROM turnlog.trace_events e
              WHERE e.task_id = task AND e.seq = ANY (copies) AND e.event_type NOT LIKE 'trace.%');
    digests := ARRAY(
        SELECT e.seq FROM turnlog.trace_events e
        WHERE e.task_id = task AND e.seq > least(line.seq, target.seq) AND e.seq <> ALL (copies)
          AND e.role IS NOT NULL AND turnlog.without_digests(e.format, e.data) IS NOT NULL);
    copies := copies || turnlog.records_quoting(message); -- by itself, or Citus would run it on a worker
    copies := copies || ARRAY(
        SELECT e.seq FROM turnlog.trace_events e
        WHERE e.task_id = task AND e.seq > since AND (e.event_type IN ('snapshot', 'compacted')
            OR e.event_type = 'record' AND turnlog.readable(e.meta) ->> 'summary' = 'true'));
END
$$;

-- Cuts a provider's summaries out of these messages, and keeps the rest. The caller must then rebuild the task.
CREATE FUNCTION turnlog.cut_digests(task text, seqs int[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    at_seq int;
    e turnlog.trace_events;
BEGIN
    FOREACH at_seq IN ARRAY seqs LOOP
        e := turnlog.with_digests_cut(turnlog.event_at(task, at_seq));
        UPDATE turnlog.trace_events l SET (data, digest) = (e.data, e.digest) WHERE l.task_id = task AND l.seq = at_seq;
    END LOOP;
END
$$;

CREATE FUNCTION turnlog.redact(task_id text, seq int) RETURNS int
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    head turnlog.task_heads := turnlog.lock_task(task_id, NULL);
    target turnlog.trace_events := turnlog.event_at(task_id, seq);
    copies int[];
    digests int[];
    ends_summary boolean;
    repeats int[];
    scrubbed int;
BEGIN
    IF target.seq IS NULL OR head.erased OR seq = head.deleted_seq THEN
        PERFORM turnlog.refuse('not_found', format('task %s has no event %s', left(task_id, 512), seq));
    ELSIF target.event_type = 'delivery_claimed' THEN
        PERFORM turnlog.refuse('invalid_input', 'a claim holds only its worker and its terms, which a replay needs');
    ELSIF target.event_type = 'spawned' THEN
        PERFORM turnlog.refuse('invalid_input', 'that event holds only the ids of a parent task and its call');
    ELSIF EXISTS (SELECT FROM turnlog.trace_events r
                  WHERE r.task_id = task_id AND r.target_seq = seq AND r.event_type = 'redacted') THEN
        -- It is hidden already, but under revision 0001 a stream could go on, and be stored.
        copies := ARRAY(SELECT d.seq FROM turnlog.trace_events d
                        WHERE d.task_id = task_id AND d.target_seq BETWEEN seq AND seq AND d.event_type = 'delta'
                        ORDER BY d.target_seq, d.seq);
        RETURN turnlog.scrub(task_id, copies, keep_digest => false);
    END IF;
    repeats := turnlog.repeats_of(target);
    repeats := repeats || ARRAY(
        SELECT s.superseded_by FROM turnlog.reasoning_sources s
        WHERE s.task_id = task_id AND s.from_seq = target.target_seq AND s.seq = target.target_seq
          AND s.superseded_by IS NOT NULL);
    SELECT * INTO copies, digests FROM turnlog.copies_of(target);
    ends_summary := digests <> '{}' OR EXISTS (
        SELECT FROM turnlog.trace_events e
        WHERE e.task_id = task_id AND e.seq = ANY (copies) AND e.event_type = 'compacted');
    -- covers tells next_head, in a replay too, that the summaries changed here.
    INSERT INTO turnlog.trace_events (task_id, event_type, data, target_seq, covers, tenant)
    VALUES (task_id, 'redacted', json_build_object('seq', seq), seq,
            CASE WHEN ends_summary THEN turnlog.every_position() END, head.tenant);
    scrubbed := turnlog.scrub(task_id, copies, keep_digest => false);
    IF digests <> '{}' THEN
        PERFORM turnlog.cut_digests(task_id, digests);
        PERFORM turnlog.rebuild(task_id);
    ELSIF ends_summary OR target.event_type = 'task_described' THEN
        PERFORM turnlog.rebuild_head(task_id);
    END IF;
    RETURN scrubbed + (SELECT coalesce(sum(turnlog.redact(task_id, again)), 0) FROM unnest(repeats) AS again);
END
$$;

COMMENT ON FUNCTION turnlog.redact IS
    'Hides one event and removes its payload, with the deltas, summaries and snapshots that may hold it. '
    'Returns the events scrubbed.';

-- sql/admin/erase.sql
-- Deletes up to so many rows of an erased task, and returns how many that was.
CREATE FUNCTION turnlog.erase_rows(task text, budget bigint) RETURNS bigint
LANGUAGE plpgsql AS $$
DECLARE
    deleted bigint;
BEGIN
    DELETE FROM turnlog.retired_ids r WHERE r.task_id = task;
    DELETE FROM turnlog.trace_events e WHERE e.task_id = task AND e.seq <= (SELECT max(seq) FROM (
        SELECT l.seq FROM turnlog.trace_events l WHERE l.task_id = task AND l.event_type <> 'erased'
        ORDER BY l.seq LIMIT budget) AS batch);
    GET DIAGNOSTICS deleted = ROW_COUNT;
    RETURN deleted + turnlog.delete_projections(task, budget - deleted);
END
$$;

-- The tombstones come first, so the tasks read as empty and refuse writes while later batches are still to run.
-- A sub-agent's names its parent, for those batches to find it.
CREATE FUNCTION turnlog.erase(task_id text, max_rows int DEFAULT NULL) RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    heads turnlog.task_heads[] := turnlog.lock_family(task_id);
    head turnlog.task_heads := heads[1];
    budget bigint := coalesce(max_rows, 9223372036854775807);
    link json;
BEGIN
    IF budget < 1 THEN
        PERFORM turnlog.refuse('invalid_input', 'max_rows must be at least 1');
    ELSIF head.task_id IS NULL THEN
        PERFORM turnlog.refuse('not_found', format('there is no task %s', left(task_id, 512)));
    END IF;
    FOREACH head IN ARRAY heads LOOP
        IF NOT head.erased THEN
            link := json_strip_nulls(json_build_object('parent', head.parent_task));
            INSERT INTO turnlog.trace_events (task_id, event_type, data, turn_id, target_seq, tenant)
            VALUES (head.task_id, 'erased', link, '~0', 0, head.tenant);
        END IF;
        IF budget > 0 THEN
            budget := budget - turnlog.erase_rows(head.task_id, budget);
        END IF;
    END LOOP;
    RETURN budget > 0;
END
$$;

COMMENT ON FUNCTION turnlog.erase IS
    'Deletes a task and its sub-agents but for a tombstone each. '
    'With max_rows, call it again until it returns true; without, it does all at once.';

-- sql/admin/prune.sql
-- Deltas whose text nothing shows any more, and traces from before a time.
CREATE FUNCTION turnlog.prunable(task text, traces_before timestamptz, max_rows int) RETURNS int[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    superseded int[] := ARRAY(
        SELECT s.seq FROM turnlog.reasoning_streams s WHERE s.task_id = task AND s.superseded_by IS NOT NULL);
BEGIN
    RETURN ARRAY(
        SELECT e.seq FROM turnlog.trace_events e
        WHERE e.task_id = task AND e.scrubbed IS NULL AND CASE
            WHEN e.event_type <> 'delta' THEN e.event_type LIKE 'trace.%' AND e.created_at < traces_before
            WHEN e.row_position IS NULL THEN e.target_seq IS NULL OR e.target_seq = ANY (superseded)
            ELSE (SELECT t.message_seq IS NOT NULL OR t.status = 'discarded' FROM turnlog.transcript t
                  WHERE t.task_id = task AND t.position = e.row_position) END
        ORDER BY e.seq DESC LIMIT max_rows);
END
$$;

-- An event stays, without its payload, if a retry, a replay or the task's seq still needs it.
CREATE FUNCTION turnlog.prune_task(task text, traces_before timestamptz, max_rows int) RETURNS int
LANGUAGE plpgsql AS $$
DECLARE
    seqs int[];
    at_seq int;
    first int;
    last int;
    span tstzrange;
BEGIN
    IF cardinality(turnlog.prunable(task, traces_before, 1)) = 0 OR (turnlog.lock_task(task, NULL)).erased THEN
        RETURN 0;
    END IF;
    seqs := turnlog.prunable(task, traces_before, max_rows);
    first := (SELECT coalesce(h.deleted_seq, 0) + 1 FROM turnlog.task_heads h WHERE h.task_id = task);
    last := turnlog.last_seq(task);
    FOREACH at_seq IN ARRAY seqs LOOP
        DELETE FROM turnlog.trace_events e
        WHERE e.task_id = task AND e.seq = at_seq AND e.seq NOT IN (first, last)
          AND coalesce(e.event_id, e.row_status) IS NULL AND (strpos(e.meta::text, '"usage"') > 0) IS NOT TRUE;
        IF NOT FOUND THEN
            PERFORM turnlog.scrub(task, ARRAY[at_seq], keep_digest => true);
        END IF;
    END LOOP;
    span := turnlog.next_span(NULL, turnlog.updated_at(task)); -- a delta may have been the last thing said
    UPDATE turnlog.task_heads h SET active = span WHERE h.task_id = task AND NOT h.active @> span;
    RETURN cardinality(seqs);
END
$$;

CREATE FUNCTION turnlog.prune(
    task_id text DEFAULT NULL, traces_older_than interval DEFAULT NULL, max_rows int DEFAULT 10000
) RETURNS int
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    task text;
    pruned int := 0;
BEGIN
    IF coalesce(max_rows, 0) < 1 OR traces_older_than < '0' THEN
        PERFORM turnlog.refuse('invalid_input', 'max_rows must be at least 1, and traces_older_than not negative');
    END IF;
    FOREACH task IN ARRAY CASE WHEN task_id IS NULL THEN ARRAY(SELECT turnlog.task_ids()) ELSE ARRAY[task_id] END LOOP
        pruned := pruned + turnlog.prune_task(task, now() - traces_older_than, max_rows - pruned);
        EXIT WHEN pruned = max_rows;
    END LOOP;
    RETURN pruned;
END
$$;

COMMENT ON FUNCTION turnlog.prune IS
    'Reclaims completed deltas, and traces if given an age. '
    'Returns how many; call it again while that equals max_rows.';

-- sql/admin/status.sql
CREATE VIEW turnlog.backlog AS
SELECT count(*) FILTER (WHERE q.delivery_status = 'pending') AS pending,
       min(q.pending_since) AS oldest_pending_at,
       count(q.lease_until) AS leased,
       count(*) FILTER (WHERE q.lease_until <= statement_timestamp()) AS expired_leases,
       count(*) FILTER (WHERE q.delivery_status = 'waiting') AS waiting,
       count(*) FILTER (WHERE q.delivery_status = 'outcome_unknown') AS outcome_unknown
FROM turnlog.every_queue_entry q;

CREATE OR REPLACE VIEW turnlog.status AS
SELECT (SELECT max(version_num) FROM turnlog.alembic_version) AS revision, b.*,
       pg_total_relation_size('turnlog.trace_events') AS log_bytes,
       (SELECT sum(pg_total_relation_size(name))::bigint FROM unnest(turnlog.projections()) AS name) AS projection_bytes
FROM turnlog.backlog b;

COMMENT ON VIEW turnlog.status IS
    'One row for the whole database: backlog, oldest pending turn, expired leases and sizes.';

-- sql/access/comments.sql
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
    'When claim next has something to do here: a pending turn or a lapsed lease.';
COMMENT ON TABLE turnlog.turns IS 'Internal. One row per turn, written when it opens, moves or ends.';
COMMENT ON TABLE turnlog.calls IS 'Internal. Every tool call that is not hidden, and the result that answers it.';
COMMENT ON TABLE turnlog.wire_ids IS 'Internal. The item ids in use, which a request may not repeat.';
COMMENT ON TABLE turnlog.retired_ids IS
    'Internal. Hashes of the ids that a task used before it was deleted, so that a late retry is refused.';
COMMENT ON TABLE turnlog.repairs IS 'Internal. The few steps that cannot be sent to a model as stored, and why.';

COMMENT ON TABLE turnlog.allowed_types IS
    'The gate''s allow-list. '
    'An assistant message whose meta.message_type is not here shows a placeholder, in every view.';
COMMENT ON TABLE turnlog.placeholders IS 'What the gate shows for a type, if not "This message is not available."';

-- sql/access/planner.sql
-- Every statement behind an entry point is a key lookup or an index range on one task. Pinning that keeps a plan that
-- was cached while the tables were empty from scanning them once they have grown. The page cost is so high that
-- one more level in an index counts for nothing, and the index that gives the wanted order always wins.
DO $$
DECLARE
    entry regprocedure;
BEGIN
    FOR entry IN
        SELECT p.oid FROM pg_proc p
        WHERE p.pronamespace = 'turnlog'::regnamespace AND (
            p.prosecdef AND p.proname NOT IN (
                'append', 'append_event', 'context_since', 'join_deltas', 'reasoning_text',
                'record_usage', 'require_revision', 'usage_of')
            -- append itself only inserts. These are where it looks something up.
            OR p.proname IN ('append_batch', 'cancel_subtasks', 'receipt_of', 'repeated_event'))
        ORDER BY p.proname
    LOOP
        EXECUTE format('ALTER FUNCTION %s SET plan_cache_mode = force_generic_plan SET enable_seqscan = off '
                       'SET enable_bitmapscan = off SET jit = off SET random_page_cost = 100', entry);
    END LOOP;
END
$$;

-- sql/access/grants.sql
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
    turnlog.feed,
    -- A view calls these with its reader's rights. None reads a table.
    turnlog.current_tenant, turnlog.call_handle, turnlog.is_visible, turnlog.is_said, turnlog.join_deltas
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
    turnlog.complete, turnlog.fail, turnlog.cancel, turnlog.fail_json, turnlog.compact_json,
    turnlog.open_calls, turnlog.answer, turnlog.answer_json, turnlog.request_approval, turnlog.decide, turnlog.advance,
    turnlog.configure, turnlog.configured, turnlog.seen, turnlog.explain, turnlog.pop, turnlog.clear, turnlog.export,
    turnlog.context, turnlog.context_since, turnlog.context_rows, turnlog.snapshot, turnlog.load_snapshot,
    turnlog.history, turnlog.list_events, turnlog.list_queue, turnlog.list_reasoning, turnlog.list_usage,
    turnlog.regenerate, turnlog.switch, turnlog.delete, turnlog.record_usage,
    turnlog.annotate, turnlog.spawn, turnlog.attachment,
    turnlog.full_feed, turnlog.append_events, turnlog.records,
    -- For the views, as above.
    turnlog.is_live, turnlog.hides, turnlog.reasoning_text, turnlog.usage_of, turnlog.may_report
TO turnlog_service, turnlog_admin;

GRANT SELECT ON turnlog.status, turnlog.all_queue, turnlog.all_usage TO turnlog_admin;
GRANT SELECT, INSERT, UPDATE, DELETE ON turnlog.allowed_types, turnlog.placeholders TO turnlog_admin;
GRANT EXECUTE ON FUNCTION
    turnlog.verify, turnlog.rebuild, turnlog.erase, turnlog.redact, turnlog.prune, turnlog.task_ids,
    -- For the check on placeholders, and for status.
    turnlog.is_blank, turnlog.whitespace, turnlog.projections
TO turnlog_admin;

-- The views and functions run with the owner's rights and filter by tenant themselves. These cover direct reads.
CREATE POLICY own_tenant ON turnlog.trace_events USING (tenant = turnlog.current_tenant());
CREATE POLICY own_tenant ON turnlog.transcript USING (tenant = turnlog.current_tenant());

DO $citus$ BEGIN IF current_setting('turnlog_upgrade.distributed')::boolean THEN
-- Upgrades run from here, once the new code is installed,
-- A reader that takes several statements must see one snapshot, and each statement sent to a worker gets a new one.
-- So its body moves to NAME_here, which NAME calls on the task's worker, having first settled the tenant.
DO $$
DECLARE
    reader pg_proc;
BEGIN
    FOR reader IN SELECT * FROM pg_proc
                  WHERE pronamespace = 'turnlog'::regnamespace
                    AND proname IN ('context_rows', 'explain', 'changes', 'full_feed', 'both_versions') AND proretset
                    AND strpos(prosrc, proname || '_here(') = 0 LOOP
        EXECUTE regexp_replace(pg_get_functiondef(reader.oid), '\(', '_here(');
        EXECUTE format('ALTER FUNCTION turnlog.%s_here SET citus.allow_nested_distributed_execution = on',
            reader.proname);
        EXECUTE format($define$
            CREATE OR REPLACE FUNCTION turnlog.%1$s(%2$s) RETURNS %3$s
            LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog,
                pg_temp SET plan_cache_mode = force_custom_plan AS $body$
            BEGIN
                %4$s
                RETURN QUERY SELECT r.*
                FROM (SELECT count(*) FROM turnlog.task_heads h WHERE h.task_id = coalesce($1, '')) AS route,
                                             turnlog.%1$s_here(%5$s) r;
            END
            $body$ $define$,
            reader.proname, pg_get_function_arguments(reader.oid), pg_get_function_result(reader.oid),
            CASE WHEN 'tenant' = ANY (reader.proargnames) THEN 'tenant := turnlog.current_tenant(tenant);' END,
            (SELECT string_agg('$' || n, ', ') FROM generate_series(1, reader.pronargs) n));
    END LOOP;
END
$$;

-- Citus runs a view's query on the workers with its reader's rights, and without the reader's settings. So the views
-- go through functions, which run on the coordinator. A filter on task_id applies before that task's rows are fetched.
CREATE OR REPLACE FUNCTION turnlog.served_tasks() RETURNS SETOF text
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET plan_cache_mode = auto AS $$
DECLARE
    served text := turnlog.current_tenant();
BEGIN
    RETURN QUERY SELECT h.task_id FROM turnlog.task_heads h WHERE h.tenant = served AND NOT h.erased;
END
$$;

-- A view of one tenant has a function list_VIEW, with the same columns. A view of all tenants keeps its own query.
-- VIEW_rows spells its columns out: Citus takes a view over a function of another view's row type for a cycle.
DO $$
DECLARE
    name text;
    body text;
    per_task boolean;
    source text;
    definitions text;
    columns text;
    reader regrole;
BEGIN
    FOR name, per_task, source IN
        SELECT c.relname, coalesce(p.pronargs > p.pronargdefaults, false),
               CASE WHEN p.oid IS NULL THEN rtrim(pg_get_viewdef(c.oid), ';') END
        FROM pg_class c LEFT JOIN pg_proc p ON p.pronamespace = c.relnamespace AND p.proname = 'list_' || c.relname
        WHERE c.relnamespace = 'turnlog'::regnamespace AND c.relkind = 'v'
          AND (p.oid IS NOT NULL OR c.relname = 'status' OR starts_with(c.relname, 'all_'))
          AND to_regproc(format('turnlog.%I', c.relname || '_rows')) IS NULL
          AND has_table_privilege('turnlog_admin', c.oid, 'SELECT')
    LOOP
        body := CASE WHEN name = 'status' THEN $body$
            SELECT max(v.version_num) INTO revision FROM turnlog.alembic_version v;
            log_bytes := citus_total_relation_size('turnlog.trace_events');
            SELECT sum(citus_total_relation_size(c.oid)) INTO projection_bytes
            FROM pg_class c JOIN pg_dist_partition d ON d.logicalrelid = c.oid AND d.partmethod = 'h'
            WHERE c.relnamespace = 'turnlog'::regnamespace AND c.relname <> 'trace_events';
            RETURN QUERY SELECT revision, b.*, log_bytes, projection_bytes FROM turnlog.backlog b; $body$
            WHEN source IS NOT NULL THEN format('RETURN QUERY %s;', source)
            WHEN per_task THEN format('RETURN QUERY SELECT * FROM turnlog.list_%s(id) r WHERE r.task_id = id;', name)
            ELSE format('RETURN QUERY SELECT * FROM turnlog.list_%s();', name) END;
        SELECT string_agg(format('%I %s', attname, atttypid::regtype), ', ' ORDER BY attnum),
               string_agg(CASE WHEN per_task AND attname = 'task_id' THEN 't.' ELSE 'r.' END || quote_ident(attname)
                   || coalesce(' COLLATE ' || nullif(attcollation, 0)::regcollation, ''), ', ' ORDER BY attnum)
        INTO definitions, columns FROM pg_attribute WHERE attrelid = ('turnlog.' || name)::regclass AND attnum > 0;
        EXECUTE format('CREATE OR REPLACE FUNCTION turnlog.%s_rows(%s) RETURNS TABLE (%s) LANGUAGE plpgsql STABLE '
                       'AS %L SECURITY DEFINER SET search_path = pg_catalog, pg_temp',
            name, CASE WHEN per_task THEN 'id text' END, definitions,
            E'#variable_conflict use_column\nBEGIN ' || body || ' END');
        EXECUTE format('CREATE OR REPLACE VIEW turnlog.%1$s AS SELECT %2$s FROM ' || CASE
            WHEN per_task THEN 'turnlog.served_tasks() AS t (task_id), turnlog.%1$s_rows(t.task_id) r'
            ELSE 'turnlog.%1$s_rows() r' END, name, columns);
        FOR reader IN SELECT a.grantee FROM pg_class c, aclexplode(c.relacl) a
                      WHERE c.oid = ('turnlog.' || name)::regclass AND a.privilege_type = 'SELECT'
                        AND a.grantee NOT IN (0, c.relowner) LOOP
            EXECUTE format('GRANT EXECUTE ON FUNCTION turnlog.served_tasks, turnlog.%s_rows TO %s', name, reader);
            EXECUTE format('GRANT SELECT ON turnlog.%s TO %s', name, reader); -- again, for the workers
        END LOOP;
    END LOOP;
END
$$;

-- Row security is applied on the worker, which hears only of SET LOCAL. An empty setting there may hide any tenant on
-- the coordinator, so the default tenant must be asked for.
CREATE OR REPLACE FUNCTION turnlog.forwarded_tenant() RETURNS text
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF turnlog.current_tenant() = '' AND current_setting('turnlog.default_tenant', true) IS DISTINCT FROM 'on' THEN
        RAISE insufficient_privilege USING MESSAGE =
            'the tenant did not reach the Citus worker: in a transaction, '
            'SET LOCAL citus.propagate_set_commands = local, then '
            'SET LOCAL turnlog.tenant or SET LOCAL turnlog.default_tenant = on';
    END IF;
    RETURN turnlog.current_tenant();
END
$$;

-- The column's default is computed on the coordinator, but a NULL given for it would be filled in on the worker.
CREATE OR REPLACE FUNCTION turnlog.fill_tenant() RETURNS trigger
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    NEW.tenant := turnlog.forwarded_tenant();
    RETURN NEW;
END
$$;

-- Citus picks the shard from a statement's values, so it cannot make a generic plan for most. It reads a worker's
-- binary results as if they were in the client's encoding, which garbles text unless that is UTF8. And a trigger may
-- read through a view that Citus cannot narrow to the task's shard.
DO $$
DECLARE
    entry record;
BEGIN
    FOR entry IN
        SELECT oid::regprocedure AS name, concat(
            CASE WHEN 'plan_cache_mode=force_generic_plan' = ANY (proconfig) THEN ' SET plan_cache_mode = auto' END,
            CASE WHEN prosecdef THEN ' SET citus.enable_binary_protocol = off' END,
            CASE WHEN prosecdef AND prorettype = 'trigger'::regtype
                THEN ' SET citus.allow_nested_distributed_execution = on' END) AS settings
        FROM pg_proc WHERE pronamespace = 'turnlog'::regnamespace ORDER BY oid
    LOOP
        CONTINUE WHEN entry.settings = '';
        EXECUTE format('ALTER FUNCTION %s %s', entry.name, entry.settings);
    END LOOP;
END
$$;

-- The trigger runs on the task's worker, so every function must be there.
DO $$
BEGIN
    PERFORM create_distributed_function(p.oid::regprocedure) FROM pg_proc p
    WHERE p.pronamespace = 'turnlog'::regnamespace
      AND NOT EXISTS (SELECT FROM pg_dist_object o WHERE o.classid = 'pg_proc'::regclass AND o.objid = p.oid)
    ORDER BY p.oid;
END
$$;

-- Citus copies a function's grants to the workers, but not the absence of PUBLIC's.
REVOKE ALL ON ALL FUNCTIONS IN SCHEMA turnlog FROM PUBLIC;
GRANT EXECUTE ON FUNCTION turnlog.forwarded_tenant TO turnlog_service, turnlog_admin;

DO $$
DECLARE
    guarded regclass;
BEGIN
    -- Its name sorts it before admit_and_project.
    IF NOT EXISTS (SELECT FROM pg_trigger
        WHERE tgrelid = 'turnlog.trace_events'::regclass AND tgname = 'add_tenant') THEN
        CREATE TRIGGER add_tenant BEFORE INSERT ON turnlog.trace_events
            FOR EACH ROW WHEN (NEW.tenant IS NULL) EXECUTE FUNCTION turnlog.fill_tenant();
    END IF;
    FOR guarded IN SELECT c.oid FROM pg_policy p JOIN pg_class c ON c.oid = p.polrelid
                   WHERE c.relnamespace = 'turnlog'::regnamespace AND p.polname = 'own_tenant' LOOP
        EXECUTE format('ALTER POLICY own_tenant ON %s USING (tenant = turnlog.forwarded_tenant())', guarded);
    END LOOP;
    ALTER POLICY own_tenant ON turnlog.trace_events WITH CHECK (turnlog.current_tenant() IN (tenant, ''));
END
$$;
-- to here.
END IF; END $citus$;

-- migrations/steps/restore_grants.sql
-- A grant follows a function's name. A view calls its functions with the reader's rights, so a DBA's own role is
-- also granted those that the new views call: all of them if it may read the view, else those that lend no rights.
DO $$
DECLARE
    command text;
BEGIN
    FOREACH command IN ARRAY ARRAY(
        WITH RECURSIVE old AS (
            SELECT * FROM json_to_recordset(current_setting('turnlog_upgrade.grants')::json)
                AS (function name, grantee oid, is_grantable boolean, outsider boolean)
        ), used (view, classid, objid) AS (
            SELECT oid, tableoid, oid FROM pg_class WHERE relnamespace = 'turnlog'::regnamespace
              AND relname = ANY (current_setting('turnlog_upgrade.public_views')::text[])
            UNION
            SELECT u.view, d.refclassid, d.refobjid FROM used u
            LEFT JOIN pg_rewrite r ON u.classid = 'pg_class'::regclass AND r.ev_class = u.objid
            JOIN pg_depend d ON d.classid = coalesce(r.tableoid, u.classid) AND d.objid = coalesce(r.oid, u.objid)
        ), wanted (function, grantee, is_grantable) AS (
            SELECT p.oid, o.grantee, o.is_grantable
            FROM old o JOIN pg_proc p ON p.pronamespace = 'turnlog'::regnamespace AND p.proname = o.function
            UNION
            SELECT p.oid, o.grantee, false
            FROM (SELECT DISTINCT grantee FROM old WHERE outsider) o, used u
            JOIN pg_proc p ON (p.tableoid, p.oid) = (u.classid, u.objid) AND p.pronamespace = 'turnlog'::regnamespace
            WHERE NOT p.prosecdef OR has_any_column_privilege(o.grantee, u.view, 'SELECT')
        )
        SELECT format('GRANT EXECUTE ON FUNCTION %s TO %s%s', string_agg(function::regprocedure::text, ', '),
            coalesce(nullif(grantee, 0)::regrole::text, 'PUBLIC'), CASE WHEN is_grantable THEN ' WITH GRANT OPTION' END)
        FROM wanted GROUP BY grantee, is_grantable)
    LOOP
        EXECUTE command;
    END LOOP;
END
$$;

-- migrations/versions/0002.after.sql
-- The data move of revision 0002. Task by task, each event gets the stamps that admission gives today, and rebuild
-- makes the projections. What revision 0001 decided stands: the turn, the row, and the call that a result answers.

-- As place_reply. The message's target_seq was set if it takes its stream's place in the context.
CREATE FUNCTION turnlog.upgrade_reply(
    e turnlog.trace_events, last turnlog.neighbour, head turnlog.task_heads, withheld boolean
) RETURNS turnlog.trace_events
LANGUAGE plpgsql STABLE AS $$
DECLARE
    stream_seq int := nullif(turnlog.slot_of(e.row_position), e.seq);
BEGIN
    IF last.role IS NULL OR last.seq < e.seq - 1 OR turnlog.turn_of(last.step) <> e.turn_no OR e.signed THEN
        last := turnlog.last_message(e.task_id, e.turn_no);
    END IF;
    e.step := CASE WHEN e.target_seq IS NOT NULL THEN e.row_position
                   WHEN last.role = 'assistant' OR last.continues THEN last.step ELSE e.step END;
    -- Thinking is sent where revision 0001 sent it, because every later reply was signed over that. It took a reply
    -- to have seen the whole log, with no window.
    IF e.signed THEN
        e.seen := turnlog.with_keys(turnlog.what_was_seen(e, head, CASE WHEN withheld THEN -1 ELSE e.seq - 1 END),
                                    json_build_object('format', e.format, 'first_step', 0)::text);
    END IF;
    IF stream_seq IS NOT NULL AND e.message_type IS NULL AND head.message_types <> '{}' THEN
        SELECT d.message_type INTO e.message_type FROM turnlog.trace_events d
        WHERE d.task_id = e.task_id AND d.target_seq BETWEEN stream_seq AND stream_seq AND d.event_type = 'delta'
          AND d.message_type IS NOT NULL
        ORDER BY d.target_seq DESC, d.seq DESC LIMIT 1;
    END IF;
    RETURN e;
END
$$;

-- As place_input and pair_results. Later events have no step yet, so a lookup by step sees the log as it then was.
CREATE FUNCTION turnlog.upgrade_input(e turnlog.trace_events, said turnlog.reading, has_pauses boolean)
RETURNS turnlog.trace_events
LANGUAGE plpgsql STABLE AS $$
DECLARE
    speaks boolean := said.text IS NOT NULL OR e.scrubbed IS TRUE AND e.row_position IS NOT NULL;
    part turnlog.part;
    ref bigint;
    asker turnlog.trace_events;
    host bigint;
    is_guest boolean;
BEGIN
    IF e.answers IS NULL THEN
        e.step := coalesce(
            (SELECT l.step FROM turnlog.last_message(e.task_id, e.turn_no) l
             WHERE e.role = 'tool' AND NOT speaks AND l.role IN ('assistant', 'tool')), e.step);
        RETURN e;
    END IF;
    FOREACH ref IN ARRAY e.answers LOOP
        CONTINUE WHEN ref IS NULL OR turnlog.ref_seq(ref) = asker.seq;
        asker := turnlog.event_at(e.task_id, turnlog.ref_seq(ref));
        is_guest := is_guest OR host <> asker.step;
        host := coalesce(asker.step, host);
        IF has_pauses THEN
            e.continues := coalesce(e.continues, nullif((turnlog.reading_of(asker)).pauses, false));
        END IF;
    END LOOP;
    FOREACH part IN ARRAY coalesce(said.parts, '{}') LOOP
        e.continues := CASE WHEN part.kind = 'result' AND part.pending THEN true ELSE e.continues END;
    END LOOP;
    IF speaks AND is_guest IS NOT TRUE THEN
        is_guest := EXISTS (
            SELECT FROM turnlog.trace_events l
            WHERE l.task_id = e.task_id AND l.step > host AND l.step < turnlog.position_of(e.turn_no + 1));
    END IF;
    e.step := CASE WHEN is_guest OR host IS NULL THEN e.step ELSE host END;
    RETURN e;
END
$$;

-- Which of a message's item ids are among these. Of an id that it holds more often, the later ones.
CREATE FUNCTION turnlog.upgrade_item_ids(parts turnlog.part[], reused_ids text[]) RETURNS int[]
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN (
        SELECT array_agg(nth ORDER BY nth) FROM (
            SELECT p.item_id, row_number() OVER (ORDER BY p.ordinality) AS nth,
                   row_number() OVER (PARTITION BY p.item_id ORDER BY p.ordinality DESC) AS from_end
            FROM unnest(parts) WITH ORDINALITY p WHERE p.item_id IS NOT NULL) AS items
        WHERE from_end <= cardinality(array_positions(reused_ids, item_id)));
END
$$;

-- As admit_hiding. A message that made no row may make one today, and that is hidden too.
CREATE FUNCTION turnlog.upgrade_hiding(e turnlog.trace_events) RETURNS turnlog.trace_events
LANGUAGE plpgsql STABLE AS $$
DECLARE
    target turnlog.trace_events := turnlog.event_at(e.task_id, e.target_seq);
BEGIN
    IF e.row_position IS NULL AND (turnlog.reading_of(target)).text IS NOT NULL THEN
        e.row_position := turnlog.own_position(target.role, target.turn_no, target.seq, target.row_position);
    END IF;
    e.step := CASE WHEN target.role IS NOT NULL OR e.row_position IS NOT NULL THEN target.step END;
    e.row_status := CASE WHEN e.row_status = 'discarded' THEN 'discarded'
                         WHEN e.row_position IS NOT NULL THEN 'retracted' END;
    RETURN e;
END
$$;

-- The nearest time that check_time admits, and that a client can read in any time zone.
CREATE FUNCTION turnlog.upgrade_time(at timestamptz) RETURNS timestamptz
LANGUAGE sql IMMUTABLE
RETURN CASE WHEN at < '0001-01-02 00:00Z' THEN '0001-01-02 00:00Z'
            WHEN at > '9999-12-31 00:00Z' THEN '9999-12-31 00:00Z' ELSE at END;

-- Writes each event whose stamps change, once. That also takes the dropped columns, with their hashes, out of its row.
CREATE FUNCTION turnlog.upgrade_stamps(task text) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    e turnlog.trace_events;
    old turnlog.old_stamps;
    said turnlog.reading;
    head turnlog.task_heads := turnlog.new_head(task, '', false);
    last turnlog.neighbour;
    has_pauses boolean;
BEGIN
    FOR e IN
        SELECT l.* FROM turnlog.trace_events l
        WHERE l.task_id = task AND (
            l.event_type IN ('message', 'retracted', 'redacted', 'rewound', 'compacted') OR l.ending = 'failed'
            OR l.event_type = 'delta' AND l.row_status IS NOT NULL OR l.digest IS NOT NULL
            OR turnlog.upgrade_time(l.created_at) <> l.created_at OR turnlog.upgrade_time(l.due_at) <> l.due_at)
        ORDER BY l.seq
    LOOP
        IF e.role IS NOT NULL THEN
            said := turnlog.reading_of(e);
            e.wire := said.wire;
            e.plain := said.plain;
            e.signed := said.signed;
            e.bytes := CASE WHEN e.scrubbed IS NULL
                            THEN turnlog.message_bytes(e.data, said.wire, said.inline_bytes) END;
            e.media := said.media;
            e.gist := said.gist;
            e.step := turnlog.position_of(e.turn_no, e.seq);
            IF e.answers IS NOT NULL OR e.reused IS NOT NULL OR said.has_item_ids OR said.signed THEN
                SELECT o.* INTO old FROM turnlog.old_stamps o WHERE o.task_id = task AND o.seq = e.seq;
                e.answers := old.answers;
                e.reused := old.reused;
                e.reused_items := CASE WHEN old.reused_ids IS NOT NULL
                                       THEN turnlog.upgrade_item_ids(said.parts, old.reused_ids) END;
            END IF;
            IF e.role = 'assistant' THEN
                e := turnlog.upgrade_reply(e, last, head, old.withheld);
                has_pauses := has_pauses OR said.pauses;
            ELSIF e.role <> 'user' THEN
                e := turnlog.upgrade_input(e, said, has_pauses);
            END IF;
            -- Only a stream's row is stamped, and the row of a message that can no longer tell that it made one.
            IF e.role = 'user' OR turnlog.slot_of(e.row_position) = e.seq THEN
                e.row_position := CASE WHEN e.scrubbed AND e.role <> 'user' THEN e.row_position END;
                e.row_status := NULL;
            END IF;
            e.target_seq := NULL;
        ELSIF e.event_type IN ('retracted', 'redacted') THEN
            e := turnlog.upgrade_hiding(e);
        ELSIF e.event_type = 'rewound' THEN
            e.covers := turnlog.whole_turns(e.turn_no, e.last_turn) - head.hidden;
            e.last_turn := NULL;
            head.hidden := head.hidden + e.covers;
        ELSIF e.event_type = 'compacted' THEN
            SELECT o.* INTO old FROM turnlog.old_stamps o WHERE o.task_id = task AND o.seq = e.seq;
            SELECT turnlog.whole_turns(1, e.last_turn) - coalesce(range_agg(turnlog.whole_turns(n, n)), '{}')
            INTO e.covers FROM unnest(old.exposed) AS n;
        ELSIF e.ending = 'failed' OR e.event_type = 'delta' AND e.target_seq = e.seq AND e.row_position IS NOT NULL THEN
            e.step := turnlog.position_of(e.turn_no, e.seq);
        END IF;
        -- Only what prune removes keeps a digest. upgrade_redactions takes it from those that were redacted.
        IF (e.scrubbed AND (e.event_type = 'delta' OR e.event_type LIKE 'trace.%')) IS NOT TRUE THEN
            e.digest := NULL;
        END IF;
        e.created_at := turnlog.upgrade_time(e.created_at);
        e.due_at := turnlog.upgrade_time(e.due_at);
        UPDATE turnlog.trace_events l
        SET (created_at, message_type, answers, reused, row_position, row_status, due_at, target_seq, last_turn, digest,
             step, continues, reused_items, covers, seen, wire, plain, signed, bytes, media, gist) =
            (e.created_at, e.message_type, e.answers, e.reused, e.row_position, e.row_status, e.due_at, e.target_seq,
             e.last_turn, e.digest, e.step, e.continues, e.reused_items, e.covers, e.seen, e.wire, e.plain, e.signed,
             e.bytes, e.media, e.gist)
        WHERE l.task_id = task AND l.seq = e.seq;
        IF e.message_type IS NOT NULL THEN
            head.message_types := turnlog.with_new(head.message_types, e.message_type);
        END IF;
        last := ROW(e.seq, e.step, e.role, e.continues);
    END LOOP;
END
$$;

-- The next three read the new projections, and return whether they changed the log.

-- A stream whose worker was lost is interrupted by the next question, if its turn has no lease, or by a rewind.
CREATE FUNCTION turnlog.upgrade_streams(task text) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    stream record;
    turn turnlog.turns;
    last_delta int;
    ender int;
    changed boolean := false;
BEGIN
    FOR stream IN SELECT t.position, t.seq FROM turnlog.transcript t WHERE t.task_id = task AND t.status = 'streaming'
    LOOP
        turn := turnlog.turn_at(task, turnlog.turn_of(stream.position));
        SELECT d.seq INTO last_delta FROM turnlog.trace_events d
        WHERE d.task_id = task AND d.target_seq BETWEEN stream.seq AND stream.seq
        ORDER BY d.target_seq DESC, d.seq DESC LIMIT 1;
        SELECT l.seq INTO ender FROM turnlog.trace_events l
        WHERE l.task_id = task AND l.seq > last_delta AND l.row_position IS NULL
          AND (l.role = 'user' AND turn.delivery_status IS NULL
               OR l.event_type = 'rewound' AND stream.position <@ l.covers)
        ORDER BY l.seq LIMIT 1;
        -- One that has gone on after the next question still has its worker.
        CONTINUE WHEN ender IS NULL OR (turnlog.event_at(task, ender)).turn_no > turn.turn_no + 1;
        UPDATE turnlog.trace_events l SET row_position = stream.position, row_status = 'interrupted'
        WHERE l.task_id = task AND l.seq = ender;
        changed := true;
    END LOOP;
    RETURN changed;
END
$$;

-- Each redaction takes what it would take today: what was stored before it, or made from the log before it.
CREATE FUNCTION turnlog.upgrade_redactions(task text) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    redaction turnlog.trace_events;
    target turnlog.trace_events;
    copy turnlog.trace_events;
    copies int[];
    digests int[];
    at_seq int;
    ends_summary boolean;
BEGIN
    FOR redaction IN
        SELECT l.* FROM turnlog.trace_events l WHERE l.task_id = task AND l.event_type = 'redacted' ORDER BY l.seq
    LOOP
        target := turnlog.event_at(task, coalesce((redaction.data ->> 'seq')::int, redaction.target_seq));
        CONTINUE WHEN target.scrubbed IS NULL; -- a fork has the redaction of a trace, and not the trace
        SELECT * INTO copies, digests FROM turnlog.copies_of(target);
        digests := ARRAY(SELECT seq FROM unnest(digests) AS seq WHERE seq < redaction.seq);
        PERFORM turnlog.cut_digests(task, digests);
        ends_summary := digests <> '{}';
        FOREACH at_seq IN ARRAY copies LOOP
            copy := turnlog.event_at(task, at_seq);
            CONTINUE WHEN redaction.seq < least(at_seq, CASE WHEN copy.event_type = 'compacted'
                THEN turnlog.whole_number(turnlog.readable(copy.data), 'through_seq') END);
            ends_summary := ends_summary OR copy.event_type = 'compacted';
            PERFORM turnlog.scrub(task, ARRAY[at_seq], keep_digest => false);
        END LOOP;
        IF ends_summary THEN
            UPDATE turnlog.trace_events l SET covers = turnlog.every_position()
            WHERE l.task_id = task AND l.seq = redaction.seq;
        END IF;
    END LOOP;
    RETURN redaction.seq IS NOT NULL;
END
$$;

-- A fork loses the payload of what was hidden already when it was made.
CREATE FUNCTION turnlog.upgrade_fork(task text) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    copied_through int := (SELECT max(l.seq) FROM turnlog.trace_events l WHERE l.task_id = task AND l.copied);
    unseen int4multirange := turnlog.unseen_events(task);
    hidden int[] := ARRAY(
        SELECT l.seq FROM turnlog.trace_events l
        LEFT JOIN turnlog.transcript t ON t.task_id = l.task_id AND t.position = l.row_position
        WHERE l.task_id = task AND l.copied AND l.seq <@ unseen
          AND (l.event_type = 'delta' AND turnlog.is_visible(t.status)) IS NOT TRUE
          AND coalesce(t.message_seq, l.target_seq, l.seq) NOT IN (
            SELECT r.seq FROM turnlog.repairs r
            WHERE r.task_id = task AND turnlog.hides(r.reason) AND r.since > copied_through));
BEGIN
    RETURN turnlog.scrub(task, hidden, keep_digest => false) > 0;
END
$$;

CREATE FUNCTION turnlog.upgrade_task(task text) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    before turnlog.task_heads;
    has record;
    changed boolean := false;
BEGIN
    SELECT h.* INTO before FROM turnlog.task_heads h WHERE h.task_id = task;
    IF before.erased THEN
        PERFORM turnlog.erase(task); -- in case its last batches are still to run
        PERFORM turnlog.rebuild(task);
        RETURN;
    END IF;
    PERFORM turnlog.upgrade_stamps(task);
    PERFORM turnlog.rebuild(task);

    SELECT bool_or(l.event_type = 'delta') AS streams, bool_or(l.event_type = 'redacted') AS redactions,
           bool_or(l.copied) AS copies
    INTO has FROM turnlog.trace_events l WHERE l.task_id = task;
    changed := CASE WHEN has.streams THEN turnlog.upgrade_streams(task) ELSE false END;
    changed := CASE WHEN has.redactions THEN turnlog.upgrade_redactions(task) ELSE false END OR changed;
    changed := CASE WHEN has.copies THEN turnlog.upgrade_fork(task) ELSE false END OR changed;
    IF changed THEN
        PERFORM turnlog.rebuild(task);
    END IF;

    -- If the model now gets another summary, or none, no thinking so far was signed over what it will be sent.
    IF before.summaries_seq IS NOT NULL
       AND (SELECT (h.summaries[1]).seq FROM turnlog.task_heads h WHERE h.task_id = task)
           IS DISTINCT FROM (SELECT o.seq FROM turnlog.old_stamps o WHERE o.task_id = task AND o.was_in_force) THEN
        UPDATE turnlog.trace_events l SET seen = '{"seq":-1,"gate":0}' WHERE l.task_id = task AND l.signed;
    END IF;
END
$$;

-- The statistics know nothing of the new columns, so the plans are pinned as in sql/access/planner.sql.
DO $$
DECLARE
    task text;
BEGIN
    EXECUTE format('ALTER FUNCTION turnlog.upgrade_task SET plan_cache_mode = %s SET enable_seqscan = off '
                   'SET enable_bitmapscan = off SET jit = off SET random_page_cost = 100',
        CASE WHEN current_setting('turnlog_upgrade.distributed')::boolean THEN 'auto' ELSE 'force_generic_plan' END);
    FOR task IN SELECT * FROM turnlog.task_ids() LOOP
        PERFORM turnlog.upgrade_task(task);
    END LOOP;
END
$$;

DROP FUNCTION turnlog.upgrade_task, turnlog.upgrade_fork, turnlog.upgrade_redactions, turnlog.upgrade_streams,
    turnlog.upgrade_stamps, turnlog.upgrade_time, turnlog.upgrade_hiding, turnlog.upgrade_item_ids,
    turnlog.upgrade_input, turnlog.upgrade_reply;
DROP TABLE turnlog.old_stamps;

-- migrations/steps/publish.sql
-- A publication that has the whole transcript gets the new tables too, since a replica cannot be read without them.
DO $$
DECLARE
    publication record;
    tables text := (
        SELECT string_agg(oid::regclass::text, ', ' ORDER BY relname) FROM pg_class
        WHERE relnamespace = 'turnlog'::regnamespace AND relkind = 'r'
          AND oid <> ALL (current_setting('turnlog_upgrade.existing')::oid[]));
    command text;
BEGIN
    FOR publication IN
        SELECT p.pubname, pg_has_role(p.pubowner, 'USAGE') AND r.prqual IS NULL AS may_add
        FROM pg_publication p JOIN pg_publication_rel r ON r.prpubid = p.oid
        WHERE r.prrelid = 'turnlog.transcript'::regclass AND tables IS NOT NULL
    LOOP
        command := format('ALTER PUBLICATION %I ADD TABLE %s', publication.pubname, tables);
        IF publication.may_add THEN
            EXECUTE command;
        ELSE
            RAISE WARNING 'publication % lacks turnlog''s new tables', publication.pubname
                USING HINT = format('As its owner, and with any row filter that it needs, run: %s', command);
        END IF;
    END LOOP;
END
$$;

-- migrations/steps/hand_over.sql
-- Functions and views run with their owner's rights. So whoever migrates, what is new belongs to the log's owner.
DO $$
DECLARE
    owner regrole := (SELECT relowner FROM pg_class WHERE oid = 'turnlog.trace_events'::regclass);
    command text;
BEGIN
    IF pg_get_userbyid(owner) = current_user THEN
        RETURN;
    END IF;
    FOREACH command IN ARRAY ARRAY(
        SELECT format('ALTER %s %s OWNER TO %s', o.type, o.identity, owner)
        FROM pg_depend d, pg_identify_object(d.classid, d.objid, 0) o
        WHERE d.refclassid = 'pg_namespace'::regclass AND d.refobjid = 'turnlog'::regnamespace
          AND d.objid <> ALL (current_setting('turnlog_upgrade.existing')::oid[]))
    LOOP
        EXECUTE command;
    END LOOP;
END
$$;

-- migrations/steps/reattach.sql
-- Each trigger is on or off as it was: notify, and a DBA's own.
DO $$
DECLARE
    command text;
BEGIN
    FOREACH command IN ARRAY ARRAY(
        SELECT format('ALTER TABLE %s %s TRIGGER %I', old.relation, CASE old.enabled
            WHEN 'O' THEN 'ENABLE' WHEN 'D' THEN 'DISABLE' WHEN 'R' THEN 'ENABLE REPLICA' ELSE 'ENABLE ALWAYS' END,
            old.name)
        FROM json_to_recordset(current_setting('turnlog_upgrade.triggers')::json)
            AS old (relation text, name name, enabled "char")
        JOIN pg_trigger t ON t.tgrelid = to_regclass(old.relation) AND t.tgname = old.name
        WHERE t.tgenabled <> old.enabled)
    LOOP
        EXECUTE command;
    END LOOP;
END
$$;

-- The application's views get their queries back, which now bind to the new functions.
DO $$
DECLARE
    views text[] := current_setting('turnlog_upgrade.views');
BEGIN
    FOR n IN 1 .. coalesce(array_length(views, 1), 0) LOOP
        BEGIN
            EXECUTE format('CREATE OR REPLACE VIEW %s %s', views[n][1], views[n][2]);
        EXCEPTION WHEN syntax_error_or_access_rule_violation THEN
            RAISE 'the upgrade cannot keep view %: %', views[n][1], SQLERRM
                USING HINT = 'Drop it, migrate, and create it again.';
        END;
    END LOOP;
END
$$;

-- migrations/steps/check_kept.sql
-- What a DBA had added to the tables is still there. A table that is no more has only left its publications.
DO $$
DECLARE
    lost text;
BEGIN
    SELECT string_agg(a.object, ', ' ORDER BY a.object) INTO lost
    FROM json_to_recordset(current_setting('turnlog_upgrade.additions')::json)
        AS a (object text, classid oid, objid oid, part int, relation text)
    WHERE pg_describe_object(a.classid, a.objid, a.part) IS NULL
      AND (a.classid <> 'pg_publication_rel'::regclass OR to_regclass(a.relation) IS NOT NULL);
    IF lost IS NOT NULL THEN
        RAISE 'the upgrade changes turnlog''s tables, and cannot keep: %', lost
            USING HINT = 'Drop each of these, and migrate again.';
    END IF;
END
$$;
