CREATE FUNCTION turnlog._anthropic_without_digests(payload json) RETURNS json
LANGUAGE sql STABLE
RETURN CASE WHEN turnlog._mentions(payload, ARRAY['%"compaction"%'])
            THEN turnlog._without_blocks(payload, '{content}', '{type}', 'compaction') END;
