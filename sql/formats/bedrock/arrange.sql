-- Neighbours of one side become one message. Two of Bedrock's own stay apart, as some models allow, unless that would
-- part a call from its results, or those from each other.
CREATE FUNCTION turnlog._bedrock_arrange(parts turnlog.part[], at_start boolean, at_end boolean) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    part turnlog.part;
    previous turnlog.part;
    is_calling boolean;
    arranged turnlog.part[] := '{}';
BEGIN
    FOREACH part IN ARRAY parts LOOP
        CONTINUE WHEN part.kind = 'void';
        IF part.role = 'system' AND (part.native AND part.variant = 'in place') IS NOT TRUE THEN
            part := turnlog._as_user_text(part);
            part.native := false;
        END IF;
        IF (part.role = 'assistant') = (previous.role = 'assistant') AND 'system' NOT IN (part.role, previous.role) THEN
            part.joins := part.message = previous.message OR is_calling OR part.kind = 'result'
                OR (part.native AND previous.native) IS NOT TRUE;
        END IF;
        is_calling := part.kind = 'call' OR is_calling IS TRUE AND part.role = 'assistant';
        arranged := arranged || part;
        previous := part;
    END LOOP;
    RETURN CASE WHEN at_start THEN turnlog._with_user_first(arranged) ELSE arranged END;
END
$$;
