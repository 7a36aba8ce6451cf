"""Waiting for a version by long polls, which end when the store is closed."""

import math
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from urllib.parse import quote

from tensorwell._http.connection import Connection, Retries, read_json
from tensorwell._http.transport import Request
from tensorwell_core.backend import waited_in_vain
from tensorwell_core.errors import Timeout, Unavailable

_POLL_SECONDS = 30.0
_POLL_GRACE_SECONDS = 10.0


class Waits:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._interrupts: set[Callable[[], object]] = set()
        self._dismissed = False

    def wait(self, name: str, newer_than: int, timeout: float | None) -> int:
        for poll, retries in self._polls(name, newer_than, timeout):
            with suppress(Timeout):
                return int(self._connection.exchange(poll, read_json, retries)["version"])
        raise waited_in_vain(name, newer_than, timeout)

    async def wait_async(self, name: str, newer_than: int, timeout: float | None) -> int:
        import asyncio

        loop = asyncio.get_running_loop()
        for poll, retries in self._polls(name, newer_than, timeout):
            polling = loop.create_task(self._connection.json_async(poll, retries))
            try:
                with self._ended_by(partial(loop.call_soon_threadsafe, polling.cancel)):
                    await asyncio.wait([polling])
            finally:
                polling.cancel()
            self._check_open()
            with suppress(Timeout):
                return int(polling.result()["version"])
        raise waited_in_vain(name, newer_than, timeout)

    def dismiss(self) -> None:
        self._dismissed = True
        for interrupt in self._interrupts.copy():
            with suppress(OSError, RuntimeError):  # its socket or its event loop is closed already
                interrupt()

    def _check_open(self) -> None:
        if self._dismissed:
            raise Unavailable("this store was closed")

    @contextmanager
    def _ended_by(self, interrupt: Callable[[], object]) -> Iterator[None]:
        try:
            self._interrupts.add(interrupt)
            self._check_open()
            yield
        finally:
            self._interrupts.discard(interrupt)

    def _watch(self, line: socket.socket) -> AbstractContextManager[None]:
        # An SSLSocket's own shutdown would take its state from under the thread that is reading.
        return self._ended_by(partial(socket.socket.shutdown, line, socket.SHUT_RDWR))

    def _polls(
        self, name: str, newer_than: int, timeout: float | None
    ) -> Iterator[tuple[Callable[[], Request], Retries]]:
        connection = self._connection
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)

        def poll() -> Request:
            self._check_open()
            seconds = min(max(deadline - time.monotonic(), 0), _POLL_SECONDS)
            path = f"/v1/wait/{quote(name)}?newer_than={newer_than}&timeout={seconds:f}"
            silence = seconds + min(connection.timeout, _POLL_GRACE_SECONDS)
            return connection.request("GET", path, timeout=silence)._replace(watch=self._watch)

        while True:
            yield poll, connection.retries(outages=math.inf)
            if time.monotonic() >= deadline:
                return
