"""The SQL that installs or upgrades the schema, put together from sql/ and migrations/."""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from turnlog.errors import SchemaError

CHECKSUMS = "migrations/released.json"
VERSIONS = "migrations/versions"
# These were released as one text each, which lays down the code of its time.
WITH_OWN_CODE = ("0001", "0002")

_INCLUDE = "-- include "
_TOKEN = re.compile(
    r"""--[^\n]* | /\*.*?\*/ | \bE'(?:\\.|''|[^'\\])*' | '[^']*' | "[^"]*" | (\$\w*\$).*?\1
        | \b(?P<opens>CASE|BEGIN\s+ATOMIC)\b | \b(?P<closes>END)\b | (?P<ends>;)""",
    re.I | re.S | re.X,
)


def statements(sql: str) -> Iterator[str]:
    """A script, cut where psql would cut it."""
    start = depth = 0
    for token in _TOKEN.finditer(sql):
        depth += bool(token["opens"]) - bool(token["closes"])
        if token["ends"] and depth == 0:
            yield sql[start : token.end()]
            start = token.end()
    yield sql[start:]


def checksum(sql: str) -> str:
    return hashlib.sha256(sql.encode()).hexdigest()


def heading(title: str) -> str:
    return f"\n-- ======== {title} ========\n"


@dataclass(frozen=True)
class Sources:
    """`root` holds sql/ and migrations/: it is the checkout, or a wheel's copy."""

    root: Path

    def install(self) -> str:
        """The schema as sql/ has it."""
        return self._joined(self._manifest())

    def tables(self) -> str:
        return self._joined(filter(_is_table, self._manifest()))

    def citus(self) -> str:
        return self._read("sql/citus.sql")

    def released(self) -> dict[str, str]:
        """The checksum of each released revision."""
        return dict(json.loads(self._read(CHECKSUMS)))

    def revision(self, revision: str) -> str:
        """Its table changes: a folder of files until it is released, and then one frozen text."""
        if revision not in self.released():
            files = sorted((self.root / VERSIONS / revision).glob("*.sql"))
            return self._joined(f"{VERSIONS}/{revision}/{file.name}" for file in files)
        sql = self._read(f"{VERSIONS}/{revision}.sql")
        if checksum(sql) != self.released()[revision]:
            raise _changed(revision)
        return sql

    def seal(self) -> str:
        """The line by which a released revision names the sql/ that it was released with."""
        return f"-- Released with the sql/ of SHA-256 {checksum(self.install() + self.citus())}.\n"

    def check_sealed(self, head: str) -> None:
        """Otherwise two databases at one released revision could have different code."""
        if head in self.released() and not self.revision(head).startswith(self.seal()):
            raise _changed(head)

    def from_0001(self) -> str:
        """Revision 0002 goes by bare names, so a DBA's objects get other names while it runs."""
        before = self._survey("0001") + self.steps("set_aside")
        return before + self.revision("0002") + self.steps("put_back")

    def remove_code(self, installed: str) -> str:
        steps = self.steps("remember", "detach", "check_dependents", "drop_code")
        return heading(f"The code of revision {installed} goes") + self._survey(installed) + steps

    def lay_code(self) -> str:
        code = self._joined(name for name in self._manifest() if not _is_table(name))
        citus_tables, citus_code = self._citus_layer()
        parts = [
            heading("The code, as sql/ has it"),
            citus_tables,
            self.steps("statistics", "keep_types"),
            *(
                f"{each}\nCALL turnlog._keep_types();" if "CREATE TYPE" in each else each
                for each in statements(code)
            ),
            self.steps("drop_types"),
            citus_code,
            self.steps("restore_grants", "publish", "hand_over", "reattach", "check_kept"),
        ]
        return "".join(parts)

    def steps(self, *names: str) -> str:
        return self._joined(f"migrations/steps/{name}.sql" for name in names)

    def _survey(self, installed: str) -> str:
        """Lock the schema, and tell turnlog's objects from a DBA's by that release's list."""
        listed = self._read(f"{VERSIONS}/{installed}.objects")
        return (
            "DO $$\nBEGIN\n"
            f"    PERFORM set_config('turnlog_upgrade.from', '{installed}', true);\n"
            f"    PERFORM set_config('turnlog_upgrade.listed', $list$\n{listed}$list$, true);\n"
            f"END\n$$;\n{self.steps('lock', 'ownership', 'check_alterations')}"
        )

    def _citus_layer(self) -> list[str]:
        """The two marked parts of sql/citus.sql, each to run only on a distributed database."""
        mark, end = "\n-- Upgrades run from here", "\n-- to here.\n"
        guard = "IF current_setting('turnlog_upgrade.distributed')::boolean THEN"
        return [
            f"\nDO $citus$ BEGIN {guard}{mark}{part.partition(end)[0]}\nEND IF; END $citus$;\n"
            for part in self.citus().split(mark)[1:]
        ]

    def _manifest(self) -> list[str]:
        lines = self._read("sql/manifest.txt").splitlines()
        return [f"sql/{name}" for line in lines if (name := line.partition("#")[0].strip())]

    def _joined(self, names: Iterable[str]) -> str:
        """A line `-- include PATH` stands for that file."""
        return "".join(
            self._joined([line.removeprefix(_INCLUDE)])
            if line.startswith(_INCLUDE)
            else f"{line}\n"
            for name in names
            for line in ["", f"-- {name}", *self._read(name).rstrip().split("\n")]
        )

    def _read(self, name: str) -> str:
        return (self.root / name).read_text(encoding="utf-8")


def _is_table(name: str) -> bool:
    return name.startswith("sql/tables/")


def _changed(revision: str) -> SchemaError:
    return SchemaError(
        f"revision {revision} is released, but its SQL has changed: put the change in a new "
        "revision, with `python migrations/release.py next MESSAGE`"
    )
