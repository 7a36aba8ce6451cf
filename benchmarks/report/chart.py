"""Each row's ratio as a bar: to the right where Tensorwell is faster, and to the left where not."""

import io
from collections.abc import Sequence
from typing import NamedTuple

from benchmarks.report.tables import in_words, times
from benchmarks.results import Verdict

_FASTER, _SLOWER = "#2f7ebc", "#e08214"
# Text stays text, and the same results give the same file.
_STYLE = {"svg.fonttype": "none", "svg.hashsalt": "tensorwell", "font.size": 9}


class Bar(NamedTuple):
    label: str
    ratio: float


def bars_of(verdicts: Sequence[Verdict]) -> list[Bar]:
    return [
        Bar(f"{each.result.name}, vs {each.rival.label.partition(' (')[0]}", each.ratio)
        for each in verdicts
        if each.rival and each.ratio
    ]


def draw(bars: Sequence[Bar]) -> str:
    """An SVG document."""
    import matplotlib as mpl
    from matplotlib.figure import Figure

    rows, ratios = range(len(bars)), [bar.ratio for bar in bars]
    with mpl.rc_context(_STYLE):
        figure = Figure(figsize=(9, 0.7 + 0.22 * len(bars)), layout="constrained")
        axes = figure.subplots()
        colours = [_FASTER if ratio >= 1 else _SLOWER for ratio in ratios]
        axes.barh(rows, [ratio - 1 for ratio in ratios], 0.65, 1, color=colours)
        for row, ratio in enumerate(ratios):
            axes.text(1.01, row, in_words(ratio), va="center", transform=axes.get_yaxis_transform())

        axes.set_xscale("log", base=2)
        axes.set_xlim(min(1, *ratios) / 1.2, max(1, *ratios) * 1.2)
        axes.xaxis.set_major_formatter(lambda value, _: times(value))
        axes.set_xlabel("Speed, relative to the fastest alternative")
        axes.axvline(1, color="#666666", linewidth=0.8)
        axes.set_yticks(rows, [bar.label for bar in bars])
        axes.set_ylim(len(bars) - 0.4, -0.6)
        axes.tick_params(axis="y", length=0)
        axes.spines[["top", "right", "left"]].set_visible(False)
        document = io.StringIO()
        figure.savefig(document, format="svg", metadata={"Date": None, "Creator": None})
    return document.getvalue()
