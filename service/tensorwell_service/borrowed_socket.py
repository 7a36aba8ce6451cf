"""The rest of a large body, received by the thread that wants it. See Note [Bypass]."""

import os
import socket
from contextlib import suppress

from tensorwell_core.errors import InvalidArgument, Timeout


class BorrowedSocket:
    def __init__(self, descriptor: int, nbytes: int, stall_seconds: float) -> None:
        self.left = nbytes
        self.received = 0
        # A descriptor of its own cannot come to mean another file when the connection closes.
        self._line = socket.socket(fileno=os.dup(descriptor))
        self._line.settimeout(stall_seconds)
        self._stall_seconds = stall_seconds

    def read_into(self, memory: memoryview) -> int:
        """At least one byte, and never one of the next request."""
        try:
            count = self._line.recv_into(memory[: self.left])
        except TimeoutError:
            raise stalled(self._stall_seconds) from None
        except OSError:
            count = 0
        if not count:
            raise cut_off()
        self.left -= count
        self.received += count
        return count

    def interrupt(self) -> None:
        with suppress(OSError):
            self._line.shutdown(socket.SHUT_RD)

    def close(self) -> None:
        self._line.close()


def stalled(seconds: float) -> Timeout:
    return Timeout(f"the upload stalled for {seconds:g} s")


def cut_off() -> InvalidArgument:
    return InvalidArgument("the upload was cut off")
