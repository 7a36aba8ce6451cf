"""HTTP/1.1 on kept sockets. A body with a length goes straight between socket and memory.

httpx's own transport copies a body several times, 64 KiB at a time, and takes longer over a small
request than the service does. This one raises the same errors.
"""

import os
import socket
import ssl
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, NamedTuple
from weakref import WeakSet

import httptools
import httpx

from tensorwell.protocol import skip_pacing_on_loopback
from tensorwell_core.limits import MAX_HEAD_BYTES, KiB, MiB
from tensorwell_core.stream import Chunk

CONNECT_SECONDS = 5.0
# The service keeps idle connections for longer than this, so it is rarely the one to close them.
_IDLE_SECONDS = 60.0
_MOST_IDLE = 32
_PARSED_BYTES = 64 * KiB
_CHUNK_BYTES = MiB

_lines: WeakSet[socket.socket] = WeakSet()


class Request(NamedTuple):
    method: str
    target: str
    headers: dict[str, str]
    """All of them, with Host and Content-Length."""
    body: bytes | Iterable[Chunk]
    timeout: float
    """The longest silence."""
    watch: Callable[[socket.socket], AbstractContextManager[object]] = nullcontext
    """Open until the answer begins, for whoever may have to break off the wait."""


class Transport:
    """Any number of threads may share it, but no two processes."""

    def __init__(self, address: tuple[str, int] | str, tls: ssl.SSLContext | None) -> None:
        """`address` is a host and a port, or the path of a Unix socket."""
        self._address = address
        self._tls = tls
        self._idle: deque[tuple[socket.socket, float]] = deque()
        self._closed = False

    def send(self, request: Request) -> "Response":
        line = self._reuse() or self._connect(min(request.timeout, CONNECT_SECONDS))
        _lines.add(line)
        try:
            line.settimeout(request.timeout)
            with request.watch(line):
                # A service that refuses a body answers at once, and soon stops receiving.
                is_whole = all(_send(line, chunk) for chunk in _serialized(request))
                return Response(line, self._keep if is_whole else _drop)
        except BaseException:
            line.close()
            raise

    def close(self) -> None:
        self._closed = True
        with suppress(IndexError):
            while True:
                self._idle.pop()[0].close()

    def _reuse(self) -> socket.socket | None:
        try:
            while True:
                line, since = self._idle.pop()
                if time.monotonic() - since < _IDLE_SECONDS and _is_quiet(line):
                    return line
                line.close()
        except IndexError:
            return None

    def _keep(self, line: socket.socket) -> None:
        if len(self._idle) >= _MOST_IDLE:
            line.close()
            return
        self._idle.append((line, time.monotonic()))
        if self._closed:
            self.close()

    def _connect(self, seconds: float) -> socket.socket:
        try:
            if isinstance(self._address, str):
                return _dial(socket.AF_UNIX, self._address, seconds)
            *others, last = socket.getaddrinfo(*self._address, type=socket.SOCK_STREAM)
            for family, *_, address in others:
                with suppress(OSError):
                    line = _dial(family, address, seconds)
                    break
            else:
                line = _dial(last[0], last[-1], seconds)
            if self._tls:
                return self._tls.wrap_socket(line, server_hostname=self._address[0])
            return line
        except OSError as error:
            kind = httpx.ConnectTimeout if isinstance(error, TimeoutError) else httpx.ConnectError
            raise kind(str(error)) from error


