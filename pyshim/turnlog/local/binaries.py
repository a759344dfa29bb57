"""Finding PostgreSQL's programs on the machine, or installing conda-forge's."""

import asyncio
import os
import re
import shutil
import sys
from collections.abc import Iterator
from glob import glob
from pathlib import Path

import platformdirs
from filelock import FileLock

from turnlog.local.process import LocalServerError, is_root, run_program

OLDEST_MAJOR = 15
DEFAULT_MAJOR = 18
# Where packagers keep the server's programs off the PATH.
PACKAGED_DIRECTORIES = (
    "/usr/lib/postgresql/*/bin",
    "/usr/pgsql-*/bin",
    "/opt/homebrew/opt/postgresql@*/bin",
    "/usr/local/opt/postgresql@*/bin",
)


def find_binaries(major: int | None = None) -> Path:
    """A directory that holds initdb, pg_ctl and postgres.

    TURNLOG_POSTGRES, a major version or such a directory, comes before `major`. With neither,
    the machine's newest will do. A version that the machine lacks comes from conda-forge.
    """
    choice = os.environ.get("TURNLOG_POSTGRES", "")
    if choice.isdecimal():
        major = int(choice)
    elif choice:
        directory = Path(choice).expanduser().resolve()
        _require_supported(major_version(directory))
        return directory
    if major is not None:
        _require_supported(major)
    installed = dict(_installed())
    major = major or max(installed, default=DEFAULT_MAJOR)
    return installed.get(major) or _from_conda_forge(major)


def major_version(directory: Path) -> int:
    banner = run_program(directory / "postgres", "--version")
    found = re.search(r"\(PostgreSQL\) (\d+)", banner)
    if found is None:
        raise LocalServerError(f"{directory / 'postgres'} is not PostgreSQL")
    return int(found[1])


def _require_supported(major: int) -> None:
    if major < OLDEST_MAJOR:
        raise LocalServerError(f"turnlog needs PostgreSQL {OLDEST_MAJOR} or later, not {major}")


def _installed() -> Iterator[tuple[int, Path]]:
    """The machine's usable servers. The PATH's comes last, so that it wins its version."""
    directories = [Path(match) for pattern in PACKAGED_DIRECTORIES for match in glob(pattern)]
    if on_path := shutil.which("initdb"):
        directories.append(Path(on_path).resolve().parent)
    for directory in directories:
        try:
            major = major_version(directory)
        except LocalServerError:
            continue  # Client programs only, or out of the server account's reach.
        if major >= OLDEST_MAJOR:
            yield major, directory


def _from_conda_forge(major: int) -> Path:
    cache_path = platformdirs.site_cache_path if is_root() else platformdirs.user_cache_path
    cache = cache_path("turnlog")
    prefix = cache / f"postgresql-{major}"
    complete = prefix / ".complete"
    if complete.exists():
        return prefix / "bin"
    umask = os.umask(0o022)  # The server's account must be able to run what root installs.
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with FileLock(cache / "install.lock"):
            if not complete.exists():
                print(f"Installing PostgreSQL {major} into {prefix}", file=sys.stderr)
                shutil.rmtree(prefix, ignore_errors=True)
                asyncio.run(_install(major, prefix, cache / "packages"))
                complete.touch()
    except Exception as error:  # rattler's errors share no narrower base.
        raise LocalServerError(
            f"could not install PostgreSQL {major} from conda-forge: {error}\n"
            "Install PostgreSQL yourself, or name a running server in TURNLOG_DSN."
        ) from error
    finally:
        os.umask(umask)
    return prefix / "bin"


async def _install(major: int, prefix: Path, package_cache: Path) -> None:
    import rattler  # Slow to load, and needed once.

    records = await rattler.solve(
        ["conda-forge"], [f"postgresql {major}.*"], virtual_packages=rattler.VirtualPackage.detect()
    )
    await rattler.install(records, prefix, cache_dir=package_cache, show_progress=False)
