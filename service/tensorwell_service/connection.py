"""HTTP/1.1 connections. Each is one fiber, which reads and answers its requests in turn.

The bytes that arrive resume it, so a small request is answered within the loop's own callback. A
general server, such as uvicorn, can neither lend its socket nor bound what a silent peer holds,
and spends longer on a small request than the store does.

Note [Silent peers]
    Every wait for a peer has a deadline: keep-alive between requests, the stall time from a head's
    first byte and for each piece of a body that is wanted, and a short linger while the rest of a
    refused request is dropped. A timer runs while a response waits for its reader.
"""

import asyncio
from collections.abc import Callable
from contextlib import closing, suppress
from time import monotonic, time

import msgspec
from httptools import HttpParserError, HttpRequestParser

from tensorwell import protocol
from tensorwell._http.framing import split_head
from tensorwell_core import fibers
from tensorwell_core.errors import InvalidArgument, TensorwellError, Unavailable
from tensorwell_service import heads
from tensorwell_service.channel import Channel
from tensorwell_service.exchange import Request, head_lines
from tensorwell_service.responses import PROBLEM
from tensorwell_service.service import Service

_KEEP_ALIVE_SECONDS = 75.0
# Most clients read no answer until they have sent everything, or their write fails.
_LINGER_SECONDS = 2.0


class Connection(Channel):
    task: asyncio.Task[None]
    serving: Request | None = None
    _deadline = 0.0

    def __init__(
        self, app: Callable[[Request], None], service: Service, siblings: set["Connection"]
    ) -> None:
        """It is among its `siblings` until its work is done."""
        super().__init__(service.settings.stall_seconds)
        self._app = app
        self._service = service
        self._siblings = siblings

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._siblings.add(self)
        self.task = self.loop.create_task(self._live())

    def break_off(self, request: Request) -> None:
        """Unless it has ended, for a proxy sends the requests of many clients on one connection."""
        if self.serving is request:
            self.transport.abort()

    def cut_off(self) -> None:
        """The time for draining is up."""
        if self.serving and not self.serving.status:
            self._refuse(Unavailable("the service stopped before it could finish"))
        self.close()

    async def _live(self) -> None:
        try:
            with closing(self), suppress(EOFError, InvalidArgument):
                await fibers.call(self._serve, self.ending)
            await asyncio.shield(self.closed)
        finally:
            self._siblings.discard(self)

    def _serve(self) -> None:
        while self.stays_open and not self.transport.is_closing():
            self.serving = request = Request(self, self._next_head(), self._service)
            self._app(request)
            self.serving = request.leftovers = None
            if not (self.stays_open and request.is_answered):
                if request.unreceived != 0 or self.unread:
                    self._linger()
                return
            if request.unreceived != 0:
                self._drop_body(request)
            del request  # an idle connection keeps nothing of it
            if self.drained:  # answers that nobody reads must not pile up
                fibers.result(self.drained)
            elif self.unread:  # nor may pipelined requests hold up other connections
                fibers.sleep(0)

    def _next_head(self) -> heads.Head:
        self._deadline, data = monotonic() + _KEEP_ALIVE_SECONDS, b""
        while not data:
            data = self._receive().lstrip(b"\r\n")
        self._deadline = monotonic() + self.stall_seconds
        try:
            text, self.unread = split_head(HttpRequestParser, data, self._receive)
            head = heads.parse(text)
        except (HttpParserError, ValueError) as error:
            self._refuse(heads.malformed(error))
            self._linger()
            raise EOFError from None
        if not head.keep_alive:
            self.stays_open = False
        return head

    def _drop_body(self, request: Request) -> None:
        self._deadline = monotonic() + _LINGER_SECONDS
        while request.unreceived != 0:
            self.unread = self._receive()
            request.take()

    def _linger(self) -> None:
        """Closing on bytes that still come would reset the connection, and lose the last answer.

        See RFC 9112, section 9.6.
        """
        if not self.transport.is_closing() and self.transport.can_write_eof():
            self.transport.write_eof()
        deadline, self.unread = monotonic() + _LINGER_SECONDS, b""
        while not self.has_input_ended and self.wait(deadline):
            self.unread = b""

    def _receive(self) -> bytes:
        """Between requests, so that there is nobody to tell if nothing comes."""
        while not self.unread:
            if self.has_input_ended or not (self.stays_open and self.wait(self._deadline)):
                raise EOFError
        data, self.unread = self.unread, b""
        return data

    def _refuse(self, error: TensorwellError) -> None:
        """The last answer, which does not come from the application."""
        problem = protocol.to_problem(error)
        body = msgspec.json.encode(problem)
        lines = head_lines(problem["status"], (PROBLEM,), len(body), False, time() // 1)
        self.write(lines + b"\r\n" + body)
