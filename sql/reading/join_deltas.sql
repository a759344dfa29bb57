-- A delta's text with its escapes left in, so that the halves of a surrogate pair are joined before they are read.
CREATE FUNCTION turnlog._delta_literal(data json) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN replace(replace(replace(data::text, '\\', '\u005c'), '\"', '\u0022'), '\', '\\')::json ->> 'text';

-- What a user is shown of a JSON string, given without its quotes.
CREATE FUNCTION turnlog._shown_text(literal text) RETURNS text
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    quoted json := '"' || literal || '"';
BEGIN
    RETURN turnlog._sanitised(turnlog._readable(quoted) #>> '{}');
END
$$;

-- The text of a stream. A delta survives up to the lowest offset at which a later one starts.
-- A definer only so that the readers of a view need no rights on its helpers: it reads no table.
CREATE FUNCTION turnlog._join_deltas(newest_first json[], starts int[], ends int[]) RETURNS text
LANGUAGE plpgsql IMMUTABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN turnlog._shown_text((
        SELECT coalesce(string_agg(
            CASE WHEN stop <= limit_at THEN turnlog._delta_literal(data)
                 ELSE turnlog._delta_literal(
                     json_build_object('text', left(turnlog._readable(data) ->> 'text', limit_at - start)))
            END,
            '' ORDER BY age DESC), '')
        FROM (SELECT *, coalesce(min(start) OVER (ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING), stop) AS limit_at
              FROM unnest(newest_first, starts, ends) WITH ORDINALITY AS d (data, start, stop, age)) AS delta
        WHERE start < limit_at));
END
$$;

-- Each stream of text or reasoning, under the seq of its first delta.
CREATE VIEW turnlog._streams AS
SELECT s.task_id, s.seq, (
           SELECT turnlog._join_deltas(array_agg(d.data), array_agg(d.text_range[1]), array_agg(d.text_range[2]))
           FROM (SELECT d.data, d.text_range FROM turnlog.trace_events d
                 WHERE d.task_id = s.task_id AND d.target_seq BETWEEN s.seq AND s.seq AND d.event_type = 'delta'
                 ORDER BY d.target_seq DESC, d.seq DESC) d) AS text
FROM turnlog.trace_events s;

-- The text of a stream as it stood after some event.
CREATE FUNCTION turnlog._stream_text(task text, stream_seq int, up_to int) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT turnlog._join_deltas(array_agg(d.data), array_agg(d.text_range[1]), array_agg(d.text_range[2]))
            FROM (SELECT d.data, d.text_range FROM turnlog.trace_events d
                  WHERE d.task_id = task AND d.target_seq BETWEEN stream_seq AND stream_seq AND d.seq <= up_to
                    AND d.event_type = 'delta'
                  ORDER BY d.target_seq DESC, d.seq DESC) d);
END
$$;

-- What the deltas after some event add to a stream: {"text": ...}. NULL if they go back over what it had said.
-- If it had ended in half a surrogate pair, which showed as U+FFFD, then "drop": 1 takes that character back first.
CREATE FUNCTION turnlog._text_added(task text, stream_seq int, since int) RETURNS json
LANGUAGE plpgsql STABLE AS $$
DECLARE
    delta record;
    start int;
    literals text[] := '{}';
    before text;
    after text;
BEGIN
    -- Back to the last delta that the reader has had and that said something.
    FOR delta IN SELECT d.seq, d.text_range, d.data FROM turnlog.trace_events d
                 WHERE d.task_id = task AND d.target_seq BETWEEN stream_seq AND stream_seq AND d.event_type = 'delta'
                 ORDER BY d.target_seq DESC, d.seq DESC LOOP
        EXIT WHEN delta.text_range[2] <> start;
        start := delta.text_range[1];
        literals := turnlog._delta_literal(delta.data) || literals;
        IF delta.seq <= since AND start < delta.text_range[2] THEN
            before := turnlog._shown_text(literals[1]);
            after := turnlog._shown_text(array_to_string(literals, ''));
            EXIT;
        END IF;
    END LOOP;
    RETURN CASE WHEN starts_with(after, before) THEN json_build_object('text', substr(after, length(before) + 1))
                WHEN after IS NOT NULL THEN json_build_object('drop', 1, 'text', substr(after, length(before))) END;
END
$$;
