"""Template filters for stored text. None returns markup."""

import re

import msgspec

_FEW_TERMS = 20


def indented(text: str) -> str:
    """A JSON object or list laid out, with each value spelled as it was. Else the text itself."""
    if not text.lstrip().startswith(("{", "[")):
        return text
    try:
        text = msgspec.json.format(text, indent=2)
    except (ValueError, RecursionError):
        return text
    # A page would spell these as \x7f, which is not JSON.
    return re.sub("[\x7f-\x9f]", lambda found: f"\\u{ord(found[0]):04x}", text)


def split_at_terms(text: str, query: str) -> list[str]:
    """The text in pieces, of which every second is a term of a search."""
    terms = "|".join(map(re.escape, query.split()[:_FEW_TERMS]))
    return re.split(f"(?<![a-z0-9])({terms})", text, flags=re.IGNORECASE) if terms else [text]
