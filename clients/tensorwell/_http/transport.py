"""HTTP/1.1 requests on kept connections.

httpx copies a body several times, 64 KiB at a time, and takes longer over a small request than
the service does.
"""

import ssl
import time
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from tensorwell._http.address import Address, Proxy
from tensorwell._http.response import Response
from tensorwell._http.sockets import Line, TransportError, UnreachableError, dial
from tensorwell_core import fibers
from tensorwell_core.errors import Unavailable
from tensorwell_core.stream import Chunk

_CONNECT_SECONDS = 5.0
# The service keeps idle connections for longer than this, so it is rarely the one to close them.
_IDLE_SECONDS = 60.0
# A connection that was in use this lately is not worth checking: a failed request is retried.
_FRESH_SECONDS = 0.005
_MOST_IDLE = 32


class Request(NamedTuple):
    method: str
    target: str
    headers: dict[str, str]
    """All of them, with Host and Content-Length."""
    body: bytes | Iterable[Chunk]
    timeout: float
    """The longest silence."""
    waits: bool = False
    """Whether it waits for other clients, so that `dismiss` or a cancellation breaks it off."""


class Transport:
    """Any number of threads and tasks may share it, but no two processes."""

    def __init__(
        self, address: Address, tls: ssl.SSLContext | None, proxy: Proxy | None = None
    ) -> None:
        self._address = address
        self._tls = tls
        self._proxy = proxy
        self._idle: deque[tuple[Line, float]] = deque()
        self._waiting: set[Line] = set()
        self._closed = self._dismissed = False

    def send(self, request: Request) -> Response:
        method, target, headers, body, timeout, waits = request
        if self._proxy and not self._tls:
            target = f"http://{self._address.authority}{target}"
            headers = headers | self._proxy.headers
        head = _head(method, target, *headers.items())
        line = self._reuse() or self._connect(timeout)
        try:
            line.patience, line.is_waiting = timeout, waits
            if waits:
                self._waiting.add(line)
                if self._dismissed:
                    raise Unavailable("this store was closed")
            # A service that refuses a body answers at once, and soon stops receiving.
            if isinstance(body, bytes):
                is_whole = line.send(head + body)
            else:
                nbytes = int(headers["content-length"])
                is_whole = fibers.off_loop(lambda: line.send(head) and _stream(line, body, nbytes))
            return Response(line, self._keep if is_whole else Line.close)
        except BaseException:
            line.close()
            raise
        finally:
            line.is_waiting = False
            self._waiting.discard(line)

    def dismiss(self) -> None:
        """Break off the requests that wait, now and later."""
        self._dismissed = True
        for line in self._waiting.copy():
            line.interrupt()

    def close(self) -> None:
        self._closed = True
        with suppress(IndexError):
            while True:
                self._idle.pop()[0].close()

    def _reuse(self) -> Line | None:
        try:
            while True:
                line, since = self._idle.pop()
                idle = time.monotonic() - since
                if idle < _FRESH_SECONDS or (idle < _IDLE_SECONDS and line.is_quiet()):
                    return line
                line.close()
        except IndexError:
            return None

    def _keep(self, line: Line) -> None:
        if len(self._idle) >= _MOST_IDLE:
            line.close()
            return
        self._idle.append((line, time.monotonic()))
        if self._closed:
            self.close()

    def _connect(self, timeout: float) -> Line:
        proxy, seconds = self._proxy, min(timeout, _CONNECT_SECONDS)
        try:
            line = Line(dial(proxy.address if proxy else self._address, seconds))
            try:
                line.patience = seconds
                if self._tls:
                    if proxy:
                        self._open_tunnel(line, proxy)
                    line.start_tls(self._tls, self._address.host)
            except BaseException:
                line.close()
                raise
            return line
        except OSError as error:
            way = f" (through the proxy at {proxy.address.authority})" if proxy else ""
            raise UnreachableError(f"{error}{way}") from error

    def _open_tunnel(self, line: Line, proxy: Proxy) -> None:
        endpoint = self._address.endpoint
        line.send(_head("CONNECT", endpoint, ("host", endpoint), *proxy.headers.items()))
        if (status := Response(line, Line.close).status_code) >= 300:
            raise TransportError(f"status {status}")


@lru_cache(maxsize=64)
def _head(method: str, target: str, *headers: tuple[str, str]) -> bytes:
    lines = [f"{method} {target} HTTP/1.1", *map(": ".join, headers)]
    if not "".join(lines).isprintable():
        raise ValueError("a header has a control character")
    return "\r\n".join([*lines, "\r\n"]).encode()


def _stream(line: Line, body: Iterable[Chunk], nbytes: int) -> bool:
    for chunk in body:
        if (nbytes := nbytes - len(chunk)) < 0:
            break
        if not line.send(chunk):
            return False
    if nbytes:
        raise TransportError("the body does not have the length that was declared")
    return True
