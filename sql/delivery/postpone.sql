-- A postponed turn is pending and has no due_at until its timer fires. It keeps its place, so later turns wait too.

-- How often in a row a turn has been postponed for a reason. A message, or a retry, starts the count again.
CREATE FUNCTION turnlog._failed_tries(turn turnlog.turns) RETURNS int
LANGUAGE plpgsql STABLE AS $$
DECLARE
    task text := turn.task_id;
    since int := greatest((turnlog._last_message(task, turn.turn_no)).seq, turn.retried_seq);
BEGIN
    RETURN (SELECT count(*) FROM turnlog.trace_events e
            WHERE e.task_id = task AND e.seq > since AND e.turn_no = turn.turn_no AND CASE
                WHEN e.event_type = 'delivery_postponed' THEN turnlog._readable(e.data) ->> 'reason' IS NOT NULL END);
END
$$;

-- With no delay given, it doubles from a second to a minute, and varies so that turns do not all come back at once.
CREATE FUNCTION turnlog._admit_postponement(e turnlog.trace_events, turn turnlog.turns) RETURNS turnlog.trace_events
LANGUAGE plpgsql AS $$
DECLARE
    data json := turnlog._readable(e.data);
    given timestamptz := turnlog._time_after(data, 'delay');
    tries int := turnlog._failed_tries(turn) + 1;
BEGIN
    IF turnlog._lacks_question(turn) THEN
        RETURN turnlog._end_turn(e, turn, 'cancelled');
    ELSIF data ->> 'reason' IS NOT NULL AND (turn.delivery_status = 'dispatched' -- another try would repeat its effects
          OR tries >= coalesce(turnlog._whole_number(data, 'max_tries'), 10)) THEN
        RETURN turnlog._end_turn(e, turn, 'failed');
    END IF;
    e.delivery := 'pending';
    e.timer_at := coalesce(given, clock_timestamp() + make_interval(
        secs => least(2 ^ least(tries - 1, 6), 60) * (0.75 + random() / 2)));
    RETURN turnlog._settle_stream(e, e.turn_no, 'streaming', 'discarded');
END
$$;

-- An attempt ends with its postponement, so the attempt is the retry key.
CREATE FUNCTION turnlog.postpone(
    task_id text, turn_id text, attempt int, delay interval DEFAULT NULL, reason text DEFAULT NULL,
    max_tries int DEFAULT NULL, tenant text DEFAULT NULL
) RETURNS turnlog.receipt
LANGUAGE sql
RETURN turnlog.append_event(task_id, 'delivery_postponed',
    json_build_object('delay', extract(epoch FROM delay), 'step', 'model', 'reason', reason, 'max_tries', max_tries),
    turn_id, 'turnlog.postpone:' || attempt::text, attempt, tenant => tenant);

COMMENT ON FUNCTION turnlog.postpone IS
    'Frees the worker, and makes the turn claimable again after the delay. '
    'With a reason it is a failed try: the delay grows by itself, and the turn fails at max_tries in a row.';
