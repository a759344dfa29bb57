-- What a task's own replies say of its model's tokenizer. A reply that was made under a budget keeps its request's
-- estimate, by kind, in seen, and reports the true count. The rates are fitted to a few such pairs.

CREATE TYPE turnlog.lesson AS (
    model     text,
    estimated turnlog.mix,
    reported  bigint,
    excess    bigint -- by how much the report is above the estimate that its request was sent with, or 0
);

-- Before any report. The surplus is a margin for the difference between one text and another of its kind.
CREATE FUNCTION turnlog._first_rates() RETURNS turnlog.rates
LANGUAGE sql IMMUTABLE
RETURN ROW(1.06, 1.06, 1.06, 1.06, 1.06, 1.06)::turnlog.rates;

-- NULL if the reply reports no input, or so much that it must count more than its request: a provider's own searches.
CREATE FUNCTION turnlog._lesson_of(task text, seq int) RETURNS turnlog.lesson
LANGUAGE plpgsql STABLE AS $$
DECLARE
    e turnlog.trace_events := turnlog._event_at(task, seq);
    report turnlog.usage_report := turnlog._report_of(e.format, e.data, e.meta);
    estimated turnlog.mix := json_populate_record(NULL::turnlog.mix, e.seen -> 'mix');
    reported bigint := CASE WHEN report.usage IS NOT NULL THEN
        (turnlog._counts_of(report.usage, e.format, turnlog._mentions_usage(e.meta) IS TRUE)).input_tokens END;
BEGIN
    RETURN CASE WHEN reported BETWEEN 1 AND turnlog._tokens_at(estimated, ROW(3, 3, 3, 3, 20, 3)::turnlog.rates)
                THEN ROW(coalesce(report.model, ''), estimated, reported,
                         greatest(reported - (e.seen ->> 'tokens')::int, 0))::turnlog.lesson END;
END
$$;

CREATE FUNCTION turnlog._may_have_lesson(role text, data json, meta json, seen json, wanted text) RETURNS boolean
LANGUAGE sql STABLE
RETURN CASE WHEN role = 'assistant' AND seen ->> 'format' = wanted AND seen -> 'mix' IS NOT NULL
            THEN turnlog._mentions_usage(data) OR turnlog._mentions_usage(meta) END;

-- The last so many replies that may have a lesson, among the last 512 events of a span. nth counts from the newest.
CREATE FUNCTION turnlog._reporting_replies(f turnlog.frame, first bigint, past_last bigint, most int)
RETURNS TABLE (nth bigint, seq int)
LANGUAGE plpgsql STABLE AS $$
DECLARE
    task text := f.task_id;
    up_to int := f.seq;
    wanted text := f.format;
BEGIN
    RETURN QUERY
    SELECT row_number() OVER (), e.seq FROM (
        SELECT l.seq, l.role, l.data, l.meta, l.seen FROM turnlog.trace_events l
        WHERE l.task_id = task AND l.step >= first AND l.step < past_last AND turnlog._was_there(l.seq, up_to)
        ORDER BY l.step DESC, l.seq DESC LIMIT 512) e
    WHERE turnlog._may_have_lesson(e.role, e.data, e.meta, e.seen, wanted)
    LIMIT most;
END
$$;

-- The model that last reported a count, and so is taken to read next. '' if it has no name, NULL if there is none.
CREATE FUNCTION turnlog._reporting_model(f turnlog.frame) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    task text := f.task_id;
BEGIN
    IF NOT EXISTS (SELECT FROM turnlog.usage_reports u WHERE u.task_id = task) THEN
        RETURN NULL;
    END IF;
    RETURN (SELECT l.model FROM turnlog._reporting_replies(f, 0, upper(f.standing), 4) r,
        turnlog._lesson_of(task, r.seq) l
            WHERE l.model IS NOT NULL LIMIT 1);
END
$$;

-- The last step after a plan's anchor whose reply reported more than was estimated. NULL if there is none.
CREATE FUNCTION turnlog._last_excess(f turnlog.frame, plan turnlog.plan) RETURNS bigint
LANGUAGE plpgsql STABLE AS $$
DECLARE
    task text := f.task_id;
    reply record;
BEGIN
    FOR reply IN
        SELECT e.step, e.seq FROM turnlog.trace_events e
        WHERE e.task_id = task AND e.step > plan.anchor AND e.step < upper(f.shown)
          AND CASE WHEN e.seq > coalesce(plan.heard, 0) AND e.seq <= f.seq AND e.step <@ f.shown
                   THEN turnlog._may_have_lesson(e.role, e.data, e.meta, e.seen, f.format) END
        ORDER BY e.step DESC
    LOOP
        IF (turnlog._lesson_of(task, reply.seq)).excess > 0 THEN
            RETURN reply.step;
        END IF;
    END LOOP;
    RETURN NULL;
