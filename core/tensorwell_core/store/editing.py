"""One in-place call: check, make room, write, and only then announce."""

from types import TracebackType
from typing import Self

from tensorwell_core import arrays
from tensorwell_core.binding import check_version, has_expired
from tensorwell_core.blueprint import fill_tail
from tensorwell_core.dtypes import Array, DType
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
from tensorwell_core.layout import Layout
from tensorwell_core.memory import pages
from tensorwell_core.memory.locks import StorageLock
from tensorwell_core.memory.pin import damaged
from tensorwell_core.memory.region import HUGE_PAGE
from tensorwell_core.store.pins import pin_of
from tensorwell_core.store.reading import check_readout
from tensorwell_core.store.schema import SELECT_UNNAMED, encode_layout, encode_seed, to_handle
from tensorwell_core.store.site import Site


class Edit:
    """Has a storage to itself while open. See Note [Ordering reads and writes]."""

    current: Handle
    """The target as the catalog has it. Nobody else sees changes to it before `commit`."""

    def __init__(
        self,
        site: Site,
        handle: Handle,
        deterministic: bool,
        if_version: int | None,
        *,
        appending: bool,
    ) -> None:
        handle.check_mutable()
        self._site = site
        self.handle = handle
        self._deterministic = deterministic
        self._if_version = if_version
        self._appending = appending
        self._relaid = False
        self._written: Array | None = None
        self._names: int | None = None

    def __enter__(self) -> Self:
        self._lock = StorageLock(pin_of(self.handle).open())
        try:
            seconds = self._site.catalog.lock_timeout
            self._lock.enter_gate(seconds, write=True)
            self._sequence = self._site.catalog.board.sequence
            self.current = self._as_we_left_it() or look_again(self._site, self.handle)
            if self._lock.file_size() < self.current.storage.end:
                raise damaged(self.current.name)
            check_version(self.current.name, self.current.version, self._if_version)
            self._lock.write_from(self.current.layout.end if self._appending else 0, seconds)
        except BaseException:
            self._lock.release()
            raise
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None
    ) -> None:
        self._lock.release()

    def check_shape_unchanged(self) -> None:
        seen, now = self.handle.layout.shape, self.current.layout.shape
        if seen != now:
            raise Conflict(f"someone else changed the shape from {seen} to {now}; refresh() first")

    def name_count(self) -> int:
        if self._names is None:
            self._names = self._column("names")
        return self._names

    def bound_bytes(self) -> int:
        """What a bounded tensor may grow to. No other kind needs the look-up."""
        return self._column("bound_bytes") if self.current.storage.dynamism == "bounded" else 0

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
        storage.capacity = capacity

    def grow_ahead(self, needed: int) -> None:
        """Leave room for the appends to come, if the store has it: double, or a huge page more."""
        storage = self.current.storage
        self.allocate()
        if needed > storage.capacity:
            small = min(max(needed, 2 * storage.capacity), HUGE_PAGE)
            roomy = small if needed < HUGE_PAGE else pages.round_up(needed, HUGE_PAGE)
            try:
                self.grow(roomy, fill_from=needed)
            except OutOfMemory:
                self.grow(needed, fill_from=needed)

    def allocate(self) -> None:
        """End a deferral, with the contents that `empty` would have given."""
        storage = self.current.storage
        if not storage.allocated:
            sql = SELECT_UNNAMED + "WHERE id = ?"
            dtype = to_handle(self._site.catalog.rows(sql, (storage.id,))[0]).layout.dtype
            self._back(0, storage.capacity, 0, dtype, bool(self._column("deterministic")))
            storage.allocated = True

    def array(self, layout: Layout) -> Array | None:
        """Where to write, or None if there is nowhere: on meta, or with no elements."""
        storage = self.current.storage
        if not layout.numel:
            return None
        if storage.device.holds_data:
            check_readout(self._site, self.current, layout)
        self.allocate()
        if not storage.device.holds_data:
            return None
        self._written = arrays.view(pin_of(self.handle).writable(storage.start, layout.end), layout)
        return self._written

    def commit(self, seed: int | None = None) -> Handle:
        """Announce the change, and bring the caller's handle up to date."""
        if seed is not None:
            self.current.storage.seed = seed
        current, layout = self.current, self.current.layout
        if not self._relaid:
            current.layout = self.handle.layout
        try:
            self._site.catalog.write(self._announce)
        except BaseException as error:
            self._make_good(error)
            raise
        self.handle.catch_up(current)
        if current.name or current.role == "tensor":
            known = Handle(
                current.storage, layout, current.name, current.bound, current.role, current.expires
            )
            self._site.last_edit = (self._sequence + 2, known, self._names)
        return self.handle

    def _make_good(self, error: BaseException) -> None:
        """Elements were written, and perhaps not announced: rows go, and others are told later."""
        if self._written is None:
            return
        if not self._relaid:
            self._site.announce_later(self.current.storage.id)
            if isinstance(error, TensorwellError) and not isinstance(error, Timeout):
                raise Unavailable(
                    f"the write was made, but its version is late: {error}"
                ) from error
        elif self._appending and isinstance(error, TensorwellError):  # so it did not commit
            dtype = self.current.layout.dtype
            copying.fill(
                self._written, dtype.fill if self._deterministic else bytes(dtype.itemsize)
            )

    def _as_we_left_it(self) -> Handle | None:
        """If the store's last transaction was our last call on this tensor, nothing is new."""
        if last_edit := self._site.last_edit:
            sequence, known, names = last_edit
            handle = self.handle
            if (
                sequence == self._sequence
                and known.storage.id == handle.storage.id
                and (known.name, known.bound, known.role)
                == (handle.name, handle.bound, handle.role)
                and not has_expired(known)
            ):
                self._site.last_edit, self._names = None, names  # we are about to change it
                return known
        return None

    def _announce(self) -> None:
        catalog, current, storage = self._site.catalog, self.current, self.current.storage
        if self._relaid and current.name is not None:
            if catalog.board.sequence != self._sequence + 1:  # ours is not the only transaction
                look_again(self._site, self.handle)
            sql = "UPDATE names SET layout = ? WHERE name = ?"
            catalog.rows(sql, (encode_layout(current.layout), current.name))
        elif self._relaid and current.role == "tensor":
            sql = "UPDATE storages SET layout = ? WHERE id = ?"
            catalog.rows(sql, (encode_layout(current.layout), storage.id))
        storage.written = catalog.board.next_number()
        catalog.rows(
            "UPDATE storages SET capacity = ?, allocated = ?, written = ?, seed = ? WHERE id = ?",
            (
                storage.capacity,
                int(storage.allocated),
                storage.written,
                encode_seed(storage.seed),
                storage.id,
            ),
        )
        self._site.receipts.record(current)

    def _column(self, column: str) -> int:
        sql = f"SELECT {column} FROM storages WHERE id = ?"
        value: int = self._site.catalog.rows(sql, (self.current.storage.id,))[0][0]
        return value

    def _back(self, old: int, new: int, fill_from: int, dtype: DType, deterministic: bool) -> None:
        if not self.current.storage.device.holds_data or new == old:
            return
        zeroed_from = self._site.allocator.extend(self.handle, old, new)
        start = max(old, fill_from)
        if deterministic:
            fill_tail(pin_of(self.handle).writable(0, new), start, dtype.fill)
        else:  # the tail of a recycled file still holds the previous tensor
            fill_tail(pin_of(self.handle).writable(0, min(new, zeroed_from)), start, b"\0")


def look_again(site: Site, handle: Handle) -> Handle:
    """The catalog's present word on a pinned handle, which must still have its name."""
    if handle.name is None:
        sql = SELECT_UNNAMED + "WHERE id = ?"
        for row in site.catalog.rows(sql, (handle.storage.id,)):
            current = to_handle(row)
            return current if handle.role == "tensor" else current.view(handle.layout)
        raise damaged()
    named = site.names.find(handle.name)
    if named is None or (named.bound, named.storage.id) != (handle.bound, handle.storage.id):
        fate = "replaced" if named else "deleted, or has expired"
        raise Conflict(f"{handle.name!r} was {fate} since this handle was taken")
    return named
