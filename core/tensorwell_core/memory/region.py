"""One mapping of a file, and NumPy arrays over it."""

import os
from io import FileIO
from mmap import MAP_PRIVATE, MAP_SHARED, PAGESIZE
from typing import Generic, TypeVar
from weakref import WeakValueDictionary

import numpy as np

from tensorwell_core.dtypes import Array
from tensorwell_core.errors import OutOfMemory
from tensorwell_core.limits import MiB
from tensorwell_core.memory import descriptors, libc

HUGE_PAGE = 2 * MiB

# The last byte of an entry of proc_pid_pagemap(5) has: 128 present, 64 swapped, 32 a file's page.
_NOT_A_COPY = bytes(flags for flags in range(256) if flags & 32 or not flags & (128 | 64))
_page_maps: "WeakValueDictionary[int, Box[FileIO]]" = WeakValueDictionary()

T = TypeVar("T")


class Box(Generic[T]):
    """What to refer to weakly, in place of a file or a mapping.

    Those close in a finalizer that lets other threads run, and a weak reference still gives them
    meanwhile. One to their box has ended by then.
    """

    __slots__ = ("__weakref__", "content")

    def __init__(self, content: T) -> None:
        self.content = content


class Region(libc.Mapping):
    """A shared or a copy-on-write mapping, which ends when the last reference to it does.

    It may reach past the end of the file, so that the file can grow into it.
    """

    __slots__ = ("__weakref__", "address", "length")

    def __init__(self, fd: int, length: int, *, shared: bool, offset: int = 0) -> None:
        self.length = length = max(length, PAGESIZE)
        flags = MAP_SHARED if shared else MAP_PRIVATE
        if length < HUGE_PAGE:
            self.address = self._map(length, flags, fd, offset)
        else:  # the kernel maps a huge page as one only where address and offset agree
            self.address = self._map_aligned(length, flags, fd, offset, HUGE_PAGE)

    def __contains__(self, address: int) -> bool:
        return self.address <= address < self.address + self.length

    def bytes(
        self, start: int, length: int, *, writable: bool, owner: object = None, unit: int = 1
    ) -> Array:
        """An array that keeps this mapping, and `owner`, alive. Its items have `unit` bytes.

        SciPy copies an array that has far fewer items than its base.
        """
        export = _Export()
        export.keeps = (self, owner)
        export.__array_interface__ = {
            "version": 3,
            "typestr": "|u1" if unit == 1 else f"|V{unit}",
            "shape": (length // unit,),
            "data": (self.address + start, not writable),
        }
        return np.asarray(export)

    def prefault(self, start: int, end: int) -> None:
        """Map ordinary pages in one call rather than a fault each. Old kernels just decline."""
        libc.advise(self.address + start, end - start, libc.MADV_POPULATE_READ)


class PrivateRegion(Region):
    """Knows which of its pages arrays were made of, and whether anyone has written to those."""

    _first, _last = 1 << 62, 0
    _page_map: Box[FileIO] | None = None

    def lend(self, start: int, end: int) -> None:
        self._first, self._last = min(self._first, start), max(self._last, end)

    def lent_pages(self, start: int, end: int) -> range:
        return range(max(start, self._first) // PAGESIZE, -(-min(end, self._last) // PAGESIZE))

    def has_copies(self, pages: range) -> bool:
        """Or may have: some sandboxes keep the page map from a process."""
        try:
            if self._page_map is None or self._page_map.content.closed:  # as after a fork
                pid = os.getpid()
                self._page_map = _page_maps[pid] = _page_maps.get(pid) or Box(
                    descriptors.open_file("/proc/self/pagemap", mode="r")
                )
            file, first = self._page_map.content, self.address // PAGESIZE + pages.start
            entries = os.pread(file.fileno(), 8 * len(pages), 8 * first)
        except (OSError, OutOfMemory):
            return True
        return bool(entries[7::8].translate(None, _NOT_A_COPY))


class _Export:
    """An array's base. It has no buffer, so NumPy refuses to make a read-only array writable."""

    __slots__ = ("__array_interface__", "keeps")
    __array_interface__: dict[str, object]
    keeps: object
