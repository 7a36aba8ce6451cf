"""Counting a storage's names, and taking it back once nobody has it. See Note [Pins].

Every method runs inside a transaction. A successful probe keeps its exclusive lock until after
the commit, so a reader that gets the file next also sees that it was freed.
"""

import fcntl
from collections.abc import Callable, Iterable

from tensorwell_core.errors import NotFound
from tensorwell_core.memory import descriptors, locks
from tensorwell_core.store.backing.base import Backing
from tensorwell_core.store.index.accounts import path_of
from tensorwell_core.store.index.entries import Index
from tensorwell_core.store.index.schema import Entry, StorageRecord
from tensorwell_core.store.pins import Pins
from tensorwell_core.store.transaction import Writer

PROBES = 32
"""In one transaction, since each holds a descriptor until that ends."""


class Lifetime:
    def __init__(
        self,
        index: Index,
        writer: Writer,
        pins: Pins,
        backings: dict[str, Backing],
        remind: Callable[[], None],
    ) -> None:
        self._index = index
        self._writer = writer
        self._pins = pins
        self._backings = backings
        self._remind = remind

    def record_of(self, storage_id: int) -> StorageRecord:
        entry = self._index.storage(storage_id)
        if entry is None:
            raise gone()
        return entry.storage

    def add_name(self, storage_id: int, **changes: object) -> StorageRecord:
        storage = self.record_of(storage_id)
        return self._index.update_storage(storage, names=storage.names + 1, **changes)

    def unbind(self, entry: Entry, *, leave_row: bool = False) -> None:
        """End a name, with its history. A successor's row takes the place of one that is left."""
        if entry.record.keep > 1:
            self.trim_history(str(entry.name), 0)
        self._drop_name(entry)
        self._index.drop_name(entry, leave_row=leave_row)

    def trim_history(self, name: str, length: int) -> None:
        for entry in self._index.history(name, skip=length):
            self._drop_name(entry)
            self._index.drop_from_history(entry)

    def after_holds(self, storage_ids: Iterable[int]) -> None:
        for storage_id in storage_ids:
            entry = self._index.storage(storage_id)
            if entry and not (entry.storage.names or self._reclaim(entry.storage, sweeping=False)):
                self._remind()

    def sweep(self, length: int = PROBES, below: int = 1 << 62) -> int | None:
        """Probe the newest storages without a name. Returns where to go on, if there are more."""
        loose = self._index.loose(length, below)
        for storage in loose:
            self._reclaim(storage, sweeping=True)
        return loose[-1].id if len(loose) == length else None

    def _drop_name(self, entry: Entry) -> None:
        is_current = self._index.is_current(entry)
        storage = entry.storage if is_current else self.record_of(entry.storage.id)
        if storage.names > 1 or not self._reclaim(storage, sweeping=False):
            if charges := storage.charges:
                path = path_of(str(entry.name), entry.record.role)
                charges = self._index.accounts.charges(charges, path, -1)
            self._index.update_storage(storage, names=storage.names - 1, charges=charges)
            if storage.names == 1:
                self._remind()

    def _reclaim(self, storage: StorageRecord, *, sweeping: bool) -> bool:
        backing, writer = self._backings[storage.device], self._writer
        if storage.id in self._pins.live or len(writer.files) >= PROBES:
            return False
        if not backing.may_free(storage, sweeping=sweeping):
            return False
        try:
            probe = descriptors.open_file(backing.path(storage))
        except FileNotFoundError:
            return self._index.drop_storage(storage)
        writer.files.append(probe)
        if not (locks.try_flock(probe, fcntl.LOCK_EX) and self._index.drop_storage(storage)):
            fcntl.flock(probe, fcntl.LOCK_UN)
            writer.files.pop()
            return False
        writer.on_commit.append((backing.free, storage))
        return True


def gone() -> NotFound:
    return NotFound("this handle's storage is gone: it had no name, and nobody held it")
