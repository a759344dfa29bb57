-- Every error of turnlog's own is raised here. A message may name ids and limits, never a payload.
CREATE FUNCTION turnlog._refuse(reason text, message text) RETURNS void
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RAISE EXCEPTION USING MESSAGE = message, ERRCODE = CASE reason
        WHEN 'invalid_input' THEN 'TL001'
        WHEN 'too_large' THEN 'TL002'
        WHEN 'key_conflict' THEN 'TL003'
        WHEN 'seq_mismatch' THEN 'TL004'
        WHEN 'turn_ended' THEN 'TL005'
        WHEN 'stale_attempt' THEN 'TL006'
        WHEN 'wrong_state' THEN 'TL007'
        WHEN 'not_found' THEN 'TL008'
        WHEN 'other_tenant' THEN 'TL009'
        WHEN 'task_erased' THEN 'TL010'
        WHEN 'wrong_revision' THEN 'TL011'
    END;
END
$$;
