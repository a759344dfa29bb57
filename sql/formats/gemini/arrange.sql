-- All results of a step make one content. So do the model's messages in a row, unless they are Gemini's own and
-- nothing then stands between a call and its result.
CREATE FUNCTION turnlog._gemini_arrange(parts turnlog.part[], at_start boolean, at_end boolean) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    part turnlog.part;
    previous turnlog.part;
    is_calling boolean;
    arranged turnlog.part[] := '{}';
BEGIN
    FOREACH part IN ARRAY parts LOOP
        CONTINUE WHEN part.kind = 'void';
        IF part.role = 'system' THEN
            part := turnlog._as_user_text(part);
        ELSIF part.role = previous.role AND part.role <> 'user' THEN
            part.joins := part.role = 'tool' OR part.message = previous.message OR is_calling AND part.kind <> 'call'
                OR (part.native AND previous.native) IS NOT TRUE;
        END IF;
        is_calling := part.kind = 'call' OR is_calling IS TRUE AND part.role = 'assistant';
        arranged := arranged || part;
        previous := part;
    END LOOP;
    RETURN CASE WHEN at_start THEN turnlog._with_user_first(arranged) ELSE arranged END;
END
$$;
