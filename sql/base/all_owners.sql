-- Longer than any owner's id, so that leaving an owner out can be told from the NULL of a missing user id.
CREATE FUNCTION turnlog.all_owners() RETURNS text
LANGUAGE sql IMMUTABLE
RETURN repeat('*', 513);

COMMENT ON FUNCTION turnlog.all_owners IS 'The default owner of list_tasks and search, which stands for every owner.';

-- An owner argument as a filter, in which NULL is none.
CREATE FUNCTION turnlog._owner_filter(owner text) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF owner IS NULL THEN
        PERFORM turnlog._refuse('invalid_input', 'owner is NULL: leave it out, or pass all_owners(), for every owner');
    END IF;
    RETURN nullif(owner, turnlog.all_owners());
END
$$;
