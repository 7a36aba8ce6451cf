"""Kernel locks. They end with their process, and no wait for one is endless.

Note [Ordering reads and writes]
    A storage's file carries byte-range (OFD) locks, which are independent of the `flock` that
    pins it. A writer holds GATE for its whole call, so writes apply one at a time. A copying
    reader holds GATE only while it looks up the layout. Each then locks the data it touches,
    so an append never waits for those who read earlier rows. Whoever has to wait for GATE
    holds QUEUE meanwhile, which keeps newcomers from overtaking.
"""

import fcntl
import hashlib
import struct
import time
from collections.abc import Callable
from fcntl import F_RDLCK, F_UNLCK, F_WRLCK
from io import SEEK_END, FileIO
from types import TracebackType
from typing import Self

from tensorwell_core.errors import Timeout

_QUEUE, _GATE, _WRITER_WAITS, _DATA = range(4)
_TO_THE_END = 0
_flock_struct = struct.Struct("hhqqi4x")


class Patience:
    """The time that one wait may take. The kernel's own waits for a lock cannot time out."""

    def __init__(self, seconds: float, what: str) -> None:
        self._seconds, self._what = seconds, what
        self._deadline = time.monotonic() + seconds
        self._pause = 20e-6

    def pause(self) -> None:
        if time.monotonic() >= self._deadline:
            raise timed_out(self._what, self._seconds)
        time.sleep(self._pause)
        self._pause = min(self._pause * 1.5, 1e-3)

    def until(self, attempt: Callable[[], bool]) -> None:
        while not attempt():
            self.pause()


def poll(attempt: Callable[[], bool], seconds: float, what: str) -> None:
    Patience(seconds, what).until(attempt)


def timed_out(what: str, seconds: float) -> Timeout:
    return Timeout(
        f"{what} stayed locked for {seconds:g} s: the process that holds it is stopped or "
        "very slow (TENSORWELL_LOCK_TIMEOUT sets the wait)"
    )


def try_flock(fd: int, mode: int) -> bool:
    try:
        fcntl.flock(fd, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def flock(fd: int, mode: int, seconds: float, what: str) -> None:
    if not try_flock(fd, mode):
        poll(lambda: try_flock(fd, mode), seconds, what)


class RangeLock:
    """Byte-range locks on a descriptor that is never mapped: a mapping would keep them alive."""

    __slots__ = ("_file",)

    def __init__(self, file: FileIO) -> None:
        self._file = file

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None
    ) -> None:
        self.release()

    def release(self) -> None:
        if not self._file.closed:
            with self._file:
                self._set(F_UNLCK, 0, _TO_THE_END)  # a child between fork and exec has a copy

    def _set(self, mode: int, start: int, length: int = 1) -> bool:
        request = _flock_struct.pack(mode, 0, start, length, 0)
        try:
            fcntl.fcntl(self._file.fileno(), fcntl.F_OFD_SETLK, request)
        except BlockingIOError:
            return False
        return True


class StorageLock(RangeLock):
    """See Note [Ordering reads and writes]."""

    __slots__ = ()

    def file_size(self) -> int:
        return self._file.seek(0, SEEK_END)

    def enter_gate(self, seconds: float, *, write: bool) -> None:
        mode = F_WRLCK if write else F_RDLCK
        if not self._set(mode, _QUEUE, 2):
            patience = Patience(seconds, "the tensor")
            patience.until(lambda: self._set(F_WRLCK, _QUEUE))
            patience.until(lambda: self._set(mode, _GATE))
        self._set(F_UNLCK, _QUEUE)

    def try_shut_out_writers(self) -> bool:
        """For a read so short that it can stay in the gate."""
        return self._set(F_RDLCK, _QUEUE, 2) and self._set(F_UNLCK, _QUEUE)

    def read_up_to(self, end: int) -> None:
        """Trade the gate for the data. No writer is inside, so this cannot fail."""
        if end:
            self._set(F_RDLCK, _DATA, end)
        self._set(F_UNLCK, _GATE)

    def write_from(self, start: int, seconds: float) -> None:
        if not self._set(F_WRLCK, _DATA + start, _TO_THE_END):
            self._set(F_WRLCK, _WRITER_WAITS)
            poll(lambda: self._set(F_WRLCK, _DATA + start, _TO_THE_END), seconds, "the tensor")
            self._set(F_UNLCK, _WRITER_WAITS)

    def writer_waits(self) -> bool:
        question = _flock_struct.pack(F_RDLCK, 0, _WRITER_WAITS, 1, 0)
        mode: int = _flock_struct.unpack(fcntl.fcntl(self._file, fcntl.F_OFD_GETLK, question))[0]
        return mode != F_UNLCK


class KeyLock(RangeLock):
    """A mutex between processes for any string: one byte of a file, chosen by its hash."""

    __slots__ = ()

    def try_acquire(self, key: str) -> bool:
        position = int.from_bytes(hashlib.blake2b(key.encode(), digest_size=7).digest())
        return self._set(F_WRLCK, position)
