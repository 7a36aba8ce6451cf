"""The benchmarks' measuring, judging and reporting. No peer is needed, and no speed is asserted."""

import os
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import contextmanager, nullcontext
from pathlib import Path
from xml.etree import ElementTree as ET

import numpy as np
import pytest

import tensorwell as tw
from benchmarks import __main__ as command
from benchmarks import payloads, processes
from benchmarks.cases import Case, Comparison, Pace, System, handing, labels, no_server, race
from benchmarks.payloads import WrongBytes
from benchmarks.report import chart, page, tables
from benchmarks.results import Result, Run
from benchmarks.runner import Runner, schedule
from benchmarks.suites import SUITES, headline
from benchmarks.systems.local import SEGMENTS
from benchmarks.systems.ours import EMBEDDED
from benchmarks.trials import Probed, Timed
from benchmarks.workloads import serving, storing
from benchmarks.workloads.wide import performing
from harness import ROOT, KiB, eventually

BRIEF = Pace(rounds=3, seconds=0, calls=1)


class Forgetful:
    """A very fast store: it ignores every put but the first."""

    def __init__(self):
        self.arrays = {}

    def put(self, name, array):
        self.arrays.setdefault(name, array.copy())

    def get(self, name):
        return self.arrays[name]


def serve_forgetful(place):
    return nullcontext(handing(Forgetful()))


def result_of(comparison, **samples):
    return Result("work", "seconds", [comparison], samples)


def status_of(comparison, absent=(), **samples):
    result = result_of(comparison, **samples)
    result.absent = dict.fromkeys(absent, "needs it")
    return result.verdicts()[0].status


def run_of(**suites):
    return Run({"Processor": "two cores"}, partial=False, suites=suites)


