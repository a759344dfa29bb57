-- Both OpenAI formats take a file's bytes as a data: URL or as bare base64, which is a PDF.
CREATE FUNCTION turnlog.openai_file_url(file_data text) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN CASE WHEN starts_with(file_data, 'data:') THEN '' ELSE 'data:application/pdf;base64,' END || file_data;

CREATE FUNCTION turnlog.openai_file_name(file turnlog.media) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN coalesce((file).name, 'document.' || split_part(turnlog.media_type((file).url), '/', 2));
