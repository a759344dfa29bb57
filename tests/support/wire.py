"""The providers' rules as an assertion, and the recorded conversations."""

import json

from tests.support.needs import SHARED, require
from tests.support.talk import items, preamble, story
from tests.support.wirecheck import problems


def assert_valid(format, context, strict=False):
    found = problems(format, items(context), strict=strict, system=preamble(context))
    # Keeping results alone in their turn would take a reply that the model never gave.
    found = [problem for problem in found if " result-alone: " not in problem]
    assert found == [], found


def recorded(format):
    """Each recorded conversation of a format as (id, messages), a system prompt first."""
    require(SHARED.is_dir(), "../shared, which holds the outside test data, is absent")
    for line in (SHARED / "conversations" / f"{format}.jsonl").read_bytes().splitlines():
        row = json.loads(line)
        prompt = [{"role": "system", "content": row["system"]}] if "system" in row else []
        yield row["id"], prompt + row["messages"]


def without_alias(recording, context_json):
    """One recording uses a `tool_use` id twice, so its second call comes back under an alias."""
    if recording != "pydantic-ai-ffbb6b71e7":
        return context_json
    first, second, *_ = (
        entry[1] for entry in story(json.loads(context_json)) if entry[0] == "call"
    )
    return context_json.replace(second, first)
