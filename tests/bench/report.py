"""Markdown tables on standard output, and the verdict on each target."""

import operator
from dataclasses import dataclass, field

COMPARISONS = {"at least": operator.ge, "at most": operator.le, "over": operator.gt}


def figure(value):
    """Three significant digits, or the whole number."""
    if isinstance(value, str):
        return value
    decimals = 0 if value >= 100 else 1 if value >= 10 else 2 if value >= 1 else 3
    return f"{value:,.{decimals}f}"


def print_table(title, header, rows, note=""):
    lines = [header, ["---"] * len(header), *rows]
    print(f"\n### {title}\n")
    print("\n".join(f"| {' | '.join(map(figure, line))} |" for line in lines), flush=True)
    if note:
        print(f"\n{note}", flush=True)


@dataclass
class Report:
    verdicts: list = field(default_factory=list)
    charted: dict = field(default_factory=dict)
    """By title, each contender's milliseconds."""

    def judge(self, what, ours, against, ratio, meaning, comparison, target):
        verdict = "met" if COMPARISONS[comparison](ratio, target) else "**missed**"
        self.verdicts.append(
            [what, ours, against, f"{ratio:.2f}x {meaning}", f"{comparison} {target:g}x", verdict]
        )

    def print_verdicts(self, note):
        if self.verdicts:
            header = ["", "turnlog", "against", "ratio", "target", "result"]
            print_table("Targets", header, self.verdicts, note)
