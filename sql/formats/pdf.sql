-- How many pages an inline PDF has. Its size says little of that: a page of text can be a thousandth of a scanned one.
-- Since PDF 1.5 the objects that name the pages may be compressed, but each page's content is still a stream of its
-- own, and one that does not say what it is, as fonts and images do. A short one is more often a font's character map.
CREATE FUNCTION turnlog._pdf_pages(url text) RETURNS int
LANGUAGE plpgsql STABLE AS $$
DECLARE
    source text COLLATE "C" := encode(turnlog._inline_content(url), 'escape');
BEGIN
    RETURN (
        SELECT coalesce(nullif(count(*) FILTER (WHERE head ~ '/Type\s*/Page\M'), 0),
                        count(*) FILTER (WHERE head ~ '>>\s*stream$' AND head !~ '/(Type|Subtype|Length1|N)\M'
                                           AND octet_length(object) > 2500)) -- about 1,000 bytes, as escaped
        FROM string_to_table(source, 'endobj') AS object,
             coalesce(substring(left(object, 4000) FROM '^.*?\mstream'), left(object, 4000)) AS head);
END
$$;
