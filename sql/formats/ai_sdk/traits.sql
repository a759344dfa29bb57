-- The AI SDK's ModelMessage. It may go on to any provider, so its ids and names keep to what all of them take.
CREATE FUNCTION turnlog._ai_sdk_traits() RETURNS turnlog.format_traits
LANGUAGE sql IMMUTABLE
RETURN turnlog._define_format(
    list_key => 'messages', preamble_key => 'system', takes_plain => true,
    foreign_id_forbids => '[^a-zA-Z0-9_-]', max_foreign_id => 40);

CREATE FUNCTION turnlog._ai_sdk_recognises(source json) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN CASE WHEN source ->> 'type' IS NOT NULL
    THEN source ->> 'type' IN ('tool-call', 'tool-result')
         OR source ->> 'type' = 'file' AND source ->> 'mediaType' IS NOT NULL
    ELSE source ->> 'role' IS NOT NULL AND source #>> '{parts,0,type}' IS NOT NULL
         OR source ->> 'finishReason' IS NOT NULL AND source #> '{response,messages}' IS NOT NULL END;
