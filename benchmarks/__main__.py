"""Time Tensorwell beside its peers. A missed target is a result; wrong bytes are a failure."""

import argparse
import signal
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from benchmarks import hardware
from benchmarks.cases import Case
from benchmarks.processes import STOP_SIGNALS
from benchmarks.report import page, tables
from benchmarks.results import Run
from benchmarks.runner import Runner
from benchmarks.suites import DEFAULT, SUITES

_INTERRUPTED = 130


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    partial = bool(options.quick or options.keywords)
    if options.source:
        if options.suites or partial or options.list or options.json:
            parser.error("--from publishes a whole file, and takes no other options")
        try:
            run = Run.load(options.source)
        except (OSError, ValueError, KeyError, TypeError) as error:
            parser.error(f"{options.source} is not a file that --json wrote: {error!r}")
    else:
        chosen = _choose(parser, options)
        if options.list:
            print("\n".join(f"{name}: {case.name}" for name in chosen for case in chosen[name]))
            return 0
        if options.publish and (partial or page.SUITE not in chosen):
            parser.error(f"--publish takes the whole {page.SUITE} suite, without --quick or -k")
        if options.json and not options.json.parent.is_dir():
            parser.error(f"--json: there is no folder {options.json.parent}")
        run = Run(hardware.describe(), partial)
        _measure(run, chosen, quick=options.quick)
        if options.json:
            run.save(options.json)
    return _report(run, publish=options.publish or bool(options.source))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("suites", nargs="*", help=f"of {', '.join(SUITES)}; by default, {DEFAULT}")
    add(
        "-k",
        dest="keywords",
        action="append",
        metavar="TEXT",
        help="only the cases with TEXT in their names; repeat it for more cases",
    )
    add("--quick", action="store_true", help="fewer and smaller cases, in two short rounds")
    add("--list", action="store_true", help="name the cases, and run nothing")
    add("--json", type=Path, metavar="FILE", help="keep every sample in FILE")
    add("--publish", action="store_true", help="rewrite docs/performance.md and the README")
    add("--from", dest="source", type=Path, metavar="FILE", help="publish FILE, and run nothing")
    return parser


def _choose(parser: argparse.ArgumentParser, options: argparse.Namespace) -> dict[str, list[Case]]:
    keywords = [keyword.lower() for keyword in options.keywords or [""]]
    chosen = {}
    for suite in options.suites or [DEFAULT]:
        if suite not in SUITES:
            parser.error(f"there is no suite {suite!r}; there are {', '.join(SUITES)}")
        cases = SUITES[suite](options.quick)
        if found := [case for case in cases if any(k in case.name.lower() for k in keywords)]:
            chosen[suite] = found
    if not chosen:
        parser.error("no case of these suites has that in its name; see --list")
    return chosen


def _measure(run: Run, chosen: Mapping[str, list[Case]], *, quick: bool) -> None:
    for suite, cases in chosen.items():
        results = run.suites[suite] = []
        with Runner(quick=quick) as runner:
            for case in cases:
                results.append(runner.run(case))
                print(tables.progress(results[-1]), flush=True)


def _report(run: Run, *, publish: bool) -> int:
    for suite, results in run.suites.items():
        print(f"\n## {suite}\n\n{tables.for_terminal(suite, results)}")
    for failure in run.failures:
        print(f"\n{failure.name} failed in {failure.error}", file=sys.stderr)
    if publish:
        try:
            page.publish(run, page.ROOT)
        except page.Unpublishable as error:
            print(error, file=sys.stderr)
            return 1
    return 1 if run.failures else 0


if __name__ == "__main__":
    for number in STOP_SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, signal.default_int_handler)
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)
