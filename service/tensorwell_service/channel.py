"""A connection's bytes, both ways, for blocking code in a fiber.

Note [Bypass]
    On its way through the event loop, a body is copied twice. So the thread that wants a large one,
    of known length and without TLS, borrows the socket and receives the bytes where they belong.
    The loop reads nothing meanwhile.
"""

import asyncio
import fcntl
import socket
import termios
from contextlib import suppress
from typing import cast

from tensorwell_core import fibers
from tensorwell_core.limits import KiB
from tensorwell_service.borrowed_socket import BorrowedSocket

_UNREAD_BYTES = 256 * KiB


class Channel(asyncio.Protocol):
    transport: asyncio.Transport
    unread = b""
    """What has arrived. Whoever takes from it calls `read_on` if it `is_paused`."""
    is_paused = False
    stays_open = True
    """Whether another request may follow the one that is being served."""
    has_input_ended = False
    """Whether the client has gone, or has shut its half and only reads. They look the same."""
    drained: asyncio.Future[None] | None = None
    """While the transport takes no more."""

    _lent: BorrowedSocket | None = None
    _waiter: fibers.Fiber | None = None
    _reader_timer: asyncio.TimerHandle | None = None

    def __init__(self, stall_seconds: float) -> None:
        self.stall_seconds = stall_seconds
        self.loop = asyncio.get_running_loop()
        self.closed: asyncio.Future[None] = self.loop.create_future()
        self.ending: asyncio.Future[None] = self.loop.create_future()
        """Done once the input has ended, or the service drains: requests that only wait stop."""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._descriptor = transport.get_extra_info("socket").fileno()
        self.scheme = "https" if transport.get_extra_info("sslcontext") else "http"
        peer = transport.get_extra_info("peername")
        self.client = peer[:2] if isinstance(peer, tuple) else None

    def eof_received(self) -> bool:
        """What has arrived is still answered, except with TLS, which the loop cannot half close."""
        self.has_input_ended = True
        self._end_waits()
        return self.scheme == "http"

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set_result(None)
        self.has_input_ended = True
        if self._reader_timer:
            self._reader_timer.cancel()
        self.resume_writing()
        self.shutdown()
        if self._lent:
            self._lent.interrupt()

    def shutdown(self) -> None:
        """Close it, after the request that is being served."""
        self.stays_open = False
        self._end_waits()

    def _end_waits(self) -> None:
        if not self.ending.done():
            self.ending.set_result(None)
        if self._waiter is not None:
            self._waiter.resume()

    # Reading.

    def data_received(self, data: bytes) -> None:
        self.unread += data
        if self._waiter is not None:
            self._waiter.resume()
        if len(self.unread) > _UNREAD_BYTES:
            self._pause()

    def wait(self, deadline: float) -> bool:
        """Until bytes come, or the connection ends, or for no reason. False past the deadline."""
        if self.is_paused:
            self.read_on()
        self._waiter = fiber = fibers.current()
        try:
            return fiber.park(deadline, interruptible=False)
        finally:
            self._waiter = None

    def read_on(self) -> None:
        if not (self._lent or len(self.unread) > _UNREAD_BYTES or self.transport.is_closing()):
            self.is_paused = False
            self.transport.resume_reading()

    def lend(self, nbytes: int) -> BorrowedSocket | None:
        """For the last `nbytes` of a body, once nothing is unread. See Note [Bypass]."""
        if self.scheme == "https" or self.transport.is_closing():
            return None
        try:
            self._lent = BorrowedSocket(self._descriptor, nbytes, self.stall_seconds)
        except OSError:  # no descriptor is left, and the slow way needs none
            return None
        self._pause()
        return self._lent

    def take_back(self) -> None:
        self._lent = None
        self.read_on()

    def _pause(self) -> None:
        if not (self.is_paused or self.transport.is_closing()):
            self.is_paused = True
            self.transport.pause_reading()

    # Writing. A timer runs while a response waits for its reader.

    def write(self, data: bytes) -> None:
        if not self.transport.is_closing():
            self.transport.write(data)

    def pause_writing(self) -> None:
        self.drained = self.drained or self.loop.create_future()
        self._watch_reader()

    def resume_writing(self) -> None:
        if self.drained:
            self.drained.set_result(None)
            self.drained = None
        if self._reader_timer and not self.transport.is_closing():
            self._reader_timer.cancel()

    def close(self) -> None:
        """What is buffered leaves first, unless its reader stalls."""
        if self.transport.is_closing():
            return
        raw = self.transport.get_extra_info("socket")
        self.transport.close()
        self._watch_reader()
        if self.scheme == "https" and raw:
            # TLS waits for the client to close too, which one with an idle pool never does. An
            # end of input stops that wait. uvloop's own object cannot shut down.
            with suppress(OSError), raw.dup() as twin:
                twin.shutdown(socket.SHUT_RD)

    def _watch_reader(self, unsent_before: object = None) -> None:
        if self._reader_timer:
            self._reader_timer.cancel()
        if (unsent := self._unsent()) == unsent_before:
            self.transport.abort()
        else:
            self._reader_timer = self.loop.call_later(
                self.stall_seconds, self._watch_reader, unsent
            )

    def _unsent(self) -> object:
        """It changes as the client reads.

        The loop's buffer alone would not show a slow reader, since the kernel takes more only once
        a third of its own, megabytes, is free. Nor does TLS count what it has passed down.
        """
        in_kernel = b""
        with suppress(OSError):  # TLS hears a turn late that its socket was closed
            in_kernel = fcntl.ioctl(self._descriptor, termios.TIOCOUTQ, bytes(4))
        return self.transport.get_write_buffer_size(), in_kernel
