"""Markdown tables on standard output, and the ratios that sum them up."""

from dataclasses import dataclass, field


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
    ratios: list = field(default_factory=list)
    charted: dict = field(default_factory=dict)
    """By title, each contender's milliseconds."""

    def compare(self, what, ours, rival, theirs, unit="ms", speedup=False):
        """Records turnlog's figure as a multiple of another, or with `speedup` the inverse."""
        ratio = f"{theirs / ours:.2f}x as fast" if speedup else f"{ours / theirs:.2f}x"
        self.ratios.append(
            [what, f"{figure(ours)} {unit}", f"{rival}, {figure(theirs)} {unit}", ratio]
        )

    def print_ratios(self):
        if self.ratios:
            print_table("Ratios", ["", "turnlog", "against", "ratio"], self.ratios)
