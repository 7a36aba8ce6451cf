"""A table's kernel locks: one around every change, and one for each take in progress.

Note [Order of memory in a table]
    Whatever is read or written under the lock is ordered by the kernel, on any CPU. Rows are
    copied outside it only between two turns of the lock: the first shows that they were written,
    and the second that nobody has begun to overwrite them.
"""

import ctypes
import os
import struct
import time
from collections.abc import Callable
from fcntl import F_OFD_GETLK, F_OFD_SETLK, F_UNLCK, F_WRLCK, fcntl
from io import FileIO
from operator import attrgetter
from os import SEEK_END
from threading import get_ident
from typing import Any, TypeVar
from weakref import WeakSet

from tensorwell_core import fibers
from tensorwell_core.errors import Conflict
from tensorwell_core.memory.locks import timed_out
from tensorwell_core.memory.pin import damaged
from tensorwell_core.mutex import Mutex
from tensorwell_core.table.bell import Bell

T = TypeVar("T")

_FIRST_BYTE = 1 << 61  # far from any that the store locks
_SPINS = 60  # about as long as a sleep would take
_TURN_SECONDS = 100e-6  # for a sleeper to wake and take the lock
_LONGEST_SLEEP_SECONDS = 0.01  # a holder that dies wakes nobody

# Python's own lets go of the GIL, and another thread could then keep us 5 ms inside the lock.
_quick_fcntl = ctypes.PyDLL(None).fcntl
_quick_lseek = ctypes.PyDLL(None).lseek
_quick_lseek.restype = ctypes.c_long
_flock = struct.Struct("hhqqi4x")
_LOCK = _flock.pack(F_WRLCK, 0, _FIRST_BYTE, 1, 0)
_UNLOCK = _flock.pack(F_UNLCK, 0, _FIRST_BYTE, 1, 0)


class OwnedFile:
    """A file that closes with its last reference, running no Python code: Note [Interrupts]."""

    __slots__ = ("close", "file")
    __del__ = property(attrgetter("close"))

    def __init__(self, file: FileIO) -> None:
        self.close = file.close
        self.file = file


class Seat(OwnedFile):
    """Shows other processes that the holder of some rows is alive, until it is closed."""

    __slots__ = ("number",)
    lease_seconds = 0.0

    def __init__(self, file: FileIO) -> None:
        super().__init__(file)
        self.number = (int.from_bytes(os.urandom(8)) >> 4) + 1
        fcntl(file, F_OFD_SETLK, _flock.pack(F_WRLCK, 0, _FIRST_BYTE + self.number, 1, 0))

    @property
    def closed(self) -> bool:
        """Also in a forked child."""
        return self.file.closed


class TableLock:
    """Excludes other threads and processes. It ends with its process, and no wait is endless."""

    _inside: int
    """The thread that has the lock, if any."""
    _others_turn: float

    def __init__(
        self, open_file: Callable[[], FileIO], nbytes: int, bell: Bell, seconds: float
    ) -> None:
        self._open_file = open_file
        self._nbytes = nbytes
        self._bell = bell
        self._seconds = seconds
        self._reset()
        _locks.add(self)

    def run(
        self,
        action: Callable[..., T],
        arguments: tuple[Any, ...] = (),
        timeout: float | None = None,
    ) -> T:
        """`action(*arguments)` under the lock. A caller's `timeout` shortens the wait for it.

        This is no context manager, since Ctrl-C could raise on the way into its `__exit__`.
        """
        if self._others_turn or self._inside:
            self._give_way()
        tries, began = 0, 0.0
        while True:
            with self._mutex:
                if self._inside:
                    raise Conflict("this thread was interrupted in another call on the same table")
                fd = self._fd or self._open()
                if _quick_lseek(fd, 0, SEEK_END) < self._nbytes:  # or the action would get SIGBUS
                    raise damaged()
                try:
                    self._inside = get_ident()
                    if _quick_fcntl(fd, F_OFD_SETLK, _LOCK) == 0:
                        result = action(*arguments)
                        break
                finally:
                    self._inside = 0
                    _quick_fcntl(fd, F_OFD_SETLK, _UNLOCK)
            tries += 1
            if tries > _SPINS:
                began = began or time.monotonic()
                self._sleep(time.monotonic() - began, timeout)
        if self._bell.word[0] & 1:
            # Or a process that calls in a loop would have the lock again before a sleeper woke.
            self._bell.arm()
            self._bell.ring()
            self._others_turn = time.monotonic() + _TURN_SECONDS
        return result

    def is_taken(self, seat: int) -> bool:
        """Under the lock."""
        question = _flock.pack(F_WRLCK, 0, _FIRST_BYTE + seat, 1, 0)
        return bool(_flock.unpack(fcntl(self._fd, F_OFD_GETLK, question))[0] != F_UNLCK)

    def _give_way(self) -> None:
        pause, self._others_turn = self._others_turn - time.monotonic(), 0
        if pause > 0:
            fibers.sleep(pause)
        # An event loop must not block on the mutex while a thread makes a long copy.
        while self._inside not in (0, get_ident()) and fibers.is_awaited():
            fibers.sleep(_TURN_SECONDS)

    def _sleep(self, waited: float, timeout: float | None) -> None:
        seconds = self._seconds if timeout is None else min(self._seconds, max(timeout, 1))
        if waited >= seconds:
            raise timed_out("the table", seconds)
        # Without the lock this may miss a ring, which costs no more than the sleep.
        self._bell.sleep(self._bell.listen(), min(_TURN_SECONDS + waited, _LONGEST_SLEEP_SECONDS))
        self._give_way()

    def _open(self) -> int:
        self._file = OwnedFile(self._open_file())
        self._fd = self._file.file.fileno()
        return self._fd

    def _reset(self) -> None:
        self._mutex = Mutex()
        self._inside = 0
        self._fd = 0
        self._others_turn = 0.0


_locks: WeakSet[TableLock] = WeakSet()


def _reset_inherited() -> None:
    """The child has closed the descriptors, and lacks the threads that held the mutexes."""
    for lock in _locks:
        lock._reset()


os.register_at_fork(after_in_child=_reset_inherited)
