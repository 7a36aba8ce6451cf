"""One in-place call: check, make room, write, and only then show the new version."""

import os
from types import TracebackType
from typing import Self

from msgspec.structs import replace

from tensorwell_core import arrays
from tensorwell_core.binding import check_version
from tensorwell_core.blueprint import fill_tail
from tensorwell_core.dtypes import Array, DType
from tensorwell_core.errors import (
    Conflict,
    InvalidArgument,
    OutOfMemory,
    TensorwellError,
    Timeout,
    Unavailable,
    WouldBlock,
)
from tensorwell_core.handle import Handle
from tensorwell_core.kernels import copying
from tensorwell_core.layout import Layout, differ_only_in_length
from tensorwell_core.limits import KiB
from tensorwell_core.memory import pages
from tensorwell_core.memory.locks import Patience, StorageLock
from tensorwell_core.memory.pin import damaged, pin_of
from tensorwell_core.memory.region import HUGE_PAGE
from tensorwell_core.operations.context import Snapshot
from tensorwell_core.store.caller import Caller
from tensorwell_core.store.index.schema import Entry, decode_layout, encode_layout
from tensorwell_core.store.local import LocalStore
from tensorwell_core.store.snapshot import catch_up_storage, check_readout
from tensorwell_core.stream import Stream

# A smaller write is over so soon that it need not check its size, or let others queue.
_UNCHECKED_BYTES = 64 * KiB


