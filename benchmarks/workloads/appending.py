"""Appending rows of 4 KiB to something that already holds some bytes."""

from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any, Protocol

import numpy as np

from benchmarks.payloads import expect_same, payload, stamp
from benchmarks.systems.ours import Tensorwell
from benchmarks.systems.redis import Redis
from benchmarks.trials import Probed, Timed, Trial
from tensorwell_core.dtypes import Array
from tensorwell_core.limits import KiB

ROW_BYTES = 4 * KiB
_ROW_LENGTH = ROW_BYTES // 4


class Log(Protocol):
    def append(self, row: Array) -> None: ...

    def appended(self) -> Array:
        """Every row after those that it started with."""


class TensorLog:
    def __init__(self, client: Tensorwell, nbytes: int) -> None:
        self._store, self._name, self._start = client.store, f"log{nbytes}", nbytes // ROW_BYTES
        if self._name in self._store:
            self._store.delete(self._name)
        self._tensor = self._store.zeros(self._start, _ROW_LENGTH, name=self._name)

    def append(self, row: Array) -> None:
        self._tensor.append_(row)

    def appended(self) -> Array:
        return self._store.read(self._name, slice(self._start, None))


class RedisLog:
    def __init__(self, client: Redis, nbytes: int) -> None:
        self._redis, self._name, self._start = client.connection, f"log{nbytes}", nbytes
        self._redis.delete(self._name)
        if nbytes:
            self._redis.setrange(self._name, nbytes - 1, b"\0")

    def append(self, row: Array) -> None:
        self._redis.append(self._name, row.data.cast("B"))

    def appended(self) -> Array:
        data = self._redis.getrange(self._name, self._start, -1)
        return np.frombuffer(data, np.float32).reshape(-1, _ROW_LENGTH)


def append(client: Any, kind: Callable[[Any, int], Log], nbytes: int) -> Iterator[Trial]:
    """One call at a time, starting at `nbytes`."""
    log, row, rows = kind(client, nbytes), payload(ROW_BYTES), []

    def prepare() -> None:
        stamp(row)
        rows.append(row.copy())

    yield Timed(
        lambda: log.append(row), lambda _: expect_same(log.appended(), np.stack(rows)), prepare
    )


def grow(client: Any, kind: Callable[[Any, int], Log], nbytes: int) -> Iterator[Trial]:
    """The mean call from nothing to `nbytes`. A median would hide the calls that allocate."""
    rows = payload(nbytes).reshape(-1, _ROW_LENGTH)

    def take() -> float:
        log = kind(client, 0)
        start = perf_counter()
        for row in rows:
            log.append(row)
        seconds = perf_counter() - start
        expect_same(log.appended(), rows)
        return seconds / len(rows)

    yield Probed(take)
