"""${message}"""

from turnlog._schema.revisions import apply, pass_to_base

revision = "${up_revision}"
down_revision = "${down_revision}"


def upgrade() -> None:
    apply(__file__, revision, down_revision)


def downgrade() -> None:
    pass_to_base(revision)
