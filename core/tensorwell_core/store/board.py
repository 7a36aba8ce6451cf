"""A few counters that every process of a store maps. Only the catalog's writer changes them."""

import ctypes
import os
import time
from mmap import PAGESIZE
from typing import Self

from tensorwell_core.memory import descriptors, libc
from tensorwell_core.memory.region import Region
from tensorwell_core.store.directory import Directory


class Board(ctypes.Structure):
    sequence: int
    """Odd during a transaction, so also after one was killed. Waiters sleep on this word."""
    ballast_spent: int
    counter: int
    """The source of versions and storage ids. Neither ever repeats."""
    charged: int
    """Bytes of shared memory in all storages, pooled ones included."""
    capacity: int
    disk_adopted: int
    """The counter when the store took its disk directory, or zero if it has none."""
    clustered: int
    """Whether it is a node of a cluster."""
    awaited_until: float
    """Any waiter moves this ahead. Past it, a commit saves the system call that wakes them."""
    group_changes: int
    """Tells processes that have the store open to read its rights again."""

    _fields_ = (
        ("sequence", ctypes.c_uint32),
        ("ballast_spent", ctypes.c_uint32),
        ("counter", ctypes.c_int64),
        ("charged", ctypes.c_int64),
        ("capacity", ctypes.c_int64),
        ("disk_adopted", ctypes.c_int64),
        ("clustered", ctypes.c_int64),
        ("awaited_until", ctypes.c_double),
        ("group_changes", ctypes.c_int64),
    )

    @classmethod
    def of(cls, directory: Directory) -> Self:
        with descriptors.open_file(directory.make_file("board")) as file:
            os.posix_fallocate(file.fileno(), 0, PAGESIZE)
            page = Region(file.fileno(), PAGESIZE, shared=True).bytes(0, PAGESIZE, writable=True)
        return cls.from_buffer(page.data)

    def next_number(self) -> int:
        self.counter += 1
        return self.counter

    def unchanged_since(self, sequence: int) -> bool:
        """Whether all that was looked up after reading `sequence` still holds."""
        return self.sequence == sequence and not sequence & 1

    def wake(self) -> None:
        if time.time() < self.awaited_until:
            libc.futex_wake(ctypes.addressof(self))

    def sleep(self, sequence: int, seconds: float) -> None:
        """Until a transaction ends. A writer may die before it wakes us, hence the second."""
        self.awaited_until = time.time() + 2.0
        libc.futex_wait(ctypes.addressof(self), sequence, min(seconds, 1.0))
