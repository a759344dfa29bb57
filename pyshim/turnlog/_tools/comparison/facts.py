"""What `explain_reply` knows of a request, in plain words."""

from turnlog import RequestFacts
from turnlog._tools.cli.terminal import counted

RECONSTRUCTION = (
    "This is a reconstruction: the reply was stored without `seen`, so this is the whole context "
    "at its last input. The model may have been sent something else."
)
WHOLE = "This is the whole context. A reply may have been made under a window or a budget."
_BROKEN_BY = {
    "format": "the format changed",
    "configuration": "the instructions or tools changed",
    "summary": "a summary was saved or removed",
    "window": "the window moved",
    "limits": "images or files gave way to the provider's limits",
    "max_tokens": "more gave way to fit max_tokens",
    "version": "another version of a turn was chosen",
    "cache_marks": "the cache marks moved",
    "edit": "an earlier message changed, as by a retraction or a late result",
}


def how_made(facts: RequestFacts) -> str:
    """The request's format, window, budget and size."""
    names = ("format", "last_turns", "max_bytes", "step", "max_tokens")
    asked = ", ".join(f"{name} {value}" for name in names if (value := getattr(facts, name)))
    estimate = f", an estimated {counted(facts.tokens, 'token')}" if facts.tokens else ""
    size = f"{counted(facts.items, 'item')} in {counted(facts.bytes, 'byte')}{estimate}"
    return f"{'Read' if facts.exact else 'Rebuilt'} with {asked}: {size}."


def what_was_shared(facts: RequestFacts) -> str:
    """How much of it a prompt cache could have had, and why not more."""
    if facts.previous_reply is None:
        return "No request came before it."
    share = 100 * (facts.shared_bytes or 0) // max(facts.bytes, 1)
    shared = f"{facts.shared_items:,} of {counted(facts.items, 'item')}"
    why = _BROKEN_BY.get(facts.broken_by or "", facts.broken_by)
    broken = f"The prefix broke because {why}." if why else "Nothing broke the prefix."
    before = "the request before it" if facts.previous_exact else "a guess at the request before it"
    return f"It shares {shared} with {before} ({share}% of all its bytes). {broken}"
