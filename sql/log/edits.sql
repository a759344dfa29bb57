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
