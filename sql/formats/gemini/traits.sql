CREATE FUNCTION turnlog._gemini_traits() RETURNS turnlog.format_traits
LANGUAGE sql IMMUTABLE
RETURN turnlog._define_format(
    list_key => 'contents', preamble_key => 'systemInstruction', results_may_wait => true, results_together => true,
    joins_replies => true, reuses_ids => true, foreign_id_forbids => '[^a-zA-Z0-9_-]', max_foreign_id => 64,
    name_forbids => '[^a-zA-Z0-9_.:-]|^[^a-zA-Z_]', max_name => 128);

CREATE FUNCTION turnlog._gemini_recognises(source json) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN source ->> 'type' IS NULL AND coalesce(
    source ->> 'parts', source ->> 'candidates', source ->> 'promptFeedback', source ->> 'prompt_feedback') IS NOT NULL;
