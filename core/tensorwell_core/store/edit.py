"""One in-place call: check, make room, write, and only then show the new version."""

import os
from typing import Self

from msgspec.structs import replace

from tensorwell_core import arrays
from tensorwell_core.binding import check_version
from tensorwell_core.blueprint import fill_tail
from tensorwell_core.dtypes import Array
from tensorwell_core.errors import (
    Conflict,
    InvalidArgument,
    OutOfMemory,
    TensorwellError,
    Timeout,
    Unavailable,
)
from tensorwell_core.handle import Handle
from tensorwell_core.kernels import copying
from tensorwell_core.layout import Layout, differ_only_in_length
from tensorwell_core.limits import KiB
from tensorwell_core.memory import pages
from tensorwell_core.memory.locks import StorageLock
from tensorwell_core.memory.pin import damaged, pin_of
from tensorwell_core.memory.region import HUGE_PAGE
from tensorwell_core.operations.context import Snapshot
from tensorwell_core.store.caller import Caller
from tensorwell_core.store.index.schema import Entry, decode_layout, encode_layout
from tensorwell_core.store.snapshot import catch_up_storage, check_readout
from tensorwell_core.stream import Stream

# A smaller write is over so soon that it need not check its size, or let others queue.
_UNCHECKED_BYTES = 64 * KiB


