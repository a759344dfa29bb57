-- Chat's shape, under the strictest rules that its other hosts and the open models' chat templates have.
-- Nothing is stored in it, so every message is translated, and none brings a key of its own host's along.
CREATE FUNCTION turnlog._openai_compatible_traits() RETURNS turnlog.format_traits
LANGUAGE sql IMMUTABLE
RETURN turnlog._define_format(
    list_key => 'messages', preamble_key => 'messages', stored_as => 'openai_chat',
    results_together => true, alternates => true);
