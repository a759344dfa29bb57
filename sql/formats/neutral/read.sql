-- An output that is no string is sent as its JSON text.
CREATE FUNCTION turnlog._neutral_read(item json) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    output json := item -> 'output';
BEGIN
    RETURN ARRAY[turnlog._new_part('tool', 'result', id => turnlog._required_string('neutral', item, 'call'),
        output => CASE WHEN json_typeof(output) = 'string' THEN output ELSE to_json(coalesce(output #>> '{}', '')) END,
        is_error => nullif(item ->> 'is_error' = 'true', false))];
END
$$;
