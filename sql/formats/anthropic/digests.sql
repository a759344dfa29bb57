CREATE FUNCTION turnlog.anthropic_without_digests(payload json) RETURNS json
LANGUAGE sql STABLE
RETURN CASE WHEN turnlog.mentions(payload, ARRAY['%"compaction"%'])
            THEN turnlog.without_blocks(payload, '{content}', '{type}', 'compaction') END;
