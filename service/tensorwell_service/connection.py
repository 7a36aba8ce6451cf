"""HTTP/1.1 connections: httptools parses their requests, and an ASGI application answers them.

A general server, such as uvicorn, can neither lend its socket nor bound what a silent peer holds,
and spends as long on a small request as the store does.

Note [Silent peers]
    One deadline holds whenever no request is being served: keep-alive between requests, the stall
    time from a head's first byte, and a short linger while the rest of a refused body is dropped.
    A timer runs while a response waits for its reader. `Body` times the uploads that are wanted.

Note [Bypass]
    On its way through the event loop and the parser, a body is copied three times. So the thread
    that wants a large one, of known length and without TLS, borrows the socket and receives the
    bytes where they belong. The loop reads nothing meanwhile. Afterwards it drops what the thread
    left of the body, and a new parser takes the next request.
"""

import asyncio
import math
import socket
from collections import deque
from contextlib import suppress
from typing import cast

from starlette.types import ASGIApp, Scope

from tensorwell_core.errors import InvalidArgument, Unavailable
from tensorwell_core.limits import KiB
from tensorwell_service.borrowed_socket import BorrowedSocket
from tensorwell_service.exchange import Exchange
from tensorwell_service.parsing import RequestParser, refusal_of

_KEEP_ALIVE_SECONDS = 75.0
# Most clients read no answer until they have sent everything, or their write fails.
_LINGER_SECONDS = 2.0
_UNREAD_BYTES = 256 * KiB


class Connections(set["Connection"]):
    """A worker's, each until its work is done."""

    queued = 0
    """Requests that have arrived, and whose turn has not come."""


