"""A read that copies, and so must see one version. See Note [Ordering reads and writes]."""

import os
from collections.abc import Iterator
from types import TracebackType
from typing import Any, Self

from tensorwell_core import arrays
from tensorwell_core.devices import SHM
from tensorwell_core.dtypes import Array
from tensorwell_core.handle import Handle
from tensorwell_core.kernels import copying
from tensorwell_core.layout import Layout, contiguous
from tensorwell_core.memory import descriptors, pages
from tensorwell_core.memory.locks import StorageLock
from tensorwell_core.memory.pin import damaged
from tensorwell_core.rules import indexing
from tensorwell_core.rules.indexing import Index
from tensorwell_core.rules.memory_formats import is_contiguous
from tensorwell_core.store.pins import pin_of
from tensorwell_core.store.schema import SELECT_UNNAMED, to_handle
from tensorwell_core.store.site import Site
from tensorwell_core.stream import Chunk, Stream


class Snapshot:
    """Keeps writers off the selected elements until it is closed."""

    _gather: tuple[Any, ...] | None
    handle: Handle
    layout: Layout
    """Of the result, row-major."""
    array: Array
    """The selected elements where they lie, before any integer-array index is applied."""

    def __init__(self, site: Site, source: Handle | str, index: Index | None, wait: float) -> None:
        self._lock: StorageLock | None = None
        try:
            self.handle = handle = self._enter(site, source, wait)
            handle.check_readable()
            self._check_file()
            viewed, self._gather, shape = (
                indexing.select(handle.layout, index)
                if index is not None
                else (handle.layout, None, handle.layout.shape)
            )
            self.layout = contiguous(viewed.dtype, shape)
            check_readout(site, handle, self.layout)
            start = handle.storage.start
            if self._lock:
                self._lock.read_up_to(viewed.end)
            self.array = arrays.view(pin_of(handle).writable(start, viewed.end), viewed)
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None
    ) -> None:
        self.close()

    def close(self) -> None:
        if self._lock:
            self._lock.release()

    def blocks_a_writer(self) -> bool:
        return self._lock is not None and self._lock.writer_waits()

    @property
    def lies_ready(self) -> bool:
        """Whether its chunks are the shared memory itself, and so take no time to get."""
        in_memory = self.handle.storage.file is None
        return in_memory and self._gather is None and self.array.flags.c_contiguous

    def stream(self) -> Stream:
        return Stream(self.layout, self._chunks)

    def copy_to(self, out: Array) -> Array:
        if self._gather is None:
            copying.copy(out, self.array)
        else:
            copying.gather(out, self.array, self._gather)
        return out

    def _chunks(self) -> Iterator[Chunk]:
        if self._gather is None:
            return copying.chunks(self.array)
        return copying.gather_chunks(self.array, self._gather, self.layout.shape)

    def _check_file(self) -> None:
        """Reading past the end of a file that was cut short since it was mapped raises SIGBUS."""
        try:
            size = (
                self._lock.file_size() if self._lock else os.stat(pin_of(self.handle).path).st_size
            )
        except FileNotFoundError:
            return  # a removed file is whole for as long as it is mapped
        if size < self.handle.storage.end:
            raise damaged(self.handle.name)

    def _enter(self, site: Site, source: Handle | str, wait: float) -> Handle:
        """Take the gate, and return the handle as it is while no writer is at work."""
        board = site.catalog.board
        while True:
            sequence = board.sequence
            handle = site.names.get(source, shared=True) if isinstance(source, str) else source
            if handle.storage.frozen:
                return handle
            self._lock = StorageLock(pin_of(handle).open())
            self._lock.enter_gate(wait, write=False)
            if not isinstance(source, str):
                return catch_up_storage(site, handle)
            if board.unchanged_since(sequence):
                return handle
            current = site.names.describe(source)
            if current.storage.id == handle.storage.id:
                current.storage.keeper = handle.storage.keeper
                return current
            self._lock.release()
            self._lock = None


def read_unmapped(site: Site, name: str, below: int) -> tuple[Handle, Array] | None:
    """A copy of a small tensor, which takes less time to read than to map.

    It gives None for whatever is not plain, and a `Snapshot` then waits or explains. The file needs
    no pin: it can change hands only in a transaction, and the board tells if there was any.
    """
    board = site.catalog.board
    sequence = board.sequence
    handle = site.names.find(name)
    if handle is None or handle.role == "group":
        return None
    layout, storage = handle.layout, handle.storage
    is_plain = storage.device is SHM and storage.allocated and layout.dtype.kind != "opaque"
    if not (is_plain and 0 < layout.nbytes < below and is_contiguous(layout)):
        return None
    array = arrays.private(layout)
    start = storage.start + layout.offset * layout.dtype.itemsize
    try:
        file = descriptors.open_file(site.pins.path(storage.id, None))
    except OSError:
        return None
    with StorageLock(file) as lock:
        if lock.try_shut_out_writers():
            length = os.preadv(file.fileno(), [arrays.as_bytes(array).data], start)
            if length == layout.nbytes and board.unchanged_since(sequence):
                return handle, array
    return None


def catch_up_storage(site: Site, handle: Handle) -> Handle:
    """Another process may have ended a deferral that this handle still remembers."""
    if not handle.storage.allocated:
        for row in site.catalog.rows(SELECT_UNNAMED + "WHERE id = ?", (handle.storage.id,)):
            handle.storage.catch_up(to_handle(row).storage)
    return handle


def check_readout(site: Site, handle: Handle, layout: Layout) -> None:
    """Strides can make a few bytes look like more than anyone could ever copy or visit."""
    limit = max(site.catalog.board.capacity, handle.storage.capacity)
    if layout.nbytes > limit:
        raise pages.out_of_memory(layout.nbytes, limit, "the capacity (--capacity)")
