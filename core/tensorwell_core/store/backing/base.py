"""What the allocator, pins and reclaiming ask of a device."""

from io import FileIO
from typing import Protocol

from tensorwell_core.blueprint import Blueprint, Contents
from tensorwell_core.memory.pin import Pin
from tensorwell_core.store.index.schema import StorageRecord


class Backing(Protocol):
    @property
    def is_visible(self) -> bool:
        """Another container or user may lack the device's files, and so cannot judge them."""

    def writes_inline(self, nbytes: int, contents: Contents) -> bool:
        """Whether they take so little time that the transaction that names them writes them."""

    def has_spare(self, nbytes: int) -> bool:
        """Whether a freed file of just that size seems to be at hand."""

    def prepare(self, plan: Blueprint) -> None:
        """Add the header that the file needs, if any."""

    def size_for(self, nbytes: int) -> int:
        """What that many bytes are charged."""

    def path(self, storage: StorageRecord) -> str: ...

    def create(
        self, storage: StorageRecord, label: str, data: memoryview | None
    ) -> tuple[FileIO, bool]:
        """In a transaction: a pinned file, noted in `storage`, and whether it is a recycled one."""

    def check_room(self, nbytes: int) -> None:
        """Refuse what `reserve` would, if it were asked for that much more now."""

    def reserve(self, pin: Pin, backed: int, size: int) -> int:
        """Reserve every page from `backed` to `size`, or none. Returns the file's old length."""

    def write(self, pin: Pin, plan: Blueprint, contents: Contents, zeroed: bool) -> None:
        """Fill a new file, whose pages are reserved."""

    def flush(self, pin: Pin) -> None:
        """Make the contents as durable as the device can."""

    def may_free(self, storage: StorageRecord, *, sweeping: bool) -> bool: ...

    def free(self, storage: StorageRecord) -> None:
        """After the commit that dropped it, still with the writers' lock."""
