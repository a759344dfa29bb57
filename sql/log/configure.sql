CREATE FUNCTION turnlog.configure(
    task_id text, system json DEFAULT NULL, tools json DEFAULT NULL, format text DEFAULT NULL, tenant text DEFAULT NULL
) RETURNS turnlog.receipt
LANGUAGE sql
RETURN turnlog.append_event(task_id, 'configured',
    json_build_object('format', format, 'system', system, 'tools', tools), tenant => tenant);

COMMENT ON FUNCTION turnlog.configure IS
    'Sets the instructions and the tool definitions that every context has from now on. A repeat stores nothing.';
