"""The package shows what the docs name, and the shim's neighbours keep to its public surface."""

import ast
import re
import subprocess
import sys

import pytest

from tests.support.needs import CHECKOUT

PACKAGE = CHECKOUT / "pyshim/turnlog"
REFERENCE = (CHECKOUT / "docs/python.md").read_text().partition("## The package")[2]
DOCUMENTED = set(re.findall(r"`turnlog\.([a-z_]+)`", REFERENCE))
INSIDE = {"_connection", "_operations", "_schema", "_shared", "_tools"}
SHIM = {"store", "models", "errors", "_connection", "_operations"}
NEIGHBOURS = {"worker", "ui", "agents", "langgraph", "pydantic_ai", "local", "_tools"}


def imports(part):
    """Each file of a module or folder, with each dotted name that it imports from turnlog."""
    for file in [*PACKAGE.glob(f"{part}.py"), *PACKAGE.glob(f"{part}/**/*.py")]:
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                assert not getattr(node, "level", 0), f"{file} has a relative import"
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                for name in (prefix + alias.name for alias in node.names):
                    if name.startswith("turnlog."):
                        yield file.name, name.split(".")[1:]


def test_the_package_lists_its_documented_modules_and_five_folders():
    listed = {file.relative_to(PACKAGE).parts[0] for file in PACKAGE.rglob("*.py")}
    listed = {name.removesuffix(".py") for name in listed} - {"__init__", "__main__"}
    assert listed == DOCUMENTED | INSIDE


@pytest.mark.parametrize("part", sorted(NEIGHBOURS | {"_shared"}))
def test_a_neighbour_uses_only_the_public_surface(part):
    # The command installs and distributes the schema, so it alone may ask where that is kept.
    allowed = {part, "_shared"} | ({"_schema"} if part == "_tools" else set())
    found = list(imports(part))
    assert found
    for file, path in found:
        assert path[0] in allowed or not any(name.startswith("_") for name in path), file


@pytest.mark.parametrize("part", sorted(SHIM))
def test_the_shim_imports_no_neighbour(part):
    assert [(file, path) for file, path in imports(part) if path[0] in NEIGHBOURS] == []


def test_importing_turnlog_loads_only_the_shim():
    code = "import sys, turnlog; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    parts = {name.split(".")[1] for name in loaded if name.startswith("turnlog.")}
    assert parts == SHIM | {"_schema", "_shared"}
    assert not loaded & {"alembic", "sqlalchemy", "click", "rich", "flask"}
