"""One request and its response, as ASGI's `receive` and `send`."""

import asyncio
import time
from collections.abc import Iterable
from email.utils import formatdate
from functools import lru_cache
from http import HTTPStatus
from typing import TYPE_CHECKING

from starlette.types import Message, Scope

from tensorwell_core.stream import Chunk

if TYPE_CHECKING:
    from tensorwell_service.connection import Connection

Header = tuple[bytes, bytes]

_STATUS_LINES = {code.value: f"HTTP/1.1 {code.value} {code.phrase}".encode() for code in HTTPStatus}
_BODILESS = (204, 304)


class Exchange:
    request_id = b"-"
    status = 0
    """Once the response has begun."""
    problem: tuple[Iterable[Header], bytes] | None = None
    """The headers of a failure, and the start of its body."""
    is_received = is_answered = False
    unread_bytes = bytes_in = bytes_out = 0

    _has_continued = _has_ended = _is_chunked = False
    _arrival: asyncio.Future[None] | None = None
    _headers: Iterable[Header] | None = None
    """They wait for the body, to leave in one packet with it."""

    def __init__(self, connection: "Connection", scope: Scope, keep_alive: bool) -> None:
        self.scope = scope
        self.keep_alive = keep_alive
        self._connection = connection
        self._pieces: list[bytes] = []

    def add(self, piece: bytes) -> None:
        if not self.is_answered:
            self._pieces.append(piece)
            self.unread_bytes += len(piece)
            if self._arrival:
                self.wake()

    def wake(self) -> None:
        if self._arrival and not self._arrival.done():
            self._arrival.set_result(None)

    def take(self) -> bytes:
        """What has arrived of the body since the last time."""
        piece, self._pieces = b"".join(self._pieces), []
        self.bytes_in += self.unread_bytes
        self.unread_bytes, self._has_ended = 0, self.is_received
        if self._connection.is_paused:
            self._connection.regulate()
        return piece

    async def receive(self) -> Message:
        connection = self._connection
        while not (connection.is_closed or self.is_answered):
            if self._pieces or (self.is_received and not self._has_ended):
                body = self.take()
                return {"type": "http.request", "body": body, "more_body": not self.is_received}
            self._ask_to_continue()
            self._arrival = connection.loop.create_future()
            await self._arrival
        return {"type": "http.disconnect"}

    async def send(self, message: Message) -> None:
        """It first waits until the transport has room."""
        if self._connection.drained:
            await asyncio.shield(self._connection.drained)
        if self.is_answered:
            raise RuntimeError("the response is complete already")
        if message["type"] == "http.response.start":
            self.status, self._headers = message["status"], message.get("headers", ())
        else:
            self._write(message.get("body", b""), is_last=not message.get("more_body"))

    def reply(self, status: int, headers: list[Header], body: bytes) -> None:
        """`send`, for a whole response that has its length and is no failure."""
        self.status = status
        if self.scope["method"] == "HEAD":
            body = b""
        transport = self._connection.transport
        if not transport.is_closing():
            transport.write(self._head(headers) + body)
        self.bytes_out = len(body)
        self._end()

    def _write(self, body: Chunk, *, is_last: bool) -> None:
        parts: list[Chunk] = []
        if self._headers is not None:
            parts.append(self._head(self._framed(self._headers)))
            if self.status >= 400:
                self.problem = self._headers, bytes(body)
            self._headers = None
        if self.scope["method"] != "HEAD":
            self.bytes_out += len(body)
            if body:
                parts += (b"%x\r\n" % len(body), body, b"\r\n") if self._is_chunked else (body,)
            if is_last and self._is_chunked:
                parts.append(b"0\r\n\r\n")
        transport = self._connection.transport
        if not transport.is_closing():
            transport.writelines(parts)
        if is_last:
            self._end()

    def _end(self) -> None:
        self.is_answered, self.unread_bytes, self._pieces = True, 0, []
        if self._arrival:
            self.wake()

    def _framed(self, headers: Iterable[Header]) -> Iterable[Header]:
        """Without a length, the body ends with its last chunk, or for HTTP/1.0 its connection."""
        if b"content-length" in dict(headers) or self.status in _BODILESS:
            return headers
        self._is_chunked = self.scope["http_version"] == "1.1"
        return [*headers, (b"transfer-encoding", b"chunked")] if self._is_chunked else headers

    def _head(self, headers: Iterable[Header]) -> bytes:
        fields = [*headers, (b"x-request-id", self.request_id), _date(time.time() // 1)]
        if not self.keep_alive:
            fields.append((b"connection", b"close"))
        head = b"\r\n".join([_STATUS_LINES[self.status], *map(b": ".join, fields), b"\r\n"])
        if not head.count(b"\n") == head.count(b"\r") == len(fields) + 2:
            raise RuntimeError("a header has a line break")
        return head

    def _ask_to_continue(self) -> None:
        expected = self.scope["state"]["headers"].get(b"expect", b"").lower() == b"100-continue"
        if expected and not (self._has_continued or self.status or self.is_received):
            self._has_continued = True
            if not self._connection.transport.is_closing():
                self._connection.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")


def exchange_of(scope: Scope) -> Exchange:
    exchange: Exchange = scope["state"]["exchange"]
    return exchange


@lru_cache(maxsize=1)
def _date(second: float) -> Header:
    return b"date", formatdate(second, usegmt=True).encode()