class Edit:
    """Has a storage to itself while open. See Note [Ordering reads and writes].

    A new version or length goes to a slot: Note [Slots]. Any other change of layout, size or seed
    takes a transaction. A write over existing elements is `_pending` from before its first byte.
    """

    current: Handle
    """The target as the store has it. Nobody else sees changes to it before `commit`."""
    _has_new_layout = _has_grown = _is_partial = _lacks_slot = False
    _pending = 0
    _written: Array | None = None
    _snapshot: Snapshot | None = None

    def __init__(
        self,
        engine: Caller,
        handle: Handle,
        deterministic: bool,
        if_version: int | None,
        appending: bool,
        source: Array | Stream | Handle | None,
    ) -> None:
        handle.check_mutable()
        if not handle.storage.device.holds_data:
            source = None
        self._source = engine.stage(source) if isinstance(source, Stream) else source
        self._engine, self._store = engine, engine.store
        self.handle = handle
        self._deterministic = deterministic
        self._if_version = if_version
        self._appending = appending

    def __enter__(self) -> Self:
        store, source = self._store, self._source
        self._pin = pin_of(self.handle)
        self._lock = lock = StorageLock(self._pin.borrow())
        try:
            # Always the older storage first, or two copies could deadlock.
            if isinstance(source, Handle) and source.storage.id < self.handle.storage.id:
                self._snapshot = self._engine.snapshot(source)
            has_all = lock.try_lock_all()
            if not has_all:
                lock.enter_gate(store.lock_timeout, write=True)
            entry, current = store.lookup.again(self.handle)
            if store.versions.pending(entry.storage):  # its writer is dead, since we are inside
                store.writer.run(store.versions.record, entry.storage.id, True)
                entry, current = store.lookup.again(self.handle)
            self._entry, self.current = entry, current
            current.check_mutable()
            status = os.fstat(lock.file.fileno())
            if status.st_size < current.storage.end or not status.st_nlink:
                raise damaged(current.name)
            if self._if_version is not None:
                check_version(current.name, current.version, self._if_version)
            if not has_all:
                lock.write_from(current.layout.end if self._appending else 0, store.lock_timeout)
        except BaseException:
            lock.release()
            if self._snapshot:
                self._snapshot.close()
            raise
        return self

    def __exit__(self, *error: object) -> None:
        self._lock.unlock()
        self._pin.take_back(self._lock.file)
        if self._snapshot:
            self._snapshot.close()

    def source(self, region: Layout | None = None) -> Array | None:
        engine, source, target = self._engine, self._source, self.handle.storage
        if not isinstance(source, Handle):
            if source is not None and self._pin.aliases(source):
                return engine.stage(source)
            return source
        if source.storage.id != target.id:
            self._snapshot = self._snapshot or engine.snapshot(source)
            return self._snapshot.array
        catch_up_storage(self._store, source).check_readable()
        start, layout = source.storage.start, source.layout
        data = arrays.view(pin_of(source).writable(start, layout.end), layout)
        if region and start == target.start and _are_apart(region, layout):
            return data
        data = engine.stage(data)
        if engine.journal and not self._appending:  # it overwrites its own source
            self._store.writer.run(engine.journal.forbid_retry)
        return data

    def check_shape_unchanged(self) -> None:
        seen, now = self.handle.layout.shape, self.current.layout.shape
        if seen != now:
            raise Conflict(f"someone else changed the shape from {seen} to {now}; refresh() first")

    def name_count(self) -> int:
        """Without those that have expired."""
        store, storage = self._store, self._entry.storage
        if storage.names > (self.current.name is not None):
            while store.index.expired(1):
                store.writer.run(store.naming.expire)
            storage = store.lifetime.record_of(storage.id)
        return storage.names

    def bound_bytes(self) -> int:
        """What a bounded tensor may grow to."""
        return self._entry.storage.bound_bytes

    def set_layout(self, layout: Layout) -> None:
        """Give the target a new layout, and its storage the bytes for it."""
        self.current.storage.device.check_layout(layout)
        self.grow(layout.end)
        self.current.layout, self._has_new_layout = layout, True

    def grow(self, capacity: int, fill_from: int = 0, may_evict: bool = True) -> None:
        """Fill all that becomes reachable, except below `fill_from`, which the caller writes."""
        storage = self.current.storage
        if capacity <= storage.capacity:
            return
        if storage.dynamism != "unbounded":
            raise InvalidArgument(
                f"a {storage.dynamism} tensor keeps its storage of {storage.capacity} bytes, "
                f"and this needs {capacity}"
            )
        if storage.allocated:
            fill = self.current.layout.dtype.fill if self._deterministic else None
            self._add_pages(storage.capacity, capacity, fill, fill_from, may_evict)
        storage.capacity, self._has_grown = capacity, True

    def grow_ahead(self, needed: int) -> None:
        """Leave room for the appends to come, if the store has it: double, or a huge page more."""
        storage = self.current.storage
        self.allocate()
        if needed > storage.capacity:
            small = min(max(needed, 2 * storage.capacity), HUGE_PAGE)
            roomy = small if needed < HUGE_PAGE else pages.round_up(needed, HUGE_PAGE)
            try:
                self.grow(roomy, fill_from=needed, may_evict=False)
            except OutOfMemory:
                self.grow(needed, fill_from=needed)

    def allocate(self) -> None:
        """End a deferral, with the contents that `empty` would have given."""
        storage, record = self.current.storage, self._entry.storage
        if not storage.allocated:
            fill = decode_layout(record.layout).dtype.fill if record.deterministic else None
            self._add_pages(0, storage.capacity, fill)
            storage.allocated = self._has_grown = True

    def visit(self, layout: Layout) -> bool:
        """Make every check for a write to these elements. False on meta, or if there are none."""
        current, device = self.current, self.current.storage.device
        self._is_partial = self._is_partial or layout != current.layout
        if not layout.numel:
            return False
        if device.holds_data and (layout.nbytes >= _UNCHECKED_BYTES or device.durable):
            check_readout(self._store, current, layout)
            self._expect_work(layout.nbytes)
        if not current.storage.allocated:
            self.allocate()
        return device.holds_data

    def array(self, layout: Layout) -> Array | None:
        """Where to write, if anywhere. From here on, the call must not be refused."""
        if not self.visit(layout):
            return None
        storage = self.current.storage
        memory = self._pin.memory(storage.start + layout.end)
        self._written = arrays.view(memory, layout, storage.start)
        # Nobody sees new rows, or a deferred tensor's first elements, before their transaction.
        if self._entry.storage.allocated and not (self._appending or self._pending):
            self._pending = self._announce(None, False) or self._store.writer.run(self._mark_row)
        return self._written

    def commit(self, seed: int | None = None) -> Handle:
        """Show the change, and bring the caller's handle up to date."""
        store, current, journal = self._store, self.current, self._engine.journal
        if seed is not None:
            current.storage.seed = seed
        if not self._has_new_layout:
            current.layout = self.handle.layout
        try:
            if seed is not None or self._outgrows_slot():
                store.writer.run(self._update_row)
            elif self._pending:
                self._finish()
                if journal:
                    store.writer.run(journal.record, current)
            elif journal or not self._update_slot():  # a receipt commits with its change
                store.writer.run(self._update_row)
        except TensorwellError as error:
            self._make_good(error)
            raise
        if store.header.limits:
            store.recency.touch(current.storage.id)
        self.handle.catch_up(current)
        return self.handle

    def _outgrows_slot(self) -> bool:
        """A slot takes a version, and a length if no elements are overwritten."""
        entry = self._entry
        if self._has_grown or self._lacks_slot:
            return True
        if not self._has_new_layout:
            return entry.storage.torn and self._is_whole()
        is_length = differ_only_in_length(entry.layout, self.current.layout)
        return not (is_length and self._owns_layout()) or self._pending > 0

    def _is_whole(self) -> bool:
        """Whether the call stands for all the elements, and so mends a torn write."""
        is_partial = self._is_partial or self._has_new_layout or self._has_grown
        return self.current.role == "tensor" and not is_partial

    def _owns_layout(self) -> bool:
        """Whether the target has the storage's own layout, rather than a link's or a view's."""
        entry = self._entry
        return not entry.record.layout and (entry.name is not None or self.current.role == "tensor")

    def _update_slot(self) -> bool:
        length = self.current.layout.shape[0] if self._has_new_layout else None
        if version := self._announce(length, True):
            self.current.storage.written = version
            self._store.header.ring(version)
        return version > 0

    def _announce(self, length: int | None, is_over: bool) -> int:
        """A new version in the slot, or zero if that is another storage's for now."""
        writer = self._store.writer
        version = writer.locked(self._take_version, length, is_over)
        if version or not writer.run(self._store.versions.vacate, self.current.storage.id):
            return version
        return writer.locked(self._take_version, length, is_over)

    def _mark_row(self) -> int:
        storage, version = self._look_again().storage, self._store.header.next_number()
        self._store.index.update_storage(storage, pending=version)
        self._lacks_slot = True
        return version

    def _take_version(self, length: int | None, is_over: bool) -> int:
        if not self._store.index.is_current(self._entry):  # or it could pass a successor's
            self._entry = self._look_again()
        return self._store.versions.begin(self._entry.storage, length, is_over=is_over)

    def _finish(self) -> None:
        storage, version, self._pending = self.current.storage, self._pending, 0
        self._store.versions.finish(storage.id, version)
        storage.written = version
        self._store.header.ring(version)

    def _look_again(self) -> Entry:
        """Names and attributes change without the storage's lock, but after a write that began."""
        try:
            entry, now = self._store.lookup.again(self.handle)
        except Conflict:
            if not self._pending:
                raise
            return self._store.lookup.again(self.handle.view(self.handle.layout))[0]
        if not self._pending:
            check_version(now.name, now.version, self._if_version)
        self.current.attrs = now.attrs
        return entry

    def _update_row(self) -> None:
        """The transaction, for what a slot cannot say."""
        store, current, storage = self._store, self.current, self.current.storage
        entry = self._entry if store.index.is_current(self._entry) else self._look_again()
        record, updated = entry.record, store.versions.caught_up(entry.storage)
        if self._has_new_layout and record.layout:
            record, layout = replace(record, layout=encode_layout(current.layout)), current.layout
            store.index.update_name(entry, record)
        elif self._has_new_layout and self._owns_layout():
            updated.layout, layout = encode_layout(current.layout), current.layout
        else:
            layout = decode_layout(record.layout or updated.layout)
        if self._has_grown:
            updated.capacity, updated.allocated = storage.capacity, storage.allocated
        updated.written = storage.written = store.header.next_number()
        updated.pending = 0
        updated.seed, updated.torn = storage.seed, updated.torn and not self._is_whole()
        store.index.replace_storage(entry.storage, updated)
        after = Entry(store.header.sequence + 1, updated, layout, entry.name, record, entry.attrs)
        store.index.expect(after)
        if self._pending:
            store.writer.on_commit.append((store.versions.finish, storage.id, self._pending))
        self._engine.record(current)

    def _make_good(self, error: TensorwellError) -> None:
        """Elements may have been written, and the transaction after them failed."""
        if self._written is None:
            return
        if self._appending:
            dtype = self.current.layout.dtype
            blank = dtype.fill if self._deterministic else bytes(dtype.itemsize)
            copying.fill(self._written, blank)
        elif self._entry.storage.allocated:
            if self._pending:
                self._finish()
            if not isinstance(error, Timeout):
                raise Unavailable(f"the write was made, but not recorded: {error}") from error

    def _expect_work(self, nbytes: int) -> None:
        self._engine.expect_work(nbytes, self.current.storage.device)
        self._lock.open_queue()

    def _add_pages(
        self, old: int, new: int, fill: bytes | None, fill_from: int = 0, may_evict: bool = True
    ) -> None:
        if not self.current.storage.device.holds_data or new == old:
            return
        self._expect_work(new - old)
        scope = self._engine.rights.prefix
        zeroed_from = self._store.allocator.extend(self.handle, old, new, scope, may_evict)
        start, memory = max(old, fill_from), self._pin.memory(new)
        if fill:
            fill_tail(memory[:new], start, fill)
        else:  # the tail of a recycled file still holds the previous tensor
            fill_tail(memory[: min(new, zeroed_from)], start, b"\0")


def _are_apart(one: Layout, other: Layout) -> bool:
    return (
        one.end <= other.offset * other.dtype.itemsize
        or other.end <= one.offset * one.dtype.itemsize
    )
