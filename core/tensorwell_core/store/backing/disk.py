"""Storages in the disk directory, each a safetensors file."""

import fcntl
import mmap
import os
from contextlib import suppress
from io import FileIO
from pathlib import Path

from tensorwell_core.blueprint import Blueprint, Contents, paint
from tensorwell_core.errors import InvalidArgument, TensorwellError
from tensorwell_core.formats import safetensors, writeback
from tensorwell_core.memory import descriptors, libc, pages
from tensorwell_core.memory.pin import Pin
from tensorwell_core.memory.region import Region
from tensorwell_core.store.backing.disk_directory import Records
from tensorwell_core.store.budget import Budget
from tensorwell_core.store.directory import Directory
from tensorwell_core.store.index.database import Database
from tensorwell_core.store.index.ledgers import Unsettled
from tensorwell_core.store.index.schema import StorageRecord
from tensorwell_core.store.transaction import Writer, remove


class Disk:
    def __init__(
        self,
        database: Database,
        writer: Writer,
        budget: Budget,
        unsettled: Unsettled,
        store_id: str,
    ) -> None:
        self._database = database
        self._writer = writer
        self._budget = budget
        self._hold: tuple[int, Region] | None = None
        self.store_id = store_id
        self._unsettled = unsettled
        self.link = Path(database.directory / "disk")  # so that every process finds it
        self.records = Records(Directory(str(self.link), database.directory.ownership))

    @property
    def is_used(self) -> bool:
        return bool(self._database.header.disk_adopted)

    @property
    def is_visible(self) -> bool:
        return self.records.exist()

    @property
    def was_taken_over(self) -> bool:
        return self.records.owner not in (None, self.store_id)

    @property
    def is_reachable(self) -> bool:
        """Whether this process sees the directory, and it is still this store's."""
        adoption = self._database.header.disk_adopted
        if not adoption:
            return True
        if self._hold is None or self._hold[0] != adoption:
            with suppress(FileNotFoundError, PermissionError):
                self._hold = (adoption, self.records.hold(self._database.lock_timeout))
        return self.is_visible and not self.was_taken_over

    def leave(self) -> None:
        self._hold = None

    def writes_inline(self, nbytes: int, contents: Contents) -> bool:
        return False

    def has_spare(self, nbytes: int) -> bool:
        return False

    def prepare(self, plan: Blueprint) -> None:
        if not self.is_used:
            raise InvalidArgument(
                "the disk device needs a directory: disk_dir=, --disk-dir or TENSORWELL_DISK_DIR"
            )
        if not plan.header:
            plan.header, _ = safetensors.header({plan.label: plan.layout}, {}, extended=True)

    def size_for(self, nbytes: int) -> int:
        return nbytes

    def path(self, storage: StorageRecord) -> str:
        return f"{self.link}/{storage.file}"

    def create(
        self, storage: StorageRecord, label: str, data: memoryview | None
    ) -> tuple[FileIO, bool]:
        if not self.is_reachable:
            raise missing()
        self._budget.admit(0)
        storage.file = self.records.new_file(label)
        with pages.reporting_full(str(self.link), storage.size):
            file = descriptors.open_file(self.path(storage), create=True)
        self._writer.created.append(self.path(storage))
        ownership = self._database.directory.ownership
        ownership.refresh()
        ownership.give(file.fileno())
        fcntl.flock(file, fcntl.LOCK_SH)
        return file, False

    def check_room(self, nbytes: int) -> None:
        pages.check_room(str(self.link), nbytes)

    def reserve(self, pin: Pin, backed: int, size: int) -> int:
        self.check_room(size)
        with pin.open() as file, pages.reporting_full(str(self.link), size):
            try:
                os.posix_fallocate(file.fileno(), 0, size)
            except BaseException:
                file.truncate(0)
                raise
        return 0

    def write(self, pin: Pin, plan: Blueprint, contents: Contents, zeroed: bool) -> None:
        start, nbytes = len(plan.header), plan.layout.end
        with pin.open() as file:
            with pages.reporting_full(str(self.link), 0), writeback.eager(file) as writer:
                writer.write(plan.header)
                if isinstance(contents, memoryview):
                    writer.write(contents)
                    return
            region = Region(file.fileno(), start + nbytes, shared=True)
        # Large pieces of the page cache take half the time to fill and to sync. This mapping is
        # not the pin's, where a later write of one element would then dirty such a piece.
        libc.advise(region.address, region.length, mmap.MADV_HUGEPAGE)
        paint(contents, region.bytes(start, nbytes, writable=True), zeroed)

    def flush(self, pin: Pin) -> None:
        with pin.open() as file, pages.reporting_full(str(self.link), 0):
            os.fsync(file)  # this also writes the pages that were changed through mappings

    def may_free(self, storage: StorageRecord, *, sweeping: bool) -> bool:
        """Not while the directory may still name the file: a reboot would go by that."""
        return sweeping and self.is_visible and not self._unsettled.has_storage(storage.id)

    def free(self, storage: StorageRecord) -> None:
        remove(self.path(storage))


def missing() -> TensorwellError:
    return TensorwellError(
        "the disk directory is missing, or another store has it now: is it mounted at the same "
        "path, and open to this user?"
    )