def texts_in(folder):
    return {path.name: path.read_text() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def manual(tmp_path, monkeypatch):
    """Copies of the real pages, so that their markers are tested too."""
    root = tmp_path / "manual"
    (root / "docs").mkdir(parents=True)
    for name in ("README.md", "docs/performance.md"):
        (root / name).write_text(page.rewrite((ROOT / name).read_text(), "results", "old figures"))
    monkeypatch.setattr(page, "ROOT", root)
    return root


def test_a_turn_times_the_call_and_the_release_but_not_the_preparation(monkeypatch):
    clock = [0]
    monkeypatch.setattr("benchmarks.trials.perf_counter", lambda: clock[0])

    def spend(seconds):
        clock[0] += seconds

    class Costly:
        def __init__(self):
            spend(2)

        def __del__(self):
            spend(1)

    trial = Timed(Costly, pytest.fail, lambda: spend(10))
    assert trial.turn(seconds=0, calls=9) == [3]
    assert trial.turn(seconds=30, calls=9) == [3, 3, 3]
    assert trial.turn(seconds=1000, calls=2) == [3, 3]


def test_everyone_has_one_turn_a_round_in_changing_order():
    turns = list(schedule(["a", "b", "c"], 30))
    rounds = [tuple(turns[start : start + 3]) for start in range(0, 90, 3)]
    assert {tuple(sorted(each)) for each in rounds} == {("a", "b", "c")}
    assert {each[0] for each in rounds} == {"a", "b", "c"}


def test_median_and_p99():
    result = result_of(Comparison("many"), many=list(range(200, 0, -1)), few=[3, 9, 1])
    assert result.figures("many") == ("many", 100.5, 198, 200)
    assert result.figures("few") == ("few", 3, 9, 9)


def test_a_speedup_is_held_against_the_fastest_rival():
    comparison = Comparison("ours", ("slow", "fast"), speedup=2)
    [verdict] = result_of(comparison, ours=[1], slow=[9], fast=[1.9]).verdicts()
    assert (verdict.rival.label, verdict.ratio, verdict.status) == ("fast", 1.9, "missed")
    assert status_of(comparison, ours=[1], slow=[9], fast=[2]) == "met"


def test_limits():
    assert status_of(Comparison("ours", limit=5), ours=[1, 5, 9]) == "met"
    assert status_of(Comparison("ours", limit=5, worst=True), ours=[1, 5, 9]) == "missed"
    assert status_of(Comparison("ours", ("base",), limit=2), ours=[9], base=[7]) == "met"
    assert status_of(Comparison("ours", ("base",), limit=2), ours=[9], base=[6]) == "missed"


def test_a_target_can_be_missed_but_not_met_while_a_rival_is_absent():
    comparison = Comparison("ours", ("here", "gone"), speedup=2)
    assert status_of(comparison, ["gone"], ours=[1], here=[9]) == "absent"
    assert status_of(comparison, ["gone"], ours=[9], here=[1]) == "missed"
    assert status_of(comparison, ["here", "gone"], ours=[1]) == "absent"
    assert status_of(Comparison("ours", limit=1), ["ours"]) == "absent"


@pytest.mark.parametrize(
    "spoil",
    [
        lambda array: array[:-1],
        lambda array: array.view(np.int32),
        lambda array: array.tobytes(),
        lambda array: np.roll(array, 1 << 18),
        lambda array: np.append(array[:-1], np.nextafter(array[-1], np.float32(2))),
    ],
)
def test_any_difference_is_wrong_bytes(spoil):
    array = payloads.payload(3 << 20)
    payloads.expect_same({"x": array.copy()}, {"x": array})
    with pytest.raises(WrongBytes):
        payloads.expect_same({"x": spoil(array)}, {"x": array})


def test_random_values_must_have_the_right_distribution_to_the_end():
    drawn, expected = np.random.default_rng(0).random((2, 3 << 20), np.float32)
    payloads.expect_same_distribution(drawn, expected)
    drawn[-(1 << 18) :] = 0
    for wrong in (drawn, np.full_like(drawn, 0.5), np.full_like(drawn, np.nan)):
        with pytest.raises(WrongBytes):
            payloads.expect_same_distribution(wrong, expected)


def test_refusals_do_not_count_as_throughput():
    assert serving.requests_per_second("Requests/sec:   9876.50\n") == 9876.5
    with pytest.raises(WrongBytes):
        serving.requests_per_second("  Non-2xx or 3xx responses: 3\nRequests/sec:   9876.50\n")


def test_real_contestants_are_measured_and_missing_ones_are_absent():
    missing = System("missing", no_server, ("no_such_module",), ("no-such-program",))
    ours, *rivals = (system.doing(storing.put, KiB) for system in (EMBEDDED, SEGMENTS, missing))
    with Runner() as runner:
        result = runner.run(race("put", ours, rivals, 1e-9, pace=BRIEF))
        too_large = runner.run(race("put", ours, [], 1, memory=1 << 60))
    assert result.error is None
    assert {label: len(samples) for label, samples in result.samples.items()} == {
        EMBEDDED.label: 3,
        SEGMENTS.label: 3,
    }
    assert result.absent == {"missing": "needs no_such_module, no-such-program"}
    assert "absent: missing" in tables.for_terminal("targets", [result])
    assert too_large.absent == {EMBEDDED.label: "needs 1 EiB of free memory"}


def test_wrong_bytes_fail_the_run_and_publish_nothing(monkeypatch, manual, capsys):
    cheat = System("cheat", serve_forgetful).doing(storing.put, KiB)
    monkeypatch.setitem(SUITES, "headline", lambda quick: [race("put", cheat, [], 1, pace=BRIEF)])
    before = texts_in(manual)
    assert command.main(["--publish"]) == 1
    printed = capsys.readouterr()
    assert "**failed**" in printed.out
    assert "put failed in cheat" in printed.err
    assert "WrongBytes: byte" in printed.err
    assert texts_in(manual) == before


def hang_untidily(place, note):
    with processes.running(["sleep", 600]) as child:
        segment = processes.SHARED_MEMORY / f"{place.memory.name}.0"
        segment.touch()
        paths = f"{place.memory} {place.disk} {segment}"
        Path(note).write_text(f"{os.getpid()} {child.pid} {paths}\n")
        yield Probed(lambda: time.sleep(600))


def has_ended(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].startswith("Z")
    except (FileNotFoundError, ProcessLookupError):
        return True


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=lambda each: each.name)
def test_an_interrupted_run_leaves_nothing_behind(number, tmp_path):
    note = tmp_path / "note"
    program = f"""if True:
        import runpy, signal, sys
        sys.path.append("tests")
        from test_benchmarks import *
        hanging = System("hanging", no_server).doing(hang_untidily, {str(note)!r})
        SUITES["targets"] = lambda quick: [race("hang", hanging, [], 1)]
        signal.signal(signal.SIGINT, signal.default_int_handler)
        del sys.modules["benchmarks.__main__"]
        runpy.run_module("benchmarks", run_name="__main__")
    """
    with subprocess.Popen([sys.executable, "-c", program, "targets"], cwd=ROOT) as run:
        try:
            eventually(lambda: note.exists() and note.read_text().endswith("\n"), 60)
        finally:
            run.send_signal(number)
    assert run.returncode == 130
    worker, child, *paths = note.read_text().split()
    eventually(lambda: has_ended(worker) and has_ended(child))
    assert [path for path in paths if Path(path).exists()] == []


