"""Putting and getting, as any store can."""

import itertools
from collections.abc import Iterator
from time import perf_counter
from typing import Protocol

import numpy as np

from benchmarks import workers
from benchmarks.cases import Opener, System
from benchmarks.payloads import expect_same, model, payload, stamp
from benchmarks.processes import Place, scratch
from benchmarks.systems.client import Client, GroupClient
from benchmarks.systems.ours import Tensorwell
from benchmarks.trials import Probed, Timed, Trial
from tensorwell_core.dtypes import Array


class Shareable(Client, Protocol):
    @property
    def reopen(self) -> Opener[Client]: ...


def put(client: Client, nbytes: int, name: str = "x") -> Iterator[Trial]:
    """The same name, again and again."""
    array = payload(nbytes)
    yield Timed(
        lambda: client.put(name, array),
        lambda _: expect_same(client.get(name), array),
        lambda: stamp(array),
    )


def put_new_names(client: Client, nbytes: int) -> Iterator[Trial]:
    array, numbers, name = payload(nbytes), itertools.count(), ""

    def prepare() -> None:
        nonlocal name
        name = f"x{next(numbers)}"
        stamp(array)

    yield Timed(
        lambda: client.put(name, array), lambda _: expect_same(client.get(name), array), prepare
    )


def get(client: Client, nbytes: int, names: int = 1, prefix: str = "x") -> Iterator[Trial]:
    """Each of the names in turn. No array is kept, so none is still mapped from the last time."""
    seeds = {f"{prefix}{seed}": seed for seed in range(names)}
    for name, seed in seeds.items():
        client.put(name, payload(nbytes, seed))
    order = itertools.cycle(seeds)

    def prepare() -> None:
        nonlocal name
        name = next(order)

    yield Timed(
        lambda: client.get(name),
        lambda array: expect_same(array, payload(nbytes, seeds[name])),
        prepare,
    )


def read(client: Tensorwell, nbytes: int) -> Iterator[Trial]:
    array = payload(nbytes)
    client.put("x", array)
    yield Timed(lambda: client.store.read("x"), lambda got: expect_same(got, array))


def fill(client: Tensorwell, nbytes: int) -> Iterator[Trial]:
    tensor, values, value = client.store.put("x", payload(nbytes)), itertools.count(), 0.0

    def prepare() -> None:
        nonlocal value
        value = float(next(values))

    yield Timed(
        lambda: tensor.fill_(value),
        lambda _: expect_same(client.get("x"), np.full(tensor.shape, value, np.float32)),
        prepare,
    )


def first_put(place: Place, system: System[Client], nbytes: int) -> Iterator[Trial]:
    """Into a store, and a server, that has never held anything."""
    array = payload(nbytes)

    def take() -> float:
        with scratch(place) as fresh, system.serve(fresh) as opener, opener() as client:
            start = perf_counter()
            client.put("x", array)
            seconds = perf_counter() - start
            expect_same(client.get("x"), array)
        return seconds

    yield Probed(take)


def put_group(client: GroupClient, count: int, nbytes: int) -> Iterator[Trial]:
    arrays = model(count, nbytes)
    yield Timed(
        lambda: client.put_group("model", arrays),
        lambda _: expect_same(client.get_group("model"), arrays),
        lambda: stamp(*arrays.values()),
    )


def get_group(client: GroupClient, count: int, nbytes: int) -> Iterator[Trial]:
    arrays = model(count, nbytes)
    client.put_group("model", arrays)
    yield Timed(lambda: client.get_group("model"), lambda got: expect_same(got, arrays))


def read_once_elsewhere(client: Shareable, nbytes: int) -> Iterator[Trial]:
    """Every sample is from a new process, which has so far got only a tiny tensor."""
    client.put("tiny", payload(4))
    client.put("x", payload(nbytes))

    def take() -> float:
        with workers.worker() as reader:
            return reader.call(_get_and_read, client.reopen, nbytes)

    yield Probed(take)


def read_private_memory(place: Place, nbytes: int) -> Iterator[Trial]:
    array = payload(nbytes)
    total = _read(payload(nbytes))
    yield Timed(lambda: _read(array), lambda got: expect_same(got, total))


def _get_and_read(opener: Opener[Client], nbytes: int) -> float:
    client = workers.open_as_guest(opener)
    client.get("tiny")
    start = perf_counter()
    array = client.get("x")
    _read(array)
    seconds = perf_counter() - start
    expect_same(array, payload(nbytes))
    return seconds


def _read(array: Array) -> int:
    return int(array.view(np.uint64).sum())
