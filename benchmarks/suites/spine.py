"""`put`, `get` and `empty` on every path, beside the standard library and a plain copy."""

from collections.abc import Iterator

from benchmarks.cases import Case, Comparison, Contestant, Pace
from benchmarks.systems.local import NUMPY, SEGMENTS
from benchmarks.systems.ours import EMBEDDED, HTTP, PATHS, SHARED_MEMORY
from benchmarks.workloads import creating, storing
from tensorwell_core.limits import KiB, MiB
from tensorwell_core.sizes import format_size

_COPY = "np.copyto"


def cases(quick: bool) -> Iterator[Case]:
    large = 32 * MiB if quick else 256 * MiB
    for nbytes in (KiB, MiB, large):
        puts = [system.doing(storing.put, nbytes) for system in (*PATHS, SEGMENTS)]
        yield _case("put", nbytes, puts, {_COPY: 1} if nbytes == large else {})
        gets = [system.doing(storing.get, nbytes) for system in (*PATHS, SEGMENTS)]
        yield _case("get", nbytes, gets, {})
        empties = [path.doing(creating.in_store, "empty", nbytes) for path in PATHS]
        yield _case("empty", nbytes, [*empties, SEGMENTS.doing(creating.empty_segment, nbytes)], {})
    systems = (EMBEDDED, SHARED_MEMORY, HTTP, SEGMENTS)
    firsts = [system.unstarted().doing(storing.first_put, system, large) for system in systems]
    yield _case("first put", large, firsts, {SEGMENTS.label: 4})


def _case(work: str, nbytes: int, stores: list[Contestant], on_host: dict[str, float]) -> Case:
    """`on_host` has the speed-ups over yardsticks that the paths with shared memory should have."""
    copy = NUMPY.doing(creating.copy_between_warm_arrays, nbytes).called(_COPY)
    comparisons = [
        Comparison(path.label, (yardstick,), None if path is HTTP else on_host.get(yardstick))
        for path in PATHS
        for yardstick in (SEGMENTS.label, _COPY)
    ]
    pace = Pace(rounds=5 if nbytes > MiB else 9)
    name = f"{work} {format_size(nbytes)}"
    return Case(name, [*stores, copy], comparisons, pace, memory=16 * nbytes)
