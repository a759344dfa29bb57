-- Rendering, stage 3: parts as the items of a request, joined by commas.

-- One message. If it is a stored item with all its parts in order and none changed, it is that item, byte for byte.
CREATE FUNCTION turnlog._write_message(format text, parts turnlog.part[]) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    part turnlog.part;
    original json;
    first_ord int;   -- where the stored item began, if all of its parts are here
    is_native boolean;
    intact int := 0; -- how many have come in their stored order, unchanged
BEGIN
    FOREACH part IN ARRAY parts LOOP
        IF part.original IS NOT NULL AND original IS NULL THEN
            original := part.original;
            is_native := part.native;
            first_ord := CASE WHEN part.siblings = cardinality(parts) THEN part.ord END;
        END IF;
        intact := intact + ((part.ord = first_ord + intact AND part.changed IS NOT TRUE) IS TRUE)::int;
    END LOOP;
    IF intact = cardinality(parts) THEN
        RETURN original::text;
    END IF;
    -- A plain message that other parts have joined is written anew, as translate writes it.
    original := CASE WHEN is_native OR first_ord IS NOT NULL THEN turnlog._readable(original) END;
    RETURN turnlog._write(format, parts, original);
END
$$;

-- Whether two neighbouring parts are of one message. Results from another format all are, for the writer to split.
CREATE FUNCTION turnlog._share_a_message(first turnlog.part, next turnlog.part, are_items boolean) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN CASE
    WHEN (next).joins IS NOT NULL THEN (next).joins
    WHEN ((first).native IS TRUE) <> ((next).native IS TRUE) THEN false
    WHEN (next).native THEN (next).message = (first).message AND NOT (are_items AND (next).original IS NOT NULL)
    ELSE (next).role = (first).role AND ((next).kind = 'result' OR (next).message IS NOT DISTINCT FROM (first).message)
END;

CREATE FUNCTION turnlog._write_parts(format text, rules turnlog.format_traits, parts turnlog.part[]) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    part turnlog.part;
    previous turnlog.part;
    members turnlog.part[];
    messages text[];
BEGIN
    FOREACH part IN ARRAY parts LOOP
        CONTINUE WHEN part.kind = 'void';
        IF members IS NOT NULL AND NOT turnlog._share_a_message(previous, part, rules.replies_are_items) THEN
            messages := messages || turnlog._write_message(format, members);
            members := NULL;
        END IF;
        members := members || part;
        previous := part;
    END LOOP;
    RETURN CASE WHEN members IS NOT NULL
        THEN nullif(array_to_string(messages || turnlog._write_message(format, members), ','), '') END;
END
$$;
