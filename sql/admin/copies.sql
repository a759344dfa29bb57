-- Where else in its task the text of an event may be. Each of these reads the task once, however many copies there are.

-- The same message in the other versions of its turn: a question that was asked again, or what led in to it.
-- And anywhere in the task, if the meta of one of them says that it is repeated.
CREATE FUNCTION turnlog._repeats_of(message turnlog.trace_events) RETURNS int[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    task text := message.task_id;
    place int := (turnlog._turn_at(task, message.turn_no)).follows;
BEGIN
    RETURN ARRAY(
        SELECT same.seq FROM (
            SELECT e.seq, t.follows = place AND e.turn_no <> message.turn_no AND e.seq <= t.seq AS is_version,
                   bool_or(turnlog._readable(e.meta) ->> 'repeated' = 'true') OVER () AS is_repeated
            FROM turnlog.trace_events e
            LEFT JOIN LATERAL (SELECT t.follows, t.seq FROM turnlog.turns t
                               WHERE t.task_id = e.task_id AND t.turn_no = e.turn_no ORDER BY t.turn_no) t ON true
            WHERE e.task_id = task AND e.role = message.role AND e.scrubbed IS NULL
              AND e.data::text = message.data::text
        ) AS same WHERE same.seq <> message.seq AND (same.is_version OR same.is_repeated) ORDER BY same.seq);
END
$$;

-- An event, the reply that holds the reasoning which it streamed, and the messages that repeat or tell of either.
CREATE FUNCTION turnlog._with_repeats(target turnlog.trace_events) RETURNS int[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    task text := target.task_id;
    reply int := (SELECT s.superseded_by FROM turnlog._reasoning_sources s
                  WHERE s.task_id = task AND s.from_seq = target.target_seq AND s.seq = target.target_seq);
BEGIN
    RETURN target.seq || turnlog._repeats_of(target) || turnlog._tellings_of(target)
        || CASE WHEN reply IS NOT NULL THEN reply || turnlog._repeats_of(turnlog._event_at(task, reply)) END;
END
$$;

-- What a redaction has to look for.
CREATE TYPE turnlog.redaction AS (
    seqs     int[],          -- the events, and the messages that completed their streams
    lines    int8multirange, -- their rows in the transcript
    streamed int8multirange, -- the turns in whose deltas they may be
    turn_ids text[],         -- the turns of those that a view has shown
    texts    text[],         -- as JSON strings
    words    text[],         -- see words_of
    since    int             -- when the first of them could reach a context; NULL if none could
);

CREATE FUNCTION turnlog._redaction_of(task text, targets int[]) RETURNS turnlog.redaction
LANGUAGE plpgsql STABLE AS $$
DECLARE
    sought turnlog.redaction := ROW(targets, '{}', '{}', '{}', '{}', '{}', NULL)::turnlog.redaction;
    at_seq int;
    target turnlog.trace_events;
    line turnlog._lines;
    message turnlog.trace_events;
BEGIN
    FOREACH at_seq IN ARRAY targets LOOP
        target := turnlog._event_at(task, at_seq);
        line := turnlog._line_of(target);
        message := turnlog._event_at(task, coalesce(line.message_seq, at_seq));
        sought.seqs := sought.seqs || message.seq;
        IF line.position IS NOT NULL THEN
            sought.lines := sought.lines + int8multirange(turnlog._only_step(line.position));
        END IF;
        IF message.role = 'assistant' OR target.event_type = 'delta' THEN
            sought.streamed := sought.streamed + turnlog._whole_turns(target.turn_no, target.turn_no);
        END IF;
        IF coalesce(message.step, line.position) IS NOT NULL THEN
            sought.turn_ids := sought.turn_ids || target.turn_id::text;
            sought.texts := turnlog._with_new(sought.texts,
                to_json(nullif((turnlog._reading_of(message)).text, ''))::text);
        ELSIF target.event_type NOT IN ('compacted', 'configured') THEN
            CONTINUE;
        END IF;
        sought.words := ARRAY(SELECT DISTINCT unnest(sought.words || turnlog._words_of(message) || line.content));
        sought.since := least(sought.since, line.seq, at_seq);
    END LOOP;
    RETURN sought;
END
$$;

-- A reply's text is in its turn's deltas, but for those that another partial reply is made of. Any message's is in an
-- adopted turn's source rows, in a trace, record, failure or scheduled note that quotes it, in its annotations, and in
-- every summary and snapshot that was saved after the first of these.
CREATE FUNCTION turnlog._copies_of(task text, sought turnlog.redaction) RETURNS int[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    kept bigint[] := ARRAY(
        SELECT t.position FROM turnlog.transcript t
        WHERE t.task_id = task AND t.position <@ (sought.streamed - sought.lines)
          AND t.message_seq IS NULL AND turnlog._is_visible(t.status));
    copies int[] := sought.seqs || ARRAY(
        SELECT e.seq FROM turnlog.trace_events e
        WHERE e.task_id = task AND CASE
            WHEN e.event_type = 'delta'
                THEN turnlog._position_of(e.turn_no) <@ sought.streamed AND (e.row_position = ANY (kept)) IS NOT TRUE
            WHEN e.event_type = 'annotated' THEN e.row_position <@ sought.lines
            WHEN e.event_type IN ('turn_failed', 'delivery_postponed', 'wake_scheduled')
                THEN turnlog._repeats(turnlog._strings_in(e.data::text), sought.words, may_be_extract => false)
            WHEN e.event_type LIKE 'trace.%'
                THEN e.event_type LIKE 'trace.xagent.%' AND e.turn_id = ANY (sought.turn_ids)
                     OR EXISTS (SELECT FROM unnest(sought.texts) AS quoted WHERE strpos(e.data::text, quoted) > 0) END);
    since int;
BEGIN
    IF sought.since IS NULL THEN
        RETURN copies;
    END IF;
    since := (SELECT min(e.seq) FROM turnlog.trace_events e
              WHERE e.task_id = task AND e.seq = ANY (copies) AND e.event_type NOT LIKE 'trace.%');
    copies := copies || turnlog._records_quoting(task, sought.words); -- by itself, or Citus would run it on a worker
    RETURN copies || ARRAY(
        SELECT e.seq FROM turnlog.trace_events e
        WHERE e.task_id = task AND e.seq > since AND (e.event_type IN ('snapshot', 'compacted')
            OR e.event_type = 'record' AND turnlog._readable(e.meta) ->> 'summary' = 'true'));
END
$$;
