"""The outside test data: a checker of the providers' rules, and recorded conversations."""

import json
import runpy
from functools import cache

from tests.support.needs import SHARED, require
from tests.support.talk import FORMATS, items


def _shared(name):
    require(SHARED.is_dir(), "../shared, which holds the outside test data, is absent")
    return SHARED / name


@cache
def _checker():
    return runpy.run_path(str(_shared("wirecheck.py")))["problems"]


def assert_valid(format, context, strict=False):
    """Skips the rest of the test where the checker is absent, so call it last."""
    problems = _checker()(format, items(context), strict=strict)
    assert problems == [], problems


def recorded(format):
    """Each recorded conversation of a format as (id, messages), a system prompt first."""
    assert format in FORMATS
    for line in _shared(f"conversations/{format}.jsonl").read_bytes().splitlines():
        row = json.loads(line)
        prompt = [{"role": "system", "content": row["system"]}] if "system" in row else []
        yield row["id"], prompt + row["messages"]
