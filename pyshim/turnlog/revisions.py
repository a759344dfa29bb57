"""The SQL of each Alembic revision, and the checksums that hold released ones still.

A released revision is one frozen file. An unreleased one is generated: its author's two files and
the code of sql/, between the steps of migrations/steps/.

`root` is the directory that holds sql/ and migrations/: the checkout, or a wheel's copy.
"""

import hashlib
import json
import re
from collections.abc import Iterator
from pathlib import Path

from alembic import context, op
from alembic.util import CommandError

from turnlog.errors import SchemaError

CHECKSUMS = "migrations/released.json"

# How a revision spells what it makes. Anything else in the schema, or on its tables, is a DBA's.
_NAME = re.compile(r"(?:turnlog\.|(?:TRIGGER|POLICY|INDEX|CONSTRAINT|COLUMN) (?!turnlog\.))(\w+)")
_TABLE = re.compile(r"^CREATE TABLE .*?^\)", re.M | re.S)
_TYPE = re.compile(r"^CREATE TYPE turnlog\.(\w+) AS \(.*?\);", re.M | re.S)
# Revision 0001 left one name to PostgreSQL, and did not carry its Citus layer.
_UNSPELLED = "placeholders_placeholder_check served_tasks forwarded_tenant fill_tenant add_tenant"

_TOKEN = re.compile(
    r"""--[^\n]* | /\*.*?\*/ | \bE'(?:\\.|''|[^'\\])*' | '[^']*' | "[^"]*" | (\$\w*\$).*?\1
        | \b(?P<opens>CASE|BEGIN\s+ATOMIC)\b | \b(?P<closes>END)\b | (?P<ends>;)""",
    re.I | re.S | re.X,
)


def manifest(root: Path) -> list[str]:
    """The files of sql/, in the order in which they build the schema."""
    lines = _read(root, "sql/manifest.txt").splitlines()
    return [f"sql/{name}" for line in lines if (name := line.partition("#")[0].strip())]


def current_sql(root: Path) -> str:
    """The schema as sql/ has it today."""
    return _joined(root, manifest(root))


def sql_path(root: Path, revision: str, part: str = "") -> Path:
    """A revision's frozen text, or with ".before" or ".after" what its author writes."""
    return root / "migrations" / "versions" / f"{revision}{part}.sql"


def checksum(sql: str) -> str:
    return hashlib.sha256(sql.encode()).hexdigest()


def released(root: Path) -> dict[str, str]:
    """The checksum of each released revision."""
    return dict(json.loads(_read(root, CHECKSUMS)))


def revision_sql(root: Path, revision: str) -> str:
    """What a revision runs."""
    pinned = released(root).get(revision)
    if pinned is None:
        return _generated(root, revision)
    sql = sql_path(root, revision).read_text(encoding="utf-8")
    if checksum(sql) != pinned:
        raise SchemaError(
            f"revision {revision} is released, but its SQL has changed: put the change in a new "
            "revision, with `python migrations/release.py next MESSAGE`"
        )
    return sql


def _generated(root: Path, revision: str) -> str:
    tables = [name for name in manifest(root) if name.startswith("sql/tables/")]
    code = _joined(root, [name for name in manifest(root) if name not in tables])
    earlier = sorted(released(root))
    history = "\n".join(revision_sql(root, each) for each in earlier)
    kept_types = _unchanged_types(history, current_sql(root))
    facts = {
        "from": earlier[-1],
        "names": _array(_names(history)),
        "kept_types": _array(kept_types),
        "public_views": _array(set(re.findall(r"CREATE OR REPLACE VIEW turnlog\.(\w+)", code))),
    }
    settings = "".join(
        f"    PERFORM set_config('turnlog_upgrade.{name}', '{value}', true);\n"
        for name, value in facts.items()
    )
    citus_tables, citus_code = _citus_layer(root)
    steps = [
        f"DO $$\nBEGIN\n{settings}END\n$$;\n",
        _step(root, "lock", "remember", "detach", "check_dependents", "drop_views"),
        _authored(root, revision),
        _step(root, "drop_functions"),
        citus_tables,
        _TYPE.sub(lambda type: _unless_kept(type) if type[1] in kept_types else type[0], code),
        citus_code,
        _step(root, "restore_grants"),
        *re.findall(r"^COMMENT ON .*?';$", _joined(root, tables), re.M | re.S),
        _step(root, "publish", "hand_over", "reattach", "check_kept"),
    ]
    return "\n".join(steps)


