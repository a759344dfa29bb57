-- For formats whose list has only two sides, the user's and the model's, and begins with the user's.

-- An instruction after turn 0 has no place of its own there.
CREATE FUNCTION turnlog._as_user_text(instruction turnlog.part) RETURNS turnlog.part
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    instruction.role := 'user';
    instruction.changed := true;
    RETURN instruction;
END
$$;

-- But a change to the tools on offer counts only in a system message of the list. Its reader gives it the variant
-- "in place", and this gives that to the rest of its message.
CREATE FUNCTION turnlog._kept_in_place(parts turnlog.part[]) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    part turnlog.part;
    kept turnlog.part[];
BEGIN
    IF NOT EXISTS (SELECT FROM unnest(parts) p WHERE p.variant = 'in place') THEN
        RETURN parts;
    END IF;
    FOREACH part IN ARRAY parts LOOP
        part.variant := 'in place';
        kept := kept || part;
    END LOOP;
    RETURN kept;
END
$$;

-- Whether two parts are pieces of one text, which another format's reply had split for its citations.
CREATE FUNCTION turnlog._continues_text(previous turnlog.part, part turnlog.part) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN (previous).kind = 'text' AND (part).kind = 'text' AND (part).role = 'assistant' AND (part).native IS NOT TRUE
   AND (part).message = (previous).message;

-- Puts a user message before a context that would begin with a reply. A greeting in the format's own words stays first.
CREATE FUNCTION turnlog._with_user_first(parts turnlog.part[]) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF (parts[1]).role <> 'assistant' OR parts[1] IS NULL THEN
        RETURN parts;
    ELSIF EXISTS (SELECT FROM unnest(parts) p WHERE p.role = 'assistant'
                  AND (p.native AND p.turn_no = 0 AND p.kind <> 'call') IS NOT TRUE) THEN
        RETURN turnlog._new_part('user', 'text') || parts;
    END IF;
    RETURN parts;
END
$$;

-- Whether a message has more than its role and its list, which is all that these providers accept.
-- bare_length is that of such a message with both taken out, and a space after each colon and comma.
CREATE FUNCTION turnlog._has_other_keys(message json, role text, list json, bare_length int) RETURNS boolean
LANGUAGE sql STABLE
RETURN octet_length(message::text) - octet_length(list::text) - octet_length(role) > bare_length
    AND cardinality(turnlog._keys_of(message)) > 2;
