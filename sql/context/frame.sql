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
    past_streams bigint[],       -- if so: the steps of the streams that were unfinished then
    standing     int8multirange, -- the positions of the turns that were not rewound, up to the claimed one
    summarised   int8multirange, -- the positions that a summary stands for
    shown        int8multirange, -- the positions whose steps are read
    cut          turnlog.cut,    -- NULL if nothing has been cut
    cleared      int8multirange, -- the positions whose results and media give way
    holds_from   bigint,         -- every read since this step was the last has had the same cut. 0 with no cut
    asked        turnlog.asked,
    is_exact     boolean,        -- false if it is a guess at what a reply was made from
    is_fitted    boolean,        -- its cut is one that a reply has kept, so no limit or budget may add to it
    media_cost   int,            -- in a request of revision 0002: the bytes that an image or a file counted as
    keeps_parts  boolean,        -- every step is rendered, and each piece has its parts; see explain_request.sql
    summary_seq  int,            -- the event whose summary is sent
    configured_seq int,          -- the event whose instructions and tools are sent
    changed_seq  int,            -- the event that last changed what comes before the turns
    marks        jsonb,          -- by seq, the lifetimes of the cache marks that a message keeps
    gates        bigint[],       -- see gate_states
    is_mixed     boolean,        -- the task has messages that this format cannot take as stored
    has_media    boolean,        -- the task has images or files, or may have
    has_signed   boolean,        -- the task has signed reasoning or a digest; see signed_reasoning.sql
    outdated     turnlog.outdated_digest[], -- see digests.sql
    at_start     boolean,        -- nothing comes before shown: not in what the caller holds, nor in what is measured
    at_end       boolean,        -- nothing comes after it

    -- Under a budget.
    bytes_per_token real,        -- see sizes.sql
    rates        turnlog.rates,  -- NULL if the caller has fixed bytes_per_token
    plan         turnlog.plan,   -- what the next read may start from
    estimate     turnlog.measure, -- of all that the request shows,
    tokens       int             -- and the same in tokens
);

-- The summary stands between turn 0 and turn 1.
CREATE FUNCTION turnlog._summary_step() RETURNS bigint
LANGUAGE sql IMMUTABLE
RETURN turnlog._position_of(1) - 1;

-- The default for reading: the format of the last reply or, before there is one, of the last message.
CREATE FUNCTION turnlog._usual_format(head turnlog.task_heads) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    format text := head.reply_format;
BEGIN
    IF format IS NULL THEN
        SELECT e.format INTO format FROM turnlog.trace_events e
        WHERE e.task_id = head.task_id AND e.role IS NOT NULL ORDER BY e.seq DESC LIMIT 1;
    END IF;
    RETURN CASE WHEN (turnlog._traits(format)).list_key IS NULL THEN turnlog._default_format() ELSE format END;
END
$$;

-- unfinished_streams as it was at some event. The transcript knows only what has become of each stream since.
CREATE FUNCTION turnlog._unfinished_streams_at(task text, at_seq int) RETURNS bigint[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(
        SELECT l.row_position FROM turnlog.trace_events l
        WHERE l.task_id = task AND l.seq <= at_seq AND l.row_status IS NOT NULL
        GROUP BY l.row_position
        HAVING bool_or(l.event_type = 'delta') AND bool_or(l.role = 'assistant') IS NOT TRUE
           AND (array_agg(l.row_status ORDER BY l.seq DESC))[1] <> 'blank');
END
$$;

-- All of a conversation: up to the claimed turn, less what is rewound or summarised.
CREATE FUNCTION turnlog._whole_frame(head turnlog.task_heads, format text, at_seq int) RETURNS turnlog.frame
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
        head := turnlog._head_at(head, at_seq);
        f.past_streams := CASE WHEN head.has_streams THEN turnlog._unfinished_streams_at(f.task_id, at_seq)
                               ELSE '{}' END;
        -- With no claim then, the frame ends with the last turn that had been opened.
        head.live_turn := coalesce(head.live_turn, (
            SELECT max(t.turn_no) FROM turnlog.turns t WHERE t.task_id = f.task_id AND t.seq <= at_seq));
    END IF;
    f.format := coalesce(format, turnlog._usual_format(head));
    f.rules := turnlog._traits(f.format);
    IF (f.rules).list_key IS NULL THEN
        PERFORM turnlog._refuse_format(f.format, to_write => true);
    END IF;
    f.standing := CASE WHEN head.live_turn IS NULL THEN turnlog._every_position()
                       ELSE turnlog._whole_turns(0, head.live_turn) END - coalesce(head.hidden, '{}');
    f.summarised := coalesce((head.summaries[1]).covers, '{}');
    f.shown := f.standing - f.summarised;
    f.holds_from := 0;
    f.summary_seq := (head.summaries[1]).seq;
    f.configured_seq := head.configured_seq;
    f.changed_seq := greatest(head.summaries_seq, head.configured_seq);
    f.gates := turnlog._gate_states(coalesce(head.message_types, '{}'));
    f.is_mixed := NOT head.formats <@ ARRAY[f.format, CASE WHEN (f.rules).takes_plain THEN 'plain' END];
    f.has_signed := head.has_signed;
    f.has_media := head.has_media IS NOT FALSE;
    f.is_exact := true;
    f.at_start := true;
    f.at_end := true;
    RETURN f;
END
$$;

-- Applies a cut on top of the frame's own: first a window's, then that of the limits, then a budget's.
CREATE FUNCTION turnlog._with_cut(f turnlog.frame, cut turnlog.cut) RETURNS turnlog.frame
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    question int8multirange := turnlog._question_steps(cut.question);
BEGIN
    cut.first_step := greatest(cut.first_step, (f.cut).first_step);
    IF cut.media_until IS NULL THEN
        cut.media_until := (f.cut).media_until;
        cut.media_dropped := (f.cut).media_dropped;
        cut.media_since := (f.cut).media_since;
    END IF;
    f.shown := f.shown - (turnlog._positions(turnlog._position_of(1), coalesce(cut.first_step, 0)) - question);
    f.cleared := turnlog._positions(turnlog._position_of(1), coalesce(cut.cleared_until, 0)) - question;
    f.cut := cut;
    RETURN f;
END
$$;

-- The summary's step, if a frame has it.
CREATE FUNCTION turnlog._summary_span(f turnlog.frame) RETURNS int8multirange
LANGUAGE sql IMMUTABLE
RETURN CASE WHEN (f).at_start AND (f).summary_seq IS NOT NULL
            THEN turnlog._positions(turnlog._summary_step(), turnlog._summary_step() + 1) ELSE '{}' END;
