"""The speeds that Tensorwell sets itself, each beside the peers that it should beat."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from benchmarks.cases import Case, Comparison, Contestant, Pace, bounded, labels, race
from benchmarks.suites import small_requests, state
from benchmarks.systems.cluster import CLUSTER
from benchmarks.systems.flight import FLIGHTS
from benchmarks.systems.local import NUMPY, TORCH
from benchmarks.systems.ours import EMBEDDED, HTTP, SERVICE, SHARED_MEMORY
from benchmarks.systems.redis import REDIS_ON_HOST, REDIS_TCP
from benchmarks.systems.vineyard import VINEYARD, VINEYARD_PICKLING
from benchmarks.workloads import (
    appending,
    caching,
    creating,
    crowds,
    pulling,
    serving,
    storing,
    streaming,
)
from tensorwell_core.limits import GiB, KiB, MiB
from tensorwell_core.sizes import format_size

FEW = Pace(rounds=5)
"""For calls that take the slowest contestant a good part of a second."""

_WITHIN_A_TENTH = 1 / 1.1
_FLAT = 0.8


def cases(quick: bool) -> Iterator[Case]:
    large = 32 * MiB if quick else 256 * MiB
    yield from _small_on_host()
    yield from _writers((2,) if quick else (2, 8, 64))
    for size in (1, 8) if quick else (1, 2, 5, 8):
        yield _stores("host put", size * MiB, 2, SHARED_MEMORY, VINEYARD, *REDIS_ON_HOST)
    for size in (64,) if quick else (64, 200, 512):
        yield _stores("host put", size * MiB, 1.3, SHARED_MEMORY, VINEYARD)
    yield from _cold_on_host(large)
    yield from _groups_on_host()
    yield from _appends(64 * MiB if quick else GiB)
    yield from _factories(large)
    for verb in ("put", "read"):
        for size in (16,) if quick else (16, 100, 512):
            yield _stores(f"HTTP {verb}", size * MiB, 2, HTTP, *FLIGHTS, REDIS_TCP)
    yield from small_requests.cases(quick)
    yield from _pulls((16 * MiB,) if quick else (64 * MiB, 256 * MiB))
    yield from _memory(256 * MiB if quick else 4 * GiB)
    yield from state.cases(quick)
    yield from _caches((100,) if quick else (100, 100_000))
    yield from _start()


def _stores(work: str, nbytes: int, speedup: float, *systems: Any) -> Case:
    workload = storing.put if work.endswith("put") else storing.get
    ours, *rivals = (system.doing(workload, nbytes) for system in systems)
    pace = FEW if nbytes > 64 * MiB and ours.system is HTTP else Pace()
    name = f"{work} {format_size(nbytes)}"
    return race(name, ours, rivals, speedup, pace=pace, memory=4 * nbytes * len(systems))


def _small_on_host() -> Iterator[Case]:
    redis, _ = REDIS_ON_HOST
    many_gets: Any = partial(storing.get, names=2000)
    for work, ours, theirs, speedup in (
        ("get 1 KiB, distinct names", many_gets, many_gets, 2),
        ("read 1 KiB", storing.read, storing.get, 2),
        ("put 1 KiB, new names", storing.put_new_names, storing.put_new_names, 1),
        ("put 1 KiB, one name", storing.put, storing.put, 1.5),
        ("fill_ 1 KiB", storing.fill, storing.put, 2),
    ):
        subject, rival = SHARED_MEMORY.doing(ours, KiB), redis.doing(theirs, KiB)
        yield race(f"host {work}", subject, [rival], speedup)


def _writers(sizes: tuple[int, ...]) -> Iterator[Case]:
    system = SHARED_MEMORY.opened_by_workload()
    alone = system.doing(crowds.crowd, 1, "put", KiB).called("one writer")
    for size in sizes:
        together = system.doing(crowds.crowd, size, "put", KiB, "many").called(f"{size} writers")
        name = f"host put 1 KiB by {size} writers, per call"
        yield race(name, together, [alone], 0.7, pace=FEW, memory=size * 64 * MiB)


def _cold_on_host(nbytes: int) -> Iterator[Case]:
    size, systems = format_size(nbytes), (SHARED_MEMORY, VINEYARD)
    ours, theirs = (each.unstarted().doing(storing.first_put, each, nbytes) for each in systems)
    yield race(f"host first put {size}", ours, [theirs], 2, pace=FEW)

    ours, theirs = (system.doing(storing.read_once_elsewhere, nbytes) for system in systems)
    private = NUMPY.doing(storing.read_private_memory, nbytes).called("private memory")
    comparisons = [
        Comparison(ours.label, (rival.label,), _WITHIN_A_TENTH) for rival in (theirs, private)
    ]
    name = f"host get and read {size} once"
    yield Case(name, [ours, theirs, private], comparisons, Pace(rounds=7, calls=1))


def _groups_on_host() -> Iterator[Case]:
    systems = (SHARED_MEMORY, VINEYARD, VINEYARD_PICKLING)
    for workload, speedup in ((storing.put_group, 5), (storing.get_group, 10)):
        ours, *rivals = (system.doing(workload, 150, 100 * MiB) for system in systems)
        yield race(f"host {workload.__name__}, 150 tensors, 100 MiB", ours, rivals, speedup)


def _appends(longest: int) -> Iterator[Case]:
    def field(workload: Any, nbytes: int) -> tuple[Contestant, list[Contestant]]:
        rivals = [redis.doing(workload, appending.RedisLog, nbytes) for redis in REDIS_ON_HOST]
        return SHARED_MEMORY.doing(workload, appending.TensorLog, nbytes), rivals

    short, rivals = field(appending.append, 0)
    yield race("host append_ 4 KiB, from empty", short, rivals, 1.5)
    yield race(
        "host append_ 4 KiB, mean up to 16 MiB", *field(appending.grow, 16 * MiB), 1.5, pace=FEW
    )
    long, rivals = field(appending.append, longest)
    short = short.called("itself from empty")
    comparisons = [
        Comparison(long.label, labels(rivals), 1.5),
        Comparison(long.label, (short.label,), _FLAT),
    ]
    name = f"host append_ 4 KiB, from {format_size(longest)}"
    yield Case(name, [long, short, *rivals], comparisons, memory=5 * longest)


def _factories(nbytes: int) -> Iterator[Case]:
    speedups: dict[creating.Factory, float] = {"empty": 2, "rand": 2, "randn": 1.5}
    for factory, speedup in speedups.items():
        ours = SHARED_MEMORY.doing(creating.in_store, factory, nbytes)
        theirs = TORCH.doing(creating.in_torch, factory, nbytes)
        yield race(f"host {factory} {format_size(nbytes)}", ours, [theirs], speedup, pace=Pace(7))


def _caches(lengths: tuple[int, ...]) -> Iterator[Case]:
    """Each contestant has a store of its own, so that the ordinary one has no limit at all."""
    host = EMBEDDED.unstarted()
    for entries in lengths:
        for work, workload, slowdown in (("hit", caching.get, 1.2), ("miss", caching.put, 1.5)):
            cache = host.doing(workload, KiB, entries, limited=True).called("cache")
            ordinary = host.doing(workload, KiB, entries, limited=False).called("no limit")
            name = f"host cache {work} 1 KiB, {entries:,} entries"
            yield race(name, cache, [ordinary], 1 / slowdown, memory=entries * 16 * KiB)


def _pulls(sizes: tuple[int, ...]) -> Iterator[Case]:
    for nbytes in sizes:
        ours = CLUSTER.doing(pulling.pull, nbytes)
        direct = CLUSTER.doing(pulling.read_directly, nbytes).called("direct HTTP read")
        yield race(f"cluster pull {format_size(nbytes)}", ours, [direct], 0.7, pace=Pace(7))


def _memory(nbytes: int) -> Iterator[Case]:
    transfers: tuple[streaming.Transfer, ...] = ("put", "read", "copy_")
    for transfer in transfers:
        ours = HTTP.unstarted().doing(streaming.memory_beyond_the_tensor, transfer, nbytes)
        name = f"extra memory in HTTP {transfer} {format_size(nbytes)}"
        needed = 3 * nbytes + GiB
        yield bounded(name, ours, 64 * MiB, pace=Pace(1), unit="bytes", memory=needed)


def _start() -> Iterator[Case]:
    system = SERVICE.unstarted()
    ours = system.doing(serving.start_python, "tensorwell")
    numpy = system.doing(serving.start_python, "numpy").called("import numpy")
    comparison = Comparison(ours.label, (numpy.label,), limit=0.1)
    yield Case("start: import tensorwell", [ours, numpy], [comparison])
    yield bounded("start: server ready", system.doing(serving.start_service), 1, pace=FEW)
    idle = system.doing(serving.idle_memory)
    yield bounded("start: idle server's memory", idle, 100 * MiB, pace=Pace(1), unit="bytes")
