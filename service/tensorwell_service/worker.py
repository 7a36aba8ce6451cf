"""One process that serves requests, from its start until it has drained."""

import asyncio
import signal
import socket
import ssl
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import uvloop

from tensorwell_core.limits import MiB
from tensorwell_service.app import Api
from tensorwell_service.connection import Connection
from tensorwell_service.housekeeping import keep_house
from tensorwell_service.listener import BACKLOG
from tensorwell_service.logs import fields, log
from tensorwell_service.service import Service

STARTUP_FAILURE = 3

# For requests that were cut off to say so.
_LAST_WORD_SECONDS = 0.5
# glibc returns freed heap to the kernel beyond twice the largest block that it has unmapped, so
# every request would fault its buffers in again. See M_MMAP_THRESHOLD in mallopt(3).
_HEAP_BLOCK_BYTES = 2 * MiB


class Worker:
    """Made once, before any fork."""

    def __init__(self, app: Api, tls: ssl.SSLContext | None) -> None:
        self.should_exit = False
        self._app = app
        self._tls = tls
        self._interrupts = 0
        self._on_signal: Callable[[], object] = lambda: None

    def handle_exit(self, number: int, frame: object) -> None:
        """The first signal starts the draining, and a second Ctrl-C ends it."""
        self.should_exit = True
        self._interrupts += number == signal.SIGINT
        with suppress(RuntimeError):  # the loop has ended
            self._on_signal()

    def run(self, listener: socket.socket) -> None:
        bytes(_HEAP_BLOCK_BYTES)  # mapped, never touched, and unmapped
        try:
            service = Service(self._app.settings, self._app.tally)
        except Exception:
            log.exception("cannot start")
            sys.exit(STARTUP_FAILURE)
        try:
            uvloop.run(self._serve(service, listener))
        finally:
            service.close()

    async def _serve(self, service: Service, listener: socket.socket) -> None:
        loop, signalled = asyncio.get_running_loop(), asyncio.Event()
        self._on_signal = partial(loop.call_soon_threadsafe, signalled.set)
        serve, connections = self._app.reception().serve, set[Connection]()
        server = await loop.create_server(
            lambda: Connection(serve, service, connections),
            sock=listener,
            ssl=self._tls,
            backlog=BACKLOG,
        )
        housekeeping = keep_house(service, connections, loop)
        if not self.should_exit:
            await signalled.wait()
        server.close()
        listener.close()
        await self._drain(connections, service.settings.drain_seconds)
        housekeeping.stop()

    async def _drain(self, connections: set[Connection], seconds: float) -> None:
        loop = asyncio.get_running_loop()
        deadline = loop.time() + seconds
        while connections and loop.time() < deadline and self._interrupts < 2:
            for connection in list(connections):
                connection.shutdown()
            await asyncio.wait([connection.task for connection in connections], timeout=0.1)
        if late := list(connections):
            log.warning("cutting requests off", extra=fields(connections=len(late)))
            for connection in late:
                connection.cut_off()
            await asyncio.wait([connection.task for connection in late], timeout=_LAST_WORD_SECONDS)
            for connection in late:
                connection.transport.abort()
