"""${message}"""

from alembic.util import CommandError

from turnlog.revisions import apply

revision = "${up_revision}"
down_revision = "${down_revision}"


def upgrade() -> None:
    apply(__file__, revision)


def downgrade() -> None:
    raise CommandError(f"revision {revision} has no downgrade")
