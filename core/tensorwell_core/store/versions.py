"""Versions of writes over existing elements, which need no transaction. See Note [Slots]."""

from tensorwell_core.devices import DEVICES
from tensorwell_core.handle import Handle, Storage
from tensorwell_core.memory import descriptors
from tensorwell_core.memory.locks import StorageLock
from tensorwell_core.store.header import OWNER, PENDING, WRITTEN, Header, slot_of
from tensorwell_core.store.index.entries import Index
from tensorwell_core.store.index.schema import Entry, StorageRecord
from tensorwell_core.store.pins import Pins


class Versions:
    def __init__(self, header: Header, index: Index, pins: Pins) -> None:
        self._header, self._slots = header, header.slots
        self._index = index
        self._pins = pins

    def handle(self, entry: Entry) -> Handle:
        """With its present version. It keeps nothing alive."""
        found, record = entry.storage, entry.record
        start, capacity = record.window or (found.start, found.capacity)
        is_owner = self._slots[slot_of(found.id) + OWNER] == found.id
        storage = Storage(
            found.id,
            DEVICES[found.device],
            found.dynamism,
            capacity,
            found.allocated,
            found.frozen,
            start,
            self._written(found) if is_owner else found.written,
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
        slots, slot = self._slots, slot_of(storage.id)
        version = slots[slot + PENDING]
        return version if version > storage.written and slots[slot + OWNER] == storage.id else 0

    def is_abandoned(self, storage: StorageRecord) -> bool:
        if not self.pending(storage):
            return False
        try:
            with descriptors.open_file(self._pins.path(storage)) as file:
                return not StorageLock(file).writer_is_inside() and bool(self.pending(storage))
        except OSError:
            return False

    def begin(self, storage_id: int, word: int = PENDING) -> int:
        """With the writers' lock and the storage's: a new version, or zero if the slot is taken."""
        slots, slot = self._slots, slot_of(storage_id)
        if slots[slot + OWNER] != storage_id:
            if self._occupant(storage_id):
                return 0
            slots[slot + OWNER] = slots[slot + WRITTEN] = slots[slot + PENDING] = 0
            slots[slot + OWNER] = storage_id
        slots[slot + word] = version = self._header.next_number()
        return version

    def finish(self, storage_id: int, version: int) -> None:
        """The storage's lock is enough, since nobody takes the slot of a writer that lives."""
        slot = slot_of(storage_id)
        self._slots[slot + WRITTEN] = version
        self._slots[slot + PENDING] = 0

    def cancel(self, storage_id: int) -> None:
        self._slots[slot_of(storage_id) + PENDING] = 0

    def vacate(self, storage_id: int, *, locked: bool = False) -> bool:
        """In a transaction: move what the storage's slot says to the index, unless it is in use.

        `locked` says that the caller has the lock of the slot's owner, so a write must be torn.
        """
        owner = self._occupant(storage_id)
        if owner is None:
            return True
        pending = self.pending(owner)
        if pending and not (locked or self.is_abandoned(owner)):
            return False
        written = max(pending, self._slots[slot_of(owner.id) + WRITTEN], owner.written)
        self._index.update_storage(owner, written=written, torn=owner.torn or bool(pending))
        return True

    def _occupant(self, storage_id: int) -> StorageRecord | None:
        """The slot's owner, if the slot knows more of it than the index does."""
        slots, slot = self._slots, slot_of(storage_id)
        entry = self._index.storage(slots[slot + OWNER]) if slots[slot + OWNER] else None
        if entry and entry.storage.written < max(slots[slot + PENDING], slots[slot + WRITTEN]):
            return entry.storage
        return None

    def _written(self, storage: StorageRecord) -> int:
        slots, slot = self._slots, slot_of(storage.id)
        version = slots[slot + PENDING]
        if not (version and self.is_abandoned(storage) and slots[slot + PENDING] == version):
            version = slots[slot + WRITTEN]
        is_still_ours = slots[slot + OWNER] == storage.id
        return version if is_still_ours and version > storage.written else storage.written
