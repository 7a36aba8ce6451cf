"""One mapping of a file, and NumPy arrays over it."""

from mmap import MAP_ANONYMOUS, MAP_PRIVATE, MAP_SHARED, PAGESIZE

import numpy as np

from tensorwell_core.dtypes import Array
from tensorwell_core.limits import MiB
from tensorwell_core.memory import libc

HUGE_PAGE = 2 * MiB


class Region:
    """A shared or a copy-on-write mapping, which ends when the last reference to it does.

    It may reach past the end of the file, so that the file can grow into it.
    """

    __slots__ = ("__weakref__", "_extent", "address", "length")

    def __init__(self, fd: int, length: int, *, shared: bool, offset: int = 0) -> None:
        self._extent: tuple[int, int] | None = None
        self.length = length = max(length, PAGESIZE)
        flags = MAP_SHARED if shared else MAP_PRIVATE
        if length < HUGE_PAGE:
            self.address = libc.map_pages(length, flags, fd, offset)
            self._extent = (self.address, length)
            return
        # The kernel maps a huge page as one only where address and offset agree modulo its size.
        padded = length + HUGE_PAGE
        start = libc.map_pages(padded, MAP_PRIVATE | MAP_ANONYMOUS, protection=libc.PROT_NONE)
        self._extent = (start, padded)
        aligned = start + (offset - start) % HUGE_PAGE
        self.address = libc.map_pages(length, flags | libc.MAP_FIXED, fd, offset, aligned)

    def __del__(self, unmap=libc.unmap) -> None:  # type: ignore[no-untyped-def]
        # The default argument outlives the module's globals when the interpreter exits.
        if self._extent:
            unmap(*self._extent)

    def __contains__(self, address: int) -> bool:
        return self.address <= address < self.address + self.length

    def bytes(self, start: int, length: int, *, writable: bool, owner: object = None) -> Array:
        """A byte array that keeps this mapping, and `owner`, alive."""
        export = _Export()
        export.keeps = (self, owner)
        export.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (length,),
            "data": (self.address + start, not writable),
        }
        return np.asarray(export)

    def prefault(self, start: int, end: int) -> None:
        """Map ordinary pages in one call rather than a fault each. Old kernels just decline."""
        libc.advise(self.address + start, end - start, libc.MADV_POPULATE_READ)


class _Export:
    """An array's base. It has no buffer, so NumPy refuses to make a read-only array writable."""

    __slots__ = ("__array_interface__", "keeps")
    __array_interface__: dict[str, object]
    keeps: object
