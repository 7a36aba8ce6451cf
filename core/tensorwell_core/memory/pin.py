"""A process's hold on one storage.

Note [Pins]
    A shared `flock` lasts as long as its descriptor or a mapping made from it, and ends with the
    process. So the kernel counts a storage's holders, and one rule covers temporaries, deletes and
    crashes: a storage with no name and no lease, on which an exclusive `flock` succeeds, is free.
    A pin is never unlocked or upgraded, since even a failed upgrade drops it.
"""

import os
from collections import deque
from collections.abc import Callable
from io import FileIO
from mmap import PAGESIZE
from typing import Any, TypeVar
from weakref import ref

from tensorwell_core.dtypes import Array
from tensorwell_core.errors import InvalidArgument, NotFound, OutOfMemory
from tensorwell_core.handle import Handle
from tensorwell_core.limits import MiB
from tensorwell_core.memory import descriptors
from tensorwell_core.memory.locks import StorageLock
from tensorwell_core.memory.region import Box, PrivateRegion, Region

R = TypeVar("R", bound=Region)

# Past this, a new mapping is quicker than looking at each page of the old one.
_INSPECTED_BYTES = 8 * MiB
_SPARE_MAPPINGS = 64
# A dataset reads a few groups again and again, so this many pins keep a descriptor for that.
_READERS = 8

_with_a_spare: list[Callable[[], "Pin | None"]] = [lambda: None]
_readers: "deque[ref[Pin]]" = deque()


