"""The ratios of the targets suite as bars, with a mark at each target."""

import io
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from benchmarks.report.tables import times
from benchmarks.results import Verdict

_COLOURS = {"met": "#2f7ebc", "missed": "#e08214", "absent": "#999999"}
_LEGEND = {"met": "met", "missed": "missed", "absent": "a rival was absent"}
# Text stays text, and the same results give the same file.
_STYLE = {"svg.fonttype": "none", "svg.hashsalt": "tensorwell", "font.size": 8}


class Bar(NamedTuple):
    label: str
    ratio: float
    target: float
    status: str


def bars_of(verdicts: Sequence[Verdict]) -> list[Bar]:
    bars, names = [], Counter(verdict.result.name for verdict in verdicts)
    for verdict in verdicts:
        target, label = verdict.comparison.speedup, verdict.result.name
        if target is None or verdict.ratio is None or verdict.rival is None:
            continue
        if names[label] > 1 and len({each.subject for each in verdict.result.comparisons}) > 1:
            label += f", {verdict.comparison.subject}"
        rival = verdict.rival.label.partition(" (")[0]
        bars.append(Bar(f"{label} vs {rival}", verdict.ratio, target, verdict.status))
    return bars


def draw(bars: Sequence[Bar]) -> str:
    """An SVG document."""
    import matplotlib as mpl
    from matplotlib.figure import Figure

    with mpl.rc_context(_STYLE):
        figure = Figure(figsize=(8, 0.9 + 0.17 * len(bars)), layout="constrained")
        axes = figure.subplots()
        for status, colour in _COLOURS.items():
            if chosen := {row: bar for row, bar in enumerate(bars) if bar.status == status}:
                lengths = [bar.ratio - 1 for bar in chosen.values()]
                axes.barh(list(chosen), lengths, 0.65, 1, color=colour, label=_LEGEND[status])
        rows, targets = range(len(bars)), [bar.target for bar in bars]
        axes.plot(targets, rows, "|", color="black", markersize=9, mew=1.6, label="target")
        for row, bar in enumerate(bars):
            axes.text(
                1.01, row, times(bar.ratio), va="center", transform=axes.get_yaxis_transform()
            )

        values = [1, *targets, *(bar.ratio for bar in bars)]
        axes.set_xscale("log", base=2)
        axes.set_xlim(min(values) / 1.2, max(values) * 1.2)
        axes.xaxis.set_major_formatter(lambda value, _: times(value))
        axes.set_xlabel("Tensorwell's speed over that of the fastest rival")
        axes.axvline(1, color="#666666", linewidth=0.8)
        axes.set_yticks(rows, [bar.label for bar in bars])
        axes.set_ylim(len(bars) - 0.4, -0.6)
        axes.tick_params(axis="y", length=0)
        axes.spines[["top", "right", "left"]].set_visible(False)
        figure.legend(loc="outside upper right", ncols=4, frameon=False)
        document = io.StringIO()
        figure.savefig(document, format="svg", metadata={"Date": None, "Creator": None})
    return document.getvalue()
