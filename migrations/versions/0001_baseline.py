"""Create the turnlog schema."""

from alembic import context

from turnlog._schema.revisions import apply, run_verbatim

revision = "0001"
down_revision = None

# The lock keeps a conversation from arriving between the check and the drop.
KEEP_CONVERSATIONS = """
LOCK TABLE turnlog.trace_events;
SET LOCAL row_security = off;
DO $$
BEGIN
    -- Citus cannot drop the schema after it has read the shards in parallel.
    PERFORM set_config('citus.multi_shard_modify_mode', 'sequential', true);
    IF EXISTS (SELECT 1 FROM turnlog.trace_events) THEN
        RAISE 'this downgrade would delete every conversation'
            USING HINT = 'To delete them, pass drop_conversations=True '
                         '(with alembic: -x drop_conversations=yes).';
    END IF;
END $$;
"""

# Dropping the schema would take the application's own views and foreign keys with it.
KEEP_DEPENDENTS = """
DO $$
DECLARE
    dependents text;
BEGIN
    SELECT string_agg(DISTINCT pg_describe_object(d.classid, d.objid, d.objsubid), ', ')
    INTO dependents
    FROM pg_depend AS d,
        pg_identify_object(d.refclassid, d.refobjid, 0) AS needed,
        pg_identify_object_as_address(d.classid, d.objid, 0) AS dependent
    WHERE d.deptype = 'n'
        AND needed.schema = 'turnlog'
        AND split_part(dependent.object_names[1], '.', 1) <> 'turnlog';
    IF dependents IS NOT NULL THEN
        RAISE 'objects outside the turnlog schema depend on it: %', dependents;
    END IF;
END $$;
"""


def upgrade() -> None:
    apply(__file__, revision, down_revision)


def downgrade() -> None:
    """Refuse what would lose data. Once this has passed, env.py drops the schema."""
    if context.config.attributes.get("drop_conversations") not in (True, "yes"):
        run_verbatim(KEEP_CONVERSATIONS)
    run_verbatim(KEEP_DEPENDENTS)
