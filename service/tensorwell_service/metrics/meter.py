"""The store's usage, for those who ask again and again."""

import asyncio
import time
from typing import Generic, Protocol, TypeVar

from tensorwell_core import fibers

T_co = TypeVar("T_co", covariant=True)

_NEGLIGIBLE_SECONDS = 0.005
_REST_FACTOR = 50


class Measured(Protocol[T_co]):
    def usage(self) -> T_co: ...


class Meter(Generic[T_co]):
    """Measuring visits every temporary, and /metrics needs no token.

    So callers share one measurement, and a costly one is kept for fifty times as long as it took.
    """

    def __init__(self, measured: Measured[T_co]) -> None:
        self._measured = measured
        self._latest: asyncio.Future[T_co] | None = None
        self._good_until = 0.0

    def usage(self) -> T_co:
        if self._latest is None or (self._latest.done() and time.monotonic() > self._good_until):
            self._latest = asyncio.get_running_loop().run_in_executor(None, self._measure)
        return fibers.result(self._latest)

    def _measure(self) -> T_co:
        started = time.thread_time()
        usage = self._measured.usage()
        if (cost := time.thread_time() - started) > _NEGLIGIBLE_SECONDS:
            self._good_until = time.monotonic() + cost * _REST_FACTOR
        return usage
