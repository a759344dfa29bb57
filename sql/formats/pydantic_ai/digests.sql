CREATE FUNCTION turnlog.pydantic_ai_without_digests(payload json) RETURNS json
LANGUAGE sql STABLE
RETURN CASE WHEN turnlog.mentions(payload, ARRAY['%"compaction"%'])
            THEN turnlog.without_blocks(payload, '{parts}', '{part_kind}', 'compaction') END;
