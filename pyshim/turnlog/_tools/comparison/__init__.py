"""What the user sees beside what the model gets, as rows for `turnlog show` and the inspector."""

from turnlog._tools.comparison.facts import RECONSTRUCTION, WHOLE, how_made, what_was_shared
from turnlog._tools.comparison.rows import Piece, Row, View, as_json, compare
from turnlog._tools.comparison.versions import hidden_version

__all__ = [
    "RECONSTRUCTION",
    "WHOLE",
    "Piece",
    "Row",
    "View",
    "as_json",
    "compare",
    "hidden_version",
    "how_made",
    "what_was_shared",
]
