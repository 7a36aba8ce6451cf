"""Freed files, kept for a few seconds: new pages cost several times the copy into them.

The pool is a list in the header, and its files have no row. All of this needs the writers' lock.
"""

import time
from collections.abc import Callable
from contextlib import suppress

from tensorwell_core.errors import OutOfMemory
from tensorwell_core.limits import GiB, KiB
from tensorwell_core.memory import descriptors
from tensorwell_core.store.header import POOL_LENGTH, Header
from tensorwell_core.store.transaction import Writer, remove

LARGE_BYTES = 128 * KiB
"""From here on, a file is worth reusing for another size, and worth a thread to give it back."""
IDLE_SECONDS = 5.0
_MAX_BYTES = 4 * GiB


class Pool:
    def __init__(
        self, header: Header, writer: Writer, folder: str, remind: Callable[[], None]
    ) -> None:
        self._header, self._files = header, header.pool
        self._writer = writer
        self._folder = folder
        self._remind = remind

    def has(self, size: int) -> bool:
        """Without the lock, this is only a hint."""
        return any(file.size == size for file in reversed(self._files[: self._header.pool_length]))

    def take(self, size: int) -> int:
        """The number of the file closest to `size`, or zero."""
        best, least = -1, size + 1 if size >= LARGE_BYTES else 1
        for position in range(self._header.pool_length - 1, -1, -1):
            found = self._files[position].size
            if found == size:
                return self._pop(position)
            if abs(found - size) < least and 2 * found >= size:
                best, least = position, abs(found - size)
        return 0 if best < 0 else self._pop(best)

    def add(self, number: int, size: int) -> None:
        header, files = self._header, self._files
        room = min(_MAX_BYTES, header.capacity // 2) - size
        if room < 0:
            remove(f"{self._folder}/{number}")
            return
        if header.pool_length == POOL_LENGTH:
            self._evict(min(range(POOL_LENGTH), key=lambda position: files[position].size))
        while header.pool_bytes > room:
            self._evict(min(range(header.pool_length), key=lambda position: files[position].since))
        slot = files[header.pool_length]
        slot.number, slot.size, slot.since = number, size, time.time()
        header.pool_length += 1
        header.pool_bytes += size
        if size >= LARGE_BYTES:
            self._remind()

    def drain(self, idle_seconds: float = 0) -> None:
        for position in reversed(range(self._header.pool_length)):
            if abs(time.time() - self._files[position].since) >= idle_seconds:
                self._evict(position)

    def forget(self) -> set[int]:
        numbers = {file.number for file in self._files[: self._header.pool_length]}
        self._header.pool_length = self._header.pool_bytes = 0
        return numbers

    def _pop(self, position: int) -> int:
        header, slot = self._header, self._files[position]
        number = slot.number
        header.pool_bytes -= slot.size
        header.pool_length = end = header.pool_length - 1
        if position != end:
            last = self._files[end]
            slot.number, slot.size, slot.since = last.number, last.size, last.since
        return number

    def _evict(self, position: int) -> None:
        is_large = self._files[position].size >= LARGE_BYTES
        path = f"{self._folder}/{self._pop(position)}"
        if is_large:  # so that the pages go at a close that holds no lock
            with suppress(OSError, OutOfMemory):
                self._writer.files.append(descriptors.open_file(path))
        remove(path)
