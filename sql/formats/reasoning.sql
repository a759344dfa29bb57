-- Reasoning stays only before the output that it led to, and signed reasoning only behind what it was signed over.
CREATE FUNCTION turnlog.drop_stranded_reasoning(parts turnlog.part[]) RETURNS turnlog.part[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    part turnlog.part;
    following turnlog.part;
    kept turnlog.part[] := '{}';
BEGIN
    IF NOT turnlog.has_any(parts, 'reasoning') THEN
        RETURN parts;
    END IF;
    FOR part IN
        SELECT (numbered.part).* FROM (
            SELECT p AS part, row_number() OVER in_order AS n, max(p.seq) OVER in_order AS latest
            FROM unnest(parts) p WINDOW in_order AS (ROWS UNBOUNDED PRECEDING)) numbered
        WHERE (numbered.part).mark <> 'K' OR (numbered.part).seq = latest ORDER BY n DESC
    LOOP
        CONTINUE WHEN part.kind = 'reasoning' AND (
            following.role = 'assistant' AND following.item IS NOT NULL AND (
                part.item_id IS NULL
                OR following.ord = part.ord + 1 AND (
                    following.item_id IS NOT NULL
                    OR following.kind NOT IN ('text', 'media') AND following.mark <> 'a' AND NOT following.changed))
        ) IS NOT TRUE;
        kept := kept || part;
        following := part;
    END LOOP;
    RETURN ARRAY(SELECT kept[n] FROM generate_subscripts(kept, 1, true) AS n);
END
$$;
