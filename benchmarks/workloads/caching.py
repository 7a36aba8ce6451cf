"""A prefix that is full and evicts, and the same names in a store with no limit."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from mmap import PAGESIZE

import tensorwell as tw
from benchmarks.payloads import expect_same, payload, stamp
from benchmarks.processes import Place, scratch
from benchmarks.trials import Timed, Trial

_PREFIX = "cache/"


def get(place: Place, nbytes: int, entries: int, *, limited: bool) -> Iterator[Trial]:
    """Each of the names in turn."""
    names = itertools.cycle([f"{_PREFIX}{number}" for number in range(entries)])
    with _filled(place, nbytes, entries, limited) as store:
        yield Timed(
            lambda: store.get(next(names)).numpy(), lambda got: expect_same(got, payload(nbytes))
        )


def put(place: Place, nbytes: int, entries: int, *, limited: bool) -> Iterator[Trial]:
    """New names, each of which evicts one if there is a limit."""
    array, numbers = payload(nbytes), itertools.count(entries)

    def check(tensor: tw.Tensor) -> None:
        expect_same(store.read(str(tensor.name)), array)
        if limited:
            expect_same(store.usage().tensors, entries)

    with _filled(place, nbytes, entries, limited) as store:
        yield Timed(
            lambda: store.put(f"{_PREFIX}{next(numbers)}", array), check, lambda: stamp(array)
        )


@contextmanager
def _filled(place: Place, nbytes: int, entries: int, limited: bool) -> Iterator[tw.Store]:
    array = payload(nbytes)
    with scratch(place) as fresh, tw.open(fresh.memory / "store") as store:
        if limited:
            store.set_limit(_PREFIX, entries * (nbytes + -nbytes % PAGESIZE), evict=True)
        for number in range(entries):
            store.put(f"{_PREFIX}{number}", array)
        yield store
