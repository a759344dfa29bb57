"""Give a turn its whole life"""

from turnlog._schema.revisions import apply, pass_to_base

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    apply(__file__, revision, down_revision)


def downgrade() -> None:
    pass_to_base(revision)
