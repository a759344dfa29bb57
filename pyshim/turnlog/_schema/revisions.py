"""What an Alembic revision does, which depends on where the run starts and where it ends."""

from pathlib import Path

from alembic import context, op
from alembic.util import CommandError

from turnlog._schema.sources import WITH_OWN_CODE, Sources, heading, statements


def apply(revision_file: str, revision: str, down_revision: str | None) -> None:
    """The `upgrade` of the revision module at `revision_file`."""
    sources = Sources(Path(revision_file).parents[2])
    start = context.config.attributes.setdefault("start", down_revision)
    head = str(context.get_head_revision())
    to_head = context.get_revision_argument() in (head, (head,))
    if revision == head:
        sources.check_sealed(head)

    if start is None and to_head:
        if revision == head:  # the revisions before it only stamp
            run_verbatim(sources.install())
    elif revision in WITH_OWN_CODE:
        run_verbatim(sources.from_0001() if down_revision else sources.revision(revision))
    elif not to_head:
        raise CommandError(f'sql/ has the code of revision {head} only: upgrade to "head"')
    else:
        if down_revision in (start, *WITH_OWN_CODE):
            run_verbatim(sources.remove_code(str(down_revision)))
        run_verbatim(table_changes(sources, revision))
        if revision == head:
            run_verbatim(sources.lay_code())
            context.config.attributes["later_script"] = sources.steps("later")


def table_changes(sources: Sources, revision: str) -> str:
    title = heading(f"The table changes of revision {revision}")
    if revision in WITH_OWN_CODE:
        return f"{title}-- They are not apart from its code: see the whole script.\n"
    return title + sources.revision(revision)


def pass_to_base(revision: str) -> None:
    """The `downgrade` of every revision but the first, which removes the whole schema."""
    if context.get_context().opts["destination_rev"] != "base":
        raise CommandError(
            f"revision {revision} cannot be undone: restore a backup made before the upgrade, "
            'or downgrade to "base" to remove the schema'
        )


def run_verbatim(sql: str) -> None:
    """Run or print SQL untouched: `op.execute` would rewrite its colons, percents and tabs."""
    if op.get_context().as_sql:
        op.get_context().impl.static_output(sql)
        return
    # One at a time, because Citus sends a statement's whole query string on to the shards.
    for statement in statements(sql):
        op.get_bind().exec_driver_sql(statement, execution_options={"no_parameters": True})
