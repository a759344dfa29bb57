COMMENT ON TABLE turnlog.alembic_version IS 'The revision of this schema. Alembic keeps it.';

-- A schema serves older clients too, so that a fleet can be upgraded one service at a time.
CREATE FUNCTION turnlog.require_revision(expected text) RETURNS boolean
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    oldest_served constant text := '0001';
    installed text := (SELECT max(v.version_num) FROM turnlog.alembic_version v);
BEGIN
    IF (expected ~ '^[0-9]{4}$' AND expected BETWEEN oldest_served AND installed) IS NOT TRUE THEN
        PERFORM turnlog._refuse('wrong_revision', format(
            'the turnlog schema is at revision %s and this client needs %s: '
            'run "turnlog migrate" or upgrade the client',
            coalesce(installed, 'none'), expected));
    END IF;
    RETURN true;
END
$$;

COMMENT ON FUNCTION turnlog.require_revision IS 'Raises TL011 unless the schema serves clients of that revision.';
