COMMENT ON TABLE turnlog.alembic_version IS 'The revision of this schema. Alembic keeps it.';

CREATE FUNCTION turnlog.require_revision(expected text) RETURNS boolean
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    installed text := (SELECT max(v.version_num) FROM turnlog.alembic_version v);
BEGIN
    IF installed IS DISTINCT FROM expected THEN
        PERFORM turnlog.refuse('wrong_revision', format(
            'the turnlog schema is at revision %s and this client needs %s: '
            'run "turnlog migrate" or upgrade the client',
            coalesce(installed, 'none'), expected));
    END IF;
    RETURN true;
END
$$;

COMMENT ON FUNCTION turnlog.require_revision IS 'Raises TL011 unless the schema is at the expected revision.';
