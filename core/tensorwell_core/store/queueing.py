"""Waiting for the writers' lock, so that a crowd is about as fast as one, and nobody starves.

Only the waiter at the head, which has a lock of its own, watches the writers' lock. The others
sleep in the kernel's queue of a futex. The head lets a busy writer go on for three milliseconds, as
each change of writer costs several puts. It then asks that writer to give way. None of this is
needed for safety.
"""

import ctypes
import time
from io import FileIO

from tensorwell_core import fibers
from tensorwell_core.memory import libc, locks
from tensorwell_core.store.header import Header

_TURN_SECONDS = 0.003
# The head may have been stopped or killed. Whoever wakes to see loses their place, and so sleeps
# longer the next time.
_FIRST_SLEEP_SECONDS = 0.5


class Place:
    def __init__(self, header: Header, file: FileIO, seconds: float) -> None:
        """`file` is the header's, opened for this place alone."""
        self._header, self._word = header, ctypes.addressof(header) + header.QUEUE_OFFSET
        self._lock = locks.KeyLock(file)
        self._patience = locks.Patience(seconds, "the store", file)
        self._turn_ends: float | None = None
        self._has_asked = False
        self._sleep = _FIRST_SLEEP_SECONDS

    def wait(self) -> None:
        """Until another try is worth it."""
        header = self._header
        if fibers.is_awaited():  # a futex would stop the event loop
            self._patience.pause()
            return
        if self._turn_ends is None:
            seen, left = header.queue, self._patience.left()
            if seen & 1 or not self._lock.try_acquire("head"):
                if not libc.futex_wait(self._word, seen, min(left, self._sleep)):
                    return  # the head has just left, and its place is for the one that it woke
                self._sleep *= 4
                if not self._lock.try_acquire("head"):
                    return
            header.queue += header.queue & 1
            self._turn_ends = time.monotonic() + _TURN_SECONDS
            self._patience.hurry()
        while (left := self._turn_ends - time.monotonic()) > 0:
            sequence = header.sequence
            self._patience.pause(min(left, _TURN_SECONDS / 4))
            if header.sequence - sequence < 2:  # so nobody keeps it busy
                return
        if not self._has_asked:
            self._has_asked = True
            self._patience.hurry()
        header.turn_is_over = True
        self._patience.pause()

    def leave(self) -> None:
        """The word is odd while the next head wakes up, so that no newcomer overtakes it."""
        header, was_head = self._header, self._turn_ends is not None
        if was_head:
            header.queue |= 1
            header.turn_is_over = False
        self._lock.release()
        if was_head and not libc.futex_wake(self._word, 1):
            header.queue += header.queue & 1
            libc.futex_wake(self._word, 1)  # one may have seen it odd meanwhile
