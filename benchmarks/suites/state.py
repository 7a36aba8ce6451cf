"""The targets for checkpoints, datasets of records, and scattered rows."""

from collections.abc import Iterator
from dataclasses import replace

from benchmarks.cases import Case, Comparison, Pace, System, bounded, no_server, race
from benchmarks.systems.local import TORCH
from benchmarks.systems.ours import EMBEDDED, HTTP, SHARED_MEMORY
from benchmarks.workloads import checkpointing, datasets
from tensorwell_core.limits import MiB

_WITH_TORCH = replace(SHARED_MEMORY, modules=("torch",))
_ARROW = System("Arrow", no_server, ("pyarrow",))
_PICKLES = System("a list of pickles", no_server)
_FEW = Pace(rounds=5)


def cases(quick: bool) -> Iterator[Case]:
    yield from _checkpoints(width=64 if quick else 384)
    yield from _records(10_000 if quick else 1_000_000)
    ours, theirs = (HTTP.doing(datasets.rows, verb).called(verb) for verb in ("scatter", "gather"))
    yield race("HTTP scatter 1,000 rows", ours, [theirs], 0.5)
    ways = (
        SHARED_MEMORY.doing(datasets.items, mapped=mapped).called(label)
        for label, mapped in (("handles", False), ("mapped arrays", True))
    )
    yield race("1,000 items of a dataset of handles", next(ways), list(ways), 0.1)


def _checkpoints(width: int) -> Iterator[Case]:
    ours = _WITH_TORCH.doing(checkpointing.put_state, width)
    theirs = TORCH.doing(checkpointing.torch_save, width).called("torch.save")
    yield race("put_state with AdamW, repeated", ours, [theirs], 8, pace=_FEW)
    for earlier, time in enumerate(("first", "second")):
        fresh = replace(EMBEDDED, modules=("torch",)).unstarted()
        ours = fresh.doing(checkpointing.early_put_state, width, earlier)
        theirs = TORCH.doing(checkpointing.early_torch_save, width, earlier).called("torch.save")
        yield race(f"put_state with AdamW, {time} time", ours, [theirs], 1, pace=_FEW)
    ours = _WITH_TORCH.doing(checkpointing.get_state, width)
    theirs = TORCH.doing(checkpointing.torch_load, width).called("torch.load(mmap=True)")
    yield race("get_state with AdamW", ours, [theirs], 5, pace=_FEW)


def _records(count: int) -> Iterator[Case]:
    held = count // 5
    ours = SHARED_MEMORY.doing(datasets.read_records, held)
    arrow = _ARROW.doing(datasets.read_arrow, held)
    pickles = _PICKLES.doing(datasets.read_pickles, held)
    comparisons = [
        Comparison(ours.label, (arrow.label,), 2),
        Comparison(ours.label, (pickles.label,), 3),
    ]
    yield Case("1,000 random records", [ours, arrow, pickles], comparisons)

    ours = SHARED_MEMORY.doing(datasets.build_records, count)
    pickles = _PICKLES.doing(datasets.build_pickles, count)
    yield race(f"building {count:,} records", ours, [pickles], 2, pace=Pace(rounds=2, calls=1))
    ours = SHARED_MEMORY.doing(datasets.memory_of_building, count)
    name = f"private memory in building {count:,} records"
    yield bounded(name, ours, 16 * MiB, pace=Pace(1), unit="bytes")

    for method in ("fork", "spawn"):
        many, few = (
            _WITH_TORCH.doing(datasets.memory_of_a_worker, n, held, method).called(f"{n:,} records")
            for n in (held, held // 100)
        )
        comparison = Comparison(many.label, (few.label,), limit=2 * MiB)
        name = f"private memory of a DataLoader worker, {method}"
        yield Case(name, [many, few], [comparison], Pace(1), "bytes")
