"""One request: its body as it arrives, and its response."""

import asyncio
import time
from collections.abc import Callable, Iterable
from email.utils import formatdate
from functools import lru_cache
from http import HTTPStatus

from httptools import HttpParserError
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tensorwell._http.framing import Chunks
from tensorwell_core import fibers
from tensorwell_core.rights import Rights
from tensorwell_core.stream import Chunk
from tensorwell_service import heads
from tensorwell_service.borrowed_socket import cut_off, stalled
from tensorwell_service.channel import Channel
from tensorwell_service.service import Service

Header = tuple[bytes, bytes]

_STATUS_LINES = {code.value: f"HTTP/1.1 {code.value} {code.phrase}".encode() for code in HTTPStatus}
_BODILESS = (204, 304)


class Reply(Response):
    """A response that is at hand, and leaves in one write with no task of its own."""

    background = None

    def __init__(self, body: bytes, status: int, *headers: Header) -> None:
        self.body, self.status_code, self.fields = body, status, headers

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request_of(scope).respond(self)


class Request:
    id = b"-"
    route = "none"
    """The template of its path."""
    rights: Rights | None = None
    token: bytes | None = None
    """One of a prefix, which may end while the request lasts."""
    status = 0
    """Once the response has begun."""
    problem: bytes | None = None
    """The start of a failure's body."""
    is_answered = False
    bytes_in = bytes_out = 0
    leftovers: object = None
    """What takes time to free, and may as well last until the answer has left."""

    _has_continued = _is_chunked = False
    _chunks: Chunks | None = None
    _headers: list[Header] | None = None
    """They wait for the body, to leave in one packet with it."""

    def __init__(self, channel: Channel, head: heads.Head, service: Service) -> None:
        self.channel = channel
        self.head = head
        self.service = service
        self.unreceived = head.length
        """Bytes of the body, or None while more chunks are to come."""

    @property
    def has_lapsed(self) -> bool:
        """Whether its token was revoked, or has expired, since it began."""
        return self.token is not None and self.service.tokens.find(self.token) is None

    # The body.

    def take(self) -> bytes:
        """What has arrived of it since the last time."""
        channel, left = self.channel, self.unreceived
        if left is None:
            piece = self._take_chunks()
        else:
            piece, channel.unread = channel.unread[:left], channel.unread[left:]
            self.unreceived = left - len(piece)
        self.bytes_in += len(piece)
        if channel.is_paused:
            channel.read_on()
        return piece

    def ask_to_continue(self) -> None:
        if self.head.expects_continue and not self._has_continued:
            self._has_continued = True
            self.channel.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def wait_for_more(self, is_unwanted: Callable[[], bool] = bool) -> None:
        channel = self.channel
        deadline = time.monotonic() + channel.stall_seconds
        while not (channel.unread or is_unwanted()):
            if channel.has_input_ended:
                raise cut_off()
            self.ask_to_continue()
            if not channel.wait(deadline):
                raise stalled(channel.stall_seconds)

    def _take_chunks(self) -> bytes:
        channel = self.channel
        chunks = self._chunks = self._chunks or Chunks()
        try:
            piece, channel.unread = chunks.decode(channel.unread)
        except HttpParserError as error:
            channel.stays_open = False
            raise heads.malformed(error) from None
        if chunks.is_complete:
            self.unreceived = 0
        return piece

    # The response.

    def respond(self, response: ASGIApp) -> None:
        if type(response) is not Reply:
            fibers.result(self.channel.loop.create_task(self._run(response)))
            return
        self.status, body = response.status_code, response.body
        head = self._head(response.fields, len(body))
        if self.head.method == "HEAD":
            body = b""
        self.channel.write(head + body)
        self.bytes_out, self.is_answered = len(body), True
        if self.status >= 400:
            self.problem = bytes(body)

    async def _run(self, app: ASGIApp) -> None:
        head = self.head
        scope: Scope = {
            "type": "http",
            "asgi": {"version": "3.0", "spec_version": "2.4"},
            "http_version": head.version,
            "method": head.method,
            "scheme": self.channel.scheme,
            "client": self.channel.client,
            "root_path": "",
            "path": head.path,
            "raw_path": head.raw_path,
            "query_string": head.query,
            "headers": head.items,
            "request": self,
        }
        try:
            await app(scope, self._receive, self._send)
        finally:
            if "route" in scope:
                self.route = scope["route"].path_format

    async def _receive(self) -> Message:
        """Routes read a body with `take`, so all that is left to tell is the end."""
        await asyncio.shield(self.channel.closed)
        return {"type": "http.disconnect"}

    async def _send(self, message: Message) -> None:
        """It first waits until the transport has room."""
        if self.channel.drained:
            await asyncio.shield(self.channel.drained)
        if self.is_answered:
            raise RuntimeError("the response is complete already")
        if message["type"] == "http.response.start":
            self.status, self._headers = message["status"], message.get("headers", [])
        else:
            self._write(message.get("body", b""), is_last=not message.get("more_body"))

    def _write(self, body: Chunk, *, is_last: bool) -> None:
        parts: list[Chunk] = []
        if self._headers is not None:
            parts.append(self._head(tuple(self._framed(self._headers)), None))
            if self.status >= 400:
                self.problem = bytes(body)
            self._headers = None
        if self.head.method != "HEAD":
            self.bytes_out += len(body)
            if body:
                parts += (b"%x\r\n" % len(body), body, b"\r\n") if self._is_chunked else (body,)
            if is_last and self._is_chunked:
                parts.append(b"0\r\n\r\n")
        if not self.channel.transport.is_closing():
            self.channel.transport.writelines(parts)
        self.is_answered = is_last

    def _framed(self, headers: Iterable[Header]) -> Iterable[Header]:
        """Without a length, the body ends with its last chunk, or for HTTP/1.0 its connection."""
        if b"content-length" in dict(headers) or self.status in _BODILESS:
            return headers
        self._is_chunked = self.head.version == "1.1"
        return [*headers, (b"transfer-encoding", b"chunked")] if self._is_chunked else headers

    def _head(self, headers: tuple[Header, ...], length: int | None) -> bytes:
        """The id comes last, so that the client can tell that all before it is as last time."""
        if self.unreceived != 0 and self.head.expects_continue and not self._has_continued:
            self.channel.stays_open = False  # what comes next may be the body, or another request
        start = head_lines(self.status, headers, length, self.channel.stays_open, time.time() // 1)
        return b"".join((start, b"x-request-id: ", self.id, b"\r\n\r\n"))


def request_of(scope: Scope) -> Request:
    request: Request = scope["request"]
    return request


@lru_cache(maxsize=256)
def head_lines(
    status: int, headers: tuple[Header, ...], length: int | None, stays_open: bool, second: float
) -> bytes:
    """Of a response, without the empty one that ends them."""
    fields = [*headers, (b"date", _date(second))]
    if length is not None:
        fields.append((b"content-length", b"%d" % length))
    if not stays_open:
        fields.append((b"connection", b"close"))
    lines = b"\r\n".join([_STATUS_LINES[status], *map(b": ".join, fields), b""])
    if not lines.count(b"\n") == lines.count(b"\r") == len(fields) + 1:
        raise RuntimeError("a header has a line break")
    return lines


@lru_cache(maxsize=1)
def _date(second: float) -> bytes:
    return formatdate(second, usegmt=True).encode()
