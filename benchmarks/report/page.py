"""Writing a run into the performance page, between its markers, and into its chart."""

import re
from pathlib import Path

from benchmarks.report import chart, tables
from benchmarks.results import Run

PAGE = Path(__file__).parents[2] / "docs" / "performance.md"


class Unpublishable(Exception):
    pass


def publish(run: Run, page: Path = PAGE) -> None:
    """The tables of suites that did not run stay as they are. A refusal changes nothing."""
    if run.partial:
        raise Unpublishable("only whole suites are published, without --quick or -k")
    if run.failures:
        raise Unpublishable(f"{run.failures[0].name!r} failed, so nothing is published")
    sections = {suite: tables.for_page(suite, results) for suite, results in run.suites.items()}
    sections["hardware"] = "\n".join(f"- {name}: {text}" for name, text in run.hardware.items())
    picture, text = page.with_suffix(".svg"), page.read_text("utf-8")
    if "targets" in sections:
        sections["targets"] = f"![Ratios and targets]({picture.name})\n\n{sections['targets']}"
    for name, section in sections.items():
        text = rewrite(text, name, section)
    if "targets" in run.suites:
        drawing = chart.draw(chart.bars_of(tables.verdicts_of(run.suites["targets"])))
        picture.write_text(drawing, "utf-8")
    page.write_text(text, "utf-8")


def rewrite(text: str, name: str, section: str) -> str:
    opening, closing = f"<!-- {name} -->", f"<!-- /{name} -->"
    between = re.compile(f"{re.escape(opening)}.*?{re.escape(closing)}", re.DOTALL)
    rewritten, count = between.subn(lambda _: f"{opening}\n\n{section}\n\n{closing}", text)
    if count != 1:
        raise Unpublishable(f"the page needs one {opening} and one {closing} after it")
    return rewritten
