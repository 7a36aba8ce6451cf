"""Storages in shared memory. Those of the meta device are the same, with no bytes."""

import fcntl
import os
from collections.abc import Callable
from io import FileIO
from mmap import PAGESIZE

from tensorwell_core.blueprint import Blueprint, Contents, paint
from tensorwell_core.memory import descriptors, locks, pages
from tensorwell_core.memory.pin import Pin, file_size
from tensorwell_core.memory.region import HUGE_PAGE
from tensorwell_core.store.backing import refilling
from tensorwell_core.store.backing.pool import LARGE_BYTES, Pool
from tensorwell_core.store.budget import Budget
from tensorwell_core.store.directory import removed
from tensorwell_core.store.index.database import Database
from tensorwell_core.store.index.schema import StorageRecord
from tensorwell_core.store.transaction import Writer, remove
from tensorwell_core.stream import Stream

_INLINE_BYTES = 4 * HUGE_PAGE


class SharedMemory:
    is_visible = True

    def __init__(
        self, database: Database, writer: Writer, budget: Budget, remind: Callable[[], None]
    ) -> None:
        self._directory, self._header = database.directory, database.header
        self._writer = writer
        self._budget = budget
        self._folder = database.directory.make_folder("storages").path
        self._memory = pages.Memory(database.directory.path)
        self._group_changes = -1
        self.refilled = refilling.Mappings(remind)
        database.on_disconnect.append(self.refilled.clear)
        self.pool = Pool(database.header, writer, self._folder, remind)

    def writes_inline(self, nbytes: int, contents: Contents) -> bool:
        """Writing beats mapping for ordinary pages, and for a few huge ones that exist already."""
        if nbytes < HUGE_PAGE:
            return not isinstance(contents, Stream) or contents.read_at is not None
        is_one_copy = isinstance(contents, memoryview) and nbytes <= _INLINE_BYTES
        return is_one_copy and self.has_spare(nbytes)

    def has_spare(self, nbytes: int) -> bool:
        return self.pool.has(pages.round_up(nbytes))

    def prepare(self, plan: Blueprint) -> None:
        pass

    def size_for(self, nbytes: int) -> int:
        return pages.round_up(nbytes)

    def path(self, storage: StorageRecord) -> str:
        return f"{self._folder}/{storage.number}"

    def create(
        self, storage: StorageRecord, label: str, data: memoryview | None
    ) -> tuple[FileIO, bool]:
        size = storage.size
        try:
            recycled = self._recycle(storage)
            self._budget.admit(size)
            file = recycled or self._create_file(storage)
            fd = file.fileno()
            if data is not None and not (
                recycled
                and size in refilling.SIZES
                and self.refilled.try_copy(self.path(storage), fd, size, data)
            ):
                length = 0 if not recycled else size if size < LARGE_BYTES else file_size(fd)
                if length != size or not recycled:
                    self._memory.expect(size - length)
                if data:
                    pages.write(fd, data)
                if length != size and size >= LARGE_BYTES:
                    os.ftruncate(fd, size)
        except FileNotFoundError:
            raise removed() from None
        except OSError as error:
            if pages.is_full(error):
                raise pages.filesystem_full(self._folder, size, error) from None
            raise
        return file, recycled is not None

    def check_room(self, nbytes: int) -> None:
        pages.check_room(self._folder, nbytes)
        self._memory.expect(nbytes)

    def reserve(self, pin: Pin, backed: int, size: int) -> int:
        with pin.open() as file:
            fd = file.fileno()
            before = file_size(fd)
            try:
                if before > size:
                    os.ftruncate(fd, size)  # only a recycled file, which nobody else maps
                elif before < size:
                    if not backed and pages.round_up(before, HUGE_PAGE) <= size:
                        # Or a recycled file that once was short would be slow for good.
                        os.ftruncate(fd, before := before - before % HUGE_PAGE)
                    self._memory.reserve(fd, pin.region(size), before, size)
                if backed < size:  # this also closes the holes that a killed process may have left
                    with pages.reporting_full(self._folder, size):
                        os.posix_fallocate(fd, backed, size - backed)
            except BaseException:
                os.ftruncate(fd, min(before, size))
                raise
        # Ordinary pages lie before the first new huge page, and after the last.
        first_huge = min(pages.round_up(backed, HUGE_PAGE), size)
        for start, end in (backed, first_huge), (max(first_huge, size - size % HUGE_PAGE), size):
            if start < end:
                pin.region(size).prefault(start - start % PAGESIZE, end)
        return before

    def write(self, pin: Pin, plan: Blueprint, contents: Contents, zeroed: bool) -> None:
        paint(contents, pin.writable(0, plan.layout.end), zeroed)

    def flush(self, pin: Pin) -> None:
        pass

    def may_free(self, storage: StorageRecord, *, sweeping: bool) -> bool:
        return True

    def free(self, storage: StorageRecord) -> None:
        self.pool.add(storage.number, storage.size)

    def remove_strays(self, known: set[int]) -> int:
        """After a kill, the pool cannot be trusted either. Returns the bytes that were not its."""
        pooled, freed = self.pool.forget(), 0
        if os.path.isdir(self._folder):
            for name in filter(str.isdecimal, os.listdir(self._folder)):
                if int(name) not in known:
                    path = f"{self._folder}/{name}"
                    freed += 0 if int(name) in pooled else os.stat(path).st_size
                    os.unlink(path)
        return freed

    def _recycle(self, storage: StorageRecord) -> FileIO | None:
        number = self.pool.take(storage.size)
        if not number:
            return None
        path = f"{self._folder}/{number}"
        self._writer.created.append(path)
        try:
            file = descriptors.open_file(path)
        except FileNotFoundError:
            return None
        if not locks.try_flock(file, fcntl.LOCK_SH):  # someone still asks after its last tenant
            remove(path)
            return None
        storage.number = number
        return file

    def _create_file(self, storage: StorageRecord) -> FileIO:
        path = self.path(storage)
        file = descriptors.open_file(path, create=True)
        self._writer.created.append(path)
        if self._group_changes != self._header.group_changes:
            self._group_changes = self._header.group_changes
            self._directory.ownership.refresh()
        self._directory.ownership.give(file.fileno())
        fcntl.flock(file, fcntl.LOCK_SH)
        return file