class Edit:
    """Has a storage to itself while open. See Note [Ordering reads and writes].

    A new version or length goes to a slot: Note [Slots]. Any other change of layout, size or seed
    takes a transaction, and so does a change that needs a receipt.
    """

    current: Handle
    """The target as the store has it. Nobody else sees changes to it before `commit`."""
    _relaid = _regrown = _is_partial = _is_speculating = False
    _version = 0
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
            self._entry = entry = look_again(store, self.handle)
            if store.versions.pending(entry.storage):  # its writer is dead, since we are inside
                store.writer.run(lambda: store.versions.vacate(entry.storage.id, locked=True))
                self._entry = entry = look_again(store, self.handle)
            self.current = current = current_handle(store, entry, self.handle)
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

    def __exit__(
        self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None
    ) -> None:
        if kind is WouldBlock and self._version:  # it starts over, having written nothing
            self._store.versions.cancel(self._entry.storage.id)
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
        is_apart = region and start == target.start and _are_apart(region, layout)
        return data if is_apart else engine.stage(data)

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

    def relay(self, layout: Layout) -> None:
        """Give the target a new layout, and its storage the bytes for it."""
        self.current.storage.device.check_layout(layout)
        self.grow(layout.end)
        self.current.layout, self._relaid = layout, True

    def grow(self, capacity: int, fill_from: int = 0) -> None:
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
            dtype = self.current.layout.dtype
            self._back(storage.capacity, capacity, fill_from, dtype, self._deterministic)
        storage.capacity, self._regrown = capacity, True

    def grow_ahead(self, needed: int) -> None:
        """Leave room for the appends to come, if the store has it: double, or a huge page more."""
        storage = self.current.storage
        self.allocate()
        if needed > storage.capacity:
            small = min(max(needed, 2 * storage.capacity), HUGE_PAGE)
            roomy = small if needed < HUGE_PAGE else pages.round_up(needed, HUGE_PAGE)
            try:
                self._is_speculating = True
                self.grow(roomy, fill_from=needed)
            except OutOfMemory:
                self._is_speculating = False
                self.grow(needed, fill_from=needed)

    def allocate(self) -> None:
        """End a deferral, with the contents that `empty` would have given."""
        storage, record = self.current.storage, self._entry.storage
        if not storage.allocated:
            dtype = decode_layout(record.layout).dtype
            self._back(0, storage.capacity, 0, dtype, record.deterministic)
            storage.allocated = self._regrown = True

    def array(self, layout: Layout) -> Array | None:
        """Where to write, or None if there is nowhere: on meta, or with no elements."""
        current, storage = self.current, self.current.storage
        self._is_partial = self._is_partial or layout != current.layout
        if not layout.numel:
            return None
        if not storage.device.holds_data:
            self.allocate()
            return None
        if layout.nbytes >= _UNCHECKED_BYTES or storage.device.durable:
            check_readout(self._store, current, layout)
            self._expect_work(layout.nbytes)
        self.allocate()
        memory = self._pin.memory(storage.start + layout.end)
        self._written = arrays.view(memory, layout, storage.start)
        # Nobody sees new rows, or a deferred tensor's first elements, before their transaction.
        if self._entry.storage.allocated and not (self._appending or self._version):
            self._version = self._announce(None, is_over=False)
        return self._written

    def commit(self, seed: int | None = None) -> Handle:
        """Show the change, and bring the caller's handle up to date."""
        store, current, storage = self._store, self.current, self.current.storage
        is_reshaped = self._relaid or self._regrown
        is_whole = not (self._is_partial or is_reshaped) and current.role == "tensor"
        mends = self._entry.storage.torn and is_whole
        needs_row = self._regrown or mends or seed is not None
        if self._version:
            store.versions.finish(storage.id, self._version)
            storage.written = self._version
            store.header.ring(self._version)
        if seed is not None:
            storage.seed = seed
        if not self._relaid:
            current.layout = self.handle.layout
        try:
            if self._version and not (needs_row or self._relaid):
                if self._engine.journal:
                    store.writer.run(self._engine.record, current)
            elif needs_row or self._version or self._engine.journal or not self._fits_a_slot():
                store.writer.run(self._update, is_reshaped or not self._version, mends)
            else:
                length = current.layout.shape[0] if self._relaid else None
                storage.written = self._announce(length, is_over=True)
                store.header.ring(storage.written)
        except TensorwellError as error:
            self._make_good(error)
            raise
        if store.header.limits:
            store.recency.touch(storage.id)
        self.handle.catch_up(current)
        return self.handle

    def _owns_layout(self, entry: Entry) -> bool:
        """Whether the target has the storage's own layout, rather than a link's or a view's."""
        return not entry.record.layout and (entry.name is not None or self.current.role == "tensor")

    def _fits_a_slot(self) -> bool:
        entry = self._entry
        return not self._relaid or (
            self._owns_layout(entry) and differ_only_in_length(entry.layout, self.current.layout)
        )

    def _announce(self, length: int | None, *, is_over: bool) -> int:
        store, patience = self._store, None
        while not (version := store.writer.locked(self._take_version, length, is_over)):
            if not store.writer.run(store.versions.vacate, self.current.storage.id):
                patience = patience or Patience(store.lock_timeout, "another tensor's slot")
                patience.pause()
        return version

    def _take_version(self, length: int | None, is_over: bool) -> int:
        if not self._store.index.is_current(self._entry):  # or it could pass a successor's
            self._entry = self._look_before_change()
        return self._store.versions.begin(self._entry.storage, length, is_over=is_over)

    def _look_before_change(self) -> Entry:
        """New attributes raise the version without the storage's lock, until a write has begun."""
        entry = look_again(self._store, self.handle)
        if not self._version:
            current = current_handle(self._store, entry, self.handle)
            check_version(current.name, current.version, self._if_version)
        return entry

    def _update(self, needs_version: bool, mends: bool) -> None:
        store, current, storage = self._store, self.current, self.current.storage
        entry = self._entry
        if not store.index.is_current(entry):
            nameless = self.handle.view(current.layout)
            entry = self._look_before_change() if needs_version else look_again(store, nameless)
        if needs_version:
            storage.written = store.header.next_number()
        record, updated = entry.record, store.versions.caught_up(entry.storage)
        if self._relaid and record.layout:
            record, layout = replace(record, layout=encode_layout(current.layout)), current.layout
            store.index.update_name(entry, record)
        elif self._relaid and self._owns_layout(entry):
            updated.layout, layout = encode_layout(current.layout), current.layout
        else:
            layout = decode_layout(record.layout or updated.layout)
        if self._regrown:
            updated.capacity, updated.allocated = storage.capacity, storage.allocated
        updated.written, updated.seed = max(storage.written, updated.written), storage.seed
        updated.torn = updated.torn and not mends
        store.index.replace_storage(entry.storage, updated)
        after = Entry(store.header.sequence + 1, updated, layout, entry.name, record, entry.attrs)
        store.index.expect(after)
        self._engine.record(current)

    def _make_good(self, error: TensorwellError) -> None:
        """Elements were written, and the transaction after them failed."""
        if self._written is None:
            return
        if self._appending:
            dtype = self.current.layout.dtype
            copying.fill(
                self._written, dtype.fill if self._deterministic else bytes(dtype.itemsize)
            )
        elif self._version and not (self._relaid or isinstance(error, Timeout)):
            raise Unavailable(f"the write was made, but not recorded: {error}") from error

    def _expect_work(self, nbytes: int) -> None:
        self._engine.expect_work(nbytes, self.current.storage.device)
        self._lock.open_queue()

    def _back(self, old: int, new: int, fill_from: int, dtype: DType, deterministic: bool) -> None:
        if not self.current.storage.device.holds_data or new == old:
            return
        self._expect_work(new - old)
        zeroed_from = self._store.allocator.extend(
            self.handle, old, new, self._engine.rights.prefix, may_evict=not self._is_speculating
        )
        start, memory = max(old, fill_from), self._pin.memory(new)
        if deterministic:
            fill_tail(memory[:new], start, dtype.fill)
        else:  # the tail of a recycled file still holds the previous tensor
            fill_tail(memory[: min(new, zeroed_from)], start, b"\0")


def look_again(store: LocalStore, handle: Handle) -> Entry:
    """The index's present word on a pinned handle, which must still have its name."""
    if handle.name is None:
        entry = store.index.storage(handle.storage.id)
        if entry is None:
            raise damaged()
        return entry
    entry = store.lookup.entry(handle.name)
    if entry is None or entry.record.bound != handle.bound or entry.storage.id != handle.storage.id:
        fate = "replaced" if entry else "deleted, or has expired"
        raise Conflict(f"{handle.name!r} was {fate} since this handle was taken")
    return entry


def current_handle(store: LocalStore, entry: Entry, seen: Handle) -> Handle:
    """What `seen` has become."""
    current = store.versions.handle(entry)
    if entry.name is not None:
        return current
    if entry.storage.members is not None:  # a member sees only its own part
        current.storage.start, current.storage.capacity = seen.storage.start, seen.storage.capacity
        return current.view(seen.layout)
    return current if seen.role == "tensor" else current.view(seen.layout)


def _are_apart(one: Layout, other: Layout) -> bool:
    return (
        one.end <= other.offset * other.dtype.itemsize
        or other.end <= one.offset * one.dtype.itemsize
    )
