"""Calls on one name, in a store that holds many. Each picks a name at random."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import tensorwell as tw
from benchmarks.cases import Opener, System, handing
from benchmarks.payloads import expect_same
from benchmarks.processes import Place
from benchmarks.systems.ours import Service, service
from benchmarks.trials import Timed, Trial
from tensorwell_core.dtypes import Array

_LENGTH = 256


class Population(NamedTuple):
    service: Service
    size: int


class Pick:
    """One of the tensors, and a name beside it that is free."""

    def __init__(self, store: tw.Store, number: int) -> None:
        self.store = store
        self.name = f"t{number:06}"
        self.spare = f"{self.name}.spare"
        self.array: Array = np.full(_LENGTH, number, np.float32)
        self.tensor: Any = None

    def hold(self) -> None:
        self.tensor = self.store.get(self.name)

    def spoil(self) -> None:
        """So that only a call that writes the right values passes."""
        self.tensor = self.store.put(self.name, self.array - 1)

    def copy_to_spare(self) -> None:
        self.tensor = self.store.put(self.spare, self.array)

    def is_right(self, array: Array) -> None:
        expect_same(array, self.array)

    def tidy(self) -> None:
        if self.spare in self.store:
            self.store.delete(self.spare)


class Call(NamedTuple):
    run: Callable[[Pick], Any]
    check: Callable[[Pick, Any], None]
    before: Callable[[Pick], None] = lambda pick: None


def _named(pick: Pick, result: object) -> None:
    pick.is_right(pick.store.read(pick.name))


def _spare(pick: Pick, result: object) -> None:
    pick.is_right(pick.store.read(pick.spare))


CALLS = {
    "get": Call(lambda p: p.store.get(p.name).numpy(), Pick.is_right),
    "read": Call(lambda p: p.store.read(p.name), Pick.is_right),
    "exists": Call(lambda p: p.name in p.store, lambda p, found: expect_same(found, True)),
    "list of a prefix": Call(
        lambda p: p.store.list(p.name),
        lambda p, found: expect_same([entry.name for entry in found], [p.name]),
    ),
    "wait": Call(
        lambda p: p.store.wait(p.name),
        lambda p, version: expect_same(version, p.store.get(p.name).version),
    ),
    "put over a name": Call(lambda p: p.store.put(p.name, p.array), _named, Pick.spoil),
    "put of a new name": Call(lambda p: p.store.put(p.spare, p.array), _spare),
    "full": Call(lambda p: p.store.full(_LENGTH, float(p.array[0]), name=p.spare), _spare),
    "link": Call(lambda p: p.store.link(p.spare, p.tensor), _spare, Pick.hold),
    "fill_": Call(lambda p: p.tensor.fill_(p.array[0]), _named, Pick.spoil),
    "append_": Call(
        lambda p: p.tensor.append_(p.array),
        lambda p, _: p.is_right(p.store.read(p.spare)[_LENGTH:]),
        Pick.copy_to_spare,
    ),
    "delete": Call(
        lambda p: p.store.delete(p.spare),
        lambda p, _: expect_same(p.spare in p.store, False),
        Pick.copy_to_spare,
    ),
}


def populated(size: int) -> System[Population]:
    return System(f"{size:,} tensors", partial(_serve, size=size))


@contextmanager
def _serve(place: Place, size: int) -> Iterator[Opener[Population]]:
    with service(place) as started:
        yield handing(Population(started, size))


def call(population: Population, name: str, shared_memory: bool) -> Iterator[Trial]:
    _populate(population)
    (run, check, before), numbers = CALLS[name], random.Random(0)
    with population.service.connect(shared_memory=shared_memory) as store:
        pick = Pick(store, 0)

        def prepare() -> None:
            nonlocal pick
            pick.tidy()
            pick = Pick(store, numbers.randrange(population.size))
            before(pick)

        yield Timed(lambda: run(pick), lambda result: check(pick, result), prepare)
        pick.tidy()


def _populate(population: Population) -> None:
    with population.service.connect(shared_memory=True) as store:
        for number in range(store.usage().tensors, population.size):
            pick = Pick(store, number)
            store.put(pick.name, pick.array)
        expect_same(store.usage().tensors, population.size)