def test_the_users_settings_do_not_reach_contestants(monkeypatch):
    monkeypatch.setenv("TENSORWELL_ETCD", "theirs")
    with processes.running(["env"], {"OURS": "1"}, stdout=subprocess.PIPE) as process:
        settings = process.stdout.read().decode()
    assert "OURS=1" in settings
    assert "TENSORWELL_" not in settings


@pytest.mark.parametrize("quick", [False, True])
@pytest.mark.parametrize("suite", SUITES)
def test_cases_have_distinct_names_and_compare_their_own_contestants(suite, quick):
    cases = list(SUITES[suite](quick))
    assert max(Counter(case.name for case in cases).values()) == 1
    for case in cases:
        compared = {label for each in case.comparisons for label in (each.subject, *each.rivals)}
        assert compared == set(labels(case.contestants)), case.name
        assert suite != "targets" or all(each.has_target for each in case.comparisons)


def test_contestants_need_distinct_labels():
    contestant = EMBEDDED.doing(storing.put, KiB)
    with pytest.raises(ValueError, match="same label"):
        Case("twins", [contestant, contestant], [])


def test_every_operation_of_the_wide_suite_agrees_with_numpy():
    operations = [each for each in performing.OPERATIONS.values() if not each.needs_torch]
    with processes.scratch() as place, EMBEDDED.serve(place) as opener:
        for operation in operations:
            workload = contextmanager(performing.in_store)
            given = operation.inputs[0]
            with opener() as client, workload(client, operation.name, given, awaited=True) as trial:
                trial.warm_up(seconds=0, calls=1)


def test_the_wide_suite_names_every_public_call():
    source = "".join(path.read_text() for path in Path(performing.__file__).parent.glob("*.py"))
    calls = {
        name
        for kind in (tw.Store, tw.Tensor)
        for name in set(dir(kind)) - set(dir(tw.TensorInfo)) - {"close", "wait"}
        if not name.startswith("_") and callable(getattr(kind, name))
    }
    assert {name for name in calls if f".{name}(" not in source} == set()


def test_amounts_and_ratios_read_well():
    seconds = [tables.amount(each, "seconds") for each in (5e-7, 3.216e-5, 9.996e-4, 0.1, 12.34)]
    assert seconds == ["500 ns", "32.2 µs", "1 ms", "100 ms", "12.3 s"]
    assert tables.amount(64 << 20, "bytes") == "64 MiB"
    assert [tables.times(each)[:-1] for each in (104.4, 1.5, 0.001234)] == ["104", "1.5", "0.0012"]


def test_wide_is_printed_worst_first():
    comparisons = [Comparison("ours", ("NumPy",))]
    results = [
        Result(f"{name}: tiny", "seconds", comparisons, {"ours": [seconds], "NumPy": [4]})
        for name, seconds in (("middle", 2), ("worst", 8), ("best", 1))
    ]
    rows = tables.for_terminal("wide", results).splitlines()[2:]
    assert [row.split()[1] for row in rows] == ["worst:", "middle:", "best:"]


