"""Any of the operations, on any of its inputs, as a workload."""

import asyncio
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Literal

from benchmarks.processes import Place, scratch
from benchmarks.systems.ours import Tensorwell
from benchmarks.trials import Awaited, Timed, Trial
from benchmarks.workloads.wide import (
    state_operations,
    store_operations,
    team_operations,
    tensor_operations,
)
from benchmarks.workloads.wide.operation import Operation, Way
from benchmarks.workloads.wide.scenes import Input, Scene, StoreScene, TorchScene

OPERATIONS = {
    operation.name: operation
    for operation in (
        *tensor_operations.FACTORIES,
        *tensor_operations.VIEWS,
        *tensor_operations.COPIES,
        *tensor_operations.IN_PLACE,
        *tensor_operations.READS,
        *store_operations.NAMES,
        *store_operations.GROUPS,
        *team_operations.NAMES,
        *team_operations.ACCOUNTS,
        *state_operations.STATE,
        *store_operations.FILES,
        *store_operations.DISK,
    )
}
"""Lambdas cannot be pickled, so a worker is sent a name."""


def in_store(client: Tensorwell, name: str, given: Input, *, awaited: bool) -> Iterator[Trial]:
    with scratch(client.place) as place, asyncio.Runner() as loop:
        scene = StoreScene(given, place, client.store, awaited=awaited)
        timer = partial(Awaited, loop=loop) if awaited else Timed
        yield _trial(OPERATIONS[name], "ours", scene, timer)


def in_library(
    parent: Place, name: str, given: Input, library: Literal["numpy", "torch"]
) -> Iterator[Trial]:
    with scratch(parent) as place:
        scene = Scene(given, place) if library == "numpy" else TorchScene(given, place)
        yield _trial(OPERATIONS[name], library, scene, Timed)


def _trial(operation: Operation, library: str, scene: Scene, timer: Callable[..., Trial]) -> Trial:
    way = operation.way(library)
    expected = _expected(operation.way("numpy"), scene.given, scene.place)

    def check(result: Any) -> None:
        operation.check(scene.plain(way.outcome(scene, result)), expected)

    way.setup(scene)
    return timer(partial(way.call, scene), check, partial(way.before, scene))


def _expected(way: Way, given: Input, parent: Place) -> Any:
    with scratch(parent) as place:
        scene = Scene(given, place)
        way.setup(scene)
        way.before(scene)
        return way.outcome(scene, way.call(scene))
