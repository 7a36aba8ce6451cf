"""A process's hold on one storage.

Note [Pins]
    A shared `flock` taken before `mmap` lasts as long as the mapping, even once the descriptor
    is closed, and ends with the process. So the kernel counts a storage's holders, and one rule
    covers temporaries, deletes and crashes: a storage with no name and no lease, on which an
    exclusive `flock` succeeds, is free. A pin is never unlocked or upgraded, since even a failed
    upgrade drops it.
"""

import os
from io import FileIO
from mmap import PAGESIZE
from weakref import WeakSet

from tensorwell_core.dtypes import Array
from tensorwell_core.errors import NotFound
from tensorwell_core.memory import descriptors
from tensorwell_core.memory.region import Region


class Pin:
    """Keeps a storage alive and maps it. All handles and arrays in a process share one."""

    __slots__ = ("__weakref__", "_copies", "_lent", "_newest", "_regions", "path")

    def __init__(self, path: str, pinned_fd: int, length: int, *, shared: bool) -> None:
        first = Region(pinned_fd, length, shared=shared)
        self.path = path
        self._regions = [first]  # outgrown ones stay: arrays use them, and the first is the pin
        self._newest = {shared: first}
        self._copies: WeakSet[Region] | None = None
        self._lent: tuple[Region, set[str]] | None = None

    def region(self, end: int, *, shared: bool = True) -> Region:
        region = self._newest.get(shared)
        if region is None or region.length < end:
            length = max(end, 2 * region.length if region else self._regions[-1].length)
            region = self._newest[shared] = self._map(length, shared=shared)
            self._regions.append(region)
        return region

    def writable(self, start: int, length: int) -> Array:
        return self.region(start + length).bytes(start, length, writable=True, owner=self)

    def read_only(self, start: int, length: int) -> Array:
        """Live, yet mapped privately: code that ignores the flag cannot crash or reach others."""
        region = self.region(start + length, shared=False)
        return region.bytes(start, length, writable=False, owner=self)

    def copy_on_write(self, start: int, length: int, member: str | None = None) -> Array:
        """Bytes whose writes nobody else sees, not even a later caller of this.

        A group never changes, so its members can share a mapping as long as each is asked for once.
        """
        if member is None:
            skip = start % PAGESIZE
            region = self._copy(skip + length, start - skip)
            return region.bytes(skip, length, writable=True, owner=self)
        if self._lent is None or member in self._lent[1]:
            self._lent = (self._copy(self._regions[0].length, 0), set())
        region, members = self._lent
        members.add(member)
        return region.bytes(start, length, writable=True, owner=self)

    def aliases(self, array: Array) -> bool:
        """Whether `array` shows this storage. NumPy cannot tell across mappings."""
        if array.flags.owndata:
            return False
        address: int = array.__array_interface__["data"][0]
        return any(address in region for region in (*self._regions, *(self._copies or ())))

    def open(self) -> FileIO:
        try:
            return descriptors.open_file(self.path)
        except FileNotFoundError:
            raise damaged() from None

    def _copy(self, length: int, offset: int) -> Region:
        region = self._map(length, shared=False, offset=offset)
        if self._copies is None:
            self._copies = WeakSet()
        self._copies.add(region)
        return region

    def _map(self, length: int, *, shared: bool, offset: int = 0) -> Region:
        with self.open() as file:
            return Region(file.fileno(), length, shared=shared, offset=offset)


def file_size(fd: int) -> int:
    return os.lseek(fd, 0, os.SEEK_END)


def damaged(name: str | None = None) -> NotFound:
    return NotFound(
        f"the storage file of {repr(name) if name else 'this tensor'} was removed or cut short "
        "from outside Tensorwell, so its contents are lost; delete the name or put it again"
    )
