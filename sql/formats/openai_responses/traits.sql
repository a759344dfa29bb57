CREATE FUNCTION turnlog._openai_responses_traits() RETURNS turnlog.format_traits
LANGUAGE sql IMMUTABLE
RETURN turnlog._define_format(
    list_key => 'input', takes_plain => true, replies_are_items => true, results_may_wait => true,
    max_id => 64, max_name => 128);

CREATE FUNCTION turnlog._openai_responses_recognises(source json) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN source ->> 'object' IN ('response', 'response.compaction') OR source ->> 'type' ~ '_call(_output)?$'
    OR source ->> 'type' IN ('message', 'reasoning', 'input_text', 'output_text', 'input_image', 'input_file');
