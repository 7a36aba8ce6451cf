"""Results as Markdown tables, padded so that they read as well in a terminal."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from benchmarks.cases import Unit
from benchmarks.results import Figures, Result, Verdict
from tensorwell_core.sizes import format_size

_VERDICT_COLUMNS = ("Work", "Tensorwell", "Median", "p99", "Beside", "Median", "p99", "Ratio")


def for_terminal(suite: str, results: list[Result]) -> str:
    if suite == "wide":
        return "\n\n".join(map(worst_first, _by_subject(results).values()))
    return verdict_table(verdicts_of(results))


def for_users(verdicts: Sequence[Verdict]) -> str:
    """Medians only, and no targets."""
    rows = []
    for verdict in verdicts:
        assert verdict.subject
        assert verdict.rival
        unit = verdict.result.unit
        outcome = in_words(verdict.rival.median / verdict.subject.median)
        rows.append(
            (
                verdict.result.name,
                amount(verdict.subject.median, unit),
                f"{verdict.rival.label}: {amount(verdict.rival.median, unit)}",
                f"**{outcome}**" if outcome.endswith("slower") else outcome,
            )
        )
    return table(("Work", "Tensorwell", "Fastest alternative", "Tensorwell is"), rows)


def progress(result: Result) -> str:
    """One case, with every contestant."""
    lines = [result.name]
    width = max(map(len, [*result.samples, *result.absent]), default=0)
    for label, samples in result.samples.items():
        median, p99 = _cells(result.figures(label), result.unit)
        lines.append(f"  {label:{width}}  {median:>9}  p99 {p99:>9}  of {len(samples)}")
    lines += [f"  {label:{width}}  absent: {reason}" for label, reason in result.absent.items()]
    if result.error:
        lines.append(f"  FAILED in {result.error}")
    return "\n".join(lines)


def verdicts_of(results: Iterable[Result]) -> list[Verdict]:
    return [verdict for result in results for verdict in result.verdicts()]


def verdict_table(verdicts: Sequence[Verdict]) -> str:
    rows = [(*_figures(verdict), _target(verdict), _status(verdict)) for verdict in verdicts]
    return table((*_VERDICT_COLUMNS, "Target", "Result"), rows)


def worst_first(verdicts: Iterable[Verdict]) -> str:
    ordered = sorted(verdicts, key=lambda verdict: verdict.ratio or 0)
    return table((*_VERDICT_COLUMNS, ""), [(*_figures(each), _status(each)) for each in ordered])


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, *rows]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def amount(value: float, unit: Unit) -> str:
    if unit == "bytes":
        return format_size(round(value))
    for scale, name in ((1e9, "ns"), (1e6, "µs"), (1e3, "ms")):
        if abs(value) * scale < 999.5:
            return f"{_digits(value * scale)} {name}"
    return f"{_digits(value)} s"


def times(ratio: float | None) -> str:
    return (
        "" if ratio is None else f"{_digits(ratio, 2 if ratio < 0.1 else 3)}\N{MULTIPLICATION SIGN}"
    )


def in_words(ratio: float) -> str:
    factor = _digits(max(ratio, 1 / ratio), 2)
    if factor == "1":
        return "as fast"
    return f"{factor}\N{MULTIPLICATION SIGN} {'faster' if ratio > 1 else 'slower'}"


def _digits(value: float, count: int = 3) -> str:
    return np.format_float_positional(value, count, fractional=False, trim="-")


def _cells(figures: Figures | None, unit: Unit) -> tuple[str, str]:
    return (amount(figures.median, unit), amount(figures.p99, unit)) if figures else ("", "")


def _figures(verdict: Verdict) -> tuple[str, ...]:
    unit, has_limit = verdict.result.unit, verdict.comparison.limit is not None
    return (
        verdict.result.name,
        verdict.comparison.subject,
        *_cells(verdict.subject, unit),
        verdict.rival.label if verdict.rival else "",
        *_cells(verdict.rival, unit),
        "" if has_limit else times(verdict.ratio),
    )


def _target(verdict: Verdict) -> str:
    comparison = verdict.comparison
    if comparison.limit is None:
        return "" if comparison.speedup is None else f"≥ {times(comparison.speedup)}"
    limit = f"≤ {amount(comparison.limit, verdict.result.unit)}"
    return limit + " more" * bool(comparison.rivals) + " at worst" * comparison.worst


def _status(verdict: Verdict) -> str:
    if verdict.status == "absent":
        return f"absent: {', '.join(verdict.absent)}"
    return f"**{verdict.status}**" if verdict.status in ("missed", "failed") else verdict.status


def _by_subject(results: list[Result]) -> dict[str, list[Verdict]]:
    found = defaultdict(list)
    for verdict in verdicts_of(results):
        found[verdict.comparison.subject].append(verdict)
    return found
