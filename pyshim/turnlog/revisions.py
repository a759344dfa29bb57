"""The SQL of each Alembic revision, and the checksums that hold released ones still.

`root` is the directory that holds sql/ and migrations/: the checkout, or a wheel's copy.
"""

import hashlib
import json
from collections.abc import Callable
from pathlib import Path

from alembic import op

from turnlog.errors import SchemaError

BASELINE = "0001"
CHECKSUMS = "migrations/released.json"


def assemble(read: Callable[[str], str]) -> str:
    """The files of sql/ as one script, in the manifest's order. `read` takes a path in sql/."""
    names = (line.partition("#")[0].strip() for line in read("manifest.txt").splitlines())
    return "\n".join(f"-- sql/{name}\n{read(name).rstrip()}\n" for name in names if name)


def current_sql(root: Path) -> str:
    """The schema as sql/ has it today."""
    return assemble(lambda name: (root / "sql" / name).read_text(encoding="utf-8"))


def sql_path(root: Path, revision: str) -> Path:
    return root / "migrations" / "versions" / f"{revision}.sql"


def checksum(sql: str) -> str:
    return hashlib.sha256(sql.encode()).hexdigest()


def released(root: Path) -> dict[str, str]:
    """The checksum of each released revision."""
    return dict(json.loads((root / CHECKSUMS).read_text(encoding="utf-8")))


def revision_sql(root: Path, revision: str) -> str:
    """What a revision runs. The baseline is sql/ itself until it has been frozen."""
    path = sql_path(root, revision)
    is_live = revision == BASELINE and not path.exists()
    sql = current_sql(root) if is_live else path.read_text(encoding="utf-8")
    if released(root).get(revision) not in (None, checksum(sql)):
        raise SchemaError(
            f"revision {revision} is released, but its SQL has changed: put the change in a new "
            "revision, with `python migrations/release.py next MESSAGE`"
        )
    return sql


def run_verbatim(sql: str) -> None:
    """Run or print SQL untouched: `op.execute` would rewrite its colons, percents and tabs."""
    context = op.get_context()
    if context.as_sql:
        context.impl.static_output(sql)
    else:
        op.get_bind().exec_driver_sql(sql, execution_options={"no_parameters": True})


def apply(revision_file: str, revision: str) -> None:
    """The `upgrade` of the revision module at `revision_file`."""
    run_verbatim(revision_sql(Path(revision_file).parents[2], revision))
