"""One mapping of a file, and NumPy arrays over it."""

from mmap import MAP_PRIVATE, MAP_SHARED, PAGESIZE

import numpy as np

from tensorwell_core.dtypes import Array
from tensorwell_core.limits import MiB
from tensorwell_core.memory import libc

HUGE_PAGE = 2 * MiB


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
