"""What people compare before they switch. These are the rows of docs/performance.md."""

from collections.abc import Iterator
from dataclasses import replace

from benchmarks.cases import Case, Contestant, Pace, System, no_server, race
from benchmarks.systems import tables as t
from benchmarks.systems.flight import FLIGHTS
from benchmarks.systems.ours import EMBEDDED, HTTP, SHARED_MEMORY
from benchmarks.systems.redis import REDIS_ON_HOST
from benchmarks.systems.vineyard import VINEYARD, VINEYARD_PICKLING
from benchmarks.workloads import (
    appending,
    bundling,
    checkpointing,
    datasets,
    following,
    resharding,
    rows,
    small_calls,
    storing,
)
from tensorwell_core.limits import KiB, MiB
from tensorwell_core.sizes import format_size

IN_THE_README = (
    "Publish 500 MB of weights and serve them",
    "Replace a checkpoint with AdamW state",
    "Sample 256 rows by priority, and update them",
    "Put 100 MiB over HTTP",
    "Read 1 KiB over HTTP",
    "Put 1 KiB over HTTP",
    "Put 1 KiB under a new name",
)

_WITH_TORCH = replace(SHARED_MEMORY, modules=("torch",), spin_seconds=0.02)
_TORCH_FILES = System("torch's files", no_server, ("torch",), spin_seconds=0.02)
_SAFETENSORS = System("safetensors", no_server, ("torch", "safetensors"), spin_seconds=0.02)
_ARROW = System("Arrow", no_server, ("pyarrow",))
_PICKLES = System("a list of pickles", no_server)
_MANY = Pace()
_FEW = Pace(rounds=7)


def cases(quick: bool) -> Iterator[Case]:
    large = 8 * MiB if quick else 100 * MiB
    yield from _on_the_host(large)
    yield from _over_http(large)
    yield from _remote_handles(100 if quick else 1000)
    yield from _tables(1000 if quick else 100_000)
    yield from _records(2000 if quick else 200_000)
    yield from _checkpoints(width=64 if quick else 384)
    yield from _models(20 if quick else 500, pause=0 if quick else resharding.PAUSE_SECONDS)


def _row(name: str, ours: Contestant, *rivals: Contestant, pace: Pace = _MANY) -> Case:
    return race(name, ours, rivals, None, pace=pace)


def _on_the_host(large: int) -> Iterator[Case]:
    ours = SHARED_MEMORY.doing(storing.read, KiB)
    yield _row("Read 1 KiB", ours, *(redis.doing(storing.get, KiB) for redis in REDIS_ON_HOST))
    stores = (SHARED_MEMORY, *REDIS_ON_HOST)
    puts = [store.doing(storing.put_new_names, KiB) for store in stores]
    yield _row("Put 1 KiB under a new name", *puts)
    yield _row("Replace 1 KiB", *(store.doing(storing.put, KiB) for store in stores))
    yield _row(
        "Append 4 KiB",
        SHARED_MEMORY.doing(appending.append, appending.TensorLog, 0),
        *(redis.doing(appending.append, appending.RedisLog, 0) for redis in REDIS_ON_HOST),
    )
    yield _row("Replace 1 MiB", *(store.doing(storing.put, MiB) for store in (*stores, VINEYARD)))

    size = format_size(large)
    puts = [store.doing(storing.put, large) for store in (SHARED_MEMORY, VINEYARD)]
    yield _row(f"Replace {size}", *puts)
    with_groups = (SHARED_MEMORY, VINEYARD, VINEYARD_PICKLING)
    for verb, workload in (("Publish", storing.put_group), ("Map", storing.get_group)):
        contestants = [store.doing(workload, 150, large) for store in with_groups]
        yield _row(f"{verb} a group of 150 tensors, {size}", *contestants)


def _over_http(large: int) -> Iterator[Case]:
    for nbytes, pace in ((KiB, _MANY), (large, _FEW)):
        for verb, workload in (("Read", storing.get), ("Put", storing.put)):
            contestants = [store.doing(workload, nbytes) for store in (HTTP, *FLIGHTS)]
            yield _row(f"{verb} {format_size(nbytes)} over HTTP", *contestants, pace=pace)


