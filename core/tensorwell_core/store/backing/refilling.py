"""Mappings of the few files that this process fills again and again.

Into ordinary pages, a write takes four times as long as a copy through a mapping that is in place.
These mappings pin nothing. They do keep a removed file's pages, so they last for about a second.
"""

import os
from collections.abc import Callable

import numpy as np

from tensorwell_core.dtypes import Array
from tensorwell_core.limits import KiB
from tensorwell_core.memory import descriptors
from tensorwell_core.memory.region import HUGE_PAGE, Region

SIZES = range(512 * KiB, HUGE_PAGE)
_FILES = 4
_BLOCK_BYTES = 512


class Mappings:
    def __init__(self, remind: Callable[[], None]) -> None:
        """`remind` has someone call `clear` soon."""
        self._remind = remind
        self._memory: dict[tuple[str, int], Array | None] = {}

    def clear(self) -> None:
        self._memory = {}

    def try_copy(self, path: str, fd: int, size: int, data: memoryview) -> bool:
        """Only a file's second filling maps it, since a mapping that is used once is a loss."""
        status, known, key = os.fstat(fd), self._memory, (path, size)
        if status.st_size != size or status.st_blocks * _BLOCK_BYTES < size:
            return False  # a hole could raise SIGBUS
        if key not in known:
            if len(known) >= _FILES:
                del known[next(iter(known))]
            known[key] = None
            return False
        if (memory := known[key]) is None:
            self._remind()
            with descriptors.open_file(path) as unpinned:
                region = Region(unpinned.fileno(), size, shared=True)
            region.prefault(0, size)
            memory = known[key] = region.bytes(0, size, writable=True)
        memory[: len(data)] = np.frombuffer(data, np.uint8)
        return True
