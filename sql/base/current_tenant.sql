CREATE OR REPLACE FUNCTION turnlog.current_tenant(given text DEFAULT NULL) RETURNS text
LANGUAGE sql STABLE PARALLEL SAFE
RETURN coalesce(given, current_setting('turnlog.tenant', true), '');

COMMENT ON FUNCTION turnlog.current_tenant IS
    'The tenant being served: the one given, else the setting turnlog.tenant, else the default tenant ('''').';
