"""Rebuild the core around steps."""

from turnlog._schema.revisions import apply, pass_to_base

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    apply(__file__, revision, down_revision)


def downgrade() -> None:
    pass_to_base(revision)
