"""uvicorn's HTTP protocol, with bounds on what a peer can make a connection hold.

Note [Silent peers]
    One timer runs whenever no request is being served: keep-alive between requests, the stall
    time from a head's first byte, and a short linger while the rest of a refused body is dropped.
    Another runs while a response waits for its reader. `Body` times the uploads that are wanted.

Note [Bypass]
    On its way through the event loop and the parser, a body is copied four times. So the thread
    that wants a large one, of known length and without TLS, borrows the socket and receives the
    bytes where they belong. The loop reads nothing meanwhile. Afterwards it drops what the thread
    left of the body, and a new parser takes the next request.
"""

import asyncio
import json
from collections.abc import Awaitable
from typing import Any, TypeVar
from urllib.parse import unquote_to_bytes

import httptools
from starlette.types import Scope
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from tensorwell import protocol
from tensorwell_core.errors import InvalidArgument, Unavailable, quote
from tensorwell_core.limits import MAX_HEAD_BYTES
from tensorwell_core.stream import Chunk
from tensorwell_service.intake import Intake

T = TypeVar("T")

# Most clients read no answer until they have sent everything, or their write fails.
_LINGER_SECONDS = 2.0


class Connection(HttpToolsProtocol):
    closed: asyncio.Future[None]
    ending: asyncio.Future[None]
    """Done once the client has gone, or the service drains: requests that only wait then stop."""

    _in_head = _in_body = False
    _unparsed = 0
    """Bytes since the parser last finished a head or gave a piece of a body."""
    _unwanted = 0
    """Bytes that are still to come of a body that bypassed the parser."""
    _reader_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.closed, self.ending = self.loop.create_future(), self.loop.create_future()
        self._stall_seconds: float = self.app_state["service"].settings.stall_seconds
        self._close_in(self.timeout_keep_alive)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._unset_keepalive_if_required()
        self.resume_writing()
        self.closed.set_result(None)
        self._end()

    def shutdown(self) -> None:
        super().shutdown()
        if self.scheme == "https" and not self._is_serving():
            # Closing TLS waits for the peer's consent, which an idle client never gives.
            self.loop.call_later(_LINGER_SECONDS, self.transport.abort)
        self._end()

    async def while_open(self, waiting: Awaitable[T]) -> T:
        task: asyncio.Future[Any] = asyncio.ensure_future(waiting)
        try:
            await asyncio.wait([task, self.ending], return_when=asyncio.FIRST_COMPLETED)
            if task.done():
                result: T = task.result()
                return result
            raise Draining
        finally:
            task.cancel()

    @property
    def awaits_body(self) -> bool:
        return self._in_body

    # See Note [Bypass].

    def lend(self, nbytes: int) -> Intake | None:
        """For the last `nbytes` of a body, right after all before them were received."""
        if self.scheme == "https" or self.transport.is_closing():
            return None
        descriptor = self.transport.get_extra_info("socket").fileno()
        try:
            intake = Intake(descriptor, nbytes, self._stall_seconds)
        except OSError:  # no descriptor is left, and the slow way needs none
            return None
        self.flow.pause_reading()
        return intake

    def take_back(self, intake: Intake) -> None:
        self._unwanted = intake.left
        self._drop_unwanted(b"")

    def _drop_unwanted(self, data: bytes) -> bytes:
        dropped = min(self._unwanted, len(data))
        self._unwanted -= dropped
        if not self._unwanted and not self.closed.done():
            self.on_message_complete()
            self._start_parser()
        return data[dropped:]

    def _start_parser(self) -> None:
        self.parser = httptools.HttpRequestParser(self)
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn's has

    # Reading requests.

    def data_received(self, data: bytes) -> None:
        if self._unwanted:
            data = self._drop_unwanted(data)
        self._unparsed += len(data)
        try:
            self.parser.feed_data(data)
            _check_head_length(self._unparsed)
        except httptools.HttpParserUpgrade as upgrade:
            self._decline_upgrade(data[upgrade.args[0] :])
        except (httptools.HttpParserError, InvalidArgument) as error:
            self._refuse(error)
        if self._in_head and self.timeout_keep_alive_task is None and not self._is_serving():
            self._close_in(self._stall_seconds)

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self.scope["state"]["connection"] = self
        self._in_head = True
        self._unset_keepalive_if_required()

    def on_headers_complete(self) -> None:
        _check_head_length(len(self.url) + sum(len(name + value) for name, value in self.headers))
        _check_encoding(self.url)
        if self.parser.get_method() == b"CONNECT":
            raise InvalidArgument("this service is not a proxy")
        self._unparsed = 0
        if not self.parser.should_upgrade():
            self._in_head, self._in_body = False, True
            self._unset_keepalive_if_required()
            super().on_headers_complete()
            self.cycle.transport = _Outlet(self.transport, self.loop)  # type: ignore[assignment]

    def on_header(self, name: bytes, value: bytes) -> None:
        if self._in_head:  # trailers come after the token and the conditions were read
            super().on_header(name, value)

    def on_body(self, body: bytes) -> None:
        self._unparsed = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        if self._in_body:
            self._in_body = False
            super().on_message_complete()
            if not self._is_serving():
                self._close_in(self.timeout_keep_alive)

    def on_response_complete(self) -> None:
        super().on_response_complete()
        if self._in_body and not self._is_serving():
            self._close_in(_LINGER_SECONDS)

    def _decline_upgrade(self, rest: bytes) -> None:
        """`curl --http2` and Java offer one. The parser then skips the body, so it starts over."""
        version = self.parser.get_http_version().encode()
        lines = [b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, version)]
        lines += [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
        self._start_parser()
        self.data_received(b"\r\n".join([*lines, b"", rest]))

    def _refuse(self, error: Exception) -> None:
        """What cannot be parsed never reaches the application, and ends the connection."""
        cause = error.__context__ if isinstance(error, httptools.HttpParserCallbackError) else error
        if not isinstance(cause, InvalidArgument):
            is_url = isinstance(cause, httptools.HttpParserInvalidURLError)
            hint = "; percent-encode spaces and all that is not ASCII" if is_url else ""
            cause = InvalidArgument(f"this is not valid HTTP/1.1: {quote(str(cause))}{hint}")
        is_ours_to_answer = (
            not self.cycle.response_started if self._in_body else not self._is_serving()
        )
        if is_ours_to_answer and not self.pipeline:
            body = json.dumps(protocol.to_problem(cause)).encode()
            head = f"content-type: {protocol.PROBLEM_JSON}\r\ncontent-length: {len(body)}\r\n"
            self.transport.write(
                STATUS_LINE[400] + f"{head}connection: close\r\n\r\n".encode() + body
            )
        self.transport.close()

    # See Note [Silent peers].

    def pause_writing(self) -> None:
        super().pause_writing()
        self._watch_reader(None)

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._reader_timer:
            self._reader_timer.cancel()

    def _watch_reader(self, unsent_before: int | None) -> None:
        unsent = self.transport.get_write_buffer_size()
        if unsent == unsent_before:
            self.transport.abort()
        else:
            self._reader_timer = self.loop.call_later(
                self._stall_seconds, self._watch_reader, unsent
            )

    def timeout_keep_alive_handler(self) -> None:
        if self.scheme == "https" and self._in_body and not self.flow.write_paused:
            self.transport.abort()  # closing TLS in order would go on receiving the body
        super().timeout_keep_alive_handler()

    def _close_in(self, seconds: float) -> None:
        self._unset_keepalive_if_required()
        self.timeout_keep_alive_task = self.loop.call_later(
            seconds, self.timeout_keep_alive_handler
        )

    def _is_serving(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def _end(self) -> None:
        if not self.ending.done():
            self.ending.set_result(None)


class _Outlet:
    """What one response is written to. Its head waits for a body that follows at once.

    That saves a system call here, and a packet and a wake-up for the client.
    """

    def __init__(self, transport: asyncio.Transport, loop: asyncio.AbstractEventLoop) -> None:
        self.is_closing = transport.is_closing
        self._transport = transport
        self._loop = loop
        self._head: bytes | None = None

    def write(self, data: Chunk) -> None:
        if self._head is None:
            self._head = bytes(data)
            self._loop.call_soon(self._flush)
        elif self._head:
            head, self._head = self._head, b""
            self._transport.writelines([head, data])
        else:
            self._transport.write(data)

    def close(self) -> None:
        self._flush()
        self._transport.close()

    def _flush(self) -> None:
        if self._head and not self.is_closing():
            self._transport.write(self._head)
        self._head = b""


class Draining(Unavailable):
    """The client should repeat the request, which another worker or a restart will answer."""

    def __init__(self) -> None:
        super().__init__("the service is stopping; ask again")


def connection_of(scope: Scope) -> Connection:
    connection: Connection = scope["state"]["connection"]
    return connection


def _check_head_length(nbytes: int) -> None:
    if nbytes > MAX_HEAD_BYTES:
        raise InvalidArgument(
            f"a URL and its headers are limited to {MAX_HEAD_BYTES} bytes; POST /v1/read takes a "
            "long index"
        )


def _check_encoding(url: bytes) -> None:
    """Decoded leniently, all bytes that are not UTF-8 would spell the same name."""
    try:
        unquote_to_bytes(url).decode()
    except UnicodeDecodeError:
        raise InvalidArgument(f"the escapes in the URL are not UTF-8: {quote(url)}") from None
