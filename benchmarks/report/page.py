"""Writing a run of the headline suite into the performance page, its chart and the README."""

import re
from pathlib import Path

from benchmarks.report import chart, tables
from benchmarks.results import Run
from benchmarks.suites.headline import IN_THE_README

ROOT = Path(__file__).parents[2]
SUITE = "headline"


class Unpublishable(Exception):
    pass


def publish(run: Run, root: Path) -> None:
    """A refusal changes nothing."""
    _check(run)
    verdicts = tables.verdicts_of(run.suites[SUITE])
    readme, page = root / "README.md", root / "docs/performance.md"
    picture = page.with_suffix(".svg")

    few = [verdict for verdict in verdicts if verdict.result.name in IN_THE_README]
    results = f"{tables.for_users(verdicts)}\n\n![The same results as a chart]({picture.name})"
    hardware = "\n".join(f"- {name}: {text}" for name, text in run.hardware.items())
    with_results = rewrite(page.read_text("utf-8"), "results", results)
    files = {
        readme: rewrite(readme.read_text("utf-8"), "results", tables.for_users(few)),
        page: rewrite(with_results, "hardware", hardware),
        picture: chart.draw(chart.bars_of(verdicts)),
    }
    for path, text in files.items():
        path.write_text(text, "utf-8")


def rewrite(text: str, name: str, section: str) -> str:
    opening, closing = f"<!-- {name} -->", f"<!-- /{name} -->"
    between = re.compile(f"{re.escape(opening)}.*?{re.escape(closing)}", re.DOTALL)
    rewritten, count = between.subn(lambda _: f"{opening}\n\n{section}\n\n{closing}", text)
    if count != 1:
        raise Unpublishable(f"the page needs one {opening} and one {closing} after it")
    return rewritten


def _check(run: Run) -> None:
    if run.partial or SUITE not in run.suites:
        raise Unpublishable(f"only the whole {SUITE} suite is published, without --quick or -k")
    for result in run.suites[SUITE]:
        if result.error:
            raise Unpublishable(f"{result.name!r} failed, so nothing is published")
        # Without its fastest rival, a row would flatter us.
        for label, reason in result.absent.items():
            raise Unpublishable(f"{label} {reason}, so nothing is published")