class Response:
    """Its body is read once, front to back. Reaching the end closes it."""

    def __init__(self, line: socket.socket, keep: Callable[[socket.socket], None]) -> None:
        self.line = line
        self._keep: Callable[[socket.socket], None] | None = keep
        self._message = message = _Message()
        parsed = 0
        while not message.status:
            if parsed > MAX_HEAD_BYTES:
                raise httpx.RemoteProtocolError("the answer's head is too long")
            parsed += self._parse_more()
        self.status_code, self.headers = message.status, message.headers
        self._unreceived: int | None = None
        """Of a body with a length, which needs the parser no more."""
        if "content-length" in self.headers and not message.is_complete:
            self._unreceived = int(self.headers["content-length"]) - sum(map(len, message.pieces))
        if not message.keeps_alive:
            self._keep = _drop

    def read(self) -> bytes:
        return b"".join(self.chunks())

    def chunks(self) -> Iterator[Chunk]:
        while piece := self._next_piece():
            yield piece

    def read_into(self, memory: memoryview) -> None:
        """Fill it with the body's next bytes."""
        pieces = self._message.pieces
        while memory:
            if self._unreceived and not pieces:
                count = self._receive_into(memory[: self._unreceived])
                self._unreceived -= count
                self._message.is_complete = not self._unreceived
            elif piece := memoryview(self._next_piece()):
                count = min(len(piece), len(memory))
                memory[:count] = piece[:count]
                if count < len(piece):
                    pieces.appendleft(piece[count:])
            else:
                raise httpx.RemoteProtocolError("the answer is shorter than its data")
            memory = memory[count:]

    def finish(self) -> None:
        """After `read_into` has had all that was expected."""
        if self._next_piece():
            raise httpx.RemoteProtocolError("the answer is longer than its data")

    def close(self) -> None:
        keep, self._keep = self._keep, None
        if keep:
            del self._message.parser  # they refer to each other
            (keep if self._message.is_complete else _drop)(self.line)

    def _next_piece(self) -> Chunk:
        """Empty at the end."""
        message = self._message
        while not (message.pieces or message.is_complete):
            if self._unreceived is None:
                self._parse_more()
            else:
                memory = memoryview(bytearray(min(self._unreceived, _CHUNK_BYTES)))
                self.read_into(memory)
                return memory
        if message.pieces:
            return message.pieces.popleft()
        self.close()
        return b""

    def _receive_into(self, memory: memoryview) -> int:
        try:
            count = self.line.recv_into(memory)
        except OSError as error:
            raise _read_failure(error) from error
        if not count:
            raise httpx.RemoteProtocolError("the connection closed before the answer's end")
        return count

    def _parse_more(self) -> int:
        message = self._message
        try:
            data = self.line.recv(_PARSED_BYTES)
            message.parser.feed_data(data)
        except OSError as error:
            raise _read_failure(error) from error
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            raise httpx.RemoteProtocolError(f"the answer is not valid HTTP: {error}") from error
        if not data:
            is_unframed = message.headers.keys().isdisjoint(("content-length", "transfer-encoding"))
            if not (message.status and is_unframed):
                raise httpx.RemoteProtocolError("the connection closed before the answer's end")
            message.is_complete = True
        return len(data)


class _Message:
    """What the parser has found of the final answer. Interim ones are passed over."""

    def __init__(self) -> None:
        self.parser = httptools.HttpResponseParser(self)
        self.status = 0
        self.headers: dict[str, str] = {}
        self.pieces: deque[Chunk] = deque()
        self.keeps_alive = self.is_complete = False

    def on_message_begin(self) -> None:
        if self.status:
            raise ValueError("one request got two answers")
        self.headers.clear()

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.status:
            self.headers[name.decode("latin-1").lower()] = value.decode("latin-1").rstrip()

    def on_headers_complete(self) -> None:
        if (status := self.parser.get_status_code()) >= 200:
            self.status, self.keeps_alive = status, self.parser.should_keep_alive()

    def on_body(self, body: bytes) -> None:
        if body:  # an empty piece would mean the end
            self.pieces.append(body)

    def on_message_complete(self) -> None:
        self.is_complete = bool(self.status)


def _dial(family: int, address: Any, seconds: float) -> socket.socket:
    line = socket.socket(family)
    try:
        if not isinstance(address, str):
            line.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            skip_pacing_on_loopback(line, address[0])
        line.settimeout(seconds)
        line.connect(address)
    except BaseException:
        line.close()
        raise
    return line


def _serialized(request: Request) -> Iterator[Chunk]:
    lines = [
        f"{request.method} {request.target} HTTP/1.1",
        *map(": ".join, request.headers.items()),
    ]
    if not "".join(lines).isprintable():
        raise httpx.LocalProtocolError("a header has a control character")
    head = "\r\n".join([*lines, "\r\n"]).encode()
    if isinstance(request.body, bytes):
        yield head + request.body
        return
    yield head
    left = int(request.headers["content-length"])
    for chunk in request.body:
        if (left := left - len(chunk)) < 0:
            break
        yield chunk
    if left:
        raise httpx.LocalProtocolError("the body does not have the length that was declared")


def _send(line: socket.socket, chunk: Chunk) -> bool:
    """Says whether the other side took it. `sendall` would time the whole, not each silence."""
    rest = memoryview(chunk)
    try:
        while rest:
            rest = rest[line.send(rest) :]
    except TimeoutError as error:
        raise httpx.WriteTimeout(str(error)) from error
    except OSError:
        return False
    return True


def _is_quiet(line: socket.socket) -> bool:
    """An idle connection that has anything to read was closed, or is out of step."""
    try:
        line.settimeout(0)
        line.recv(1)
    except OSError as error:
        return isinstance(error, BlockingIOError | ssl.SSLWantReadError)
    return False


def _drop(line: socket.socket) -> None:
    line.close()


def _read_failure(error: OSError) -> httpx.TransportError:
    return (httpx.ReadTimeout if isinstance(error, TimeoutError) else httpx.ReadError)(str(error))


def _close_inherited() -> None:
    """A claim or an upload ends with its connection, which a child's copy would keep open."""
    for line in _lines:
        line.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_inherited)