class Pin:
    """Keeps a storage alive, and maps it on first use. A process's handles and arrays share one."""

    _shared: Region | None = None
    _memory: Array | None = None
    _private: PrivateRegion | None = None
    _lent: tuple[Region, set[str]] | None = None
    _declared: "ref[Box[Region]] | None" = None
    _reader: FileIO | None = None

    def __init__(self, path: str, pinned: FileIO, length: int) -> None:
        descriptors.bequeath(pinned)
        self.path = path
        self._anchor: FileIO | Region = pinned
        self._length = length
        self._regions: set[ref[Region]] = set()
        self._spare: list[FileIO] = []

    def give_up_descriptor(self) -> None:
        """A process may hold far more mappings than descriptors."""
        if not isinstance(self._anchor, Region):
            self.region(0)

    def region(self, end: int) -> Region:
        region = self._shared
        if region is None or region.length < end:
            length = max(end, 2 * region.length if region else self._length)
            region = self._shared = self._map(Region, length, shared=True)
        return region

    def memory(self, end: int) -> Array:
        """At least `end` writable bytes, for use while the caller keeps this pin."""
        memory = self._memory
        if memory is None or len(memory) < end:
            region = self.region(end)
            memory = self._memory = region.bytes(0, region.length, writable=True)
        return memory

    def writable(self, start: int, length: int, unit: int = 1) -> Array:
        region = self.region(start + length)
        return region.bytes(start, length, writable=True, owner=self, unit=unit)

    def declared_writable(self, start: int, length: int, unit: int, seconds: float) -> Array:
        """Like `writable`, but any process can tell whether such an array still exists."""
        box = self._declared() if self._declared else None
        if box is None or box.content.length < start + length:
            with self.open() as file:
                StorageLock(file).declare_writable(seconds)
                region = Region(file.fileno(), max(self._length, start + length), shared=True)
            self._declared = ref(box := Box(self._note(region)))
        return box.content.bytes(start, length, writable=True, owner=(self, box), unit=unit)

    def read_only(self, start: int, length: int, unit: int = 1) -> Array:
        """Live, yet mapped privately: code that ignores the flag cannot crash or reach others.

        A page that such code has written stops showing the store, so later arrays avoid it.
        """
        region, end = self._private, start + length
        if region is None or region.length < end or not self._is_unwritten(region, start, end):
            size = max(end, self._length)
            if region:
                size = region.length if end <= region.length else max(size, 2 * region.length)
            region = self._private = self._map(PrivateRegion, size, shared=False)
        region.lend(start, end)
        return region.bytes(start, length, writable=False, owner=self, unit=unit)

    def copy_on_write(
        self, start: int, length: int, member: str | None = None, unit: int = 1
    ) -> Array:
        """Bytes whose writes nobody else sees, not even a later caller of this.

        A group never changes, so its members can share a mapping as long as each is asked for once.
        """
        if member is None:
            skip = start % PAGESIZE
            region = self._map(Region, skip + length, shared=False, offset=start - skip)
            return region.bytes(skip, length, writable=True, owner=self, unit=unit)
        if self._lent is None or member in self._lent[1] or self._lent[0].length < start + length:
            self._lent = (self._map(Region, max(self._length, start + length), shared=False), set())
        region, members = self._lent
        members.add(member)
        return region.bytes(start, length, writable=True, owner=self, unit=unit)

    def read_into(self, array: Array, start: int) -> bool:
        """Unlike a mapping's, this copy takes no page fault, and a file cut short only fails it."""
        file = self._reader
        if file is None or file.closed:  # as it is after a fork
            try:
                file = self._reader = descriptors.open_file(self.path, mode="r")
            except (OSError, OutOfMemory):
                return False
            _readers.append(ref(self))
            if len(_readers) > _READERS and (oldest := _readers.popleft()()):
                oldest._reader = None
        buffers: list[Any] = [array]
        return os.preadv(file.fileno(), buffers, start) == array.nbytes

    def aliases(self, array: Array) -> bool:
        """Whether `array` shows this storage. NumPy cannot tell across mappings."""
        if array.flags.owndata or not self._regions:
            return False
        address: int = array.__array_interface__["data"][0]
        return any(address in (region() or ()) for region in self._regions.copy())

    def open(self) -> FileIO:
        try:
            return descriptors.open_file(self.path)
        except FileNotFoundError:
            raise damaged() from None

    def borrow(self) -> FileIO:
        """Like `open`, but quicker for the storage that was given one back last."""
        try:
            file = self._spare.pop()
        except IndexError:
            return self.open()
        return self.open() if file.closed else file  # a forked child has closed it

    def take_back(self, file: FileIO) -> None:
        """It must have no locks left."""
        last = _with_a_spare[0]()
        if last is not self:
            if last:
                last._spare.clear()
            _with_a_spare[0] = ref(self)
        self._spare[:] = [file]

    def _is_unwritten(self, region: PrivateRegion, start: int, end: int) -> bool:
        pages = region.lent_pages(start, end)
        if len(pages) * PAGESIZE > _INSPECTED_BYTES and len(self._regions) < _SPARE_MAPPINGS:
            return False
        return not (pages and region.has_copies(pages))

    def _map(self, kind: type[R], length: int, *, shared: bool, offset: int = 0) -> R:
        anchor = self._anchor
        if isinstance(anchor, Region):
            with self.open() as file:
                return self._note(kind(file.fileno(), length, shared=shared, offset=offset))
        region = self._note(kind(anchor.fileno(), length, shared=shared, offset=offset))
        if shared or kind is PrivateRegion:  # a copy-on-write mapping should end with its arrays
            self._anchor = region
        return region

    def _note(self, region: R) -> R:
        self._regions.add(ref(region, self._regions.discard))
        return region


def pin_of(handle: Handle) -> Pin:
    keeper = handle.storage.keeper
    if not isinstance(keeper, Pin):
        raise InvalidArgument("this handle belongs to another store")
    return keeper


def file_size(fd: int) -> int:
    return os.lseek(fd, 0, os.SEEK_END)


def damaged(name: str | None = None) -> NotFound:
    return NotFound(
        f"the storage file of {repr(name) if name else 'this tensor'} was removed or cut short "
        "from outside Tensorwell, so its contents are lost; delete the name or put it again"
    )