END
$$;

-- A model's lessons for an anchor, oldest first: the last before it, the 2nd last, the 4th, the 8th and so on, whose
-- mixes differ enough to tell the kinds apart. Later ones would move the cut, so only a model's very first counts.
CREATE FUNCTION turnlog._lessons(f turnlog.frame, anchor bigint, of_model text) RETURNS turnlog.lesson[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    task text := f.task_id;
    lessons turnlog.lesson[];
BEGIN
    SELECT array_agg(l ORDER BY r.nth DESC) INTO lessons
    FROM turnlog._reporting_replies(f, 0, anchor + 1, NULL) r, turnlog._lesson_of(task, r.seq) l
    WHERE r.nth & (r.nth - 1) = 0 AND l.model = of_model;
    RETURN coalesce(lessons, ARRAY(
        SELECT l FROM (SELECT * FROM turnlog._reporting_replies(f, anchor + 1, upper(f.standing), NULL) a
                       ORDER BY a.nth DESC OFFSET 0) r, turnlog._lesson_of(task, r.seq) l
        WHERE l.model = of_model LIMIT 1));
END
$$;

-- A Kalman filter over the six kinds. A report's surprise goes to the kinds that its request had much of and that are
-- still in doubt, so one about prose says nothing of Chinese. A report above the margin shows that the text has changed:
-- all kinds are in doubt again, and it is believed in full.
CREATE FUNCTION turnlog._fitted_rates(lessons turnlog.lesson[]) RETURNS turnlog.rates
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    margin CONSTANT real := (turnlog._first_rates()).words;
    doubt CONSTANT float8[] := '{0.02, 0.09, 0.25, 0.25, 0.5, 0.2}'; -- the variance of each rate among models
    lowest CONSTANT float8[] := '{0.7, 0.3, 0.15, 0.15, 0.2, 0.1}';
    rate float8[] := '{1, 1, 1, 1, 1, 1}';
    covariance float8[] := array_fill(0, '{6, 6}');
    lesson turnlog.lesson;
    amount float8[];
    gain float8[];
    expected float8;
    has_changed boolean;
    variance float8;
BEGIN
    FOR i IN 1..6 LOOP
        covariance[i][i] := doubt[i];
    END LOOP;
    FOR n IN 1..cardinality(lessons) LOOP
        lesson := lessons[n];
        amount := ARRAY[(lesson.estimated).words, (lesson.estimated).digits, (lesson.estimated).wide,
                        (lesson.estimated).rare, (lesson.estimated).opaque, (lesson.estimated).markup];
        IF n > 1 AND n = cardinality(lessons) THEN -- the next request may hold more of the text that caused an excess
            lesson.reported := lesson.reported + least(lesson.excess, lesson.reported / 4);
        END IF;
        expected := rate[1] * amount[1] + rate[2] * amount[2] + rate[3] * amount[3]
                  + rate[4] * amount[4] + rate[5] * amount[5] + rate[6] * amount[6];
        has_changed := lesson.reported > margin * expected;
        variance := (50 + CASE WHEN has_changed THEN 0 ELSE 0.02 * lesson.reported END) ^ 2; -- a template, and chance
        FOR i IN 1..6 LOOP
            -- Text always changes a little, so old lessons fade.
            covariance[i][i] := covariance[i][i] + CASE WHEN has_changed THEN doubt[i] ELSE doubt[i] / 100 END;
            gain[i] := covariance[i][1] * amount[1] + covariance[i][2] * amount[2] + covariance[i][3] * amount[3]
                     + covariance[i][4] * amount[4] + covariance[i][5] * amount[5] + covariance[i][6] * amount[6];
            variance := variance + gain[i] * amount[i];
        END LOOP;
        FOR i IN 1..6 LOOP
            rate[i] := rate[i] + gain[i] * (lesson.reported - expected) / variance;
            FOR j IN 1..6 LOOP
                covariance[i][j] := covariance[i][j] - gain[i] * gain[j] / variance;
            END LOOP;
        END LOOP;
    END LOOP;
    FOR i IN 1..6 LOOP
        rate[i] := round(100 * margin * greatest(rate[i], lowest[i])) / 100;
    END LOOP;
    RETURN ROW(rate[1], rate[2], rate[3], rate[4], rate[5], rate[6])::turnlog.rates;
END
$$;
