"""Stacked bars of tokens by day and model. Lengths are percentages of the plot."""

from collections import Counter
from dataclasses import dataclass
from datetime import date
from math import ceil

_COLOURS = 7
_MOST_LEVELS = 6
_DAY_LABELS = 8


@dataclass(frozen=True)
class Bar:
    day: date
    model: str
    tokens: int
    colour: int
    x: float
    y: float
    width: float
    height: float


@dataclass(frozen=True)
class Chart:
    bars: list[Bar]
    legend: list[tuple[str, int]]
    """Each colour's model and total."""
    levels: list[tuple[float, int]]
    days: list[tuple[float, date]]


def _round_step(highest: int) -> int:
    steps = (digit * 10**power for power in range(40) for digit in (1, 2, 5))
    return int(next(step for step in steps if step * _MOST_LEVELS >= highest))


def chart_of(days: list[date], tokens: dict[tuple[date, str], int]) -> Chart:
    """The models that used least share the last colour."""
    by_model: Counter[str] = Counter()
    by_day: Counter[date] = Counter()
    for (day, model), count in tokens.items():
        by_model[model] += count
        by_day[day] += count
    ranked = by_model.most_common()
    legend, rest = ranked[:_COLOURS], ranked[_COLOURS:]
    if rest:
        legend.append(("other models", sum(total for _, total in rest)))
    highest = max([1, *by_day.values()])
    step = _round_step(highest)
    top, slot = step * ceil(highest / step), 100 / len(days)
    bars = []
    for column, day in enumerate(days):
        x, y = (column + 0.15) * slot, 100.0
        for rank, (model, _) in enumerate(ranked):
            if (count := tokens.get((day, model), 0)) > 0:
                y -= (height := 100 * count / top)
                bars.append(Bar(day, model, count, min(rank, _COLOURS), x, y, 0.7 * slot, height))
    levels = [(100 - 100 * level / top, level) for level in range(0, top + 1, step)]
    labelled = range(len(days) - 1, -1, -(len(days) // _DAY_LABELS + 1))
    return Chart(bars, legend, levels, [((n + 0.5) * slot, days[n]) for n in labelled])
