CREATE TABLE turnlog.allowed_types (
    message_type text PRIMARY KEY,
    allowed_at   timestamptz NOT NULL DEFAULT now()
);

CREATE TABLE turnlog.placeholders (
    message_type text PRIMARY KEY,
    placeholder  text NOT NULL
);
