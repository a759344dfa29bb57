ALTER TABLE turnlog.placeholders ADD CONSTRAINT placeholders_placeholder_check
    CHECK (NOT turnlog._is_blank(placeholder));

-- 0 for an empty gate, and another number after any edit.
CREATE FUNCTION turnlog._gate_version() RETURNS bigint
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN coalesce((SELECT bit_xor(hashtextextended(a.message_type, (extract(epoch FROM a.allowed_at) * 1e6)::bigint))
                     FROM turnlog.allowed_types a), 0)
         # coalesce((SELECT bit_xor(hashtextextended(p.placeholder, hashtext(p.message_type)))
                     FROM turnlog.placeholders p), 0);
END
$$;

-- The one gate. The UI, the live feed and the model's context all read the transcript through it.
CREATE VIEW turnlog._gated_transcript AS
SELECT t.task_id, t.position, t.seq, t.turn_id, t.tenant, t.role, t.status, t.created_at,
       t.message_seq, t.delivery_status, t.ending, t.gated,
       CASE WHEN NOT t.gated THEN t.message_type END AS message_type,
       CASE WHEN NOT t.gated THEN t.attachments END AS attachments,
       CASE WHEN NOT t.gated THEN t.interactions END AS interactions,
       CASE WHEN NOT t.gated THEN t.finish END AS finish,
       CASE
           WHEN t.gated THEN coalesce(
               (SELECT p.placeholder FROM turnlog.placeholders p WHERE p.message_type = t.message_type),
               'This message is not available.')
           ELSE t.content
       END AS settled_content
FROM (SELECT r.*, r.message_type IS NOT NULL
                  AND r.message_type NOT IN (SELECT a.message_type FROM turnlog.allowed_types a) AS gated
      FROM turnlog._lines r) t;

-- The same, with the text of each stream that is still running.
CREATE VIEW turnlog._every_line AS
SELECT t.*, CASE WHEN turnlog._is_visible(t.status) THEN coalesce(t.settled_content, (
           SELECT s.text FROM turnlog._streams s WHERE s.task_id = t.task_id AND s.seq = t.seq)) END AS content
FROM turnlog._gated_transcript t;

-- A number for how the gate treats none of these types, the first, the first two and so on. A task's types only grow,
-- so the gate is as it was for everything said until then if the last number of that time is still among these.
CREATE FUNCTION turnlog._gate_states(types text[]) RETURNS bigint[]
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