def headline_run(**ratios):
    comparisons = [Comparison("ours", ("peer (TCP)",))]
    return run_of(
        headline=[
            Result(name, "seconds", comparisons, {"ours": [0.002], "peer (TCP)": [0.002 * ratio]})
            for name, ratio in ratios.items()
        ]
    )


def test_users_see_wins_ties_and_losses():
    verdicts = tables.verdicts_of(headline_run(win=3.04, tie=0.98, loss=0.4).suites["headline"])
    lines = tables.for_users(verdicts).splitlines()[2:]
    assert [[cell.strip() for cell in line.strip("|").split("|")] for line in lines] == [
        ["win", "2 ms", "peer (TCP): 6.08 ms", f"{tables.times(3)} faster"],
        ["tie", "2 ms", "peer (TCP): 1.96 ms", "as fast"],
        ["loss", "2 ms", "peer (TCP): 800 µs", f"**{tables.times(2.5)} slower**"],
    ]
    assert chart.bars_of(verdicts)[2] == ("loss, vs peer", pytest.approx(0.4))


def test_the_readme_asks_for_rows_that_exist():
    assert set(headline.IN_THE_README) <= {case.name for case in headline.cases(quick=False)}


def test_publishing_from_a_file_writes_the_page_the_chart_and_the_readme(manual, tmp_path):
    pytest.importorskip("matplotlib")
    featured, kept = headline.IN_THE_README[0], tmp_path / "run.json"
    run = headline_run(**{featured: 3, "A further row": 0.5})
    run.save(kept)
    assert Run.load(kept) == run
    assert command.main(["--from", str(kept)]) == 0

    texts = texts_in(manual)
    readme, performance = texts["README.md"], texts["performance.md"]
    assert "old figures" not in readme + performance
    assert featured in readme
    assert "A further row" not in readme
    for text in (featured, "A further row", "- Processor: two cores", "](performance.svg)"):
        assert text in performance
    words = {
        text.strip() for text in ET.parse(manual / "docs/performance.svg").getroot().itertext()
    }
    assert {"A further row, vs peer", f"{tables.times(2)} slower"} <= words
    assert command.main(["--from", str(kept)]) == 0
    assert texts_in(manual) == texts


def test_an_incomplete_run_or_a_page_without_markers_is_refused(manual):
    path = manual / "docs/performance.md"
    path.write_text(path.read_text().replace("<!-- /hardware -->", ""))
    before = texts_in(manual)
    lonely = headline_run(work=2)
    lonely.suites["headline"][0].absent["Redis"] = "needs redis-server"
    for run, complaint in (
        (headline_run(work=2), "/hardware"),
        (Run({}, partial=True, suites={"headline": []}), "whole headline suite"),
        (run_of(wide=[]), "whole headline suite"),
        (lonely, "Redis needs redis-server"),
    ):
        with pytest.raises(page.Unpublishable, match=complaint):
            page.publish(run, manual)
    assert texts_in(manual) == before


def test_cases_are_chosen_by_suite_and_by_name(capsys):
    assert command.main(["spine", "--list", "-k", "EMPTY 1 ", "-k", "first"]) == 0
    assert capsys.readouterr().out.splitlines() == [
        "spine: empty 1 KiB",
        "spine: empty 1 MiB",
        "spine: first put 256 MiB",
    ]


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["spines"], "no suite 'spines'"),
        (["-k", "nothing of the kind"], "no case"),
        (["--quick", "--publish"], "whole headline suite"),
        (["wide", "--publish"], "whole headline suite"),
        (["--json", "/no/such/run.json"], "no folder"),
        (["--from", __file__], "not a file that --json wrote"),
    ],
)
def test_mistakes_are_refused_before_anything_runs(arguments, complaint, capsys):
    with pytest.raises(SystemExit):
        command.main(arguments)
    assert complaint in capsys.readouterr().err
