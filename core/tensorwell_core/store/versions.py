"""Versions of writes over existing elements, which need no transaction. See Note [Slots]."""

from tensorwell_core.devices import DEVICES
from tensorwell_core.handle import Handle, Storage
from tensorwell_core.memory import descriptors
from tensorwell_core.memory.locks import StorageLock
from tensorwell_core.store.header import SLOTS, Header
from tensorwell_core.store.index.entries import Index
from tensorwell_core.store.index.schema import Entry, StorageRecord
from tensorwell_core.store.pins import Pins


class Versions:
    def __init__(self, header: Header, index: Index, pins: Pins) -> None:
        self._header = header
        self._owner, self._written, self._pending = header.owner, header.written, header.pending
        self._index = index
        self._pins = pins

    def handle(self, entry: Entry) -> Handle:
        """With its present version. It keeps nothing alive."""
        found, record = entry.storage, entry.record
        start, capacity = record.window or (found.start, found.capacity)
        is_owner = self._owner[found.id % SLOTS] == found.id
        storage = Storage(
            found.id,
            DEVICES[found.device],
            found.dynamism,
            capacity,
            found.allocated,
            found.frozen,
            start,
            self._last_written(found) if is_owner else found.written,
            found.seed,
            found.file,
        )
        return Handle(
            storage,
            entry.layout,
            entry.name,
            record.bound,
            record.role,
            record.expires,
            0,
            entry.attrs,
            found.spec,
        )

    def latest(self, entry: Entry) -> Handle:
        """For a conditional change, which comes after a write that has begun, or would undo it."""
        pending = self.pending(entry.storage)
        handle = self.handle(entry)
        handle.storage.written = max(handle.storage.written, pending)
        return handle

    def pending(self, storage: StorageRecord) -> int:
        """The version of a write that has begun, and that is neither over nor known to be torn."""
        slot = storage.id % SLOTS
        version = self._pending[slot]
        return version if version > storage.written and self._owner[slot] == storage.id else 0

    def is_abandoned(self, storage: StorageRecord) -> bool:
        if not self.pending(storage):
            return False
        try:
            with descriptors.open_file(self._pins.path(storage)) as file:
                return not StorageLock(file).writer_is_inside() and bool(self.pending(storage))
        except OSError:
            return False

    def begin(self, storage_id: int, *, is_over: bool) -> int:
        """With the writers' lock and the storage's: a new version, or zero if the slot is taken."""
        slot = storage_id % SLOTS
        if self._owner[slot] != storage_id:
            if self._occupant(slot):
                return 0
            self._owner[slot] = self._written[slot] = self._pending[slot] = 0
            self._owner[slot] = storage_id
        version = self._header.next_number()
        (self._written if is_over else self._pending)[slot] = version
        return version

    def finish(self, storage_id: int, version: int) -> None:
        """The storage's lock is enough, since nobody takes the slot of a writer that lives."""
        self._written[storage_id % SLOTS] = version
        self._pending[storage_id % SLOTS] = 0

    def cancel(self, storage_id: int) -> None:
        self._pending[storage_id % SLOTS] = 0

    def vacate(self, storage_id: int, *, locked: bool = False) -> bool:
        """In a transaction: move what the storage's slot says to the index, unless it is in use.

        `locked` says that the caller has the lock of the slot's owner, so a write must be torn.
        """
        owner = self._occupant(storage_id % SLOTS)
        if owner is None:
            return True
        pending = self.pending(owner)
        if pending and not (locked or self.is_abandoned(owner)):
            return False
        written = max(pending, self._written[owner.id % SLOTS], owner.written)
        self._index.update_storage(owner, written=written, torn=owner.torn or bool(pending))
        return True

    def _occupant(self, slot: int) -> StorageRecord | None:
        """The slot's owner, if the slot knows more of it than the index does."""
        entry = self._index.storage(self._owner[slot]) if self._owner[slot] else None
        if entry and entry.storage.written < max(self._pending[slot], self._written[slot]):
            return entry.storage
        return None

    def _last_written(self, storage: StorageRecord) -> int:
        slot = storage.id % SLOTS
        version = self._pending[slot]
        if not (version and self.is_abandoned(storage) and self._pending[slot] == version):
            version = self._written[slot]
        is_still_ours = self._owner[slot] == storage.id
        return version if is_still_ours and version > storage.written else storage.written
