"""Sending and receiving: all that differs between a blocking call and an awaited one."""

import errno
import os
import socket
import ssl
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar
from weakref import WeakSet

from tensorwell._http.address import Address
from tensorwell.protocol import skip_pacing_on_loopback
from tensorwell_core import fibers
from tensorwell_core.errors import Unavailable
from tensorwell_core.stream import Chunk

T = TypeVar("T")

_NOT_YET = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


class TransportError(Unavailable):
    """One attempt failed, and another may not."""


class UnreachableError(TransportError):
    """There was no connection."""


class SilenceError(TransportError):
    """The other side neither took nor gave a byte in time."""


class Line:
    """A connected socket. It blocks its thread, or in a fiber only that: see Note [Fibers]."""

    def __init__(self, connected: socket.socket) -> None:
        self.socket = connected
        self.patience = 0.0
        """The longest silence, in seconds."""
        self.is_waiting = False
        """Whether its request waits for other clients, and so may be broken off."""
        self._timeout = connected.gettimeout()
        _lines.add(self)

    def send(self, chunk: Chunk) -> bool:
        """Says whether the other side took it. `sendall` would time the whole, not each silence."""
        try:
            while (count := self._when_ready(self.socket.send, chunk, True)) < len(chunk):
                chunk = memoryview(chunk)[count:]
        except SilenceError:
            raise
        except TransportError:
            return False
        return True

    def receive(self, nbytes: int) -> bytes:
        return self._when_ready(self.socket.recv, nbytes, False)

    def receive_into(self, memory: memoryview) -> int:
        return self._when_ready(self.socket.recv_into, memory, False)

    def start_tls(self, context: ssl.SSLContext, host: str) -> None:
        self.socket = secure = context.wrap_socket(
            self.socket, server_hostname=host, do_handshake_on_connect=False
        )
        self._when_ready(secure.do_handshake, False, False)

    def is_quiet(self) -> bool:
        """An idle connection that has anything to read was closed, or is out of step."""
        try:
            self._set_timeout(0.0)
            self.socket.recv(1)
        except OSError as error:
            return isinstance(error, _NOT_YET)
        return False

    def interrupt(self) -> None:
        # An SSLSocket's own shutdown would take its state from under the thread that is reading.
        with suppress(OSError):
            socket.socket.shutdown(self.socket, socket.SHUT_RDWR)

    def close(self) -> None:
        self.socket.close()

    def _when_ready(self, transfer: Callable[[Any], T], argument: object, writing: bool) -> T:
        try:
            timeout = 0.0 if fibers.is_awaited() else self.patience
            if timeout != self._timeout:
                self._set_timeout(timeout)
            while True:
                try:
                    return transfer(argument)
                except _NOT_YET as error:
                    if type(error) is not BlockingIOError:  # TLS may need the other direction
                        writing = type(error) is ssl.SSLWantWriteError
                if not fibers.wait_for_socket(
                    self.socket.fileno(),
                    self.patience,
                    writing=writing,
                    interruptible=self.is_waiting,
                ):
                    raise TimeoutError("timed out")
        except OSError as error:
            kind = SilenceError if isinstance(error, TimeoutError) else TransportError
            raise kind(str(error)) from error

    def _set_timeout(self, seconds: float) -> None:
        self.socket.settimeout(seconds)
        self._timeout = seconds


def dial(address: Address, seconds: float) -> socket.socket:
    if address.socket_path:
        return _connect(socket.AF_UNIX, address.socket_path, seconds)
    resolve = partial(socket.getaddrinfo, address.host, address.port, type=socket.SOCK_STREAM)
    try:
        *others, last = resolve(flags=socket.AI_NUMERICHOST)
    except socket.gaierror:  # a name, which may take long
        *others, last = fibers.off_loop(resolve)
    for family, *_, endpoint in others:
        with suppress(OSError):
            return _connect(family, endpoint, seconds)
    return _connect(last[0], last[-1], seconds)


def _connect(family: int, endpoint: Any, seconds: float) -> socket.socket:
    opened = socket.socket(family)
    try:
        if not isinstance(endpoint, str):
            opened.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            skip_pacing_on_loopback(opened, endpoint[0])
        opened.settimeout(0.0 if fibers.is_awaited() else seconds)
        try:
            opened.connect(endpoint)
        except BlockingIOError as pending:
            if pending.errno != errno.EINPROGRESS:
                raise
            _await_connection(opened, seconds)
    except BaseException:
        opened.close()
        raise
    return opened


def _await_connection(opened: socket.socket, seconds: float) -> None:
    if not fibers.wait_for_socket(opened.fileno(), seconds, writing=True, interruptible=False):
        raise TimeoutError("timed out")
    if code := opened.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
        raise OSError(code, os.strerror(code))


_lines: WeakSet[Line] = WeakSet()


def _close_inherited() -> None:
    """An upload ends with its connection, which a child's copy would keep open."""
    for line in _lines:
        line.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_inherited)
