"""What the user sees beside what the model gets, as rows for `turnlog show` and the inspector."""

from turnlog._tools.comparison.facts import RECONSTRUCTION, how_made, what_was_shared
from turnlog._tools.comparison.rows import Piece, Row, View, as_json, compare

__all__ = [
    "RECONSTRUCTION",
    "Piece",
    "Row",
    "View",
    "as_json",
    "compare",
    "how_made",
    "what_was_shared",
]
