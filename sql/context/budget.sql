-- The bytes of a window's context, and how many of its latest turns would fit a budget beside what every window keeps.
CREATE FUNCTION turnlog.measure(
    task text, format text, last_turns int, step int, budget int, for_tenant text, OUT size bigint, OUT fitting int
)
LANGUAGE plpgsql STABLE AS $$
BEGIN
    SELECT max(running), count(*) FILTER (WHERE running <= budget AND turn_no > 0) INTO size, fitting
    FROM (
        SELECT turn_no, sum(sum(bytes)) OVER (ORDER BY turn_no > 0, turn_no DESC) AS running
        FROM (SELECT coalesce(r.turn_no, 0) AS turn_no,
                     CASE WHEN r.turn_no IS NOT NULL THEN octet_length(r.messages) + 1
                          ELSE octet_length(concat('{:[]}', r.messages::json -> 'key',
                                                   '"system":,' || (r.messages::json -> 'system'))) - 1
                     END AS bytes
              FROM turnlog.context_rows(task, format, last_turns, NULL, step, NULL, for_tenant) r) AS measured
        GROUP BY turn_no) AS turns;
END
$$;

-- The most turns whose context fits a budget, and at least one. It renders growing windows, not all of a long task.
CREATE FUNCTION turnlog.turns_within(task text, format text, last_turns int, budget int, step int, for_tenant text)
RETURNS int
LANGUAGE plpgsql STABLE AS $$
DECLARE
    most int := greatest(least(last_turns, turnlog.last_turn_no(task)), 1);
    turns int := least(8, most);
    window_of record;
BEGIN
    LOOP
        window_of := turnlog.measure(task, format, turns, NULL, budget, for_tenant);
        EXIT WHEN window_of.size > budget;
        IF turns = most THEN
            RETURN most;
        END IF;
        turns := least(most, turns * greatest(2, 1.1 * budget / window_of.size));
    END LOOP;
    -- A cut changes what is left a little (cache marks, signed reasoning), so the choice is measured again.
    LOOP
        turns := greatest(least(window_of.fitting, turns - 1), 1);
        window_of := turnlog.measure(task, format, turns, step, budget, for_tenant);
        EXIT WHEN turns = 1 OR window_of.size <= budget;
    END LOOP;
    RETURN turns;
END
$$;
