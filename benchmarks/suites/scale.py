"""More processes, more tensors, and a neighbour that moves a great deal of data."""

from collections.abc import Iterator

from benchmarks.cases import Case, Comparison, Pace, bounded, labels
from benchmarks.systems.ours import HTTP, SERVICE, SHARED_MEMORY
from benchmarks.systems.redis import REDIS_ON_HOST, REDIS_TCP
from benchmarks.workloads import crowds, neighbours, populations
from tensorwell_core.limits import GiB, KiB, MiB
from tensorwell_core.sizes import format_size

_PATHS = {SHARED_MEMORY.label: True, HTTP.label: False}
_SLOWEST = 1 / 2
_LONGEST_DELAY = 0.010


def cases(quick: bool) -> Iterator[Case]:
    yield from _crowds((1, 2) if quick else (1, 2, 8))
    yield from _populations((100, 2000) if quick else (100, 10_000, 100_000))
    yield from _neighbours(128 * MiB if quick else GiB)


def _crowds(sizes: tuple[int, ...]) -> Iterator[Case]:
    works: list[tuple[crowds.Verb, int]] = [("get", KiB), ("put", KiB), ("put", MiB)]
    for verb, nbytes in works:
        for size in sizes:
            contestants = [
                system.opened_by_workload().doing(crowds.crowd, size, verb, nbytes)
                for system in (SHARED_MEMORY, HTTP, *REDIS_ON_HOST)
            ]
            comparisons = [
                Comparison(SHARED_MEMORY.label, labels(contestants[2:])),
                Comparison(HTTP.label, (REDIS_TCP.label,)),
            ]
            name = f"{verb} {format_size(nbytes)} by {size} process{'es' * (size > 1)}, per call"
            yield Case(name, contestants, comparisons, Pace(rounds=7))


def _populations(sizes: tuple[int, ...]) -> Iterator[Case]:
    stores = [populations.populated(size) for size in sizes]
    for path, shared_memory in _PATHS.items():
        for call in populations.CALLS:
            contestants = [store.doing(populations.call, call, shared_memory) for store in stores]
            smallest, *larger = labels(contestants)
            comparisons = [Comparison(label, (smallest,), _SLOWEST) for label in larger]
            name = f"{call} among many tensors, {path}"
            yield Case(name, contestants, comparisons, Pace(rounds=7), memory=sum(sizes) * 8 * KiB)


def _neighbours(nbytes: int) -> Iterator[Case]:
    for work in neighbours.WORK:
        for path, shared_memory in _PATHS.items():
            ours = SERVICE.doing(neighbours.delay, work, nbytes, shared_memory).called(path)
            name = f"delay during an HTTP {work} of {format_size(nbytes)}, {path}"
            yield bounded(name, ours, _LONGEST_DELAY, worst=True, pace=Pace(5), memory=4 * nbytes)
