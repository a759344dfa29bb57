-- How many images and documents one request may have, and how many bytes of inline media. NULL is no limit.
-- A folder's NAME_limits function gives those of its provider's strictest current models, less room for the text.
CREATE TYPE turnlog.limits AS (images bigint, documents bigint, bytes bigint);
