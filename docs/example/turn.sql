-- One turn through SQL alone: psql -v chat=CHAT -v turn=TURN -v text=TEXT -f turn.sql
\set ON_ERROR_STOP on

SELECT * FROM turnlog.submit(:'chat', json_build_object('role', 'user', 'content', :'text'), turn_id => :'turn');

-- There is no row to claim if the turn was answered already.
SELECT count(*) > 0 AS claimed, min(turn_id) AS turn_id, min(attempt) AS attempt
FROM turnlog.claim('psql', task_id => :'chat') \gset

\if :claimed
    SELECT 'You said: ' || (turnlog.context(:'chat', 'openai_chat') -> 'messages' -> -1 ->> 'content') AS reply \gset
    BEGIN;
    SELECT * FROM turnlog.append(:'chat', json_build_object('role', 'assistant', 'content', :'reply'), attempt => :attempt);
    SELECT * FROM turnlog.complete(:'chat', :'turn_id', :attempt);
    COMMIT;
\endif

SELECT role, content FROM turnlog.messages WHERE task_id = :'chat' ORDER BY position;
