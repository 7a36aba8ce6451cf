"""Many small tensors over HTTP: as a group, as a batch, and for a peer one by one."""

from collections.abc import Iterator
from typing import Literal

import tensorwell as tw
from benchmarks.payloads import expect_same, payload, stamp
from benchmarks.systems.client import Client
from benchmarks.systems.ours import Tensorwell
from benchmarks.trials import Timed, Trial
from tensorwell_core.dtypes import Array
from tensorwell_core.limits import KiB

Way = Literal["group", "batch"]


def put_many(client: Tensorwell, way: Way, count: int) -> Iterator[Trial]:
    store, arrays = client.store, _arrays(count)
    yield Timed(
        lambda: _put(store, way, arrays),
        lambda _: expect_same(_read(store, way, list(arrays)), arrays),
        lambda: stamp(*arrays.values()),
    )


def read_many(client: Tensorwell, way: Way, count: int) -> Iterator[Trial]:
    store, arrays = client.store, _arrays(count)
    _put(store, way, arrays)
    yield Timed(lambda: _read(store, way, list(arrays)), lambda got: expect_same(got, arrays))


def put_one_by_one(client: Client, count: int) -> Iterator[Trial]:
    arrays = _arrays(count)

    def put() -> None:
        for key, array in arrays.items():
            client.put(key, array)

    yield Timed(
        put,
        lambda _: expect_same({key: client.get(key) for key in arrays}, arrays),
        lambda: stamp(*arrays.values()),
    )


def read_one_by_one(client: Client, count: int) -> Iterator[Trial]:
    arrays = _arrays(count)
    for key, array in arrays.items():
        client.put(key, array)
    yield Timed(
        lambda: {key: client.get(key) for key in arrays}, lambda got: expect_same(got, arrays)
    )


def _arrays(count: int) -> dict[str, Array]:
    return {f"x{seed}": payload(KiB, seed) for seed in range(count)}


def _put(store: tw.Store, way: Way, arrays: dict[str, Array]) -> None:
    if way == "group":
        store.put_group(way, arrays)
    else:
        with store.batch() as batch:
            for key, array in arrays.items():
                batch.put(f"{way}/{key}", array)


def _read(store: tw.Store, way: Way, keys: list[str]) -> dict[str, Array]:
    if way == "group":
        return store.get_group(way).numpy()
    with store.batch() as batch:
        steps = {key: batch.read(f"{way}/{key}") for key in keys}
    return {key: step.result() for key, step in steps.items()}
