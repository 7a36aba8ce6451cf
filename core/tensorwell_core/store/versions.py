"""What in-place calls change without a transaction: version and length. See Note [Slots]."""

from collections.abc import Callable
from contextlib import suppress

from msgspec.structs import replace

from tensorwell_core.devices import DEVICES
from tensorwell_core.handle import Handle, Storage
from tensorwell_core.layout import with_length
from tensorwell_core.limits import MAX_INT64
from tensorwell_core.memory import descriptors
from tensorwell_core.memory.locks import StorageLock
from tensorwell_core.store.header import SLOTS
from tensorwell_core.store.index.entries import Index
from tensorwell_core.store.index.schema import Entry, StorageRecord, decode_layout, encode_layout
from tensorwell_core.store.pins import Pins
from tensorwell_core.store.transaction import Writer

_AS_INDEXED = -1
"""The length in a cell, while it is the one that the index has."""


class Versions:
    def __init__(
        self, index: Index, writer: Writer, pins: Pins, remind: Callable[[], None]
    ) -> None:
        self._header = header = writer.header
        self._owner, self._pending = header.owner, header.pending
        self._versions, self._lengths = header.versions, header.lengths
        self._index = index
        self._writer = writer
        self._pins = pins
        self._remind = remind
        self.lengthened: set[int] = set()
        """The storages whose length this process has changed, and not yet told the index."""

    def handle(self, entry: Entry) -> Handle:
        """With its storage's present version and length, even if its name has moved on."""
        while not (handle := self.unless_changed(entry)):
            now = self._index.storage(entry.storage.id) or replace(entry, seen=MAX_INT64)
            layout = entry.layout if entry.record.layout else now.layout
            entry = replace(entry, seen=now.seen, storage=now.storage, layout=layout)
        return handle

    def unless_changed(self, entry: Entry) -> Handle | None:
        """The entry with what its slot adds, in a handle that keeps nothing alive.

        After a transaction, the slot may have passed its news on, or speak of a newer layout.
        """
        found, record, layout = entry.storage, entry.record, entry.layout
        written, length, slot = found.written, _AS_INDEXED, found.id % SLOTS
        if self._owner[slot] == found.id or found.pending:
            written, length = self._newest(found)
            if self._pending[slot] or found.pending:
                written = self.abandoned(found) or written
        if not (found.frozen or self._index.still_holds(entry)):
            return None
        if length != _AS_INDEXED and not record.layout:
            layout = with_length(layout, length)
        start, capacity = record.window or (found.start, found.capacity)
        storage = Storage(
            found.id,
            DEVICES[found.device],
            found.dynamism,
            capacity,
            found.allocated,
            found.frozen,
            start,
            written,
            found.seed,
            found.file,
        )
        return Handle(
            storage,
            layout,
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
        is_in_slot = version > storage.written and self._owner[slot] == storage.id
        return version if is_in_slot else storage.pending

    def abandoned(self, storage: StorageRecord) -> int:
        """That version, if its writer is dead."""
        if not (pending := self.pending(storage)):
            return 0
        with suppress(OSError), descriptors.open_file(self._pins.path(storage)) as file:
            now = not StorageLock(file).writer_is_inside() and self._index.storage(storage.id)
            if now and self.pending(now.storage) == pending:  # or it has just finished
                return pending
        return 0

    # These need the storage's lock.

    def begin(self, storage: StorageRecord, length: int | None, *, is_over: bool) -> int:
        """With the writers' lock too: a new version, or zero if `vacate` must come first."""
        slot = storage.id % SLOTS
        if self._header.sequence & 1:  # readers trust a look-up until a transaction has ended
            return 0
        if self._owner[slot] != storage.id:
            if self._is_occupied(slot):
                return 0
            self._owner[slot] = self._pending[slot] = 0
            self._versions[0][slot] = self._versions[1][slot] = 0
            self._owner[slot] = storage.id
        cell, version = self._older_cell(slot), self._header.next_number()
        if length is not None:
            self.lengthened.add(storage.id)
            self._remind()
        elif self._versions[not cell][slot] > storage.written:
            length = self._lengths[not cell][slot]
        else:
            length = _AS_INDEXED
        self._versions[cell][slot] = 0
        self._lengths[cell][slot] = length
        (self._versions[cell] if is_over else self._pending)[slot] = version
        return version

    def finish(self, storage_id: int, version: int) -> None:
        """The writers' lock is not needed, since nobody takes the slot of a writer that lives."""
        slot = storage_id % SLOTS
        if self._pending[slot] == version:  # or it is in the row
            self._versions[self._older_cell(slot)][slot] = version
            self._pending[slot] = 0

    # These run in a transaction.

    def caught_up(self, storage: StorageRecord) -> StorageRecord:
        """With what its slot says, which a higher version in the index would hide."""
        written, length = self._newest(storage)
        layout = storage.layout
        if length != _AS_INDEXED:
            layout = encode_layout(with_length(decode_layout(layout), length))
        return replace(storage, written=written, layout=layout)

    def record(self, storage_id: int, is_locked: bool = False) -> bool:
        """Move what a storage's slot says to its row, unless a write is in progress.

        `is_locked` says that the caller has the storage's lock, so such a write must be torn.
        """
        if not (entry := self._index.storage(storage_id)):
            return True
        pending = self.pending(entry.storage)
        if pending and not (is_locked or self.abandoned(entry.storage)):
            return False
        updated = self.caught_up(entry.storage)
        if pending:
            updated.written, updated.torn, updated.pending = pending, True, 0
        if updated != entry.storage:
            self._index.replace_storage(entry.storage, updated)
        return True

    def vacate(self, storage_id: int) -> bool:
        """Make the storage's slot free for it, unless another is being written."""
        return self.record(self._owner[storage_id % SLOTS])

    def record_lengths(self) -> None:
        """So that no row depends on the header for long."""
        recorded = list(filter(self.record, list(self.lengthened)))
        self._writer.on_commit.append((self.lengthened.difference_update, recorded))

    def _is_occupied(self, slot: int) -> bool:
        """Whether the slot knows more of its owner than the index does."""
        entry = self._index.storage(self._owner[slot]) if self._owner[slot] else None
        newest = max(self._pending[slot], self._versions[0][slot], self._versions[1][slot])
        return entry is not None and entry.storage.written < newest

    def _older_cell(self, slot: int) -> bool:
        return self._versions[1][slot] < self._versions[0][slot]

    def _newest(self, storage: StorageRecord) -> tuple[int, int]:
        """The version of its last write that is over, and the length that went with it."""
        slot, (first, second) = storage.id % SLOTS, self._versions
        while True:
            one, other = first[slot], second[slot]
            length, owner = self._lengths[one <= other][slot], self._owner[slot]
            if one == first[slot] and other == second[slot]:
                break
        version = max(other, one)
        if version > storage.written and owner == storage.id:
            return version, length
        return storage.written, _AS_INDEXED
