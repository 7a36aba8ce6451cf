"""Weights that a worker follows, and checkpoints from several ranks."""

from collections.abc import Iterator
from dataclasses import replace

from benchmarks.cases import Case, Comparison, Pace, System, bounded, no_server, race
from benchmarks.systems.ours import SHARED_MEMORY
from benchmarks.workloads import following, resharding
from tensorwell_core.limits import MiB

_OURS = replace(SHARED_MEMORY, modules=("torch",), spin_seconds=0.02)
_SAFETENSORS = System("safetensors", no_server, ("torch", "safetensors"), spin_seconds=0.02)
_FILES = System("torch's files", no_server, ("torch",))
_FOLDERS = replace(_FILES, label="torch's files, in a new folder")
_FEW = Pace(rounds=7)


def cases(quick: bool) -> Iterator[Case]:
    megabytes = 20 if quick else 500
    nbytes = megabytes * 10**6
    ours = _OURS.doing(following.publish_and_follow, nbytes)
    theirs = _SAFETENSORS.doing(following.rename_and_reload, nbytes)
    name = f"publish_module to the first answer, {megabytes} MB"
    yield race(name, ours, [theirs], 5, pace=_FEW, memory=8 * nbytes)
    yield bounded("live.current() with nothing new", _OURS.doing(following.nothing_new), 20e-6)
    ours = _OURS.doing(following.memory_of_a_swap, nbytes)
    name = f"private memory from a swap, {megabytes} MB"
    yield bounded(name, ours, MiB, worst=True, pace=Pace(3), unit="bytes", memory=5 * nbytes)

    targets: dict[resharding.Verb, float] = {"save": 5, "load": 2}
    for verb, speedup in targets.items():
        ours = _OURS.doing(resharding.in_a_store, verb, nbytes)
        theirs = _FILES.doing(resharding.in_files, verb, nbytes)
        name = f"dcp.{verb} on two ranks, {megabytes} MB"
        yield race(name, ours, [theirs], speedup, pace=_FEW, memory=10 * nbytes)
    if not quick:
        yield _spaced_saves(megabytes)


def _spaced_saves(megabytes: int) -> Case:
    nbytes = megabytes * 10**6
    ours = _OURS.doing(resharding.in_a_store, "save", nbytes, resharding.PAUSE_SECONDS)
    rivals = [
        _FILES.doing(resharding.in_files, "save", nbytes, resharding.PAUSE_SECONDS),
        _FOLDERS.doing(resharding.in_new_folders, nbytes, resharding.PAUSE_SECONDS),
    ]
    comparisons = [Comparison(ours.label, (rival.label,)) for rival in rivals]
    name = f"dcp.save on two ranks after a pause, {megabytes} MB"
    return Case(name, [ours, *rivals], comparisons, Pace(rounds=5), memory=14 * nbytes)
