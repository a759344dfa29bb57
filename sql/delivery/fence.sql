CREATE FUNCTION turnlog.is_live(delivery_status text) RETURNS boolean
LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN delivery_status IN ('claimed', 'dispatched');

CREATE FUNCTION turnlog.refuse_attempt(turn turnlog.transcript, attempt int) RETURNS void
LANGUAGE plpgsql STABLE AS $$
BEGIN
    PERFORM turnlog.refuse('stale_attempt', format('turn %s of task %s %s', turn.turn_id, turn.task_id, CASE
        WHEN attempt IS NULL THEN 'was submitted: claim it, and pass the attempt that claim returns'
        WHEN attempt = turn.attempt
            THEN format('is %s, and the lease of attempt %s is over', turn.delivery_status, attempt)
        ELSE format('is not held by attempt %s', attempt) END));
END
$$;

CREATE FUNCTION turnlog.refuse_ended(turn turnlog.transcript) RETURNS void
LANGUAGE sql STABLE
RETURN turnlog.refuse('turn_ended',
    format('turn %s of task %s has ended: %s', (turn).turn_id, (turn).task_id, (turn).ending));

-- A worker may write to a turn that has not ended. If the turn was submitted, it must hold the lease.
CREATE FUNCTION turnlog.require_writer(turn turnlog.transcript, attempt int) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF turn.ending IS NOT NULL AND (attempt IS NULL OR attempt = turn.attempt OR turn.ending = 'cancelled') THEN
        PERFORM turnlog.refuse_ended(turn);
    ELSIF attempt IS DISTINCT FROM turn.attempt
          OR turn.delivery_status IS NOT NULL
             AND NOT (turnlog.is_live(turn.delivery_status) AND turn.due_at > clock_timestamp()) THEN
        PERFORM turnlog.refuse_attempt(turn, attempt);
    END IF;
END
$$;
