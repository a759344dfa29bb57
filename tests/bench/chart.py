"""The head-to-head figures as one picture."""

import math

import matplotlib
from matplotlib.figure import Figure

from tests.bench.contenders.floor import Floor
from tests.bench.contenders.ours import Turnlog
from tests.bench.report import figure

COLOURS = {Turnlog.name: "#1565c0", Floor.name: "#d5d9de"}
PEER_COLOUR = "#8c959f"
STYLE = {"svg.fonttype": "none", "svg.hashsalt": "turnlog", "font.size": 10}


def _panel(axes, title, figures):
    ranked = dict(sorted(figures.items(), key=lambda entry: entry[1]))
    values = list(ranked.values())
    # One very slow store would flatten the rest, so its bar is cut and ends in an arrow.
    longest = min(values[-1], 4 * values[len(values) // 2])
    bars = axes.barh(
        list(ranked),
        [min(value, longest) for value in values],
        color=[COLOURS.get(name, PEER_COLOUR) for name in ranked],
    )
    labels = [f"{'→ ' if value > longest else ''}{figure(value)}" for value in values]
    axes.bar_label(bars, labels, padding=4)
    axes.set_title(title.capitalize().replace(", ", ",\n"), loc="left", weight="bold", size=11)
    axes.set(xlim=(0, longest * 1.22), xticks=[])
    axes.invert_yaxis()
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def draw(charted, path):
    """The path's suffix picks the file's format."""
    columns = min(2, len(charted))
    rows = math.ceil(len(charted) / columns)
    with matplotlib.rc_context(STYLE):
        picture = Figure(figsize=(5.2 * columns, 2.9 * rows + 0.3), layout="constrained")
        picture.get_layout_engine().set(hspace=0.08, h_pad=0.1, w_pad=0.1)
        for number, (title, figures) in enumerate(charted.items(), 1):
            _panel(picture.add_subplot(rows, columns, number), title, figures)
        picture.supxlabel("Median milliseconds; shorter is better. → marks a cut bar.", size=10)
        picture.savefig(path, metadata={"Date": None, "Creator": None})
