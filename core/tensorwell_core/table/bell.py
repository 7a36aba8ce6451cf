"""Sleeping until another process changes a table."""

import os
import threading
import time
from concurrent.futures import Future

from tensorwell_core import fibers
from tensorwell_core.dtypes import Array
from tensorwell_core.memory import libc

# A process that dies rings no bell, though its rows are free again.
_LONGEST_SLEEP_SECONDS = 1.0
_SPIN_SECONDS = 80e-6  # about what falling asleep and waking cost
_MOST_FAILED_SPINS = 8


class Bell:
    """A futex word that is odd while someone sleeps on it, so that only then is it rung."""

    def __init__(self, memory: Array) -> None:
        self.word = memory.data.cast("B").cast("I")
        self._address: int = memory.ctypes.data
        self._failed_spins = self._sleeps_until_spin = 0
        self._watch: tuple[int, int, Future[None]] | None = None

    def listen(self) -> int:
        """Under the table's lock, by one who found nothing to do. Gives the value to sleep on."""
        value = self.word[0] = self.word[0] | 1
        return value

    def arm(self) -> bool:
        """Under the lock, after a change. Whether to `ring` once the lock is free."""
        value = self.word[0]
        if value & 1:
            self.word[0] = (value + 1) & 0xFFFF_FFFF
            return True
        return False

    def ring(self) -> None:
        libc.futex_wake(self._address)

    def sleep(self, value: int, seconds: float) -> None:
        """Until the bell rings, at the latest for `seconds`."""
        if fibers.is_awaited():
            fibers.wait_for(self.watch(value), min(seconds, _LONGEST_SLEEP_SECONDS))
        elif not self._rings_at_once(value):
            libc.futex_wait(self._address, value, min(seconds, _LONGEST_SLEEP_SECONDS))

    def watch(self, value: int) -> Future[None]:
        """`sleep` on a thread, which all who wait on an event loop share."""
        watch = self._watch
        if watch and watch[:2] == (os.getpid(), value) and not watch[2].done():
            return watch[2]
        future: Future[None] = Future()
        future.set_running_or_notify_cancel()  # now no waiter can cancel it for the others

        def sleep() -> None:
            libc.futex_wait(self._address, value, _LONGEST_SLEEP_SECONDS)
            future.set_result(None)

        threading.Thread(target=sleep, name="tensorwell-table", daemon=True).start()
        self._watch = (os.getpid(), value, future)
        return future

    def _rings_at_once(self, value: int) -> bool:
        """Watch the word for a moment. Each time that is in vain, it is tried half as often."""
        if self._sleeps_until_spin > 0:
            self._sleeps_until_spin -= 1
            return False
        deadline = time.monotonic() + _SPIN_SECONDS
        while self.word[0] == value:
            if time.monotonic() > deadline:
                self._failed_spins = min(self._failed_spins + 1, _MOST_FAILED_SPINS)
                self._sleeps_until_spin = (1 << self._failed_spins) - 1
                return False
        self._failed_spins = 0
        return True