class Connection(asyncio.Protocol):
    transport: asyncio.Transport
    task: asyncio.Task[None]
    serving: Exchange | None = None
    is_closed = False
    drained: asyncio.Future[None] | None = None
    """While the transport takes no more."""

    is_paused = _is_lent = _is_stopping = False
    _unwanted = 0
    """Bytes that are still to come of a body that bypassed the parser."""
    _deadline = math.inf
    _asked: asyncio.Future[None] | None = None
    _timer: asyncio.TimerHandle | None = None
    _reader_timer: asyncio.TimerHandle | None = None

    def __init__(
        self, app: ASGIApp, scope: Scope, stall_seconds: float, siblings: Connections
    ) -> None:
        """`scope` has what all requests share."""
        self.loop = asyncio.get_running_loop()
        self.closed: asyncio.Future[None] = self.loop.create_future()
        self.ending: asyncio.Future[None] = self.loop.create_future()
        """Done once the client has gone, or the service drains: requests that only wait stop."""
        self._app = app
        self._scope = scope
        self._stall_seconds = stall_seconds
        self._siblings = siblings
        self._queue: deque[Exchange] = deque()
        self._parser = RequestParser(self._begin)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.scheme = "https" if transport.get_extra_info("sslcontext") else "http"
        peer = transport.get_extra_info("peername")
        client = peer[:2] if isinstance(peer, tuple) else None
        self._scope = {**self._scope, "scheme": self.scheme, "client": client}
        self._siblings.add(self)
        self.task = self.loop.create_task(self._serve())

    def connection_lost(self, exc: Exception | None) -> None:
        self.is_closed = True
        self.closed.set_result(None)
        if self._timer:
            self._timer.cancel()
        if self.serving:
            self.serving.wake()
        self.resume_writing()
        self._end()
        self._wake()

    def shutdown(self) -> None:
        """Close it, after the request that is being served."""
        self._is_stopping = True
        if self.serving:
            self.serving.keep_alive = False
        self._end()
        self._wake()

    # Requests, one after another.

    def data_received(self, data: bytes) -> None:
        if self._unwanted:
            data = self._drop_unwanted(data)
        parser = self._parser
        was_in_head = parser.in_head
        try:
            parser.feed(data)
        except InvalidArgument as error:
            self._refuse(error)
            return
        if self._queue and not self.serving:
            self._wake()
        elif not self.serving and not parser.receiving and not (was_in_head and parser.in_head):
            self._await_request()
        if parser.receiving or self.serving or len(self._queue) > 1:
            self.regulate()

    def regulate(self) -> None:
        """Read no more than is about to be used."""
        receiving = self._parser.receiving
        should_pause = (
            self._is_lent
            or len(self._queue) > (self.serving is None)
            or (receiving is not None and receiving.unread_bytes > _UNREAD_BYTES)
        )
        if should_pause != self.is_paused and not self.transport.is_closing():
            self.is_paused = should_pause
            (self.transport.pause_reading if should_pause else self.transport.resume_reading)()

    def _begin(self, request: Scope, keep_alive: bool) -> Exchange:
        scope = {**self._scope, **request}
        exchange = Exchange(self, scope, keep_alive)
        scope["state"] = {
            **scope["state"],
            "headers": dict(scope["headers"]),
            "connection": self,
            "exchange": exchange,
        }
        self._queue.append(exchange)
        self._siblings.queued += 1
        return exchange

    async def _serve(self) -> None:
        try:
            keep_alive = True
            while keep_alive and not (self._is_stopping or self.transport.is_closing()):
                if not self._queue:
                    self._await_request()
                    if self.is_paused:
                        self.regulate()
                    self._asked = self.loop.create_future()
                    await self._asked
                elif self.drained:  # answers that nobody reads must not pile up
                    await asyncio.shield(self.drained)
                else:
                    keep_alive = await self._answer(self._queue.popleft())
            self._close()
            await self.closed
        finally:
            self._siblings.discard(self)
            self._siblings.queued -= len(self._queue)

    async def _answer(self, exchange: Exchange) -> bool:
        """Says whether another request may follow."""
        self.serving, self._deadline = exchange, math.inf
        self._siblings.queued -= 1
        if self.is_paused:
            self.regulate()
        try:
            await self._app(exchange.scope, exchange.receive, exchange.send)
        finally:
            self.serving = None
            del exchange.scope["state"]["exchange"]  # they refer to each other
        return exchange.keep_alive and exchange.is_answered

    def _refuse(self, error: InvalidArgument) -> None:
        """What cannot be parsed never reaches the application, and ends the connection."""
        broken = self._parser.receiving
        is_next = all(exchange in (None, broken) for exchange in (self.serving, *self._queue))
        if is_next and not (broken and broken.status):
            self.transport.write(refusal_of(error))
        self.transport.close()

    def _wake(self) -> None:
        if self._asked and not self._asked.done():
            self._asked.set_result(None)

    def _end(self) -> None:
        if not self.ending.done():
            self.ending.set_result(None)

    # See Note [Bypass].

    def lend(self, nbytes: int) -> BorrowedSocket | None:
        """For the last `nbytes` of a body, right after all before them were received."""
        if self.scheme == "https" or self.transport.is_closing():
            return None
        descriptor = self.transport.get_extra_info("socket").fileno()
        try:
            borrowed = BorrowedSocket(descriptor, nbytes, self._stall_seconds)
        except OSError:  # no descriptor is left, and the slow way needs none
            return None
        self._is_lent = True
        self.regulate()
        return borrowed

    def take_back(self, borrowed: BorrowedSocket) -> None:
        self._is_lent, self._unwanted = False, borrowed.left
        self._drop_unwanted(b"")
        self.regulate()

    def _drop_unwanted(self, data: bytes) -> bytes:
        dropped = min(self._unwanted, len(data))
        self._unwanted -= dropped
        if not self._unwanted:
            self._parser.skip_body()
        return data[dropped:]

    # See Note [Silent peers].

    def pause_writing(self) -> None:
        self.drained = self.drained or self.loop.create_future()
        self._watch_reader(None)

    def resume_writing(self) -> None:
        if self.drained:
            self.drained.set_result(None)
            self.drained = None
        if self._reader_timer:
            self._reader_timer.cancel()

    def _watch_reader(self, unsent_before: int | None) -> None:
        if self._reader_timer:
            self._reader_timer.cancel()
        unsent = self.transport.get_write_buffer_size()
        if unsent == unsent_before:
            self.transport.abort()
        else:
            self._reader_timer = self.loop.call_later(
                self._stall_seconds, self._watch_reader, unsent
            )

    def _await_request(self) -> None:
        parser = self._parser
        seconds = _LINGER_SECONDS if parser.receiving else _KEEP_ALIVE_SECONDS
        self._deadline = self.loop.time() + (self._stall_seconds if parser.in_head else seconds)
        # Most requests only move the deadline away, and leave the timer to find that out.
        if self._timer is None or self._timer.when() > self._deadline:
            self._check_deadline()

    def _check_deadline(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None
        if self.loop.time() >= self._deadline:
            self._close()
        elif self._deadline < math.inf:
            self._timer = self.loop.call_at(self._deadline, self._check_deadline)

    def _close(self) -> None:
        """What is buffered leaves first, unless its reader stalls."""
        if self.transport.is_closing():
            return
        raw = self.transport.get_extra_info("socket")
        self.transport.close()
        if self.transport.get_write_buffer_size():
            self._watch_reader(None)
        if self.scheme == "https" and raw:
            # TLS waits for the client to close too, which one with an idle pool never does. An
            # end of input stops that wait. uvloop's own object cannot shut down.
            with suppress(OSError), raw.dup() as twin:
                twin.shutdown(socket.SHUT_RD)
            self.loop.call_later(_LINGER_SECONDS, self._abort_if_sent)

    def _abort_if_sent(self) -> None:
        if not (self.is_closed or self.transport.get_write_buffer_size()):
            self.transport.abort()


class Draining(Unavailable):
    """The client should repeat the request, which another worker or a restart will answer."""

    def __init__(self) -> None:
        super().__init__("the service is stopping; ask again")


def connection_of(scope: Scope) -> Connection:
    connection: Connection = scope["state"]["connection"]
    return connection