def _names(sql: str) -> set[str]:
    columns = re.findall(r"^    (\w+) ", "\n".join(_TABLE.findall(sql)), re.M)
    return {*_NAME.findall(sql), *columns, *_UNSPELLED.split()}


def _unchanged_types(old: str, new: str) -> set[str]:
    """These keep their identity, which a client's prepared statements rest on."""

    def fields(sql: str) -> dict[str, list[str]]:
        bare = {type[1]: re.sub("--.*", "", type[0]) for type in _TYPE.finditer(sql)}
        plain = {name: text for name, text in bare.items() if text.count("turnlog.") == 1}
        return {name: re.findall(r"\w+|\S", plain.get(name, "")) for name in bare}

    before = fields(old)
    return {name for name, words in fields(new).items() if words and before.get(name) == words}


def _unless_kept(type: re.Match[str]) -> str:
    return f"DO $$ BEGIN IF to_regtype('turnlog.{type[1]}') IS NULL THEN {type[0]} END IF; END $$;"


def _array(names: set[str]) -> str:
    return "{" + ", ".join(sorted(names)) + "}"


def _step(root: Path, *names: str) -> str:
    return _joined(root, [f"migrations/steps/{name}.sql" for name in names])


def _authored(root: Path, revision: str) -> str:
    """A line `-- include sql/tables/NAME.sql` stands for that file."""
    files = sorted((root / "migrations" / "versions" / revision).glob("*.sql"))
    sql = _joined(root, [file.relative_to(root).as_posix() for file in files])
    return re.sub(r"^-- include (\S+)$", lambda line: _joined(root, [line[1]]), sql, flags=re.M)


def _citus_layer(root: Path) -> list[str]:
    """The two marked parts of sql/citus.sql, each to run only on a distributed database."""
    parts = re.findall(r"^-- Upgrades run from here.*?^-- to here\.$", citus_sql(root), re.M | re.S)
    guard = "IF current_setting('turnlog_upgrade.distributed')::boolean THEN"
    return [f"DO $citus$ BEGIN {guard}\n{part}\nEND IF; END $citus$;\n" for part in parts]


def citus_sql(root: Path) -> str:
    return _read(root, "sql/citus.sql")


def _read(root: Path, name: str) -> str:
    return (root / name).read_text(encoding="utf-8")


def _joined(root: Path, names: list[str]) -> str:
    return "\n".join(f"-- {name}\n{_read(root, name).rstrip()}\n" for name in names)


def statements(sql: str) -> Iterator[str]:
    """A script, cut where psql would cut it."""
    start = depth = 0
    for token in _TOKEN.finditer(sql):
        depth += bool(token["opens"]) - bool(token["closes"])
        if token["ends"] and depth == 0:
            yield sql[start : token.end()]
            start = token.end()
    yield sql[start:]


def run_verbatim(sql: str) -> None:
    """Run or print SQL untouched: `op.execute` would rewrite its colons, percents and tabs."""
    if op.get_context().as_sql:
        op.get_context().impl.static_output(sql)
        return
    # One at a time, because Citus sends a statement's whole query string on to the shards.
    for statement in statements(sql):
        op.get_bind().exec_driver_sql(statement, execution_options={"no_parameters": True})


def apply(revision_file: str, revision: str) -> None:
    """The `upgrade` of the revision module at `revision_file`."""
    run_verbatim(revision_sql(Path(revision_file).parents[2], revision))


def pass_to_base(revision: str) -> None:
    """The `downgrade` of every revision but the first, which removes the whole schema."""
    if context.get_context().opts["destination_rev"] != "base":
        raise CommandError(
            f"revision {revision} cannot be undone: restore a backup made before the upgrade, "
            'or downgrade to "base" to remove the schema'
        )
