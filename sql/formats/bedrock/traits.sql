CREATE FUNCTION turnlog._bedrock_traits() RETURNS turnlog.format_traits
LANGUAGE sql IMMUTABLE
RETURN turnlog._define_format(
    list_key => 'messages', preamble_key => 'system', tools_key => 'toolConfig',
    results_together => true, alternates => true, reuses_ids => true,
    id_forbids => '[^a-zA-Z0-9_.:-]', foreign_id_forbids => '[^a-zA-Z0-9_-]', max_id => 64, max_cache_marks => 4);

CREATE FUNCTION turnlog._bedrock_recognises(source json) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN source -> 'type' IS NULL AND coalesce(
    source #> '{output,message}', source -> 'toolUse', source -> 'toolResult', source -> 'reasoningContent',
    source -> 'cachePoint', source #> '{image,source}', source #> '{document,source}') IS NOT NULL;
