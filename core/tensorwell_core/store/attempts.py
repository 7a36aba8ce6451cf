"""One attempt at a time for each request, among all of a store's processes."""

from collections.abc import Callable
from fcntl import F_UNLCK, F_WRLCK
from functools import partial
from io import FileIO

from tensorwell_core.memory.locks import RangeLock, poll


class Attempts:
    """A request's lock is the byte that its digest selects.

    They share a descriptor, which takes longer to open than to lock. So the kernel keeps
    processes apart, and `_running` this one's threads and fibers.
    """

    def __init__(self, open_file: Callable[[], FileIO], lock_timeout: float) -> None:
        self._open_file = open_file
        self._lock_timeout = lock_timeout
        self._locks: RangeLock | None = None
        self._running: dict[str, tuple[RangeLock, int]] = {}

    def begin(self, digest: str) -> None:
        if not self._try_begin(digest):
            poll(partial(self._try_begin, digest), self._lock_timeout, "this idempotency key")

    def end(self, digest: str) -> None:
        try:
            locks, position = self._running[digest]
            locks.try_set(F_UNLCK, position)
        finally:
            del self._running[digest]

    def close(self) -> None:
        """The descriptor closes with the last attempt that uses it."""
        self._locks = None

    def _try_begin(self, digest: str) -> bool:
        locks = self._locks
        if locks is None or locks.file.closed:  # as after a fork
            locks = self._locks = RangeLock(self._open_file())
        ours = (locks, int(digest[:14], 16))
        if self._running.setdefault(digest, ours) is not ours:
            return False
        is_locked = False
        try:
            is_locked = locks.try_set(F_WRLCK, ours[1])
        finally:
            if not is_locked:
                del self._running[digest]
        return is_locked
