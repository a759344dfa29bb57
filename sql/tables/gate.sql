CREATE TABLE turnlog.allowed_types (
    message_type text PRIMARY KEY,
    allowed_at   timestamptz NOT NULL DEFAULT now()
);

CREATE TABLE turnlog.placeholders (
    message_type text PRIMARY KEY,
    placeholder  text NOT NULL
);

COMMENT ON TABLE turnlog.allowed_types IS
    'The gate''s allow-list. '
    'An assistant message whose meta.message_type is not here shows a placeholder, in every view.';

COMMENT ON TABLE turnlog.placeholders IS 'What the gate shows for a type, if not "This message is not available."';
