"""Every operation through every interface, beside the faster of NumPy and torch."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from benchmarks.cases import Case, Comparison, Contestant, Pace, labels
from benchmarks.systems import zarr
from benchmarks.systems.local import NUMPY, TORCH
from benchmarks.systems.ours import HTTP, PATHS, SHARED_MEMORY
from benchmarks.workloads import waiting
from benchmarks.workloads.wide import performing
from benchmarks.workloads.wide.operation import Operation
from benchmarks.workloads.wide.scenes import Input

_INTERFACES = (
    *((path, False) for path in PATHS),
    *((replace(path, label=f"async {path.label}"), True) for path in (SHARED_MEMORY, HTTP)),
)
"""Each system, and whether its calls are awaited."""
_PACE = Pace(rounds=3, seconds=0.006, calls=25)


def cases(quick: bool) -> Iterator[Case]:
    for operation in performing.OPERATIONS.values():
        for given in operation.inputs[:1] if quick else operation.inputs:
            yield _operation(operation, given)
    ours = [system.doing(waiting.wait_for_a_put, awaited=mode) for system, mode in _INTERFACES]
    socket = NUMPY.doing(waiting.wait_on_a_socket).called("Unix socket")
    yield _case("wait for a put: tiny", ours, [socket], Pace(seconds=0.1))
    if not quick:
        yield from _zarr()


def _zarr() -> Iterator[Case]:
    for part, index in (("one pixel's series", (slice(None), 5, 5)), ("90 MiB", (slice(None),))):
        ours, files = (each.doing(zarr.read, index) for each in (zarr.ZARR_ROUTE, zarr.ZARR_FILES))
        yield _case(f"read through Zarr: {part}", [ours], [files], Pace(rounds=5))


def _operation(operation: Operation, given: Input) -> Case:
    name, needs = operation.name, ("torch",) if operation.needs_torch else ()
    ours = [
        replace(system, modules=needs).doing(performing.in_store, name, given, awaited=mode)
        for system, mode in _INTERFACES
    ]
    rivals = [] if needs else [NUMPY.doing(performing.in_library, name, given, "numpy")]
    if operation.torch:
        rivals.append(TORCH.doing(performing.in_library, name, given, "torch"))
    return _case(f"{name}: {given.name}", ours, rivals, _PACE)


def _case(name: str, ours: Sequence[Contestant], rivals: Sequence[Contestant], pace: Pace) -> Case:
    comparisons = [Comparison(label, labels(rivals)) for label in labels(ours)]
    return Case(name, [*ours, *rivals], comparisons, pace)
