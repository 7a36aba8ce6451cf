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
from fcntl import F_OFD_GETLK, F_OFD_SETLK, F_RDLCK, F_UNLCK, F_WRLCK
from io import FileIO
from typing import Self

from tensorwell_core import fibers
from tensorwell_core.errors import Timeout
from tensorwell_core.memory import holders

_WRITABLE, _QUEUE, _GATE, _WRITER_WAITS, _DATA = range(5)
_TO_THE_END = 0
_flock_struct = struct.Struct("hhqqi4x")
_LOCK_ALL = _flock_struct.pack(F_WRLCK, 0, _QUEUE, _TO_THE_END, 0)
_UNLOCK_ALL = _flock_struct.pack(F_UNLCK, 0, 0, _TO_THE_END, 0)


class Patience:
    """The time that one wait may take. The kernel's own waits for a lock cannot time out.

    An awaited call parks between its tries, so the caller must hold no mutex: Note [Fibers].
    """

    def __init__(self, seconds: float, what: str, file: FileIO | None = None) -> None:
        """The lock's `file` lets the error say who holds it."""
        self._seconds, self._what, self._file = seconds, what, file
        self._deadline = time.monotonic() + seconds
        self.hurry()

    def hurry(self) -> None:
        """Go back to the shortest pause."""
        self._pause = 20e-6
        self._left_when_hurried = self._deadline - time.monotonic()

    def left(self) -> float:
        """In seconds, or else it raises."""
        if (left := self._deadline - time.monotonic()) <= 0:
            raise timed_out(self._what, self._seconds, self._file)
        return left

    def pause(self, longest: float = 1e-3) -> None:
        waited = self._left_when_hurried - self.left()
        fibers.sleep(max(self._pause, min(waited / 50, 0.02)))  # a long wait needs no haste
        self._pause = min(self._pause * 1.5, longest)

    def until(self, attempt: Callable[[], bool]) -> None:
        while not attempt():
            self.pause()


def poll(
    attempt: Callable[[], bool], seconds: float, what: str, file: FileIO | None = None
) -> None:
    if not attempt():
        Patience(seconds, what, file).until(attempt)


def timed_out(what: str, seconds: float, file: FileIO | None = None) -> Timeout:
    culprits = holders.of_locks(file.fileno()) if file and seconds and not file.closed else []
    who = (
        f"it is held by {' or '.join(map(str, culprits[:3]))}"
        if culprits
        else "the process that holds it is stopped or very slow, and out of this one's sight"
    )
    return Timeout(
        f"{what} stayed locked for {seconds:g} s: {who} (TENSORWELL_LOCK_TIMEOUT sets the wait)"
    )


def try_flock(file: FileIO | int, mode: int) -> bool:
    try:
        fcntl.flock(file, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def flock(file: FileIO, mode: int, seconds: float, what: str) -> None:
    poll(lambda: try_flock(file, mode), seconds, what, file)


class RangeLock:
    """Byte-range locks on a descriptor that is never mapped: a mapping would keep them alive."""

    __slots__ = ("file",)

    def __init__(self, file: FileIO) -> None:
        self.file = file

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.release()

    def release(self) -> None:
        try:  # a child between fork and exec has a copy, so closing is not enough
            self.unlock()
        finally:
            self.file.close()

    def unlock(self) -> None:
        if not self.file.closed:
            fcntl.fcntl(self.file, F_OFD_SETLK, _UNLOCK_ALL)

    def try_set(self, mode: int, start: int, length: int = 1) -> bool:
        try:
            fcntl.fcntl(self.file, F_OFD_SETLK, _flock_struct.pack(mode, 0, start, length, 0))
        except BlockingIOError:
            return False
        return True

    def _is_write_locked(self, position: int) -> bool:
        question = _flock_struct.pack(F_RDLCK, 0, position, 1, 0)
        mode: int = _flock_struct.unpack(fcntl.fcntl(self.file, F_OFD_GETLK, question))[0]
        return mode != F_UNLCK


class StorageLock(RangeLock):
    """See Note [Ordering reads and writes]."""

    __slots__ = ()

    def try_lock_all(self) -> bool:
        """One call for a writer that meets nobody. Before long work, it must `open_queue`."""
        try:
            fcntl.fcntl(self.file, F_OFD_SETLK, _LOCK_ALL)
        except BlockingIOError:
            return False
        return True

    def open_queue(self) -> None:
        self.try_set(F_UNLCK, _QUEUE)

    def enter_gate(self, seconds: float, *, write: bool) -> None:
        mode = F_WRLCK if write else F_RDLCK
        if not self.try_set(mode, _QUEUE, 2):
            patience = Patience(seconds, "the tensor", self.file)
            patience.until(lambda: self.try_set(F_WRLCK, _QUEUE))
            patience.until(lambda: self.try_set(mode, _GATE))
        self.open_queue()

    def read_up_to(self, end: int) -> None:
        """Trade the gate for the data. No writer is inside, so this cannot fail."""
        if end:
            self.try_set(F_RDLCK, _DATA, end)
        self.try_set(F_UNLCK, _GATE)

    def write_from(self, start: int, seconds: float) -> None:
        def attempt() -> bool:
            return self.try_set(F_WRLCK, _DATA + start, _TO_THE_END)

        if not attempt():
            self.try_set(F_WRLCK, _WRITER_WAITS)
            poll(attempt, seconds, "the tensor", self.file)
            self.try_set(F_UNLCK, _WRITER_WAITS)

    def writer_waits(self) -> bool:
        return self._is_write_locked(_WRITER_WAITS)

    def writer_is_inside(self) -> bool:
        return self._is_write_locked(_GATE)

    def declare_writable(self, seconds: float) -> None:
        """For a descriptor that is then mapped, so that this lasts as long as the mapping."""
        poll(lambda: self.try_set(F_RDLCK, _WRITABLE), seconds, "the draft", self.file)

    def try_forbid_writable(self) -> bool:
        return self.try_set(F_WRLCK, _WRITABLE)


class KeyLock(RangeLock):
    """A mutex between processes for any string: one byte of a file, chosen by its hash."""

    __slots__ = ()

    def try_acquire(self, key: str) -> bool:
        position = int.from_bytes(hashlib.blake2b(key.encode(), digest_size=7).digest())
        return self.try_set(F_WRLCK, position)

    def acquire(self, key: str, seconds: float, what: str) -> None:
        poll(lambda: self.try_acquire(key), seconds, what, self.file)
