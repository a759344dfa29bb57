"""turnlog works when installed away from the checkout, where sql/ is not beside it."""

import os
import shutil
import subprocess
import sys
from zipfile import ZipFile

import pytest

from tests.support.dumps import schema_dump
from tests.support.needs import CHECKOUT
from turnlog import migrate

UV = (sys.executable, "-m", "uv", "--quiet")
GIT = ("git", "-c", "user.name=Test", "-c", "user.email=test@example.com")


def run(*command, cwd):
    # uv is told to trust the machine's certificates, as pip does.
    environment = os.environ | {"UV_SYSTEM_CERTS": "true"}
    environment.pop("PYTHONPATH", None)
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def as_wheel(source):
    """Built by way of the source distribution, as a release is."""
    run(*UV, "build", cwd=source)
    (wheel,) = (source / "dist").glob("*.whl")
    return wheel


def as_git_url(source):
    for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Snapshot"]):
        run(*GIT, *step, cwd=source)
    return f"git+{source.as_uri()}"


@pytest.fixture(params=[as_wheel, as_git_url], ids=["wheel", "git"])
def command(request, tmp_path):
    """The `turnlog` of a new environment that has no extras, its source since deleted."""
    source = tmp_path / "source"
    shutil.copytree(CHECKOUT, source, ignore=shutil.ignore_patterns(".*", "dist", "__pycache__"))
    run(*UV, "venv", "--python", sys.executable, "env", cwd=tmp_path)
    run(*UV, "pip", "install", "--python", "env", request.param(source), cwd=tmp_path)
    shutil.rmtree(source)
    return lambda *arguments: run(tmp_path / "env/bin/turnlog", *arguments, cwd=tmp_path)


def test_the_wheel_has_the_inspectors_templates_and_static_files(tmp_path):
    run(*UV, "build", "--wheel", "--out-dir", tmp_path, cwd=CHECKOUT)
    (wheel,) = tmp_path.glob("*.whl")
    package = CHECKOUT / "pyshim"
    files = package.glob("turnlog/_tools/inspector/[st]*/*")
    wanted = {file.relative_to(package).as_posix() for file in files}
    assert wanted and wanted <= set(ZipFile(wheel).namelist())


@pytest.mark.not_on_citus("compares dumps with an undistributed schema")
@pytest.mark.sweep(sample=1)
def test_an_installed_package_migrates_and_plays_the_demo(
    command, pg_bin, dsn, empty_dsn, private_home, monkeypatch
):
    assert command("migrate", "--sql").strip() == migrate.script().strip()

    command("demo")
    assert (private_home / "server/data/PG_VERSION").exists()

    monkeypatch.setenv("TURNLOG_DSN", empty_dsn)
    command("migrate")
    assert schema_dump(pg_bin, empty_dsn) == schema_dump(pg_bin, dsn)
