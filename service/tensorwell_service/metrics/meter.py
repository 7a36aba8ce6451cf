"""The store's usage, for those who ask again and again."""

import asyncio
import time

from starlette.requests import Request

from tensorwell_core.handle import Usage
from tensorwell_core.store.local import LocalStore

_NEGLIGIBLE_SECONDS = 0.005
_REST_FACTOR = 50


class Meter:
    """Measuring visits every temporary, and /metrics needs no token.

    So callers share one measurement, and a costly one is kept for fifty times as long as it took.
    """

    def __init__(self, store: LocalStore) -> None:
        self._store = store
        self._latest: asyncio.Future[Usage] | None = None
        self._good_until = 0.0

    async def usage(self) -> Usage:
        if self._latest is None or (self._latest.done() and time.monotonic() > self._good_until):
            self._latest = asyncio.ensure_future(asyncio.to_thread(self._measure))
        return await asyncio.shield(self._latest)

    def _measure(self) -> Usage:
        started = time.thread_time()
        usage = self._store.usage()
        if (cost := time.thread_time() - started) > _NEGLIGIBLE_SECONDS:
            self._good_until = time.monotonic() + cost * _REST_FACTOR
        return usage


def meter_of(request: Request) -> Meter:
    meter: Meter = request.scope["state"]["meter"]
    return meter