def _remote_handles(count: int) -> Iterator[Case]:
    """Flight has none of these verbs, so it would take a put."""
    flight = FLIGHTS[0]
    verbs: dict[small_calls.Verb, str] = {
        "empty": "Allocate",
        "resize_": "Resize",
        "fill_": "Fill",
        "append_": "Append",
    }
    for verb, title in verbs.items():
        ours = HTTP.doing(small_calls.blocking, verb)
        yield _row(f"{title} 1 KiB over HTTP", ours, flight.doing(storing.put, KiB))
    ours = HTTP.doing(bundling.put_many, "batch", count)
    theirs = flight.doing(bundling.put_one_by_one, count)
    yield _row(f"Put a batch of {count:,} over HTTP", ours, theirs, pace=_FEW)


def _tables(length: int) -> Iterator[Case]:
    for name, workload, contents in (
        ("Add a row to a replay buffer", rows.add, (rows.SMALL, length)),
        ("Sample 256 rows of Atari frames", rows.sample, (rows.FRAMES, max(length // 20, 500))),
        (
            "Sample 256 rows by priority, and update them",
            rows.sample_and_update,
            (rows.SMALL, length),
        ),
    ):
        ours = SHARED_MEMORY.doing(workload, t.TableBuffer, *contents)
        yield _row(name, ours, t.CPPRB.doing(workload, t.CpprbBuffer, *contents))
    yield _row(
        "Send 1 KiB through a queue and back",
        SHARED_MEMORY.doing(rows.there_and_back, t.TableChannel, KiB),
        t.FASTER_FIFO.doing(rows.there_and_back, t.FifoChannel, KiB),
        t.QUEUE.doing(rows.there_and_back, t.QueueChannel, KiB),
    )


def _records(count: int) -> Iterator[Case]:
    yield _row(
        "Read 1,000 random records",
        SHARED_MEMORY.doing(datasets.read_records, count),
        _ARROW.doing(datasets.read_arrow, count),
        _PICKLES.doing(datasets.read_pickles, count),
    )


def _checkpoints(width: int) -> Iterator[Case]:
    new_store = replace(EMBEDDED, modules=("torch",)).unstarted()
    ours = new_store.doing(checkpointing.early_put_state, width, 0)
    theirs = _TORCH_FILES.doing(checkpointing.early_torch_save, width, 0).called("torch.save")
    yield _row("Save a first checkpoint with AdamW state", ours, theirs, pace=_FEW)

    ours = _WITH_TORCH.doing(checkpointing.put_state, width)
    theirs = _TORCH_FILES.doing(checkpointing.torch_save, width).called("torch.save")
    yield _row("Replace a checkpoint with AdamW state", ours, theirs, pace=_FEW)

    ours = _WITH_TORCH.doing(checkpointing.get_state, width)
    theirs = _TORCH_FILES.doing(checkpointing.torch_load, width).called("torch.load(mmap=True)")
    yield _row("Load a checkpoint with AdamW state", ours, theirs, pace=_FEW)


def _models(megabytes: int, pause: float) -> Iterator[Case]:
    nbytes = megabytes * 10**6
    verbs: tuple[resharding.Verb, ...] = ("save", "load")
    for verb in verbs:
        ours = _WITH_TORCH.doing(resharding.in_a_store, verb, nbytes)
        theirs = _TORCH_FILES.doing(resharding.in_files, verb, nbytes)
        yield _row(f"{verb.title()} {megabytes} MB on two ranks", ours, theirs, pace=_FEW)

    ours = _WITH_TORCH.doing(resharding.in_a_store, "save", nbytes, pause)
    theirs = _TORCH_FILES.doing(resharding.in_files, "save", nbytes, pause)
    yield _row(f"Save {megabytes} MB on two ranks after a pause", ours, theirs, pace=Pace(rounds=5))

    ours = _WITH_TORCH.doing(following.publish_and_follow, nbytes)
    theirs = _SAFETENSORS.doing(following.rename_and_reload, nbytes)
    yield _row(f"Publish {megabytes} MB of weights and serve them", ours, theirs, pace=_FEW)
