CREATE FUNCTION turnlog._is_live(delivery_status text) RETURNS boolean
LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN delivery_status IN ('claimed', 'dispatched');

CREATE FUNCTION turnlog._refuse_attempt(turn turnlog.turns, attempt int) RETURNS void
LANGUAGE plpgsql STABLE AS $$
BEGIN
    PERFORM turnlog._refuse('stale_attempt', format('turn %s of task %s %s', turn.turn_id, turn.task_id, CASE
        WHEN attempt IS NULL THEN 'was submitted: claim it, and pass the attempt that claim returns'
        WHEN attempt = turn.attempt
            THEN format('is %s, and the lease of attempt %s is over', turn.delivery_status, attempt)
        ELSE format('is not held by attempt %s', attempt) END));
END
$$;

CREATE FUNCTION turnlog._refuse_ended(turn turnlog.turns) RETURNS void
LANGUAGE sql STABLE
RETURN turnlog._refuse('turn_ended', format(
    'turn %s of task %s has ended: %s', (turn).turn_id, (turn).task_id, coalesce((turn).ending, 'it was rewound')));

CREATE FUNCTION turnlog._require_submitted(turn turnlog.turns) RETURNS void
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF turn.delivery_status IS NULL THEN
        PERFORM turnlog._refuse('wrong_state',
            format('turn %s of task %s was not submitted', turn.turn_id, turn.task_id));
    END IF;
END
$$;

-- A worker may write to a turn that has not ended. If the turn was submitted, it must hold the lease.
CREATE FUNCTION turnlog._is_closed_to(attempt int, holder int, delivery_status text, due_at timestamptz, ending text)
RETURNS boolean
LANGUAGE sql
RETURN ending IS NOT NULL OR attempt IS DISTINCT FROM holder
    OR delivery_status IS NOT NULL AND NOT (turnlog._is_live(delivery_status) AND due_at > clock_timestamp());

CREATE FUNCTION turnlog._require_writer(turn turnlog.turns, attempt int, hidden int8multirange) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF turnlog._is_rewound(turn.turn_no, hidden)
       OR turn.ending IS NOT NULL AND (attempt IS NULL OR attempt = turn.attempt OR turn.ending = 'cancelled') THEN
        PERFORM turnlog._refuse_ended(turn);
    ELSIF turnlog._is_closed_to(attempt, turn.attempt, turn.delivery_status, turn.due_at, turn.ending) THEN
        PERFORM turnlog._refuse_attempt(turn, attempt);
    END IF;
END
$$;
