"""Comparing databases by what pg_dump says of them."""

import subprocess


def schema_dump(pg_bin, dsn, *options):
    """The definitions, grants and comments, as lines."""
    command = [pg_bin / "pg_dump", "--schema-only", *options, "--dbname", dsn]
    dump = subprocess.check_output(command, encoding="utf-8")
    # Recent versions bracket each dump with a random key.
    keys = ("\\restrict", "\\unrestrict")
    return [line for line in dump.splitlines() if not line.startswith(keys)]
